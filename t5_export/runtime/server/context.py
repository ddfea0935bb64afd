"""One request on its way through the server: its body comes in, its call runs, and its reply goes out."""

import asyncio
import concurrent.futures
import dataclasses
import functools
import json
import re
import secrets
import threading
import time
import urllib.parse
import zlib
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from aiohttp import web

from ..api.calls import Call, Kind, Losses, Result
from ..api.cancellation import cancellable, checkpoint
from ..api.model import Model
from ..api.options import Options
from . import concurrency, parameters, wire
from .catalog import Catalog, adapter_in, names_of
from .loading import Version
from .settings import Settings
from .wire import BadRequest, Fields, HttpError, TooLarge

UPLOAD_SECONDS = 60
UNREAD_SECONDS = 20  # Less than the 30 s after SIGTERM in which a container must have ended.

# Below these, going to a thread and back costs more than the work; above, the work would hold up others.
_SMALL_BODY_BYTES, _FEW_ROWS, _FEW_OUTPUT_TOKENS = 4096, 16, 2048
# JSON's parser holds the GIL throughout, so bodies above this size are parsed one at a time.
_HUGE_BODY_BYTES, _HUGE_BODY_LOCK = 2**16, threading.Lock()
_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS
_GIVEN_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_LOSS_HEADERS = ("X-Truncated-Inputs", "X-Inputs-With-Unknown-Tokens", "X-Truncated-Outputs")
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx holds the events back.
}

_Value = TypeVar("_Value")
Handler = Callable[["RequestContext"], Awaitable[web.StreamResponse]]


class Job(NamedTuple):
    """What a protocol makes of a request."""

    call: Call | Callable[[Model], Call]  # A function may ask the model first, and wait for it.
    reply: Callable[[list[Result]], Any]  # The JSON, for `wire.dump`. Of a stream, its last events.
    client_names: Mapping[str, str] = {}  # Of the options, for an error's message.
    copies: int = 1  # Rows for each of the client's inputs.
    streams: bool = False


def plain_error(error: HttpError) -> tuple[int, Any]:
    return error.status, {"error": str(error)}


@dataclasses.dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Handler
    describe: Callable[[HttpError], tuple[int, Any]] = plain_error  # The protocol's status and JSON for it.
    label: str | None = None  # In metrics and the log, where the path is a pattern.
    needs_key: bool = True
    # From the body and the query string, for clients that cannot send a header.
    key_in_body: Callable[[bytes, str], str] | None = None
    is_recorded: bool = True

    @classmethod
    def post(cls, path: str, parse: Callable[[Fields, "RequestContext"], Job], **more: Any) -> "Route":
        """One that takes JSON and calls the model."""

        async def handler(context: RequestContext) -> web.StreamResponse:
            return await context.run(await context.parsed(lambda body: parse(wire.load(body), context)))

        return cls("POST", path, handler, **more)


class RequestContext:
    def __init__(
        self,
        request: web.Request,
        catalog: Catalog,
        settings: Settings,
        queue: concurrency.Queue,
        workers: concurrency.Workers,
    ) -> None:
        self.request, self.catalog, self.settings = request, catalog, settings
        self.chosen: Version | None = None
        self.adapter = ""  # That the model's name asks for.
        given = request.headers.get("X-Request-Id", "")
        self.id = given if _GIVEN_ID.fullmatch(given) else secrets.token_hex(16)
        self.started = time.monotonic()
        self.headers = {"X-Request-Id": self.id}  # Of the response.
        self.results: list[Result] = []  # For the metrics and the log.
        self.stream: web.StreamResponse | None = None  # From the first event on.
        self.queue, self._workers = queue, workers
        self._events: asyncio.Queue[Callable[[], Any] | None] = asyncio.Queue()
        self._last_events = b""
        self._is_large = self._is_huge = False
        self._is_over = threading.Event()
        self._threads = 0  # That work for it now.
        self._futures: list[concurrent.futures.Future[list[Result]]] = []
        self._choosing = threading.Lock()  # A version that was chosen after the end would never be released.
        if not catalog.has_several:
            self._acquire(*catalog.current)

    @property
    def version(self) -> Version:
        if self.chosen is None:
            raise self.catalog.not_found("name a model, or put /models/NAME before the route")
        return self.chosen

    @property
    def model(self) -> Model:
        return _WithAdapter(self.version.model, self.adapter) if self.adapter else self.version.model

    @property
    def name(self) -> str:
        return f"{self.version.name}:{self.adapter}" if self.adapter else self.version.name

    def choose(self, asked: str) -> None:
        """Takes NAME or NAME:ADAPTER, on any thread.

        Where the model is settled already, a name that is no model's passes, as clients have defaults.
        """
        if not asked:
            return
        name = asked.partition(":")[0]
        if self.chosen is None:
            self._acquire(name)
        version = self.version
        if name != version.name and (name in self.catalog.current or name in self.catalog.unloaded):
            raise BadRequest(f"the request names two models, {version.name} and {name}: name one", "model")
        adapter = adapter_in(asked, version)
        # Beside adapters, a stray name may be a misspelt or retired one, unless the path has named the base.
        is_routed = self.request.match_info.get("model", asked) != asked
        is_stray = version.model.adapters and not (adapter or is_routed)
        is_other = name != version.name and (self.settings.model_name or is_stray)
        if is_other or (adapter and adapter not in version.model.adapters):
            raise self.catalog.not_found(f"the model {wire.quoted(asked)} does not exist", names_of(version))
        self.adapter = _one_adapter(self.adapter, adapter)

    async def parsed(self, parse: Callable[[bytes], _Value]) -> _Value:
        """Reads the body, and takes a place in the queue."""
        limit = self.settings.max_request_bytes
        encoding = self.request.headers.get("Content-Encoding", "").lower() or "identity"
        if encoding not in ("identity", "gzip", "deflate"):
            raise HttpError(415, "the Content-Encoding must be gzip or deflate, if there is one")
        body = await read_body(self.request, limit)
        self.queue.enter(self)
        if encoding != "identity":
            body = await self.in_thread(functools.partial(_inflated, body, limit))
        self._is_large, self._is_huge = len(body) > _SMALL_BODY_BYTES, len(body) > _HUGE_BODY_BYTES

        def parse_alone() -> _Value:
            with _HUGE_BODY_LOCK:
                checkpoint()
                return parse(body)

        value = await self._computed(parse_alone if self._is_huge else lambda: parse(body))
        if self.catalog.has_several:
            self.queue.assign(self, self.version.name)
        return value

    async def run(self, job: Job) -> web.StreamResponse:
        """Calls the model, and makes the reply. A stream's events go out meanwhile."""
        call = job.call if isinstance(job.call, Call) else await self.asking_model(job.call)
        self._is_large |= len(call.rows) > _FEW_ROWS or any(len(x.targets) > _FEW_ROWS for x in call.rows)
        try:
            # From a worker, the model's own thread for a large call takes turns too.
            future = await self._computed(lambda: self.submit(call))
            future.add_done_callback(lambda _: self._workers.post(self._events.put_nowait, None))
            if job.streams:  # The client may be far behind the model.
                future.add_done_callback(lambda _: self._workers.post(self.queue.leave, self))
            while event := await self._events.get():
                await self._send(event())
            results = future.result()
            written = sum(x.output_tokens or 0 for x in results)
            self._is_large |= call.kind is Kind.TENSORS or written > _FEW_OUTPUT_TOKENS
            write = _encoded if job.streams else wire.dump
            body = await self._computed(lambda: write(job.reply(results)))
        except ValueError as error:
            raise parameters.in_clients_words(error, job.client_names, len(call.rows), job.copies) from None
        self.results = [] if call.kind is Kind.TOKENIZE else results
        if job.streams:
            return self._ended_with(body)
        for name, rows in zip(_LOSS_HEADERS, Losses.of(self.results), strict=True):
            if rows:
                self.headers[name] = str(len(rows))
        return web.Response(body=body, content_type="application/json")

    def submit(self, call: Call) -> concurrent.futures.Future[list[Result]]:
        """`Model.submit`, on any thread, for work that ends with this request."""
        if seconds := self.settings.request_timeout:
            call = dataclasses.replace(call, deadline=self.started + seconds)
        self._futures.append(future := self.model.submit(call))
        if self._is_over.is_set():  # The client left meanwhile.
            future.cancel()
        return future

    async def asking_model(self, job: Callable[[Model], _Value]) -> _Value:
        """For a job that calls the model itself, and waits for it."""
        model = _ScopedModel(self)
        value = await self.in_thread(lambda: job(model))
        self.results = model.results
        return value

    async def in_thread(self, job: Callable[[], _Value]) -> _Value:
        """The job stops at its first checkpoint after the request is over, and keeps the place until then."""
        future = self._workers.start(job, self._is_over)
        self._threads += 1
        future.add_done_callback(lambda _: self._workers.post(RequestContext._thread_ended, self))
        try:
            return await asyncio.wrap_future(future)
        finally:
            del future, job  # An error's traceback has this frame, and the cycle would keep all its data.

    def emit(self, event: Callable[[], Any]) -> None:
        """Adds to the stream, from the model's thread. The event is made on the loop's."""
        self._workers.post(self._events.put_nowait, event)

    def end_stream(self, event: Any) -> web.StreamResponse:
        return self._ended_with(_encoded([event]))

    async def deliver(self, response: web.StreamResponse) -> None:
        """Returns once the whole reply has left this process."""
        if not response.prepared:
            response.headers.update(self.headers)
            await response.prepare(self.request)
        await response.write_eof(self._last_events)

    def stop_work(self) -> None:
        with self._choosing:
            self._is_over.set()
        self._leave_if_stopped()
        # Their callbacks refer to this object, and the cycles would keep the body alive.
        left, self._futures, self._events = self._futures, [], asyncio.Queue()
        for future in left:
            future.cancel()
        if self.chosen:
            self.catalog.release(self.chosen)

    def _acquire(self, name: str) -> None:
        with self._choosing:
            if self._is_over.is_set():
                raise concurrent.futures.CancelledError
            self.chosen = self.catalog.acquire(name)
        self.headers["X-Model-Version"] = str(self.chosen.number)
        if self.catalog.has_several:
            self.headers["X-Model-Name"] = urllib.parse.quote(name)

    async def _computed(self, job: Callable[[], _Value]) -> _Value:
        return await self.in_thread(job) if self._is_large else job()

    async def _send(self, event: Any) -> None:
        """The status line waits for the first event, so an early error keeps its own."""
        if self.stream is None:
            self.stream = web.StreamResponse(headers=_STREAM_HEADERS | self.headers)
            await self.stream.prepare(self.request)
        await self.stream.write(_encoded([event]))
        await asyncio.sleep(0)  # A write does not yield, and a backlog of events can be long.

    def _ended_with(self, events: bytes) -> web.StreamResponse:
        self._last_events = events
        return web.StreamResponse(headers=_STREAM_HEADERS) if self.stream is None else self.stream

    def _thread_ended(self) -> None:
        self._threads -= 1
        self._leave_if_stopped()

    def _leave_if_stopped(self) -> None:
        if self._is_over.is_set() and not self._threads:
            self.queue.leave(self)
            if self._is_huge:
                concurrency.trim_heap_soon()


class _WithAdapter(Model):
    """The model, as a request sees it that has named an adapter. Without one it is the model itself."""

    def __init__(self, model: Model, adapter: str = "") -> None:
        self._model, self._adapter = model, adapter
        self.signatures, self.policy = model.signatures, model.policy
        self.kinds, self.gives_tokens = model.kinds, model.gives_tokens

    def options(self, chosen: Mapping[str, Any], kind: Kind = Kind.GENERATE) -> Options:
        if self._adapter:
            chosen = {**chosen, "adapter": _one_adapter(self._adapter, chosen.get("adapter"))}
        return self._model.options(chosen, kind)

    def submit(self, call: Call) -> concurrent.futures.Future[list[Result]]:
        return self._model.submit(call)

    def close(self) -> None:
        """Other requests share the model."""


def _one_adapter(first: str, second: Any) -> str:
    if first and second and first != second:
        raise BadRequest(f"the request names two adapters, {first!r} and {second!r:.60}: name one")
    return first or second


class _ScopedModel(_WithAdapter):
    """The model, for calls that end with one request."""

    def __init__(self, context: RequestContext) -> None:
        super().__init__(context.version.model, context.adapter)
        self._context = context
        self.results: list[Result] = []

    def submit(self, call: Call) -> concurrent.futures.Future[list[Result]]:
        return self._context.submit(call)

    def answer(self, call: Call) -> list[Result]:
        results = super().answer(call)
        self.results += () if call.kind is Kind.TOKENIZE else results
        return results


class SlowReaderGuard:
    """Hangs up on a client that takes nothing of its reply for UNREAD_SECONDS. A slow one may go on."""

    _LOOKS = 4  # In that time.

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
        self._timer = asyncio.get_running_loop().call_later(UNREAD_SECONDS / self._LOOKS, self._look)

    def _look(self) -> None:
        if self._transport is None:
            return
        waiting = self._transport.get_write_buffer_size()
        taken = self._writer.output_size - waiting
        self._idle_looks = self._idle_looks + 1 if waiting and taken == self._taken else 0
        self._taken = taken
        if self._idle_looks < self._LOOKS:
            self._look_later()
        else:
            self._transport.abort()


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
        raise HttpError(408, f"the body took over {UPLOAD_SECONDS} s") from None


def _inflated(body: bytes, limit: int) -> bytes:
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


def _encoded(events: Iterable[Any]) -> bytes:
    """Server-sent events. Bytes go as they are. JSON stays ASCII, since some clients end a line at U+2028."""
    lines = (x if isinstance(x, bytes) else json.dumps(x).encode() for x in cancellable(events))
    return b"".join(b"data: %s\n\n" % line for line in lines)
