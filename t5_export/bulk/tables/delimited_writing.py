"""Writes CSV and TSV."""

import codecs
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from t5_export.bulk.tables import base
from t5_export.bulk.tables.base import Record, Writer
from t5_export.errors import InputError
from t5_export.system import text_lines

DELIMITERS = {".csv": ",", ".tsv": "\t"}

_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r"\s*[-+]?([0-9]+([.,][0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?\s*")
_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"})
_DEFUSED = "{count} of the cells began like a formula, and got a ' in front ({where})."
_ESCAPED = (
    "{count} of the answers held line breaks or tabs, which are written as \\n, \\r and \\t ({where}). "
    "JSON and CSV hold them as they are."
)


class Spelled(NamedTuple):
    characters: str  # As in the file, line end included.
    cells: list[str]


@dataclasses.dataclass
class Dialect:
    delimiter: str  # Empty for plain lines.
    is_spaced: bool = False
    has_quoting: bool = True
    quotes_all: bool = False
    newline: str = "\n"
    encoding: str = "utf-8"
    has_mark: bool = False


class DelimitedWriter(Writer):
    def __init__(self, output: base.Output, dialect: Dialect) -> None:
        self._stream, self._tally, self._dialect = output.stream, output.tally, dialect
        self._encoding = text_lines.codec(output.encoding or dialect.encoding)
        self._encoder = codecs.getincrementalencoder(self._encoding)()
        self._breaks = re.compile(f"[\r\n{re.escape(dialect.delimiter)}]")
        if dialect.has_mark and not output.encoding:
            self._put(text_lines.BYTE_ORDER_MARK, 1)

    def _put(self, line: str, number: int) -> None:
        try:
            self._stream.write(self._encoder.encode(line))
        except UnicodeEncodeError as error:
            raise InputError(
                f"the output for {self._tally.unit} {number} holds {error.object[error.start]!r}, which "
                f"{self._encoding} lacks.\n"
                "Pass --output_encoding=utf-8-sig, which Excel reads too, or write JSON."
            ) from error

    def _quoted(self, text: str) -> str:
        dialect = self._dialect
        if not dialect.has_quoting or not (dialect.quotes_all or '"' in text or self._breaks.search(text)):
            return text
        return '"' + text.replace('"', '""') + '"'

    def _cell(self, value: Any, number: int) -> str:
        """Of a text that this file did not have. A spreadsheet would run one that looks like a formula."""
        text, dialect = base.as_text(value), self._dialect
        shown = text if dialect.has_quoting else text.removeprefix('"')
        if dialect.delimiter and _FORMULA.match(shown) and not _NUMBER.fullmatch(text):
            self._tally.add(_DEFUSED, number)
            text = f"'{text}"
        if dialect.has_quoting or not self._breaks.search(text):
            return self._quoted(text)
        self._tally.add(_ESCAPED, number)
        text = text.translate(_ESCAPES)
        return text.replace("\t", "\\t") if dialect.delimiter else text

    def _put_row(self, values: Iterable[Any], number: int) -> None:
        cells = (self._cell(value, number) for value in values)
        self._put(self._dialect.delimiter.join(cells) + self._dialect.newline, number)


class OwnDialectWriter(DelimitedWriter):
    """Adds cells to the very characters of each row."""

    def __init__(self, output: base.Output, dialect: Dialect, above: str, header: Spelled) -> None:
        # Only tabs have an escape. With another delimiter, a table without quoting gets it here.
        self._quotes_again = dialect.delimiter != "\t" and not dialect.has_quoting
        super().__init__(
            output, dataclasses.replace(dialect, has_quoting=True) if self._quotes_again else dialect
        )
        self._width = len(header.cells)
        self._put(above + self._extended(header, output.columns, 1), 1)

    def write(self, records: Sequence[Record], added: Sequence[Sequence[Any]]) -> None:
        for record, values in zip(records, added, strict=True):
            row, number = record.stored, record.number
            is_row = record.cells or len(row.cells) == self._width
            self._put(self._extended(row, values, number) if is_row else row.characters, number)

    def _extended(self, row: Spelled, values: Sequence[Any], number: int) -> str:
        dialect, body = self._dialect, row.characters.rstrip("\r\n")
        end = row.characters[len(body) :] or dialect.newline
        is_bare = self._width == 1 and not body.startswith('"')  # Its delimiters now need quotes.
        if is_bare or self._quotes_again or len(row.cells) != self._width:
            body = dialect.delimiter.join(map(self._quoted, [*row.cells, *[""] * self._width][: self._width]))
        between = dialect.delimiter + (" " if dialect.is_spaced else "")
        return between.join([body, *(self._cell(value, number) for value in values)]) + end


class ConvertingWriter(DelimitedWriter):
    """Writes another kind of table's rows."""

    def __init__(self, table: base.Table, output: base.Output) -> None:
        super().__init__(output, Dialect(DELIMITERS[output.kind]))
        self._table, self._keys = table, table.keys()
        self._put_row([*self._keys, *output.columns], 1)

    def write(self, records: Sequence[Record], added: Sequence[Sequence[Any]]) -> None:
        for record, values in zip(records, added, strict=True):
            if record.cells:
                own = self._table.values_as_text(record)
                self._put_row([*map(own.get, self._keys), *values], record.number)


class AnswersWriter(DelimitedWriter):
    """Writes the new cells alone: as plain lines, or as rows without a header."""

    def __init__(self, output: base.Output) -> None:
        delimiter = DELIMITERS.get(output.kind, "")
        super().__init__(output, Dialect(delimiter, has_quoting=bool(delimiter)))

    def write(self, records: Sequence[Record], added: Sequence[Sequence[Any]]) -> None:
        for record, values in zip(records, added, strict=True):
            if self._dialect.delimiter:
                self._put_row(values, record.number)
            else:  # A confidence follows its answer after a tab, and a blank line stays blank.
                cells = (self._cell(value, record.number) for value in values if value is not None)
                self._put("\t".join(cells) + self._dialect.newline, record.number)
