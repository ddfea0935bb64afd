"""T5's arithmetic in ONNX. It has the same shape and names as the NumPy and TensorFlow versions.

States are [tokens, d_model] with no padding; only attention sees a batch.
"""

from typing import Any

import numpy as np
from onnx import TensorProto

from t5_export.exporters.onnx.graph import Graph
from t5_export.exporters.onnx.products import Products, Rows
from t5_export.exporters.onnx.weights import head_size
from t5_export.models.layout import MASKED
from t5_export.models.model import Architecture

_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "relu": ("Relu", {}),
    "gelu": ("com.microsoft.Gelu", {}),
    "gelu_tanh": ("com.microsoft.FastGelu", {}),
    "silu": ("com.microsoft.QuickGelu", {"alpha": 1.0}),
}
_PAIR = ("keys", "values")


class Transformer:
    def __init__(self, architecture: Architecture, graph: Graph) -> None:
        self._architecture = architecture
        self._graph = graph
        self._op = graph.op
        self._products = Products(graph)
        self._heads, self._head_size = architecture.num_heads, head_size(architecture)
        self._inner = self._heads * self._head_size
        # T5 folds the 1/sqrt(d_kv) into the query's initial values, so there is no scaling here.
        self._attention: dict[str, Any] = {"num_heads": self._heads, "scale": 1.0}

    def encode(self) -> None:
        graph, op, width = self._graph, self._op, self._architecture.d_model
        ids = graph.input("input_ids", np.int64, ["batch", "length"])
        mask = graph.input("attention_mask", np.int64, ["batch", "length"])
        flat = op("Reshape", mask, [-1])
        real_positions = op("Reshape", op("NonZero", flat), [-1])
        slots = op("Reshape", op("Sub", op("CumSum", flat, 0), 1), op("Shape", mask))
        padding_bias = self._padding_bias(mask)
        biases = self._position_biases("encoder", 0, op("Gather", op("Shape", ids), 1))
        biases = {name: op("Add", bias, padding_bias) for name, bias in biases.items()}
        x, change = self._embed(op("Gather", op("Reshape", ids, [-1]), real_positions))
        for layer in range(self._architecture.encoder_layers):
            block = f"encoder.{layer}.self_attention"
            x, normed = self._add_and_norm(x, change, f"{block}.norm")
            qkv = op("Gather", self._products.project(normed, width, f"{block}.qkv"), slots)
            q, k, v = graph.ops("Split", [True] * 3, qkv, axis=2, num_outputs=3)
            context = self._attend(q, k, v, biases[self._architecture.position_bias_name("encoder", layer)])
            change = self._products.project(op("Gather", context, real_positions), self._inner, f"{block}.o")
            x, change = self._feed_forward(x, change, f"encoder.{layer}.feed_forward")
        _, states = self._add_and_norm(x, change, "encoder.final_norm")
        graph.output("states", self._unbalanced(states, "encoder.final_norm"), np.float32, ["tokens", width])
        self._remember(states, slots)

    def _remember(self, states: str, slots: str) -> None:
        graph, op = self._graph, self._op
        for layer in range(self._architecture.decoder_layers):
            kv = self._products.project(
                states, self._architecture.d_model, f"decoder.{layer}.cross_attention.kv"
            )
            kv = op("Reshape", op("Gather", kv, slots), [0, 0, 2 * self._heads, self._head_size])
            halves = graph.ops(
                "Split", [True] * 2, op("Transpose", kv, perm=[0, 2, 1, 3]), axis=1, num_outputs=2
            )
            for part, value in zip(_PAIR, halves, strict=True):
                graph.output(f"memory.{layer}.{part}", value, np.float32, self._by_head("batch", "length"))

    def decode(self) -> None:
        graph, op, width = self._graph, self._op, self._architecture.d_model
        ids = graph.input("ids", np.int64, ["rows", "new"])
        past = graph.input("past_length", np.int64, [])
        mask = graph.input("attention_mask", np.int64, ["batch", "length"])
        shape, batch = op("Shape", ids), op("Shape", mask, end=1)
        new = op("Gather", shape, 1)
        total = op("Cast", op("Add", past, new), to=TensorProto.INT32)
        last_positions = op("Expand", op("Sub", total, np.int32(1)), op("Shape", ids, end=1))
        self_shape, cross_shape = (
            op("Concat", shape, [-1], axis=0),
            op("Concat", batch, [-1, self._inner], axis=0),
        )
        queries = op("Div", op("Size", ids), batch)
        padding_bias = op("Expand", self._padding_bias(mask), op("Concat", queries, [1], axis=0))
        biases = self._position_biases("decoder", past, new)
        x, change = self._embed(op("Reshape", ids, [-1]))
        for layer in range(self._architecture.decoder_layers):
            block = f"decoder.{layer}.self_attention"
            x, normed = self._add_and_norm(x, change, f"{block}.norm")
            qkv = op("Reshape", self._products.project(normed, width, f"{block}.qkv"), self_shape)
            cache = [
                graph.input(f"past.{layer}.{p}", np.float32, self._by_head("rows", "room")) for p in _PAIR
            ]
            bias = biases[self._architecture.position_bias_name("decoder", layer)]
            context, *grown = graph.ops(
                "com.microsoft.GroupQueryAttention",
                [True] * 3,
                *(qkv, "", "", *cache, last_positions, total, "", "", "", bias),
                kv_num_heads=self._heads,
                **self._attention,
            )
            for part, value in zip(_PAIR, grown, strict=True):
                graph.output(f"present.{layer}.{part}", value, np.float32, self._by_head("rows", "new_room"))
            change = self._products.project(
                op("Reshape", context, [-1, self._inner]), self._inner, f"{block}.o"
            )

            block = f"decoder.{layer}.cross_attention"
            x, normed = self._add_and_norm(x, change, f"{block}.norm")
            q = op("Reshape", self._products.project(normed, width, f"{block}.q"), cross_shape)
            k, v = (
                graph.input(f"memory.{layer}.{p}", np.float32, self._by_head("batch", "length"))
                for p in _PAIR
            )
            change = self._products.project(self._attend(q, k, v, padding_bias), self._inner, f"{block}.o")
            x, change = self._feed_forward(x, change, f"decoder.{layer}.feed_forward")
        _, normed = self._add_and_norm(x, change, "decoder.final_norm")
        logits = self._products.project_unscaled(Rows(normed, width), self._architecture.head_name)
        ones = (
            op("Expand", 1.0, op("Concat", op("Shape", normed, end=1), [1], axis=0))
            if not logits.scale
            else ""
        )
        graph.output("unscaled_logits", logits.values, np.float32, ["rows_x_new", logits.width])
        graph.output("logit_scales", logits.scale or ones, np.float32, ["rows_x_new", 1])

    def _by_head(self, rows: str, length: str) -> list[int | str]:
        return [rows, self._heads, length, self._head_size]

    def _embed(self, ids: str) -> tuple[str, str]:
        """The states, and an empty change for the first norm to add."""
        x = self._unbalanced(self._products.look_up(ids, "embedding"), "embedding")
        return x, self._op("Mul", x, 0.0)

    def _unbalanced(self, x: str, name: str) -> str:
        """Undoes `quantization.balancing` where a value leaves the products that it was balanced for."""
        name = f"{name}.unbalance"
        return self._op("Mul", x, self._graph.weight(name)) if self._graph.has_weight(name) else x

    def _add_and_norm(self, x: str, change: str, name: str) -> tuple[str, str]:
        normed, total = self._graph.ops(
            "com.microsoft.SkipSimplifiedLayerNormalization",
            (True, False, False, True),
            *(x, change, self._graph.weight(name)),
            epsilon=self._architecture.norm_epsilon,
        )
        return total, normed

    def _feed_forward(self, x: str, change: str, block: str) -> tuple[str, str]:
        architecture, products = self._architecture, self._products
        x, normed = self._add_and_norm(x, change, f"{block}.norm")
        hidden = products.project_unscaled(Rows(normed, architecture.d_model), f"{block}.wi")
        if architecture.activation == "relu" and not architecture.gated:
            return x, products.scaled(products.project_after_relu(hidden, f"{block}.wo"))
        kind, attributes = _ACTIVATIONS[architecture.activation]
        if architecture.gated:
            gate, linear = self._graph.ops("Split", [True] * 2, hidden.values, axis=1, num_outputs=2)
            activated = self._op(
                kind, products.scaled(Rows(gate, architecture.d_ff, hidden.scale)), **attributes
            )
            inner = Rows(self._op("Mul", activated, linear), architecture.d_ff, hidden.scale)
        else:
            inner = Rows(self._op(kind, products.scaled(hidden), **attributes), architecture.d_ff)
        return x, products.scaled(products.project_unscaled(inner, f"{block}.wo"))

    def _attend(self, q: str, k: str, v: str, bias: str) -> str:
        context = self._op("com.microsoft.MultiHeadAttention", q, k, v, "", "", bias, **self._attention)
        return self._op("Reshape", context, [-1, self._inner])

    def _position_biases(self, stack: str, past: str | int, new: str) -> dict[str, str]:
        """Each table's [1, heads, new, past + new] bias."""
        op, architecture = self._op, self._architecture
        total, reach = op("Add", past, new), architecture.position_max_distance
        queries = op("Unsqueeze", op("Range", past, total, 1), [0, 2])
        rows = op("Clip", op("Sub", op("Range", reach, op("Add", total, reach), 1), queries), 0, 2 * reach)
        depth = architecture.encoder_layers if stack == "encoder" else architecture.decoder_layers
        names = dict.fromkeys(architecture.position_bias_name(stack, layer) for layer in range(depth))
        return {
            name: op("Transpose", op("Gather", self._graph.weight(name), rows), perm=[0, 3, 1, 2])
            for name in names
        }

    def _padding_bias(self, mask: str) -> str:
        is_real = self._op("Cast", self._op("Unsqueeze", mask, [1, 2]), to=TensorProto.BOOL)
        return self._op("Where", is_real, 0.0, MASKED)
