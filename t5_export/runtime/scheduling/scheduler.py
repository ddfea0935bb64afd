"""Decides which tasks run, where and when.

Tasks wait in their submissions. A lane is a thread that takes tasks into batches and steps them; they join
and leave between steps. A lane gives its batches equal time, not equal steps, so that cheap tasks
overtake dear ones. It lives only while it has work, so an idle model holds no threads and no caches.
"""

import array
import collections
import functools
import heapq
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..api.calls import Activity
from ..api.errors import CLOSED, DeadlineExceeded, RowError
from ..decoding.tasks import Batch, Task, Turn
from .sharing import Permit, Share
from .submissions import FairQueue, Submission

# The second takes only submissions that have nothing running, so that a full batch cannot shut them out.
_BATCHES_OF_A_KIND = 2
# A long call refills a batch only when this part of it is free, so that its inputs are encoded in groups.
_REFILLED_PART = 4
# How long a step should take: alone, which bounds the wait for Ctrl-C, and where batches take turns.
_LONE_SECONDS, _SHARED_SECONDS = 0.05, 0.005
_REPORTED_TOGETHER = 64

_Report = Callable[[], None]  # Made under the lock, and called outside it.


class Limits(NamedTuple):
    slots: int  # Of one batch.
    cache_tokens: int  # The tokens that all batches together may cache.
    lanes_for: Callable[[int], int]  # How many lanes should share that many slots' worth of work.


class _RunningBatch:
    """A batch, and whose tasks are in it."""

    def __init__(self, batch: Batch, kind: str, seconds: float) -> None:
        self.batch, self.kind = batch, kind
        self.seconds = seconds  # Spent on it so far.
        self.owners: dict[Task, Submission] = {}
        self.slots = 0

    def fewest_slots(self) -> int:
        """That any submission has here, or fewer."""
        held: collections.Counter[Submission] = collections.Counter()
        for task, submission in self.owners.items():
            if submission.running == 1:  # As most of a server's are.
                return 1
            held[submission] += task.slots
        return min(held.values())


class _Lane:
    def __init__(self, began: float, guest: Submission | None = None) -> None:
        self.guest = guest  # The submission whose caller lends the thread.
        self.thread = threading.current_thread()
        self.batches: list[_RunningBatch] = []
        self.slots = self.cache_tokens = 0
        self.step_began = began
        self.interrupt = array.array("i", [0])
        self.has_unwanted = False  # Tasks of submissions that are over.
        self.lacks_memory = False  # Other models have what its next task needs.


class Scheduler:
    def __init__(
        self, new_batch: Callable[[str], Batch], limits: Limits, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._new_batch, self._limits, self._clock = new_batch, limits, clock
        self._lock = threading.Lock()
        self._lane_closed = threading.Condition(self._lock)
        self._queue = FairQueue()
        self._submissions: set[Submission] = set()
        self._deadlines: list[tuple[float, int, Submission]] = []
        self._cancelled: collections.deque[Submission] = collections.deque()
        self._lanes: list[_Lane] = []
        self._is_cache_full = False  # Until a task leaves, no other may come in.
        self._is_closed = False
        self.share: Share | None = None  # Among a server's several models. Set it while there is no work.

    def submit(
        self, submission: Submission, tasks: Sequence[Task], is_last: bool = True, lends_thread: bool = False
    ) -> None:
        """A submission's tasks may come in several calls. A caller that would only wait `lends_thread`:
        while it is alone the steps run on that, which saves two hand-overs.
        """
        reports: list[_Report] = []
        lane = None
        with self._lock:
            if self._is_closed and not submission.is_over:
                raise RuntimeError(CLOSED)
            if submission.is_over:
                return
            if submission not in self._submissions and submission.deadline < math.inf:
                heapq.heappush(self._deadlines, (submission.deadline, submission.number, submission))
            self._submissions.add(submission)
            submission.is_whole = is_last
            is_new = not (submission.running or submission.waiting)
            self._queue.add(submission, tasks)
            if (
                submission.is_cancelled or submission.deadline < self._clock()
            ):  # No lane may be there to see it.
                self._end_unwanted(self._clock(), reports)
            elif is_last and is_new and not tasks:
                self._end(submission, None, reports)
            elif lends_thread and not self._lanes and self._lanes_wanted() == 1:
                lane = _Lane(self._clock(), guest=submission)
                self._lanes.append(lane)
            else:
                if is_new:
                    self._interrupt()
                self._open_lanes()
        for report in reports:
            report()
        if lane:
            self._work(lane)

    def cancel(self, submission: Submission) -> None:
        """It takes no lock, since the garbage collector may call it anywhere, by closing a stream."""
        if not submission.is_over:
            self._cancelled.append(submission)
            submission.is_cancelled = True
            self._interrupt()

    def withdraw(self, submission: Submission) -> None:
        """For a submission whose last tasks will never come. Its `finish` is not called."""
        with self._lock:
            self._end(submission, None, [])

    @property
    def is_idle(self) -> bool:
        return not self._lanes

    def activity(self) -> Activity:
        with self._lock:
            return Activity(
                waiting_rows=self._queue.tasks,
                slots_in_use=sum(lane.slots for lane in self._lanes),
                stalled_seconds=max((self._clock() - lane.step_began for lane in self._lanes), default=0),
            )

    def close(self) -> bool:
        """Fails every submission. Says whether all work has stopped, which it has not if a listener calls."""
        reports: list[_Report] = []
        with self._lock:
            self._is_closed = True
            for submission in list(self._submissions):
                self._end(submission, RuntimeError(CLOSED), reports)
            caller = threading.current_thread()
            self._lane_closed.wait_for(lambda: all(lane.thread is caller for lane in self._lanes))
            has_stopped = not self._lanes
        for report in reports:
            report()
        return has_stopped

    def _interrupt(self) -> None:
        for lane in tuple(self._lanes):
            lane.interrupt[0] = 1

    def _demand(self) -> int:
        return self._queue.slots + sum([lane.slots for lane in self._lanes])

    @property
    def _cache_tokens(self) -> int:
        return self.share.cache_tokens if self.share else self._limits.cache_tokens

    def _lanes_for(self, demand: int) -> int:
        lanes = self._limits.lanes_for(demand)
        return min(lanes, self.share.most_lanes()) if self.share else lanes

    def _tell_share(self) -> None:
        if self.share:
            tokens = sum([lane.cache_tokens for lane in self._lanes])
            self.share.hold(tokens, any(lane.lacks_memory for lane in self._lanes), not self._lanes)

    def _lanes_wanted(self) -> int:
        return max(min(self._lanes_for(self._demand()), len(self._lanes) + self._queue.tasks), 1)

    def _open_lanes(self) -> None:
        if self._queue.tasks and not (self._is_cache_full and self._lanes):
            for _ in range(self._lanes_wanted() - len(self._lanes)):
                lane = _Lane(self._clock())
                self._start(lane)
                self._lanes.append(lane)

    def _start(self, lane: _Lane) -> None:
        thread = threading.Thread(target=self._work, args=(lane,), name="t5 lane")
        thread.start()
        lane.guest, lane.thread = None, thread

    def _work(self, lane: _Lane) -> None:
        permit = Permit(self.share.resources) if self.share else None
        try:
            self._take_steps(lane, permit)
        except BaseException as error:  # On a lent thread, Ctrl-C can come between any two lines.
            if lane.thread is threading.current_thread():
                self._abandon(lane, error)
            raise
        finally:
            if permit:
                permit.end()

    def _take_steps(self, lane: _Lane, permit: Permit | None) -> None:
        running: _RunningBatch | None = None
        left: list[Task] = []
        while True:
            reports: list[_Report] = []
            with self._lock:
                lane.interrupt[0] = 0
                if running:
                    self._take_finished(lane, running, left, reports)
                now = self._clock()
                self._drop_unwanted(lane, now, reports)
                running = self._next_batch(lane)
                turn = self._turn(lane, running, now) if running else None
                waits_for_memory = running is None and lane.lacks_memory
            for report in reports:
                report()
            lane.step_began = self._clock()
            if permit and waits_for_memory:
                permit.end()
                time.sleep(_SHARED_SECONDS)
                continue
            if running is None or turn is None:
                return
            if permit and permit.wait():
                running = None  # Tasks may have come and gone meanwhile.
                continue
            try:
                left = running.batch.step(turn)
            except Exception as error:  # Nothing is known of the batch now.
                left = list(running.owners)
                for task in left:
                    task.error, task.was_preempted = error, False
                running.batch.remove(left)
            running.seconds += self._clock() - lane.step_began

    def _turn(self, lane: _Lane, running: _RunningBatch, now: float) -> Turn:
        seconds = _LONE_SECONDS if len(lane.batches) == 1 else _SHARED_SECONDS
        if self._deadlines:
            seconds = min(seconds, self._deadlines[0][0] - now)
        return Turn(seconds, self._slots_worth_a_return(running), lane.interrupt)

    def _slots_worth_a_return(self, running: _RunningBatch) -> int:
        """How many must end before a submission can be whole, or a waiting task can come in."""
        if self._is_cache_full or self._queue.has_idle:
            return 1
        fewest = running.slots if len(self._submissions) == 1 else running.fewest_slots()
        if not self._queue.tasks:
            return fewest
        group, free = self._refilled_slots(), self._limits.slots - running.slots
        return min(group - free if free < group else group, fewest)

    def _refilled_slots(self) -> int:
        return min(self._limits.slots // _REFILLED_PART, self._queue.slots)

    def _next_batch(self, lane: _Lane) -> _RunningBatch | None:
        """None when this thread has no more to do."""
        lane.lacks_memory = False
        if lane.guest and self._submissions and self._submissions != {lane.guest}:
            self._start(lane)  # A caller works for nobody else, or its Ctrl-C would be theirs.
            return None
        if self._queue.tasks:
            self._admit(lane)
        if not (lane.batches or lane.lacks_memory):
            self._close_lane(lane)
            return None
        self._tell_share()
        return min(lane.batches, key=lambda running: running.seconds, default=None)

    def _close_lane(self, lane: _Lane) -> None:
        self._lanes.remove(lane)
        self._tell_share()
        self._lane_closed.notify_all()
        if not self._submissions:
            self._queue, self._deadlines, self._is_cache_full = FairQueue(), [], False

    def _abandon(self, lane: _Lane, cause: BaseException) -> None:
        reports: list[_Report] = []
        with self._lock:
            owners = {submission for running in lane.batches for submission in running.owners.values()}
            for submission in owners | ({lane.guest} if lane.guest else set()):
                self._end(submission, RuntimeError(f"the work was cut off by {cause!r}"), reports)
            if lane in self._lanes:
                self._close_lane(lane)
            for running in lane.batches:
                running.batch.remove(list(running.owners))
            self._open_lanes()
        for report in reports:
            report()

    def _take_finished(
        self, lane: _Lane, running: _RunningBatch, left: list[Task], reports: list[_Report]
    ) -> None:
        for task in left:
            submission = self._take_out(lane, running, task)
            if submission.is_over:
                continue
            if task.was_preempted and self._put_back(submission, task):
                continue
            if task.error and not isinstance(task.error, submission.survives):
                self._end(submission, task.error, reports)
            elif submission.running:
                self._note(submission, task, reports)
            elif submission.waiting or not submission.is_whole:
                self._note(submission, task, reports)
                self._queue.place(submission)
            else:
                self._end(submission, None, reports)

    def _note(self, submission: Submission, task: Task, reports: list[_Report]) -> None:
        if submission.progress:
            submission.finished.append(task)
            if len(submission.finished) >= _REPORTED_TOGETHER:
                reports.append(functools.partial(submission.progress, submission.finished))
                submission.finished = []

    def _put_back(self, submission: Submission, task: Task) -> bool:
        if task.filled_cache:
            if task.cache_tokens >= self._cache_tokens:
                task.error = RowError(
                    f"this row alone needs more than the {self._cache_tokens} tokens that the memory "
                    "can cache: shorten it, lower beam_size or max_decode_length, or raise cache_tokens"
                )
                return False
            # It asks for more each time, so in the end it runs alone.
            task.cache_tokens, self._is_cache_full = (
                min(2 * task.cache_tokens, self._cache_tokens),
                True,
            )
        task.was_preempted = task.filled_cache = False
        self._queue.add(submission, [task], at_front=True)
        return True

    def _take_out(self, lane: _Lane, running: _RunningBatch, task: Task) -> Submission:
        submission = running.owners.pop(task)
        submission.running -= 1
        running.slots -= task.slots
        lane.slots -= task.slots
        lane.cache_tokens -= task.cache_tokens
        self._is_cache_full = False
        return submission

    def _end(self, submission: Submission, error: Exception | None, reports: list[_Report]) -> None:
        if submission.is_over:
            return
        submission.is_over = True
        self._submissions.discard(submission)
        self._queue.drop(submission)
        self._is_cache_full = False
        reports.append(functools.partial(submission.finish, error))
        # The heaps may hold the submission for a while, and must not hold its texts.
        submission.finish, submission.progress, submission.finished = _ignore, None, []
        if submission.running:
            for lane in self._lanes:
                lane.has_unwanted = True
            self._interrupt()

    def _end_unwanted(self, now: float, reports: list[_Report]) -> None:
        while self._cancelled:
            self._end(self._cancelled.popleft(), RuntimeError("the request was cancelled"), reports)
        while self._deadlines and (self._deadlines[0][0] < now or self._deadlines[0][2].is_over):
            late = heapq.heappop(self._deadlines)[2]
            self._end(late, DeadlineExceeded("the request ran past its deadline"), reports)

    def _drop_unwanted(self, lane: _Lane, now: float, reports: list[_Report]) -> None:
        self._end_unwanted(now, reports)
        if lane.has_unwanted:
            lane.has_unwanted = False
            for running in lane.batches:
                if unwanted := [task for task, submission in running.owners.items() if submission.is_over]:
                    running.batch.remove(unwanted)
                    for task in unwanted:
                        self._take_out(lane, running, task)
        lane.batches = [running for running in lane.batches if running.owners]

    def _admit(self, lane: _Lane) -> None:
        limits, demand = self._limits, self._demand()
        lanes = self._lanes_for(demand)
        elsewhere = sum([other.cache_tokens for other in self._lanes]) - lane.cache_tokens
        if self._lanes.index(lane) >= lanes or (self._is_cache_full and (elsewhere or lane.cache_tokens)):
            return
        self._is_cache_full = False
        share = demand / min(lanes, len(self._lanes))
        firsts = {running.kind: running for running in reversed(lane.batches)}
        group = self._refilled_slots()
        nearly_full = {kind for kind, running in firsts.items() if limits.slots - running.slots < group}

        def admit(submission: Submission, task: Task) -> bool:
            if task.kind in firsts and (
                lane.slots >= share or (submission.running and task.kind in nearly_full)
            ):
                return False
            if (taken := elsewhere + lane.cache_tokens) and taken + task.cache_tokens > self._cache_tokens:
                self._is_cache_full = True
                return False
            if self.share and not self.share.reserve(taken + task.cache_tokens):
                lane.lacks_memory = True
                return False
            running = firsts.get(task.kind)
            if running is None or running.slots + task.slots > limits.slots:
                running = self._other_batch(lane, submission, task)
                if running is None:
                    return False
                firsts.setdefault(task.kind, running)
            running.batch.add(task)
            running.owners[task] = submission
            running.slots += task.slots
            lane.slots += task.slots
            lane.cache_tokens += task.cache_tokens
            return True

        self._queue.offer(admit)
        self._open_lanes()

    def _other_batch(self, lane: _Lane, submission: Submission, task: Task) -> _RunningBatch | None:
        """An empty batch takes any task, however wide."""
        alike = [running for running in lane.batches if running.kind == task.kind]
        if alike and submission.running:
            return None
        if len(alike) == _BATCHES_OF_A_KIND:
            return alike[-1] if alike[-1].slots + task.slots <= self._limits.slots else None
        seconds = min((running.seconds for running in lane.batches), default=0)
        lane.batches.append(_RunningBatch(self._new_batch(task.kind), task.kind, seconds))
        return lane.batches[-1]


def _ignore(error: Exception | None) -> None:
    pass
