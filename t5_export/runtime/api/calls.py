"""One call goes down to a model, and a result for each of its rows comes back up."""

import dataclasses
import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .errors import RowError
from .limits import SHORT_OF_RULE
from .options import Options

if TYPE_CHECKING:
    import numpy as np

Text = str | bytes
Arrays = Mapping[str, "np.ndarray"]


class Kind(enum.StrEnum):
    GENERATE = "generate"  # An export with choices answers with one of them.
    SCORE = "score"  # Each row has one target.
    RANK = "rank"  # Each row's targets are its choices.
    EMBED = "embed"
    TOKENIZE = "tokenize"  # What the model would read, and a target if the row has one. Nothing is computed.
    TENSORS = "tensors"  # Any other signature of a SavedModel: ELMo's, or those of someone else's.


class Row(NamedTuple):
    text: Text = ""
    options: Options = Options()  # From `Model.options`. Rows that share the object share its preparation.
    targets: Sequence[Text] = ()
    tensors: Arrays | None = None  # For Kind.TENSORS: the inputs of one whole request.
    is_bare: bool = False  # The text spells its own special tokens, as a chat's does, and gets no others.


class TopToken(NamedTuple):
    id: int
    text: str
    log_prob: float


class Token(NamedTuple):
    id: int
    text: str  # What it adds to the output. Empty for an end token, and while a character is incomplete.
    log_prob: float  # If the call asks for `log_probs`.
    is_special: bool
    is_last: bool
    top: Sequence[TopToken] = ()  # The likeliest in its place before any penalty or ban, best first.


# Takes a row's number and its next token, on the model's own thread, so it must be quick. Returning
# True ends that row there, as a stop sequence does. A beam search or several samples report their best
# output's tokens all at once, at the end. A model that does not `give_tokens` never calls it.
Listener = Callable[[int, Token], bool | None]


@dataclasses.dataclass(frozen=True)
class Call:
    kind: Kind
    rows: Sequence[Row]
    log_probs: bool = False  # Generated outputs get their scores, ids and log-probabilities, at some cost.
    echoes: bool = False  # Inputs and targets come back as the model saw them.
    row_errors: bool = False  # A row at fault gets an `error`, where it would fail the call with RowError.
    deadline: float | None = None  # By time.monotonic().
    listener: Listener | None = None
    top_tokens: int = 0  # How many of `Token.top` the listener is told.
    signature: str = ""  # For Kind.TENSORS.


class Output(NamedTuple):
    """A generated text, a scored target or a ranked choice."""

    text: str
    score: float = 0.0  # The log-likelihood. A beam's has its length penalty applied.
    ids: Sequence[int] = ()  # With the end token. A SavedModel up to format 3 gives them only for targets.
    log_probs: Sequence[float] = ()  # Of each id, before any penalty or ban.
    top_ids: Sequence[int] = ()  # Of a target: the likeliest id in each place.
    known_parts: Sequence[str] = ()  # The texts around any unknown tokens that it wrote. Only ONNX tells.

    @property
    def confidence(self) -> float:
        return math.exp(sum(self.log_probs) / len(self.log_probs)) if self.log_probs else 0.0


@dataclasses.dataclass(slots=True)
class Result:
    """One row's outcome. A count is None where the model does not tell."""

    outputs: Sequence[Output] = ()  # Best first.
    choices: Sequence[Output] = ()  # In the order given. The best is the only one of `outputs`.
    vector: "np.ndarray | None" = None
    tensors: Arrays | None = None
    echo: str | None = None  # The input as the model saw it.
    input_ids: Sequence[int] = ()  # A SavedModel gives them only for Kind.SCORE.
    input_tokens: int | None = None
    output_tokens: int | None = None  # Of the best output.
    unknown_tokens: int = 0  # Of the input.
    truncated: bool = False  # The input was cut.
    finished: bool = True  # The best output ended by itself, and not at the length limit.
    breaks_rule: bool = False  # The length limit ended it short of its regex or schema.
    first_token_time: float | None = None  # By time.monotonic().
    error: str = ""

    @property
    def text(self) -> str:
        return self.outputs[0].text if self.outputs else ""

    @property
    def probabilities(self) -> list[float]:
        """Of `choices`."""
        weights = [math.exp(choice.score - self.outputs[0].score) for choice in self.choices]
        total = sum(weights)
        return [weight / total for weight in weights]

    @property
    def ranking(self) -> dict[str, float]:
        """Each choice's probability, best first."""
        pairs = zip((choice.text for choice in self.choices), self.probabilities, strict=True)
        return dict(sorted(pairs, key=lambda pair: -pair[1]))


class Losses(NamedTuple):
    """The numbers of the rows that lost something."""

    truncated: list[int]
    unknown: list[int]
    unfinished: list[int]

    @classmethod
    def of(cls, results: Sequence[Result]) -> "Losses":
        return cls(
            [row for row, result in enumerate(results) if result.truncated],
            [row for row, result in enumerate(results) if result.unknown_tokens],
            [row for row, result in enumerate(results) if not result.finished],
        )


def require_rules_kept(results: Sequence[Result]) -> None:
    """For a reply that is only text, and cannot say that it is unfinished."""
    for row, result in enumerate(results):
        if result.breaks_rule:
            raise RowError(SHORT_OF_RULE.format(length=result.output_tokens), row)


class Activity(NamedTuple):
    waiting_rows: int
    slots_in_use: int
    stalled_seconds: float  # How long the present step has been running; 0 when there is no work.


@dataclasses.dataclass(frozen=True)
class Placement:
    """What runs a model. All but `threads` and `batch_rows` are for ONNX exports."""

    threads: int | None = None  # By default, every core that the process may use.
    device: str = "cpu"
    dtype: str = "auto"  # bfloat16 for a quantized export on a GPU that has it, and otherwise float32.
    backend: str = "auto"
    providers: Sequence[Any] | None = None  # ONNX Runtime's.
    batch_rows: int | None = None  # How many rows may share a step. By default, what suits the back end.
    cache_tokens: int | None = None  # The most tokens that the caches hold. Likewise.
