"""`--reload`: the switch to each model's newest version, and to models that come and go."""

import asyncio
import dataclasses
import math
import os
from collections.abc import Callable, Iterator

from .. import versions
from ..api.model import Model
from ..api.signatures import TensorSpec
from .catalog import Catalog
from .loading import Finder, Version, number_of
from .settings import CannotServe, Settings, say

POLL_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 60.0

Count = Callable[[str, str], None]  # Is told a model's name, and "switched" or "refused".


class _BreaksClients(CannotServe):
    """The version is sound, but does not answer all that the running one does."""


@dataclasses.dataclass(frozen=True)
class _Failure:
    identity: str | None  # None where the manifest could not be read.
    cause: str
    pause: float
    retry_at: float


class Watcher:
    """Follows the newest version beside the one that was found first, even to an earlier number."""

    def __init__(self, finder: Finder, settings: Settings) -> None:
        self._finder, self._loader, self._settings = finder, finder.loader, settings
        self._failures: dict[str, dict[str, _Failure]] = {}  # By a model's name, and a version's path.
        self._now = 0.0

    async def run(self, catalog: Catalog, count: Count) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            self._now = asyncio.get_running_loop().time()
            # One version at a time is loaded and not yet served, and a quiet round takes one thread.
            names = iter(await asyncio.to_thread(self._finder.look_again))
            for name in sorted({*catalog.current, *catalog.unloaded} - self._finder.found.keys()):
                catalog.withdraw(name)
                self._failures.pop(name, None)
                say(f"No longer serving {name}")
            while version := await asyncio.to_thread(self._next_successor, names, catalog, count):
                catalog.serve(version)
                count(version.name, "switched")
                say(f"Now serving version {version.number}" + f" of {version.name}" * catalog.has_several)
            catalog.unloaded = frozenset(self._finder.found.keys() - catalog.current.keys())

    def _next_successor(self, names: Iterator[str], catalog: Catalog, count: Count) -> Version | None:
        return next(filter(None, (self._successor(x, catalog.current.get(x), count) for x in names)), None)

    def _successor(self, name: str, current: Version | None, count: Count) -> Version | None:
        first, failures = self._finder.found[name].rstrip("/"), self._failures.setdefault(name, {})
        directory = os.path.dirname(first)
        try:
            is_numbered = versions.number_of(first) is not None
            found = versions.numbered(directory, self._loader.files) if is_numbered else [first]
        except Exception as error:  # A bucket's errors have no narrower base.
            self._note_failure(name, current, directory, None, error)
            return None
        self._failures[name] = {path: failures[path] for path in found if path in failures}
        for path in reversed(found):
            if version := self._try(name, path, current, count):
                return version
            if current and number_of(path) == current.number:
                break  # It has not been moved away, so the earlier ones stay retired.
        return None

    def _try(self, name: str, path: str, current: Version | None, count: Count) -> Version | None:
        identity, failure = None, self._failures[name].get(path)
        try:
            if not self._loader.is_complete(path):
                return None
            identity = self._loader.identity(path)
            if current and (number_of(path), identity) == (current.number, current.identity):
                return None
            if failure and failure.identity == identity and self._now < failure.retry_at:
                return None
            version = self._loader.load(path, self._settings, checks_first=True)
            version.name = name
            if current and (losses := list(_losses(current.model, version.model))):
                version.model.close()
                raise _BreaksClients(
                    f"{path} would break the clients of version {current.number}: {'; '.join(losses)}.\n"
                    "To serve it all the same, restart the server."
                )
            return version
        except Exception as error:  # Whatever it is, the present version must go on.
            if self._note_failure(name, current, path, identity, error):
                count(name, "refused")
            return None

    def _note_failure(
        self, name: str, current: Version | None, path: str, identity: str | None, error: Exception
    ) -> bool:
        """Whether it is news. A damaged version is tried again, since it may be in mid-copy."""
        last = self._failures[name].get(path)
        pause = min(2 * last.pause, _LONGEST_RETRY_SECONDS) if last else POLL_SECONDS
        is_final = isinstance(error, _BreaksClients) and identity
        self._failures[name][path] = _Failure(
            identity, str(error), pause, math.inf if is_final else self._now + pause
        )
        is_news = last is None or last.cause != str(error)
        if is_news:
            outcome = "refused to switch versions, and the present one goes on"
            say(f"warning: {outcome if current else f'not serving {name}'}: {error}")
        return is_news


def _losses(old_model: Model, new_model: Model) -> Iterator[str]:
    """What a request that works on the running version would miss in the new one."""
    if old_model.adapters and not new_model.adapters:  # Some may be retired, but this is a forgotten flag.
        yield "it has no adapters"
    running, new = old_model.signatures, new_model.signatures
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
