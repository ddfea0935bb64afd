"""Beam search, scored as Mesh-TF or as transformers scores it. The native graph has its twin."""

from collections.abc import Sequence

import numpy as np

from ..options import NO_SCORE, Options, Policy
from ..tokenizer import EOS_ID, PAD_ID
from . import controls
from .engine import Decoder, Engine
from .search import Hypothesis

_BLOCK = 256


class Beams:
    """The search for one input."""

    def __init__(self, input_length: int, options: Options, policy: Policy) -> None:
        self._options, self._is_mesh = options, policy.beam_scoring == "mesh"
        self._limit = options.max_decode_length
        if self._is_mesh:
            own_limit = int(input_length * policy.decode_length_multiplier + policy.decode_length_constant)
            self._limit = min(self._limit, max(own_limit, options.min_decode_length + 1))
        self.alive = [Hypothesis([PAD_ID], NO_SCORE if beam else 0.0) for beam in range(options.beam_size)]
        self.finished: list[Hypothesis] = []
        self.is_done = False

    def advance(self, logits: np.ndarray) -> list[int]:
        """Takes [beams, vocabulary] logits, and returns the beam that each new beam continues."""
        beams, length = len(self.alive), len(self.alive[0].ids)
        offsets = np.array([beam.score for beam in self.alive], np.float32)
        if self._options.is_constrained:
            logits -= controls.log_sum_exp(logits)[:, None]
            for beam, row in zip(self.alive, logits, strict=True):
                controls.constrain(row, beam.ids, self._options)
        else:
            offsets -= controls.log_sum_exp(logits)
        if self._is_mesh:  # Mesh-TF lets each beam offer only its two likeliest tokens.
            logits = np.where(logits >= np.partition(logits, -2)[:, -2:-1], logits, np.float32(NO_SCORE))
        # Twice as many as beams, so that enough go on even if every beam ends here.
        choices = _best(logits, offsets, 2 * beams)
        grown = [
            (parent, Hypothesis([*self.alive[parent].ids, token], total)) for parent, token, total in choices
        ]
        at_limit = length >= self._limit
        if self._is_mesh:
            ended = [found for _, found in grown if found.ids[-1] == EOS_ID]
            if at_limit and not ended and not self.finished:
                ended = [found for _, found in grown]
        else:
            ended = [found for _, found in grown[:beams] if at_limit or found.ids[-1] == EOS_ID]
        self.finished += [
            Hypothesis(e.ids, e.score / self._length_penalty(length)) for e in ended if e.score > NO_SCORE / 2
        ]
        self.finished = sorted(self.finished, key=lambda found: -found.score)[:beams]
        going = [pair for pair in grown if pair[1].ids[-1] != EOS_ID][:beams]
        self.is_done = at_limit or self._is_settled(going[0][1].score, length)
        parents, self.alive = map(list, zip(*_seated(going), strict=True))
        return parents

    def _length_penalty(self, length: int) -> float:
        return ((5 + length) / 6 if self._is_mesh else length) ** self._options.length_penalty

    def _is_settled(self, best_alive: float, length: int) -> bool:
        options = self._options
        if len(self.finished) < (options.n_best if self._is_mesh else options.beam_size):
            return False
        worst = self.finished[-1].score
        if self._is_mesh:
            return worst > best_alive / self._length_penalty(self._limit)
        may_grow = options.early_stopping == 2 and options.length_penalty > 0
        return options.early_stopping == 1 or worst >= best_alive / self._length_penalty(
            self._limit if may_grow else length
        )


def _seated(going: list[tuple[int, Hypothesis]]) -> list[tuple[int, Hypothesis]]:
    """Puts a beam's first child in its parent's row, so that its cache need not move."""
    first_children = {pair[0]: pair for pair in reversed(going)}
    others = (pair for pair in going if first_children[pair[0]] is not pair)
    return [first_children.get(row) or next(others) for row in range(len(going))]


def _best(logits: np.ndarray, offsets: np.ndarray, count: int) -> list[tuple[int, int, float]]:
    """The row, column and value of the largest of `logits + offsets[:, None]`, best first.

    They lie in the `count` blocks with the largest peaks, which spares a partial sort of the whole.
    """
    size = logits.shape[1]
    peaks = np.maximum.reduceat(logits, np.arange(0, size, _BLOCK), axis=1) + offsets[:, None]
    rows, blocks = np.divmod(np.argsort(-peaks, axis=None, kind="stable")[:count], peaks.shape[1])
    columns = blocks[:, None] * _BLOCK + np.arange(_BLOCK)
    totals = logits[rows[:, None], np.minimum(columns, size - 1)] + offsets[rows, None]
    totals[columns >= size] = np.nan  # Sorts last, even after a banned token.
    flat = -totals.ravel()
    best = np.argpartition(flat, count - 1)[:count]
    best = best[np.argsort(flat[best], kind="stable")]
    return list(
        zip(
            rows[best // _BLOCK].tolist(), columns.ravel()[best].tolist(), (-flat[best]).tolist(), strict=True
        )
    )


def run(engine: Engine, memory: dict[str, np.ndarray], searches: Sequence[Beams]) -> None:
    """All searches have one beam_size."""
    beams, active = len(searches[0].alive), list(searches)
    decoder = Decoder(engine, memory, beams)
    while active:
        logits, scales = decoder.step(
            np.array([[beam.ids[-1]] for search in active for beam in search.alive])
        )
        logits *= scales
        by_input = logits.reshape(len(active), beams, -1)
        decoder.follow(
            np.array([n * beams + p for n, search in enumerate(active) for p in search.advance(by_input[n])])
        )
        if any(finished := [search.is_done for search in active]):
            active = [active[index] for index in decoder.drop(np.array(finished))]
