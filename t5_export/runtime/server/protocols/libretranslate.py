"""LibreTranslate's API, which translates whole documents."""

import dataclasses
import itertools
import urllib.parse
from typing import Any

from aiohttp import web

from ...api.languages import Languages
from ...service import Service
from .. import json_body, parameters
from ..errors import BadRequest, Refusal, TooLarge
from ..exchange import Exchange
from ..json_body import Fields
from ..routes import Route

MAX_CHARACTERS = 2_000_000  # Of a request's texts and glossary.
_MOST_FORM_FIELDS = 64
_LONGEST_PREFIX = 256  # Every sentence gets a copy.


@dataclasses.dataclass(frozen=True)
class Request:
    texts: list[str]
    is_list: bool
    wants_alternatives: bool
    decoding: parameters.Decoding
    arguments: dict[str, Any]  # Of `translate`.
    characters: int
    detected: str | None  # The source language, if the client left it to the server.


def routes() -> list[Route]:
    return [
        Route("POST", "/translate", _translate, key_in_body=_key_in),
        Route("GET", "/languages", _languages, key_in_body=_key_in),
    ]


def parse_request(body: bytes, query: str, service: Service) -> Request:
    fields = _fields_in(body, query)
    is_list, texts = isinstance(fields.peek("q"), list), fields.rows("q")
    source, target = fields.text("source"), fields.text("target")
    arguments: dict[str, Any] = {"format": fields.text("format") or "text", "prefix": fields.text("prefix")}
    languages = service.policy.languages if service.policy else Languages()
    if languages:
        decoding = parameters.read(fields, service.policy, found=_chosen(source, target, languages))
    elif target:
        raise BadRequest(
            f"this model names no languages, so it may not write {json_body.quoted(target)}: export it with "
            "--source_language and --target_language, or leave target out",
            "target",
        )
    else:  # The source still says by whose rules sentences end.
        decoding = parameters.read(fields, service.policy)
        arguments["source_language"] = source if source and source != "auto" else None
    if len(arguments["prefix"] or "") > _LONGEST_PREFIX:
        raise BadRequest(f"prefix may have at most {_LONGEST_PREFIX} characters", "prefix")
    if "glossary" in fields:
        arguments["glossary"] = fields.texts_by_name("glossary")
    wants_alternatives = "alternatives" in fields  # It is the most that the client wants, so none will do.
    fields.ignore(("api_key", "alternatives"))
    fields.refuse_the_rest()
    characters = sum(map(len, itertools.chain(texts, *arguments.get("glossary", {}).items())))
    if characters > MAX_CHARACTERS:
        raise TooLarge(
            f"q and the glossary have over {MAX_CHARACTERS} characters: send the text in parts", "q"
        )
    detected = _only_source(languages) if source == "auto" else None
    return Request(texts, is_list, wants_alternatives, decoding, arguments, characters, detected)


def _fields_in(body: bytes, query: str) -> Fields:
    """By the body and not its Content-Type, since curl calls JSON a form unless it is told otherwise."""
    if body.startswith(b"--"):
        raise Refusal(415, "a multipart form is not supported: send JSON, or a URL-encoded form")
    is_json = body[:64].lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"[")
    values = json_body.load(body) if is_json else _form(body)
    for name, value in _form(query.encode(errors="surrogateescape")).items():
        if values.setdefault(name, value) != value:
            raise BadRequest(
                f"{json_body.quoted(name)} differs between the address and the body: give it once"
            )
    return Fields(values)


def _form(encoded: bytes) -> dict[str, Any]:
    try:
        pairs = urllib.parse.parse_qsl(
            encoded.decode(), keep_blank_values=True, errors="strict", max_num_fields=_MOST_FORM_FIELDS
        )
    except ValueError as error:
        raise BadRequest(f"the fields are neither JSON nor URL-encoded UTF-8: {error!s:.80}") from None
    if len(dict(pairs)) < len(pairs):
        raise BadRequest("a form takes each field once: for several texts, send JSON with a list as q")
    return dict(pairs)


def _key_in(body: bytes, query: str) -> str:
    return _fields_in(body, query).text("api_key") or ""


def _only_source(languages: Languages) -> str:
    """The code of the one language that the model reads, or BCP 47's for an undetermined one."""
    read = languages.of("source")
    return languages._shortest(read[0]) if len(read) == 1 and not languages.reads_any else "und"


def _chosen(source: str | None, target: str | None, languages: Languages) -> list[tuple[str, str, Any]]:
    if source == "auto":
        if len(languages.of("source")) > 1 and not languages.reads_any:
            raise BadRequest("this model cannot detect a language: name the source", "source")
        source = None
    given = (("source", "source_language", source), ("target", "target_language", target))
    return [option for option in given if option[2]]


async def _translate(exchange: Exchange) -> web.StreamResponse:
    service = exchange.model.service
    query = exchange.request.rel_url.raw_query_string
    request = await exchange.parsed(lambda body: parse_request(body, query, service))
    exchange.add_documents(request.characters)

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
    if request.detected:  # The text has not been looked at, hence no confidence.
        detected = {"confidence": 0, "language": request.detected}
        reply["detectedLanguage"] = [detected] * len(texts) if request.is_list else detected
    # Not `json_reply`, which tells of cuts: a piece that met a limit has been translated again in parts.
    return web.json_response(reply)


async def _languages(exchange: Exchange) -> web.StreamResponse:
    policy = exchange.model.service.policy
    return web.json_response(policy.languages.listing() if policy and policy.languages else [])
