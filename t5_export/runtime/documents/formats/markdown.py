"""CommonMark with GitHub's extensions. Only text changes: the parser's ranges cut the source."""

import re
from collections.abc import Hashable, Iterator
from typing import Any

from ...api.cancellation import cancellable
from ...api.errors import OptionError
from ..extra import LibraryFailure, call, require
from ..passage import SIGN, WORD, Document, Mark
from . import elements, html
from .builder import Builder

_PAIRS = ("Emphasis", "Strong", "Strikethrough", "Link")
_EMPHASES = ("*", "_", "~")
_KEPT_BLOCKS = ("CodeBlock", "MetadataBlock")
_SIGNS = ("Image", "FootnoteReference")
_INLINE = (*_PAIRS, *_SIGNS, "Code", "InlineHtml", "SoftBreak")
_EXTENSIONS = (
    *("TABLES", "FOOTNOTES", "STRIKETHROUGH", "TASKLISTS", "GFM"),
    *("YAML_STYLE_METADATA_BLOCKS", "PLUSES_DELIMITED_METADATA_BLOCKS"),
)
_ALWAYS_ACTIVE = re.compile(
    r"[\\`*\[\]|~]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w*(?:;|$))|(?<![^ ])#(?=#*(?: |$))"
)
_STARTS_A_BLOCK = re.compile(r"^(?:[0-9]{1,9}(?=[.)](?: |$))|(?=[-+>=:]))")
_NAMES_A_TAG = re.compile("[a-zA-Z/!?]")
_LONE_RETURN = re.compile(r"\r(?!\n)")  # The parser takes it for a line's end only in some places.
_UNDER_A_HEADER = re.compile(r"[\s|:]*+-[\s|:-]*+")
# Each line costs the parser as much as the lists and quotations around it, even if it does not repeat them.
_DEEPEST = 500
_NESTED_DEEPLY = re.compile(rf"^(?:[ \t>]|(?:[-+*]|[0-9]{{1,9}}[.)])(?=\s)){{{_DEEPEST},}}+", re.MULTILINE)
_BETWEEN_CELLS = re.compile(r"(?<!\\)\|")
# The parser fills short rows up, so its work can grow as a text's square. At 2**18 cells it ends the table.
_MOST_LACKING_CELLS, _LACKING_A_CHARACTER = 250_000, 4

Event = tuple[str, str, Any, int, int]  # "Start", "End" or "", the kind, its details, and its bytes.


def _events(source: str) -> Iterator[Event]:
    pyromark = require("pyromark")
    options = pyromark.Options(0)
    for name in _EXTENSIONS:
        options |= pyromark.Options[f"ENABLE_{name}"]
    source = _LONE_RETURN.sub("\n", source)
    if any(len(found[0].rstrip()) > _DEEPEST for found in _NESTED_DEEPLY.finditer(source)):
        raise OptionError(f"a list or a quotation is indented by over {_DEEPEST} characters: nest it less")
    if (lacking := _lacking_cells(source)) > min(_MOST_LACKING_CELLS, _LACKING_A_CHARACTER * len(source)):
        raise OptionError(f"the rows of this text's tables lack {lacking:,} cells: complete them")
    try:
        events = call(pyromark.events_with_range, source, options=options)
    except LibraryFailure as error:
        raise OptionError(f"the Markdown parser fails on this text ({error}): translate it as text") from None
    # An empty cell, which is filled in for each that a row lacks, tells nothing.
    for event, span in cancellable(x for x in events if x[1]["start"] < x[1]["end"]):
        edge, (kind, details) = "", _opened_up(event)
        if kind in ("Start", "End"):
            edge, (kind, details) = kind, _opened_up(details)
        yield edge, kind, details, span["start"], span["end"]


def _lacking_cells(source: str) -> int:
    """Those that a table's header has and a row does not. It errs towards too many."""
    lacking = columns = 0
    for line in cancellable(source.split("\n") if "|" in source else ()):
        row = line.strip(" \t\r>")
        cells = len(_BETWEEN_CELLS.findall(row, 1, len(row) - 1)) + 1
        if not line.strip(" \t\r"):
            columns = 0
        elif _UNDER_A_HEADER.fullmatch(row):
            columns = max(columns, cells)
        lacking += max(columns - cells, 0)
    return lacking


def _opened_up(event: Any) -> tuple[str, Any]:
    return (event, None) if isinstance(event, str) else next(iter(event.items()))


class _Reader:
    def __init__(self, source: str) -> None:
        self._bytes, self._done = source.encode(), 0
        self._events = _events(source)
        self._builder = Builder(escape, elements.ended_in(source))
        self._links: list[Any] = []

    def read(self) -> Document:
        for edge, kind, details, start, end in self._events:
            if edge == "End":
                self._end(kind, end)
            elif kind == "Text":
                self._text(details, start, end)
            else:
                if kind not in _INLINE:
                    self._builder.boundary()
                self._builder.extend(self._take(start))  # Such as a list's mark, or the rest of an opening.
                self._other(edge, kind, details, end)
        self._builder.boundary(self._take(len(self._bytes)))
        return self._builder.finish()

    def _take(self, end: int) -> str:
        start, self._done = self._done, max(end, self._done)
        return self._bytes[start:end].decode()

    def _inside(self, kind: str) -> list[Event]:
        """The events up to the end of the element that has just started."""
        found, depth = [], 1
        for event in self._events:
            depth += {"Start": 1, "End": -1, "": 0}[event[0]] * (event[1] == kind)
            if not depth:
                break
            found.append(event)
        return found

    def _text(self, text: str, start: int, end: int) -> None:
        before = self._take(start)
        escape = "\\" if before.endswith("\\") else ""
        self._builder.extend(before.removesuffix(escape))
        source = self._take(end)
        if source != text:
            self._builder.text(text, escape + source)
        elif escape:
            self._builder.text(text[:1], escape + text[:1])
            self._builder.text(text[1:])
        else:
            self._builder.text(text)

    def _other(self, edge: str, kind: str, details: Any, end: int) -> None:
        builder = self._builder
        is_autolink = kind == "Link" and details["link_type"] in ("Autolink", "Email")
        if is_autolink or kind in (*_SIGNS, "Code", *_KEPT_BLOCKS):
            if edge:
                self._inside(kind)
            source = self._take(self._with_empty_label(details, end) if kind == "Image" else end)
            if kind in _KEPT_BLOCKS:
                builder.boundary(source)
            else:
                builder.mark(Mark(SIGN if kind in _SIGNS else WORD), source)
        elif kind in _PAIRS:
            self._links += [details] * (kind == "Link")
            builder.open(f"/{kind}", "")
        elif kind == "HtmlBlock":
            self._html_block(end)
        elif kind == "InlineHtml":
            builder.tag(self._take(end))
        elif kind == "SoftBreak":
            builder.text(" ", self._take(end))
        else:
            builder.boundary("" if edge else self._take(end))

    def _end(self, kind: str, end: int) -> None:
        if kind not in _PAIRS:
            self._builder.boundary()
            return
        link = self._links.pop() if kind == "Link" else {}
        # [text] finds its address by its own words, so once those are translated it must name the old ones.
        is_its_own_label = link.get("link_type") in ("Shortcut", "Collapsed")
        source = self._take(self._with_empty_label(link, end))
        self._builder.close(f"/{kind}", source, f"][{link['id']}]" if is_its_own_label else None)

    def _with_empty_label(self, link: Any, end: int) -> int:
        """The parser leaves the last two brackets of [text][] out of its range."""
        return end + 2 * (link.get("link_type") == "Collapsed" and self._bytes[end : end + 2] == b"[]")

    def _html_block(self, end: int) -> None:
        """In a quotation or a list, its lines start with marks that are not HTML."""
        source, text = [], []
        for _, _, _, start, line_end in self._inside("HtmlBlock"):
            marks, line = self._take(start), self._take(line_end)
            source += [marks, line]
            text += [" " * len(marks), line]
        self._builder.escape = html.escape
        html.add(self._builder, "".join(source), "".join(text))
        self._builder.boundary()
        self._builder.escape = escape


def read(source: str) -> Document:
    return _Reader(source).read()


def markup(source: str) -> Iterator[tuple[int, Hashable]]:
    raw, first, block = source.encode(), 0, bytearray()
    for edge, kind, details, start, end in _events(source):
        if kind == "Html":  # A line of a block. The marks of a quotation or a list become spaces.
            block += raw[start:end].rjust(end - first - len(block))
        elif kind == "HtmlBlock" and edge == "Start":
            first, block = start, bytearray()
            yield start, kind
        elif kind == "HtmlBlock":
            yield from ((first + byte, item) for byte, item in html.markup(block.decode()))
        elif kind in ("Link", "Image") and edge == "Start":  # A shortcut link may become a reference.
            yield start, (kind, details["dest_url"], details["title"])
        elif kind not in ("Text", "SoftBreak") and (edge != "End" or kind in _PAIRS):
            yield end - 1 if edge == "End" else start, (edge, kind, str(details))


def escape(text: str, before: str, after: str, is_strict: bool) -> str:
    if is_strict:
        return _strictly(escape(text, before, after, False), before, after)
    # Other dialects, such as Python-Markdown, know no \< and find tags where CommonMark does not.
    text = _ALWAYS_ACTIVE.sub(r"\\\g<0>", text).replace("<", "&lt;")
    if before.endswith("<") and _NAMES_A_TAG.match(text):
        text = _entity(text[0]) + text[1:]
    if not before:
        text = _STARTS_A_BLOCK.sub(r"\g<0>\\", text)
    if before.endswith("]") and text.startswith(("(", ":")):
        text = f"\\{text}"
    return f"{text[:-1]}\\!" if text.endswith("!") and after.startswith("[") else text


def _strictly(text: str, before: str, after: str) -> str:
    """Whether a mark opens a block or an emphasis depends on its neighbours. An entity there settles it."""
    if not text:
        return "&#32;" if not before and after.startswith(("<", "[", "`", "~~~")) else ""
    if before.endswith(_EMPHASES) and (text[0].isalnum() or text[0].isspace()):
        text = _entity(text[0]) + text[1:]
    if after.startswith(_EMPHASES) and (text[-1].isalnum() or text[-1].isspace()):
        text = text[:-1] + _entity(text[-1])
    return text


def _entity(character: str) -> str:
    return f"&#{ord(character)};"
