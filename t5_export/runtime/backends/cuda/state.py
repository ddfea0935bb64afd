"""A call's state on the GPU: one array of 32-bit words, with all that its steps need and have done.

A captured graph has its addresses fixed, so whatever varies is read from here. It has a header, a record for
each row, the rows' results and then lists. A field that ends in `_AT` or `_END` is a place in the state.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl

from ...api.options import CUTS
from ..seam import NO_MASK, Choices, Edits, Ragged, Rows, Sampling
from .pages import PagePlan, largest

# Kernels can read only globals that are `constexpr`.
HEADER, RECORD = tl.constexpr(8), tl.constexpr(24)
ENDED, WIDTH, RENORMALIZES, STOPS_AT, STOPS_END, COPIES_AT = map(tl.constexpr, range(6))
# A record's fields. The steps change the first four. A record of zeros is a row that does nothing.
IS_GOING, TOKEN, LENGTH, COUNT, MOST_STEPS, CANDIDATES = map(tl.constexpr, range(6))
PAST_AT, MEMORY_AT, MEMORY_LENGTH, RESULTS_AT = map(tl.constexpr, range(6, 10))  # WIDTH ids, then the scores.
BIASED_AT, BIASED_END, BIASES_AT, PENALIZED_AT, PENALIZED_END, MASK_AT = map(tl.constexpr, range(10, 16))
UNIFORMS_AT = tl.constexpr(16)
PENALTY, TEMPERATURE = map(tl.constexpr, range(17, 19))  # These and the cuts are float32.
CUT_FIELDS = {name: tl.constexpr(field) for field, name in enumerate(CUTS, 19)}
assert 19 + len(CUTS) <= RECORD.value

_COLDEST = 1e-30  # A GPU divides by a denormal number as by zero.


class Memories(NamedTuple):
    """For each row."""

    pages: Ragged
    lengths: np.ndarray


class StepState:
    """On the host. `size` is the rows of the step that will read it, padding included."""

    def __init__(
        self,
        rows: Rows,
        size: int,
        plan: PagePlan,
        memories: Memories,
        most_steps: np.ndarray,
        vocab_size: int,
    ) -> None:
        self.rows, self.size, self.copies = len(rows.handles), size, len(plan.copies)
        self.steps = largest(most_steps)
        candidates = np.minimum(rows.candidates, vocab_size)
        self._width = max(self.steps, largest(candidates))
        self._front = np.zeros(HEADER.value + size * RECORD.value, np.int32)
        self._fields = self._front[HEADER.value :].reshape(size, RECORD.value)[: self.rows].T
        self._parts, self._length = [self._front], len(self._front)
        self._set(RESULTS_AT, self._add_lines(np.zeros((self.rows, 2 * self._width), np.int32)))
        self.results_end = self._length
        self._front[WIDTH.value], self._front[RENORMALIZES.value] = self._width, rows.renormalizes
        self._front[STOPS_AT.value], self._front[STOPS_END.value] = self._add(rows.stops), self._length
        self._front[COPIES_AT.value] = self._add(plan.copies)
        self._set(IS_GOING, 1)
        self._set(TOKEN, rows.tokens)
        self._set(LENGTH, rows.lengths)
        self._set(MOST_STEPS, most_steps)
        self._set(CANDIDATES, candidates)
        self._set(PAST_AT, self._add_lines(plan.pasts))
        self._set(MEMORY_AT, self._add_lists(memories.pages)[:-1])
        self._set(MEMORY_LENGTH, memories.lengths)
        if rows.edits is not None:
            self._add_edits(rows.edits)
        if rows.sampling is not None:
            self._add_sampling(rows.sampling)
        self.words = np.concatenate(self._parts, dtype=np.int32)

    def choices(self, words: np.ndarray) -> Choices:
        """From the state's start, up to `results_end`, once the steps have run."""
        results = words[len(self._front) : self.results_end].reshape(self.rows, 2, self._width)
        counts = column(words, COUNT, self.rows)
        return Choices(results[:, 0].copy(), results[:, 1].copy().view(np.float32), counts.copy())

    def _add_edits(self, edits: Edits) -> None:
        for lists, at, end in (
            (edits.biased, BIASED_AT, BIASED_END),
            (edits.penalized, PENALIZED_AT, PENALIZED_END),
        ):
            starts = self._add_lists(lists)
            self._set(at, starts[:-1])
            self._set(end, starts[1:])
        self._set(BIASES_AT, self._add(_bits(edits.biases)) + edits.biased.starts[:-1])
        self._set(PENALTY, _bits(edits.penalties))
        if len(edits.masks):
            masks = self._add_lines(edits.masks.astype(np.uint32).view(np.int32))
            self._set(MASK_AT, np.where(edits.mask_of == NO_MASK, 0, masks[edits.mask_of]))

    def _add_sampling(self, sampling: Sampling) -> None:
        temperatures = np.where(sampling.temperatures > 0, np.maximum(sampling.temperatures, _COLDEST), 0)
        self._set(TEMPERATURE, _bits(temperatures))
        for name, field in CUT_FIELDS.items():
            self._set(field, _bits(sampling.cuts[name]))
        self._set(UNIFORMS_AT, self._add_lines(_bits(sampling.uniforms[:, : self.steps])))

    def _set(self, field: tl.constexpr, values: np.ndarray | int) -> None:
        self._fields[field.value] = values

    def _add(self, words: np.ndarray) -> int:
        self._parts.append(words.ravel())
        self._length += words.size
        return self._length - words.size

    def _add_lines(self, words: np.ndarray) -> np.ndarray:
        return np.arange(self._add(words), self._length, words.shape[1])

    def _add_lists(self, lists: Ragged) -> np.ndarray:
        return self._add(lists.ids) + lists.starts


def column(words: np.ndarray | torch.Tensor, field: tl.constexpr, rows: int) -> np.ndarray | torch.Tensor:
    """A view of one field of the first records."""
    return words[HEADER.value + field.value : HEADER.value + rows * RECORD.value : RECORD.value]


def _bits(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32).view(np.int32)
