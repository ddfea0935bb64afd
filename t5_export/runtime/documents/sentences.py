"""Where a passage's sentences end, and where a sentence that is too long can be cut."""

import itertools
import re

from ..api.cancellation import cancellable
from .extra import require
from .passage import CLOSE, MARKS, OPEN, SIGN, SPACES, UNSPACED, WORD

# The library leaves a quotation whole, and a model then drops all but one of its sentences.
_NOT_FOR_THE_SPLITTER = re.compile(rf"""["“”„«»{OPEN}{CLOSE}{SIGN}\t\r\n\f]|(?<!\w)['‘]|['’](?!\w)""")
# Before a full stop, a span is shown as a number: the library takes a single letter there for an initial.
_BEFORE_A_FULL_STOP = re.compile(rf"{WORD}(?= *\. )")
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
    sentencex = require("sentencex")
    plain = _BEFORE_A_FULL_STOP.sub("1", _NOT_FOR_THE_SPLITTER.sub(" ", text)).replace(WORD, "X")
    cuts = [0]
    for sentence in sentencex.get_sentence_boundaries(language, plain)[1:]:
        words = sentence["text"].lstrip()
        first = last = sentence["end_index"] - len(words)
        while first > cuts[-1] and plain[first - 1].isspace():
            first -= 1
        is_reported = words[:1].islower() and plain[first - 1] in "?!"  # "Why?" she asked.
        if (
            words
            and first > cuts[-1]
            and not is_reported
            and not _NO_END.search(plain, max(first - 4, 0), first)
        ):
            cuts.append(_between(text, first, last))
    return list(itertools.pairwise([*cuts, len(text)]))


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
