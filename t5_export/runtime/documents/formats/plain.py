"""Plain text. Lines are translated apart, unless they are one paragraph that was wrapped."""

import itertools
import re

from ...api.cancellation import cancellable
from ..passage import WORD, Document, Mark
from . import elements
from .builder import Builder

_LINE = re.compile(
    r"""(?P<indent>[^\S\r\n]*+(?:>++[ \t]*+)*+)
    (?P<bullet>(?:(?:[-*+•‣◦·–—]|\#{1,6}|\(?(?:[0-9]{1,3}(?:\.[0-9]{1,3})*+|[a-z]|[ivx]{1,5})[.)]|[A-Z]\)|\[[ xX]\])[ \t]++)*+)
    (?P<body>[^\r\n]*+)(?P<end>\r\n|\r|\n|\Z)""",  # noqa: E501
    re.VERBOSE,
)
_ATTRIBUTE = r"""\s++[\w:.-]++=(?:"[^"<]*+"|'[^'<]*+'|[^\s<>]++)"""
# The look-ahead only saves time: a search through a long line holds the GIL.
_INLINE = re.compile(
    rf"""(?=[<`\t\v\f\x1c-\x1e\x85\u2028\u2029]|[ ][ \t])
    (?:(?P<tag></?[^\W_][\w:.-]*+(?:{_ATTRIBUTE})*+\s*+/?>)
    |(?P<code>(?<!`)(?P<ticks>`{{1,3}})[^`]++(?P=ticks))
    |(?P<gap>(?<![ \t])(?:[ ]{{3,}}+|[ ]*+\t)[ \t]*+|[\v\f\x1c-\x1e\x85\u2028\u2029]))""",
    re.VERBOSE,
)
_ENDS_A_SENTENCE = re.compile(r"""[.!?:…。！？؟।]["'”’»)\]]{0,3}$""")
_WRAPPED_WIDTHS = range(50, 121)

Line = re.Match[str]


def read(source: str) -> Document:
    builder = Builder(lambda text, *_: text, elements.ended_in(source))
    lines = list(cancellable(_LINE.finditer(source)))
    code = _fenced(lines)
    for is_prose, block in itertools.groupby(lines, lambda x: bool(x["body"].strip()) and x not in code):
        if is_prose:
            _add_block(builder, list(block))
        else:
            builder.boundary("".join(line[0] for line in block))
    return builder.finish()


def _fenced(lines: list[Line]) -> set[Line]:
    fences = [
        i
        for i, line in enumerate(lines)
        if line["body"].startswith("```") and "`" not in line["body"].lstrip("`")
    ]
    return {
        line
        for first, last in zip(fences[::2], fences[1::2], strict=False)
        for line in lines[first : last + 1]
    }


def _add_block(builder: Builder, lines: list[Line]) -> None:
    builder.boundary(lines[0]["indent"] + lines[0]["bullet"])
    for line, following, goes_on in zip(lines, [*lines[1:], None], [*_joins(lines), False], strict=True):
        body = line["body"].rstrip(" \t")
        _add_line(builder, body)
        between = line["body"][len(body) :] + line["end"]
        between += following["indent"] + following["bullet"] if following else ""
        builder.text(" ", between) if goes_on else builder.boundary(between)


def _joins(lines: list[Line]) -> list[bool]:
    """For each line but the last, whether its sentence goes on in the next."""
    width = max(line.end("body") - line.start() for line in lines)
    sure: list[bool] = []
    full: list[bool | None] = []  # None where no sentence is open.
    for line, following in cancellable(itertools.pairwise(lines)):
        body, rest = line["body"].rstrip(), following["body"]
        is_open = not following["bullet"] and not _ENDS_A_SENTENCE.search(body[-4:])
        is_open &= "#" not in line["bullet"] and line["indent"].count(">") == following["indent"].count(">")
        is_full = line.end("body") - line.start() + 1 + len(rest.split(None, 1)[0]) > width - 5
        is_phrase = body.count(" ") >= 2 and (not body[0].islower() or is_full or sure[-1:] == [True])
        sure.append(is_open and rest[0].islower() and is_phrase)
        full.append(is_full if is_open else None)
    # A capital may also start the next of a list of titles. Only a wrapped paragraph fills all of its lines.
    is_wrapped = width in _WRAPPED_WIDTHS and all(
        x or y is not False for x, y in zip(sure, full, strict=True)
    )
    is_wrapped &= bool(_ENDS_A_SENTENCE.search(lines[-1]["body"].rstrip()[-4:]))
    return [x or (is_wrapped and bool(y)) for x, y in zip(sure, full, strict=True)]


def _add_line(builder: Builder, line: str) -> None:
    done = 0
    for found in _INLINE.finditer(line):
        builder.text(line[done : found.start()])
        done = found.end()
        if found["tag"]:
            builder.tag(found[0])
        elif found["code"]:
            builder.mark(Mark(WORD), found[0])
        else:
            builder.boundary(found[0])
    builder.text(line[done:])
