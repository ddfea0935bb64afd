"""The model as the searches see it. Each stack is built once, as a function that every signature calls."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from t5_export.exporters.saved_model.native import layers, loops
from t5_export.exporters.saved_model.native.layers import Encoded, KeysAndValues, Memory
from t5_export.exporters.saved_model.native.weights import GraphWeights
from t5_export.runtime.description import wiring
from t5_export.runtime.description.architecture import Architecture

# Attention in blocks slows short rows too, so an export of the usual length goes without it.
_LONGEST_AT_ONCE = 2048


class Transformer:
    def __init__(self, architecture: Architecture, weights: GraphWeights, max_input_length: int) -> None:
        self.architecture = architecture
        self._open_weights = weights.bundled()
        self._is_long = max_input_length > _LONGEST_AT_ONCE
        self.token_bytes = 4 * architecture.cached_floats  # In the caches.
        self.cache_tokens = loops.CHUNK_BYTES // max(self.token_bytes, 1)  # For the outputs of one chunk.
        ids, lengths = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None], tf.int32)
        self.encode = _built_once(self._encode, ids, lengths)
        if architecture.decoder_layers:
            states, by_head = tf.TensorSpec([None, None]), tf.TensorSpec([None] * 4)
            cache = ((by_head, by_head),) * architecture.decoder_layers
            encoded = Encoded(states, ids, tf.TensorSpec([None, None], tf.bool))
            self.project_memory = _built_once(self._project_memory, encoded)
            past = tf.TensorSpec([], tf.int32)
            self.decode = _built_once(self._decode, ids, past, cache, Memory(cache, by_head))

    def empty_cache(self, rows: tf.Tensor) -> KeysAndValues:
        attention = self.architecture.attention("decoder")
        empty = tf.zeros([rows, attention.kv_heads, 0, attention.d_kv])
        return ((empty, empty),) * self.architecture.decoder_layers

    def without_last(self, cache: KeysAndValues, count: tf.Tensor) -> KeysAndValues:
        """Forgets up to as many tokens as `decode` has just added."""
        # Layers with the same window are of one length.
        windows = [layer.window for layer in self.architecture.stack("decoder").layers]
        sizes = {
            window: tf.stack([-1, -1, tf.shape(keys)[2] - count, -1])
            for window, (keys, _) in dict(zip(windows, cache, strict=True)).items()
        }
        origin = tf.zeros([4], tf.int32)
        return tuple(
            (tf.slice(keys, origin, sizes[window]), tf.slice(values, origin, sizes[window]))
            for window, (keys, values) in zip(windows, cache, strict=True)
        )

    def _encode(self, ids: tf.Tensor, lengths: tf.Tensor) -> Encoded:
        encoder = layers.Encoder(self.architecture, self._open_weights(), ids, lengths, self._is_long)
        states, _ = wiring.run_stack(encoder, self.architecture, "encoder")
        return Encoded(states, encoder.slots, encoder.is_real)

    def _project_memory(self, encoded: Encoded) -> Memory:
        batch, length = tf.unstack(tf.shape(encoded.slots))
        operations, projected = layers.Layers(self.architecture, self._open_weights(), "decoder"), []
        for layer, kv in enumerate(wiring.project_memory(operations, self.architecture, encoded.states)):
            attention = self.architecture.attention("decoder", layer)
            keys, values = operations.split_heads(
                tf.gather(kv, encoded.slots), batch, length, "kv", attention
            )
            projected.append((keys, values))
        return Memory(tuple(projected), layers.padding_bias(encoded.is_real))

    def _decode(
        self, ids: tf.Tensor, past: tf.Tensor, cache: KeysAndValues, memory: Memory
    ) -> tuple[tf.Tensor, KeysAndValues]:
        """Feeds [rows, new] ids after `past` others. Returns [rows x new, vocabulary] logits, and the cache.

        A layer with a window keeps only what the new tokens have seen.
        """
        decoder = layers.Decoder(self.architecture, self._open_weights(), ids, past, cache, memory)
        return decoder.logits(wiring.run_stack(decoder, self.architecture, "decoder")[1]), tuple(
            decoder.grown_cache
        )


def _built_once(method: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """TensorFlow inlines the calls when it loads the model, so they cost nothing in a request."""
    return tf.function(method, autograph=False).get_concrete_function(*arguments)
