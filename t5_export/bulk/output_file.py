"""An output appears whole or not at all. Pipes and devices are written as the answers come."""

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from typing import IO

from t5_export.artifacts import layout, manifest
from t5_export.bulk.input_file import status_of
from t5_export.errors import InputError
from t5_export.system import files

_OPEN_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/[^/]+/fd/\d+")
_LONGEST_NAME = 200


def is_stream(path: str) -> bool:
    if _OPEN_DESCRIPTOR.fullmatch(os.path.abspath(path)):  # Even if the shell has put a file behind it.
        return True
    return os.path.exists(path) and not os.path.isfile(path)


def beside(path: str | None, suffix: str) -> str | None:
    """The name of a hidden file next to the output, where there can be one."""
    if not path or files.is_remote(path) or is_stream(path):
        return None
    directory, name = os.path.split(os.path.realpath(path))
    if len(os.fsencode(name)) > _LONGEST_NAME:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    return os.path.join(directory, f".{name}.{suffix}") if os.access(directory, os.W_OK) else None


def check(
    path: str | None,
    input_path: str | None,
    input_status: os.stat_result | None,
    export: str,
    flag: str = "--output_file",
) -> None:
    """Refuses an output that cannot be written, or that would destroy what is being read."""
    status = status_of(sys.stdout.buffer) if not path else os.stat(path) if os.path.exists(path) else None
    is_file = status and stat.S_ISREG(status.st_mode)
    is_input = is_file and status and input_status and os.path.samestat(status, input_status)
    if is_input or (path and files.is_remote(path) and path == input_path):
        raise InputError(f"{path or 'stdout'} is the input file too.\nChoose another {flag}.")
    if not path or files.is_remote(path):
        return
    real = os.path.realpath(path)
    if os.path.isdir(path) or path.endswith(os.sep):
        raise InputError(f"{path} is a directory.\nGive {flag} a file's name.")
    if not status and not os.path.isdir(os.path.dirname(real)):
        raise InputError(f"the directory of {path} does not exist.\nMake it, or choose another {flag}.")
    if not os.access(path if status else os.path.dirname(real), os.W_OK):
        raise InputError(f"{path} may not be written.\nCheck its permissions, or choose another {flag}.")
    if is_file and real.startswith(os.path.join(os.path.realpath(export), "")):
        recorded = manifest.read(export) or {"files": {}}
        if os.path.relpath(real, os.path.realpath(export)) in (
            *recorded["files"],
            *layout.MARKS_OF_COMPLETION,
        ):
            raise InputError(f"{path} is a part of the export.\nChoose another {flag}.")


@contextlib.contextmanager
def open_whole(path: str | None) -> Iterator[IO[bytes]]:
    if not path:
        yield sys.stdout.buffer
    elif not files.is_remote(path) and is_stream(path):
        with open(path, "ab") as stream:
            yield stream
    elif partial := beside(path, "partial"):
        with _renamed_at_the_end(partial, os.path.realpath(path)) as stream:
            yield stream
    else:  # An object store shows an object only once it is whole.
        with tempfile.NamedTemporaryFile() as copy:
            yield copy
            copy.flush()
            with files.open_binary(path, "wb") as destination, open(copy.name, "rb") as whole:
                shutil.copyfileobj(whole, destination)


@contextlib.contextmanager
def _renamed_at_the_end(partial: str, path: str) -> Iterator[IO[bytes]]:
    # The name is fixed, so that the next run takes over what a killed one left.
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb") as stream:
        _lock(stream, partial, path)
        try:
            stream.truncate()
            with contextlib.suppress(FileNotFoundError, PermissionError):
                shutil.copymode(path, partial)
                earlier = os.stat(path)
                os.chown(partial, earlier.st_uid, earlier.st_gid)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            if not _renamed(partial, path):
                shutil.copyfile(partial, path)
                os.remove(partial)
        except BaseException:
            with contextlib.suppress(FileNotFoundError):
                os.remove(partial)
            raise


def _renamed(partial: str, path: str) -> bool:
    try:
        os.replace(partial, path)
    except OSError as error:
        if error.errno != errno.EBUSY:  # As for a single file that is mounted into a container.
            raise
        return False
    return True


def _lock(stream: IO[bytes], partial: str, path: str) -> None:
    try:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_ours = os.path.samestat(os.fstat(stream.fileno()), os.stat(partial))
    except (BlockingIOError, FileNotFoundError):
        is_ours = False
    except OSError:  # Some network file systems have no locks.
        is_ours = True
    if not is_ours:
        raise InputError(f"another run is writing {path}.\nWait for it, or choose another --output_file.")
