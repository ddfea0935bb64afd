"""decoder.onnx takes rows of one age, so a call's rows are sorted into cohorts, which run in turn."""

import collections
import dataclasses
import itertools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import machine
from ...api.limits import MAX_LENGTH
from ...description import Description
from ...description.architecture import Feature
from .. import checks, select
from ..seam import PAGE, Backend, CacheFull, Choices, Forced, Rows
from .graphs import Cache, Graphs

_SHARE_OF_BUDGET = 1 / 2  # A step holds about two more copies of its own rows' caches.
_FORCED_AT_ONCE = 128  # Bounds the logits in memory.
# A cohort goes on for this long after a row has stopped. The rows that take the free places then start
# together, and form one cohort rather than several.
_STEPS_AFTER_A_STOP = 16


class _Past(NamedTuple):
    length: int
    cache: Cache  # A layer with a window has only the last tokens.


@dataclasses.dataclass
class _Input:
    length: int
    memory: Cache  # In whole pages: sums over the same blocks round alike in any batch.
    pasts: dict[int, _Past] = dataclasses.field(default_factory=dict)  # By slot. Never changed in place.

    def held(self, slot: int) -> int:
        return self.pasts[slot].length if slot in self.pasts else 0

    def past(self, slot: int, length: int) -> Cache:
        if not length:
            return [part[:, :, :0] for part in self.memory]
        forgotten = self.held(slot) - length
        return [part[:, :, : max(part.shape[2] - forgotten, 0)] for part in self.pasts[slot].cache]


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    features = frozenset(Feature)  # They are in the graphs.
    batch_rows = 32

    def __init__(
        self,
        description: Description,
        threads: int | None = None,
        providers: Sequence[Any] | None = None,
        capacity: int | None = None,
    ) -> None:
        self._architecture = architecture = description.architecture
        self._graphs = Graphs(description, threads or machine.usable_cores(), providers)
        layers = architecture.decoder.layers
        # How far back each part of a cache is read.
        self._reaches = np.repeat([layer.window[0] if layer.window else MAX_LENGTH for layer in layers], 2)
        token_bytes = 4 * max(architecture.cached_floats, 1)
        budget = machine.cache_budget(os.path.getsize(description.weights.path))
        affordable = min(budget * _SHARE_OF_BUDGET / token_bytes, 2**30)
        self.capacity = int(capacity or affordable) // PAGE * PAGE
        self.token_bytes = int(token_bytes / _SHARE_OF_BUDGET)
        self._inputs: dict[int, _Input] = {}
        self._handles = (number % 2**31 for number in itertools.count())
        self._cached = 0

    def encode(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        checks.has_decoder(self._architecture)
        checks.sequences(self._architecture, "encoder", ids, lengths)
        needed = int(_in_pages(lengths).sum())
        self._require(needed)
        inputs = [
            _Input(len(own), _joined([self._graphs.memory(own)], _in_pages(len(own))))
            for own in _split(ids, lengths)
        ]
        handles = list(itertools.islice((h for h in self._handles if h not in self._inputs), len(inputs)))
        self._inputs.update(zip(handles, inputs, strict=True))
        self._cached += needed
        return np.array(handles, np.int32)

    def states(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        checks.sequences(self._architecture, "encoder", ids, lengths)
        nothing = np.empty((0, self._architecture.encoder.d_model), np.float32)
        return np.concatenate([nothing, *map(self._graphs.states, _split(ids, lengths))])

    def advance(self, rows: Rows, steps: int, interrupt: np.ndarray | None = None) -> Choices:
        checks.step(self._architecture, rows, steps)
        inputs = self._known(rows.handles)
        checks.pasts(rows.lengths, np.array(list(map(_Input.held, inputs, rows.parents))))
        before = int(_in_pages(np.array(list(map(_Input.held, inputs, rows.slots)))).sum())
        self._require(int(_in_pages(rows.lengths + 1).sum()) - before)
        steps = 1 if rows.candidates.any() else steps
        while self._cached + _in_pages(rows.lengths.astype(np.int64) + steps).sum() - before > self.capacity:
            steps //= 2
        width = max(steps, min(int(rows.candidates.max(initial=0)), self._architecture.vocab_size))
        shape = (len(inputs), width)
        found = Choices(np.zeros(shape, np.int32), np.zeros(shape, np.float32), np.zeros(shape[0], np.int32))
        pasts: dict[int, _Past] = {}
        for cohort in _cohorts(rows):
            pasts.update(self._run(rows, cohort, inputs, steps, interrupt, found))
        for row, past in pasts.items():  # Only now, since a later cohort's parent may be an earlier row.
            inputs[row].pasts[int(rows.slots[row])] = past
        self._cached += sum(_in_pages(past.length) for past in pasts.values()) - before
        return found

    def force(self, handles: np.ndarray, start: int, targets: np.ndarray, lengths: np.ndarray) -> Forced:
        checks.targets(self._architecture, handles, start, targets, lengths)
        parts = [Forced(np.empty(0, np.float32), np.empty(0, np.int32))]
        for own, target in zip(self._known(handles), _split(targets, lengths), strict=True):
            fed, past = np.append(start, target[:-1]), own.past(0, 0)
            for first in range(0, len(target), _FORCED_AT_ONCE):
                part = slice(first, first + _FORCED_AT_ONCE)
                past = _last(past, self._reaches)
                logits, past = self._graphs.decode(fed[None, part], _mask([own]), own.memory, past, first)
                parts.append(select.score(logits, target[part]))
        return Forced(*map(np.concatenate, zip(*parts, strict=True)))

    def release(self, handles: np.ndarray) -> None:
        handles = np.unique(handles)
        for handle, own in zip(handles.tolist(), self._known(handles), strict=True):
            self._cached -= sum(map(_in_pages, [own.length, *map(own.held, own.pasts)]))
            del self._inputs[handle]

    def close(self) -> None:
        self._inputs.clear()
        vars(self).pop("_graphs", None)

    def _run(
        self,
        rows: Rows,
        cohort: list[list[int]],
        inputs: list[_Input],
        steps: int,
        interrupt: np.ndarray | None,
        found: Choices,
    ) -> dict[int, _Past]:
        """Fills in the cohort's lines of `found`, and returns its rows' new pasts."""
        members, owners = np.array(cohort).ravel(), [inputs[own[0]] for own in cohort]
        age, tokens, mask = int(rows.lengths[members[0]]), rows.tokens[members], _mask(owners)
        memory = _joined([own.memory for own in owners], mask.shape[1])
        before = [inputs[row].past(rows.parents[row], age) for row in members]
        seen = np.minimum(self._reaches, age)
        if any(part.shape[2] < count for own in before for part, count in zip(own, seen, strict=True)):
            raise ValueError(f"a row's length is {age}, but its window has left that behind")
        past = _joined([_last(own, seen) for own in before], seen)
        if self._architecture.max_positions:
            steps = min(steps, self._architecture.max_positions - age)
        going = np.arange(len(members))  # The others keep their places in the graph, and are ignored.
        for step in range(steps):
            logits, past = self._graphs.decode(tokens[:, None], mask, memory, past, age + step)
            ids, scores, counts = select.select(logits[going], rows, step, members[going])
            lines = members[going], slice(step, step + ids.shape[1])
            found.ids[lines], found.scores[lines], tokens[going] = ids, scores, ids[:, 0]
            found.counts[members[going]] += counts
            has_ended = np.isin(ids[:, 0], rows.stops) | np.isnan(scores[:, 0])
            going = going[~has_ended]
            if has_ended.any():
                steps = min(steps, step + 1 + _STEPS_AFTER_A_STOP)
            if step + 1 == steps or not len(going) or (interrupt is not None and interrupt[0]):
                break
        pasts = {}
        for line, (row, own) in enumerate(zip(members.tolist(), before, strict=True)):
            fed = 1 if rows.candidates[row] else int(found.counts[row])
            new = [part[line : line + 1, :, at : at + fed] for part, at in zip(past, seen, strict=True)]
            kept = _last(own, self._reaches + PAGE)  # The next call may forget as much.
            pasts[row] = _Past(age + fed, [np.concatenate(pair, 2) for pair in zip(kept, new, strict=True)])
        return pasts

    def _known(self, handles: np.ndarray) -> list[_Input]:
        try:
            return [self._inputs[handle] for handle in handles.tolist()]
        except KeyError as error:
            raise ValueError(f"there is no input with the handle {error}") from None

    def _require(self, tokens: int) -> None:
        if tokens > (free := self.capacity - self._cached):
            raise CacheFull(f"the caches can take {free} more tokens, and not {tokens}")


def _cohorts(rows: Rows) -> list[list[list[int]]]:
    """Each has as many rows for every one of its inputs, as the graph wants, and they are of one age."""
    alike = collections.defaultdict(list)
    for row, key in enumerate(zip(rows.handles.tolist(), rows.lengths.tolist(), strict=True)):
        alike[key].append(row)
    cohorts = collections.defaultdict(list)
    for (_, age), members in alike.items():
        cohorts[age, len(members)].append(members)
    return list(cohorts.values())


def _joined(caches: list[Cache], tokens: int | np.ndarray) -> Cache:
    """One row each, padded with zeros to `tokens`, which may differ from part to part."""
    _, heads, _, head_size = caches[0][0].shape
    lengths = np.broadcast_to(tokens, len(caches[0])).tolist()
    if len(caches) == 1 and [part.shape[2] for part in caches[0]] == lengths:
        return caches[0]
    joined = [np.empty((len(caches), heads, length, head_size), np.float32) for length in lengths]
    for row, cache in enumerate(caches):
        for whole, part in zip(joined, cache, strict=True):
            whole[row, :, : part.shape[2]], whole[row, :, part.shape[2] :] = part[0], 0
    return joined


def _last(cache: Cache, counts: np.ndarray) -> Cache:
    return [part[:, :, max(part.shape[2] - count, 0) :] for part, count in zip(cache, counts, strict=True)]


def _mask(inputs: list[_Input]) -> np.ndarray:
    lengths = np.array([own.length for own in inputs])
    return np.arange(_in_pages(lengths.max())) < lengths[:, None]


def _in_pages(tokens: Any) -> Any:
    return -(-tokens // PAGE) * PAGE


def _split(ids: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    return np.split(ids, np.cumsum(lengths))[:-1]
