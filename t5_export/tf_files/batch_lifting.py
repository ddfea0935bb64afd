"""Lifts the fixed batch size of a graph that Mesh-TF's estimator exported.

Mesh-TF bakes the batch size into every shape, so the graph is kept as it is and called in a loop over
chunks of the request. It cannot simply be loaded and called, since it may use reference variables:
the part behind the outputs is cut out, and ordinary variables are wired in.
"""

import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_text  # noqa: F401  Registers the SentencePiece ops.
from tensorflow.python.saved_model import loader_impl

from t5_export.errors import InputError
from t5_export.runtime.api.signatures import KEY
from t5_export.tf_files.signatures import definitions_of

Columns = dict[str, tf.Tensor]

_VARIABLE_OPS = ("VariableV2", "VarHandleOp")
_BATCH_OPS = ("BatchDataset", "BatchDatasetV2")
_serial_numbers = itertools.count()


def is_liftable(meta_graph: Any) -> bool:
    """Whether a MetaGraphDef has the form that `MtfModel.export` gives."""
    signatures = definitions_of(meta_graph)
    return bool(signatures) and all(_batch_size(meta_graph, signature) for signature in signatures.values())


def lift(source_dir: str, output_dir: str) -> None:
    """Writes the `serve` graph of an upstream export again, for any batch size. Needs eager mode."""
    meta_graph = _serving_graph(source_dir)
    if not is_liftable(meta_graph):
        raise InputError(
            f"{source_dir} is not a graph of MtfModel.export's, so its batch size cannot be lifted.\n"
            "Export it again from the checkpoint: `t5-export export --model_dir=CHECKPOINT`."
        )
    lifted = LiftedModel()
    for name, signature in definitions_of(meta_graph).items():
        lifted.add(name, source_dir, name, _batch_size(meta_graph, signature))
    lifted.save(output_dir)


class LiftedModel:
    """Signatures from one or more exports of the same checkpoint, sharing one copy of each weight."""

    def __init__(self, instance_key: bool = False, keeps_seeds: bool = True) -> None:
        """Mesh-TF fixes a seed at export, so without `keeps_seeds=False` every server samples alike."""
        self._instance_key, self._keeps_seeds = instance_key, keeps_seeds
        self._variables: dict[str, tf.Variable] = {}
        self._signatures: dict[str, Any] = {}

    def add(self, name: str, source_dir: str, source_signature: str, batch_size: int) -> None:
        meta_graph = _serving_graph(source_dir)
        signature = meta_graph.signature_def[source_signature]
        graph_def = _behind_outputs(meta_graph, signature)
        variables = [node for node in graph_def.node if node.op in _VARIABLE_OPS]
        self._load(source_dir, [node for node in variables if node.name not in self._variables])
        run_chunk = self._as_function(graph_def, signature, batch_size)

        def serve(**columns: tf.Tensor) -> Columns:
            outputs = _in_chunks(run_chunk, {key: columns[key] for key in signature.inputs}, batch_size)
            return outputs | ({KEY: tf.identity(columns[KEY])} if self._instance_key else {})

        names = [*signature.inputs, *([KEY] if self._instance_key else [])]
        specs = {key: tf.TensorSpec([None], tf.string, key) for key in names}
        self._signatures[name] = tf.function(serve, autograph=False).get_concrete_function(**specs)

    def save(self, directory: str) -> None:
        root = tf.Module()
        root.weights = list(self._variables.values())
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(root, directory, self._signatures, options)

    def _load(self, source_dir: str, nodes: list[Any]) -> None:
        """The graph reads slices, which are not in its checkpoint: its own init op fills them."""
        if not nodes:
            return
        graph = tf.Graph()
        with graph.as_default():
            session = tf.compat.v1.Session()
            tf.compat.v1.saved_model.load(session, ["serve"], source_dir, clear_devices=True)
            reads = [graph.get_tensor_by_name(f"{node.name}:0") for node in nodes]
            reads = [
                tf.raw_ops.ReadVariableOp(resource=read, dtype=node.attr["dtype"].type)
                if node.op == "VarHandleOp"
                else read
                for node, read in zip(nodes, reads, strict=True)
            ]
        try:
            for node, read in zip(nodes, reads, strict=True):
                self._variables[node.name] = tf.Variable(session.run(read), trainable=False, name=node.name)
        finally:
            session.close()

    def _as_function(self, graph_def: Any, signature: Any, batch_size: int) -> Callable[[Columns], Columns]:
        input_names, output_names = list(signature.inputs), list(signature.outputs)
        fed = {_node_name(signature.inputs[key].name) for key in input_names}
        variables = {node.name: node.op for node in graph_def.node if node.op in _VARIABLE_OPS}
        body = tf.compat.v1.GraphDef(versions=graph_def.versions, library=graph_def.library)
        body.node.extend(
            node for node in graph_def.node if node.name not in variables and node.name not in fed
        )
        _detach(body, self._keeps_seeds)
        used = {_node_name(source) for node in body.node for source in node.input}

        def imported(*columns: tf.Tensor) -> list[tf.Tensor]:
            feeds = {
                signature.inputs[key].name: column for key, column in zip(input_names, columns, strict=True)
            }
            for name, op in variables.items():
                variable = self._variables[name]
                feeds[f"{name}:0"] = tf.identity(variable.handle) if op == "VarHandleOp" else variable.value()
            feeds = {name: tensor for name, tensor in feeds.items() if _node_name(name) in used}
            return tf.import_graph_def(body, feeds, [signature.outputs[key].name for key in output_names])

        function = tf.compat.v1.wrap_function(imported, [tf.TensorSpec([batch_size], tf.string)] * len(fed))
        return lambda columns: dict(zip(output_names, function(*map(columns.get, input_names)), strict=True))


def _detach(graph_def: Any, keeps_seeds: bool) -> None:
    """Removes what tied the graph to its devices, and to the process that made it."""
    # A process has one registry of functions, in which the same name may be taken already.
    functions = graph_def.library.function
    suffix = f"_lifted_{next(_serial_numbers)}"
    renamed = {function.signature.name: function.signature.name + suffix for function in functions}
    del graph_def.library.gradient[:]
    for function in functions:
        function.signature.name = renamed[function.signature.name]
    for node in [*graph_def.node, *(node for function in functions for node in function.node_def)]:
        node.op, node.device = renamed.get(node.op, node.op), ""
        seeds = ("seed", "seed2") if node.op == "RandomUniform" and not keeps_seeds else ()
        for attribute in {"_class", *seeds} & set(node.attr):
            del node.attr[attribute]
        for value in node.attr.values():
            for called in (value.func, *value.list.func):
                if called.name in renamed:
                    called.name = renamed[called.name]


def _in_chunks(run_chunk: Callable[[Columns], Columns], columns: Columns, batch_size: int) -> Columns:
    count, *other_counts = (tf.size(column) for column in columns.values())
    message = f"{' and '.join(columns)} must have the same number of rows"
    with tf.control_dependencies([tf.Assert(tf.equal(count, other), [message]) for other in other_counts]):
        starts = tf.range(0, tf.identity(count), batch_size)

    def chunk(start: tf.Tensor) -> Columns:
        # The last row fills the spare places: an empty row would decode on after the real ones have ended.
        rows = tf.minimum(start + tf.range(batch_size), count - 1)
        outputs = run_chunk({key: tf.gather(column, rows) for key, column in columns.items()})
        return {key: tf.reshape(value, [batch_size, *_row_shape(value)]) for key, value in outputs.items()}

    traced = tf.function(chunk, autograph=False).get_concrete_function(tf.TensorSpec([], tf.int32))
    specs = {key: tf.TensorSpec.from_tensor(value) for key, value in traced.structured_outputs.items()}
    stacked = tf.map_fn(chunk, starts, fn_output_signature=specs, parallel_iterations=1)
    return {key: tf.reshape(value, [-1, *specs[key].shape[1:]])[:count] for key, value in stacked.items()}


def _row_shape(value: tf.Tensor) -> list[int]:
    """A row is a string or a score, except in old exports that give token ids."""
    return value.shape[1:].as_list() if value.shape.rank else []


def _serving_graph(directory: str) -> Any:
    return loader_impl.SavedModelLoader(directory).get_meta_graph_def_from_tags(["serve"])


def _node_name(tensor_name: str) -> str:
    return tensor_name.lstrip("^").partition(":")[0]


def _behind_outputs(meta_graph: Any, signature: Any) -> Any:
    outputs = [_node_name(info.name) for info in signature.outputs.values()]
    return tf.compat.v1.graph_util.extract_sub_graph(meta_graph.graph_def, outputs)


def _batch_size(meta_graph: Any, signature: Any) -> int:
    """The size of the one batch that the graph makes of its text inputs, or 0 if it is not such a graph."""
    is_text = [info.dtype == tf.string.as_datatype_enum for info in signature.inputs.values()]
    if not is_text or not all(is_text) or not all(info.name for info in signature.outputs.values()):
        return 0
    nodes = {node.name: node for node in _behind_outputs(meta_graph, signature).node}
    ops = {node.op for node in nodes.values()}
    # A table would need an initializer, which is left behind.
    if "DatasetToSingleElement" not in ops or any("Table" in op or op.startswith("TPU") for op in ops):
        return 0
    sizes = [nodes[_node_name(node.input[1])] for node in nodes.values() if node.op in _BATCH_OPS]
    if len(sizes) != 1 or sizes[0].op != "Const":
        return 0
    return int(tf.make_ndarray(sizes[0].attr["value"].tensor))
