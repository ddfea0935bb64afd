"""Reads and writes JSON Lines. A row's own characters are kept, so that 1.10 stays 1.10."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import IO, Any

from t5_export.bulk.rows import Row, Writer
from t5_export.bulk.tables import base
from t5_export.errors import InputError
from t5_export.system.text_lines import Text

_SPELLED = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False)
_PLAIN = json.JSONDecoder(strict=False)


class JsonLinesTable(base.Table):
    kind = ".jsonl"

    def __init__(self, text: Text, wanted: Sequence[str]) -> None:
        self._name, self._wanted = text.name, wanted
        lines = enumerate(text.exact_lines(base.MAX_ROW_CHARACTERS), 1)
        # Files that were joined have a byte order mark in the middle.
        stripped = ((number, line.removeprefix("\ufeff").strip()) for number, line in lines)
        self._lines: Iterator[tuple[int, str]] = (pair for pair in stripped if pair[1])
        first = list(itertools.islice(self._lines, 1))
        self.names = [name for number, line in first for name in self._parse(number, line, _SPELLED)]
        self._lines = itertools.chain(first, self._lines)

    def rows(self) -> Iterator[Row]:
        for number, line in self._lines:
            cells = self._parse(number, line, _SPELLED)
            yield Row(
                number, [self._text(cells, name, number) for name in self._wanted], (line, tuple(cells))
            )

    def cells(self, row: Row) -> dict[str, Any]:
        return self._parse(row.number, row.stored[0], _PLAIN)

    def cells_as_text(self, row: Row) -> dict[str, str]:
        spelled = self._parse(row.number, row.stored[0], _SPELLED)
        return super().cells_as_text(row) | {name: x for name, x in spelled.items() if isinstance(x, str)}

    def writer(self, stream: IO[bytes], column: str) -> Writer:
        return _ExtendingWriter(stream, column)

    def _parse(self, number: int, line: str, decoder: json.JSONDecoder) -> dict[str, Any]:
        advice = "JSON Lines has one whole object on each line; `jq -c '.[]'` makes that of an array."
        try:
            cells = decoder.decode(line)
        except (ValueError, RecursionError) as error:
            cause = (
                f"{error.msg} at character {error.pos + 1}"
                if isinstance(error, json.JSONDecodeError)
                else error
            )
            raise InputError(f"{self._name}, line {number}: not valid JSON ({cause}).\n{advice}") from error
        if not isinstance(cells, dict):
            raise InputError(f"{self._name}, line {number}: not a JSON object.\n{advice}")
        return cells

    def _text(self, cells: dict[str, Any], name: str, number: int) -> str:
        if name not in cells:
            names = list(cells)
            name = names[base.find_column(names, name, f"{self._name}, line {number},")]
        if isinstance(cells[name], list | dict):
            raise InputError(f"{self._name}, line {number}: {name!r} is a list or an object.\nMake it text.")
        return base.as_text(cells[name])


def _put(stream: IO[bytes], line: str) -> None:
    stream.write(f"{line}\n".encode(errors="backslashreplace"))  # Which is JSON's own escape for a surrogate.


class _ExtendingWriter(Writer):
    def __init__(self, stream: IO[bytes], column: str) -> None:
        self._stream, self._column = stream, column

    def write(self, rows: Sequence[Row], answers: Sequence[Any]) -> None:
        for row, answer in zip(rows, answers, strict=True):
            line, names = row.stored
            base.check_is_new(self._column, names)
            added = base.as_json({self._column: answer}).removeprefix("{")
            _put(self._stream, f"{line.removesuffix('}')}, {added}")


class ConvertingWriter(Writer):
    """Writes another kind of table's rows."""

    def __init__(self, stream: IO[bytes], table: base.Table, column: str) -> None:
        self._stream, self._table, self._column = stream, table, column

    def write(self, rows: Sequence[Row], answers: Sequence[Any]) -> None:
        for row, answer in zip(rows, answers, strict=True):
            if row.texts:
                _put(self._stream, base.as_json(self._table.cells(row) | {self._column: answer}))
