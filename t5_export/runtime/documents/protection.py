"""Turns into marks what the model would damage: placeholders, URLs, terms and characters that it lacks."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from ..api.cancellation import cancellable, checkpoint
from .glossary import Glossary
from .passage import CLOSE, MARKS, OPEN, SIGN, UNSPACED, WORD, Mark, Passage

_IN_URL = rf"""[^\s<>"“”«»(){MARKS}{UNSPACED}，。]"""
_PROTECTED = re.compile(
    rf"""(?P<address>
        (?<![\w.+-])(?:[a-zA-Z][a-zA-Z0-9+.-]{{1,20}}://|www\.|mailto:)(?:{_IN_URL}|\({_IN_URL}{{0,200}}+\))+(?<![.,;:!?'’*\]])
      | (?<![\w.+-])[\w.+-]{{1,64}}+@[\w-]{{1,63}}+(?:\.[\w-]{{1,63}}+)++
      | (?<![\w/.~])(?:~|\.{{1,2}}|/[\w.-]++)(?:/[\w.-]*\w)++/?
      | (?<!\w)[A-Z]:(?:\\[\w.-]*\w)++
    )
    | (?P<positional>
        \{{(?::[^{{}}]{{0,40}}+)?\}}
      | %[-+0\#]?[0-9]{{0,3}}(?:\.[0-9*]{{1,3}})?(?:ll?|hh?|z)?(?:[sdifuxXeEgGcrop@](?![a-z])|(?<![0-9]%)[sd])
    )
    | (?P<named>
        [$%\#]?\{{(?:[^{{}}]|\{{(?:[^{{}}]|\{{[^{{}}]{{0,400}}+\}}){{0,400}}+\}}){{1,400}}+\}}
      | %(?:[0-9]{{1,3}}\$|\(\w++\))[-+0\#]?[0-9]{{0,3}}(?:\.[0-9]{{1,3}})?(?:ll?|hh?|z)?[a-zA-Z@]
      | %[A-Z_]{{2,40}}+% | (?<![0-9])%[1-9](?![0-9]) | %% | \$[A-Z_][A-Z0-9_]++
      | \$\$[^$]{{1,2000}}+\$\$ | \$(?=[^\s$0-9][^$]{{0,200}}?[\\^_=])[^$]{{1,200}}+(?<!\s)\$
      | (?<![\w.-])[a-zA-Z][a-zA-Z0-9_-]{{1,63}}+(?:\.[a-z][a-z0-9]{{1,3}}+\b){{1,4}}+
      | (?<![\w-])(?:--[a-z][\w-]*+|_*+[^\W_{UNSPACED}]++_[^\W{UNSPACED}]++)
      | (?<![0-9])[0-9]++(?:[\xa0\u202f](?:[0-9]++|%(?!%)|[^\W\d]{{1,2}}\b))++
      | (?<![\w&/\#@])[\#@][^\W\d_{UNSPACED}][^\W{UNSPACED}]*+
      | &(?:[a-z]{{2,8}}|\#[0-9]{{2,7}}|\#x[0-9a-fA-F]{{2,6}});
    )
    | (?P<escape>\\[nrt"]|(?<!\w)\\'|\\'(?!\w)|\x1b\[[0-9;]{{0,20}}m)""",  # noqa: E501
    re.VERBOSE,
)
_MARKS = {
    "address": Mark(WORD, stands_apart=True),
    "positional": Mark(WORD, is_positional=True),
    "named": Mark(WORD),
    "escape": Mark(SIGN, is_positional=True),
}
_IS_UNSPACED = re.compile(f"[{UNSPACED}]").match
_LONGEST_WORD = 40
_SOFT_HYPHEN = "\xad"
_SUB_OR_SUP = re.compile(r"<su([bp])[\s>]", re.IGNORECASE)
_WORD_AT_THE_END = re.compile(rf"[^\W{UNSPACED}]*$")
_WORD_AT_THE_START = re.compile(rf"[^\W{UNSPACED}]{{0,{_LONGEST_WORD}}}")
_WINDOW = 2**16  # Characters. A search holds the GIL, for 0.2 s a million.
_OF_WORDS = ("Ll", "Lu", "Lo")


class _Span(NamedTuple):
    start: int
    end: int
    mark: Mark
    source: str | None = None  # In place of its own.


def protect(passage: Passage, glossary: Glossary, lacking: set[str]) -> Passage:
    passage = _without_soft_hyphens(passage)
    text = passage.text
    terms = (
        _Span(start, end, Mark(WORD, is_replacement=True), passage.escape(translation, "", "[", False))
        for start, end, translation in glossary.find(text)
    )
    patterns = (
        _Span(*found.span(), _MARKS[found.lastgroup or ""]) for found in cancellable(_protected_in(text))
    )
    spans: list[_Span] = []
    done = 0
    for span in cancellable(
        sorted([*terms, *patterns, *_raised_and_lowered(passage)], key=lambda span: (span.start, -span.end))
    ):
        if span.start >= done:
            spans += [*_unreadable(text, done, span.start, lacking), span]
            done = span.end
    spans += _unreadable(text, done, len(text), lacking)
    return _with_marks(passage, _joined(text, spans)) if spans else passage


def _protected_in(text: str) -> Iterator[re.Match[str]]:
    """As `finditer`. A search looks a window past where a match may start, and the whole text decides."""
    position = 0
    while position < len(text):
        near = _PROTECTED.search(text, position, position + 2 * _WINDOW)
        if not near or near.start() >= position + _WINDOW:
            checkpoint()
            position += _WINDOW
        elif found := _PROTECTED.match(text, near.start()):
            yield found
            position = found.end()
        else:
            position = near.start() + 1


def _without_soft_hyphens(passage: Passage) -> Passage:
    """Each becomes part of its neighbour's spelling, so it is still there in text that is not translated."""
    text = passage.text.replace(_SOFT_HYPHEN, "")
    if len(text) in (0, len(passage.text)):
        return passage
    spellings: list[list[str]] = [[] for _ in text]
    marks, count = {}, 0
    for position, character in enumerate(cancellable(passage.text)):
        if position in passage.marks:
            marks[count] = passage.marks[position]
        count += character != _SOFT_HYPHEN
        spellings[max(count - 1, 0)].append(passage.sources[position])
    return dataclasses.replace(passage, text=text, sources=list(map("".join, spellings)), marks=marks)


def _raised_and_lowered(passage: Passage) -> Iterator[_Span]:
    """H<sub>2</sub>O and m<sup>2</sup> are one word each. After a longer word, a sup is a footnote's sign."""
    text, done = passage.text, 0
    for first, last in cancellable(sorted(passage.partners(0, len(text)).items())):
        tag = done <= first < last < first + _LONGEST_WORD and _SUB_OR_SUP.match(passage.sources[first])
        if not tag:
            continue
        before = _WORD_AT_THE_END.findall(text, max(first - _LONGEST_WORD, done), first)[0]
        after = _WORD_AT_THE_START.findall(text, last + 1, last + 1 + _LONGEST_WORD)[0]
        is_footnote = tag[1] in "pP" and not after and len(before) > 2 and before.isalpha()
        if (before or after) and not is_footnote and " " not in text[first:last]:
            done = last + 1 + len(after)
            yield _Span(first - len(before), done, Mark(WORD))
        elif not re.search(r"[^\W\d_]{3}", text[first:last]):
            done = last + 1
            yield _Span(first, done, Mark(SIGN))


def _unreadable(text: str, start: int, end: int, lacking: set[str]) -> Iterator[_Span]:
    """A letter that the vocabulary lacks takes its whole word along."""
    if lacking.isdisjoint(text[start:end]):
        return
    done = start
    for position in cancellable(i for i in range(start, end) if text[i] in lacking):
        composed = unicodedata.normalize("NFC", text[max(position - 1, 0) : position + 1])
        if position < done or (position and len(composed) == 1 and composed not in lacking):
            continue
        first, last = position, position + 1
        while _are_joined(text, first, done) and position - first < _LONGEST_WORD:
            first -= 1
        while last < end and _are_joined(text, last, done) and last - position < _LONGEST_WORD:
            last += 1
        done = last
        word = text[first:last]
        is_unreadable = any(x in lacking and unicodedata.category(x) in _OF_WORDS for x in word)
        kind = WORD if any(map(str.isalnum, word)) else SIGN
        yield _Span(first, last, Mark(kind, is_unreadable=is_unreadable))


def _are_joined(text: str, position: int, earliest: int) -> bool:
    """Whether the character there is of one word with the one before it."""
    if position <= earliest or text[position - 1] in f"{MARKS} " or text[position] in MARKS:
        return False
    pair = text[position - 1 : position + 1]
    kinds = [unicodedata.category(character) for character in pair]
    in_words = all(kind[0] in "LMN" or kind == "Cf" for kind in kinds) and not any(map(_IS_UNSPACED, pair))
    return in_words or kinds[1][0] == "M"


def _joined(text: str, spans: list[_Span]) -> Iterator[_Span]:
    """Neighbours with only a space between them travel as one, since each mark is a risk."""
    current = spans[0]
    for span in spans[1:]:
        if text[current.end : span.start] in ("", " ") and current.source is span.source is None:
            one, other = current.mark, span.mark
            mark = Mark(
                WORD if WORD in (one.kind, other.kind) else SIGN,
                is_positional=one.is_positional or other.is_positional,
                stands_apart=other.stands_apart,
                is_unreadable=one.is_unreadable or other.is_unreadable,
            )
            current = _Span(current.start, span.end, mark)
        else:
            yield current
            current = span
    yield current


def _with_marks(passage: Passage, spans: Iterator[_Span]) -> Passage:
    parts: list[str] = []
    sources: list[str] = []
    marks = {}

    def keep(start: int, end: int) -> None:
        for position in passage.positions_of_marks(start, end):
            marks[len(sources) + position - start] = passage.marks[position]
        parts.append(passage.text[start:end])
        sources.extend(passage.sources[start:end])

    done = 0
    for start, end, mark, replacement in cancellable(spans):
        keep(done, start)
        source = passage.source(start, end) if replacement is None else replacement
        tags = [i for i in passage.positions_of_marks(start, end) if passage.text[i] in (OPEN, CLOSE)]
        if len(tags) > len(passage.partners(start, end)):
            mark = Mark(OPEN)  # It holds one end of a pair, so it must keep its place among the tags.
        elif source.endswith(("<", "&", "\\")):
            mark = dataclasses.replace(mark, stands_apart=True)
        covers = (passage, start, end) if replacement is None else None
        marks[len(sources)] = dataclasses.replace(mark, covers=covers)
        parts.append(mark.kind)
        sources.append(source)
        done = end
    keep(done, len(passage.text))
    return Passage("".join(parts), sources, marks, passage.escape)
