"""Every attention spec in both graphs, against the NumPy pass, which other tests hold to transformers.

These have what no tiny checkpoint has: padded heads, lopsided windows, and inputs of several blocks.
"""

import dataclasses
import functools
import json

import numpy as np
import pytest
import tensorflow as tf

import t5_export
from t5_export import sources
from t5_export.exporters.onnx import saving as onnx_saving
from t5_export.exporters.saved_model.native import saving as saved_model_saving
from t5_export.exporters.saved_model.native.transformer import Transformer
from t5_export.exporters.saved_model.native.weights import Variables
from t5_export.models import fusion
from t5_export.models.base import LazyTensor
from t5_export.models.decoding import Decoding
from t5_export.reference.transformer import NumpyTransformer, log_softmax
from t5_export.runtime import backends
from t5_export.runtime.api.calls import Placement
from t5_export.runtime.backends.onnxruntime.sessions import open_sessions
from t5_export.runtime.description import Description
from t5_export.runtime.description.architecture import AttentionSpec, Buckets, Role, Rotary, StackSpec
from t5_export.sources.request import SourceRequest
from tests.builders import huggingface
from tests.columns import to_rows, without_padding

INPUTS = ["Hello world; we export a small model. " * count for count in (14, 0, 1, 6)]
TARGETS = [huggingface.PROMPTS[index] for index in (0, 1, 2, 1)]


def _layers(first, *changes):
    return first, *(dataclasses.replace(first, **change) for change in changes)


_FULL = {"window": None, "rotary": Rotary(500.0, factor=4.0)}
_GROUPED = AttentionSpec(4, 2, 6, rotary=Rotary(100.0), window=(3, 5), cap=2.0)
_MERGED = AttentionSpec(3, 1, 10, rotary=Rotary(), window=(4, 0), cap=3.0, head_norms=True, merged=True)
_GLOBAL = AttentionSpec(2, 2, 5, Buckets(8, 20), window=(6, 6), global_block=7)
SPECS = {
    "rotary": {
        "encoder": StackSpec(24, 40, _layers(_GROUPED, _FULL | {"head_norms": True}), embedding_scale=2.0),
        "decoder": StackSpec(16, 20, _layers(_MERGED, _FULL, {"merged": False}), embedding_scale=3.0),
        "source_vocab_size": 300,
        "output_norms": True,
        "logit_cap": 4.0,
        "own_vector_id": 1,
    },
    "global": {
        "encoder": StackSpec(16, 24, _layers(_GLOBAL, {})),
        "decoder": StackSpec(16, 24, _layers(AttentionSpec(4, 2, 8, Buckets()), {"window": (2, 0)})),
    },
}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    plain = sources.read(SourceRequest(str(huggingface.tiny_t5(tmp_path_factory.mktemp("t5")))))
    plain = plain.with_decoding(Decoding(beam_size=3, min_decode_length=10, max_decode_length=10))

    def model_of(name):
        architecture = dataclasses.replace(plain.architecture, gated=True, logit_scale=0.3, **SPECS[name])
        random, tensors = np.random.default_rng(0), {}
        for tensor, spec in architecture.tensors().items():
            values = random.normal(size=spec.shape).astype(np.float32)
            if spec.role is Role.NORM:
                values = 1 + values / 4
            elif spec.role is Role.MATRIX:
                values /= len(values) ** 0.5
            tensors[tensor] = LazyTensor(tensor, spec.shape, values.copy)
        return dataclasses.replace(plain, architecture=architecture, tensors=tensors)

    return model_of


@pytest.fixture(scope="module")
def onnx_of(model_of, tmp_path_factory):
    @functools.cache
    def onnx_of(name, bits=None):
        """Balanced for `bits`, and never rounded."""
        model, directory = model_of(name), str(tmp_path_factory.mktemp(name))
        onnx_saving.save(model, directory, bits, fusion.fused_tensors(model.architecture) if bits else ())
        return directory

    return onnx_of


def network_of(model):
    return NumpyTransformer(model.architecture, lambda name: model.tensors[name].read())


def assert_scores_as_numpy(export, model):
    network = network_of(model)
    rows = list(map(without_padding, to_rows(export.run("score", {"inputs": INPUTS, "targets": TARGETS}))))
    assert len(rows[0]["input_ids"]) > 256 and len(rows[1]["input_ids"]) == 1
    for row in rows:
        memory, target = network.project_memory(network.encode([row["input_ids"]])), row["target_ids"]
        log_probs = log_softmax(network.logits(network.decode([[0, *target[:-1]]], memory)[0]))
        np.testing.assert_allclose(row["token_log_probs"], log_probs[range(len(target)), target], atol=5e-5)


@pytest.mark.parametrize("bits", [None, 8], ids=["plain", "balanced"])
@pytest.mark.parametrize("name", SPECS)
def test_the_onnx_graphs_compute_each_spec(name, bits, model_of, onnx_of):
    assert_scores_as_numpy(t5_export.load(onnx_of(name, bits), backend="onnxruntime"), model_of(name))


@pytest.mark.parametrize("name", SPECS)
def test_the_saved_model_computes_each_spec(name, model_of, onnx_of, tmp_path):
    saved_model_saving.save(model_of(name), str(tmp_path), None, (), False, False)
    export, other = t5_export.load(tmp_path), t5_export.load(onnx_of(name), backend="onnxruntime")
    assert_scores_as_numpy(export, model_of(name))
    assert export.predict(INPUTS) == other.predict(INPUTS)


def test_a_window_bounds_the_saved_models_cache(model_of):
    model = model_of("rotary")
    with tf.Graph().as_default():
        transformer = Transformer(model.architecture, Variables(model, None, ()), 8)
        memory = transformer.project_memory(transformer.encode(tf.constant([[5, 1]]), tf.constant([2])))
        cache, past = transformer.empty_cache(1), 0
        for new, wrong in ((3, 0), (8, 6), (1, 0), (5, 2)):
            _, cache = transformer.decode(tf.fill([1, new], 5), tf.constant(past), cache, memory)
            cache, past = transformer.without_last(cache, wrong), past + new - wrong
        with tf.compat.v1.Session() as session:
            session.run(tf.compat.v1.global_variables_initializer())
            lengths = [keys.shape[2] for keys, _ in session.run(cache)]
    assert lengths == [4 + 3, past, 4 + 3]


@pytest.mark.parametrize("name", SPECS)
def test_padding_changes_nothing_in_encoder_onnx(name, model_of, onnx_of):
    """The runtime encodes one input at a time, but other programs run the graph too."""
    lengths = np.array([150, 3, 14, 135])
    ids, mask = np.random.default_rng(0).integers(3, 200, (4, 150)), np.arange(150) < lengths[:, None]
    (session,) = open_sessions(Description.load(onnx_of(name)), ["encoder.onnx"], 1, None)
    (states,) = session.run(["states"], {"input_ids": ids, "attention_mask": mask.astype(np.int64)})
    expected = network_of(model_of(name)).encode(
        [row[real].tolist() for row, real in zip(ids, mask, strict=True)]
    )
    np.testing.assert_allclose(states, np.concatenate(expected), atol=5e-5)


def test_a_windowed_encoder_reads_16384_tokens_with_no_square_tensor(model_of, onnx_of, tmp_path):
    import onnxruntime

    policy = model_of("global").policy
    assert (policy.max_input_length, policy.defaults.truncate) == (16_384, False)
    assert model_of("rotary").policy.max_input_length == 2048
    options, ids = onnxruntime.SessionOptions(), np.full((1, 2000), 5)
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(f"{onnx_of('global')}/encoder.onnx", options)
    session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
    with open(session.end_profiling()) as profile:
        sizes = [int(event["args"].get("output_size", 0)) for event in json.load(profile)]
    assert 2000 * 16 * 4 <= max(sizes) < 2000 * 2000 // 4


def test_a_back_end_refuses_by_name_what_it_lacks_and_auto_takes_another(onnx_of, monkeypatch):
    from t5_export.runtime.backends.compiled import CompiledBackend

    monkeypatch.setattr(CompiledBackend, "features", frozenset())
    description = Description.load(onnx_of("global"))
    with pytest.raises(backends.BackendError, match=r"compiled back end lacks .*transient global tokens"):
        backends.open_backend(description, Placement(backend="compiled"))
    with pytest.raises(backends.BackendError, match=r"cuda back end lacks .*windowed attention"):
        backends.open_backend(description, Placement(device="cuda"))
    assert backends.open_backend(description, Placement()).name == "onnxruntime"


def test_int8_global_tokens_load_with_the_option_for_cpus_without_vnni(model_of, tmp_path):
    """With it, ONNX Runtime cannot load a graph that multiplies by one matrix twice."""
    onnx_saving.save(model_of("global"), str(tmp_path), 8, ())
    description = dataclasses.replace(Description.load(tmp_path), may_saturate=True)
    (session,), ids = open_sessions(description, ["encoder.onnx"], 1, None), np.arange(3, 33)[None]
    (states,) = session.run(["states"], {"input_ids": ids, "attention_mask": np.ones_like(ids)})
    (expected,) = network_of(model_of("global")).encode(ids.tolist())
    assert np.abs(states - expected).mean() < 0.05 * expected.std()
