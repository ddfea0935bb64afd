"""Opens what `predict` and `evaluate` read: lines, or the rows of a table."""

import contextlib
import dataclasses
import os
import re
import stat
from collections.abc import Iterator, Sequence
from typing import IO

from t5_export.bulk import tables
from t5_export.bulk.rows import Row
from t5_export.bulk.template import Template
from t5_export.errors import InputError
from t5_export.system import text_lines
from t5_export.system.tally import Tally, warn

_EMPTY = "{count} of the rows had no text, and the model answered that too ({where})."
_HEADER_OR_OBJECT = re.compile(r'"?[A-Za-z_]\w*"?([,;\t]"?[A-Za-z_]\w*"?)+|\{\s*".*\}')


@dataclasses.dataclass(frozen=True)
class InputSettings:
    file: str | None = None
    column: str | None = None
    template: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.column is not None and self.template is not None:
            raise InputError("--column and --template both say what the input is.\nGive one of them.")

    @property
    def is_table(self) -> bool:
        return self.column is not None or self.template is not None


class Source:
    def __init__(self, stream: IO[bytes], settings: InputSettings, tally: Tally) -> None:
        self._stream, self._settings, self._tally = stream, settings, tally
        self.table: tables.Table | None = None
        self.status = status_of(stream)

    @property
    def can_pause(self) -> bool:
        """Whether it is a pipe or a terminal, whose writer may be waiting for an answer."""
        return self.status is not None and not stat.S_ISREG(self.status.st_mode)

    @property
    def is_terminal(self) -> bool:
        return self.can_pause and self._stream.isatty()

    def rows(self, second: str | None, columns: Sequence[str] = (), is_strict: bool = False) -> Iterator[Row]:
        """Each row's texts are its input, then the signature's `second` input if any, then `columns`."""
        settings = self._settings
        if not settings.is_table:
            return self._lines(second, is_strict)
        templates = self._templates(second)
        fields = list(dict.fromkeys(name for template in templates for name in template.fields))
        if not fields:
            raise InputError("--template names no column.\nWrite one in braces, as in 'summarize: {text}'.")
        wanted = [*fields, *columns]
        self.table = tables.read(self._stream, settings.file, settings.encoding, wanted, self._tally)
        return self._filled(self.table.rows(), templates, fields)

    def _templates(self, second: str | None) -> list[Template]:
        column, template = self._settings.column, self._settings.template or ""
        if not second:
            return [Template.parse(template) if column is None else Template.of_column(column)]
        # The template is split and not its result, since a cell may hold a tab.
        parts = re.split(r"\t|\\t", template)
        if len(parts) < 2 or (second == "targets" and len(parts) > 2):
            raise InputError(
                f"this signature takes inputs and {second}.\n"
                "Give a --template with \\t between them, as in '{question}\\t{answer}'."
            )
        return [Template.parse(parts[0]), Template.parse("\t".join(parts[1:]))]

    def _filled(self, rows: Iterator[Row], templates: list[Template], fields: list[str]) -> Iterator[Row]:
        for row in rows:
            if row.texts:
                cells = dict(zip(fields, row.texts, strict=False))
                if not any(map(str.strip, cells.values())):
                    self._tally.add(_EMPTY, row.number)
                row.texts = [*(template.fill(cells) for template in templates), *row.texts[len(fields) :]]
            yield row

    def _lines(self, second: str | None, is_strict: bool) -> Iterator[Row]:
        path = self._settings.file
        text = text_lines.Text(self._stream, path or text_lines.STDIN, self._settings.encoding)
        for number, line in enumerate(text.lines(None if is_strict else self._tally), 1):
            if second:
                yield Row(number, _split(line, number, second))
                continue
            if number == 1 and (tables.kind_of(path) or _HEADER_OR_OBJECT.fullmatch(line[:10_000])):
                warn(
                    f"{text.name} looks like a table, but each whole line is taken as one input. "
                    "To read it as a table, pass --column=NAME or --template."
                )
            yield Row(number, (line,))


def _split(line: str, number: int, second: str) -> tuple[str, str]:
    text, tab, rest = line.partition("\t")
    if second == "targets" and line.strip() and (not tab or "\t" in rest):
        raise InputError(f"line {number} must have one tab.\nWrite an input, a tab and its target.")
    if second == "choices" and not all(rest.split("\t")):
        raise InputError(f"line {number} lacks a choice.\nPut a tab before each one, or pass --choice.")
    return text, rest


def status_of(stream: IO[bytes]) -> os.stat_result | None:
    try:
        return os.fstat(stream.fileno())
    except (AttributeError, OSError):  # It is in memory, or in a bucket.
        return None


@contextlib.contextmanager
def open_source(settings: InputSettings, tally: Tally) -> Iterator[Source]:
    with text_lines.open_bytes(settings.file) as stream:
        yield Source(stream, settings, tally)
