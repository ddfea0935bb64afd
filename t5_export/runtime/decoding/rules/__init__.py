"""Rules for the text of an output: `banned_words`, `regex` and `json_schema`."""

import os
import threading
from collections.abc import Sequence

import numpy as np

from ...api.errors import OptionError
from ...api.options import Options
from ...text.vocabulary import Vocabulary
from .grammars import Grammars, Matcher
from .spelling import Spelling
from .words import BannedWords

_REMEMBERED = 4
_JOINED_BY_CLEAN_UP = frozenset(".?!,'")


class Rules:
    """Where one output stands under its rules."""

    def __init__(self, spelling: Spelling, words: BannedWords | None, matcher: Matcher | None) -> None:
        self.spelling, self._words, self._matcher = spelling, words, matcher
        self._written = b""  # Kept only under banned words.

    @property
    def spells_plainly(self) -> bool:
        """Whether the text must be exactly what the rules saw, with nothing tidied or dropped afterwards."""
        if self._matcher or self.spelling.drops_bytes:
            return True
        words = self._words.words if self._words else ()
        return self.spelling.cleans_up and any(not _JOINED_BY_CLEAN_UP.isdisjoint(word) for word in words)

    def text(self, ids: Sequence[int], usual: str) -> str:
        """`usual` is the tokenizer's text for the ids."""
        if self.spells_plainly or (self._words and any(word in usual for word in self._words.words)):
            return self.spelling.text(ids)
        return usual

    def allows(self, ids: Sequence[int]) -> bool:
        """Whether an output that got here may end after those ids."""
        return self._matcher is None or self._matcher.allows(ids)

    def mask(self) -> np.ndarray:
        """The ids that may come next, as a line of the seam's masks. Raises OptionError if none may."""
        if self._matcher is None:
            assert self._words
            return self._words.mask(self._written)
        mask = self._matcher.mask()
        if self._words and not (mask := mask & self._words.mask(self._written)).any():
            raise OptionError("the output can only go on with one of banned_words: loosen one of the rules")
        return mask

    def take(self, token: int) -> bool:
        """False if the token breaks a rule."""
        if self._words:
            if not int(self._words.mask(self._written)[token // 32]) >> token % 32 & 1:
                return False
            self._written += self.spelling.tokens[token]
        return self._matcher is None or self._matcher.take(token)

    def copy(self) -> "Rules":
        copy = Rules(self.spelling, self._words, self._matcher and self._matcher.copy())
        copy._written = self._written
        return copy


class RuleBook:
    """Compiles one model's rules, and remembers the latest."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._spelling = Spelling(vocabulary, size)
        self._lock = threading.Lock()
        self._words: dict[tuple[str, ...], BannedWords] = {}  # The oldest first.
        self._grammars: dict[int, Grammars] = {}  # By process: a fork must not use its parent's sockets.

    def rules(self, options: Options, stop: threading.Event | None = None) -> Rules:
        """At the start of an output. Only its copies may move on.

        It blocks while a new rule is compiled, and raises CancelledError soon after `stop` is set.
        """
        matcher = words = None
        if options.regex or options.json_schema:
            with self._lock:
                if (pid := os.getpid()) not in self._grammars:
                    self._grammars = {pid: Grammars(self._spelling)}
            matcher = self._grammars[pid].matcher(
                (options.regex, options.json_schema, options.banned_words), stop
            )
        if banned := options.banned_words:
            words = self._words.get(banned) or BannedWords(self._spelling, banned, stop)
            with self._lock:
                self._words.pop(banned, None)
                self._words[banned] = words
                if len(self._words) > _REMEMBERED:
                    del self._words[next(iter(self._words))]
        return Rules(self._spelling, words, matcher)
