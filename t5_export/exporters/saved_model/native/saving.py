"""Builds the native graph and writes it as a SavedModel, without ever holding all the weights."""

import concurrent.futures
import os
from collections.abc import Collection, MutableSequence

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
    with tf.Graph().as_default() as graph, concurrent.futures.ThreadPoolExecutor(1) as meanwhile:
        weights = Variables(model, bits, kept_in_float)
        written = meanwhile.submit(
            weights.write_checkpoint, os.path.join(directory, "variables", "variables")
        )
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
        graph_def = graph.as_graph_def()
        _share_constants(graph_def.node, "")
        for function in graph_def.library.function:
            _share_constants(function.node_def, ":output:0", function.ret.values())
        # Without default attributes, a graph written by a current TensorFlow loads in 2.15.
        meta_graph = tf1.train.export_meta_graph(
            graph_def=graph_def, saver_def=saver, strip_default_attrs=True
        )
        written.result()
    meta_graph.meta_info_def.tags.append(tf.saved_model.SERVING)
    for name, definition in definitions.items():
        meta_graph.signature_def[name].CopyFrom(definition)
    saved_model = saved_model_pb2.SavedModel(saved_model_schema_version=1, meta_graphs=[meta_graph])
    with open(os.path.join(directory, tf_names.GRAPH), "wb") as stream:
        stream.write(saved_model.SerializeToString(deterministic=True))


def _share_constants(
    nodes: MutableSequence[tf.compat.v1.NodeDef], suffix: str, returned: Collection[str] = ()
) -> None:
    """A quarter of the nodes repeat a constant, and would slow the load and every signature's first call.

    A node's name and `suffix` are its output. A constant that is named in any other way is left.
    """
    read = {name for node in nodes for name in node.input}
    shareable = read - {*returned} - {name[1:] + suffix for name in read if name.startswith("^")}
    firsts: dict[bytes, str] = {}
    repeats = {}
    for node in nodes:
        if node.op == "Const" and not node.input and node.name + suffix in shareable:
            first = firsts.setdefault(node.attr["value"].SerializeToString(), node.name)
            if first != node.name:
                repeats[node.name + suffix] = first + suffix
    for place in reversed(range(len(nodes))):
        if (node := nodes[place]).name + suffix in repeats:
            del nodes[place]
        elif not repeats.keys().isdisjoint(node.input):
            node.input[:] = [repeats.get(name, name) for name in node.input]
