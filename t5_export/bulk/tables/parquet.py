"""Reads and writes Parquet, a few thousand rows at a time."""

import abc
import contextlib
import io
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

from t5_export.bulk import extras
from t5_export.bulk.rows import Row, Writer
from t5_export.bulk.tables import base
from t5_export.errors import InputError

pq = extras.require("pyarrow.parquet", "parquet", "Parquet")
pa = extras.require("pyarrow", "parquet", "Parquet")

_ROWS_READ = 1024
_GROUP_BYTES = 2**24
_GROUP_ROWS = 2**16


class ParquetTable(base.Table):
    kind = ".parquet"

    def __init__(self, stream: IO[bytes], start: bytes, name: str, wanted: Sequence[str]) -> None:
        """`start` is what has been read of `stream` already."""
        self._name = name
        if not isinstance(stream, io.IOBase) or not stream.seekable():
            stream = _local_copy(start, stream)
        with self._explained():
            self._file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        self.schema = self._file.schema_arrow
        self.names = self.schema.names
        self._columns = [base.find_column(self.names, column, name) for column in wanted]
        for field in map(self.schema.field, self._columns):
            if pa.types.is_nested(field.type):
                raise InputError(f"{field.name!r} of {name} holds {field.type}.\nName a column of text.")

    def rows(self) -> Iterator[Row]:
        numbers = itertools.count(1)
        with self._explained():
            for batch in self._file.iter_batches(_ROWS_READ, use_threads=False):
                columns = [batch.column(index).cast(pa.large_string()).to_pylist() for index in self._columns]
                for index, texts in enumerate(zip(*columns, strict=True)):
                    yield Row(next(numbers), [text or "" for text in texts], (batch, index))

    def cells(self, row: Row) -> dict[str, Any]:
        batch, index = row.stored
        return batch.slice(index, 1).to_pylist()[0]

    def writer(self, stream: IO[bytes], column: str) -> Writer:
        return _ExtendingWriter(stream, column, self.schema)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except pa.ArrowException as error:
            raise InputError(
                f"cannot read {self._name} as Parquet: {error}\nCopy or write it again."
            ) from error


def _local_copy(start: bytes, rest: IO[bytes]) -> IO[bytes]:
    """Of a pipe or a bucket's object, since Parquet is read from its end."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    copy.write(start)
    shutil.copyfileobj(rest, copy)
    return copy


class _ParquetWriter(Writer):
    def __init__(self, stream: IO[bytes], column: str, schema: Any) -> None:
        """`schema` serves only if there is no row."""
        self._stream, self._column, self._schema = stream, column, schema
        self._file: Any = None
        self._parts: list[Any] = []

    @abc.abstractmethod
    def _inputs(self, rows: Sequence[Row]) -> Any: ...

    def write(self, rows: Sequence[Row], answers: Sequence[Any]) -> None:
        if filled := [row for row in rows if row.texts]:
            outputs = pa.array([answer for answer in answers if answer is not None])
            self._parts.append(self._inputs(filled).append_column(self._column, outputs))
        if (
            sum(part.nbytes for part in self._parts) > _GROUP_BYTES
            or sum(map(len, self._parts)) > _GROUP_ROWS
        ):
            self._write_group()

    def close(self) -> None:
        if not self._file and not self._parts:
            self._parts.append(self._schema.append(pa.field(self._column, pa.string())).empty_table())
        if self._parts:
            self._write_group()
        self._file.close()

    def _write_group(self) -> None:
        try:
            group = pa.concat_tables(self._parts, promote_options="permissive")
            self._file = self._file or pq.ParquetWriter(self._stream, group.schema)
            if group.schema != self._file.schema:
                group = pa.concat_tables(
                    [self._file.schema.empty_table(), group], promote_options="permissive"
                )
            self._file.write_table(group)
        except (pa.ArrowException, ValueError) as error:
            raise _mixed_types(error) from error
        self._parts.clear()


def _mixed_types(error: Exception) -> InputError:
    return InputError(
        f"the rows do not fit one Parquet schema: {str(error).splitlines()[0]}\n"
        "Give every row the same keys and types, or write JSON Lines."
    )


class _ExtendingWriter(_ParquetWriter):
    """Every column keeps its type."""

    def _inputs(self, rows: Sequence[Row]) -> Any:
        slices = []
        for _, neighbours in itertools.groupby((row.stored for row in rows), key=lambda pair: id(pair[0])):
            (batch, first), *others = neighbours
            slices.append(batch.slice(first, 1 + len(others)))
        return pa.Table.from_batches(slices)


class ConvertingWriter(_ParquetWriter):
    """Writes another kind of table's rows."""

    def __init__(self, stream: IO[bytes], table: base.Table, column: str) -> None:
        super().__init__(stream, column, pa.schema([(name, pa.string()) for name in table.names]))
        self._table = table

    def _inputs(self, rows: Sequence[Row]) -> Any:
        cells = [self._table.cells(row) for row in rows]
        names = list(dict.fromkeys(itertools.chain(*cells)))
        base.check_is_new(self._column, names)
        try:
            return pa.table({name: [row.get(name) for row in cells] for name in names})
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise _mixed_types(error) from error
