"""Makes the model's texts of an input's lines, or of its table's cells."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from t5_export.bulk import tables
from t5_export.bulk.input_file import InputFile
from t5_export.bulk.operations import Operation
from t5_export.bulk.tables.base import Record
from t5_export.bulk.tables.plain import Document, Lines
from t5_export.errors import InputError
from t5_export.runtime.api.limits import MAX_TEXT_BYTES
from t5_export.system.tally import Tally

# Neither white space, nor a control character, nor one of the marks that take no room.
_VISIBLE = re.compile(r"[^\s\0-\x1f\x7f-\x9f\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
_PARTS = re.compile(r"(?P<brace>\{\{|\}\})|\{(?P<field>[^{}]+)\}|(?P<text>[^{}]+)|.")


@dataclasses.dataclass(frozen=True)
class InputSettings:
    file: str | None = None
    column: str | None = None
    template: str | None = None
    encoding: str | None = None
    lines: bool = False  # Each line is an input, whatever the file looks like.
    document: str | None = None  # The format in which all of a file that is no table is one input.
    table: tables.TableSettings = tables.TableSettings()

    def __post_init__(self) -> None:
        given = {"--column": self.column, "--template": self.template, "--lines": self.lines or None}
        if len(named := [flag for flag, value in given.items() if value is not None]) > 1:
            raise InputError(f"{' and '.join(named)} each say what the input is.\nGive one of them.")
        if not self.is_table and self.table != tables.TableSettings():
            raise InputError("--quoting and --sheet are for tables.\nName the input's column with --column.")

    @property
    def is_table(self) -> bool:
        return self.column is not None or self.template is not None


def is_blank(text: str) -> bool:
    return not _VISIBLE.search(text)


class Part(NamedTuple):
    text: str
    is_field: bool


class Template:
    """Makes a text of a row's cells. A field is a column's name, never an expression."""

    def __init__(self, parts: list[Part]) -> None:
        self._parts = parts
        self.fields = [part.text for part in parts if part.is_field]

    @classmethod
    def of_column(cls, name: str) -> "Template":
        return cls([Part(name, is_field=True)])

    @classmethod
    def parse(cls, text: str) -> "Template":
        parts = []
        for found in _PARTS.finditer(text):
            if not found.lastgroup:
                raise InputError(
                    f"--template has a stray {found[0]} at character {found.start() + 1}.\n"
                    "Write a column as {name}, and a brace that is text twice."
                )
            piece = found[0][0] if found["brace"] else found[found.lastgroup]
            parts.append(Part(piece, is_field=bool(found["field"])))
        return cls(parts)

    def fill(self, cells: Mapping[str, str]) -> str:
        return "".join(cells[part.text] if part.is_field else part.text for part in self._parts)


class Inputs:
    def __init__(
        self, file: InputFile, settings: InputSettings, operation: Operation, columns: Sequence[str] = ()
    ) -> None:
        """A file is checked to its end. The cells of `columns` come last in each record's."""
        self._operation, self._templates = operation, _templates(settings, operation.second_input)
        if operation.adapter_template:
            if not settings.is_table:
                raise InputError(
                    "--adapter names a column, and this is no table.\nAdd --column or --template."
                )
            no_second = [Template.parse("")] * (not operation.second_input)
            self._templates += [*no_second, Template.parse(operation.adapter_template)]
        self._fields = list(dict.fromkeys(name for x in self._templates for name in x.fields))
        if not settings.is_table:
            self.table = _plain(file, settings, has_tabs=bool(operation.second_input))
        elif self._fields:
            self.table = tables.read(file, [*self._fields, *columns], settings.table)
        else:
            raise InputError("--template names no column.\nWrite one in braces, as in 'summarize: {text}'.")
        if not file.can_pause:
            self.table.check()

    def records(self, tally: Tally) -> Iterator[Record]:
        tally.unit, prefix = self.table.unit, self._operation.prefix
        texts_of = self._filled if self._templates else self._split
        for record in self.table.records(tally):
            if record.cells and not record.fault and (texts := texts_of(record)):
                record.texts = (prefix + texts[0], *texts[1:])
            yield record

    def _filled(self, record: Record) -> Sequence[str]:
        cells = dict(zip(self._fields, record.cells, strict=False))
        if all(is_blank(cells[name]) for name in self._templates[0].fields or cells):
            return ()
        return [template.fill(cells) for template in self._templates]

    def _split(self, record: Record) -> Sequence[str]:
        line, second = record.cells[0], self._operation.second_input
        is_only_a_start = len(line) > MAX_TEXT_BYTES and isinstance(self.table, Lines)
        if is_only_a_start and (second or not self._operation.cuts or is_blank(line)):
            remedy = ", or pass --truncate" if self._operation.cuts is not None and not second else ""
            record.fault = f"it has over {MAX_TEXT_BYTES:,} characters: split it{remedy}"
            return ()
        text, tab, rest = line.partition("\t") if second else (line, "", "")
        if is_blank(text):
            return ()
        if second == "targets" and (not tab or "\t" in rest):
            record.fault = "it must have one tab, between its input and its target"
        elif second == "choices" and not all(rest.split("\t")):
            record.fault = "it lacks a choice: put a tab before each one, or pass --choice"
        return () if record.fault else (text, rest)


def _templates(settings: InputSettings, second: str | None) -> list[Template]:
    """The input's, and that of the signature's `second` input if it has one."""
    column, template = settings.column, settings.template or ""
    if not settings.is_table:
        return []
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


def _plain(file: InputFile, settings: InputSettings, has_tabs: bool) -> tables.Table:
    if tables.binary_kind(file):
        raise InputError(
            f"{file.name} is a workbook, a Parquet file or an archive.\n"
            "Name the column that holds the inputs with --column=NAME, or unpack it."
        )
    is_vouched_for = settings.lines or settings.document not in (None, "text")
    if not is_vouched_for and (sign := tables.sign_of_table(file, has_tabs)):
        raise InputError(
            f"{file.name} looks like a table: {sign}.\nName the column that holds the inputs with "
            "--column=NAME or --template. If each whole line is an input, pass --lines."
        )
    return Document(file, settings.document) if settings.document and not settings.lines else Lines(file)
