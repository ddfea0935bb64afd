"""CommonMark with the extensions of sites. Only text changes: the parser's ranges cut the source."""

import dataclasses
import functools
import re
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

from ...api.cancellation import cancellable
from ...api.errors import OptionError
from ..extra import LibraryFailure, call, require
from ..passage import SIGN, WORD, Document, Mark, Passage
from . import attributes, elements, headings, html
from .builder import Builder
from .sites import Site

_PAIRS = ("Emphasis", "Strong", "Strikethrough", "Link")
_EMPHASES = ("*", "_", "~")
_SIGNS = ("Image", "FootnoteReference")
_INLINE = (*_PAIRS, *_SIGNS, "Code", "InlineHtml", "SoftBreak")
_EXTENSIONS = ("TABLES", "FOOTNOTES", "STRIKETHROUGH", "TASKLISTS")
_ACTIVE = re.compile(r"[\\`*\[\]|~]|(?<![^\W_])_|_(?![^\W_])|(?<![^ ])#(?=#*(?: |$))")
_ACTIVE_ON_SITES = "$#@^"  # They have a backslash if the source gave them one.
# Python-Markdown would show a backslash before these.
_ACTIVE_AS_ENTITY = re.compile(r"[<{]|&(?=#?\w+;)")
_ACTIVE_IF_PAIRED = re.compile(r"(?<!\\)(?:([=%+])(?=\1)|[$:^])")
_STARTS_AN_ENTITY = re.compile(r"&(?=#?\w*$)")
_STARTS_A_BLOCK = re.compile(r"^(?:[0-9]{1,9}(?=[.)](?: |$))|(?=>|[-+](?![^ -])|!!!))")
_STARTS_A_SITES_BLOCK = re.compile(r"^(?:[=:](?![^ =:])|\?(?=\?\?)|/(?=//))")
_NAMES_A_TAG = re.compile("[a-zA-Z/!?]")
_LONE_RETURN = re.compile(r"\r(?!\n)")  # The parser takes it for a line's end only in some places.
_UNDER_A_HEADER = re.compile(r"[\s|:]*+-[\s|:-]*+")
# Each line costs the parser as much as the lists and quotations around it, even if it does not repeat them.
_DEEPEST = 500
_NESTED_DEEPLY = re.compile(rf"^(?:[ \t>]|(?:[-+*]|[0-9]{{1,9}}[.)])(?=\s)){{{_DEEPEST},}}+", re.MULTILINE)
_QUOTED = re.compile(r"[\r\n][ \t]*+>(?!\Z)")
_BETWEEN_CELLS = re.compile(r"(?<!\\)\|")
# The parser fills short rows up, so its work can grow as a text's square. At 2**18 cells it ends the table.
_MOST_LACKING_CELLS, _LACKING_A_CHARACTER = 250_000, 4

Event = tuple[str, str, Any, int, int]  # "Start", "End" or "", the kind, its details, and its bytes.


def _site(source: str) -> Site:
    return Site(_LONE_RETURN.sub("\n", source).encode())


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
        self._site = _site(source)
        self._events = _events(self._site.view.decode())
        self._is_in_table = False
        self._builder = Builder(escape, elements.ended_in(source))
        self._links: list[Any] = []

    def read(self) -> Document:
        for edge, kind, details, start, end in self._events:
            if edge == "End":
                self._end(kind, start, end)
            elif kind == "Text":
                self._text(details, start, end)
            else:
                if kind not in _INLINE:
                    self._builder.boundary()
                self._builder.extend(self._take(start))  # Such as a list's mark, or the rest of an opening.
                self._other(edge, kind, details, end)
        self._builder.boundary(self._take(len(self._bytes)))
        return [_with_own_escape(x) if isinstance(x, Passage) else x for x in self._builder.finish()]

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
        start = self._done
        if self._site.view[start:end] != text.encode():
            self._builder.text(text, escape + self._take(end))
            return
        if escape:
            self._builder.text(text[:1], escape + self._take(start + 1))
        for link in [i for i in range(start, end) if i in self._site.pages] if self._site.pages else ():
            self._labelled_text(link)
            bar = "\\|" if self._is_in_table else "|"  # Once its text is translated, it must name its page.
            self._builder.open("/syntax", self._take(link + 2), f"[[{self._site.pages[link]}{bar}")
        self._labelled_text(end)

    def _labelled_text(self, end: int) -> None:
        for _, text in self._builder.between_labels(self._site.labelled(self._done, end), self._take(end)):
            self._builder.text(text)

    def _other(self, edge: str, kind: str, details: Any, end: int) -> None:
        builder = self._builder
        self._is_in_table |= kind == "Table"
        is_autolink = kind == "Link" and details["link_type"] in ("Autolink", "Email")
        if is_autolink or kind in (*_SIGNS, "Code", "CodeBlock"):
            if edge:
                self._inside(kind)
            source = self._take(self._with_empty_label(details, end) if kind == "Image" else end)
            if kind == "CodeBlock":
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

    def _end(self, kind: str, start: int, end: int) -> None:
        self._is_in_table &= kind != "Table"
        if kind not in _PAIRS:
            self._builder.boundary()
            return
        link = self._links.pop() if kind == "Link" else {}
        # [text] finds its address by its own words, so once those are translated it must name the old ones.
        is_its_own_label = link.get("link_type") in ("Shortcut", "Collapsed")
        source = self._take(self._with_empty_label(link, end))
        label = link.get("id", "")
        if is_its_own_label and "%%" in label:  # That is the view's spelling.
            label = self._bytes[start + 1 : end - 1].decode()
        self._builder.close(f"/{kind}", source, f"][{label}]" if is_its_own_label else None)

    def _with_empty_label(self, link: Any, end: int) -> int:
        """The parser leaves the last two brackets of [text][] out of its range."""
        return end + 2 * (link.get("link_type") == "Collapsed" and self._bytes[end : end + 2] == b"[]")

    def _html_block(self, end: int) -> None:
        """In a quotation or a list, its lines start with marks that are not HTML."""
        source, text, labelled = [], [], []
        for _, _, _, start, line_end in self._inside("HtmlBlock"):
            marks = self._take(start)
            labelled += [" " * len(marks), self._site.labelled(self._done, line_end)]
            line = self._take(line_end)
            source += [marks, line]
            text += [" " * len(marks), line]
        self._builder.escape = html.escape
        html.add(self._builder, "".join(source), "".join(text), "".join(labelled))
        self._builder.boundary()
        self._builder.escape = escape


def read(source: str) -> Document:
    return [*_Reader(source).read(), *html.values_in(_tags(source), html.escape)]


def _with_own_escape(passage: Passage) -> Passage:
    """What the source has without a backslash gets none, unless that proves to change the markup."""
    if passage.escape is not escape:
        return passage
    spellings = {x for position, x in enumerate(passage.sources) if position not in passage.marks}
    bare = {x for x in spellings if len(x) == 1}
    escaped = {x for x in _ACTIVE_ON_SITES if f"\\{x}" in spellings} - bare
    return dataclasses.replace(passage, escape=functools.partial(escape, bare=bare, escaped=escaped))


def _tags(source: str) -> Iterator[tuple[int, str]]:
    """Those of HTML, less any that a quotation's marks interrupt."""
    if not attributes.may_be_in(source):
        return
    raw = source.encode()
    for byte, item in _markup(raw, _site(source).view.decode()):
        if isinstance(item, str) and raw.startswith(item.encode(), byte) and not _QUOTED.search(item):
            yield byte, item


def _outline(source: str) -> headings.Outline:
    site = _site(source)
    return headings.Outline(source.encode(), site, _events(site.view.decode()))


def finish(source: str, translation: str, values: Mapping[str, str], languages: tuple[str, str]) -> str:
    if translation != source and headings.may_be_linked(source):
        translation = headings.with_links_kept(_outline(source), _outline(translation))
    return attributes.translated(translation, _tags(translation), values, *languages)


def markup(source: str) -> Iterator[tuple[int, Hashable]]:
    """Both as a site reads it and as CommonMark does."""
    raw, site = source.encode(), _site(source)
    yield from site.syntax
    for view in {source, site.view.decode()}:
        yield from _markup(raw, view)


def _markup(raw: bytes, view: str) -> Iterator[tuple[int, Hashable]]:
    first, block = 0, bytearray()
    around = [""]
    for edge, kind, details, start, end in _events(view):
        if kind in _PAIRS and edge == "Start":  # ***a*** does not say which of its two is the outer.
            yield start, (kind, around[-1])
            around.append(kind)
        elif kind in _PAIRS:
            around.pop()
        if kind == "Html":  # A line of a block. The marks of a quotation or a list become spaces.
            block += raw[start:end].rjust(end - first - len(block))
        elif kind == "HtmlBlock" and edge == "Start":
            first, block = start, bytearray()
            yield start, kind
        elif kind == "HtmlBlock":
            yield from ((first + byte, item) for byte, item in html.markup(block.decode()))
        elif kind == "InlineHtml":
            yield start, raw[start:end].decode()
        elif kind in ("Link", "Image") and edge == "Start":  # A shortcut link may become a reference.
            yield start, (kind, details["dest_url"], details["title"])
        elif kind not in ("Text", "SoftBreak") and (edge != "End" or kind in _PAIRS):
            yield end - 1 if edge == "End" else start, (edge, kind, str(details))


def escape(
    text: str,
    before: str,
    after: str,
    is_strict: bool,
    bare: Collection[str] = (),
    escaped: Collection[str] = (),
) -> str:
    # Other dialects, such as Python-Markdown, know no \< and find tags where CommonMark does not.
    text = _ACTIVE.sub(lambda x: x[0] if x[0] in bare and not is_strict else f"\\{x[0]}", text)
    for character in escaped:
        text = re.sub(rf"(?<![\\&]){re.escape(character)}", r"\\\g<0>", text)
    text = _ACTIVE_AS_ENTITY.sub(_as_entity, text)
    if after[:1].isalnum() or after.startswith(("#", ";")):
        text = _STARTS_AN_ENTITY.sub(_as_entity, text)
    if before.endswith("<") and _NAMES_A_TAG.match(text):
        text = _entity(text[0]) + text[1:]
    if not before:
        text = _STARTS_A_SITES_BLOCK.sub(_as_entity, _STARTS_A_BLOCK.sub(r"\g<0>\\", text))
    if before.endswith("]") and text.startswith("("):
        text = f"\\{text}"
    if text.endswith("!") and after.startswith("["):
        text = f"{text[:-1]}\\!"
    if is_strict:  # With a backslash, a bracket may open a formula.
        return _strictly(_ACTIVE_IF_PAIRED.sub(_as_entity, text.replace("\\[", _entity("["))), before, after)
    return text


def _strictly(text: str, before: str, after: str) -> str:
    """Whether a mark opens a block or an emphasis depends on its neighbours. An entity there settles it."""
    if not text:
        return "&#32;" if not before and after.startswith(("<", "[", "`", "~~~")) else ""
    if before.endswith(_EMPHASES) and (text[0].isalnum() or text[0].isspace()):
        text = _entity(text[0]) + text[1:]
    if after.startswith(_EMPHASES) and (text[-1].isalnum() or text[-1].isspace()):
        text = text[:-1] + _entity(text[-1])
    return text


def _as_entity(found: re.Match[str]) -> str:
    return {"<": "&lt;", "&": "&amp;"}.get(found[0]) or _entity(found[0])


def _entity(character: str) -> str:
    return f"&#{ord(character)};"
