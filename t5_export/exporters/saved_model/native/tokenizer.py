"""`runtime.text.tokenizer.Tokenizer` as TensorFlow ops, step for step."""

from typing import NamedTuple

import tensorflow as tf

from t5_export.exporters.saved_model.native.splitting import GraphSplitter
from t5_export.exporters.saved_model.native.text_ops import (
    as_latin_1,
    detokenize,
    rewrite,
    splits_of,
)
from t5_export.runtime.text.tokenizer import bytes_read
from t5_export.runtime.text.vocabulary import (
    CLEAN_UP_RULES,
    RUN_END,
    BadBytes,
    Vocabulary,
)

# RE2's \C is any one byte. Each match leaves a non-character, and those after good text are taken back.
_MARK_EACH_BAD_BYTE = (
    (r"([\x00-\x{d7ff}\x{e000}-\x{10ffff}]+)|\C", "\\1\ufdd5"),
    ("([^\ufdd5])\ufdd5", r"\1"),
    ("\ufdd5", "\ufffd"),
)


class Frames(NamedTuple):
    """Each row's ids around the tokenizer's own: [rows, count], with NO_ID where a row has none."""

    before: tf.Tensor
    after: tf.Tensor


class Tokenized(NamedTuple):
    ids: tf.Tensor  # [rows, longest], padded with zeros.
    lengths: tf.Tensor  # At least 1.
    too_long: tf.Tensor  # Which rows were cut.
    whole_lengths: tf.Tensor  # Before the cut, for a text of up to `bytes_read` bytes.


class GraphTokenizer:
    """Make it inside the graph: it adds the models and tables that all of its calls share."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._source = GraphSplitter(vocabulary)
        self._target = GraphSplitter(vocabulary.target) if vocabulary.target else self._source
        self._written = _surfaces(vocabulary.written)
        self._read = self._written if vocabulary.written is vocabulary else _surfaces(vocabulary)

    def encode(
        self, texts: tf.Tensor, max_length: int, is_target: bool = False, frames: Frames | None = None
    ) -> Tokenized:
        """It always cuts to fit. A caller that may not cut refuses the rows that are `too_long`."""
        encoder = self._target if is_target else self._source
        vocabulary, limit, sizes = encoder.vocabulary, bytes_read(max_length), tf.strings.length(texts)
        before, after = _whole_frames(vocabulary, frames, tf.size(texts))
        specials = before.shape[1] + after.shape[1]
        room = max(max_length - specials, 0)
        ids, starts, counts = encoder.rows(texts, limit)
        kept = tf.minimum(counts, room)
        if vocabulary.cuts_start:
            starts += counts - kept
        kept -= encoder.doubled_ends(ids, starts, kept)
        whole = counts - encoder.doubled_ends(ids, starts, counts) + specials
        rows, lengths = _between(before, _padded(ids, starts, kept), kept, after)
        if specials > max_length:
            rows, lengths = rows[:, -max_length:], tf.minimum(lengths, max_length)
        if not specials:  # A network needs something to read.
            rows = tf.where(
                (lengths[:, None] < 1) & (tf.range(tf.shape(rows)[1]) < 1), vocabulary.special.end, rows
            )
            lengths = tf.maximum(lengths, 1)
        return Tokenized(rows, lengths, (counts > room) | (sizes > limit), whole)

    def output_starts(
        self, target_prefixes: tf.Tensor, forced_first: tf.Tensor, max_length: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The ids that each output must begin with, zero-padded, and their counts, which may be 0.

        `forced_first` has each row's id, or NO_ID. A count above `max_length` is that of a
        prefix that does not fit.
        """
        opening, limit = self._vocabulary.output_opening, bytes_read(max_length)
        ids, starts, counts = self._target.rows(target_prefixes, limit)
        counts = tf.minimum(counts, max_length + 1)
        is_forced, has_prefix = forced_first >= 0, tf.not_equal(target_prefixes, "")
        lead = tf.where(is_forced[:, None], forced_first[:, None], [[*opening, 0]])
        lead_counts = tf.where(is_forced, 1, tf.where(has_prefix, len(opening), 0))
        rows = _joined(lead, lead_counts, _padded(ids, starts, counts), counts)
        return rows, tf.where(
            tf.strings.length(target_prefixes) > limit, max_length + 1, lead_counts + counts
        )

    def count_unknown(self, ids: tf.Tensor, lengths: tf.Tensor, is_target: bool = False) -> tf.Tensor:
        special = (self._target if is_target else self._source).vocabulary.special
        found = tf.equal(ids, special.unknown) & tf.sequence_mask(lengths, tf.shape(ids)[1])
        return tf.math.count_nonzero(found & (special.unknown != special.end), axis=1, dtype=tf.int32)

    def decode(self, ids: tf.Tensor) -> tf.Tensor:
        """One text for each row of the decoder's ids. Any is welcome, and the pad and end give no text."""
        return self._decode(ids, self._vocabulary.written, self._written)

    def decode_source(self, ids: tf.Tensor) -> tf.Tensor:
        return self._decode(ids, self._vocabulary, self._read)

    def _decode(self, ids: tf.Tensor, vocabulary: Vocabulary, surfaces: tf.Tensor | None) -> tf.Tensor:
        special = vocabulary.special
        ids = tf.where((ids >= 0) & (ids < vocabulary.size), ids, special.unknown)
        if vocabulary.is_plain_sentencepiece:
            # SentencePiece's releases disagree on the first word's space when a pad token comes before it.
            is_text = tf.not_equal(ids, special.pad) & tf.not_equal(ids, special.end)
            counts = tf.reduce_sum(tf.cast(is_text, tf.int32), 1)
            texts = detokenize(self._source.model, tf.gather_nd(ids, tf.where(is_text)), splits_of(counts))
        else:
            raw = tf.strings.reduce_join(tf.gather(surfaces, ids), axis=1)
            texts = rewrite(_as_text(raw, vocabulary.bad_bytes), vocabulary.output_rules)
        return rewrite(texts, CLEAN_UP_RULES) if self._vocabulary.cleans_up_spaces else texts


def _surfaces(vocabulary: Vocabulary) -> tf.Tensor | None:
    if vocabulary.is_plain_sentencepiece:
        return None
    return tf.constant([surface.encode(errors="surrogateescape") for surface in vocabulary.surface_table])


def _whole_frames(vocabulary: Vocabulary, frames: Frames | None, rows: tf.Tensor) -> Frames:
    before, after = (
        tf.ensure_shape(tf.tile(tf.constant([ids], tf.int32), [rows, 1]), [None, len(ids)])
        for ids in vocabulary.frame
    )
    if frames is None:
        return Frames(before, after)
    return Frames(tf.concat([frames.before, before], 1), tf.concat([after, frames.after], 1))


def _padded(ids: tf.Tensor, starts: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    columns = tf.range(tf.maximum(tf.reduce_max(counts), 0))
    return tf.gather(ids, tf.where(columns < counts[:, None], starts[:, None] + columns, tf.size(ids) - 1))


def _between(
    before: tf.Tensor, ids: tf.Tensor, counts: tf.Tensor, after: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    opening, closing = (tf.reduce_sum(tf.cast(side >= 0, tf.int32), 1) for side in (before, after))
    opened = _joined(before, opening, ids, counts)
    return _joined(opened, opening + counts, after, closing), opening + counts + closing


def _joined(left: tf.Tensor, lefts: tf.Tensor, right: tf.Tensor, rights: tf.Tensor) -> tf.Tensor:
    """That many of each row of `left`, then that many of `right`, then zeros. It has at least one column."""
    both = tf.pad(tf.concat([left, right], 1), [[0, 0], [0, 1]])
    columns = tf.range(tf.maximum(tf.reduce_max(lefts + rights), 1))
    further = columns - lefts[:, None]
    places = tf.where(further < rights[:, None], tf.shape(left)[1] + further, tf.shape(both)[1] - 1)
    return tf.gather(both, tf.where(further < 0, columns, places), batch_dims=1)


def _as_text(raw: tf.Tensor, bad_bytes: BadBytes) -> tf.Tensor:
    if bad_bytes is BadBytes.MARK_RUN:
        indices, runs, shape = tf.raw_ops.StringSplitV2(input=raw, sep=RUN_END)
        is_good = tf.equal(tf.strings.unicode_transcode(runs, "UTF-8", "UTF-8"), runs)
        runs = tf.where(is_good, runs, rewrite(as_latin_1(runs), [("(?s).", "\ufffd")]))
        return tf.strings.reduce_join(tf.sparse.to_dense(tf.SparseTensor(indices, runs, shape)), axis=1)
    if bad_bytes is BadBytes.MARK_EACH:
        return rewrite(raw, _MARK_EACH_BAD_BYTE)
    errors = "ignore" if bad_bytes is BadBytes.DROP else "replace"
    return tf.strings.unicode_transcode(raw, "UTF-8", "UTF-8", errors=errors)
