"""Greedy decoding and sampling."""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from t5_export.exporters.saved_model.native import controls, loops
from t5_export.exporters.saved_model.native.controls import RowSettings
from t5_export.exporters.saved_model.native.hypotheses import Hypotheses, for_each_copy
from t5_export.exporters.saved_model.native.token_rules import GraphTokenRules, Leads
from t5_export.exporters.saved_model.native.transformer import KeysAndValues, Memory, Transformer
from t5_export.runtime.decoding import randomness

# Checking a few tokens costs little more than one, as both wait for the same weights to come from memory.
_DRAFT_LENGTH = 7

# From logits and histories: each output's next token, and what it adds to the score.
_Choose = Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
Found = tuple[Hypotheses, tf.Tensor]  # With the rows that were left unfinished at a full cache.


class _State(NamedTuple):
    result: Hypotheses
    ended: tf.Tensor  # [rows, count]
    done: tf.Tensor
    cache: KeysAndValues  # [rows x count, ...]


def greedy(
    transformer: Transformer,
    memory: Memory,
    input_ids: tf.Tensor,
    leads: Leads,
    limit: int,
    rules: GraphTokenRules,
) -> Found:
    """Plain greedy decoding, which is what most requests want. Its scores are only zero or NaN."""
    rows = tf.shape(input_ids)[0]

    def chooser(own: Leads) -> _Choose:
        def choose(logits: tf.Tensor, history: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            active, length = tf.unstack(tf.shape(history))
            return _best(logits, history, tf.fill([active], length), limit, own, rules), _zero_or_nan(logits)

        return choose

    return tf.cond(
        tf.equal(rows, 1),
        lambda: (
            _greedy_with_drafts(transformer, memory, input_ids[0], leads, limit, rules),
            tf.constant([False]),
        ),
        lambda: _token_by_token(
            transformer, memory, leads.starts, tf.fill([rows], limit), 1, chooser, leads, rules
        ),
    )


def sample(transformer: Transformer, memory: Memory, settings: RowSettings, rules: GraphTokenRules) -> Found:
    """Greedy decoding or sampling under every control, for rows of one n_best. No seed may be negative."""
    count = settings.options.n_best[0]

    def chooser(own: RowSettings) -> _Choose:
        seeds, copies = tf.cast(own.options.seed[:, None], tf.int64), tf.cast(tf.range(count), tf.int64)
        own = for_each_copy(own, tf.size(seeds), count)
        constraints = controls.Constraints(own, rules)
        sampler = controls.Sampler(own.options, tf.reshape(randomness.stream_key(seeds, copies), [-1]))

        def choose(logits: tf.Tensor, history: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            tokens = sampler.choose(constraints.apply(logits, history), tf.shape(history)[1] - 1)
            return tokens, tf.gather(tf.nn.log_softmax(logits), tokens, batch_dims=1)

        return choose

    starts, limits = settings.leads.starts, settings.options.max_decode_length
    found, left = _token_by_token(transformer, memory, starts, limits, count, chooser, settings, rules)
    return found.best(count), left


def _best(
    logits: tf.Tensor, ids: tf.Tensor, lengths: tf.Tensor, limit: int, leads: Leads, rules: GraphTokenRules
) -> tf.Tensor:
    return controls.best_tokens(rules.apply(rules.biased(logits, ids, lengths), ids, lengths, limit, leads))


def _zero_or_nan(logits: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.math.is_nan(tf.reduce_sum(logits, axis=1)), math.nan, 0.0)


def _token_by_token(
    transformer: Transformer,
    memory: Memory,
    starts: tf.Tensor,
    limits: tf.Tensor,
    count: tf.Tensor | int,
    chooser: Callable[[loops.Nest], _Choose],
    constants: loops.Nest,
    rules: GraphTokenRules,
) -> Found:
    """Writes `count` outputs for each row, which share its memory. `chooser` takes some rows' constants."""

    def stepper(fixed: loops.Nest) -> Callable[[_State], _State]:
        memory, limits, choose = fixed[0], fixed[1][:, None], chooser(fixed[2])

        def step(state: _State) -> _State:
            ids, lengths, scores, log_probs = state.result
            length = tf.shape(ids)[2]
            history = tf.reshape(ids, [-1, length])
            logits, cache = transformer.decode(history[:, -1:], length - 1, state.cache, memory)
            tokens, gains = (tf.reshape(x, tf.shape(lengths)) for x in choose(logits, history))
            result = Hypotheses(
                tf.concat([ids, tokens[:, :, None]], axis=2),
                tf.where(state.ended, lengths, length),
                tf.where(state.ended, scores, scores + gains),
                tf.concat([log_probs, gains[:, :, None]], axis=2),
            )
            ended = state.ended | rules.is_stop(tokens) | (length >= limits)
            return _State(result, ended, tf.reduce_all(ended, axis=1), cache)

        return step

    rows, nothing = tf.size(limits), Hypotheses.empty(starts, count)
    start = _State(
        nothing._replace(scores=tf.zeros([rows, count])),
        tf.zeros([rows, count], tf.bool),
        tf.zeros([rows], tf.bool),
        transformer.empty_cache(rows * count),
    )
    return loops.until_all_finish(
        stepper, start, (memory, limits, constants), count, transformer.cache_tokens
    )


class _Drafting(NamedTuple):
    ids: tf.Tensor
    score: tf.Tensor
    done: tf.Tensor
    cache: KeysAndValues


def _greedy_with_drafts(
    transformer: Transformer,
    memory: Memory,
    prompt: tf.Tensor,
    leads: Leads,
    limit: int,
    rules: GraphTokenRules,
) -> Hypotheses:
    """Guesses that the row copies its prompt or itself, and keeps what greedy would have written anyway."""

    def step(state: _Drafting) -> _Drafting:
        length = tf.size(state.ids)
        draft = _draft(prompt, state.ids)[: limit - length]
        guessed = tf.concat([state.ids, draft], axis=0)[None]
        logits, cache = transformer.decode(guessed[:, length - 1 :], length - 1, state.cache, memory)
        lengths = tf.range(length, tf.size(guessed) + 1)
        histories = tf.tile(guessed, [tf.size(lengths), 1])
        best = _best(logits, histories, lengths, limit, loops.take(leads, tf.zeros_like(lengths)), rules)
        is_right = tf.equal(best[:-1], draft) & ~rules.is_stop(draft)
        accepted = tf.reduce_sum(tf.math.cumprod(tf.cast(is_right, tf.int32)))
        return _Drafting(
            tf.concat([state.ids, best[: accepted + 1]], axis=0),
            state.score + tf.reduce_sum(_zero_or_nan(logits)),
            rules.is_stop(best[accepted]) | (length + accepted >= limit),
            transformer.without_last(cache, tf.size(draft) - accepted),
        )

    start = _Drafting(leads.starts, 0.0, False, transformer.empty_cache(1))
    found = loops.while_loop(lambda state: ~state.done, step, start)
    parts = (found.ids, tf.size(found.ids) - 1, found.score, tf.zeros_like(found.ids, tf.float32))
    return Hypotheses(*(part[None, None] for part in parts))


def _draft(prompt: tf.Tensor, written: tf.Tensor) -> tf.Tensor:
    """What followed the last two tokens where they came before. A match of one is too often wrong to pay."""
    seen = tf.concat([prompt, written], axis=0)
    matches = tf.equal(seen[:-2], seen[-2]) & tf.equal(seen[1:-1], seen[-1])
    # Without a match, the draft starts past the end and is empty.
    start = tf.reduce_min(tf.where(matches, tf.range(2, tf.size(seen)), tf.size(seen)))
    return seen[start:][:_DRAFT_LENGTH]
