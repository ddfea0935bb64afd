"""Regular expressions and JSON schemas. Each is followed by a process of its own, which `worker` runs.

A process is asked about a whole output at a time. So it holds nothing that cannot be made again, and any
number of rules can share a limited number of processes.
"""

import collections
import concurrent.futures
import contextlib
import importlib.util
import os
import pickle
import selectors
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from ...api.cancellation import checkpoint
from ...api.errors import OptionError
from ..controls import mask_for
from . import worker
from .spelling import Spelling

_REMEMBERED, _REMEMBERED_BYTES = 16, 128 * 2**20  # Of the latest rules, whether or not they are in use.
_MOST_PROCESSES, _MOST_BYTES = 256, 2**30  # Of all rules together.
_MOST_COMPILING = 4
# Of a step's masks, to share a round trip. With more, the one row that waits would pass for a slow one.
_MOST_AT_ONCE = 16
_REMEMBERED_MASKS, _MOST_EXPECTED = 128, 1024  # Of each rule.
_STOP_SECONDS = 0.02  # How often a wait looks at `stop`.
_STUCK_SECONDS = 60  # By the clock, should a process ever hang without working.
_TOO_COSTLY = (
    "{option} takes more than {seconds:g} s or {size} MB {task}, or is nested too deeply: simplify it"
)

Rule = tuple[str, str, tuple[str, ...]]  # A regex or a schema, and banned words.


def check(stop: threading.Event | None) -> None:
    checkpoint()
    if stop is not None and stop.is_set():
        raise concurrent.futures.CancelledError


class Matcher:
    """One output's place in a grammar."""

    def __init__(self, grammar: "_Grammar", ids: bytes = b"", may_open: bool = True) -> None:
        self._grammar, self._ids, self._may_open = grammar, ids, may_open
        self._mask: np.ndarray | None = None

    def mask(self) -> np.ndarray:
        if self._mask is None:
            self._mask = self._grammar.mask(self._ids)
        return self._mask | self._grammar.processes.opening if self._may_open else self._mask

    def take(self, token: int) -> bool:
        spelling, self._may_open = self._grammar.processes.spelling, False
        if not spelling.tokens[token] and token not in spelling.special.stops:
            return True
        try:
            is_allowed = bool(int(self.mask()[token // 32]) >> token % 32 & 1)
        except OptionError:
            return False
        if spelling.tokens[token]:
            self._ids, self._mask = self._ids + struct.pack("I", token), None
            if is_allowed:
                self._grammar.expect(self._ids)
        return is_allowed

    def allows(self, ids: Sequence[int]) -> bool:
        """Whether the output may end after those ids."""
        processes = self._grammar.processes
        written = [token for token in ids if processes.spelling.tokens[token]]
        try:
            mask = self._grammar.mask(self._ids + struct.pack(f"{len(written)}I", *written))
        except OptionError:
            return False
        return bool((mask & processes.stops).any())

    def copy(self) -> "Matcher":
        copy = Matcher(self._grammar, self._ids, self._may_open)
        copy._mask = self._mask
        return copy


class Grammars:
    """One model's. Safe to use from several threads."""

    def __init__(self, spelling: Spelling) -> None:
        if not importlib.util.find_spec("llguidance"):
            raise OptionError(
                "regex and json_schema need llguidance: pip install llguidance, or the `constraints` extra"
            )
        if not hasattr(os, "fork"):
            raise OptionError("regex and json_schema need Linux or macOS: on Windows, use WSL")
        self._processes = _Processes(spelling)
        self._compiling = threading.Semaphore(_MOST_COMPILING)
        self._lock = threading.Lock()
        self._latest: dict[Rule, _Grammar] = {}  # The oldest first.

    def matcher(self, rule: Rule, stop: threading.Event | None) -> Matcher:
        """At the start of an output."""
        with self._lock:
            grammar = self._latest.get(rule)
        if not (grammar and grammar.process.is_running):
            check(stop)
            while not self._compiling.acquire(timeout=_STOP_SECONDS):
                check(stop)
            try:
                grammar = _Grammar(self._processes, rule, stop or threading.Event())
            finally:
                self._compiling.release()
        with self._lock:  # A rule's process ends once neither this nor an output refers to it.
            latest = self._latest
            latest.pop(rule, None)
            latest[rule] = grammar
            while (
                len(latest) > _REMEMBERED or sum(x.process.size for x in latest.values()) > _REMEMBERED_BYTES
            ):
                del latest[next(iter(latest))]
        return Matcher(grammar)


class _Grammar:
    """A compiled rule, which all outputs under it share."""

    def __init__(self, processes: "_Processes", rule: Rule, stop: threading.Event | None) -> None:
        self.processes, self._rule = processes, rule
        self._lock = threading.Lock()
        self._failure = ""
        self._masks: dict[bytes, np.ndarray | str] = {}  # Or why there is none. The oldest first.
        self._expected: collections.deque[bytes] = collections.deque(maxlen=_MOST_EXPECTED)
        try:
            self._first = self._start(worker.COMPILE_SECONDS, stop)
        except (ConnectionError, TimeoutError):
            raise OptionError(self._too_costly(worker.COMPILE_SECONDS, "to compile")) from None

    def expect(self, ids: bytes) -> None:
        """Its mask will soon be needed."""
        self._expected.append(ids)

    def mask(self, ids: bytes) -> np.ndarray:
        """What may follow those ids, each of four bytes. Raises OptionError if nothing may."""
        if not ids:
            return self._first
        with self._lock:
            if (mask := self._masks.get(ids)) is None:
                asked = {ids: None}
                while self._expected and len(asked) < _MOST_AT_ONCE:
                    if (other := self._expected.popleft()) not in self._masks:
                        asked[other] = None
                self._masks.update(zip(asked, self._ask(list(asked)), strict=True))
                mask = self._masks[ids]
                while len(self._masks) > _REMEMBERED_MASKS:
                    del self._masks[next(iter(self._masks))]
        if isinstance(mask, str):
            raise OptionError(mask)
        return mask

    def _ask(self, outputs: list[bytes]) -> list[np.ndarray | str]:
        tries = 0
        while not self._failure:
            try:
                # Other rows wait for this mask, so to compile again may take no longer than a mask.
                if not self.process.is_running:
                    self._start(worker.MASK_SECONDS, None)
                return self._exchange(outputs, len(outputs), None)
            except (ConnectionError, TimeoutError):
                # One that was ended to make room gets one more try.
                if not self.process.was_evicted or (tries := tries + 1) > 1:
                    self._failure = self._too_costly(worker.MASK_SECONDS, "to follow")
        raise OptionError(self._failure)

    def _start(self, seconds: float, stop: threading.Event | None) -> np.ndarray:
        self.process = self.processes.start(stop)
        [first] = self._exchange((*self._rule, seconds), 1, stop)
        if isinstance(first, str):
            raise OptionError(first)
        return first

    def _exchange(self, request: object, count: int, stop: threading.Event | None) -> list[np.ndarray | str]:
        size = self.process.size
        answers = self.process.ask(request, count, stop)
        if self.process.size > size:
            self.processes.make_room()
        return [self._mask_in(*answer) for answer in answers]

    def _mask_in(self, kind: int, content: bytes) -> np.ndarray | str:
        if kind == worker.REFUSED:
            return content.decode()
        mask = np.frombuffer(content, np.uint32)
        return mask | self.processes.stops if kind == worker.MAY_END else mask

    def _too_costly(self, seconds: float, task: str) -> str:
        option = "regex" if self._rule[0] else "json_schema"
        return _TOO_COSTLY.format(option=option, seconds=seconds, size=worker.MOST_BYTES >> 20, task=task)


class _Process:
    """One rule's process, which ends when its socket is closed."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._answers = connection, connection.makefile("rb", 2**16)
        connection.settimeout(None)  # Python's own would cost each mask two more system calls.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _STUCK_SECONDS, 0))
        weakref.finalize(self, _close, self._answers.close, connection.close)
        self.is_running, self.was_evicted = True, False
        self.size, self.last_used = 0, time.monotonic()
        (self._pid,) = struct.unpack("<I", self._read(4))

    def ask(self, request: object, count: int, stop: threading.Event | None) -> list[tuple[int, bytes]]:
        """Raises OSError if the process has ended, or hangs."""
        self.last_used = time.monotonic()
        try:
            self._connection.sendall(pickle.dumps(request))
            if stop is not None:  # Only a first compilation can be stopped.
                _wait(self._connection, stop)
            answers = []
            for _ in range(count):
                kind, self.size, length = worker.ANSWER.unpack(self._read(worker.ANSWER.size))
                answers.append((kind, self._read(length)))
            return answers
        except BaseException as error:
            if not isinstance(error, ConnectionError):  # Stopped or interrupted, while it still works.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._pid, signal.SIGKILL)
            self.is_running, self.size = False, 0
            raise

    def evict(self) -> None:
        self.was_evicted, self.is_running, self.size = True, False, 0
        with contextlib.suppress(OSError):  # It may have just ended.
            self._connection.shutdown(socket.SHUT_RDWR)

    def _read(self, length: int) -> bytes:
        if (content := self._answers.read(length)) is None:
            raise TimeoutError
        if len(content) < length:
            raise ConnectionResetError
        return content


class _Processes:
    """Has the worker fork them, and keeps their number and their memory within limits."""

    def __init__(self, spelling: Spelling) -> None:
        self.spelling, words = spelling, spelling.mask_words
        self.stops = mask_for(spelling.special.stops, words)
        # Such as BART's <s>, which has no text and which the model expects to write first.
        self.opening = mask_for([token for token in spelling.opening if not spelling.tokens[token]], words)
        self._lock, self._starting = threading.Lock(), threading.Lock()
        self._all: weakref.WeakSet[_Process] = weakref.WeakSet()
        self._worker: subprocess.Popen[bytes] | None = None

    def start(self, stop: threading.Event | None) -> _Process:
        ours, theirs = socket.socketpair()
        try:
            with theirs, self._starting:
                if self._worker is None or self._worker.poll() is not None:
                    self._start_worker()
                socket.send_fds(self._connection, [b"."], [theirs.fileno()])
            process = _Process(ours)
        except ConnectionError:
            ours.close()
            raise RuntimeError(f"{sys.executable} could not start a process for a rule: see stderr") from None
        with self._lock:
            self._all.add(process)
        self.make_room()
        return process

    def make_room(self) -> None:
        with self._lock:
            running = sorted((x for x in self._all if x.is_running), key=lambda x: x.last_used)
            for process in running[:-_MOST_PROCESSES]:
                process.evict()
            while sum(process.size for process in running) > _MOST_BYTES:
                max(running, key=lambda process: process.size).evict()

    def _start_worker(self) -> None:
        spelling = self.spelling
        tokens = spelling.tokens + [b""] * (32 * spelling.mask_words - len(spelling.tokens))
        tokens[spelling.special.unknown] = b""
        self._worker = None
        self._connection, theirs = socket.socketpair()
        with theirs:  # In a session of its own, it is not reached by a terminal's Ctrl-C.
            started = subprocess.Popen(
                [sys.executable, "-P", "-S", worker.__file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        weakref.finalize(self, _close, self._connection.close, started.kill, started.wait)
        vocabulary = tokens, spelling.alphabet, spelling.opens_with_space
        self._connection.sendall(pickle.dumps((list(map(str, sys.path)), *vocabulary)))
        if not self._connection.recv(1):
            raise ConnectionResetError
        self._worker = started


def _wait(connection: socket.socket, stop: threading.Event) -> None:
    """Until there is something to read."""
    deadline = time.monotonic() + _STUCK_SECONDS
    with selectors.PollSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        while not selector.select(_STOP_SECONDS):
            check(stop)
            if time.monotonic() > deadline:
                raise TimeoutError


def _close(*steps: Callable[[], object]) -> None:
    for step in steps:
        step()
