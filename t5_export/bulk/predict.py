"""Streams lines, a table or a document through an export: for `predict`, `translate` and `summarize`."""

import contextlib
import dataclasses
import os
from typing import Any

from t5_export.artifacts import loading, references
from t5_export.bulk import answering, input_file, journal, output_file, tables
from t5_export.bulk.inputs import Inputs, InputSettings
from t5_export.bulk.operations import Operation, OperationSettings
from t5_export.bulk.outputs import Layout, OutputSettings
from t5_export.bulk.review import Review
from t5_export.errors import InputError
from t5_export.runtime.api.calls import Placement
from t5_export.system.tally import Tally


@dataclasses.dataclass(frozen=True)
class PredictSettings:
    input: InputSettings
    operation: OperationSettings
    output: OutputSettings = OutputSettings()
    placement: Placement = Placement()
    scheduler: str | None = None
    resume: bool = False
    review_file: str | None = None

    def __post_init__(self) -> None:
        self.output.check_suffix(self.input)
        if self.input.document and self.output.writes_arrays:
            raise InputError(f"the answer is text, and {self.output.file} is for numbers.\nEnd it in .txt.")


def predict(path: str, settings: PredictSettings) -> None:
    tally, output = Tally(), settings.output.file
    version, journal_path = loading.find_version(path), _journal_path(settings)
    report, review = answering.Report(tally), Review(settings.review_file)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(input_file.open_input(settings.input.file, settings.input.encoding))
        output_file.check(output, settings.input.file, file.status, version)
        if settings.review_file:
            output_file.check(
                settings.review_file, settings.input.file, file.status, version, "--review_file"
            )
        stack.enter_context(review.listing())
        model, pace = stack.enter_context(answering.opened(version, settings.placement, settings.scheduler))
        operation = settings.operation.prepare(model, pace)
        if operation.needs_trial:
            answering.try_out(model, operation)
        if output and (tables.kind_of(output) or not output_file.is_stream(output)):
            file.make_local()  # Nobody sees the first answer before the last, so a pipe can be checked too.
        inputs = Inputs(file, settings.input, operation)
        layout = Layout(inputs.table, operation, settings.output, settings.input.file)
        stream = stack.enter_context(output_file.open_whole(output))
        if journal_path and output:
            model = stack.enter_context(
                journal.open_journal(
                    journal_path,
                    model,
                    job(version, settings, operation, model.dtype),
                    output,
                    settings.resume,
                )
            )
        answered = answering.answer(model, operation, inputs.records(tally), file.can_pause)
        stack.callback(answered.close)
        unit = inputs.table.unit
        reviewed = review.following(answered, unit, file.name if unit == "document" else "")
        layout.write(report.following(reviewed, inputs.table.size, not file.is_terminal), stream, tally)
        answering.require_an_answer([report], output)
    if journal_path:
        with contextlib.suppress(FileNotFoundError):
            os.remove(journal_path)
    tally.report()
    review.report()
    answering.refuse_failures(report.failures, "and their answers are empty")


def _journal_path(settings: PredictSettings) -> str | None:
    path = output_file.beside(settings.output.file, "resume")
    if settings.resume and not path:
        raise InputError(
            "--resume needs an --output_file on a local disk, in a directory that may be written.\n"
            "Name one, or leave out --resume."
        )
    return path


def job(version: str, settings: PredictSettings, operation: Operation, dtype: str) -> dict[str, Any]:
    """What a resumed run must share with the interrupted one, by the names that a refusal gives it."""
    return {
        "the export": references.fingerprint(version),
        "the options": operation.identity,
        "the columns": [settings.input.column, settings.input.template],
        "--dtype": dtype,
    }
