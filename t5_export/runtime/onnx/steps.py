"""One step of the decoder for a batch's tasks: the graph's inputs, and its answer for each task."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .caches import Cache
from .head import Head
from .sessions import Binding, Session
from .tasks import Ids, Kind, Scores, Task

_USUAL_QUERIES = 8


class Seat(NamedTuple):
    memory: int  # The slot of the task's input.
    rows: list[int]  # The slots of its decoder rows.


class Stepper(abc.ABC):
    """Belongs to one batch. A batch's slots have no gaps when it steps, and its tasks are in their order."""

    def __init__(self, session: Callable[[bool], Session], head: Head) -> None:
        self._session, self._head = session, head
        self._binding: Binding | None = None

    def can_join(self, task: Task, others: Sequence[Task]) -> bool:
        return True

    def takes_guesses(self, slots: int) -> bool:
        return True

    def memory_margin(self, task: Task) -> int:
        """The room that the graph needs after the end of a task's input."""
        return 0

    @abc.abstractmethod
    def run(
        self,
        fed: Mapping[Task, list[Ids]],
        seats: Mapping[Task, Seat],
        memory: Cache,
        past: Cache,
        is_alone: bool,
    ) -> dict[Task, Scores]: ...

    def _bound(self, is_alone: bool) -> Binding:
        session = self._session(is_alone)
        if self._binding is None or self._binding.session is not session:
            self._binding = Binding(session)
        return self._binding


class MixedStepper(Stepper):
    """For `step.onnx`, whose rows may differ in age, in their number of new tokens, and in their input."""

    _layout_key: object = None

    def memory_margin(self, task: Task) -> int:
        return max(task.slots, _USUAL_QUERIES)

    def run(
        self,
        fed: Mapping[Task, list[Ids]],
        seats: Mapping[Task, Seat],
        memory: Cache,
        past: Cache,
        is_alone: bool,
    ) -> dict[Task, Scores]:
        binding = self._bound(is_alone)
        key = (
            binding,
            [(task, seats[task], len(rows[0]), task.suits_the_shortlist) for task, rows in fed.items()],
        )
        if key != self._layout_key:
            self._layout_key, self._inputs = key, layout(fed, seats)
            binding.inputs(self._inputs)
            self._head.prepare(binding, {task: task.slots * len(rows[0]) for task, rows in fed.items()})
        inputs = self._inputs
        inputs["ids"][:] = [token for rows in fed.values() for ids in rows for token in ids]
        past_lengths = [0] * len(inputs["past_lengths"])
        for task, seat in seats.items():
            for row in seat.rows:
                past_lengths[row] = task.cached
        inputs["past_lengths"][:] = past_lengths
        needed = int(inputs["input_lengths"].max()) + inputs["input_tokens"].shape[1]
        if needed > memory.room:
            memory.resize(
                memory.slots, needed, {seat.memory: len(task.input_ids) for task, seat in seats.items()}
            )
        binding.cache("memory", "kept_memory", memory.buffers, len(fed))
        binding.cache("past", "present", past.buffers, len(past_lengths))
        binding.run()
        return self._head.scores()


def layout(fed: Mapping[Task, list[Ids]], seats: Mapping[Task, Seat]) -> dict[str, np.ndarray]:
    """Tokens lie end to end. Attention sees them in a grid by row, and in another by input."""
    slots = sum(task.slots for task in fed)
    new = max(len(rows[0]) for rows in fed.values())
    queries = max(task.slots * len(rows[0]) for task, rows in fed.items())
    row_tokens, input_tokens = [[0] * new for _ in range(slots)], [[0] * queries for _ in fed]
    new_counts, input_lengths = [0] * slots, [0] * len(fed)
    row_places: Ids = []
    input_places: Ids = []
    for task, rows in fed.items():
        seat, count, first = seats[task], len(rows[0]), len(row_places)
        for row in seat.rows:
            row_tokens[row][:count] = range(len(row_places), len(row_places) + count)
            row_places += range(row * new, row * new + count)
            new_counts[row] = count
        own = task.slots * count
        input_tokens[seat.memory][:own] = range(first, first + own)
        input_places += range(seat.memory * queries, seat.memory * queries + own)
        input_lengths[seat.memory] = len(task.input_ids)
    columns = {
        "ids": row_places,
        "past_lengths": new_counts,
        "new_counts": new_counts,
        "row_tokens": row_tokens,
        "row_places": row_places,
        "input_lengths": input_lengths,
        "input_tokens": input_tokens,
        "input_places": input_places,
    }
    return {name: np.array(values, np.int32) for name, values in columns.items()}


class UniformStepper(Stepper):
    """For `decoder.onnx`, whose rows are all alike. Tasks leave at any step, but join only at first."""

    def can_join(self, task: Task, others: Sequence[Task]) -> bool:
        is_like_them = task.slots == others[0].slots and not any(other.cached for other in others)
        return is_like_them and task.kind is not Kind.FORCING

    def takes_guesses(self, slots: int) -> bool:
        return slots == 1

    def run(
        self,
        fed: Mapping[Task, list[Ids]],
        seats: Mapping[Task, Seat],
        memory: Cache,
        past: Cache,
        is_alone: bool,
    ) -> dict[Task, Scores]:
        binding = self._bound(is_alone)
        ids = np.array([row for rows in fed.values() for row in rows], np.int64)
        mask = np.arange(memory.room) < np.array([len(task.input_ids) for task in fed])[:, None]
        length = np.array(next(iter(fed)).cached, np.int64)
        binding.inputs({"ids": ids, "past_length": length, "attention_mask": mask.astype(np.int64)})
        binding.cache("memory", None, memory.buffers, len(fed))
        binding.cache("past", "present", past.buffers, len(ids))
        self._head.prepare(binding, {task: task.slots * ids.shape[1] for task in fed})
        binding.run()
        return self._head.scores()
