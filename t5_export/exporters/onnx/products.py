"""Products with a weight matrix, in whichever precision it was stored.

No activation scale is shared among rows: ONNX Runtime's own DynamicQuantizeMatMul takes one for the
whole tensor, which makes a row's answer depend on its batch.
"""

import dataclasses

import numpy as np
from onnx import TensorProto

from t5_export.exporters.onnx.graph import Graph
from t5_export.exporters.onnx.weights import TRANSPOSED
from t5_export.quantization.balancing import balancer_of
from t5_export.runtime.description.architecture import bias_of
from t5_export.runtime.description.weights import INT4_BLOCK

_ZERO_LEVEL = np.uint8(128)
_LEVELS_FOR_A_DIP = 24  # Of the 255, for what GELU and SiLU leave below zero.


@dataclasses.dataclass(frozen=True)
class ScaledRows:
    """A [rows, width] value, which may still have to be multiplied by a positive [rows, 1] `scale`."""

    values: str
    scale: str | None = None
    # The same product from one op, already scaled. A graph keeps only the form that is used.
    fused: str | None = None


class Products:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._rounded: dict[str, tuple[str, str]] = {}

    def scaled(self, x: ScaledRows) -> str:
        return x.fused or (self._graph.op("Mul", x.values, x.scale) if x.scale else x.values)

    def project(self, x: ScaledRows, name: str, bias: str | None = None) -> ScaledRows:
        """Leaves the rows' scales to the caller, who may be able to save a pass over a wide result."""
        graph = self._graph
        if graph.has_weight(balancer_of(name)):
            x = ScaledRows(graph.op("Mul", x.values, graph.weight(balancer_of(name))), x.scale)
        return self._with_bias(self._product(x, name), bias or bias_of(name))

    def project_after_relu(self, x: ScaledRows, name: str) -> ScaledRows:
        if not self._graph.has_weight(f"{name}.int8"):
            return self.project(ScaledRows(self._graph.op("Relu", x.values), x.scale), name)
        # Rounding to unsigned levels is the ReLU, and leaves all eight bits to the positive side.
        return self._lopsided_product(x, name, zero=0, least_peak=1e-20)

    def project_after_dip(self, values: str, name: str, dip: float) -> ScaledRows:
        """For values that are never further than `dip` below zero, and so need few levels there."""
        if not self._graph.has_weight(f"{name}.int8"):
            return self.project(ScaledRows(values), name)
        least_peak = dip * (255 - _LEVELS_FOR_A_DIP) / _LEVELS_FOR_A_DIP
        return self._lopsided_product(ScaledRows(values), name, _LEVELS_FOR_A_DIP, least_peak)

    def _lopsided_product(self, x: ScaledRows, name: str, zero: int, least_peak: float) -> ScaledRows:
        op, steps = self._graph.op, 255 - zero
        peak = op("Max", op("ReduceMax", x.values, [1]), least_peak)
        levels = op("QuantizeLinear", op("Div", x.values, peak), 1 / steps, np.uint8(zero))
        product = self._int8_product(x, levels, peak, name, 127 / steps, np.uint8(zero))
        return self._with_bias(product, bias_of(name))

    def _with_bias(self, x: ScaledRows, bias: str) -> ScaledRows:
        if not self._graph.has_weight(bias):
            return x
        return ScaledRows(self._graph.op("Add", self.scaled(x), self._graph.weight(bias)))

    def _product(self, x: ScaledRows, name: str) -> ScaledRows:
        graph = self._graph
        if graph.has_weight(name) and name in TRANSPOSED:
            return ScaledRows(graph.op("Gemm", x.values, graph.weight(name), transB=1), x.scale)
        if graph.has_weight(name):
            return ScaledRows(graph.op("MatMul", x.values, graph.weight(name)), x.scale)
        if graph.has_weight(f"{name}.int4"):
            stored = graph.weight(f"{name}.int4"), graph.weight(f"{name}.scales")
            sizes = {"K": graph.input_width(name), "N": graph.weight_shape(stored[0])[0], "bits": 4}
            product = graph.op(
                "com.microsoft.MatMulNBits",
                x.values,
                *stored,
                **sizes,
                block_size=INT4_BLOCK,
                accuracy_level=4,
            )
            return ScaledRows(product, x.scale)
        return self._int8_product(x, *self.rounded(x.values), name, 1.0, _ZERO_LEVEL)

    def rounded(self, values: str) -> tuple[str, str]:
        """Each row in 8 bits, and its largest magnitude."""
        op = self._graph.op
        if values not in self._rounded:
            peak = op("ReduceMax", op("Abs", values), [1])
            self._rounded[values] = op("QuantizeLinear", op("Div", values, peak), 1 / 127, _ZERO_LEVEL), peak
        return self._rounded[values]

    def _int8_product(
        self, x: ScaledRows, levels: str, peak: str, name: str, step: float, zero: np.uint8
    ) -> ScaledRows:
        graph = self._graph
        matrix, scales = graph.weight(f"{name}.int8"), graph.weight(f"{name}.scales")
        if name in TRANSPOSED:
            matrix = graph.op("Transpose", matrix)  # ONNX Runtime does this once, at load.
        if step != 1:
            scales = graph.op("Mul", scales, step)  # And this.
        row_scales = graph.op("Mul", peak, x.scale) if x.scale else peak
        unscaled, fused = (
            graph.op("com.microsoft.MatMulIntegerToFloat", levels, matrix, scale, scales, zero)
            for scale in (1.0, row_scales)
        )
        return ScaledRows(unscaled, row_scales, fused)

    def look_up(self, ids: str, name: str) -> str:
        """The rows of a [token, width] table, as [ids, width]."""
        graph = self._graph
        if graph.has_weight(name):
            return graph.op("Gather", graph.weight(name), ids)
        levels = graph.op("Gather", graph.weight(f"{name}.int8"), ids)
        scales = graph.op("Gather", graph.weight(f"{name}.scales"), graph.op("Unsqueeze", ids, [1]))
        return graph.op("Mul", graph.op("Cast", levels, to=TensorProto.FLOAT), graph.op("Mul", scales, 127.0))
