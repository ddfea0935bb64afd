"""T5's arithmetic in plain NumPy, as the paper has it: no cache, no fusion, no shared code."""

import math
from collections.abc import Callable

import numpy as np

from t5_export.models.model import Architecture

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: 0.5 * x * (1 + np.vectorize(math.erf, otypes=[np.float32])(x / math.sqrt(2))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "silu": lambda x: 0.5 * x * (1 + np.tanh(x / 2)),
}


def log_softmax(x: np.ndarray) -> np.ndarray:
    x = x - x.max(axis=-1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


class NumpyT5:
    """Takes several sequences at once, laid end to end, so that each weight is read once for all of them."""

    def __init__(self, architecture: Architecture, weight: Callable[[str], np.ndarray]) -> None:
        self.architecture = architecture
        self.weight = weight

    def encode(self, inputs: list[list[int]]) -> list[np.ndarray]:
        x, ends = self._embed(inputs)
        for layer in range(self.architecture.encoder_layers):
            x = x + self._self_attention(x, ends, "encoder", layer)
            x = x + self._feed_forward(x, f"encoder.{layer}.feed_forward")
        return np.split(self._norm(x, "encoder.final_norm"), ends)

    def remember(self, encoded: list[np.ndarray]) -> dict[str, list[np.ndarray]]:
        """Each input's keys and values, by the name of their matrix."""
        states, ends = np.concatenate(encoded), np.cumsum([len(states) for states in encoded])[:-1]
        layers = range(self.architecture.decoder_layers)
        names = (f"decoder.{layer}.cross_attention.{part}" for layer in layers for part in "kv")
        return {name: np.split(self.project(states, name), ends) for name in names}

    def decode(self, fed: list[list[int]], memory: dict[str, list[np.ndarray]]) -> list[np.ndarray]:
        """The final states after each of the fed ids."""
        x, ends = self._embed(fed)
        for layer in range(self.architecture.decoder_layers):
            x = x + self._self_attention(x, ends, "decoder", layer)
            block = f"decoder.{layer}.cross_attention"
            queries = np.split(self.project(self._norm(x, f"{block}.norm"), f"{block}.q"), ends)
            rows = zip(queries, memory[f"{block}.k"], memory[f"{block}.v"], strict=True)
            x = x + self.project(
                np.concatenate([self._attend(q, k, v, 0.0) for q, k, v in rows]), f"{block}.o"
            )
            x = x + self._feed_forward(x, f"decoder.{layer}.feed_forward")
        return np.split(self._norm(x, "decoder.final_norm"), ends)

    def logits(self, states: np.ndarray) -> np.ndarray:
        return (states * np.float32(self.architecture.logit_scale)) @ self.weight(
            self.architecture.head_name
        ).T

    def project(self, x: np.ndarray, name: str) -> np.ndarray:
        return x @ self.weight(name)

    def _embed(self, sequences: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
        return self.weight("embedding")[np.concatenate(sequences)], np.cumsum(
            [len(ids) for ids in sequences]
        )[:-1]

    def _norm(self, x: np.ndarray, name: str) -> np.ndarray:
        mean_square = np.mean(x * x, axis=-1, keepdims=True)
        return x / np.sqrt(mean_square + np.float32(self.architecture.norm_epsilon)) * self.weight(name)

    def _feed_forward(self, x: np.ndarray, block: str) -> np.ndarray:
        x = self._norm(x, f"{block}.norm")
        hidden = _ACTIVATIONS[self.architecture.activation](self.project(x, f"{block}.wi"))
        if self.architecture.gated:
            hidden = hidden * self.project(x, f"{block}.wi_linear")
        return self.project(hidden, f"{block}.wo")

    def _self_attention(self, x: np.ndarray, ends: np.ndarray, stack: str, layer: int) -> np.ndarray:
        block = f"{stack}.{layer}.self_attention"
        x = self._norm(x, f"{block}.norm")
        table = self.weight(self.architecture.position_bias_name(stack, layer))
        rows = zip(*(np.split(self.project(x, f"{block}.{part}"), ends) for part in "qkv"), strict=True)
        contexts = [self._attend(q, k, v, self._position_bias(table, len(q), stack)) for q, k, v in rows]
        return self.project(np.concatenate(contexts), f"{block}.o")

    def _attend(self, q: np.ndarray, k: np.ndarray, v: np.ndarray, bias: np.ndarray | float) -> np.ndarray:
        q, k, v = (x.reshape(len(x), self.architecture.num_heads, -1).transpose(1, 0, 2) for x in (q, k, v))
        context = np.exp(log_softmax(q @ k.transpose(0, 2, 1) + bias)) @ v
        return context.transpose(1, 0, 2).reshape(-1, self.architecture.inner_size)

    def _position_bias(self, table: np.ndarray, length: int, stack: str) -> np.ndarray:
        offsets = np.arange(length) - np.arange(length)[:, None]
        buckets = np.array([self._bucket(offset, stack) for offset in range(-length, length)])
        bias = table[buckets[offsets + length]].transpose(2, 0, 1)
        return bias if stack == "encoder" else np.where(offsets > 0, np.float32(-np.inf), bias)

    def _bucket(self, offset: int, stack: str) -> int:
        """Half of a direction's buckets count single steps, and the rest grow logarithmically."""
        count = self.architecture.position_buckets // (2 if stack == "encoder" else 1)
        first = count if stack == "encoder" and offset > 0 else 0
        exact, distance = count // 2, abs(offset)
        if distance < exact:
            return first + distance
        share = math.log(distance / exact) / math.log(self.architecture.position_max_distance / exact)
        return first + min(exact + int(share * (count - exact) + 1e-9), count - 1)
