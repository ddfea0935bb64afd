"""One input on its way through the model. A task chooses tokens, and knows no graph and no request."""

import enum
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Past this many tokens in its caches, a task would slow down every step that it shared.
_HEAVY_TOKENS = 2048

Ids = list[int]
# A row of a task, the row whose cache it takes over, and the first position at which they differ.
Move = tuple[int, int, int]


class NotANumber(ArithmeticError):
    def __init__(self) -> None:
        super().__init__("the model computed NaN or infinity: check its files with `t5-export verify`")


class Kind(enum.Enum):
    """Tasks of one kind share steps."""

    LIGHT = enum.auto()
    HEAVY = enum.auto()
    FORCING = enum.auto()
    EMBEDDING = enum.auto()


def log_sum_exp(logits: np.ndarray) -> np.ndarray:
    peak = logits.max(axis=-1, keepdims=True)
    if not np.isfinite(peak).all():
        raise NotANumber
    shifted = logits - peak
    # Far below this, exp gives denormal numbers, which are slow and add nothing.
    np.maximum(shifted, -80, out=shifted)
    return peak + np.log(np.exp(shifted, out=shifted).sum(axis=-1, keepdims=True))


class Scores:
    """What a step says of the next token, after each token that a task fed. A task asks in one way only."""

    def best(self, index: int) -> int:
        raise NotImplementedError

    def logits(self) -> np.ndarray:
        """[fed tokens, vocabulary]"""
        raise NotImplementedError

    def log_probs(self) -> tuple[np.ndarray, np.ndarray]:
        """[fed tokens, vocabulary], which the task may overwrite, and what to add to each for its logits."""
        logits = self.logits()
        log_totals = log_sum_exp(logits)
        logits -= log_totals
        return logits, log_totals


class Rule(NamedTuple):
    """What a model's special tokens say about the next one."""

    banned: Ids
    forced: Ids  # If there are any, only these may be written.


class Picks(Scores):
    """The tokens that a graph chose under a task's `greedy_rules`, and their log-probabilities."""

    def __init__(self, ids: np.ndarray, log_probs: np.ndarray) -> None:
        self._ids, self._log_probs = ids, log_probs

    def pick(self, index: int) -> tuple[int, float]:
        if not math.isfinite(log_prob := float(self._log_probs[index])):
            raise NotANumber
        return int(self._ids[index]), log_prob


class Task:
    slots = 1  # The decoder's rows that it takes. They share the input's memory.
    longest = 0  # The most tokens that any of those rows will cache.
    wants_only_the_best = False  # It asks `Scores` for nothing else.
    suits_the_shortlist = True

    def __init__(self, input_ids: Ids) -> None:
        self.input_ids = input_ids
        self.cached = 0  # Tokens in each row's cache. Lowering it takes the last ones back.
        self.is_done = False
        self.first_step_time: float | None = None

    @property
    def kind(self) -> Kind:
        return Kind.HEAVY if len(self.input_ids) + self.slots * self.longest > _HEAVY_TOKENS else Kind.LIGHT

    @functools.cached_property
    def distinct_input_ids(self) -> np.ndarray:
        return np.unique(self.input_ids)

    def begin(self, states: np.ndarray) -> None:
        """Is shown the encoder's final states, [tokens, d_model]."""

    def feed(self, spare: int) -> list[Ids]:
        """As many tokens for each of its rows. `spare` is how many guesses the step has room for."""
        raise NotImplementedError

    def greedy_rules(self) -> list[Rule] | None:
        """One for each token of the last `feed`, if the task can be answered with `Picks`."""
        return None

    def advance(self, scores: Scores) -> Sequence[Move]:
        """Takes the answer to the last `feed`, and sets `cached` and `is_done`."""
        raise NotImplementedError
