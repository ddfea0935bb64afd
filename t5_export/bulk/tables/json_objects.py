"""Reads and writes JSON Lines and JSON arrays. An object keeps its own spelling, so 1.10 stays 1.10."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from t5_export.bulk.input_file import InputFile
from t5_export.bulk.tables import base
from t5_export.bulk.tables.base import Record, Writer
from t5_export.errors import InputError
from t5_export.system import text_lines
from t5_export.system.tally import Tally

_SPELLED = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False)
# No string may hold a bare line end, as none can in JSON Lines.
_STRICT = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_PLAIN = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"[\s,\ufeff]*")
_TEXT_KEY = "text"  # The column that an array of strings has.
_ADVICE = "A table in JSON is an array of objects, or one whole object on each line."

_Object = tuple[int, str, Any]  # Its number, its characters and its value.


class JsonTable(base.Table):
    def __init__(self, file: InputFile, wanted: Sequence[str]) -> None:
        self._file, self._wanted = file, wanted
        self._new_columns: Sequence[str] = ()
        start = file.glimpse().lstrip()
        self.kind = ".json" if start.startswith("[") else ".jsonl"
        # Indented objects, one after another, are what jq prints.
        self._has_lines = not re.match(r"\[|\{[ \t]*[\r\n]", start)
        self.unit = "line" if self._has_lines else "row"
        self.names = []

    def records(self, tally: Tally) -> Iterator[Record]:
        names: dict[str, Any] = {}
        unseen = dict.fromkeys(self._wanted)
        for number, characters, values in self._lines() if self._has_lines else self._elements():
            if characters.startswith('"'):
                characters, values = f'{{"{_TEXT_KEY}": {characters}}}', {_TEXT_KEY: values}
            if not isinstance(values, dict):
                raise InputError(f"{self._where(number)}: not a JSON object.\n{_ADVICE}")
            if not names.keys() >= values.keys():
                base.check_are_new(self._new_columns, values)
                names |= dict.fromkeys(values)
            record = Record(number, [], characters)
            record.cells = [self._cell(values, name, record, unseen) for name in self._wanted]
            yield record
        self.names = list(names)
        if names and unseen:
            base.find_column(self.names, next(iter(unseen)), self._file.name)

    def keys(self) -> Sequence[str]:
        return self.names

    def values(self, record: Record) -> dict[str, Any]:
        try:
            return _PLAIN.decode(record.stored)
        except ValueError:  # Python refuses a number of thousands of digits.
            return _SPELLED.decode(record.stored)

    def values_as_text(self, record: Record) -> dict[str, str]:
        spelled = _SPELLED.decode(record.stored)
        texts = super().values_as_text(record) | {
            name: x for name, x in spelled.items() if isinstance(x, str)
        }
        return {name: base.encodable(text) for name, text in texts.items()}

    def as_object(self, record: Record) -> str:
        """On one line, as JSON Lines needs it."""
        return record.stored if self._has_lines else re.sub(r"[\r\n]\s*", " ", record.stored)

    def writer(self, output: base.Output) -> Writer:
        self._new_columns = output.columns  # A pipe's keys are not known in advance.
        return JsonWriter(output, lambda record: record.stored)

    def _where(self, number: int) -> str:
        return f"{self._file.name}, {self.unit} {number}"

    def _cell(self, values: dict[str, Any], name: str, record: Record, unseen: dict[str, None]) -> str:
        key = name
        if key not in values:
            keys = list(values)
            if not base.matches(keys, name):
                record.fault = f"it has no key {name!r}, only {base.listed(keys)}"
                return ""
            key = keys[base.find_column(keys, name, f"{self._where(record.number)},")]
        unseen.pop(name, None)
        if isinstance(values[key], list | dict):
            record.fault = f"{key!r} is a list or an object, and not text"
            return ""
        return base.as_text(values[key])

    def _lines(self) -> Iterator[_Object]:
        for number, line in enumerate(self._file.text().exact_lines(), 1):
            # Files that were joined have a byte order mark in the middle.
            if characters := line.removeprefix(text_lines.BYTE_ORDER_MARK).strip():
                try:
                    yield number, characters, _SPELLED.decode(characters)
                except (json.JSONDecodeError, RecursionError) as error:
                    raise _invalid(self._file.name, number, error) from error

    def _elements(self) -> Iterator[_Object]:
        window, number, is_open = _Window(self._file.text()), 0, False
        while mark := window.next_mark():
            if mark == ("]" if is_open else "["):
                is_open = not is_open
                window.take(1)
            else:
                number += 1
                yield number, *window.value()
        if is_open:
            raise InputError(f"{self._file.name} ends after row {number}, without its ].\nIs it complete?")


class _Window:
    """The part of a text that holds its next JSON value, so that a large array needs little memory."""

    def __init__(self, text: text_lines.Text) -> None:
        self._name, self._blocks = text.name, text.blocks()
        self._text, self._at, self._lines_before = "", 0, 0

    def next_mark(self) -> str:
        """The next character that is no separator, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._widen():
                return self._text[self._at : self._at + 1]

    def take(self, count: int) -> str:
        self._at += count
        return self._text[self._at - count : self._at]

    def value(self) -> tuple[str, Any]:
        while True:
            try:
                value, end = _STRICT.raw_decode(self._text, self._at)
            except (json.JSONDecodeError, RecursionError) as error:
                line = self._lines_before + self._text.count("\n", 0, getattr(error, "pos", self._at)) + 1
                if len(self._text) - self._at > text_lines.MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{self._name}, line {line}: not valid JSON, or a row of over "
                        f"{text_lines.MAX_LINE_CHARACTERS:,} characters.\n{_ADVICE}"
                    ) from error
                if not self._widen():
                    raise _invalid(self._name, line, error) from error
            else:
                return self.take(end - self._at), value

    def _widen(self) -> bool:
        """Doubles what is left, so that a long value is not parsed again for every block."""
        self._lines_before += self._text.count("\n", 0, self._at)
        parts, added = [self._text[self._at :]], 0
        for block in self._blocks:
            parts.append(block)
            if (added := added + len(block)) > len(parts[0]):
                break
        self._text, self._at = "".join(parts), 0
        return added > 0


def _invalid(name: str, line: int, error: Exception) -> InputError:
    cause = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "nested too deeply"
    return InputError(f"{name}, line {line}: not valid JSON ({cause}).\n{_ADVICE}")


class JsonWriter(Writer):
    def __init__(self, output: base.Output, spell: Callable[[Record], str]) -> None:
        """`spell` gives a record as a JSON object."""
        self._stream, self._columns, self._spell = output.stream, output.columns, spell
        self._is_array, self._is_empty = output.kind == ".json", True

    def write(self, records: Sequence[Record], added: Sequence[Sequence[Any]]) -> None:
        for record, values in zip(records, added, strict=True):
            if not record.cells:
                continue
            own = self._spell(record).removesuffix("}").rstrip()
            new = base.as_json(dict(zip(self._columns, values, strict=True)))
            line = new if own == "{" else f"{own}, {new.removeprefix('{')}"
            line = f"{'[' if self._is_empty else ','}\n{line}" if self._is_array else f"{line}\n"
            self._stream.write(line.encode(errors="backslashreplace"))  # JSON's own escape for a surrogate.
            self._is_empty = False

    def close(self) -> None:
        if self._is_array:
            self._stream.write(b"[]\n" if self._is_empty else b"\n]\n")
