"""A T5 export as a model of Triton's Python backend. The export holds this file as `model.py`.

The decoding is all `t5_runtime`'s, which lies beside the weights: this only maps Triton's tensors to it.
"""

import dataclasses
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

# Clients written for other models send "stream" with every request; the others are Triton's own.
_HARMLESS_PARAMETERS = ("stream", "triton_", "binary_data")


@dataclasses.dataclass(frozen=True)
class _Query:
    texts: list[bytes]
    options: list[dict[str, Any]]
    n_best: int  # The most that any of its rows asks for.


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        settings = {name: value["string_value"] for name, value in config["parameters"].items()}
        version = Path(args["model_repository"], args["model_version"]).absolute()
        if "weights_of" in settings:
            version = version.parents[1] / settings["weights_of"] / version.name
        sys.path.insert(0, str(version))
        from t5_runtime import OnnxT5

        self._model = OnnxT5(str(version), threads=_threads(config, settings), providers=_providers(args))
        self._model.warm_up()
        self._is_streaming = pb_utils.using_decoupled_model_transaction_policy(config)
        self._max_streams = int(settings.get("max_streams", 1))
        self._free_streams = threading.Semaphore(self._max_streams)
        self._outputs = {
            output["name"]: pb_utils.triton_string_to_numpy(output["data_type"])
            for output in config["output"]
        }

    def execute(self, requests: list[Any]) -> list[Any] | None:
        if self._is_streaming:
            for request in requests:
                self._start_stream(request)
            return None
        responses, queries = {}, {}
        for index, request in enumerate(requests):
            try:
                if request.is_cancelled():
                    responses[index] = _failure("the request was cancelled", pb_utils.TritonError.CANCELLED)
                else:
                    queries[index] = self._query(request)
            except ValueError as error:
                responses[index] = _failure_of(error)
        if queries:
            responses.update(zip(queries, self._answer(list(queries.values())), strict=True))
        return [responses[index] for index in range(len(requests))]

    def finalize(self) -> None:
        for _ in range(self._max_streams):
            self._free_streams.acquire()

    def _query(self, request: Any) -> _Query:
        columns = {tensor.name(): tensor.as_numpy().reshape(-1) for tensor in request.inputs()}
        texts = list(columns.pop("text_input"))
        # Triton passes on as a parameter any field of /generate that is not an input, a misspelt one too.
        shared = {
            name: value
            for name, value in json.loads(request.parameters() or "{}").items()
            if not name.startswith(_HARMLESS_PARAMETERS) and "-" not in name  # Forwarded HTTP headers.
        }
        # As text, so that a float32 0.9 is the 0.9 that the client wrote.
        options = [
            shared | {name: str(column[row]) for name, column in columns.items()} for row in range(len(texts))
        ]
        return _Query(texts, options, max(self._model.policy.options(row).n_best for row in options))

    def _answer(self, queries: list[_Query]) -> list[Any]:
        rows = [
            ",".join(f"{name}={value}" for name, value in row.items()) for q in queries for row in q.options
        ]
        try:
            texts = [text for query in queries for text in query.texts]
            outputs = self._model.run("generate", {"inputs": texts, "options": rows})
        except Exception as error:
            if len(queries) == 1:
                return [_failure_of(error)]
            return self._answer(queries[: len(queries) // 2]) + self._answer(queries[len(queries) // 2 :])
        outputs["text_output"] = outputs["outputs"]
        responses, start = [], 0
        for query in queries:
            # Past its own n_best, a row has only the empty slots that a neighbour's request made.
            own = (slice(start, start + len(query.texts)), slice(query.n_best))
            tensors = [
                pb_utils.Tensor(name, np.ascontiguousarray(outputs[name].reshape(len(texts), -1)[own], dtype))
                for name, dtype in self._outputs.items()
            ]
            responses.append(pb_utils.InferenceResponse(tensors))
            start += len(query.texts)
        return responses

    def _start_stream(self, request: Any) -> None:
        sender = request.get_response_sender()
        try:
            query = self._query(request)
        except ValueError as error:
            sender.send(_failure_of(error), flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
            return
        self._free_streams.acquire()  # Until one is free, further requests wait in Triton's queue.
        threading.Thread(target=self._stream, args=(query, sender), daemon=True).start()

    def _stream(self, query: _Query, sender: Any) -> None:
        last = None
        try:
            last = self._send_pieces(query, sender)
        except Exception as error:
            last = _failure_of(error)
        finally:
            try:
                sender.send(last, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
            finally:
                self._free_streams.release()

    def _send_pieces(self, query: _Query, sender: Any) -> Any:
        """Returns the response that ends the stream, if it needs one."""
        pieces = self._model.stream(query.texts[0], **query.options[0])
        sent = 0
        try:
            while not sender.is_cancelled():
                piece = next(pieces, None)
                if piece is None:
                    return None if sent else _piece("")  # An empty answer is still an answer.
                sender.send(_piece(piece))
                sent += 1
        finally:
            pieces.close()
        pb_utils.Logger.log_info(f"stream cancelled after {sent} pieces")
        return _failure("the request was cancelled", pb_utils.TritonError.CANCELLED)


def _piece(text: str) -> Any:
    return pb_utils.InferenceResponse([pb_utils.Tensor("text_output", np.array([[text.encode()]], object))])


def _failure(message: str, code: Any) -> Any:
    return pb_utils.InferenceResponse([], error=pb_utils.TritonError(message, code))


def _failure_of(error: Exception) -> Any:
    if isinstance(error, ValueError):
        return _failure(str(error), pb_utils.TritonError.INVALID_ARG)
    return _failure(f"{type(error).__name__}: {error}", pb_utils.TritonError.INTERNAL)


def _threads(config: dict[str, Any], settings: dict[str, str]) -> int | None:
    """Instances that each took every core would only get in one another's way."""
    instances = sum(group["count"] for group in config["instance_group"])
    share = max(1, len(os.sched_getaffinity(0)) // instances) if instances > 1 else None
    return int(settings.get("threads", 0)) or share


def _providers(args: dict[str, str]) -> list[Any] | None:
    if args["model_instance_kind"] != "GPU":
        return None
    import onnxruntime

    # ONNX Runtime would only warn, and run on the CPU.
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise RuntimeError("KIND_GPU needs onnxruntime-gpu: install the repository's requirements.txt")
    return [
        ("CUDAExecutionProvider", {"device_id": int(args["model_instance_device_id"])}),
        "CPUExecutionProvider",
    ]
