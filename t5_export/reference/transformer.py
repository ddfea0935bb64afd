"""The transformer in plain NumPy, as the papers have it: no fusion, and no shared code."""

import functools
import math
from collections.abc import Callable

import numpy as np

from t5_export.runtime.description.architecture import Architecture, Stack

Past = dict[str, np.ndarray]  # One sequence's keys and values so far, by the name of their matrix.

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: 0.5 * x * (1 + np.vectorize(math.erf, otypes=[np.float32])(x / math.sqrt(2))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "silu": lambda x: 0.5 * x * (1 + np.tanh(x / 2)),
}


def log_softmax(x: np.ndarray) -> np.ndarray:
    x = x - x.max(axis=-1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


def _appended(past: Past, name: str, new: np.ndarray) -> np.ndarray:
    past[name] = np.concatenate([past[name], new]) if name in past else new
    return past[name]


class NumpyTransformer:
    """Takes several sequences at once, laid end to end, so that each weight is read once for all of them."""

    def __init__(self, architecture: Architecture, weight: Callable[[str], np.ndarray]) -> None:
        self.architecture = architecture
        self.weight = weight
        self._bucket = functools.cache(self._bucket_of)

    def encode(self, inputs: list[list[int]]) -> list[np.ndarray]:
        return self._run_stack("encoder", inputs, {})

    def project_memory(self, encoded: list[np.ndarray]) -> dict[str, list[np.ndarray]]:
        """Each input's keys and values, by the name of their matrix."""
        states, ends = np.concatenate(encoded), np.cumsum([len(states) for states in encoded])[:-1]
        layers = range(self.architecture.decoder_layers)
        names = (f"decoder.{layer}.cross_attention.{part}" for layer in layers for part in "kv")
        return {name: np.split(self.project(states, name), ends) for name in names}

    def decode(self, fed: list[list[int]], memory: dict[str, list[np.ndarray]]) -> list[np.ndarray]:
        """The final states after each of the fed ids."""
        return self._run_stack("decoder", fed, memory)

    def decode_last(
        self, fed: list[list[int]], memory: dict[str, list[np.ndarray]], pasts: list[Past]
    ) -> np.ndarray:
        """The state after each sequence's last id. `pasts` hold the ids before it, and gain that one."""
        return np.concatenate(self._run_stack("decoder", fed, memory, pasts))

    def logits(self, states: np.ndarray) -> np.ndarray:
        table = self.weight(self.architecture.head_name)
        logits = (states * np.float32(self.architecture.logit_scale)) @ table.T
        return logits + self.weight("logits.bias") if self.architecture.biases else logits

    def pool(self, states: np.ndarray) -> np.ndarray:
        """One input's states as one vector."""
        pooling, count = self.architecture.pooling, len(states)
        ranks = np.arange(1, count + 1, dtype=np.float32)
        ways = {
            "first": states[0],
            "max": states.max(0),
            "mean": states.sum(0) / count,
            "mean_sqrt_length": states.sum(0) / math.sqrt(count),
            "weighted_mean": ranks @ states / ranks.sum(),
            "last": states[-1],
        }
        x = np.concatenate([ways[mode] for mode in pooling.modes])
        for index, layer in enumerate(pooling.dense):
            x = x @ self.weight(f"pooling.{index}") + self.weight(f"pooling.{index}.bias")
            x = np.tanh(x) if layer.activation == "tanh" else x
        return (x / max(math.sqrt(x @ x), 1e-12) if pooling.normalizes else x)[: pooling.kept]

    def project(self, x: np.ndarray, name: str) -> np.ndarray:
        product = self.multiply(x, name)
        return product + self.weight(f"{name}.bias") if self.architecture.biases else product

    def multiply(self, x: np.ndarray, name: str) -> np.ndarray:
        return x @ self.weight(name)

    def look_up(self, ids: np.ndarray, stack: Stack) -> np.ndarray:
        return self.weight(self.architecture.table_name(stack))[ids]

    def _positions(self, ids: list[int], stack: Stack) -> np.ndarray:
        has_position = np.array([token != self.architecture.positionless_id for token in ids], bool)
        places = np.cumsum(has_position) - 1 if stack == "encoder" else np.arange(len(ids))
        return self.weight(f"{stack}.positions")[places] * has_position[:, None]

    def _run_stack(
        self,
        stack: Stack,
        sequences: list[list[int]],
        memory: dict[str, list[np.ndarray]],
        pasts: list[Past] | None = None,
    ) -> list[np.ndarray]:
        architecture, new = self.architecture, slice(-1 if pasts else None, None)
        ends = np.cumsum([len(ids[new]) for ids in sequences])[:-1]
        x = self.look_up(np.concatenate([ids[new] for ids in sequences]), stack)
        x = x * np.float32(architecture.embedding_scale)
        if architecture.max_positions:
            x = x + np.concatenate([self._positions(ids, stack)[new] for ids in sequences])
        if architecture.embedding_norm:
            x = self._norm(x, f"{stack}.embedding_norm")
        for layer in range(architecture.depth(stack)):
            block = f"{stack}.{layer}.self_attention"
            x = self._residual(x, block, self._self_attention, ends, stack, layer, pasts)
            if stack == "decoder":
                x = self._residual(x, f"{stack}.{layer}.cross_attention", self._cross_attention, ends, memory)
            x = self._residual(x, f"{stack}.{layer}.feed_forward", self._feed_forward)
        return np.split(self._norm(x, f"{stack}.final_norm") if architecture.norm_first else x, ends)

    def _residual(
        self, x: np.ndarray, block: str, run: Callable[..., np.ndarray], *more: object
    ) -> np.ndarray:
        if self.architecture.norm_first:
            return x + run(self._norm(x, f"{block}.norm"), block, *more)
        return self._norm(x + run(x, block, *more), f"{block}.norm")

    def _norm(self, x: np.ndarray, name: str) -> np.ndarray:
        epsilon = np.float32(self.architecture.norm_epsilon)
        if self.architecture.norm == "rms":
            return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon) * self.weight(name)
        standard = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + epsilon)
        return standard * self.weight(name) + self.weight(f"{name}.bias")

    def _feed_forward(self, x: np.ndarray, block: str) -> np.ndarray:
        hidden = _ACTIVATIONS[self.architecture.activation](self.project(x, f"{block}.wi"))
        if self.architecture.gated:
            hidden = hidden * self.project(x, f"{block}.wi_linear")
        return self.project(hidden, f"{block}.wo")

    def _self_attention(
        self, x: np.ndarray, block: str, ends: np.ndarray, stack: Stack, layer: int, pasts: list[Past] | None
    ) -> np.ndarray:
        rows = zip(*(np.split(self.project(x, f"{block}.{part}"), ends) for part in "qkv"), strict=True)
        contexts = []
        for row, (q, k, v) in enumerate(rows):
            if pasts:
                k, v = _appended(pasts[row], f"{block}.k", k), _appended(pasts[row], f"{block}.v", v)
            contexts.append(self._attend(q, k, v, self._position_bias(len(q), len(k), stack, layer)))
        return self.project(np.concatenate(contexts), f"{block}.o")

    def _cross_attention(
        self, x: np.ndarray, block: str, ends: np.ndarray, memory: dict[str, list[np.ndarray]]
    ) -> np.ndarray:
        queries = np.split(self.project(x, f"{block}.q"), ends)
        rows = zip(queries, memory[f"{block}.k"], memory[f"{block}.v"], strict=True)
        return self.project(np.concatenate([self._attend(q, k, v, 0.0) for q, k, v in rows]), f"{block}.o")

    def _attend(self, q: np.ndarray, k: np.ndarray, v: np.ndarray, bias: np.ndarray | float) -> np.ndarray:
        q, k, v = (x.reshape(len(x), self.architecture.num_heads, -1).transpose(1, 0, 2) for x in (q, k, v))
        context = np.exp(log_softmax(q @ k.transpose(0, 2, 1) + bias)) @ v
        return context.transpose(1, 0, 2).reshape(-1, self.architecture.inner_size)

    def _position_bias(self, queries: int, length: int, stack: Stack, layer: int) -> np.ndarray:
        """The queries are the last of the sequence."""
        offsets = np.arange(length) - np.arange(length - queries, length)[:, None]
        bias = np.zeros((1, queries, length), np.float32)
        if not self.architecture.max_positions:
            table = self.weight(self.architecture.position_bias_name(stack, layer))
            buckets = np.array([self._bucket(offset, stack) for offset in range(-length, queries)])
            bias = table[buckets[offsets + length]].transpose(2, 0, 1)
        return bias if stack == "encoder" else np.where(offsets > 0, np.float32(-np.inf), bias)

    def _bucket_of(self, offset: int, stack: str) -> int:
        """Half of a direction's buckets count single steps, and the rest grow logarithmically."""
        count = self.architecture.position_buckets // (2 if stack == "encoder" else 1)
        first = count if stack == "encoder" and offset > 0 else 0
        exact, distance = count // 2, abs(offset)
        if distance < exact:
            return first + distance
        share = math.log(distance / exact) / math.log(self.architecture.position_max_distance / exact)
        return first + min(exact + int(share * (count - exact) + 1e-9), count - 1)
