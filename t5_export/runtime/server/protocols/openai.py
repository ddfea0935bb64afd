"""OpenAI's API: completions, chat, embeddings and the list of models."""

import abc
import base64
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

from aiohttp import web

from ...api.calls import Token
from .. import embedding, generation
from ..errors import BadRequest, Refusal
from ..exchange import Exchange
from ..generation import Completion, Finish
from ..json_body import Fields, quoted
from ..routes import Route, taking_json
from . import openai_requests
from .openai_requests import EmbeddingRequest, TextRequest

_FINISH_REASONS = {Finish.END_TOKEN: "stop", Finish.LENGTH: "length", Finish.STOP_SEQUENCE: "stop"}
_ERROR_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded", 504: "timeout"}


class _Shape(abc.ABC):
    """Where completions and chat differ."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    @abc.abstractmethod
    def whole(self, text: str) -> dict[str, Any]: ...

    @abc.abstractmethod
    def piece(self, text: str, is_first: bool) -> dict[str, Any]: ...

    @abc.abstractmethod
    def logprobs(self, tokens: Sequence[Token], top: int, offset: int) -> dict[str, Any]:
        """`top` is 0, or 1 where each token was the likeliest. `offset` is where in the text they begin."""


class _CompletionShape(_Shape):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def whole(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def piece(self, text: str, is_first: bool) -> dict[str, Any]:
        return {"text": text}

    def logprobs(self, tokens: Sequence[Token], top: int, offset: int) -> dict[str, Any]:
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.log_prob for token in tokens],
            "top_logprobs": [{token.text: token.log_prob} for token in tokens] if top else None,
            "text_offset": [*itertools.accumulate((len(x.text) for x in tokens), initial=offset)][:-1],
        }


class _ChatShape(_Shape):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def whole(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def piece(self, text: str, is_first: bool) -> dict[str, Any]:
        return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text}}

    def logprobs(self, tokens: Sequence[Token], top: int, offset: int) -> dict[str, Any]:
        entries = ({"token": x.text, "logprob": x.log_prob, "bytes": list(x.text.encode())} for x in tokens)
        return {"content": [entry | {"top_logprobs": [entry] * top} for entry in entries], "refusal": None}


def routes() -> list[Route]:
    return [
        Route("POST", "/v1/completions", taking_json(read_completion, answer_completion), _describe),
        Route("POST", "/v1/chat/completions", taking_json(read_chat, answer_chat), _describe),
        Route("POST", "/v1/embeddings", taking_json(_read_embedding, _embeddings), _describe),
        Route("GET", "/v1/models", _models, _describe),
    ]


def read_completion(fields: Fields, exchange: Exchange) -> TextRequest:
    return openai_requests.parse_completion(fields, exchange.model.service.policy)


def read_chat(fields: Fields, exchange: Exchange) -> TextRequest:
    return openai_requests.parse_chat(fields, exchange.model.service.policy)


def _read_embedding(fields: Fields, exchange: Exchange) -> EmbeddingRequest:
    return openai_requests.parse_embedding(fields, exchange.model.service.policy)


async def answer_completion(exchange: Exchange, request: TextRequest) -> web.StreamResponse:
    return await _answer(exchange, request, _CompletionShape())


async def answer_chat(exchange: Exchange, request: TextRequest) -> web.StreamResponse:
    return await _answer(exchange, request, _ChatShape())


async def _answer(exchange: Exchange, request: TextRequest, shape: _Shape) -> web.StreamResponse:
    model = exchange.model
    if request.job.wants_tokens and (not model.gives_tokens or generation.has_choices(model.service)):
        raise BadRequest("logprobs need an ONNX export without choices: leave them out", "logprobs")
    head = {
        "id": f"{shape.id_prefix}-{exchange.id}",
        "object": shape.chunk_object if request.streams else shape.whole_object,
        "created": int(time.time()),
        "model": _model_name(exchange, request.model),
        "system_fingerprint": f"version-{model.version}-{model.identity}".rstrip("-"),
    }
    if request.streams:
        return await _stream(exchange, request, shape, head)
    completions = await generation.complete(exchange, request.job)
    copies = request.job.copies

    def choices() -> Iterator[dict[str, Any]]:
        numbers = itertools.count()
        for start in range(0, len(completions), copies):
            own = completions[start : start + copies]
            for kept in own if copies == request.choices else generation.best_first(own)[: request.choices]:
                content = shape.whole(_echo(request, start) + kept.text)
                yield _choice(next(numbers), content, _logprobs(request, shape, kept.tokens), kept)

    return await exchange.json_reply(
        lambda: head | {"choices": choices(), "usage": _usage(completions, copies)}
    )


async def _stream(
    exchange: Exchange, request: TextRequest, shape: _Shape, head: dict[str, Any]
) -> web.StreamResponse:
    offsets: dict[int, int] = {}  # Of the rows that have begun.
    if request.streams_usage:
        head = head | {"usage": None}

    def chunk(row: int, text: str, token: Token | None, finished: Completion | None = None) -> dict[str, Any]:
        is_first, offset = row not in offsets, offsets.get(row, 0)
        offsets[row] = offset + len(token.text if token else "")
        content = shape.piece(_echo(request, row) + text if is_first else text, is_first)
        logprobs = _logprobs(request, shape, [token], offset) if token else None
        return head | {"choices": [_choice(row, content, logprobs, finished)]}

    async def send(row: int, token: Token, text: str) -> None:
        if text or request.job.wants_tokens:
            await exchange.send(chunk(row, text, token))

    completions = await generation.complete(exchange, request.job, send)

    def last_events() -> Iterator[Any]:
        for row, x in enumerate(completions):
            if x.unsent or row not in offsets or request.job.wants_tokens:
                yield chunk(row, x.unsent, x.last_token)
        # Many clients stop reading text at the chunk with the finish reason, so that one carries none.
        yield from (chunk(row, "", None, completion) for row, completion in enumerate(completions))
        if request.streams_usage:
            yield head | {"choices": [], "usage": _usage(completions, request.job.copies)}
        yield b"[DONE]"

    return await exchange.compute(lambda: exchange.end_stream(last_events()))


def _echo(request: TextRequest, row: int) -> str:
    return request.job.prompts[row // request.job.copies].text if request.echoes else ""


def _logprobs(request: TextRequest, shape: _Shape, tokens: Sequence[Token], offset: int = 0) -> Any:
    if request.top_logprobs is None:
        return None
    return shape.logprobs([x for x in tokens if x.text or not x.is_special], request.top_logprobs, offset)


def _choice(
    index: int, content: dict[str, Any], logprobs: Any, finished: Completion | None
) -> dict[str, Any]:
    reason = _FINISH_REASONS[finished.finish] if finished else None
    choice = {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}
    if finished and finished.usage and finished.usage.was_cut:
        choice["truncated"] = True  # Our addition, for an export that cuts.
    return choice


def _usage(completions: Sequence[Completion], copies: int) -> dict[str, int | None]:
    rows = [completion.usage for completion in completions if completion.usage]
    read, written = sum(row.input_tokens for row in rows[::copies]), sum(row.output_tokens for row in rows)
    counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {name: count if rows else None for name, count in counts.items()}


async def _embeddings(exchange: Exchange, request: EmbeddingRequest) -> web.StreamResponse:
    name = _model_name(exchange, request.model)
    vectors = await embedding.embed(exchange, request.texts, request.reading)
    if request.dimensions not in (None, vectors.shape[1]):
        raise BadRequest(
            f"dimensions must be {vectors.shape[1]}: this model has no shorter vectors", "dimensions"
        )

    rows = (base64.b64encode(x.tobytes()).decode() for x in vectors) if request.as_base64 else vectors
    data = ({"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows))
    tokens = sum(row.input_tokens for row in exchange.usage) if exchange.usage else None
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return await exchange.json_reply(lambda: {"object": "list", "data": data, "model": name, "usage": usage})


async def _models(exchange: Exchange) -> web.StreamResponse:
    return web.json_response({"object": "list", "data": [model_object(exchange)]})


def model_object(exchange: Exchange) -> dict[str, Any]:
    name = exchange.settings.shown_name
    return {"id": name, "object": "model", "created": int(exchange.model.loaded_at), "owned_by": "t5_export"}


def _model_name(exchange: Exchange, asked: str | None) -> str:
    ours = exchange.settings.model_name
    if ours and asked and asked != ours:
        raise Refusal(404, f"the model {quoted(asked)} does not exist: this server has {ours!r}", "model")
    return exchange.settings.shown_name


def _describe(refusal: Refusal) -> tuple[int, Any]:
    error = {
        "message": str(refusal),
        "type": "server_error" if refusal.status >= 500 else "invalid_request_error",
        "param": refusal.parameter,
        "code": _ERROR_CODES.get(refusal.status),
    }
    return refusal.status, {"error": error}
