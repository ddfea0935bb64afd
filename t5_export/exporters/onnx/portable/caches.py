"""The two small graphs through which the runtime looks after caches that it cannot reach itself."""

import numpy as np

from t5_export.exporters.onnx.portable.layers import PortableLayers


class Copy(PortableLayers):
    """Copies every layer's tokens from `source` into `target`. Those and `written` may be one buffer."""

    def build(self) -> None:
        read, written = self._cells_of("source"), self._cells_of("target")
        for layer in range(self.architecture.decoder_layers):
            sources = self.cache_inputs(f"source.{layer}", "source_rows", "source_room")
            targets = self.cache_inputs(f"target.{layer}", "rows", "room")
            pair = [
                self.op("ScatterND", target, written, self.op("GatherND", source, read))
                for source, target in zip(sources, targets, strict=True)
            ]
            self.cache_outputs(f"written.{layer}", pair, "rows", "room")

    def _cells_of(self, cache: str) -> str:
        slots = self.graph.input(f"{cache}_slots", np.int64, ["tokens"])
        return self.cells(slots, self.graph.input(f"{cache}_positions", np.int64, ["tokens"]))


class Clear(PortableLayers):
    """Fills a new buffer with zeros: a mask hides what unused room holds, unless that happens to be NaN."""

    def build(self) -> None:
        zeros = self.op("ConstantOfShape", self.graph.input("shape", np.int64, [4]))
        self.graph.output("zeros", zeros, np.float32, ["rows", "heads", "room", "head_size"])
