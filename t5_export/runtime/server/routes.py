"""What a protocol tells the server about each of its paths."""

import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from aiohttp import web

from . import json_body
from .errors import Refusal
from .exchange import Exchange
from .json_body import Fields

Handler = Callable[[Exchange], Awaitable[web.StreamResponse]]
_Request = TypeVar("_Request")


def plain_error(refusal: Refusal) -> tuple[int, Any]:
    return refusal.status, {"error": str(refusal)}


@dataclasses.dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Handler
    describe: Callable[[Refusal], tuple[int, Any]] = plain_error  # The protocol's status and JSON for it.
    label: str | None = None  # In metrics and the log, where the path is a pattern.
    needs_key: bool = True
    # From the body and the query string, for clients that cannot send a header.
    key_in_body: Callable[[bytes, str], str] | None = None
    is_recorded: bool = True

    @property
    def runs_model(self) -> bool:
        return self.method == "POST"


def taking_json(
    read: Callable[[Fields, Exchange], _Request],
    answer: Callable[[Exchange, _Request], Awaitable[web.StreamResponse]],
) -> Handler:
    """`read` checks the body, on another thread if it is large, and `answer` does what it asks."""

    async def handler(exchange: Exchange) -> web.StreamResponse:
        request = await exchange.parsed(lambda body: read(Fields(json_body.load(body)), exchange))
        return await answer(exchange, request)

    return handler
