"""The decoder rows of a batch, as columns of numbers. A step reads and writes them whole."""

import math
import os
from typing import TYPE_CHECKING

import numpy as np

from ..api.limits import MAX_SEED
from ..api.options import CUTS
from ..backends.seam import Searches
from . import randomness
from .tasks import Hypothesis, Search

if TYPE_CHECKING:
    from .rules import Rules

# What a decoder row needs besides the likeliest token. A step pays only for what some row needs.
SAMPLES, SEARCHES, RULED, FORCED, MINIMUM, PENALTY, NGRAMS, SOURCE_NGRAMS, NO_UNKNOWN = (
    1 << n for n in range(9)
)
STREAMS, SCORED, TOP = 1 << 9, 1 << 10, 1 << 11
_FIRST_WIDTH = 64


class Slots(Searches):
    """The columns have an entry for each decoder row that is still going, a task's side by side."""

    def __init__(self, stops: int, vocabulary: int, is_mesh: bool) -> None:
        self._stops, self._vocabulary, self._is_mesh = stops, vocabulary, is_mesh
        self.ids = self.ended_ids = np.zeros((0, _FIRST_WIDTH), np.int32)
        self.log_probs = self.ended_log_probs = np.zeros((0, _FIRST_WIDTH), np.float32)
        self.sources = np.zeros((0, 0), np.int32)  # The input and then -1, where n-grams of it are banned.
        self.tasks: dict[int, Search] = {}
        self.rules: dict[int, Rules] = {}
        self.masks: dict[int, np.ndarray] = {}  # Of the rules, for the coming step.
        self._free: list[int] = []
        self._set(np.zeros((19, 0), np.int32), np.zeros((8 + len(CUTS), 0)))

    def _set(self, whole: np.ndarray, real: np.ndarray) -> None:
        self._whole, self._real, self.count = whole, real, whole.shape[1]
        (
            self.line,
            self.handle,
            self.slot,
            self.parent,
            self.token,  # The last one.
            self.length,  # The tokens written.
            self.forced,
            self.opening,
            self.limit,
            self.ended_length,
            self.wants,
            self.candidates,
            self.scored,
            self.beams,
            self.enough,
            self.bans_unknown,
            self.minimum,
            self.ngram,
            self.source_ngram,
        ) = whole
        (
            self.key,  # Of the random numbers.
            self.total,
            self.bar,
            self.ended_score,
            self.temperature,
            self.penalty,
            self.length_penalty,
            self.early_stopping,
        ) = real[: -len(CUTS)]
        self.cuts = real[-len(CUTS) :]
        self.needs = int(np.bitwise_or.reduce(self.wants))

    def add(self, tasks: list[Search], handles: dict[Search, int]) -> None:
        self._make_lines(sum([task.slots for task in tasks]))
        whole: list[tuple[int, ...]] = []
        real: list[tuple[float, ...]] = []
        params = None
        for task in tasks:
            if task.params is not params:
                params = task.params
                wants, own_whole, own_real = self._settings(task)
            forced = task.told if len(task.told) > len(params.opening) else params.opening
            own = (params.start, 0, len(forced), len(params.opening), task.limit, 0)
            needs = (
                wants | STREAMS * bool(task.on_token) | TOP * bool(task.top_tokens) | FORCED * bool(forced)
            )
            if wants & SAMPLES and task.seed < 0:
                task.seed = int.from_bytes(os.urandom(8)) % MAX_SEED
            task.hypotheses, task.lines = [], []
            for slot in range(task.slots):
                line = self._free.pop()
                task.lines.append(line)
                self.tasks[line] = task
                whole.append((line, handles[task], slot, slot, *own, needs, *own_whole))
                key = randomness.stream_key(task.seed, slot) if wants & SAMPLES else 0
                real.append((key, -math.inf if slot else 0.0, math.nan, -math.inf, *own_real))
            if needs & (FORCED | SOURCE_NGRAMS | RULED):
                self._fill_tables(task, forced)
        columns = np.array(whole, np.int32).T
        self._set(_joined(self._whole, columns), _joined(self._real, np.array(real).T))
        self.ids[self.line[-len(whole) :], 0] = self.token[-len(whole) :]

    def keep(self, going: np.ndarray) -> None:
        self._set(self._whole.compress(going, axis=1), self._real.compress(going, axis=1))

    def remove(self, tasks: list[Search], ended: np.ndarray | None = None) -> None:
        """Drops these tasks, and the decoder rows that have `ended`."""
        lines = [line for task in tasks for line in task.lines]
        going = np.ones(len(self.ids), bool)
        going[lines] = False
        self.keep(going[self.line] if ended is None else going[self.line] & ~ended)
        for task in tasks:
            task.lines = []
        for line in lines:
            del self.tasks[line]
            self.rules.pop(line, None)
            self.masks.pop(line, None)
        self._free += lines

    def widen(self, width: int) -> None:
        if width > self.ids.shape[1]:
            self._grow(len(self.ids), max(width, 2 * self.ids.shape[1]))

    def output(self, line: int, length: int) -> Hypothesis:
        """Of a row that has written its last token."""
        task, ids = self.tasks[line], self.ids[line, 1 : length + 1].tolist()
        if not task.params.is_scored:
            return Hypothesis(ids, 0.0)
        log_probs = self.log_probs[line, 1 : length + 1].tolist()
        return Hypothesis(ids, sum(log_probs), log_probs)

    def ended_outputs(self, first: int) -> list[Hypothesis]:
        """Of the beam search that begins at that row, best first."""
        rows = slice(first, first + self.beams[first])
        is_scored, found = self.scored[first], []
        columns = (column[rows].tolist() for column in (self.line, self.ended_length, self.ended_score))
        for line, length, score in zip(*columns, strict=True):
            if length:
                own = line, slice(1, length + 1)
                log_probs = self.ended_log_probs[own].tolist() if is_scored else ()
                found.append(Hypothesis(self.ended_ids[own].tolist(), score, log_probs))
        return found

    def _settings(self, task: Search) -> tuple[int, tuple[int, ...], tuple[float, ...]]:
        """What follows from the params alone, in the order of the last columns."""
        options, beams = task.params.options, task.params.options.beam_size
        switches = {
            SAMPLES: options.temperature,
            SEARCHES: beams > 1,
            SCORED: task.params.is_scored,
            RULED: task.params.rules,
            MINIMUM: options.min_decode_length,
            PENALTY: options.repetition_penalty != 1,
            NGRAMS: options.no_repeat_ngram_size,
            SOURCE_NGRAMS: options.encoder_no_repeat_ngram_size,
            NO_UNKNOWN: options.ban_unknown,
        }
        # Mesh-TF lets each beam offer two tokens. Otherwise one beam's must be able to fill all beams.
        candidates = min(2 if self._is_mesh else beams + self._stops, self._vocabulary) if beams > 1 else 0
        ngrams = (options.no_repeat_ngram_size, options.encoder_no_repeat_ngram_size)
        enough = options.n_best if self._is_mesh else beams
        cuts = [getattr(options, name) for name in CUTS]
        return (
            sum([bit for bit, is_on in switches.items() if is_on]),
            (
                candidates,
                task.params.is_scored,
                beams,
                enough,
                options.ban_unknown,
                options.min_decode_length,
                *ngrams,
            ),
            (
                options.temperature,
                options.repetition_penalty,
                options.length_penalty,
                options.early_stopping,
                *cuts,
            ),
        )

    def _fill_tables(self, task: Search, forced: list[int] | tuple[int, ...]) -> None:
        self.widen(len(forced) + 2)
        for line in task.lines:
            self.ids[line, 1 : len(forced) + 1] = forced
            if task.params.rules:
                self.rules[line] = task.params.rules.copy()
        if task.params.options.encoder_no_repeat_ngram_size:
            shape = (len(self.ids), max(self.sources.shape[1], len(task.input_ids)))
            if shape != self.sources.shape:
                self.sources = _grown(self.sources, shape, -1)
            self.sources[task.lines] = -1
            self.sources[task.lines, : len(task.input_ids)] = task.input_ids

    def _make_lines(self, count: int) -> None:
        if count > len(self._free):
            have = len(self.ids)
            self._grow(max(have + count - len(self._free), 2 * have), self.ids.shape[1])
            self._free += range(have, len(self.ids))

    def _grow(self, lines: int, width: int) -> None:
        tables = self.ids, self.log_probs, self.ended_ids, self.ended_log_probs
        self.ids, self.log_probs, self.ended_ids, self.ended_log_probs = (
            _grown(table, (lines, width)) for table in tables
        )


def _joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Each column must be contiguous for the seam, and NumPy would follow the order of `second`."""
    joined = np.empty((len(first), first.shape[1] + second.shape[1]), first.dtype)
    return np.concatenate([first, second], axis=1, out=joined)


def _grown(table: np.ndarray, shape: tuple[int, int], filler: int = 0) -> np.ndarray:
    grown = np.full(shape, filler, table.dtype) if filler else np.zeros(shape, table.dtype)
    grown[: len(table), : table.shape[1]] = table
    return grown
