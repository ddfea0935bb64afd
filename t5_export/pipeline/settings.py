"""Everything that a user can ask of one export."""

import dataclasses
import difflib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from t5_export.errors import InputError
from t5_export.exporters.base import Exporter
from t5_export.models.decoding import Decoding
from t5_export.sources.formats.gin_syntax import Binding
from t5_export.sources.request import SourceRequest
from t5_export.verification.settings import QualityGate

DECODING_NAMES = frozenset(field.name for field in dataclasses.fields(Decoding))
_PATH_NAMES = ("model_dir", "export_dir", "vocabulary", "weights")


@dataclasses.dataclass(frozen=True)
class ExportSettings:
    """Gin knows this as `export`. None leaves a choice to the exporter."""

    model_dir: str = ""
    export_dir: str = ""
    exporter: Exporter | None = None
    target: str | None = None
    engine: str | None = None
    quantize: str | None = None
    instance_key: bool | None = None
    checkpoint_step: int = -1
    vocabulary: str | None = None
    weights: str | None = None
    module_import: Sequence[str] = ()
    verify_inputs: str | Sequence[str] = ()  # A text file, or the lines themselves.
    reuse: bool = False
    decoding: Decoding = Decoding()
    quality_gate: QualityGate = QualityGate()

    def __post_init__(self) -> None:
        for name in (*_PATH_NAMES, "verify_inputs"):
            value = getattr(self, name)
            if isinstance(value, str | os.PathLike):
                object.__setattr__(self, name, os.path.expanduser(os.fspath(value)))
            elif value is not None and name in _PATH_NAMES:
                raise InputError(f"{name} must be a path, not {value!r}.\nIn gin, put quotes around it.")
        if isinstance(self.module_import, str):
            object.__setattr__(self, "module_import", (self.module_import,))
        if not isinstance(self.checkpoint_step, int):
            raise InputError(f"checkpoint_step must be a whole number, not {self.checkpoint_step!r}.")
        for name, kind in (
            ("exporter", Exporter | None),
            ("decoding", Decoding),
            ("quality_gate", QualityGate),
        ):
            if not isinstance(getattr(self, name), kind):
                raise InputError(f"{name} must be an instance.\nIn gin, end its reference with (): @Name().")


@dataclasses.dataclass(frozen=True)
class Job:
    """The settings, and what only gin can add to them."""

    settings: ExportSettings
    configured_exporters: tuple[Exporter, ...] = ()
    upstream_bindings: tuple[Binding, ...] = ()
    gin_config: str = ""

    @property
    def source_request(self) -> SourceRequest:
        return SourceRequest(
            model_dir=self.settings.model_dir,
            checkpoint_step=self.settings.checkpoint_step,
            vocabulary=self.settings.vocabulary,
            weights=self.settings.weights,
            module_imports=tuple(self.settings.module_import),
            upstream_bindings=self.upstream_bindings,
        )


def from_options(options: Mapping[str, Any]) -> ExportSettings:
    """Takes the fields of ExportSettings and of Decoding side by side."""
    own_names = {field.name for field in dataclasses.fields(ExportSettings)}
    for name in options.keys() - own_names - DECODING_NAMES:
        raise InputError(
            f"{name!r} is not an option of export.\n{suggestion(name, own_names | DECODING_NAMES)}"
        )
    settings = ExportSettings(**{name: value for name, value in options.items() if name in own_names})
    chosen = {name: value for name, value in options.items() if name in DECODING_NAMES}
    return dataclasses.replace(settings, decoding=dataclasses.replace(settings.decoding, **chosen))


def suggestion(name: str, known: Any) -> str:
    close = difflib.get_close_matches(name, sorted(known), n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(sorted(known))}."
