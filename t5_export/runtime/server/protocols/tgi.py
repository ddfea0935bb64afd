"""The API of Hugging Face's Text Generation Inference. Its `POST /` is in `huggingface.py`."""

import bisect
import dataclasses
import functools
import itertools
import math
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from aiohttp import web
from msgspec import Meta, Struct

from ...api.calls import Call, Kind, Result, Row, Token
from ...api.cancellation import cancellable, checkpoint
from ...api.limits import MAX_ROWS, MAX_SEED
from ...api.model import Model
from ...text.tokenizer import Tokenizer, bytes_read
from .. import generation, parameters, wire
from ..context import Job, RequestContext, Route
from ..generation import Completion, Finish, Generation, Prompt
from ..wire import BELONGS_IN_PARAMETERS, BadRequest, Fields, HttpError, TooLarge

MAX_TOKENIZED = 2**17  # Characters. SentencePiece holds the GIL, for about 0.5 s a million.
_LOOK_AHEAD = 64  # Characters that a token's text is looked for in, past the end of the one before.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "decoder_input_details": (False,),
    "frequency_penalty": (0,),
    "watermark": (False,),
}
_FINISH_REASONS = {
    Finish.END_TOKEN: "eos_token",
    Finish.LENGTH: "length",
    Finish.STOP_SEQUENCE: "stop_sequence",
}
# By our status: TGI's own, and its error_type.
_ERRORS = {
    400: (422, "validation"),
    401: (401, "unauthorized"),
    429: (429, "overloaded"),
    500: (424, "generation"),
    503: (503, "overloaded"),
    504: (504, "incomplete_generation"),
}
# Stands in where the model gives its text whole.
_NO_TOKEN = Token(id=0, text="", log_prob=math.nan, is_special=False, is_last=True)


class Body(Struct):
    inputs: str
    parameters: Fields = {}
    stream: bool = False


class _Parameters(Struct):
    """Those that are not options."""

    best_of: generation.Copies = 1
    details: bool = False
    grammar: Fields | None = None
    return_full_text: bool = False
    stop: generation.Stops = ()
    top_n_tokens: generation.TopTokens = 0
    # A number keeps that many tokens at the end. A flag is our own option, which cuts as the checkpoint does.
    truncate: bool | Annotated[int, Meta(ge=1)] | None = None


class Input(NamedTuple):
    text: str
    chosen: parameters.Chosen
    own: _Parameters


# For each input: TGI's reply, and the result that it tells of.
Replies = Iterator[tuple[dict[str, Any], Result]]


def routes() -> list[Route]:
    return [
        Route.post("/generate", parse_generate, describe=describe),
        Route.post("/generate_stream", _parse_stream, describe=describe),
        Route.post("/tokenize", _parse_tokenize, describe=describe),
        Route("GET", "/info", _info, describe),
    ]


def describe(error: HttpError) -> tuple[int, Any]:
    status, kind = _ERRORS.get(error.status, (error.status, "validation"))
    return status, {"error": str(error), "error_type": kind}


def read_parameters(
    fields: Fields, model: Model, derived: Iterable[parameters.Derived] = (), kind: Kind = Kind.GENERATE
) -> tuple[parameters.Chosen, _Parameters]:
    options = wire.without(parameters.ONE_OUTPUT, ["truncate"]) | {"adapter_id": "adapter"}
    own = wire.typed(wire.without(wire.supported(fields, _NEUTRAL_VALUES), options), _Parameters)
    cuts = [("truncate", "truncate", own.truncate)] if isinstance(own.truncate, bool) else []
    derived = [*derived, *cuts, *parameters.rule("grammar", own.grammar)]
    chosen = parameters.read(fields, model, kind, options, derived)
    if own.top_n_tokens:
        generation.require_tokens(model, "top_n_tokens")
    if own.best_of > 1 and not chosen.options.temperature:
        raise BadRequest("best_of above 1 needs sampling: set do_sample", "best_of")
    if own.details and chosen.options.temperature and chosen.options.seed < 0:  # The client is told it.
        seeded = dataclasses.replace(chosen.options, seed=secrets.randbelow(MAX_SEED + 1))
        chosen = chosen._replace(options=seeded)
    return chosen, own


def read_input(fields: Fields, model: Model, may_stream: bool = False, kind: Kind = Kind.GENERATE) -> Input:
    body = wire.typed(fields, Body, BELONGS_IN_PARAMETERS)
    if body.stream and not may_stream:
        raise BadRequest("stream is not for this route: post to / or /generate_stream", "stream")
    return Input(body.inputs, *read_parameters(body.parameters, model, kind=kind))


def parse_generate(fields: Fields, context: RequestContext) -> Job:
    return whole([read_input(fields, context.model)], context.model, lambda replies: next(replies)[0])


def _parse_stream(fields: Fields, context: RequestContext) -> Job:
    return streamed([read_input(fields, context.model, may_stream=True)], context)


def whole(inputs: Sequence[Input], model: Model, shape: Callable[[Replies], Any]) -> Job:
    def reply(groups: list[list[Completion]]) -> Any:
        return shape(itertools.starmap(_reply, zip(inputs, groups, strict=True)))

    return _job(inputs, model, reply)


def streamed(inputs: Sequence[Input], context: RequestContext) -> Job:
    if len(inputs) > 1 or inputs[0].own.best_of > 1:
        raise BadRequest("a stream is one text: send one input, and leave out best_of", "stream")
    numbers = itertools.count(1)

    def event(token: Token, shown: str) -> dict[str, Any]:
        top = {"top_tokens": _top(token, inputs[0])} if inputs[0].own.top_n_tokens else {}
        fields = {"index": next(numbers), "token": _token(token, shown), **top}
        return fields | {"generated_text": None, "details": None}

    def last_events(groups: list[list[Completion]]) -> list[Any]:
        [[completion]] = groups
        last = event(completion.last_token or _NO_TOKEN, completion.unsent)
        last["generated_text"] = _text(inputs[0], completion)
        return [last | {"details": _details(completion) if inputs[0].own.details else None}]

    return _job(inputs, context.model, last_events, lambda _, *x: context.emit(functools.partial(event, *x)))


def _job(
    inputs: Sequence[Input],
    model: Model,
    reply: Callable[[list[list[Completion]]], Any],
    on_token: Callable[[int, Token, str], None] | None = None,
) -> Job:
    if len({x.own.best_of for x in inputs}) > 1:
        raise BadRequest("best_of must be the same for all instances", "best_of")
    copies = inputs[0].own.best_of
    work = Generation([Prompt(x.text, x.chosen, x.own.stop) for x in inputs], copies, True, model)
    wants_tokens = bool(on_token) or any(x.own.details for x in inputs)
    call = work.call(wants_tokens, on_token, max(x.own.top_n_tokens for x in inputs) * wants_tokens)
    cut_rows: list[int] = []

    def with_last_tokens(model: Model) -> Call:
        kept = [_kept_text(x, model) for x in inputs]
        rows = [row._replace(text=kept[number // copies]) for number, row in enumerate(call.rows)]
        cut_rows.extend(number for number, row in enumerate(call.rows) if row.text != rows[number].text)
        return dataclasses.replace(call, rows=rows)

    def finish(results: list[Result]) -> Any:
        for number in cut_rows:
            results[number].truncated = True
        return reply(work.completions(results))

    cuts = any(type(x.own.truncate) is int for x in inputs)
    return Job(
        with_last_tokens if cuts else call, finish, inputs[0].chosen.client_names, copies, bool(on_token)
    )


def _kept_text(given: Input, model: Model) -> str:
    """The longest end of the text that the model reads as at most `truncate` tokens, all told. It blocks."""
    text, count = given.text, given.own.truncate
    if type(count) is not int:
        return text
    options = dataclasses.replace(given.chosen.options, truncate=True)

    def fits(start: int) -> bool:
        checkpoint()
        [result] = model.answer(Call(Kind.TOKENIZE, [Row(text[start:], options)]))
        if result.input_tokens is None:
            raise BadRequest("truncate is not supported by this model, which counts no tokens", "truncate")
        return result.input_tokens <= count and not result.truncated

    earliest = max(len(text) - bytes_read(count), 0)
    if fits(earliest):
        return text[earliest:]
    start = bisect.bisect_left(range(len(text)), True, earliest, key=fits)
    if start >= len(text):
        raise BadRequest(f"truncate={count} leaves no room for any of the text", "truncate")
    return text[start:]


def _reply(given: Input, copies: list[Completion]) -> tuple[dict[str, Any], Result]:
    def details(completion: Completion) -> dict[str, Any]:
        output = completion.result.outputs[0]
        # A SavedModel gives ids and log-probabilities, and no token's text.
        untitled = (
            Token(id, "", x, False, False) for id, x in zip(output.ids, output.log_probs, strict=False)
        )
        fields: dict[str, Any] = {
            "prefill": [],
            "tokens": (_token(x, x.text) for x in completion.tokens or untitled),
        }
        if given.own.top_n_tokens:
            fields["top_tokens"] = (_top(token, given) for token in completion.tokens)
        return _details(completion) | fields

    best, *others = generation.best_first(copies)
    reply: dict[str, Any] = {"generated_text": _text(given, best)}
    if given.own.details:
        reply["details"] = details(best)
        if others:
            sequences = [{"generated_text": _text(given, other)} | details(other) for other in others]
            reply["details"]["best_of_sequences"] = sequences
    return reply, best.result


def _text(given: Input, completion: Completion) -> str:
    # Without details, nothing would tell the client that the text is only the start of a match.
    if completion.result.breaks_rule and completion.finish is Finish.LENGTH and not given.own.details:
        raise BadRequest("the output met max_new_tokens before its grammar was complete: allow more tokens")
    return given.text * given.own.return_full_text + completion.text


def _details(completion: Completion) -> dict[str, Any]:
    result = completion.result
    return {
        "finish_reason": _FINISH_REASONS[completion.finish],
        "generated_tokens": result.output_tokens or len(completion.tokens),
        "input_length": result.input_tokens,
        "seed": completion.seed,
        # Our additions.
        "truncated": result.truncated,
        "unknown_tokens": result.unknown_tokens,
        "confidence": result.outputs[0].confidence if result.outputs[0].log_probs else None,
    }


def _token(token: Token, text: str) -> dict[str, Any]:
    log_prob = float(token.log_prob) if math.isfinite(token.log_prob) else None
    return {"id": int(token.id), "text": text, "logprob": log_prob, "special": bool(token.is_special)}


def _top(token: Token, given: Input) -> list[dict[str, Any]]:
    top = token.top[: given.own.top_n_tokens]
    return [_token(Token(x.id, x.text, x.log_prob, not x.text, False), x.text) for x in top]


def _parse_tokenize(fields: Fields, context: RequestContext) -> Job:
    if (tokenizer := getattr(context.version.model, "tokenizer", None)) is None:
        raise BadRequest(
            "a SavedModel's tokenizer is inside its graph: ask its score signature for input_ids"
        )
    given = read_input(fields, context.model, kind=Kind.TOKENIZE)
    if len(given.text) > MAX_TOKENIZED:
        raise TooLarge(f"inputs has over {MAX_TOKENIZED} characters: send it in parts", "inputs")
    kept: list[str] = []

    def cut(model: Model) -> Call:
        kept.append(_kept_text(given, model))
        return Call(Kind.TOKENIZE, [])

    return Job(cut, lambda _: _tokens_in(kept[0], tokenizer))


def _tokens_in(text: str, tokenizer: Tokenizer) -> Iterator[dict[str, Any]]:
    """Each token's `start` and `stop` count characters. One that is not in the text has an empty span."""
    spelled = functools.cache(lambda token: tokenizer.decode_source([token]).strip())
    end = 0
    for token in cancellable(tokenizer.encode_whole(text)):
        spelling = spelled(token)
        start = text.find(spelling, end, end + len(spelling) + _LOOK_AHEAD) if spelling else -1
        start, end = (end, end) if start < 0 else (start, start + len(spelling))
        yield {"id": token, "text": spelling, "start": start, "stop": end}


async def _info(context: RequestContext) -> web.StreamResponse:
    model, settings = context.version.model, context.settings
    info = {
        "model_id": context.name,
        "model_sha": context.version.identity or None,
        "model_version": context.version.number,
        "model_pipeline_tag": "text2text-generation" if Kind.GENERATE in model.kinds else None,
        "model_device_type": settings.device.partition(":")[0],
        "backend": model.backend,
        "instruction_set": model.instruction_set,
        "instruction_set_note": model.instruction_set_note or None,
        "router": "t5_export",
        "max_concurrent_requests": settings.max_queue,
        "max_client_batch_size": MAX_ROWS,
        "max_best_of": generation.MAX_COPIES,
        "max_stop_sequences": generation.MAX_STOPS,
    }
    if any(x.kind is not Kind.TENSORS for x in model.signatures.values()):  # Else its limits are unknown.
        info |= dict.fromkeys(("max_input_tokens", "max_input_length"), model.policy.max_input_length)
        info["max_total_tokens"] = model.policy.max_input_length + model.policy.decode_length_limit
    return web.json_response(info)
