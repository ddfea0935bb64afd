"""Exports that earlier releases wrote, under TensorFlow 2.15 and under a current one, still open whole."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import t5_export
from t5_export import main

pytestmark = pytest.mark.both_tensorflows


# By archive. Each holds the answers that its own release gave.
RECORDED = {
    "format_1_every_target": [
        *("saved_model_int8", "estimator", "elmo_float32", "elmo_float16"),
        *("onnx_int8", "onnx_int4", "onnx_from_mesh", "onnx_encoder_only"),
        *("triton_float32", "triton_int8", "triton_int4"),
    ],
    "format_2": [
        "saved_model_bart",
        "onnx_bart",
        "onnx_portable",
        "onnx_int8",
        "onnx_int4",
        "triton_float32",
    ],
    "format_3": [
        *("onnx_float32", "onnx_int8", "onnx_int4", "onnx_portable", "onnx_choices", "onnx_nllb"),
        *("triton_float32", "saved_model_nllb"),
    ],
    "format_4": [
        *("onnx_adapters", "onnx_int8", "onnx_int4", "onnx_draft", "onnx_t5gemma", "onnx_t5gemma_2"),
        *("triton_longt5", "saved_model_t5gemma"),
    ],
}


def unpacked(name, tmp_path_factory):
    directory = tmp_path_factory.mktemp(name)
    with tarfile.open(Path(__file__).parents[1] / "data" / f"{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpacked("format_1", tmp_path_factory)


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    return {name: unpacked(name, tmp_path_factory) for name in RECORDED}


@pytest.mark.parametrize("name", ["saved_model_tf_2_15", "saved_model_tf_2_22", "onnx"])
def test_a_format_1_export_is_intact_and_gives_transformers_answers(stored, name):
    expected = json.loads((stored / "expected.json").read_text())
    assert main.main(["verify", str(stored / name)]) == 0
    model = t5_export.load(stored / name)
    assert model.predict(expected["inputs"]) == expected["greedy"]
    assert model.predict(expected["inputs"], beam_size=3) == expected["beam_3"]
    np.testing.assert_allclose(
        model.score(expected["inputs"], expected["inputs"]), expected["scores"], atol=1e-3
    )


@pytest.mark.parametrize(
    ("archive", "name"), [(archive, name) for archive in RECORDED for name in RECORDED[archive]]
)
def test_every_target_and_precision_answers_as_its_release_did(archives, archive, name):
    recorded = json.loads((archives[archive] / "expected.json").read_text())
    inputs, expected = recorded["inputs"], recorded["answers"][name]
    assert main.main(["verify", str(archives[archive] / name)]) == 0
    model = t5_export.load(archives[archive] / name)
    # Another CPU can round an activation to the next level, which a tiny random model magnifies.
    is_rounded = name.startswith(("onnx_int", "triton_int"))
    found = {
        "greedy": lambda: model.predict(inputs),
        "beam_3": lambda: model.predict(inputs, beam_size=3),
        "in_french": lambda: model.predict(inputs, target_language="fr"),
        "adapted": lambda: model.predict(inputs, adapter="mine"),
        "scores": lambda: model.score(inputs, inputs),
        "embeddings": lambda: model.embed(inputs),
    }
    for kind, wanted in expected.items():
        if kind in ("scores", "embeddings"):
            tolerance = 3e-2 if is_rounded else 2e-3
            np.testing.assert_allclose(found[kind](), wanted, rtol=tolerance / 10, atol=tolerance)
        else:
            assert np.sum(np.array(found[kind]()) != wanted) <= is_rounded


@pytest.mark.parametrize("name", ["onnx_t5gemma", "onnx_t5gemma_2"])
def test_stored_graphs_take_a_cache_that_is_cut_to_its_window(archives, name):
    recorded = json.loads((archives["format_4"] / "expected.json").read_text())
    model = t5_export.load(archives["format_4"] / name, backend="onnxruntime")
    assert model.predict(recorded["inputs"], beam_size=3) == recorded["answers"][name]["beam_3"]
