"""A piece is a stretch of a passage that goes to the model as one input. One that fails is cut smaller."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence

from ..api.cancellation import cancellable, checkpoint
from . import carrying, sentences
from .asking import Translation
from .checks import Reason
from .passage import CLOSE, LETTER, OPEN, SIGN, SPACES, WORD, Passage

_MOST_CHARACTERS = 450
_MOST_MARKS = 16
_FULL_STOPS = ".。"
_LIST_MARK = re.compile(r"^(?:[-–•*]|\([0-9a-z]\)) +")
_BEFORE_A_WORD = re.compile(r"(?<=\S) (?=[^\W\d_])")


class Piece:
    def __init__(self, passage: Passage, start: int, end: int, is_fragment: bool) -> None:
        self.passage, self.start, self.end = passage, start, end
        # Texts, and between each two the position of a mark or a line break. None leaves the piece as it is.
        self.translation: list[str | int] | None = None
        self.reason: Reason | None = None  # Why its sentence is doubted.
        self._is_fragment = is_fragment
        self._style = 0
        self._second_best: carrying.Sequenced | None = None  # Its words were written with the tags in sight.

    def prompts(self, lacking: Collection[str]) -> list[str]:
        style = self._style % len(carrying.STYLES)
        self._carrier = carrier = carrying.Carrier(self.passage, self.start, self.end, style, lacking)
        return carrier.prompts if style == self._style else [carrier.prompts[0], *carrier.phrases()]

    def take(self, output: Translation, *helpers: Translation) -> list["Piece"]:
        """Returns what is still to be asked: nothing, this piece again, or its parts."""
        passage, start, end = self.passage, self.start, self.end
        text = carrying.one_line(output.text)
        if output.is_whole and self._carrier.is_copy(text):
            return []
        is_usable = output.is_whole and any(map(str.isalnum, text))
        if (not is_usable or output.is_doubtful) and (middle := sentences.halfway(passage.text, start, end)):
            return list(_parts(passage, [start, middle, end]))
        if not is_usable:
            self.reason = Reason.NOTHING
            return []
        restored = self._restored(self._tidied(text), helpers)
        self._style += 1
        if not restored and self._style < len(carrying.STYLES) + bool(self._carrier.phrases()):
            return [self]
        if not (restored := restored or self._second_best):
            return list(_around_marks(passage, start, end))
        self.translation = self._wrapped(*restored)
        return []

    def _restored(self, text: str, helpers: Sequence[Translation]) -> carrying.Sequenced | None:
        """The helpers show where the tags go: the translation with brackets, or last each phrase's own."""
        if self._style == len(carrying.STYLES):
            return self._carrier.with_tags_around([helper.text for helper in helpers], text)
        if not helpers:
            return self._carrier.restore(text)
        if not (helpers[0].is_whole and (own := self._carrier.restore(self._tidied(helpers[0].text)))):
            return None
        self._second_best = self._second_best or own
        return self._carrier.with_tags_of(own, text)

    def _tidied(self, output: str) -> str:
        text = carrying.one_line(output)
        if not _LIST_MARK.match(self._carrier.prompts[0]):
            text = _LIST_MARK.sub("", text)  # Models put one before a heading or a single word.
        if self._is_fragment and self.passage.text[self.end - 1] not in _FULL_STOPS:
            text = text.rstrip(_FULL_STOPS + ",;: ")
        return text

    def _wrapped(self, texts: list[str], order: list[int]) -> list[str | int]:
        """Breaks the lines about where the source did, but only before a letter, which starts no markup."""
        passage, start, end = self.passage, self.start, self.end
        breaks = [
            i
            for i in (range(start, end) if re.search("[\r\n]", passage.source(start, end)) else ())
            if passage.text[i] in SPACES and re.search("[\r\n]", passage.sources[i])
        ]
        starts = list(itertools.accumulate((len(text) + 1 for text in texts), initial=0))
        places = [
            starts[n] + x.start() for n, text in enumerate(texts) for x in _BEFORE_A_WORD.finditer(text)
        ]
        # All texts in one, with a character in the place of each mark.
        whole, between = " ".join(texts), {place - 1: x for place, x in zip(starts[1:], order, strict=False)}
        for count, position in enumerate(breaks[: len(places)], 1):
            wanted = (position - start) / (end - start) * starts[-1]
            choices = places[: max(len(places) - (len(breaks) - count), 1)]
            place = min(choices, key=lambda place: abs(place - wanted))
            places = places[places.index(place) + 1 :]
            between[place] = position
        parts: list[str | int] = []
        done = 0
        for place in sorted(between):
            parts += [whole[done:place], between[place]]
            done = place + 1
        return [*parts, whole[done:]]


class Sentence:
    def __init__(self, passage: Passage, start: int, end: int) -> None:
        self.passage, self.start, self.end = passage, start, end
        self.pending = list(_within(passage, start, end, is_fragment=False))
        self.translated: list[Piece] = []
        marks = map(passage.marks.__getitem__, passage.positions_of_marks(start, end))
        self.reasons = {Reason.UNREADABLE for mark in marks if mark.is_unreadable}

    def take(self, outputs: Sequence[Sequence[Translation]]) -> None:
        """The answers to each pending piece's prompts."""
        asked, self.pending = self.pending, []
        for piece, own in zip(asked, outputs, strict=True):
            checkpoint()
            self.pending += piece.take(*own)
            if piece.translation is not None:
                self.translated.append(piece)
            if piece.reason:
                self.reasons.add(piece.reason)


def sentences_of(passage: Passage, language: str) -> list[Sentence]:
    return [Sentence(passage, *span) for span in cancellable(sentences.ranges(passage.text, language))]


def _parts(passage: Passage, cuts: list[int]) -> Iterator[Piece]:
    for start, end in itertools.pairwise(cuts):
        yield from _within(passage, start, end, is_fragment=True)


def _around_marks(passage: Passage, start: int, end: int) -> Iterator[Piece]:
    """First around the tags alone, so that the parts may still carry their placeholders."""
    positions = passage.positions_of_marks(start, end)
    tags = [position for position in positions if passage.text[position] in (OPEN, CLOSE)]
    return _parts_between(passage, start, end, tags or positions)


def _parts_between(passage: Passage, start: int, end: int, marks: list[int]) -> Iterator[Piece]:
    for before, after in itertools.pairwise([start - 1, *marks, end]):
        yield from _within(passage, before + 1, after, is_fragment=True)


def _within(passage: Passage, start: int, end: int, is_fragment: bool) -> Iterator[Piece]:
    checkpoint()
    text, partners = passage.text, passage.partners(start, end)
    start, end = _trimmed(text, start, end, partners, ",;:，、；" if is_fragment else "")
    if not LETTER.search(text, start, end):
        return
    marks = passage.positions_of_marks(start, end)
    if end - start > _MOST_CHARACTERS or len(marks) > _MOST_MARKS:
        if middle := sentences.halfway(text, start, end):
            yield from _parts(passage, [start, middle, end])
    elif outer := _pairs_with_nothing_between(text, start, end, partners):
        yield from _parts_between(passage, start, end, outer)
    else:
        yield Piece(passage, start, end, is_fragment)


def _trimmed(text: str, start: int, end: int, partners: dict[int, int], punctuation: str) -> tuple[int, int]:
    """Less what lies at the edges and needs no model: spaces, signs, and tags around all the rest."""

    def is_idle(position: int) -> bool:
        character = text[position]
        is_lone_tag = character in (OPEN, CLOSE) and position not in partners
        return is_lone_tag or character.isspace() or character in SIGN + punctuation

    while start < end:
        if is_idle(start):
            start += 1
        elif is_idle(end - 1):
            end -= 1
        elif partners.get(start) == end - 1:
            start, end = start + 1, end - 1
        else:
            break
    return start, end


def _pairs_with_nothing_between(text: str, start: int, end: int, partners: dict[int, int]) -> list[int]:
    """The outermost tags, if no word is outside them. So a menu's links are not read as one sentence."""
    tags, position = [], start
    while partners and position < end:
        if position in partners:
            tags += [position, position := partners[position]]
        elif text[position].isalnum() or text[position] == WORD:
            return []
        position += 1
    return tags
