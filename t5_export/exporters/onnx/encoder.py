"""The graph of `encoder.onnx`."""

import numpy as np

from t5_export.exporters.onnx.graph import Graph
from t5_export.exporters.onnx.layers import Layers
from t5_export.runtime.description import wiring
from t5_export.runtime.description.architecture import Architecture

_LONGEST_AT_ONCE = 2048
_SCORES_AT_ONCE = 2**23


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
        self._biases = self._biases_of(op("Range", 0, self._length, 1))

    def build(self) -> None:
        states, _ = wiring.run_stack(self, self.architecture, "encoder")
        unbalanced = self.unbalanced(states, "encoder.final_norm")
        self.graph.output("states", unbalanced, np.float32, ["tokens", self.architecture.encoder.d_model])
        for layer, kv in enumerate(wiring.project_memory(self.project, self.architecture, states)):
            pair = [self.by_head(half) for half in self.split(self.op("Gather", kv, self._tokens), 2)]
            self.cache_outputs(f"memory.{layer}", pair, "batch", "length")

    def embed(self) -> str:
        op, ids, cells = self.op, self._ids, self._real_cells
        if (positionless := self.architecture.positionless_id) is None:
            positions = op("Mod", cells, self._length)
        else:
            counts = op("Where", op("Equal", ids, positionless), 0, 1)
            positions = op("Gather", op("Reshape", op("CumSum", counts, 1, exclusive=1), [-1]), cells)
        return self.look_up("encoder", op("Gather", op("Reshape", ids, [-1]), cells), positions)

    def self_attend(self, qkv: str, layer: int) -> str:
        q, k, v = self.split(self.op("Gather", qkv, self._tokens), 3)
        k, v, table = self.by_head(k), self.by_head(v), self.architecture.position_bias_name("encoder", layer)
        if self._attends_in_blocks:
            return self._attend_in_blocks(q, k, v, table)
        context = self.attend(q, k, v, self._biases.get(table, self._padding_bias))
        return self.op("Gather", context, self._real_cells)

    def _biases_of(self, queries: str) -> dict[str, str]:
        """Each table's bias for the queries at those positions, with the padding masked."""
        biases = self.position_biases("encoder", self.offsets(queries, self._length))
        return {name: self.op("Add", bias, self._padding_bias) for name, bias in biases.items()}

    def _attend_in_blocks(self, q: str, k: str, v: str, table: str) -> str:
        """Some of the queries at a time, so that memory grows with the length and not with its square."""
        op, length = self.op, self._length
        count = op(
            "Add", op("Div", op("Mul", op("Size", self._mask), length), _SCORES_AT_ONCE // self.heads), 1
        )
        size = op("Div", op("Add", length, op("Sub", count, 1)), count)

        def block(number: str) -> str:
            # All blocks have one size, so the last one repeats the last query.
            queries = op(
                "Min", op("Add", op("Range", 0, size, 1), op("Mul", number, size)), op("Sub", length, 1)
            )
            bias = self._biases_of(queries).get(table, self._padding_bias)
            return self.attend(op("Gather", q, queries, axis=1), k, v, bias)

        blocks = op("Reshape", self.graph.stacked(count, block), [-1, self.inner_size])
        row, position = op("Div", self._real_cells, length), op("Mod", self._real_cells, length)
        line = op("Add", op("Mul", op("Div", position, size), self.size_of(self._mask, 0)), row)
        return op("Gather", blocks, op("Add", op("Mul", line, size), op("Mod", position, size)))
