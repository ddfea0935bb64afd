"""Gets a sentence's marks through the model, as stand-ins that it copies.

Brackets stand for a pair of tags, and a name such as X1 for anything else. The output counts only if
every stand-in comes back once, nested as it was.
"""

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

from . import aligning
from .passage import ANY_MARK, CLOSE, OPEN, SIGN, SPACES, UNSPACED, WORD, Passage

# Each attempt has other stand-ins: the letters for names, and the brackets, by preference.
STYLES = (("XZYQ", ("[]", "()", "«»")), ("ZQXY", ("()", "[]", "«»")), ("YXQZ", ()))

_WHITE = re.compile(f"[{SPACES}\v\x1c-\x1e\x85\u2028\u2029]+")
_CASED = "[a-zA-Z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u052f]"
_SMALL = "[a-z\u00df-\u00f6\u00f8-\u00ff\u0430-\u045f]"
# A tag hugs its words, and one in the middle of a word moves to that word's edge.
_TIDYING = (
    (re.compile(f"({OPEN}+) "), r" \1"),
    (re.compile(f" ({CLOSE}+)"), r"\1 "),
    (re.compile(f"(?<!{_CASED})({_CASED}+)({OPEN}+)(?={_SMALL})"), r"\2\1"),
    (re.compile(f"(?<={_CASED})({CLOSE}+)({_SMALL}+)"), r"\2\1"),
    (re.compile("  +"), " "),
)
_EMPTY_TAG = re.compile(f"{OPEN} *(?:{CLOSE}|$)|^ *{CLOSE}")
_IS_UNSPACED = re.compile(f"[{UNSPACED}]").match

# Texts, with a mark's position in the passage between each two.
Sequenced = tuple[list[str], list[int]]


def one_line(text: str) -> str:
    return _WHITE.sub(" ", text).strip(" ")


class Carrier:
    def __init__(self, passage: Passage, start: int, end: int, style: int, lacking: Collection[str]) -> None:
        self._passage = passage
        self._positions = passage.positions_of_marks(start, end)
        text = one_line(passage.text[start:end])
        self._stand_ins: dict[int, str] = {}
        self._tags = [i for i in self._positions if passage.text[i] in (OPEN, CLOSE)]
        if not self._positions:
            self.prompts = [text]
            return
        for pattern, replacement in _TIDYING:
            text = pattern.sub(replacement, text)
        self._texts = ANY_MARK.split(text)
        self._partners = passage.partners(start, end)
        self._choose_stand_ins(text, style, lacking)
        # The first gives the translation's words. A second, if there are tags, shows where those go.
        self.prompts = [self._prompt(self._tags), *([self._prompt(())] if self._tags else ())]

    def _prompt(self, left_out: Collection[int]) -> str:
        prompt = self._texts[0]
        for position, following in zip(self._positions, self._texts[1:], strict=True):
            stand_in = "" if position in left_out else self._stand_ins[position]
            is_joined = prompt[-1:].isalnum(), following[:1].isalnum()
            if len(stand_in) > 1:
                stand_in = " " * is_joined[0] + stand_in + " " * is_joined[1]
            elif not stand_in and all(is_joined) and not _IS_UNSPACED(following):
                stand_in = " "
            prompt += stand_in + following
        return one_line(prompt)

    def _choose_stand_ins(self, text: str, style: int, lacking: Collection[str]) -> None:
        letters, brackets = STYLES[style]
        free = [pair for pair in brackets if not any(x in text or x in lacking for x in pair)]
        names = (letter * n for n in itertools.count(1) for letter in letters)
        name = next(name for name in names if not re.search(f"{name} ?[0-9]", text))
        numbers = itertools.count(1)
        for position in self._positions:
            if position in self._partners and position not in self._stand_ins and free:
                self._stand_ins.update(zip((position, self._partners[position]), free.pop(0), strict=True))
            elif position not in self._stand_ins:
                self._stand_ins[position] = f"{name}{next(numbers)}"
        used = (re.escape(x) for x in self._stand_ins.values() if len(x) == 1)
        self._finder = re.compile(f"({'|'.join([f'{name} ?[0-9]+', *used])})")

    def is_copy(self, output: str) -> bool:
        return unicodedata.normalize("NFKC", output) == unicodedata.normalize("NFKC", self.prompts[0])

    def has_stand_ins(self, output: str) -> bool:
        """Whether it has those of the first prompt, in any order."""
        found = (sorted(self._finder.findall(x)) for x in (self.prompts[0], output))
        return not self._positions or next(found) == next(found)

    def restore(self, output: str) -> Sequenced | None:
        """None if the model lost, repeated or misplaced a stand-in."""
        if not self._positions:
            return [output], []
        parts = self._finder.split(output)
        return self._checked(parts[::2], parts[1::2])

    def with_tags_of(self, tagged: Sequenced, output: str) -> Sequenced | None:
        """`output` has no tags, and gets them where the other translation has its own."""
        texts, tags = [tagged[0][0]], []
        for position, following in zip(tagged[1], tagged[0][1:], strict=True):
            if position in self._tags:
                tags.append(position)
                texts.append(following)
            else:
                texts[-1] += f" {self._stand_ins[position]} {following}"
        opens = [self._passage.text[tag] == OPEN for tag in tags]
        pairs = {
            i: tags.index(self._partners[x]) for i, x in enumerate(tags) if opens[i] and x in self._partners
        }
        if (places := aligning.places(texts, opens, pairs, output)) is None:
            return None
        return self._with_tags(output, zip(places, tags, strict=True))

    def phrases(self) -> list[str]:
        """What each pair of tags holds, if all hold only words."""
        turns = [i for i, position in enumerate(self._positions) if self._passage.text[position] == OPEN]
        is_simple = all(
            [self._partners.get(self._positions[i])] == self._positions[i + 1 : i + 2] for i in turns
        )
        phrases = [self._texts[i + 1].strip() for i in turns]
        return phrases if is_simple and all(phrases) and 2 * len(turns) == len(self._tags) else []

    def with_tags_around(self, translations: Sequence[str], output: str) -> Sequenced | None:
        """`output` has no tags, and gets them where it has each of the `phrases`, translated or not."""
        places: list[int] = []
        for phrase, translation in zip(self.phrases(), translations, strict=True):
            if not (span := aligning.span_of(translation, output) or aligning.span_of(phrase, output)):
                return None
            places += span
        return self._with_tags(output, zip(places, self._tags, strict=True))

    def with_tags_spread(self, output: str) -> Sequenced | None:
        """For a sentence whose words are all in neighbouring tags: each pair gets its share of the words."""
        counts, words = [len(x.split()) for x in self.phrases()], list(re.finditer(r"\S+", output))
        if not counts or len(words) < len(counts) or any(map(str.isalnum, "".join(self._texts[::2]))):
            return None
        spare, total = len(words) - len(counts), sum(counts)
        cuts = [n + round(spare * x / total) for n, x in enumerate(itertools.accumulate(counts, initial=0))]
        places = [x for a, b in itertools.pairwise(cuts) for x in (words[a].start(), words[b - 1].end())]
        return self._with_tags(output, zip(places, self._tags, strict=True))

    def _with_tags(self, output: str, placed: Iterable[tuple[int, int]]) -> Sequenced | None:
        parts, done = [], 0
        for place, tag in sorted(placed, key=lambda pair: pair[0]):
            parts += [*self._finder.split(output[done:place]), self._stand_ins[tag]]
            done = place
        parts += self._finder.split(output[done:])
        return self._checked(parts[::2], parts[1::2])

    def _checked(self, texts: list[str], stand_ins: list[str]) -> Sequenced | None:
        found = [name.replace(" ", "") for name in stand_ins]
        by_stand_in = {stand_in: position for position, stand_in in self._stand_ins.items()}
        if sorted(found) != sorted(by_stand_in):
            return None
        order = [by_stand_in[name] for name in found]
        kinds = [self._passage.text[position] for position in order]
        shape = "".join(itertools.chain(*zip(texts, [*kinds, ""], strict=True)))
        if self._places(order) != self._places(self._positions) or _EMPTY_TAG.search(shape):
            return None
        around = [None, *order, None]
        return [self._spaced(text, *around[i : i + 2]) for i, text in enumerate(texts)], order

    def _places(self, order: Sequence[int]) -> dict[int, tuple[int | None, int, int]] | None:
        """What no translation may change: each mark's pair around it, and its turn among its like."""
        places = {}
        inside: list[int] = []
        lone_tags = positional = 0
        for position in order:
            mark, partner = self._passage.marks[position], self._partners.get(position)
            if mark.kind == CLOSE and partner is not None and (not inside or inside.pop() != partner):
                return None
            lone_tags += partner is None and mark.kind in (OPEN, CLOSE)
            positional += mark.is_positional
            places[position] = (inside[-1] if inside else None, lone_tags, positional * mark.is_positional)
            if mark.kind == OPEN and partner is not None:
                inside.append(position)
        return places

    def _spaced(self, text: str, left: int | None, right: int | None) -> str:
        """The text between two marks, with the spaces at its edges that the marks had in the source."""
        if not text.strip() and left is not None and right is not None:
            index = self._positions.index(right)
            if index and self._positions[index - 1] == left and not self._texts[index].strip():
                return self._texts[index]
            return "" if OPEN in self._passage.text[left] or CLOSE in self._passage.text[right] else " "
        if left is not None and text:
            text = self._edge(text, left, self._texts[self._positions.index(left) + 1], hugs=OPEN)
        if right is not None and text:
            before = self._texts[self._positions.index(right)]
            text = self._edge(text[::-1], right, before[::-1], hugs=CLOSE)[::-1]
        return text

    def _edge(self, text: str, position: int, was: str, hugs: str) -> str:
        """`text` and `was`, its source, both start at the mark and lead away from it."""
        mark, bare = self._passage.marks[position], text.lstrip(" ")
        first, is_after = bare[:1], hugs == OPEN
        was_joined = was[:1].isalnum() and not _IS_UNSPACED(was)
        if mark.kind == hugs or (was_joined and first.isalnum() and mark.kind in (WORD, SIGN)):
            return bare
        if is_after and first in ".,)" and not was.startswith(f" {first}"):
            return bare
        if is_after and mark.stands_apart and first not in ";:!?" and was[:1] != first:
            return f" {bare}"
        is_tight = _IS_UNSPACED(first) and mark.kind in (WORD, SIGN)
        return f" {bare}" if first.isalnum() and not is_tight and not was_joined else text
