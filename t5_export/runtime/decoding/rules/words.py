"""Keeps texts out of an output: a token is banned if it would write the last byte of one."""

import bisect
import collections
import functools
import re
import threading
from collections.abc import Mapping, Sequence

import numpy as np

from .grammars import check
from .spelling import Spelling


class BannedWords:
    """A token completes a word by holding all of it, or by starting with its rest after the output's end.

    No rest is longer than a token, so a word adds a few entries to look up, however long it is.
    """

    def __init__(self, spelling: Spelling, words: Sequence[str], stop: threading.Event | None) -> None:
        self.words = words
        order, tokens, joined, starts = spelling.index
        longest_token = int(np.diff(starts).max()) - 1
        is_allowed = np.ones(len(tokens), bool)
        # From a word's head to the tokens that start with its rest, as ranges of `order`.
        self._completing: dict[bytes, set[tuple[int, int]]] = collections.defaultdict(set)
        for word in {word.encode() for word in words}:
            check(stop)
            if len(word) <= longest_token and (first := joined.find(word)) >= 0:
                places = [found.start() for found in re.compile(re.escape(word)).finditer(joined, first)]
                is_allowed[starts.searchsorted(places, "right") - 1] = False
            for cut in range(max(len(word) - longest_token, 1), len(word)):
                first = bisect.bisect_left(tokens, rest := word[cut:])
                if first < len(tokens) and tokens[first].startswith(rest):
                    last = bisect.bisect_left(tokens, rest + b"\xff\xff", first)
                    self._completing[word[:cut]].add((first, last))
        self._lengths = sorted(set(map(len, self._completing)))
        # Not of a method, whose cycle would keep all this in memory after its request.
        self._mask = functools.lru_cache(128)(
            functools.partial(_mask, spelling, is_allowed, self._completing)
        )

    def mask(self, written: bytes) -> np.ndarray:
        """The ids that may follow an output's text."""
        ends = (written[-length:] for length in self._lengths[: bisect.bisect(self._lengths, len(written))])
        return self._mask(tuple(end for end in ends if end in self._completing))


def _mask(
    spelling: Spelling,
    is_allowed: np.ndarray,
    completing: Mapping[bytes, set[tuple[int, int]]],
    heads: tuple[bytes, ...],
) -> np.ndarray:
    is_allowed, order = is_allowed.copy(), spelling.index[0]
    for first, last in set().union(*(completing[head] for head in heads)):
        is_allowed[order[first:last]] = False
    return spelling.mask(is_allowed)
