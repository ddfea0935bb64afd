"""Turns Triton's requests into calls of the export's signatures, and their outputs into responses."""

import json
from collections.abc import Mapping
from concurrent.futures import CancelledError, Future
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from t5_runtime.api.calls import Listener, Result
from t5_runtime.api.errors import OptionError
from t5_runtime.api.model import Model
from t5_runtime.api.options import ALIASES, REQUEST_TABLE, TABLE
from t5_runtime.api.signatures import ADAPTER, call_of

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
# Triton never says that a request was cancelled: it has to be asked.
CANCELLATION_POLL_SECONDS = 0.05
# /generate passes on its own `id`, and clients written for other models send `stream` with everything.
_IGNORED_FIELDS = ("id", "stream")
_TRITONS_PREFIXES = ("triton_", "binary_data")
_SIGNATURE_OF_INPUT = {"targets": "score", "choices": "rank"}

Rows = list[dict[str, Any]]


def rows_of(request: Any) -> Rows:
    """Each row's fields: the request's parameters, and over them its inputs."""
    # Any field of /generate that is not an input arrives as a parameter, a misspelt one too.
    parameters = json.loads(request.parameters() or "{}")
    shared = {name: value for name, value in parameters.items() if _is_for_the_model(name)}
    columns = {tensor.name(): _cells(tensor.name(), tensor.as_numpy()) for tensor in request.inputs()}
    return [shared | dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def submit(model: Model, rows: Rows, listener: Listener | None = None) -> tuple[str, "Future[list[Result]]"]:
    """The signature that the rows ask for, and its results."""
    signature = _signature(rows, model)
    takes = model.signatures[signature].inputs
    columns = {"inputs": "text_input"} | {name: name for name in _SIGNATURE_OF_INPUT if name in takes}
    columns |= {ADAPTER: ADAPTER} if ADAPTER in rows[0] else {}
    if missing := [field for field in columns.values() if field not in rows[0]]:
        raise OptionError(f"{signature} needs the input {missing[0]}")
    inputs = {name: [row[field] for row in rows] for name, field in columns.items()}
    options = [
        {name: row[name] for name in row if name not in ("signature", *columns.values())} for row in rows
    ]
    if "options" in takes:
        return signature, model.submit(
            call_of(model, signature, inputs | {"options": options}, listener=listener)
        )
    if any(row != options[0] for row in options):
        raise OptionError(
            f"for {signature}, all rows of a request must have the same options, but for adapter"
        )
    return signature, model.submit(call_of(model, signature, inputs, options[0]))


def tensors_of(outputs: Mapping[str, np.ndarray], types: Mapping[str, str]) -> list[Any]:
    """Those of a signature's outputs that the model declares, each as [rows, values]."""
    named = {"text_output" if name == "outputs" else name: column for name, column in outputs.items()}
    return [
        pb_utils.Tensor(
            name,
            np.ascontiguousarray(
                column.reshape(len(column), -1), pb_utils.triton_string_to_numpy(types[name])
            ),
        )
        for name, column in named.items()
        if name in types
    ]


def failure_of(error: BaseException) -> Any:
    if isinstance(error, CancelledError):
        message, code = "the request was cancelled", pb_utils.TritonError.CANCELLED
    elif isinstance(error, ValueError):
        message, code = str(error), pb_utils.TritonError.INVALID_ARG
    else:
        message, code = f"{type(error).__name__}: {error}", pb_utils.TritonError.INTERNAL
    return pb_utils.InferenceResponse([], error=pb_utils.TritonError(message, code))


def _is_for_the_model(parameter: str) -> bool:
    if "-" in parameter:  # A forwarded HTTP header, or else a misspelt option.
        return parameter.replace("-", "_") in (*REQUEST_TABLE, *ALIASES)
    return parameter not in _IGNORED_FIELDS and not parameter.startswith(_TRITONS_PREFIXES)


def _cells(name: str, column: np.ndarray) -> list[Any]:
    if column.dtype.kind == "f":
        return [float(str(value)) for value in column.flat]  # So a float32 0.9 is the 0.9 that was written.
    if column.dtype != object:
        return column.reshape(-1).tolist()
    if name == "banned_words":  # Rows with fewer are padded with empty ones.
        return [[word.decode() for word in row if word] for row in column]
    if name in TABLE:
        return [text.decode() for text in column.flat]
    if column.shape[1] > 1 and any(b"\t" in text for text in column.flat):
        raise OptionError("give a row's choices one by one or as one text with tabs between them, not both")
    return [b"\t".join(row) for row in column]


def _signature(rows: Rows, model: Model) -> str:
    if not rows:
        raise OptionError("a request needs at least one row")
    named = {_as_text(row["signature"]) for row in rows if "signature" in row}
    implied = [signature for name, signature in _SIGNATURE_OF_INPUT.items() if name in rows[0]]
    if len(named) > 1:
        raise OptionError("all rows of a request must have the same signature")
    # An encoder alone, or a model exported with its choices, does its one job unless told otherwise.
    generates = "generate" in model.signatures and not model.policy.choices
    signature = next(iter([*named, *implied]), "generate" if generates else "serving_default")
    if signature not in model.signatures:
        raise OptionError(
            f"this export has no signature {signature[:40]!r}, only {', '.join(model.signatures)}"
        )
    return signature


def _as_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
