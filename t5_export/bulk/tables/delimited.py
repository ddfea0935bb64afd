"""Reads CSV and TSV. Each row keeps its own characters, so that it can be written again as it came."""

import collections
import csv
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from t5_export.bulk.input_file import InputFile
from t5_export.bulk.tables import base, header
from t5_export.bulk.tables.base import Record, Writer
from t5_export.bulk.tables.delimited_writing import Dialect, OwnDialectWriter, Spelled
from t5_export.bulk.tables.quotes import Quotes
from t5_export.errors import InputError
from t5_export.system import text_lines
from t5_export.system.tally import Tally

# Lone surrogates, which no decoded text holds.
_NO_DELIMITER, _INNER_RETURN = "\udc00", "\udc0d"
_SHORT = "{count} of the rows had fewer cells than the header, and got empty ones ({where})."


class DelimitedTable(base.Table):
    def __init__(self, file: InputFile, wanted: Sequence[str], usual_delimiter: str, quoting: str) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), text_lines.MAX_LINE_CHARACTERS))
        self._file, text = file, file.text()
        lines = text.exact_lines()
        found, head = header.find(lines, wanted, file.name, usual_delimiter)
        self._above, first = head[: found.lines_above], head[found.lines_above]
        self._width = len(found.names)
        self._dialect = Dialect(
            found.delimiter,
            is_spaced=found.is_spaced,
            has_quoting=quoting != "none",
            quotes_all=first.startswith('"') and first.count('"') >= 2 * self._width,
            newline=first[len(first.rstrip("\r\n")) :] or "\n",
            encoding=text.encoding,
            has_mark=text.has_mark,
        )
        self.kind = ".tsv" if found.delimiter == "\t" else ".csv"
        self._quotes = Quotes(
            file.name, found.delimiter, self._width, quoting != "auto" or self._dialect.quotes_all
        )
        self._rows = self._parse(itertools.chain(head[found.lines_above :], lines), found.lines_above + 1)
        if not file.can_pause:  # One late row can show what the quotes of all earlier ones were.
            collections.deque(self._rows, maxlen=0)
            self._quotes.refuse_doubt()
            self._rows = self._from_the_header()
        _, self._header = next(self._rows)
        self.names = self._header.cells
        self._columns = [base.find_column(self.names, column, file.name) for column in wanted]

    def records(self, tally: Tally) -> Iterator[Record]:
        for number, line in enumerate(self._above, 1):
            if line.strip(f"{self._dialect.delimiter} \r\n") and not line.startswith("sep="):
                tally.add(header.ABOVE, number)
        rows = self._rows if self._file.can_pause else itertools.islice(self._from_the_header(), 1, None)
        for number, row in rows:
            if not "".join(row.cells).strip():
                yield Record(number, (), row)
                continue
            if len(row.cells) != len(self.names):
                self._check_width(row.cells, number)
                if len(row.cells) < len(self.names):
                    tally.add(_SHORT, number)
            yield Record(number, [row.cells[index] for index in self._columns], row)

    @functools.cached_property
    def _keys(self) -> Sequence[str]:
        return self.keys()

    def values(self, record: Record) -> dict[str, Any]:
        cells = itertools.chain(record.stored.cells, itertools.repeat(""))
        named = zip(self._keys, self.names, cells, strict=False)
        return {key: cell for key, name, cell in named if name or cell}

    def writer(self, output: base.Output) -> Writer:
        return OwnDialectWriter(output, self._dialect, "".join(self._above), self._header)

    def _check_width(self, cells: list[str], number: int) -> None:
        width = len(self.names)
        counts = (
            f"{self._file.name}, line {number}: the row has {len(cells)} cells and the header has {width}."
        )
        if "".join(cells[width:]).strip():
            raise InputError(f"{counts}\nPut a cell that holds {self._dialect.delimiter!r} in double quotes.")
        if len(cells) <= max(self._columns):
            raise InputError(f"{counts}\nComplete the row, or put a cell with a line end in double quotes.")

    def _from_the_header(self) -> Iterator[tuple[int, Spelled]]:
        above = len(self._above)
        return self._parse(itertools.islice(self._file.text().exact_lines(), above, None), above + 1)

    def _parse(self, lines: Iterator[str], number: int) -> Iterator[tuple[int, Spelled]]:
        dialect, is_piped = self._dialect, self._file.can_pause
        taken: list[str] = []
        reader = csv.reader(
            _noting(lines, taken),
            # With one column there is nothing to separate, and spreadsheets leave its commas unquoted.
            delimiter=dialect.delimiter if self._width > 1 else _NO_DELIMITER,
            skipinitialspace=dialect.is_spaced,
            quoting=csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE,
            strict=True,
        )
        try:
            for cells in reader:
                characters = "".join(taken)
                if dialect.has_quoting and '"' in characters:
                    if not self._quotes.allow(cells, taken, number):
                        raise csv.Error("they hide a tab")
                    if is_piped:
                        self._quotes.refuse_doubt()
                if "\r" in characters:
                    cells = [cell.replace(_INNER_RETURN, "\r") for cell in cells]
                yield number, Spelled(characters, cells)
                number += len(taken)
                taken.clear()
        except csv.Error as error:
            self._quotes.take_for_text(number, str(error), can_start_again=not is_piped)
            dialect.has_quoting = False
            yield from self._parse(itertools.chain(taken, lines), number)


def _noting(lines: Iterator[str], taken: list[str]) -> Iterator[str]:
    """Also hides a CR inside a line, at which the csv module would stop."""
    for line in lines:
        taken.append(line)
        body = line.rstrip("\r\n")
        yield body.replace("\r", _INNER_RETURN) + line[len(body) :]
