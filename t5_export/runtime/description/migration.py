"""Gives an export of an older format today's description. Nothing else knows about those formats.

They had the architecture only in the manifest, and the places of the weights only in the graphs.
"""

import os
from collections.abc import Iterator
from typing import Any

from .. import versions
from ..api.typed_json import from_json, read_json
from ..versions import DECODER_FILE, DESCRIPTION_FILE, ENCODER_FILE
from .architecture import Architecture, Role
from .weights import role_of

# Field numbers and types of onnx.proto.
_GRAPH, _INITIALIZER = 7, 5
_DIMENSION, _TYPE, _NAME, _EXTERNAL_DATA = 1, 2, 8, 13
_KEY, _VALUE = 1, 2
_TYPES = {1: "float32", 2: "uint8", 3: "int8"}


def current(directory: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of runtime.json, as this release would have written them."""
    if "format_version" in fields:
        if fields["format_version"] > versions.FORMAT_VERSION:
            raise OSError(f"{DESCRIPTION_FILE} {versions.manifest_fault(fields)}")
        return fields | {"architecture": architecture_of(fields["architecture"])}
    manifest = read_json(os.path.join(directory, versions.MANIFEST))
    is_first = manifest["format_version"] == 1
    architecture = from_json(Architecture, architecture_of(manifest["architecture"]))
    index = _index(directory, architecture, fields.get("arrays", {}))
    for name, entry in index.items() if is_first else ():
        # It stored an untied output projection as [width, token], and at first every token table.
        is_table = entry["role"] == Role.TOKEN_TABLE.value
        if is_table and (name.startswith("lm_head") or entry["shape"][0] != architecture.vocab_size):
            entry |= {"shape": entry["shape"][::-1], "order": "F"}
    return {
        "architecture": architecture_of(manifest["architecture"]),
        "policy": fields["policy"],
        "weights": index,
        "is_portable": fields.get("is_portable", False),
        "attends_at_once": is_first or fields.get("is_portable", False),
        "may_saturate": fields.get("may_saturate", True) and any(name.endswith(".int8") for name in index),
    }


def architecture_of(fields: dict[str, Any]) -> dict[str, Any]:
    """Gives each stack and layer its spec, where the fields have one set of sizes for the whole model."""
    if "encoder_layers" not in fields:
        return fields
    rest, has_table = dict(fields), bool(fields.get("max_positions"))
    buckets = {
        "count": rest.pop("position_buckets", 32),
        "max_distance": rest.pop("position_max_distance", 128),
        "per_layer": rest.pop("position_bias_per_layer", False),
    }
    heads = rest.pop("num_heads")
    layer = {"num_heads": heads, "kv_heads": heads, "d_kv": rest.pop("d_kv")}
    layer["buckets"] = None if has_table else buckets
    sizes = {"d_model": rest.pop("d_model"), "d_ff": rest.pop("d_ff"), "position_table": has_table}
    sizes["embedding_scale"] = rest.pop("embedding_scale", 1.0)
    stacks = {
        name: sizes | {"layers": [layer] * rest.pop(f"{name}_layers")} for name in ("encoder", "decoder")
    }
    return rest | stacks


def _index(directory: str, architecture: Architecture, held: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """`held` are the tensors that runtime.json listed, some of which no graph has."""
    places = dict(held)
    for name in (ENCODER_FILE, DECODER_FILE) if architecture.decoder_layers else (ENCODER_FILE,):
        places.update(_initializers(os.path.join(directory, name)))
    roles = architecture.fused_roles()
    return {
        name: {"role": role, "type": dtype, "shape": shape, "offset": offset}
        for name, (offset, dtype, shape) in places.items()
        if (role := role_of(name, roles))
    }


def _initializers(path: str) -> Iterator[tuple[str, tuple[int, str, list[int]]]]:
    with open(path, "rb") as stream:
        (graph,) = _fields(stream.read())[_GRAPH]
    for tensor in map(_fields, _fields(graph)[_INITIALIZER]):
        external = {pair[_KEY][0]: pair[_VALUE][0] for pair in map(_fields, tensor.get(_EXTERNAL_DATA, ()))}
        if external:
            place = int(external[b"offset"]), _TYPES[tensor[_TYPE][0]], tensor[_DIMENSION]
            yield tensor[_NAME][0].decode(), place


def _fields(message: bytes) -> dict[int, list[Any]]:
    """By number, so that a server needs only the protobuf that ONNX Runtime brings, and not onnx."""
    from google.protobuf import empty_pb2, unknown_fields

    found: dict[int, list[Any]] = {}
    for field in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message)):
        found.setdefault(field.field_number, []).append(field.data)
    return found
