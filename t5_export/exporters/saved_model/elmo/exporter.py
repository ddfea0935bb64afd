"""Exports an ELMo as a SavedModel with TF Hub's signatures."""

import dataclasses
import json
import math
import os
from collections.abc import Sequence
from typing import Any, ClassVar

from t5_export.artifacts import layout
from t5_export.errors import InputError
from t5_export.exporters.base import Exporter, Plan
from t5_export.exporters.saved_model.writer import SavedModelWriter
from t5_export.models.base import SourceModel
from t5_export.models.elmo import ElmoModel, Mix


@dataclasses.dataclass(frozen=True)
class ElmoWriter(SavedModelWriter):
    engine: ClassVar[str] = "native"

    model: ElmoModel
    mix: Mix
    outputs: tuple[str, ...]
    tokens_outputs: tuple[str, ...]
    dtype: str
    instance_key: bool

    def write_graph(self, directory: str) -> tuple[str, ...]:
        from t5_export.exporters.saved_model.elmo import signatures as elmo_signatures

        signatures = elmo_signatures.Signatures(self.model, self.mix, self.dtype)
        signatures.save(directory, self.outputs, self.tokens_outputs, self.instance_key)
        path = os.path.join(directory, layout.ELMO_MIX)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "w", encoding="utf-8") as stream:
            json.dump(dataclasses.asdict(self.mix), stream)
        return ()

    def needs(self) -> tuple[int, int]:
        stored = 4 * self.model.parameter_count
        return stored, 2 * stored + 10**9


@dataclasses.dataclass(frozen=True, kw_only=True)
class ElmoExporter(Exporter):
    family: ClassVar[str] = "elmo"
    target: ClassVar[str] = "saved_model"

    layer_weights: Sequence[float] | None = None  # The word layer's first. None is equal, with a sum of 1.
    scale: float = 1.0
    outputs: Sequence[str] | None = None  # What serving_default returns. None is everything.
    tokens_outputs: Sequence[str] | None = None  # What `tokens` returns. None is the same as `outputs`.
    dtype: str = "float32"  # Of the outputs: the arithmetic is always float32.
    instance_key: bool = False

    def plan(self, model: SourceModel) -> Plan:
        assert isinstance(model, ElmoModel)
        layers = model.architecture.layer_outputs
        weights = [1 / len(layers)] * len(layers) if self.layer_weights is None else self.layer_weights
        if (
            not isinstance(weights, Sequence)
            or len(weights) != len(layers)
            or not all(map(_is_number, weights))
        ):
            raise InputError(
                f"ElmoExporter.layer_weights cannot be {weights!r}.\nGive one number for each of "
                f"{', '.join(layers)}."
            )
        if not _is_number(self.scale):
            raise InputError(f"ElmoExporter.scale cannot be {self.scale!r}.\nGive a number.")
        if self.dtype not in ("float32", "float16"):
            raise InputError(f"ElmoExporter.dtype cannot be {self.dtype!r}.\nUse 'float32' or 'float16'.")
        known = (*layers, "elmo", "default", "sequence_len")
        outputs = _checked("outputs", self.outputs, known) or known
        tokens_outputs = _checked("tokens_outputs", self.tokens_outputs, known) or outputs
        mix = Mix(tuple(map(float, weights)), float(self.scale))
        return Plan((ElmoWriter(model, mix, outputs, tokens_outputs, self.dtype, self.instance_key),))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _checked(field: str, chosen: Any, known: tuple[str, ...]) -> tuple[str, ...]:
    if chosen is None:
        return ()
    names = [chosen] if isinstance(chosen, str) else chosen
    if not (isinstance(names, Sequence) and names and all(name in known for name in names)):
        raise InputError(f"ElmoExporter.{field} cannot be {chosen!r}.\nList some of {', '.join(known)}.")
    return tuple(names)
