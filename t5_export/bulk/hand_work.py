"""Keeps `translate` from replacing what a person has translated or corrected."""

import contextlib
import hashlib
import os

from t5_export.bulk import input_file
from t5_export.bulk.tables.plain import Document
from t5_export.errors import InputError
from t5_export.runtime.documents.formats import catalogs

RECORD = ".translated"


class OwnOutputs:
    """The files that `translate` wrote into a folder. A hidden file there has each one's checksum."""

    def __init__(self, folder: str) -> None:
        self._path, self._checksums = os.path.join(folder, RECORD), set[bytes]()
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as stream:
            self._checksums.update(stream.read().split())

    def may_replace(self, path: str, source: str) -> bool:
        """A copy of the source is no loss either: people copy a folder first, to have its images."""
        if not os.path.isfile(path):
            return True
        checksum = _checksum_of(path)
        return checksum in self._checksums or checksum == _checksum_of(source)

    def add(self, content: bytes) -> None:
        if (checksum := _checksum(content)) not in self._checksums:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
            with open(os.open(self._path, flags, 0o666), "ab") as stream:
                stream.write(checksum + b"\n")
            self._checksums.add(checksum)


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _checksum_of(path: str) -> bytes:
    with open(path, "rb") as stream:
        return _checksum(stream.read())


def check_catalog(output: str | None, source: str | None, encoding: str | None) -> None:
    """Refuses an output with finished translations that the new catalog would lack."""
    if lost := len(_finished(output, encoding) - _finished(source, encoding)):
        raise InputError(
            f"{output} has {lost:,} finished translations that would be lost.\n"
            "Update it with `msgmerge --update`, and translate it into another --output_file."
        )


def _finished(path: str | None, encoding: str | None) -> set[tuple[str, ...]]:
    if not path or not os.path.isfile(path):
        return set()
    # An earlier run wrote UTF-8, whatever it read. Latin-1 can read any catalog.
    for tried in (None, encoding or "latin-1"):
        with contextlib.suppress(InputError), input_file.open_input(path, tried) as file:
            return catalogs.finished(Document(file, "po").content)
    return set()
