"""Runs exports on the same inputs, and scores each against references and against the first."""

import contextlib
import dataclasses
import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import IO, Any

from t5_export.artifacts import loading
from t5_export.bulk import answering, batches, input_file, metrics, output_file, references
from t5_export.bulk.inputs import Inputs, InputSettings
from t5_export.bulk.metrics import ClassScore
from t5_export.bulk.operation import Operation
from t5_export.bulk.outputs import Layout, OutputSettings
from t5_export.bulk.predict import OperationSettings
from t5_export.bulk.records import Record
from t5_export.bulk.runners import Runner, RunnerSettings
from t5_export.bulk.tables import base
from t5_export.errors import InputError
from t5_export.system import files, streams
from t5_export.system.tally import Tally

_ROWS_SCORED_AT_ONCE = 128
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
    runner: RunnerSettings = RunnerSettings()

    def __post_init__(self) -> None:
        if bool(self.reference_files) == bool(self.reference_columns):
            raise InputError(
                "evaluate needs the right answers.\nGive either --reference_file or --reference_column."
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
class Result:
    path: str
    bytes: int
    rows: int  # That were scored.
    rows_per_second: float
    same_as_first: int  # How many of their outputs are the first export's, character for character.
    metrics: dict[str, Score]
    classes: dict[str, ClassScore]  # With the metric f1.
    unanswered: int


def evaluate(paths: Sequence[str], settings: EvaluateSettings) -> list[Result]:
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
        self._answers: list[IO[str]] = []  # Of each export: for each record, its text and its new cells.
        self._layouts: list[Layout] = []
        self._reports: list[answering.Report] = []
        self._first: dict[str, metrics.Measurement] = {}

    def add(self, version: str) -> Result:
        with answering.start_runner(version, self._settings.runner) as runner:
            operation = self._settings.operation.prepare(runner)
            if not operation.gives_text:
                raise InputError(f"{version} does not generate text.\nEvaluate a model that does.")
            answering.try_out(runner, operation)  # Which also pays a first call's extra cost.
            self._open(operation)
            streams.warn(f"Running {version} on {self._survey.scored_rows:,} rows ...")
            tally, start = Tally(), time.perf_counter()
            report = answering.Report(tally, f"{version}: ")
            self._reports.append(report)
            asked = self._answer(runner, operation, report, tally)
            speed = asked / (time.perf_counter() - start)
            lost = set() if operation.labels else references.unwritable(runner, self._survey.characters)
        measured, same = self._measure(lost, tally)
        tally.report(f"{version}: ")
        self._first = self._first or measured
        scores = {name: _score(found, self._first[name]) for name, found in measured.items()}
        f1 = measured.get("f1")
        classes = (
            f1.metric.by_class(f1.groups.sum(axis=0)) if f1 and isinstance(f1.metric, metrics.F1) else {}
        )
        size = files.tree_size(version)
        return Result(version, size, self._survey.scored_rows, speed, same, scores, classes, report.failures)

    def _open(self, operation: Operation) -> None:
        """For each export, since one may have a prefix or choices of its own."""
        settings, (file, *reference_files) = self._settings, self._files
        inputs = Inputs(file, settings.input, operation, settings.reference_columns)
        self._examples = references.Examples(
            inputs, len(settings.reference_columns), reference_files, operation.labels
        )
        self._total = inputs.table.size
        rows = map(self._examples.references, self._examples.records(Tally()))
        survey = references.Survey(rows, operation.labels)
        if not survey.filled_rows:
            raise InputError(
                "there is no input with a reference.\nName a file that has some with --input_file."
            )
        if not self._first:
            self._survey = survey
            self._names = self._names or (["accuracy", "f1"] if survey.are_labels else ["bleu", "chrf"])
            self._metrics = {name: metrics.named(name, survey) for name in self._names}
        number = f"_{len(self._layouts) + 1}" if self._is_one_of_several else ""
        layout = Layout(inputs.table, operation, settings.output, settings.input.file, number)
        if self._stream and layout.kind == ".txt" and self._is_one_of_several:
            raise InputError("several exports' predictions need a column each.\nEnd --output_file in .tsv.")
        if self._stream and not layout.is_bare:
            base.check_are_new(layout.columns, inputs.table.names)
        self._layouts.append(layout)

    def _answer(self, runner: Runner, operation: Operation, report: answering.Report, tally: Tally) -> int:
        answers, asked = self._stack.enter_context(tempfile.TemporaryFile("w+")), 0  # noqa: SIM115
        self._answers.append(answers)
        in_batches = batches.of_file(self._examples.records(tally), operation.rows_per_batch)
        with contextlib.closing(answering.answer(runner, operation, in_batches)) as answered:
            for records, outcomes in report.following(answered, self._total, has_bar=True):
                asked += sum(bool(record.texts) for record in records)
                for outcome in outcomes:
                    print(json.dumps([outcome.best or "", self._layouts[-1].cells(outcome)]), file=answers)
        return asked

    def _measure(self, lost: set[str], tally: Tally) -> tuple[dict[str, metrics.Measurement], int]:
        """Of the latest export, with the number of outputs that it shares with the first."""
        measured = {name: metrics.Measurement(metric) for name, metric in self._metrics.items()}
        commonest = " ".join([x for x, _ in self._survey.characters.most_common() if x in lost][:8])
        unwritable, same = _UNWRITABLE % commonest.replace("{", "{{").replace("}", "}}"), 0
        for batch in self._replayed():
            outputs, wanted = [], []
            for record, answers in batch:
                own = self._examples.references(record)
                is_scored = self._survey.scores(own)
                if own and not any(own):
                    tally.add(_EMPTY_REFERENCE if is_scored else _NO_LABEL, record.number)
                if not is_scored:
                    continue
                outputs.append(references.composed(answers[-1][0]))
                wanted.append(own)
                same += answers[-1][0] == answers[0][0]
                if not lost.isdisjoint("".join(own)):
                    tally.add(unwritable, record.number)
            for measurement in measured.values() if outputs else ():
                measurement.add(outputs, wanted)
        return measured, same

    def _replayed(self) -> Iterator[list[tuple[Record, list[Any]]]]:
        """The records in batches, each with the answers of the exports so far."""
        for answers in self._answers:
            answers.seek(0)
        for batch in batches.of_file(self._examples.records(Tally()), _ROWS_SCORED_AT_ONCE):
            yield [
                (record, [json.loads(answers.readline()) for answers in self._answers]) for record in batch
            ]

    def save(self) -> None:
        if not self._stream:
            return
        answering.require_an_answer(self._reports, self._settings.output.file)
        columns, tally = [name for layout in self._layouts for name in layout.columns], Tally()
        with self._layouts[-1].writer(self._stream, tally, columns) as writer:
            for batch in self._replayed():
                added = [[cell for _, cells in answers for cell in cells] for _, answers in batch]
                writer.write([record for record, _ in batch], added)
        tally.report()


def _score(found: metrics.Measurement, first: metrics.Measurement) -> Score:
    if found is first:
        return Score(found.score, found.metric.signature)
    interval = metrics.interval_of_difference(first, found)
    return Score(found.score, found.metric.signature, found.score - first.score, interval)
