"""What every kind of table offers, and how a column is found by its name."""

import abc
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import IO, Any

from t5_export.bulk.rows import Row, Writer
from t5_export.errors import InputError

MAX_ROW_CHARACTERS = 2**24


class Table(abc.ABC):
    kind: str  # The usual suffix of such a file.
    names: Sequence[str]  # Of its columns. JSON Lines has none before its first row.

    @abc.abstractmethod
    def rows(self) -> Iterator[Row]:
        """Each with the texts of the columns that the table was opened for."""

    @abc.abstractmethod
    def cells(self, row: Row) -> dict[str, Any]:
        """All of them, for writing another kind of table."""

    def cells_as_text(self, row: Row) -> dict[str, str]:
        return {name: as_text(value) for name, value in self.cells(row).items()}

    @abc.abstractmethod
    def writer(self, stream: IO[bytes], column: str) -> Writer:
        """Writes the rows as they came, with one more column."""


def as_text(value: Any) -> str:
    if value is None:
        return ""
    return as_json(value) if isinstance(value, bool | list | dict) else str(value)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def matches(names: Sequence[str], wanted: str) -> list[int]:
    """The columns of exactly that name, or else those that differ only in case, spaces, _ and -."""
    exact = [index for index, name in enumerate(names) if name == wanted]
    return exact or [index for index, name in enumerate(names) if _loosely(name) == _loosely(wanted)]


def find_column(names: Sequence[str], wanted: str, where: str) -> int:
    found = matches(names, wanted)
    if not found:
        raise InputError(f"{where} has no column {wanted!r}.\nIts columns are {listed(names)}.")
    if len(found) > 1:
        raise InputError(
            f"{where} has {len(found)} columns that {wanted!r} could mean: "
            f"{listed([names[index] for index in found])}.\nRename one of them, or spell it exactly."
        )
    return found[0]


def check_is_new(column: str, names: Sequence[str]) -> None:
    if column in map(str.strip, names):
        raise InputError(f"the table has a column {column!r} already.\nName another with --output_column.")


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:30]) + (", ..." if len(names) > 30 else "")
