"""What only the onnxruntime back end has: providers, and ONNX Runtime's own ways."""

import dataclasses
import os

import pytest

from t5_export.runtime import machine
from t5_export.runtime.api.calls import Placement
from t5_export.runtime.backends import open_backend
from t5_export.runtime.backends.seam import BackendError
from tests.runtime.backends import models
from tests.runtime.backends.calls import packed


def test_providers_may_have_options_and_the_environment_is_left_as_it_was(monkeypatch):
    open_backend(
        models.export("t5-float32"), Placement(1, backend="onnxruntime")
    )  # Starts it with the tests' own variables.
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    before = dict(os.environ)
    backend = open_backend(
        models.export("t5-float32"), Placement(1, providers=[("CPUExecutionProvider", {})])
    )
    assert backend.name == "onnxruntime" and dict(os.environ) == before


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize(
    ("name", "message"),
    [("bart-int8", "tuned for CPUs.*\n.*without --quantize"), ("bart-float32", "could not start")],
)
def test_a_provider_that_cannot_run_the_graphs_is_an_error(name, message):
    with pytest.raises(BackendError, match=message):
        open_backend(models.export(name), Placement(1, providers=["CUDAExecutionProvider"]))


def test_an_older_encoder_refuses_an_input_whose_attention_would_fill_the_memory(monkeypatch):
    older = dataclasses.replace(models.export("gated-float32"), attends_at_once=True)
    backend = open_backend(older, Placement(1, backend="onnxruntime"))
    monkeypatch.setattr(machine, "usable_memory", lambda *_: 2**30)
    with pytest.raises(ValueError, match="3000 tokens would fill the memory"):
        backend.states(*packed([[5] * 3000]))
