"""The transformer in plain NumPy, as the papers have it: no fusion, and no shared code."""

import functools
import math
from collections.abc import Callable

import numpy as np

from t5_export.runtime.description.architecture import Architecture, AttentionSpec, Buckets, Stack

Past = dict[str, np.ndarray]  # One sequence's keys and values so far, by the name of their matrix.

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: 0.5 * x * (1 + np.vectorize(math.erf, otypes=[np.float32])(x / math.sqrt(2))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "silu": lambda x: 0.5 * x * (1 + np.tanh(x / 2)),
}

_QUERIES_AT_ONCE = 512  # Bounds the scores in memory.


def log_softmax(x: np.ndarray) -> np.ndarray:
    x = x - x.max(axis=-1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


def _capped(x: np.ndarray, cap: float | None) -> np.ndarray:
    return np.float32(cap) * np.tanh(x / np.float32(cap)) if cap else x


def _turned(x: np.ndarray, first: int, attention: AttentionSpec) -> np.ndarray:
    """Rotary positions for [tokens, heads x d_kv], from `first` on. Each pair is a complex number."""
    if not (rotary := attention.rotary):
        return x
    half = attention.d_kv // 2
    rates = 1 / np.float32(rotary.base ** (np.arange(half) / half)) / np.float32(rotary.factor)
    angles = np.arange(first, first + len(x), dtype=np.float32)[:, None, None] * rates
    pairs = x.reshape(len(x), -1, 2, half)
    turned = (pairs[:, :, 0] + 1j * pairs[:, :, 1]) * np.exp(1j * angles)
    return np.stack([turned.real, turned.imag], axis=2).reshape(x.shape).astype(np.float32)


def _attend(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, bias: np.ndarray | float, attention: AttentionSpec
) -> np.ndarray:
    q, k, v = (x.reshape(len(x), -1, attention.d_kv).transpose(1, 0, 2) for x in (q, k, v))
    if len(k) < len(q):
        k, v = (np.repeat(x, len(q) // len(x), axis=0) for x in (k, v))
    context = np.exp(log_softmax(_capped(q @ k.transpose(0, 2, 1), attention.cap) + bias)) @ v
    return context.transpose(1, 0, 2).reshape(q.shape[1], -1)


@functools.cache
def _bucket(offset: int, stack: Stack, buckets: Buckets) -> int:
    """Half of a direction's buckets count single steps, and the rest grow logarithmically."""
    count = buckets.count // (2 if stack == "encoder" else 1)
    first = count if stack == "encoder" and offset > 0 else 0
    exact, distance = count // 2, abs(offset)
    if distance < exact:
        return first + distance
    share = math.log(distance / exact) / math.log(buckets.max_distance / exact)
    return first + min(exact + int(share * (count - exact) + 1e-9), count - 1)


def _appended(past: Past, name: str, new: np.ndarray) -> np.ndarray:
    past[name] = np.concatenate([past[name], new]) if name in past else new
    return past[name]


class NumpyTransformer:
    """Takes several sequences at once, laid end to end, so that each weight is read once for all of them."""

    def __init__(self, architecture: Architecture, weight: Callable[[str], np.ndarray]) -> None:
        self.architecture = architecture
        self.weight = weight
        self._names = architecture.tensors().keys()

    def encode(self, inputs: list[list[int]]) -> list[np.ndarray]:
        return self._run_stack("encoder", inputs, {})

    def project_memory(self, encoded: list[np.ndarray]) -> dict[str, list[np.ndarray]]:
        """Each input's keys and values, by the name of their matrix."""
        states, ends = np.concatenate(encoded), np.cumsum([len(states) for states in encoded])[:-1]
        layers = range(self.architecture.decoder_layers)
        names = (f"decoder.{layer}.cross_attention.{part}" for layer in layers for part in "kv")
        return {name: np.split(self._heads(states, name), ends) for name in names}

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
        logits = logits + self.weight("logits.bias") if self.architecture.biases else logits
        return _capped(logits, self.architecture.logit_cap)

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
        own, tokens = architecture.stack(stack), np.concatenate([ids[new] for ids in sequences])
        x = self.look_up(tokens, stack) * np.float32(own.embedding_scale)
        if architecture.own_vector_id is not None:
            x[tokens == architecture.own_vector_id] = self.weight(f"{stack}.own_vector")
        if own.position_table:
            x = x + np.concatenate([self._positions(ids, stack)[new] for ids in sequences])
        if architecture.embedding_norm:
            x = self._norm(x, f"{stack}.embedding_norm")
        for layer, attention in enumerate(own.layers):
            block = f"{stack}.{layer}.self_attention"
            x = self._residual(x, block, self._self_attention, ends, stack, layer, memory, pasts)
            if stack == "decoder" and not attention.merged:
                x = self._residual(
                    x, f"{stack}.{layer}.cross_attention", self._cross_attention, ends, attention, memory
                )
            x = self._residual(x, f"{stack}.{layer}.feed_forward", self._feed_forward)
        return np.split(self._norm(x, f"{stack}.final_norm") if architecture.norm_first else x, ends)

    def _residual(
        self, x: np.ndarray, block: str, run: Callable[..., np.ndarray], *more: object
    ) -> np.ndarray:
        norm_first = self.architecture.norm_first
        change = run(self._norm(x, f"{block}.norm") if norm_first else x, block, *more)
        if self.architecture.output_norms:
            change = self._norm(change, f"{block}.output_norm")
        return x + change if norm_first else self._norm(x + change, f"{block}.norm")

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

    def _heads(self, x: np.ndarray, name: str) -> np.ndarray:
        """Queries, keys or values, with each head's norm if they have one."""
        x = self.project(x, name)
        if f"{name}_norm" not in self._names:
            return x
        weight = self.weight(f"{name}_norm")
        return self._norm(x.reshape(-1, len(weight)), f"{name}_norm").reshape(x.shape)

    def _self_attention(
        self,
        x: np.ndarray,
        block: str,
        ends: np.ndarray,
        stack: Stack,
        layer: int,
        memory: dict[str, list[np.ndarray]],
        pasts: list[Past] | None,
    ) -> np.ndarray:
        attention, contexts = self.architecture.attention(stack, layer), []
        more: list[list[np.ndarray]] = []  # Each row's other keys, and their values.
        if attention.merged:
            more = [memory[f"decoder.{layer}.cross_attention.{part}"] for part in "kv"]
        elif attention.global_block:
            more = self._global_keys_and_values(np.split(x, ends), block, attention.global_block)
        rows = zip(*(np.split(self._heads(x, f"{block}.{part}"), ends) for part in "qkv"), strict=True)
        for row, (q, k, v) in enumerate(rows):
            first = len(pasts[row].get(f"{block}.k", ())) if pasts else 0
            q, k = _turned(q, first, attention), _turned(k, first, attention)
            if pasts:
                k, v = _appended(pasts[row], f"{block}.k", k), _appended(pasts[row], f"{block}.v", v)
            for start in range(0, len(q), _QUERIES_AT_ONCE):
                some = q[start : start + _QUERIES_AT_ONCE]
                queries = first + start + np.arange(len(some))
                others = [part[row] for part in more]
                contexts.append(self._attend_from(queries, some, k, v, others, stack, layer))
        return self.project(np.concatenate(contexts), f"{block}.o")

    def _attend_from(
        self,
        queries: np.ndarray,
        q: np.ndarray,
        k: np.ndarray,
        v: np.ndarray,
        others: list[np.ndarray],
        stack: Stack,
        layer: int,
    ) -> np.ndarray:
        """`queries` are the positions of `q`. They see the keys in their windows, and all the others."""
        attention = self.architecture.attention(stack, layer)
        left, right = attention.window or (len(k), len(k))
        right = right if stack == "encoder" else 0
        keys = np.arange(max(queries[0] - left, 0), min(queries[-1] + right + 1, len(k)))
        offsets, k, v = keys - queries[:, None], k[keys], v[keys]
        bias = self._bias(offsets, stack, layer, "position_bias")
        bias = np.where((offsets < -left) | (offsets > right), np.float32(-np.inf), bias)
        if others and (count := len(others[0])):
            their_bias = np.zeros((*bias.shape[:2], count), np.float32)
            if attention.global_block:
                own_blocks = np.minimum(queries // attention.global_block, count - 1)
                their_bias = self._bias(np.arange(count) - own_blocks[:, None], stack, layer, "global_bias")
            k, v = np.concatenate([k, others[0]]), np.concatenate([v, others[1]])
            bias = np.concatenate([bias, their_bias], axis=2)
        return _attend(q, k, v, bias, attention)

    def _global_keys_and_values(
        self, rows: list[np.ndarray], block: str, size: int
    ) -> list[list[np.ndarray]]:
        """Leftover tokens join the last block, and a row that is shorter than a block has none."""
        sums = [np.add.reduceat(x, np.arange(len(x) // size) * size) for x in rows]
        ends = np.cumsum([len(x) for x in sums])[:-1]
        tokens = self._norm(np.concatenate(sums), f"{block}.global_norm")
        return [np.split(self.project(tokens, f"{block}.{part}"), ends) for part in "kv"]

    def _cross_attention(
        self,
        x: np.ndarray,
        block: str,
        ends: np.ndarray,
        attention: AttentionSpec,
        memory: dict[str, list[np.ndarray]],
    ) -> np.ndarray:
        queries = np.split(self.project(x, f"{block}.q"), ends)
        rows = zip(queries, memory[f"{block}.k"], memory[f"{block}.v"], strict=True)
        return self.project(
            np.concatenate([_attend(q, k, v, 0.0, attention) for q, k, v in rows]), f"{block}.o"
        )

    def _bias(self, offsets: np.ndarray, stack: Stack, layer: int, part: str) -> np.ndarray:
        """[heads or 1, queries, keys], for key position less query position."""
        if not (buckets := self.architecture.attention(stack, layer).buckets):
            return np.zeros((1, *offsets.shape), np.float32)
        table = self.weight(self.architecture.position_bias_name(stack, layer, part))
        lowest, highest = int(offsets.min()), int(offsets.max())
        found = np.array([_bucket(offset, stack, buckets) for offset in range(lowest, highest + 1)])
        return table[found[offsets - lowest]].transpose(2, 0, 1)
