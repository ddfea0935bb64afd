"""Random legal calls, made to the compiled back end with little room and to onnxruntime's with plenty."""

import collections

import numpy as np
import pytest

from t5_export.runtime.api.calls import Placement
from t5_export.runtime.backends import open_backend
from t5_export.runtime.backends.seam import PAGE, CacheFull
from tests.runtime.backends import models
from tests.runtime.backends.calls import Caller, Row

SLOTS, PAGES, LONGEST = 12, 24, 3 * PAGE + 2


class Pair:
    """Handles are the tested back end's. In each slot, both hold the same first `held` tokens."""

    def __init__(self, tested, oracle, seed):
        self.tested, self.oracle, self.random = tested, oracle, np.random.default_rng(seed)
        self.twins, self.inputs, self.held, self.seen = {}, {}, {}, collections.Counter()

    def call(self):
        kinds, odds = [self.encode, self.release, self.force, self.advance], [0.06, 0.04, 0.05, 0.85]
        try:
            (self.random.choice(kinds, p=odds) if self.twins else self.encode)()
        except CacheFull:  # The oracle is called second, so whatever this changed will show as a difference.
            self.seen["refusals"] += 1
            if self.happens(0.4):
                self.release()

    def encode(self):
        inputs = [self.ids(self.length(1, 2 * PAGE + 1)) for _ in range(self.number(1, 2))]
        handles = self.tested.encode(*inputs)
        self.twins.update(zip(handles, self.oracle.encode(*inputs), strict=True))
        self.inputs.update(zip(handles, inputs, strict=True))
        self.held.update({handle: [0] * SLOTS for handle in handles})

    def release(self):
        handle = self.pick(list(self.twins))
        self.tested.release(handle)
        self.oracle.release(self.twins.pop(handle))

    def force(self):
        handles = [self.pick(list(self.twins)) for _ in range(self.number(1, 3))]
        targets = [self.ids(self.length(1, 2 * PAGE + 1)) for _ in handles]
        found = self.tested.force(handles, targets)
        expected = self.oracle.force([self.twins[handle] for handle in handles], targets)
        np.testing.assert_allclose(found.log_probs, expected.log_probs, atol=1e-4)

    def advance(self):
        searches, steps = self.happens(0.25), self.pick([1, 2, 7, PAGE + 2])
        rows = [
            self.row(handle, slot, searches, steps)
            for handle in self.some(list(self.twins), self.pick([1, 1, 3]))
            for slot in self.slots(handle)
        ]
        settings = {"stops": self.ids(self.number(0, 4)), "renormalizes": self.happens(0.5)}
        found = self.tested.advance(rows, steps, **settings)
        twins = [row.but(handle=self.twins[row.handle]) for row in rows]
        expected = self.oracle.advance(twins, steps, **settings)
        for row, (ids, scores), (right_ids, right_scores) in zip(rows, found, expected, strict=True):
            # Back ends may differ in how far they get, and in a near tie.
            both = min(len(ids), len(right_ids))
            same = next((place for place in range(both) if ids[place] != right_ids[place]), both)
            self.seen.update(tokens=same, ties=int(same < both))
            if row.scored or row.candidates:
                np.testing.assert_allclose(scores[:same], right_scores[:same], atol=1e-4, err_msg=str(row))
            self.held[row.handle][row.slot] = row.length + (1 if row.candidates else min(same + 1, both))

    def slots(self, handle):
        """Mostly few, since in a large call one row's spare page hides another's missing one."""
        slots = self.some(range(SLOTS), self.pick([1, 1, 4]))
        longest = int(np.argmax(self.held[handle]))
        return self.random.permutation(sorted({*slots, longest})).tolist() if self.happens(0.7) else slots

    def row(self, handle, slot, searches, steps):
        held = self.held[handle]
        parent = self.pick([slot, self.number(0, SLOTS - 1), *[int(np.argmax(held))] * 2])
        most = min(held[parent], LONGEST)
        length = most if self.happens(0.5) else self.length(0, most)
        row = Row(handle, *self.ids(1), length, slot, parent, scored=int(self.happens(0.8)))
        if searches and self.happens(0.7):
            return row.but(candidates=self.number(1, 5), biases=dict.fromkeys(self.ids(2), -1.5))
        if self.happens(0.15):  # It writes tokens of its input, which lets a back end guess ahead.
            return row.but(allowed=tuple(self.inputs[handle][:2]))
        if self.happens(0.15):
            return row.but(penalized=tuple(set(self.ids(9))), penalty=1.3)
        if self.happens(0.15):
            return row.but(
                temperature=0.8, top_k=self.pick([0, 5]), uniforms=tuple(self.random.random(steps))
            )
        return row

    def length(self, least, most):
        """Half of them are at a page's edge, or next to it."""
        length = self.number(least, most)
        edge = round(length / PAGE) * PAGE + self.number(-1, 1)
        return edge if least <= edge <= most and self.happens(0.5) else length

    def ids(self, count):
        return self.random.integers(3, self.tested.vocab_size, count).tolist()

    def some(self, items, most):
        return self.random.permutation(items)[: self.number(1, most)].tolist()

    def pick(self, items):
        return items[self.random.integers(len(items))]

    def number(self, least, most):
        return int(self.random.integers(least, most + 1))

    def happens(self, odds):
        return bool(self.random.random() < odds)


@pytest.mark.parametrize(
    ("name", "seed", "calls"),
    [
        ("gated-float32", 0, 500),
        ("bart-float32", 1, 300),
        *(pytest.param("t5-float32", seed, 1000, marks=pytest.mark.thorough) for seed in range(2, 5)),
    ],
)
def test_the_compiled_back_end_answers_random_calls_as_the_other_does(name, seed, calls):
    description = models.export(name)
    tested, oracle = (
        Caller(
            open_backend(description, Placement(threads, backend=kind, cache_tokens=room)),
            description.architecture,
            False,
        )
        for kind, threads, room in (("compiled", 2, PAGES * PAGE), ("onnxruntime", 1, None))
    )
    pair = Pair(tested, oracle, seed)
    for _ in range(calls):
        pair.call()
    assert pair.seen["tokens"] > 2 * calls and pair.seen["refusals"] and pair.seen["ties"] <= 2, pair.seen
    tested.release(*tested.handles)
    tested.encode(*[[5] * PAGE] * PAGES)  # No page has been lost,
    with pytest.raises(CacheFull):  # or given back twice.
        tested.encode([5])
