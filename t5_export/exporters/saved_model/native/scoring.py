"""The `score` signature: how likely a given text is."""

import tensorflow as tf

from t5_export.exporters.saved_model.native import faults, loops
from t5_export.exporters.saved_model.native.prompts import Prompts, Targets, Tensors
from t5_export.exporters.saved_model.native.transformer import Memory
from t5_export.runtime.api.signatures import NO_SCORE

_BLOCK_FLOATS = 2**26


def teacher_forced(prompts: Prompts, memory: Memory, targets: Targets) -> tuple[tf.Tensor, tf.Tensor]:
    """Each token's log-probability and the likeliest id in its place, padded with zeros.

    Each row of the memory serves the same number of targets. Long ones go a block of positions at a time.
    """
    transformer, architecture = prompts.transformer, prompts.transformer.architecture
    is_real = tf.sequence_mask(targets.lengths)
    rows, length = tf.unstack(tf.shape(is_real))
    wanted = targets.ids[:, :length]
    fed = tf.concat([targets.starts[:, None], wanted[:, :-1]], axis=1)
    keys = length + tf.shape(memory.padding_bias)[-1]
    token_floats = 2 * architecture.vocab_size + 4 * architecture.attention("decoder").num_heads * keys
    block = tf.maximum(_BLOCK_FLOATS // token_floats // rows, 1)

    def next_block(state: loops.Nest) -> loops.Nest:
        log_probs, top_ids, cache = state
        start = tf.shape(top_ids)[1]
        logits, cache = transformer.decode(fed[:, start : start + block], start, cache, memory)
        tokens = tf.reshape(wanted[:, start : start + block], [-1])
        chosen = tf.gather(tf.nn.log_softmax(logits), tokens, batch_dims=1)
        best = tf.argmax(logits, axis=1, output_type=tf.int32)
        return (
            tf.concat([log_probs, tf.reshape(chosen, [rows, -1])], axis=1),
            tf.concat([top_ids, tf.reshape(best, [rows, -1])], axis=1),
            cache,
        )

    start = (tf.zeros([rows, 0]), tf.zeros([rows, 0], tf.int32), transformer.empty_cache(rows))
    log_probs, top_ids, _ = loops.while_loop(lambda state: tf.shape(state[1])[1] < length, next_block, start)
    return tf.where(is_real, log_probs, 0.0), tf.where(is_real, top_ids, 0)


def score(prompts: Prompts, targets: Targets, wanted: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
    """The outputs of `score`, and each row's error."""
    input_lengths, target_lengths = (tf.where(wanted, x, 0) for x in (prompts.lengths, targets.lengths))
    target_ids = _cut(targets.ids, target_lengths)
    log_probs, top_ids = loops.in_chunks(
        lambda rows: teacher_forced(prompts, prompts.memory(rows), loops.take(targets, rows)),
        (tf.zeros_like(target_ids, tf.float32), tf.zeros_like(target_ids)),
        prompts.row_bytes(target_lengths) + prompts.logit_bytes(target_lengths),
        wanted=wanted,
    )
    is_number = ~tf.reduce_any(tf.math.is_nan(log_probs), axis=1)
    log_probs = tf.where(is_number[:, None], tf.maximum(log_probs, faults.LOWEST_SCORE), 0.0)
    reply = {
        "scores": tf.where(
            wanted & is_number, faults.real_scores(tf.reduce_sum(log_probs, axis=1)), NO_SCORE
        ),
        "targets": prompts.text(target_ids, target_lengths),
        "input_ids": _cut(prompts.ids, input_lengths),
        "target_ids": target_ids,
        "token_log_probs": log_probs,
        "top_ids": top_ids,
        "input_tokens": input_lengths,
        "target_tokens": target_lengths,
    }
    return reply, faults.unless(is_number, faults.NOT_A_NUMBER)


def confidence(log_probs: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """Takes log-probabilities that are padded with zeros. An empty slot's is 0."""
    mean = tf.reduce_sum(log_probs, axis=-1) / tf.cast(tf.maximum(lengths, 1), tf.float32)
    return tf.where(lengths > 0, tf.exp(mean), 0.0)


def _cut(ids: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    is_real = tf.sequence_mask(lengths, tf.maximum(tf.reduce_max(lengths), 1))
    return tf.where(is_real, ids[:, : tf.shape(is_real)[1]], 0)
