"""Keeps a run's answers next to its output, so that --resume need not ask the model for them again.

The output itself is always written from its start, which suits every format.
"""

import base64
import contextlib
import dataclasses
import itertools
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import numpy as np

from t5_export.bulk.answering import Answered
from t5_export.bulk.rows import Row
from t5_export.errors import InputError
from t5_export.runtime.service import Reply, Usage
from t5_export.system import streams

Answerer = Callable[[Iterator[list[Row]]], Iterator[Answered]]


class Journal:
    """Its first line says what the run is. Each other line is one batch's reply, after its checksum."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.rows = 0

    def start(self, job: Mapping[str, Any]) -> None:
        self._append(job)

    def resume(self, job: Mapping[str, Any], output: str) -> None:
        earlier = self._read()
        if earlier is None:
            streams.warn(f"No interrupted run of {output} was found, so this one starts at the first row.")
            self.start(job)
        elif changed := [
            name for name, now in json.loads(json.dumps(job)).items() if earlier.get(name) != now
        ]:
            raise InputError(
                f"cannot resume {output}: {' and '.join(changed)} changed since the interrupted run.\n"
                "Undo the change, or leave out --resume to start again."
            )

    def around(self, answer: Answerer, batches: Iterator[list[Row]]) -> Iterator[Answered]:
        """The recorded answers, and then new ones, which are recorded."""
        for entry, rows in zip(iter(self._read, None), batches, strict=False):
            self.rows += len(rows)
            yield rows, _from_json(entry)
        if self.rows:
            streams.warn(f"Resuming after {self.rows:,} rows.")
        with contextlib.closing(answer(batches)) as answers:  # type: ignore[type-var]
            for rows, reply in answers:
                self._append(_to_json(reply))
                self.rows += len(rows)
                yield rows, reply

    def _read(self) -> Any:
        """None at the end, and at a line that a kill or a power cut has torn."""
        line = self._stream.readline()
        checksum, _, content = line.partition(b" ")
        if content.endswith(b"\n") and checksum == b"%x" % zlib.crc32(content):
            return json.loads(content)
        self._stream.seek(-len(line), os.SEEK_CUR)
        return None

    def _append(self, entry: Any) -> None:
        content = json.dumps(entry).encode() + b"\n"
        self._stream.truncate()
        self._stream.write(b"%x %s" % (zlib.crc32(content), content))
        self._stream.flush()


@contextlib.contextmanager
def open_journal(path: str, job: Mapping[str, Any], output: str, resumes: bool) -> Iterator[Journal]:
    """The caller removes the file once the output is in place."""
    if not resumes and os.path.exists(path):
        streams.warn(f"Starting {output} again. --resume would have continued its interrupted run.")
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as stream:
        journal = Journal(stream)
        if resumes:
            journal.resume(job, output)
        else:
            journal.start(job)
        try:
            yield journal
        except BaseException as error:
            # A faulty input has to change, and then nothing can be resumed.
            if (journal.rows or resumes) and not isinstance(error, InputError):
                streams.warn("The answers so far are kept: run the same command with --resume to go on.")
            elif not resumes:
                os.remove(path)
            raise


def _to_json(reply: Reply) -> dict[str, Any]:
    outputs = {}
    for name, array in reply.outputs.items():
        is_text = array.dtype == object
        values = (
            [x.decode("latin-1") for x in array.flat]
            if is_text
            else base64.b64encode(array.tobytes()).decode()
        )
        outputs[name] = (array.dtype.str, array.shape, values)
    fields = [field.name for field in dataclasses.fields(Usage)]
    return {
        "outputs": outputs,
        "usage": [[int(getattr(row, name)) for name in fields] for row in reply.usage],
    }


def _from_json(entry: dict[str, Any]) -> Reply:
    outputs = {}
    for name, (dtype, shape, values) in entry["outputs"].items():
        if isinstance(values, list):
            outputs[name] = np.array([text.encode("latin-1") for text in values], object).reshape(shape)
        else:
            outputs[name] = np.frombuffer(base64.b64decode(values), dtype).reshape(shape)
    return Reply(outputs, tuple(itertools.starmap(Usage, entry["usage"])))
