"""The signatures that write text."""

import math

import tensorflow as tf

from t5_export.exporters.saved_model.native import faults, loops, scoring, search
from t5_export.exporters.saved_model.native import options as row_options
from t5_export.exporters.saved_model.native.beam_search import beam_search
from t5_export.exporters.saved_model.native.controls import RowSettings
from t5_export.exporters.saved_model.native.hypotheses import Hypotheses
from t5_export.exporters.saved_model.native.options import RowOptions
from t5_export.exporters.saved_model.native.prompts import Prompts, Tensors
from t5_export.exporters.saved_model.native.token_rules import GraphTokenRules, Leads
from t5_export.runtime.api.limits import MAX_SEED, PREFIX_TOO_LONG, PREFIX_UNKNOWN
from t5_export.runtime.api.signatures import NO_ID, NO_SCORE

# Rows first share a chunk as if no output were longer. Those that then fill the cache are run again.
_USUAL_LENGTH = 128


def leads_of(prompts: Prompts, prefixes: tf.Tensor, limits: tf.Tensor | int) -> tuple[Leads, tf.Tensor]:
    """How each output begins, and each row's error so far."""
    directions, tokenizer = prompts.directions, prompts.tokenizer
    ids, counts = tokenizer.output_starts(
        prefixes, directions.forced_first, prompts.policy.decode_length_limit
    )
    complaints = faults.first_of(
        faults.unless(counts < limits, faults.with_length(PREFIX_TOO_LONG, counts)),
        tf.where(tokenizer.count_unknown(ids, counts, is_target=True) > 0, PREFIX_UNKNOWN, ""),
    )
    errors = faults.first_of(prompts.errors, faults.unless(tf.equal(prefixes, ""), complaints))
    return Leads(directions.starts, (ids, counts)), errors


def default_leads(prompts: Prompts) -> tuple[Leads, tf.Tensor]:
    defaults, languages, directions = prompts.policy.defaults, prompts.policy.languages, prompts.directions
    if defaults.target_prefix:
        return leads_of(prompts, tf.fill([prompts.rows], defaults.target_prefix), defaults.max_decode_length)
    if prompts.special.forced_first is None and (languages.token_starts_decoder or not languages.has_tokens):
        return Leads(directions.starts, ()), prompts.errors
    first = directions.forced_first
    return Leads(directions.starts, (first[:, None], tf.cast(first >= 0, tf.int32))), prompts.errors


def by_default(prompts: Prompts, leads: Leads, wanted: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
    """Each row's best text under the export's own options, and its error."""
    defaults, rules = prompts.policy.defaults, _rules(prompts)
    limit = defaults.max_decode_length
    options = (
        None if defaults.is_plain_greedy else _seeded(row_options.defaults(prompts.policy, prompts.rows))
    )

    def answer(rows: tf.Tensor) -> tuple[tuple[Tensors, tf.Tensor], tf.Tensor]:
        transformer, memory = prompts.transformer, prompts.memory(rows)
        if options is None:
            own = loops.take(leads, rows)
            found, left = search.greedy(transformer, memory, prompts.ids_of(rows), own, limit, rules)
        elif defaults.beam_size > 1:
            settings = _settings(prompts, options, leads, rows)
            found, left = beam_search(transformer, memory, settings, prompts.policy, rules)
        else:
            found, left = search.sample(transformer, memory, _settings(prompts, options, leads, rows), rules)
        lengths = tf.where(found.scores[:, 0] > -math.inf, found.lengths[:, 0], 0)
        texts = prompts.text(found.ids[:, 0, 1:], lengths)
        return ({"outputs": texts, **_ending(prompts, rules, found, lengths, limit)}, _errors(found)), left

    empty = tf.fill([prompts.rows], "")
    row_bytes = _row_bytes(prompts, limit, max(defaults.beam_size, defaults.n_best))
    nothing = {"outputs": empty, **_no_ending(prompts)}
    return loops.in_chunks_with_retries(answer, (nothing, empty), *row_bytes, wanted=wanted)


def generate(
    prompts: Prompts, options: RowOptions, leads: Leads, wanted: tf.Tensor
) -> tuple[Tensors, tf.Tensor]:
    """What `generate` says of the outputs, and each row's error."""
    options, rules = _seeded(options), _rules(prompts)
    most = tf.maximum(tf.reduce_max(tf.where(wanted, options.n_best, 0)), 1)

    def answer(rows: tf.Tensor) -> tuple[tuple[Tensors, tf.Tensor], tf.Tensor]:
        memory, settings = prompts.memory(rows), _settings(prompts, options, leads, rows)
        own = settings.options
        found, left = tf.cond(
            own.beam_size[0] > 1,
            lambda: beam_search(prompts.transformer, memory, settings, prompts.policy, rules),
            lambda: search.sample(prompts.transformer, memory, settings, rules),
        )
        errors = _errors(found)
        counts = tf.where(faults.is_sound(errors), own.n_best, 0)
        # Texts are made here, since ids for the whole request would all be padded to its longest.
        return (_reply(prompts, rules, found, counts, most, own.max_decode_length), errors), left

    nothing = {
        "outputs": tf.fill([prompts.rows, most], ""),
        "scores": tf.fill([prompts.rows, most], NO_SCORE),
        "output_ids": tf.zeros([prompts.rows, most, 0], tf.int32),
        "token_log_probs": tf.zeros([prompts.rows, most, 0]),
        "confidence": tf.zeros([prompts.rows, most]),
        **_no_ending(prompts),
    }
    reply, errors = loops.in_chunks_with_retries(
        answer,
        (nothing, tf.fill([prompts.rows], "")),
        *_row_bytes(prompts, options.max_decode_length, tf.maximum(options.beam_size, options.n_best)),
        groups=tf.where(options.beam_size > 1, options.beam_size, -options.n_best),
        wanted=wanted,
    )
    return reply | {"output_ids": reply["output_ids"] + NO_ID}, errors


def _rules(prompts: Prompts) -> GraphTokenRules:
    written = (prompts.vocabulary.target or prompts.vocabulary).special
    unknown = () if written.unknown == written.end else (written.unknown,)
    return GraphTokenRules(prompts.special, prompts.policy.sequence_bias, unknown)


def _seeded(options: RowOptions) -> RowOptions:
    """A row that is run again must draw the same numbers, or long samples would be too rare."""
    drawn = tf.random.uniform(tf.shape(options.seed), 0, MAX_SEED, tf.int32)
    return options._replace(seed=tf.where(options.seed < 0, drawn, options.seed))


def _settings(prompts: Prompts, options: RowOptions, leads: Leads, rows: tf.Tensor) -> RowSettings:
    options, leads, lengths = loops.take((options, leads, prompts.lengths), rows)
    return RowSettings(options, leads, lengths, prompts.ids_of(rows))


def _row_bytes(
    prompts: Prompts, limit: tf.Tensor | int, copies: tf.Tensor | int
) -> tuple[tf.Tensor, tf.Tensor]:
    """For an output of the usual length, and for the longest."""
    fixed = prompts.row_bytes(0) + 2 * prompts.logit_bytes(copies)
    usual = tf.minimum(limit, _USUAL_LENGTH)
    return fixed + prompts.cache_bytes(usual * copies), fixed + prompts.cache_bytes(limit * copies)


def _errors(found: Hypotheses) -> tf.Tensor:
    return faults.unless(~tf.reduce_any(tf.math.is_nan(found.scores), axis=1), faults.NOT_A_NUMBER)


def _reply(
    prompts: Prompts,
    rules: GraphTokenRules,
    found: Hypotheses,
    counts: tf.Tensor,
    most: tf.Tensor,
    limits: tf.Tensor,
) -> Tensors:
    ids, lengths, scores, log_probs = (tensor[:, :most] for tensor in found)
    slots = tf.shape(scores)
    exists = tf.sequence_mask(counts, slots[1]) & (scores > -math.inf)
    lengths = tf.where(exists, lengths, 0)
    texts = prompts.text(tf.reshape(ids, [-1, tf.shape(ids)[2]])[:, 1:], tf.reshape(lengths, [-1]))
    scores = tf.where(exists, faults.real_scores(scores), NO_SCORE)
    is_real = tf.sequence_mask(lengths)
    written = slice(1, tf.shape(is_real)[2] + 1)
    log_probs = tf.where(is_real, tf.maximum(log_probs[:, :, written], faults.LOWEST_SCORE), 0.0)
    return {
        "outputs": tf.reshape(texts, slots),
        "scores": tf.pad(scores, [[0, 0], [0, most - slots[1]]], constant_values=NO_SCORE),
        "output_ids": tf.where(is_real, ids[:, :, written] - NO_ID, 0),  # The loop pads with zeros.
        "token_log_probs": log_probs,
        "confidence": scoring.confidence(log_probs, lengths),
        **_ending(prompts, rules, found, lengths[:, 0], limits),
    }


def _ending(
    prompts: Prompts, rules: GraphTokenRules, found: Hypotheses, lengths: tf.Tensor, limits: tf.Tensor | int
) -> Tensors:
    """Of each row's best output, whose length is 0 if there is none."""
    finished = (lengths > 0) & rules.is_stop(tf.gather(found.ids[:, 0], lengths, batch_dims=1))
    if prompts.special.forced_last:
        finished &= lengths < limits
    return {"output_tokens": lengths, "finished": finished}


def _no_ending(prompts: Prompts) -> Tensors:
    return {
        "output_tokens": tf.zeros([prompts.rows], tf.int32),
        "finished": tf.zeros([prompts.rows], tf.bool),
    }
