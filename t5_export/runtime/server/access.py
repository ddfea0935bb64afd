"""Who may call: whoever shows one of the keys in --api_key_file."""

import base64
import contextlib
import hmac
from collections.abc import Mapping, Sequence

from aiohttp import web

from . import connection
from .errors import BadRequest, Refusal
from .routes import Route

# The most that is read for a client that has not yet shown a key.
MAX_BODY_WITH_KEY = 2**18


async def require_key(request: web.Request, route: Route, keys: Sequence[bytes]) -> None:
    shown, remedy = _key_in_headers(request.headers), "send the header `Authorization: Bearer KEY`"
    if route.key_in_body and not shown:
        remedy += f", or api_key in the address or an uncompressed body of at most {MAX_BODY_WITH_KEY} bytes"
        query = request.rel_url.raw_query_string
        with contextlib.suppress(BadRequest):
            shown = route.key_in_body(b"", query).encode()
            if not shown and request.content_length and "Content-Encoding" not in request.headers:
                shown = route.key_in_body(await connection.read_body(request, MAX_BODY_WITH_KEY), "").encode()
    if not any(hmac.compare_digest(shown, key) for key in keys):
        raise Refusal(401, f"the API key is missing or wrong: {remedy}")


def _key_in_headers(headers: Mapping[str, str]) -> bytes:
    scheme, _, value = headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode(errors="replace")
    # A browser can only ask for a password, and then adds it even to requests that other sites make.
    if scheme.lower() == "basic" and headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin"):
        try:
            return base64.b64decode(value).partition(b":")[2]
        except ValueError:
            return b""
    return b""
