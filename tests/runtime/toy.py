"""A back end whose logits are a hash of a row's input and past, so that any mix-up changes an answer.

It takes every liberty that the seam allows, and a test can act in the middle of its steps.
"""

import random
import threading
import zlib

import numpy as np

from t5_export.runtime.backends import checks, select
from t5_export.runtime.backends.seam import PAGE, Backend, CacheFull, Choices, Forced
from t5_export.runtime.model import OnnxT5

END = 1
STEP_SECONDS = 0.001


class Toy(Backend):
    name = "toy"
    end_bias = 2.5

    def __init__(self, description, batch_rows=8, capacity=2**20, lanes=1, is_fickle=False):
        self.architecture, self.batch_rows, self.capacity = description.architecture, batch_rows, capacity
        self._lanes, self._whims = lanes, random.Random(0) if is_fickle else None
        self._lock = threading.RLock()
        self.inputs, self._pasts, self._next_handle = {}, {}, 0
        self.calls, self.encoded, self.threads = [], [], set()
        self.steps = self.refusals = 0
        self.now = 0.0
        self.on_step = lambda: None
        self.spoiled = None  # An input of this length gives NaN.

    def lanes_for(self, rows):
        return self._lanes if rows >= 2 * self._lanes else 1

    def encode(self, ids, lengths):
        with self._lock:
            self._require(sum(map(_pages, lengths)))
            self.encoded.append(len(lengths))
            handles = range(self._next_handle, self._next_handle + len(lengths))
            self._next_handle = handles.stop
            for handle, own in zip(handles, _split(ids, lengths), strict=True):
                self.inputs[handle], self._pasts[handle] = own, {}
        return np.array(handles, np.int32)

    def states(self, ids, lengths):
        return np.sin(ids[:, None] * np.arange(self.architecture.encoder.d_model), dtype=np.float32)

    def advance(self, rows, steps, interrupt=None):
        checks.step(self.architecture, rows, steps)
        if self._whims:
            steps = self._whims.randint(1, steps)
        self.threads.add(threading.current_thread())
        count, places = len(rows.handles), list(zip(rows.handles.tolist(), rows.slots.tolist(), strict=True))
        pasts = [
            self._pasts[h].get(p, [])[:n]
            for h, p, n in zip(rows.handles, rows.parents, rows.lengths, strict=True)
        ]
        assert [len(past) for past in pasts] == rows.lengths.tolist()
        width = max(steps, rows.candidates.max())
        found = Choices(
            np.full((count, width), -7, np.int32),
            np.zeros((count, width), np.float32),
            np.zeros(count, np.int32),
        )
        tokens = rows.tokens.tolist()
        for step in range(steps):
            with self._lock:
                held = sum(_pages(len(self._pasts[handle].get(slot, ()))) for handle, slot in places)
                try:
                    self._require(sum(_pages(len(past) + 1) for past in pasts) - held)
                except CacheFull:
                    if step:
                        break
                    raise
                pasts = [[*past, token] for past, token in zip(pasts, tokens, strict=True)]
                for (handle, slot), past in zip(places, pasts, strict=True):
                    self._pasts[handle][slot] = past
                self.steps, self.now = self.steps + 1, self.now + STEP_SECONDS
            logits = np.array([self._logits(h, past) for (h, _), past in zip(places, pasts, strict=True)])
            ids, scores, counts = select.select(logits, rows, step)
            found.ids[:, step : step + ids.shape[1]], found.scores[:, step : step + ids.shape[1]] = (
                ids,
                scores,
            )
            found.counts[:] += counts
            tokens = ids[:, 0].tolist()
            self.on_step()
            if rows.candidates.any() or END in tokens or np.isnan(scores).any() or interrupt[0]:
                break
        self.calls.append(
            {
                "lengths": rows.lengths.tolist(),
                "candidates": rows.candidates.tolist(),
                "scored": rows.scored.any(),
            }
        )
        return found

    def force(self, handles, start, targets, lengths):
        parts = [
            select.score(
                np.array([self._logits(h, [start, *ids[:n]]) for n in range(len(ids))]), np.array(ids)
            )
            for h, ids in zip(handles.tolist(), _split(targets, lengths), strict=True)
        ]
        return Forced(*map(np.concatenate, zip(*parts, strict=True)))

    def release(self, handles):
        with self._lock:
            for handle in handles.tolist():
                del self.inputs[handle], self._pasts[handle]

    def _logits(self, handle, past):
        seed = zlib.crc32(repr((self.inputs[handle], past)).encode())
        logits = np.random.default_rng(seed).normal(0, 2, self.architecture.vocab_size).astype(np.float32)
        logits[END] += self.end_bias
        return logits * np.nan if len(self.inputs[handle]) == self.spoiled else logits

    def cached(self):
        with self._lock:
            held = [*self.inputs.values(), *(past for own in self._pasts.values() for past in own.values())]
        return sum(_pages(len(ids)) for ids in held)

    def _require(self, tokens):
        if self.cached() + tokens > self.capacity:
            self.refusals += 1
            raise CacheFull


def toy_model(export, clock=None, **settings):
    """The model, and its back end, whose steps are its clock."""

    class OverToy(OnnxT5):
        def _open_backend(self):
            self.toy = Toy(self._description, **settings)
            return self.toy

        def _clock(self):
            return clock() if clock else self.toy.now

    model = OverToy(export)
    return model, model.toy


def _pages(tokens):
    return -(-tokens // PAGE) * PAGE


def _split(ids, lengths):
    return [part.tolist() for part in np.split(ids, np.cumsum(lengths))[:-1]]
