"""Turns a checkpoint of T5, its relatives or ELMo into a verified text-in model that a stock server loads.

The names in `__all__` are the public interface. Every submodule is private.
"""

import importlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from t5_export.errors import CheckFailed, ExportError, InputError
from t5_export.runtime.api.errors import LossWarning

if TYPE_CHECKING:
    from t5_export.pipeline.result import ExportResult
    from t5_export.runtime.model import LoadedModel

# Imported on first use, so that `import t5_export` stays quick.
_LAZY = {
    "Decoding": "models.decoding",
    "QualityGate": "verification.settings",
    "SavedModelExporter": "exporters.saved_model.exporter",
    "EstimatorExporter": "exporters.saved_model.estimator",
    "OnnxExporter": "exporters.onnx.exporter",
    "TritonExporter": "exporters.triton.exporter",
    "ElmoExporter": "exporters.saved_model.elmo.exporter",
}
__all__ = [
    "CheckFailed",
    "ExportError",
    "InputError",
    "LossWarning",
    "define_flags",
    "export",
    "export_from_flags",
    "load",
    "patch_t5",
]
__all__ += list(_LAZY)


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def export(source: Any, export_dir: str | os.PathLike[str], **options: Any) -> "ExportResult":
    """Exports a model directory, a hub name or a live `MtfModel` as the next version below `export_dir`.

    `options` are named as the command's flags and as the fields of `Decoding`; `exporter` and
    `quality_gate` take instances. Raises InputError for bad input and CheckFailed if verification fails.
    """
    from t5_export.pipeline import exporting, settings

    is_path = isinstance(source, str | os.PathLike)
    chosen = settings.from_options(
        {**options, "model_dir": source if is_path else "", "export_dir": export_dir}
    )
    return exporting.run(settings.ExportJob(chosen), None if is_path else source)


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    providers: Sequence[Any] | None = None,
    device: str = "cpu",
    dtype: str = "auto",
    backend: str = "auto",
    cache_tokens: int | None = None,
) -> "LoadedModel":
    """Loads an export, or the newest one below `path`. All but `threads` are for ONNX exports.

    `device` is cpu, cuda or cuda:N, and `dtype` may be bfloat16 on a GPU. `providers` are ONNX Runtime's.
    `cache_tokens` is the most tokens that the caches hold.
    """
    from t5_export.artifacts import loading
    from t5_export.runtime.api.calls import Placement

    placement = Placement(threads, device, dtype, backend, providers, cache_tokens=cache_tokens)
    return loading.load(os.path.expanduser(path), placement)


def patch_t5() -> None:
    """Makes `import t5.models` work, on TensorFlow 2.15 and on a current one. Call it first."""
    from t5_export.mesh_tf import patches

    patches.apply()


def define_flags() -> None:
    """Adds the export flags to absl's, beside t5's own and a notebook kernel's `-f`, in any order."""
    from t5_export.cli import embedded

    embedded.define_flags()


def export_from_flags(source: Any = None) -> "ExportResult":
    """Exports as absl's flags say. A `source`, such as a live `MtfModel`, replaces --model_dir."""
    from t5_export.cli import embedded

    return embedded.export(source)
