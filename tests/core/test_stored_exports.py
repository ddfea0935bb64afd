"""Exports that earlier releases wrote, under TensorFlow 2.15 and under a current one, still open whole."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import t5_export
from t5_export import main

pytestmark = pytest.mark.both_tensorflows


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format_1")
    with tarfile.open(Path(__file__).parents[1] / "data" / "format_1.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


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
