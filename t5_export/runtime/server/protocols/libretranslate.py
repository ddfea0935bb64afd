"""LibreTranslate's API, which translates whole documents."""

import itertools
import urllib.parse
from typing import Any

from aiohttp import web
from msgspec import Struct

from ...api.languages import Languages
from ...api.model import Model
from .. import parameters, wire
from ..context import RequestContext, Route
from ..wire import BadRequest, Fields, HttpError, Texts, TooLarge

MAX_CHARACTERS = 2_000_000  # Of a request's texts and glossary.
_MOST_FORM_FIELDS = 64
_LONGEST_PREFIX = 256  # Every sentence gets a copy.


class _Body(Struct):
    q: Texts
    source: str = ""
    target: str = ""
    format: str = ""
    prefix: str | None = None
    glossary: dict[str, str] = {}
    alternatives: Any = None  # The most that the client wants, so none will do.
    api_key: Any = None


_FIELDS = {*_Body.__struct_fields__, *parameters.ONE_OUTPUT}


def routes() -> list[Route]:
    return [
        Route("POST", "/translate", _translate, key_in_body=_key_in),
        Route("GET", "/languages", _languages, key_in_body=_key_in),
    ]


async def _translate(context: RequestContext) -> web.StreamResponse:
    query = context.request.rel_url.raw_query_string
    body, chosen, characters = await context.parsed(lambda x: _parse(_fields_in(x, query), context))
    context.queue.add_documents(context, characters)
    options, languages = dict(chosen.given), context.model.policy.languages
    if context.adapter:  # The translator goes by its defaults.
        options["adapter"] = context.adapter
    if not languages and body.source not in ("", "auto"):  # It still says by whose rules sentences end.
        options["source_language"] = body.source

    def translate(model: Model) -> list[Any]:
        from ...documents import Translator

        texts = wire.rows(body.q, "q")
        return Translator(model).translate(
            texts, body.format or "text", body.glossary, body.prefix, details=True, **options
        )

    try:
        found = await context.asking_model(translate)
    except ImportError as error:
        raise HttpError(501, str(error)) from None
    except ValueError as error:
        raise parameters.in_clients_words(error, chosen.client_names) from None
    texts = [x["text"] for x in found]
    columns: dict[str, list[Any]] = {"translatedText": texts, "doubts": [x["doubts"] for x in found]}
    if body.alternatives is not None:
        columns["alternatives"] = [[]] * len(texts)
    if body.source == "auto":  # The text has not been looked at, hence no confidence.
        columns["detectedLanguage"] = [{"confidence": 0, "language": _only_source(languages)}] * len(texts)
    # No header tells of cuts: a piece that met a limit has been translated again in parts.
    return web.json_response({name: x if isinstance(body.q, list) else x[0] for name, x in columns.items()})


def _parse(fields: Fields, context: RequestContext) -> tuple[_Body, parameters.Chosen, int]:
    body = wire.typed(wire.without(fields, parameters.ONE_OUTPUT), _Body)
    if not context.chosen:
        context.choose(context.catalog.translator("" if body.source == "auto" else body.source, body.target))
    model, languages = context.model, context.model.policy.languages
    if len(body.prefix or "") > _LONGEST_PREFIX:
        raise BadRequest(f"prefix may have at most {_LONGEST_PREFIX} characters", "prefix")
    characters = sum(map(len, itertools.chain(wire.rows(body.q, "q"), *body.glossary.items())))
    if characters > MAX_CHARACTERS:
        raise TooLarge(
            f"q and the glossary have over {MAX_CHARACTERS} characters: send the text in parts", "q"
        )
    if body.target and not languages:
        raise BadRequest(
            f"this model names no languages, so it may not write {wire.quoted(body.target)}: export it with "
            "--source_language and --target_language, or leave target out",
            "target",
        )
    if body.source == "auto" and len(languages.of("source")) > 1 and not languages.reads_any:
        raise BadRequest("this model cannot detect a language: name the source", "source")
    source = body.source if languages and body.source != "auto" else ""
    derived = [
        ("source", "source_language", source or None),
        ("target", "target_language", body.target or None),
    ]
    return body, parameters.read(fields, model, derived=derived), characters


def _fields_in(body: bytes, query: str) -> Fields:
    """By the body and not its Content-Type, since curl calls JSON a form unless it is told otherwise."""
    if body.startswith(b"--"):
        raise HttpError(415, "a multipart form is not supported: send JSON, or a URL-encoded form")
    is_json = body[:64].lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"[")
    # Gateways and browsers add fields of their own to an address.
    ours = "&".join(pair for pair in query.split("&") if pair.partition("=")[0] in _FIELDS)
    return wire.joined(
        wire.load(body) if is_json else _form(body), _form(ours.encode(errors="surrogateescape"))
    )


def _form(encoded: bytes) -> Fields:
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
    key = _fields_in(body, query).get("api_key")
    return key if isinstance(key, str) else ""


def _only_source(languages: Languages) -> str:
    """The code of the one language that the model reads, or BCP 47's for an undetermined one."""
    read = languages.of("source")
    return languages.shortest(read[0]) if len(read) == 1 and not languages.reads_any else "und"


async def _languages(context: RequestContext) -> web.StreamResponse:
    if context.chosen:
        return web.json_response(context.model.policy.languages.listing())
    return web.json_response(context.catalog.languages())
