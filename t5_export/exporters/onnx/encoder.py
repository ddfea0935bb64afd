"""The graph of `encoder.onnx`."""

import functools
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from t5_export.exporters.onnx.graph import Graph
from t5_export.exporters.onnx.layers import THE_END, Layers
from t5_export.runtime.description import wiring
from t5_export.runtime.description.architecture import Architecture, AttentionSpec

_LONGEST_AT_ONCE = 2048
_SCORES_AT_ONCE = 2**23
_WINDOWED_QUERIES = 128  # At once. They meet the keys of all their windows together.


class Encoder(Layers):
    def __init__(self, architecture: Architecture, graph: Graph, max_input_length: int) -> None:
        super().__init__(architecture, graph, "encoder")
        self._attends_in_blocks = max_input_length > _LONGEST_AT_ONCE
        op = self.op
        self._ids = graph.input("input_ids", np.int64, ["batch", "length"])
        self._mask = mask = graph.input("attention_mask", np.int64, ["batch", "length"])
        flat, self._length = op("Reshape", mask, [-1]), self.size_of(mask, 1)
        self._real_cells = op("Reshape", op("NonZero", flat), [-1])
        # The token in each cell of the batch. Padding repeats the last real one.
        self._tokens = op("Reshape", op("Sub", op("CumSum", flat, 0), 1), op("Shape", mask))
        self._padding_bias = self.padding_bias(mask)
        self._biases: dict[str, str] = {}
        self.positions = self._positions()

    def build(self) -> None:
        states, _ = wiring.run_stack(self, self.architecture, "encoder")
        unbalanced = self.unbalanced(states, "encoder.final_norm")
        self.graph.output("states", unbalanced, np.float32, ["tokens", self.architecture.encoder.d_model])
        for layer, kv in enumerate(wiring.project_memory(self, self.architecture, states)):
            attention = self.architecture.attention("decoder", layer)
            halves = self.split(self.op("Gather", kv, self._tokens), "kv", attention)
            pair = [self.by_head(half, attention) for half in halves]
            self.cache_outputs(f"memory.{layer}", pair, "batch", "length")

    def embed(self) -> str:
        return self.look_up(self.op("Gather", self.op("Reshape", self._ids, [-1]), self._real_cells))

    def sum_blocks(self, x: str, size: int) -> str:
        """As many for each row as the longest could have, and at least one."""
        op, (real_counts, count) = self.op, self._global_counts
        is_real = op("Cast", op("Unsqueeze", self._mask, [2]), to=TensorProto.FLOAT)
        missing = op("Sub", op("Mul", op("Add", count, 1), size), self._length)
        pads = op("Concat", [0], op("Unsqueeze", missing, [0]), axis=0)
        cells = op("Pad", op("Mul", op("Gather", x, self._tokens), is_real), pads, 0.0, [1])
        width = self.architecture.encoder.d_model
        sums = op("ReduceSum", op("Reshape", cells, [0, -1, size, width]), [2], keepdims=0)
        own, following = op("Slice", sums, [0], [-1], [1]), op("Slice", sums, [1], [THE_END], [1])
        is_last = op("Unsqueeze", op("Equal", op("Range", 1, op("Add", count, 1), 1), real_counts), [2])
        return op("Reshape", op("Add", own, op("Where", is_last, following, 0.0)), [-1, width])

    def append(self, x: str, more: str) -> str:
        return self.op("Concat", x, more, axis=0)

    def self_attend(self, qkv: str, layer: int) -> str:
        op, attention = self.op, self.architecture.attention("encoder", layer)
        q, k, v = self._with_keys_by_head(op("Gather", qkv, self._tokens), attention)
        if not self._attends_in_blocks and not attention.window:
            if (table := self.architecture.position_bias_name("encoder", layer)) not in self._biases:
                positions = op("Range", 0, self._length, 1)
                self._biases[table] = self._bias(layer, positions, positions, self._padding_bias)
            context = self.attend(q, k, v, self._biases[table], attention).context
            return op("Gather", context, self._real_cells)
        if attention.global_block:
            global_qkv = op("Slice", qkv, op("Shape", self._real_cells), [THE_END], [0])
            batch, width = op("Shape", self._mask, end=1), op("Shape", global_qkv, start=1)
            by_row = op("Reshape", global_qkv, op("Concat", batch, [-1], width, axis=0))
            _, global_k, global_v = self._with_keys_by_head(by_row, attention)

        def attend(queries: str) -> str:
            some = op("Gather", q, queries, axis=1)
            near = self.attend(some, *self._in_windows(k, v, queries, layer), attention)
            if not attention.global_block:
                return near.context
            far = self.attend(some, global_k, global_v, self._global_bias(layer, queries), attention)
            return self.merged(near, far)

        if attention.window:
            count = op("Div", op("Add", self._length, _WINDOWED_QUERIES - 1), _WINDOWED_QUERIES)
        else:
            scores = op("Mul", op("Size", self._mask), self._length)
            count = op("Add", op("Div", scores, _SCORES_AT_ONCE // attention.num_heads), 1)
        return self._in_blocks(count, attend, attention.num_heads * attention.head_size)

    def _with_keys_by_head(self, qkv: str, attention: AttentionSpec) -> tuple[str, str, str]:
        q, k, v = self.split(qkv, "qkv", attention)
        return q, self.by_head(k, attention), self.by_head(v, attention)

    def _in_windows(self, k: str, v: str, queries: str, layer: int) -> tuple[str, str, str]:
        """The keys and values that any of the queries at those positions sees, and their bias."""
        op, window = self.op, self.architecture.attention("encoder", layer).window
        if not window:
            return k, v, self._bias(layer, queries, op("Range", 0, self._length, 1), self._padding_bias)
        first = op("Max", op("Sub", op("Gather", queries, 0), window[0]), 0)
        end = op("Min", op("Add", op("Gather", queries, -1), window[1] + 1), self._length)
        span = op("Unsqueeze", first, [0]), op("Unsqueeze", end, [0])
        padding_bias = op("Slice", self._padding_bias, *span, [3])
        bias = self._bias(layer, queries, op("Range", first, end, 1), padding_bias)
        return op("Slice", k, *span, [2]), op("Slice", v, *span, [2]), bias

    def _positions(self) -> str:
        op = self.op
        if (positionless := self.architecture.positionless_id) is None:
            return op("Mod", self._real_cells, self._length)
        counts = op("Where", op("Equal", self._ids, positionless), 0, 1)
        return op("Gather", op("Reshape", op("CumSum", counts, 1, exclusive=1), [-1]), self._real_cells)

    def _bias(self, layer: int, queries: str, keys: str, padding_bias: str) -> str:
        """For the queries and keys at those positions."""
        biases = self.position_biases(layer, self.offsets(queries, keys))
        return functools.reduce(functools.partial(self.op, "Add"), biases, padding_bias)

    @functools.cached_property
    def _global_counts(self) -> tuple[str, str]:
        """Each row's global tokens as [batch, 1], and how many places every row has for them."""
        op, size = self.op, self.architecture.attention("encoder").global_block
        return op("Div", op("ReduceSum", self._mask, [1]), size), op("Max", op("Div", self._length, size), 1)

    def _global_bias(self, layer: int, queries: str) -> str:
        op, (real_counts, count) = self.op, self._global_counts
        size, blocks = self.architecture.attention("encoder", layer).global_block, op("Range", 0, count, 1)
        own_blocks = op("Min", op("Div", queries, size), op("Sub", real_counts, 1))
        bias = self.bucket_bias(layer, op("Sub", blocks, op("Unsqueeze", own_blocks, [2])), "global_bias")
        return op("Add", bias, self.padding_bias(op("Less", blocks, real_counts)))

    def _in_blocks(self, count: str, attend: Callable[[str], str], width: int) -> str:
        """Some of the queries at a time, so that memory grows with the length and not with its square."""
        op, length = self.op, self._length
        size = op("Div", op("Add", length, op("Sub", count, 1)), count)

        def block(number: str) -> str:
            # All blocks have one size, so the last one repeats the last query.
            queries = op("Add", op("Range", 0, size, 1), op("Mul", number, size))
            return attend(op("Min", queries, op("Sub", length, 1)))

        blocks = op("Reshape", self.graph.stacked(count, block), [-1, width])
        row, position = op("Div", self._real_cells, length), op("Mod", self._real_cells, length)
        line = op("Add", op("Mul", op("Div", position, size), self.size_of(self._mask, 0)), row)
        return op("Gather", blocks, op("Add", op("Mul", line, size), op("Mod", position, size)))
