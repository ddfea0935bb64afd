"""Reads and writes Parquet, a few thousand rows at a time."""

import abc
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from t5_export.bulk.input_file import InputFile
from t5_export.bulk.tables import base
from t5_export.bulk.tables.base import Record, Writer
from t5_export.errors import InputError
from t5_export.system import packages
from t5_export.system.tally import Tally

pq = packages.import_extra("pyarrow.parquet", "parquet", "Parquet")
pa = packages.import_extra("pyarrow", "parquet", "Parquet")

_ROWS_READ = 1024
_GROUP_BYTES = 2**24
_GROUP_ROWS = 2**16
_MISFITS = (pa.ArrowException, ValueError, TypeError, OverflowError)


class ParquetTable(base.Table):
    kind, unit = ".parquet", "row"

    def __init__(self, file: InputFile, wanted: Sequence[str]) -> None:
        self._name = file.name
        with self._explained():
            self._file = pq.ParquetFile(file.seekable(), buffer_size=2**20, pre_buffer=False)
        self._schema = self._file.schema_arrow
        self.names = self._schema.names
        self._columns = [base.find_column(self.names, column, file.name) for column in wanted]
        for field in map(self._schema.field, self._columns):
            if pa.types.is_nested(field.type):
                raise InputError(f"{field.name!r} of {file.name} holds {field.type}.\nName a column of text.")

    def records(self, tally: Tally) -> Iterator[Record]:
        numbers = itertools.count(1)
        with self._explained():
            for batch in self._file.iter_batches(_ROWS_READ, use_threads=False):
                columns = [batch.column(index).cast(pa.large_string()).to_pylist() for index in self._columns]
                for index, texts in enumerate(zip(*columns, strict=True)):
                    yield Record(next(numbers), [text or "" for text in texts], (batch, index))

    def values(self, record: Record) -> dict[str, Any]:
        batch, index = record.stored
        return batch.slice(index, 1).to_pylist()[0]

    def keys(self) -> Sequence[str]:
        super().keys()
        return self.names

    def writer(self, output: base.Output) -> Writer:
        return _ExtendingWriter(output, self._schema)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except pa.ArrowException as error:
            raise InputError(
                f"cannot read {self._name} as Parquet: {error}\nCopy or write it again."
            ) from error


class _ParquetWriter(Writer):
    def __init__(self, output: base.Output, schema: Any) -> None:
        """`schema` is of the table's own columns. The new ones have their answers' types."""
        self._stream, self._columns, self._schema = output.stream, output.columns, schema
        self._types = [pa.null()] * len(self._columns)
        self._file: Any = None
        self._parts: list[Any] = []

    @abc.abstractmethod
    def _own_columns(self, records: Sequence[Record]) -> Any: ...

    def write(self, records: Sequence[Record], added: Sequence[Sequence[Any]]) -> None:
        kept = [(record, values) for record, values in zip(records, added, strict=True) if record.cells]
        if not kept:
            return
        part = self._own_columns([record for record, _ in kept])
        for index, name in enumerate(self._columns):
            known = None if pa.types.is_null(self._types[index]) else self._types[index]
            column = pa.array([values[index] for _, values in kept], known)
            part, self._types[index] = part.append_column(name, column), column.type
        self._parts.append(part)
        is_large = (
            sum(x.nbytes for x in self._parts) > _GROUP_BYTES or sum(map(len, self._parts)) > _GROUP_ROWS
        )
        if is_large and not any(map(pa.types.is_null, self._types)):  # Blank answers do not tell their type.
            self._write_group()

    def close(self) -> None:
        if not self._file and not self._parts:
            added = [pa.field(name, pa.string()) for name in self._columns]
            self._parts.append(pa.schema([*self._schema, *added]).empty_table())
        if self._parts:
            self._write_group()
        self._file.close()

    def abandon(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()

    def _write_group(self) -> None:
        is_uniform = all(part.schema == self._parts[0].schema for part in self._parts)
        group = pa.concat_tables(self._parts, promote_options="none" if is_uniform else "permissive")
        self._file = self._file or pq.ParquetWriter(self._stream, group.schema)
        self._file.write_table(group)
        self._parts.clear()


class _ExtendingWriter(_ParquetWriter):
    """Every column keeps its type."""

    def _own_columns(self, records: Sequence[Record]) -> Any:
        slices = []
        for _, neighbours in itertools.groupby((x.stored for x in records), key=lambda pair: id(pair[0])):
            (batch, first), *others = neighbours
            slices.append(batch.slice(first, 1 + len(others)))
        return pa.Table.from_batches(slices)


class ConvertingWriter(_ParquetWriter):
    """Writes another kind of table's rows. A column whose values fit no one type becomes text."""

    def __init__(self, table: base.Table, output: base.Output) -> None:
        self._table, self._types_of_own = table, dict.fromkeys(table.keys(), pa.null())
        self._mixed: set[str] = set()
        for _ in range(2):  # The second pass holds every value to the type that the first arrived at.
            rows = (table.values(record) for record in table.records(Tally()) if record.cells)
            while some := list(itertools.islice(rows, _ROWS_READ)):
                for name in self._types_of_own.keys() - self._mixed:
                    self._widen(name, [row.get(name) for row in some])
        types = self._types_of_own | dict.fromkeys(self._mixed, pa.string())
        super().__init__(output, pa.schema(types.items()))

    def _widen(self, name: str, values: list[Any]) -> None:
        try:
            schemas = [pa.schema([(name, x)]) for x in (self._types_of_own[name], pa.array(values).type)]
            schema = pa.unify_schemas(schemas, promote_options="permissive")
            column = pa.array(values, schema.types[0])
            if pa.types.is_temporal(column.type) and column.to_pylist() != values:
                self._mixed.add(name)  # Arrow would drop a time among dates, or take a number for a date.
            if column.type != self._types_of_own[name]:
                pq.write_table(schema.empty_table(), pa.BufferOutputStream())  # It cannot store {}.
            self._types_of_own[name] = schema.types[0]
        except _MISFITS:
            self._mixed.add(name)

    def _own_columns(self, records: Sequence[Record]) -> Any:
        rows = [self._table.values(record) for record in records]
        for row in rows:
            mixed = (name for name in self._mixed if row.get(name) is not None)
            row |= {name: base.encodable(base.as_text(row[name])) for name in mixed}
        return pa.Table.from_pylist(rows, self._schema)
