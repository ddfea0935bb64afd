"""Lets several models' schedulers share the cores, and one budget for their caches."""

import collections
import threading
import time

from ..backends.seam import PAGE, Backend

_PERMIT_SECONDS = 0.05  # At 0.02, the hand-overs among four busy T5-Smalls took twice the system time.
_MOST_TOKENS = 2**30


class Resources:
    """What is shared. Each model has a `Share` of it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.most_lanes, self.lanes = 1, 0  # That may run at once, and that do.
        self.waiting_lanes: collections.deque[threading.Event] = collections.deque()
        self.budget = 0  # In bytes, or in tokens if the user gave it.
        self.reserved: dict[Share, int] = {}  # Of the budget, by each model that has tasks running.
        self.waiting_models: dict[Share, None] = {}  # For a part of the budget, oldest first.


class Permit:
    """A lane's right to run. Lanes that wait get it in order, so a busy model starves no other."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._is_held = False
        self._ends: float | None = None  # From its first step on.

    def wait(self) -> bool:
        """Call it before each step, and again if it says that it had to wait."""
        shared = self._resources
        if self._ends is not None and shared.waiting_lanes and time.monotonic() > self._ends:
            self.end()
        if not self._is_held:
            with shared.lock:
                if has_to_wait := shared.lanes >= shared.most_lanes:
                    shared.waiting_lanes.append(given := threading.Event())
                else:
                    shared.lanes += 1
            self._is_held = True
            if has_to_wait:
                return given.wait()
        self._ends = self._ends or time.monotonic() + _PERMIT_SECONDS
        return False

    def end(self) -> None:
        shared = self._resources
        with shared.lock:
            if self._is_held and shared.waiting_lanes:
                shared.waiting_lanes.popleft().set()
            elif self._is_held:
                shared.lanes -= 1
            self._is_held, self._ends = False, None


class Share:
    """One model's part. It reserves what its tasks are expected to cache, and may outgrow that by an equal
    part of what nobody has reserved. Its scheduler calls it under its own lock.
    """

    def __init__(self, resources: Resources, backend: Backend, counts_tokens: bool) -> None:
        self.resources, self._backend = resources, backend
        self._cost = min(backend.token_bytes, 1) if counts_tokens else backend.token_bytes  # Of a token.
        resources.most_lanes = backend.share_threads()
        # This model measured the free memory last, with all the others' weights in it.
        resources.budget = backend.capacity * self._cost
        self.hold(0, is_waiting=False, is_idle=True)

    @property
    def cache_tokens(self) -> int:
        """The most that this model can have, when no other has any."""
        return self._in_tokens(self.resources.budget) if self._cost else self._backend.capacity

    def most_lanes(self) -> int:
        """More would only split its batches, since the other busy models fill the cores."""
        return max(self.resources.most_lanes // max(len(self.resources.reserved), 1), 1)

    def reserve(self, tokens: int) -> bool:
        """In all. Those that are refused get it in order, or small tasks would keep a large one out."""
        shared = self.resources
        with shared.lock:
            others = sum(shared.reserved.values()) - shared.reserved.get(self, 0)
            fits = not others or others + tokens * self._cost <= shared.budget
            if not fits or next(iter(shared.waiting_models), self) is not self:
                shared.waiting_models[self] = None
                return False
            shared.waiting_models.pop(self, None)
            shared.reserved[self] = tokens * self._cost
            return True

    def hold(self, tokens: int, is_waiting: bool, is_idle: bool) -> None:
        """Gives back what it has reserved beyond `tokens`, and sets the back end's capacity."""
        shared = self.resources
        with shared.lock:
            if not is_waiting:
                shared.waiting_models.pop(self, None)
            shared.reserved[self] = own = tokens * self._cost
            spare = max(shared.budget - sum(shared.reserved.values()), 0) // len(shared.reserved)
            if not tokens:
                del shared.reserved[self]
        if self._cost:
            capacity = max(self._in_tokens(min(own + spare, shared.budget)), PAGE)
            self._backend.resize(0 if is_idle else capacity)

    def _in_tokens(self, part: int) -> int:
        return min(part // self._cost, _MOST_TOKENS) // PAGE * PAGE
