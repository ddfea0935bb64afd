"""The four signatures, from strings in to strings and numbers out."""

from collections.abc import Callable

import tensorflow as tf

from t5_export.exporters.saved_model.native import loops, search
from t5_export.exporters.saved_model.native import options as row_options
from t5_export.exporters.saved_model.native.beam_search import beam_search
from t5_export.exporters.saved_model.native.options import RowOptions, require
from t5_export.exporters.saved_model.native.search import Hypotheses
from t5_export.exporters.saved_model.native.tokenizer import GraphTokenizer
from t5_export.exporters.saved_model.native.transformer import Memory, Transformer
from t5_export.runtime.options import MAX_ROWS, NO_SCORE, TOO_MANY_ROWS, Policy

Tensors = dict[str, tf.Tensor]


class Signatures:
    def __init__(self, transformer: Transformer, tokenizer: GraphTokenizer, policy: Policy) -> None:
        self._transformer = transformer
        self._tokenizer = tokenizer
        self._policy = policy
        self.inputs = tf.compat.v1.placeholder(tf.string, [None], "inputs")
        self._rows = tf.size(self.inputs)
        with tf.control_dependencies([require(self._rows <= MAX_ROWS, TOO_MANY_ROWS)]):
            texts = policy.prefix + self.inputs if policy.prefix else tf.identity(self.inputs)
        self._ids, self._lengths, self._truncated = tokenizer.encode(texts, policy.max_input_length)

    def build(self) -> dict[str, tuple[Tensors, Tensors]]:
        """Each signature's inputs and outputs."""
        embed = ({"inputs": self.inputs}, self._embed())
        if not self._transformer.architecture.decoder_layers:
            return {"serving_default": embed, "embed": embed}
        return {
            "serving_default": ({"inputs": self.inputs}, self._serving_default()),
            "generate": self._with_second_input("options", self._generate),
            "score": self._with_second_input("targets", self._score),
            "embed": embed,
        }

    def _with_second_input(
        self, name: str, outputs: Callable[[tf.Tensor], Tensors]
    ) -> tuple[Tensors, Tensors]:
        second = tf.compat.v1.placeholder(tf.string, [None], name)
        is_paired = require(
            tf.equal(tf.size(second), self._rows), f"{name} must have one entry for each of inputs"
        )
        with tf.control_dependencies([is_paired]):
            checked = tf.identity(second)
        return {"inputs": self.inputs, name: second}, outputs(checked)

    def _serving_default(self) -> Tensors:
        defaults = self._policy.defaults
        if defaults.is_plain_greedy:
            limit = defaults.max_decode_length
            ids = loops.in_chunks(
                lambda rows: search.greedy(
                    self._transformer, self._memory(rows), self._chunk_ids(rows), limit
                ),
                tf.zeros([self._rows, limit + 1], tf.int32),
                self._row_bytes(limit),
            )
        else:
            ids = self._search(row_options.defaults(self._policy, self._rows)).ids[:, 0]
        return {"outputs": self._tokenizer.decode(ids[:, 1:]), "inputs": self._tokenizer.decode(self._ids)}

    def _generate(self, options: tf.Tensor) -> Tensors:
        found = self._search(row_options.parse(options, self._policy))
        texts = self._tokenizer.decode(tf.reshape(found.ids, [-1, tf.shape(found.ids)[2]])[:, 1:])
        best = found.ids[:, 0]
        last_token = tf.reduce_max(tf.cast(best > 0, tf.int32) * tf.range(tf.shape(best)[1]), axis=1)
        return {
            "outputs": tf.reshape(texts, tf.shape(found.scores)),
            "scores": found.scores,
            "input_tokens": self._lengths,
            "output_tokens": last_token,
            "truncated": self._truncated,
        }

    def _search(self, options: RowOptions) -> Hypotheses:
        most = tf.maximum(tf.reduce_max(options.n_best), 1)
        width = tf.maximum(tf.reduce_max(options.max_decode_length), 1) + 1

        def answer(rows: tf.Tensor) -> Hypotheses:
            memory, chosen, lengths = (
                self._memory(rows),
                loops.take(options, rows),
                tf.gather(self._lengths, rows),
            )
            found = tf.cond(
                chosen.beam_size[0] > 1,
                lambda: beam_search(self._transformer, memory, lengths, chosen, self._policy),
                lambda: search.sample(self._transformer, memory, chosen),
            )
            return Hypotheses(found.ids[:, :most], found.scores[:, :most])

        is_beam = options.beam_size > 1
        found = loops.in_chunks(
            answer,
            Hypotheses(tf.zeros([self._rows, most, width], tf.int32), tf.zeros([self._rows, most])),
            self._row_bytes(options.max_decode_length)
            * tf.cast(tf.maximum(options.beam_size, options.n_best), tf.float32),
            groups=tf.where(is_beam, options.beam_size, -options.n_best),
        )
        is_wanted = tf.sequence_mask(options.n_best, most) & (found.scores > NO_SCORE / 2)
        return Hypotheses(
            tf.where(is_wanted[:, :, None], found.ids, 0), tf.where(is_wanted, found.scores, NO_SCORE)
        )

    def _score(self, targets: tf.Tensor) -> Tensors:
        target_ids, target_lengths, _ = self._tokenizer.encode(targets, self._policy.decode_length_limit)

        def answer(rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            is_real = tf.sequence_mask(tf.gather(target_lengths, rows))
            wanted = tf.gather(target_ids, rows)[:, : tf.shape(is_real)[1]]
            fed = tf.pad(wanted, [[0, 0], [1, 0]])[:, :-1]
            logits, _ = self._transformer.decode(
                fed, self._transformer.empty_cache(tf.size(rows)), self._memory(rows)
            )
            log_probs = tf.gather(tf.nn.log_softmax(logits), tf.reshape(wanted, [-1]), batch_dims=1)
            top_ids = tf.argmax(logits, axis=1, output_type=tf.int32)
            shape = tf.shape(wanted)
            return tf.where(is_real, tf.reshape(log_probs, shape), 0.0), tf.where(
                is_real, tf.reshape(top_ids, shape), 0
            )

        logit_bytes = tf.cast(target_lengths, tf.float32) * (8 * self._transformer.architecture.vocab_size)
        results = (tf.zeros_like(target_ids, tf.float32), tf.zeros_like(target_ids))
        log_probs, top_ids = loops.in_chunks(answer, results, self._row_bytes(target_lengths) + logit_bytes)
        return {
            "scores": tf.reduce_sum(log_probs, axis=1),
            "targets": self._tokenizer.decode(target_ids),
            "input_ids": self._ids,
            "target_ids": target_ids,
            "token_log_probs": log_probs,
            "top_ids": top_ids,
        }

    def _embed(self) -> Tensors:
        width = self._transformer.architecture.d_model

        def answer(rows: tf.Tensor) -> tf.Tensor:
            encoded = self._transformer.encode(tf.gather(self._ids, rows), tf.gather(self._lengths, rows))
            return tf.math.segment_mean(encoded.states, tf.where(encoded.is_real)[:, 0])

        embeddings = loops.in_chunks(answer, tf.zeros([self._rows, width]), self._row_bytes(0))
        return {"embeddings": tf.ensure_shape(embeddings, [None, width])}

    def _chunk_ids(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._ids, rows)[:, : tf.reduce_max(tf.gather(self._lengths, rows))]

    def _memory(self, rows: tf.Tensor) -> Memory:
        encoded = self._transformer.encode(tf.gather(self._ids, rows), tf.gather(self._lengths, rows))
        return self._transformer.project_memory(encoded)

    def _row_bytes(self, decode_length: tf.Tensor | int) -> tf.Tensor:
        """Roughly the memory that each row takes: attention scores, activations and both caches."""
        architecture = self._transformer.architecture
        length = tf.cast(self._lengths, tf.float32)
        cached = (
            2
            * architecture.decoder_layers
            * architecture.inner_size
            * (length + tf.cast(decode_length, tf.float32))
        )
        return 4 * (3 * architecture.num_heads * length * length + 3 * architecture.d_ff * length + cached)
