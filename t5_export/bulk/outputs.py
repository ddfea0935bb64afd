"""Turns results into an output: lines, NumPy's files, or a table's new columns."""

import contextlib
import dataclasses
import itertools
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from t5_export.bulk import compression, tables
from t5_export.bulk.inputs import InputSettings
from t5_export.bulk.operations import Operation, confidence
from t5_export.bulk.tables import base
from t5_export.bulk.tables.base import Record, Writer
from t5_export.bulk.tables.plain import Document, Plain
from t5_export.errors import InputError
from t5_export.runtime.api.calls import Result
from t5_export.runtime.documents import SUFFIXES
from t5_export.system import text_lines
from t5_export.system.tally import Tally

_ARRAYS, _MATRIX = ".npz", ".npy"
# Any other suffix is the user's own, as in out.de or run.hyp.
_NOT_WRITTEN = (
    *(".doc", ".docx", ".odt", ".rtf", ".pdf", ".epub", ".pages", ".ppt", ".pptx", ".odp", ".ipynb"),
    *(".xls", ".xlsm", ".xlsb", ".xltx", ".ods", ".numbers", ".db", ".sqlite", ".sqlite3", ".duckdb"),
    *(".arrow", ".feather", ".orc", ".avro", ".tfrecord", ".tfrecords", ".msgpack", ".bson", ".pb"),
    *(".h5", ".hdf", ".hdf5", ".mat", ".pkl", ".pickle", ".joblib", ".pth", ".safetensors", ".faiss", ".bin"),
    *(".rds", ".rdata", ".sav", ".dta", ".png", ".jpg", ".jpeg", ".svg", ".wav", ".mp3"),
    *(".zip", ".zst", ".7z", ".rar", ".tar", ".tgz", ".lz4", ".lzma"),
)
# Text has one of these forms only if its input had it.
_MARKUP = (
    ".html",
    ".htm",
    ".xhtml",
    ".xml",
    ".xlf",
    ".xliff",
    ".tmx",
    ".resx",
    ".po",
    ".pot",
    ".yaml",
    ".yml",
    ".toml",
    ".srt",
    ".vtt",
)
_WRITTEN = "End it in .txt, .csv, .tsv, .jsonl, .json, .parquet or .xlsx, or for numbers in .npy or .npz."
_SUFFIXES = {"probabilities": "", "scores": "_score"}  # Of the outputs that get a column for each label.


@dataclasses.dataclass(frozen=True)
class OutputSettings:
    file: str | None = None
    column: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        text_lines.codec(self.encoding or "utf-8")
        if self.writes_arrays and not (self.file or "").lower().endswith(self.suffix):
            raise InputError(f"cannot compress {self.file}.\nEnd its name in {self.suffix}.")
        if self.writes_arrays and self.column is not None:
            raise InputError(f"a {self.suffix} file has no columns.\nLeave out --output_column.")

    @property
    def suffix(self) -> str:
        return compression.suffix_inside(self.file)

    @property
    def writes_arrays(self) -> bool:
        return self.suffix in (_ARRAYS, _MATRIX)

    @property
    def writes_matrix(self) -> bool:
        return self.suffix == _MATRIX

    def check_suffix(self, source: InputSettings) -> None:
        """Refuses a name that promises another format than the file would hold."""
        is_translated = source.document is not None and not source.is_table
        keeps_form = is_translated and (
            self.suffix == compression.suffix_inside(source.file)
            or SUFFIXES.get(self.suffix) == source.document
        )
        if self.suffix in _NOT_WRITTEN or (self.suffix in _MARKUP and not keeps_form):
            raise InputError(f"cannot write {self.file} in that format.\n{_WRITTEN}")


class Layout:
    """The kind of output, its new columns, and a result's cells in them."""

    def __init__(
        self,
        table: tables.Table,
        operation: Operation,
        settings: OutputSettings,
        input_path: str | None,
        mark: str = "",
    ) -> None:
        """`mark` ends the new column's name, where several exports each get one."""
        self._table, self._operation, self._settings = table, operation, settings
        gives_objects = operation.wants_details or not {"outputs", "scores"} & set(operation.output_names)
        if settings.suffix == ".pt" and not operation.gives_text:  # Text may be Portuguese.
            raise InputError(f"cannot write {settings.file} in that format.\n{_WRITTEN}")
        self.kind = _kind(table, settings, input_path, operation.wants_details, gives_objects)
        # Lines get their answers alone, unless the output's format needs named columns.
        self.is_bare = isinstance(table, Plain) and self.kind in (table.kind, ".csv", ".tsv")
        if self.is_bare and settings.column is not None:
            raise InputError("--output_column is for tables.\nName the input's column with --column.")
        if settings.encoding and self.kind not in (Plain.kind, ".csv", ".tsv"):
            raise InputError(f"a {self.kind} file has an encoding of its own.\nLeave out --output_encoding.")
        self._gives_objects = gives_objects
        # A lone choice has no probability to speak of, and a flat table has no place for an object.
        has_columns = len(operation.labels) > 1 and not self.is_bare and not settings.writes_arrays
        spreads = has_columns and (not operation.wants_details or self.kind in tables.FLAT_KINDS)
        self._spread = [name for name in _SUFFIXES if spreads and name in operation.output_names]
        name = (settings.column or "output") + mark
        self.columns = [name, *(f"{name}_{x}{_SUFFIXES[y]}" for y in self._spread for x in operation.labels)]
        self._confidence = [f"{name}_confidence"] * operation.wants_confidence
        if not set(self.columns).isdisjoint(self._confidence):
            raise InputError("the choice 'confidence' has that column's name.\nLeave out the flag for it.")
        # Where the answer stands alone as an object, its confidence goes into that.
        self._is_one_object = settings.writes_arrays or (self.is_bare and gives_objects)
        self.columns += [] if self._is_one_object else self._confidence

    def cells(self, result: Result | None) -> Sequence[Any]:
        operation = self._operation
        if not result or result.error:
            return self._blank_cells(result.error if result else "")
        added = {name: confidence(result) for name in self._confidence}
        if self._is_one_object:
            fields = operation.fields(result) | added
            return [next(iter(fields.values())) if self.kind == _MATRIX else fields]
        if self._spread:
            fields = operation.fields(result)
            cells = [operation.best(result), *(x for name in self._spread for x in fields[name])]
        elif self._gives_objects:
            fields = operation.fields(result)
            is_lone = len(fields) == 1 and not operation.wants_details  # A vector needs no name.
            cells = list(fields.values()) if is_lone else [fields]
        else:
            cells = [operation.best(result)]
        return [*cells, *added.values()]

    def _blank_cells(self, error: str) -> Sequence[Any]:
        operation = self._operation
        if self.kind == _ARRAYS:
            return [dict.fromkeys([*operation.output_names, *self._confidence], np.zeros(0, np.float32))]
        if self._is_one_object:
            return [None if self.kind == _MATRIX else {"error": error} if error else {}]
        is_text = operation.gives_text and (self._spread or not operation.wants_details)
        return ["" if is_text else None, *[None] * (len(self.columns) - 1)]

    @contextlib.contextmanager
    def writer(self, stream: IO[bytes], tally: Tally, columns: Sequence[str] = ()) -> Iterator[Writer]:
        """`columns` take the place of its own."""
        with compression.packing(stream, self._settings.file) as packed:
            output = base.Output(packed, self.kind, columns or self.columns, tally, self._settings.encoding)
            if self.kind == _ARRAYS:
                writer: Writer = _ArrayWriter(packed)
            elif self.kind == _MATRIX:
                writer = _MatrixWriter(packed)
            else:
                writer = self._table.writer(output) if self.is_bare else tables.writer(self._table, output)
            stream.flush()
            try:
                yield writer
            except BaseException:
                writer.abandon()
                raise
            writer.close()
        stream.flush()

    def write(
        self, answered: Iterable[tuple[list[Record], list[Result | None]]], stream: IO[bytes], tally: Tally
    ) -> None:
        with self.writer(stream, tally) as writer:
            for records, results in answered:
                writer.write(records, list(map(self.cells, results)))
                stream.flush()


def _kind(
    table: tables.Table,
    settings: OutputSettings,
    input_path: str | None,
    wants_details: bool,
    gives_objects: bool,
) -> str:
    named = tables.kind_of(settings.file)
    if settings.writes_arrays:
        return settings.suffix
    if isinstance(table, Document) and SUFFIXES.get(settings.suffix) == table.format:
        return table.kind
    if isinstance(table, Document) and named:
        raise InputError(f"{settings.file} is a table's name.\nName a column with --column, or pass --lines.")
    if isinstance(table, Plain):
        return table.kind if not named or (named == ".jsonl" and gives_objects) else named
    if named:  # A .csv file may hold tabs and a .json file JSON Lines, and then so does the one made of it.
        is_loose = (named, table.kind) in ((".csv", ".tsv"), (".tsv", ".csv"), (".json", ".jsonl"))
        return table.kind if is_loose and named == tables.kind_of(input_path) else named
    if wants_details:
        return table.kind if table.kind in tables.JSON_KINDS else ".jsonl"
    if settings.file and settings.suffix != Plain.kind:
        return table.kind
    return {".parquet": ".jsonl", ".xlsx": ".csv"}.get(table.kind, table.kind)


class _MatrixWriter(Writer):
    """Writes one array with a row for each input. A row without an answer is NaN, so that none moves up."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._count = stream, 0
        self._rows = tempfile.TemporaryFile()  # noqa: SIM115  The header comes first, and holds their number.
        self._blank: np.ndarray | None = None  # Only an answer shows how long a row is.

    def write(self, records: Sequence[Record], added: Sequence[Sequence[Any]]) -> None:
        for record, (value,) in zip(records, added, strict=True):
            if not record.cells:
                continue
            if self._blank is None and value is not None:
                self._blank = np.full_like(value, np.nan)
                self._rows.writelines(itertools.repeat(self._blank.tobytes(), self._count))
            if self._blank is not None:
                self._rows.write(np.asarray(self._blank if value is None else value).tobytes())
            self._count += 1

    def close(self) -> None:
        row = np.zeros(0, np.float32) if self._blank is None else self._blank
        header = {"descr": row.dtype.str, "fortran_order": False, "shape": (self._count, *row.shape)}
        np.lib.format.write_array_header_1_0(self._stream, header)
        with self._rows:
            self._rows.seek(0)
            shutil.copyfileobj(self._rows, self._stream)

    def abandon(self) -> None:
        self._rows.close()


class _ArrayWriter(Writer):
    """Writes the array `NAME/I` for each output and each line, counted from 0."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._archive, self._count = zipfile.ZipFile(stream, "w"), 0

    def write(self, records: Sequence[Record], added: Sequence[Sequence[Any]]) -> None:
        for record, (outputs,) in zip(records, added, strict=True):
            if not record.cells:
                continue
            for name, value in outputs.items():
                array = np.asarray(value)
                if array.dtype.kind in "OS":
                    array = np.char.decode(array.astype(bytes), "utf-8", "replace")
                with self._archive.open(f"{name}/{self._count}.npy", "w") as entry:
                    np.lib.format.write_array(entry, array, allow_pickle=False)
            self._count += 1

    def close(self) -> None:
        self._archive.close()

    def abandon(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._archive.close()
