"""What TGI's and OpenAI's APIs add to a call that generates: copies, stop sequences and a stream."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from ..api.calls import Call, Kind, Result, Row, Token
from ..api.cancellation import cancellable
from ..api.limits import MAX_ROWS, MAX_SEED, MAX_TOP_TOKENS
from ..api.model import Model
from ..api.options import HAS_CHOICES, Options
from . import parameters
from .parameters import Chosen
from .settings import MAX_BODY_BYTES
from .wire import BadRequest, TooLarge

MAX_COPIES = 128
MAX_STOPS = 4  # In both APIs.
MAX_STOP_LENGTH = 256

Copies = Annotated[int, Meta(ge=1, le=MAX_COPIES, description=f"from 1 to {MAX_COPIES}")]
TopTokens = Annotated[int, Meta(ge=0, le=MAX_TOP_TOKENS)]
_Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]
Stops = Annotated[
    _Stop | Annotated[tuple[_Stop, ...], Meta(max_length=MAX_STOPS)],
    Meta(description=f"up to {MAX_STOPS} texts of 1 to {MAX_STOP_LENGTH} characters"),
]


class Finish(enum.Enum):
    END_TOKEN = enum.auto()
    LENGTH = enum.auto()
    STOP_SEQUENCE = enum.auto()


class Prompt(NamedTuple):
    text: str
    chosen: Chosen
    stops: str | Sequence[str] = ()
    is_bare: bool = False  # As in `Row`.


class Completion(NamedTuple):
    result: Result
    text: str  # Up to any stop sequence.
    unsent: str  # The end of `text` that no streamed token has carried.
    finish: Finish
    seed: int | None
    tokens: Sequence[Token]  # Empty if none were asked for, or the model gives none.
    last_token: Token | None  # A stream's final token is not sent, but left for the event that ends it.

    @property
    def mean_log_prob(self) -> float:
        """TGI and OpenAI both choose the best of several samples by it."""
        return self.result.outputs[0].score / (self.result.output_tokens or 1)


class StopFilter:
    """Ends a text at a stop sequence, with the same result however the text is cut into pieces."""

    def __init__(self, stops: Sequence[str], keeps_stop: bool) -> None:
        self.stops, self._keeps_stop = stops, keeps_stop
        self._tail = ""  # The end of the text, as far as it may be the start of a stop sequence.
        self.has_stopped = False

    def feed(self, piece: str) -> str:
        """What may be shown now. Text that might yet turn out to be a dropped stop sequence is held back."""
        if not self.stops:
            return piece
        text, earlier = self._tail + piece, len(self._tail)
        # The first to be complete wins, as it would if the text came one character at a time.
        found = [(start + len(stop), start) for stop in self.stops if (start := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.has_stopped = True
            return text[earlier:end] if self._keeps_stop else text[:start]
        starts = range(max(len(text) - max(map(len, self.stops)), 0), len(text))
        held_from = next((i for i in starts if any(x.startswith(text[i:]) for x in self.stops)), len(text))
        self._tail = text[held_from:]
        return piece if self._keeps_stop else text[:held_from]


def until_stop(text: str, stops: Sequence[str], keeps_stop: bool) -> tuple[str, bool]:
    """Of a whole text: what is left of it, and whether it held a stop sequence."""
    whole = StopFilter(stops, keeps_stop)
    shown = whole.feed(text)
    return (shown, True) if whole.has_stopped else (text, False)


@dataclasses.dataclass
class _Progress:
    """Of one row, on the model's thread."""

    filter: StopFilter
    tokens: list[Token] = dataclasses.field(default_factory=list)
    shown: list[str] = dataclasses.field(default_factory=list)  # For each token.
    last_token: Token | None = None


class Generation:
    """A request's prompts, each with `copies` rows side by side. `keeps_stop` leaves a stop in the text."""

    def __init__(self, prompts: Sequence[Prompt], copies: int, keeps_stop: bool, model: Model) -> None:
        self._copies, self._keeps_stop, self._has_choices = copies, keeps_stop, bool(model.policy.choices)
        distinct = {id(prompt.chosen): prompt.chosen for prompt in prompts}
        if (count := len(prompts) * copies) > MAX_ROWS:
            raise TooLarge(f"the request asks for over {MAX_ROWS} outputs: split it")
        if copies > 1 and sum(len(prompt.text) for prompt in prompts) * copies > MAX_BODY_BYTES:
            raise TooLarge(f"the prompts are too long for {copies} outputs each: ask for fewer")
        parameters.limit_repetition(count, sum(x.text_size for x in distinct.values()) // len(distinct))
        stops = [[x.stops] if isinstance(x.stops, str) else x.stops for x in prompts]
        if self._has_choices and any(stops):
            raise BadRequest(HAS_CHOICES.format(name="stop"), "stop")
        options = {
            key: [_for_copy(chosen.options, copy) for copy in range(copies)]
            for key, chosen in cancellable(distinct.items())
        }
        self._rows = [Row(x.text, own, is_bare=x.is_bare) for x in prompts for own in options[id(x.chosen)]]
        self._progress = [_Progress(StopFilter(x, keeps_stop)) for x in stops for _ in range(copies)]

    def call(
        self,
        wants_tokens: bool,
        on_token: Callable[[int, Token, str], None] | None = None,
        top_tokens: int = 0,
    ) -> Call:
        """`on_token` takes a row's number, a token, and the text that may be shown now that it has come."""
        listens = on_token or wants_tokens or any(row.filter.stops for row in self._progress)
        return Call(
            Kind.GENERATE,
            self._rows,
            log_probs=wants_tokens or self._copies > 1,
            listener=functools.partial(self._take, on_token) if listens and not self._has_choices else None,
            top_tokens=top_tokens,
        )

    def completions(self, results: Sequence[Result]) -> list[list[Completion]]:
        """For each prompt, those of its copies."""
        rows = zip(self._rows, self._progress, results, strict=True)
        found = [self._completion(*row) for row in cancellable(rows)]
        return [found[start : start + self._copies] for start in range(0, len(found), self._copies)]

    def _take(self, on_token: Callable[[int, Token, str], Any] | None, number: int, token: Token) -> bool:
        row = self._progress[number]
        if row.last_token is None:
            row.tokens.append(token)
            row.shown.append(row.filter.feed(token.text))
            if token.is_last or row.filter.has_stopped:
                row.last_token = token
            elif on_token:
                on_token(number, token, row.shown[-1])
        return row.filter.has_stopped

    def _completion(self, row: Row, progress: _Progress, result: Result) -> Completion:
        if progress.filter.has_stopped:  # A beam search has written on past it.
            text, has_stopped = "".join(progress.shown), True
            result = dataclasses.replace(result, output_tokens=len(progress.tokens))
        else:
            text, has_stopped = until_stop(result.text, progress.filter.stops, self._keeps_stop)
        sent = sum(map(len, progress.shown[:-1] if progress.last_token else progress.shown))
        finish = (
            Finish.STOP_SEQUENCE if has_stopped else Finish.END_TOKEN if result.finished else Finish.LENGTH
        )
        seed = row.options.seed if row.options.temperature and row.options.seed >= 0 else None
        return Completion(result, text, text[sent:], finish, seed, progress.tokens, progress.last_token)


def require_tokens(model: Model, parameter: str) -> None:
    if not model.gives_tokens or model.policy.choices:
        raise BadRequest(f"{parameter} need an ONNX export without choices: leave them out", parameter)


def best_first(completions: Sequence[Completion]) -> list[Completion]:
    return sorted(completions, key=lambda completion: -completion.mean_log_prob)


def _for_copy(options: Options, copy: int) -> Options:
    """One output. A prompt's copies take consecutive seeds, or they would be alike."""
    seed = (
        (options.seed + copy) % (MAX_SEED + 1) if options.temperature and options.seed >= 0 else options.seed
    )
    is_same = (seed, options.n_best) == (options.seed, 1)
    return options if is_same else dataclasses.replace(options, n_best=1, seed=seed)
