"""Runs an ONNX export, with nothing but the packages in its requirements.txt.

A copy of this package travels in every ONNX export as `t5_runtime`, so all its imports are relative:

    from t5_runtime import OnnxT5
    print(OnnxT5("path/to/export").predict(["translate English to German: Good morning."]))
"""

from typing import TYPE_CHECKING, Any

from .api.errors import LossWarning, OptionError

if TYPE_CHECKING:
    from .model import OnnxT5

__all__ = ["LossWarning", "OnnxT5", "OptionError"]


def __getattr__(name: str) -> Any:
    """It takes NumPy, which `--help` should not wait for."""
    if name != "OnnxT5":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .model import OnnxT5

    return OnnxT5
