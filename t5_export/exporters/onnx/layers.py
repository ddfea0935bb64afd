"""The operations of `wiring` that the encoder and the decoder share, in standard ops.

ONNX Runtime's own fused attention and norms made T5-Small at most 1.16 times as fast, on one thread.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from t5_export.exporters.onnx.graph import Dimensions, Graph
from t5_export.exporters.onnx.products import Products, ScaledRows
from t5_export.models.fusion import MASKED
from t5_export.quantization.balancing import unbalancer_of
from t5_export.runtime.api.limits import MAX_LENGTH
from t5_export.runtime.description.architecture import Architecture, AttentionSpec, Rotary, Stack, bias_of

_KEYS_AND_VALUES = ("keys", "values")
_DIPS = {"gelu": 0.17, "gelu_tanh": 0.171, "silu": 0.279}  # How far below zero each can go.
THE_END = np.iinfo(np.int64).max


class Attended(NamedTuple):
    context: str  # [tokens, heads x head_size]
    log_total: str  # [tokens, heads, 1]: the logarithm of the softmax's denominator.


class Layers:
    positions: str  # Of each token.

    def __init__(self, architecture: Architecture, graph: Graph, stack: Stack) -> None:
        self.architecture, self.graph, self.stack = architecture, graph, stack
        self.op = graph.op
        self.products = Products(graph)
        self._turns: dict[Rotary, tuple[str, str]] = {}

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
            gate, linear = self.graph.ops("Split", 2, hidden.values, axis=-1, num_outputs=2)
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

    def split(self, fused: str, parts: str, attention: AttentionSpec) -> list[str]:
        widths = [heads * attention.head_size for heads in attention.head_counts(parts)]
        return self.graph.ops("Split", len(parts), fused, widths, axis=-1)

    def join(self, parts: Sequence[str]) -> str:
        return self.op("Concat", *parts, axis=-1)

    def norm_heads(self, x: str, name: str, attention: AttentionSpec) -> str:
        op, heads = self.op, self.op("Reshape", x, [0, -1, attention.head_size])
        mean_square = op("Div", op("ReduceSum", op("Mul", heads, heads), [-1]), float(attention.d_kv))
        normed = op("Div", heads, op("Sqrt", op("Add", mean_square, self.architecture.norm_epsilon)))
        return op("Reshape", op("Mul", normed, self.graph.weight(name)), [0, -1])

    def rotate(self, x: str, attention: AttentionSpec) -> str:
        rotary = attention.rotary
        assert rotary is not None
        op, half, padding = self.op, attention.d_kv // 2, attention.head_size - attention.d_kv
        if rotary not in self._turns:
            rates = rotary.frequencies(attention.d_kv)
            positions = op("Cast", op("Unsqueeze", self.positions, [1, 2]), to=TensorProto.FLOAT)
            angles = op("Mul", positions, np.pad(np.concatenate([-rates, rates]), (0, padding)))
            self._turns[rotary] = op("Cos", angles), op("Sin", angles)
        (cos, sin), heads = self._turns[rotary], op("Reshape", x, [0, -1, attention.head_size])
        sizes = [half, half, padding] if padding else [half, half]
        first, second, *rest = self.graph.ops("Split", len(sizes), heads, sizes, axis=-1)
        partners = self.join([second, first, *rest])
        return op("Reshape", op("Add", op("Mul", heads, cos), op("Mul", partners, sin)), [0, -1])

    def attend(self, q: str, k: str, v: str, bias: str, attention: AttentionSpec) -> Attended:
        """[batch, queries, heads x head_size] over keys and values by head."""
        op, q, heads = self.op, self.by_head(q, attention), attention.num_heads

        def product(x: str, cached: str) -> str:
            if attention.kv_heads == heads:
                return op("MatMul", x, cached)
            # A group's heads go as one head's queries, so that no key or value is copied.
            last = op("Shape", x, start=-1)
            grouped = op("Reshape", x, op("Concat", [0, attention.kv_heads, -1], last, axis=0))
            shape = op("Concat", op("Shape", x, end=-1), [-1], axis=0)
            return op("Reshape", op("MatMul", grouped, cached), shape)

        def by_token(x: str, *shape: int) -> str:
            return op("Reshape", op("Transpose", x, perm=[0, 2, 1, 3]), [-1, *shape])

        scores = op(
            "Add", self.capped(product(q, op("Transpose", k, perm=[0, 1, 3, 2])), attention.cap), bias
        )
        shares = op("Softmax", scores, axis=-1)
        log_total = op("Sub", op("ReduceMax", scores, [-1]), op("Log", op("ReduceMax", shares, [-1])))
        return Attended(
            by_token(product(shares, v), heads * attention.head_size), by_token(log_total, heads, 1)
        )

    def merged(self, one: Attended, other: Attended) -> str:
        """The context that one softmax over the keys of both would give."""
        op, head_size = self.op, self.architecture.attention(self.stack).head_size
        shares = op("Softmax", self.join([one.log_total, other.log_total]), axis=-1)
        parts = [
            op("Mul", op("Reshape", own.context, [0, -1, head_size]), share)
            for own, share in zip(
                (one, other), self.graph.ops("Split", 2, shares, [1, 1], axis=-1), strict=True
            )
        ]
        return op("Reshape", op("Add", *parts), [0, -1])

    def capped(self, x: str, cap: float | None) -> str:
        return self.op("Mul", self.op("Tanh", self.op("Div", x, float(cap))), float(cap)) if cap else x

    def padding_bias(self, mask: str) -> str:
        """[batch, 1, 1, keys] for a [batch, keys] mask."""
        is_real = self.op("Cast", self.op("Unsqueeze", mask, [1, 2]), to=TensorProto.BOOL)
        return self.op("Where", is_real, 0.0, MASKED)

    def look_up(self, ids: str) -> str:
        """The vectors of [tokens] ids."""
        op, architecture, stack = self.op, self.architecture, self.stack
        table, own = architecture.table_name(stack), architecture.stack(stack)

        def replaced(x: str, token: int, by: str | float) -> str:
            return op("Where", op("Unsqueeze", op("Equal", ids, token), [1]), by, x)

        x = self.unbalanced(self.products.look_up(ids, table), table)
        if own.embedding_scale != 1:
            x = op("Mul", x, own.embedding_scale)
        if architecture.own_vector_id is not None:
            x = replaced(x, architecture.own_vector_id, self.graph.weight(f"{stack}.own_vector"))
        if not own.position_table:
            return x
        vectors = op("Gather", self.graph.weight(f"{stack}.positions"), self.positions)
        if architecture.positionless_id is not None:
            vectors = replaced(vectors, architecture.positionless_id, 0.0)
        return op("Add", x, vectors)

    def unbalanced(self, x: str, name: str) -> str:
        """Undoes `quantization.balancing` where a value leaves the products that it was balanced for."""
        name = unbalancer_of(name)
        return self.op("Mul", x, self.graph.weight(name)) if self.graph.has_weight(name) else x

    def offsets(self, queries: str, keys: str) -> str:
        """[1, queries, keys]: key position less query position."""
        return self.op("Sub", keys, self.op("Unsqueeze", queries, [0, 2]))

    def position_biases(self, layer: int, offsets: str) -> list[str]:
        """To add to the layer's scores, each [1, heads or 1, queries, keys]: its mask and its buckets."""
        op, attention = self.op, self.architecture.attention(self.stack, layer)
        biases, window = [], attention.window
        if self.stack == "decoder" and (window or not attention.buckets):  # A table masks the future itself.
            window = (window[0] if window else MAX_LENGTH, 0)
        if window:
            is_seen = op("Equal", op("Clip", offsets, -window[0], window[1]), offsets)
            biases.append(op("Where", op("Unsqueeze", is_seen, [1]), 0.0, MASKED))
        return [*biases, self.bucket_bias(layer, offsets)] if attention.buckets else biases

    def bucket_bias(self, layer: int, offsets: str, part: str = "position_bias") -> str:
        """[batch, heads, queries, keys] for [batch, queries, keys] offsets."""
        op, table = self.op, self.architecture.position_bias_name(self.stack, layer, part)
        reach = self.graph.weight_shape(table)[0] // 2
        entries = op("Clip", op("Add", offsets, reach), 0, 2 * reach)
        return op("Transpose", op("Gather", self.graph.weight(table), entries), perm=[0, 3, 1, 2])

    def cache_inputs(self, name: str, rows: str, length: str) -> list[str]:
        shape = self._cache_shape(rows, length)
        return [self.graph.input(f"{name}.{part}", np.float32, shape) for part in _KEYS_AND_VALUES]

    def cache_outputs(self, name: str, pair: list[str], rows: str, length: str) -> None:
        for part, value in zip(_KEYS_AND_VALUES, pair, strict=True):
            self.graph.output(f"{name}.{part}", value, np.float32, self._cache_shape(rows, length))

    def _cache_shape(self, rows: str, length: str) -> Dimensions:
        attention = self.architecture.attention("decoder")
        return [rows, attention.kv_heads, length, attention.head_size]

    def by_head(self, x: str, attention: AttentionSpec) -> str:
        """[batch, length, heads x head_size] as [batch, heads, length, head_size]."""
        return self.op("Transpose", self.op("Reshape", x, [0, 0, -1, attention.head_size]), perm=[0, 2, 1, 3])

    def size_of(self, x: str, axis: int) -> str:
        return self.op("Gather", self.op("Shape", x), axis)
