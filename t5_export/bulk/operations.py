"""What is done with each record: the checkpoint's own answer to it, its translation or its summary."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from t5_export.bulk.pacing import Pace, Wrapper, in_background
from t5_export.errors import InputError
from t5_export.runtime.api.calls import Call, Kind, Output, Result, Row
from t5_export.runtime.api.errors import OptionError, by_halves
from t5_export.runtime.api.limits import MAX_CHOICES, SHORT_OF_RULE
from t5_export.runtime.api.model import Model
from t5_export.runtime.api.options import ALIASES, CUTS, READING_OPTIONS, Policy, spaced_prefix
from t5_export.runtime.api.signatures import KEY, ROW_ERROR, Signature, as_str, columns_of, fields_of

Texts = Sequence[Sequence[str]]  # Of each record: its input, and its second input if it has one.

_SECOND_INPUTS = ("targets", "choices")
_VECTORS_PER_CALL = 32  # Few, for memory's sake.


class Operation(abc.ABC):
    second_input: str | None = None  # What each record must bring beside its text.
    adapter_template: str | None = None  # Makes a table's record a third text: the name of its adapter.
    prefix = ""  # Goes before each record's text.
    labels: Sequence[str] = ()  # The choices, where all records have the same.
    output_names: Sequence[str] = ("outputs",)
    wants_details = False  # Every output is written, and not only the best.
    wants_confidence = False
    cuts: bool | None = None  # Whether it reads only the start of a long input. None if it never can.
    needs_trial = True  # Whether a setting could make every record fail.
    pace: Pace
    identity: Any  # All that decides its answers, in JSON's types.

    @property
    def gives_text(self) -> bool:
        return "outputs" in self.output_names

    @abc.abstractmethod
    def start(self, model: Model, texts: Texts) -> Future[list[Result]]: ...

    def start_trial(self, model: Model, texts: Texts) -> Future[list[Result]]:
        """The texts are plain."""
        return self.start(model, texts)

    def checked(self, result: Result) -> Result:
        """With an error, if it cannot be written."""
        return result

    def fields(self, result: Result) -> dict[str, Any]:
        """By `output_names`."""
        return {"outputs": result.text}

    def best(self, result: Result) -> Any:
        """The best text, or else the score, or else all outputs."""
        if self.gives_text and result.tensors is None:
            return result.text
        fields = self.fields(result)
        plain = fields.get("outputs", fields.get("scores", fields))
        return plain[0] if isinstance(plain, list) else plain


def confidence(result: Result) -> float:
    return max(result.probabilities) if result.choices else result.outputs[0].confidence


@dataclasses.dataclass(frozen=True)
class PredictionSettings:
    signature: str | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    choices: tuple[str, ...] = ()
    prefix: str | None = None
    wants_details: bool = False
    wants_confidence: bool = False
    keeps_arrays: bool = False  # The outputs stay NumPy's.
    wants_matrix: bool = False  # Only the output that has the same shape for every row.

    def prepare(self, model: Model, pace: Pace) -> Operation:
        return _Prediction(model, pace, self)


class _Prediction(Operation):
    def __init__(self, model: Model, pace: Pace, settings: PredictionSettings) -> None:
        self._model, self._settings, policy = model, settings, model.policy
        self._name = name = settings.signature or _default_signature(model, settings)
        self._signature = signature = _checked_signature(model.signatures, name, settings)
        self._choices = _checked_choices(settings.choices)
        self.wants_details, self.wants_confidence = settings.wants_details, settings.wants_confidence
        self.prefix = _added_prefix(settings.prefix, policy)
        if not settings.choices:
            self.second_input = next((x for x in _SECOND_INPUTS if x in signature.inputs), None)
        self.labels = self._choices or (policy.choices if name == "serving_default" else ())
        if settings.wants_confidence:
            _require_confidence(model, name)
        shows_all = settings.wants_details or settings.keeps_arrays
        self.output_names = [output for output in signature.outputs if output not in (KEY, ROW_ERROR)]
        if settings.wants_matrix:
            is_taken = settings.wants_confidence
            self.output_names = [] if is_taken else [_matrix_output(name, signature, self.labels)]
        elif not shows_all:
            self.output_names = _plain_outputs(self.output_names)
        gives_vectors = not {"outputs", "scores"} & signature.outputs.keys()
        self.pace = pace._replace(rows=_VECTORS_PER_CALL) if gives_vectors else pace
        chosen = dict(settings.options)
        if model.adapters and "{" in str(chosen.get("adapter")):
            self.adapter_template = chosen.pop("adapter")
        try:
            self._options = model.options(chosen, signature.kind)
            self._adapted = {
                name: model.options(chosen | {"adapter": name}, signature.kind)
                for name in (model.adapters if self.adapter_template else ())
            }
        except OptionError as error:
            raise InputError(f"{error}.\nChange the options.") from error
        _refuse_idle_options(settings.options, policy, shows_all)
        self.cuts = self._options.truncate
        self.needs_trial = bool(settings.options or settings.choices or policy.languages)
        # Each of these costs the model time.
        self._echoes = not {"inputs", "targets"}.isdisjoint(self.output_names)
        self._log_probs = (shows_all and name == "generate") or (self.wants_confidence and not self.labels)
        if self._echoes and self._log_probs:
            raise InputError(f"the outputs of {name} have no confidence.\nLeave out --signature.")
        self.identity = [name, dict(settings.options), self._choices, self.prefix, self.output_names]
        self.identity.append(self._log_probs)

    def start(self, model: Model, texts: Texts) -> Future[list[Result]]:
        kind, rows = self._signature.kind, [self._row(*own) for own in texts]
        call = Call(kind, rows, self._log_probs, self._echoes, row_errors=True, signature=self._name)
        return model.submit(call)

    def _row(self, text: str, second: str = "", adapter: str = "") -> Row:
        options = self._options
        if adapter:  # The model refuses the row of one that it lacks.
            options = self._adapted.get(adapter) or dataclasses.replace(options, adapter=adapter)
        if self._signature.kind is Kind.TENSORS:
            given = {"inputs": text, self.second_input or "choices": "\t".join(self._choices) or second}
            return Row(tensors={x: np.array([given.get(x, "")], object) for x in self._signature.inputs})
        if self.second_input == "choices":
            return Row(text, options, _encodable(second).split("\t", MAX_CHOICES))
        return Row(text, options, [second] if self.second_input else self._choices)

    def checked(self, result: Result) -> Result:
        if result.breaks_rule and self._name == "serving_default":
            return Result(error=SHORT_OF_RULE.format(length=result.output_tokens))
        if any(tensor.shape[:1] != (1,) for tensor in (result.tensors or {}).values()):
            return Result(error=f"{self._name} does not give one row for each row that it takes")
        return result

    def fields(self, result: Result) -> dict[str, Any]:
        if result.tensors is not None or self._settings.keeps_arrays:
            columns = columns_of(self._model, self._name, {KEY: [""]}, [result])
            found = {name: column[0] for name, column in columns.items()}
            if "sequence_len" in found:  # ELMo pads each sentence to the longest of its batch.
                found |= {
                    x: value[: found["sequence_len"]] for x, value in found.items() if np.ndim(value) == 2
                }
        else:
            found = fields_of(self._model, self._name, result)
        if self._settings.keeps_arrays:
            fields = {name: found[name] for name in self.output_names}
        else:
            fields = {name: _plain(found[name]) for name in self.output_names}
        if self.labels and self.wants_details:  # A SavedModel may not name them itself.
            fields["labels"] = list(self.labels)
        return fields


@dataclasses.dataclass(frozen=True)
class TranslationSettings:
    format: str = "text"
    glossary: Mapping[str, str] | None = None
    prefix: str | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def prepare(self, model: Model, pace: Pace) -> Operation:
        return _Translation(model, pace, self)


@dataclasses.dataclass(frozen=True)
class SummarySettings:
    prefix: str | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_file: bool = False  # Then how its lines end is no part of the text.
    ending: str = ""  # Of each summary.

    def prepare(self, model: Model, pace: Pace) -> Operation:
        return _Summary(model, pace, self)


OperationSettings = PredictionSettings | TranslationSettings | SummarySettings


@dataclasses.dataclass(slots=True)
class Translated(Result):
    doubts: Sequence[Any] = ()


class _Translation(Operation):
    def __init__(self, model: Model, pace: Pace, settings: TranslationSettings) -> None:
        if Kind.GENERATE not in model.kinds:
            raise InputError(
                "this export does not generate text, so it cannot translate.\nName one that does."
            )
        if "truncate" in settings.options:
            raise InputError("a translation splits a long text, and never cuts it.\nLeave out truncate.")
        if not model.policy.choices:
            decoding = {name: x for name, x in settings.options.items() if name not in READING_OPTIONS}
            _refuse_idle_options(decoding, model.policy)
        self._settings, self.pace, self.identity = settings, pace, dataclasses.asdict(settings)

    def start(self, model: Model, texts: Texts) -> Future[list[Result]]:
        return in_background(lambda: self._results(_InParts(model, self.pace), [own[0] for own in texts]))

    def start_trial(self, model: Model, texts: Texts) -> Future[list[Result]]:
        return (
            dataclasses.replace(self._settings, format="text").prepare(model, self.pace).start(model, texts)
        )

    def _results(self, model: Model, texts: list[str]) -> list[Result]:
        from t5_export.runtime.documents import Translator

        def translate(some: list[str]) -> list[Any]:
            chosen = self._settings
            found = Translator(model).translate(
                some, chosen.format, chosen.glossary, chosen.prefix, details=True, **chosen.options
            )
            return [Translated([Output(x["text"])], doubts=x["doubts"]) for x in found]

        return _each_or_its_error(translate, texts)


class _Summary(Operation):
    def __init__(self, model: Model, pace: Pace, settings: SummarySettings) -> None:
        _refuse_idle_options(settings.options, model.policy)
        self._settings, self.pace, self.identity = settings, pace, dataclasses.asdict(settings)

    def start(self, model: Model, texts: Texts) -> Future[list[Result]]:
        from t5_export.runtime.documents import Summarizer

        def summarize(some: list[str]) -> list[Result]:
            return Summarizer(_InParts(model, self.pace), chosen.prefix, chosen.options).results(some)

        chosen = self._settings
        plain = [x.replace("\r\n", "\n").strip() if chosen.is_file else x for x, *_ in texts]
        return in_background(lambda: _each_or_its_error(summarize, plain))

    def checked(self, result: Result) -> Result:
        return (
            Result(error=SHORT_OF_RULE.format(length=result.output_tokens)) if result.breaks_rule else result
        )

    def fields(self, result: Result) -> dict[str, Any]:
        return {"outputs": self.best(result)}

    def best(self, result: Result) -> str:
        return result.text + self._settings.ending


def _each_or_its_error(work: Callable[[list[str]], list[Any]], documents: list[str]) -> list[Result]:
    results: list[Result] = []
    try:
        for _, found in by_halves(work, documents, ValueError):
            results += [Result(error=str(found))] if isinstance(found, Exception) else found
    except ImportError as error:
        raise InputError(str(error)) from error
    return results


class _InParts(Wrapper):
    """Cuts a document's sentences into calls of the usual size, which a journal keeps and workers share."""

    def __init__(self, model: Model, pace: Pace) -> None:
        super().__init__(model)
        self._pace = pace

    def answer(self, call: Call) -> list[Result]:
        def start(part: list[Row]) -> Future[list[Result]]:
            return self.submit(dataclasses.replace(call, rows=part, row_errors=True))

        size = self._pace.rows
        parts = (list(call.rows[first : first + size]) for first in range(0, len(call.rows), size))
        results = [result for _, found in self._pace.overlapped(parts, start) for result in found]
        if not call.row_errors and (error := next((x.error for x in results if x.error), None)):
            raise OptionError(error)
        return results


def _default_signature(model: Model, settings: PredictionSettings) -> str:
    if settings.choices:
        return "rank"
    generate = model.signatures.get("generate")
    if model.policy.choices or not generate or generate.kind is not Kind.GENERATE:
        return "serving_default"
    is_enough = settings.keeps_arrays and not (
        settings.wants_details or settings.options or settings.wants_confidence
    )
    return "serving_default" if is_enough else "generate"


def _require_confidence(model: Model, name: str) -> None:
    kind, generate = model.signatures[name].kind, model.signatures.get("generate")
    if kind not in (Kind.GENERATE, Kind.RANK):
        raise InputError(
            f"only a generated text or a choice has a confidence, and {name} gives neither.\n"
            "Leave out that flag."
        )
    if kind is Kind.GENERATE and not (
        model.policy.choices or (generate and "confidence" in generate.outputs)
    ):
        raise InputError(
            "this SavedModel gives no confidence for what it generates.\n"
            "Export it again, with --engine=native or --target=onnx."
        )


def _checked_signature(
    signatures: Mapping[str, Signature], name: str, settings: PredictionSettings
) -> Signature:
    if name not in signatures:
        reason = ", which --choice needs" if settings.choices and not settings.signature else ""
        raise InputError(
            f"this export has no {name} signature{reason}.\nIts signatures are {', '.join(signatures)}."
        )
    inputs = signatures[name].inputs
    if "inputs" not in inputs or inputs.keys() - {"inputs", "options", KEY, *_SECOND_INPUTS}:
        raise InputError(f"{name} takes {', '.join(inputs)}, which lines of text cannot fill.\nUse `serve`.")
    if settings.choices and "choices" not in inputs:
        raise InputError(f"{name} takes no choices.\nLeave out --choice or --signature.")
    return signatures[name]


def _refuse_idle_options(given: Mapping[str, Any], policy: Policy, shows_all: bool = False) -> None:
    """A server lets these pass, since clients send their own defaults. Whoever types one means it."""
    try:
        chosen = policy.options(given)
    except OptionError:
        return  # The trial reports it.
    names = [ALIASES.get(name, name) for name in given]
    rules = (
        (policy.choices, set(names) - set(READING_OPTIONS), "on an export with choices"),
        (not chosen.temperature, ("seed", *CUTS), "without sampling, which a temperature turns on"),
        (chosen.beam_size == 1, ("length_penalty", "early_stopping"), "without a beam_size above 1"),
        (
            not (chosen.temperature or shows_all),
            ("n_best",),
            "on the best beam; `predict --json` shows them all",
        ),
    )
    for holds, idle, reason in rules:
        if holds and (found := [name for name in names if name in idle]):
            raise InputError(f"{found[0]} has no effect {reason}.\nLeave it out.")


def _matrix_output(name: str, signature: Signature, labels: Sequence[str]) -> str:
    """A sentence's vector, which ELMo calls `default`; the labels' probabilities; or a target's score."""
    outputs = signature.outputs
    wanted = (
        ("probabilities",) if labels else () if "outputs" in outputs else ("embeddings", "default", "scores")
    )
    for output in wanted:
        spec = outputs.get(output)
        if (
            spec
            and spec.dtype.startswith("float")
            and (labels or (spec.shape and None not in spec.shape[1:]))
        ):
            return output
    raise InputError(
        f"a .npy file holds one matrix of numbers, and {name} gives {', '.join(outputs)}.\n"
        "Pass --signature=embed for vectors, or end --output_file in .npz or .txt."
    )


def _plain_outputs(names: Sequence[str]) -> list[str]:
    if "outputs" in names:
        return [name for name in names if name in ("outputs", "probabilities")]
    return ["scores"] if "scores" in names else list(names)


def _added_prefix(prefix: str | None, policy: Policy) -> str:
    own = policy.prefix
    if prefix is None or prefix.strip() == own.strip():
        return ""
    if own:
        raise InputError(
            f"this export puts {own!r} before every input, and --prefix cannot replace that.\n"
            "Leave out --prefix, or export again without one."
        )
    return spaced_prefix(prefix)


def _checked_choices(choices: Sequence[str]) -> list[str]:
    if not all(choices) or any("\t" in choice for choice in choices):
        raise InputError("a --choice is empty or holds a tab.\nGive each choice its own --choice=TEXT.")
    if len(set(choices)) < len(choices):
        raise InputError("a --choice is given twice, and would share its probability.\nGive each one once.")
    return list(map(_encodable, choices))


def _encodable(choice: str) -> str:
    """A choice comes back as it was given, and the journal has no spelling for half of a surrogate pair."""
    return choice.encode(errors="replace").decode()


def _plain(value: Any) -> Any:
    """In JSON's types."""
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist()) if value.dtype == object else value.tolist()
    if isinstance(value, list):
        return list(map(_plain, value))
    return as_str(value) if isinstance(value, bytes) else value
