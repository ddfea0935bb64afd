"""Products with a weight matrix, in whichever precision it was stored.

No activation scale is shared among rows: ONNX Runtime's own DynamicQuantizeMatMul takes one for the
whole tensor, which makes a row's answer depend on its batch.
"""

import dataclasses

import numpy as np
from onnx import TensorProto

from t5_export.exporters.onnx.graph import Graph
from t5_export.exporters.onnx.weights import INT4_BLOCK, TRANSPOSED

_ZERO_LEVEL = np.uint8(128)


@dataclasses.dataclass(frozen=True)
class Rows:
    """A [rows, width] value, which may have been divided by a positive [rows, 1] `scale`."""

    values: str
    width: int
    scale: str | None = None


class Products:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._rounded: dict[str, tuple[str, str]] = {}

    def project(self, x: str, width: int, name: str) -> str:
        return self.scaled(self.project_unscaled(Rows(x, width), name))

    def scaled(self, x: Rows) -> str:
        return self._graph.op("Mul", x.values, x.scale) if x.scale else x.values

    def project_unscaled(self, x: Rows, name: str) -> Rows:
        """Leaves the rows' scales to the caller, who may be able to save a pass over a wide result."""
        graph = self._graph
        if graph.has_weight(name) and name == TRANSPOSED:
            product = graph.op("Gemm", x.values, graph.weight(name), transB=1)
            return Rows(product, graph.weight_shape(name)[0], x.scale)
        if graph.has_weight(name):
            return Rows(
                graph.op("MatMul", x.values, graph.weight(name)), graph.weight_shape(name)[1], x.scale
            )
        if graph.has_weight(f"{name}.int4"):
            columns = graph.weight_shape(f"{name}.int4")[0]
            stored = graph.weight(f"{name}.int4"), graph.weight(f"{name}.scales")
            sizes = {"K": x.width, "N": columns, "bits": 4, "block_size": INT4_BLOCK, "accuracy_level": 4}
            return Rows(graph.op("com.microsoft.MatMulNBits", x.values, *stored, **sizes), columns, x.scale)
        if x.values not in self._rounded:
            peak = graph.op("ReduceMax", graph.op("Abs", x.values), [1])
            levels = graph.op("QuantizeLinear", graph.op("Div", x.values, peak), 1 / 127, _ZERO_LEVEL)
            self._rounded[x.values] = levels, peak
        return self._int8_product(x, *self._rounded[x.values], name, 1.0, _ZERO_LEVEL)

    def project_after_relu(self, x: Rows, name: str) -> Rows:
        graph = self._graph
        if not graph.has_weight(f"{name}.int8"):
            return self.project_unscaled(dataclasses.replace(x, values=graph.op("Relu", x.values)), name)
        # Rounding to unsigned levels is the ReLU, and leaves all eight bits to the positive side.
        peak = graph.op("Max", graph.op("ReduceMax", x.values, [1]), 1e-20)
        levels = graph.op("QuantizeLinear", graph.op("Div", x.values, peak), 1 / 255, np.uint8(0))
        return self._int8_product(x, levels, peak, name, 127 / 255, np.uint8(0))

    def _int8_product(self, x: Rows, levels: str, peak: str, name: str, step: float, zero: np.uint8) -> Rows:
        graph = self._graph
        matrix, scales = graph.weight(f"{name}.int8"), graph.weight(f"{name}.scales")
        if name == TRANSPOSED:
            matrix = graph.op("Transpose", matrix)  # ONNX Runtime does this once, at load.
        product = graph.op("com.microsoft.MatMulIntegerToFloat", levels, matrix, step, scales, zero)
        scale = graph.op("Mul", peak, x.scale) if x.scale else peak
        return Rows(product, graph.weight_shape(scales)[0], scale)

    def look_up(self, ids: str, name: str) -> str:
        """The rows of a [token, width] table, as [ids, width]."""
        graph = self._graph
        if graph.has_weight(name):
            return graph.op("Gather", graph.weight(name), ids)
        levels = graph.op("Gather", graph.weight(f"{name}.int8"), ids)
        scales = graph.op("Gather", graph.weight(f"{name}.scales"), graph.op("Unsqueeze", ids, [1]))
        return graph.op("Mul", graph.op("Cast", levels, to=TensorProto.FLOAT), graph.op("Mul", scales, 127.0))
