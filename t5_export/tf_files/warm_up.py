"""Writes the requests that TensorFlow Serving replays before it takes traffic."""

import os

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

_SAMPLES = {"options": "", "key": "0", "targets": "Guten Morgen."}
_SAMPLE_TEXT = "Good morning."


def _field(number: int, payload: bytes) -> bytes:
    """A length-delimited protobuf field.

    TensorFlow Serving's generated classes would pin the version of TensorFlow, all for four nested fields.
    """
    size, prefix = len(payload), bytearray([number << 3 | 2])
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*prefix, size]) + payload


def _prediction_log(signature: str, inputs: list[str]) -> bytes:
    request = _field(1, _field(3, signature.encode()))  # model_spec.signature_name
    for name in inputs:
        tensor = tf.make_tensor_proto([_SAMPLES.get(name, _SAMPLE_TEXT)], tf.string)
        request += _field(2, _field(1, name.encode()) + _field(2, tensor.SerializeToString()))
    return _field(6, _field(1, request))  # predict_log.request


def write_requests(directory: str) -> dict[str, str]:
    """Writes a request for each signature that takes lines of text. Returns every signature's summary."""
    with open(os.path.join(directory, "saved_model.pb"), "rb") as stream:
        (meta_graph,) = saved_model_pb2.SavedModel.FromString(stream.read()).meta_graphs
    names = sorted(meta_graph.signature_def, key=lambda name: (name != "serving_default", name))
    summaries = {}
    os.makedirs(os.path.join(directory, "assets.extra"), exist_ok=True)
    with tf.io.TFRecordWriter(
        os.path.join(directory, "assets.extra", "tf_serving_warmup_requests")
    ) as records:
        for name in names:
            definition = meta_graph.signature_def[name]
            if name.startswith("__"):
                continue
            summaries[name] = (
                f"{', '.join(sorted(definition.inputs))} -> {', '.join(sorted(definition.outputs))}"
            )
            if all(x.dtype == tf.string and len(x.tensor_shape.dim) == 1 for x in definition.inputs.values()):
                records.write(_prediction_log(name, sorted(definition.inputs)))
    return summaries
