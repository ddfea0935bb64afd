"""Puts a translated document together, and makes sure that its text is still only text.

A model's words are escaped, but they meet source that was not: after a lone < they could open a tag. So the
result is parsed again, and each part must hold the same markup as it did in the source.
"""

import bisect
import collections
import itertools
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence

from ..api.cancellation import cancellable
from ..api.errors import OptionError
from .formats import Format, Markup
from .passage import Attribute, Document, Passage
from .pieces import Piece

_Run = tuple[bool, str]  # Text that is still to be escaped, or else source.
_MAY_START_A_LINE = re.compile(r"[\r\n][\s>]*+$")
_OF_PLACEHOLDERS = frozenset(
    "{$%:^=+"
)  # A template reads these in the source, where an entity is not the same.
# Each round parses the whole document. In the first few, a fault is not held against the passages after it.
_CAREFUL_ROUNDS, _MOST_ROUNDS = 4, 8


def written(
    source: Document,
    protected: Document,
    pieces: Mapping[Passage, list[Piece]],
    format: Format,
    languages: tuple[str, str],
) -> tuple[str, set[Passage]]:
    """Returns the text, and the passages that were reverted to their source."""
    parts = [x for x in source if not isinstance(x, Attribute)]
    text, reverted = _checked(parts, protected[: len(parts)], pieces, format.markup)
    values = {
        _source(value): _passage(x, pieces[x], False)
        for value, x in cancellable(zip(source[len(parts) :], protected[len(parts) :], strict=True))
        if isinstance(x, Passage)
    }
    mark, *originals = map(_source, parts)  # The byte order mark, if any.
    return mark + format.finish("".join(originals), text[len(mark) :], values, languages), reverted


def _source(part: Passage | str) -> str:
    return part if isinstance(part, str) else part.source(0, len(part.text))


def _checked(
    source: Document, protected: Document, pieces: Mapping[Passage, list[Piece]], markup: Markup
) -> tuple[str, set[Passage]]:
    """A passage that changes the markup is written escaped. If it still does, it is reverted."""
    originals = [_source(x) for x in cancellable(source)]
    parts = [x if isinstance(x, str) else _passage(x, pieces[x], False) for x in cancellable(protected)]
    reverted: set[Passage] = set()
    if parts == originals:
        return "".join(parts), reverted
    expected, escaped = _markup_by_part(originals, markup), set()
    for attempt in range(_MOST_ROUNDS):
        found = _markup_by_part(parts, markup)
        if found == expected:
            return "".join(parts), reverted
        changed = [i for i, part in enumerate(parts) if part != originals[i]]
        # A difference in a part that has not changed comes from the last one that has.
        differing = (i for i in {*found, *expected} if found.get(i) != expected.get(i))
        blamed = {max(bisect.bisect(changed, i) - 1, 0) for i in differing}
        for turn in cancellable(blamed):
            index, passage = changed[turn], protected[changed[turn]]
            assert isinstance(passage, Passage)
            if index not in escaped:
                parts[index] = _passage(passage, pieces[passage], True)
                escaped.add(index)
            elif attempt >= _CAREFUL_ROUNDS or turn - 1 not in blamed:
                parts[index] = originals[index]
                reverted.add(passage)
    raise OptionError("the translation cannot be written without changing the document's markup: split it")


def _markup_by_part(parts: Sequence[str], markup: Markup) -> dict[int, collections.Counter[Hashable]]:
    """In any order, since a translation moves tags with their words."""
    ends = list(itertools.accumulate(len(part.encode()) for part in parts))
    found: dict[int, collections.Counter[Hashable]] = collections.defaultdict(collections.Counter)
    for byte, item in markup("".join(parts[1:])):  # The first part is the byte order mark, if any.
        found[bisect.bisect(ends, ends[0] + byte)][item] += 1
    return found


def _passage(passage: Passage, pieces: list[Piece], is_strict: bool) -> str:
    """The model's text is escaped. Strictly, so is the source's, even inside a protected span."""
    if not pieces and not any(mark.is_replacement for mark in passage.marks.values()):
        return passage.source(0, len(passage.text))
    return excerpt(passage, pieces, 0, len(passage.text), is_strict)


def excerpt(passage: Passage, pieces: list[Piece], start: int, end: int, is_strict: bool = False) -> str:
    """The translation of a range that holds these pieces."""
    groups = itertools.groupby(cancellable(_runs(passage, pieces, start, end, is_strict)), lambda run: run[0])
    runs = [(is_text, "".join(text for _, text in group)) for is_text, group in groups]
    parts = []
    for index, (is_text, text) in enumerate(cancellable(runs)):
        if is_text:
            before = runs[index - 1][1] if index else ""
            after = runs[index + 1][1] if index + 1 < len(runs) else ""
            text = passage.escape(
                text, "" if _MAY_START_A_LINE.search(before[-200:]) else before, after, is_strict
            )
        parts.append(text)
    return "".join(parts)


def _runs(passage: Passage, pieces: list[Piece], start: int, end: int, is_strict: bool) -> Iterator[_Run]:
    done = start
    for piece in sorted(pieces, key=lambda piece: piece.start):
        assert piece.translation
        yield from _kept(passage, done, piece.start, is_strict)
        for part in piece.translation:
            yield from [(True, part)] if isinstance(part, str) else _kept(passage, part, part + 1, is_strict)
        done = piece.end
        # Chinese has no space between two sentences, and its translation needs one.
        if passage.text[done : done + 1].isalnum() and str(piece.translation[-1])[-1:].isascii():
            yield True, " "
    yield from _kept(passage, done, end, is_strict)


def _kept(passage: Passage, start: int, end: int, is_strict: bool) -> Iterator[_Run]:
    for position in range(start, end):
        source = passage.sources[position]
        if not (mark := passage.marks.get(position)):
            # An entity or a line break is spelled in the source's own way.
            yield is_strict and source == passage.text[position] and source not in _OF_PLACEHOLDERS, source
        elif is_strict and mark.covers:
            yield from _kept(*mark.covers, is_strict)
        else:
            yield False, mark.if_translated or source
