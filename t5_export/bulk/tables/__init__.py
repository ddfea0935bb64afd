"""Tables in and out: CSV, TSV, JSON Lines and Parquet."""

import os
import re
from collections.abc import Sequence
from typing import IO

from t5_export.bulk.rows import Writer
from t5_export.bulk.tables import base, delimited_writing, json_lines
from t5_export.bulk.tables.base import Table
from t5_export.bulk.tables.delimited import DelimitedTable
from t5_export.errors import InputError
from t5_export.system import text_lines
from t5_export.system.tally import Tally

_KINDS = {
    ".csv": ".csv",
    **dict.fromkeys((".tsv", ".tab"), ".tsv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), ".jsonl"),
    **dict.fromkeys((".parquet", ".pq"), ".parquet"),
}
_NOT_WRITTEN = (".xlsx", ".xls", ".ods", ".gz", ".zip", ".bz2", ".xz", ".zst")
_PARQUET_START = b"PAR1\x15"
_PACKED_STARTS = (b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")


def kind_of(path: str | None) -> str | None:
    """The kind of table that a file's name promises."""
    return _KINDS.get(os.path.splitext(path or "")[1].lower())


def read(
    stream: IO[bytes], path: str | None, encoding: str | None, wanted: Sequence[str], tally: Tally
) -> Table:
    text, kind = text_lines.Text(stream, path or text_lines.STDIN, encoding), kind_of(path)
    if kind == ".parquet" or text.start.startswith(_PARQUET_START):
        from t5_export.bulk.tables import parquet

        tally.unit = "row"
        return parquet.ParquetTable(stream, text.start, text.name, wanted)
    if text.start.startswith(_PACKED_STARTS):
        raise InputError(f"{text.name} is a workbook or an archive.\nSave it as CSV, or unpack it.")
    if kind == ".jsonl" or re.match(r'[\s\[]*\{\s*"', text.start[:200].decode(text.encoding, "replace")):
        return json_lines.JsonLinesTable(text, wanted)
    table = DelimitedTable(text, wanted, "\t" if kind == ".tsv" else ",", tally)
    if table.kind == ".tsv" and path and os.path.isfile(path):
        # One late row can show that the quotes of all earlier ones were text.
        with text_lines.open_bytes(path) as again:
            if DelimitedTable(text_lines.Text(again, path, encoding), wanted, "\t", Tally()).lacks_quoting():
                table.drop_quoting()
    return table


def writer(table: Table, stream: IO[bytes], kind: str | None, column: str, tally: Tally) -> Writer:
    """In the table's own dialect, unless `kind` is another."""
    base.check_is_new(column, table.names)
    if kind in (None, table.kind):
        return table.writer(stream, column)
    if kind == ".jsonl":
        return json_lines.ConvertingWriter(stream, table, column)
    if kind == ".parquet":
        from t5_export.bulk.tables import parquet

        return parquet.ConvertingWriter(stream, table, column)
    return delimited_writing.ConvertingWriter(stream, "\t" if kind == ".tsv" else ",", table, column, tally)


def check_can_write(path: str | None) -> None:
    if path and path.lower().endswith(_NOT_WRITTEN):
        raise InputError(f"cannot write {path} in that format.\nEnd it in .csv, .tsv, .jsonl or .parquet.")
