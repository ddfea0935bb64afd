"""How the graph refuses: the whole request, or one row with an error of its own."""

import numpy as np
import tensorflow as tf

from t5_export.runtime.api.limits import MAX_PADDING, TOO_MUCH_PADDING
from t5_export.runtime.api.signatures import NO_SCORE

NOT_A_NUMBER = "the model computed NaN, so its weights are damaged: run `t5-export verify` on the export"
LOWEST_SCORE = float(np.finfo(np.float32).min)

_OPEN, _CLOSE = "\x02", "\x03"
_MARKS = f"[{_OPEN}{_CLOSE}]"


def checked(tensor: tf.Tensor, holds: tf.Tensor, message: str | tf.Tensor) -> tf.Tensor:
    """`tensor`, once it is sure that `holds` is true. Otherwise the request fails."""
    with tf.control_dependencies([tf.raw_ops.Assert(condition=holds, data=[message], summarize=1)]):
        return tf.identity(tensor)


def unless(holds: tf.Tensor, message: str | tf.Tensor) -> tf.Tensor:
    """Each row's error, which is empty where there is none."""
    return tf.where(holds, "", message)


def with_length(template: str, lengths: tf.Tensor, **others: int) -> tf.Tensor:
    """One of the messages of `runtime.api.limits`, for each row."""
    before, after = (part.format(**others) for part in template.split("{length}"))
    return tf.strings.join([before, tf.strings.as_string(lengths), after])


def quoted(texts: tf.Tensor) -> tf.Tensor:
    """Marks a client's own words within an error, so that only that client is shown them."""
    return tf.strings.join([_OPEN, tf.strings.regex_replace(texts, _MARKS, ""), _CLOSE])


def for_their_rows(errors: tf.Tensor) -> tf.Tensor:
    return tf.strings.regex_replace(errors, _MARKS, "")


def first_of(*errors: tf.Tensor) -> tf.Tensor:
    found = errors[0]
    for later in errors[1:]:
        found = tf.where(is_sound(found), later, found)
    return found


def is_sound(errors: tf.Tensor) -> tf.Tensor:
    return tf.equal(errors, "")


def failure(errors: tf.Tensor, is_tolerated: tf.Tensor) -> tf.Operation:
    """Fails the request with its first error, if it has one.

    A server that batches sends that to every client, so it quotes a row only if there is no other.
    """
    first = tf.gather(errors, tf.where(~is_sound(errors))[:1, 0])
    for_anyone = tf.strings.regex_replace(first, f"{_OPEN}[^{_CLOSE}]*{_CLOSE}", "...")
    message = tf.where(tf.size(errors) > 1, for_anyone, for_their_rows(first))
    return tf.raw_ops.Assert(condition=is_tolerated | (tf.size(first) < 1), data=[message], summarize=1)


def of_padding(*lengths: tf.Tensor, most: int = MAX_PADDING) -> tf.Tensor:
    """Where outputs of these lengths would be mostly padding, blames the fewest of the longest rows."""
    order = tf.argsort(tf.reduce_max(lengths, axis=0))
    lengths = tuple(tf.cast(own, tf.float64) for own in lengths)
    longest = tf.reduce_max(lengths, axis=0)
    cuts = tf.gather(longest, order)
    widths = sum(tf.minimum(cuts, tf.reduce_max(own)) for own in lengths)
    padding = tf.cast(tf.size(order), tf.float64) * widths - tf.cumsum(tf.gather(tf.add_n(lengths), order))
    return unless(
        longest <= tf.reduce_max(tf.where(padding <= most, cuts, 0)), TOO_MUCH_PADDING.format(limit=most)
    )


def real_scores(scores: tf.Tensor) -> tf.Tensor:
    """As a reply holds them: finite, and never to be taken for an empty slot."""
    next_lower = float(np.nextafter(np.float32(NO_SCORE), np.float32(LOWEST_SCORE)))
    return tf.where(tf.equal(scores, NO_SCORE), next_lower, tf.maximum(scores, LOWEST_SCORE))
