"""The model's work for one row: it searches for an output, scores given targets, or embeds."""

from collections.abc import Callable, Collection, MutableSequence, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from ..api.options import Options, Policy
from ..backends.seam import PAGE

if TYPE_CHECKING:
    from .rules import Rules

SEARCH, SLOW_SEARCH, FORCING, EMBEDDING = "search", "slow search", "forcing", "embedding"

# Is told a token, its log-probability and whether it is the last. True ends the output there.
OnToken = Callable[[int, float, bool], bool | None]


class Task:
    kind = ""  # Tasks of one kind share steps. After a colon, it names a group with token rules of its own.
    adapter = 0  # Its number, from 1. The base is 0.
    slots = 1  # The sequences that it decodes: one if it is greedy, and four with 4 beams.
    cache_tokens = 0  # How many it is expected to cache.
    error: Exception | None = None
    was_preempted = False  # It left its batch unfinished, and starts over in another.
    filled_cache = False  # Which is why it was preempted.
    first_token_time: float | None = None

    def __init__(self, input_ids: list[int]) -> None:
        self.input_ids = input_ids


class Turn(NamedTuple):
    """A batch works until the first of these, or less."""

    seconds: float
    ended_slots: int  # Nobody waits for the tasks that end before that many slots are free.
    interrupt: MutableSequence[int]  # Another thread sets its one entry.


class Batch(Protocol):
    """Tasks that share steps. Only one thread at a time uses it."""

    def add(self, task: Task) -> None: ...

    def step(self, turn: Turn) -> list[Task]:
        """Returns the tasks that have left."""

    def remove(self, tasks: Collection[Task]) -> None:
        """Any that have left already are passed over."""


class SearchParams(NamedTuple):
    """Rows with the same options share one."""

    options: Options
    start: int
    opening: tuple[int, ...] = ()  # The tokens that every output begins with.
    is_scored: bool = True
    rules: "Rules | None" = None  # At the start of an output.


class Hypothesis(NamedTuple):
    ids: list[int]  # Without the start token.
    score: float
    log_probs: Sequence[float] = ()  # Of each id before any edit, if the search is scored.


class Search(Task):
    """Greedy decoding, sampling or a beam search."""

    kind = SEARCH
    on_token: OnToken | None = None  # For a lone output, as it is written.
    was_stopped = False  # By `on_token`.
    top_tokens = 0
    rule_seconds = 0.0

    def __init__(self, input_ids: list[int], params: SearchParams, policy: Policy) -> None:
        self.input_ids, self.params = input_ids, params
        options = params.options
        self.limit = options.max_decode_length
        self.slots = options.beam_size if options.beam_size > 1 else options.n_best
        if options.beam_size > 1 and policy.beam_scoring == "mesh":
            own = int(len(input_ids) * policy.decode_length_multiplier + policy.decode_length_constant)
            self.limit = min(self.limit, max(own, options.min_decode_length + 1, len(params.opening) + 1))
        # A guess, so that a generous limit costs nothing. A task that outgrows the memory starts over.
        likely = max(min(self.limit, len(input_ids) + PAGE), options.min_decode_length)
        self.cache_tokens = _in_pages(len(input_ids)) + self.slots * _in_pages(likely)
        self.seed = options.seed
        self.hypotheses: list[Hypothesis] = []  # Best first, once the task has left its batch.
        self.told: list[int] = []  # What `on_token` has heard, which must stand if the task starts over.
        self.lines: list[int] = []
        # The `top_tokens` likeliest ids with their log-probabilities, after each output so far.
        self.top: dict[int, list[tuple[int, float]]] = {}

    @property
    def is_slow(self) -> bool:
        return self.kind.startswith(SLOW_SEARCH)

    def set_apart(self) -> None:
        """It starts over, among the searches whose rules are slow."""
        self.kind, self.was_preempted = self.kind.replace(SEARCH, SLOW_SEARCH, 1), True

    @staticmethod
    def key_of(ids: Sequence[int]) -> int:
        """For `top`. The ids themselves would take memory by the square of the length."""
        return hash(tuple(ids))


class Forcing(Task):
    """Teacher forcing, for `score` and `rank`. All targets share one run of the encoder."""

    kind = FORCING

    def __init__(self, input_ids: list[int], start: int, targets: list[list[int]]) -> None:
        self.input_ids, self.start, self.targets = input_ids, start, targets
        self.cache_tokens = _in_pages(len(input_ids)) + _in_pages(max(map(len, targets)))
        self.log_probs: list[np.ndarray] = []  # For each target so far.
        self.top_ids: list[np.ndarray] = []


class Embedding(Task):
    kind = EMBEDDING
    vector: np.ndarray


def _in_pages(tokens: int) -> int:
    return -(-tokens // PAGE) * PAGE
