"""Reads anyone's SavedModel as data. Nothing in it is loaded into a session or run."""

import collections
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow_text  # noqa: F401  TensorFlow Serving links nearly all of these ops.
from google.protobuf import message, text_format
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2
from tensorflow.python.framework import op_def_registry
from tensorflow.python.util import deprecation

from t5_export.errors import InputError
from t5_export.runtime.api.signatures import Signature
from t5_export.system import files
from t5_export.tf_files import batch_lifting, names
from t5_export.tf_files.signatures import signatures_of

_MAX_PROTO_BYTES = 2**31
_PYTHON_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
_TPU_OP = re.compile(r".*TPU.*|(Infeed|Outfeed|Prelinearize).*|CrossReplicaSum|AllToAll|CollectivePermute")
# TensorFlow Serving 2.15 to 2.19 links the `ops_lib` of TF Text 2.12.1. That of 2.20 adds only these.
_NEWER_TEXT_OPS = frozenset(
    {"TFText>RoundRobinGenerateMasks", "TFText>RoundRobinTrim", "TFText>Utf8Binarize"}
)
_VARIABLE_OPS = frozenset({"Variable", "VariableV2", "VarHandleOp"})
# Every server has this device, and TensorFlow's own saver pins its ops to it.
_LOCAL_CPU = re.compile(
    r"(/job:localhost)?(/replica:0)?(/task:0)?(/?(device:)?cpu(:0|:\*)?|/device:\*:[0*])?", re.IGNORECASE
)


@dataclasses.dataclass(frozen=True)
class MetaGraph:
    tags: tuple[str, ...]
    tensorflow_version: str
    signatures: Mapping[str, Signature]
    op_count: int
    tpu_ops: tuple[str, ...]
    python_ops: tuple[str, ...]
    unknown_ops: tuple[str, ...]  # In neither TensorFlow nor TF Text.
    newer_text_ops: tuple[str, ...]  # In TF Text, but not in the stock server's copy of it.
    needs_xla: bool
    device_pins: Mapping[str, int]  # How many ops ask for each device that a server may lack.
    missing_files: tuple[str, ...]
    hides_fixed_batch: bool  # `MtfModel.export` declares any batch size and answers only up to its own.


@dataclasses.dataclass(frozen=True)
class SavedModelInfo:
    directory: str
    size_bytes: int
    meta_graphs: tuple[MetaGraph, ...]


def read_proto(directory: str) -> Any:
    if (name := names.graph_in(directory)) is None:
        raise InputError(f"{directory} is not a SavedModel.\nGive the directory that holds {names.GRAPH}.")
    path = os.path.join(directory, name)
    proto = saved_model_pb2.SavedModel()
    content = files.read_bytes(path, min(files.size(path), _MAX_PROTO_BYTES))
    try:
        if name == names.GRAPH:
            proto.ParseFromString(content)
        else:
            text_format.Parse(content.decode("utf-8-sig"), proto)
    except (message.DecodeError, text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: it does not parse as a SavedModel.\nCopy it again.") from error
    if not proto.meta_graphs:
        raise InputError(f"{path} holds no graph.\nCopy it again, or export again.")
    return proto


def describe(directory: str) -> SavedModelInfo:
    meta_graphs = tuple(_describe_graph(graph, directory) for graph in read_proto(directory).meta_graphs)
    return SavedModelInfo(directory, files.tree_size(directory), meta_graphs)


def nodes(meta_graph: Any) -> Iterator[Any]:
    yield from meta_graph.graph_def.node
    for function in meta_graph.graph_def.library.function:
        yield from function.node_def


def is_pinned(device: str) -> bool:
    return not _LOCAL_CPU.fullmatch(device)


def _describe_graph(meta_graph: Any, directory: str) -> MetaGraph:
    functions = meta_graph.graph_def.library.function
    every_node = list(nodes(meta_graph))
    ops = sorted({node.op for node in every_node} - {function.signature.name for function in functions})
    tpu_ops = tuple(filter(_TPU_OP.fullmatch, ops))
    return MetaGraph(
        tags=tuple(sorted(meta_graph.meta_info_def.tags)),
        tensorflow_version=meta_graph.meta_info_def.tensorflow_version,
        signatures=signatures_of(meta_graph),
        op_count=len(every_node),
        tpu_ops=tpu_ops,
        python_ops=tuple(op for op in ops if op in _PYTHON_OPS),
        unknown_ops=tuple(op for op in ops if op not in tpu_ops and op_def_registry.get(op) is None),
        newer_text_ops=tuple(op for op in ops if op in _NEWER_TEXT_OPS),
        needs_xla=any(
            "_XlaMustCompile" in holder.attr and holder.attr["_XlaMustCompile"].b
            for holder in (*every_node, *functions)
        ),
        device_pins=dict(collections.Counter(node.device for node in every_node if is_pinned(node.device))),
        missing_files=tuple(_missing_files(meta_graph, directory, not _VARIABLE_OPS.isdisjoint(ops))),
        hides_fixed_batch=_hides_fixed_batch(meta_graph),
    )


def _hides_fixed_batch(meta_graph: Any) -> bool:
    try:
        with deprecation.silence():
            return batch_lifting.is_liftable(meta_graph)
    except (AssertionError, LookupError, TypeError, ValueError):  # Its nodes do not form a graph.
        return False


def _missing_files(meta_graph: Any, directory: str, has_variables: bool) -> list[str]:
    present = set(files.walk(directory))
    assets = {asset.filename for asset in meta_graph.asset_file_def}
    if "saved_model_assets" in meta_graph.collection_def:  # Where TensorFlow 1 lists them.
        packed = meta_graph.collection_def["saved_model_assets"].any_list.value
        assets |= {meta_graph_pb2.AssetFileDef.FromString(asset.value).filename for asset in packed}
    needed = [f"assets/{name}" for name in sorted(assets)]
    if has_variables and meta_graph.HasField("saver_def"):
        shard_names = (re.fullmatch(r"variables/variables\.data-\d{5}-of-(\d{5})", name) for name in present)
        shards = max((int(found[1]) for found in shard_names if found), default=1)
        needed.append("variables/variables.index")
        needed += [f"variables/variables.data-{shard:05}-of-{shards:05}" for shard in range(shards)]
    return [name for name in needed if not files.exists(os.path.join(directory, name))]
