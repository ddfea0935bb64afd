"""Checks each translation, asks for a faulty one in other ways, and says why a person should read it."""

import enum
import functools
import re
import statistics
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from ..api.cancellation import cancellable
from . import numerals
from .asking import Asker, Translation


class Reason(enum.StrEnum):
    """Why a sentence is doubted, the gravest first."""

    MARKUP = "its translation would change the markup"
    NOTHING = "the model wrote nothing usable"
    LOOP = "the model repeated itself"
    INVENTED = "the model made text up"
    NUMBER = "the model changed a number"
    UNREADABLE = "the model cannot read some of its letters"
    UNCHANGED = "the model left it untranslated"
    SHORT = "the model may have left something out"
    SPANS = "the model could not place its tags or placeholders"
    UNSURE = "the model is unsure"


NEVER_WRITTEN = (Reason.NOTHING, Reason.LOOP, Reason.INVENTED, Reason.NUMBER)

# Shares of the source's length, and some letters of slack. At 1.8, T5-Small's French met the upper one.
_LONGEST, _SHORTEST, _SLACK = 2.0, 0.65, 12
# Shares of a model's usual confidence. On NTREX, one sentence in twenty is below 0.65 of it for T5-Small's
# German, 0.68 for its French, 0.48 for T5-Base's German and 0.52 for Flan-T5-Small's.
_DOUBTED = 0.58  # Beams up to 0.66 gave 0.05 more BLEU, for 3% more tokens.
_INVENTED = 0.47  # Below it, what we read of T5-Small and T5-Base had next to nothing of its source.
_CONVINCING = 0.66  # The texts that T5-Small's beams made up reached 0.64.
_MOST_USUAL = 0.85  # Those four have 0.79, 0.86, 0.81 and 0.42.
# They show how sure a model usually is. The documents' own sentences would let one document change another.
_ORDINARY = (
    "The council will decide on the new bridge next month.",
    "She has worked at the hospital since she left school.",
    "Prices rose more slowly than many had feared.",
    "You can change these settings at any time.",
    "The police closed the road after the accident.",
    "We did not expect so many people to come.",
    "His team lost the game in the last minutes.",
    "The report says that the water is safe to drink.",
)
_WORD = re.compile(r"[^\W\d_]{3,}")
_WIDE = re.compile("[\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff]")
_LOOP = re.compile(r"([^\d]{3,15}?)\1\1|\b(.{16,80}?)\2")
_REPETITION = re.compile(r"\b(.{1,80}? )\1")  # Less than a loop, but a translation of it may be one.
_NOT_A_STAND_IN = re.compile(r"\b(?![XYZQ]+[0-9])\w+")


class Checked(NamedTuple):
    output: Translation
    fault: Reason | None


class _Attempt(NamedTuple):
    prompt: str
    has_beams: bool = False
    restore: Callable[[str], str] = str  # Undoes in the answer what was done to the prompt.


class Checker:
    def __init__(self, asker: Asker, lacking: Collection[str], language: str) -> None:
        self._asker, self._lacking, self._language = asker, lacking, language

    def outputs(self, prompts: Sequence[str]) -> list[Checked]:
        """For each, the best that any way of asking gives."""
        distinct = list(dict.fromkeys(prompts))
        best = dict(zip(distinct, self._tried([(x, _Attempt(x)) for x in distinct]), strict=True))
        for way in (self._in_ordinary_case, self._with_beams, self._with_easy_numbers):
            attempts = [(x, attempt) for x in cancellable(distinct) if (attempt := way(x, best[x]))]
            for (source, attempt), found in zip(attempts, self._tried(attempts), strict=True):
                # Beams also find a likelier way to make text up, so after that they must convince.
                was_lost = best[source].fault in (Reason.LOOP, Reason.INVENTED)
                if not (was_lost and attempt.has_beams and self._is_below(_CONVINCING, found.output)):
                    best[source] = min(found, best[source], key=_badness)
        return [best[prompt] for prompt in prompts]

    def _in_ordinary_case(self, source: str, best: Checked) -> _Attempt | None:
        """Capitals mislead a model even where it is sure: T5 makes ANNEXE of DONE."""
        capitals = {word for word in _WORD.findall(source) if word.isupper()}
        is_shouted = source.isupper() and any(len(word) > 3 for word in capitals)
        if is_shouted and (" " in source or best.output.text != source):  # Else it is an abbreviation.
            lowered = _NOT_A_STAND_IN.sub(lambda word: word[0].lower(), source)
            return _Attempt(self._capitalized(lowered), restore=str.upper)
        if not best.fault:
            return None
        ordinary = _WORD.sub(lambda word: word[0].lower() if word[0] in capitals else word[0], source)
        if source[0].isupper() or source.count(" ") < 3:  # "staff" is a label, and a longer one a clause.
            ordinary = self._capitalized(ordinary)

        def restore(text: str) -> str:
            return _WORD.sub(lambda word: word[0].upper() if word[0].upper() in capitals else word[0], text)

        return _Attempt(ordinary, restore=restore) if ordinary != source else None

    def _capitalized(self, text: str) -> str:
        capitalized = re.sub(r"\w", lambda letter: letter[0].upper(), text, count=1)
        return text if any(x in self._lacking for x in capitalized) else capitalized

    def _with_beams(self, source: str, best: Checked) -> _Attempt | None:
        is_halved_anyway = best.output.may_be_cut or not best.output.is_whole
        return (
            _Attempt(source, True) if best.fault and self._asker.has_beams and not is_halved_anyway else None
        )

    def _with_easy_numbers(self, source: str, best: Checked) -> _Attempt | None:
        if best.fault is not Reason.NUMBER:
            return None
        prompt, restore = numerals.with_stand_ins(source, best.output.text, self._language)
        return _Attempt(prompt, restore=restore)

    def _tried(self, attempts: list[tuple[str, _Attempt]]) -> Iterator[Checked]:
        prompts, has_beams = [x.prompt for _, x in attempts], any(x.has_beams for _, x in attempts)
        outputs = self._asker.outputs(prompts, self._lacking, has_beams)
        for (source, attempt), output in cancellable(zip(attempts, outputs, strict=True)):
            output = output._replace(text=attempt.restore(output.text))
            fault = self._fault(source, output)
            is_usable = output.is_whole and any(map(str.isalnum, output.text))
            yield Checked(output, fault if is_usable or fault is Reason.LOOP else Reason.NOTHING)

    def _fault(self, source: str, output: Translation) -> Reason | None:
        text, width = output.text, _width(source)
        if _has(_LOOP, text) and not _has(_REPETITION, source):
            return Reason.LOOP
        if _width(text) > _LONGEST * width + _SLACK or self._is_below(_INVENTED, output):
            return Reason.INVENTED
        if not numerals.are_kept(source, text, self._language):
            return Reason.NUMBER
        if _is_unchanged(source, text):
            return Reason.UNCHANGED
        if _width(text) < _SHORTEST * width - _SLACK:
            return Reason.SHORT
        return Reason.UNSURE if self._is_below(_DOUBTED, output) else None

    def _is_below(self, share: float, output: Translation) -> bool:
        """Most are above that share of any model's usual confidence, which then need not be found."""
        confidence = output.confidence
        return (
            confidence is not None and confidence < share * _MOST_USUAL and confidence < share * self._usual
        )

    @functools.cached_property
    def _usual(self) -> float:
        if self._language != "en":
            return 0.0
        outputs = self._asker.outputs(_ORDINARY, self._lacking)
        return min(statistics.fmean(x.confidence or 0.0 for x in outputs), _MOST_USUAL)


def _badness(checked: Checked) -> tuple[int, float]:
    return [None, *reversed(Reason)].index(checked.fault), -(checked.output.confidence or 0.0)


def _width(text: str) -> float:
    """Its length in letters. A character of Chinese, Japanese or Korean says as much as two or three."""
    return len(text) + 1.5 * len(_WIDE.findall(text))


def _has(repeated: re.Pattern[str], text: str) -> bool:
    words = re.sub(r"\W+", " ", f"{text.lower()} ")
    return any(any(map(str.isalpha, found[0])) for found in repeated.finditer(words))


def _is_unchanged(source: str, text: str) -> bool:
    """Or nearly so. Names and abbreviations may stay, so only the words in lower case tell that."""
    words, written = (_WORD.findall(unicodedata.normalize("NFKC", x)) for x in (source, text))
    if words == written:
        return len(words) > 1 or not all(map(str.isupper, words))
    common = [word in written for word in words if word.islower()]
    return len(common) >= 4 and sum(common) >= 0.8 * len(common)
