"""The operations of `wiring` that the encoder and the decoder share, in standard ops.

ONNX Runtime's own fused attention and norms made T5-Small at most 1.16 times as fast, on one thread.
"""

import math

import numpy as np
from onnx import TensorProto

from t5_export.exporters.onnx.graph import Dimensions, Graph
from t5_export.exporters.onnx.products import Products, ScaledRows
from t5_export.models.fusion import MASKED
from t5_export.quantization.balancing import unbalancer_of
from t5_export.runtime.description.architecture import Architecture, Stack, bias_of

_KEYS_AND_VALUES = ("keys", "values")
_DIPS = {"gelu": 0.17, "gelu_tanh": 0.171, "silu": 0.279}  # How far below zero each can go.


class Layers:
    def __init__(self, architecture: Architecture, graph: Graph, stack: Stack) -> None:
        self.architecture = architecture
        self.graph = graph
        self.op = graph.op
        self.heads, self.head_size = (
            architecture.attention(stack).num_heads,
            architecture.attention(stack).head_size,
        )
        self.inner_size = self.heads * self.head_size
        self.products = Products(graph)

    def add_and_norm(self, x: str, change: str | None, name: str, replaces: bool) -> tuple[str, str]:
        total = self.op("Add", x, change) if change else x
        normed = self._norm(total, name)
        return normed if replaces else total, normed

    def _norm(self, total: str, name: str) -> str:
        op, epsilon, weight = self.op, self.architecture.norm_epsilon, self.graph.weight(name)
        if self.architecture.norm == "layer":
            bias = self.graph.weight(bias_of(name))
            return op("LayerNormalization", total, weight, bias, epsilon=epsilon)
        mean_square = op("ReduceMean", op("Pow", total, 2.0), [-1])
        return op("Mul", op("Div", total, op("Sqrt", op("Add", mean_square, epsilon))), weight)

    def project(self, x: str, name: str) -> str:
        return self.products.scaled(self.products.project(ScaledRows(x), name))

    def feed_forward(self, x: str, block: str) -> str:
        architecture, products = self.architecture, self.products
        hidden = products.project(ScaledRows(x), f"{block}.wi")
        if architecture.activation == "relu" and not architecture.gated:
            return products.scaled(products.project_after_relu(hidden, f"{block}.wo"))
        if architecture.gated:
            gate, linear = self.split(hidden.values, 2)
            activated = self._activated(products.scaled(ScaledRows(gate, hidden.scale)))
            inner = ScaledRows(self.op("Mul", activated, linear), hidden.scale)
            return products.scaled(products.project(inner, f"{block}.wo"))
        activated = self._activated(products.scaled(hidden))
        dip = _DIPS[architecture.activation]
        return products.scaled(products.project_after_dip(activated, f"{block}.wo", dip))

    def _activated(self, x: str) -> str:
        op, activation = self.op, self.architecture.activation
        if activation == "relu":
            return op("Relu", x)
        if activation == "silu":
            return op("Mul", x, op("Sigmoid", x))
        if activation == "gelu":
            curve = op("Erf", op("Div", x, math.sqrt(2)))
        else:
            cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
            curve = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
        return op("Mul", op("Mul", x, 0.5), op("Add", curve, 1.0))

    def attend(self, q: str, k: str, v: str, bias: str) -> str:
        """[batch, queries, inner] over keys and values by head. Returns [batch x queries, inner]."""
        op = self.op
        scores = op("MatMul", self.by_head(q), op("Transpose", k, perm=[0, 1, 3, 2]))
        context = op("MatMul", op("Softmax", op("Add", scores, bias), axis=-1), v)
        return op("Reshape", op("Transpose", context, perm=[0, 2, 1, 3]), [-1, self.inner_size])

    def padding_bias(self, mask: str) -> str:
        """[batch, 1, 1, keys] for a [batch, keys] mask."""
        is_real = self.op("Cast", self.op("Unsqueeze", mask, [1, 2]), to=TensorProto.BOOL)
        return self.op("Where", is_real, 0.0, MASKED)

    def look_up(self, stack: Stack, ids: str, positions: str) -> str:
        """The vectors of [tokens] ids at those positions."""
        table = self.architecture.table_name(stack)
        x = self.unbalanced(self.products.look_up(ids, table), table)
        if self.architecture.stack(stack).embedding_scale != 1:
            x = self.op("Mul", x, self.architecture.stack(stack).embedding_scale)
        if not self.architecture.stack(stack).position_table:
            return x
        vectors = self.op("Gather", self.graph.weight(f"{stack}.positions"), positions)
        if (positionless := self.architecture.positionless_id) is not None:
            vectors = self.op(
                "Where", self.op("Unsqueeze", self.op("Equal", ids, positionless), [1]), 0.0, vectors
            )
        return self.op("Add", x, vectors)

    def unbalanced(self, x: str, name: str) -> str:
        """Undoes `quantization.balancing` where a value leaves the products that it was balanced for."""
        name = unbalancer_of(name)
        return self.op("Mul", x, self.graph.weight(name)) if self.graph.has_weight(name) else x

    def offsets(self, queries: str, length: str) -> str:
        """[1, queries, keys]: key position less query position, given the queries' positions."""
        return self.op("Sub", self.op("Range", 0, length, 1), self.op("Unsqueeze", queries, [0, 2]))

    def position_biases(self, stack: Stack, offsets: str) -> dict[str, str]:
        """Each table's [1, heads, queries, keys] bias."""
        if not (buckets := self.architecture.attention(stack).buckets):
            return {}
        reach, layers = buckets.reach, range(len(self.architecture.stack(stack).layers))
        entries = self.op("Clip", self.op("Add", offsets, reach), 0, 2 * reach)
        return {
            name: self.op("Transpose", self.op("Gather", self.graph.weight(name), entries), perm=[0, 3, 1, 2])
            for name in dict.fromkeys(self.architecture.position_bias_name(stack, layer) for layer in layers)
        }

    def cache_inputs(self, name: str, rows: str, length: str) -> list[str]:
        shape: Dimensions = [rows, self.heads, length, self.head_size]
        return [self.graph.input(f"{name}.{part}", np.float32, shape) for part in _KEYS_AND_VALUES]

    def cache_outputs(self, name: str, pair: list[str], rows: str, length: str) -> None:
        for part, value in zip(_KEYS_AND_VALUES, pair, strict=True):
            self.graph.output(f"{name}.{part}", value, np.float32, [rows, self.heads, length, self.head_size])

    def split(self, x: str, parts: int) -> list[str]:
        """Values that lie side by side along the last axis."""
        return self.graph.ops("Split", parts, x, axis=-1, num_outputs=parts)

    def by_head(self, x: str) -> str:
        """[batch, length, inner] as [batch, heads, length, head_size]."""
        return self.op(
            "Transpose", self.op("Reshape", x, [0, 0, self.heads, self.head_size]), perm=[0, 2, 1, 3]
        )

    def size_of(self, x: str, axis: int) -> str:
        return self.op("Gather", self.op("Shape", x), axis)
