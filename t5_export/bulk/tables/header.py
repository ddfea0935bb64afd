"""Finds the header of a CSV or TSV file, and with it the dialect, by the names that the user asked for."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

from t5_export.bulk.tables import base
from t5_export.errors import InputError

_DELIMITERS = ",;\t|"
_MAX_LINES_ABOVE = 100


@dataclasses.dataclass(frozen=True)
class Header:
    lines_above: int
    delimiter: str
    is_spaced: bool  # A space follows each delimiter.
    names: list[str]

    @property
    def named_columns(self) -> int:
        return _filled(self.names)


def find(lines: Iterator[str], wanted: Sequence[str], name: str, usual: str) -> tuple[Header, list[str]]:
    """Returns the header and the lines that it took. `usual` is the delimiter where the file shows none."""
    head: list[str] = []
    delimiters = usual + _DELIMITERS.replace(usual, "")
    alone = None  # The one wanted name on a line of its own: a header, or a title that happens to match.
    for line in itertools.islice(lines, _MAX_LINES_ABOVE):
        head.append(line)
        if len(head) == 1 and (hint := re.fullmatch(r'"?sep=(.)"?[\r\n]+', line)):  # Excel's.
            delimiters = hint[1]
        readings = (_last_row(head, delimiter) for delimiter in delimiters)
        fitting = [row for row in readings if all(base.matches(row.names, column) for column in wanted)]
        best = max(fitting, key=lambda row: (row.named_columns, len(row.names)), default=None)
        if best and best.named_columns > 1 and not (alone and _is_prose(best)):
            _check_is_first(best, head, wanted, name)
            return best, head
        if alone and line.strip(f"{delimiters} \r\n"):
            break
        alone = alone or best
    if alone:
        _check_is_first(alone, head, wanted, name)
        return alone, head
    if not "".join(head).strip():
        raise InputError(f"{name} is empty.\nA table needs a header that names its columns.")
    rows = (row for delimiter in delimiters for row in _rows(head[:10], delimiter))
    likeliest = max(rows, key=lambda row: (sum(bool(base.matches(row, x)) for x in wanted), _filled(row) > 1))
    missing = next((column for column in wanted if not base.matches(likeliest, column)), wanted[0])
    raise InputError(
        f"{name} has no column {missing!r}.\nIts header seems to be {base.listed(likeliest)}. "
        "The columns must be named, with commas, semicolons, tabs or | between them."
    )


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_prose(row: Header) -> bool:
    """As in "Thanks, text" below the header "text"."""
    return row.delimiter == "," and row.is_spaced


def _reader(lines: Sequence[str], delimiter: str) -> "csv._reader":  # type: ignore[name-defined]
    plain = (line.rstrip("\r\n").replace("\r", " ") + "\n" for line in lines)
    return csv.reader(plain, delimiter=delimiter, skipinitialspace=True)


def _rows(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    return list(_reader(lines, delimiter))


def _last_row(lines: Sequence[str], delimiter: str) -> Header:
    reader = _reader(lines, delimiter)
    *_, (start, _), (_, names) = [(0, []), *((reader.line_num, row) for row in reader)]
    is_spaced = delimiter != "\t" and lines[start].count(f"{delimiter} ") >= len(names) - 1 > 0
    return Header(start, delimiter, is_spaced, names)


def _check_is_first(header: Header, head: Sequence[str], wanted: Sequence[str], name: str) -> None:
    """A title is narrower than its table, or apart from it. Else a mere cell has matched the name."""
    above = _rows(head[: header.lines_above], header.delimiter)
    touching = itertools.takewhile(_filled, reversed(above))
    full = [
        row
        for row in touching
        if _filled(row) >= max(header.named_columns, 2) and not row[0].startswith(("#", "sep="))
    ]
    if full:
        raise InputError(
            f"{name} seems to have the header {base.listed(full[-1])}, but only line "
            f"{header.lines_above + 1} has {base.listed(wanted)}.\n"
            "Name a column of the header. If that line is the header, put a blank line above it."
        )
