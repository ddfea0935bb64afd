"""Publishes a version in a bucket, which has neither locks nor a way to rename a directory.

A server soon gives up for good on a partial version. So the slow part, the upload, goes to a name that
no server reads. Only copies within the bucket, which send no data, happen under the version's number.
"""

import contextlib
import errno
import os
import random
import re
import time
import uuid

from t5_export.artifacts import layout, numbering
from t5_export.errors import InputError
from t5_export.system import files, progress, scratch

_FILLING = ".filling"  # In a hidden upload: the number that it is being copied to.
_UPLOAD_SECONDS = 7 * 24 * 3600
_FILLING_SECONDS = 3600
_SERVER_PATIENCE_SECONDS = 300  # TensorFlow Serving tries a version six times, a minute apart.


def check(directory: str) -> None:
    """Tries all that `publish` does, so that a bucket that will not do is found before the export's work."""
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


def publish(staged: str, directory: str) -> str:
    """Returns the new version's URL."""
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
        number = max(int(time.time()), numbering.first_unused(directory))
        others = numbering.claim(directory, number)
        if all(claimed < number for claimed in others.values()):
            numbering.drop_claims(directory, others)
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
