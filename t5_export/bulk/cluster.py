"""The workers of a Dask cluster, as one model."""

import concurrent.futures
import contextlib
import logging
import os
import pickle
import pkgutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from operator import attrgetter, methodcaller
from typing import Any

from t5_export.artifacts.references import Reference
from t5_export.bulk import worker
from t5_export.bulk.pacing import in_background
from t5_export.errors import ExportError, InputError
from t5_export.runtime.api.calls import Call, Kind, Placement, Result
from t5_export.runtime.api.model import Model
from t5_export.runtime.api.options import Options
from t5_export.system import isolation, packages, streams

_SECONDS_BETWEEN_LOOKS = 15


class _Deferred:
    """Calls the function when it is unpickled.

    Dask is given only `pickle.loads` and bytes. So the scheduler needs no t5_export, users' text is never
    taken for a task's name, and a worker that lacks the package fails its task and does not hang on it.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class Cluster(Model):
    """Calls are cut as on one machine, so the answers are the same. Dask repeats a lost worker's."""

    def __init__(self, version: str, placement: Placement, address: str) -> None:
        self._dask = packages.import_extra("distributed", "dask", "--scheduler")
        if not os.environ.get(isolation.VERBOSE_VARIABLE):
            logging.getLogger("distributed").setLevel(logging.ERROR)
        self._address, self._export = address, Reference.to(version, placement)
        self._checked: set[str] = set()
        self._options: dict[str, Options] = {}
        self._is_empty = self._was_paused = False
        self._looking, self._last_look = threading.Lock(), time.monotonic()
        try:
            self._client = self._dask.Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"cannot reach a Dask scheduler at {address}: {error}\n"
                "Give the address that `dask scheduler` printed, as in tcp://HOST:8786."
            ) from error
        try:
            self.window()
            described = self._send(attrgetter("signatures", "policy", "kinds", "gives_tokens", "dtype"))
            self.signatures, self.policy, self.kinds, self.gives_tokens, self.dtype = described.result()
        except BaseException:
            in_background(self.close)
            raise

    def window(self) -> int:
        """How many unfinished calls keep it busy."""
        with self._explained():  # Asked each time, since workers come and go.
            threads = self._client.nthreads()
            if not threads and not self._is_empty:
                streams.warn(f"Waiting for a worker: start one with `dask worker {self._address}`.")
            self._is_empty = not threads
            self._check(threads.keys() - self._checked)
        return 2 * max(sum(threads.values()), 1)

    def options(self, chosen: Mapping[str, Any], kind: Kind = Kind.GENERATE) -> Options:
        """A worker is asked, since only a loaded SavedModel knows which it takes."""
        if (key := repr((chosen, kind))) not in self._options:
            self._options[key] = self._send(methodcaller("options", dict(chosen), kind)).result()
        return self._options[key]

    def submit(self, call: Call) -> Future[list[Result]]:
        """A call must have no listener."""
        return self._send(methodcaller("answer", call))

    def close(self) -> None:
        self._client.close()

    def _send(self, ask: Callable[[Model], Any]) -> Future[Any]:
        task = pickle.dumps(_Deferred(worker.run, worker.VERSION, self._export, ask))
        with self._explained():
            sent = self._client.submit(pickle.loads, task, pure=False)

        def result() -> Any:
            with self._explained():
                while True:
                    try:
                        return sent.result(_SECONDS_BETWEEN_LOOKS)
                    except TimeoutError:
                        if sent.status == "error":
                            raise
                        self._look()

        return in_background(result)

    def _look(self) -> None:
        """For why no answer comes. Every waiting call asks, and one look serves them all."""
        with self._looking:
            if time.monotonic() - self._last_look >= _SECONDS_BETWEEN_LOOKS:
                self.window()
                paused = self._client.run(worker.is_paused, on_error="ignore").values()
                is_paused = bool(paused) and all(paused)
                if is_paused and self._was_paused:  # Dask waits for memory to be freed; a model's never is.
                    raise ExportError(f"every worker has paused for lack of memory.\n{worker.MORE_MEMORY}")
                self._was_paused, self._last_look = is_paused, time.monotonic()

    def _check(self, addresses: set[str]) -> None:
        """The first question is the standard library's, which any worker can answer."""
        if not addresses:
            return
        for address, found in self._ask(addresses, pkgutil.resolve_name, f"{worker.__name__}:VERSION"):
            if found != worker.VERSION:
                has = f"has t5-export {found}" if isinstance(found, str) else f"lacks that version ({found})"
                raise InputError(
                    f"this is t5-export {worker.VERSION}, and the worker at {address} {has}.\n"
                    + worker.INSTALL
                )
        for address, fault in self._ask(addresses, worker.check, self._export):
            if fault:
                raise InputError(f"the worker at {address} cannot run this export: {fault}")
        self._checked |= addresses

    def _ask(self, addresses: set[str], function: Callable[..., Any], argument: Any) -> list[tuple[str, Any]]:
        """Each worker's answer or error, but for those that have just gone."""
        found = self._client.run(function, argument, workers=sorted(addresses), on_error="return")
        return [(address, x) for address, x in found.items() if not isinstance(x, OSError)]

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ExportError:
            raise
        except self._dask.KilledWorker as error:
            raise ExportError(
                "several workers died on the same rows.\nGive each worker more memory, and read its log."
            ) from error
        except ImportError as error:
            raise InputError(f"a worker lacks a package: {error}.\n{worker.INSTALL}") from error
        except (Exception, concurrent.futures.CancelledError) as error:
            is_lost = isinstance(error, OSError | concurrent.futures.CancelledError)
            if not is_lost and self._client.status == "running":
                raise
            raise ExportError(
                f"the cluster at {self._address} stopped answering ({type(error).__name__}).\nStart it again."
            ) from error
