"""Beam search, scored as Mesh-TF or as transformers scores it. The ONNX runtime has its twin."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from t5_export.exporters.saved_model.native import faults, loops
from t5_export.exporters.saved_model.native.controls import Constraints, RowSettings
from t5_export.exporters.saved_model.native.hypotheses import Hypotheses, for_each_copy
from t5_export.exporters.saved_model.native.options import RowOptions
from t5_export.exporters.saved_model.native.token_rules import GraphTokenRules
from t5_export.exporters.saved_model.native.transformer import KeysAndValues, Memory, Transformer
from t5_export.runtime.api.options import Policy

_NONE = -math.inf  # The score of a beam that does not exist. With a length penalty, any other may be real.


class _State(NamedTuple):
    result: Hypotheses  # The finished ones, best first.
    done: tf.Tensor
    alive_ids: tf.Tensor  # [rows, beams, length]
    alive_log_probs: tf.Tensor
    alive_scores: tf.Tensor
    cache: KeysAndValues  # [rows x beams, ...]


def beam_search(
    transformer: Transformer, memory: Memory, settings: RowSettings, policy: Policy, rules: GraphTokenRules
) -> tuple[Hypotheses, tf.Tensor]:
    """All rows have one beam_size, and get that many outputs, unless they are left at a full cache."""
    rows, beams, special = tf.size(settings.input_lengths), settings.options.beam_size[0], rules.special
    vocab_size = transformer.architecture.vocab_size
    # So many that enough go on even if every beam ends here, in every way that it can.
    width = tf.minimum(max(2, 1 + len(special.stops)), vocab_size) * beams
    is_mesh = policy.beam_scoring == "mesh"
    if is_mesh:
        settings = settings._replace(
            options=settings.options._replace(max_decode_length=_mesh_limit(settings, policy))
        )

    def stepper(fixed: tuple[Memory, RowSettings]) -> Callable[[_State], _State]:
        memory, own = fixed
        constraints = Constraints(for_each_copy(own, tf.size(own.input_lengths), beams), rules)
        return functools.partial(step, memory, own.options, constraints)

    def step(memory: Memory, options: RowOptions, constraints: Constraints, state: _State) -> _State:
        active, _, length = tf.unstack(tf.shape(state.alive_ids))
        history = tf.reshape(state.alive_ids, [-1, length])
        logits, cache = transformer.decode(history[:, -1:], length - 1, state.cache, memory)
        unedited = log_probs = tf.nn.log_softmax(logits)
        # One NaN among the logits spreads to all of them.
        met_nan = tf.reduce_any(tf.reshape(tf.math.is_nan(log_probs[:, 0]), [active, beams]), axis=1)
        log_probs = constraints.apply(log_probs, history)
        if special.renormalizes:
            log_probs = tf.where(log_probs > _NONE, tf.nn.log_softmax(log_probs), _NONE)
        if is_mesh:  # Mesh-TF lets each beam offer only its two likeliest tokens.
            log_probs = tf.where(log_probs >= tf.math.top_k(log_probs, 2).values[:, 1:], log_probs, _NONE)
        totals = tf.reshape(log_probs + tf.reshape(state.alive_scores, [-1, 1]), [active, -1])
        totals, choices = tf.math.top_k(totals, width)
        parents, tokens = choices // vocab_size + tf.range(active)[:, None] * beams, choices % vocab_size
        grown = tf.concat([tf.gather(history, parents), tokens[:, :, None]], axis=2)
        latest = tf.gather(tf.reshape(unedited, [active, -1]), choices, batch_dims=1)[:, :, None]
        by_token = tf.concat([tf.gather(tf.reshape(state.alive_log_probs, [-1, length]), parents), latest], 2)
        ends, at_limit = rules.is_stop(tokens), length >= options.max_decode_length
        is_real = totals > _NONE
        if is_mesh:
            has_none = tf.equal(state.result.scores[:, 0], _NONE) & ~tf.reduce_any(ends & is_real, axis=1)
            finishes = ends | (at_limit & has_none)[:, None]
        else:
            finishes = (ends | at_limit[:, None]) & (tf.range(width) < beams)
        finishes &= is_real & ~state.done[:, None]
        scores = tf.where(finishes, _penalized(totals, length, options, is_mesh), _NONE)
        pairs = zip(
            state.result.widened(1), (grown, tf.fill([active, width], length), scores, by_token), strict=True
        )
        result = Hypotheses(*(tf.concat(pair, axis=1) for pair in pairs)).best(beams)
        result = result._replace(scores=tf.where((met_nan & ~state.done)[:, None], math.nan, result.scores))
        alive_scores, order = tf.math.top_k(tf.where(ends, _NONE, totals), beams)
        is_done = _is_done(result.scores, alive_scores[:, :1], length, options, is_mesh)
        return _State(
            result,
            state.done | at_limit | is_done | met_nan,
            tf.gather(grown, order, batch_dims=1),
            tf.gather(by_token, order, batch_dims=1),
            alive_scores,
            loops.take(cache, tf.reshape(tf.gather(parents, order, batch_dims=1), [-1])),
        )

    nothing = Hypotheses.empty(settings.leads.starts, beams)
    only_first = tf.where(tf.range(beams) > 0, nothing.scores, 0.0)
    start = _State(
        nothing,
        tf.zeros([rows], tf.bool),
        nothing.ids,
        nothing.log_probs,
        only_first,
        transformer.empty_cache(rows * beams),
    )
    return loops.until_all_finish(stepper, start, (memory, settings), beams, transformer.cache_tokens)


def _mesh_limit(settings: RowSettings, policy: Policy) -> tf.Tensor:
    options, leads, input_lengths, _ = settings
    own = tf.cast(input_lengths, tf.float32) * policy.decode_length_multiplier + policy.decode_length_constant
    own = tf.cast(tf.minimum(own, policy.decode_length_limit), tf.int32)
    shortest = tf.maximum(options.min_decode_length, leads.forced[1] if leads.forced else 0)
    return tf.minimum(options.max_decode_length, tf.maximum(own, shortest + 1))


def _penalized(totals: tf.Tensor, length: tf.Tensor, options: RowOptions, is_mesh: bool) -> tf.Tensor:
    """Takes [rows, n] totals. The penalty of a long output can leave float32's range."""
    length = tf.cast(length, tf.float64)
    penalty = tf.pow((5 + length) / 6 if is_mesh else length, tf.cast(options.length_penalty, tf.float64))
    scores = tf.cast(totals, tf.float64) / penalty[:, None]
    return tf.cast(tf.maximum(scores, faults.LOWEST_SCORE), tf.float32)


def _is_done(
    finished: tf.Tensor, best_alive: tf.Tensor, length: tf.Tensor, options: RowOptions, is_mesh: bool
) -> tf.Tensor:
    """Whether no beam that goes on is expected to beat those that have finished."""
    exists = finished > _NONE
    worst = tf.reduce_min(tf.where(exists, finished, 0.0), axis=1)
    count = tf.reduce_sum(tf.cast(exists, tf.int32), axis=1)
    if is_mesh:
        hope = _penalized(best_alive, options.max_decode_length, options, is_mesh)[:, 0]
        return (count >= options.n_best) & (worst > hope)
    may_grow = tf.equal(options.early_stopping, 2) & (options.length_penalty > 0)
    hope = _penalized(best_alive, tf.where(may_grow, options.max_decode_length, length), options, is_mesh)
    return (count >= options.beam_size) & (tf.equal(options.early_stopping, 1) | (worst >= hope[:, 0]))
