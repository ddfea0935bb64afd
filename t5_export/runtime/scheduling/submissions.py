"""The tasks of each call, and the order in which their tasks get slots."""

import collections
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from ..decoding.tasks import Task

_numbers = itertools.count()


class Submission:
    """The tasks of one call.

    `finish` is called once, with the error if there is one. It and `progress` run on any thread.
    """

    def __init__(
        self,
        finish: Callable[[Exception | None], None],
        deadline: float | None = None,
        survives: tuple[type[Exception], ...] = (),
        progress: Callable[[list[Task]], None] | None = None,
    ) -> None:
        self.finish = finish
        self.deadline = math.inf if deadline is None else deadline
        self.survives = survives  # The errors that fail only their own task.
        self.progress = progress  # Is told of finished tasks, in groups.
        self.number = next(_numbers)
        self.waiting: collections.deque[Task] = collections.deque()
        self.finished: list[Task] = []  # Since the last `progress`.
        self.running = 0
        self.is_whole = False  # No more tasks will come.
        self.is_cancelled = self.is_over = False


class FairQueue:
    """The submission with the fewest tasks running goes first, and of those the oldest.

    No call looks at every submission: those with a task running are at most as many as the slots.
    """

    def __init__(self) -> None:
        self.tasks = self.slots = 0
        # By the kind of their next task: heaps of those with nothing running.
        self._idle: dict[str, list[tuple[int, Submission]]] = collections.defaultdict(list)
        self._queued_idle: set[Submission] = set()
        self._started: dict[Submission, None] = {}

    @property
    def has_idle(self) -> bool:
        """Whether some submission waits with nothing running."""
        return bool(self._queued_idle)

    def add(self, submission: Submission, tasks: Sequence[Task], at_front: bool = False) -> None:
        (submission.waiting.extendleft if at_front else submission.waiting.extend)(tasks)
        self.tasks += len(tasks)
        self.slots += sum([task.slots for task in tasks])
        self.place(submission)

    def drop(self, submission: Submission) -> None:
        self.tasks -= len(submission.waiting)
        self.slots -= sum([task.slots for task in submission.waiting])
        submission.waiting.clear()
        self._started.pop(submission, None)

    def place(self, submission: Submission) -> None:
        """For when a submission has got waiting tasks, or lost its last running one."""
        if not submission.waiting:
            return
        if submission.running:
            self._started[submission] = None
        elif submission not in self._queued_idle:
            self._started.pop(submission, None)
            self._queued_idle.add(submission)
            heapq.heappush(self._idle[submission.waiting[0].kind], (submission.number, submission))

    def offer(self, admit: Callable[[Submission, Task], bool]) -> None:
        """Behind a task that `admit` refuses, its kind waits: narrow tasks would keep a wide one out."""
        refused = {kind for kind, heap in tuple(self._idle.items()) if not self._offer_idle(heap, admit)}
        for submission in self._by_turns(refused):
            if not self._take(submission, admit):
                refused.add(submission.waiting[0].kind)

    def _offer_idle(
        self, heap: list[tuple[int, Submission]], admit: Callable[[Submission, Task], bool]
    ) -> bool:
        while heap:
            submission = heap[0][1]
            if submission.waiting and not self._take(submission, admit):
                return False
            heapq.heappop(heap)
            self._queued_idle.remove(submission)
            self.place(submission)
        return True

    def _by_turns(self, refused: set[str]) -> Iterator[Submission]:
        turns = [(submission.running, submission.number, submission) for submission in self._started]
        heapq.heapify(turns)
        while turns:
            submission = turns[0][2]
            if submission.waiting and submission.waiting[0].kind not in refused:
                yield submission
                heapq.heapreplace(turns, (submission.running, submission.number, submission))
                continue
            heapq.heappop(turns)
            if not submission.waiting:
                del self._started[submission]

    def _take(self, submission: Submission, admit: Callable[[Submission, Task], bool]) -> bool:
        if not admit(submission, submission.waiting[0]):
            return False
        self.tasks -= 1
        self.slots -= submission.waiting.popleft().slots
        submission.running += 1
        return True
