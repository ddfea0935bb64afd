"""The checkpoint's own answer: chooses the signature, and makes its calls."""

import dataclasses
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from t5_export.bulk.operation import Operation, Outcome
from t5_export.bulk.records import Record
from t5_export.bulk.runners import Call, Runner
from t5_export.errors import InputError
from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.options import ALIASES, CUTS, READING_OPTIONS, Policy, spaced_prefix
from t5_export.runtime.api.signatures import KEY, Signature
from t5_export.runtime.interface import to_rows, without_padding
from t5_export.runtime.service import Reply
from t5_export.tf_files.names import ROW_ERROR

_SECOND_INPUTS = ("targets", "choices")
_VECTORS_PER_BATCH = 32  # Few, for memory's sake.


@dataclasses.dataclass(frozen=True)
class PredictionSettings:
    signature: str | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    choices: tuple[str, ...] = ()
    prefix: str | None = None
    wants_details: bool = False
    keeps_arrays: bool = False  # The outputs stay NumPy's.
    wants_matrix: bool = False  # Only the output that has the same shape for every row.

    def prepare(self, runner: Runner) -> Operation:
        return Prediction(runner, self)


class Prediction(Operation):
    def __init__(self, runner: Runner, settings: PredictionSettings) -> None:
        policy = runner.policy
        self._name = settings.signature or _default_signature(runner, settings)
        signature = _checked_signature(runner.signatures, self._name, settings)
        self._choices, self._keeps_arrays = _joined(settings.choices), settings.keeps_arrays
        self.options, self.wants_details = settings.options, settings.wants_details
        self.prefix = _added_prefix(settings.prefix, policy)
        if not settings.choices:
            self.second_input = next((name for name in _SECOND_INPUTS if name in signature.inputs), None)
        self.labels = settings.choices or (
            policy.choices if policy and self._name == "serving_default" else ()
        )
        self.output_names = [name for name in signature.outputs if name != KEY]
        if settings.wants_matrix:
            self.output_names = [_matrix_output(self._name, signature, self.labels)]
        elif not (settings.wants_details or settings.keeps_arrays):
            self.output_names = _plain_outputs(self.output_names)
        gives_vectors = not {"outputs", "scores"} & signature.outputs.keys()
        self.rows_per_batch = _VECTORS_PER_BATCH if gives_vectors else runner.rows_per_call
        try:
            self.cuts = (policy or Policy()).options(self.options).truncate
        except OptionError as error:
            if policy:
                raise InputError(f"{error}.\nChange the options.") from error
        if policy:
            shows_all = settings.wants_details or settings.keeps_arrays
            refuse_idle_options(self.options, policy, shows_all)
        self.needs_trial = bool(self.options or settings.choices or (policy and policy.languages))
        self.identity = [self._name, dict(self.options), self._choices, self.prefix, self.output_names]

    def start(self, runner: Runner, records: Sequence[Record]) -> Future[Reply]:
        columns = {"inputs": [record.texts[0] for record in records]}
        if self._choices:
            columns["choices"] = [self._choices] * len(records)
        if self.second_input:
            columns[self.second_input] = [record.texts[1] for record in records]
        return runner.submit(Call(self._name, columns, self.options, tuple(self.output_names)))

    def outcomes(self, result: Reply) -> list[Outcome]:
        outputs = {name: column for name, column in result.outputs.items() if name in self.output_names}
        if self._keeps_arrays:
            rows = [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]
        else:
            rows = to_rows(outputs)
        if self.labels and self.wants_details:  # A SavedModel may not name them itself.
            rows = [row | {"labels": list(self.labels)} for row in rows]
        usage = result.usage or [None] * len(rows)
        return [
            Outcome(error=error) if error else Outcome(without_padding(row), usage=counts)
            for row, error, counts in zip(rows, result.errors, usage, strict=True)
        ]


def _default_signature(runner: Runner, settings: PredictionSettings) -> str:
    if settings.choices:
        return "rank"
    default = runner.signatures.get("serving_default")
    if default and "probabilities" in default.outputs:  # It was exported with choices, and keeps to them.
        return "serving_default"
    # Only `generate` tells of a SavedModel's output that it hit the length limit.
    is_better = settings.wants_details or settings.options or (runner.policy and not settings.keeps_arrays)
    return "generate" if is_better and "generate" in runner.signatures else "serving_default"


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
    writes = "outputs" in signatures[name].outputs and "choices" not in inputs
    if not writes and (unused := [option for option in settings.options if option not in READING_OPTIONS]):
        raise InputError(f"{name} takes no decoding options.\nLeave out {', '.join(unused)}.")
    if settings.choices and "choices" not in inputs:
        raise InputError(f"{name} takes no choices.\nLeave out --choice or --signature.")
    return signatures[name]


def refuse_idle_options(given: Mapping[str, Any], policy: Policy, shows_all: bool = False) -> None:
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
    """Asking for no more spares the model work, such as the log-probabilities of what it writes."""
    if "outputs" in names:
        return [name for name in names if name in ("outputs", "probabilities")]
    return ["scores"] if "scores" in names else [name for name in names if name != ROW_ERROR]


def _added_prefix(prefix: str | None, policy: Policy | None) -> str:
    own = policy.prefix if policy else ""
    if prefix is None or prefix.strip() == own.strip():
        return ""
    if own:
        raise InputError(
            f"this export puts {own!r} before every input, and --prefix cannot replace that.\n"
            "Leave out --prefix, or export again without one."
        )
    return spaced_prefix(prefix)


def _joined(choices: Sequence[str]) -> str:
    if not all(choices) or any("\t" in choice for choice in choices):
        raise InputError("a --choice is empty or holds a tab.\nGive each choice its own --choice=TEXT.")
    if len(set(choices)) < len(choices):
        raise InputError("a --choice is given twice, and would share its probability.\nGive each one once.")
    return "\t".join(choices)
