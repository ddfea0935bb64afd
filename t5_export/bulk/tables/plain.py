"""Text that is no table, as a table of one column: its lines, or all of it in one cell."""

from collections.abc import Iterator, Sequence
from typing import Any

from t5_export.bulk.input_file import InputFile
from t5_export.bulk.tables import base
from t5_export.bulk.tables.base import Record, Writer
from t5_export.bulk.tables.delimited_writing import AnswersWriter, DelimitedWriter, Dialect
from t5_export.errors import InputError
from t5_export.runtime.api.limits import MAX_TEXT_BYTES
from t5_export.system import text_lines
from t5_export.system.tally import Tally

_INNER_RETURN = "a carriage return inside {count} of the lines was not taken for a line end ({where})."


class Plain(base.Table):
    kind = ".txt"
    names = ("input",)

    def values(self, record: Record) -> dict[str, Any]:
        return {self.names[0]: record.cells[0]}


class Lines(Plain):
    def __init__(self, file: InputFile) -> None:
        self._file = file

    def records(self, tally: Tally) -> Iterator[Record]:
        """A line is kept only as far as it takes to show that no model reads all of it."""
        for number, line in enumerate(self._file.text().lines(MAX_TEXT_BYTES), 1):
            if "\r" in line:
                tally.add(_INNER_RETURN, number)
            yield Record(number, (line,))

    def writer(self, output: base.Output) -> Writer:
        return AnswersWriter(output)


class Document(Plain):
    unit = "document"

    def __init__(self, file: InputFile, format: str) -> None:
        text, self.format = file.text(), format
        self.content = "".join(text.blocks())
        if text_lines.UNMARKED_UTF_16.search(self.content):
            raise text.undecodable(1)
        self._dialect = Dialect("", encoding=text.encoding, has_mark=text.has_mark)

    def records(self, tally: Tally) -> Iterator[Record]:
        yield Record(1, (self.content,))

    def writer(self, output: base.Output) -> Writer:
        if self.format != "po":
            return _DocumentWriter(output, self._dialect)
        if text_lines.codec(output.encoding or "utf-8") != "utf-8":
            raise InputError(
                "a catalog is written in UTF-8, as its header says.\nLeave out --output_encoding."
            )
        return _DocumentWriter(output, Dialect(""))


class _DocumentWriter(DelimitedWriter):
    def write(self, records: Sequence[Record], added: Sequence[Sequence[Any]]) -> None:
        for record, (text,) in zip(records, added, strict=True):
            if record.texts and not text:  # An earlier output is then kept.
                raise InputError("the document got no answer.\nThe cause is named above.")
            self._put(text or record.cells[0], record.number)
