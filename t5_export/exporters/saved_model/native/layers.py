"""TensorFlow's back end of `wiring`. Attention sees [batch, heads, length, d_kv]."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from t5_export.exporters.saved_model.native.products import permuted
from t5_export.exporters.saved_model.native.weights import GraphWeights
from t5_export.models.fusion import MASKED
from t5_export.runtime.description.architecture import (
    LOGIT_BIAS,
    Architecture,
    AttentionSpec,
    Rotary,
    Stack,
    bias_of,
)

KeysAndValues = tuple[tuple[tf.Tensor, tf.Tensor], ...]  # One pair for each decoder layer.

ATTENTION_FLOATS = 2**24  # Of one row's attention scores at a time. That is 1,024 tokens in 16 heads.
_WINDOWED_QUERIES = 128  # At once. They meet the keys of all their windows together.

_ACTIVATIONS = {
    "relu": tf.nn.relu,
    "gelu": tf.nn.gelu,
    "gelu_tanh": lambda x: x * tf.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * tf.square(x))),
    "silu": lambda x: x * tf.sigmoid(x),
}


class Encoded(NamedTuple):
    states: tf.Tensor  # [tokens, d_model]
    slots: tf.Tensor  # [batch, length]: where in `states` each position is.
    is_real: tf.Tensor  # [batch, length]


class Memory(NamedTuple):
    """What the decoder needs of the encoder. A row's beams share it."""

    projected: KeysAndValues
    padding_bias: tf.Tensor  # [batch, 1, 1, length]


class _Keys(NamedTuple):
    """What some queries attend to."""

    keys: tf.Tensor
    values: tf.Tensor
    bias: tf.Tensor


class Layers:
    """What both stacks do alike."""

    _positions: tf.Tensor  # Of each token.

    def __init__(self, architecture: Architecture, weights: GraphWeights, stack: Stack) -> None:
        self._architecture, self._weights, self._stack = architecture, weights, stack
        self._turns: dict[Rotary, tuple[tf.Tensor, tf.Tensor]] = {}

    def add_and_norm(
        self, x: tf.Tensor, change: tf.Tensor | None, name: str, replaces: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        total = centred = x if change is None else x + change
        if self._architecture.norm == "layer":
            centred = total - tf.reduce_mean(total, axis=1, keepdims=True)
        normed = self._with_bias(self._rms_norm(centred, name), bias_of(name))
        return normed if replaces else total, normed

    def project(self, x: tf.Tensor, name: str) -> tf.Tensor:
        return self._with_bias(self._weights.matrix(name).multiply(x), bias_of(name))

    def feed_forward(self, x: tf.Tensor, block: str) -> tf.Tensor:
        activation = _ACTIVATIONS[self._architecture.activation]
        hidden = self.project(x, f"{block}.wi")
        if self._architecture.gated:
            gate, linear = tf.split(hidden, 2, axis=1)
            return self.project(activation(gate) * linear, f"{block}.wo")
        return self.project(activation(hidden), f"{block}.wo")

    def logits(self, x: tf.Tensor) -> tf.Tensor:
        product = self._weights.matrix(self._architecture.head_name).multiply(
            x * self._architecture.logit_scale
        )
        return _capped(self._with_bias(product, LOGIT_BIAS), self._architecture.logit_cap)

    def split(self, fused: tf.Tensor, parts: str, attention: AttentionSpec) -> list[tf.Tensor]:
        return tf.split(fused, [heads * attention.d_kv for heads in attention.head_counts(parts)], axis=-1)

    def join(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.concat(parts, axis=-1)

    def norm_heads(self, x: tf.Tensor, name: str, attention: AttentionSpec) -> tf.Tensor:
        heads = tf.reshape(x, [-1, attention.d_kv])
        return tf.reshape(self._rms_norm(heads, name), tf.shape(x))

    def rotate(self, x: tf.Tensor, attention: AttentionSpec) -> tf.Tensor:
        rotary = attention.rotary
        assert rotary is not None
        if rotary not in self._turns:
            angles = tf.cast(self._positions, tf.float32)[:, None, None] * rotary.frequencies(attention.d_kv)
            self._turns[rotary] = tf.cos(angles), tf.sin(angles)
        (cos, sin), shape = self._turns[rotary], tf.shape(x)
        a, b = tf.split(tf.reshape(x, [shape[0], -1, attention.d_kv]), 2, axis=-1)
        return tf.reshape(tf.concat([a * cos - b * sin, b * cos + a * sin], axis=-1), shape)

    def split_heads(
        self, fused: tf.Tensor, rows: tf.Tensor, length: tf.Tensor, parts: str, attention: AttentionSpec
    ) -> list[tf.Tensor]:
        counts = attention.head_counts(parts)
        if len(set(counts)) == 1:  # Then the parts are views.
            by_head = tf.reshape(fused, [rows, length, len(parts), counts[0], attention.d_kv])
            return tf.unstack(permuted(by_head, [2, 0, 3, 1, 4]), len(parts))
        by_head = tf.reshape(fused, [rows, length, sum(counts), attention.d_kv])
        return tf.split(permuted(by_head, [0, 2, 1, 3]), counts, axis=1)

    def _rms_norm(self, x: tf.Tensor, name: str) -> tf.Tensor:
        mean_square = tf.reduce_mean(tf.square(x), axis=1, keepdims=True)
        return x * tf.math.rsqrt(mean_square + self._architecture.norm_epsilon) * self._weights[name]

    def _with_bias(self, x: tf.Tensor, name: str) -> tf.Tensor:
        return x + self._weights[name] if name in self._weights else x

    def _embed(self, ids: tf.Tensor) -> tf.Tensor:
        architecture, stack = self._architecture, self._stack
        x = self._weights.matrix(architecture.table_name(stack)).columns(ids)
        if (scale := architecture.stack(stack).embedding_scale) != 1:
            x *= scale
        if architecture.own_vector_id is not None:
            x = tf.where(
                tf.equal(ids, architecture.own_vector_id)[:, None], self._weights[f"{stack}.own_vector"], x
            )
        if not architecture.stack(stack).position_table:
            return x
        added = tf.gather(self._weights[f"{stack}.positions"], self._positions)
        if architecture.positionless_id is None:
            return x + added
        return tf.where(tf.equal(ids, architecture.positionless_id)[:, None], x, x + added)

    def _bucket_bias(self, layer: int, offsets: tf.Tensor, part: str = "position_bias") -> tf.Tensor:
        """[heads, ...], for key position less query position."""
        table = self._weights[self._architecture.position_bias_name(self._stack, layer, part)]
        reach = table.shape[1] // 2
        return tf.gather(table, tf.clip_by_value(offsets, -reach, reach) + reach, axis=1)


class Encoder(Layers):
    def __init__(
        self,
        architecture: Architecture,
        weights: GraphWeights,
        ids: tf.Tensor,
        lengths: tf.Tensor,
        is_long: bool,
    ) -> None:
        """If inputs may be long, every layer attends a block of queries at a time."""
        super().__init__(architecture, weights, "encoder")
        self._lengths, self._is_long = lengths, is_long
        self.is_real = tf.sequence_mask(lengths)
        self._batch, self._length = tf.unstack(tf.shape(self.is_real))
        flat = tf.reshape(self.is_real, [-1])
        self._real_places = tf.cast(tf.where(flat)[:, 0], tf.int32)
        self.slots = tf.reshape(tf.cumsum(tf.cast(flat, tf.int32)) - 1, [self._batch, self._length])
        self._ids = tf.gather(tf.reshape(ids[:, : self._length], [-1]), self._real_places)
        self._padding_bias = padding_bias(self.is_real)
        self._biases: dict[str, tf.Tensor] = {}
        self._positions = self._real_places % self._length
        if architecture.positionless_id is not None:
            counted = tf.not_equal(tf.gather(self._ids, self.slots), architecture.positionless_id)
            positions = tf.reshape(tf.cumsum(tf.cast(counted, tf.int32), axis=1, exclusive=True), [-1])
            self._positions = tf.gather(positions, self._real_places)

    def embed(self) -> tf.Tensor:
        return self._embed(self._ids)

    def sum_blocks(self, x: tf.Tensor, size: int) -> tf.Tensor:
        """As many for each row as the longest could have, and at least one."""
        rows, count = self._real_places // self._length, tf.maximum(self._length // size, 1)
        blocks = tf.minimum(
            self._real_places % self._length // size, tf.gather(self._lengths // size, rows) - 1
        )
        return tf.math.unsorted_segment_sum(x, rows * count + tf.maximum(blocks, 0), self._batch * count)

    def append(self, x: tf.Tensor, more: tf.Tensor) -> tf.Tensor:
        return tf.concat([x, more], axis=0)

    def self_attend(self, qkv: tf.Tensor, layer: int) -> tf.Tensor:
        attention, length = self._architecture.attention("encoder", layer), self._length
        q, k, v = self.split_heads(tf.gather(qkv, self.slots), self._batch, length, "qkv", attention)
        if not self._is_long and not attention.window:
            if (table := self._architecture.position_bias_name("encoder", layer)) not in self._biases:
                self._biases[table] = self._bias(layer, tf.range(length), 0, length)
            return tf.gather(_attend(q, _Keys(k, v, self._biases[table]), attention), self._real_places)
        if attention.global_block:
            global_qkv = qkv[tf.size(self._real_places) :]
            _, global_k, global_v = self.split_heads(global_qkv, self._batch, -1, "qkv", attention)
        size = (
            _WINDOWED_QUERIES
            if attention.window
            else tf.maximum(ATTENTION_FLOATS // attention.num_heads // length, 1)
        )
        left, right = attention.window or (length, length)
        width = attention.num_heads * attention.d_kv

        def next_block(start: tf.Tensor, contexts: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
            end = tf.minimum(start + size, length)
            first, last = tf.maximum(start - left, 0), tf.minimum(end + right, length)
            some, queries = q[:, :, start:end], tf.range(start, end)
            near = _Keys(k[:, :, first:last], v[:, :, first:last], self._bias(layer, queries, first, last))
            if not attention.global_block:
                context = _attend(some, near, attention)
            else:
                far = _Keys(global_k, global_v, self._global_bias(layer, queries, tf.shape(global_k)[2]))
                context = _attend_to_both(some, near, some, far, attention)
            by_position = tf.transpose(tf.reshape(context, [self._batch, -1, width]), [1, 0, 2])
            return end, contexts.write(start // size, by_position)

        empty = tf.TensorArray(
            tf.float32, (length + size - 1) // size, infer_shape=False, element_shape=[None, None, width]
        )
        _, contexts = tf.while_loop(
            lambda start, _: start < length, next_block, (0, empty), parallel_iterations=1
        )
        places = self._real_places % length * self._batch + self._real_places // length
        return tf.gather(tf.reshape(contexts.concat(), [-1, width]), places)

    def _bias(self, layer: int, queries: tf.Tensor, first: tf.Tensor | int, end: tf.Tensor) -> tf.Tensor:
        """For the queries at those positions, and the keys from `first` to `end`."""
        attention, offsets = (
            self._architecture.attention("encoder", layer),
            tf.range(first, end) - queries[:, None],
        )
        bias = self._padding_bias[..., first:end]
        if attention.window:
            bias += tf.where((offsets < -attention.window[0]) | (offsets > attention.window[1]), MASKED, 0.0)
        return bias + self._bucket_bias(layer, offsets) if attention.buckets else bias

    def _global_bias(self, layer: int, queries: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        size = self._architecture.attention("encoder", layer).global_block
        real_counts = self._lengths[:, None] // size
        offsets = tf.range(count) - tf.minimum(queries // size, real_counts - 1)[:, :, None]
        bias = tf.transpose(self._bucket_bias(layer, offsets, "global_bias"), [1, 0, 2, 3])
        return bias + padding_bias(tf.range(count) < real_counts)


class Decoder(Layers):
    def __init__(
        self,
        architecture: Architecture,
        weights: GraphWeights,
        ids: tf.Tensor,
        past: tf.Tensor,
        cache: KeysAndValues,
        memory: Memory,
    ) -> None:
        super().__init__(architecture, weights, "decoder")
        self._ids, self._cache, self._memory = ids, cache, memory
        self.grown_cache: list[tuple[tf.Tensor, tf.Tensor]] = []
        self._rows, self._new = tf.unstack(tf.shape(ids))
        attention, total = architecture.attention("decoder"), past + self._new
        positions = tf.range(past, total)
        self._positions = tf.tile(positions, [self._rows])
        self._offsets = {}
        for window in dict.fromkeys(layer.window for layer in architecture.decoder.layers):
            first = tf.maximum(past - window[0], 0) if window else 0
            self._offsets[window] = tf.range(first, total) - positions[:, None]
        self._biases: dict[object, tf.Tensor] = {}
        self._cross_shape = tf.stack(
            [tf.shape(memory.padding_bias)[0], -1, attention.num_heads, attention.d_kv]
        )

    def embed(self) -> tf.Tensor:
        return self._embed(tf.reshape(self._ids, [-1]))

    def self_attend(self, qkv: tf.Tensor, layer: int) -> tf.Tensor:
        attention = self._architecture.attention("decoder", layer)
        q, k, v = self.split_heads(qkv, self._rows, self._new, "qkv", attention)
        keys, values = self._cache[layer]
        if attention.window:
            left_behind = tf.maximum(tf.shape(keys)[2] - attention.window[0], 0)
            keys, values = keys[:, :, left_behind:], values[:, :, left_behind:]
        keys, values = tf.concat([keys, k], axis=2), tf.concat([values, v], axis=2)
        self.grown_cache.append((keys, values))
        own = _Keys(keys, values, self._bias(layer))
        if not attention.merged:
            return _attend(q, own, attention)
        by_input = self._by_input(permuted(q, [0, 2, 1, 3]))
        return _attend_to_both(q, own, by_input, self._memory_of(layer), attention)

    def cross_attend(self, q: tf.Tensor, layer: int) -> tf.Tensor:
        return _attend(
            self._by_input(q), self._memory_of(layer), self._architecture.attention("decoder", layer)
        )

    def _by_input(self, q: tf.Tensor) -> tf.Tensor:
        """The queries of an input's beams together, by head."""
        return permuted(tf.reshape(q, self._cross_shape), [0, 2, 1, 3])

    def _memory_of(self, layer: int) -> _Keys:
        return _Keys(*self._memory.projected[layer], self._memory.padding_bias)

    def _bias(self, layer: int) -> tf.Tensor:
        attention = self._architecture.attention("decoder", layer)
        kind = self._architecture.position_bias_name("decoder", layer), attention.window
        if kind not in self._biases:
            offsets = self._offsets[attention.window]
            # A table masks the future itself.
            bias = (
                self._bucket_bias(layer, offsets) if attention.buckets else tf.where(offsets > 0, MASKED, 0.0)
            )
            self._biases[kind] = (
                tf.where(offsets < -attention.window[0], MASKED, bias) if attention.window else bias
            )
        return self._biases[kind]


def _attend(q: tf.Tensor, seen: _Keys, attention: AttentionSpec) -> tf.Tensor:
    """[batch x queries, heads x d_kv]"""
    # oneDNN takes over Softmax and BatchMatMulV2 and compiles a kernel for every shape, which here
    # is new at each step. It leaves these ops alone, and they are five times as fast for it.
    shares = tf.exp(tf.nn.log_softmax(_scores(q, seen, attention)))
    return _by_token(_product(shares, seen.values, attention), attention.num_heads * attention.d_kv)


def _attend_to_both(
    q: tf.Tensor, seen: _Keys, other_q: tf.Tensor, other: _Keys, attention: AttentionSpec
) -> tf.Tensor:
    """One softmax over two sets of keys, each with the same queries in a batch of its own shape."""
    parts = []
    for queries, own in ((q, seen), (other_q, other)):
        scores = _scores(queries, own, attention)
        peak = tf.reduce_max(scores, axis=-1, keepdims=True)
        weights = tf.exp(scores - peak)
        total, weighted = (
            tf.reduce_sum(weights, axis=-1, keepdims=True),
            _product(weights, own.values, attention),
        )
        parts.append(
            [
                _by_token(x, attention.num_heads, size)
                for x, size in ((peak, 1), (total, 1), (weighted, attention.d_kv))
            ]
        )
    (peak, total, weighted), (other_peak, other_total, other_weighted) = parts
    highest = tf.maximum(peak, other_peak)
    scale, other_scale = tf.exp(peak - highest), tf.exp(other_peak - highest)
    context = (weighted * scale + other_weighted * other_scale) / (total * scale + other_total * other_scale)
    return tf.reshape(context, [-1, attention.num_heads * attention.d_kv])


def _scores(q: tf.Tensor, seen: _Keys, attention: AttentionSpec) -> tf.Tensor:
    return _capped(_product(q, seen.keys, attention, transposed=True), attention.cap) + seen.bias


def _product(
    x: tf.Tensor, cached: tf.Tensor, attention: AttentionSpec, transposed: bool = False
) -> tf.Tensor:
    if attention.kv_heads == attention.num_heads:
        return tf.raw_ops.BatchMatMulV3(x=x, y=cached, Tout=tf.float32, adj_y=transposed)
    # A group's heads go as one head's queries, so that no key or value is copied.
    batch, heads, queries, width = tf.unstack(tf.shape(x))
    grouped = tf.reshape(x, [batch, attention.kv_heads, -1, width])
    product = tf.raw_ops.BatchMatMulV3(x=grouped, y=cached, Tout=tf.float32, adj_y=transposed)
    return tf.reshape(product, [batch, heads, queries, -1])


def _by_token(by_head: tf.Tensor, *shape: int) -> tf.Tensor:
    return tf.reshape(permuted(by_head, [0, 2, 1, 3]), [-1, *shape])


def _capped(x: tf.Tensor, cap: float | None) -> tf.Tensor:
    return cap * tf.tanh(x / cap) if cap else x


def padding_bias(is_real: tf.Tensor) -> tf.Tensor:
    return tf.where(is_real, 0.0, MASKED)[:, None, None, :]
