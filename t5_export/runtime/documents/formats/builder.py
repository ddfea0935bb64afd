"""Collects what a reader finds into a document. Every character of the source lands in it once."""

import collections
import dataclasses
import enum
import re
from collections.abc import Collection, Iterable, Iterator

from ...api.cancellation import checkpoint
from ..passage import ANY_MARK, CLOSE, OPEN, SIGN, WORD, Document, Escape, Mark, Passage
from . import elements

_WRAP = re.compile(r"(?<![ \t])[ \t]*(?:[\r\n][ \t]*)+")


class Label(enum.StrEnum):
    """Stands in a text for the first character of a piece of syntax, and MORE for each of the others."""

    WORD, SIGN, OPEN, CLOSE, BREAK, TAG, MORE = "\x01", "\x02", "\x03", "\x04", "\x05", "\x06", "\x07"


_LABELLED = re.compile(f"[{''.join(Label)}]{Label.MORE}*")
# A template's tags keep their order: {% if %} comes before {% endif %}.
_MARKS = {Label.WORD: Mark(WORD), Label.SIGN: Mark(SIGN), Label.TAG: Mark(WORD, is_positional=True)}


@dataclasses.dataclass
class _Kept:
    """An element whose content is not for translation."""

    depth: int
    is_inline: bool
    sources: list[str]


class Builder:
    def __init__(self, escape: Escape, ended: Collection[str] | None = None) -> None:
        """`ended` names the elements that have an end tag somewhere, for where <pre> may be prose."""
        self.escape = escape
        self._ended = ended
        self._document: Document = []
        self._characters: list[str] = []
        self._sources: list[str] = []
        self._marks: dict[int, Mark] = {}
        self._unpaired: collections.defaultdict[str, list[int]] = collections.defaultdict(list)
        self._opens: list[tuple[str, int]] = []
        self._elements = elements.Nesting()
        self._kept: _Kept | None = None

    def text(self, text: str, source: str | None = None) -> None:
        """`source` is given where it differs, as for an entity."""
        checkpoint()
        if self._kept:
            self._kept.sources.append(text if source is None else source)
        elif source is not None and (not text or ANY_MARK.search(text)):
            self.mark(Mark(SIGN), source)
        elif source is not None:
            self._characters += text
            self._sources += [source, *[""] * (len(text) - 1)]
        else:
            start = len(self._characters)
            self._characters += ANY_MARK.sub(SIGN, text)
            self._sources += text
            self._marks |= {start + found.start(): Mark(SIGN) for found in ANY_MARK.finditer(text)}

    def wrapped_text(self, text: str, source: str) -> None:
        """Text in which a line break, with its indentation, is one space. The two are equally long."""
        done = 0
        for wrap in _WRAP.finditer(text):
            self.text(text[done : wrap.start()])
            self.text(" ", source[wrap.start() : wrap.end()])
            done = wrap.end()
        self.text(text[done:])

    def between_labels(self, text: str, source: str) -> Iterator[tuple[str, str]]:
        """Adds the syntax in a labelled text, and in turn yields each stretch between, with its source."""
        done = 0
        for found in _LABELLED.finditer(text):
            label, syntax = Label(found[0][0]), source[found.start() : found.end()]
            if syntax.startswith(label):  # The source's own control character.
                continue
            yield text[done : found.start()], source[done : found.start()]
            done = found.end()
            if label is Label.OPEN:
                self.open("/syntax", syntax)
            elif label is Label.CLOSE:
                self.close("/syntax", syntax)
            elif label is Label.BREAK:
                self.boundary(syntax)
            elif label is Label.MORE:
                self.extend(syntax)
            else:
                self.mark(_MARKS[label], syntax)
        yield text[done:], source[done:]

    def mark(self, mark: Mark, source: str) -> None:
        checkpoint()
        if self._kept:
            self._kept.sources.append(source)
        else:
            self._marks[len(self._characters)] = mark
            self._characters.append(mark.kind)
            self._sources.append(source)

    def extend(self, source: str) -> None:
        """Adds to the spelling of whatever came last."""
        if self._kept or not self._sources:
            self.boundary(source)
        else:
            self._sources[-1] += source
            last = len(self._sources) - 1
            if (mark := self._marks.get(last)) and mark.if_translated:
                self._marks[last] = dataclasses.replace(mark, if_translated=mark.if_translated + source)

    def open(self, name: str, source: str, if_translated: str | None = None) -> None:
        if not self._kept:
            self._unpaired[name].append(len(self._opens))
            self._opens.append((name, len(self._characters)))
        self.mark(Mark(OPEN, object(), if_translated=if_translated), source)

    def close(self, name: str, source: str, if_translated: str | None = None) -> None:
        if self._kept or not self._unpaired[name]:
            self.mark(Mark(CLOSE, if_translated=if_translated), source)
            return
        depth = self._unpaired[name][-1]
        start = self._opens[depth][1]
        self._abandon(depth + 1)
        self._opens.pop()
        self._unpaired[name].pop()
        if start == len(self._characters) - 1:  # Empty, as an icon or an anchor is.
            self._characters[start], self._marks[start] = SIGN, Mark(SIGN)
            self.extend(source)
        else:
            self.mark(Mark(CLOSE, self._marks[start].pair, if_translated=if_translated), source)

    def boundary(self, source: str = "") -> None:
        """Ends the passage: no sentence goes on after this."""
        checkpoint()
        if self._kept:
            self._kept.sources.append(source)
            return
        self._abandon(0)
        if self._characters:
            self._document.append(Passage("".join(self._characters), self._sources, self._marks, self.escape))
            self._characters, self._sources, self._marks = [], [], {}
        self._document.append(source)

    def tag(self, source: str) -> None:
        """One that no HTML parser has taken apart. A comment and its like are signs."""
        if not (named := elements.TAG_NAME.match(source)):
            self.mark(Mark(SIGN), source)
        else:
            (self.end_tag if source.startswith("</") else self.start_tag)(named[1].lower(), source)

    def start_tag(self, name: str, source: str) -> None:
        self._elements.end_implied_by(name)
        self._leave_kept_element()
        is_block = name in elements.BLOCKS
        if source.endswith("/>") or name in elements.VOID:
            self._whole_element(source, None if is_block else SIGN)
            return
        is_kept = name in elements.KEPT or elements.forbids_translation(source)
        is_kept &= self._ended is None or name in self._ended
        self._elements.start(name)
        if is_kept and not self._kept:
            self._kept = _Kept(self._elements.depth, not is_block, [source])
        elif is_block:
            self.boundary(source)
        else:
            self.open(name, source)

    def end_tag(self, name: str, source: str) -> None:
        self._elements.end(name)
        if self._kept and self._elements.depth == self._kept.depth - 1:
            self._kept.sources.append(source)
            self._leave_kept_element()
            return
        self._leave_kept_element()
        if name in elements.BLOCKS:
            self.boundary(source)
        else:
            self.close(name, source)

    def finish(self) -> Document:
        self._elements = elements.Nesting()
        self._leave_kept_element()
        self.boundary()
        return self._document

    def _leave_kept_element(self) -> None:
        """If it has ended, by its own tag or by another."""
        if (kept := self._kept) and self._elements.depth < kept.depth:
            self._kept = None
            self._whole_element("".join(kept.sources), WORD if kept.is_inline else None)

    def _whole_element(self, source: str, kind: str | None) -> None:
        """A mark of that kind, or with None a block."""
        if kind:
            self.mark(Mark(kind), source)
        else:
            self.boundary(source)

    def _abandon(self, depth: int) -> None:
        """Gives up on closing the inner pairs. A tag that HTML does not know, such as <name>, is a word."""
        while len(self._opens) > depth:
            name, position = self._opens.pop()
            self._unpaired[name].pop()
            if name[0].isalnum() and name not in elements.INLINE and name not in (self._ended or ()):
                self._characters[position], self._marks[position] = WORD, Mark(WORD)


def with_bytes(matches: Iterable[re.Match[str]]) -> Iterator[tuple[int, re.Match[str]]]:
    """Each with the byte at which it starts. They are in order."""
    byte = done = 0
    for found in matches:
        byte, done = byte + len(found.string[done : found.start()].encode()), found.start()
        yield byte, found
