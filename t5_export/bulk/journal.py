"""Keeps a run's results next to its output, so that --resume need not ask the model for them again.

They are found by their call, so the input may be mended in between. The output is always written from
its start, which suits every format.
"""

import base64
import collections
import contextlib
import dataclasses
import hashlib
import json
import os
import threading
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from typing import IO, Any

import msgspec
import numpy as np

from t5_export.bulk.pacing import Wrapper
from t5_export.errors import InputError
from t5_export.runtime.api.calls import Call, Output, Result
from t5_export.runtime.api.model import Model
from t5_export.system import streams

# Every line's checksum starts from this, so a journal whose results have other fields is never read.
_SEED = zlib.crc32(repr(([field.name for field in dataclasses.fields(Result)], Output._fields)).encode())


class Journal(Wrapper):
    """Its file's first line says what the run is, and each other has one call's results."""

    def __init__(self, stream: IO[bytes], model: Model) -> None:
        super().__init__(model)
        self._stream, self._lock, self.rows = stream, threading.Lock(), 0
        # Equal calls may have different results, as with sampling.
        self._offsets: dict[str, collections.deque[int]] = collections.defaultdict(collections.deque)
        self._end = 0

    def start(self, job: Mapping[str, Any]) -> None:
        self._append({name: _digest(value) for name, value in job.items()})

    def resume(self, job: Mapping[str, Any], output: str) -> None:
        earlier = self._read(0)
        if earlier is None:
            reason = f"No interrupted run of {output} was found"
            if self._stream.tell():
                reason = f"The kept answers for {output} are another version of t5-export's, or damaged"
            streams.warn(f"{reason}, so this run starts at the first row.")
            self.start(job)
            return
        if changed := [name for name, now in job.items() if earlier.get(name) != _digest(now)]:
            raise InputError(
                f"cannot resume {output}: {' and '.join(changed)} changed since the interrupted run.\n"
                "Undo the change, or leave out --resume to start again."
            )
        self._end = self._stream.tell()
        while entry := self._read(self._end):
            self._offsets[entry["call"]].append(self._end)
            self.rows += sum(not fields["error"] for fields in entry["results"])
            self._end = self._stream.tell()
        if self.rows:
            streams.warn(f"Resuming after {self.rows:,} rows.")

    def submit(self, call: Call) -> Future[list[Result]]:
        key = _digest(call)
        recorded: Future[list[Result]] = Future()
        with self._lock:
            if self._offsets.get(key):
                entry = self._read(self._offsets[key].popleft())
                recorded.set_result(list(map(_result, entry["results"])))
                return recorded

        def record(answered: Future[list[Result]]) -> None:
            with contextlib.suppress(InvalidStateError):  # It was cancelled.
                try:
                    results = answered.result()
                    self._append({"call": key, "results": results}, sum(not x.error for x in results))
                except BaseException as error:
                    recorded.set_exception(error)
                else:
                    recorded.set_result(results)

        answered = self._model.submit(call)
        answered.add_done_callback(record)
        recorded.add_done_callback(lambda _: answered.cancel())
        return recorded

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # A full disk has been reported.
            self._stream.close()

    def _read(self, offset: int) -> Any:
        """None at the end, and at a line that a kill or a power cut has torn."""
        self._stream.seek(offset)
        checksum, _, content = self._stream.readline().partition(b" ")
        is_whole = content.endswith(b"\n") and checksum == b"%x" % zlib.crc32(content, _SEED)
        return msgspec.msgpack.decode(base64.b64decode(content), ext_hook=_array) if is_whole else None

    def _append(self, entry: Any, rows: int = 0) -> None:
        content = base64.b64encode(_packed(entry)) + b"\n"
        with self._lock:
            self._stream.seek(self._end)
            self._stream.truncate()
            self._stream.write(b"%x %s" % (zlib.crc32(content, _SEED), content))
            self._stream.flush()
            self._end, self.rows = self._stream.tell(), self.rows + rows


@contextlib.contextmanager
def open_journal(
    path: str, model: Model, job: Mapping[str, Any], output: str, resumes: bool
) -> Iterator[Journal]:
    """The caller removes the file once the output is in place."""
    if not resumes and os.path.exists(path):
        streams.warn(f"Starting {output} again. --resume would have continued its interrupted run.")
    stream = open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b")  # noqa: SIM115
    with contextlib.closing(Journal(stream, model)) as journal:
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


def _digest(value: Any) -> str:
    """Python's own JSON can spell any text, even half of a surrogate pair."""
    spelled = json.dumps(value, default=lambda x: x.tolist() if isinstance(x, np.ndarray) else vars(x))
    return hashlib.sha256(spelled.encode()).hexdigest()


def _result(fields: dict[str, Any]) -> Result:
    for name in ("outputs", "choices"):
        fields[name] = [Output(*output) for output in fields[name]]
    return Result(**fields)


def _packed(value: Any) -> bytes:
    """MessagePack, since JSON has no bytes and no infinity."""
    return msgspec.msgpack.encode(value, enc_hook=_extension)


def _extension(array: np.ndarray | np.generic) -> Any:
    if isinstance(array, np.generic):
        return array.item()
    values = array.ravel().tolist() if array.dtype == object else array.tobytes()
    return msgspec.msgpack.Ext(0, _packed([array.dtype.str, array.shape, values]))


def _array(_: int, content: memoryview) -> np.ndarray:
    dtype, shape, values = msgspec.msgpack.decode(content)
    flat = np.array(values, object) if isinstance(values, list) else np.frombuffer(values, dtype)
    return flat.reshape(shape)
