"""The version that is being served, and the switch to a newer one."""

import asyncio
import dataclasses
import os
import time
from collections.abc import Callable

from .. import versions
from . import heap
from .loading import Loader, Model
from .log import say
from .settings import Settings

POLL_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 60.0


class Models:
    """New requests go to `current`. An earlier version stays loaded until its last request has ended."""

    def __init__(self, first: Model) -> None:
        self.current = first
        self.loaded = [first]
        self._closing: set[asyncio.Task[None]] = set()

    def acquire(self) -> Model:
        self.current.users += 1
        return self.current

    def release(self, model: Model) -> None:
        model.users -= 1
        self._close_if_unused(model)

    def switch_to(self, model: Model) -> None:
        earlier, self.current = self.current, model
        self.loaded.append(model)
        self._close_if_unused(earlier)

    async def close(self) -> None:
        await asyncio.gather(
            *self._closing, *(asyncio.to_thread(model.service.close) for model in self.loaded)
        )

    def _close_if_unused(self, model: Model) -> None:
        if model is not self.current and not model.users:
            self.loaded.remove(model)
            task = asyncio.create_task(_free(model))
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)


async def _free(model: Model) -> None:
    await asyncio.to_thread(model.service.close)
    del model
    await asyncio.to_thread(heap.give_back_what_is_free)


@dataclasses.dataclass(frozen=True)
class _Failure:
    cause: str
    pause: float
    retry_at: float


class Watcher:
    """Looks for newer versions beside the one that was loaded first."""

    def __init__(self, first_version: str, loader: Loader, settings: Settings) -> None:
        self._directory = os.path.dirname(first_version.rstrip("/"))
        self._loader = loader
        self._settings = settings
        self._failures: dict[str, _Failure] = {}

    async def run(self, models: Models, count: Callable[[str], None]) -> None:
        """`count` is told each result: "switched" or "refused"."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if model := await asyncio.to_thread(self._load_newer, models.current.version, count):
                models.switch_to(model)
                count("switched")
                say(f"Now serving version {model.version}")

    def _load_newer(self, current: int, count: Callable[[str], None]) -> Model | None:
        try:
            found = versions.numbered(self._directory, self._loader.files)
            newer = [
                x for x in found if (versions.number_of(x) or 0) > current and self._loader.is_complete(x)
            ]
        except OSError as error:
            self._note_failure(self._directory, error)
            return None
        self._failures = {version: self._failures[version] for version in newer if version in self._failures}
        for version in reversed(newer):
            if version in self._failures and time.monotonic() < self._failures[version].retry_at:
                continue
            try:
                return self._loader.load(version, self._settings, checks_first=True)
            except Exception as error:  # Whatever it is, the present version must go on.
                if self._note_failure(version, error):
                    count("refused")
        return None

    def _note_failure(self, path: str, error: Exception) -> bool:
        """Whether it is news. A damaged version is tried again, since it may be in mid-copy."""
        last = self._failures.get(path)
        pause = min(2 * last.pause, _LONGEST_RETRY_SECONDS) if last else POLL_SECONDS
        self._failures[path] = _Failure(str(error), pause, time.monotonic() + pause)
        is_news = last is None or last.cause != str(error)
        if is_news:
            say(f"warning: refused to switch versions, and the present one goes on: {error}")
        return is_news
