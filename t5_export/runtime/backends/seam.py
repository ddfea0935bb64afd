"""What every back end does. It owns weights, caches, threads and the choice of tokens, and sees only arrays.

An input is known by the handle that `encode` gave it. It has decoder rows, numbered by `slots` from 0: one
for greedy decoding, and one for each beam or sample. `tests/runtime/backends/` holds every back end to this.
"""

import abc
import dataclasses
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import numpy as np

from ..description.architecture import Feature

PAGE = 16  # Caches grow by this many tokens at a time.
MAX_SLOTS = 1024
NO_MASK = -1
GOING, ENDED, FAILED = range(3)  # What `decode` has made of a row. One fails if its arithmetic does.


class BackendError(RuntimeError):
    """The export may be sound, but it cannot run where it was asked to. The message names the remedy."""


class CacheFull(MemoryError):
    """The caches cannot take this call. Nothing has changed, so it may be repeated after a `release`."""


class Ragged(NamedTuple):
    """A list of ids for each row: row i has `ids[starts[i] : starts[i + 1]]`, none of them twice."""

    starts: np.ndarray  # int32 [rows + 1]
    ids: np.ndarray  # int32


@dataclasses.dataclass(frozen=True)
class Edits:
    """What is done to each row's scores before a token is chosen, in this order, at every step of a call."""

    biased: Ragged
    biases: np.ndarray  # float32, added to the score of each of `biased.ids`. Minus infinity bans one.
    penalized: Ragged
    penalties: np.ndarray  # float32 [rows]: multiplies a negative score, and divides any other.
    mask_of: np.ndarray  # int32 [rows]: a line of `masks`, or NO_MASK.
    # uint32 [masks, ceil(vocabulary / 32)]: id i is allowed if bit i % 32 of word i // 32 is set.
    masks: np.ndarray


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The cuts are transformers', in its order, and keep ties. What is left is drawn from in id order."""

    temperatures: np.ndarray  # float32 [rows]. 0 takes the best token.
    cuts: Mapping[str, np.ndarray]  # float32 [rows], for each of the options' CUTS. At its default it is off.
    uniforms: np.ndarray  # float64 [rows, steps], below 1: one for each token that a row writes in the call.


@dataclasses.dataclass(frozen=True)
class Rows:
    """Decoder rows that share a step. The arrays are int32 [rows], and an input's rows lie side by side.

    A row *writes* if its `candidates` is 0: it edits the logits, takes the best token or a sample, and goes
    on from that token. Otherwise it *searches*: it edits the log-probabilities, and reports that many of
    the best. A call with a searching row runs one step.
    """

    handles: np.ndarray
    slots: np.ndarray
    parents: np.ndarray  # The slot whose past the row continues, as it was before this call.
    # The tokens in that past. Any that the slot holds beyond them are forgotten. If the decoder has a window,
    # that may be all of them or up to PAGE, and more may raise ValueError.
    lengths: np.ndarray
    tokens: np.ndarray  # What each row is fed first, at position `lengths`.
    candidates: np.ndarray
    scored: np.ndarray  # 0 lets a writing row go without log-probabilities. It never changes a token.
    stops: np.ndarray  # int32, of any length: the ids that end a writing row.
    renormalizes: bool = False  # Searching rows take the log-softmax again after their edits.
    edits: Edits | None = None
    sampling: Sampling | None = None


class Choices(NamedTuple):
    """Row i has `counts[i]` entries: the tokens that it wrote, in order, or its candidates, best first.

    Equal scores go by id. A row that wrote n tokens has n more in its past; a searching row has one more.
    """

    ids: np.ndarray  # int32 [rows, width]
    # float32 [rows, width]. A written token's is its log-probability before any edit, or anything finite
    # if the row is not `scored`. A candidate's is the edited one, which may be minus infinity. NaN, as a
    # row's last entry, says that its arithmetic failed.
    scores: np.ndarray
    counts: np.ndarray  # int32 [rows], at least 1.


class TokenRules(NamedTuple):
    """What holds for all of a model's searches. The ids are int32."""

    forced_last: np.ndarray  # At a row's limit, only these may be written.
    banned_first: np.ndarray  # After a row's opening.
    unknown: np.ndarray
    # Sorted by their last ids. A sequence's float32 bias goes to that id where an output ends in its others.
    sequences: Ragged
    biases: np.ndarray
    is_mesh: bool  # Beams are scored as Mesh-TF does, not as transformers.


class Searches:
    """The options and the progress of some `Rows`. `decoding/controls.py` and `beams.py` say what they do.

    A beam search has a row for each beam, in the order of their slots.
    """

    # int32 [rows]
    line: np.ndarray  # Of the tables, which are too large to close up whenever a row ends.
    forced: np.ndarray  # How many of the first tokens are given.
    opening: np.ndarray  # The same, less those that are given only because the task started over.
    limit: np.ndarray
    minimum: np.ndarray
    ngram: np.ndarray
    source_ngram: np.ndarray
    bans_unknown: np.ndarray
    beams: np.ndarray  # 1 for a row that writes.
    enough: np.ndarray  # How many of a search's outputs must have ended before it has a `bar`.
    ended_length: np.ndarray  # A search's nth row has the nth best output that has ended, or 0 here.
    # float64 [rows]
    penalty: np.ndarray
    length_penalty: np.ndarray
    early_stopping: np.ndarray
    total: np.ndarray  # A beam's score so far.
    bar: np.ndarray  # What a search's best beam must be able to beat. NaN until enough have ended.
    ended_score: np.ndarray
    # The tables, int32 and float32 [lines, width].
    ids: np.ndarray  # The start token, and those written or forced.
    log_probs: np.ndarray
    ended_ids: np.ndarray
    ended_log_probs: np.ndarray


class Until(NamedTuple):
    """`decode` runs one step at least, and returns at the first of these."""

    steps: int
    seconds: float
    ended_rows: int
    interrupt: np.ndarray | None = None


class Forced(NamedTuple):
    log_probs: np.ndarray  # float32 [tokens], of each target id. NaN where the arithmetic failed.
    top_ids: np.ndarray  # int32 [tokens]: the likeliest id in each place.


class Backend(abc.ABC):
    """Up to `lanes_for` threads may call it at once, each about inputs of its own.

    Sequences lie end to end in one int32 array, with their int32 `lengths`, each at least 1. An id, a
    length or a handle that is out of range raises ValueError.
    """

    name: ClassVar[str]
    features: ClassVar[frozenset[Feature]] = frozenset()  # What it computes beyond T5 and BART.
    decodes = False  # Whether it has `decode`.
    batch_rows: int  # How many rows should share a step, unless the user says otherwise.
    capacity: int  # The most tokens to cache at once: inputs and pasts together, in whole pages.
    token_bytes = 0  # What a cached token takes. 0 if the caches are set aside at load, and cannot `resize`.
    # Whether `encode` and `states` take `adapters`, int32: each input's, from 1, or 0 for the base. What is
    # decoded from an input's handle then has its adapter.
    runs_adapters = False
    dtype = "float32"  # Of what goes into its floating-point products.
    instruction_set: str | None = None  # Of the compiled back end's kernels, such as "avx2".
    instruction_set_note: str = ""  # Why a better one that this CPU has was passed over.

    @property
    def batch_tokens(self) -> int:
        """What one call may encode or force, so that the rows that are running never wait long."""
        return 32 * self.batch_rows

    def lanes_for(self, rows: int) -> int:
        """How many batches should run side by side, when that many rows want to."""
        return 1

    @abc.abstractmethod
    def encode(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Runs the encoder, and keeps what the decoder needs. Returns an int32 handle for each input."""

    @abc.abstractmethod
    def states(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """The encoder's final states, float32 [tokens, d_model]. It keeps nothing."""

    @abc.abstractmethod
    def advance(self, rows: Rows, steps: int, interrupt: np.ndarray | None = None) -> Choices:
        """Each writing row writes from 1 to `steps` tokens, and none after a stop id.

        It returns soon after a row has written a stop id, or another thread has set `interrupt[0]`, an
        int32. It may return earlier, and rows may differ in how far they got.
        """

    def decode(self, rows: Rows, searches: Searches, rules: TokenRules, until: Until) -> np.ndarray:
        """Many steps of any search, to the bit as `decoding/` would take them through `advance`.

        It makes its own edits, and brings `searches` and the rows' parents, lengths and tokens up to date
        in place. It returns each row's outcome, and does so early if one fails, or outgrows the caches
        or the tables.
        """
        raise NotImplementedError

    @abc.abstractmethod
    def force(self, handles: np.ndarray, start: int, targets: np.ndarray, lengths: np.ndarray) -> Forced:
        """Feeds `start` and then each target but its last id. Handles may repeat, and keep their rows."""

    @abc.abstractmethod
    def release(self, handles: np.ndarray) -> None:
        """Frees those inputs and their rows."""

    def share_threads(self) -> int:
        """Between calls: from now on, other back ends use the same cores. Says how many calls fit on them."""
        return 1

    def resize(self, capacity: int) -> None:
        """It may hold more already. 0 comes only between calls, and also frees the memory kept for reuse."""
        self.capacity = capacity

    def close(self) -> None:  # noqa: B027
        """Frees everything. No call may be running."""
