"""Turns replies into an output: lines, NumPy arrays, or a table's new column."""

import re
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from t5_export.bulk import answering
from t5_export.bulk.answering import Answered
from t5_export.bulk.rows import Writer
from t5_export.bulk.tables.base import as_json
from t5_export.runtime.interface import without_padding


def write_lines(answers: Iterator[Answered], stream: IO[bytes], wants_details: bool) -> None:
    for _, reply in answers:
        for row in answering.details(reply):
            value = row if wants_details else answering.best(row)
            # A byte-level model can emit a line break, which would shift every later line.
            line = as_json(value) if isinstance(value, dict) else re.sub(r"[\r\n]", " ", str(value))
            stream.write(line.encode() + b"\n")
        stream.flush()


def write_table(answers: Iterator[Answered], stream: IO[bytes], writer: Writer, wants_details: bool) -> None:
    stream.flush()
    for rows, reply in answers:
        values = (row if wants_details else _cell(row) for row in answering.details(reply))
        writer.write(rows, [next(values) if row.texts else None for row in rows])
        stream.flush()
    writer.close()
    stream.flush()


def _cell(row: dict[str, Any]) -> Any:
    """A lone output, such as a vector, needs no name."""
    return next(iter(row.values())) if len(row) == 1 else answering.best(row)


def write_arrays(answers: Iterator[Answered], stream: IO[bytes]) -> None:
    """Writes the array `NAME/I` for each output and each line, counted from 0."""
    with zipfile.ZipFile(stream, "w") as archive:
        parts = (reply.outputs for _, reply in answers)
        rows = (
            dict(zip(part, row, strict=True)) for part in parts for row in zip(*part.values(), strict=True)
        )
        for number, row in enumerate(rows):
            for name, value in without_padding(row).items():
                array = np.asarray(value)
                if array.dtype.kind in "OS":
                    array = np.char.decode(array.astype(bytes), "utf-8", "replace")
                with archive.open(f"{name}/{number}.npy", "w") as entry:
                    np.lib.format.write_array(entry, array, allow_pickle=False)
