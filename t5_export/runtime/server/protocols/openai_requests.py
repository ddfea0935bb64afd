"""Reads the requests of OpenAI's API. Pure functions, no I/O."""

import dataclasses
from typing import Any

from ...api.options import Policy
from .. import json_body, output_rules, parameters
from ..errors import BadRequest
from ..generation import MAX_COPIES, Prompt, TextJob
from ..json_body import Fields, checked_text
from ..stop_sequences import stops_in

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
    "user",
    "metadata",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
)


@dataclasses.dataclass(frozen=True)
class TextRequest:
    model: str | None
    job: TextJob
    choices: int  # For each prompt. With best_of, the job has more copies than this.
    streams: bool
    streams_usage: bool
    echoes: bool
    top_logprobs: int | None  # How many of the likeliest tokens to list. None asks for no logprobs.


@dataclasses.dataclass(frozen=True)
class EmbeddingRequest:
    model: str | None
    texts: list[str]
    as_base64: bool
    dimensions: int | None
    reading: parameters.Decoding


def parse_completion(fields: Fields, policy: Policy | None) -> TextRequest:
    texts, echoes = _texts(fields, "prompt"), bool(fields.flag("echo"))
    if fields.peek("logprobs") is False:
        fields.ignore(["logprobs"])
    top_logprobs = fields.whole_number("logprobs")
    if echoes and top_logprobs is not None:
        raise BadRequest(
            "logprobs cannot go with echo: this model gives its input no probability", "logprobs"
        )
    return _text_request(fields, policy, texts, fields.count("best_of", MAX_COPIES), echoes, top_logprobs)


def parse_chat(fields: Fields, policy: Policy | None) -> TextRequest:
    messages = fields.required("messages")
    if not isinstance(messages, list) or not messages:
        raise BadRequest("messages must be a list of at least one message", "messages")
    text = "\n".join(text for message in messages for text in _texts_of(message))
    wants_logprobs, top_logprobs = fields.flag("logprobs"), fields.whole_number("top_logprobs") or 0
    if top_logprobs and not wants_logprobs:
        raise BadRequest("top_logprobs needs logprobs to be true", "top_logprobs")
    return _text_request(fields, policy, [text], None, False, top_logprobs if wants_logprobs else None)


def parse_embedding(fields: Fields, policy: Policy | None) -> EmbeddingRequest:
    texts = _texts(fields, "input")
    encoding = fields.text("encoding_format")
    if encoding not in (None, "float", "base64"):
        raise BadRequest('encoding_format must be "float" or "base64"', "encoding_format")
    model, dimensions = fields.text("model"), fields.whole_number("dimensions")
    reading = parameters.read(fields, policy, parameters.READING)
    fields.ignore(_LABELS)
    fields.refuse_the_rest()
    return EmbeddingRequest(model, texts, encoding == "base64", dimensions, reading)


def _text_request(
    fields: Fields,
    policy: Policy | None,
    texts: list[str],
    best_of: int | None,
    echoes: bool,
    top_logprobs: int | None,
) -> TextRequest:
    fields.refuse_unsupported(_NEUTRAL_VALUES)
    fields.ignore(_LABELS)
    chosen = parameters.read(fields, policy, _OPTIONS, output_rules.rule_in(fields, "response_format"))
    takes_likeliest = chosen.options.is_plain_greedy and not (policy and policy.sequence_bias)
    if top_logprobs not in (None, 0) and not (top_logprobs == 1 and takes_likeliest):
        raise BadRequest(
            "logprobs are known only for the tokens that were written: ask for 0 of the likeliest, "
            "or for 1 with plain greedy decoding",
            "logprobs",
        )
    choices = fields.count("n", MAX_COPIES) or 1
    streams = bool(fields.flag("stream"))
    if best_of is not None and (best_of < choices or (streams and best_of > choices)):
        raise BadRequest("best_of must be at least n, and cannot be streamed", "best_of")
    stream_options = fields.object("stream_options")
    streams_usage = bool(stream_options.flag("include_usage"))
    stream_options.refuse_unsupported({"include_obfuscation": (False,)})
    stream_options.refuse_the_rest()
    stops = stops_in(fields)
    job = TextJob(
        [Prompt(text, chosen, stops) for text in texts], best_of or choices, top_logprobs is not None
    )
    request = TextRequest(fields.text("model"), job, choices, streams, streams_usage, echoes, top_logprobs)
    fields.refuse_the_rest()
    return request


def _texts(fields: Fields, name: str) -> list[str]:
    value = fields.peek(name)
    if isinstance(value, list) and value and type(value[0]) in (int, list):
        raise BadRequest(
            f"{name} takes text, not token ids, which would be another tokenizer's. "
            "With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False",
            name,
        )
    return fields.rows(name)


def _texts_of(message: Any) -> list[str]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise BadRequest("each of messages must be an object with a role and its content", "messages")
    for name, value in message.items():
        # A client sends an earlier reply back whole, with its empty fields.
        if value and name not in ("role", "content", "name"):
            raise BadRequest(
                f"{json_body.quoted(name)} in messages is not supported by this server: send only text",
                "messages",
            )
    content = message.get("content")
    if not isinstance(content, list):
        return [checked_text(content, "messages.content")]
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text":
            kind = json_body.quoted(str(part.get("type"))) if isinstance(part, dict) else "a bare value"
            raise BadRequest(
                f'the content of messages takes parts of the type "text", not {kind}', "messages"
            )
    return [checked_text(part.get("text"), "messages.content") for part in content]
