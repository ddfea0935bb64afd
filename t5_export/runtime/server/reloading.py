"""The version that is being served, and the switch to another."""

import asyncio
import dataclasses
import math
import os
from collections.abc import Callable, Iterator, Mapping

from .. import versions
from ..api.signatures import Signature, TensorSpec
from . import heap
from .errors import CannotServe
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


class _BreaksClients(CannotServe):
    """The version is sound, but does not answer all that the running one does."""


@dataclasses.dataclass(frozen=True)
class _Failure:
    identity: str | None  # None where the manifest could not be read.
    cause: str
    pause: float
    retry_at: float


class Watcher:
    """Follows the newest version beside the one that was loaded first, even to an earlier number."""

    def __init__(self, first_version: str, loader: Loader, settings: Settings) -> None:
        self._directory = os.path.dirname(first_version.rstrip("/"))
        self._loader = loader
        self._settings = settings
        self._failures: dict[str, _Failure] = {}
        self._now = 0.0

    async def run(self, models: Models, count: Callable[[str], None]) -> None:
        """`count` is told each result: "switched" or "refused"."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            self._now = asyncio.get_running_loop().time()
            if model := await asyncio.to_thread(self._successor, models.current, count):
                models.switch_to(model)
                count("switched")
                say(f"Now serving version {model.version}")

    def _successor(self, current: Model, count: Callable[[str], None]) -> Model | None:
        try:
            found = versions.numbered(self._directory, self._loader.files)
        except Exception as error:  # A bucket's errors have no narrower base.
            self._note_failure(self._directory, None, error)
            return None
        self._failures = {version: self._failures[version] for version in found if version in self._failures}
        for version in reversed(found):
            if model := self._try(version, current, count):
                return model
            if versions.number_of(version) == current.version:
                break  # It has not been moved away, so the earlier ones stay retired.
        return None

    def _try(self, version: str, current: Model, count: Callable[[str], None]) -> Model | None:
        identity, failure = None, self._failures.get(version)
        try:
            if not self._loader.is_complete(version):
                return None
            identity = self._loader.identity(version)
            if (versions.number_of(version), identity) == (current.version, current.identity):
                return None
            if failure and failure.identity == identity and self._now < failure.retry_at:
                return None
            model = self._loader.load(version, self._settings, checks_first=True)
            if losses := list(_losses(current.service.signatures, model.service.signatures)):
                model.service.close()
                raise _BreaksClients(
                    f"{version} would break the clients of version {current.version}: {'; '.join(losses)}.\n"
                    "To serve it all the same, restart the server."
                )
            return model
        except Exception as error:  # Whatever it is, the present version must go on.
            if self._note_failure(version, identity, error):
                count("refused")
            return None

    def _note_failure(self, path: str, identity: str | None, error: Exception) -> bool:
        """Whether it is news. A damaged version is tried again, since it may be in mid-copy."""
        last = self._failures.get(path)
        pause = min(2 * last.pause, _LONGEST_RETRY_SECONDS) if last else POLL_SECONDS
        is_final = isinstance(error, _BreaksClients) and identity
        self._failures[path] = _Failure(
            identity, str(error), pause, math.inf if is_final else self._now + pause
        )
        is_news = last is None or last.cause != str(error)
        if is_news:
            say(f"warning: refused to switch versions, and the present one goes on: {error}")
        return is_news


def _losses(running: Mapping[str, Signature], new: Mapping[str, Signature]) -> Iterator[str]:
    """What a request that works on the running version would miss in the new one."""
    for name, before in running.items():
        if name not in new:
            yield f"it has no signature {name}"
            continue
        if new[name].inputs.keys() != before.inputs.keys():
            yield f"its {name} takes {', '.join(new[name].inputs)} and not {', '.join(before.inputs)}"
        for output, spec in before.outputs.items():
            if output not in new[name].outputs:
                yield f"its {name} has no output {output}"
            elif _kind(new[name].outputs[output]) != _kind(spec):
                yield f"the output {output} of its {name} has another type or rank"


def _kind(spec: TensorSpec) -> tuple[bool, int | None]:
    """As much of a tensor as shows in JSON."""
    return spec.dtype == "string", None if spec.shape is None else len(spec.shape)
