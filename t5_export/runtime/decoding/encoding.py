"""What every batch does: it takes its inputs through the encoder in groups, and gives their memory back."""

import abc
import collections
import itertools
from collections.abc import Callable, Collection, Iterator, MutableSequence, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from ..backends.seam import Backend, OutOfRoom
from ..scheduling.tasks import Task
from ..service import RowError

# For each of `batch_rows`: what one call may take on, so that the tasks that are running never wait long.
TOKENS_FOR_A_ROW = 32

Own = TypeVar("Own", bound=Task)


class EncodingBatch(abc.ABC, Generic[Own]):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._most_tokens = backend.batch_rows * TOKENS_FOR_A_ROW
        self._arrivals: collections.deque[Own] = collections.deque()
        self._handles: dict[Own, int] = {}  # Oldest first.
        self._left: list[Own] = []

    def add(self, task: Any) -> None:
        self._arrivals.append(task)

    def step(self, seconds: float, interrupt: MutableSequence[int]) -> list[Any]:
        self._left = []
        try:
            self._work(seconds, interrupt)
        except OutOfRoom:
            youngest = next(reversed(self._handles))
            youngest.starts_over = youngest.lacked_room = True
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
    def _work(self, seconds: float, interrupt: MutableSequence[int]) -> None:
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
        self, encoder: Callable[[np.ndarray, np.ndarray], np.ndarray], tasks: list[Own]
    ) -> Iterator[tuple[list[Own], np.ndarray]]:
        """Halves a group that the back end refuses, so that only the task at fault leaves.

        Each half is given out at once, or an error in the next would lose its handles.
        """
        try:
            found = encoder(*end_to_end([task.input_ids for task in tasks]))
        except (ValueError, OutOfRoom) as error:
            if half := len(tasks) // 2:
                yield from self._through(encoder, tasks[:half])
                yield from self._through(encoder, tasks[half:])
                return
            if isinstance(error, OutOfRoom):
                tasks[0].starts_over = tasks[0].lacked_room = True
            else:
                tasks[0].error = RowError(str(error))
            self._left += tasks
        else:
            yield tasks, found


def end_to_end(sequences: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the lengths, as the seam takes them."""
    lengths = [len(sequence) for sequence in sequences]
    ids = np.fromiter(itertools.chain.from_iterable(sequences), np.int32, sum(lengths))
    return ids, np.array(lengths, np.int32)
