"""Runs calls in the background, so that the main thread reads, writes and hears Ctrl-C meanwhile."""

import abc
import concurrent.futures
import dataclasses
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Self, TypeVar

from t5_export.artifacts import layout, loading, manifest
from t5_export.runtime.api.options import Policy
from t5_export.runtime.api.signatures import Signature
from t5_export.runtime.instance_key import with_key
from t5_export.runtime.service import Reply

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class RunnerSettings:
    threads: int | None = None
    placement: Mapping[str, str] = dataclasses.field(default_factory=dict)  # backend, device and dtype.
    scheduler: str | None = None


class Call(NamedTuple):
    """Of one signature, for a batch of rows. A row at fault gets an error of its own in the reply."""

    signature: str
    texts: Mapping[str, Sequence[str]]  # Each of the signature's inputs but `options` and `key`.
    options: Mapping[str, Any]
    only: tuple[str, ...] | None = None  # The outputs that will be read.

    @property
    def rows(self) -> int:
        return len(self.texts["inputs"])


class Runner(abc.ABC):
    signatures: Mapping[str, Signature]
    policy: Policy | None
    rows_per_call: int

    @abc.abstractmethod
    def window(self) -> int:
        """How many unfinished calls keep it busy."""

    @abc.abstractmethod
    def submit(self, call: Call) -> Future[Reply]: ...

    def wait(self, futures: Collection[Future[Any]]) -> None:
        """Until one of them is done."""
        concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_COMPLETED)

    @abc.abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        closed = in_background(self.close)
        # One step of a large model can take longer than someone who pressed Ctrl-C wants to wait.
        concurrent.futures.wait([closed], timeout=0.2 if kind is KeyboardInterrupt else None)


def in_background(work: Callable[[], _Result]) -> Future[_Result]:
    """Unlike an executor's thread, this one does not hold up the process's end."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _arguments(call: Call, signatures: Mapping[str, Signature]) -> dict[str, Any]:
    expected = signatures[call.signature].inputs
    own_options = {"options": [""] * call.rows} if "options" in expected else {}
    inputs = with_key({**call.texts, **own_options}, expected)
    return {"inputs": inputs, "options": call.options, "only": call.only, "row_errors": True}


class _OnnxRunner(Runner):
    rows_per_call = 256

    def __init__(self, version: str, settings: RunnerSettings) -> None:
        self._service = loading.load_service(version, settings.threads, **settings.placement)
        self.signatures, self.policy = self._service.signatures, self._service.policy
        self._is_on_cpu = settings.placement.get("device", "cpu") == "cpu"

    def window(self) -> int:
        return 4 if self._is_on_cpu else 16

    def submit(self, call: Call) -> Future[Reply]:
        return self._service.submit(call.signature, **_arguments(call, self.signatures))

    def close(self) -> None:
        self._service.close()


class _SavedModelRunner(Runner):
    rows_per_call = 512  # The graph sorts a call's rows by length, so a large one wastes less.

    def __init__(self, version: str, settings: RunnerSettings) -> None:
        self._model: Any = loading.load_version(version, settings.threads, **settings.placement)
        self.signatures, self.policy = self._model.signatures, self._model.policy
        self._turn = threading.Lock()

    def window(self) -> int:
        return 2

    def submit(self, call: Call) -> Future[Reply]:
        return in_background(lambda: self._answer(call))

    def _answer(self, call: Call) -> Reply:
        with self._turn:  # One call uses every thread, and two would need twice the memory.
            return self._model.answer(call.signature, **_arguments(call, self.signatures))

    def close(self) -> None:
        self._model.close()
        with self._turn:
            pass


def local(version: str, settings: RunnerSettings) -> Runner:
    manifest.read(version)  # Refuses a format from the future.
    return (_SavedModelRunner if layout.is_saved_model(version) else _OnnxRunner)(version, settings)
