"""Which pages of the cache hold what. This is the host's record: it never touches the device.

A *line* lists the pages of one sequence: an input's memory, whose handle is its line, or a slot's past.
Lines share pages. A row that would write into a shared page gets a copy of it first.

The GPU idles while this runs, and NumPy's calls cost more than their work. So it makes few, prefers arrays'
methods to the functions that wrap them, and keeps to int64, in which nothing is converted.
"""

from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..seam import PAGE, CacheFull, Ragged, Rows

_EMPTY = 0  # The line of every slot that has not been used.


class PagePlan(NamedTuple):
    """The pages that a call's rows will have. Nothing has changed until it is committed."""

    steps: int  # As many as there is room for.
    lines: np.ndarray  # The rows' own, so far.
    sizes: np.ndarray  # In pages.
    pasts: np.ndarray  # [rows, page]. Those beyond a row's size mean nothing.
    copies: np.ndarray  # [copies, 2]: from which page to which. No page is both.
    users: np.ndarray


def pages_for(tokens: Any) -> Any:
    return (tokens + (PAGE - 1)) // PAGE


def largest(values: np.ndarray) -> int:
    return values.item(values.argmax()) if values.size else 0


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Of sequences that lie end to end, and at last the end of them all."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    starts[1:] = lengths
    return starts.cumsum()


def places_in(lengths: np.ndarray) -> np.ndarray:
    """Each item's place in its own sequence."""
    starts = starts_of(lengths)
    return np.arange(starts[-1]) - starts[:-1].repeat(lengths)


class Pages:
    def __init__(self, count: int) -> None:
        self._users = np.zeros(count, np.int64)  # How many lines have each page.
        self.lengths = np.zeros(1, np.int64)  # By line, in tokens.
        self._sizes = np.zeros(1, np.int64)  # By line, in pages. During a call, more than its length needs.
        self._table = np.zeros((1, 1), np.int64)  # [line, page]
        self._slots = np.zeros((1, 1), np.int64)  # [handle, slot]: a line.
        self._is_input = np.zeros(1, bool)

    def check(self, handles: np.ndarray) -> None:
        is_known = self._is_input.take(handles, mode="clip") & (handles < len(self._is_input))
        if np.count_nonzero(is_known) < len(handles):  # A negative one is clipped to _EMPTY.
            raise ValueError(f"there is no input with the handle {handles[~is_known][0]}")

    def of(self, lines: np.ndarray) -> Ragged:
        sizes = self._sizes[lines]
        starts = starts_of(sizes)
        offsets = (lines * np.int64(self._table.shape[1]) - starts[:-1]).repeat(sizes)
        return Ragged(starts, self._table.take(offsets + np.arange(len(offsets))))

    def places(self, lines: np.ndarray) -> np.ndarray:
        """Where each of their tokens lies in the cache."""
        pages, within = np.divmod(places_in(self.lengths[lines]), PAGE)
        return self._table[np.repeat(lines, self.lengths[lines]), pages] * PAGE + within

    def add_inputs(self, lengths: np.ndarray) -> np.ndarray:
        sizes = pages_for(lengths.astype(np.int64))
        pages = _first(sizes.sum(), np.flatnonzero(self._users == 0))
        handles = self._unused_lines(len(lengths))
        self._table = _at_least(self._table, 1, largest(sizes))
        self._table[handles.repeat(sizes), places_in(sizes)] = pages
        self.lengths[handles], self._sizes[handles] = lengths, sizes
        self._users[pages], self._is_input[handles] = 1, True
        return handles

    def release(self, handles: np.ndarray) -> None:
        handles = np.unique(handles)
        slots = self._slots[handles]
        lines = np.concatenate([handles, slots[slots != _EMPTY]])
        self._slots[handles], self._is_input[handles] = _EMPTY, False
        self.cut(lines, np.zeros_like(lines))

    def plan(self, rows: Rows, steps: int) -> PagePlan:
        self._slots = _at_least(self._slots, 1, max(largest(rows.slots), largest(rows.parents)) + 1)
        handles, lengths = rows.handles.astype(np.int64), rows.lengths.astype(np.int64)
        lines, parents = self._slots[handles, rows.slots], self._slots[handles, rows.parents]
        checks.pasts(lengths, self.lengths[parents])
        columns, kept = np.arange(pages_for(largest(lengths) + steps)), pages_for(lengths)
        self._table = _at_least(self._table, 1, len(columns))
        table, is_new = self._table[parents, : len(columns)], columns >= kept[:, None]
        users = self._users.copy()
        np.subtract.at(users, self.of(lines).ids, 1)
        np.add.at(users, table[~is_new], 1)

        movers = (lengths % PAGE).nonzero()[0]
        sources = table[movers, kept[movers] - 1]
        is_shared = users[sources] > 1
        movers, sources = movers[is_shared], sources[is_shared]
        if len(movers):
            np.subtract.at(users, sources, 1)
            # If only writers have a page, one of them may stay.
            stayers = np.empty_like(users)
            stayers[sources] = movers
            stays = (users[sources] == 0) & (stayers[sources] == movers)
            users[sources[stays]] = 1
            movers, sources = movers[~stays], sources[~stays]
            is_new[movers, kept[movers] - 1] = True

        free = (users == 0).nonzero()[0]
        while True:
            sizes = pages_for(lengths + steps)
            is_needed = is_new & (columns < sizes[:, None])
            if (needed := np.count_nonzero(is_needed)) <= len(free) or steps == 1:
                break
            steps //= 2
        table[is_needed] = taken = _first(needed, free)
        users[taken] = 1
        copies = np.array([sources, table[movers, kept[movers] - 1]]).T
        return PagePlan(steps, lines, sizes, table, copies, users)

    def commit(self, rows: Rows, plan: PagePlan) -> np.ndarray:
        """Returns the rows' lines, to be `cut` once it is known how far they got."""
        lines = plan.lines
        if unused := len(lines) - np.count_nonzero(lines):
            lines[lines == _EMPTY] = self._unused_lines(unused)
            self._slots[rows.handles, rows.slots] = lines
        self._table[lines, : plan.pasts.shape[1]] = plan.pasts
        self.lengths[lines], self._sizes[lines], self._users = rows.lengths, plan.sizes, plan.users
        return lines

    def cut(self, lines: np.ndarray, lengths: np.ndarray) -> None:
        """Sets their lengths, and lets go of the pages beyond."""
        kept = pages_for(lengths)
        spare = self._sizes[lines] - kept
        self.lengths[lines], self._sizes[lines] = lengths, kept
        if np.count_nonzero(spare):
            np.subtract.at(
                self._users, self._table[lines.repeat(spare), kept.repeat(spare) + places_in(spare)], 1
            )

    def _unused_lines(self, count: int) -> np.ndarray:
        """A line that is in use has a page."""
        wanted = 1 + np.count_nonzero(self._sizes) + count
        self.lengths, self._sizes, self._is_input, self._table, self._slots = (
            _at_least(array, 0, wanted)
            for array in (self.lengths, self._sizes, self._is_input, self._table, self._slots)
        )
        return np.flatnonzero(self._sizes == 0)[1 : 1 + count].astype(np.int32)


def _first(needed: int, free: np.ndarray) -> np.ndarray:
    if needed > len(free):
        raise CacheFull(f"the GPU's cache can take {len(free) * PAGE} more tokens, and not {needed * PAGE}")
    return free[:needed]


def _at_least(array: np.ndarray, axis: int, size: int) -> np.ndarray:
    """Grown with zeros, if need be, to twice that size."""
    if size <= array.shape[axis]:
        return array
    return np.pad(array, [(0, (2 * size - now) * (own == axis)) for own, now in enumerate(array.shape)])
