"""TensorFlow's back end of `wiring`. Attention sees [batch, heads, length, d_kv]."""

from typing import NamedTuple

import tensorflow as tf

from t5_export.exporters.saved_model.native import loops
from t5_export.exporters.saved_model.native.weights import GraphWeights
from t5_export.models.fusion import MASKED
from t5_export.runtime.description.architecture import LOGIT_BIAS, Architecture, Stack, bias_of

KeysAndValues = tuple[tuple[tf.Tensor, tf.Tensor], ...]  # One pair for each decoder layer.

ATTENTION_FLOATS = 2**24  # Of one row's attention scores at a time. That is 1,024 tokens in 16 heads.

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


class Layers:
    """What both stacks do alike."""

    def __init__(self, architecture: Architecture, weights: GraphWeights) -> None:
        self._architecture = architecture
        self._weights = weights
        self._head_shape = [
            architecture.attention("encoder").num_heads,
            architecture.attention("encoder").d_kv,
        ]
        self._inner_size = self._head_shape[0] * self._head_shape[1]

    def add_and_norm(
        self, x: tf.Tensor, change: tf.Tensor | None, name: str, replaces: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        total = centred = x if change is None else x + change
        if self._architecture.norm == "layer":
            centred = total - tf.reduce_mean(total, axis=1, keepdims=True)
        mean_square = tf.reduce_mean(tf.square(centred), axis=1, keepdims=True)
        normed = centred * tf.math.rsqrt(mean_square + self._architecture.norm_epsilon) * self._weights[name]
        normed = self._with_bias(normed, bias_of(name))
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
        return self._with_bias(product, LOGIT_BIAS)

    def split_heads(
        self, fused: tf.Tensor, rows: tf.Tensor, length: tf.Tensor, count: int
    ) -> list[tf.Tensor]:
        by_head = tf.reshape(fused, [rows, length, count, *self._head_shape])
        return tf.unstack(tf.transpose(by_head, [2, 0, 3, 1, 4]), count)

    def _with_bias(self, x: tf.Tensor, name: str) -> tf.Tensor:
        return x + self._weights[name] if name in self._weights else x

    def _embed(self, stack: Stack, ids: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
        x = self._weights.matrix(self._architecture.table_name(stack)).columns(ids)
        if self._architecture.stack(stack).embedding_scale != 1:
            x *= self._architecture.stack(stack).embedding_scale
        if not self._architecture.stack(stack).position_table:
            return x
        added = tf.gather(self._weights[f"{stack}.positions"], positions)
        if self._architecture.positionless_id is None:
            return x + added
        return tf.where(tf.equal(ids, self._architecture.positionless_id)[:, None], x, x + added)

    def _attend(self, q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        scores = tf.raw_ops.BatchMatMulV3(x=q, y=k, Tout=tf.float32, adj_y=True) + bias
        # oneDNN takes over Softmax and BatchMatMulV2 and compiles a kernel for every shape, which here
        # is new at each step. It leaves these ops alone, and they are five times as fast for it.
        context = tf.raw_ops.BatchMatMulV3(x=tf.exp(tf.nn.log_softmax(scores)), y=v, Tout=tf.float32)
        return tf.reshape(tf.transpose(context, [0, 2, 1, 3]), [-1, self._inner_size])

    def _position_bias(self, name: str, offsets: tf.Tensor) -> tf.Tensor:
        """[heads, queries, keys], for key position less query position."""
        reach = self._weights[name].shape[1] // 2
        return tf.gather(self._weights[name], tf.clip_by_value(offsets, -reach, reach) + reach, axis=1)


class Encoder(Layers):
    def __init__(
        self, architecture: Architecture, weights: GraphWeights, ids: tf.Tensor, lengths: tf.Tensor
    ) -> None:
        super().__init__(architecture, weights)
        self.is_real = tf.sequence_mask(lengths)
        self._batch, self._length = tf.unstack(tf.shape(self.is_real))
        flat = tf.reshape(self.is_real, [-1])
        self._real_places = tf.cast(tf.where(flat)[:, 0], tf.int32)
        self.slots = tf.reshape(tf.cumsum(tf.cast(flat, tf.int32)) - 1, [self._batch, self._length])
        self._ids = tf.gather(tf.reshape(ids[:, : self._length], [-1]), self._real_places)
        self._padding_bias = padding_bias(self.is_real)
        self._biases: dict[str, tf.Tensor] = {}

    def embed(self) -> tf.Tensor:
        if self._architecture.positionless_id is None:
            return self._embed("encoder", self._ids, self._real_places % self._length)
        counted = tf.not_equal(tf.gather(self._ids, self.slots), self._architecture.positionless_id)
        positions = tf.reshape(tf.cumsum(tf.cast(counted, tf.int32), axis=1, exclusive=True), [-1])
        return self._embed("encoder", self._ids, tf.gather(positions, self._real_places))

    def self_attend(self, qkv: tf.Tensor, layer: int) -> tf.Tensor:
        q, k, v = self.split_heads(tf.gather(qkv, self.slots), self._batch, self._length, 3)
        return tf.gather(self._attend_all(q, k, v, layer), self._real_places)

    def _attend_all(self, q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, layer: int) -> tf.Tensor:
        name = self._architecture.position_bias_name("encoder", layer)
        if name not in self._biases:
            self._biases[name] = self._bias(name, tf.range(self._length))
        return self._attend(q, k, v, self._biases[name])

    def _bias(self, name: str, queries: tf.Tensor) -> tf.Tensor:
        if name not in self._weights:
            return self._padding_bias
        return self._position_bias(name, tf.range(self._length) - queries[:, None]) + self._padding_bias


class LongEncoder(Encoder):
    """Attends a block of queries at a time, so that memory grows with the length and not with its square."""

    def _attend_all(self, q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, layer: int) -> tf.Tensor:
        name, width = self._architecture.position_bias_name("encoder", layer), self._inner_size
        block = tf.maximum(ATTENTION_FLOATS // self._head_shape[0] // self._length, 1)

        def next_block(context: tf.Tensor) -> tf.Tensor:
            start = tf.shape(context)[1]
            end = tf.minimum(start + block, self._length)
            more = self._attend(q[:, :, start:end], k, v, self._bias(name, tf.range(start, end)))
            return tf.concat([context, tf.reshape(more, [self._batch, -1, width])], axis=1)

        nothing = tf.zeros([self._batch, 0, width])
        context = loops.while_loop(lambda context: tf.shape(context)[1] < self._length, next_block, nothing)
        return tf.reshape(context, [-1, width])


class Decoder(Layers):
    def __init__(
        self,
        architecture: Architecture,
        weights: GraphWeights,
        ids: tf.Tensor,
        cache: KeysAndValues,
        memory: Memory,
    ) -> None:
        super().__init__(architecture, weights)
        self._ids, self._cache, self._memory = ids, cache, memory
        self.grown_cache: list[tuple[tf.Tensor, tf.Tensor]] = []
        self._rows, self._new = tf.unstack(tf.shape(ids))
        past = tf.shape(cache[0][0])[2]
        self._positions = tf.range(past, past + self._new)
        offsets = tf.range(past + self._new) - self._positions[:, None]
        names = dict.fromkeys(
            architecture.position_bias_name("decoder", layer) for layer in range(len(cache))
        )
        self._biases = {name: self._position_bias(name, offsets) for name in names if name in weights}
        self._future_bias = tf.where(offsets > 0, MASKED, 0.0)  # A table of position biases holds it already.
        self._cross_shape = tf.stack([tf.shape(memory.padding_bias)[0], -1, *self._head_shape])

    def embed(self) -> tf.Tensor:
        return self._embed("decoder", tf.reshape(self._ids, [-1]), tf.tile(self._positions, [self._rows]))

    def self_attend(self, qkv: tf.Tensor, layer: int) -> tf.Tensor:
        q, k, v = self.split_heads(qkv, self._rows, self._new, 3)
        keys, values = self._cache[layer]
        keys, values = tf.concat([keys, k], axis=2), tf.concat([values, v], axis=2)
        self.grown_cache.append((keys, values))
        bias = self._biases.get(self._architecture.position_bias_name("decoder", layer), self._future_bias)
        return self._attend(q, keys, values, bias)

    def cross_attend(self, q: tf.Tensor, layer: int) -> tf.Tensor:
        by_head = tf.transpose(tf.reshape(q, self._cross_shape), [0, 2, 1, 3])
        return self._attend(by_head, *self._memory.projected[layer], self._memory.padding_bias)


def padding_bias(is_real: tf.Tensor) -> tf.Tensor:
    return tf.where(is_real, 0.0, MASKED)[:, None, None, :]
