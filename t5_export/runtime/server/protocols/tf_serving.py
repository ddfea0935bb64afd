"""TensorFlow Serving's REST API, with Vertex AI's `parameters` added to it."""

import base64
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from aiohttp import web
from msgspec import Struct

from ...api.calls import Arrays, Kind
from ...api.cancellation import cancellable
from ...api.errors import RowError
from ...api.limits import MAX_ROWS
from ...api.signatures import ADAPTER, Signature, TensorSpec, call_of, columns_of
from .. import parameters, wire
from ..context import Job, RequestContext, Route
from ..wire import BELONGS_IN_PARAMETERS, BadRequest, Fields, HttpError, TooLarge, quoted
from . import openai

# A name may end in an adapter's, but not in one of TensorFlow Serving's verbs.
_MODEL = "/v1/models/{name:[^/:]+(?::(?!(?:predict|classify|regress)$)[^/:]+)?}"
_MODEL_PATHS = (_MODEL, _MODEL + "/versions/{version:[0-9]{1,20}}")
_JSON_TYPES = {str: "text", bool: "true or false", int: "a number", float: "a number", list: "a list"}
# By NumPy's kind: the Python types of the JSON values that fit, and their name in a message.
_ACCEPTED = {
    "b": ((bool,), "true or false"),
    "i": ((int,), "whole numbers"),
    "u": ((int,), "whole numbers"),
    "f": ((int, float), "numbers"),
}
_PROTO_DTYPES = {"float16": "HALF", "float32": "FLOAT", "float64": "DOUBLE"}


class Body(Struct):
    instances: list[Any] | None = None
    inputs: Any = None
    signature_name: str = ""
    parameters: Fields = {}


class Tensors(NamedTuple):
    signature: str
    inputs: Arrays  # Text is an object array of bytes.


def routes() -> list[Route]:
    return [
        route
        for path in _MODEL_PATHS
        for route in (
            Route("GET", path, _status, label="/v1/models/NAME"),
            Route("GET", f"{path}/metadata", _metadata, label="/v1/models/NAME/metadata"),
            Route.post(f"{path}:predict", parse, label="/v1/models/NAME:predict"),
        )
    ]


def parse(fields: Fields, context: RequestContext) -> Job:
    _require_model(context)
    body, model = wire.typed(fields, Body, BELONGS_IN_PARAMETERS), context.model
    wire.typed(wire.without(body.parameters, parameters.EVERY_OPTION), Struct)
    # Vertex AI's `predict` cannot name a signature, so options ask for the one that gives the most.
    has_options = bool(wire.present(body.parameters))
    generates = has_options and "generate" in model.signatures and not model.policy.choices
    name = _signature_in(body, model.signatures, "generate" if generates else "serving_default")
    signature = model.signatures[name]
    chosen = parameters.read(body.parameters, model, signature.kind, parameters.EVERY_OPTION)
    stands_in = has_options and "options" in signature.inputs
    specs = wire.without(signature.inputs, ["options"] * stands_in)
    first = body.instances[0] if body.instances else body.inputs
    if isinstance(first, dict) and ADAPTER in first and signature.kind is not Kind.TENSORS:
        specs = {**specs, ADAPTER: specs["inputs"]}
    inputs = _tensors_in(body, specs)
    if stands_in:
        inputs["options"] = np.full(len(inputs["inputs"]), b"", object)
    try:
        call = call_of(model, name, inputs, chosen.given)
    except RowError as error:
        raise parameters.in_clients_words(error, {}, len(inputs["inputs"])) from None
    parameters.limit_repetition(len(call.rows), chosen.text_size)
    by_row = body.instances is not None
    return Job(
        call,
        lambda results: format_reply(columns_of(model, name, inputs, results), by_row),
        chosen.client_names,
    )


def read_tensors(content: bytes, signatures: Mapping[str, Signature]) -> Tensors:
    """Whatever the bytes, this returns tensors that fit the signature or raises BadRequest."""
    body = wire.typed(wire.load(content), Body)
    if wire.present(body.parameters):
        raise BadRequest("parameters are not part of TensorFlow Serving's API: leave them out")
    name = _signature_in(body, signatures, "serving_default")
    return Tensors(name, _tensors_in(body, signatures[name].inputs))


def _signature_in(body: Body, signatures: Mapping[str, Signature], default: str) -> str:
    if (name := body.signature_name or default) not in signatures:
        raise BadRequest(f"signature {quoted(name)} not found: there are {', '.join(signatures)}")
    return name


def _tensors_in(body: Body, specs: Mapping[str, TensorSpec]) -> dict[str, np.ndarray]:
    if (body.instances is None) == (body.inputs is None):
        raise BadRequest('the request needs either "instances" (rows) or "inputs" (columns), and not both')
    columns = (
        _named(body.inputs, specs, "inputs") if body.instances is None else _from_rows(body.instances, specs)
    )
    return {name: _tensor(name, columns[name], spec) for name, spec in specs.items()}


def _from_rows(instances: list[Any], specs: Mapping[str, TensorSpec]) -> dict[str, Any]:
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
        raise BadRequest(f"{where} must be an object with {', '.join(specs)}, not {_type_name(value)}")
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
        raise BadRequest(f'input {name} takes text or {{"b64": ...}}, not {_type_name(leaf)}')
    try:
        return leaf.encode() if isinstance(leaf, str) else base64.b64decode(leaf["b64"], validate=True)
    except ValueError as error:
        raise BadRequest(f"input {name} holds bad base64: {error}") from None


def _numbers(name: str, leaves: list[Any], dtype_name: str) -> np.ndarray:
    dtype: np.dtype[Any] = np.dtype(np.sctypeDict.get(dtype_name, bool if dtype_name == "bool" else object))
    if dtype.kind not in _ACCEPTED:
        raise BadRequest(f"input {name} has the type {dtype_name}, which JSON cannot carry")
    types, wanted = _ACCEPTED[dtype.kind]
    for leaf in cancellable(leaves):
        if type(leaf) not in types:
            found = leaf if type(leaf) is float else _type_name(leaf)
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


def _type_name(value: Any) -> str:
    return "null" if value is None else _JSON_TYPES.get(type(value), "an object")


def format_reply(outputs: Arrays, by_row: bool) -> dict[str, Any]:
    """For `wire.dump`."""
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


def _plain(value: Any, is_binary: bool) -> Any:
    if isinstance(value, np.ndarray) and value.dtype == object:
        return (_plain(item, is_binary) for item in value) if value.ndim else _plain(value.item(), is_binary)
    if isinstance(value, bytes):
        return {"b64": base64.b64encode(value).decode()} if is_binary else value.decode(errors="replace")
    return value


async def _status(context: RequestContext) -> web.Response:
    _require_model(context)
    status = {
        "version": str(context.version.number),
        "state": "UNLOADING" if context.queue.is_closed else "AVAILABLE",
        "status": {"error_code": "OK", "error_message": ""},
    }
    # OpenAI's `models.retrieve` has the same path.
    return web.json_response(
        {"model_version_status": [status], **openai.model_object(context.name, context.version)}
    )


async def _metadata(context: RequestContext) -> web.Response:
    _require_model(context)
    spec = {"name": context.name, "signature_name": "", "version": str(context.version.number)}
    signatures = _signature_defs(context.model.signatures)
    return web.json_response(
        {"model_spec": spec, "metadata": {"signature_def": {"signature_def": signatures}}}
    )


def _signature_defs(signatures: Mapping[str, Signature]) -> dict[str, Any]:
    """Protobuf's JSON writes 64-bit numbers as strings."""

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


def _require_model(context: RequestContext) -> None:
    name, version = (context.request.match_info.get(key, "") for key in ("name", "version"))
    wanted = f"Specific({name}, {version})" if version else f"Latest({name})"
    try:
        context.choose(name)
    except HttpError as error:
        if error.status == 404:
            has_adapters = any(x.model.adapters for x in context.catalog.current.values())
            names = f"; {error}" * (context.catalog.has_several or has_adapters or ":" in name)
            raise HttpError(404, f"Servable not found for request: {wanted}{names}") from None
        raise
    if version and int(version) != context.version.number:
        raise HttpError(404, f"Servable not found for request: {wanted}")
