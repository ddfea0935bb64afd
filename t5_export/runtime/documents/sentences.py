"""Where a passage's sentences end, and where a sentence that is too long can be cut."""

import itertools
import re
from collections.abc import Iterator

from ..api.cancellation import cancellable, checkpoint
from .extra import LibraryFailure, call, require
from .passage import CLOSE, MARKS, OPEN, SIGN, SPACES, UNSPACED, WORD

# The library leaves a quotation whole, and a model then drops all but one of its sentences.
# It panics at a space of several bytes before a full stop.
_NOT_FOR_THE_SPLITTER = re.compile(rf"""["“”„«»{OPEN}{CLOSE}{SIGN}]|[^\S ]|(?<!\w)['‘]|['’](?!\w)""")
# Before a full stop, a span is shown as a number: the library takes a single letter there for an initial.
_BEFORE_A_FULL_STOP = re.compile(rf"{WORD}(?= *\. )")
# It takes each "No." for "number", and a model then drops one of the two sentences.
_THE_WORD_NO = re.compile(r"\b[Nn]o(?=\. +[A-Z](?![0-9]))")
# Its time grows as the square of a text, so it gets a window at a time. Near the end of one it is unsure.
_WINDOW, _UNSURE = 2000, 200
_NO_END = re.compile(r"\b(?:Ms|Mx)\. *$")
# The kinds of places to cut, and how much nearer to the middle the next kind must be to win.
_CUTS = (
    (re.compile(rf"""[.!?;:]["”’)]?{CLOSE}* | [-–—] |[。！？；]"""), 0.0),
    (re.compile(rf""",["”’]?{CLOSE}* |[，、]"""), 0.1),
    (re.compile(r" (?=(?:and|but|or|which|that|who|because|while|when|after|before) )"), 0.2),
    (re.compile(f"[{SPACES}]"), 0.45),
    (re.compile(f"[{UNSPACED}{MARKS}]"), 1.0),
)


def ranges(text: str, language: str) -> list[tuple[int, int]]:
    """They cover the text. White space and closing tags stay with the sentence before."""
    plain = _BEFORE_A_FULL_STOP.sub("1", _NOT_FOR_THE_SPLITTER.sub(" ", text)).replace(WORD, "X")
    plain, cuts = _THE_WORD_NO.sub("go", plain), [0]
    for last in _starts(plain, language):
        first = last
        while first > cuts[-1] and plain[first - 1].isspace():
            first -= 1
        is_reported = plain[last].islower() and plain[first - 1] in "?!"  # "Why?" she asked.
        if first > cuts[-1] and not is_reported and not _NO_END.search(plain, max(first - 4, 0), first):
            cuts.append(_between(text, first, last))
    return list(itertools.pairwise([*cuts, len(text)]))


def _starts(text: str, language: str) -> Iterator[int]:
    """The first character of each sentence but the first."""
    split, start = require("sentencex").get_sentence_boundaries, 0
    while True:
        checkpoint()
        try:
            sentences = call(split, language, text[start : start + _WINDOW])
        except LibraryFailure:
            sentences = []  # What is too long is still cut by `halfway`, which prefers a sentence's end.
        is_last = start + _WINDOW >= len(text)
        places = [x["end_index"] - len(words) for x in sentences[1:] if (words := x["text"].lstrip())]
        places = [start + x for x in places if x > 0 and (is_last or x < _WINDOW - _UNSURE)]
        yield from places
        if is_last:
            return
        start = places[-1] if places else start + _WINDOW - 2 * _UNSURE


def _between(text: str, end: int, start: int) -> int:
    """From one sentence's last character to the next one's first, there are spaces, quotes and tags."""
    gap = text[end:start]
    if (opening := gap.find(OPEN)) >= 0:
        gap = gap[:opening]
    return end + (max(map(gap.rfind, SPACES)) + 1 or len(gap.rstrip("“„«")))


def halfway(text: str, start: int, end: int) -> int | None:
    """The best place to cut, or None in a single word."""
    middle, length = (start + end) / 2, end - start
    costs = (
        (handicap + abs(found.end() - middle) / length, found.end())
        for pattern, handicap in _CUTS
        for found in cancellable(pattern.finditer(text, start, end))
        if start < found.end() < end
    )
    # Near an edge even a good place loses, or a long text would be cut word by word.
    return min(
        ((cost + (abs(place - middle) > 0.35 * length), place) for cost, place in costs), default=(0, None)
    )[1]
