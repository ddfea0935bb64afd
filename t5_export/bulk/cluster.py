"""Sends requests to the workers of a Dask cluster, each of which loads the export once."""

import concurrent.futures
import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from t5_export.artifacts.references import OncePerProcess, Reference
from t5_export.bulk import extras, runners
from t5_export.errors import ExportError, InputError
from t5_export.runtime.service import Reply
from t5_export.system import isolation, streams

_runners = OncePerProcess(lambda export: runners.local(export.version, export.threads))


def _describe(export: Reference) -> tuple[Any, int, bool]:
    runner = _runners.get(export)
    return dict(runner.signatures), runner.rows_per_request, runner.counts_only_in_generate


def _answer(export: Reference, signature: str, inputs: "_Opaque") -> Reply:
    return _runners.get(export).submit(signature, inputs.columns).result()


class _Opaque:
    """Dask searches plain containers for the names of its own tasks, and users' text is only text."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self.columns = columns


class ClusterRunner(runners.Runner):
    """Requests are cut as on one machine, so the answers are the same. Dask repeats a lost worker's."""

    def __init__(self, address: str, version: str, threads: int | None) -> None:
        self._dask = extras.require("distributed", "dask", "--scheduler")
        if not os.environ.get(isolation.VERBOSE_VARIABLE):
            logging.getLogger("distributed").setLevel(logging.ERROR)
        self._address, self._export = address, Reference.to(version, threads)
        try:
            self._client = self._dask.Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"cannot reach a Dask scheduler at {address}: {error}\n"
                "Give the address that `dask scheduler` printed, as in tcp://HOST:8786."
            ) from error
        try:
            with self.explained():
                if not self._client.nthreads():
                    streams.warn(f"Waiting for a worker: start one with `dask worker {address}`.")
                described = self._client.submit(_describe, self._export, pure=False).result()
        except BaseException:
            runners.in_background(self.close)
            raise
        self.signatures, self.rows_per_request, self.counts_only_in_generate = described

    def window(self) -> int:
        with self.explained():  # Asked each time, since workers come and go.
            return 2 * max(sum(self._client.nthreads().values()), 1)

    def submit(self, signature: str, inputs: Mapping[str, Any]) -> runners.Pending:
        with self.explained():
            return _Task(
                self, self._client.submit(_answer, self._export, signature, _Opaque(inputs), pure=False)
            )

    def close(self) -> None:
        self._client.close()

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except self._dask.KilledWorker as error:
            raise ExportError(
                "several workers died on the same rows.\nGive each worker more memory, and read its log."
            ) from error
        except ImportError as error:
            raise InputError(
                f"a worker lacks a package: {error}.\nInstall t5-export on every worker."
            ) from error
        except (Exception, concurrent.futures.CancelledError) as error:
            is_lost = isinstance(error, OSError | concurrent.futures.CancelledError)
            if not is_lost and self._client.status == "running":
                raise
            raise ExportError(
                f"the cluster at {self._address} stopped answering ({type(error).__name__}).\nStart it again."
            ) from error


class _Task:
    def __init__(self, runner: ClusterRunner, future: Any) -> None:
        self._runner, self._future = runner, future

    def result(self) -> Reply:
        with self._runner.explained():
            return self._future.result()

    def done(self) -> bool:
        return self._future.done()

    def cancel(self) -> None:
        self._future.release()
