"""How the encoder's states become one vector: by default their mean, or as sentence-transformers has it."""

import dataclasses
from collections.abc import Mapping

import numpy as np


@dataclasses.dataclass(frozen=True)
class Dense:
    size: int
    activation: str = "identity"  # Or "tanh". A layer without a bias has one of zeros.


@dataclasses.dataclass(frozen=True)
class Pooling:
    # Joined in this order: "first", "max", "mean", "mean_sqrt_length", "weighted_mean" or "last".
    modes: tuple[str, ...] = ("mean",)
    dense: tuple[Dense, ...] = ()
    normalizes: bool = False
    kept: int | None = None  # Last of all, the vector is cut to this length.

    def sizes(self, d_model: int) -> list[int]:
        """The vector's length after the pooling and after each dense layer."""
        return [len(self.modes) * d_model, *(layer.size for layer in self.dense)]

    def size(self, d_model: int) -> int:
        whole = self.sizes(d_model)[-1]
        return min(whole, self.kept or whole)

    def matrix_shapes(self, d_model: int) -> dict[str, tuple[int, int]]:
        sizes = self.sizes(d_model)
        return {f"pooling.{index}": (sizes[index], sizes[index + 1]) for index in range(len(self.dense))}

    def apply(self, states: np.ndarray, weights: Mapping[str, np.ndarray]) -> np.ndarray:
        """`states` are one text's, [tokens, d_model]."""
        vector = np.concatenate([_MODES[mode](states) for mode in self.modes]).astype(np.float32)
        for name, layer in zip(self.matrix_shapes(states.shape[1]), self.dense, strict=True):
            vector = vector @ weights[name] + weights[f"{name}.bias"]
            vector = np.tanh(vector) if layer.activation == "tanh" else vector
        if self.normalizes:
            vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
        return vector[: self.kept]


_MODES = {
    "first": lambda states: states[0],
    "max": lambda states: states.max(axis=0),
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_length": lambda states: states.sum(axis=0) / np.sqrt(len(states)),
    "weighted_mean": lambda states: np.average(states, axis=0, weights=np.arange(1, len(states) + 1)),
    "last": lambda states: states[-1],
}
