"""Runs exports on the same inputs, and scores each against references and against the first."""

import dataclasses
import re
import time
from collections.abc import Sequence

from tqdm import tqdm

from t5_export.artifacts import loading
from t5_export.bulk import answering, batches, inputs, metrics, runners
from t5_export.bulk.predict import choose_task
from t5_export.bulk.rows import Row
from t5_export.bulk.task import Task, TaskSettings
from t5_export.errors import InputError
from t5_export.system import files, streams, text_lines
from t5_export.system.tally import Tally, warn

_NO_REFERENCE = "{count} of the rows had an empty reference ({where})."
_NOT_A_CHOICE = "{count} of the references are none of the choices, so no answer can match them ({where})."
_UNSPACED_SCRIPTS = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


@dataclasses.dataclass(frozen=True)
class EvaluateSettings:
    source: inputs.InputSettings
    task: TaskSettings
    reference_files: Sequence[str] = ()
    reference_columns: Sequence[str] = ()
    metrics: Sequence[str] = ()  # By default accuracy for a classifier, and else BLEU and chrF.
    threads: int | None = None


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
    rows: int
    rows_per_second: float
    same_as_first: int  # How many outputs are the first export's, character for character.
    metrics: dict[str, Score]


def evaluate(paths: Sequence[str], settings: EvaluateSettings) -> list[Result]:
    versions = [loading.find_version(path) for path in paths]
    chosen = metrics.named(settings.metrics)
    rows, references = _examples(settings)
    results: list[Result] = []
    for version in versions:
        with runners.start(version, settings.threads, None) as runner:
            task = choose_task(runner, settings.task)
            if not task.gives_text:
                raise InputError(f"{version} does not generate text.\nEvaluate a model that does.")
            if not results:
                chosen = chosen or metrics.named(["accuracy"] if task.classifies else ["bleu", "chrf"])
                _check_script(list(chosen), references)
            answering.try_out(runner, task)
            streams.warn(f"Running {version} on {len(rows):,} rows ...")
            start = time.perf_counter()
            outputs = _outputs(runner, task, rows, version)
            speed = len(rows) / (time.perf_counter() - start)
        measured = {name: metric(outputs, references) for name, metric in chosen.items()}
        if not results:
            first_outputs, first = outputs, measured
        scores = {name: _score(found, first[name]) for name, found in measured.items()}
        same = sum(ours == theirs for ours, theirs in zip(outputs, first_outputs, strict=True))
        results.append(Result(version, files.tree_size(version), len(rows), speed, same, scores))
    return results


def _score(found: metrics.Measurement, first: metrics.Measurement) -> Score:
    if found is first:
        return Score(found.score, found.signature)
    interval = metrics.interval_of_difference(first, found)
    return Score(found.score, found.signature, found.score - first.score, interval)


def _outputs(runner: runners.Runner, task: Task, rows: list[Row], version: str) -> list[str]:
    outputs, tally = [], Tally()
    with tqdm(total=len(rows), unit=" rows", delay=2, leave=False, disable=None) as bar:
        in_batches = batches.of_file(iter(rows), answering.batch_size(runner, task))
        for batch, reply in answering.answer(runner, task, in_batches):
            answering.count(batch, reply, tally)
            outputs += [answering.best(row) for row in answering.details(reply)]
            bar.update(len(batch))
    tally.report(f"{version}: ")
    return outputs


def _examples(settings: EvaluateSettings) -> tuple[list[Row], metrics.References]:
    if bool(settings.reference_files) == bool(settings.reference_columns):
        raise InputError(
            "evaluate needs the right answers.\nGive either --reference_file or --reference_column."
        )
    if settings.reference_columns and not settings.source.is_table:
        raise InputError("--reference_column reads a table.\nName the input's column with --column too.")
    tally = Tally()
    with inputs.open_source(settings.source, tally) as source:
        rows = answering.asked_of(list(source.rows(None, settings.reference_columns, is_strict=True)))
    while not settings.source.is_table and rows and not rows[-1].texts[0].strip():
        rows.pop()
    if not rows:
        raise InputError("there is no input to evaluate on.\nName a file that has some with --input_file.")
    columns = [
        _reference_lines(path, len(rows), settings.source.encoding) for path in settings.reference_files
    ]
    references = list(zip(*columns, strict=True)) if columns else [tuple(row.texts[1:]) for row in rows]
    for row, texts in zip(rows, references, strict=True):
        if not any(map(str.strip, texts)):
            tally.add(_NO_REFERENCE, row.number)
        elif settings.task.choices and not set(map(str.strip, texts)) & set(settings.task.choices):
            tally.add(_NOT_A_CHOICE, row.number)
    tally.report()
    return rows, references


def _reference_lines(path: str, count: int, encoding: str | None) -> list[str]:
    with text_lines.open_bytes(path) as stream:
        lines = list(text_lines.Text(stream, path, encoding).lines())
    while len(lines) > count and not lines[-1].strip():
        lines.pop()
    if len(lines) != count:
        raise InputError(
            f"there are {count:,} inputs, and {path} has {len(lines):,} lines.\n"
            "Give one reference for each input, in the same order."
        )
    return lines


def _check_script(names: Sequence[str], references: metrics.References) -> None:
    """A metric that cannot see the words scores every export near zero, and so passes any gate."""
    letters = [letter for texts in references[:1000] for letter in texts[0] if letter.isalpha()]
    if "bleu" in names and 2 * len(_UNSPACED_SCRIPTS.findall("".join(letters))) > len(letters):
        warn("BLEU splits words at spaces, which these references lack. Go by --metric=chrf.")
    if any(name.startswith("rouge") for name in names) and 2 * sum(map(str.isascii, letters)) < len(letters):
        warn("ROUGE sees only the letters a to z, and these references have few. Go by --metric=chrf.")
