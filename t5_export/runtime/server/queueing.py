"""How requests share the server: places in the queue, and turns at the interpreter."""

import concurrent.futures
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ..api.cancellation import ON_CHECKPOINT, checkpoint
from .errors import Refusal
from .inbox import Inbox

_Result = TypeVar("_Result")

# Of all documents in translation at once. Each character takes about 60 bytes, and more in dense markup.
MAX_DOCUMENT_CHARACTERS = 10_000_000
_SMALL_DOCUMENT = 10_000  # It is let in all the same, so that large ones cannot shut everyone out.
_TURN_SECONDS = 0.005  # The interpreter's own switch interval.


class Queue:
    """A request holds a place from the end of its upload until the last of its work has stopped.

    So a client that is slow to send or to read keeps nobody out, and one that hangs up gains nothing.
    """

    def __init__(self, places: int) -> None:
        self._places = places
        self._characters: dict[object, int] = {}  # Of each holder's documents.

    def require_room(self) -> None:
        if len(self._characters) >= self._places:
            raise Refusal(429, f"{len(self._characters)} requests are waiting: try again")

    def enter(self, holder: object) -> None:
        self.require_room()
        self._characters[holder] = 0

    def add_documents(self, holder: object, characters: int) -> None:
        held = sum(self._characters.values())
        if characters > _SMALL_DOCUMENT and held + characters > MAX_DOCUMENT_CHARACTERS:
            raise Refusal(429, f"documents of {held} characters are being translated: try again")
        self._characters[holder] = characters

    def leave(self, holder: object) -> None:
        self._characters.pop(holder, None)


class _Turn(NamedTuple):
    ends: float
    given_up: threading.Event


class Workers:
    """Runs each job in a thread of its own, since a job may wait for the model for minutes.

    Every busy thread would make the event loop wait longer for the GIL. So they take turns, and a turn
    begins only once the loop has done what it had to do. It lapses, so a thread that blocks holds up nobody.
    """

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._line = threading.Lock()  # Its holder is the next to have a turn.
        self._turn = _Turn(0.0, threading.Event())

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
            self._inbox.post(threading.Event.set, loop_is_free := threading.Event())
            loop_is_free.wait(1)  # It may have ended.
            self._turn = _Turn(time.monotonic() + _TURN_SECONDS, threading.Event())
            return self._turn
