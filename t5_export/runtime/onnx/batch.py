"""Tasks that share steps, and where in the caches each one sits. It knows no requests."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator

import numpy as np

from .caches import Cache
from .engine import Engine
from .steps import Seat
from .tasks import Kind, Scores, Task

# What one step may take on, so that the rows that are running never wait long.
_ENCODER_TOKENS = 640
_FORCED_TOKENS = 256
# A few guessed tokens cost little while a step only waits for the weights to come from memory.
_FREE_TOKENS = 8
_FIRST_ROOM = 32


@dataclasses.dataclass(frozen=True)
class Limits:
    slots: int
    cached_tokens: int  # Counted as the buffers lie: every row as long as the longest may become.


class Batch:
    def __init__(self, engine: Engine, limits: Limits) -> None:
        self._engine, self._limits = engine, limits
        self._stepper = engine.new_stepper()
        self._memory, self._past = engine.new_cache(), engine.new_cache()
        self._arrivals: list[Task] = []
        self._seats: dict[Task, Seat] = {}

    def offer(self, task: Task) -> bool:
        if (self._arrivals or self._seats) and not self._has_room_for(task):
            return False
        self._arrivals.append(task)
        return True

    def remove(self, task: Task) -> None:
        if self._seats.pop(task, None) is None:
            self._arrivals.remove(task)

    def step(self, is_alone: bool) -> dict[Task, Exception | None]:
        left: dict[Task, Exception | None] = {}
        try:
            if self._arrivals:
                self._encode(is_alone, left)
            elif self._seats:
                self._decode(is_alone, left)
        except Exception as error:  # Nothing is known of the caches now.
            return left | dict.fromkeys([*self._arrivals, *self._seats], error)
        return left

    def _has_room_for(self, task: Task) -> bool:
        arrivals, tasks = [*self._arrivals, task], [*self._seats, *self._arrivals, task]
        slots = sum(other.slots for other in tasks)
        if slots > self._limits.slots or not self._stepper.can_join(task, tasks[:-1]):
            return False
        if (
            len(arrivals) > 1
            and len(arrivals) * max(len(other.input_ids) for other in arrivals) > _ENCODER_TOKENS
        ):
            return False
        outputs = slots * max(other.longest for other in tasks)
        if task.kind is Kind.FORCING and outputs > _FORCED_TOKENS:
            return False
        return (
            outputs + len(tasks) * max(len(other.input_ids) for other in tasks) <= self._limits.cached_tokens
        )

    def _encode(self, is_alone: bool, left: dict[Task, Exception | None]) -> None:
        lengths = [len(task.input_ids) for task in self._arrivals]
        inputs, kind = [task.input_ids for task in self._arrivals], self._arrivals[0].kind
        states, memory = self._engine.encode(inputs, is_alone, wants_states=kind is Kind.EMBEDDING)
        rows = {}
        for row, (task, own) in enumerate(
            zip(self._arrivals, np.split(states, np.cumsum(lengths)[:-1]), strict=True)
        ):
            if _goes_on(task, left, task.begin, own):
                rows[task] = row
        self._arrivals = []
        self._take_seats(list(rows))
        for task, row in rows.items():
            self._memory.write(self._seats[task].memory, memory, row, lengths[row])

    def _take_seats(self, tasks: list[Task]) -> None:
        memory_slots = _free({seat.memory for seat in self._seats.values()})
        row_slots = _free({row for seat in self._seats.values() for row in seat.rows})
        kept = {seat.memory: len(task.input_ids) for task, seat in self._seats.items()}
        for task in tasks:
            self._seats[task] = Seat(next(memory_slots), [next(row_slots) for _ in range(task.slots)])
        if tasks:
            slots = 1 + max(seat.memory for seat in self._seats.values())
            room = max(len(task.input_ids) + self._stepper.memory_margin(task) for task in self._seats)
            self._fit(self._memory, slots, room, room, kept)

    def _decode(self, is_alone: bool, left: dict[Task, Exception | None]) -> None:
        self._close_gaps()
        # A newcomer may have taken an early seat, and some graphs tell their rows apart by order alone.
        self._seats = dict(sorted(self._seats.items(), key=lambda item: item[1].memory))
        slots = sum(task.slots for task in self._seats)
        spare = max(_FREE_TOKENS // slots - 1, 0) if self._stepper.takes_guesses(slots) else 0
        fed = {task: task.feed(spare) for task in self._seats}
        needed = max(task.cached for task in fed) + max(len(rows[0]) for rows in fed.values())
        if slots > self._past.slots or not needed <= self._past.room <= 4 * max(needed, _FIRST_ROOM):
            kept = {row: task.cached for task, seat in self._seats.items() for row in seat.rows}
            most = max(task.longest for task in fed)
            self._fit(self._past, slots, needed, min(max(2 * needed, _FIRST_ROOM), most), kept)
        for task, scores in self._stepper.run(fed, self._seats, self._memory, self._past, is_alone).items():
            if _goes_on(task, left, self._advance, task, scores):
                continue
            del self._seats[task]

    def _advance(self, task: Task, scores: Scores) -> None:
        task.first_step_time = task.first_step_time or time.monotonic()
        rows = self._seats[task].rows
        for row, source, start in task.advance(scores):
            self._past.copy(rows[row], rows[source], start, task.cached)

    def _fit(self, cache: Cache, slots: int, needed: int, wanted: int, kept: dict[int, int]) -> None:
        """Makes room, and gives back what a long row that has gone has left unused."""
        fits = needed <= cache.room <= 4 * max(needed, _FIRST_ROOM)
        if slots <= cache.slots and fits:
            return
        room = cache.room if fits else max(needed, wanted)
        # Spare slots save the copying when more rows come.
        spare = (
            min(self._limits.slots, self._limits.cached_tokens // room) if kept and any(kept.values()) else 0
        )
        cache.resize(max(slots, spare), room, kept)

    def _close_gaps(self) -> None:
        """Moves the last tasks into the places of those that have left."""
        count, slots = len(self._seats), sum(task.slots for task in self._seats)
        if all(seat.memory < count and max(seat.rows) < slots for seat in self._seats.values()):
            return
        memory_gaps = _free({seat.memory for seat in self._seats.values()})
        row_gaps = _free({row for seat in self._seats.values() for row in seat.rows})
        for task, old in self._seats.items():
            memory = old.memory if old.memory < count else next(memory_gaps)
            if memory != old.memory:
                self._memory.copy(memory, old.memory, 0, len(task.input_ids))
            rows = [row if row < slots else next(row_gaps) for row in old.rows]
            for row, source in zip(rows, old.rows, strict=True):
                if row != source and task.cached:
                    self._past.copy(row, source, 0, task.cached)
            self._seats[task] = Seat(memory, rows)


def _free(taken: set[int]) -> Iterator[int]:
    return (slot for slot in itertools.count() if slot not in taken)


def _goes_on(
    task: Task, left: dict[Task, Exception | None], act: Callable[..., None], *arguments: object
) -> bool:
    """What goes wrong in one task, or in its listener, is kept from its neighbours."""
    try:
        act(*arguments)
    except Exception as error:
        left[task] = error
    else:
        if task.is_done:
            left[task] = None
    return task not in left
