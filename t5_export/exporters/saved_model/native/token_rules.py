"""The tokens that the checkpoint, or a row's languages and prefix, force, ban or favour in any search."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from t5_export.runtime.text.vocabulary import SpecialTokens


class Leads(NamedTuple):
    """How each row's output begins."""

    starts: tf.Tensor  # The decoder's first input.
    # The ids that it must write first, [rows, at least 1], and their counts. Empty if no row can have any.
    forced: tuple[tf.Tensor, ...]


@dataclasses.dataclass(frozen=True)
class GraphTokenRules:
    """Its methods take [rows, vocabulary] scores for what follows `ids[row, :lengths[row]]`."""

    special: SpecialTokens
    sequence_bias: Sequence[tuple[Sequence[int], float]]
    unknown: tuple[int, ...]  # The decoder's unknown token, if it has one.

    def is_stop(self, tokens: tf.Tensor) -> tf.Tensor:
        stops = self.special.stops
        if len(stops) == 1:
            return tf.equal(tokens, stops[0])
        return tf.reduce_any(tf.equal(tokens[..., None], tf.constant(stops, tf.int32)), axis=-1)

    def biased(self, scores: tf.Tensor, ids: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        if not self.sequence_bias:
            return scores
        sequences, biases = zip(*self.sequence_bias, strict=True)
        applies = _would_complete(sequences, ids, lengths)
        places = _places(applies, [sequence[-1] for sequence in sequences])
        return tf.tensor_scatter_nd_add(
            scores, places, tf.gather(np.array(biases, np.float32), tf.where(applies)[:, 1])
        )

    def apply(
        self, scores: tf.Tensor, ids: tf.Tensor, lengths: tf.Tensor, limit: tf.Tensor | int, leads: Leads
    ) -> tf.Tensor:
        special, banned = self.special, []
        if special.banned:
            last_tokens = [sequence[-1] for sequence in special.banned]
            banned.append(_places(_would_complete(special.banned, ids, lengths), last_tokens))
        if special.banned_first:
            first_free = leads.forced[1] + 1 if leads.forced else 1
            banned.append(in_rows(tf.equal(lengths, first_free), special.banned_first))
        if banned:
            scores = ban(scores, tf.concat(banned, axis=0))
        if leads.forced:
            scores = _force_lead(scores, lengths, *leads.forced)
        if special.forced_last:
            at_limit = tf.equal(lengths, limit)
            scores = _force(scores, at_limit, lambda: in_rows(at_limit, special.forced_last))
        return scores


def ban(scores: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """`places` are pairs of a row and a token."""
    return tf.tensor_scatter_nd_update(scores, places, tf.fill(tf.shape(places)[:1], -math.inf))


def in_rows(applies: tf.Tensor, tokens: Sequence[int]) -> tf.Tensor:
    """The places of these tokens in the rows where something applies."""
    return _places(tf.tile(applies[:, None], [1, len(tokens)]), tokens)


def among(marked: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    """The places of those of each row's [rows, count] ids that are marked."""
    found = tf.where(marked)
    return tf.stack([tf.cast(found[:, 0], tf.int32), tf.gather_nd(ids, found)], axis=1)


def _places(marked: tf.Tensor, tokens: Sequence[int]) -> tf.Tensor:
    row, column = tf.unstack(tf.cast(tf.where(marked), tf.int32), 2, axis=1)
    return tf.stack([row, tf.gather(tf.constant(tokens, tf.int32), column)], axis=1)


def _would_complete(sequences: Sequence[Sequence[int]], ids: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """[rows, sequences]: whether the row ends in all but the sequence's last token."""
    sizes = np.array([len(sequence) for sequence in sequences], np.int32)
    back = np.arange(1, sizes.max(), dtype=np.int32)
    if not back.size:
        return tf.fill([tf.size(lengths), len(sequences)], True)
    expected = np.zeros([len(sequences), back.size], np.int32)
    for row, sequence in zip(expected, sequences, strict=True):
        row[: len(sequence) - 1] = sequence[-2::-1]
    latest = tf.gather(ids, tf.maximum(lengths[:, None] - back, 0), batch_dims=1)
    same = tf.equal(latest[:, None, :], expected) | (back >= sizes[:, None])
    # As in transformers, no sequence begins at the start token.
    return tf.reduce_all(same, axis=2) & (lengths[:, None] >= sizes)


def _force_lead(scores: tf.Tensor, lengths: tf.Tensor, ids: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    applies = lengths <= counts

    def places() -> tf.Tensor:
        return among(applies[:, None] & tf.equal(tf.range(tf.shape(ids)[1]), lengths[:, None] - 1), ids)

    return _force(scores, applies, places)


def _force(scores: tf.Tensor, applies: tf.Tensor, find_places: Callable[[], tf.Tensor]) -> tf.Tensor:
    def forced() -> tf.Tensor:
        places = find_places()
        none = tf.where(applies[:, None], -math.inf, scores)
        return tf.tensor_scatter_nd_update(none, places, tf.zeros(tf.shape(places)[:1]))

    return tf.cond(tf.reduce_any(applies), forced, lambda: scores)
