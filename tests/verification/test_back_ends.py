"""Each back end that may run an ONNX export is checked. A CPU back end stands in for a GPU."""

import pytest

import t5_export
from t5_export.cli import verify
from t5_export.runtime import model
from t5_export.runtime.backends.compiled import CompiledBackend
from t5_export.runtime.backends.onnxruntime import OnnxRuntimeBackend

pytestmark = pytest.mark.usefixtures("in_process")


def shift_log_probabilities(monkeypatch, backend, shift):
    force = backend.force

    def shifted(self, *arguments, **options):
        found = force(self, *arguments, **options)
        return found._replace(log_probs=found.log_probs - shift)

    monkeypatch.setattr(backend, "force", shifted)


def run_verify(path, **flags):
    return verify.run(path, {flag.name: flag.default for flag in verify.FLAGS} | flags)


@pytest.mark.parametrize(
    ("backend", "name"),
    [(CompiledBackend, "log-probabilities:"), (OnnxRuntimeBackend, "log-probabilities, on")],
)
def test_a_fault_in_either_cpu_back_end_is_found(exports, checkpoint, monkeypatch, capsys, backend, name):
    shift_log_probabilities(monkeypatch, backend, 0.01)
    assert run_verify(exports["onnx"].path, model_dir=str(checkpoint)) == 1
    failures = [line for line in capsys.readouterr().out.splitlines() if "FAIL  log-prob" in line]
    assert len(failures) == 1 and name in failures[0]


@pytest.mark.parametrize(
    ("dtype", "shift", "has_checkpoint", "status"),
    [
        ("float32", 0, False, 0),
        ("float32", 0.02, False, 1),
        ("auto", 0.02, False, 1),
        ("auto", 0, True, 0),
        ("bfloat16", 0.02, False, 0),
        ("bfloat16", 0.5, False, 1),
        ("bfloat16", 0.02, True, 0),
        ("float32", 0.02, True, 1),
    ],
)
def test_on_a_gpu_float32_is_exact_and_bfloat16_faces_the_gate(
    exports, checkpoint, monkeypatch, capsys, dtype, shift, has_checkpoint, status
):
    asked, used = set(), dtype.replace("auto", "float32")

    def open_backend(description, placement):
        asked.add((placement.device, placement.dtype))
        backend = (CompiledBackend if placement.device == "cpu" else OnnxRuntimeBackend)(description, 1)
        backend.dtype = used
        return backend

    monkeypatch.setattr(model, "open_backend", open_backend)
    shift_log_probabilities(monkeypatch, OnnxRuntimeBackend, shift)
    source = str(checkpoint) if has_checkpoint else None
    assert run_verify(exports["onnx"].path, device="cuda:1", dtype=dtype, model_dir=source) == status
    assert ("cuda:1", dtype) in asked and f"running on cuda:1 in {used}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("target", "flags", "message"),
    [
        ("onnx", {"device": "cuda:99"}, "GPU|cuda"),
        ("onnx", {"dtype": "bfloat16"}, "is for a GPU"),
        ("saved_model", {"device": "cuda"}, "is for ONNX exports"),
        ("onnx", {"cache_tokens": 64}, "--cache_tokens has no effect without"),
    ],
)
def test_a_device_that_cannot_be_used_is_an_error_and_no_finding(exports, target, flags, message):
    with pytest.raises(t5_export.InputError, match=message):
        run_verify(exports[target].path, **flags)
