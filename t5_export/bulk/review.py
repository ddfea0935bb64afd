"""Tells a person which sentences of a translation to read: on stderr, and in --review_file."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence

from t5_export.bulk import compression, output_file, tables
from t5_export.bulk.answering import Answered
from t5_export.bulk.operations import Translated
from t5_export.bulk.tables import base
from t5_export.bulk.tables.plain import Plain
from t5_export.errors import InputError
from t5_export.runtime.documents import Doubt
from t5_export.system.tally import Tally, warn

_NAMED = 10
_EXCERPT = 60


def check_name(path: str | None, other_files: Iterable[str | None]) -> None:
    if path and not tables.kind_of(path):
        raise InputError(
            f"--review_file is a table, and {path} is not a table's name.\n"
            "End it in .csv, .tsv, .jsonl, .json, .parquet or .xlsx."
        )
    if path and any(other and os.path.realpath(other) == os.path.realpath(path) for other in other_files):
        raise InputError(f"this run reads or writes {path} already.\nChoose another --review_file.")


class _Places(Plain):
    names = ("where",)

    def records(self, tally: Tally) -> Iterator[base.Record]:
        yield base.Record(0, [""])  # Parquet takes the column's type from it.

    def writer(self, output: base.Output) -> base.Writer:
        return tables.writer(self, output)


class Review:
    def __init__(self, path: str | None) -> None:
        self._path, self._tally = path, Tally()
        self._writer: base.Writer | None = None
        self._count = 0
        self._named: list[str] = []

    @contextlib.contextmanager
    def listing(self) -> Iterator[None]:
        """The table appears when this ends, whole or not at all."""
        if not (path := self._path):
            yield
            return
        self._tally.unit, kind = "doubt", tables.kind_of(path) or ".csv"
        with output_file.open_whole(path) as stream, compression.packing(stream, path) as packed:
            self._writer = _Places().writer(base.Output(packed, kind, [*Doubt.__annotations__], self._tally))
            try:
                yield
            except BaseException:
                self._writer.abandon()
                raise
            self._writer.close()

    def following(self, answered: Iterable[Answered], unit: str, name: str = "") -> Iterator[Answered]:
        """`name` is that of a file which is one document."""
        for records, results in answered:
            for record, result in zip(records, results, strict=True):
                if isinstance(result, Translated):
                    self.add(name or f"{unit} {record.number}", result.doubts)
            yield records, results

    def add(self, where: str, doubts: Sequence[Doubt]) -> None:
        for doubt in doubts:
            self._count += 1
            if len(self._named) < _NAMED:
                source = " ".join(doubt["source"].split())
                excerpt = source[:_EXCERPT] + "..." * (len(source) > _EXCERPT)
                self._named.append(f"  {where}: {excerpt!r}: {doubt['reason']}")
            if self._writer:
                self._writer.write([base.Record(self._count, [where])], [list(doubt.values())])

    def report(self) -> None:
        if count := self._count:
            rest = [f"  and {count - _NAMED:,} more"] * (count > _NAMED)
            listed = f"{self._path} lists them." if self._path else "--review_file lists them in a table."
            first = f"a person should read {count:,} of the sentences. {listed}"
            warn("\n".join([first, *self._named, *rest]))
        self._tally.report(f"in {self._path}, ")
