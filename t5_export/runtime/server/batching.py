"""A Service around a model that only runs whole batches, such as a SavedModel."""

import concurrent.futures
import contextlib
import dataclasses
import threading
import time
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np

from ..api.calls import Activity, Arrays, Listener
from ..api.errors import DeadlineExceeded
from ..api.options import Policy
from ..api.signatures import NO_SCORE, Signature
from ..interface import LoadedExport, check_request
from ..service import Reply, Service


@dataclasses.dataclass(eq=False)
class _Job:
    signature: str
    inputs: Arrays
    call: dict[str, Any]  # What else `answer` is given.
    rows: int
    group: Hashable | None  # Jobs of one group may share a batch; None runs alone.
    deadline: float | None
    reply: "concurrent.futures.Future[Reply]"

    def fail(self, error: Exception) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # It was cancelled.
            self.reply.set_exception(error)


class BatchingService(Service):
    """A batch is whatever came in while the last one ran, so a lone request never waits for company.

    Each request gets the reply that it would have had alone. A batch that has begun runs to its end, and
    listeners hear nothing, since the model gives no tokens.
    """

    def __init__(self, model: LoadedExport, max_rows: int, policy: Policy | None = None) -> None:
        self.signatures = model.signatures
        self.policy = policy
        self._max_rows = max_rows
        self._changed = threading.Condition()
        self._waiting: list[_Job] = []
        self._running: list[_Job] = []
        self._running_since = 0.0
        self._is_closed = False
        # Only the thread holds the model, which is therefore freed when the thread ends.
        self._worker = threading.Thread(target=self._work, args=(model,), name="batches", daemon=True)
        self._worker.start()

    def submit(
        self,
        signature: str,
        inputs: Mapping[str, Any],
        *,
        deadline: float | None = None,
        listener: Listener | None = None,
        options: Mapping[str, Any] | None = None,
        only: Collection[str] | None = None,
        row_errors: bool = False,
    ) -> "concurrent.futures.Future[Reply]":
        assert not row_errors, "a server's request fails as a whole"
        check_request(self.signatures, signature, inputs)
        specs = self.signatures[signature].inputs
        arrays = {
            name: np.asarray(value, object if specs[name].dtype == "string" else None)
            for name, value in inputs.items()
        }
        leading = {value.shape[:1] for value in arrays.values()}
        rows = sum(leading.pop()) if len(leading) == 1 else 0
        # Other requests would no longer share a batch, for the little that leaving out their outputs saves.
        call = {"options": options or {}, "only": only if signature == "serving_default" else None}
        group = None
        if rows and _can_merge(signature, self.signatures[signature]):
            group = (
                signature,
                repr(call),
                *(value.shape[1:] for _, value in sorted(arrays.items())),
            )
        job = _Job(signature, arrays, call, rows, group, deadline, concurrent.futures.Future())
        job.reply.add_done_callback(self._drop_finished)
        with self._changed:
            if self._is_closed:
                raise RuntimeError("the model has been closed")
            self._waiting.append(job)
            self._changed.notify()
        return job.reply

    def activity(self) -> Activity:
        with self._changed:
            return Activity(
                waiting_rows=sum(job.rows for job in self._waiting),
                slots_in_use=sum(job.rows for job in self._running),
                stalled_seconds=time.monotonic() - self._running_since if self._running else 0.0,
            )

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            left = [*self._waiting, *self._running]
            self._changed.notify()
        for job in left:
            job.reply.cancel()
        self._worker.join()

    def _drop_finished(self, reply: "concurrent.futures.Future[Reply]") -> None:
        if reply.cancelled():
            with self._changed:
                self._waiting = [job for job in self._waiting if job.reply is not reply]

    def _work(self, model: LoadedExport) -> None:
        while True:
            with self._changed:
                self._running = []
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                if self._is_closed:
                    return
                self._running, self._running_since = self._take_batch(), time.monotonic()
            self._answer(model, self._running)

    def _take_batch(self) -> list[_Job]:
        first, *others = self._waiting
        batch, room = [first], self._max_rows - first.rows
        for job in others:
            if first.group is not None and job.group == first.group and job.rows <= room:
                batch.append(job)
                room -= job.rows
        self._waiting = [job for job in others if job not in batch]
        return batch

    def _answer(self, model: LoadedExport, batch: list[_Job]) -> None:
        for job in batch:
            if job.deadline is not None and job.deadline <= time.monotonic():
                job.fail(DeadlineExceeded("the deadline passed while the request waited"))
        if not (batch := [job for job in batch if not job.reply.done()]):
            return
        try:
            replies = _run_together(model, batch)
        except Exception as error:
            if len(batch) == 1:
                batch[0].fail(error)
            else:
                # Halving finds the request at fault and still answers its batch-mates in batches.
                self._answer(model, batch[: len(batch) // 2])
                self._answer(model, batch[len(batch) // 2 :])
            return
        for job, reply in zip(batch, replies, strict=True):
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                job.reply.set_result(reply)


def _run_together(model: LoadedExport, batch: list[_Job]) -> list[Reply]:
    signature, call = batch[0].signature, batch[0].call
    if len(batch) == 1:
        return [model.answer(signature, batch[0].inputs, **call)]
    merged = {name: np.concatenate([job.inputs[name] for job in batch]) for name in batch[0].inputs}
    whole = model.answer(signature, merged, **call)
    ends = np.cumsum([job.rows for job in batch]).tolist()
    if any(value.shape[:1] != (ends[-1],) for value in whole.outputs.values()):
        raise ValueError(f"{signature} does not give one row for each row that it takes")

    def part(rows: slice) -> Reply:
        outputs = {name: value[rows] for name, value in whole.outputs.items()}
        is_padded = _has_empty_slots(signature, model.signatures[signature])
        return Reply(_without_empty_slots(outputs) if is_padded else outputs, whole.usage[rows])

    return [part(slice(end - job.rows, end)) for job, end in zip(batch, ends, strict=True)]


def _has_empty_slots(name: str, signature: Signature) -> bool:
    is_generate = name == "generate" and "options" in signature.inputs
    is_rank = name == "rank" and "choices" in signature.inputs
    return (is_generate or is_rank) and "scores" in signature.outputs


def _can_merge(name: str, signature: Signature) -> bool:
    """Not where an output is padded to the longest row, unless that padding can be told from data."""
    specs = (*signature.inputs.values(), *signature.outputs.values())
    if any(not spec.shape or spec.shape[0] is not None for spec in specs):
        return False
    is_padded = any(None in (spec.shape or ())[1:] for spec in signature.outputs.values())
    return not is_padded or _has_empty_slots(name, signature)


def _without_empty_slots(reply: Arrays) -> Arrays:
    """Drops the slots that are there only because a neighbour asked for more results."""
    width = max(1, int((reply["scores"] != NO_SCORE).sum(axis=1).max()))
    return {name: value[:, :width] if value.ndim == 2 else value for name, value in reply.items()}
