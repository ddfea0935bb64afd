"""What every kind of table offers, and how a column is found by its name."""

import abc
import base64
import collections
import dataclasses
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import IO, Any

from t5_export.errors import InputError
from t5_export.system.tally import Tally

MAX_SHEET_ROWS, MAX_SHEET_COLUMNS = 2**20, 2**14


@dataclasses.dataclass(slots=True)
class Record:
    """A line of the input, or a row of its table."""

    number: int  # Counted from 1, as its table's `unit` says.
    cells: Sequence[str]  # Of the wanted columns. A blank row of a table has none, and is only copied.
    stored: Any = None  # What its table needs to write it again.
    fault: str = ""  # Why it cannot be answered.
    texts: Sequence[str] = ()  # What the model reads. A blank or faulty record has none.


class Writer(abc.ABC):
    @abc.abstractmethod
    def write(self, records: Sequence[Record], added: Sequence[Sequence[Any]]) -> None:
        """`added` has each record's new cells, one for each new column."""

    def close(self) -> None:  # noqa: B027
        """Ends the file, and leaves its stream open."""

    def abandon(self) -> None:  # noqa: B027
        """After an error: lets go of the stream, before that is closed."""


@dataclasses.dataclass(frozen=True)
class TableSettings:
    """Each settles what a file may leave open."""

    quoting: str = "auto"  # Or "csv", or "none".
    sheet: str | None = None


@dataclasses.dataclass(frozen=True)
class Output:
    stream: IO[bytes]
    kind: str
    columns: Sequence[str]  # The new ones.
    tally: Tally
    encoding: str | None = None  # By default the table's own, or UTF-8.


class Table(abc.ABC):
    kind: str  # The usual suffix of such a file.
    unit = "line"  # What a record's number counts.
    names: Sequence[str]  # Of its columns. JSON has all of them only after `check`.
    size: int | None = None  # How many records `check` found.

    @abc.abstractmethod
    def records(self, tally: Tally) -> Iterator[Record]:
        """From the first, each with the cells of the columns that the table was opened for."""

    def check(self) -> None:
        """Reads it to its end, so that what would stop a run does so before the model starts."""
        self.size = sum(1 for _ in self.records(Tally()))

    def keys(self) -> Sequence[str]:
        """The columns' names in another kind of table, where each needs one of its own."""
        keys = [name or f"column_{number}" for number, name in enumerate(self.names, 1)]
        if twice := [name for name, count in collections.Counter(keys).items() if count > 1]:
            raise InputError(
                f"two columns have the same name, {twice[0]!r}.\nRename one, or write the same kind of table."
            )
        return keys

    @abc.abstractmethod
    def values(self, record: Record) -> dict[str, Any]:
        """All its cells by their keys, for writing another kind of table."""

    def values_as_text(self, record: Record) -> dict[str, str]:
        return {name: as_text(value) for name, value in self.values(record).items()}

    def as_object(self, record: Record) -> str:
        """In JSON, which has no NaN."""
        values = self.values(record).items()
        return as_json({name: None if isinstance(x, float) and math.isnan(x) else x for name, x in values})

    @abc.abstractmethod
    def writer(self, output: Output) -> Writer:
        """Writes the records as they came, with the new columns."""


def as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return as_json(value) if isinstance(value, bool | list | dict) else str(value)


def encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair. Elsewhere it keeps that spelling."""
    return text.encode(errors="backslashreplace").decode()


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=as_text)


def loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def matches(names: Sequence[str], wanted: str) -> list[int]:
    """The columns of exactly that name, or else those that differ only in case, spaces, _ and -."""
    exact, loose = [index for index, name in enumerate(names) if name == wanted], loosely(wanted)
    return exact or [index for index, name in enumerate(names) if loosely(name) == loose]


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


def check_are_new(columns: Collection[str], names: Collection[str]) -> None:
    if taken := [name for name in map(str.strip, names) if name in columns]:
        raise InputError(f"the table has a column {taken[0]!r} already.\nName another with --output_column.")


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:30]) + (", ..." if len(names) > 30 else "")
