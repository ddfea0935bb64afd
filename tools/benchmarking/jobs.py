"""The ways in which a contender is asked. Each returns the seconds that it took, and the outputs."""

import concurrent.futures
import functools
import http.client
import itertools
import json
import os
import queue
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

from tools.benchmarking.contenders import Contender

Requests = list[list[str]]
Timed = tuple[float, list[str]]

_CLIENTS, _MODELS = 16, 4
_CHOICES = [
    "politics",
    "sport",
    "business",
    "science and technology",
    "crime",
    "culture",
    "health",
    "weather",
]
_HEAVY_ROWS = 64
_HEAVY_OPTIONS = {"beam_size": 32, "min_decode_length": 1024, "max_decode_length": 1024}
_HEAVY_HEAD_START_SECONDS = 5


def _timed(work: Callable[[], list[str]]) -> Timed:
    start = time.perf_counter()
    outputs = work()
    return time.perf_counter() - start, outputs


def _predicted(connection: http.client.HTTPConnection, route: str, request: list[str]) -> str:
    connection.request("POST", route, json.dumps({"instances": request}).encode())
    return json.load(connection.getresponse())["predictions"][0]["outputs"]


def _spread(requests: Requests, models: list[tuple[str, str]]) -> Timed:
    """Each client keeps to one model, which is an address and a route."""
    own, turns = threading.local(), itertools.cycle(models)

    def connect() -> None:
        address, own.route = next(turns)
        own.connection = http.client.HTTPConnection(address)

    if len(requests) == 1:  # The warm-up, which must reach every model.
        requests = requests * _CLIENTS
    with concurrent.futures.ThreadPoolExecutor(_CLIENTS, initializer=connect) as clients:
        return _timed(lambda: list(clients.map(lambda x: _predicted(own.connection, own.route, x), requests)))


class Jobs:
    def __init__(self, contender: Contender, directory: str, threads: int) -> None:
        self._contender, self._directory, self._threads = contender, directory, threads
        self._answer = contender.load(directory, threads)
        self._own = threading.local()
        routes = [f"/v1/models/t5:{name}:predict" for name in contender.adapters]
        self._routes = itertools.cycle(routes or ["/predict"])  # One for each client.
        self._logs: list[Any] = []  # Kept open for the servers that write them.

    def in_turn(self, requests: Requests, beams: int | None) -> Timed:
        return _timed(lambda: [text for request in requests for text in self._answer(request, beams)])

    def embed(self, requests: Requests, beams: int | None) -> Timed:
        """Its outputs are its inputs, so that their tokens are counted."""
        if self._contender.is_ours:
            model = self._model
            seconds, _ = _timed(lambda: [model.embed(request) for request in requests])
        else:
            seconds, _ = self.in_turn(requests, beams)
        return seconds, [text for request in requests for text in request]

    def rank(self, requests: Requests, beams: int | None) -> Timed:
        model = self._model
        return _timed(lambda: [next(iter(model.rank(request, _CHOICES)[0])) for request in requests])

    def score(self, requests: Requests, beams: int | None) -> Timed:
        def best(request: list[str]) -> str:
            return max(zip(model.score(request * len(_CHOICES), _CHOICES), _CHOICES, strict=True))[1]

        model = self._model
        return _timed(lambda: list(map(best, requests)))

    def from_many_clients(self, requests: Requests, beams: int | None) -> Timed:
        """An export answers over HTTP. A peer is spared that, and takes whatever waits as one batch."""
        ask = self._over_http if self._contender.is_ours else self._through_a_queue
        ask(requests[0])  # Starts what it needs.
        with concurrent.futures.ThreadPoolExecutor(_CLIENTS) as clients:
            if len(requests) == 1:  # The warm-up, which must reach every core.
                requests = requests * _CLIENTS
            return _timed(lambda: list(clients.map(ask, requests)))

    def on_several_models(self, requests: Requests, beams: int | None) -> Timed:
        address = self._server_of_several
        return _spread(requests, [(address, f"/models/m{number}/predict") for number in range(_MODELS)])

    def on_several_servers(self, requests: Requests, beams: int | None) -> Timed:
        return _spread(requests, [(address, "/predict") for address in self._servers])

    def served_alone(self, requests: Requests, beams: int | None) -> Timed:
        return _timed(lambda: list(map(self._over_http, requests)))

    def served_beside_a_heavy_request(self, requests: Requests, beams: int | None) -> Timed:
        connection = self._start_a_heavy_request(requests[0])
        try:
            return self.served_alone(requests, beams)
        finally:
            connection.close()

    def served_after_a_heavy_request(self, requests: Requests, beams: int | None) -> Timed:
        self._start_a_heavy_request(requests[0]).close()
        return self.served_alone(requests, beams)

    @functools.cached_property
    def _model(self) -> Any:
        import t5_export

        return t5_export.load(self._directory, threads=self._threads, **dict(self._contender.placement))

    @functools.cached_property
    def _address(self) -> str:
        return self._serve(self._directory)

    @functools.cached_property
    def _servers(self) -> list[str]:
        return [self._serve(self._directory) for _ in range(_MODELS)]

    @functools.cached_property
    def _server_of_several(self) -> str:
        """Each name loads weights of its own, as different fine-tunes would."""
        with tempfile.TemporaryDirectory() as folder:
            for number in range(_MODELS):
                os.symlink(self._directory, os.path.join(folder, f"m{number}"))
            return self._serve(folder)

    def _serve(self, path: str) -> str:
        flags = ["--host=127.0.0.1", "--port=0", f"--threads={self._threads}"]
        flags += [f"--{name}={value}" for name, value in self._contender.placement]
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", "t5_export.main", "serve", path, *flags],
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        self._logs.append(log := server.stderr or ())
        return next(found[1] for line in log if (found := re.search(r"http://(127\.0\.0\.1:\d+)", line)))

    def _over_http(self, request: list[str]) -> str:
        if not hasattr(self._own, "connection"):
            self._own.connection = http.client.HTTPConnection(self._address)
            self._own.route = next(self._routes)
        return _predicted(self._own.connection, self._own.route, request)

    def _start_a_heavy_request(self, request: list[str]) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self._address)
        body = {"instances": request * _HEAVY_ROWS, "parameters": _HEAVY_OPTIONS}
        connection.request("POST", "/predict", json.dumps(body).encode())
        time.sleep(_HEAVY_HEAD_START_SECONDS)
        return connection

    def _through_a_queue(self, request: list[str]) -> str:
        reply: concurrent.futures.Future[str] = concurrent.futures.Future()
        self._waiting.put((request[0], reply))
        return reply.result()

    @functools.cached_property
    def _waiting(self) -> "queue.SimpleQueue[Any]":
        waiting: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def answer_for_ever() -> None:
            while True:
                batch = [waiting.get()]
                time.sleep(0.002)  # Lets the clients that were answered together come back together.
                batch += [waiting.get() for _ in range(waiting.qsize())]
                for (_, reply), output in zip(
                    batch, self._answer([text for text, _ in batch], 1), strict=True
                ):
                    reply.set_result(output)

        threading.Thread(target=answer_for_ever, daemon=True).start()
        return waiting
