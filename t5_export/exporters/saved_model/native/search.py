"""Greedy decoding and sampling."""

from typing import NamedTuple

import tensorflow as tf

from t5_export.exporters.saved_model.native import controls, loops
from t5_export.exporters.saved_model.native.options import RowOptions
from t5_export.exporters.saved_model.native.transformer import KeysAndValues, Memory, Transformer
from t5_export.runtime import randomness
from t5_export.runtime.options import MAX_SEED
from t5_export.runtime.tokenizer import EOS_ID, PAD_ID

# Checking a few tokens costs little more than one, as both wait for the same weights to come from memory.
_DRAFT_LENGTH = 7
_DRAFT_CONTEXT = 2


class Hypotheses(NamedTuple):
    ids: tf.Tensor  # [..., length], leading with the start token and padded with zeros.
    scores: tf.Tensor


class _State(NamedTuple):
    result: Hypotheses
    done: tf.Tensor
    cache: KeysAndValues


def _start(transformer: Transformer, rows: tf.Tensor) -> _State:
    result = Hypotheses(tf.fill([rows, 1], PAD_ID), tf.zeros([rows]))
    return _State(result, tf.zeros([rows], tf.bool), transformer.empty_cache(rows))


def _extended(
    state: _State, tokens: tf.Tensor, scores: tf.Tensor, limit: tf.Tensor, cache: KeysAndValues
) -> _State:
    ids = tf.concat([state.result.ids, tf.where(state.done, PAD_ID, tokens)[:, None]], axis=1)
    return _State(
        Hypotheses(ids, scores), state.done | tf.equal(tokens, EOS_ID) | (tf.shape(ids)[1] > limit), cache
    )


def greedy(transformer: Transformer, memory: Memory, input_ids: tf.Tensor, limit: int) -> tf.Tensor:
    """Plain greedy decoding with no scores, which is what most requests want. Returns [rows, length] ids."""
    rows = tf.shape(input_ids)[0]

    def step(state: _State, memory: Memory) -> _State:
        logits, cache = transformer.decode(state.result.ids[:, -1:], state.cache, memory)
        return _extended(
            state, tf.argmax(logits, axis=1, output_type=tf.int32), state.result.scores, limit, cache
        )

    def together() -> tf.Tensor:
        results = Hypotheses(tf.zeros([rows, limit + 1], tf.int32), tf.zeros([rows]))
        return loops.until_all_finish(step, _start(transformer, rows), memory, results).ids

    return tf.cond(
        tf.equal(rows, 1), lambda: _greedy_with_drafts(transformer, memory, input_ids[0], limit), together
    )


def _greedy_with_drafts(transformer: Transformer, memory: Memory, prompt: tf.Tensor, limit: int) -> tf.Tensor:
    """Guesses that the row goes on copying its prompt, and keeps what greedy would have written anyway."""
    contexts = tf.stack([tf.roll(prompt, -shift, axis=0) for shift in range(_DRAFT_CONTEXT)], axis=1)

    def step(state: tuple[tf.Tensor, KeysAndValues]) -> tuple[tf.Tensor, KeysAndValues]:
        ids, cache = state
        length = tf.size(ids)
        matches = tf.reduce_all(tf.equal(contexts, ids[-_DRAFT_CONTEXT:]), axis=1)
        start = tf.argmax(tf.cast(matches, tf.int32), output_type=tf.int32) + _DRAFT_CONTEXT
        room = tf.minimum(_DRAFT_LENGTH, limit - length) * tf.cast(tf.reduce_any(matches), tf.int32)
        draft = prompt[start : start + room]
        logits, cache = transformer.decode(tf.concat([ids[-1:], draft], axis=0)[None], cache, memory)
        best = tf.argmax(logits, axis=1, output_type=tf.int32)
        is_right = tf.equal(best[:-1], draft) & tf.not_equal(draft, EOS_ID)
        accepted = tf.reduce_sum(tf.math.cumprod(tf.cast(is_right, tf.int32)))
        sizes = tf.stack([-1, -1, length + accepted, -1])
        cache = tf.nest.map_structure(lambda tensor: tf.slice(tensor, [0, 0, 0, 0], sizes), cache)
        return tf.concat([ids, best[: accepted + 1]], axis=0), cache

    def goes_on(state: tuple[tf.Tensor, KeysAndValues]) -> tf.Tensor:
        return tf.not_equal(state[0][-1], EOS_ID) & (tf.size(state[0]) <= limit)

    return loops.while_loop(goes_on, step, (tf.constant([PAD_ID]), transformer.empty_cache(1)))[0][None]


def sample(transformer: Transformer, memory: Memory, options: RowOptions) -> Hypotheses:
    """Greedy decoding or sampling under every control, for rows of one n_best: [rows, n_best, ...]."""
    rows, count = tf.size(options.seed), options.n_best[0]
    seeds = tf.where(options.seed < 0, tf.random.uniform([rows], 0, MAX_SEED, tf.int32), options.seed)
    copies = tf.range(rows * count)
    keys = randomness.stream_key(
        tf.cast(tf.gather(seeds, copies // count), tf.int64), tf.cast(copies % count, tf.int64)
    )

    def step(state: _State, fixed: tuple[Memory, RowOptions, tf.Tensor]) -> _State:
        memory, options, keys = fixed
        history = state.result.ids
        logits, cache = transformer.decode(history[:, -1:], state.cache, memory)
        tokens = controls.choose(
            controls.constrain(logits, history, options), options, keys, tf.shape(history)[1] - 1
        )
        log_probs = tf.gather(tf.nn.log_softmax(logits), tokens, batch_dims=1)
        scores = state.result.scores + tf.where(state.done, 0.0, log_probs)
        return _extended(state, tokens, scores, options.max_decode_length, cache)

    width = tf.reduce_max(options.max_decode_length) + 1
    results = Hypotheses(tf.zeros([rows * count, width], tf.int32), tf.zeros([rows * count]))
    fixed = (*loops.take((memory, options), copies // count), keys)
    found = loops.until_all_finish(step, _start(transformer, rows * count), fixed, results)
    scores, order = tf.math.top_k(tf.reshape(found.scores, [rows, count]), count)
    return Hypotheses(tf.gather(tf.reshape(found.ids, [rows, count, width]), order, batch_dims=1), scores)
