"""Text in, text out, whole or as it is written: what the APIs for generating have in common."""

import asyncio
import dataclasses
import enum
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ..api.calls import Token
from ..api.cancellation import cancellable, checkpoint
from ..api.limits import MAX_ROWS
from ..api.options import HAS_CHOICES, ONNX_ONLY
from ..api.signatures import KEY, Signature
from ..instance_key import with_key
from ..service import Reply, Service, Usage
from . import parameters
from .errors import BadRequest, TooLarge, naming_the_row
from .exchange import Exchange
from .parameters import Decoding
from .settings import MAX_BODY_BYTES
from .stop_sequences import StopFilter, until_stop

MAX_COPIES = 128

# Takes a row's number, a token, and the text that may be shown now that it has come.
TokenSender = Callable[[int, Token, str], Awaitable[None]]


class Finish(enum.Enum):
    END_TOKEN = enum.auto()
    LENGTH = enum.auto()
    STOP_SEQUENCE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Prompt:
    text: str
    decoding: Decoding
    stops: tuple[str, ...] = ()
    keeps_stop: bool = False
    was_cut: bool = False  # Already, as the client asked.


@dataclasses.dataclass(frozen=True)
class TextJob:
    prompts: Sequence[Prompt]
    copies: int = 1  # Rows for each prompt.
    wants_tokens: bool = False  # With their log-probabilities.

    def __post_init__(self) -> None:
        rows = len(self.prompts) * self.copies
        if rows > MAX_ROWS:
            raise TooLarge(f"the request asks for over {MAX_ROWS} outputs: split it")
        if (
            self.copies > 1
            and sum(len(prompt.text) for prompt in self.prompts) * self.copies > MAX_BODY_BYTES
        ):
            raise TooLarge(f"the prompts are too long for {self.copies} outputs each: ask for fewer")
        decodings = {id(prompt.decoding): prompt.decoding for prompt in self.prompts}.values()
        parameters.limit_repetition(rows, sum(x.text_size for x in decodings) // len(decodings))


@dataclasses.dataclass(frozen=True)
class Completion:
    text: str
    unsent: str  # The end of `text` that no sent token has carried.
    finish: Finish
    usage: Usage | None  # None where the model does not tell.
    tokens: Sequence[Token]  # None were asked for, or the model gives none, if this is empty.
    last_token: Token | None  # A stream's final token is not sent, but left for the event that ends it.
    mean_log_prob: float
    probabilities: dict[str, float]  # Of an export's choices, best first.


class _Follower:
    """Follows one row's tokens, on the model's thread."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.filter = StopFilter(prompt.stops, prompt.keeps_stop)
        self.tokens: list[Token] = []
        self.shown: list[str] = []  # For each token.
        self.last_token: Token | None = None

    def take(self, token: Token) -> None:
        self.tokens.append(token)
        self.shown.append(self.filter.feed(token.text) if self.prompt.stops else token.text)
        if token.is_last or self.filter.has_stopped:
            self.last_token = token


async def complete(exchange: Exchange, job: TextJob, send: TokenSender | None = None) -> list[Completion]:
    """One completion for each row, a prompt's copies side by side."""
    service = exchange.model.service
    name = _signature_for(job, service)
    signature = service.signatures[name]
    rows = [_Follower(prompt) for prompt in job.prompts for _ in range(job.copies)]
    written: asyncio.Queue[tuple[int, Token, str] | None] = asyncio.Queue()

    def listen(index: int, token: Token) -> bool:
        row = rows[index]
        if row.last_token is None:
            row.take(token)
            if send and row.last_token is None:
                exchange.inbox.post(written.put_nowait, (index, token, row.shown[-1]))
        return row.filter.has_stopped

    call: dict[str, Any] = {}
    if name != "generate":
        call["options"] = job.prompts[0].decoding.reading
    elif not job.wants_tokens and job.copies == 1:
        call["only"] = ("outputs",)
    if name == "generate" and (send or job.wants_tokens or any(prompt.stops for prompt in job.prompts)):
        call["listener"] = listen
    call["may_have_rules"] = any(
        name in prompt.decoding.given for prompt in job.prompts for name in ONNX_ONLY
    )
    try:
        inputs = await exchange.compute(lambda: _inputs(job, signature))
        ended = await exchange.submit(name, inputs, len(rows), **call)
        ended.add_done_callback(lambda _: written.put_nowait(None))
        if send:  # The client may be far behind the model.
            ended.add_done_callback(lambda _: exchange.leave_place())
        while item := await written.get():
            assert send is not None
            await send(*item)
        reply = exchange.result()
    except ValueError as error:
        raise job.prompts[0].decoding.refusal(naming_the_row(error, len(job.prompts), job.copies)) from None
    if any(prompt.was_cut for prompt in job.prompts):
        pairs = zip(reply.usage, rows, strict=True)
        usage = (dataclasses.replace(x, was_cut=x.was_cut or row.prompt.was_cut) for x, row in pairs)
        exchange.replies = [reply := dataclasses.replace(reply, usage=tuple(usage))]
    output, choices = _text_output(signature), service.policy.choices if service.policy else ()
    return await exchange.compute(
        lambda: [_completion(reply, output, choices, i, row) for i, row in enumerate(cancellable(rows))]
    )


def best_first(completions: Sequence[Completion]) -> list[Completion]:
    """TGI and OpenAI both define the best of several samples by its log-probability per token."""
    return sorted(completions, key=lambda completion: -completion.mean_log_prob)


def writes_text(service: Service) -> bool:
    default = service.signatures.get("serving_default")
    return _takes_options(service) or bool(default and _text_input(default) and _text_output(default))


def has_choices(service: Service) -> bool:
    return bool(service.policy and service.policy.choices)


def _takes_options(service: Service) -> bool:
    generate = service.signatures.get("generate")
    return generate is not None and {"inputs", "options"} <= generate.inputs.keys()


def _signature_for(job: TextJob, service: Service) -> str:
    if not writes_text(service):
        raise BadRequest("this model does not turn text into text: use /v1/embeddings or /predict")
    if has_choices(service):
        if any(prompt.stops for prompt in job.prompts):
            raise BadRequest(HAS_CHOICES.format(name="stop"), "stop")
        if any(prompt.decoding.reading != job.prompts[0].decoding.reading for prompt in job.prompts):
            raise BadRequest("with choices, all instances must have the same truncate and languages")
    elif _takes_options(service):
        return "generate"
    elif name := next((name for x in job.prompts for name in x.decoding.client_names.values()), None):
        raise BadRequest(
            f"{name} is not supported by this model, whose decoding is fixed: leave it out", name
        )
    return "serving_default"


def _text_input(signature: Signature) -> str:
    """The name of the only input besides the key, if that is a column of text."""
    names = [name for name in signature.inputs if name != KEY]
    return names[0] if len(names) == 1 and signature.inputs[names[0]].dtype == "string" else ""


def _text_output(signature: Signature) -> str:
    names = [name for name, spec in signature.outputs.items() if spec.dtype == "string" and name != KEY]
    if "outputs" in names:
        return "outputs"
    return names[0] if len(names) == 1 and names[0] not in signature.inputs else ""


def _inputs(job: TextJob, signature: Signature) -> dict[str, Any]:
    texts = [text for text in (prompt.text.encode() for prompt in job.prompts) for _ in range(job.copies)]
    if "options" not in signature.inputs:
        return with_key({_text_input(signature): texts}, signature.inputs)
    # Rows with the same options get the same object, which the model then checks only once.
    decodings = {id(prompt.decoding): prompt.decoding for prompt in job.prompts}
    copies = {
        key: [*map(decoding.for_copy, range(job.copies))] for key, decoding in cancellable(decodings.items())
    }
    options = [own for prompt in job.prompts for own in copies[id(prompt.decoding)]]
    return with_key({"inputs": texts, "options": options}, signature.inputs)


def _completion(reply: Reply, output: str, choices: Sequence[str], index: int, row: _Follower) -> Completion:
    usage = reply.usage[index] if reply.usage else None
    if row.filter.has_stopped:
        text, has_stopped = "".join(row.shown), True
        usage = usage and dataclasses.replace(usage, output_tokens=len(row.tokens))
    else:
        text, has_stopped = _first(reply.outputs[output], index).decode(errors="replace"), False
        if row.prompt.stops:
            text, has_stopped = until_stop(text, row.prompt.stops, row.prompt.keeps_stop)
    natural_finish = Finish.LENGTH if usage and usage.hit_limit else Finish.END_TOKEN
    sent = sum(map(len, row.shown[:-1] if row.last_token else row.shown))
    log_prob = float(_first(reply.outputs["scores"], index)) if "scores" in reply.outputs else 0.0
    probabilities = reply.outputs.get("probabilities") if choices else None
    return Completion(
        text,
        unsent=text[sent:],
        finish=Finish.STOP_SEQUENCE if has_stopped else natural_finish,
        usage=usage,
        tokens=row.tokens,
        last_token=row.last_token,
        mean_log_prob=log_prob / max(usage.output_tokens if usage else 1, 1),
        probabilities={} if probabilities is None else labelled(choices, probabilities[index]),
    )


def labelled(labels: Sequence[str], probabilities: Any) -> dict[str, float]:
    """Best first."""
    checkpoint()
    return dict(sorted(zip(labels, probabilities.tolist(), strict=True), key=lambda pair: -pair[1]))


def _first(column: Any, index: int) -> Any:
    return column[index : index + 1].flat[0]
