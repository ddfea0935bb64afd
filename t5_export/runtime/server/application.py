"""What every request passes through, whatever its protocol: the key, the queue, the clock and the record."""

import asyncio
import functools
import traceback
from collections.abc import Awaitable, Callable

from aiohttp import web

from . import access, page
from .connection import ReaderWatch
from .errors import Refusal
from .exchange import Exchange
from .inbox import Inbox
from .log import say
from .monitoring import Monitor
from .protocols import huggingface, libretranslate, openai, sagemaker, tgi, vertex
from .protocols.tf_serving import TfServing
from .queueing import Queue, Workers
from .reloading import Models
from .routes import Route, plain_error
from .settings import Settings

DRAIN_SECONDS = 25.0  # Kubernetes kills a container 30 s after SIGTERM.
STUCK_STEP_SECONDS = 60.0
STUCK_BATCH_SECONDS = 600.0  # Where one call decodes a whole batch to its end.
_HUNG_UP = 499  # nginx's status for it.
_SHUTTING_DOWN = "the server is shutting down"


class Application:
    """Make it inside the event loop that will run it."""

    def __init__(self, models: Models, settings: Settings) -> None:
        self._models = models
        self._settings = settings
        self._inbox = Inbox()
        self._tf_serving = TfServing()
        self._queue, self._workers = Queue(settings.max_queue), Workers(self._inbox)
        self._in_flight: set[Exchange] = set()  # Let in, and not yet delivered.
        self._clocks: set[asyncio.Timeout] = set()  # Of those that are not yet answered.
        self._idle = asyncio.Event()
        self._is_draining = False
        self.monitor = Monitor(models)
        self.monitor.in_flight.set_function(lambda: len(self._in_flight))
        self._routes = self._all_routes()

    def for_aiohttp(self) -> web.Application:
        app = web.Application(client_max_size=self._settings.max_request_bytes, middlewares=[self._unrouted])
        app.add_routes(web.route(x.method, x.path, functools.partial(self._handle, x)) for x in self._routes)
        return app

    async def drain(self) -> None:
        """Lets no more requests in, and waits until the others have their replies, or at worst an error."""
        self._is_draining = True
        self._tf_serving.state = "UNLOADING"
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
            *vertex.routes(self._settings.predict_route),
            Route("GET", sagemaker.PING, self._health, needs_key=False, is_recorded=False),
            Route("GET", "/metrics", self.monitor.scrape, is_recorded=False),
            Route("GET", "/", page.show),
            *self._tf_serving.routes(),
            *tgi.routes(),
            *huggingface.routes(),
            *openai.routes(),
            *libretranslate.routes(),
            *sagemaker.routes(),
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

        async def refuse(_: Exchange) -> web.StreamResponse:
            refusal = Refusal(error.status, f"{error.reason}: {request.method} {request.path}")
            refusal.headers = {name: error.headers[name] for name in ("Allow",) if name in error.headers}
            raise refusal

        describe = next((route.describe for route in self._routes if route.path == request.path), plain_error)
        return await self._handle(Route("*", "other", refuse, describe), request)

    async def _handle(self, route: Route, request: web.Request) -> web.StreamResponse:
        exchange = Exchange(
            request, self._models.acquire(), self._settings, self._inbox, self._queue, self._workers
        )
        recorded_status = _HUNG_UP
        try:
            with ReaderWatch(request):
                status, response = await self._outcome(route, exchange)
                await exchange.deliver(response)
            recorded_status = status
            return response
        except ConnectionError:  # A write noticed the hang-up before aiohttp did.
            return web.Response(status=_HUNG_UP)
        finally:
            self._in_flight.discard(exchange)
            if not self._in_flight:
                self._idle.set()
            if route.is_recorded or recorded_status == web.HTTPUnauthorized.status_code:
                self.monitor.record(exchange, route, recorded_status)

    async def _outcome(self, route: Route, exchange: Exchange) -> tuple[int, web.StreamResponse]:
        """The status is not the response's own where a stream ends in an error."""
        try:
            response = await self._answer(route, exchange)
            return response.status, response
        except ConnectionError:
            raise
        except Exception as error:
            return _refuse(exchange, route, self._as_refusal(error))
        finally:
            exchange.abandon_work()
            self._models.release(exchange.model)

    async def _answer(self, route: Route, exchange: Exchange) -> web.StreamResponse:
        if self._settings.api_keys and route.needs_key:
            await access.require_key(exchange.request, route, self._settings.api_keys)
        if not route.runs_model:
            return await route.handler(exchange)
        if self._is_draining:
            raise Refusal(503, _SHUTTING_DOWN)
        self._queue.require_room()  # Spares the upload of a request that would find none.
        self._in_flight.add(exchange)
        async with asyncio.timeout(self._settings.request_timeout) as clock:
            self._clocks.add(clock)
            try:
                return await route.handler(exchange)
            finally:
                self._clocks.discard(clock)

    def _as_refusal(self, error: Exception) -> Refusal:
        if isinstance(error, Refusal):
            return error
        if isinstance(error, TimeoutError) and (seconds := self._settings.request_timeout):
            return Refusal(
                504, f"the request was stopped at the server's timeout of {seconds:g} s: ask for less"
            )
        if isinstance(error, TimeoutError) and self._is_draining:
            return Refusal(503, _SHUTTING_DOWN)
        if isinstance(error, ValueError):
            return Refusal(400, str(error))
        say(traceback.format_exc())
        return Refusal(500, f"the model failed: {type(error).__name__}: {error}".splitlines()[0])

    async def _health(self, exchange: Exchange) -> web.Response:
        if self._is_draining:
            raise Refusal(503, _SHUTTING_DOWN)
        stalled = exchange.model.service.activity().stalled_seconds
        if stalled > (STUCK_STEP_SECONDS if exchange.model.gives_tokens else STUCK_BATCH_SECONDS):
            raise Refusal(503, f"the model is stuck: it has made no progress for {stalled:.0f} s")
        return web.json_response({})


def _refuse(exchange: Exchange, route: Route, refusal: Refusal) -> tuple[int, web.StreamResponse]:
    status, body = route.describe(refusal)
    if exchange.stream is not None:  # The status line has gone, so the error is the last event.
        return status, exchange.end_stream([body])
    response = web.json_response(body, status=status, headers=refusal.headers)
    if status in (429, 503):
        response.headers["Retry-After"] = "1"
    if status == 401:
        # Basic makes a browser ask for the key, as a password.
        is_page = route.handler is page.show
        response.headers["WWW-Authenticate"] = 'Basic realm="t5_export"' if is_page else "Bearer"
    return status, response
