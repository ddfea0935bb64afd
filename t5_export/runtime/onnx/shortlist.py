"""Finds the likeliest token from the step graph's estimates, by scoring only those that might be it."""

import abc
import math
from collections.abc import Mapping

import numpy as np

from .tasks import NotANumber

# Where the weight file keeps what goes with the estimates.
CHANNEL_FACTORS, ROUNDING_ERRORS = "shortlist.channel_factors", "shortlist.rounding_errors"
_ZERO_LEVEL = np.float32(128)
_WIDENING = 16


def candidate_count(vocab_size: int) -> int:
    return max(vocab_size // 160, 64)


class Shortlist(abc.ABC):
    @abc.abstractmethod
    def best(
        self, estimates: np.ndarray, scale: float, state: np.ndarray, levels: np.ndarray, likely: np.ndarray
    ) -> tuple[int, bool]:
        """The token, and whether the estimates can be relied on for this text.

        The `estimates` have yet to be multiplied by `scale`. `levels` is the decoder's `state` as it goes
        into an 8-bit product. `likely` are tokens that deserve a look whatever their estimates.
        """


class Proven(Shortlist):
    """For a float export. The estimates are an int8 product, whose error has a bound, so nothing is lost."""

    def __init__(self, arrays: Mapping[str, np.ndarray], head: str) -> None:
        self._table, self._factors = arrays[head], arrays[CHANNEL_FACTORS]
        self._lost, self._kept = arrays[ROUNDING_ERRORS]
        self._most_lost, self._most_kept = float(self._lost.max()), float(self._kept.max())

    def best(
        self, estimates: np.ndarray, scale: float, state: np.ndarray, levels: np.ndarray, likely: np.ndarray
    ) -> tuple[int, bool]:
        first = int(estimates.argmax())
        floor = float(self._table[first] @ state)
        if not math.isfinite(floor):
            raise NotANumber
        if not scale:
            return 0, True
        # By Cauchy and Schwarz, once for each factor that was rounded. The 1% is for float32's own rounding.
        balanced = state * self._factors
        residue = balanced - (levels - _ZERO_LEVEL) * np.float32(scale / 127)
        size, error = 1.01 * math.sqrt(balanced @ balanced), 1.01 * math.sqrt(residue @ residue)
        floor -= 1e-5 * abs(floor)
        near = np.flatnonzero(estimates >= (floor - size * self._most_lost - error * self._most_kept) / scale)
        near = near[estimates[near] * scale + size * self._lost[near] + error * self._kept[near] >= floor]
        if len(near) < 2:
            return first, True
        return int(near[(self._table[near] @ state).argmax()]), len(near) < len(estimates) // _WIDENING


class Estimated(Shortlist):
    """For a quantized export. The estimates have a low rank, so the best token can be missed.

    Candidates get the very integers that the whole projection would give them.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray], head: str) -> None:
        self._table, self._scales = arrays[f"{head}.int8"], arrays[f"{head}.scales"]
        self._count = candidate_count(len(self._table))

    def best(
        self, estimates: np.ndarray, scale: float, state: np.ndarray, levels: np.ndarray, likely: np.ndarray
    ) -> tuple[int, bool]:
        if not math.isfinite(scale):
            raise NotANumber
        centred = levels - _ZERO_LEVEL
        near = _largest(estimates, self._count)
        if len(likely) > self._count // 4:
            likely = likely[np.argpartition(-estimates[likely], self._count // 4)[: self._count // 4]]
        token = self._best_of(np.concatenate([near, likely]), centred)
        if np.count_nonzero(estimates[near] > estimates[token]) < len(near) // 2:
            return token, True
        # A winner from far down the list says that this text is unlike what the estimates were fitted to.
        return self._best_of(np.append(_largest(estimates, _WIDENING * self._count), token), centred), False

    def _best_of(self, tokens: np.ndarray, centred: np.ndarray) -> int:
        logits = np.einsum("ij,j->i", self._table.take(tokens, axis=0), centred) * self._scales[tokens]
        return int(tokens[logits.argmax()])


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """The places of about `count` of the largest values, ten times as fast as a partial sort finds them."""
    groups = min(4 * count, len(values))
    peaks = values[: len(values) // groups * groups].reshape(-1, groups).max(axis=0)
    rank = groups - min(count * 7 // 8, groups)  # Some groups have several.
    peaks.partition(rank)
    return np.flatnonzero(values >= peaks[rank])
