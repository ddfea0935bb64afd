"""Turns the lists that a test writes into the seam's arrays."""

import dataclasses
import itertools

import numpy as np

from t5_export.runtime.api.options import CUTS
from t5_export.runtime.backends.seam import NO_MASK, Edits, Ragged, Rows, Sampling
from tests.runtime.backends.models import START

SOON = 32  # Steps.


@dataclasses.dataclass(frozen=True)
class Row:
    handle: int
    token: int = START
    length: int = 0
    slot: int = 0
    parent: int | None = None  # By default its own slot.
    candidates: int = 0
    scored: int = 1
    biases: dict = dataclasses.field(default_factory=dict)
    penalized: tuple = ()
    penalty: float = 1.0
    allowed: tuple | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    uniforms: tuple = ()

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def after(self, written):
        """The row that goes on from those tokens."""
        count = len(written)
        return self.but(
            token=written[-1], length=self.length + count, parent=None, uniforms=self.uniforms[count:]
        )


def ints(values):
    return np.array(list(values), np.int32)


def packed(sequences):
    return ints(itertools.chain(*sequences)), ints(map(len, sequences))


def rows_of(rows, steps=1, stops=(), renormalizes=False, vocab_size=None):
    def column(name, dtype=np.int32):
        return np.array([getattr(row, name) for row in rows], dtype)

    edits = sampling = None
    if any(row.biases or row.penalized or row.allowed is not None for row in rows):
        edits = _edits(rows, vocab_size)
    if any(row.temperature for row in rows):
        uniforms = np.array([[*row.uniforms, *[0.5] * steps][:steps] for row in rows], np.float64)
        cuts = {name: column(name, np.float32) for name in CUTS}
        sampling = Sampling(column("temperature", np.float32), cuts, uniforms)
    parents = ints(row.slot if row.parent is None else row.parent for row in rows)
    arrays = map(column, ("length", "token", "candidates", "scored"))
    return Rows(
        column("handle"), column("slot"), parents, *arrays, ints(stops), renormalizes, edits, sampling
    )


def _edits(rows, vocab_size):
    def ragged(lists):
        ids, lengths = packed(lists)
        return Ragged(ints([0, *np.cumsum(lengths)]), ids)

    kinds = list(dict.fromkeys(row.allowed for row in rows if row.allowed is not None))
    masks = np.zeros((len(kinds), -(-vocab_size // 32)), np.uint32)
    for mask, allowed in zip(masks, kinds, strict=True):
        for token in allowed:
            mask[token // 32] |= np.uint32(1 << token % 32)
    return Edits(
        ragged([row.biases for row in rows]),
        np.array([bias for row in rows for bias in row.biases.values()], np.float32),
        ragged([row.penalized for row in rows]),
        np.array([row.penalty for row in rows], np.float32),
        ints(NO_MASK if row.allowed is None else kinds.index(row.allowed) for row in rows),
        masks,
    )


class Caller:
    """A back end, called with lists. Tests ask less of one that `is_slow`, as Triton's interpreter is."""

    def __init__(self, backend, architecture, is_slow):
        self.backend, self.vocab_size, self.is_slow = backend, architecture.vocab_size, is_slow
        self.handles = set()

    def encode(self, *inputs):
        handles = self.backend.encode(*packed(inputs))
        assert handles.dtype == np.int32 and len(self.handles | {*handles}) == len(self.handles) + len(inputs)
        self.handles.update(handles.tolist())
        return handles.tolist()

    def release(self, *handles):
        self.backend.release(ints(handles))
        self.handles.difference_update(handles)

    def states(self, *inputs):
        return self.backend.states(*packed(inputs))

    def force(self, handles, targets, start=START):
        return self.backend.force(ints(handles), start, *packed(targets))

    def advance(self, rows, steps=1, interrupt=None, **settings):
        """Each row's ids and scores."""
        found = self.backend.advance(
            rows_of(rows, steps, vocab_size=self.vocab_size, **settings), steps, interrupt
        )
        assert [part.dtype for part in found] == [np.int32, np.float32, np.int32]
        assert all(
            1 <= count <= (row.candidates or steps) for row, count in zip(rows, found.counts, strict=True)
        )
        return [
            (ids[:count].tolist(), scores[:count].copy()) for ids, scores, count in zip(*found, strict=True)
        ]

    def write(self, rows, count, stops=()):
        """Calls again and again, until each row has `count` tokens or has ended."""
        ids, scores, going = [[] for _ in rows], [[] for _ in rows], dict(enumerate(rows))
        while going:
            steps = count - max(len(ids[number]) for number in going)
            found = self.advance(list(going.values()), steps, stops=stops)
            for number, (new, new_scores) in zip(list(going), found, strict=True):
                ids[number] += new
                scores[number] += new_scores.tolist()
                going[number] = going[number].after(new)
                if len(ids[number]) == count or new[-1] in stops or np.isnan(new_scores[-1]):
                    del going[number]
        return [(own, np.array(own_scores, np.float32)) for own, own_scores in zip(ids, scores, strict=True)]
