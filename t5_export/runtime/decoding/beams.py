"""A step of every beam search in a batch, scored as Mesh-TF or transformers does.

The graph has its twin, and so has the compiled back end, which gives the same to the bit.
"""

import math
from typing import Any

import numpy as np

from ..backends.seam import Choices
from .slots import SCORED, Slots


class Beams:
    def __init__(self, is_stop: np.ndarray, is_mesh: bool) -> None:
        self._is_stop, self._is_mesh = is_stop, is_mesh
        self._stops = int(is_stop.sum())

    def advance(self, slots: Slots, choices: Choices, given: np.ndarray | None) -> np.ndarray:
        """Takes the searching rows' candidates. Marks the rows of the searches that are over."""
        scores = choices.scores
        if given is not None:  # A token that is given adds nothing to its beam's score.
            scores = np.where(given[:, None] & (scores > -np.inf), np.float32(0), scores)
        sizes = set(slots.beams.tolist())
        over = np.zeros(slots.count, bool)
        for beams in sizes - {1}:
            # A slice takes a fraction of an index's time, which a lone search would notice.
            rows: Any = slice(None) if len(sizes) == 1 else np.flatnonzero(slots.beams == beams)
            width = slots.candidates[rows][0]
            over[rows] = self._advance(
                slots, rows, beams, *(x[rows, :width] for x in (choices.ids, choices.scores, scores))
            ).repeat(beams)
        return over

    def _advance(
        self, slots: Slots, rows: Any, beams: int, ids: np.ndarray, log_probs: np.ndarray, scores: np.ndarray
    ) -> np.ndarray:
        """The candidates are [rows, width]. What is made of them has a line for each search."""
        firsts, width = np.arange(slots.count)[rows][::beams], ids.shape[1]
        count, length = len(firsts), slots.length[firsts] + 1
        at_limit = length >= slots.limit[firsts]

        # Enough of the best that a full set of beams goes on, even if every beam ends here.
        totals = np.add(scores, slots.total[rows, None], dtype=np.float32).reshape(count, -1)
        best = (-totals).argsort(axis=1, kind="stable")[:, : (1 + self._stops) * beams]
        parents = firsts[:, None] + best // width
        best += np.arange(0, totals.size, beams * width)[:, None]
        totals, tokens, log_probs = totals.take(best), ids.take(best), log_probs.take(best)
        stops = self._is_stop.take(tokens, mode="clip")

        going: Any = slice(None), slice(beams)
        if np.count_nonzero(stops) or np.count_nonzero(at_limit):
            ends = self._ending(slots, firsts, stops, at_limit, beams) & (totals > -np.inf)
            if len(some := np.flatnonzero(ends.any(axis=1))):
                found = (parents, tokens, log_probs, np.where(ends, totals, -np.inf))
                self._finish(slots, firsts[some, None] + np.arange(beams), *(x[some] for x in found))
            going = np.arange(count)[:, None], stops.argsort(axis=1, kind="stable")[:, :beams]
            totals[stops] = -np.inf
        self._continue(slots, rows, *(column[going].ravel() for column in (parents, tokens, log_probs)))
        slots.total[rows] = totals[going].ravel()
        return at_limit | self._is_done(slots, firsts)

    def _ending(
        self, slots: Slots, firsts: np.ndarray, stops: np.ndarray, at_limit: np.ndarray, beams: int
    ) -> np.ndarray:
        if not self._is_mesh:
            return (stops | at_limit[:, None]) & (np.arange(stops.shape[1]) < beams)
        return stops | (at_limit & ~stops.any(axis=1) & (slots.ended_length[firsts] == 0))[:, None]

    def _finish(
        self,
        slots: Slots,
        rows: np.ndarray,
        parents: np.ndarray,
        tokens: np.ndarray,
        log_probs: np.ndarray,
        totals: np.ndarray,
    ) -> None:
        """Keeps the best of each search's outputs, old before new. `rows` is [searches, beams]."""
        firsts, beams, searches = rows[:, 0], rows.shape[1], np.arange(len(rows))[:, None]
        length = slots.length[firsts] + 1
        finals = totals / self._penalty(length, slots.length_penalty[firsts])[:, None]
        scores = np.concatenate([slots.ended_score[rows], finals], axis=1)
        order = (-scores).argsort(axis=1, kind="stable")[:, :beams]
        sources, is_new = np.concatenate([rows, parents], axis=1)[searches, order], order >= beams
        slots.ended_score[rows] = scores = scores[searches, order]
        slots.ended_length[rows] = lengths = np.where(is_new, length[:, None], slots.ended_length[sources])

        lines, sources, width = slots.line[rows], slots.line[sources], length.max() + 1
        new = is_new.nonzero()[0], order[is_new] - beams
        tables = [(slots.ended_ids, slots.ids, tokens), (slots.ended_log_probs, slots.log_probs, log_probs)]
        for ended, going, latest in tables if slots.needs & SCORED else tables[:1]:
            ended[lines, :width] = np.where(is_new[..., None], going[sources, :width], ended[sources, :width])
            ended[lines[is_new], lengths[is_new]] = latest[new]

        counts = (lengths > 0).sum(axis=1)
        is_enough = (slots.early_stopping[firsts] == 1) & (not self._is_mesh)
        bars = np.where(is_enough, np.inf, scores[searches[:, 0], counts - 1])
        slots.bar[firsts] = np.where(counts >= slots.enough[firsts], bars, np.nan)

    def _continue(
        self, slots: Slots, rows: Any, parents: np.ndarray, tokens: np.ndarray, log_probs: np.ndarray
    ) -> None:
        slots.length[rows] += 1
        slots.parent[rows], slots.token[rows] = slots.slot[parents], tokens
        lines, sources, lengths = slots.line[rows], slots.line[parents], slots.length[rows]
        width = lengths.max()
        tables = [(slots.ids, tokens), (slots.log_probs, log_probs)]
        for table, latest in tables if slots.needs & SCORED else tables[:1]:
            table[lines, :width] = table[sources, :width]
            table[lines, lengths] = latest

    def _is_done(self, slots: Slots, firsts: np.ndarray) -> np.ndarray:
        best, bar = slots.total[firsts], slots.bar[firsts]
        if not np.count_nonzero(~np.isnan(bar)):
            return best == -np.inf
        exponent = slots.length_penalty[firsts]
        if self._is_mesh:
            return (best == -np.inf) | (bar > best / self._penalty(slots.limit[firsts], exponent))
        may_grow = (slots.early_stopping[firsts] == 2) & (exponent > 0)
        reach = np.where(may_grow, slots.limit[firsts], slots.length[firsts])
        return (best == -np.inf) | (bar >= best / self._penalty(reach, exponent))

    def _penalty(self, length: np.ndarray, exponent: np.ndarray) -> np.ndarray:
        """NumPy's own power may differ from the C library's in the last bit."""
        base = (5 + length) / 6 if self._is_mesh else length
        return np.array(list(map(math.pow, base.tolist(), exponent.tolist())))
