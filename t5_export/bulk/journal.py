"""Keeps a run's replies next to its output, so that --resume need not ask the model for them again.

A reply is found by its call, so the input may be mended in between. The output is always written from
its start, which suits every format.
"""

import base64
import collections
import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import threading
import zlib
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from typing import IO, Any

import numpy as np

from t5_export.bulk.runners import Call, Runner
from t5_export.errors import InputError
from t5_export.runtime.service import Reply, Usage
from t5_export.system import streams


class Journal(Runner):
    """Stands before a runner. Its file's first line says what the run is, and each other is a reply."""

    def __init__(self, stream: IO[bytes], runner: Runner) -> None:
        self.signatures, self.policy = runner.signatures, runner.policy
        self.rows_per_call, self.rows = runner.rows_per_call, 0
        self._stream, self._runner, self._lock = stream, runner, threading.Lock()
        # Equal calls may have several replies, as with sampling.
        self._offsets: dict[str, collections.deque[int]] = collections.defaultdict(collections.deque)
        self._end = 0

    def start(self, job: Mapping[str, Any]) -> None:
        self._append(job)

    def resume(self, job: Mapping[str, Any], output: str) -> None:
        earlier = self._read(0)
        if earlier is None:
            streams.warn(f"No interrupted run of {output} was found, so this one starts at the first row.")
            self.start(job)
            return
        if changed := [name for name, now in json.loads(json.dumps(job)).items() if earlier.get(name) != now]:
            raise InputError(
                f"cannot resume {output}: {' and '.join(changed)} changed since the interrupted run.\n"
                "Undo the change, or leave out --resume to start again."
            )
        self._end = self._stream.tell()
        while entry := self._read(self._end):
            self._offsets[entry["call"]].append(self._end)
            self.rows += entry["errors"].count("")
            self._end = self._stream.tell()
        if self.rows:
            streams.warn(f"Resuming after {self.rows:,} rows.")

    def submit(self, call: Call) -> Future[Reply]:
        key = hashlib.sha256(json.dumps(call).encode()).hexdigest()
        recorded: Future[Reply] = Future()
        with self._lock:
            if self._offsets.get(key):
                recorded.set_result(_from_json(self._read(self._offsets[key].popleft())))
                return recorded

        def record(answered: Future[Reply]) -> None:
            with contextlib.suppress(InvalidStateError):  # It was cancelled.
                try:
                    reply = answered.result()
                    self._append({"call": key, **_to_json(reply)}, reply.errors.count(""))
                except BaseException as error:
                    recorded.set_exception(error)
                else:
                    recorded.set_result(reply)

        answered = self._runner.submit(call)
        answered.add_done_callback(record)
        recorded.add_done_callback(lambda _: answered.cancel())
        return recorded

    def window(self) -> int:
        return self._runner.window()

    def wait(self, futures: Collection[Future[Any]]) -> None:
        self._runner.wait(futures)

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # A full disk has been reported.
            self._stream.close()

    def _read(self, offset: int) -> Any:
        """None at the end, and at a line that a kill or a power cut has torn."""
        self._stream.seek(offset)
        checksum, _, content = self._stream.readline().partition(b" ")
        is_whole = content.endswith(b"\n") and checksum == b"%x" % zlib.crc32(content)
        return json.loads(content) if is_whole else None

    def _append(self, entry: Any, rows: int = 0) -> None:
        content = json.dumps(entry).encode() + b"\n"
        with self._lock:
            self._stream.seek(self._end)
            self._stream.truncate()
            self._stream.write(b"%x %s" % (zlib.crc32(content), content))
            self._stream.flush()
            self._end, self.rows = self._stream.tell(), self.rows + rows


@contextlib.contextmanager
def open_journal(
    path: str, runner: Runner, job: Mapping[str, Any], output: str, resumes: bool
) -> Iterator[Journal]:
    """The caller removes the file once the output is in place."""
    if not resumes and os.path.exists(path):
        streams.warn(f"Starting {output} again. --resume would have continued its interrupted run.")
    stream = open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b")  # noqa: SIM115
    with contextlib.closing(Journal(stream, runner)) as journal:
        if resumes:
            journal.resume(job, output)
        else:
            journal.start(job)
        try:
            yield journal
        except BaseException:
            journal.close()
            if journal.rows:
                streams.warn("The answers so far are kept: run the same command with --resume to go on.")
            else:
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
    usage = [[int(getattr(row, name)) for name in fields] for row in reply.usage]
    return {"outputs": outputs, "usage": usage, "errors": reply.errors}


def _from_json(entry: dict[str, Any]) -> Reply:
    outputs = {}
    for name, (dtype, shape, values) in entry["outputs"].items():
        if isinstance(values, list):
            outputs[name] = np.array([text.encode("latin-1") for text in values], object).reshape(shape)
        else:
            outputs[name] = np.frombuffer(base64.b64decode(values), dtype).reshape(shape)
    return Reply(outputs, tuple(itertools.starmap(Usage, entry["usage"])), errors=tuple(entry["errors"]))
