"""Everything that a user can ask of one export."""

import dataclasses
import difflib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from t5_export.errors import InputError
from t5_export.exporters.base import Exporter
from t5_export.models.base import SourceModel
from t5_export.models.decoding import Decoding, given
from t5_export.models.text import Seq2SeqModel, TextModel
from t5_export.runtime.api.options import ALIASES, READING_OPTIONS, TABLE
from t5_export.sources.formats.gin_syntax import Binding
from t5_export.sources.request import SourceRequest
from t5_export.verification.settings import ORACLES, QualityGate

DECODING_NAMES = frozenset(field.name for field in dataclasses.fields(Decoding))
FIELD_OF_FLAG = {
    "choice": "choices",
    "adapter": "adapters",
}  # A repeatable flag names one of the field's items.
_FOR_WRITING = {
    *(name for name in TABLE if name not in READING_OPTIONS),
    *("beam_scoring", "beam_size_limit", "n_best_limit", "sequence_bias"),
    *("decode_length_multiplier", "decode_length_constant"),
}
_PLAIN_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}
_ADAPTER_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"  # It goes into URLs, headers and lists of options.
_PATH_NAMES = ("model_dir", "export_dir", "vocabulary", "weights", "draft")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportSettings:
    """Gin knows this as `export`. None leaves a choice to the exporter."""

    model_dir: str = ""
    export_dir: str = ""
    exporter: Exporter | None = None
    target: str | None = None
    engine: str | None = None
    quantize: str | None = None
    portable: bool | None = None
    instance_key: bool | None = None
    checkpoint_step: int = -1
    vocabulary: str | None = None
    weights: str | None = None
    draft: str | None = None
    adapters: Any = ()  # A map from names to directories, or a list of NAME=DIR. It becomes pairs.
    module_import: Sequence[str] = ()
    ignore_setting: Sequence[str] = ()
    oracle: str = "auto"
    verify_inputs: str | Sequence[str] = ()  # A text file, or the lines themselves.
    reuse: bool = False
    decoding: Decoding = Decoding()
    quality_gate: QualityGate = QualityGate()

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            plain = field.default if value is None else _plain(field.name, value)
            object.__setattr__(self, field.name, plain)
        for name, kind in (
            ("exporter", Exporter | None),
            ("decoding", Decoding),
            ("quality_gate", QualityGate),
        ):
            if not isinstance(getattr(self, name), kind):
                raise InputError(f"{name} must be an instance.\nIn gin, end its reference with (): @Name().")
        check_types(self)
        if self.oracle not in ORACLES:
            raise InputError(f"there is no oracle {self.oracle!r:.80}.\nChoose from {', '.join(ORACLES)}.")


def _plain(name: str, value: Any) -> Any:
    """Paths become strings, and lists of text become tuples."""
    if name in _PATH_NAMES or (name == "verify_inputs" and isinstance(value, str | os.PathLike)):
        path = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(path, str) or "\0" in path:
            raise InputError(f"{name} must be a path, not {value!r:.80}.\nIn gin, put quotes around it.")
        return os.path.expanduser(path)
    if name in ("module_import", "verify_inputs", "ignore_setting"):
        items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
        if not all(isinstance(item, str) for item in items):
            raise InputError(f"{name} must be text or a list of texts, not {value!r:.80}.")
        return items
    return _adapters(value) if name == "adapters" else value


def _adapters(given: Any) -> tuple[tuple[str, str], ...]:
    items = (
        given.items() if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else [given]
    )
    found: dict[str, str] = {}
    for item in items:
        match item.split("=", 1) if isinstance(item, str) else item:
            case [str() as name, str() | os.PathLike() as location] if location:
                if not re.fullmatch(_ADAPTER_NAME, name):
                    raise InputError(
                        f"an adapter cannot be named {name!r:.80}.\n"
                        "Use at most 64 letters, digits and the signs _.- and do not start with a sign."
                    )
                if name in found:
                    raise InputError(f"two adapters are named {name}.\nGive each a name of its own.")
                found[name] = _plain("weights", location)
            case _:
                raise InputError(
                    f"an adapter needs a name and a directory, not {item!r:.80}.\nWrite --adapter=NAME=DIR."
                )
    return tuple(found.items())


def check_types(settings: Any) -> None:
    """Holds a dataclass's plain fields to their annotations. Gin binds anything, and "no" is true."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        for kind, wording in _PLAIN_KINDS.items():
            is_optional = field.type == kind | None
            if (field.type is kind or (is_optional and value is not None)) and not _is_a(kind, value):
                raise InputError(f"{field.name} must be {wording}, not {value!r:.80}.")


def _is_a(kind: type, value: Any) -> bool:
    if kind is bool:
        return isinstance(value, int) and value in (False, True)
    if kind is float:
        return isinstance(value, int | float)
    return isinstance(value, kind)


@dataclasses.dataclass(frozen=True)
class ExportJob:
    """The settings, and what only gin can add to them."""

    settings: ExportSettings
    configured_exporters: tuple[Exporter, ...] = ()
    upstream_bindings: tuple[Binding, ...] = ()
    gin_config: str = ""
    # The settings that gin made and no flag did. A gin file serves many models, so it may hold idle ones.
    from_gin: frozenset[str] = frozenset()

    def refuse_idle_settings(self, model: SourceModel) -> None:
        """Refuses a flag, or an argument of `export`, that can have no effect on this model."""
        if self.settings.module_import and model.source.kind != "mesh" and not self.from_gin:
            raise InputError("module_import has no effect without gin or a Mesh-TF model.\nLeave it out.")
        if not isinstance(model, TextModel):
            return
        is_encoder = isinstance(model, Seq2SeqModel) and not model.architecture.decoder_layers
        idle = [x for x in given(self.settings.decoding) if x in _FOR_WRITING and x not in self.from_gin]
        if idle and (is_encoder or model.policy.choices):
            reason = "has no decoder" if is_encoder else "answers with one of its choices"
            raise InputError(f"this export {reason}, so {idle[0]} has no effect.\nLeave it out.")

    @property
    def source_request(self) -> SourceRequest:
        return SourceRequest(
            model_dir=self.settings.model_dir,
            checkpoint_step=self.settings.checkpoint_step,
            vocabulary=self.settings.vocabulary,
            weights=self.settings.weights,
            adapters=self.settings.adapters,
            module_imports=tuple(self.settings.module_import),
            upstream_bindings=self.upstream_bindings,
            ignored_settings=tuple(self.settings.ignore_setting),
        )


def from_options(options: Mapping[str, Any]) -> ExportSettings:
    """Takes the fields of ExportSettings and of Decoding side by side."""
    options = {FIELD_OF_FLAG.get(name, name): value for name, value in options.items()}
    own_names = {field.name for field in dataclasses.fields(ExportSettings)}
    for name in options.keys() - own_names - DECODING_NAMES:
        raise InputError(
            f"{name!r} is not an option of export.\n{suggestion(name, own_names | DECODING_NAMES)}"
        )
    settings = ExportSettings(**{name: value for name, value in options.items() if name in own_names})
    chosen = {name: value for name, value in options.items() if name in DECODING_NAMES}
    return dataclasses.replace(settings, decoding=dataclasses.replace(settings.decoding, **chosen))


def suggestion(name: str, known: Any) -> str:
    if ALIASES.get(name) in known:
        return f"Here it is called {ALIASES[name]}."
    close = difflib.get_close_matches(name, sorted(known), n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(sorted(known))}."
