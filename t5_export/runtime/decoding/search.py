"""The batch that writes. Greedy, sampled and beam rows share its steps.

A back end that `decodes` runs many steps of them by itself. For any other, and while a row has rules or wants
its top tokens, the edits and the beams' choices are made here.
"""

import time
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ..api.errors import NotANumber, RowError
from ..api.options import Policy
from ..backends.seam import FAILED, GOING, Backend, CacheFull, Choices, Edits, Rows, Until
from ..text.vocabulary import SpecialTokens
from . import controls
from .beams import Beams
from .encoding import EncodingBatch, end_to_end
from .slots import RULED, SAMPLES, SEARCHES, STREAMS, TOP, Slots
from .tasks import Search, Turn

_STREAM_SECONDS = 0.002  # How long a token may wait for its listener.
# Of a call's arrays. With many rows, one ends at nearly every step and the rest of them goes unused.
_MOST_ENTRIES, _MOST_RANDOM_NUMBERS, _MOST_STEPS = 8192, 1024, 256
# Rules may take this long at once, and this much more for each token, before their task gets a batch apart.
_RULE_SECONDS, _RULE_SECONDS_A_TOKEN = 0.05, 0.002
_RULE_SECONDS_A_STEP = 0.1  # Of all rows together. Past it the rest go apart too, and there they take turns.
NO_WAY_ON = "no output can keep the rules together with the other options: loosen one of them"


class SearchContext:
    """What all of a model's search batches share."""

    def __init__(
        self,
        backend: Backend,
        special: SpecialTokens,
        policy: Policy,
        vocabulary: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.backend, self.clock, self.vocabulary = backend, clock, vocabulary
        self.is_mesh, self.renormalizes = policy.beam_scoring == "mesh", special.renormalizes
        self.stops = np.array(sorted(set(special.stops)), np.int32)
        self.is_stop = np.zeros(vocabulary, bool)
        self.is_stop[self.stops] = True
        self.controls = controls.LogitsProcessor(special, policy.sequence_bias, vocabulary)
        self.token_rules = self.controls.token_rules(self.is_mesh)
        self.beams = Beams(self.is_stop, self.is_mesh)
        self.shifts_scores = bool(policy.sequence_bias) or special.renormalizes
        self.step_seconds = 0.002  # As last measured.


class SearchBatch(EncodingBatch[Search]):
    def __init__(self, context: SearchContext) -> None:
        super().__init__(context.backend)
        self._context = context
        self._slots = Slots(len(context.stops), context.vocabulary, context.is_mesh)
        self._unstarted: list[Search] = []

    def remove(self, tasks: Collection[Any]) -> None:
        super().remove(tasks)
        self._slots.remove(list(tasks))

    def _work(self, turn: Turn) -> None:
        slots = self._slots
        if self._arrivals and (encoded := self._encode()):
            slots.add(encoded, self._handles)
            self._unstarted += [task for task in encoded if task.first_token_time is None]
        # Only a stream is kept going while the rest of the batch is being encoded.
        if self._left or not slots.count or (self._arrivals and not slots.needs & STREAMS):
            return
        ruled = self._masks() if slots.needs & RULED else {}
        if self._left:
            slots.remove(self._left)
        if self._left or ruled is None:
            return
        if slots.needs & TOP:
            self._note_top_tokens()
        until = self._until(turn)
        if self._backend.decodes and not slots.needs & (RULED | TOP):
            self._settle(*self._decode(until))
        else:
            self._settle(*self._advance(until, ruled))

    def _note_top_tokens(self) -> None:
        """A step of their own with no edits, whose token the real step then takes back."""
        slots, context = self._slots, self._context
        rows = np.flatnonzero(slots.wants & TOP)
        tasks = [slots.tasks[line] for line in slots.line[rows].tolist()]
        counts = np.array([min(task.top_tokens, context.vocabulary) for task in tasks], np.int32)
        columns = (x[rows] for x in (slots.handle, slots.slot, slots.parent, slots.length, slots.token))
        found = self._backend.advance(Rows(*columns, counts, np.ones_like(counts), context.stops), 1)  # type: ignore[call-arg, arg-type]
        slots.parent[rows] = slots.slot[rows]
        for row, task, ids, log_probs, count in zip(rows, tasks, *found, strict=True):
            key = task.key_of(slots.ids[slots.line[row], 1 : slots.length[row] + 1].tolist())
            task.top[key] = list(zip(ids[:count].tolist(), log_probs[:count].tolist(), strict=True))

    def _until(self, turn: Turn) -> Until:
        slots = self._slots
        entries = _MOST_RANDOM_NUMBERS if slots.needs & SAMPLES else _MOST_ENTRIES
        return Until(
            1 if self._arrivals else min(max(entries // slots.count, 4), _MOST_STEPS),
            min(turn.seconds, _STREAM_SECONDS) if slots.needs & STREAMS else turn.seconds,
            turn.ended_slots - (len(slots.tasks) - slots.count),  # Some of a task's samples may be over.
            np.frombuffer(turn.interrupt, np.int32),  # type: ignore[call-overload]
        )

    def _rows(self, steps: int, edits: Edits | None = None) -> Rows:
        context, slots = self._context, self._slots
        return Rows(
            *(slots.handle, slots.slot, slots.parent, slots.length, slots.token),
            *(slots.candidates, slots.scored, context.stops, context.renormalizes, edits),
            controls.sampling(slots, steps) if slots.needs & SAMPLES else None,
        )

    def _note_time(self, began: float, steps: int) -> None:
        context = self._context
        context.step_seconds = max((context.clock() - began) / max(steps, 1), 1e-9)
        for task in self._unstarted:
            task.first_token_time = began + context.step_seconds
        self._unstarted.clear()

    def _decode(self, until: Until) -> tuple[np.ndarray, np.ndarray]:
        """Marks the rows that have ended, and those that have failed."""
        context, slots = self._context, self._slots
        slots.widen(int(np.minimum(slots.length + until.steps, slots.limit).max()) + 1)
        rows, before, began = self._rows(until.steps), slots.length.copy(), context.clock()
        outcomes = self._backend.decode(rows, slots, context.token_rules, until)
        self._note_time(began, int((slots.length - before).max()))
        return outcomes != GOING, outcomes == FAILED

    def _advance(self, until: Until, ruled: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The same, after as many steps as one set of edits holds for."""
        context, slots = self._context, self._slots
        most = int(min(until.seconds / context.step_seconds, until.steps))
        steps = 1 if slots.needs & (SEARCHES | TOP) else context.controls.steps(slots, most)
        given = context.controls.given(slots)
        rows, began = self._rows(steps, context.controls.edits(slots, given, ruled)), context.clock()
        choices = self._backend.advance(rows, steps, until.interrupt)
        width = 1 if steps == 1 else int(choices.counts.max())
        self._note_time(began, width)
        slots.widen(int(slots.length.max()) + width + 2)
        lasts = np.arange(slots.count), choices.counts - 1
        if slots.needs & SEARCHES:
            ended = context.beams.advance(slots, choices, given)
            if len(writers := np.flatnonzero(slots.candidates == 0)):
                ended[writers] = self._write(choices, width, writers, choices.ids[lasts])
        else:
            ended = self._write(choices, width, slice(None), choices.ids[lasts])
        return ended, np.isnan(choices.scores[lasts])

    def _settle(self, ended: np.ndarray, failed: np.ndarray) -> None:
        slots = self._slots
        leaving: dict[Search, None] = {}
        if np.count_nonzero(failed):
            for line in slots.line[failed].tolist():
                slots.tasks[line].error = NotANumber()
                leaving[slots.tasks[line]] = None
        if slots.needs & SEARCHES and np.count_nonzero(ended):
            for first in np.flatnonzero(ended & (slots.beams > 1) & (slots.slot == 0)).tolist():
                leaving[self._end_search(first)] = None
            ended &= slots.beams == 1
        if slots.needs & RULED:
            self._follow_rules(leaving)
        if slots.needs & STREAMS:
            self._tell(ended, leaving)
        if np.count_nonzero(ended):
            self._end(ended, leaving)
        elif not leaving:
            return
        self._left += leaving
        slots.remove(self._left, ended)

    def _end_search(self, first: int) -> Search:
        task = self._slots.tasks[self._slots.line[first]]
        task.hypotheses = self._slots.ended_outputs(first)
        if task.params.rules and not (task.hypotheses or task.error):
            task.error = RowError(NO_WAY_ON)
        if task.params.is_scored and task.hypotheses:
            self._undo_edits(task)
        return task

    def _undo_edits(self, task: Search) -> None:
        """A beam sees only edited log-probabilities. Where more than bans came in, they are computed anew."""
        if task.params.options.repetition_penalty == 1 and not self._context.shifts_scores:
            return
        handle = np.array([self._handles[task]], np.int32)
        try:
            for place, found in enumerate(task.hypotheses):
                forced = self._backend.force(handle, task.params.start, *end_to_end([found.ids]))
                task.hypotheses[place] = found._replace(log_probs=forced.log_probs.tolist())
        except CacheFull:
            task.was_preempted = task.filled_cache = True

    def _write(self, choices: Choices, width: int, writers: Any, latest: np.ndarray) -> np.ndarray:
        """Notes the writing rows' tokens, and says which of them have ended."""
        slots = self._slots
        # What lies past a row's count is never read, and the next call overwrites it.
        places = slots.line[writers, None], slots.length[writers, None] + np.arange(1, width + 1)
        slots.ids[places] = choices.ids[writers, :width]
        slots.log_probs[places] = choices.scores[writers, :width]
        slots.length[writers] += choices.counts[writers]
        slots.token[writers] = latest[writers]
        return (self._context.is_stop.take(slots.token, mode="clip") | (slots.length >= slots.limit))[writers]

    def _end(self, ended: np.ndarray, leaving: dict[Search, None]) -> None:
        slots = self._slots
        for line, length in zip(slots.line[ended].tolist(), slots.length[ended].tolist(), strict=True):
            task = slots.tasks[line]
            task.hypotheses.append(slots.output(line, length))
            if len(task.hypotheses) == task.slots:
                if task.slots > 1:  # Not by the order of their ends, which depends on the company.
                    task.hypotheses.sort(key=lambda found: (-found.score, found.ids))
                leaving[task] = None

    def _tell(self, ended: np.ndarray, leaving: dict[Search, None]) -> None:
        slots = self._slots
        rows = np.flatnonzero(slots.wants & STREAMS)
        columns = (rows, slots.line[rows], slots.length[rows], ended[rows])
        for row, line, length, has_ended in zip(*(column.tolist() for column in columns), strict=True):
            task = slots.tasks[line]
            assert task.on_token
            if task in leaving:
                continue
            new = line, slice(len(task.told) + 1, length + 1)
            try:
                for token, log_prob in zip(
                    slots.ids[new].tolist(), slots.log_probs[new].tolist(), strict=True
                ):
                    task.told.append(token)
                    if task.on_token(token, log_prob, has_ended and len(task.told) == length):
                        task.was_stopped = ended[row] = True
                        slots.length[row] = len(task.told)
                        break
            except Exception as error:  # A listener's fault is kept from its neighbours.
                task.error, leaving[task] = error, None

    def _masks(self) -> dict[int, np.ndarray] | None:
        """Of each ruled row, or None to go on after others' turns. A task that fails or is slow leaves."""
        slots, clock, seconds = self._slots, self._context.clock, 0.0
        leaving: dict[Search, None] = {}
        lines = {row: int(slots.line[row]) for row in np.flatnonzero(slots.wants & RULED).tolist()}
        for row, line in lines.items():
            task = slots.tasks[line]
            if line not in slots.rules or line in slots.masks or task in leaving:
                continue
            if seconds > _RULE_SECONDS_A_STEP:
                if task.is_slow:
                    self._left += leaving
                    return None
                task.set_apart()
                leaving[task] = None
                continue
            began = clock()
            try:
                slots.masks[line] = slots.rules[line].mask()
            except ValueError as error:
                if slots.candidates[row]:  # Only this beam has met a dead end.
                    slots.total[row] = -np.inf
                    del slots.rules[line]
                else:
                    task.error, leaving[task] = RowError(str(error)), None
            seconds += (spent := clock() - began)
            task.rule_seconds += spent / task.slots
            allowed = _RULE_SECONDS + _RULE_SECONDS_A_TOKEN * slots.length[row]
            if not task.is_slow and task.rule_seconds > allowed and not task.error:
                task.set_apart()
                leaving[task] = None
        self._left += leaving
        return {row: slots.masks[line] for row, line in lines.items() if line in slots.masks}

    def _follow_rules(self, leaving: dict[Search, None]) -> None:
        slots, before = self._slots, self._slots.rules
        slots.rules, slots.masks = {}, {}
        rows = np.flatnonzero(slots.wants & RULED)
        is_dead = (slots.candidates[rows] > 0) & (slots.total[rows] == -np.inf)
        rows = rows[~is_dead & (slots.length[rows] < slots.limit[rows])]
        lines, parents, tokens = (column[rows].tolist() for column in (slots.line, slots.parent, slots.token))
        inherited = set()
        for line, parent in zip(lines, parents, strict=True):
            if (task := slots.tasks[line]) not in leaving:
                source = task.lines[parent]
                slots.rules[line] = before[source].copy() if source in inherited else before[source]
                inherited.add(source)
        for line, token in zip(lines, tokens, strict=True):
            if line in slots.rules and not slots.rules[line].take(token):
                slots.tasks[line].error = RowError(NO_WAY_ON)
                leaving[slots.tasks[line]] = None
