"""Reads CSV and TSV. Each row keeps its own characters, so that it can be written again as it came."""

import collections
import csv
import itertools
from collections.abc import Iterator, Sequence
from typing import IO, Any

from t5_export.bulk.rows import Row, Writer
from t5_export.bulk.tables import base, header
from t5_export.bulk.tables.delimited_writing import Dialect, OwnDialectWriter, Record
from t5_export.errors import InputError
from t5_export.system.tally import Tally
from t5_export.system.text_lines import Text

# Lone surrogates, which no decoded text holds.
_NO_DELIMITER, _INNER_RETURN = "\udc00", "\udc0d"
_SHORT = "{count} of the rows had fewer cells than the header, and got empty ones ({where})."
_ABOVE = "{count} of the lines stood above the header, and got no answer ({where})."


class DelimitedTable(base.Table):
    def __init__(self, text: Text, wanted: Sequence[str], usual_delimiter: str, tally: Tally) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), base.MAX_ROW_CHARACTERS))
        self._name, self._tally = text.name, tally
        lines = text.exact_lines(base.MAX_ROW_CHARACTERS)
        found, head = header.find(lines, wanted, text.name, usual_delimiter)
        self._above, first = head[: found.lines_above], head[found.lines_above]
        self._lines = itertools.chain(head[found.lines_above :], lines)
        self._put_back: collections.deque[str] = collections.deque()
        self._taken: list[str] = []
        self._number = found.lines_above + 1
        self.dialect = Dialect(
            found.delimiter,
            is_spaced=found.is_spaced,
            quotes_all=first.startswith('"') and first.count('"') >= 2 * len(found.names),
            newline=first[len(first.rstrip("\r\n")) :] or "\n",
            encoding=text.encoding,
            has_mark=text.has_mark,
        )
        self.kind = ".tsv" if found.delimiter == "\t" else ".csv"
        self.names = found.names
        self._reader = self._new_reader()
        self._header = self._next_record()
        assert self._header
        self.names = self._header.cells
        self._columns = [base.find_column(self.names, column, text.name) for column in wanted]
        for number, line in enumerate(self._above, 1):
            if line.strip(f"{found.delimiter} \r\n") and not line.startswith("sep="):
                tally.add(_ABOVE, number)

    def rows(self) -> Iterator[Row]:
        while True:
            number, record = self._number, self._next_record()
            if record is None:
                return
            if not "".join(record.cells).strip():
                yield Row(number, (), record)
                continue
            self._check_width(record.cells, number)
            yield Row(number, [record.cells[index] for index in self._columns], record)

    def cells(self, row: Row) -> dict[str, Any]:
        pairs = itertools.zip_longest(self.names, row.stored.cells[: len(self.names)], fillvalue="")
        kept = [(name, cell) for name, cell in pairs if name or cell]
        if len(cells := dict(kept)) < len(kept):
            raise InputError(
                f"two columns of {self._name} have the same name, or none.\n"
                "Rename one, or write the same kind of table."
            )
        return cells

    def writer(self, stream: IO[bytes], column: str) -> Writer:
        assert self._header
        return OwnDialectWriter(stream, self.dialect, "".join(self._above), self._header, column, self._tally)

    def _check_width(self, cells: list[str], number: int) -> None:
        width = len(self.names)
        if len(cells) == width:
            return
        counts = f"{self._name}, line {number}: the row has {len(cells)} cells and the header has {width}."
        if "".join(cells[width:]).strip():
            raise InputError(f"{counts}\nPut a cell that holds {self.dialect.delimiter!r} in double quotes.")
        if len(cells) <= max(self._columns):
            raise InputError(f"{counts}\nComplete the row, or put a cell with a line end in double quotes.")
        if len(cells) < width:
            self._tally.add(_SHORT, number)

    def _new_reader(self) -> Iterator[list[str]]:
        return csv.reader(
            iter(self._next_line, None),
            # With one column there is nothing to separate, and spreadsheets leave its commas unquoted.
            delimiter=self.dialect.delimiter if len(self.names) > 1 else _NO_DELIMITER,
            skipinitialspace=self.dialect.is_spaced,
            quoting=csv.QUOTE_MINIMAL if self.dialect.has_quoting else csv.QUOTE_NONE,
            strict=True,
        )

    def _next_line(self) -> str | None:
        line = self._put_back.popleft() if self._put_back else next(self._lines, None)
        if line is None:
            return None
        self._taken.append(line)
        body = line.rstrip("\r\n")
        return body.replace("\r", _INNER_RETURN) + line[len(body) :]

    def _next_record(self) -> Record | None:
        self._taken.clear()
        try:
            cells = next(self._reader, None)
        except csv.Error as error:
            if not self._may_lack_quoting():
                raise InputError(
                    f"{self._name}, line {self._number}: a cell's quotes do not pair up ({error}).\n"
                    "Put the whole cell in double quotes, and write each quote inside it twice."
                ) from error
            return self._again_without_quoting()
        if cells is None:
            return None
        if len(self._taken) > 1 and self._has_swallowed_rows():
            return self._again_without_quoting()
        self._number += len(self._taken)
        return Record("".join(self._taken), [cell.replace(_INNER_RETURN, "\r") for cell in cells])

    def _may_lack_quoting(self) -> bool:
        """Spreadsheets quote the cells of a TSV file. Most corpora do not, and there a quote is text."""
        return self.dialect.delimiter == "\t" and self.dialect.has_quoting and not self.dialect.quotes_all

    def _has_swallowed_rows(self) -> bool:
        tabs = len(self.names) - 1
        is_tabbed = self._may_lack_quoting() and tabs > 0
        return is_tabbed and all(line.count("\t") == tabs for line in self._taken)

    def _again_without_quoting(self) -> Record | None:
        self._put_back.extend(self._taken)
        self.drop_quoting()
        return self._next_record()

    def drop_quoting(self) -> None:
        self.dialect.has_quoting = False
        self._reader = self._new_reader()

    def lacks_quoting(self) -> bool:
        """Reads on until a quote proves to be text."""
        while self._may_lack_quoting() and self._next_record():
            pass
        return not self.dialect.has_quoting
