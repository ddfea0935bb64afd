"""The `embed` signature: `runtime.description.pooling` as TensorFlow ops."""

import tensorflow as tf

from t5_export.exporters.saved_model.native import faults, loops
from t5_export.exporters.saved_model.native.prompts import Prompts, Tensors
from t5_export.exporters.saved_model.native.transformer import Encoded
from t5_export.exporters.saved_model.native.weights import GraphWeights
from t5_export.runtime.description.architecture import bias_of


def embed(prompts: Prompts, weights: GraphWeights, wanted: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
    """The output of `embed`, and each row's error."""
    architecture = prompts.transformer.architecture
    d_model, pooling = architecture.encoder.d_model, architecture.pooling
    sizes = pooling.sizes(d_model)

    def answer(rows: tf.Tensor) -> tf.Tensor:
        encoded = prompts.encoded(rows)
        return tf.concat([_pooled(encoded, mode) for mode in pooling.modes], axis=1)

    vectors = loops.in_chunks(answer, tf.zeros([prompts.rows, sizes[0]]), prompts.row_bytes(0), wanted=wanted)
    for name, layer in zip(pooling.matrix_shapes(d_model), pooling.dense, strict=True):
        vectors = tf.matmul(vectors, weights[name]) + weights[bias_of(name)]
        if layer.activation == "tanh":
            vectors = tf.tanh(vectors)
    if pooling.normalizes:
        vectors /= tf.maximum(tf.norm(vectors, axis=1, keepdims=True), 1e-12)
    is_number = tf.reduce_all(tf.math.is_finite(vectors), axis=1)
    vectors = tf.where((wanted & is_number)[:, None], vectors[:, : pooling.kept], 0.0)
    outputs = {
        "embeddings": tf.ensure_shape(vectors, [None, prompts.transformer.architecture.embedding_size])
    }
    return outputs, faults.unless(is_number, faults.NOT_A_NUMBER)


def _pooled(encoded: Encoded, mode: str) -> tf.Tensor:
    row, position = tf.unstack(tf.where(encoded.is_real), 2, axis=1)
    lengths = tf.reduce_sum(tf.cast(encoded.is_real, tf.float32), axis=1, keepdims=True)
    match mode:
        case "first":
            return tf.gather(encoded.states, encoded.slots[:, 0])
        case "last":  # The slots of the padding repeat the last real one.
            return tf.gather(encoded.states, encoded.slots[:, -1])
        case "max":
            return tf.reduce_max(tf.gather(encoded.states, encoded.slots), axis=1)
        case "mean":
            return tf.math.segment_mean(encoded.states, row)
        case "mean_sqrt_length":
            return tf.math.segment_sum(encoded.states, row) / tf.sqrt(lengths)
        case "weighted_mean":
            weights = tf.cast(position + 1, tf.float32)[:, None]
            return tf.math.segment_sum(encoded.states * weights, row) / tf.math.segment_sum(weights, row)
    raise ValueError(f"the graph has no pooling called {mode!r}")
