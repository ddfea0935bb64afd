"""Cuts a request into chunks of rows, and runs them in turn or, if there are many, one on each core."""

import concurrent.futures
import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .config import WEIGHTS_FILE, Config
from .engine import Engine

_CHUNK_BYTES = 2**30
_CHUNK_ROWS = 128
_ROWS_PER_CORE = 32
# Sessions cannot share packed weights, so running side by side takes a second copy. A larger model
# would gain little for it: its products are long enough to split well among threads.
_LARGEST_COPIED_BYTES = 2**30

RowProperty = Callable[[int], int]


class Scheduler:
    def __init__(
        self, directory: str, config: Config, threads: int | None, providers: Sequence[Any] | None
    ) -> None:
        self.engine = Engine(directory, config, threads, providers)
        self._directory = os.path.abspath(directory)
        self._weights = self._weights_identity()
        self._cores = threads or _usable_cores()
        self._lock = threading.Lock()
        self._one_thread_engine: Engine | None = None

    def run(
        self,
        answer: Callable[[Engine, list[int]], None],
        count: int,
        size: RowProperty,
        group: RowProperty = lambda row: 0,
    ) -> None:
        """Calls `answer` on chunks of `count` rows. `size` is a row's memory; a chunk has one `group`."""
        order = sorted(range(count), key=lambda row: (group(row), -size(row)))
        engine = self._side_by_side_engine() if count >= 2 * _ROWS_PER_CORE * self._cores else None
        if engine is None:
            for rows in _chunks(order, size, group, _CHUNK_BYTES, _CHUNK_ROWS):
                answer(self.engine, rows)
            return
        chunks = _chunks(order, size, group, _CHUNK_BYTES // self._cores, _ROWS_PER_CORE)
        with concurrent.futures.ThreadPoolExecutor(self._cores) as pool:
            list(pool.map(functools.partial(answer, engine), chunks))

    def _side_by_side_engine(self) -> Engine | None:
        """Threads that split every op mostly wait for each other, and the small ops do not split at all."""
        if self._cores == 1 or not self.engine.is_on_cpu or self._weights[0] > _LARGEST_COPIED_BYTES:
            return None
        with self._lock, contextlib.suppress(OSError):
            # The export may have been deleted since it was loaded, or another put in its place.
            if self._one_thread_engine is None and self._weights_identity() == self._weights:
                self._one_thread_engine = Engine(self._directory, self.engine.config, 1, None)
        return self._one_thread_engine

    def _weights_identity(self) -> tuple[int, int, int]:
        found = os.stat(os.path.join(self._directory, WEIGHTS_FILE))
        return found.st_size, found.st_ino, found.st_mtime_ns


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _chunks(
    order: list[int], size: RowProperty, group: RowProperty, most_bytes: int, most_rows: int
) -> Iterator[list[int]]:
    """A few rows of like size and of one group at a time, to bound memory and padding."""
    for _, members in itertools.groupby(order, group):
        waiting = list(members)
        while waiting:
            fitting = min(max(most_bytes // size(waiting[0]), 1), most_rows)
            yield waiting[:fitting]
            del waiting[:fitting]
