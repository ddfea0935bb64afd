"""Beam search, scored as Mesh-TF or as transformers scores it. `runtime/beam_search.py` is its twin."""

from typing import NamedTuple

import tensorflow as tf

from t5_export.exporters.saved_model.native import controls, loops
from t5_export.exporters.saved_model.native.options import RowOptions
from t5_export.exporters.saved_model.native.search import Hypotheses
from t5_export.exporters.saved_model.native.transformer import KeysAndValues, Memory, Transformer
from t5_export.runtime.options import NO_SCORE, Policy
from t5_export.runtime.tokenizer import EOS_ID, PAD_ID


class _State(NamedTuple):
    result: Hypotheses  # The finished ones, [rows, beams, ...], best first.
    done: tf.Tensor
    alive: Hypotheses
    cache: KeysAndValues  # [rows x beams, ...]


def _best(hypotheses: Hypotheses, count: tf.Tensor) -> tuple[Hypotheses, tf.Tensor]:
    scores, order = tf.math.top_k(hypotheses.scores, count)
    return Hypotheses(tf.gather(hypotheses.ids, order, batch_dims=1), scores), order


def beam_search(
    transformer: Transformer, memory: Memory, input_lengths: tf.Tensor, options: RowOptions, policy: Policy
) -> Hypotheses:
    """All rows have one beam_size. Returns [rows, beam_size, ...]."""
    rows, beams = tf.size(input_lengths), options.beam_size[0]
    vocab_size = transformer.architecture.vocab_size
    is_mesh = policy.beam_scoring == "mesh"
    if is_mesh:
        own_limit = (
            tf.cast(input_lengths, tf.float32) * policy.decode_length_multiplier
            + policy.decode_length_constant
        )
        own_limit = tf.maximum(tf.cast(own_limit, tf.int32), options.min_decode_length + 1)
        options = options._replace(max_decode_length=tf.minimum(options.max_decode_length, own_limit))

    def length_penalty(length: tf.Tensor, options: RowOptions) -> tf.Tensor:
        length = tf.cast(length, tf.float32)
        return tf.pow((5 + length) / 6 if is_mesh else length, options.length_penalty)

    def is_settled(
        finished: tf.Tensor, best_alive: tf.Tensor, length: tf.Tensor, options: RowOptions
    ) -> tf.Tensor:
        exists = finished > NO_SCORE / 2
        worst = tf.reduce_min(tf.where(exists, finished, 0.0), axis=1)
        count = tf.reduce_sum(tf.cast(exists, tf.int32), axis=1)
        if is_mesh:
            return (count >= options.n_best) & (
                worst > best_alive / length_penalty(options.max_decode_length, options)
            )
        may_grow = tf.equal(options.early_stopping, 2) & (options.length_penalty > 0)
        hope = best_alive / length_penalty(tf.where(may_grow, options.max_decode_length, length), options)
        return (count >= beams) & (tf.equal(options.early_stopping, 1) | (worst >= hope))

    def step(state: _State, fixed: tuple[Memory, RowOptions]) -> _State:
        memory, options = fixed
        active, _, length = tf.unstack(tf.shape(state.alive.ids))
        history = tf.reshape(state.alive.ids, [-1, length])
        logits, cache = transformer.decode(history[:, -1:], state.cache, memory)
        log_probs = controls.constrain(
            tf.nn.log_softmax(logits), history, loops.take(options, tf.range(active * beams) // beams)
        )
        if is_mesh:  # Mesh-TF lets each beam offer only its two likeliest tokens.
            log_probs = tf.where(log_probs >= tf.math.top_k(log_probs, 2).values[:, 1:], log_probs, NO_SCORE)
        totals = tf.reshape(log_probs + tf.reshape(state.alive.scores, [-1, 1]), [active, -1])
        # Twice as many as beams, so that enough go on even if every beam ends here.
        totals, choices = tf.math.top_k(totals, 2 * beams)
        parents, tokens = choices // vocab_size + tf.range(active)[:, None] * beams, choices % vocab_size
        grown = tf.concat([tf.gather(history, parents), tokens[:, :, None]], axis=2)
        ends, at_limit = tf.equal(tokens, EOS_ID), length >= options.max_decode_length
        alive, order = _best(Hypotheses(grown, tf.where(ends, NO_SCORE, totals)), beams)
        if is_mesh:
            has_none = (state.result.scores[:, 0] <= NO_SCORE / 2) & ~tf.reduce_any(ends, axis=1)
            finishes = ends | (at_limit & has_none)[:, None]
        else:
            finishes = (ends | at_limit[:, None]) & (tf.range(2 * beams) < beams)
        finishes &= ~state.done[:, None] & (totals > NO_SCORE / 2)
        scores = tf.where(finishes, totals / length_penalty(length, options)[:, None], NO_SCORE)
        earlier = tf.pad(state.result.ids, [[0, 0], [0, 0], [0, 1]])
        result, _ = _best(
            Hypotheses(tf.concat([earlier, grown], 1), tf.concat([state.result.scores, scores], 1)), beams
        )
        done = state.done | at_limit | is_settled(result.scores, alive.scores[:, 0], length, options)
        return _State(
            result, done, alive, loops.take(cache, tf.reshape(tf.gather(parents, order, batch_dims=1), [-1]))
        )

    def keep(state: _State, going: tf.Tensor) -> _State:
        cache = loops.take(state.cache, tf.reshape(going[:, None] * beams + tf.range(beams), [-1]))
        return loops.take(state._replace(cache=()), going)._replace(cache=cache)

    nothing = Hypotheses(tf.fill([rows, beams, 1], PAD_ID), tf.fill([rows, beams], NO_SCORE))
    only_first = nothing._replace(scores=nothing.scores * tf.cast(tf.range(beams) > 0, tf.float32))
    start = _State(nothing, tf.zeros([rows], tf.bool), only_first, transformer.empty_cache(rows * beams))
    results = nothing._replace(
        ids=tf.zeros([rows, beams, tf.reduce_max(options.max_decode_length) + 1], tf.int32)
    )
    return loops.until_all_finish(step, start, (memory, options), results, keep)
