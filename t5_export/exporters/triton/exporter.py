"""The Triton target: the ONNX export, as a version of a Python-backend model in a model repository."""

import dataclasses
import os
import pathlib
from typing import ClassVar

from t5_export.artifacts import layout
from t5_export.artifacts.publishing import Destination
from t5_export.exporters.base import Plan, Writer, Written
from t5_export.exporters.onnx.exporter import OnnxExporter, OnnxWriter
from t5_export.exporters.triton import backend, config, repository
from t5_export.models.base import SourceModel
from t5_export.system import files


@dataclasses.dataclass(frozen=True)
class TritonWriter(Writer):
    engine: ClassVar[str] = OnnxWriter.engine

    onnx: Writer
    interface: str

    def write(self, directory: str) -> Written:
        written = self.onnx.write(directory)
        for module in pathlib.Path(backend.__file__).parent.glob("*.py"):
            package = "" if module.name == layout.TRITON_BACKEND else layout.TRITON_PACKAGE
            files.copy(str(module), os.path.join(directory, package, module.name))
        pathlib.Path(directory, repository.INTERFACE_FILE).write_text(self.interface, "utf-8")
        return written

    def needs(self) -> tuple[int, int]:
        return self.onnx.needs()


@dataclasses.dataclass(frozen=True)
class TritonExporter(config.Serving, OnnxExporter):
    target: ClassVar[str] = "triton"

    def plan(self, model: SourceModel) -> Plan:
        self.check()
        plan = super().plan(model)
        writers = tuple(TritonWriter(writer, config.interface(self)) for writer in plan.writers)
        return dataclasses.replace(plan, writers=writers)

    def destination(self, export_dir: str) -> Destination:
        return repository.ModelRepository(export_dir, self)
