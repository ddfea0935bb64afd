"""Tables in and out: CSV, TSV, JSON, JSON Lines, Parquet and Excel's workbooks."""

import re
from collections.abc import Sequence

from t5_export.bulk import compression
from t5_export.bulk.input_file import InputFile
from t5_export.bulk.tables import base, delimited_writing, header
from t5_export.bulk.tables.base import Table, TableSettings, Writer
from t5_export.bulk.tables.delimited import DelimitedTable
from t5_export.bulk.tables.json_objects import JsonTable, JsonWriter
from t5_export.errors import InputError

JSON_KINDS = (".jsonl", ".json")
BINARY_KINDS = (".parquet", ".xlsx")
FLAT_KINDS = (".csv", ".tsv", ".xlsx")  # Their cells cannot hold a list or an object.

_KINDS = {
    **{kind: kind for kind in (*JSON_KINDS, *BINARY_KINDS, *FLAT_KINDS)},
    ".tab": ".tsv",
    ".ndjson": ".jsonl",
    ".pq": ".parquet",
}
_BINARY_STARTS = {b"PAR1\x15": ".parquet", b"PK\x03\x04": ".xlsx"}
_NOT_READ = {
    b"\xd0\xcf\x11\xe0": "an .xls workbook, or one with a password.\nSave it as .xlsx, without a password.",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard.\nPipe it in, as in `zstdcat FILE | t5-export ...`.",
    b"%PDF-": "a PDF.\nSave its text as plain text.",
}
_JSON_START = re.compile(r'[\s\[]*\{\s*"')


def kind_of(path: str | None) -> str | None:
    """The kind of table that a file's name promises."""
    return _KINDS.get(compression.suffix_inside(path))


def binary_kind(file: InputFile) -> str | None:
    for start, cause in _NOT_READ.items():
        if file.start.startswith(start):
            raise InputError(f"{file.name} is {cause}")
    return next((kind for start, kind in _BINARY_STARTS.items() if file.start.startswith(start)), None)


def sign_of_table(file: InputFile, has_tabs: bool = False) -> str | None:
    """What shows that it is a table, and not lines. With `has_tabs`, lines are expected to hold some."""
    text = file.glimpse()
    if _JSON_START.match(text):
        return "it holds JSON objects"
    if (kind := kind_of(file.path)) and not (has_tabs and kind == ".tsv"):
        return f"its name says {kind}"
    if names := header.guess(text, ",;|" if has_tabs else ",;|\t"):
        return f"it has the header {base.listed(names)}"
    return None


def read(file: InputFile, wanted: Sequence[str], settings: TableSettings) -> Table:
    kind = binary_kind(file) or kind_of(file.path)
    is_json = kind not in BINARY_KINDS and (kind in JSON_KINDS or _JSON_START.match(file.glimpse()))
    if settings.quoting != "auto" and (is_json or kind in BINARY_KINDS):
        raise InputError(f"{file.name} is not CSV or TSV.\nLeave out --quoting.")
    if kind == ".xlsx":
        from t5_export.bulk.tables import workbook

        return workbook.WorkbookTable(file, wanted, settings.sheet)
    if settings.sheet is not None:
        raise InputError(f"{file.name} is not a workbook.\nLeave out --sheet.")
    if kind == ".parquet":
        from t5_export.bulk.tables import parquet

        return parquet.ParquetTable(file, wanted)
    if kind == ".json" and not file.start:
        raise InputError(f"{file.name} is empty.\nA table in JSON is an array of objects.")
    if is_json:
        return JsonTable(file, wanted)
    return DelimitedTable(file, wanted, "\t" if kind == ".tsv" else ",", settings.quoting)


def writer(table: Table, output: base.Output) -> Writer:
    """In the table's own dialect, unless the output is of another kind. The table has been checked."""
    if output.kind == table.kind:
        base.check_are_new(output.columns, table.names)
        return table.writer(output)
    names = table.keys()
    base.check_are_new(output.columns, names)
    if output.kind in JSON_KINDS:
        return JsonWriter(output, table.as_object)
    if len(names) + len(output.columns) > base.MAX_SHEET_COLUMNS:
        raise InputError(f"the table would have over {base.MAX_SHEET_COLUMNS:,} columns.\nWrite JSON Lines.")
    if output.kind == ".parquet":
        from t5_export.bulk.tables import parquet

        return parquet.ConvertingWriter(table, output)
    if output.kind == ".xlsx":
        from t5_export.bulk.tables import workbook_writing

        return workbook_writing.ConvertingWriter(table, output)
    return delimited_writing.ConvertingWriter(table, output)
