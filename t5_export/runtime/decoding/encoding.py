"""Every batch takes its inputs through the encoder in groups. Those that score or embed do little more."""

import abc
import collections
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from ..api.errors import NotANumber, RowError, by_halves
from ..backends.seam import Backend, CacheFull
from .tasks import Embedding, Forcing, Task, Turn

NO_ADAPTERS = (
    "the {name} back end cannot run an adapter: use the compiled one, on the CPU, "
    "or export the adapter merged, with --weights"
)

Own = TypeVar("Own", bound=Task)


class EncodingBatch(abc.ABC, Generic[Own]):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._most_tokens = backend.batch_tokens
        self._arrivals: collections.deque[Own] = collections.deque()
        self._handles: dict[Own, int] = {}  # Oldest first.
        self._left: list[Own] = []

    def add(self, task: Any) -> None:
        self._arrivals.append(task)

    def step(self, turn: Turn) -> list[Any]:
        self._left = []
        try:
            self._work(turn)
        except CacheFull:
            youngest = next(reversed(self._handles))
            youngest.was_preempted = youngest.filled_cache = True
            self.remove([youngest])
            self._left.append(youngest)
        if self._left:
            self._release(self._left)
        return self._left

    def remove(self, tasks: Collection[Any]) -> None:
        unwanted = set(tasks)
        self._arrivals = collections.deque(task for task in self._arrivals if task not in unwanted)
        self._release(tasks)

    @abc.abstractmethod
    def _work(self, turn: Turn) -> None:
        """Puts the tasks that leave in `_left`."""

    def _release(self, tasks: Collection[Own]) -> None:
        if handles := [self._handles.pop(task) for task in tasks if task in self._handles]:
            self._backend.release(np.array(handles, np.int32))

    def _encode(self) -> list[Own]:
        """Returns the tasks that have got a handle."""
        encoded = []
        for tasks, handles in self._through(self._backend.encode, self._next_group()):
            self._handles.update(zip(tasks, handles.tolist(), strict=True))
            encoded += tasks
        return encoded

    def _next_group(self) -> list[Own]:
        group = [self._arrivals.popleft()]
        tokens = len(group[0].input_ids)
        while self._arrivals and (tokens := tokens + len(self._arrivals[0].input_ids)) <= self._most_tokens:
            group.append(self._arrivals.popleft())
        return group

    def _through(
        self, encoder: Callable[..., np.ndarray], tasks: list[Own]
    ) -> Iterator[tuple[list[Own], np.ndarray]]:
        """Only a task that the back end refuses leaves. An error must not lose an earlier half's handles."""

        def encode(group: list[Own]) -> np.ndarray:
            inputs = end_to_end([task.input_ids for task in group])
            if not any(adapters := [task.adapter for task in group]):
                return encoder(*inputs)
            if not self._backend.runs_adapters:
                raise ValueError(NO_ADAPTERS.format(name=self._backend.name))
            return encoder(*inputs, adapters=np.array(adapters, np.int32))

        for group, found in by_halves(encode, tasks, ValueError, CacheFull):
            if not isinstance(found, Exception):
                yield group, found
                continue
            if isinstance(found, CacheFull):
                group[0].was_preempted = group[0].filled_cache = True
            else:
                group[0].error = RowError(str(found))
            self._left += group


class ForcingBatch(EncodingBatch[Forcing]):
    def _work(self, turn: Turn) -> None:
        if not self._handles:
            for task in self._encode():
                task.log_probs, task.top_ids = [], []
        if self._handles:
            self._force(self._next_targets())

    def _next_targets(self) -> list[tuple[Forcing, list[int]]]:
        chosen: list[tuple[Forcing, list[int]]] = []
        tokens = 0
        for task in self._handles:
            for target in task.targets[len(task.log_probs) :]:
                tokens += len(target)
                if chosen and (tokens > self._most_tokens or task.start != chosen[0][0].start):
                    return chosen
                chosen.append((task, target))
        return chosen

    def _force(self, chosen: list[tuple[Forcing, list[int]]]) -> None:
        handles = np.array([self._handles[task] for task, _ in chosen], np.int32)
        try:
            forced = self._backend.force(handles, chosen[0][0].start, *end_to_end([ids for _, ids in chosen]))
        except CacheFull:
            if len(chosen) == 1:
                raise
            self._force(chosen[: len(chosen) // 2])
            return
        has_failed, end = bool(np.isnan(forced.log_probs).any()), 0
        for task, target in chosen:
            own = slice(end, end := end + len(target))
            task.log_probs.append(forced.log_probs[own])
            task.top_ids.append(forced.top_ids[own])
            if has_failed and np.isnan(task.log_probs[-1]).any():
                task.error = NotANumber()
            if len(task.log_probs) == len(task.targets):
                self._left.append(task)


class EmbeddingBatch(EncodingBatch[Embedding]):
    def __init__(self, backend: Backend, pools: Sequence[Callable[[np.ndarray], np.ndarray]]) -> None:
        super().__init__(backend)
        self._pools = pools  # The base's, and each adapter's.

    def _work(self, turn: Turn) -> None:
        for tasks, states in self._through(self._backend.states, self._next_group()):
            end = 0
            for task in tasks:
                task.vector = self._pools[task.adapter](states[end : (end := end + len(task.input_ids))])
                if not np.isfinite(task.vector).all():
                    task.error = NotANumber()
            self._left += tasks


def end_to_end(sequences: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the lengths, as the seam takes them."""
    lengths = [len(sequence) for sequence in sequences]
    ids = np.fromiter(itertools.chain.from_iterable(sequences), np.int32, sum(lengths))
    return ids, np.array(lengths, np.int32)
