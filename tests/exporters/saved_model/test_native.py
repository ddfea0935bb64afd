"""A native SavedModel is what a stock server expects."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import t5_export
from tests.builders.huggingface import PROMPTS
from tests.columns import run


def read_meta_graphs(path):
    from tensorflow.core.protobuf import saved_model_pb2

    return saved_model_pb2.SavedModel.FromString((Path(path) / "saved_model.pb").read_bytes()).meta_graphs


def test_it_has_one_serve_graph_whose_tensors_all_lead_with_the_batch(exports):
    (graph,) = read_meta_graphs(exports["saved_model"].path)
    assert list(graph.meta_info_def.tags) == ["serve"]
    assert set(graph.signature_def) == {"serving_default", "generate", "score", "rank", "embed"}
    tensors = [
        x for found in graph.signature_def.values() for x in (*found.inputs.values(), *found.outputs.values())
    ]
    assert {tensor.tensor_shape.dim[0].size for tensor in tensors} == {-1}


def test_both_runtimes_have_the_same_signatures(runtimes):
    assert runtimes["saved_model"].signatures == runtimes["onnx"].signatures


def test_a_stream_is_one_piece_and_obeys_its_options(runtimes, reference):
    model, [whole] = runtimes["saved_model"], reference.generate(PROMPTS[:1])[0]
    short = "".join(runtimes["onnx"].stream(PROMPTS[0], max_decode_length=2))
    assert list(model.stream(PROMPTS[0])) == [whole]
    assert list(model.stream(PROMPTS[0], max_decode_length=2)) == [short] != [whole]


@pytest.mark.skipif(sys.platform != "linux", reason="the libraries have other names there")
def test_the_cpp_loader_runs_it_after_a_move(exports, reference, tmp_path):
    moved = shutil.copytree(exports["saved_model"].path, tmp_path / "else where")
    signature = read_meta_graphs(moved)[0].signature_def["serving_default"]
    ops = [
        tensor.name.removesuffix(":0")
        for tensor in (signature.inputs["inputs"], signature.outputs["outputs"])
    ]
    command = [sys.executable, "-I", Path(__file__).with_name("c_loader.py"), moved, *ops, *PROMPTS]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == reference.generate(PROMPTS)[0]


@pytest.mark.parametrize(("signature", "output"), [("generate", "truncated"), ("score", "input_ids")])
def test_what_the_tokenizer_alone_gives_does_not_run_the_model(exports, signature, output):
    (graph,) = read_meta_graphs(exports["saved_model"].path)
    nodes = {node.name: node for node in graph.graph_def.node}

    def ops_before(output):
        waiting, seen = [graph.signature_def[signature].outputs[output].name], set()
        while waiting:
            if (name := waiting.pop().removeprefix("^").partition(":")[0]) not in seen:
                seen.add(name)
                waiting += nodes[name].input
        return {nodes[name].op for name in seen}

    assert "ReadVariableOp" in ops_before("scores") - ops_before(output)


def test_tensorflow_servings_own_classes_read_the_warm_up_requests(exports, runtimes):
    import tensorflow as tf
    from tensorflow_serving.apis import prediction_log_pb2

    answered = []
    for record in tf.data.TFRecordDataset(
        f"{exports['saved_model'].path}/assets.extra/tf_serving_warmup_requests"
    ):
        request = prediction_log_pb2.PredictionLog.FromString(record.numpy()).predict_log.request
        inputs = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
        assert run(runtimes["saved_model"], request.model_spec.signature_name, inputs)
        answered.append(request.model_spec.signature_name)
    assert sorted(answered) == sorted(runtimes["saved_model"].signatures)


@pytest.mark.in_ci
def test_an_int8_export_with_a_key_loads_in_tensorflow_2(in_process, checkpoint, tmp_path):
    import tensorflow as tf

    result = t5_export.export(checkpoint, tmp_path, quantize="int8", instance_key=True, max_decode_length=8)
    imported = tf.saved_model.load(result.path)
    outputs = imported.signatures["serving_default"](
        inputs=tf.constant(PROMPTS[:2]), key=tf.constant(["a", "b"])
    )
    assert outputs["key"].numpy().tolist() == [b"a", b"b"]
    assert [text.decode() for text in outputs["outputs"].numpy()] == t5_export.load(result.path).predict(
        PROMPTS[:2]
    )
