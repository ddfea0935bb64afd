"""Keeps a model busy in the background, so that the main thread reads, writes and hears Ctrl-C meanwhile."""

import collections
import concurrent.futures
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from t5_export.runtime.api.calls import Call, Kind, Result
from t5_export.runtime.api.model import Model
from t5_export.runtime.api.options import Options

_Item = TypeVar("_Item")

# Finished calls wait for an earlier one that has a long output. So many windows of them may.
_WINDOWS_HELD = 8


class Pace(NamedTuple):
    rows: int  # Of one call.
    window: Callable[[], int]  # How many unfinished calls keep the model busy. A cluster's changes.

    def overlapped(
        self, batches: Iterable[list[_Item]], start: Callable[[list[_Item]], Future[Any] | None]
    ) -> Generator[tuple[list[_Item], Any], None, None]:
        """Each batch with its result, in order. An empty batch asks for every result that is still due."""
        due: collections.deque[tuple[list[_Item], Future[Any] | None]] = collections.deque()

        def results(has_room: Callable[[int], bool]) -> Iterator[tuple[list[_Item], Any]]:
            while due:
                unfinished = [future for _, future in due if future and not future.done()]
                batch, oldest = due[0]
                if oldest not in unfinished:
                    due.popleft()
                    yield batch, oldest and oldest.result()
                elif has_room(len(unfinished)):
                    return
                else:
                    concurrent.futures.wait(unfinished, return_when=concurrent.futures.FIRST_COMPLETED)

        def can_take_more(unfinished: int) -> bool:
            window = self.window()
            return unfinished < window and len(due) < _WINDOWS_HELD * window

        try:
            for batch in batches:
                if batch:
                    due.append((batch, start(batch)))
                yield from results(can_take_more if batch else lambda _: False)
            yield from results(lambda _: False)
        finally:
            for _, future in due:
                if future:
                    future.cancel()


class Wrapper(Model):
    """Stands before a model, which stays its opener's to close."""

    def __init__(self, model: Model) -> None:
        self.signatures, self.policy = model.signatures, model.policy
        self._model, self.kinds, self.gives_tokens = model, model.kinds, model.gives_tokens

    def options(self, chosen: Mapping[str, Any], kind: Kind = Kind.GENERATE) -> Options:
        return self._model.options(chosen, kind)

    def submit(self, call: Call) -> Future[list[Result]]:
        return self._model.submit(call)

    def close(self) -> None:
        pass


def in_background(work: Callable[[], _Item]) -> Future[_Item]:
    """Unlike an executor's thread, this one does not hold up the process's end."""
    future: Future[_Item] = Future()

    def run() -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
