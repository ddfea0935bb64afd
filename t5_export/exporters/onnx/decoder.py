"""The graph of `decoder.onnx`, whose rows are all of one age."""

import functools

import numpy as np

from t5_export.exporters.onnx.graph import Graph
from t5_export.exporters.onnx.layers import THE_END, Attended, Layers
from t5_export.exporters.onnx.products import ScaledRows
from t5_export.runtime.description import wiring
from t5_export.runtime.description.architecture import LOGIT_BIAS, Architecture

_TOKEN_AXIS = 2
_TOKENS = "rows_x_new"


class Decoder(Layers):
    def __init__(self, architecture: Architecture, graph: Graph) -> None:
        super().__init__(architecture, graph, "decoder")
        op = self.op
        self._ids = graph.input("ids", np.int64, ["rows", "new"])
        past = graph.input("past_length", np.int64, [])
        mask = graph.input("attention_mask", np.int64, ["batch", "length"])
        shape, total = op("Shape", self._ids), op("Add", past, self.size_of(self._ids, 1))
        self._past, self._total = op("Unsqueeze", past, [0]), op("Unsqueeze", total, [0])
        positions = op("Range", past, total, 1)
        self.positions = op("Reshape", op("Expand", positions, shape), [-1])
        attention = architecture.attention("decoder")
        widths = [heads * attention.head_size for heads in attention.head_counts("qkv")]
        self._self_shape = op("Concat", shape, [sum(widths)], axis=0)
        self._cross_shape = op("Concat", op("Shape", mask, end=1), [-1, widths[0]], axis=0)
        self._padding_bias = self.padding_bias(mask)
        self._offsets = {}
        for window in dict.fromkeys(layer.window for layer in architecture.decoder.layers):
            first = op("Clip", op("Sub", past, window[0]), 0) if window else 0
            self._offsets[window] = self.offsets(positions, op("Range", first, total, 1))
        self._biases: dict[object, str] = {}

    def build(self) -> None:
        architecture, op = self.architecture, self.op
        _, states = wiring.run_stack(self, architecture, "decoder")
        logits = self.products.project(ScaledRows(states), architecture.head_name, LOGIT_BIAS)
        if architecture.logit_cap:
            logits = ScaledRows(self.capped(self.products.scaled(logits), architecture.logit_cap))
        ones = op("Expand", 1.0, op("Concat", op("Shape", logits.values, end=1), [1], axis=0))
        self.graph.output("unscaled_logits", logits.values, np.float32, [_TOKENS, architecture.vocab_size])
        self.graph.output("logit_scales", logits.scale or ones, np.float32, [_TOKENS, 1])

    def embed(self) -> str:
        return self.look_up(self.op("Reshape", self._ids, [-1]))

    def self_attend(self, qkv: str, layer: int) -> str:
        op, attention = self.op, self.architecture.attention("decoder", layer)
        q, *new = self.split(op("Reshape", qkv, self._self_shape), "qkv", attention)
        # The caller may drop what a window has left behind, so such a cache has a length of its own.
        capacity = f"capacity_{layer}" if attention.window else "capacity"
        filled, present = [], []
        for cache, values in zip(self.cache_inputs(f"past.{layer}", "rows", capacity), new, strict=True):
            before = op("Slice", cache, [0], self._past, [_TOKEN_AXIS])
            filled.append(op("Concat", before, self.by_head(values, attention), axis=_TOKEN_AXIS))
            # Spare capacity is handed back unread, so that the caller may bind both caches to one buffer.
            spare = op("Slice", cache, self._total, [THE_END], [_TOKEN_AXIS])
            present.append(op("Concat", filled[-1], spare, axis=_TOKEN_AXIS))
        self.cache_outputs(f"present.{layer}", present, "rows", f"new_{capacity}")
        if attention.window:
            from_the_end = op("Sub", [-attention.window[0]], op("Sub", self._total, self._past))
            filled = [op("Slice", part, from_the_end, [THE_END], [_TOKEN_AXIS]) for part in filled]
        k, v = filled
        own = self.attend(q, k, v, self._bias(layer), attention)
        return self.merged(own, self._attend_to_memory(q, layer)) if attention.merged else own.context

    def _bias(self, layer: int) -> str:
        window = self.architecture.attention("decoder", layer).window
        kind = self.architecture.position_bias_name("decoder", layer), window
        if kind not in self._biases:
            biases = self.position_biases(layer, self._offsets[window])
            self._biases[kind] = functools.reduce(functools.partial(self.op, "Add"), biases)
        return self._biases[kind]

    def cross_attend(self, q: str, layer: int) -> str:
        return self._attend_to_memory(q, layer).context

    def _attend_to_memory(self, q: str, layer: int) -> Attended:
        k, v = self.cache_inputs(f"memory.{layer}", "batch", "length")
        q, attention = self.op("Reshape", q, self._cross_shape), self.architecture.attention("decoder", layer)
        return self.attend(q, k, v, self._padding_bias, attention)
