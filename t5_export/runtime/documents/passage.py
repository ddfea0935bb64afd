"""A document as the translator sees it: passages of running text, and literal source between them."""

import dataclasses
import re
from collections.abc import Callable

# In a passage's text, each mark is one of these. Unicode sets them aside for such use.
OPEN, CLOSE = "\ufff9", "\ufffb"  # The two ends of an inline tag, a link or an emphasis.
WORD = "\ufffc"  # Takes a word's place in its sentence: code, a URL, a placeholder.
SIGN = "\ufffa"  # Adds nothing to the grammar: an emoji, an image, a footnote's number.
MARKS = OPEN + CLOSE + WORD + SIGN
ANY_MARK = re.compile(f"[{MARKS}]")
SPACES = " \t\r\n\f"  # Not the no-break ones, which belong to the text.
LETTER = re.compile(r"[^\W\d_]")
# Scripts that are written without spaces: Thai to Tibetan, Myanmar, Khmer, kana and Chinese characters.
UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u2e80-\u312f\u3190-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
)


# Makes a text safe to write. It also gets the source before and after, or "" at a line's edge, and whether
# to be strict: then the text's meaning counts for more than its looks.
Escape = Callable[[str, str, str, bool], str]


@dataclasses.dataclass(frozen=True)
class Mark:
    """What the model never sees, and the translation holds exactly once."""

    kind: str
    pair: object = None  # The same for an OPEN and its CLOSE.
    is_positional: bool = False  # As %s is: it must keep its order among its like.
    stands_apart: bool = False  # As a URL must: whatever is joined to it becomes part of it.
    is_replacement: bool = False  # A glossary's.
    is_unreadable: bool = False  # Words that stay untranslated, since the vocabulary lacks their letters.
    if_translated: str | None = None  # Its source once the passage has changed, where that differs.
    covers: "tuple[Passage, int, int] | None" = (
        None  # The part of the unprotected passage that it stands for.
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Passage:
    text: str
    sources: list[str]  # For each character, how the document spells it: "&amp;" for "&".
    marks: dict[int, Mark]  # By position.
    escape: Escape

    def positions_of_marks(self, start: int, end: int) -> list[int]:
        return [found.start() for found in ANY_MARK.finditer(self.text, start, end)] if self.marks else []

    def partners(self, start: int, end: int) -> dict[int, int]:
        """For each end of a pair that is whole within this range, the position of its other end."""
        opened: dict[object, int] = {}
        found: dict[int, int] = {}
        for position in self.positions_of_marks(start, end):
            pair = self.marks[position].pair
            if pair is not None and (first := opened.setdefault(pair, position)) != position:
                found |= {first: position, position: first}
        return found

    def source(self, start: int, end: int) -> str:
        return "".join(self.sources[start:end])


class Attribute(Passage):
    """The value of one, such as alt. Its source is in its tag already, so it comes last in a document."""


Document = list[Passage | str]
