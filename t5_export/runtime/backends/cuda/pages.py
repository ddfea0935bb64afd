"""Which pages of the cache hold what. This is the host's record: it never touches the device.

A *line* lists the pages of one sequence: an input's memory, whose handle is its line, or a slot's past.
Lines share pages. A row that would write into a shared page gets a copy of it first.
"""

from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..seam import PAGE, CacheFull, Ragged, Rows

_EMPTY = 0  # The line of every slot that has not been used.


class PagePlan(NamedTuple):
    """The pages that a call's rows will have. Nothing has changed until it is committed."""

    steps: int  # As many as there is room for.
    pasts: Ragged
    copies: np.ndarray  # [copies, 2]: from which page to which. No page is both.
    users: np.ndarray


def pages_for(tokens: Any) -> Any:
    return -(-tokens // PAGE)


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Of sequences that lie end to end, and at last the end of them all."""
    return np.concatenate([[0], np.cumsum(lengths)])


def places_in(lengths: np.ndarray) -> np.ndarray:
    """Each item's place in its own sequence."""
    starts = starts_of(lengths)
    return np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)


class Pages:
    def __init__(self, count: int) -> None:
        self._users = np.zeros(count, np.int32)  # How many lines have each page.
        self.lengths = np.zeros(1, np.int32)  # By line, in tokens.
        self._sizes = np.zeros(1, np.int32)  # By line, in pages. During a call, more than its length needs.
        self._table = np.zeros((1, 1), np.int32)  # [line, page]
        self._slots = np.zeros((1, 1), np.int32)  # [handle, slot]: a line.
        self._is_input = np.zeros(1, bool)

    def check(self, handles: np.ndarray) -> None:
        is_known = (handles >= 0) & (handles < len(self._is_input))
        is_known[is_known] = self._is_input[handles[is_known]]
        if not is_known.all():
            raise ValueError(f"there is no input with the handle {handles[~is_known][0]}")

    def of(self, lines: np.ndarray) -> Ragged:
        sizes = self._sizes[lines]
        return Ragged(starts_of(sizes), self._table[np.repeat(lines, sizes), places_in(sizes)])

    def places(self, lines: np.ndarray) -> np.ndarray:
        """Where each of their tokens lies in the cache."""
        pages, within = np.divmod(places_in(self.lengths[lines]), PAGE)
        return self._table[np.repeat(lines, self.lengths[lines]), pages] * np.int64(PAGE) + within

    def add_inputs(self, lengths: np.ndarray) -> np.ndarray:
        starts, free = starts_of(pages_for(lengths)), np.flatnonzero(self._users == 0)
        _require(starts[-1], len(free))
        handles = self._unused_lines(len(lengths))
        self._write(handles, Ragged(starts, free[: starts[-1]]), lengths)
        self._users[free[: starts[-1]]], self._is_input[handles] = 1, True
        return handles

    def release(self, handles: np.ndarray) -> None:
        handles = np.unique(handles)
        slots = self._slots[handles]
        lines = np.concatenate([handles, slots[slots != _EMPTY]])
        self._slots[handles], self._is_input[handles] = _EMPTY, False
        self.cut(lines, np.zeros_like(lines))

    def plan(self, rows: Rows, steps: int) -> PagePlan:
        self._slots = _at_least(self._slots, 0, max(rows.slots.max(), rows.parents.max()) + 1)
        parents = self._slots[rows.handles, rows.parents]
        checks.pasts(rows.lengths, self.lengths[parents])
        columns, kept = np.arange(pages_for(rows.lengths.max() + steps)), pages_for(rows.lengths)
        self._table = _at_least(self._table, 0, len(columns))
        table, is_kept = self._table[parents, : len(columns)], columns < kept[:, None]
        users = self._users.copy()
        np.subtract.at(users, self.of(self._slots[rows.handles, rows.slots]).ids, 1)
        np.add.at(users, table[is_kept], 1)

        movers = np.flatnonzero(rows.lengths % PAGE)
        last, first, writers = np.unique(
            table[movers, kept[movers] - 1], return_index=True, return_counts=True
        )
        movers = np.delete(movers, first[writers == users[last]])  # If only writers have it, one may stay.
        moved = movers, kept[movers] - 1
        sources, is_kept[moved] = table[moved], False
        np.subtract.at(users, sources, 1)

        free = np.flatnonzero(users == 0)
        while steps > 1 and pages_for(rows.lengths + steps).sum() - is_kept.sum() > len(free):
            steps //= 2
        sizes = pages_for(rows.lengths + steps)
        is_used, needed = columns < sizes[:, None], sizes.sum() - is_kept.sum()
        _require(needed, len(free))
        table[is_used & ~is_kept], users[free[:needed]] = free[:needed], 1
        return PagePlan(
            steps, Ragged(starts_of(sizes), table[is_used]), np.stack([sources, table[moved]], 1), users
        )

    def commit(self, rows: Rows, plan: PagePlan) -> np.ndarray:
        """Returns the rows' lines, to be `cut` once it is known how far they got."""
        lines = self._slots[rows.handles, rows.slots]
        lines[lines == _EMPTY] = self._unused_lines(np.count_nonzero(lines == _EMPTY))
        self._write(lines, plan.pasts, rows.lengths)
        self._slots[rows.handles, rows.slots], self._users = lines, plan.users
        return lines

    def cut(self, lines: np.ndarray, lengths: np.ndarray) -> None:
        """Sets their lengths, and lets go of the pages beyond."""
        sizes, kept = self._sizes[lines], pages_for(lengths)
        spare = self.of(lines).ids[places_in(sizes) >= np.repeat(kept, sizes)]
        self.lengths[lines], self._sizes[lines] = lengths, kept
        np.subtract.at(self._users, spare, 1)

    def _write(self, lines: np.ndarray, pages: Ragged, lengths: np.ndarray) -> None:
        sizes = np.diff(pages.starts)
        self._table = _at_least(self._table, 0, sizes.max(initial=0))
        self._table[np.repeat(lines, sizes), places_in(sizes)] = pages.ids
        self.lengths[lines], self._sizes[lines] = lengths, sizes

    def _unused_lines(self, count: int) -> np.ndarray:
        """A line that is in use has a page."""
        wanted = 1 + np.count_nonzero(self._sizes) + count
        self.lengths, self._sizes, self._is_input, self._table, self._slots = (
            _at_least(array, wanted)
            for array in (self.lengths, self._sizes, self._is_input, self._table, self._slots)
        )
        return np.flatnonzero(self._sizes == 0)[1 : 1 + count].astype(np.int32)


def _require(needed: int, free: int) -> None:
    if needed > free:
        raise CacheFull(f"the GPU's cache can take {free * PAGE} more tokens, and not {needed * PAGE}")


def _at_least(array: np.ndarray, *sizes: int) -> np.ndarray:
    """Grown with zeros, if need be, to twice those sizes of its first axes."""
    extra = [
        (0, 2 * size - now if size > now else 0) for now, size in zip(array.shape, (*sizes, 0), strict=False)
    ]
    return np.pad(array, extra) if any(after for _, after in extra) else array
