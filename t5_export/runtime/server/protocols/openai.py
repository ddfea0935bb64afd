"""OpenAI's API: completions, chat, embeddings and the list of models."""

import base64
import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from aiohttp import web
from msgspec import Meta, Struct

from ...api.calls import Call, Kind, Result, Row, Token, TopToken
from ...api.cancellation import cancellable
from ...api.chat import ChatTemplate
from ...api.errors import OptionError
from .. import generation, parameters, wire
from ..catalog import names_of
from ..context import Job, RequestContext, Route
from ..generation import Completion, Finish, Generation, Prompt
from ..loading import Version
from ..wire import BadRequest, Fields, HttpError, Texts

_OPTIONS = parameters.ONE_OUTPUT | dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_decode_length")
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "frequency_penalty": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "moderation": (),
    "parallel_tool_calls": (True, False),
    "prediction": (),
    "presence_penalty": (0,),
    "reasoning_effort": ("none",),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "verbosity": (),
    "web_search_options": (),
}
# For OpenAI's own bookkeeping. They have no bearing on an answer.
_LABELS = (
    *("user", "metadata", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
_FINISH_REASONS = {Finish.END_TOKEN: "stop", Finish.LENGTH: "length", Finish.STOP_SEQUENCE: "stop"}
_ERROR_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded", 504: "timeout"}

_Inputs = Annotated[
    Texts,
    Meta(
        description="text, and not token ids, which would be another tokenizer's. "
        "With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
    ),
]
_Text = TypeVar("_Text", bound="_TextBody")


class _StreamOptions(Struct):
    include_usage: bool = False


class _TextBody(Struct, kw_only=True):
    model: str = ""
    n: generation.Copies = 1
    response_format: Fields | None = None
    stop: generation.Stops = ()
    stream: bool = False
    stream_options: Fields = {}


class _CompletionBody(_TextBody):
    prompt: _Inputs
    best_of: generation.Copies | None = None
    echo: bool = False
    logprobs: generation.TopTokens | None = None


class _ChatBody(_TextBody):
    messages: Annotated[list[Fields], Meta(min_length=1, description="a list of at least one message")]
    logprobs: bool = False
    top_logprobs: generation.TopTokens = 0


class _TextPart(Struct):
    type: Literal["text"]
    text: str


class _Message(Struct):
    role: str
    content: Annotated[str | list[_TextPart], Meta(description='text, or parts of the type "text"')]
    name: Any = None


class _EmbeddingBody(Struct):
    input: _Inputs
    model: str = ""
    dimensions: int | None = None
    encoding_format: Annotated[Literal["float", "base64"], Meta(description="float or base64")] = "float"


class _CompletionShape:
    """How a completion's choice is written."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def whole(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def piece(self, text: str, is_first: bool) -> dict[str, Any]:
        return {"text": text}

    def logprobs(self, tokens: Sequence[Token], has_top: bool, offset: int) -> dict[str, Any]:
        """`offset` is where in the text they begin. Of tokens that read alike, the likeliest is listed."""
        tops = [{x.text: x.log_prob for x in reversed(token.top)} for token in tokens]
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.log_prob for token in tokens],
            "top_logprobs": [dict(sorted(x.items(), key=lambda x: -x[1])) for x in tops] if has_top else None,
            "text_offset": [*itertools.accumulate((len(x.text) for x in tokens), initial=offset)][:-1],
        }


class _ChatShape(_CompletionShape):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def whole(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def piece(self, text: str, is_first: bool) -> dict[str, Any]:
        return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text}}

    def logprobs(self, tokens: Sequence[Token], has_top: bool, offset: int) -> dict[str, Any]:
        def entry(token: Token | TopToken) -> dict[str, Any]:
            return {"token": token.text, "logprob": token.log_prob, "bytes": list(token.text.encode())}

        return {
            "content": [entry(x) | {"top_logprobs": [*map(entry, x.top)]} for x in tokens],
            "refusal": None,
        }


def routes() -> list[Route]:
    return [
        Route.post("/v1/completions", parse_completion, describe=_describe),
        Route.post("/v1/chat/completions", parse_chat, describe=_describe),
        Route.post("/v1/embeddings", parse_embedding, describe=_describe),
        Route("GET", "/v1/models", _models, _describe),
    ]


def parse_completion(fields: Fields, context: RequestContext) -> Job:
    if fields.get("logprobs") is False:
        del fields["logprobs"]
    body, chosen = _read(fields, _CompletionBody, context)
    if body.echo and body.logprobs is not None:
        raise BadRequest(
            "logprobs cannot go with echo: this model gives its input no probability", "logprobs"
        )
    if body.best_of is not None and (body.best_of < body.n or (body.stream and body.best_of > body.n)):
        raise BadRequest("best_of must be at least n, and cannot be streamed", "best_of")
    texts = wire.rows(body.prompt, "prompt")
    reply = _Reply(_CompletionShape(), context, body.logprobs, texts if body.echo else None)
    return reply.job(body, chosen, texts, body.best_of or body.n)


def parse_chat(fields: Fields, context: RequestContext) -> Job:
    body, chosen = _read(fields, _ChatBody, context)
    if body.top_logprobs and not body.logprobs:
        raise BadRequest("top_logprobs needs logprobs to be true", "top_logprobs")
    with wire.within("messages"):
        messages = [_message(message) for message in cancellable(body.messages)]
    reply = _Reply(_ChatShape(), context, body.top_logprobs if body.logprobs else None, None)
    if (template := context.model.policy.chat) is None:
        return reply.job(body, chosen, ["\n".join(message["content"] for message in messages)], body.n)

    @functools.cache
    def job() -> Any:
        with wire.within("messages"):
            text, is_bare = _conversation(messages, template)
        return reply.job(body, chosen, [text], body.n, is_bare)

    # A template may take seconds, and a call that is a function is made off the event loop.
    return Job(lambda _: job().call, lambda x: job().reply(x), chosen.client_names, body.n, body.stream)


def _read(fields: Fields, kind: type[_Text], context: RequestContext) -> tuple[_Text, parameters.Chosen]:
    body = wire.typed(wire.without(wire.supported(fields, _NEUTRAL_VALUES), {*_OPTIONS, *_LABELS}), kind)
    context.choose(body.model)
    rule = parameters.rule("response_format", body.response_format)
    return body, parameters.read(fields, context.model, names=_OPTIONS, derived=rule)


def _message(fields: Fields) -> dict[str, str]:
    # A client sends an earlier reply back whole, with its empty fields.
    filled = {name: value for name, value in fields.items() if value or name in _Message.__struct_fields__}
    message = wire.typed(filled, _Message, "send only text")
    content = message.content
    text = content if isinstance(content, str) else "\n".join(part.text for part in content)
    return {"role": message.role, "content": text} | ({"name": str(message.name)} if message.name else {})


def _conversation(messages: list[dict[str, str]], template: ChatTemplate) -> tuple[str, bool]:
    """The model's input, and whether it must get no special tokens."""
    try:
        text = template.render(messages)
    except OptionError as error:
        raise BadRequest(str(error)) from None
    unframed = template.unframed(text)  # Every target can read that.
    return (text, True) if unframed is None else (unframed, False)


class _Reply:
    """`top_tokens` is how many of the likeliest tokens to list. None asks for no logprobs."""

    def __init__(
        self,
        shape: _CompletionShape,
        context: RequestContext,
        top_tokens: int | None,
        echoes: list[str] | None,
    ) -> None:
        if top_tokens is not None:
            generation.require_tokens(context.model, "logprobs")
        self._shape, self._context, self._top_tokens, self._echoes = shape, context, top_tokens, echoes
        self._wants_tokens = top_tokens is not None
        self._offsets: dict[int, int] = {}  # Of a stream's rows that have begun.
        self._head: dict[str, Any] = {
            "id": f"{shape.id_prefix}-{context.id}",
            "object": shape.whole_object,
            "created": int(time.time()),
            "model": context.name,
            "system_fingerprint": f"version-{context.version.number}-{context.version.identity}".rstrip("-"),
        }

    def job(
        self, body: _TextBody, chosen: parameters.Chosen, texts: list[str], copies: int, is_bare: bool = False
    ) -> Job:
        work = Generation(
            [Prompt(x, chosen, body.stop, is_bare) for x in texts], copies, False, self._context.model
        )
        asked = wire.typed(
            wire.supported(body.stream_options, {"include_obfuscation": (False,)}), _StreamOptions
        )
        self._copies = copies
        if body.stream:
            self._head |= {"object": self._shape.chunk_object} | (
                {"usage": None} if asked.include_usage else {}
            )

        def reply(results: list[Result]) -> Any:
            groups = work.completions(results)
            if body.stream:
                return self._last_events(groups, asked.include_usage)
            return self._head | {"choices": self._choices(groups, body.n), "usage": _usage(groups)}

        call = work.call(self._wants_tokens, self._on_token if body.stream else None, self._top_tokens or 0)
        return Job(call, reply, chosen.client_names, copies, body.stream)

    def _choices(self, groups: list[list[Completion]], count: int) -> Iterator[dict[str, Any]]:
        for prompt, group in enumerate(groups):
            kept = group if len(group) == count else generation.best_first(group)[:count]
            for index, completion in enumerate(kept, prompt * count):
                content = self._shape.whole(self._echo(prompt) + completion.text)
                yield _choice(index, content, self._logprobs(completion.tokens), completion)

    def _on_token(self, row: int, token: Token, text: str) -> None:
        if text or self._wants_tokens:
            self._context.emit(functools.partial(self._chunk, row, text, token))

    def _chunk(self, row: int, text: str, token: Token | None, ended: Completion | None = None) -> Any:
        is_first, offset = row not in self._offsets, self._offsets.get(row, 0)
        self._offsets[row] = offset + len(token.text if token else "")
        content = self._shape.piece(self._echo(row // self._copies) + text if is_first else text, is_first)
        logprobs = self._logprobs([token], offset) if token else None
        return self._head | {"choices": [_choice(row, content, logprobs, ended)]}

    def _last_events(self, groups: list[list[Completion]], with_usage: bool) -> Iterator[Any]:
        completions = [completion for group in groups for completion in group]
        for row, completion in enumerate(completions):
            if completion.unsent or row not in self._offsets or self._wants_tokens:
                yield self._chunk(row, completion.unsent, completion.last_token)
        # Many clients stop reading text at the chunk with the finish reason, so that one carries none.
        yield from (self._chunk(row, "", None, completion) for row, completion in enumerate(completions))
        if with_usage:
            yield self._head | {"choices": [], "usage": _usage(groups)}
        yield b"[DONE]"

    def _echo(self, prompt: int) -> str:
        return self._echoes[prompt] if self._echoes else ""

    def _logprobs(self, tokens: Sequence[Token], offset: int = 0) -> dict[str, Any] | None:
        written = [token for token in tokens if token.text or not token.is_special]
        return self._shape.logprobs(written, bool(self._top_tokens), offset) if self._wants_tokens else None


def _choice(index: int, content: dict[str, Any], logprobs: Any, ended: Completion | None) -> dict[str, Any]:
    reason = _FINISH_REASONS[ended.finish] if ended else None
    choice = {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}
    if ended:  # Our additions, for an input that lost something. A stream has no header for them.
        losses = {"truncated": ended.result.truncated, "unknown_tokens": ended.result.unknown_tokens}
        choice |= {name: value for name, value in losses.items() if value}
    return choice


def _usage(groups: list[list[Completion]]) -> dict[str, int | None]:
    read = _total([group[0].result.input_tokens for group in groups])
    written = _total([completion.result.output_tokens for group in groups for completion in group])
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": _total([read, written])}


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def parse_embedding(fields: Fields, context: RequestContext) -> Job:
    body = wire.typed(wire.without(fields, {*parameters.READING, *_LABELS}), _EmbeddingBody)
    context.choose(body.model)
    chosen = parameters.read(fields, context.model, Kind.EMBED, parameters.READING)

    def reply(results: list[Result]) -> dict[str, Any]:
        vectors = np.array([result.vector for result in results], "<f4")
        if body.dimensions not in (None, size := vectors.shape[1]):
            raise BadRequest(f"dimensions must be {size}: this model has no shorter vectors", "dimensions")
        rows = (
            (base64.b64encode(x).decode() for x in vectors) if body.encoding_format == "base64" else vectors
        )
        data = ({"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows))
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), _total([x.input_tokens for x in results]))
        return {"object": "list", "data": data, "model": context.name, "usage": usage}

    rows = [Row(text, chosen.options) for text in wire.rows(body.input, "input")]
    return Job(Call(Kind.EMBED, rows), reply, chosen.client_names)


async def _models(context: RequestContext) -> web.StreamResponse:
    served = [context.chosen] if context.chosen else context.catalog.current.values()
    data = [model_object(name, version) for version in served for name in names_of(version)]
    return web.json_response({"object": "list", "data": data})


def model_object(name: str, version: Version) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": int(version.loaded_at), "owned_by": "t5_export"}


def _describe(error: HttpError) -> tuple[int, Any]:
    fields = {
        "message": str(error),
        "type": "server_error" if error.status >= 500 else "invalid_request_error",
        "param": error.parameter,
        "code": _ERROR_CODES.get(error.status),
    }
    return error.status, {"error": fields}
