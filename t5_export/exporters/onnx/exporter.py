"""The ONNX target: two graphs, one weight file, and the runtime that drives them."""

import dataclasses
from typing import ClassVar

from t5_export import quantization
from t5_export.errors import InputError
from t5_export.exporters.base import Exporter, Plan, Writer, Written
from t5_export.models.base import SourceModel
from t5_export.models.text import Seq2SeqModel, require_seq2seq
from t5_export.quantization import Precision
from t5_export.runtime.description import Description
from t5_export.runtime.model import signatures_of


@dataclasses.dataclass(frozen=True)
class OnnxWriter(Writer):
    engine: ClassVar[str] = "native"

    model: Seq2SeqModel
    precision: Precision

    def write(self, directory: str) -> Written:
        from t5_export.exporters.onnx import saving

        kept = quantization.matrices_kept_in_float(self.model, self.precision)
        saving.save(self.model, directory, self.precision.bits, kept)
        return Written(signatures_of(Description.load(directory)), quantization.notes_on(kept))

    def needs(self) -> tuple[int, int]:
        stored = self.precision.stored_bytes(self.model)
        stored += Precision(8).stored_bytes(self.model.draft) if self.model.draft else 0
        stored += sum(adapter.stored_bytes for adapter in self.model.adapters.values())
        return stored, stored + 10**9


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnnxExporter(Exporter):
    target: ClassVar[str] = "onnx"

    quantize: str = "none"
    portable: bool = False  # Insists on standard ops, which only quantized products are not.

    def plan(self, model: SourceModel) -> Plan:
        model = require_seq2seq(model)
        if self.quantize == "bfloat16":
            raise InputError(
                f"only a SavedModel can hold bfloat16 weights, and the target is {self.target}.\n"
                "Use --quantize=int8, which is faster, or --target=saved_model. "
                "On a GPU, --dtype=bfloat16 runs any ONNX export so."
            )
        attempts = quantization.attempts(self.quantize)
        if self.portable and attempts[0].bits:
            raise InputError(
                f"portable graphs cannot be {self.quantize}: they hold only standard ops that CUDA has, and "
                "our quantized products are not among them.\n"
                "For another runtime, leave out --quantize, which gives float32. "
                "For ours, on a CPU or a GPU, leave out --portable."
            )
        writers = tuple(OnnxWriter(model, precision) for precision in attempts)
        return Plan(writers, is_quantized=attempts[0].bits is not None)
