"""One request on its way through the server: what a protocol's handler works with."""

import asyncio
import collections
import concurrent.futures
import dataclasses
import json
import re
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from aiohttp import web

from ..service import Listener, Reply
from .errors import Refusal, TooLarge
from .loading import Model
from .settings import Settings

_Result = TypeVar("_Result")

UPLOAD_SECONDS = 60  # A stalled upload would otherwise keep its place in the queue for good.
# Below these, going to a thread and back costs more than the work; above, the work would hold up others.
_SMALL_BODY_BYTES = 4096
_FEW_ROWS = 16
_FEW_VALUES = 2048
_GIVEN_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx holds the events back.
}


class Inbox:
    """Carries calls from the model's thread to the event loop, which a whole step's tokens wake only once."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._calls: collections.deque[tuple[Callable[[Any], object], Any]] = collections.deque()
        self._is_due = False

    def post(self, function: Callable[[Any], object], argument: Any) -> None:
        self._calls.append((function, argument))
        if not self._is_due and not self._loop.is_closed():
            self._is_due = True
            self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_due = False
        while self._calls:
            function, argument = self._calls.popleft()
            function(argument)


class Exchange:
    def __init__(self, request: web.Request, model: Model, settings: Settings, inbox: Inbox) -> None:
        self.request = request
        self.model = model
        self.settings = settings
        self.inbox = inbox
        given = request.headers.get("X-Request-Id", "")
        self.id = given if _GIVEN_ID.fullmatch(given) else uuid.uuid4().hex
        self.started = time.monotonic()
        self.deadline = self.started + settings.request_timeout if settings.request_timeout else None
        self.reply: Reply | None = None
        self.stream: web.StreamResponse | None = None  # From the first event on.
        self._is_large = False
        self._is_over = False
        self._work: concurrent.futures.Future[Reply] | None = None

    async def parsed(self, parse: Callable[[bytes], _Result]) -> _Result:
        body = await self._body()
        self._is_large = len(body) > _SMALL_BODY_BYTES
        return await asyncio.to_thread(parse, body) if self._is_large else parse(body)

    async def submit(
        self, signature: str, inputs: Mapping[str, Any], rows: int, listener: Listener | None = None
    ) -> asyncio.Future[None]:
        """Starts the model's work. Once the future is done, `result` has the reply."""
        if self._is_large or rows > _FEW_ROWS:
            work = await asyncio.to_thread(self._start, signature, inputs, listener)
        else:
            work = self._start(signature, inputs, listener)
        ended = asyncio.get_running_loop().create_future()
        work.add_done_callback(lambda _: self.inbox.post(_mark_done, ended))
        return ended

    def result(self) -> Reply:
        assert self._work is not None
        self.reply = self._work.result(0)
        return self.reply

    async def run(self, signature: str, inputs: Mapping[str, Any], rows: int) -> Reply:
        ended = await self.submit(signature, inputs, rows)
        await ended
        return self.result()

    async def json_reply(self, write: Callable[[], bytes]) -> web.Response:
        """`write` turns the model's reply into JSON."""
        assert self.reply is not None
        is_large = sum(value.size for value in self.reply.outputs.values()) > _FEW_VALUES
        body = await asyncio.to_thread(write) if is_large else write()
        response = web.Response(body=body, content_type="application/json")
        if cut := sum(row.was_cut for row in self.reply.usage):
            response.headers["X-Truncated-Inputs"] = str(cut)
        return response

    async def send(self, *events: Any) -> None:
        """Server-sent events. The status line waits for the first, so an early error keeps its own."""
        stream = await self._opened_stream()
        await stream.write(_encoded(events))

    async def send_last(self, *events: Any) -> web.StreamResponse:
        stream = await self._opened_stream()
        await stream.write_eof(_encoded(events))
        return stream

    def abandon_work(self) -> None:
        self._is_over = True
        if self._work is not None:
            self._work.cancel()
            self._work = None  # Its callback refers to this object, and the cycle would keep the body alive.

    def _start(
        self, signature: str, inputs: Mapping[str, Any], listener: Listener | None
    ) -> "concurrent.futures.Future[Reply]":
        work = self._work = self.model.service.submit(
            signature, inputs, deadline=self.deadline, listener=listener
        )
        if self._is_over:  # The client left while another thread was tokenizing.
            work.cancel()
        return work

    async def _opened_stream(self) -> web.StreamResponse:
        if self.stream is None:
            self.stream = web.StreamResponse(headers=_STREAM_HEADERS | {"X-Request-Id": self.id})
            await self.stream.prepare(self.request)
        return self.stream

    async def _body(self) -> bytes:
        limit = self.settings.max_request_bytes
        too_large = f"the request is larger than the limit of {limit} bytes: split it"
        if (self.request.content_length or 0) > limit:
            raise TooLarge(too_large)
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                return await self.request.read()
        except web.HTTPRequestEntityTooLarge:
            # A chunked or compressed body shows its size only as it is read.
            raise TooLarge(too_large) from None
        except web.RequestPayloadError:
            raise Refusal(
                400, "the request body cannot be read: check its Content-Encoding and length"
            ) from None
        except TimeoutError:
            raise Refusal(408, f"the body took over {UPLOAD_SECONDS} s") from None


def plain_error(refusal: Refusal) -> tuple[int, Any]:
    return refusal.status, {"error": str(refusal)}


@dataclasses.dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Callable[[Exchange], Awaitable[web.StreamResponse]]
    describe: Callable[[Refusal], tuple[int, Any]] = plain_error  # The protocol's status and JSON for it.
    label: str | None = None  # In metrics and the log, where the path is a pattern.
    needs_key: bool = True
    is_recorded: bool = True

    @property
    def runs_model(self) -> bool:
        return self.method == "POST"


def _mark_done(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _encoded(events: tuple[Any, ...]) -> bytes:
    """Bytes go as they are. JSON stays ASCII, since some clients end a line at U+2028."""
    return b"".join(b"data: %s\n\n" % (x if isinstance(x, bytes) else json.dumps(x).encode()) for x in events)
