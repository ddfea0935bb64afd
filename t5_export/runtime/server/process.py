"""The server's life: loading, listening, signals and the end."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Callable, Sequence

from aiohttp import http_exceptions, web

from .. import versions
from . import concurrency
from .application import Application
from .catalog import Catalog
from .loading import Finder, Loader, Version
from .reloading import Watcher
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
    def __init__(self, catalog: Catalog, settings: Settings, watcher: Watcher | None = None) -> None:
        self.catalog = catalog
        self._settings = settings
        self._watcher = watcher
        self.stopping = asyncio.Event()

    async def run(self, on_ready: Callable[[str], None]) -> None:
        """Serves until `stopping` is set, then answers the requests that it has let in."""
        application = Application(self.catalog, self._settings)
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
                    self._watcher.run(self.catalog, application.monitor.count_reload)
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


def _what_runs(catalog: Catalog) -> str:
    """The instruction set, why a better one was passed over, and the names of several models."""
    model = next(iter(catalog.current.values())).model
    name, note = model.instruction_set, model.instruction_set_note
    arithmetic = f" with {name}" + f" ({note})" * bool(note) if name else ""
    return arithmetic + f" for {', '.join(catalog.current)}" * catalog.has_several


def _loaded(finder: Finder, settings: Settings) -> Catalog:
    def load(name: str) -> Version:
        say(f"Loading {finder.found[name]} ...")
        version = finder.loader.load(finder.found[name], settings)
        version.name = name
        return version

    if not finder.has_several:
        [(name, path)] = finder.found.items()
        if settings.reload and versions.number_of(path) is None:
            raise CannotServe(
                f"--reload needs numbered versions, and {path} is not one.\n"
                "Give the --export_dir that they are published in."
            )
        return Catalog(load(name))
    catalog = Catalog()
    for name in finder.found:
        try:
            catalog.serve(load(name))
        except Exception as error:  # Whatever it is, the others must go on.
            say(f"warning: not serving {name}: {error}")
            catalog.unloaded |= {name}
    if not catalog.current:
        raise CannotServe("no model loads.\nThe warnings above say why.")
    return catalog


def serve(paths: Sequence[str], settings: Settings, loader: Loader) -> None:
    """Prints the address and serves until SIGTERM or Ctrl-C. A second signal does not wait."""
    concurrency.keep_threads_small()
    finder = Finder(paths, loader, settings)
    # No variable here holds a model, which a reload must be able to free.
    server = Server(
        _loaded(finder, settings), settings, Watcher(finder, settings) if settings.reload else None
    )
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
            await server.run(lambda url: say(f"Serving on {url}{_what_runs(server.catalog)}"))
            last_resort.start()
        finally:
            await server.catalog.close()

    try:
        asyncio.run(main())
    finally:
        last_resort.cancel()
