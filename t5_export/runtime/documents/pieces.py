"""A piece is a stretch of a passage that goes to the model as one input. One that fails is cut smaller."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence

from ..api.cancellation import cancellable, checkpoint
from . import carrying, sentences
from .checks import NEVER_WRITTEN, Checked, Reason
from .passage import CLOSE, LETTER, OPEN, SIGN, SPACES, WORD, Passage

_MOST_CHARACTERS = 450
_MOST_MARKS = 16
_MOST_FAILURES = 2  # Then the source stays. Without a limit, Flan-T5-Small took 5.5 times as many tokens.
_LEAST_TO_HALVE = 60  # Characters. A shorter one is better off with a doubt.
_FULL_STOPS = ".。"
_ENDS_A_SENTENCE = re.compile(f"[.!?。！？]{CLOSE}*+$")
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
        self._failures = 0  # How often it was halved for a translation that could not be written.
        # A translation whose words were written with the tags in sight, and its fault.
        self._second_best: tuple[carrying.Sequenced, Reason | None] | None = None

    def prompts(self, lacking: Collection[str]) -> list[str]:
        style = self._style % len(carrying.STYLES)
        self._carrier = carrier = carrying.Carrier(self.passage, self.start, self.end, style, lacking)
        return carrier.prompts if style == self._style else [carrier.prompts[0], *carrier.phrases()]

    def take(self, checked: Checked, *helpers: Checked) -> list["Piece"]:
        """Returns what is still to be asked: nothing, this piece again, or its parts."""
        passage, start, end = self.passage, self.start, self.end
        (output, fault), text = checked, carrying.one_line(checked.output.text)
        if output.is_whole and self._carrier.is_copy(text):
            self.reason = fault if fault is Reason.UNCHANGED else None
            return []
        is_cut = output.may_be_cut or (fault is Reason.SHORT and end - start > _LEAST_TO_HALVE)
        is_cut = (is_cut or not output.is_whole) and fault not in (Reason.LOOP, Reason.INVENTED)
        if is_cut and (halves := self._halves()) is not None:
            return halves  # Each is checked by itself.
        # Where the number that was lost is a stand-in's, there are others to try.
        is_stand_in = fault is Reason.NUMBER and not self._carrier.has_stand_ins(text)
        if fault in NEVER_WRITTEN and not is_stand_in:
            self.reason = fault
            halves = (self._halves() or []) if self._failures < _MOST_FAILURES else []
            for half in halves:
                half._failures = self._failures + 1
            return halves
        restored = None if fault in NEVER_WRITTEN else self._restored(self._tidied(text), helpers)
        self._style += 1
        if not restored and self._style < len(carrying.STYLES) + bool(self._carrier.phrases()):
            return [self]
        if not restored and fault not in NEVER_WRITTEN and (not self._second_best or self._is_crowded):
            restored, fault = self._carrier.with_tags_spread(self._tidied(text)), Reason.SPANS
        if not restored and self._second_best:
            restored, fault = self._second_best[0], Reason.SPANS if self._is_crowded else self._second_best[1]
        if not restored:
            self.reason = Reason.SPANS
            return list(_around_marks(passage, start, end))
        self.translation, self.reason = self._wrapped(*restored), fault
        return []

    @property
    def _is_crowded(self) -> bool:
        """With more pairs of tags than brackets, names stand between its words and spoil the grammar."""
        return len(self._carrier.phrases()) > len(carrying.STYLES[0][1])

    def _halves(self) -> list["Piece"] | None:
        """None for a single word."""
        middle = sentences.halfway(self.passage.text, self.start, self.end)
        return list(_parts(self.passage, [self.start, middle, self.end])) if middle else None

    def _restored(self, text: str, helpers: Sequence[Checked]) -> carrying.Sequenced | None:
        """The helpers show where the tags go: the translation with brackets, or last each phrase's own."""
        if self._style == len(carrying.STYLES):
            return self._carrier.with_tags_around([helper.output.text for helper in helpers], text)
        if not helpers:
            return self._carrier.restore(text)
        output, fault = helpers[0]
        if not (output.is_whole and (own := self._carrier.restore(self._tidied(output.text)))):
            return None
        if not (self._second_best or fault in NEVER_WRITTEN):
            self._second_best = own, fault
        return self._carrier.with_tags_of(own, text)

    def _tidied(self, output: str) -> str:
        text = carrying.one_line(output)
        if not _LIST_MARK.match(self._carrier.prompts[0]):
            text = _LIST_MARK.sub("", text)  # Models put one before a heading or a single word.
        if self._is_fragment:
            text = text.lstrip(", ")  # German puts a comma before a clause.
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
            starts[n] + x.start()
            for n, text in enumerate(texts)
            if not (n and passage.sources[order[n - 1]].startswith("[["))  # A wiki link is one line.
            for x in _BEFORE_A_WORD.finditer(text)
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

    def take(self, outputs: Sequence[Sequence[Checked]]) -> None:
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
    elif outer := _tags_of_a_menu(text, start, end, partners):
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


def _tags_of_a_menu(text: str, start: int, end: int, partners: dict[int, int]) -> list[int]:
    """The outermost tags, if no word is outside them and their words do not run on as a sentence does."""
    tags, position = [], start
    while partners and position < end:
        if position in partners:
            tags += [position, position := partners[position]]
        elif text[position].isalnum() or text[position] == WORD:
            return []
        position += 1
    if not tags or any(
        text[a + 1 : b].strip(f"{SPACES}\xa0,") for a, b in zip(tags[1::2], tags[2::2], strict=False)
    ):
        return tags
    capitals = [x[0].isupper() for i in tags[::2] if (x := LETTER.search(text, i, end))]
    goes_on = capitals[:1] == [True] and not all(capitals)
    return [] if goes_on or _ENDS_A_SENTENCE.search(text, start, end) else tags
