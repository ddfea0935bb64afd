"""Runs exports on the same inputs, and scores each against references, or else against the first."""

import array
import contextlib
import dataclasses
import json
import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from t5_export.artifacts import loading
from t5_export.bulk import answering, input_file, metrics, output_file, references
from t5_export.bulk.inputs import Inputs, InputSettings
from t5_export.bulk.metrics import ClassScore
from t5_export.bulk.operations import Operation, OperationSettings, confidence
from t5_export.bulk.outputs import Layout, OutputSettings
from t5_export.bulk.tables import base
from t5_export.bulk.tables.base import Record
from t5_export.errors import InputError
from t5_export.runtime.api.calls import Placement
from t5_export.runtime.api.model import Model
from t5_export.system import files, streams
from t5_export.system.tally import Tally

_ROWS_SCORED_AT_ONCE = 128
_PERCENTS = (50, 80, 90, 100)
_EMPTY_REFERENCE = "{count} of the rows had an empty reference, which only an empty answer matches ({where})."
_NO_LABEL = "{count} of the rows had no label, and are left out of the scores ({where})."
_UNWRITABLE = "{count} of the references hold characters that the model cannot write, such as %s ({where})."


@dataclasses.dataclass(frozen=True)
class EvaluateSettings:
    input: InputSettings
    operation: OperationSettings
    reference_files: Sequence[str] = ()
    reference_columns: Sequence[str] = ()
    metrics: Sequence[str] = ()  # By default accuracy and F1 for labels, and else BLEU and chrF.
    output: OutputSettings = OutputSettings()  # Where the predictions are saved, if it has a file.
    placement: Placement = Placement()

    @property
    def has_references(self) -> bool:
        return bool(self.reference_files or self.reference_columns)

    def __post_init__(self) -> None:
        if self.reference_files and self.reference_columns:
            raise InputError(
                "the references are named twice.\nGive either --reference_file or --reference_column."
            )
        if self.reference_columns and not self.input.is_table:
            raise InputError("--reference_column reads a table.\nName the input's column with --column too.")
        if self.output.writes_arrays or (not self.output.file and self.output != OutputSettings()):
            raise InputError("predictions are saved as lines or a table.\nName one with --output_file.")
        self.output.check_suffix(self.input)


@dataclasses.dataclass(frozen=True)
class Score:
    score: float
    signature: str
    difference: float | None = None  # From the first export's.
    interval: tuple[float, float] | None = None  # Of that difference.


@dataclasses.dataclass(frozen=True)
class ConfidentRows:
    percent: int
    threshold: float  # The least confidence among them.
    rows: int  # All that reach it, so more than `percent` where several tie.
    metrics: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Of one export."""

    path: str
    bytes: int
    rows: int  # That were scored.
    rows_per_second: float
    same_as_first: int  # How many of their outputs are the first export's, character for character.
    metrics: dict[str, Score]
    classes: dict[str, ClassScore]  # With the metric f1.
    unanswered: int
    by_confidence: list[ConfidentRows]  # If that was asked for.


class _Answer(NamedTuple):
    text: str
    confidence: float  # 0 for a row without an answer.
    cells: Sequence[Any]


def evaluate(paths: Sequence[str], settings: EvaluateSettings) -> list[Evaluation]:
    if not settings.has_references and len(paths) < 2:
        raise InputError(
            "evaluate needs the right answers, or a second export to compare with the first.\n"
            "Give --reference_file or --reference_column, or name several exports."
        )
    versions, names = [loading.find_version(path) for path in paths], metrics.spelled(settings.metrics)
    with contextlib.ExitStack() as stack:
        comparison = _Comparison(settings, names, versions, stack)
        results = [comparison.add(version) for version in versions]
        comparison.save()
    return results


class _Comparison:
    """Each export's answers go to a temporary file, so memory does not grow with the rows."""

    def __init__(
        self, settings: EvaluateSettings, names: list[str], versions: list[str], stack: contextlib.ExitStack
    ) -> None:
        self._settings, self._names, self._stack = settings, names, stack
        self._is_one_of_several = len(versions) > 1
        paths, output = [settings.input.file, *settings.reference_files], settings.output.file
        self._files = [stack.enter_context(input_file.open_input(x, settings.input.encoding)) for x in paths]
        for file in self._files:
            for version in versions if output else ():
                output_file.check(output, file.path, file.status, version)
            file.make_local()
        self._stream = stack.enter_context(output_file.open_whole(output)) if output else None
        self._answers: list[IO[str]] = []  # Of each export: a line for each record.
        self._layouts: list[Layout] = []
        self._reports: list[answering.Report] = []
        self._first: dict[str, metrics.Measurement] = {}

    def add(self, version: str) -> Evaluation:
        with answering.opened(version, self._settings.placement) as (model, pace):
            operation = self._settings.operation.prepare(model, pace)
            if not operation.gives_text:
                raise InputError(f"{version} does not generate text.\nEvaluate a model that does.")
            answering.try_out(model, operation)  # Which also pays a first call's extra cost.
            self._open(operation)
            streams.warn(f"Running {version} ...")
            tally, start = Tally(), time.perf_counter()
            report = answering.Report(tally, f"{version}: ")
            self._reports.append(report)
            speed = self._answer(model, operation, report, tally) / (time.perf_counter() - start)
            if not self._settings.has_references and not self._first:
                self._look_over((self._references(*row) for x in self._replayed() for row in x), operation)
            characters = self._survey.characters
            lost = set() if operation.labels else references.unwritable(model, characters, pace.rows)
        cuts = self._cuts() if operation.wants_confidence else []
        measured, same = self._measure(lost, [threshold for _, threshold, _ in cuts], tally)
        tally.report(f"{version}: ")
        self._first = self._first or measured
        scores = {name: _score(found, self._first[name]) for name, found in measured.items()}
        f1 = measured.get("f1")
        classes = (
            f1.metric.by_class(f1.groups.sum(axis=0)) if f1 and isinstance(f1.metric, metrics.F1) else {}
        )
        confident = [
            ConfidentRows(*cut, {name: found.score_of(place) for name, found in measured.items()})
            for place, cut in enumerate(cuts)
        ]
        size, rows = files.tree_size(version), self._survey.scored_rows
        return Evaluation(version, size, rows, speed, same, scores, classes, report.failures, confident)

    def _open(self, operation: Operation) -> None:
        """For each export, since one may have a prefix or choices of its own."""
        settings, (file, *reference_files) = self._settings, self._files
        inputs = Inputs(file, settings.input, operation, settings.reference_columns)
        self._examples = references.Examples(
            inputs, len(settings.reference_columns), reference_files, operation.labels
        )
        self._total = inputs.table.size
        if settings.has_references:
            self._look_over(map(self._examples.references, self._examples.records(Tally())), operation)
        number = f"_{len(self._layouts) + 1}" if self._is_one_of_several else ""
        layout = Layout(inputs.table, operation, settings.output, settings.input.file, number)
        if self._stream and layout.kind == ".txt" and self._is_one_of_several:
            raise InputError("several exports' predictions need a column each.\nEnd --output_file in .tsv.")
        if self._stream and not layout.is_bare:
            base.check_are_new(layout.columns, inputs.table.names)
        self._layouts.append(layout)

    def _look_over(self, rows: Iterator[Sequence[str]], operation: Operation) -> None:
        """The first export's references choose the metrics."""
        survey = references.Survey(rows, operation.labels)
        if not survey.filled_rows:
            wanted = "a reference" if self._settings.has_references else "an answer from the first export"
            raise InputError(
                f"there is no input with {wanted}.\nName a file that has some with --input_file."
            )
        if not self._first:
            self._survey = survey
            self._names = self._names or (["accuracy", "f1"] if survey.are_labels else ["bleu", "chrf"])
            self._metrics = {name: metrics.named(name, survey) for name in self._names}

    def _answer(self, model: Model, operation: Operation, report: answering.Report, tally: Tally) -> int:
        answers, asked = self._stack.enter_context(tempfile.TemporaryFile("w+")), 0  # noqa: SIM115
        self._answers.append(answers)
        with contextlib.closing(
            answering.answer(model, operation, self._examples.records(tally))
        ) as answered:
            for records, results in report.following(answered, self._total, has_bar=True):
                asked += sum(bool(record.texts) for record in records)
                for result in results:
                    answer = _Answer("", 0.0, self._layouts[-1].cells(result))
                    if result and not result.error:
                        sureness = confidence(result) if operation.wants_confidence else 0.0
                        answer = _Answer(operation.best(result), sureness, answer.cells)
                    print(json.dumps(answer), file=answers)
        return asked

    def _references(self, record: Record, answers: Sequence[_Answer]) -> Sequence[str]:
        if self._settings.has_references:
            return self._examples.references(record)
        return [references.composed(answers[0].text.strip())] if record.texts or record.fault else ()

    def _cuts(self) -> list[tuple[int, float, int]]:
        """Of the latest export: each percentage, the confidence that so many rows reach, and how many do."""
        rows = (
            row for batch in self._replayed() for row in batch if self._survey.scores(self._references(*row))
        )
        ordered = np.sort(array.array("d", (answers[-1].confidence for _, answers in rows)))
        thresholds = {x: float(ordered[-math.ceil(len(ordered) * x / 100)]) for x in _PERCENTS}
        return [(percent, least, int(np.sum(ordered >= least))) for percent, least in thresholds.items()]

    def _measure(
        self, lost: set[str], thresholds: Sequence[float], tally: Tally
    ) -> tuple[dict[str, metrics.Measurement], int]:
        """Of the latest export, with the number of outputs that it shares with the first."""
        measured = {name: metrics.Measurement(metric) for name, metric in self._metrics.items()}
        commonest = " ".join([x for x, _ in self._survey.characters.most_common() if x in lost][:8])
        unwritable, same = _UNWRITABLE % commonest.replace("{", "{{").replace("}", "}}"), 0
        for batch in self._replayed():
            outputs, wanted, confidences = [], [], []
            for record, answers in batch:
                own = self._references(record, answers)
                is_scored = self._survey.scores(own)
                if own and not any(own):
                    tally.add(_EMPTY_REFERENCE if is_scored else _NO_LABEL, record.number)
                if not is_scored:
                    continue
                outputs.append(references.composed(answers[-1].text))
                wanted.append(own)
                confidences.append(answers[-1].confidence)
                same += answers[-1].text == answers[0].text
                if not lost.isdisjoint("".join(own)):
                    tally.add(unwritable, record.number)
            for measurement in measured.values() if outputs else ():
                measurement.add(outputs, wanted, np.less_equal.outer(thresholds, confidences))
        return measured, same

    def _replayed(self) -> Iterator[list[tuple[Record, list[_Answer]]]]:
        """The records in batches, each with the answers of the exports so far."""
        for answers in self._answers:
            answers.seek(0)
        for batch in answering.batches_of(self._examples.records(Tally()), _ROWS_SCORED_AT_ONCE):
            yield [(record, [_Answer(*json.loads(x.readline())) for x in self._answers]) for record in batch]

    def save(self) -> None:
        if not self._stream:
            return
        answering.require_an_answer(self._reports, self._settings.output.file)
        columns, tally = [name for layout in self._layouts for name in layout.columns], Tally()
        with self._layouts[-1].writer(self._stream, tally, columns) as writer:
            for batch in self._replayed():
                added = [[cell for answer in answers for cell in answer.cells] for _, answers in batch]
                writer.write([record for record, _ in batch], added)
        tally.report()


def _score(found: metrics.Measurement, first: metrics.Measurement) -> Score:
    if found is first:
        return Score(found.score, found.metric.signature)
    interval = metrics.interval_of_difference(first, found)
    return Score(found.score, found.metric.signature, found.score - first.score, interval)
