"""Opens a model, sends it the records in batches, and gives their results in order."""

import concurrent.futures
import contextlib
import itertools
import queue
import sys
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future

from t5_export.artifacts import layout, loading, manifest
from t5_export.bulk import output_file
from t5_export.bulk.operations import Operation
from t5_export.bulk.pacing import Pace, in_background
from t5_export.bulk.tables.base import Record
from t5_export.errors import CheckFailed, InputError
from t5_export.runtime.api.calls import Placement, Result
from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.limits import INPUT_MASKED
from t5_export.runtime.api.model import Model
from t5_export.system import streams
from t5_export.system.tally import Tally

Answered = tuple[list[Record], list[Result | None]]  # A blank record has no result.

_MAX_CHARACTERS = 2**22
_PAUSE_SECONDS = 0.01
_MAX_WAIT_SECONDS = 0.2
_CUT = "{count} of the inputs were longer than max_input_length, and were cut ({where})."
_UNKNOWN = (
    "{count} of the inputs had characters that the vocabulary lacks, which the model cannot see ({where})."
)
_LIMIT = "{count} of the outputs hit the length limit ({where}). --max_decode_length raises it."


@contextlib.contextmanager
def opened(version: str, placement: Placement, scheduler: str | None = None) -> Iterator[tuple[Model, Pace]]:
    """In this process, or on the workers of a Dask scheduler."""
    manifest.read(version)  # Refuses a format from the future.
    model: Model
    if scheduler:
        from t5_export.bulk.cluster import Cluster

        model = cluster = Cluster(version, placement, scheduler)
    else:
        with loading.quietly() if layout.is_saved_model(version) else contextlib.nullcontext():
            model = in_background(lambda: loading.open(version, placement)).result()
    window = cluster.window if scheduler else lambda: 4 if placement.device == "cpu" else 16
    patience = None
    try:
        # A SavedModel sorts a call's rows by length, so a large one wastes less.
        yield model, Pace(256 if model.gives_tokens else 512, window)
    except KeyboardInterrupt:
        patience = 0.2  # One step of a large model can take longer than anyone wants to wait now.
        raise
    finally:
        concurrent.futures.wait([in_background(model.close)], patience)


def try_out(model: Model, operation: Operation) -> None:
    """Finds what every record would fail for, such as a bad option, before any input is waited for."""
    try:
        (result,) = operation.start_trial(model, [(model.policy.example()[0], "a")]).result()
    except OptionError as error:
        raise InputError(f"{error}.\nChange the options.") from error
    # Where each text may bring its own language tag, this one lacks it. Or the vocabulary lacks its letters.
    if result.error and INPUT_MASKED not in result.error and not model.policy.languages.is_tagged:
        raise InputError(f"no input could be answered.\nThe cause: {result.error}.")


def answer(
    model: Model, operation: Operation, records: Iterator[Record], can_pause: bool = False
) -> Generator[Answered, None, None]:
    """`can_pause` is for a pipe, whose writer may be waiting for its answers."""

    def start(batch: list[Record]) -> Future[list[Result]] | None:
        texts = [record.texts for record in batch if record.texts]
        return operation.start(model, texts) if texts else None

    batches = (_batches_of_pipe if can_pause else batches_of)(records, operation.pace.rows)
    try:
        with contextlib.closing(operation.pace.overlapped(batches, start)) as answered:
            for batch, results in answered:
                found = map(operation.checked, results or ())
                yield batch, [next(found) if x.texts else _unasked(x) for x in batch]
    except OptionError as error:
        raise InputError(f"the model refused a batch of rows: {error}.\nMend the input.") from error


def _unasked(record: Record) -> Result | None:
    return Result(error=record.fault) if record.fault else None


def batches_of(rows: Iterator[Record], size: int) -> Iterator[list[Record]]:
    """The same rows always give the same batches, which --resume relies on."""
    while batch := _take(rows, size):
        yield batch


def _batches_of_pipe(rows: Iterator[Record], size: int) -> Iterator[list[Record]]:
    """An empty batch says that the writer has paused, and may be waiting for its answers."""
    arrivals = _Arrivals(rows, size)
    while not arrivals.has_ended:
        if batch := _take(arrivals.until_pause(), size):
            yield batch
        if arrivals.has_paused:
            yield []
    if arrivals.error:
        yield []
        raise arrivals.error


def _take(rows: Iterator[Record], size: int) -> list[Record]:
    batch, characters = [], 0
    for row in itertools.islice(rows, size):
        batch.append(row)
        characters += sum(map(len, row.texts))
        if characters > _MAX_CHARACTERS:
            break
    return batch


class _Arrivals:
    """Reads ahead on a thread, since only then can a wait for the next row be given up."""

    def __init__(self, rows: Iterator[Record], size: int) -> None:
        self.has_ended = self.has_paused = False
        self.error: BaseException | None = None
        self._queue: queue.Queue[Record | None] = queue.Queue(size)
        threading.Thread(target=self._read, args=(rows,), daemon=True).start()

    def _read(self, rows: Iterator[Record]) -> None:
        try:
            for row in rows:
                self._queue.put(row)
        except BaseException as error:
            self.error = error
        self._queue.put(None)

    def until_pause(self) -> Iterator[Record]:
        try:
            row = self._queue.get(timeout=None if self.has_paused else _PAUSE_SECONDS)
            self.has_paused = False
            deadline = time.monotonic() + _MAX_WAIT_SECONDS
            while row is not None:
                yield row
                row = self._queue.get(timeout=_PAUSE_SECONDS if time.monotonic() < deadline else 0)
            self.has_ended = True
        except queue.Empty:
            self.has_paused = True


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
            for records, results in answered:
                for record, result in zip(records, results, strict=True):
                    if result and result.error and bar is not None:
                        bar.clear()
                    if result:
                        self._note(record.number, result)
                yield records, results
                if bar is not None:
                    bar.update(len(records))

    def _note(self, number: int, result: Result) -> None:
        if result.error:
            self.failures += 1
            streams.warn(f"{self._about}{self._tally.unit} {number} has no answer: {result.error}.")
            return
        self.answers += 1
        losses = {_CUT: result.truncated, _UNKNOWN: result.unknown_tokens, _LIMIT: not result.finished}
        for finding in filter(losses.get, losses):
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
