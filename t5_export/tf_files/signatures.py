"""Reads the signatures of a MetaGraphDef."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import types_pb2

from t5_export.runtime.api.signatures import Signature, TensorSpec


def definitions_of(meta_graph: Any) -> dict[str, Any]:
    """The SignatureDefs that a client can call. TensorFlow keeps its init op among them, as `__...`."""
    return {
        name: found for name, found in sorted(meta_graph.signature_def.items()) if not name.startswith("__")
    }


def signatures_of(meta_graph: Any) -> dict[str, Signature]:
    return {
        name: Signature(_specs(definition.inputs), _specs(definition.outputs))
        for name, definition in definitions_of(meta_graph).items()
    }


def _specs(tensors: Mapping[str, Any]) -> dict[str, TensorSpec]:
    specs = {}
    for name, info in sorted(tensors.items()):
        # A ragged tensor has its type only in its components.
        has_type = info.dtype != types_pb2.DT_INVALID and info.dtype in types_pb2.DataType.values()
        shape = tuple(None if dimension.size < 0 else dimension.size for dimension in info.tensor_shape.dim)
        specs[name] = TensorSpec(
            tf.as_dtype(info.dtype).name if has_type else "composite",
            shape if has_type and not info.tensor_shape.unknown_rank else None,
        )
    return specs
