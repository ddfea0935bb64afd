"""The program in which llguidance runs: it indexes a vocabulary once, and forks a process for each rule.

llguidance's own limits miss some rules, which overflow its stack or take gigabytes, at once or many tokens
later. So the kernel holds each rule's process to a time and a size, and ends it otherwise.

It runs as a script and imports nothing of the package, which keeps it small and quick to fork.
"""

import array
import contextlib
import json
import mmap
import os
import pickle
import re
import signal
import socket
import struct
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

# Seconds are the processor's, so a busy machine refuses no more rules than an idle one.
COMPILE_SECONDS = 2.0
MASK_SECONDS, SECONDS_A_MASK = 0.25, 0.02  # For one mask, and for each in the long run.
MOST_BYTES = 256 * 2**20
# An answer: its kind, the bytes that the rule has taken, and the length of the mask or refusal that follows.
ANSWER = struct.Struct("<BQI")
REFUSED, GOES_ON, MAY_END = range(3)

_SECONDS_AN_ID = 1e-5  # An output may have to be read again from its start.
_MOST_MATCHERS = 64
# Any tokenization of a text will do, so the model keeps its own.
_HEADER = '%llguidance {"no_forcing": true}\n'
# Free white space would let a model write nothing else. A schema cannot ask for its keywords to be ignored.
_JSON_SETTINGS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_SPELLED_OUT = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|[afnrtv])")
_BYTES = [bytes([byte]) for byte in range(256)]
# Trying these first ends a JSON value soonest.
_CLOSERS_FIRST = sorted(range(256), key=lambda byte: (byte not in b'"]},:', byte))
_MOST_FORESEEN = 1000  # Characters of banned words.
_MOST_PROBES, _MOST_NAMED = 2000, 12


class _Refusal(Exception):
    pass


def main() -> None:
    """Reads the vocabulary from the socket that is its stdin, and then a new socket for each rule."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # With no handler, the timer's signal ends a process even in the middle of Rust.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Leaves no zombies.
    parent = socket.socket(fileno=0)
    sys.path[:], *vocabulary = pickle.load(parent.makefile("rb"))
    compiler = _Compiler(*vocabulary)
    parent.sendall(b".")
    while descriptors := socket.recv_fds(parent, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    os.close(0)
                    # What Rust prints as it dies would let a stranger fill the log.
                    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                    if size := _size():
                        limits = size + MOST_BYTES, *resource.getrlimit(resource.RLIMIT_AS)
                        resource.setrlimit(resource.RLIMIT_AS, (min(x for x in limits if x > 0),) * 2)
                    _serve(compiler, connection, size)
                finally:
                    os._exit(0)


def _serve(compiler: "_Compiler", connection: socket.socket, first_size: int) -> None:
    """Reads a rule, and then lists of outputs so far. For each it sends the mask of what may follow."""

    def packed(kind: int, content: bytes, size: int) -> bytes:
        return ANSWER.pack(kind, max(size - first_size, 0), len(content)) + content

    connection.sendall(struct.pack("<I", os.getpid()))
    requests: BinaryIO = connection.makefile("rb")
    *rule, seconds = pickle.load(requests)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        outputs = _Outputs(compiler.matcher(*rule), compiler.width)
        first = outputs.mask(b"", is_roomy=True)
    except _Refusal as refusal:
        return connection.sendall(packed(REFUSED, str(refusal).encode(), 0))
    connection.sendall(packed(*first, size := _size()))
    credit, spent, measured = MASK_SECONDS, time.process_time(), 0.0
    while True:
        answers = []
        for ids in pickle.load(requests):
            credit = min(max(credit, 0) + SECONDS_A_MASK, MASK_SECONDS) + _SECONDS_AN_ID * len(ids) / 4
            signal.setitimer(signal.ITIMER_PROF, credit)
            try:
                found = outputs.mask(ids, is_roomy=size - first_size < MOST_BYTES // 4)
            except _Refusal as refusal:
                found = REFUSED, str(refusal).encode()
            before, spent = spent, time.process_time()
            credit -= spent - before
            if spent - measured > 0.002:  # It grows little in less, and to ask takes as long as a mask.
                size, measured = _size(), spent
            answers.append(packed(*found, size))
        connection.sendall(b"".join(answers))


def _size() -> int:
    """This process's address space in bytes. Only Linux tells it, and enforces a limit on it."""
    if sys.platform != "linux":
        return 0
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read(64).split()[0]) * mmap.PAGESIZE


class _Outputs:
    """Finds the mask after any ids. It is quickest when they are an earlier question's and one more."""

    def __init__(self, start: Any, width: int) -> None:
        self._start, self._width = start, width
        self._matchers: dict[bytes, Any] = {}  # By the ids that each has read, the oldest first.

    def mask(self, ids: bytes, is_roomy: bool) -> tuple[int, bytes]:
        if matcher := self._matchers.pop(ids[:-4], None):
            unread = ids[-4:]
        elif self._matchers and (len(self._matchers) >= _MOST_MATCHERS or not is_roomy):
            matcher, unread = self._matchers.pop(next(iter(self._matchers))), ids
            matcher.reset()
        else:
            matcher, unread = self._start.deep_copy() if ids else self._start, ids
        bits = self._after(matcher, unread)
        if matcher.is_error() and ids:  # It may have used up its states on other outputs.
            bits = self._after(matcher := self._start.deep_copy(), ids)
        if matcher.get_error().startswith("NoExtension"):
            raise _Refusal(_needs(""))
        if matcher.is_error():
            raise _Refusal(f"the rule is too complex to follow: {_cause(matcher.get_error())}")
        if not matcher.is_accepting() and bits == bytes(len(bits)):
            raise _Refusal(_needs(_completed(matcher, b"", self._width)))
        if ids:
            self._matchers[ids] = matcher
        return MAY_END if matcher.is_accepting() else GOES_ON, bits

    def _after(self, matcher: Any, ids: bytes) -> bytes:
        matcher.consume_tokens(array.array("I", ids).tolist())
        return bytes(matcher.compute_bitmask()[: self._width // 8])


class _Compiler:
    def __init__(self, tokens: list[bytes], alphabet: frozenset[str] | None, opens_with_space: bool) -> None:
        """There are as many tokens as a mask has bits. `alphabet` is as in `Spelling`."""
        import llguidance

        self._llguidance, self._limits = llguidance, llguidance.LLParserLimits(verbose_errors=False)
        self.width, self._alphabet, self._space = len(tokens), alphabet, '" " ' * opens_with_space
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Tokens(tokens)))
        self._bytes_only = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Tokens([])), slices=[])
        # Once here, and not in every fork.
        self._writable = "" if alphabet is None else f"/{_class(alphabet)}*/"
        self._begun = {c.encode()[:end] for c in alphabet or () for end in range(1, len(c.encode()) + 1)}

    def matcher(self, regex: str, schema: str, banned: Sequence[str]) -> Any:
        if regex:
            return self._compiled(self._tokenizer, self._space + self._of_regex(regex, banned), "regex")
        return self._compiled(self._tokenizer, self._space + self._of_schema(schema), "json_schema")

    def _compiled(self, tokenizer: Any, body: str, option: str | None) -> Any:
        """With an option's name, a failure is its refusal."""
        grammar = f"{_HEADER}start: {body}\n"
        matcher = self._llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=self._limits)
        if option and matcher.is_error():
            raise _Refusal(f"{option} cannot be used: {_cause(matcher.get_error())}")
        return matcher

    def _of_regex(self, regex: str, banned: Sequence[str]) -> str:
        if (len(regex) - len(regex.rstrip("\\"))) % 2:  # It would escape the slash that ends it below.
            raise _Refusal("regex cannot be used: it ends in half an escape")
        pattern = f"/{self._llguidance.regex_to_lark(regex, '')}/"
        # Else the model could start on a branch that only a banned word finishes.
        if 0 < sum(map(len, banned)) <= _MOST_FORESEEN:
            pattern += f" & ~{_holding(*banned)}"
        if self._alphabet is None:
            return _text(pattern)
        bare = self._compiled(self._bytes_only, _text(pattern), "regex")
        spelled = (escape.encode().decode("unicode_escape") for escape in _SPELLED_OUT.findall(regex))
        lacking = [c for c in dict.fromkeys([*regex, *spelled]) if c not in self._alphabet]
        # A brace is mostly a count, and a backslash an escape.
        lacking = [c for c in lacking[:_MOST_NAMED] if not self._is_empty(f"{pattern} & {_holding(c)}")]
        # Branches that could never be finished are cut off, so that the model does not take them.
        writable = f"{pattern} & {self._writable}"
        if not self._is_empty(writable):
            return _text(writable if lacking else pattern)
        needed = [c for c in lacking if self._is_empty(f"{pattern} & ~{_holding(c)}")]
        raise _Refusal(_needs(needed or lacking or self._in_the_way(bare)))

    def _is_empty(self, terminal: str) -> bool:
        """False where that is too hard to tell."""
        matcher = self._compiled(self._bytes_only, _text(terminal), None)
        if matcher.is_error() or matcher.is_accepting():
            return False
        return not any(matcher.validate_tokens([byte]) for byte in range(256)) and not matcher.is_error()

    def _of_schema(self, text: str) -> str:
        try:
            schema = json.loads(text)
            if not isinstance(schema, dict) and schema is not True:
                raise ValueError("it must be an object")
            written = json.dumps({**(schema if schema is not True else {}), "x-guidance": _JSON_SETTINGS})
        except (ValueError, RecursionError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise _Refusal(f"json_schema is not a schema: {cause}") from None
        body = f"value\nvalue: %json {written}"
        if self._alphabet is not None and (
            lacking := self._in_the_way(self._compiled(self._bytes_only, body, "json_schema"))
        ):
            raise _Refusal(_needs(lacking))
        return body

    def _in_the_way(self, matcher: Any) -> str:
        """Looks for a text that the grammar and the alphabet both allow. Failing that, says what stops it."""
        # For each byte taken: the part of a character before it, and the bytes still to be tried there.
        path: list[tuple[bytes, list[int]]] = []
        part, in_the_way = b"", ""
        for _ in range(_MOST_PROBES):
            if matcher.is_accepting() or matcher.is_error():
                return ""
            allowed = _next_bytes(matcher, 0)
            ways = [b for b in _CLOSERS_FIRST if allowed >> b & 1 and part + _BYTES[b] in self._begun]
            if not ways and allowed:
                in_the_way = in_the_way or _completed(matcher.deep_copy(), part)
            while not ways:
                if not path:
                    return in_the_way
                part, ways = path.pop()
                matcher.rollback(1)
            path.append((part, ways[1:]))
            matcher.consume_token(ways[0])
            part += _BYTES[ways[0]]
            part = b"" if part.decode(errors="ignore") else part
        return in_the_way


class _Tokens:
    """What llguidance asks of a tokenizer. Every byte gets an id after the model's, and so does the end."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes]) -> None:
        self._first_byte, self.eos_token_id = len(tokens), len(tokens) + 256
        # One that begins with 0xFF is special to llguidance, and never matches text.
        self.tokens = [token or b"\xff<none>" for token in tokens] + _BYTES + [b"\xff<end>"]

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte + byte for byte in text]


def _text(terminal: str) -> str:
    return f"TEXT\nTEXT: {terminal}"


def _class(characters: Iterable[str]) -> str:
    return "[" + "".join(f"\\x{{{ord(character):x}}}" for character in sorted(characters)) + "]"


def _holding(*texts: str) -> str:
    return f"/(?s).*({'|'.join(''.join(map(_class, text)) for text in texts)}).*/"


def _next_bytes(matcher: Any, first_byte: int) -> int:
    """A bit for each byte that may come next. `first_byte` is the id of the byte 0."""
    return int.from_bytes(matcher.compute_bitmask()[first_byte // 8 :][:32], "little")


def _completed(matcher: Any, part: bytes, first_byte: int = 0) -> str:
    """A character that may come next, and starts with `part`."""
    while not part.decode(errors="ignore") and len(part) < 4 and (bits := _next_bytes(matcher, first_byte)):
        lowest = (bits & -bits).bit_length() - 1
        part += _BYTES[lowest]
        matcher.consume_token(first_byte + lowest)
    return part.decode(errors="ignore")


def _needs(characters: Sequence[str]) -> str:
    if not characters:
        return "no text can keep the rule: correct it"
    listed = " and ".join(map(repr, characters))
    return f"the rule needs {listed}, which this model's vocabulary lacks: change the rule, or the model"


def _cause(error: str) -> str:
    """llguidance goes on to quote the whole grammar."""
    lines = [line for line in error.splitlines() if line.strip()]
    said = next((line for line in lines if line.startswith("error:")), lines[0] if lines else "")
    return re.sub(r"^(error: |at \d+\(\d+\): )+", "", said)[:200]


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError, EOFError):  # The parent has gone.
        main()
