"""Reads a sheet of an .xlsx workbook, row by row."""

import contextlib
import datetime
import functools
import itertools
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from t5_export.bulk.input_file import InputFile
from t5_export.bulk.tables import base, header, workbook_writing
from t5_export.bulk.tables.base import Record, Writer
from t5_export.errors import InputError
from t5_export.system import packages
from t5_export.system.tally import Tally

excel = packages.import_extra("openpyxl.reader.excel", "xlsx", "A workbook")
worksheet = packages.import_extra("openpyxl.worksheet._reader", "xlsx", "A workbook")
text = packages.import_extra("openpyxl.cell.text", "xlsx", "A workbook")
escape = packages.import_extra("openpyxl.utils.escape", "xlsx", "A workbook")
constants = packages.import_extra("openpyxl.xml.constants", "xlsx", "A workbook")
xml = packages.import_extra("openpyxl.xml.functions", "xlsx", "A workbook")

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, LookupError, SyntaxError, TypeError, ValueError)

_Cells = dict[int, dict[str, Any]]  # By their column, counted from 0. Each has a value and a data_type.


class _Reader(excel.ExcelReader):  # type: ignore[name-defined]
    def __init__(self, file: InputFile) -> None:
        super().__init__(file.seekable(), read_only=True)
        self.read()

    def read_strings(self) -> None:
        """Leaves them escaped, like all other text. openpyxl would delete every "x005F_"."""
        if part := self.package.find(constants.SHARED_STRINGS):
            with self.archive.open(part.PartName[1:]) as source:
                for _, node in xml.iterparse(source):
                    if node.tag == f"{{{constants.SHEET_MAIN_NS}}}si":
                        self.shared_strings.append(text.Text.from_tree(node).content)
                        node.clear()

    @functools.cached_property
    def was_computed(self) -> bool:
        """A program that cannot compute formulas, such as XlsxWriter, saves 0 for each and sets this flag."""
        return not re.search(rb"fullCalcOnLoad=.(1|true)", self.archive.read(self.parser.workbook_part_name))

    def rows(self, title: str, shows_formulas: bool = False) -> Iterator[tuple[int, _Cells]]:
        """Only what is stored. openpyxl's own rows fill every gap, and drop whatever is out of order."""
        book, last = self.wb, 0
        with book[title]._get_source() as source:
            dates = book.epoch, book._date_formats, book._timedelta_formats
            parser = worksheet.WorkSheetParser(source, self.shared_strings, not shows_formulas, *dates)
            for number, stored in parser.parse():
                cells = {cell["column"] - 1: cell for cell in stored}
                if not 1 <= number <= base.MAX_SHEET_ROWS:
                    raise ValueError(
                        f"it has a row {number:,}, and a sheet's are 1 to {base.MAX_SHEET_ROWS:,}."
                    )
                if max(cells, default=0) >= base.MAX_SHEET_COLUMNS:
                    raise ValueError(
                        f"row {number:,} has more than a sheet's {base.MAX_SHEET_COLUMNS:,} columns."
                    )
                if number <= last or len(cells) < len(stored):
                    raise ValueError(f"row {number:,} is out of order, or has a cell twice.")
                last = number
                parser.row_dimensions.clear()  # Or memory would grow with the rows.
                yield number, cells


class WorkbookTable(base.Table):
    kind, unit = ".xlsx", "row"

    def __init__(self, file: InputFile, wanted: Sequence[str], sheet: str | None) -> None:
        self._name = file.name
        with _explained(self._name):
            self._reader = _Reader(file)
            self._sheet, found = self._find(wanted, sheet)
        self._header_row, self.names = found.lines_above + 1, found.names
        self._columns = [base.find_column(self.names, column, file.name) for column in wanted]

    def records(self, tally: Tally) -> Iterator[Record]:
        with _explained(self._name):
            # One has the values that were last computed, and the other shows where there are formulas.
            readings = (self._reader.rows(self._sheet, shows_formulas) for shows_formulas in (False, True))
            for (number, cells), (_, formulas) in zip(*readings, strict=True):
                used = _width(formulas)
                if used > len(self.names):
                    self.names = [*self.names, *[""] * (used - len(self.names))]
                if used and number < self._header_row:
                    tally.add(header.ABOVE, number)
                elif used and number > self._header_row:
                    yield self._record(number, cells, formulas)

    def _record(self, number: int, cells: _Cells, formulas: _Cells) -> Record:
        record = Record(number, [], _values(cells, _width(formulas)))
        for index, cell in cells.items():
            is_empty = cell["value"] is None or (cell["value"] == 0 and not self._reader.was_computed)
            if formulas[index]["data_type"] == "f" and is_empty and cell["data_type"] == "n":
                formula = formulas[index]["value"]
                record.stored[index] = getattr(formula, "text", formula)
                if index in self._columns:
                    record.fault = (
                        "a formula has no saved value: open the workbook in a spreadsheet and save it"
                    )
            elif cell["data_type"] == "e" and index in self._columns:
                record.fault = f"a cell holds the error {cell['value']}"
        record.cells = [
            base.as_text(record.stored[x]) if x < len(record.stored) else "" for x in self._columns
        ]
        return record

    @functools.cached_property
    def _keys(self) -> Sequence[str]:
        return self.keys()

    def values(self, record: Record) -> dict[str, Any]:
        cells = itertools.zip_longest(self._keys, self.names, record.stored)
        return {key: cell for key, name, cell in cells if name or cell is not None}

    def writer(self, output: base.Output) -> Writer:
        if len(self.names) + len(output.columns) > base.MAX_SHEET_COLUMNS:
            raise InputError(
                f"the sheet of {self._name} has no column left for the answers.\nWrite JSON Lines."
            )
        if not self._reader.package.find(constants.XLSX):  # A copy of an .xlsm file would be no .xlsx file.
            return workbook_writing.ConvertingWriter(self, output)
        parts = {sheet.name: link.target for sheet, link in self._reader.parser.find_sheets()}
        place = workbook_writing.Place(parts[self._sheet], self._header_row, len(self.names) + 1)
        return workbook_writing.ExtendingWriter(self._reader.archive, place, output)

    def _find(self, wanted: Sequence[str], chosen: str | None) -> tuple[str, header.Header]:
        sheets = self._reader.wb.worksheets
        titles = [sheet.title for sheet in sheets]
        if chosen is None:
            searched = [sheet.title for sheet in sheets if sheet.sheet_state == "visible"]
        elif not (searched := [titles[index] for index in base.matches(titles, chosen)]):
            raise InputError(f"{self._name} has no sheet {chosen!r}.\nIts sheets are {base.listed(titles)}.")
        heads = {title: _head(self._reader, title) for title in searched}
        headers = {
            title: found
            for title, rows in heads.items()
            if (found := header.choose(([header.Header(n, row)] for n, row in enumerate(rows)), wanted))
        }
        if not headers:
            raise header.missing((row for rows in heads.values() for row in rows[:10]), wanted, self._name)
        if len(headers) > 1:
            raise InputError(
                f"the sheets {base.listed(list(headers))} of {self._name} all have {base.listed(wanted)}.\n"
                "Name one with --sheet."
            )
        ((title, found),) = headers.items()
        header.check_is_first(found, heads[title][: found.lines_above], wanted, self._name)
        return title, found


def first_sheet(file: InputFile) -> list[tuple[int, list[Any]]]:
    """Its rows, each with its number."""
    with _explained(file.name):
        reader = _Reader(file)
        rows = reader.rows(reader.wb.worksheets[0].title)
        return [(number, _values(cells, _width(cells))) for number, cells in rows]


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"cannot read {name} as a workbook: {cause}\n"
            "Save it as .xlsx or CSV, or unpack it if it is an archive."
        ) from error


def _head(reader: _Reader, title: str) -> list[list[str]]:
    rows: list[list[str]] = []
    for number, cells in reader.rows(title):
        if number > header.MAX_LINES_ABOVE:
            break
        rows += [[] for _ in range(number - 1 - len(rows))]
        rows.append(list(map(base.as_text, _values(cells, _width(cells)))))
        while rows[-1] and not rows[-1][-1]:
            rows[-1].pop()
    return rows


def _width(cells: _Cells) -> int:
    return max((index + 1 for index, cell in cells.items() if cell["value"] is not None), default=0)


def _values(cells: _Cells, width: int) -> list[Any]:
    values: list[Any] = [None] * width
    for index, cell in cells.items():
        if index < width:
            values[index] = _plain(cell["value"])
    return values


def _plain(value: Any) -> Any:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date()
    if isinstance(value, str) and "_x" in value:  # Each escape is a UTF-16 unit, so an emoji takes two.
        return escape.unescape(value).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return value
