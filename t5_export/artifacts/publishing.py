"""Stages an export out of sight and makes it visible, whole, as the next numeric version."""

import contextlib
import errno
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator

import filelock

from t5_export.artifacts import layout
from t5_export.errors import InputError
from t5_export.runtime.versions import numbered
from t5_export.system import files, progress

_STAGING_PREFIX = ".t5_export-staging-"
_CLAIM_SECONDS = 3600
_UPLOAD_SECONDS = 7 * 24 * 3600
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
        try:
            os.makedirs(self.staging_parent, exist_ok=True)
            _clear_abandoned(self.staging_parent)
            holder = tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=self.staging_parent)
        except OSError as error:
            raise InputError(
                f"cannot write to {self.staging_parent}: {error.strerror}.\n"
                "Choose another --export_dir, or make this one a writable directory."
            ) from error
        try:
            # The kernel drops the lock when its process dies, which is how others tell live from abandoned.
            with filelock.FileLock(os.path.join(holder, "lock")):
                staged = os.path.join(holder, "export")
                os.mkdir(staged)
                yield staged
        finally:
            shutil.rmtree(holder, ignore_errors=True)

    def publish(self, staged: str) -> str:
        """Returns the new version's directory."""
        if files.is_remote(self.versions_dir):
            return self._upload(staged)
        _flush(staged)
        os.makedirs(self.versions_dir, exist_ok=True)
        while True:
            version = self._next_version()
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

    def _next_version(self, at_least: int = 1) -> str:
        taken = [int(os.path.basename(version)) for version in versions(self.versions_dir)]
        return os.path.join(self.versions_dir, str(max([at_least, *(number + 1 for number in taken)])))

    def _upload(self, staged: str) -> str:
        """A bucket cannot rename a directory, and a server soon gives up for good on a partial version.

        So the slow part, the upload, goes to a name that no server reads. Only moves within the bucket,
        which send no data, happen under the version's number.
        """
        _clear_abandoned_uploads(self.versions_dir)
        hidden = os.path.join(self.versions_dir, f"{_STAGING_PREFIX}{int(time.time())}-{uuid.uuid4().hex}")
        names = sorted(files.walk(staged), key=lambda name: name in layout.MARKS_OF_COMPLETION)
        try:
            for name in progress.track(names, "Uploading"):
                files.copy(os.path.join(staged, name), os.path.join(hidden, name))
            # With no rename to claim a number by, the clock keeps exports apart.
            version = self._next_version(at_least=int(time.time()))
            _move_in(hidden, version, names)
        finally:
            with contextlib.suppress(OSError):
                files.remove_tree(hidden)
        return version


def _move_in(hidden: str, version: str, names: list[str]) -> None:
    start = time.monotonic()
    try:
        for name in names:
            files.rename(os.path.join(hidden, name), os.path.join(version, name))
    except BaseException:
        with contextlib.suppress(OSError):
            files.remove_tree(version)
        raise
    if time.monotonic() - start > _SERVER_PATIENCE_SECONDS:
        progress.say(f"  {version} took minutes to fill: restart any TensorFlow Serving that was watching.")


def _clear_abandoned_uploads(parent: str) -> None:
    """A bucket has no locks, so only its age shows that an upload was killed."""
    for name in files.list_dir(parent) if files.is_dir(parent) else ():
        begun = re.fullmatch(rf"{re.escape(_STAGING_PREFIX)}([0-9]+)-[0-9a-f]{{32}}", name)
        if begun and time.time() - int(begun[1]) > _UPLOAD_SECONDS:
            with contextlib.suppress(OSError):
                files.remove_tree(os.path.join(parent, name))


def _clear_abandoned(parent: str) -> None:
    for name in os.listdir(parent):
        holder = os.path.join(parent, name)
        if not name.startswith(_STAGING_PREFIX):
            continue
        with contextlib.suppress(OSError):  # Includes the lock's Timeout: its export is still running.
            # Until the export directory is there, a live owner may not have taken its lock yet.
            is_claimed = os.path.isdir(os.path.join(holder, "export"))
            if is_claimed or time.time() - os.path.getmtime(holder) > _CLAIM_SECONDS:
                with filelock.FileLock(os.path.join(holder, "lock"), timeout=0):
                    shutil.rmtree(holder)


def _flush(directory: str) -> None:
    """Without this, a power cut could leave a renamed version with empty files."""
    for name in files.walk(directory):
        with open(os.path.join(directory, name), "rb") as stream:
            os.fsync(stream.fileno())
