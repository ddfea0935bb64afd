"""From ids to text: all at once, or as they are written."""

import re
from collections.abc import Sequence
from typing import Any

from .vocabulary import CLEAN_UP_RULES, RUN_END, BadBytes, Vocabulary, rewrite

_BAD_BYTE_MARK = "\ufffd"
_MAY_BE_CLEANED_UP = " 'nvr"  # All that CLEAN_UP_RULES match before their last character.
_SHORT_WINDOW = 8


class Joiner:
    def __init__(self, vocabulary: Vocabulary, pieces: Any, cleans_up_spaces: bool) -> None:
        self._vocabulary, self._cleans_up_spaces = vocabulary, cleans_up_spaces
        self._pieces = pieces if vocabulary.is_plain_sentencepiece else None
        self._surfaces = () if vocabulary.is_plain_sentencepiece else vocabulary.surface_table

    def whole(self, ids: Sequence[int]) -> str:
        return self._cleaned_up(self._text(ids, is_whole=True))

    def so_far(self, ids: Sequence[int]) -> str:
        text = self._text(ids, is_whole=False).rstrip(_BAD_BYTE_MARK)  # A character's other bytes may follow.
        if self._cleans_up_spaces:
            undecided = text.find(" ", len(text.rstrip(_MAY_BE_CLEANED_UP)))
            text = text if undecided < 0 else text[:undecided]
        return self._cleaned_up(text)

    def _cleaned_up(self, text: str) -> str:
        return rewrite(text, CLEAN_UP_RULES) if self._cleans_up_spaces else text

    def _text(self, ids: Sequence[int], is_whole: bool) -> str:
        vocabulary, size = self._vocabulary, self._vocabulary.size
        if self._pieces is not None:
            return self._pieces.decode([int(i) if 0 <= i < size else vocabulary.special.unknown for i in ids])
        raw = "".join([self._surfaces[i] for i in ids if 0 <= i < size]).encode(errors="surrogateescape")
        if not is_whole and vocabulary.bad_bytes is BadBytes.MARK_RUN:
            raw = raw.rpartition(RUN_END)[0]
        return rewrite(_as_text(raw, vocabulary.bad_bytes), vocabulary.output_rules)


class TextStream:
    """The text that each id adds to one output. All that `add` and `finish` return is exactly `decode`'s.

    It decodes only a window of the latest ids. How a piece reads depends on the text just before it, so
    the window always opens with some that has been sent already.
    """

    def __init__(self, joiner: Joiner) -> None:
        self._joiner = joiner
        self._window: list[int] = []
        self._sent = 0  # Characters of the window's text.
        self._flushed = 0  # Ids of the window after which nothing was held back.

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._joiner.so_far(self._window)
        new, self._sent = text[self._sent :], max(self._sent, len(text))
        if len(self._window) - self._flushed >= _SHORT_WINDOW and new.strip():
            self._move_on(text)
        return new

    def finish(self) -> str:
        """What was held back, such as a space that a comma would have taken away."""
        return self._joiner.whole(self._window)[self._sent :]

    def _move_on(self, text: str) -> None:
        if text != self._joiner.whole(self._window):
            return
        rest = self._window[self._flushed :]
        context = self._joiner.so_far(rest)
        if context.strip() and context == self._joiner.whole(rest):
            self._window, self._sent, self._flushed = rest, len(context), len(rest)


def _as_text(raw: bytes, bad_bytes: BadBytes) -> str:
    if bad_bytes is BadBytes.MARK_RUN:
        runs = [(run, run.decode(errors="replace")) for run in raw.split(RUN_END)]
        return "".join(text if text.encode() == run else _BAD_BYTE_MARK * len(run) for run, text in runs)
    if bad_bytes is BadBytes.MARK_EACH:
        return re.sub("[\udc80-\udcff]", _BAD_BYTE_MARK, raw.decode(errors="surrogateescape"))
    return raw.decode(errors="ignore" if bad_bytes is BadBytes.DROP else "replace")
