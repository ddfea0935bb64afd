"""The Triton target: the ONNX export, as a version of a Python-backend model in a model repository."""

import dataclasses
import importlib.resources
import pathlib
from typing import ClassVar

from t5_export.artifacts import layout
from t5_export.artifacts.publishing import Destination
from t5_export.errors import InputError
from t5_export.exporters.base import Plan, Writer, Written
from t5_export.exporters.onnx.exporter import OnnxExporter, OnnxWriter
from t5_export.exporters.triton import config, repository
from t5_export.models.base import Model
from t5_export.models.text import require_seq2seq


@dataclasses.dataclass(frozen=True)
class TritonWriter(Writer):
    engine: ClassVar[str] = OnnxWriter.engine

    onnx: Writer
    interface: str

    def write(self, directory: str) -> Written:
        written = self.onnx.write(directory)
        backend = importlib.resources.files(__package__).joinpath("backend.py")
        pathlib.Path(directory, layout.TRITON_BACKEND).write_bytes(backend.read_bytes())
        pathlib.Path(directory, repository.INTERFACE_FILE).write_text(self.interface, "utf-8")
        return written

    def needs(self) -> tuple[int, int]:
        return self.onnx.needs()


@dataclasses.dataclass(frozen=True)
class TritonExporter(config.Serving, OnnxExporter):
    target: ClassVar[str] = "triton"

    def plan(self, model: Model) -> Plan:
        model = require_seq2seq(model)
        self.check()
        if not model.architecture.decoder_layers:
            raise InputError(
                f"{model.source.location} has no decoder, and the Triton model generates text.\n"
                "For embeddings, use --target=onnx or --target=saved_model."
            )
        plan = super().plan(model)
        writers = tuple(TritonWriter(writer, config.interface(self)) for writer in plan.writers)
        return dataclasses.replace(plan, writers=writers)

    def destination(self, export_dir: str) -> Destination:
        return repository.Repository(export_dir, self)

    def _is_portable(self) -> bool:
        return self.portable or self.kind == "KIND_GPU"
