"""Decides which rows run, where and when. It knows no tensors.

Rows wait in their requests. A lane is a thread that takes rows into batches and steps them; rows join
and leave between steps. Rows of one kind share a batch. A lane gives its batches equal time, not
equal steps, so that cheap rows overtake dear ones.
"""

import collections
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, Protocol, TypeVar

from ..service import Activity, DeadlineExceeded

# The second takes only requests that have nothing running, so that a full batch cannot shut them out.
_BATCHES_OF_A_KIND = 2


class Schedulable(Protocol):
    @property
    def kind(self) -> Hashable: ...

    @property
    def slots(self) -> int: ...


Row = TypeVar("Row", bound=Schedulable)


class Steppable(Protocol[Row]):
    def offer(self, row: Row) -> bool:
        """Takes the row if there is room for it now. An empty batch always does."""

    def step(self, is_alone: bool) -> dict[Row, Exception | None]:
        """Returns the rows that have left, each with its error if it failed.

        `is_alone` says that no other lane is at work, so that the step may use every core.
        """

    def remove(self, row: Row) -> None: ...


@dataclasses.dataclass(eq=False)
class Request(Generic[Row]):
    waiting: collections.deque[Row]
    is_cancelled: Callable[[], bool]
    finish: Callable[[Exception | None], None]  # Called once, on a lane's thread.
    deadline: float = math.inf
    running: int = 0  # Rows.
    is_over: bool = False


@dataclasses.dataclass(eq=False)
class _Seated(Generic[Row]):
    """A batch, and whose rows are in it."""

    batch: Steppable[Row]
    kind: Hashable
    seconds: float  # Spent on it so far.
    owners: dict[Row, Request[Row]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False)
class _Lane(Generic[Row]):
    batches: list[_Seated[Row]] = dataclasses.field(default_factory=list)
    slots: int = 0
    step_began: float = dataclasses.field(default_factory=time.monotonic)


class Scheduler(Generic[Row]):
    def __init__(self, new_batch: Callable[[], Steppable[Row]], lanes_for: Callable[[int], int]) -> None:
        """`lanes_for` says how many lanes should share that many slots' worth of work."""
        self._new_batch, self._lanes_for = new_batch, lanes_for
        self._lock = threading.Lock()
        self._requests: list[Request[Row]] = []
        self._lanes: dict[_Lane[Row], threading.Thread] = {}
        self._demand = 0  # The slots of every row that waits or runs.
        self._is_closed = False

    def submit(
        self,
        rows: Sequence[Row],
        is_cancelled: Callable[[], bool],
        finish: Callable[[Exception | None], None],
        deadline: float | None = None,
    ) -> None:
        if not rows:
            finish(None)
            return
        request = Request(collections.deque(rows), is_cancelled, finish, deadline or math.inf)
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the model has been closed")
            self._requests.append(request)
            self._demand += sum(row.slots for row in rows)
            self._open_lanes()

    def activity(self) -> Activity:
        with self._lock:
            return Activity(
                waiting_rows=sum(len(request.waiting) for request in self._requests),
                slots_in_use=sum(lane.slots for lane in self._lanes),
                stalled_seconds=max((time.monotonic() - lane.step_began for lane in self._lanes), default=0),
            )

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            threads = [thread for thread in self._lanes.values() if thread is not threading.current_thread()]
        for thread in threads:
            thread.join()

    def _open_lanes(self) -> None:
        """A lane lives only while it has work, so an idle model holds no threads and no caches."""
        wanted = min(
            self._lanes_for(self._demand), len(self._lanes) + sum(len(r.waiting) for r in self._requests)
        )
        for _ in range(wanted - len(self._lanes)):
            lane: _Lane[Row] = _Lane()
            self._lanes[lane] = threading.Thread(target=self._work, args=(lane,), name="t5 lane")
            self._lanes[lane].start()

    def _work(self, lane: _Lane[Row]) -> None:
        left: dict[Row, Exception | None] = {}
        stepped: _Seated[Row] | None = None
        while True:
            with self._lock:
                ended = self._settle(lane, stepped, left)
                self._admit(lane)
                stepped = min(lane.batches, key=lambda seated: seated.seconds, default=None)
                if stepped is None:
                    del self._lanes[lane]
                is_alone = len(self._lanes) == 1
            for request, outcome in ended:
                request.finish(outcome)
            if stepped is None:
                return
            lane.step_began = time.monotonic()
            try:
                left = stepped.batch.step(is_alone)
            except Exception as error:
                left = dict.fromkeys(stepped.owners, error)
            stepped.seconds += time.monotonic() - lane.step_began

    def _settle(
        self, lane: _Lane[Row], stepped: _Seated[Row] | None, left: dict[Row, Exception | None]
    ) -> list[tuple[Request[Row], Exception | None]]:
        """Frees the slots of rows that are done or unwanted. Returns the requests that have just ended."""
        outcomes: dict[Request[Row], Exception | None] = {}
        for row, error in left.items():
            assert stepped
            request = self._unseat(lane, stepped, row)
            if error or not (request.running or request.waiting):
                outcomes[request] = outcomes.get(request) or error
        now = time.monotonic()
        for request in self._requests:
            if self._is_closed or request.is_cancelled():
                outcomes.setdefault(request, RuntimeError("the request was cancelled"))
            elif now > request.deadline:
                outcomes.setdefault(request, DeadlineExceeded("the request ran past its deadline"))
        ended = [(request, outcome) for request, outcome in outcomes.items() if not request.is_over]
        for request, _ in ended:
            request.is_over = True
            self._requests.remove(request)
            self._demand -= sum(row.slots for row in request.waiting)
            request.waiting.clear()
        for seated in lane.batches:
            for row in [row for row, request in seated.owners.items() if request.is_over]:
                seated.batch.remove(row)
                self._unseat(lane, seated, row)
        lane.batches = [seated for seated in lane.batches if seated.owners]
        return ended

    def _unseat(self, lane: _Lane[Row], seated: _Seated[Row], row: Row) -> Request[Row]:
        request = seated.owners.pop(row)
        request.running -= 1
        lane.slots -= row.slots
        self._demand -= row.slots
        return request

    def _admit(self, lane: _Lane[Row]) -> None:
        """The request with the fewest rows running goes first, and of those the oldest."""
        candidates = [request for request in self._requests if request.waiting]
        lanes = self._lanes_for(self._demand)
        if not candidates or list(self._lanes).index(lane) >= lanes:
            return
        share = self._demand / min(lanes, len(self._lanes))
        while candidates:
            request = min(candidates, key=lambda request: request.running)
            row = request.waiting[0]
            has_its_share = lane.slots >= share and any(seated.kind == row.kind for seated in lane.batches)
            if has_its_share or not self._seat(lane, request, row):
                # Rows behind it wait too, or narrow ones would keep a wide one out for ever.
                candidates = [other for other in candidates if other.waiting[0].kind != row.kind]
            elif not request.waiting:
                candidates.remove(request)
        if any(request.waiting for request in self._requests):
            self._open_lanes()

    def _seat(self, lane: _Lane[Row], request: Request[Row], row: Row) -> bool:
        of_its_kind = [seated for seated in lane.batches if seated.kind == row.kind]
        allowed = 1 if request.running else _BATCHES_OF_A_KIND
        seated = next((seated for seated in of_its_kind[:allowed] if seated.batch.offer(row)), None)
        if seated is None:
            if len(of_its_kind) >= allowed:
                return False
            seated = _Seated(self._new_batch(), row.kind, min((s.seconds for s in lane.batches), default=0))
            seated.batch.offer(row)
            lane.batches.append(seated)
        seated.owners[request.waiting.popleft()] = request
        request.running += 1
        lane.slots += row.slots
        return True
