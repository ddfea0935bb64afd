"""What a search finds."""

import math
from typing import NamedTuple

import tensorflow as tf

from t5_export.exporters.saved_model.native import loops


class Hypotheses(NamedTuple):
    """Each row's outputs. An empty slot has the score -inf, and a row that met a NaN has that score."""

    ids: tf.Tensor  # [rows, count, width]: the start token, the output, and then anything.
    lengths: tf.Tensor  # [rows, count]: the tokens written. No id marks the end: any may be a real one.
    scores: tf.Tensor  # [rows, count]
    log_probs: tf.Tensor  # Of each of `ids`, before any edit.

    @classmethod
    def empty(cls, starts: tf.Tensor, count: tf.Tensor | int) -> "Hypotheses":
        slots = [tf.size(starts), count]
        ids = tf.tile(starts[:, None, None], [1, count, 1])
        return cls(ids, tf.zeros(slots, tf.int32), tf.fill(slots, -math.inf), tf.zeros_like(ids, tf.float32))

    def best(self, count: tf.Tensor) -> "Hypotheses":
        scores, order = tf.math.top_k(self.scores, count)
        return Hypotheses(*(tf.gather(x, order, batch_dims=1) for x in self))._replace(scores=scores)

    def widened(self, more: tf.Tensor | int) -> "Hypotheses":
        ids, log_probs = (tf.pad(x, [[0, 0], [0, 0], [0, more]]) for x in (self.ids, self.log_probs))
        return self._replace(ids=ids, log_probs=log_probs)


def for_each_copy(state: loops.Nest, rows: tf.Tensor, copies: tf.Tensor) -> loops.Nest:
    """Repeats what belongs to a row for each of its beams or samples."""
    return loops.take(state, tf.range(rows * copies) // copies)
