"""Stages an export out of sight and makes it visible, whole, as the next numeric version.

No number is used twice, since a server that has loaded one does not look at it again. An empty file beside
the versions, a claim, keeps the highest number after its version has been removed.
"""

import contextlib
import errno
import os
import random
import re
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator

from t5_export.artifacts import layout
from t5_export.errors import InputError
from t5_export.runtime.versions import number_of, numbered
from t5_export.system import files, progress, scratch

_CLAIM_PREFIX = ".t5_export-claim-"
_FILLING = ".filling"  # In a hidden upload: the number that it is being copied to.
_UPLOAD_SECONDS = 7 * 24 * 3600
_FILLING_SECONDS = 3600
_SERVER_PATIENCE_SECONDS = 300  # TensorFlow Serving tries a version six times, a minute apart.


def versions(directory: str) -> list[str]:
    """The numeric directories below `directory`, oldest first."""
    return numbered(directory, files)


class Destination:
    """An export directory. A target with another layout overrides the attributes and `publish`."""

    def __init__(self, export_dir: str) -> None:
        self.versions_dir = export_dir
        self.staging_parent = tempfile.gettempdir() if files.is_remote(export_dir) else export_dir

    @contextlib.contextmanager
    def staging(self) -> Iterator[str]:
        """Yields a new, empty, local directory, and removes whatever is left of it afterwards."""
        if files.is_remote(self.versions_dir):
            _check_bucket(self.versions_dir)
        try:
            staged = scratch.Scratch(self.staging_parent)
        except OSError as error:
            raise InputError(
                f"cannot write to {self.staging_parent}: {error.strerror}.\n"
                "Choose another --export_dir, or make this one a writable directory."
            ) from error
        with contextlib.closing(staged):
            yield staged.path

    def publish(self, staged: str) -> str:
        """Returns the new version's directory."""
        if files.is_remote(self.versions_dir):
            return _upload(staged, self.versions_dir)
        _flush(staged)
        os.makedirs(self.versions_dir, exist_ok=True)
        while True:
            number = first_unused(self.versions_dir)
            others = _claim(self.versions_dir, number)
            _drop_claims(self.versions_dir, (name for name in others if others[name] < number))
            version = os.path.join(self.versions_dir, str(number))
            try:
                os.rename(staged, version)
                return version
            except OSError as error:
                # Another export took the number first.
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise

    def reported_path(self, version: str) -> str:
        """The path that the user hands to a server."""
        return version


def _flush(directory: str) -> None:
    """Without this, a power cut could leave a renamed version with empty files."""
    for name in files.walk(directory):
        with open(os.path.join(directory, name), "rb") as stream:
            os.fsync(stream.fileno())


def first_unused(directory: str) -> int:
    taken = [number_of(version) or 0 for version in versions(directory)]
    return max([0, *taken, *_claims(directory).values()]) + 1


def _claim(directory: str, number: int) -> dict[str, int]:
    """Returns the other claims there, by their names."""
    ours = f"{_CLAIM_PREFIX}{number}-{uuid.uuid4().hex}"
    with files.open_binary(os.path.join(directory, ours), "wb"):
        pass
    return {name: claimed for name, claimed in _claims(directory).items() if name != ours}


def _drop_claims(directory: str, names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(OSError):
            files.remove(os.path.join(directory, name))


def _claims(directory: str) -> dict[str, int]:
    matches = (re.fullmatch(rf"{re.escape(_CLAIM_PREFIX)}([0-9]+)-\w+", x) for x in files.list_dir(directory))
    return {match[0]: int(match[1]) for match in matches if match}


def _check_bucket(directory: str) -> None:
    """Tries all that `_upload` does, so that a bucket that will not do is found before the export's work."""
    probe = _hidden_in(directory)
    first, second = os.path.join(probe, "written"), os.path.join(probe, "copied")
    try:
        with contextlib.suppress(FileNotFoundError):  # A bucket that cannot copy says so before any write.
            files.copy(first, second)
        _write(first, "")
        files.copy(first, second)
        files.remove_tree(probe)
    except OSError as error:
        with contextlib.suppress(OSError):
            files.remove(first)
        advice = (
            "Publishing copies files within the bucket. Use one that is not zonal, or a local --export_dir."
            if error.errno == errno.ENOTSUP
            else "Check that the bucket exists, and that you may list, read, create and delete objects in it."
        )
        raise InputError(
            f"cannot write to {directory}: {str(error.strerror).rstrip('.')}.\n{advice}"
        ) from error


def _upload(staged: str, directory: str) -> str:
    """Returns the new version's URL. A bucket has neither locks nor a way to rename a directory.

    A server soon gives up for good on a partial version. So the slow part, the upload, goes to a name that
    no server reads. Only copies within the bucket, which send no data, happen under the version's number.
    """
    _clear_abandoned(directory)
    hidden = _hidden_in(directory)
    names = sorted(files.walk(staged), key=lambda name: name in layout.MARKS_OF_COMPLETION)
    try:
        for name in progress.track(names, "Uploading"):
            files.copy(os.path.join(staged, name), os.path.join(hidden, name))
        number = str(_claim_number(directory))
        _write(os.path.join(hidden, _FILLING), number)
        start, version = time.monotonic(), os.path.join(directory, number)
        for name in names:
            files.copy(os.path.join(hidden, name), os.path.join(version, name))
    finally:
        _withdraw(hidden)
    if time.monotonic() - start > _SERVER_PATIENCE_SECONDS:
        progress.say(f"  {version} took minutes to fill: restart any TensorFlow Serving that was watching.")
    return version


def _hidden_in(directory: str) -> str:
    return os.path.join(directory, f"{scratch.PREFIX}{int(time.time())}-{uuid.uuid4().hex}")


def _write(path: str, text: str) -> None:
    with files.open_binary(path, "wb") as stream:
        stream.write(text.encode())


def _claim_number(directory: str) -> int:
    """Writes a claim, and wins if the bucket then lists no other that is as high.

    Of two exports, the one that lists later sees the other's claim.
    """
    while True:
        number = max(int(time.time()), first_unused(directory))
        others = _claim(directory, number)
        if all(claimed < number for claimed in others.values()):
            _drop_claims(directory, others)
            return number
        time.sleep(random.SystemRandom().random())


def _withdraw(hidden: str) -> None:
    """Removes a hidden upload, and its version unless that is whole. What stays is cleared later."""
    filling = os.path.join(hidden, _FILLING)
    with contextlib.suppress(OSError, InputError):
        if files.exists(filling) and (number := files.read_text(filling)).isdecimal():
            version = os.path.join(os.path.dirname(hidden), number)
            if not layout.is_complete(version):
                files.remove_tree(version)
        files.remove_tree(hidden)


def _clear_abandoned(directory: str) -> None:
    """Only its age shows that an upload was killed."""
    for name in files.list_dir(directory) if files.is_dir(directory) else ():
        if begun := re.fullmatch(rf"{re.escape(scratch.PREFIX)}([0-9]+)-[0-9a-f]{{32}}", name):
            hidden = os.path.join(directory, name)
            deadline = int(begun[1]) + _UPLOAD_SECONDS
            with contextlib.suppress(FileNotFoundError):
                deadline = files.modified_ns(os.path.join(hidden, _FILLING)) // 10**9 + _FILLING_SECONDS
            if time.time() > deadline:
                _withdraw(hidden)
