"""The default exporter: the native graph, with Mesh-TF's estimator behind it for a Mesh-TF source."""

import dataclasses
from typing import ClassVar

from t5_export import quantization
from t5_export.errors import InputError
from t5_export.exporters.base import Exporter, Plan, Writer
from t5_export.exporters.saved_model.estimator import EstimatorWriter, refuse_choices, refuse_rules
from t5_export.exporters.saved_model.writer import SavedModelWriter
from t5_export.models.base import SourceModel
from t5_export.models.text import MeshOnlyModel, Seq2SeqModel, TextModel, require_seq2seq
from t5_export.quantization import Precision

_WHERE_BFLOAT16_BELONGS = (
    "Serve this bfloat16 export on a CPU with AMX or AVX-512 BF16, such as Sapphire Rapids or Zen 4, "
    "with TensorFlow's oneDNN left on. Anywhere else it is slower than float32."
)


@dataclasses.dataclass(frozen=True)
class NativeWriter(SavedModelWriter):
    engine: ClassVar[str] = "native"
    leaves_no_state: ClassVar[bool] = True

    model: Seq2SeqModel
    precision: Precision
    instance_key: bool
    row_errors: bool = False

    def write_graph(self, directory: str) -> tuple[str, ...]:
        from t5_export.exporters.saved_model.native import saving

        kept = quantization.matrices_kept_in_float(self.model, self.precision)
        saving.save(self.model, directory, self.precision.bits, kept, self.instance_key, self.row_errors)
        return quantization.notes_on(kept) + (_WHERE_BFLOAT16_BELONGS,) * (self.precision.bits == 16)

    def needs(self) -> tuple[int, int]:
        stored = self.precision.stored_bytes(self.model)
        # At load, all of int8 becomes float32, and at most a quarter of bfloat16.
        widened = {None: 0, 8: 4, 16: 1}[self.precision.bits] * self.model.parameter_count
        return stored, stored + widened + 10**9


@dataclasses.dataclass(frozen=True, kw_only=True)
class SavedModelExporter(Exporter):
    target: ClassVar[str] = "saved_model"

    engine: str = "auto"
    quantize: str = "none"
    instance_key: bool = False
    # A bad row gets an `error` output instead of failing its request, and so a server's whole batch.
    row_errors: bool = False

    def plan(self, model: SourceModel) -> Plan:
        assert isinstance(model, TextModel)
        if self.engine not in self.engines:
            raise InputError(f"SavedModelExporter has no engine {self.engine!r}.\nUse 'auto' or 'native'.")
        if self.quantize == "int4":
            raise InputError("a SavedModel cannot hold int4 weights.\nUse --quantize=int8, or --target=onnx.")
        refuse_rules(model)
        attempts = quantization.attempts(self.quantize)
        is_quantized = attempts[0].bits is not None
        estimator: tuple[Writer, ...] = ()
        # The estimator has no output for a row's error. If it cuts its inputs, no row has one.
        needs_native = (
            is_quantized or model.policy.choices or (self.row_errors and not model.policy.defaults.truncate)
        )
        if self.engine == "auto" and model.mesh and not needs_native:
            estimator = (EstimatorWriter(model, instance_key=self.instance_key),)
        if isinstance(model, MeshOnlyModel):
            refuse_choices(model)
            if self.row_errors and not model.policy.defaults.truncate:
                raise InputError(
                    "Mesh-TF's estimator cannot report a row's error, and only it can run this model, "
                    f"because {model.reason}.\nLeave row_errors out, or pass --truncate so that no row fails."
                )
        if isinstance(model, MeshOnlyModel) and estimator:
            return Plan(estimator, (f"The estimator engine was used, because {model.reason}.",))
        model = require_seq2seq(model)
        native = tuple(
            NativeWriter(model, precision, self.instance_key, self.row_errors) for precision in attempts
        )
        return Plan(native + estimator, is_quantized=is_quantized)
