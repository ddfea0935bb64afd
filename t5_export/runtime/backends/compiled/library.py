"""Finds the C library, or builds it."""

import functools
import hashlib
import os
import stat
from pathlib import Path
from typing import Any, NamedTuple

from ... import machine
from ..seam import BackendError
from . import building
from .declarations import HEADER_DIGEST, ffi

_OTHERS_MAY_WRITE = stat.S_IWGRP | stat.S_IWOTH


class NotBuilt(BackendError):
    """The message is one line."""


class _Opened(NamedTuple):
    path: Path
    functions: Any


def load() -> Any:
    """The functions and constants of t5.h. A call releases the GIL."""
    return _found().functions


def path() -> Path:
    """Of the library that is in use."""
    return _found().path


@functools.cache
def _found() -> _Opened:
    """The library that came with this code. If none fits this machine, one is built into the user's cache."""
    if hashlib.sha256((building.SOURCES / "t5.h").read_text("utf-8").encode()).hexdigest() != HEADER_DIGEST:
        raise RuntimeError(
            "t5.h has changed since declarations.py was written: run `python -m tools.declare_c`"
        )
    try:
        return _usable(Path(__file__).parent / building.library_name()) or _from_the_cache()
    except (OSError, ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        remedy = (
            "it needs Linux or macOS, and gcc or clang"
            if isinstance(error, building.BuildError | ImportError)
            else "set XDG_CACHE_HOME to a directory of your own, from which programs may run"
        )
        raise NotBuilt(f"the compiled back end could not be built ({cause}): {remedy}") from error


def _from_the_cache() -> _Opened:
    import fcntl

    root = os.environ.get("XDG_CACHE_HOME", "")  # A relative one would load code from the working directory.
    cache = Path(root if os.path.isabs(root) else Path.home() / ".cache", "t5_export")
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    if cache.lstat().st_uid == cache.stat().st_uid == os.geteuid() and not _is_trusted(cache):
        cache.chmod(0o700)
    if not _is_trusted(cache):
        raise PermissionError(f"another user can write to {cache}")

    def kept() -> _Opened | None:
        file = cache / building.library_name()
        return _usable(file) if file.exists() and _is_trusted(file) else None

    if opened := kept():
        return opened
    with open(cache / "building.lock", "a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # Workers that start together build it once.
        return kept() or _open(building.build(cache, machine.usable_cores()))


def _is_trusted(file: Path) -> bool:
    """Whether only this user or root can have written it. Loading a library runs its code."""
    owners = {file.lstat().st_uid, file.stat().st_uid}
    return owners <= {0, os.geteuid()} and not file.stat().st_mode & _OTHERS_MAY_WRITE


def _usable(file: Path) -> _Opened | None:
    try:
        return _open(file) if building.is_whole(file) else None
    except OSError:  # It is missing, or was built for another system.
        return None


def _open(file: Path) -> _Opened:
    # cffi would unload it as Python exits, while the library's threads may still be running.
    return _Opened(file, ffi.dlopen(str(file), os.RTLD_NOW | os.RTLD_NODELETE))
