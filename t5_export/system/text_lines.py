"""Reads text line by line, in flat memory, without ever waiting for more than a pipe has."""

import codecs
import contextlib
import io
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from t5_export.errors import InputError
from t5_export.system import files

MAX_VERIFY_INPUTS = 1000
MAX_LINE_CHARACTERS = 2**24
STDIN = "stdin"
BLOCK_BYTES = 2**16
BYTE_ORDER_MARK = "\ufeff"
UNMARKED_UTF_16 = re.compile("\0[^\0]\0")  # Which can be valid UTF-8, and is no text.

_CHARACTERS_THAT_TELL_THE_LINE_END = 2**20
_NAME_THE_ENCODING = (
    "Save it as UTF-8. predict, translate, summarize and evaluate also take "
    "--encoding=cp1252 (Western Windows), --encoding=utf-16 (what Windows calls Unicode) and others."
)


class Text:
    """Blocks of bytes as text, in UTF-8 unless `encoding` names another. It can be read once."""

    def __init__(self, content: Iterable[bytes], name: str = STDIN, encoding: str | None = None) -> None:
        self.name, self.encoding = name, codec(encoding or "utf-8")
        self.has_mark = False  # Known once there is a first line.
        self._content = content

    def blocks(self) -> Iterator[str]:
        """Less the byte order mark. Undecodable bytes are an error, after the text before them."""
        feeds = returns = 0
        try:
            for index, block in enumerate(codecs.iterdecode(self._content, self.encoding)):
                if not index and block.startswith(BYTE_ORDER_MARK):
                    self.has_mark, block = True, block[1:]
                feeds, returns = feeds + block.count("\n"), returns + block.count("\r")
                yield block
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(error.encoding, "replace")
            yield before.removeprefix(BYTE_ORDER_MARK)
            number = 1 + (feeds + before.count("\n") or returns + before.count("\r"))
            raise self.undecodable(number) from error
        except UnicodeError as error:
            raise InputError(
                f"{self.name} has no byte order mark.\nPass --encoding={self.encoding}-le or -be."
            ) from error

    def lines(self, limit: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
        """Without their ends. Of a line that is over the `limit`, only `limit` + 1 characters are kept.

        A line ends in LF, with any CRs before it, or in CR where there is no LF.
        """
        for number, line in enumerate(self._split(r"\n", limit + 2), 1):
            if UNMARKED_UTF_16.search(line):
                raise self.undecodable(number)
            # Files that were joined have a byte order mark in the middle.
            yield line.rstrip("\r\n").removeprefix(BYTE_ORDER_MARK)[: limit + 1]

    def exact_lines(self) -> Iterator[str]:
        """With their ends, for a table. The first end tells their kind, since a cell may hold another."""
        for number, line in enumerate(self._split(r"\n|\r(?=[^\r\n])", MAX_LINE_CHARACTERS), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise InputError(
                    f"{self.name}, line {number}: over {MAX_LINE_CHARACTERS:,} characters.\n"
                    "Split that row, or leave it out."
                )
            yield line

    def undecodable(self, number: int) -> InputError:
        return InputError(
            f"{self.name}, line {number}: this is not {self.encoding} text.\n{_NAME_THE_ENCODING}"
        )

    def _split(self, telling_end: str, limit: int) -> Iterator[str]:
        """A lone CR ends lines only where the first `telling_end` is not an LF, or there is none."""
        blocks, head, first = self.blocks(), "", None
        for block in blocks:
            head += block
            if (first := re.search(telling_end, head)) or len(head) > _CHARACTERS_THAT_TELL_THE_LINE_END:
                break
        blocks = itertools.chain([head], blocks)
        if (first and first[0] == "\n") or "\r" not in head:
            return _whole_lines(blocks, "\n", limit)
        return _whole_lines(_without_parting_line_ends(blocks), "", limit)


def _whole_lines(blocks: Iterable[str], newline: str, limit: int) -> Iterator[str]:
    """An endless line is given as soon as it is over the `limit`, and its rest is passed over."""
    ends, parts, length = tuple(newline or "\r\n"), [], 0
    for piece in itertools.chain.from_iterable(io.StringIO(block, newline) for block in blocks):
        is_last = piece.endswith(ends)
        if length <= limit:
            parts.append(piece)
            length += len(piece)
            if is_last or length > limit:
                yield "".join(parts)
                parts.clear()
        if is_last:
            length = 0
    if parts:
        yield "".join(parts)


def _without_parting_line_ends(blocks: Iterable[str]) -> Iterator[str]:
    held = ""
    for block in blocks:
        block = held + block
        held = "\r" if block.endswith("\r") else ""
        yield block.removesuffix(held)
    yield held


def codec(name: str) -> str:
    try:
        b"\xff".decode(name, "replace")
    except (LookupError, ValueError) as error:
        raise InputError(
            f"{name!r} is not a text encoding.\nGive one of Python's names, such as cp1252 or shift_jis."
        ) from error
    return codecs.lookup(name).name


def blocks_of(stream: IO[bytes]) -> Iterator[bytes]:
    read = getattr(stream, "read1", stream.read)
    return iter(lambda: read(BLOCK_BYTES), b"")


@contextlib.contextmanager
def open_bytes(path: str | None) -> Iterator[IO[bytes]]:
    """A file, or stdin. Unbuffered, since Python aborts at exit if a thread still waits on a buffer."""
    if not path:
        yield getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
        return
    with contextlib.ExitStack() as stack:
        try:
            stream = stack.enter_context(files.open_binary(path))
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror or error}.\nCheck the path.") from error
        yield getattr(stream, "raw", stream)


@contextlib.contextmanager
def open_lines(path: str | None) -> Iterator[Iterator[str]]:
    """The lines of a file, or of stdin when there is no path."""
    with open_bytes(path) as stream:
        yield Text(blocks_of(stream), path or STDIN).lines()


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
