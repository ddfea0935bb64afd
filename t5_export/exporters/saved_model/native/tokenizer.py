"""`runtime.tokenizer.Tokenizer` as TensorFlow ops, step for step."""

from collections.abc import Sequence

import tensorflow as tf
from tensorflow_text.python.ops.sentencepiece_tokenizer import gen_sentencepiece_tokenizer as pieces_ops

from t5_export.runtime.tokenizer import (
    BREAK,
    EOS_ID,
    FIRST_BYTE_ID,
    TOKEN,
    UNK_ID,
    Rule,
    Tokenizer,
    Vocabulary,
    bytes_read,
)


class GraphTokenizer:
    """Make it inside the graph: it adds the models and tables that all of its calls share."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # The raw op loads its model on first use, where TF Text's class would need an initializer.
        if vocabulary.sentencepiece_model is not None:
            self._pieces = pieces_ops.sentencepiece_op(model=vocabulary.sentencepiece_model)
        if vocabulary.normalizer is not None:
            self._normalizer = pieces_ops.sentencepiece_op(model=vocabulary.normalizer)
        if not vocabulary.is_plain_sentencepiece:
            tokenizer = Tokenizer(vocabulary)
            self._surfaces = tf.constant(tokenizer.surfaces)
            if vocabulary.stages:
                self._piece_ids = tf.constant(tokenizer.piece_ids)

    def encode(
        self, texts: tf.Tensor, max_length: int, is_target: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Ids [batch, longest], zero-padded and ending in the end token; their counts; which were cut."""
        kept = tf.strings.substr(texts, 0, bytes_read(max_length))
        ids, splits = self._flat_ids(kept)
        starts, counts = splits[:-1], splits[1:] - splits[:-1]
        ids = tf.concat([ids, [0]], 0)  # So that there is always something to gather.
        if not self._vocabulary.doubles_end:
            last = tf.gather(ids, tf.maximum(splits[1:] - 1, 0))
            counts -= tf.cast(tf.equal(last, EOS_ID) & (counts > 0), tf.int32)
        truncated = (counts >= max_length) | (tf.strings.length(texts) > bytes_read(max_length))
        ends = tf.minimum(counts, max_length - 1)
        columns = tf.range(tf.maximum(tf.reduce_max(ends), 0) + 1)
        is_text = columns < ends[:, None]
        gathered = tf.gather(ids, tf.where(is_text, starts[:, None] + columns, 0))
        padding = EOS_ID * tf.cast(tf.equal(columns, ends[:, None]), tf.int32)
        return tf.where(is_text, gathered, padding), ends + 1, truncated

    def _flat_ids(self, texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The ids of all rows, end to end, and where each row's ids start."""
        if self._vocabulary.sentencepiece_model is None:
            joined = tf.strings.reduce_join(texts)
            ids = tf.cast(tf.io.decode_raw(joined, tf.uint8), tf.int32) + FIRST_BYTE_ID
            return ids, _splits(tf.strings.length(texts))
        if self._vocabulary.is_plain_sentencepiece:
            return _tokenize(self._pieces, texts)
        segments = tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8")
        row_splits = None
        for stage in self._vocabulary.stages:
            changed = segments
            if stage.normalizes:
                changed = _detokenize(self._normalizer, *_tokenize(self._normalizer, changed))
            changed = _rewrite(changed, stage.rules)
            if row_splits is not None:
                is_token = tf.equal(tf.strings.substr(segments, 0, len(TOKEN.encode())), TOKEN)
                changed = tf.where(is_token, segments, changed)
            indices, parts, _ = tf.raw_ops.StringSplitV2(input=changed, sep=BREAK)
            # Even an empty string has a part, so each first part marks the start of one segment.
            firsts = tf.cast(tf.where(tf.equal(indices[:, 1], 0))[:, 0], tf.int32)
            splits = tf.concat([firsts, tf.shape(parts)], 0)
            segments, row_splits = parts, splits if row_splits is None else tf.gather(splits, row_splits)
        pieces, splits = _tokenize(self._pieces, segments)
        return tf.gather(self._piece_ids, pieces), tf.gather(splits, row_splits)

    def decode(self, ids: tf.Tensor) -> tf.Tensor:
        """One text for each row. Any id is welcome, and padding and the end token give no text."""
        ids = tf.where((ids >= 0) & (ids < self._vocabulary.size), ids, UNK_ID)
        if self._vocabulary.is_plain_sentencepiece:
            # SentencePiece's releases disagree on the first word's space when a pad token comes before it.
            is_text = ids > EOS_ID
            counts = tf.reduce_sum(tf.cast(is_text, tf.int32), 1)
            return _detokenize(self._pieces, tf.gather_nd(ids, tf.where(is_text)), _splits(counts))
        texts = tf.strings.reduce_join(tf.gather(self._surfaces, ids), axis=1)
        texts = tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8", errors="ignore")
        return _rewrite(texts, self._vocabulary.output_rules)


def _splits(counts: tf.Tensor) -> tf.Tensor:
    return tf.concat([[0], tf.cumsum(counts)], 0)


def _rewrite(texts: tf.Tensor, rules: Sequence[Rule]) -> tf.Tensor:
    for pattern, replacement in rules:
        texts = tf.strings.regex_replace(texts, pattern, replacement)
    return texts


def _tokenize(model: tf.Tensor, texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return pieces_ops.sentencepiece_tokenize_op(model, texts, 0, 1.0, False, False, False, Tsplits=tf.int32)


def _detokenize(model: tf.Tensor, ids: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    return pieces_ops.sentencepiece_detokenize_op(model, ids, splits, False, False, False)
