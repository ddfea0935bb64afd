"""LibreTranslate's API, which translates whole documents."""

import dataclasses
import urllib.parse
from typing import Any

from aiohttp import web

from ...api.languages import Languages
from ...service import Service
from .. import json_body, parameters
from ..errors import BadRequest, Refusal
from ..exchange import Exchange
from ..json_body import Fields
from ..routes import Route

_MOST_FORM_FIELDS = 64
_LONGEST_PREFIX = 256  # Every sentence gets a copy.


@dataclasses.dataclass(frozen=True)
class Request:
    texts: list[str]
    is_list: bool
    wants_alternatives: bool
    decoding: parameters.Decoding
    arguments: dict[str, Any]  # Of `translate`.


def routes() -> list[Route]:
    return [
        Route("POST", "/translate", _translate, key_in_body=_key_in),
        Route("GET", "/languages", _languages, key_in_body=_key_in),
    ]


def parse_request(body: bytes, service: Service) -> Request:
    fields = _fields_in(body)
    is_list, texts = isinstance(fields.peek("q"), list), fields.rows("q")
    source, target = fields.text("source"), fields.text("target")
    arguments: dict[str, Any] = {"format": fields.text("format") or "text", "prefix": fields.text("prefix")}
    if service.policy and service.policy.languages:
        decoding = parameters.read(
            fields, service.policy, found=_chosen(source, target, service.policy.languages)
        )
    else:  # The client cannot leave them out. The source still says by whose rules sentences end.
        decoding = parameters.read(fields, service.policy)
        arguments["source_language"] = source if source and source != "auto" else None
    if len(arguments["prefix"] or "") > _LONGEST_PREFIX:
        raise BadRequest(f"prefix may have at most {_LONGEST_PREFIX} characters", "prefix")
    if "glossary" in fields:
        arguments["glossary"] = fields.texts_by_name("glossary")
    wants_alternatives = "alternatives" in fields  # It is the most that the client wants, so none will do.
    fields.ignore(("api_key", "alternatives"))
    fields.refuse_the_rest()
    return Request(texts, is_list, wants_alternatives, decoding, arguments)


def _fields_in(body: bytes) -> Fields:
    """By the body and not its Content-Type, since curl calls JSON a form unless it is told otherwise."""
    if body[:64].lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"["):
        return Fields(json_body.load(body))
    if body.startswith(b"--"):
        raise Refusal(415, "a multipart form is not supported: send JSON, or a URL-encoded form")
    try:
        pairs = urllib.parse.parse_qsl(
            body.decode(), keep_blank_values=True, errors="strict", max_num_fields=_MOST_FORM_FIELDS
        )
    except ValueError as error:
        raise BadRequest(f"the body is neither JSON nor a URL-encoded form in UTF-8: {error!s:.80}") from None
    if len(dict(pairs)) < len(pairs):
        raise BadRequest("a form takes each field once: for several texts, send JSON with a list as q")
    return Fields(dict(pairs))


def _key_in(body: bytes) -> str:
    return _fields_in(body).text("api_key") or ""


def _chosen(source: str | None, target: str | None, languages: Languages) -> list[tuple[str, str, Any]]:
    if source == "auto":
        if len(languages.of("source")) > 1 and not languages.reads_any:
            raise BadRequest("this model cannot detect a language: name the source", "source")
        source = None
    given = (("source", "source_language", source), ("target", "target_language", target))
    return [option for option in given if option[2]]


async def _translate(exchange: Exchange) -> web.StreamResponse:
    service = exchange.model.service
    request = await exchange.parsed(lambda body: parse_request(body, service))

    def translate(own_service: Service) -> list[str]:
        from ... import documents

        return documents.translate(
            own_service, request.texts, **{**request.arguments, **request.decoding.given}
        )

    try:
        texts = await exchange.in_own_thread(translate)
    except ImportError as error:
        raise Refusal(501, str(error)) from None
    except ValueError as error:
        raise request.decoding.refusal(error) from None
    reply: dict[str, Any] = {"translatedText": texts if request.is_list else texts[0]}
    if request.wants_alternatives:
        reply["alternatives"] = [[] for _ in texts] if request.is_list else []
    # Not `json_reply`, which tells of cuts: a piece that met a limit has been translated again in parts.
    return web.json_response(reply)


async def _languages(exchange: Exchange) -> web.StreamResponse:
    policy = exchange.model.service.policy
    return web.json_response(policy.languages.listing() if policy and policy.languages else [])
