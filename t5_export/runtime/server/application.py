"""A local HTTP server with TensorFlow Serving's REST routes and Vertex AI's container contract."""

import asyncio
import contextlib
import dataclasses
import html
import importlib.resources
import secrets
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from ..interface import LoadedExport
from . import rest
from .batching import Batcher

_UPLOAD_SECONDS = 60  # A stalled upload would otherwise keep its place in the queue for good.
_RETRY_SOON = {"Retry-After": "1"}


@dataclasses.dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8501
    model_name: str | None = None  # None answers to any name.
    version: int = 1
    health_route: str = "/health"
    predict_route: str = "/predict"
    max_batch_size: int = 32
    max_queue: int = 256  # Requests that have been let in and not yet answered.
    max_request_bytes: int = rest.MAX_BODY_BYTES


class CannotListen(Exception):
    """The address is taken, or is not this machine's."""


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _error(status: int, message: str, headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response({"error": message}, status=status, headers=headers)


@web.middleware
async def _errors_as_json(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as error:
        is_routers = error is request.match_info.http_exception
        message = f"{error.reason}: {request.method} {request.path}" if is_routers else error.text
        allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
        return _error(error.status, message or error.reason, allowed)
    except web.RequestPayloadError:
        return _error(400, "the request body cannot be read: check its Content-Encoding and length")
    except ValueError as error:
        return _error(error.status if isinstance(error, rest.BadRequest) else 400, str(error))
    except Exception as error:
        _say(traceback.format_exc())
        return _error(500, f"the model failed: {type(error).__name__}: {error}".splitlines()[0])


class Server:
    def __init__(self, model: LoadedExport, settings: Settings) -> None:
        self._signatures = model.signatures
        self._settings = settings
        self._batcher = Batcher(model, settings.max_batch_size)
        self._in_flight: set[asyncio.Task[Any]] = set()
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        self._stopping.set()

    async def run(self, on_ready: Callable[[str], None]) -> None:
        """Serves until `stop`, then answers the requests that it has let in."""
        runner = web.AppRunner(self._application(), access_log=None, handler_cancellation=True)
        await runner.setup()
        try:
            host = self._settings.host
            try:
                await web.TCPSite(runner, host, self._settings.port, backlog=1024).start()
            except OSError as error:
                raise CannotListen(
                    f"cannot listen on {host}:{self._settings.port}: {error.strerror}.\n"
                    "Choose another --port or --host."
                ) from error
            on_ready(f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}")
            await self._stopping.wait()
            # aiohttp's own shutdown stops reading, which would strand a request that is still uploading.
            if self._in_flight:
                _say(f"Finishing {len(self._in_flight)} requests ...")
                await asyncio.wait(self._in_flight)
        finally:
            await runner.cleanup()

    def _application(self) -> web.Application:
        app = web.Application(client_max_size=self._settings.max_request_bytes, middlewares=[_errors_as_json])
        app.router.add_get(self._settings.health_route, self._health)
        app.router.add_post(self._settings.predict_route, self._predict)
        for model in ("/v1/models/{name:[^/:]+}", r"/v1/models/{name:[^/:]+}/versions/{version:[0-9]{1,20}}"):
            app.router.add_get(model, self._status)
            app.router.add_get(f"{model}/metadata", self._metadata)
            app.router.add_post(f"{model}:predict", self._predict)
        if self._settings.health_route != "/":
            app.router.add_get("/", self._page)
        return app

    def _require_model(self, request: web.Request) -> None:
        name, version = request.match_info.get("name"), request.match_info.get("version")
        is_other_model = name is not None and self._settings.model_name not in (None, name)
        if is_other_model or (version is not None and int(version) != self._settings.version):
            wanted = f"Specific({name}, {version})" if version else f"Latest({name})"
            raise web.HTTPNotFound(text=f"Servable not found for request: {wanted}")

    async def _predict(self, request: web.Request) -> web.Response:
        self._require_model(request)
        if self._stopping.is_set():
            return _error(503, "the server is shutting down", _RETRY_SOON)
        if len(self._in_flight) >= self._settings.max_queue:
            return _error(429, f"{len(self._in_flight)} requests are waiting: try again", _RETRY_SOON)
        task = asyncio.create_task(self._answer(request))
        self._in_flight.add(task)
        task.add_done_callback(self._in_flight.discard)
        return web.Response(body=await task, content_type="application/json")

    async def _answer(self, request: web.Request) -> bytes:
        parsed = await asyncio.to_thread(rest.parse_request, await self._body(request), self._signatures)
        outputs = await self._batcher.run(parsed.signature, parsed.inputs)
        return await asyncio.to_thread(rest.format_reply, outputs, parsed.by_row)

    async def _body(self, request: web.Request) -> bytes:
        limit = self._settings.max_request_bytes
        if (request.content_length or 0) <= limit:
            try:
                # A chunked or compressed body shows its size only as it is read.
                with contextlib.suppress(web.HTTPRequestEntityTooLarge):
                    return await asyncio.wait_for(request.read(), _UPLOAD_SECONDS)
            except TimeoutError:
                raise web.HTTPRequestTimeout(text=f"the body took over {_UPLOAD_SECONDS} s") from None
        raise rest.TooLarge(f"the request is larger than the limit of {limit} bytes: split it")

    async def _health(self, request: web.Request) -> web.Response:
        return (
            _error(503, "the server is shutting down") if self._stopping.is_set() else web.json_response({})
        )

    async def _status(self, request: web.Request) -> web.Response:
        self._require_model(request)
        status = {
            "version": str(self._settings.version),
            "state": "UNLOADING" if self._stopping.is_set() else "AVAILABLE",
            "status": {"error_code": "OK", "error_message": ""},
        }
        return web.json_response({"model_version_status": [status]})

    async def _metadata(self, request: web.Request) -> web.Response:
        self._require_model(request)
        spec = {
            "name": request.match_info["name"],
            "signature_name": "",
            "version": str(self._settings.version),
        }
        metadata = {"signature_def": {"signature_def": rest.signature_metadata(self._signatures)}}
        return web.json_response({"model_spec": spec, "metadata": metadata})

    async def _page(self, request: web.Request) -> web.Response:
        nonce = secrets.token_hex(16)
        page = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
        page = page.replace("$nonce", nonce).replace("$model", html.escape(self._settings.model_name or "t5"))
        policy = (
            f"default-src 'none'; connect-src 'self'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'"
        )
        return web.Response(text=page, content_type="text/html", headers={"Content-Security-Policy": policy})


def serve(model: LoadedExport, settings: Settings) -> None:
    """Prints the address and serves until SIGTERM or Ctrl-C. A second signal does not wait."""

    async def main() -> None:
        server = Server(model, settings)
        loop = asyncio.get_running_loop()

        def stop(number: int) -> None:
            server.stop()
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop, number)
        await server.run(lambda url: _say(f"Serving on {url}"))

    asyncio.run(main())
