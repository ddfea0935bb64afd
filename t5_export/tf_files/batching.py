"""Shares batches among calls, for a model that only runs whole ones."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any

from t5_export.runtime.api.calls import Activity, Call, Result, Row
from t5_export.runtime.api.errors import CLOSED, DeadlineExceeded, OptionError, RowError, by_halves

# Takes a plan, its rows, and whether it may stop at a row that is at fault. It then leaves the rest None.
Run = Callable[[Any, Sequence[Row], bool], Sequence[Result | None]]


class _Pending:
    """A call, in parts that each fit a batch. Rows of like length go together, the longest first."""

    def __init__(self, call: Call, plans: Sequence[Hashable], most: int) -> None:
        self.call, self.results, self.left = call, [Result()] * len(plans), len(plans)
        self.future: Future[list[Result]] = Future()
        groups = collections.defaultdict(list)
        for number in sorted(range(len(plans)), key=lambda number: -len(call.rows[number].text)):
            groups[plans[number]].append(number)
        self.parts = collections.deque(
            (plan, sorted(numbers[start : start + most]))
            for plan, numbers in groups.items()
            for start in range(0, len(numbers), most)
        )

    def take(self, number: int, result: Result) -> None:
        if result.error and not self.call.row_errors:
            self.fail(RowError(result.error, number))
        self.results[number], self.left = result, self.left - 1
        if not self.left:
            with contextlib.suppress(InvalidStateError):  # It has failed, or was cancelled.
                self.future.set_result(self.results)

    def fail(self, error: Exception) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)


_Batch = list[tuple[_Pending, int]]  # Each row's call, and its number there.


class Batcher:
    """A batch is whatever came in while the last one ran, so a lone call never waits for company.

    Calls take turns, a batch at a time. A batch that has begun runs to its end. The thread lives only
    while it has work, and only it holds `run`, so an idle model is freed as soon as it is dropped.
    """

    def __init__(self, batch_rows: int) -> None:
        self._batch_rows = batch_rows
        self._lock = threading.Lock()
        self._waiting: list[_Pending] = []
        self._running: _Batch = []
        self._running_since = 0.0
        self._thread: threading.Thread | None = None
        self._is_closed = False

    def submit(self, call: Call, plans: Sequence[Hashable], run: Run) -> Future[list[Result]]:
        """Rows with equal plans may share a batch. Every call brings the same `run`."""
        pending = _Pending(call, plans, self._batch_rows)
        with self._lock:
            if self._is_closed:
                raise RuntimeError(CLOSED)
            self._waiting = [x for x in (*self._waiting, pending) if x.parts and not x.future.done()]
            if self._waiting and not self._thread:
                thread = threading.Thread(target=self._work, args=(run,), name="t5 batches")
                thread.start()
                self._thread = thread  # Had it failed to start, later calls would wait for it in vain.
        if not plans:
            pending.future.set_result([])
        return pending.future

    def activity(self) -> Activity:
        with self._lock:
            waiting = sum(len(rows) for x in self._waiting if not x.future.done() for _, rows in x.parts)
            seconds = time.monotonic() - self._running_since if self._running else 0.0
            return Activity(waiting, len(self._running), seconds)

    def close(self, interrupt: Callable[[], None]) -> None:
        """`interrupt` ends the batch that is running."""
        with self._lock:
            self._is_closed, thread = True, self._thread
            left = [*self._waiting, *(pending for pending, _ in self._running)]
        for pending in left:
            pending.future.cancel()
        interrupt()
        if thread and thread is not threading.current_thread():
            thread.join()

    def _work(self, run: Run) -> None:
        while True:
            with self._lock:
                self._waiting = [x for x in self._waiting if x.parts and not x.future.done()]
                if not self._waiting:
                    self._running, self._thread = [], None
                    return
                plan = self._waiting[0].parts[0][0]
                self._running = batch = self._next_batch(plan)
                self._running_since = time.monotonic()
            _answer(run, plan, batch)

    def _next_batch(self, plan: Hashable) -> _Batch:
        batch: _Batch = []
        served, size = {}, 0
        for pending in self._waiting:
            own_plan, numbers = pending.parts[0]
            own_size = sum(_size(pending.call.rows[number]) for number in numbers)
            if own_plan == plan and (not batch or size + own_size <= self._batch_rows):
                batch += [(pending, number) for number in numbers]
                served[pending], size = pending.parts.popleft(), size + own_size
        self._waiting.sort(key=served.__contains__)
        return batch


def _answer(run: Run, plan: Hashable, batch: _Batch) -> None:
    def attempt(some: _Batch) -> _Batch:
        """Returns the rows that are still to be answered."""
        for pending in {pending for pending, _ in some}:
            if pending.call.deadline is not None and pending.call.deadline <= time.monotonic():
                pending.fail(DeadlineExceeded("the deadline passed while the request waited"))
        some = [(pending, number) for pending, number in some if not pending.future.done()]
        rows = [pending.call.rows[number] for pending, number in some]
        results = run(plan, rows, not any(x.call.row_errors for x, _ in some)) if some else []
        for (pending, number), result in zip(some, results, strict=True):
            if result:
                pending.take(number, result)
        return [entry for entry, result in zip(some, results, strict=True) if not result]

    for some, found in by_halves(attempt, batch, Exception):
        pending, number = some[0]
        if isinstance(found, OptionError):
            pending.take(number, Result(error=str(found)))
        elif isinstance(found, Exception):
            pending.fail(found)
        elif found:
            _answer(run, plan, found)


def _size(row: Row) -> int:
    return max((sum(tensor.shape[:1]) for tensor in row.tensors.values()), default=1) if row.tensors else 1
