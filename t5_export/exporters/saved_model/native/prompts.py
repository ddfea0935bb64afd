"""The `inputs` that every signature takes, and what the encoder makes of some of their rows."""

from typing import NamedTuple

import tensorflow as tf

from t5_export.exporters.saved_model.native import faults, loops
from t5_export.exporters.saved_model.native.languages import Directions, GraphLanguages
from t5_export.exporters.saved_model.native.tokenizer import GraphTokenizer, Tokenized
from t5_export.exporters.saved_model.native.transformer import Encoded, Memory, Transformer
from t5_export.models.text import Seq2SeqModel
from t5_export.runtime.api import limits
from t5_export.runtime.text.tokenizer import bytes_read

Tensors = dict[str, tf.Tensor]


class Reading(NamedTuple):
    """The options that say how each row is read."""

    truncate: tf.Tensor
    source_language: tf.Tensor
    target_language: tf.Tensor


class Targets(NamedTuple):
    ids: tf.Tensor  # [targets, longest], padded with zeros.
    lengths: tf.Tensor
    starts: tf.Tensor  # The decoder's first input.


class Reader:
    """What the signatures share in reading their inputs."""

    def __init__(self, model: Seq2SeqModel, transformer: Transformer, inputs: tf.Tensor) -> None:
        self.model, self.transformer, self.policy = model, transformer, model.policy
        self.tokenizer = GraphTokenizer(model.vocabulary)
        self._inputs = inputs
        self._languages = GraphLanguages(self.policy.languages, self.policy.prefix, model.vocabulary.special)
        self._tokenized: Tokenized | None = None

    def read(self, reading: Reading, writes: bool = True) -> "Prompts":
        """A row that is only encoded needs no target language."""
        codes = reading.source_language, reading.target_language
        directions = self._languages.directions(*codes, self._inputs, writes)
        if self.policy.languages or self._tokenized is None:  # Only languages change a row's ids.
            limit = self.policy.max_input_length
            self._tokenized = self.tokenizer.encode(directions.texts, limit, frames=directions.source)
        return Prompts(self, directions, self._tokenized, reading.truncate)


class Prompts:
    """A request's rows as ids. A row with an error has some too, cut to fit."""

    def __init__(self, reader: Reader, directions: Directions, found: Tokenized, truncate: tf.Tensor) -> None:
        self.transformer, self.tokenizer, self.policy = reader.transformer, reader.tokenizer, reader.policy
        self.vocabulary = reader.model.vocabulary
        self.special = self.vocabulary.special
        self.directions = directions
        self.rows = tf.size(directions.texts)
        self.ids, self.lengths, self.truncated = found.ids, found.lengths, found.too_long & truncate
        policy, limit = self.policy, self.policy.max_input_length
        advice = policy.advice_on_length(policy.defaults, policy.prefix.encode())
        messages = limits.INPUT_TOO_LONG + advice, limits.INPUT_TOO_LARGE + advice
        complaints = _of_length(found, directions.texts, limit, *messages)
        self.errors = faults.first_of(directions.errors, tf.where(truncate, "", complaints))

    def counts(self) -> Tensors:
        unknown = self.tokenizer.count_unknown(self.ids, self.lengths)
        return {"input_tokens": self.lengths, "truncated": self.truncated, "unknown_tokens": unknown}

    def targets(self, texts: tf.Tensor, owners: tf.Tensor) -> tuple[Targets, tf.Tensor]:
        """Texts for the decoder, each for the row that `owners` names, and each one's error."""
        frames, limit = self.directions.target, self.policy.decode_length_limit
        found = self.tokenizer.encode(texts, limit, True, frames and loops.take(frames, owners))
        errors = _of_length(found, texts, limit, limits.TARGET_TOO_LONG, limits.TARGET_TOO_LARGE)
        return Targets(found.ids, found.lengths, tf.gather(self.directions.starts, owners)), errors

    def text(self, ids: tf.Tensor, lengths: tf.Tensor, is_target: bool = True) -> tf.Tensor:
        """One text for each row of ids, whatever they are padded with."""
        is_real = tf.sequence_mask(lengths)
        decode = self.tokenizer.decode if is_target else self.tokenizer.decode_source
        return decode(tf.where(is_real, ids[:, : tf.shape(is_real)[1]], self.special.pad))

    def ids_of(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.ids, rows)[:, : tf.reduce_max(tf.gather(self.lengths, rows))]

    def encoded(self, rows: tf.Tensor) -> Encoded:
        return self.transformer.encode(self.ids_of(rows), tf.gather(self.lengths, rows))

    def memory(self, rows: tf.Tensor) -> Memory:
        return self.transformer.project_memory(self.encoded(rows))

    def row_bytes(self, decoded_tokens: tf.Tensor | int) -> tf.Tensor:
        """Roughly the memory that each row takes: attention scores, activations and both caches."""
        architecture = self.transformer.architecture
        length = tf.cast(self.lengths, tf.float32)
        activations = (
            3 * length * (architecture.attention("encoder").num_heads * length + architecture.encoder.d_ff)
        )
        return 4 * activations + self.cache_bytes(self.lengths + decoded_tokens)

    def cache_bytes(self, tokens: tf.Tensor) -> tf.Tensor:
        return tf.cast(tokens, tf.float32) * self.transformer.token_bytes

    def logit_bytes(self, tokens: tf.Tensor) -> tf.Tensor:
        return tf.cast(tokens, tf.float32) * (8 * self.transformer.architecture.vocab_size)


def _of_length(found: Tokenized, texts: tf.Tensor, limit: int, too_long: str, too_large: str) -> tf.Tensor:
    sizes, most_bytes = tf.strings.length(texts), bytes_read(limit)
    complaints = tf.where(
        sizes > most_bytes,
        faults.with_length(too_large, sizes, limit=limit, bytes=most_bytes),
        faults.with_length(too_long, found.whole_lengths, limit=limit),
    )
    return tf.where(found.too_long, complaints, "")
