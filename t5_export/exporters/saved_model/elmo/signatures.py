"""ELMo's signatures, from sentences or tokens to padded vectors, saved as a TensorFlow 2 object."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from t5_export.exporters.saved_model.elmo.network import ElmoNetwork
from t5_export.models.elmo import ElmoModel, Mix
from t5_export.runtime.api.limits import MAX_ROWS, MAX_TEXT_BYTES, TOO_MANY_ROWS
from t5_export.runtime.api.signatures import KEY

Tensors = dict[str, tf.Tensor]

# What Python's str.split() splits on, as bilm-tf does.
_SPACE = "[\t-\r\x1c- \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]"
# A full-size model holds 64 kB of gates for each word and direction of a chunk.
_CHUNK_WORDS = 4096
# Protocol buffers, and so TensorFlow Serving's replies, end at 2 GiB.
_MAX_REPLY_BYTES = 2**31
_TOO_LARGE = "the reply would pass 2 GiB: send fewer sentences at once, or use the embed signature"
# So that a small request, one long sentence among thousands of short ones, cannot ask for gigabytes of zeros.
_FREE_PADDING_BYTES, _MOST_POSITIONS_PER_WORD = 2**28, 32
_TOO_UNEVEN = "the reply would be nearly all padding: send the long sentences apart"
_REMEDIES = {
    "words": "split it, or export with --truncate to have it cut, or with a larger --max_input_length",
    "bytes": "split it, or export with --truncate to have it cut",
}
_BAD_LENGTHS = "sequence_len must have one entry for each row of tokens, from 0 to the number of columns"


def _require(condition: tf.Tensor, message: str | tf.Tensor) -> Any:
    return tf.control_dependencies([tf.debugging.Assert(condition, [message])])


class Signatures:
    def __init__(self, model: ElmoModel, mix: Mix, dtype: str) -> None:
        self._network = ElmoNetwork(model)
        self._layers = model.architecture.layer_outputs
        size = model.architecture.projection_size
        self._widths = dict.fromkeys((*self._layers, "elmo", "default"), 2 * size) | {"word_emb": size}
        self._longest, self._truncates = model.max_input_length, model.truncate
        self._mix = mix
        self._dtype = tf.as_dtype(dtype)

    def save(
        self, directory: str, outputs: Sequence[str], tokens_outputs: Sequence[str], instance_key: bool
    ) -> None:
        def signature(answer: Callable[..., Tensors], *specs: tf.TensorSpec) -> Any:
            def with_key(*inputs: tf.Tensor) -> Tensors:
                return answer(*inputs[:-1]) | {KEY: inputs[-1]}

            key = [tf.TensorSpec([None], tf.string, KEY)] if instance_key else []
            return tf.function(with_key if instance_key else answer, [*specs, *key], autograph=False)

        def pooled(inputs: tf.Tensor) -> tf.Tensor:
            return self._of_sentences(inputs, ["default"])["default"]

        sentences = tf.TensorSpec([None], tf.string, "inputs")
        default = signature(lambda inputs: self._of_sentences(inputs, outputs), sentences)
        signatures = {
            "serving_default": default,
            "default": default,  # TF Hub's name for it.
            "tokens": signature(
                lambda tokens, sequence_len: self._of_tokens(tokens, sequence_len, tokens_outputs),
                tf.TensorSpec([None, None], tf.string, "tokens"),
                tf.TensorSpec([None], tf.int32, "sequence_len"),
            ),
            "embed": signature(lambda inputs: {"embeddings": pooled(inputs)}, sentences),
        }
        root = tf.Module()
        root.variables_by_name = dict(self._network.weights)
        root.__call__ = tf.function(pooled, [sentences], autograph=False)  # What hub.KerasLayer calls.
        tf.saved_model.save(root, directory, signatures)

    def _of_sentences(self, sentences: tf.Tensor, names: Sequence[str]) -> Tensors:
        with (
            _require(tf.size(sentences) <= MAX_ROWS, TOO_MANY_ROWS),
            self._whole(tf.strings.length(sentences), MAX_TEXT_BYTES, "bytes"),
        ):
            spaced = tf.strings.regex_replace(tf.strings.substr(sentences, 0, MAX_TEXT_BYTES), _SPACE, " ")
        indices, words, _ = tf.raw_ops.StringSplit(input=spaced, delimiter=" ")
        counts = tf.math.unsorted_segment_sum(
            tf.ones_like(words, tf.int32), indices[:, 0], tf.size(sentences)
        )
        with self._whole(counts, self._longest, "words"):
            lengths = tf.minimum(counts, self._longest)
        columns = tf.maximum(tf.reduce_max(lengths), 0)
        return self._answer(words, tf.cumsum(counts, exclusive=True), lengths, columns, names)

    def _of_tokens(self, tokens: tf.Tensor, lengths: tf.Tensor, names: Sequence[str]) -> Tensors:
        rows, columns = tf.shape(tokens)[0], tf.shape(tokens)[1]
        fit = tf.equal(tf.size(lengths), rows) & tf.reduce_all((lengths >= 0) & (lengths <= columns))
        with (
            _require(fit, _BAD_LENGTHS),
            _require(rows <= MAX_ROWS, TOO_MANY_ROWS),
            self._whole(lengths, self._longest, "words"),
        ):
            lengths = tf.minimum(lengths, self._longest)
        return self._answer(tf.reshape(tokens, [-1]), tf.range(rows) * columns, lengths, columns, names)

    def _whole(self, sizes: tf.Tensor, limit: int, unit: str) -> Any:
        """Refuses a sentence that would be cut, unless the export was asked to cut."""
        if self._truncates:
            return contextlib.nullcontext()
        largest = tf.reduce_max(sizes)
        rest = f" {unit}, and this export reads at most {limit}: {_REMEDIES[unit]}"
        return _require(
            largest <= limit, tf.strings.join(["a sentence has ", tf.strings.as_string(largest), rest])
        )

    def _answer(
        self,
        words: tf.Tensor,
        starts: tf.Tensor,
        lengths: tf.Tensor,
        columns: tf.Tensor,
        names: Sequence[str],
    ) -> Tensors:
        """Sentence i is `lengths[i]` of `words`, from `starts[i]` on."""
        rows, vectors = tf.size(lengths), [name for name in names if name != "sequence_len"]
        word_bytes = self._dtype.size * sum(self._widths[name] for name in vectors if name != "default")
        positions = tf.cast(rows, tf.int64) * tf.cast(columns, tf.int64)
        sent = tf.cast(tf.size(words) + rows, tf.int64)
        is_even = (positions * word_bytes <= _FREE_PADDING_BYTES) | (
            positions <= _MOST_POSITIONS_PER_WORD * sent
        )
        with _require(positions * word_bytes < _MAX_REPLY_BYTES, _TOO_LARGE), _require(is_even, _TOO_UNEVEN):
            order = tf.argsort(lengths, direction="DESCENDING")[
                : tf.math.count_nonzero(lengths, dtype=tf.int32)
            ]

        def advance(done: tf.Tensor, chunks: tf.Tensor, parts: dict[str, Any]) -> tuple:
            chosen = order[done : done + tf.maximum(_CHUNK_WORDS // lengths[order[done]], 1)]
            found = self._chunk(words, chosen, tf.gather(starts, chosen), tf.gather(lengths, chosen))
            parts = {
                name: part.write(chunks, tf.cast(found[name], part.dtype)) for name, part in parts.items()
            }
            return done + tf.size(chosen), chunks + 1, parts

        def started(width: int, dtype: tf.DType) -> tf.TensorArray:
            part = tf.TensorArray(dtype, 1, dynamic_size=True, element_shape=[None, width], infer_shape=False)
            return part.write(0, tf.zeros([0, width], dtype))

        parts = {name: started(self._widths[name], self._dtype) for name in vectors}
        parts["places"] = started(2, tf.int32)
        parts = tf.while_loop(lambda done, *_: done < tf.size(order), advance, (0, 1, parts))[2]
        outputs = {"sequence_len": lengths} if "sequence_len" in names else {}
        for name in vectors:
            places, shape = parts["places"].concat(), [rows, columns, self._widths[name]]
            if name == "default":
                places, shape = order[:, None], [rows, self._widths[name]]
            outputs[name] = tf.scatter_nd(places, parts[name].concat(), shape)
        return outputs

    def _chunk(self, words: tf.Tensor, rows: tf.Tensor, starts: tf.Tensor, lengths: tf.Tensor) -> Tensors:
        """Every output for sentences that come longest first, and the row and column of each word."""
        is_word = tf.range(lengths[0])[:, None] < lengths
        running = tf.reduce_sum(tf.cast(is_word, tf.int32), 1)
        steps, sentences = tf.unstack(tf.cast(tf.where(is_word), tf.int32), axis=1)
        opposite_steps = tf.gather(lengths, sentences) - 1 - steps
        reversal = tf.gather(tf.cumsum(running, exclusive=True), opposite_steps) + sentences
        layers = self._network.layers(
            tf.gather(words, tf.gather(starts, sentences) + steps), running, reversal
        )
        terms = zip(self._mix.layer_weights, [tf.tile(layers[0], [1, 2]), *layers[1:]], strict=True)
        mixed = tf.add_n([self._mix.scale * weight * layer for weight, layer in terms])
        sums = tf.math.unsorted_segment_sum(mixed, sentences, tf.size(rows))
        return dict(zip(self._layers, layers, strict=True)) | {
            "elmo": mixed,
            "default": sums / tf.cast(lengths, tf.float32)[:, None],
            "places": tf.stack([tf.gather(rows, sentences), steps], 1),
        }
