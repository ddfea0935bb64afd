"""Runs concurrent requests as one batch, and gives each the reply that it would have had alone."""

import asyncio
import dataclasses
from collections.abc import Hashable

import numpy as np

from ..interface import Arrays, LoadedExport, Signature
from ..options import NO_SCORE


@dataclasses.dataclass(eq=False)
class _Job:
    signature: str
    inputs: Arrays
    rows: int
    group: Hashable | None  # Jobs of one group may share a batch; None runs alone.
    reply: asyncio.Future[Arrays]


class Batcher:
    """A batch is whatever came in while the last one ran, so a lone request never waits for company."""

    def __init__(self, model: LoadedExport, max_rows: int) -> None:
        self._model = model
        self._max_rows = max_rows
        self._waiting: list[_Job] = []
        self._worker: asyncio.Task[None] | None = None

    async def run(self, signature: str, inputs: Arrays) -> Arrays:
        leading = {value.shape[:1] for value in inputs.values()}
        rows = sum(leading.pop()) if len(leading) == 1 else 0
        group = None
        if rows and _can_merge(signature, self._model.signatures[signature]):
            group = (signature, *(value.shape[1:] for _, value in sorted(inputs.items())))
        job = _Job(signature, inputs, rows, group, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            return await job.reply
        finally:
            if job in self._waiting:  # Its client has gone.
                self._waiting.remove(job)

    async def _work(self) -> None:
        while self._waiting:
            await self._answer(self._take_batch())

    def _take_batch(self) -> list[_Job]:
        first, *others = self._waiting
        batch, room = [first], self._max_rows - first.rows
        for job in others:
            if first.group is not None and job.group == first.group and job.rows <= room:
                batch.append(job)
                room -= job.rows
        self._waiting = [job for job in others if job not in batch]
        return batch

    async def _answer(self, batch: list[_Job]) -> None:
        try:
            replies = await asyncio.to_thread(self._run_together, batch)
        except Exception as error:
            if len(batch) > 1:
                # Halving finds the request at fault and still answers its batch-mates in batches.
                await self._answer(batch[: len(batch) // 2])
                await self._answer(batch[len(batch) // 2 :])
            elif not batch[0].reply.done():
                batch[0].reply.set_exception(error)
            return
        for job, reply in zip(batch, replies, strict=True):
            if not job.reply.done():
                job.reply.set_result(reply)

    def _run_together(self, batch: list[_Job]) -> list[Arrays]:
        signature = batch[0].signature
        if len(batch) == 1:
            return [self._model.run(signature, batch[0].inputs)]
        merged = {name: np.concatenate([job.inputs[name] for job in batch]) for name in batch[0].inputs}
        outputs = self._model.run(signature, merged)
        ends = np.cumsum([job.rows for job in batch])
        if any(value.shape[:1] != (ends[-1],) for value in outputs.values()):
            raise ValueError(f"{signature} does not give one row for each row that it takes")
        replies = [
            {name: value[end - job.rows : end] for name, value in outputs.items()}
            for job, end in zip(batch, ends, strict=True)
        ]
        if _is_n_best(signature, self._model.signatures[signature]):
            return [_without_empty_slots(reply) for reply in replies]
        return replies


def _is_n_best(name: str, signature: Signature) -> bool:
    return name == "generate" and "options" in signature.inputs and "scores" in signature.outputs


def _can_merge(name: str, signature: Signature) -> bool:
    """Not where an output is padded to the longest row, unless that padding can be told from data."""
    specs = (*signature.inputs.values(), *signature.outputs.values())
    if any(not spec.shape or spec.shape[0] is not None for spec in specs):
        return False
    is_padded = any(None in (spec.shape or ())[1:] for spec in signature.outputs.values())
    return not is_padded or _is_n_best(name, signature)


def _without_empty_slots(reply: Arrays) -> Arrays:
    """Drops the slots that are there only because a neighbour asked for more results."""
    width = max(1, int((reply["scores"] > NO_SCORE / 2).sum(axis=1).max()))
    return {name: value[:, :width] if value.ndim == 2 else value for name, value in reply.items()}
