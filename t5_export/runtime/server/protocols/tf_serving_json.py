"""Tensors in the JSON of TensorFlow Serving's REST API. Pure functions, no I/O."""

import base64
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...api.calls import Arrays
from ...api.cancellation import cancellable
from ...api.limits import MAX_ROWS
from ...api.signatures import Signature, TensorSpec
from .. import json_body
from ..errors import BadRequest, TooLarge
from ..json_body import Fields, quoted, type_name

DEFAULT_SIGNATURE = "serving_default"

# By NumPy's kind: the Python types of the JSON values that fit, and their name in a message.
_ACCEPTED = {
    "b": ((bool,), "true or false"),
    "i": ((int,), "whole numbers"),
    "u": ((int,), "whole numbers"),
    "f": ((int, float), "numbers"),
}
_PROTO_DTYPES = {"float16": "HALF", "float32": "FLOAT", "float64": "DOUBLE"}


@dataclasses.dataclass(frozen=True)
class Request:
    signature: str
    inputs: Arrays  # Text is an object array of bytes.
    by_row: bool  # It came as "instances", so the reply is "predictions".


def parse_request(body: bytes, signatures: Mapping[str, Signature]) -> Request:
    """Whatever the bytes, this returns tensors that fit the signature or raises BadRequest."""
    fields = Fields(json_body.load(body))
    name = signature_in(fields, signatures)
    return Request(name, *tensors_in(fields, signatures[name].inputs))


def signature_in(fields: Fields, signatures: Mapping[str, Signature], default: str | None = None) -> str:
    name = fields.text("signature_name") or default or DEFAULT_SIGNATURE
    if name not in signatures:
        raise BadRequest(f"signature {quoted(name)} not found: there are {', '.join(signatures)}")
    return name


def tensors_in(fields: Fields, specs: Mapping[str, TensorSpec]) -> tuple[Arrays, bool]:
    """Takes the last of the fields. Also tells whether the tensors came as rows."""
    by_row = "instances" in fields
    if by_row == ("inputs" in fields):
        raise BadRequest('the request needs either "instances" (rows) or "inputs" (columns), and not both')
    given = fields.required("instances" if by_row else "inputs")
    fields.refuse_the_rest(json_body.BELONGS_IN_PARAMETERS)
    columns = _from_rows(given, specs) if by_row else _named(given, specs, "inputs")
    return {name: _tensor(name, columns[name], spec) for name, spec in specs.items()}, by_row


def format_reply(outputs: Arrays, by_row: bool) -> dict[str, Any]:
    """For `json_body.dump`."""
    columns = {name: _plain(value, name.endswith("_bytes")) for name, value in outputs.items()}
    reply: Any = columns
    if len(columns) == 1:
        [reply] = columns.values()
    elif by_row:
        leading = {value.shape[:1] for value in outputs.values()}
        if len(leading) != 1 or () in leading:
            raise BadRequest('the outputs do not share a first dimension: send "inputs", not "instances"')
        reply = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return {"predictions" if by_row else "outputs": reply}


def signature_metadata(signatures: Mapping[str, Signature]) -> dict[str, Any]:
    """`signature_def` as the metadata route gives it. Protobuf's JSON writes 64-bit numbers as strings."""

    def tensors(specs: Mapping[str, TensorSpec]) -> dict[str, Any]:
        return {
            name: {
                "dtype": f"DT_{_PROTO_DTYPES.get(spec.dtype, spec.dtype.upper())}",
                "tensor_shape": {
                    "dim": [{"size": str(-1 if n is None else n), "name": ""} for n in spec.shape or ()],
                    "unknown_rank": spec.shape is None,
                },
                "name": name,
            }
            for name, spec in specs.items()
        }

    return {
        name: {
            "inputs": tensors(signature.inputs),
            "outputs": tensors(signature.outputs),
            "method_name": "tensorflow/serving/predict",
        }
        for name, signature in signatures.items()
    }


def _from_rows(instances: Any, specs: Mapping[str, TensorSpec]) -> dict[str, Any]:
    if not isinstance(instances, list):
        raise BadRequest(f'"instances" must be a list, not {type_name(instances)}')
    if not instances:
        raise BadRequest('"instances" is empty')
    _limit_rows(len(instances))
    rows = [_named(row, specs, f"instance {number}") for number, row in enumerate(instances)]
    return {name: [row[name] for row in rows] for name in specs}


def _named(value: Any, specs: Mapping[str, TensorSpec], where: str) -> dict[str, Any]:
    if isinstance(value, dict) and not _is_base64(value):
        if unknown := sorted(value.keys() - specs.keys()):
            raise BadRequest(f"{where}: unknown input {quoted(unknown[0])}; there are {', '.join(specs)}")
        if missing := sorted(specs.keys() - value.keys()):
            raise BadRequest(f"{where}: input {missing[0]} is missing; the inputs are {', '.join(specs)}")
        return value
    if len(specs) != 1:
        raise BadRequest(f"{where} must be an object with {', '.join(specs)}, not {type_name(value)}")
    return dict.fromkeys(specs, value)


def _tensor(name: str, value: Any, spec: TensorSpec) -> np.ndarray:
    shape: list[int] = []
    leaves = [value]
    while leaves and isinstance(leaves[0], list):
        shape.append(len(leaves[0]))
        _limit_rows(shape[0])
        if any(not isinstance(row, list) or len(row) != shape[-1] for row in leaves):
            raise BadRequest(f"input {name} is ragged: its lists must all have one length")
        leaves = [leaf for row in leaves for leaf in row]
    if spec.shape is not None:
        if not leaves:  # An empty list cannot show its inner dimensions.
            shape += [size or 0 for size in spec.shape[len(shape) :]]
        if len(shape) != len(spec.shape) or any(
            size not in (None, found) for size, found in zip(spec.shape, shape, strict=True)
        ):
            raise BadRequest(f"input {name} must have the shape {list(spec.shape)}, not {shape}")
    if spec.dtype == "string":
        return np.array([_text(name, leaf) for leaf in cancellable(leaves)], dtype=object).reshape(shape)
    return _numbers(name, leaves, spec.dtype).reshape(shape)


def _text(name: str, leaf: Any) -> bytes:
    if not isinstance(leaf, str) and not _is_base64(leaf):
        raise BadRequest(f'input {name} takes text or {{"b64": ...}}, not {type_name(leaf)}')
    try:
        return leaf.encode() if isinstance(leaf, str) else base64.b64decode(leaf["b64"], validate=True)
    except ValueError as error:
        cause = "half of a surrogate pair" if isinstance(leaf, str) else f"bad base64: {error}"
        raise BadRequest(f"input {name} holds {cause}") from None


def _numbers(name: str, leaves: list[Any], dtype_name: str) -> np.ndarray:
    dtype: np.dtype[Any] = np.dtype(np.sctypeDict.get(dtype_name, bool if dtype_name == "bool" else object))
    if dtype.kind not in _ACCEPTED:
        raise BadRequest(f"input {name} has the type {dtype_name}, which JSON cannot carry")
    types, wanted = _ACCEPTED[dtype.kind]
    for leaf in cancellable(leaves):
        if type(leaf) not in types:
            found = leaf if type(leaf) is float else type_name(leaf)
            raise BadRequest(f"input {name} takes {wanted}, not {found}")
    out_of_range = BadRequest(f"input {name} holds a number outside the range of {dtype_name}")
    if dtype.kind in "iu":  # NumPy 1 would wrap them around.
        limits = np.iinfo(dtype)
        if min(leaves, default=0) < limits.min or max(leaves, default=0) > limits.max:
            raise out_of_range
    try:
        with np.errstate(over="raise"):
            return np.array(leaves, dtype=dtype)
    except (OverflowError, FloatingPointError):
        raise out_of_range from None


def _limit_rows(count: int) -> None:
    if count > MAX_ROWS:
        raise TooLarge(f"the request has {count} rows, and the limit is {MAX_ROWS}: split it")


def _is_base64(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"b64"} and isinstance(value["b64"], str)


def _plain(value: Any, is_binary: bool) -> Any:
    if isinstance(value, np.ndarray) and value.dtype == object:
        return (_plain(item, is_binary) for item in value) if value.ndim else _plain(value.item(), is_binary)
    if isinstance(value, bytes):
        return {"b64": base64.b64encode(value).decode()} if is_binary else value.decode(errors="replace")
    return value
