"""Writes .xlsx workbooks. Every text is stored as text, so none becomes a formula or a number."""

import codecs
import contextlib
import dataclasses
import datetime
import json
import math
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, Any
from xml.sax import saxutils

from t5_export.bulk.tables import base
from t5_export.bulk.tables.base import Record, Writer
from t5_export.errors import InputError
from t5_export.system import packages
from t5_export.system.tally import Tally

openpyxl = packages.import_extra("openpyxl", "xlsx", "A workbook")
sax = packages.import_extra("defusedxml.sax", "xlsx", "A workbook")

_MAX_CHARACTERS = 2**15 - 1
_EXACT_BELOW = 10**15  # Excel keeps 15 digits.
_NOT_IN_XML = "\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff"
# Those characters, and what would be taken for the escape of one.
_NEEDS_ESCAPE = re.compile(f"[{_NOT_IN_XML}]|_(?=x[0-9A-Fa-f]{{4}}[_{_NOT_IN_XML}])")
_OTHER_FORMATS = "Write CSV, JSON Lines or Parquet."


def _storable(value: Any, number: int) -> Any:
    """The value itself where a cell can hold it exactly, and else its text."""
    is_number = isinstance(value, float) and math.isfinite(value)
    is_whole = isinstance(value, int) and abs(value) < _EXACT_BELOW
    is_time = isinstance(value, datetime.date | datetime.time) and not getattr(value, "tzinfo", None)
    if value is None or is_number or is_whole or is_time:
        return value
    text = _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", base.as_text(value))
    if len(text) > _MAX_CHARACTERS:
        raise InputError(
            f"a cell for row {number} has {len(text):,} characters, and a workbook's hold "
            f"{_MAX_CHARACTERS:,}.\n{_OTHER_FORMATS}"
        )
    return text or None


class ConvertingWriter(Writer):
    """Writes another kind of table's rows."""

    def __init__(self, table: base.Table, output: base.Output) -> None:
        if (table.size or 0) >= base.MAX_SHEET_ROWS:
            raise InputError(
                f"a sheet holds {base.MAX_SHEET_ROWS:,} rows, and there are more.\n{_OTHER_FORMATS}"
            )
        self._table, self._keys, self._stream = table, table.keys(), output.stream
        for record in table.records(Tally()):
            if record.cells:  # So that a cell which is too long costs no answers.
                for value in table.values(record).values():
                    _storable(value, record.number)
        self._book = openpyxl.Workbook(write_only=True)
        self._sheet = self._book.create_sheet()
        self._append([*self._keys, *output.columns], 1)

    def write(self, records: Sequence[Record], added: Sequence[Sequence[Any]]) -> None:
        for record, values in zip(records, added, strict=True):
            if record.cells:
                own = self._table.values(record)
                self._append([*map(own.get, self._keys), *values], record.number)

    def close(self) -> None:
        with tempfile.TemporaryFile() as whole:  # A zip file is finished by going back.
            self._book.save(whole)
            whole.seek(0)
            shutil.copyfileobj(whole, self._stream)

    def abandon(self) -> None:
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as nowhere:
            self._book.save(nowhere)  # Only that removes the rows from openpyxl's temporary file.

    def _append(self, values: Sequence[Any], number: int) -> None:
        cells = [openpyxl.cell.WriteOnlyCell(self._sheet, _storable(value, number)) for value in values]
        for cell in cells:
            if isinstance(cell.value, str):
                cell.data_type = "s"
        self._sheet.append(cells)


@dataclasses.dataclass(frozen=True)
class Place:
    """Where the new columns go. Rows and columns are counted from 1."""

    part: str  # The sheet's file in the archive.
    header_row: int
    first_column: int


class ExtendingWriter(Writer):
    """Copies a workbook, and adds cells to one sheet's XML.

    Loading and saving it with openpyxl would drop its charts and the values of its formulas.
    """

    def __init__(self, archive: zipfile.ZipFile, place: Place, output: base.Output) -> None:
        self._archive, self._place, self._output = archive, place, output
        self._added = tempfile.TemporaryFile("w+", encoding="utf-8")  # noqa: SIM115
        self.write([Record(place.header_row, ())], [output.columns])

    def write(self, records: Sequence[Record], added: Sequence[Sequence[Any]]) -> None:
        for record, values in zip(records, added, strict=True):
            print(
                json.dumps([record.number, [_storable(x, record.number) for x in values]]), file=self._added
            )

    def close(self) -> None:
        self._added.seek(0)
        with self._added, tempfile.TemporaryFile() as whole:
            with zipfile.ZipFile(whole, "w", zipfile.ZIP_DEFLATED) as copy:
                for part in self._archive.infolist():
                    is_large = part.file_size > zipfile.ZIP64_LIMIT // 16
                    with (
                        self._archive.open(part) as old,
                        copy.open(part.filename, "w", force_zip64=is_large) as new,
                    ):
                        if part.filename == self._place.part:
                            columns = len(self._output.columns)
                            sax.parse(
                                old, _SheetCopier(new, self._place, columns, map(json.loads, self._added))
                            )
                        else:
                            shutil.copyfileobj(old, new)
            whole.seek(0)
            shutil.copyfileobj(whole, self._output.stream)


class _SheetCopier(saxutils.XMLGenerator):
    def __init__(self, stream: IO[bytes], place: Place, columns: int, added: Iterator[Any]) -> None:
        super().__init__(codecs.getwriter("utf-8")(stream), "utf-8", short_empty_elements=True)  # type: ignore[arg-type]
        self._new = range(place.first_column, place.first_column + columns)
        self._added, self._next = added, next(added, None)
        self._row = self._column = 0
        self._prefix = ""  # Of the sheet's namespace.
        self._is_replacing = self._has_new_cells = False

    def startElement(self, name: str, attrs: Any) -> None:
        prefix, colon, tag = name.rpartition(":")
        attrs = dict(attrs)
        if tag == "sheetData":
            self._prefix = prefix + colon
        elif tag == "dimension" and (last := re.search(r"([A-Z]+)(\d+)$", attrs.get("ref", ""))):
            width = max(openpyxl.utils.column_index_from_string(last[1]), self._new[-1])
            attrs["ref"] = f"A1:{openpyxl.utils.get_column_letter(width)}{last[2]}"
        elif name == f"{self._prefix}row":
            self._row, self._column = int(float(attrs.get("r", self._row + 1))), 0
            self._has_new_cells = bool(self._next and self._next[0] == self._row)
            attrs.pop("spans", None)
        elif name == f"{self._prefix}c":
            known = attrs.get("r") and openpyxl.utils.coordinate_to_tuple(attrs["r"])
            self._column = known[1] if known else self._column + 1
            # It is empty, and there only for its colour or border.
            self._is_replacing = self._has_new_cells and self._column in self._new
            if self._column >= self._new.stop:
                self._add_cells()
        if not self._is_replacing:
            super().startElement(name, attrs)

    def endElement(self, name: str) -> None:
        if name == f"{self._prefix}row":
            self._add_cells()
        if not self._is_replacing:
            super().endElement(name)
        elif name == f"{self._prefix}c":
            self._is_replacing = False

    def characters(self, content: str) -> None:
        if not self._is_replacing:
            for index, piece in enumerate(content.split("\r")):  # A bare CR would be read as an LF.
                self.ignorableWhitespace("&#13;" if index else "")
                super().characters(piece)

    def _add_cells(self) -> None:
        if not self._has_new_cells:
            return
        assert self._next
        for column, value in zip(self._new, self._next[1], strict=True):
            where = {"r": f"{openpyxl.utils.get_column_letter(column)}{self._row}"}
            if isinstance(value, str):
                self._add(
                    [("c", where | {"t": "inlineStr"}), ("is", {}), ("t", {"xml:space": "preserve"})], value
                )
            elif value is not None:
                self._add([("c", where), ("v", {})], repr(value))
        self._next, self._has_new_cells = next(self._added, None), False

    def _add(self, nested: Sequence[tuple[str, Any]], text: str) -> None:
        for tag, attributes in nested:
            super().startElement(self._prefix + tag, attributes)
        super().characters(text)
        for tag, _ in reversed(nested):
            super().endElement(self._prefix + tag)
