"""What the decoding options do to one step's scores. The order and the edge cases are transformers'."""

import math
from typing import NamedTuple

import tensorflow as tf

from t5_export.exporters.saved_model.native import token_rules
from t5_export.exporters.saved_model.native.options import RowOptions
from t5_export.exporters.saved_model.native.token_rules import GraphTokenRules, Leads
from t5_export.runtime.decoding import randomness


class RowSettings(NamedTuple):
    """All that a search knows of each row, but its memory."""

    options: RowOptions
    leads: Leads
    input_lengths: tf.Tensor
    input_ids: tf.Tensor


class Constraints:
    """The penalty and all bans. Make it outside the loop over steps, with settings for each output."""

    def __init__(self, settings: RowSettings, rules: GraphTokenRules) -> None:
        self._settings, self._rules = settings, rules
        options = settings.options
        counts = options.no_repeat_ngram_size + options.encoder_no_repeat_ngram_size + options.ban_unknown
        is_always_needed = tf.reduce_any((counts > 0) | tf.not_equal(options.repetition_penalty, 1))
        self._needed_until = tf.reduce_max(
            tf.where(is_always_needed, options.max_decode_length, options.min_decode_length)
        )

    def apply(self, scores: tf.Tensor, history: tf.Tensor) -> tf.Tensor:
        """Takes [rows, vocabulary] scores. `history` leads with the start token."""
        rows, length = tf.unstack(tf.shape(history))
        lengths = tf.fill([rows], length)
        scores = self._rules.biased(scores, history, lengths)
        allowed = tf.cond(
            length <= self._needed_until, lambda: self._constrained(scores, history), lambda: scores
        )
        limits = self._settings.options.max_decode_length
        return self._rules.apply(allowed, history, lengths, limits, self._settings.leads)

    def _constrained(self, scores: tf.Tensor, history: tf.Tensor) -> tf.Tensor:
        options, _, input_lengths, input_ids = self._settings
        rows, length = tf.unstack(tf.shape(history))
        seen = tf.stack([tf.tile(tf.range(rows)[:, None], [1, length]), history], axis=-1)
        old, penalty = tf.gather_nd(scores, seen), options.repetition_penalty[:, None]
        scores = tf.tensor_scatter_nd_update(scores, seen, tf.where(old < 0, old * penalty, old / penalty))
        copies = _would_repeat(input_ids, history, options.encoder_no_repeat_ngram_size)
        banned = [
            token_rules.among(_would_repeat(history, history, options.no_repeat_ngram_size), history),
            # An encoder with a vocabulary of its own may have ids that the decoder lacks.
            token_rules.among(
                copies
                & tf.sequence_mask(input_lengths, tf.shape(input_ids)[1])
                & (input_ids < tf.shape(scores)[1]),
                input_ids,
            ),
            token_rules.in_rows(length <= options.min_decode_length, self._rules.special.stops),
            token_rules.in_rows(options.ban_unknown > 0, self._rules.unknown),
        ]
        return token_rules.ban(scores, tf.concat(banned, axis=0))


def _would_repeat(ids: tf.Tensor, history: tf.Tensor, ngram_size: tf.Tensor) -> tf.Tensor:
    """For each of [rows, count] ids: whether the n - 1 before it are the last n - 1 of the history."""
    length = tf.shape(history)[1]
    back = tf.range(1, tf.maximum(tf.reduce_max(ngram_size), 1))
    earlier = tf.range(tf.shape(ids)[1])[:, None] - back
    latest = tf.gather(history, tf.maximum(length - back, 0), axis=1)
    same = tf.equal(tf.gather(ids, tf.maximum(earlier, 0), axis=1), latest[:, None, :])
    same &= (earlier >= 0) & (back <= length)
    return tf.reduce_all(same | (back >= ngram_size[:, None, None]), axis=2) & (ngram_size[:, None] > 0)


def best_tokens(scores: tf.Tensor) -> tf.Tensor:
    return tf.argmax(scores, axis=1, output_type=tf.int32)


class Sampler:
    """Make it outside the loop over steps, with options and a random stream's key for each sample."""

    def __init__(self, options: RowOptions, keys: tf.Tensor) -> None:
        self._options, self._keys = options, keys
        self._samples = options.temperature > 0
        self._any_samples = tf.reduce_any(self._samples)
        self._any_is_cut = tf.reduce_any(self._samples & ((options.top_k > 0) | (options.top_p < 1)))
        self._any_is_typical = tf.reduce_any(self._samples & (options.typical_p < 1))

    def choose(self, scores: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        """The best token, or a sample in the rows that have a temperature."""
        best = best_tokens(scores)
        return tf.cond(
            self._any_samples, lambda: tf.where(self._samples, self._drawn(scores, step), best), lambda: best
        )

    def _drawn(self, scores: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        options = self._options
        logs = (scores - tf.reduce_max(scores, axis=1, keepdims=True)) / tf.maximum(
            options.temperature, 1e-30
        )[:, None]
        weights = tf.exp(logs)
        cut = tf.cond(self._any_is_cut, lambda: _likeliest(weights, options), lambda: weights)
        cut = tf.where(cut >= options.min_p[:, None], cut, 0.0)  # The best token's weight is 1.
        kept = tf.cond(self._any_is_typical, lambda: _most_typical(cut, logs, options.typical_p), lambda: cut)
        running = tf.cumsum(tf.cast(kept, tf.float64), axis=1)
        uniform = (
            tf.cast(randomness.draw(self._keys, tf.cast(step, tf.int64)), tf.float64) / randomness.DRAW_RANGE
        )
        drawn = tf.searchsorted(running, uniform[:, None] * running[:, -1:], side="right")[:, 0]
        return tf.minimum(drawn, tf.shape(scores)[1] - 1)


def _likeliest(weights: tf.Tensor, options: RowOptions) -> tf.Tensor:
    size = tf.shape(weights)[1]
    top_k = tf.where(options.top_k > 0, tf.minimum(options.top_k, size), size)
    ranked = tf.math.top_k(weights, tf.reduce_max(top_k)).values
    ranked = tf.where(tf.sequence_mask(top_k), ranked, 0.0)
    count = tf.where(options.top_p < 1, tf.minimum(_fewest_that_hold(ranked, options.top_p), top_k), top_k)
    return tf.where(weights >= tf.gather(ranked, count - 1, batch_dims=1)[:, None], weights, 0.0)


def _most_typical(weights: tf.Tensor, logs: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
    """Keeps the tokens whose surprise is nearest the entropy. The softmax's total is in both, and cancels."""
    is_left = weights > 0
    mean = tf.reduce_sum(tf.where(is_left, weights * logs, 0.0), axis=1) / tf.reduce_sum(weights, axis=1)
    nearness = tf.where(is_left, -tf.abs(logs - mean[:, None]), -math.inf)
    most_left = tf.maximum(tf.reduce_max(tf.math.count_nonzero(is_left, axis=1, dtype=tf.int32)), 1)
    ranked, order = tf.math.top_k(nearness, most_left)
    count = _fewest_that_hold(tf.gather(weights, order, batch_dims=1), share)
    edge = tf.where(share < 1, tf.gather(ranked, count - 1, batch_dims=1), -math.inf)
    return tf.where(nearness >= edge[:, None], weights, 0.0)


def _fewest_that_hold(weights: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
    """How many of each row's first weights it takes to reach that share of them all. At least one."""
    weights = tf.cast(weights, tf.float64)
    wanted = tf.reduce_sum(weights, axis=1) * tf.cast(share, tf.float64)
    before = tf.cumsum(weights, axis=1, exclusive=True)
    return tf.maximum(tf.reduce_sum(tf.cast(before < wanted[:, None], tf.int32), axis=1), 1)
