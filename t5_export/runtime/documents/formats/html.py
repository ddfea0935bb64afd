"""HTML, whole or a fragment. Only text changes: the parser's events cut the source, and never rewrite it."""

import html.parser
import itertools
import re
from collections.abc import Iterator, Mapping

from ...api.cancellation import cancellable, checkpoint
from ..passage import SIGN, Attribute, Document, Escape, Mark, Passage
from . import attributes
from .builder import Builder, with_bytes

_ENTITY = re.compile(r"(&(?:#[0-9]{1,10}|#[xX][0-9a-fA-F]{1,8}|[a-zA-Z][a-zA-Z0-9]{1,31});?)")

_OPENS_A_TAG = re.compile("<[a-zA-Z]")
_TEMPLATE = re.compile(r"\{[{%#]")
_CHARSET = re.compile(r"""<meta\s[^>]*charset\s*=\s*["']?([\w-]+)""", re.IGNORECASE)


class _Events(html.parser.HTMLParser):
    """Lists where each tag, text and comment starts. It ends where the next one does."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self._line_starts = [0, *(found.end() for found in re.finditer("\n", text))]
        self.found: list[tuple[int, str, str]] = []
        # The newline releases text that might end in half an entity. What stays unparsed is an unfinished
        # tag, which browsers drop, and which `close` would take quadratic time over.
        # It need not read entities, and fails at one with thousands of digits.
        self.feed(text.replace("&", "_") + "\n")
        self._note("other")

    def _note(self, kind: str, name: str = "") -> None:
        checkpoint()
        line, column = self.getpos()
        start = self._line_starts[line - 1] + column if line <= len(self._line_starts) else -1
        if start >= 0:
            self.found.append((start, kind, name))

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._note("start", tag)

    handle_startendtag = handle_starttag

    def handle_endtag(self, tag: str) -> None:
        self._note("end", tag)

    def handle_data(self, data: str) -> None:
        # The parser gives up on a tag with stray characters, and a browser does not.
        self._note("comment" if _OPENS_A_TAG.match(data) and not self.cdata_elem else "text")

    def handle_comment(self, data: str) -> None:
        self._note("comment")

    handle_decl = handle_pi = unknown_decl = handle_comment  # type: ignore[assignment]

    def parse_marked_section(self, i: int, report: int = 1) -> int:
        return self.parse_bogus_comment(i)  # As browsers do. The base class raises an error for most.


def _parts(text: str) -> Iterator[tuple[str, str, int, int]]:
    """The kind of each, its element's name, and its range."""
    events = [(0, "other", ""), *_Events(text).found, (len(text), "other", "")]
    for (start, kind, name), (end, _, _) in cancellable(itertools.pairwise(events)):
        yield kind, name, start, end


def markup(source: str) -> Iterator[tuple[int, str]]:
    byte = 0
    for kind, _, start, end in _parts(source):
        if (part := source[start:end]) and kind != "text":
            yield byte, part
        else:
            yield from ((byte + at, found[0]) for at, found in with_bytes(_TEMPLATE.finditer(part)))
        byte += len(part.encode())


def add(builder: Builder, source: str, text: str, labelled: str) -> None:
    """`text` is the source with whatever is not HTML blanked out, and `labelled` is that with labels."""
    for kind, name, start, end in _parts(text):
        part = source[start:end]
        if kind == "start":
            builder.start_tag(name, part)
        elif kind == "end":
            builder.end_tag(name, part)
        elif kind == "comment":
            builder.mark(Mark(SIGN), part)
        elif kind == "text":
            for stretch in builder.between_labels(labelled[start:end], part):
                _add_text(builder, *stretch)
        elif part:
            builder.boundary(part)


def _add_text(builder: Builder, text: str, source: str) -> None:
    done = 0
    for index, part in enumerate(_ENTITY.split(text)):
        if index % 2 and (meant := html.unescape(part)) != part:
            builder.text(meant, part)
        else:
            builder.wrapped_text(part, source[done : done + len(part)])
        done += len(part)


def read(source: str) -> Document:
    is_legacy = any(name.lower() not in ("utf-8", "utf8") for name in _CHARSET.findall(source, 0, 1024))
    builder = Builder(_escape_to_ascii if is_legacy else escape)
    add(builder, source, source, source)
    return [*builder.finish(), *values_in(_tags(source), builder.escape)]


def _tags(source: str) -> Iterator[tuple[int, str]]:
    return markup(source) if attributes.may_be_in(source) else iter(())


def values_in(tags: attributes.Tags, escape: Escape) -> Iterator[Attribute]:
    """Each text that the tags' attributes hold, once."""
    for value in attributes.texts(tags):
        builder = Builder(lambda *arguments: attributes.escape(escape(*arguments)))
        _add_text(builder, value, value)
        for part in builder.finish():
            if isinstance(part, Passage):
                yield Attribute(part.text, part.sources, part.marks, part.escape)


def finish(source: str, translation: str, values: Mapping[str, str], languages: tuple[str, str]) -> str:
    return attributes.translated(translation, _tags(translation), values, *languages)


def escape(text: str, before: str, after: str, is_strict: bool) -> str:
    return html.escape(text, quote=False).replace("{", "&#123;")  # A page may be a template.


def _escape_to_ascii(text: str, before: str, after: str, is_strict: bool) -> str:
    """For a page that declares an encoding which may lack the translation's letters."""
    return escape(text, before, after, is_strict).encode("ascii", "xmlcharrefreplace").decode()
