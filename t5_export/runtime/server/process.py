"""The server's life: loading, listening, signals and the end."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Callable

from aiohttp import http_exceptions, web

from .. import versions
from . import concurrency
from .application import Application
from .loading import Loader, Version, Versions, Watcher
from .settings import CannotServe, Settings, say

_FLUSH_SECONDS = 1.0  # For the refusals of requests that came too late.
_EXIT_SECONDS = 2.0


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp would log a traceback, with the client's bytes in it, for any malformed HTTP."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, http_exceptions.HttpProcessingError | web.RequestPayloadError)


_http_logger = logging.getLogger(__name__)
_http_logger.addFilter(_is_our_fault)


class Server:
    def __init__(self, version: Version, settings: Settings, watcher: Watcher | None = None) -> None:
        self.versions = Versions(version)
        self._settings = settings
        self._watcher = watcher
        self.stopping = asyncio.Event()

    async def run(self, on_ready: Callable[[str], None]) -> None:
        """Serves until `stopping` is set, then answers the requests that it has let in."""
        application = Application(self.versions, self._settings)
        runner = web.AppRunner(
            application.for_aiohttp(),
            access_log=None,
            auto_decompress=False,
            logger=_http_logger,
            handler_cancellation=True,
            shutdown_timeout=_FLUSH_SECONDS,
        )
        await runner.setup()
        watching = None
        try:
            on_ready(await self._listen(runner))
            if self._watcher:
                watching = asyncio.create_task(
                    self._watcher.run(self.versions, application.monitor.count_reload)
                )
            await self.stopping.wait()
            if watching:
                watching.cancel()
            # aiohttp's own shutdown stops reading, which would strand a request that is still uploading.
            await application.drain()
        finally:
            await runner.cleanup()

    async def _listen(self, runner: web.AppRunner) -> str:
        host, port = self._settings.host, self._settings.port
        try:
            await web.TCPSite(runner, host, port, backlog=1024).start()
        except OSError as error:
            raise CannotServe(
                f"cannot listen on {host}:{port}: {error.strerror}.\nChoose another --port or --host."
            ) from error
        return f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"


def _arithmetic(version: Version) -> str:
    """The instruction set, and why a better one was passed over."""
    name, note = version.model.instruction_set, version.model.instruction_set_note
    return f" with {name}" + f" ({note})" * bool(note) if name else ""


def serve(path: str, settings: Settings, loader: Loader) -> None:
    """Prints the address and serves until SIGTERM or Ctrl-C. A second signal does not wait."""
    concurrency.keep_threads_small()
    path = path.removeprefix("file://")
    version = loader.find(path if "://" in path else os.path.abspath(path))
    if settings.reload and versions.number_of(version) is None:
        raise CannotServe(
            f"--reload needs numbered versions, and {version} is not one.\n"
            "Give the --export_dir that they are published in."
        )
    say(f"Loading {version} ...")
    watcher = Watcher(version, loader, settings) if settings.reload else None
    # No variable here holds the model, which a reload must be able to free.
    server = Server(loader.load(version, settings), settings, watcher)
    # A stuck model, or a version that is still loading, must not keep the process alive.
    last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [0])

    def on_signal(number: int) -> None:
        if server.stopping.is_set():
            os._exit(128 + number)
        server.stopping.set()

    async def main() -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        try:
            await server.run(lambda url: say(f"Serving on {url}{_arithmetic(server.versions.current)}"))
            last_resort.start()
        finally:
            await server.versions.close()

    try:
        asyncio.run(main())
    finally:
        last_resort.cancel()
