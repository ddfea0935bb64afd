"""Builds the native graph and writes it as a SavedModel, without ever holding all the weights."""

import os
from collections.abc import Collection

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from t5_export.exporters.saved_model.native.signatures import build_signatures
from t5_export.exporters.saved_model.native.weights import Variables
from t5_export.models.text import Seq2SeqModel
from t5_export.runtime.api.signatures import KEY
from t5_export.tf_files import names as tf_names

tf1 = tf.compat.v1


def save(
    model: Seq2SeqModel,
    directory: str,
    bits: int | None,
    kept_in_float: Collection[str],
    instance_key: bool,
    row_errors: bool,
) -> None:
    with tf.Graph().as_default() as graph:
        weights = Variables(model, bits, kept_in_float)
        signatures = build_signatures(model, weights, row_errors)
        key = tf1.placeholder(tf.string, [None], KEY) if instance_key else None
        definitions = {}
        for name, (inputs, outputs) in signatures.items():
            if key is not None:
                inputs, outputs = inputs | {KEY: key}, outputs | {KEY: key}
            outputs = {output: tf.identity(tensor, f"{name}/{output}") for output, tensor in outputs.items()}
            definitions[name] = tf1.saved_model.predict_signature_def(inputs, outputs)
        if weights.widening is not None:
            tf1.add_to_collection(tf1.saved_model.MAIN_OP_KEY, tf.group(weights.widening))
        saver = tf1.train.Saver(weights.saved).as_saver_def()
        # Without default attributes, a graph written by a current TensorFlow loads in 2.15.
        meta_graph = tf1.train.export_meta_graph(
            graph_def=graph.as_graph_def(), saver_def=saver, strip_default_attrs=True
        )
    meta_graph.meta_info_def.tags.append(tf.saved_model.SERVING)
    for name, definition in definitions.items():
        meta_graph.signature_def[name].CopyFrom(definition)
    weights.write_checkpoint(os.path.join(directory, "variables", "variables"))
    saved_model = saved_model_pb2.SavedModel(saved_model_schema_version=1, meta_graphs=[meta_graph])
    with open(os.path.join(directory, tf_names.GRAPH), "wb") as stream:
        stream.write(saved_model.SerializeToString(deterministic=True))
