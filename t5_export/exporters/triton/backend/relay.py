"""Lets the streaming model use the other model's scheduler, and so its steps and its weights.

Triton runs each model in a process of its own, and a model that streams cannot take plain requests. So
the process with the weights listens on a Unix socket, in a directory that only the server's user can
enter. A stream is one connection, and closing it cancels the stream.
"""

import contextlib
import hashlib
import os
import queue
import random
import socket
import stat
import tempfile
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils
from t5_runtime.api.model import Model
from t5_runtime.api.signatures import columns_of

from . import messages


class RelayServer:
    """Where no socket can be made, it does nothing, and the streaming model loads the weights itself."""

    def __init__(self, export: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._path: Path | None = None
        self._acceptor: threading.Thread | None = None
        self._streams: list[threading.Thread] = []
        with contextlib.suppress(OSError):
            path = _directory() / f"{_prefix(export)}{uuid.uuid4().hex[:12]}"
            self._socket.bind(str(path))
            self._socket.listen(socket.SOMAXCONN)
            self._path = path

    def serve(self, model: Model) -> None:
        if self._path:
            self._acceptor = threading.Thread(target=self._accept, args=(model,), daemon=True)
            self._acceptor.start()

    def close(self) -> None:
        """Lets the open streams finish."""
        if self._path:
            self._path.unlink(missing_ok=True)
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._acceptor:
            self._acceptor.join()
        self._socket.close()
        for stream in self._streams:
            stream.join()

    def _accept(self, model: Model) -> None:
        with contextlib.suppress(OSError):  # Which is how `close` ends this.
            while True:
                connection = Connection(self._socket.accept()[0].detach())
                stream = threading.Thread(target=_answer, args=(connection, model), daemon=True)
                stream.start()
                self._streams = [*filter(threading.Thread.is_alive, self._streams), stream]


def connect(export: str) -> Connection | None:
    """To any instance that holds this export, once it has loaded. None if there is none."""
    try:
        paths = list(_directory().glob(f"{_prefix(export)}*"))
    except OSError:
        return None
    for path in random.sample(paths, len(paths)):
        with contextlib.suppress(OSError, EOFError):  # That instance has gone.
            connection = Client(str(path))
            connection.recv()  # The greeting.
            return connection
    return None


def stream(
    connection: Connection, rows: messages.Rows, send: Callable[[str], None], is_cancelled: Callable[[], bool]
) -> dict[str, Any]:
    """`pieces`, in the process at the other end."""
    with connection:
        connection.send(rows)
        while not is_cancelled():
            if not connection.poll(messages.CANCELLATION_POLL_SECONDS):
                continue
            message = connection.recv()
            if isinstance(message, Exception):
                raise message
            if isinstance(message, dict):
                return message
            send(message)
    raise CancelledError


def pieces(
    model: Model, rows: messages.Rows, send: Callable[[str], None], is_cancelled: Callable[[], bool]
) -> dict[str, Any]:
    """Hands `send` each piece of one row's best output, and returns the signature's outputs."""
    arrivals: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    signature, future = messages.submit(model, rows, lambda _, token: arrivals.put(token.text))
    future.add_done_callback(lambda _: arrivals.put(None))
    try:
        if "outputs" not in model.signatures[signature].outputs:
            raise ValueError(f"{signature} gives no text to stream: ask the other model")
        while not is_cancelled():
            try:
                piece = arrivals.get(timeout=messages.CANCELLATION_POLL_SECONDS)
            except queue.Empty:
                continue
            if piece is None:
                outputs = dict(columns_of(model, signature, {}, future.result()))
                if signature != "generate":  # Only that has a listener.
                    send(future.result()[0].text)
                return outputs
            if piece:
                send(piece)
        raise CancelledError
    finally:
        if future.cancel():
            pb_utils.Logger.log_info("stream cancelled")


def _answer(connection: Connection, model: Model) -> None:
    with connection, contextlib.suppress(OSError, EOFError):  # The other end has hung up.
        connection.send("ready")
        rows = connection.recv()
        ending: Any
        try:
            # Nothing follows the rows, so anything left to read is the end of the connection.
            ending = pieces(model, rows, connection.send, is_cancelled=connection.poll)
        except ValueError as error:
            ending = ValueError(str(error))
        except Exception as error:  # Not every kind can be pickled.
            ending = RuntimeError(f"{type(error).__name__}: {error}")
        connection.send(ending)


def _directory() -> Path:
    directory = Path(tempfile.gettempdir(), f"t5_triton-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    found = directory.lstat()
    if found.st_uid != os.getuid() or found.st_mode != stat.S_IFDIR | 0o700:
        raise PermissionError(f"{directory} is not private")
    return directory


def _prefix(export: str) -> str:
    """The same in every process that one tritonserver starts for one export."""
    found = os.stat(export)
    identity = f"{socket.gethostname()} {os.getppid()} {os.path.realpath(export)} {found.st_ino}"
    return hashlib.sha256(os.fsencode(identity)).hexdigest()[:16] + "-"
