"""Reads text that has one input on each line, in flat memory."""

import contextlib
import io
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import IO, Any

from t5_export.errors import InputError
from t5_export.runtime.options import MAX_TEXT_BYTES
from t5_export.system import files

MAX_VERIFY_INPUTS = 1000


class _Raw(io.RawIOBase):
    """Lets any object with `read` be buffered, without waiting for a pipe to fill."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._read = getattr(stream, "read1", stream.read)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def read_lines(stream: IO[bytes]) -> Iterator[str]:
    """Lines end in LF, CRLF or CR. Bytes that are not UTF-8 become U+FFFD, and an endless line is cut."""
    buffered = io.BufferedReader(_Raw(stream))
    text = io.TextIOWrapper(buffered, files.encoding_of(buffered.peek(4)), errors="replace")
    while line := text.readline(MAX_TEXT_BYTES):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = text.readline(MAX_TEXT_BYTES)
        yield line.removesuffix("\n")


@contextlib.contextmanager
def open_lines(path: str | None) -> Iterator[Iterator[str]]:
    """The lines of a file, or of stdin when there is no path."""
    with contextlib.ExitStack() as stack:
        try:
            stream = stack.enter_context(files.open_binary(path)) if path else sys.stdin.buffer
        except OSError as error:
            raise InputError(
                f"cannot read {path}: {error.strerror}.\nGive a text file, one input a line."
            ) from error
        yield read_lines(stream)


def as_lines(source: str | Sequence[str]) -> tuple[str, ...]:
    """The non-blank lines of --verify_inputs."""
    with (
        open_lines(source)
        if source and isinstance(source, str)
        else contextlib.nullcontext(iter(source)) as lines
    ):
        kept = tuple(itertools.islice(filter(str.strip, lines), MAX_VERIFY_INPUTS + 1))
    if len(kept) > MAX_VERIFY_INPUTS:
        raise InputError(f"verify_inputs has more than {MAX_VERIFY_INPUTS} lines.\nPass a sample of them.")
    return kept
