"""What every request passes through, whatever its protocol: the key, the queue, the clock and the record."""

import asyncio
import base64
import contextlib
import dataclasses
import functools
import hmac
import importlib.resources
import secrets
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence

from aiohttp import web

from . import protocols
from .catalog import Catalog
from .concurrency import Queue, Workers
from .context import RequestContext, Route, SlowReaderGuard, plain_error, read_body
from .monitoring import Monitor
from .settings import Settings, say
from .wire import BadRequest, HttpError

MAX_BODY_WITH_KEY = 2**18  # The most that is read for a client that has not yet shown a key.
DRAIN_SECONDS = 25.0  # Kubernetes kills a container 30 s after SIGTERM.
STUCK_STEP_SECONDS = 60.0
STUCK_BATCH_SECONDS = 600.0  # Where one call decodes a whole batch to its end.
_PREFIX = "/models/{model:[^/]+}"
_HUNG_UP = 499  # nginx's status for it.
_SHUTTING_DOWN = "the server is shutting down"
# Read now: with --reload, this version's directory may be deleted while its code still runs.
_PAGE = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")


class Application:
    """Make it inside the event loop that will run it."""

    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._catalog = catalog
        self._settings = settings
        self._queue, self._workers = Queue(settings.max_queue, catalog.has_several), Workers()
        self._in_flight: set[RequestContext] = set()  # Let in, and not yet delivered.
        self._clocks: set[asyncio.Timeout] = set()  # Of those that are not yet answered.
        self._idle = asyncio.Event()
        self.monitor = Monitor(catalog)
        self.monitor.in_flight.set_function(lambda: len(self._in_flight))
        self._routes = self._all_routes()

    def for_aiohttp(self) -> web.Application:
        app = web.Application(client_max_size=self._settings.max_request_bytes, middlewares=[self._unrouted])
        app.add_routes(web.route(x.method, x.path, functools.partial(self._handle, x)) for x in self._routes)
        return app

    async def drain(self) -> None:
        """Lets no more requests in, and waits until the others have their replies, or at worst an error."""
        self._queue.is_closed = True
        if not self._in_flight:
            return
        say(f"Finishing {len(self._in_flight)} requests ...")
        for clock in self._clocks:
            if clock.when() is None:
                clock.reschedule(asyncio.get_running_loop().time() + DRAIN_SECONDS)
        self._idle.clear()
        await self._idle.wait()

    def _all_routes(self) -> list[Route]:
        wanted = [
            Route("GET", self._settings.health_route, self._health, needs_key=False, is_recorded=False),
            Route.post(self._settings.predict_route, protocols.parse_vertex),
            Route("GET", protocols.SAGEMAKER_PING, self._health, needs_key=False, is_recorded=False),
            Route("GET", "/metrics", self.monitor.scrape, is_recorded=False),
            Route("GET", "/", _page),
            *protocols.routes(),
        ]
        # A model's health needs the key, since its 404 lists the others.
        wanted += [
            dataclasses.replace(x, path=_PREFIX + path, label=x.label or x.path, needs_key=True)
            for x in wanted
            if x.handler not in (self.monitor.scrape, _page)
            for path in dict.fromkeys((x.path, x.path.rstrip("/")))
        ]
        # Vertex AI may choose any paths for its two, and they then win.
        routes: dict[tuple[str, str], Route] = {}
        for route in wanted:
            routes.setdefault((route.method, route.path), route)
        return list(routes.values())

    @web.middleware
    async def _unrouted(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        error = request.match_info.http_exception
        if error is None:
            return await handler(request)

        async def refuse(_: RequestContext) -> web.StreamResponse:
            refusal = HttpError(error.status, f"{error.reason}: {request.method} {request.path}")
            refusal.headers = {name: error.headers[name] for name in ("Allow",) if name in error.headers}
            raise refusal

        describe = next((route.describe for route in self._routes if route.path == request.path), plain_error)
        return await self._handle(Route("*", "other", refuse, describe), request)

    async def _handle(self, route: Route, request: web.Request) -> web.StreamResponse:
        context = RequestContext(request, self._catalog, self._settings, self._queue, self._workers)
        recorded_status = _HUNG_UP
        try:
            with SlowReaderGuard(request):
                status, response = await self._outcome(route, context)
                await context.deliver(response)
            recorded_status = status
            return response
        except ConnectionError:  # A write noticed the hang-up before aiohttp did.
            return web.Response(status=_HUNG_UP)
        finally:
            self._in_flight.discard(context)
            if not self._in_flight:
                self._idle.set()
            if route.is_recorded or recorded_status == web.HTTPUnauthorized.status_code:
                self.monitor.record(context, route, recorded_status)

    async def _outcome(self, route: Route, context: RequestContext) -> tuple[int, web.StreamResponse]:
        """The status is not the response's own where a stream ends in an error."""
        try:
            response = await self._answer(route, context)
            return response.status, response
        except ConnectionError:
            raise
        except Exception as error:
            return _refuse(context, route, self._as_http_error(error))
        finally:
            context.stop_work()

    async def _answer(self, route: Route, context: RequestContext) -> web.StreamResponse:
        if self._settings.api_keys and route.needs_key:
            await _require_key(context.request, route, self._settings.api_keys)
        context.choose(context.request.match_info.get("model", ""))
        if route.method != "POST":
            return await route.handler(context)
        if self._queue.is_closed:
            raise HttpError(503, _SHUTTING_DOWN)
        self._queue.require_room()  # Spares the upload of a request that would find none.
        self._in_flight.add(context)
        async with asyncio.timeout(self._settings.request_timeout) as clock:
            self._clocks.add(clock)
            try:
                return await route.handler(context)
            finally:
                self._clocks.discard(clock)

    def _as_http_error(self, error: Exception) -> HttpError:
        if isinstance(error, HttpError):
            return error
        if isinstance(error, TimeoutError) and (seconds := self._settings.request_timeout):
            return HttpError(
                504, f"the request was stopped at the server's timeout of {seconds:g} s: ask for less"
            )
        if isinstance(error, TimeoutError) and self._queue.is_closed:
            return HttpError(503, _SHUTTING_DOWN)
        if isinstance(error, ValueError):
            return HttpError(400, str(error))
        say(traceback.format_exc())
        return HttpError(500, f"the model failed: {type(error).__name__}: {error}".splitlines()[0])

    async def _health(self, context: RequestContext) -> web.Response:
        if self._queue.is_closed:
            raise HttpError(503, _SHUTTING_DOWN)
        if not self._catalog.current:
            raise HttpError(503, "there is no model to serve")
        for model in (x.model for x in ([context.chosen] if context.chosen else self._catalog.loaded)):
            stalled = model.activity().stalled_seconds
            if stalled > (STUCK_STEP_SECONDS if model.gives_tokens else STUCK_BATCH_SECONDS):
                raise HttpError(503, f"the model is stuck: it has made no progress for {stalled:.0f} s")
        return web.json_response({})


def _refuse(context: RequestContext, route: Route, error: HttpError) -> tuple[int, web.StreamResponse]:
    status, body = route.describe(error)
    if context.stream is not None:  # The status line has gone, so the error is the last event.
        return status, context.end_stream(body)
    response = web.json_response(body, status=status, headers=error.headers)
    if status in (429, 503):
        response.headers["Retry-After"] = "1"
    if status == 401:
        # Basic makes a browser ask for the key, as a password.
        is_page = route.handler is _page
        response.headers["WWW-Authenticate"] = 'Basic realm="t5_export"' if is_page else "Bearer"
    return status, response


async def _require_key(request: web.Request, route: Route, keys: Sequence[bytes]) -> None:
    shown, remedy = _key_in_headers(request.headers), "send the header `Authorization: Bearer KEY`"
    if route.key_in_body and not shown:
        remedy += f", or api_key in the address or an uncompressed body of at most {MAX_BODY_WITH_KEY} bytes"
        query = request.rel_url.raw_query_string
        with contextlib.suppress(BadRequest):
            shown = route.key_in_body(b"", query).encode()
            if not shown and request.content_length and "Content-Encoding" not in request.headers:
                shown = route.key_in_body(await read_body(request, MAX_BODY_WITH_KEY), "").encode()
    if not any(hmac.compare_digest(shown, key) for key in keys):
        raise HttpError(401, f"the API key is missing or wrong: {remedy}")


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


async def _page(context: RequestContext) -> web.Response:
    nonce = secrets.token_hex(16)
    page = _PAGE.replace("$nonce", nonce)
    policy = f"default-src 'none'; connect-src 'self'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'"
    return web.Response(text=page, content_type="text/html", headers={"Content-Security-Policy": policy})
