"""The decoupled model, which sends a request's text piece by piece."""

import threading
import time
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from t5_runtime.api.model import Model

from . import messages, relay
from .instance import Instance

# Triton starts the two models side by side, in either order.
_WAIT_FOR_WEIGHTS_SECONDS = 10
# Over HTTP, Triton notices that a client has gone only when it writes, and a beam search is long silent.
_HEARTBEAT_SECONDS = 1


class StreamingModel:
    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self._room = threading.Semaphore(instance.max_streams)
        self._loading = threading.Lock()
        self._model: Model | None = None
        deadline = time.monotonic() + _WAIT_FOR_WEIGHTS_SECONDS
        while not (connection := relay.connect(instance.export)) and time.monotonic() < deadline:
            time.sleep(0.1)
        if connection:
            connection.close()
        else:
            self._own_model()

    def start(self, request: Any) -> None:
        sender = request.get_response_sender()
        try:
            rows = messages.rows_of(request)
        except ValueError as error:
            sender.send(messages.failure_of(error), flags=messages.FINAL)
            return
        self._room.acquire()  # Until there is some, further requests wait in Triton's queue.
        threading.Thread(target=self._respond, args=(rows, sender), daemon=True).start()

    def close(self) -> None:
        for _ in range(self._instance.max_streams):
            self._room.acquire()
        if self._model:
            self._model.close()

    def _own_model(self) -> Model:
        with self._loading:
            if self._model is None:
                pb_utils.Logger.log_warn(f"no other model shares {self._instance.export}: loading a copy")
                self._model = self._instance.load()
            return self._model

    def _respond(self, rows: messages.Rows, sender: Any) -> None:
        try:
            sender.send(self._send_pieces(rows, sender), flags=messages.FINAL)
        finally:
            self._room.release()

    def _send_pieces(self, rows: messages.Rows, sender: Any) -> Any:
        """Returns the response that ends the stream."""
        last_time = time.monotonic()

        def send(piece: str) -> None:
            nonlocal last_time
            sender.send(self._response(piece, {}))
            last_time = time.monotonic()

        def is_cancelled() -> bool:
            if time.monotonic() - last_time > _HEARTBEAT_SECONDS:
                send("")
            return sender.is_cancelled()

        try:
            if connection := relay.connect(self._instance.export):
                outputs = relay.stream(connection, rows, send, is_cancelled)
            else:
                outputs = relay.pieces(self._own_model(), rows, send, is_cancelled)
            return self._response("", outputs)
        except Exception as error:
            return messages.failure_of(error)

    def _response(self, text: str, summary: dict[str, Any]) -> Any:
        outputs = summary | {"outputs": np.array([text.encode()], object)}
        return pb_utils.InferenceResponse(messages.tensors_of(outputs, self._instance.output_types))
