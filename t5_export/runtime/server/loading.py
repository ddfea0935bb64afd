"""Finds the models that are to be served, and loads a version."""

import contextlib
import dataclasses
import hashlib
import json
import os
import time
from collections.abc import Sequence
from typing import Any

from .. import model as local_model
from .. import versions
from ..api.calls import Placement
from ..model import LoadedModel
from .settings import NAME, NAME_RULE, PATH_VARIABLE, CannotServe, Settings, say

# A stray folder may hold a million files. It is left alone for this many times the CPU that a look took.
_REST_AFTER_A_LOOK = 200


@dataclasses.dataclass(eq=False)
class Version:
    model: LoadedModel
    number: int = 1
    identity: str = ""  # Tells apart two exports that had the same number. Empty for a stranger's model.
    name: str = Settings().shown_name  # Of its model.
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
        return Version(model, number_of(version), _identity(manifest))

    def read_manifest(self, version: str) -> dict[str, Any] | None:
        return versions.read_manifest(version)

    def open(self, version: str, placement: Placement) -> LoadedModel:
        return local_model.open(version, placement)


def _identity(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest["files"]).encode()).hexdigest()[:12] if manifest else ""


def number_of(version: str) -> int:
    number = versions.number_of(version)
    return 1 if number is None else number


class _SameName(CannotServe):
    """Two models would have it."""


class Finder:
    """The models that a server's paths stand for. Each path is a model, or a folder of them."""

    def __init__(self, paths: Sequence[str], loader: Loader, settings: Settings) -> None:
        self.loader = loader
        self.found: dict[str, str] = {}  # By name: the newest version when the model was first seen.
        self._folders: list[str] = []
        self._in_folders: dict[str, str] = {}  # The names of those models, by their directories.
        self._strays: dict[str, tuple[str, float]] = {}  # Why each is no model, and when to look again.
        self._warnings: set[str] = set()
        named = [(path, self._version_at(path)) for path in map(_absolute, paths)]
        self.has_several = len(paths) > 1 or bool(self._folders)
        if not self.has_several:
            self.found[settings.shown_name] = named[0][1]
            return
        if settings.model_name:
            raise CannotServe(
                "--model_name is for one model, and several have their folders' names.\nLeave it out."
            )
        for path, version in named:
            if version:
                is_numbered = path == version and versions.number_of(path) is not None
                self._add(os.path.dirname(path) if is_numbered else path, version)
        self.look_again(is_first=True)

    def look_again(self, is_first: bool = False) -> list[str]:
        """Brings `found` in line with the folders, and returns its names."""
        warnings, strays = set(), {}
        for folder in self._folders:
            try:
                below = self._directories_in(folder)
            except Exception as error:  # A bucket's errors have no narrower base.
                warnings.add(f"cannot list {folder}, and its models go on: {error}")
                continue
            for gone in {x for x in self._in_folders if os.path.dirname(x) == folder} - set(below):
                del self.found[self._in_folders.pop(gone)]
            for path in (path for path in below if path not in self._in_folders):
                if path in self._strays and time.monotonic() < self._strays[path][1]:
                    strays[path] = self._strays[path]
                    continue
                began = time.thread_time()
                try:
                    self._in_folders[path] = self._add(path, self._version_below(path))
                except Exception as error:
                    if is_first and isinstance(error, _SameName):  # Either might be the one that is meant.
                        raise
                    rest = _REST_AFTER_A_LOOK * (time.thread_time() - began)
                    strays[path] = str(error).partition("\n")[0], time.monotonic() + rest
        warnings |= {f"passing over a folder: {cause}" for cause, _ in strays.values()}
        for warning in sorted(warnings - self._warnings):
            say(f"warning: {warning}")
        self._warnings, self._strays = warnings, strays
        return list(self.found)

    def _version_at(self, path: str) -> str:
        """Empty for a folder of models."""
        try:
            version = self.loader.find(path)
        except Exception:  # The installed package has errors of its own.
            if not (self.loader.files.is_dir(path) and self._models_in(path)):
                raise
        else:
            models = [] if version == path else self._models_in(path)
            if os.path.dirname(version) == path and models:
                say(f"warning: {path} has versions of its own, so these are not served: {', '.join(models)}")
            # Of a folder in which one model is Triton's, `find` sees only that one.
            if os.path.dirname(version) == path or len(models) < 2:
                return version
        self._folders.append(path)
        return ""

    def _models_in(self, folder: str) -> list[str]:
        models = []
        for path in self._directories_in(folder):
            with contextlib.suppress(Exception):
                self._version_below(path)
                models.append(path)
        return models

    def _version_below(self, directory: str) -> str:
        """Of a model in a folder. If a version could be one, its neighbours would pass for its successors."""
        version = self.loader.find(directory)
        if version == directory and versions.number_of(version) is not None:
            raise CannotServe(f"{version} is a version, which belongs in a folder with its model's name.")
        return version

    def _directories_in(self, folder: str) -> list[str]:
        files = self.loader.files
        # An export is staged under a hidden name.
        paths = (os.path.join(folder, x) for x in sorted(files.list_dir(folder)) if not x.startswith("."))
        return [path for path in paths if path in self._in_folders or files.is_dir(path)]

    def _add(self, directory: str, version: str) -> str:
        name = os.path.basename(directory)
        if not NAME.fullmatch(name):
            raise CannotServe(f"{directory} cannot name a model, which takes {NAME_RULE}.\nRename it.")
        if name in self.found:
            raise _SameName(f"{version} and {self.found[name]} are both called {name}.\nRename one.")
        self.found[name] = version
        return name


def _absolute(path: str) -> str:
    path = path.removeprefix("file://")
    return path.rstrip("/") if "://" in path else os.path.abspath(path)
