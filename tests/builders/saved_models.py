"""SavedModels as other people's tools write them, sound and unsound."""

import os

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2


def tpu_estimator_export(directory):
    """What the real TPUEstimator writes with export_to_tpu=True: the artifact that ML Engine refuses."""
    from t5_export.mesh_tf import patches

    patches.apply()
    v1 = tf.compat.v1
    tpu = v1.estimator.tpu

    def model_fn(features, labels, mode, params):
        weights = v1.get_variable("weights", [4, 3], initializer=v1.random_normal_initializer(seed=1))
        logits = tf.matmul(features["x"], weights)
        if mode == "infer":
            return tpu.TPUEstimatorSpec(mode, predictions={"logits": logits})
        loss = tf.reduce_sum(logits**2)
        step = v1.train.GradientDescentOptimizer(0.01).minimize(loss, v1.train.get_global_step())
        return tpu.TPUEstimatorSpec(mode, loss=loss, train_op=step)

    def receiver():
        features = {"x": v1.placeholder(tf.float32, [None, 4])}
        return v1.estimator.export.ServingInputReceiver(features, features)

    estimator = tpu.TPUEstimator(
        model_fn,
        config=tpu.RunConfig(model_dir=str(directory / "training")),
        use_tpu=False,
        train_batch_size=2,
        export_to_tpu=True,
    )
    estimator.train(lambda params: tf.data.Dataset.from_tensors(({"x": tf.ones([2, 4])}, 0)), steps=1)
    return estimator.export_saved_model(str(directory / "export"), receiver).decode()


def word_scorer(directory, batch=None, through=None):
    """Text in, numbers out, with a variable and an asset. `through` is applied to the numbers."""
    directory.mkdir(parents=True)
    words = directory / "words.txt"
    words.write_text("zero\none\ntwo\n")
    module = tf.Module()
    index = tf.lookup.TextFileIndex
    module.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(words), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER), 3
    )
    module.values = tf.Variable(np.float32([0.5, 1.5, 2.5, -1]))

    @tf.function(input_signature=[tf.TensorSpec([batch], tf.string, "words")])
    def score(words):
        values = tf.gather(module.values, module.table.lookup(words))
        return {"values": through(values) if through else values}

    version = str(directory / "1")
    tf.saved_model.save(module, version, {"serving_default": score})
    words.unlink()
    return version


def edit_graph(version, edit):
    """Calls `edit` on the SavedModel proto and writes it back."""
    path = os.path.join(version, "saved_model.pb")
    with open(path, "rb") as stream:
        proto = saved_model_pb2.SavedModel.FromString(stream.read())
    edit(proto)
    with open(path, "wb") as stream:
        stream.write(proto.SerializeToString())
    return version


def edit_ops(version, op, /, **fields):
    """Sets `fields` on every node of the type `op`."""

    def edit(proto):
        graph = proto.meta_graphs[0].graph_def
        nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
        chosen = [node for node in nodes if node.op == op]
        assert chosen
        for node in chosen:
            for name, value in fields.items():
                setattr(node, name, value)

    return edit_graph(version, edit)
