"""Streams lines or a table through an export."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import IO, Any

from tqdm import tqdm

from t5_export.artifacts import loading, references
from t5_export.bulk import answering, batches, inputs, journal, output_file, runners, tables, task, writers
from t5_export.bulk.answering import Answered
from t5_export.errors import InputError
from t5_export.runtime import versions
from t5_export.system import files
from t5_export.system.tally import Tally


@dataclasses.dataclass(frozen=True)
class PredictSettings:
    source: inputs.InputSettings
    task: task.TaskSettings
    output_file: str | None = None
    output_column: str | None = None
    resume: bool = False
    threads: int | None = None
    scheduler: str | None = None

    @property
    def writes_arrays(self) -> bool:
        return (self.output_file or "").endswith(".npz")


def predict(path: str, settings: PredictSettings) -> None:
    tally, output = Tally(), settings.output_file
    version, journal_path = loading.find_version(path), _journal_path(settings)
    _check_flags(settings)
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(inputs.open_source(settings.source, tally))
        output_file.check(output, settings.source.file, source.status, version)
        runner = stack.enter_context(runners.start(version, settings.threads, settings.scheduler))
        chosen = choose_task(runner, settings.task, settings.writes_arrays)
        if any(chosen.fixed.values()):
            answering.try_out(runner, chosen)
        rows, size = source.rows(chosen.second_input), answering.batch_size(runner, chosen)
        in_batches = batches.of_pipe(rows, size) if source.can_pause else batches.of_file(rows, size)
        answer = functools.partial(answering.answer, runner, chosen)
        stream = stack.enter_context(output_file.open_whole(output))
        if journal_path and output:
            job = _job(version, settings, chosen, size)
            record = stack.enter_context(journal.open_journal(journal_path, job, output, settings.resume))
            answers = record.around(answer, in_batches)
        else:
            answers = answer(in_batches)
        stack.callback(answers.close)  # type: ignore[attr-defined]
        hides_bar = True if source.is_terminal else None  # None asks stderr.
        bar = stack.enter_context(tqdm(unit=" rows", delay=2, leave=False, disable=hides_bar))
        _write(_counted(answers, tally, bar), stream, source.table, settings, tally)
    if journal_path:
        with contextlib.suppress(FileNotFoundError):
            os.remove(journal_path)
    tally.report()


def choose_task(
    runner: runners.Runner, settings: task.TaskSettings, writes_arrays: bool = False
) -> task.Task:
    chosen = task.choose(runner.signatures, settings)
    wants_only_text = not (settings.wants_details or settings.signature or writes_arrays or chosen.classifies)
    if runner.counts_only_in_generate and wants_only_text:
        return task.choose(runner.signatures, dataclasses.replace(settings, signature="generate"))
    return chosen


def _check_flags(settings: PredictSettings) -> None:
    if settings.source.is_table:
        tables.check_can_write(settings.output_file)
    elif settings.output_column is not None:
        raise InputError("--output_column is for tables.\nName the input's column with --column.")
    elif tables.kind_of(settings.output_file) == ".parquet":
        raise InputError("only a table is written as Parquet.\nName the input's column with --column.")


def _journal_path(settings: PredictSettings) -> str | None:
    source = settings.source.file
    can_read_again = source and os.path.exists(source) and not output_file.is_stream(source)
    path = output_file.beside(settings.output_file, "resume") if can_read_again else None
    if settings.resume and not path:
        raise InputError(
            "--resume needs an --input_file that exists and an --output_file in a directory that may be "
            "written, both on a local disk.\nName them, or leave out --resume."
        )
    return path


def _job(version: str, settings: PredictSettings, chosen: task.Task, size: int) -> dict[str, Any]:
    """All that decides the output, by the names that a refusal gives it."""
    source = settings.source
    assert source.file
    return {
        "the input": [versions.sha256(source.file, files), tables.kind_of(source.file)],
        "the export": references.fingerprint(version),
        "the options": [chosen.name, chosen.fixed, settings.task.wants_details],
        "the columns": [source.column, source.template, settings.output_column],
        "--encoding": source.encoding,
        "the batch size": size,
    }


def _counted(answers: Iterator[Answered], tally: Tally, bar: Any) -> Iterator[Answered]:
    for rows, reply in answers:
        answering.count(rows, reply, tally)
        yield rows, reply
        bar.update(len(rows))


def _write(
    answers: Iterator[Answered],
    stream: IO[bytes],
    table: tables.Table | None,
    settings: PredictSettings,
    tally: Tally,
) -> None:
    wants_details = settings.task.wants_details
    if settings.writes_arrays:
        writers.write_arrays(answers, stream)
    elif table is None:
        writers.write_lines(answers, stream, wants_details)
    else:
        kind = _output_kind(table, settings)
        writer = tables.writer(table, stream, kind, settings.output_column or "output", tally)
        writers.write_table(answers, stream, writer, wants_details)


def _output_kind(table: tables.Table, settings: PredictSettings) -> str:
    named = tables.kind_of(settings.output_file)
    if named:  # A .csv file may hold tabs, and then so does the .csv file that is made of it.
        return table.kind if named == tables.kind_of(settings.source.file) else named
    is_unreadable = table.kind == ".parquet" and not settings.output_file
    return ".jsonl" if settings.task.wants_details or is_unreadable else table.kind
