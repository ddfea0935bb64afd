"""Exports of earlier releases, of every kind, speak the newer protocols as far as they can."""

import json

import numpy as np
import pytest

from t5_export.artifacts.serving import AnyExportLoader
from t5_export.runtime.server.settings import Settings
from tests.artifacts.test_stored_exports import unpacked


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return {name: unpacked(name, tmp_path_factory) for name in ("format_1_every_target", "format_3")}


@pytest.fixture
def serve(released, start):
    """Gives the server, and the inputs and answers that the release recorded."""

    def run(name, archive="format_1_every_target"):
        recorded, loader = json.loads((released[archive] / "expected.json").read_text()), AnyExportLoader()
        server = start(loader.load(loader.find(str(released[archive] / name)), Settings(threads=1)))
        return server, recorded["inputs"], recorded["answers"][name]

    return run


@pytest.mark.parametrize("name", ["triton_float32", "saved_model_int8", "estimator"])
def test_text_comes_whole_and_streamed(serve, name):
    server, inputs, answers = serve(name)
    _, reply = server.call("/v1/completions", {"prompt": inputs})
    assert [choice["text"] for choice in reply["choices"]] == answers["greedy"]
    events = server.events("/generate_stream", {"inputs": inputs[0]})
    assert "".join(event["token"]["text"] for event in events) == answers["greedy"][0]
    status, reply = server.call(
        "/v1/completions", {"prompt": inputs[0], "min_new_tokens": 2, "max_tokens": 2}
    )
    if name == "estimator":
        assert (status, "does not take" in reply["error"]["message"]) == (400, True)
    else:
        assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 2)


@pytest.mark.parametrize("name", ["elmo_float32", "onnx_encoder_only"])
def test_an_encoder_gives_embeddings_and_no_text(serve, name):
    server, inputs, answers = serve(name)
    _, reply = server.call("/v1/embeddings", {"input": inputs})
    np.testing.assert_allclose([row["embedding"] for row in reply["data"]], answers["embeddings"], atol=2e-3)
    status, reply = server.call("/generate", {"inputs": "a"})
    assert (status, "/v1/embeddings" in reply["error"]) == (422, True)


@pytest.mark.parametrize("name", ["onnx_float32", "onnx_choices", "onnx_nllb", "triton_float32"])
def test_an_export_of_format_3_is_served_with_its_choices_and_languages(serve, name):
    server, inputs, answers = serve(name, "format_3")
    _, reply = server.call("/v1/completions", {"prompt": inputs})
    assert [choice["text"] for choice in reply["choices"]] == answers["greedy"]
