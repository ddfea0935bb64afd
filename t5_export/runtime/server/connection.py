"""The bytes of a request and of its reply: bounded in size, and in how long a client may keep them."""

import asyncio
import zlib

from aiohttp import web

from .errors import BadRequest, Refusal, TooLarge

UPLOAD_SECONDS = 60
UNREAD_SECONDS = 20  # Less than the 30 s after SIGTERM in which a container must have ended.
_LOOKS = 4  # In that time.
_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS


async def read_body(request: web.Request, limit: int) -> bytes:
    if (request.content_length or 0) > limit:
        raise _too_large(limit)
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:  # A chunked body shows its size only as it is read.
        raise _too_large(limit) from None
    except web.RequestPayloadError:
        raise BadRequest("the request body cannot be read: check its length") from None
    except TimeoutError:
        raise Refusal(408, f"the body took over {UPLOAD_SECONDS} s") from None


def is_compressed(request: web.Request) -> bool:
    encoding = request.headers.get("Content-Encoding", "").lower() or "identity"
    if encoding not in ("identity", "gzip", "deflate"):
        raise Refusal(415, "the Content-Encoding must be gzip or deflate, if there is one")
    return encoding != "identity"


def inflated(body: bytes, limit: int) -> bytes:
    """aiohttp would do this as the bytes arrive: unasked, and to their end."""
    inflater = zlib.decompressobj(_GZIP_OR_DEFLATE)
    try:
        content = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise BadRequest(f"the request body does not match its Content-Encoding: {error}") from None
    if len(content) > limit:
        raise _too_large(limit)
    if not inflater.eof or inflater.unused_data:
        raise BadRequest("the request body is not one whole compressed stream")
    return content


def _too_large(limit: int) -> TooLarge:
    return TooLarge(f"the request is larger than the limit of {limit} bytes: split it")


class ReaderWatch:
    """Hangs up on a client that takes nothing of its reply for UNREAD_SECONDS. A slow one may go on."""

    def __init__(self, request: web.Request) -> None:
        self._transport, self._writer = request.transport, request.writer
        self._taken = self._idle_looks = 0

    def __enter__(self) -> None:
        if self._transport:
            # A reply's last write then ends only once the system has all of it, and an exit loses nothing.
            self._transport.set_write_buffer_limits(high=0)
        self._look_later()

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    def _look_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(UNREAD_SECONDS / _LOOKS, self._look)

    def _look(self) -> None:
        if self._transport is None:
            return
        waiting = self._transport.get_write_buffer_size()
        taken = self._writer.output_size - waiting
        self._idle_looks = self._idle_looks + 1 if waiting and taken == self._taken else 0
        self._taken = taken
        if self._idle_looks < _LOOKS:
            self._look_later()
        else:
            self._transport.abort()
