"""T5's arithmetic in TensorFlow. It has the same shape and names as the NumPy and ONNX versions.

States are [tokens, d_model] with no padding; only attention sees [batch, heads, length, d_kv].
"""

from typing import NamedTuple

import tensorflow as tf

from t5_export.exporters.saved_model.native.weights import Weights
from t5_export.models.layout import MASKED
from t5_export.models.model import Architecture

KeysAndValues = tuple[tuple[tf.Tensor, tf.Tensor], ...]  # One pair for each decoder layer.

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


class Transformer:
    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        self.architecture = architecture
        self._weights = weights
        self._head_shape = [architecture.num_heads, architecture.d_kv]

    def encode(self, ids: tf.Tensor, lengths: tf.Tensor) -> Encoded:
        is_real = tf.sequence_mask(lengths)
        batch, length = tf.unstack(tf.shape(is_real))
        flat = tf.reshape(is_real, [-1])
        real_positions = tf.where(flat)[:, 0]
        slots = tf.reshape(tf.cumsum(tf.cast(flat, tf.int32)) - 1, [batch, length])
        biases = self._position_biases("encoder", 0, length)
        padding_bias = _padding_bias(is_real)
        biases = {name: bias + padding_bias for name, bias in biases.items()}
        x = self._embed(tf.gather(tf.reshape(ids[:, :length], [-1]), real_positions))
        for layer in range(self.architecture.encoder_layers):
            block = f"encoder.{layer}.self_attention"
            qkv = tf.gather(self._project(self._norm(x, f"{block}.norm"), f"{block}.qkv"), slots)
            q, k, v = self._split_heads(qkv, [batch, length, 3, *self._head_shape], 3)
            context = self._attend(q, k, v, biases[self.architecture.position_bias_name("encoder", layer)])
            x += self._project(tf.gather(context, real_positions), f"{block}.o")
            x += self._feed_forward(x, f"encoder.{layer}.feed_forward")
        return Encoded(self._norm(x, "encoder.final_norm"), slots, is_real)

    def remember(self, encoded: Encoded) -> Memory:
        batch, length = tf.unstack(tf.shape(encoded.slots))
        projected = []
        for layer in range(self.architecture.decoder_layers):
            kv = tf.gather(
                self._project(encoded.states, f"decoder.{layer}.cross_attention.kv"), encoded.slots
            )
            keys, values = self._split_heads(kv, [batch, length, 2, *self._head_shape], 2)
            projected.append((keys, values))
        return Memory(tuple(projected), _padding_bias(encoded.is_real))

    def empty_cache(self, rows: tf.Tensor) -> KeysAndValues:
        empty = tf.zeros([rows, self.architecture.num_heads, 0, self.architecture.d_kv])
        return ((empty, empty),) * self.architecture.decoder_layers

    def decode(self, ids: tf.Tensor, cache: KeysAndValues, memory: Memory) -> tuple[tf.Tensor, KeysAndValues]:
        """Feeds [rows, new] ids. Returns [rows x new, vocabulary] logits, and the longer cache."""
        rows, new = tf.unstack(tf.shape(ids))
        biases = self._position_biases("decoder", tf.shape(cache[0][0])[2], new)
        self_shape = tf.stack([rows, new, 3, *self._head_shape])
        cross_shape = tf.stack([tf.shape(memory.padding_bias)[0], -1, *self._head_shape])
        x = self._embed(tf.reshape(ids, [-1]))
        grown = []
        for layer, (keys, values) in enumerate(cache):
            block = f"decoder.{layer}.self_attention"
            q, k, v = self._split_heads(
                self._project(self._norm(x, f"{block}.norm"), f"{block}.qkv"), self_shape, 3
            )
            keys, values = tf.concat([keys, k], axis=2), tf.concat([values, v], axis=2)
            grown.append((keys, values))
            bias = biases[self.architecture.position_bias_name("decoder", layer)]
            x += self._project(self._attend(q, keys, values, bias), f"{block}.o")

            block = f"decoder.{layer}.cross_attention"
            q = tf.reshape(self._project(self._norm(x, f"{block}.norm"), f"{block}.q"), cross_shape)
            context = self._attend(
                tf.transpose(q, [0, 2, 1, 3]), *memory.projected[layer], memory.padding_bias
            )
            x += self._project(context, f"{block}.o")
            x += self._feed_forward(x, f"decoder.{layer}.feed_forward")
        x = self._norm(x, "decoder.final_norm") * self.architecture.logit_scale
        return self._project(x, self.architecture.head_name), tuple(grown)

    def _embed(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.transpose(tf.gather(self._weights["embedding"], ids, axis=1))

    def _norm(self, x: tf.Tensor, name: str) -> tf.Tensor:
        mean_square = tf.reduce_mean(tf.square(x), axis=1, keepdims=True)
        return x * tf.math.rsqrt(mean_square + self.architecture.norm_epsilon) * self._weights[name]

    def _project(self, x: tf.Tensor, name: str) -> tf.Tensor:
        return tf.matmul(x, self._weights[name])

    def _feed_forward(self, x: tf.Tensor, block: str) -> tf.Tensor:
        activation = _ACTIVATIONS[self.architecture.activation]
        hidden = self._project(self._norm(x, f"{block}.norm"), f"{block}.wi")
        if self.architecture.gated:
            gate, linear = tf.split(hidden, 2, axis=1)
            return self._project(activation(gate) * linear, f"{block}.wo")
        return self._project(activation(hidden), f"{block}.wo")

    def _split_heads(self, fused: tf.Tensor, shape: tf.Tensor, count: int) -> list[tf.Tensor]:
        return tf.unstack(tf.transpose(tf.reshape(fused, shape), [2, 0, 3, 1, 4]), count)

    def _attend(self, q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        # T5 folds the 1/sqrt(d_kv) into the query's initial values, so there is no scaling here.
        scores = tf.raw_ops.BatchMatMulV3(x=q, y=k, Tout=tf.float32, adj_y=True) + bias
        # oneDNN takes over Softmax and BatchMatMulV2 and compiles a kernel for every shape, which here
        # is new at each step. It leaves these ops alone, and they are five times as fast for it.
        context = tf.raw_ops.BatchMatMulV3(x=tf.exp(tf.nn.log_softmax(scores)), y=v, Tout=tf.float32)
        return tf.reshape(tf.transpose(context, [0, 2, 1, 3]), [-1, self.architecture.inner_size])

    def _position_biases(self, stack: str, past: tf.Tensor, new: tf.Tensor) -> dict[str, tf.Tensor]:
        """Each table's [heads, new, past + new] bias."""
        reach = self.architecture.position_max_distance
        offsets = tf.range(past + new) - tf.range(past, past + new)[:, None]
        columns = tf.clip_by_value(offsets, -reach, reach) + reach
        depth = self.architecture.encoder_layers if stack == "encoder" else self.architecture.decoder_layers
        names = dict.fromkeys(self.architecture.position_bias_name(stack, layer) for layer in range(depth))
        return {name: tf.gather(self._weights[name], columns, axis=1) for name in names}


def _padding_bias(is_real: tf.Tensor) -> tf.Tensor:
    return tf.where(is_real, 0.0, MASKED)[:, None, None, :]
