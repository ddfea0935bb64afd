"""The models that a server has loaded, and which of them a request means."""

import asyncio
import gc
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from ..api.calls import Kind
from ..api.errors import OptionError
from ..api.languages import Languages
from ..scheduling.sharing import Resources
from . import concurrency
from .loading import Version
from .settings import NAME
from .wire import BadRequest, HttpError, quoted

_MOST_LISTED = 200


class Catalog:
    """New requests go to `current`. An earlier version stays loaded until its last request has ended.

    Only the event loop changes what is served. A request may choose its model on any thread.
    """

    def __init__(self, only: Version | None = None) -> None:
        """A server of one model has it as `only`, and it answers the requests that name none."""
        self.has_several = only is None
        self.current: Mapping[str, Version] = {}  # By name. It is replaced, so any thread may read it.
        self.unloaded: frozenset[str] = frozenset()  # Models that are there, but of which no version loads.
        self.loaded: list[Version] = []
        self._resources = Resources()
        self._lock = threading.Lock()
        self._closing: set[asyncio.Task[None]] = set()
        if only:
            self.serve(only)

    def serve(self, version: Version) -> None:
        """In place of any other of its name."""
        if self.has_several:
            version.model.share(self._resources)
        self.loaded.append(version)
        self._replace(version.name, {version.name: version})

    def withdraw(self, name: str) -> None:
        self._replace(name, {})

    def acquire(self, name: str) -> Version:
        with self._lock:
            if version := self.current.get(name):
                version.users += 1
                return version
        if name in self.unloaded:
            raise HttpError(503, f"the model {name!r} does not load: the server's log says why")
        raise self.not_found(f"the model {quoted(name)} does not exist")

    def release(self, version: Version) -> None:
        with self._lock:
            version.users -= 1
        self._close_if_unused(version)

    def not_found(self, cause: str, names: Iterable[str] | None = None) -> HttpError:
        return HttpError(404, f"{cause}: this server has {_listed(names or self.current) or 'none'}", "model")

    def translator(self, source: str, target: str) -> str:
        """The name of the model that is most particular to the pair. Either code may be empty."""
        fitting = {name: x for name, x in self._translators().items() if _translates(x, source, target)}
        if not source:
            fitting = {name: x for name, x in fitting.items() if x.reads_any} or fitting
        pair = (
            f"{quoted(source) if source else 'any language'} to {quoted(target) if target else 'any other'}"
        )
        if not fitting:
            raise BadRequest(f"no model translates {pair}: GET /languages lists the pairs")
        if len(fitting) > 1 and not (target and (source or all(x.reads_any for x in fitting.values()))):
            side = "source" if target else "target"
            raise BadRequest(f"several models translate {pair}: name the {side}", side)
        breadths = {name: (x.reads_any, len(x.pairs) or len(x.known) ** 2) for name, x in fitting.items()}
        narrowest = min(breadths.values())
        best = [name for name, breadth in breadths.items() if breadth == narrowest]
        if len(best) > 1:
            raise BadRequest(f"{_listed(best)} all translate {pair}: post to /models/NAME/translate")
        return best[0]

    def languages(self) -> list[dict[str, Any]]:
        """For `GET /languages`: what any model translates."""
        names: dict[str, str] = {}
        targets: dict[str, set[str]] = {}
        translators = self._translators().values()
        for entry in (entry for languages in translators for entry in languages.listing()):
            names.setdefault(entry["code"], entry["name"])
            targets.setdefault(entry["code"], set()).update(entry["targets"])
        from_any = {x.shortest(target) for x in translators if x.reads_any for target in x.of("target")}
        return [
            {"code": code, "name": names[code], "targets": sorted((targets[code] | from_any) - {code})}
            for code in sorted(names)
        ]

    async def close(self) -> None:
        await asyncio.gather(
            *self._closing, *(asyncio.to_thread(version.model.close) for version in self.loaded)
        )

    def _translators(self) -> dict[str, Languages]:
        return {
            name: model.policy.languages
            for name, version in self.current.items()
            if (model := version.model).policy.languages
            and Kind.GENERATE in model.kinds
            and not model.policy.choices
        }

    def _replace(self, name: str, by: Mapping[str, Version]) -> None:
        with self._lock:
            earlier = self.current.get(name)
            others = {other: version for other, version in self.current.items() if other != name}
            self.current = dict(sorted({**others, **by}.items()))
        self.unloaded -= {name}
        if earlier:
            self._close_if_unused(earlier)

    def _close_if_unused(self, version: Version) -> None:
        if version is not self.current.get(version.name) and not version.users:
            self.loaded.remove(version)
            task = asyncio.create_task(_free(version))
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)


def names_of(version: Version) -> list[str]:
    return [version.name, *(f"{version.name}:{adapter}" for adapter in version.model.adapters)]


def adapter_in(asked: str, version: Version) -> str:
    """For a name that need not be the model's, such as a client's default. Empty for the base model."""
    name, _, adapter = asked.partition(":")
    adapters = version.model.adapters
    if name == version.name or (adapters and NAME.fullmatch(adapter)):
        return adapter
    return asked if asked in adapters else ""  # As vLLM names them.


def _translates(languages: Languages, source: str, target: str) -> bool:
    try:
        languages.check(source, target)
    except OptionError:
        return False
    return True


def _listed(names: Iterable[str]) -> str:
    every = list(map(repr, names))
    more = f" and {len(every) - _MOST_LISTED} more" if len(every) > _MOST_LISTED else ""
    return ", ".join(every[:_MOST_LISTED]) + more


async def _free(version: Version) -> None:
    await asyncio.to_thread(version.model.close)
    del version
    await asyncio.to_thread(gc.collect)  # A model may be part of a cycle, and a quiet server seldom collects.
    await asyncio.to_thread(concurrency.trim_heap)
