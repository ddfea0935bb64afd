"""Keeps a runner busy with a bounded number of calls, and gives the outcomes in the records' order."""

import collections
import contextlib
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from t5_export.artifacts import layout, loading
from t5_export.bulk import output_file, runners
from t5_export.bulk.operation import Operation, Outcome
from t5_export.bulk.records import Record
from t5_export.bulk.runners import Runner, RunnerSettings
from t5_export.errors import CheckFailed, InputError
from t5_export.runtime.api.errors import OptionError
from t5_export.system import streams
from t5_export.system.tally import Tally

Answered = tuple[list[Record], list[Outcome]]
_Item = TypeVar("_Item")

# Finished calls wait for an earlier one that has a long output. So many windows of them may.
_WINDOWS_HELD = 8
_CUT = "{count} of the inputs were longer than max_input_length, and were cut ({where})."
_UNKNOWN = (
    "{count} of the inputs had characters that the vocabulary lacks, which the model cannot see ({where})."
)
_LIMIT = "{count} of the outputs hit the length limit ({where}). --max_decode_length raises it."


def start_runner(version: str, settings: RunnerSettings) -> Runner:
    """For commands, which own stderr."""
    if settings.scheduler:
        from t5_export.bulk.cluster import ClusterRunner

        return ClusterRunner(version, settings)
    with loading.quietly() if layout.is_saved_model(version) else contextlib.nullcontext():
        return runners.in_background(lambda: runners.local(version, settings)).result()


def try_out(runner: Runner, operation: Operation) -> None:
    """Finds what every record would fail for, such as a bad option, before any input is waited for."""
    try:
        started = operation.start(runner, [Record(0, (), texts=("a", "a"))])
        (outcome,) = operation.outcomes(_result(runner, started))
    except OptionError as error:
        raise InputError(f"{error}.\nChange the options.") from error
    # Where each text may bring its own language tag, this one lacks it.
    if outcome.error and not (runner.policy and runner.policy.languages.is_tagged):
        raise InputError(f"no input could be answered.\nThe cause: {outcome.error}.")


def overlapped(
    runner: Runner, batches: Iterable[list[_Item]], start: Callable[[list[_Item]], Future[Any] | None]
) -> Generator[tuple[list[_Item], Any], None, None]:
    """Each batch with its result, in order. An empty batch asks for every result that is still due."""
    due: collections.deque[tuple[list[_Item], Future[Any] | None]] = collections.deque()

    def results(has_room: Callable[[int], bool]) -> Iterator[tuple[list[_Item], Any]]:
        while due:
            batch, oldest = due[0]
            unfinished = [future for _, future in due if future and not future.done()]
            if oldest is None or oldest.done():
                due.popleft()
                yield batch, oldest and oldest.result()
            elif has_room(len(unfinished)):
                return
            else:
                runner.wait(unfinished)

    def can_take_more(unfinished: int) -> bool:
        window = runner.window()
        return unfinished < window and len(due) < _WINDOWS_HELD * window

    try:
        for batch in batches:
            if batch:
                due.append((batch, start(batch)))
            yield from results(can_take_more if batch else lambda _: False)
        yield from results(lambda _: False)
    finally:
        for _, future in due:
            if future:
                future.cancel()


def _result(runner: Runner, future: Future[Any]) -> Any:
    runner.wait([future])
    return future.result()


def answer(
    runner: Runner, operation: Operation, batches: Iterable[list[Record]]
) -> Generator[Answered, None, None]:
    def start(records: list[Record]) -> Future[Any] | None:
        asked = [record for record in records if record.texts]
        return operation.start(runner, asked) if asked else None

    try:
        with contextlib.closing(overlapped(runner, batches, start)) as results:
            for records, result in results:
                found = iter(() if result is None else operation.outcomes(result))
                yield records, [next(found) if x.texts else Outcome(error=x.fault) for x in records]
    except OptionError as error:
        raise InputError(f"the model refused a batch of rows: {error}.\nMend the input.") from error


class Report:
    """Tells stderr how a run goes, and names each record that gets no answer."""

    def __init__(self, tally: Tally, about: str = "") -> None:
        self._tally, self._about = tally, about
        self.answers = self.failures = 0

    def following(self, answered: Iterable[Answered], total: int | None, has_bar: bool) -> Iterator[Answered]:
        with contextlib.ExitStack() as stack:
            bar = None
            if has_bar and sys.stderr.isatty():
                from tqdm import tqdm

                bar = stack.enter_context(tqdm(total=total, unit=" rows", delay=2, leave=False))
            for records, outcomes in answered:
                for record, outcome in zip(records, outcomes, strict=True):
                    if outcome.error and bar is not None:
                        bar.clear()
                    self._note(record.number, outcome)
                yield records, outcomes
                if bar is not None:
                    bar.update(len(records))

    def _note(self, number: int, outcome: Outcome) -> None:
        self.answers += outcome.outputs is not None
        if outcome.error:
            self.failures += 1
            streams.warn(f"{self._about}{self._tally.unit} {number} has no answer: {outcome.error}.")
        elif usage := outcome.usage:
            for finding, holds in (
                (_CUT, usage.was_cut),
                (_UNKNOWN, usage.has_unknown),
                (_LIMIT, usage.hit_limit),
            ):
                if holds:
                    self._tally.add(finding, number)


def require_an_answer(reports: Sequence[Report], output: str | None) -> None:
    """Called before the output takes its name, so that blanks never replace an earlier one."""
    has_failed = any(x.failures for x in reports) and not any(x.answers for x in reports)
    if has_failed and output and not output_file.is_stream(output):
        raise CheckFailed(f"no row could be answered, so {output} was not written.\nEach is named above.")


def refuse_failures(count: int, consequence: str) -> None:
    if count:
        raise CheckFailed(
            f"{count:,} of the rows could not be answered, {consequence}.\nEach is named above."
        )
