"""The signatures, from strings in to strings and numbers out, and what becomes of a bad row in each."""

import itertools
from collections.abc import Callable

import tensorflow as tf

from t5_export.exporters.saved_model.native import embedding, faults, generating, ranking, scoring
from t5_export.exporters.saved_model.native import options as row_options
from t5_export.exporters.saved_model.native.prompts import Prompts, Reader, Reading, Tensors
from t5_export.exporters.saved_model.native.transformer import Transformer
from t5_export.exporters.saved_model.native.weights import GraphWeights
from t5_export.models.text import Seq2SeqModel
from t5_export.runtime.api.limits import INPUT_MASKED, MAX_GENERATED_PADDING, MAX_ROWS, TOO_MANY_ROWS
from t5_export.runtime.api.signatures import ROW_ERROR, standard_signatures
from t5_export.tf_files import names

Signature = tuple[Tensors, Tensors]  # Its inputs and its outputs.
# From the rows that are wanted to a signature's outputs, and each row's error.
_Answer = Callable[[tf.Tensor], tuple[Tensors, tf.Tensor]]

# A client that asks for only these does not wait for the model.
_FROM_THE_TOKENIZER = (
    "inputs",
    "input_ids",
    "input_tokens",
    "target_ids",
    "target_tokens",
    "targets",
    "truncated",
    "unknown_tokens",
)


def build_signatures(model: Seq2SeqModel, weights: GraphWeights, row_errors: bool) -> dict[str, Signature]:
    return _Signatures(model, weights, row_errors).build()


class _Signatures:
    def __init__(self, model: Seq2SeqModel, weights: GraphWeights, row_errors: bool) -> None:
        self._policy, self._weights, self._row_errors = model.policy, weights, row_errors
        self._has_decoder = model.architecture.decoder_layers > 0
        self._public = standard_signatures(self._has_decoder, 1, len(self._policy.choices))
        self._inputs = tf.compat.v1.placeholder(tf.string, [None], "inputs")
        self._rows = tf.size(self._inputs)
        texts = faults.checked(self._inputs, self._rows <= MAX_ROWS, TOO_MANY_ROWS)
        transformer = Transformer(model.architecture, weights, self._policy.max_input_length)
        self._reader = Reader(model, transformer, texts)
        self._is_tolerant = _feed("row_errors", bool(row_errors))
        fed = (_feed(name, getattr(self._policy.defaults, name)) for name in Reading._fields)
        self._reading = Reading(*(tf.fill([self._rows], value) for value in fed))

    def build(self) -> dict[str, Signature]:
        prompts = self._reader.read(self._reading)
        encoded = (
            self._reader.read(self._reading, writes=False) if self._policy.languages.has_tokens else prompts
        )
        embed = self._signature(
            ["embed"] if self._has_decoder else ["embed", "serving_default"],
            {},
            encoded,
            encoded.errors,
            lambda wanted: embedding.embed(encoded, self._weights, wanted),
        )
        if not self._has_decoder:
            return {"serving_default": embed, "embed": embed}
        return {
            "serving_default": self._serving_default(prompts),
            "generate": self._generate(),
            "score": self._score(prompts),
            "rank": self._rank(prompts),
            "embed": embed,
        }

    def _serving_default(self, prompts: Prompts) -> Signature:
        if self._policy.choices:
            refusals = prompts.errors
        else:
            leads, refusals = generating.default_leads(prompts)

        def answer(wanted: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
            if self._policy.choices:
                outputs, errors = ranking.classify(prompts, wanted)
            else:
                outputs, errors = generating.by_default(prompts, leads, wanted)
            echo = prompts.text(prompts.ids, tf.where(wanted, prompts.lengths, 0), is_target=False)
            return outputs | {"inputs": echo}, errors

        return self._signature(["serving_default"], {}, prompts, refusals, answer)

    def _generate(self) -> Signature:
        second, texts = self._second_input("options")
        options, own, refusals = row_options.parse(texts, self._policy)
        prompts = self._reader.read(Reading(options.truncate > 0, own.source_language, own.target_language))
        if self._policy.choices:
            refusals = faults.first_of(refusals, prompts.errors)
        else:
            leads, later = generating.leads_of(prompts, own.target_prefix, options.max_decode_length)
            refusals = faults.first_of(refusals, later)
            slots = tf.where(faults.is_sound(refusals), options.n_best, 0)
            ids = slots * tf.reduce_max(options.max_decode_length)
            refusals = faults.first_of(refusals, faults.of_padding(ids, most=MAX_GENERATED_PADDING))

        def answer(wanted: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
            if self._policy.choices:
                outputs, errors = ranking.generate(prompts, wanted)
            else:
                outputs, errors = generating.generate(prompts, options, leads, wanted)
            return outputs, errors

        return self._signature(["generate"], second, prompts, refusals, answer)

    def _score(self, prompts: Prompts) -> Signature:
        second, texts = self._second_input("targets")
        targets, refusals = prompts.targets(texts, tf.range(self._rows))
        refusals = faults.first_of(prompts.errors, refusals)
        lengths = (tf.where(faults.is_sound(refusals), x, 0) for x in (prompts.lengths, targets.lengths))
        refusals = faults.first_of(refusals, faults.of_padding(*lengths))
        return self._signature(
            ["score"], second, prompts, refusals, lambda wanted: scoring.score(prompts, targets, wanted)
        )

    def _rank(self, prompts: Prompts) -> Signature:
        second, texts = self._second_input("choices")
        choices, refusals = ranking.split(texts)
        refusals = faults.first_of(prompts.errors, refusals)
        counts = tf.where(faults.is_sound(refusals), choices.counts, 0)
        refusals = faults.first_of(refusals, faults.of_padding(counts))
        return self._signature(
            ["rank"], second, prompts, refusals, lambda wanted: ranking.rank(prompts, choices, wanted)
        )

    def _second_input(self, name: str) -> tuple[Tensors, tf.Tensor]:
        second = tf.compat.v1.placeholder(tf.string, [None], name)
        is_paired = tf.equal(tf.size(second), self._rows)
        return {name: second}, faults.checked(
            second, is_paired, f"{name} must have one entry for each of inputs"
        )

    def _signature(
        self, called: list[str], second: Tensors, prompts: Prompts, refusals: tf.Tensor, answer: _Answer
    ) -> Signature:
        """`refusals` are the errors that are known before the model runs."""
        with tf.control_dependencies([faults.failure(refusals, self._is_tolerant)]):
            wanted = faults.is_sound(refusals)
        outputs, failures = answer(wanted)
        if prompts.vocabulary.masks_unknown:  # Not among `refusals`, so that such a text can be tokenized.
            is_known = tf.equal(prompts.counts()["unknown_tokens"], 0)
            failures = faults.first_of(faults.unless(is_known, INPUT_MASKED), failures)
        # A client may ask for any one output alone.
        with tf.control_dependencies([faults.failure(failures, self._is_tolerant)]):
            outputs = {
                name: x if name in _FROM_THE_TOKENIZER else tf.identity(x) for name, x in outputs.items()
            }
        errors = faults.for_their_rows(faults.first_of(refusals, failures))
        known = prompts.counts() | outputs | {"errors": errors, "refusals": faults.for_their_rows(refusals)}
        outputs = {name: known.pop(name) for name in self._public[called[0]].outputs}
        for signature, (name, tensor) in itertools.product(called, known.items()):
            tf.identity(tensor, _op_name(names.detail(signature, name)))
        return {"inputs": self._inputs, **second}, outputs | ({ROW_ERROR: errors} if self._row_errors else {})


def _feed(name: str, default: bool | str) -> tf.Tensor:
    return tf.compat.v1.placeholder_with_default(default, [], _op_name(names.REQUEST_FEEDS[name]))


def _op_name(tensor_name: str) -> str:
    return tensor_name.removesuffix(":0")
