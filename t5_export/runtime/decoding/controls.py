"""The options and the model's own rules, as edits of a step's scores. They follow transformers.

The compiled back end has their twin.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..api.options import CUTS
from ..backends.seam import NO_MASK, Edits, Ragged, Sampling, TokenRules
from ..text.vocabulary import SpecialTokens
from . import randomness
from .encoding import end_to_end
from .slots import FORCED, MINIMUM, NGRAMS, NO_UNKNOWN, PENALTY, RULED, SOURCE_NGRAMS, Slots

_EDITED = FORCED | RULED | MINIMUM | NGRAMS | NO_UNKNOWN | PENALTY | SOURCE_NGRAMS
_FOLLOWS_TOKENS = RULED | NGRAMS | PENALTY | SOURCE_NGRAMS
_BAN = -np.inf

# Rows, an id for each, and what is added to their scores.
_Biases = tuple[np.ndarray, np.ndarray, np.ndarray | float]


class _Sequences(NamedTuple):
    """All of one length. A bias goes to the last id where an output ends in the others."""

    before: np.ndarray  # [sequences, length - 1]
    last: np.ndarray
    biases: np.ndarray


class LogitsProcessor:
    def __init__(
        self, special: SpecialTokens, sequence_bias: Sequence[tuple[Sequence[int], float]], vocabulary: int
    ) -> None:
        self._special, self._vocabulary, self._words = special, vocabulary, -(-vocabulary // 32)
        biased = sorted([*sequence_bias, *((ids, _BAN) for ids in special.banned)], key=lambda x: len(x[0]))
        # An id that the network lacks can never be written, and here it would fall into the next row.
        biased = [(ids, bias) for ids, bias in biased if max(ids) < vocabulary]
        self._banned_first = [token for token in special.banned_first if token < vocabulary]
        self._biased, self._sequences = biased, []
        for _, group in itertools.groupby(biased, key=lambda x: len(x[0])):
            sequences, biases = zip(*group, strict=True)
            ids = np.array(sequences, np.int32)
            self._sequences.append(_Sequences(ids[:, :-1], ids[:, -1], np.array(biases, np.float32)))
        self._follows_tokens = any(group.before.size for group in self._sequences)
        self._has_rules = bool(biased or special.forced_last or special.banned_first)
        # Some tokenizers have no unknown token, and name the end token in its place.
        self._unknown = [special.unknown] * (
            special.unknown < vocabulary and special.unknown not in special.stops
        )

    def token_rules(self, is_mesh: bool) -> TokenRules:
        """For a back end that makes the edits itself."""
        biased = sorted(self._biased, key=lambda x: x[0][-1])
        ids, lengths = end_to_end([ids for ids, _ in biased])
        return TokenRules(
            np.array(self._special.forced_last, np.int32),
            np.array(self._banned_first, np.int32),
            np.array(self._unknown, np.int32),
            Ragged(np.append(0, lengths.cumsum()).astype(np.int32), ids),
            np.array([bias for _, bias in biased], np.float32),
            is_mesh,
        )

    def steps(self, slots: Slots, most: int) -> int:
        """For how many steps this step's edits hold, and no row passes its limit."""
        needs = slots.needs
        if needs & _FOLLOWS_TOKENS or self._follows_tokens:
            return 1
        if needs & FORCED and (slots.length < slots.forced).any():
            return 1
        if self._banned_first and (slots.length == slots.opening).any():
            return 1
        if needs & MINIMUM:
            lacking = slots.minimum - slots.length
            most = int(lacking.min(where=lacking > 0, initial=most))
        return max(min(most, int((slots.limit - slots.length).min()) - bool(self._special.forced_last)), 1)

    def given(self, slots: Slots) -> np.ndarray | None:
        """The rows that have no choice at this step, if there are any."""
        if not (slots.needs & FORCED or self._special.forced_last):
            return None
        given = slots.length < slots.forced
        if self._special.forced_last:
            given |= slots.length + 1 == slots.limit
        return given if np.count_nonzero(given) else None

    def edits(self, slots: Slots, given: np.ndarray | None, ruled: dict[int, np.ndarray]) -> Edits | None:
        """`ruled` has a mask for some of the rows."""
        if not (slots.needs & _EDITED or self._has_rules):
            return None
        biases = [found for found in self._biases(slots) if len(found[0])]
        if not (biases or ruled or slots.needs & PENALTY) and given is None:
            return None
        return Edits(
            *self._added_up(biases, slots.count, given),
            self._seen(slots),
            slots.penalty.astype(np.float32),
            *self._masks(slots, given, ruled),
        )

    def _biases(self, slots: Slots) -> Iterator[_Biases]:
        for before, last, biases in self._sequences:
            size = before.shape[1]
            rows = np.flatnonzero(slots.length >= size)
            hits, which = (_latest(slots, rows, size)[:, None] == before).all(axis=2).nonzero()
            yield rows[hits], last[which], biases[which]
        if self._banned_first:
            yield _banned(slots.length == slots.opening, self._banned_first)
        if slots.needs & MINIMUM:
            yield _banned(slots.length < slots.minimum, self._special.stops)
        if slots.needs & NO_UNKNOWN:
            yield _banned(slots.wants & NO_UNKNOWN, self._unknown)
        for bit, sizes in ((NGRAMS, slots.ngram), (SOURCE_NGRAMS, slots.source_ngram)):
            for size in set(sizes.tolist()) - {0} if slots.needs & bit else ():
                rows = np.flatnonzero((sizes == size) & (slots.length + 2 >= size))
                texts = _written(slots, rows) if bit == NGRAMS else slots.sources[slots.line[rows]]
                hits, ids = _continuations(texts, _latest(slots, rows, size - 1))
                known = ids < self._vocabulary  # The input may have a larger vocabulary of its own.
                yield rows[hits[known]], ids[known], _BAN

    def _added_up(
        self, parts: list[_Biases], count: int, given: np.ndarray | None
    ) -> tuple[Ragged, np.ndarray]:
        if not parts:
            return _nothing(count), np.zeros(0, np.float32)
        rows, ids = (np.concatenate([part[column] for part in parts]) for column in (0, 1))
        biases = np.concatenate([np.full(len(part[0]), part[2], np.float32) for part in parts])
        if given is not None:
            free = ~given[rows]
            rows, ids, biases = rows[free], ids[free], biases[free]
        keys = rows * self._vocabulary + ids
        if (keys[1:] <= keys[:-1]).any():
            keys, places = np.unique(keys, return_inverse=True)
            biases = np.bincount(places, biases).astype(np.float32)
        return self._ragged(keys, count), biases

    def _seen(self, slots: Slots) -> Ragged:
        if not slots.needs & PENALTY:
            return _nothing(slots.count)
        rows = np.flatnonzero(slots.wants & PENALTY)
        written = _written(slots, rows)
        return self._ragged(
            np.unique((rows[:, None] * self._vocabulary + written)[written >= 0]), slots.count
        )

    def _ragged(self, keys: np.ndarray, count: int) -> Ragged:
        """Each key is a row times the vocabulary, plus an id. They are sorted."""
        starts = keys.searchsorted(np.arange(count + 1) * self._vocabulary)
        return Ragged(starts.astype(np.int32), (keys % self._vocabulary).astype(np.int32))

    def _masks(
        self, slots: Slots, given: np.ndarray | None, ruled: dict[int, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        mask_of, masks = np.full(slots.count, NO_MASK, np.int32), list(ruled.values())
        mask_of[list(ruled)] = range(len(ruled))
        if given is not None:
            rows, last = np.flatnonzero(given), self._special.forced_last
            tokens = slots.ids[slots.line[rows], slots.length[rows] + 1]
            if last:
                tokens[slots.length[rows] + 1 == slots.limit[rows]] = -1
            distinct, places = np.unique(tokens, return_inverse=True)
            mask_of[rows] = len(masks) + places
            masks += [mask_for(last if token < 0 else [token], self._words) for token in distinct.tolist()]
        return mask_of, np.array(masks, np.uint32).reshape(len(masks), self._words)


def mask_for(ids: Sequence[int], words: int) -> np.ndarray:
    mask = np.zeros(words, np.uint32)
    for token in ids:
        mask[token // 32] |= np.uint32(1 << token % 32)
    return mask


def sampling(slots: Slots, steps: int) -> Sampling:
    places = slots.length[:, None] + np.arange(steps, dtype=np.int64)
    return Sampling(
        slots.temperature.astype(np.float32),
        dict(zip(CUTS, slots.cuts.astype(np.float32), strict=True)),
        randomness.draw(slots.key.astype(np.int64)[:, None], places) / randomness.DRAW_RANGE,
    )


def _nothing(count: int) -> Ragged:
    return Ragged(np.zeros(count + 1, np.int32), np.zeros(0, np.int32))


def _banned(where: np.ndarray, ids: Sequence[int]) -> _Biases:
    rows = np.flatnonzero(where)
    return rows.repeat(len(ids)), np.resize(np.array(ids, np.int32), len(rows) * len(ids)), _BAN


def _written(slots: Slots, rows: np.ndarray) -> np.ndarray:
    """Each row's start token and output, and then -1."""
    lengths = slots.length[rows]
    width = int(lengths.max(initial=0)) + 1
    return np.where(np.arange(width) <= lengths[:, None], slots.ids[slots.line[rows], :width], -1)


def _latest(slots: Slots, rows: np.ndarray, count: int) -> np.ndarray:
    return slots.ids[slots.line[rows, None], slots.length[rows, None] + np.arange(1 - count, 1)]


def _continuations(texts: np.ndarray, latest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Wherever a row of `texts` holds its row of `latest`: the row's number, and the id that follows."""
    following = texts[:, latest.shape[1] :]
    matches = following >= 0
    for place in range(latest.shape[1]):
        matches &= texts[:, place : place + following.shape[1]] == latest[:, place, None]
    return matches.nonzero()[0], following[matches]
