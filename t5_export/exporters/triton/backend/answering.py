"""The model that holds the weights, and gives each request one response."""

import dataclasses
import queue
import threading
import time
from concurrent.futures import Future
from typing import Any

import triton_python_backend_utils as pb_utils
from t5_runtime.api.signatures import columns_of

from . import messages, relay
from .instance import Instance

# Beyond this many, requests wait in Triton's own queue, where its limits and timeouts apply.
_MAX_OPEN_REQUESTS = 256


@dataclasses.dataclass(frozen=True, eq=False)
class _Open:
    sender: Any
    wanted: frozenset[str]
    signature: str
    future: Future[Any]


class AnsweringModel:
    def __init__(self, instance: Instance) -> None:
        self._output_types = instance.output_types
        # Before the weights, so that the streaming model sees it and waits instead of loading its own.
        self._relay = relay.RelayServer(instance.export)
        try:
            self._model = instance.load()
        except BaseException:
            self._relay.close()
            raise
        pb_utils.Logger.log_info(f"{instance.export} runs on the {self._model.backend} back end")
        self._relay.serve(self._model)
        self._room = threading.Semaphore(_MAX_OPEN_REQUESTS)
        self._open: set[_Open] = set()
        self._done: queue.SimpleQueue[_Open | None] = queue.SimpleQueue()
        self._responder = threading.Thread(target=self._respond, daemon=True)
        self._responder.start()

    def start(self, request: Any) -> None:
        sender = request.get_response_sender()
        self._room.acquire()
        try:
            signature, future = messages.submit(self._model, messages.rows_of(request))
        except Exception as error:
            signature, future = "", Future()
            future.set_exception(error)
        opened = _Open(sender, frozenset(request.requested_output_names()), signature, future)
        self._open.add(opened)
        future.add_done_callback(lambda _: self._done.put(opened))

    def close(self) -> None:
        self._relay.close()
        for _ in range(_MAX_OPEN_REQUESTS):
            self._room.acquire()
        self._done.put(None)
        self._responder.join()
        self._model.close()

    def _respond(self) -> None:
        """One thread does both jobs: asking a sender after its last response would read freed memory."""
        next_poll = 0.0
        while True:
            if time.monotonic() >= next_poll:
                self._stop_cancelled()
                next_poll = time.monotonic() + messages.CANCELLATION_POLL_SECONDS
            try:
                done = self._done.get(timeout=messages.CANCELLATION_POLL_SECONDS)
            except queue.Empty:
                continue
            if done is None:
                return
            self._open.remove(done)
            try:
                done.sender.send(self._response(done), flags=messages.FINAL)
            except pb_utils.TritonModelException as error:
                pb_utils.Logger.log_error(f"a response was not sent: {error}")
            finally:
                self._room.release()

    def _stop_cancelled(self) -> None:
        for opened in self._open.copy():
            if not opened.future.done() and opened.sender.is_cancelled() and opened.future.cancel():
                pb_utils.Logger.log_info("request cancelled")

    def _response(self, done: _Open) -> Any:
        try:
            results = done.future.result()
            tensors = messages.tensors_of(
                columns_of(self._model, done.signature, {}, results), self._output_types
            )
            given = [tensor.name() for tensor in tensors]
            # A request that names no output arrives as one that names them all.
            if done.wanted != set(self._output_types) and (lacking := done.wanted.difference(given)):
                raise ValueError(f"this signature gives {', '.join(given)}, not {', '.join(sorted(lacking))}")
            return pb_utils.InferenceResponse(tensors)
        except Exception as error:
            return messages.failure_of(error)
