"""How requests share the process: places in the queue, turns at the interpreter, and the heap."""

import asyncio
import collections
import concurrent.futures
import ctypes
import gc
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ..api.cancellation import ON_CHECKPOINT, checkpoint
from .wire import HttpError

_Result = TypeVar("_Result")

# Of all documents in translation at once. Each character takes about 60 bytes, and more in dense markup.
MAX_DOCUMENT_CHARACTERS = 10_000_000
_SMALL_DOCUMENT = 10_000  # It is let in all the same, so that large ones cannot shut everyone out.
# A full garbage collection holds the GIL, for 0.15 s a million characters in translation. So above this many
# it is put off, though only for so many lesser collections, lest garbage pile up under a steady load.
_COLLECTED_CHARACTERS, _MOST_PUT_OFF = 500_000, 1000
_USUAL_THRESHOLDS = gc.get_threshold()
_TURN_SECONDS = 0.005  # The interpreter's own switch interval.
_TRIM_SECONDS = 0.5
_M_ARENA_MAX = -8
# A full queue has 512 threads, whose usual 8 MB would all count against a `ulimit` of 4 GB. The deepest
# JSON that Python parses fits in 3 MB.
_STACK_BYTES = 2**22


class Queue:
    """A request holds a place from the end of its upload until the last of its work has stopped.

    So a client that is slow to send or to read keeps nobody out, and one that hangs up gains nothing.
    Among several models, each may have `places`, of twice as many. But none gets a place while it has more
    than are left, so there is always room for another.
    """

    def __init__(self, places: int, has_several: bool = False) -> None:
        self._places = 2 * places if has_several else places
        self.is_closed = False  # The server is shutting down.
        self._characters: dict[object, int] = {}  # Of each holder's documents.
        self._models: dict[object, str] = {}  # Of the holders that have chosen among several.
        self._taken: collections.Counter[str] = collections.Counter()  # By model.

    def require_room(self) -> None:
        if len(self._characters) >= self._places:
            raise HttpError(429, f"{len(self._characters)} requests are waiting: try again")

    def enter(self, holder: object) -> None:
        self.require_room()
        self._characters[holder] = 0

    def assign(self, holder: object, model: str) -> None:
        """For a holder that has entered, once its body has told which model it wants."""
        if (taken := self._taken[model]) >= self._places - len(self._models):
            raise HttpError(429, f"{taken} requests are waiting for {model}: try again")
        self._models[holder] = model
        self._taken[model] += 1

    def add_documents(self, holder: object, characters: int) -> None:
        held = sum(self._characters.values())
        if characters > _SMALL_DOCUMENT and held + characters > MAX_DOCUMENT_CHARACTERS:
            raise HttpError(429, f"documents of {held} characters are being translated: try again")
        self._characters[holder] = characters
        if held <= _COLLECTED_CHARACTERS < held + characters:
            gc.set_threshold(*_USUAL_THRESHOLDS[:2], gc.get_count()[2] + _MOST_PUT_OFF)

    def leave(self, holder: object) -> None:
        if holder in self._models:
            self._taken[self._models.pop(holder)] -= 1
        if self._characters.pop(holder, 0) and sum(self._characters.values()) <= _COLLECTED_CHARACTERS:
            gc.set_threshold(*_USUAL_THRESHOLDS)


class _Turn(NamedTuple):
    ends: float
    given_up: threading.Event


class Workers:
    """Runs each job in a thread of its own, since a job may wait for the model for minutes.

    Every busy thread would make the event loop wait longer for the GIL. So they take turns, and a turn
    begins only once the loop has done what it had to do. It lapses, so a thread that blocks holds up nobody.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._posted: collections.deque[tuple[Callable[[Any], object], Any]] = collections.deque()
        self._is_due = False
        self._line = threading.Lock()  # Its holder is the next to have a turn.
        self._turn = _Turn(0.0, threading.Event())

    def post(self, function: Callable[[Any], object], argument: Any) -> None:
        """Has the event loop call it. A whole step's tokens wake the loop only once."""
        self._posted.append((function, argument))
        if not self._is_due and not self._loop.is_closed():
            self._is_due = True
            self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_due = False
        while self._posted:
            function, argument = self._posted.popleft()
            function(argument)

    def start(self, job: Callable[[], _Result], stop: threading.Event) -> concurrent.futures.Future[_Result]:
        """Once `stop` is set, the job's next checkpoint raises."""
        thread = concurrent.futures.ThreadPoolExecutor(1)
        future = thread.submit(self._run, job, stop)
        thread.shutdown(wait=False)
        return future

    def _run(self, job: Callable[[], _Result], stop: threading.Event) -> _Result:
        turn = _Turn(0.0, threading.Event())

        def take_turns() -> None:
            nonlocal turn
            if time.monotonic() > turn.ends and not stop.is_set():
                turn = self._next_turn(stop)
            if stop.is_set():
                raise concurrent.futures.CancelledError

        ON_CHECKPOINT.set(take_turns)
        try:
            checkpoint()
            return job()
        finally:
            turn.given_up.set()

    def _next_turn(self, stop: threading.Event) -> _Turn:
        with self._line:
            if stop.is_set():
                return _Turn(0.0, threading.Event())
            self._turn.given_up.wait(self._turn.ends - time.monotonic())
            self.post(threading.Event.set, loop_is_free := threading.Event())
            loop_is_free.wait(1)  # It may have ended.
            self._turn = _Turn(time.monotonic() + _TURN_SECONDS, threading.Event())
            return self._turn


def keep_threads_small() -> None:
    """Under glibc, each thread that comes and goes would leave freed memory behind in a heap of its own."""
    threading.stack_size(_STACK_BYTES)
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def trim_heap_soon() -> None:
    """After a large request. Its data is freed only once its reply has gone."""
    loop = asyncio.get_running_loop()
    loop.call_later(_TRIM_SECONDS, loop.run_in_executor, None, trim_heap)
