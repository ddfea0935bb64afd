"""One request on its way through the server: what a protocol's handler works with."""

import asyncio
import concurrent.futures
import functools
import json
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from aiohttp import web

from ..api.cancellation import cancellable, checkpoint
from ..service import Reply, Usage
from . import connection, heap, json_body
from .errors import naming_the_row
from .inbox import Inbox
from .loading import Model
from .queueing import Queue, Workers
from .settings import Settings

_Result = TypeVar("_Result")

# Below these, going to a thread and back costs more than the work; above, the work would hold up others.
_SMALL_BODY_BYTES = 4096
_FEW_ROWS = 16
_FEW_VALUES = 2048
# JSON's parser holds the GIL throughout, so bodies above this size are parsed one at a time.
_HUGE_BODY_BYTES, _HUGE_BODY_LOCK = 2**16, threading.Lock()
_GIVEN_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx holds the events back.
}


class Exchange:
    def __init__(
        self,
        request: web.Request,
        model: Model,
        settings: Settings,
        inbox: Inbox,
        queue: Queue,
        workers: Workers,
    ) -> None:
        self.request = request
        self.model = model
        self.settings = settings
        self.inbox = inbox
        given = request.headers.get("X-Request-Id", "")
        self.id = given if _GIVEN_ID.fullmatch(given) else secrets.token_hex(16)
        self.started = time.monotonic()
        self.deadline = self.started + settings.request_timeout if settings.request_timeout else None
        self.headers = {"X-Request-Id": self.id, "X-Model-Version": str(model.version)}  # Of the response.
        self.replies: list[Reply] = []  # The model's.
        self.stream: web.StreamResponse | None = None  # From the first event on.
        self._queue, self._workers = queue, workers
        self._last_events = b""
        self._is_large = False
        self._is_huge = False
        self._is_over = threading.Event()
        self._threads = 0  # That work for it now.
        self._work: list[concurrent.futures.Future[Reply]] = []

    async def parsed(self, parse: Callable[[bytes], _Result]) -> _Result:
        limit = self.settings.max_request_bytes
        body = await connection.read_body(self.request, limit)
        self._queue.enter(self)
        if connection.is_compressed(self.request):
            body = await self.in_thread(functools.partial(connection.inflated, body, limit))
        self._is_large, self._is_huge = len(body) > _SMALL_BODY_BYTES, len(body) > _HUGE_BODY_BYTES

        def parse_alone() -> _Result:
            with _HUGE_BODY_LOCK:
                checkpoint()
                return parse(body)

        return await self.compute(parse_alone if self._is_huge else lambda: parse(body))

    def add_documents(self, characters: int) -> None:
        self._queue.add_documents(self, characters)

    async def compute(self, job: Callable[[], _Result]) -> _Result:
        """For work that grows with the request or its reply: in a thread, if either is large."""
        return await self.in_thread(job) if self._is_large else job()

    async def in_thread(self, job: Callable[[], _Result]) -> _Result:
        """The job stops at its first checkpoint after the request is over, and keeps the place until then."""
        future = self._workers.start(job, self._is_over)
        self._threads += 1
        future.add_done_callback(lambda _: self.inbox.post(Exchange._thread_ended, self))
        try:
            return await asyncio.wrap_future(future)
        finally:
            del future, job  # An error's traceback has this frame, and the cycle would keep all its data.

    def _thread_ended(self) -> None:
        self._threads -= 1
        self._leave_if_stopped()

    async def submit(
        self, signature: str, inputs: Mapping[str, Any], rows: int, may_have_rules: bool = False, **call: Any
    ) -> asyncio.Future[None]:
        """Starts the model's work. Once the future is done, `result` has the reply."""
        self._is_large |= rows > _FEW_ROWS or may_have_rules  # Even a short rule can be slow to compile.
        work = await self.compute(lambda: self.start(signature, inputs, **call))
        ended = asyncio.get_running_loop().create_future()
        work.add_done_callback(lambda _: self.inbox.post(_mark_done, ended))
        return ended

    def start(
        self, signature: str, inputs: Mapping[str, Any], **call: Any
    ) -> "concurrent.futures.Future[Reply]":
        """`Service.submit`, on any thread, for work that ends with this request."""
        work = self.model.service.submit(signature, inputs, deadline=self.deadline, **call)
        self._work.append(work)
        if self._is_over.is_set():  # The client left while another thread was tokenizing.
            work.cancel()
        return work

    def result(self) -> Reply:
        self.replies = [self._work[-1].result(0)]
        self._is_large |= sum(x.size for x in self.replies[0].outputs.values()) > _FEW_VALUES
        return self.replies[0]

    async def run(self, signature: str, inputs: Mapping[str, Any], rows: int, **call: Any) -> Reply:
        try:
            await (await self.submit(signature, inputs, rows, **call))
            return self.result()
        except ValueError as error:
            raise naming_the_row(error, len(inputs.get("inputs", ()))) from None

    async def in_own_thread(self, job: Callable[[Any], _Result]) -> _Result:
        """For a job that calls the service, which it is given, and waits for it."""
        result = await self.in_thread(lambda: job(_OwnService(self)))
        self.replies = [x.result() for x in self._work if x.done() and not (x.cancelled() or x.exception())]
        return result

    async def json_reply(self, build: Callable[[], Any]) -> web.Response:
        body = await self.compute(lambda: json_body.dump(build()))
        if cut := sum(row.was_cut for row in self.usage):
            self.headers["X-Truncated-Inputs"] = str(cut)
        if cut := sum(row.hit_limit for row in self.usage):
            self.headers["X-Truncated-Outputs"] = str(cut)
        return web.Response(body=body, content_type="application/json")

    @property
    def usage(self) -> list[Usage]:
        return [row for reply in self.replies for row in reply.usage]

    async def send(self, *events: Any) -> None:
        """Server-sent events. The status line waits for the first, so an early error keeps its own."""
        if self.stream is None:
            self.stream = web.StreamResponse(headers=_STREAM_HEADERS | self.headers)
            await self.stream.prepare(self.request)
        await self.stream.write(_encoded(events))
        await asyncio.sleep(0)  # A write does not yield, and a backlog of events can be long.

    def end_stream(self, events: Iterable[Any]) -> web.StreamResponse:
        """The response for a handler to return, with these as its last events."""
        self._last_events = _encoded(events)
        return web.StreamResponse(headers=_STREAM_HEADERS) if self.stream is None else self.stream

    async def deliver(self, response: web.StreamResponse) -> None:
        """Returns once the whole reply has left this process."""
        if not response.prepared:
            response.headers.update(self.headers)
            await response.prepare(self.request)
        await response.write_eof(self._last_events)

    def leave_place(self) -> None:
        self._queue.leave(self)

    def abandon_work(self) -> None:
        self._is_over.set()
        self._leave_if_stopped()
        # Their callbacks refer to this object, and the cycle would keep the body alive.
        left, self._work = self._work, []
        for work in left:
            work.cancel()

    def _leave_if_stopped(self) -> None:
        if self._is_over.is_set() and not self._threads:
            self.leave_place()
            if self._is_huge:
                heap.trim_soon()


class _OwnService:
    def __init__(self, exchange: Exchange) -> None:
        self.submit = exchange.start
        self._service = exchange.model.service

    def __getattr__(self, name: str) -> Any:
        return getattr(self._service, name)


def _mark_done(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _encoded(events: Iterable[Any]) -> bytes:
    """Bytes go as they are. JSON stays ASCII, since some clients end a line at U+2028."""
    lines = (x if isinstance(x, bytes) else json.dumps(x).encode() for x in cancellable(events))
    return b"".join(b"data: %s\n\n" % line for line in lines)
