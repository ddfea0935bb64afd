"""Runs an ONNX export, with nothing but onnxruntime, sentencepiece and numpy.

A copy of this package travels in every ONNX export as `t5_runtime`, so all its imports are relative:

    from t5_runtime import OnnxT5
    print(OnnxT5("path/to/export").predict(["translate English to German: Good morning."]))
"""

from .onnx.config import signatures_of
from .onnx.model import OnnxT5
from .options import OptionError

__all__ = ["OnnxT5", "OptionError", "signatures_of"]
