"""The `rank` signature: which of a row's choices is the likeliest output."""

import math
from typing import NamedTuple

import tensorflow as tf

from t5_export.exporters.saved_model.native import faults, loops, scoring
from t5_export.exporters.saved_model.native.prompts import Prompts, Targets, Tensors
from t5_export.runtime.api.limits import (
    BAD_CHOICES,
    CHOICE_BEGINS_ANOTHER,
    CHOICE_UNKNOWN,
    CHOICES_ALIKE,
    MAX_CHOICES,
)
from t5_export.runtime.api.signatures import NO_ID, NO_SCORE

_BYTES_PER_ID = 32  # What the tokenizer takes for each id of its padded result.


class ChoiceTexts(NamedTuple):
    texts: tf.Tensor  # Of all rows, end to end.
    starts: tf.Tensor
    counts: tf.Tensor
    longest: tf.Tensor  # Each row's longest choice, in bytes.


def split(joined: tf.Tensor) -> tuple[ChoiceTexts, tf.Tensor]:
    """Each row's choices, and its error."""
    rows = tf.size(joined)
    places, texts, _ = tf.raw_ops.StringSplitV2(input=joined, sep="\t", maxsplit=MAX_CHOICES)
    row, sizes = places[:, 0], tf.strings.length(texts)
    counts = tf.math.unsorted_segment_sum(tf.ones_like(sizes), row, rows)
    is_valid = (counts <= MAX_CHOICES) & (tf.math.unsorted_segment_min(sizes, row, rows) > 0)
    longest = tf.math.unsorted_segment_max(sizes, row, rows)
    choices = ChoiceTexts(texts, tf.cumsum(counts, exclusive=True), counts, longest)
    return choices, faults.unless(is_valid, BAD_CHOICES)


def rank(prompts: Prompts, choices: ChoiceTexts, wanted: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
    """The outputs of `rank`, and each row's error."""
    counts = tf.where(wanted, choices.counts, 0)
    return _ranked(prompts, choices, wanted, tf.maximum(tf.reduce_max(counts), 1))


def classify(prompts: Prompts, wanted: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
    """`serving_default` of an export that has choices."""
    reply, errors = _among_own_choices(prompts, wanted)
    shape = [None, len(prompts.policy.choices)]
    lists = {name: tf.ensure_shape(reply[name], shape) for name in ("probabilities", "labels")}
    lengths = prompts.targets(reply["outputs"], tf.range(prompts.rows))[0].lengths
    return {"outputs": reply["outputs"], "output_tokens": lengths, "finished": wanted, **lists}, errors


def generate(prompts: Prompts, wanted: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
    """`generate` of an export that has choices."""
    reply, errors = _among_own_choices(prompts, wanted)
    is_answered = wanted & faults.is_sound(errors)
    best, _ = scoring.score(
        prompts, prompts.targets(reply["outputs"], tf.range(prompts.rows))[0], is_answered
    )
    lengths = best["target_tokens"]
    is_real = tf.sequence_mask(lengths, tf.shape(best["target_ids"])[1])
    lone = {
        "outputs": reply["outputs"],
        "scores": tf.reduce_max(reply["scores"], axis=1),
        "output_ids": tf.where(is_real, best["target_ids"], NO_ID),
        "token_log_probs": best["token_log_probs"],
        "confidence": scoring.confidence(best["token_log_probs"], lengths),
    }
    one = tf.minimum(prompts.rows + 1, 1)  # Of unknown width, as on any other export.
    lists = {name: x[:, None][:, :one] for name, x in lone.items()}
    return lists | {"output_tokens": lengths, "finished": is_answered}, errors


def _among_own_choices(prompts: Prompts, wanted: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
    texts = prompts.policy.choices
    longest = max(len(text.encode()) for text in texts)
    choices = ChoiceTexts(tf.constant(texts), *(tf.fill([prompts.rows], x) for x in (0, len(texts), longest)))
    return _ranked(prompts, choices, wanted, len(texts))


def _ranked(
    prompts: Prompts, choices: ChoiceTexts, wanted: tf.Tensor, most: tf.Tensor | int
) -> tuple[Tensors, tf.Tensor]:
    counts = tf.where(wanted, choices.counts, 0)
    most_ids = counts * tf.minimum(choices.longest + 1, prompts.policy.decode_length_limit)
    scores, errors = loops.in_chunks(
        lambda rows: _scores(prompts, choices, rows),
        (tf.zeros([prompts.rows, most]), tf.fill([prompts.rows], "")),
        prompts.row_bytes(most_ids // tf.maximum(counts, 1)) + _BYTES_PER_ID * tf.cast(most_ids, tf.float32),
        groups=counts,
        wanted=wanted,
    )
    is_number = ~tf.reduce_any(tf.math.is_nan(scores), axis=1)
    errors = faults.first_of(errors, faults.unless(is_number, faults.NOT_A_NUMBER))
    exists = tf.sequence_mask(counts, most) & faults.is_sound(errors)[:, None]
    scores = tf.where(exists, faults.real_scores(scores), -math.inf)
    places = tf.where(exists, choices.starts[:, None] + tf.range(most), tf.size(choices.texts))
    labels = tf.gather(tf.concat([choices.texts, [""]], axis=0), places)
    reply = {
        "outputs": tf.gather(labels, tf.argmax(scores, axis=1, output_type=tf.int32), batch_dims=1),
        "scores": tf.where(exists, scores, NO_SCORE),
        "probabilities": tf.where(exists, tf.exp(tf.nn.log_softmax(scores)), 0.0),
        "labels": labels,
    }
    return reply, errors


def _scores(prompts: Prompts, choices: ChoiceTexts, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """[rows, count] and each row's error, for rows with equally many choices. The encoder runs once."""
    size, count = tf.size(rows), tf.gather(choices.counts, rows[0])
    memory = prompts.memory(rows)
    places = tf.reshape(tf.gather(choices.starts, rows)[:, None] + tf.range(count), [-1])
    owners = tf.range(size * count) // count
    targets, complaints = prompts.targets(tf.gather(choices.texts, places), tf.gather(rows, owners))
    errors = _errors(prompts, targets, complaints, owners, size)
    # A refused row's choices may all be as long as the limit, and nobody reads their scores.
    targets = targets._replace(
        lengths=tf.where(tf.gather(faults.is_sound(errors), owners), targets.lengths, 1)
    )

    def answer(columns: tf.Tensor) -> tf.Tensor:
        some = loops.take(targets, tf.reshape(tf.range(size)[:, None] * count + columns, [-1]))
        log_probs, _ = scoring.teacher_forced(prompts, memory, some)
        return tf.transpose(tf.reshape(tf.reduce_sum(log_probs, axis=1), [size, -1]))

    tokens = size * tf.reduce_max(tf.reshape(targets.lengths, [size, count]), axis=0)
    column_bytes = prompts.cache_bytes(tokens) + prompts.logit_bytes(tokens)
    return tf.transpose(loops.in_chunks(answer, tf.zeros([count, size]), column_bytes)), errors


def _errors(
    prompts: Prompts, targets: Targets, complaints: tf.Tensor, owners: tf.Tensor, rows: tf.Tensor
) -> tf.Tensor:
    """Each row's first choice that the model cannot write, or cannot tell from another."""
    spelled = tf.concat([owners[:, None], targets.lengths[:, None], targets.ids], axis=1)
    kinds = tf.raw_ops.UniqueWithCountsV2(x=spelled, axis=[0])
    complaints = faults.first_of(
        complaints,
        tf.where(prompts.tokenizer.count_unknown(targets.ids, targets.lengths, True) > 0, CHOICE_UNKNOWN, ""),
        tf.where(tf.gather(kinds.count, kinds.idx) > 1, CHOICES_ALIKE, ""),
    )
    if not prompts.vocabulary.ends_targets:
        complaints = faults.first_of(
            complaints, tf.where(_begins_another(targets, owners), CHOICE_BEGINS_ANOTHER, "")
        )
    complaints = tf.reshape(complaints, [rows, -1])
    first = tf.argmin(tf.cast(faults.is_sound(complaints), tf.int32), axis=1, output_type=tf.int32)
    return tf.gather(complaints, first, batch_dims=1)


def _begins_another(targets: Targets, owners: tf.Tensor) -> tf.Tensor:
    """Whether each choice's ids start a longer choice of its row."""
    longest = tf.reduce_max(targets.lengths)

    def next_token(state: loops.Nest) -> loops.Nest:
        """The choices of a group are alike so far."""
        place, groups, found = state
        _, groups = tf.unique(tf.cast(groups, tf.int64) * 2**32 + tf.cast(targets.ids[:, place], tf.int64))
        longest_alike = tf.gather(
            tf.math.unsorted_segment_max(targets.lengths, groups, tf.size(groups)), groups
        )
        return place + 1, groups, found | (tf.equal(targets.lengths, place + 1) & (longest_alike > place + 1))

    start = (tf.constant(0), owners, tf.zeros_like(owners, tf.bool))
    return loops.while_loop(lambda state: state[0] < longest, next_token, start)[2]
