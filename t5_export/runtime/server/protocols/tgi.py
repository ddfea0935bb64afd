"""The API of Hugging Face's Text Generation Inference. Its `POST /` is in `huggingface.py`."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

from aiohttp import web

from ...api.calls import Token
from ...api.cancellation import cancellable
from ...api.limits import MAX_ROWS
from ...api.options import Policy
from ...service import Service
from .. import generation, output_rules, parameters, tokenizing
from ..errors import BadRequest, Refusal
from ..exchange import Exchange
from ..generation import Completion, Finish, Prompt, TextJob
from ..json_body import BELONGS_IN_PARAMETERS, Fields, checked_text
from ..routes import Route, taking_json
from ..stop_sequences import MAX_STOPS, stops_in

_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "adapter_id": (),
    "decoder_input_details": (False,),
    "frequency_penalty": (0,),
    "top_n_tokens": (0,),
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


@dataclasses.dataclass(frozen=True)
class Parameters:
    decoding: parameters.Decoding
    stops: tuple[str, ...]
    best_of: int
    wants_details: bool
    echoes: bool
    last_tokens: int | None  # TGI's `truncate`, which keeps the end of an input.


@dataclasses.dataclass(frozen=True)
class Request:
    inputs: list[tuple[str, Parameters]]
    streams: bool = False

    def __post_init__(self) -> None:
        if self.streams and (len(self.inputs) > 1 or self.inputs[0][1].best_of > 1):
            raise BadRequest("a stream is one text: send one input, and leave out best_of", "stream")


def read_parameters(
    fields: Fields, policy: Policy | None, found: Collection[tuple[str, str, Any]] = ()
) -> Parameters:
    fields.refuse_unsupported(_NEUTRAL_VALUES)
    # As a flag it is our own option, which cuts where the checkpoint's library does.
    last_tokens = None if fields.is_flag("truncate") else fields.count("truncate", 2**63)
    chosen = parameters.read(fields, policy, found=[*found, *output_rules.rule_in(fields, "grammar")])
    best_of = fields.count("best_of", generation.MAX_COPIES) or 1
    if best_of > 1 and not chosen.samples:
        raise BadRequest("best_of above 1 needs sampling: set do_sample", "best_of")
    wants_details, echoes = bool(fields.flag("details")), bool(fields.flag("return_full_text"))
    decoding = chosen.with_known_seed() if wants_details else chosen
    read = Parameters(decoding, stops_in(fields), best_of, wants_details, echoes, last_tokens)
    fields.refuse_the_rest()
    return read


def parse_request(fields: Fields, policy: Policy | None, streams: bool) -> Request:
    text = checked_text(fields.required("inputs"), "inputs")
    if fields.flag("stream") and not streams:
        raise BadRequest("stream is not for this route: post to / or /generate_stream", "stream")
    chosen = read_parameters(fields.object("parameters"), policy)
    fields.refuse_the_rest(BELONGS_IN_PARAMETERS)
    return Request([(text, chosen)], streams)


def routes() -> list[Route]:
    def parser(streams: bool) -> Any:
        return lambda fields, exchange: parse_request(fields, exchange.model.service.policy, streams)

    return [
        Route("POST", "/generate", taking_json(parser(streams=False), _generate), describe),
        Route("POST", "/generate_stream", taking_json(parser(streams=True), stream), describe),
        Route("POST", "/tokenize", taking_json(parser(streams=False), _tokenize), describe),
        Route("GET", "/info", _info, describe),
    ]


async def _generate(exchange: Exchange, request: Request) -> web.StreamResponse:
    [(reply, _)] = await whole(exchange, request)
    return await exchange.json_reply(lambda: reply)


async def whole(exchange: Exchange, request: Request) -> list[tuple[dict[str, Any], Completion]]:
    """For each input: TGI's reply, and the completion that it tells of."""
    job = await _job(exchange, request)
    completions = await generation.complete(exchange, job)
    groups = (completions[start : start + job.copies] for start in range(0, len(completions), job.copies))
    inputs = cancellable(zip(request.inputs, groups, strict=True))
    return await exchange.compute(lambda: [_reply(text, chosen, own) for (text, chosen), own in inputs])


def _reply(text: str, chosen: Parameters, copies: list[Completion]) -> tuple[dict[str, Any], Completion]:
    echo = text if chosen.echoes else ""
    best, *others = generation.best_first(copies)
    reply: dict[str, Any] = {"generated_text": echo + _checked(chosen, best).text}

    def details(completion: Completion) -> dict[str, Any]:
        copy = next(number for number, other in enumerate(copies) if other is completion)
        tokens = (_token(token, token.text) for token in completion.tokens)
        return _details(chosen, completion, copy) | {"prefill": [], "tokens": tokens}

    if chosen.wants_details:
        reply["details"] = details(best)
        if others:
            sequences = [{"generated_text": echo + other.text} | details(other) for other in others]
            reply["details"]["best_of_sequences"] = sequences
    return reply, best


async def stream(exchange: Exchange, request: Request) -> web.StreamResponse:
    [(text, chosen)], sent = request.inputs, 0

    def event(token: Token, shown: str) -> dict[str, Any]:
        nonlocal sent
        sent += 1
        return {"index": sent, "token": _token(token, shown), "generated_text": None, "details": None}

    [completion] = await generation.complete(
        exchange, await _job(exchange, request), lambda _, *token: exchange.send(event(*token))
    )
    last = event(completion.last_token or _NO_TOKEN, completion.unsent)
    last["generated_text"] = (text if chosen.echoes else "") + _checked(chosen, completion).text
    if chosen.wants_details:
        last["details"] = _details(chosen, completion, copy=0)
    return exchange.end_stream([last])


def _checked(chosen: Parameters, completion: Completion) -> Completion:
    """Without details, nothing would tell the client that the text is only the start of a match."""
    options = chosen.decoding.options
    if (
        completion.finish is Finish.LENGTH
        and (options.regex or options.json_schema)
        and not chosen.wants_details
    ):
        raise BadRequest("the output met max_new_tokens before its grammar was complete: allow more tokens")
    return completion


async def _job(exchange: Exchange, request: Request) -> TextJob:
    if len({chosen.best_of for _, chosen in request.inputs}) > 1:
        raise BadRequest("best_of must be the same for all instances", "best_of")
    prompts = [
        Prompt(kept, chosen.decoding, chosen.stops, keeps_stop=True, was_cut=len(kept) < len(text))
        for kept, (text, chosen) in zip(await _kept_texts(exchange, request), request.inputs, strict=True)
    ]
    wants_tokens = request.streams or any(chosen.wants_details for _, chosen in request.inputs)
    return TextJob(prompts, request.inputs[0][1].best_of, wants_tokens)


async def _kept_texts(exchange: Exchange, request: Request) -> list[str]:
    def kept(service: Service) -> list[str]:
        return [
            tokenizing.last_tokens(service, text, own.last_tokens, own.decoding.reading)
            if own.last_tokens
            else text
            for text, own in request.inputs
        ]

    cuts = any(chosen.last_tokens for _, chosen in request.inputs)
    return await exchange.in_own_thread(kept) if cuts else kept(exchange.model.service)


def _details(chosen: Parameters, completion: Completion, copy: int) -> dict[str, Any]:
    usage = completion.usage
    return {
        "finish_reason": _FINISH_REASONS[completion.finish],
        "generated_tokens": usage.output_tokens if usage else len(completion.tokens),
        "input_length": usage and usage.input_tokens,
        "seed": chosen.decoding.seed_of(copy),
        "truncated": usage and usage.was_cut,  # Our addition, for an export that cuts.
    }


def _token(token: Token, text: str) -> dict[str, Any]:
    log_prob = float(token.log_prob) if math.isfinite(token.log_prob) else None
    return {"id": int(token.id), "text": text, "logprob": log_prob, "special": bool(token.is_special)}


async def _tokenize(exchange: Exchange, request: Request) -> web.StreamResponse:
    [text] = await _kept_texts(exchange, request)
    exchange.replies = []  # The model has answered nothing.
    return await exchange.json_reply(lambda: iter(tokenizing.tokens_in(exchange.model.service, text)))


async def _info(exchange: Exchange) -> web.StreamResponse:
    model, policy = exchange.model, exchange.model.service.policy
    info = {
        "model_id": exchange.settings.shown_name,
        "model_sha": model.identity or None,
        "model_version": model.version,
        "model_pipeline_tag": "text2text-generation" if generation.writes_text(model.service) else None,
        "model_device_type": exchange.settings.device.partition(":")[0],
        "backend": getattr(model.service, "backend", None),
        "instruction_set": getattr(model.service, "instruction_set", None),
        "instruction_set_note": getattr(model.service, "instruction_set_note", None) or None,
        "router": "t5_export",
        "max_concurrent_requests": exchange.settings.max_queue,
        "max_client_batch_size": MAX_ROWS,
        "max_best_of": generation.MAX_COPIES,
        "max_stop_sequences": MAX_STOPS,
    }
    if policy:
        info |= dict.fromkeys(("max_input_tokens", "max_input_length"), policy.max_input_length)
        info["max_total_tokens"] = policy.max_input_length + policy.decode_length_limit
    return web.json_response(info)


def describe(refusal: Refusal) -> tuple[int, Any]:
    status, kind = _ERRORS.get(refusal.status, (refusal.status, "validation"))
    return status, {"error": str(refusal), "error_type": kind}
