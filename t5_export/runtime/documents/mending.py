"""Finds the letter that a model meant where it wrote the unknown token.

T5 has no Ä, so it writes ⁇nderung. Banning that token makes it choose another word, often a wrong one.
But it knows the word änderung, and prefers it to önderung when it is asked to rank them.
"""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

UNKNOWN_MARK = "⁇"  # Stands where the model wrote its unknown token, as in SentencePiece.


class _Letters(NamedTuple):
    letters: str
    starts_a_word: bool
    before: str = ""  # A pattern for the rest of the word.


# The languages that T5 writes, and the letters of theirs that it lacks. The first entry that fits counts.
_BY_LANGUAGE = {
    "German": (_Letters("ÄÖ", True),),
    "French": (
        _Letters("œ", True, "u|il"),
        _Letters("ÀÂÇÈÊÔ", True),
        _Letters("œ", False, "u"),
        _Letters("ë", False, "l"),
        _Letters("ï", False),
    ),
    "Romanian": (_Letters("ŞŢĂ", True),),
}
LETTERS = "".join(
    entry.letters + entry.letters.lower() for entries in _BY_LANGUAGE.values() for entry in entries
)
_MOST_IN_A_SENTENCE = 4  # With more, the model is repeating itself.
_WORD = re.compile(rf"(?<![^\W\d_])([^\W\d_]*+){UNKNOWN_MARK}([^\W\d_]*+)")

Guesses = dict[str, str]  # From a text that the model can read, to the word that it stands for.


def language_named_in(text: str) -> str:
    """The last one, as in "translate French to German:"."""
    return ["", *re.findall("|".join(_BY_LANGUAGE), text)][-1]


def guesses(text: str, language: str, lacking: Collection[str]) -> list[Guesses]:
    """For each unknown token of the text. None at all, unless each is a letter in a word."""
    if text.count(UNKNOWN_MARK) > _MOST_IN_A_SENTENCE:
        return []
    text, found = " ".join(text.split()), []
    for word in _WORD.finditer(text):
        before, after = word.groups()
        fitting = (
            entry.letters
            for entry in _BY_LANGUAGE.get(language, ())
            if entry.starts_a_word != bool(before) and after.islower() and re.match(entry.before, after)
        )
        # The model judges a word best where it wrote it: after the words before, and before the next.
        start = (text[: word.start()] + before).replace(UNKNOWN_MARK, "")
        end = (after + " ".join(text[word.end() :].split(" ")[:2])).replace(UNKNOWN_MARK, "")
        letters = [x for x in next(fitting, "") if x in lacking and (x.islower() or x.lower() not in lacking)]
        found.append({start + x.lower() + end: before + x + after for x in letters})
    return found if len(found) == text.count(UNKNOWN_MARK) and all(found) else []


def mended(text: str, guessed: Sequence[Guesses], probabilities: Sequence[Sequence[float]]) -> str:
    words = (
        max(zip(p, own.values(), strict=False))[1] for own, p in zip(guessed, probabilities, strict=True)
    )
    return _WORD.sub(lambda _: next(words), text)
