"""The estimator engine: Mesh-TF's own graph, which covers every architecture that Mesh-TF has."""

import dataclasses
import os
import tempfile
from typing import ClassVar

from t5_export.errors import InputError
from t5_export.exporters.base import Exporter, Plan
from t5_export.exporters.saved_model.writer import SavedModelWriter
from t5_export.mesh_tf import patches
from t5_export.mesh_tf.decoding_support import beyond_mesh
from t5_export.models.base import SourceModel
from t5_export.models.text import MeshOnlyModel, TextModel
from t5_export.runtime.api.options import NEEDS_ONNX, ONNX_ONLY

_LARGEST_BATCH = 1024


@dataclasses.dataclass(frozen=True)
class EstimatorWriter(SavedModelWriter):
    engine: ClassVar[str] = "estimator"

    model: TextModel
    instance_key: bool = False
    batch_size: int = 1
    score: bool = False

    def write_graph(self, directory: str) -> tuple[str, ...]:
        _check_decoding(self.model)
        patches.apply()
        from t5_export.mesh_tf import estimator_graph, mesh_model
        from t5_export.tf_files import batch_lifting

        mesh_model.load(self.model)
        # Mesh-TF ends a beam search by its batch's longest input, so there each row goes alone.
        is_search = self.model.policy.defaults.beam_size > 1
        batch_sizes = {"serving_default": 1 if is_search else self.batch_size}
        if self.score:
            batch_sizes["score"] = self.batch_size
        lifted = batch_lifting.LiftedModel(self.instance_key, keeps_seeds=False)
        for name, batch_size in batch_sizes.items():
            # Inside the staging directory, so that whatever clears that up clears this too.
            with tempfile.TemporaryDirectory(dir=directory) as scratch:
                fixed = estimator_graph.export(
                    self.model, os.path.join(scratch, "fixed"), batch_size, name == "score"
                )
                lifted.add(name, fixed, "serving_default", batch_size)
        lifted.save(directory)
        if is_search and self.batch_size > 1:
            return ("Beam search runs one row at a time, so that a row's length limit is its own.",)
        return ()

    def needs(self) -> tuple[int, int]:
        # Mesh-TF holds each weight as stored and again in float32, and lifting makes a third copy.
        weights = 4 * self.model.parameter_count
        return weights + weights // 8, 3 * weights + 10**9


@dataclasses.dataclass(frozen=True, kw_only=True)
class EstimatorExporter(Exporter):
    target: ClassVar[str] = "saved_model"
    engines: ClassVar[tuple[str, ...]] = ("estimator",)

    batch_size: int = 1  # Rows computed at once. A request may have any number.
    score: bool = False  # Adds the `score` signature.
    instance_key: bool = False

    def plan(self, model: SourceModel) -> Plan:
        assert isinstance(model, TextModel)
        if model.mesh is None:
            raise InputError(
                f"the estimator engine needs a Mesh-TF checkpoint, and {model.source.location} is not one.\n"
                "Use --engine=native."
            )
        if type(self.batch_size) is not int or not 1 <= self.batch_size <= _LARGEST_BATCH:
            raise InputError(
                f"EstimatorExporter.batch_size must be from 1 to {_LARGEST_BATCH}, not {self.batch_size!r}."
            )
        _check_decoding(model)
        return Plan((EstimatorWriter(model, self.instance_key, self.batch_size, self.score),))


def refuse_rules(model: TextModel) -> None:
    for name in ONNX_ONLY:
        if getattr(model.policy.defaults, name):
            raise InputError(f"{NEEDS_ONNX.format(name=name)}.")


def refuse_choices(model: TextModel) -> None:
    if model.policy.choices:
        raise InputError(f"Mesh-TF's estimator cannot rank, which --choice asks for.\n{_fix(model)}")


def _check_decoding(model: TextModel) -> None:
    refuse_rules(model)
    refuse_choices(model)
    if model.policy.clean_up_spaces:
        raise InputError(f"Mesh-TF's estimator cannot apply Decoding.clean_up_spaces.\n{_fix(model)}")
    if settings := beyond_mesh(model, model.policy.defaults):
        raise InputError(
            f"Mesh-TF's estimator cannot decode this model with {', '.join(settings)}.\n{_fix(model)}"
        )


def _fix(model: TextModel) -> str:
    if isinstance(model, MeshOnlyModel):
        return "Leave that out."
    return "Leave that out, or use --engine=native."
