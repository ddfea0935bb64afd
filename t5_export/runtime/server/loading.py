"""The version that is served: finding it, loading it, and the switch to another."""

import asyncio
import dataclasses
import gc
import hashlib
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .. import model as local_model
from .. import versions
from ..api.calls import Placement
from ..api.signatures import Signature, TensorSpec
from ..model import LoadedModel
from . import concurrency
from .settings import PATH_VARIABLE, CannotServe, Settings, say

POLL_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 60.0


@dataclasses.dataclass(eq=False)
class Version:
    model: LoadedModel
    number: int = 1
    identity: str = ""  # Tells apart two exports that had the same number. Empty for a stranger's model.
    loaded_at: float = dataclasses.field(default_factory=time.time)
    users: int = 0  # The requests that began on it, and will end on it.


class Loader:
    """For local ONNX exports. The installed package extends it to every other kind."""

    files: versions.Files = versions.LocalFiles()

    def find(self, path: str) -> str:
        """`path` itself if it is an export, and else the newest version below it."""
        if not os.path.isdir(path):
            raise CannotServe(
                f"{path} is not a local directory.\n"
                f"Name one, or give neither PATH nor {PATH_VARIABLE} to serve this code's own export."
            )
        for version in (path, *reversed(versions.numbered(path, self.files))):
            if self.is_complete(version):
                return version
        raise CannotServe(f"{path} holds no ONNX export.\nFor any other kind, use `t5-export serve`.")

    def is_complete(self, version: str) -> bool:
        return os.path.exists(os.path.join(version, versions.MANIFEST))

    def identity(self, version: str) -> str:
        return _identity(self.read_manifest(version) or {})

    def load(self, version: str, settings: Settings, *, checks_first: bool = False) -> Version:
        """`checks_first` is for a server that is running already, and must not map a file in mid-copy."""
        try:
            manifest = self.read_manifest(version) or {}
            if checks_first and os.path.isdir(version):
                versions.Contents.checked(version).check()
            model = self.open(version, settings.placement)
        except (versions.DamagedExport, local_model.CannotLoad) as error:
            raise CannotServe(str(error)) from error
        if manifest.get("family"):  # A stranger's model may refuse our text.
            try:
                model.warm_up()
            except Exception as error:
                model.close()
                raise CannotServe(
                    f"{version} loads, but does not answer: {error}\nExport it again."
                ) from error
        number = versions.number_of(version)
        return Version(model, 1 if number is None else number, _identity(manifest))

    def read_manifest(self, version: str) -> dict[str, Any] | None:
        return versions.read_manifest(version)

    def open(self, version: str, placement: Placement) -> LoadedModel:
        return local_model.open(version, placement)


def _identity(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest["files"]).encode()).hexdigest()[:12] if manifest else ""


class Versions:
    """New requests go to `current`. An earlier version stays loaded until its last request has ended."""

    def __init__(self, first: Version) -> None:
        self.current = first
        self.loaded = [first]
        self._closing: set[asyncio.Task[None]] = set()

    def acquire(self) -> Version:
        self.current.users += 1
        return self.current

    def release(self, version: Version) -> None:
        version.users -= 1
        self._close_if_unused(version)

    def switch_to(self, version: Version) -> None:
        earlier, self.current = self.current, version
        self.loaded.append(version)
        self._close_if_unused(earlier)

    async def close(self) -> None:
        await asyncio.gather(
            *self._closing, *(asyncio.to_thread(version.model.close) for version in self.loaded)
        )

    def _close_if_unused(self, version: Version) -> None:
        if version is not self.current and not version.users:
            self.loaded.remove(version)
            task = asyncio.create_task(_free(version))
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)


async def _free(version: Version) -> None:
    await asyncio.to_thread(version.model.close)
    del version
    await asyncio.to_thread(gc.collect)  # A model may be part of a cycle, and a quiet server seldom collects.
    await asyncio.to_thread(concurrency.trim_heap)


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

    async def run(self, served: Versions, count: Callable[[str], None]) -> None:
        """`count` is told each result: "switched" or "refused"."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            self._now = asyncio.get_running_loop().time()
            if version := await asyncio.to_thread(self._successor, served.current, count):
                served.switch_to(version)
                count("switched")
                say(f"Now serving version {version.number}")

    def _successor(self, current: Version, count: Callable[[str], None]) -> Version | None:
        try:
            found = versions.numbered(self._directory, self._loader.files)
        except Exception as error:  # A bucket's errors have no narrower base.
            self._note_failure(self._directory, None, error)
            return None
        self._failures = {path: self._failures[path] for path in found if path in self._failures}
        for path in reversed(found):
            if version := self._try(path, current, count):
                return version
            if versions.number_of(path) == current.number:
                break  # It has not been moved away, so the earlier ones stay retired.
        return None

    def _try(self, path: str, current: Version, count: Callable[[str], None]) -> Version | None:
        identity, failure = None, self._failures.get(path)
        try:
            if not self._loader.is_complete(path):
                return None
            identity = self._loader.identity(path)
            if (versions.number_of(path), identity) == (current.number, current.identity):
                return None
            if failure and failure.identity == identity and self._now < failure.retry_at:
                return None
            version = self._loader.load(path, self._settings, checks_first=True)
            if losses := list(_losses(current.model.signatures, version.model.signatures)):
                version.model.close()
                raise _BreaksClients(
                    f"{path} would break the clients of version {current.number}: {'; '.join(losses)}.\n"
                    "To serve it all the same, restart the server."
                )
            return version
        except Exception as error:  # Whatever it is, the present version must go on.
            if self._note_failure(path, identity, error):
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
