"""The graph of `encoder.onnx`."""

import numpy as np

from t5_export.exporters import wiring
from t5_export.exporters.onnx import attention
from t5_export.exporters.onnx.graph import Dimensions, Graph
from t5_export.exporters.onnx.layers import Layers
from t5_export.models.architecture import Architecture


class Encoder(Layers):
    def __init__(self, architecture: Architecture, graph: Graph) -> None:
        super().__init__(architecture, graph)
        op = self.op
        self._ids = graph.input("input_ids", np.int64, ["batch", "length"])
        mask = graph.input("attention_mask", np.int64, ["batch", "length"])
        flat = op("Reshape", mask, [-1])
        self._length = op("Gather", op("Shape", mask), 1)
        self._real_places = op("Reshape", op("NonZero", flat), [-1])
        self._slots = op("Reshape", op("Sub", op("CumSum", flat, 0), 1), op("Shape", mask))
        self._padding_bias = attention.padding_bias(self, mask, op("Shape", mask, start=1))
        biases = self.position_biases("encoder", attention.offsets(self, 0, self._length))
        self._biases = {name: op("Add", bias, self._padding_bias) for name, bias in biases.items()}

    def build(self) -> None:
        graph, op = self.graph, self.op
        states = wiring.run_stack(self, self.architecture, "encoder")
        shape: Dimensions = ["tokens", self.architecture.d_model]
        graph.output("states", self.unbalanced(states, "encoder.final_norm"), np.float32, shape)
        for layer, kv in enumerate(wiring.project_memory(self.project, self.architecture, states)):
            padded = op("Reshape", op("Gather", kv, self._slots), [0, 0, 2 * self.heads, self.head_size])
            by_head = op("Transpose", padded, perm=[0, 2, 1, 3])
            halves = graph.ops("Split", [True] * 2, by_head, axis=1, num_outputs=2)
            self.cache_outputs(f"memory.{layer}", halves, "batch", "length")

    def embed(self) -> str:
        ids = self.op("Gather", self.op("Reshape", self._ids, [-1]), self._real_places)
        return self.look_up("encoder", ids, self.op("Mod", self._real_places, self._length))

    def self_attend(self, qkv: str, layer: int) -> str:
        q, k, v = self.graph.ops(
            "Split", [True] * 3, self.op("Gather", qkv, self._slots), axis=2, num_outputs=3
        )
        bias = self._biases.get(self.architecture.position_bias_name("encoder", layer), self._padding_bias)
        return self.op("Gather", attention.attend(self, q, k, v, bias=bias), self._real_places)
