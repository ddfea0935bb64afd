import io
import math
import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest

import t5_export
from t5_export import quantization, sources
from t5_export.exporters.onnx import saving, weights
from t5_export.exporters.onnx.graph import WeightFile
from t5_export.models import fusion
from t5_export.quantization import balancing
from t5_export.reference.transformer import NumpyTransformer
from t5_export.runtime import OnnxT5
from t5_export.sources.request import SourceRequest
from tests.builders import huggingface
from tests.builders.families import FAMILIES
from tests.builders.huggingface import PROMPTS
from tests.fixtures.exports import Reference, no_workers

# Random weights have none of a trained model's margins.
LOOSE = t5_export.QualityGate(min_top_token_agreement=0.5, max_divergence=1.0)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for its matrices to outweigh its graphs."""
    return huggingface.tiny_t5(
        tmp_path_factory.mktemp("wide"), d_model=128, d_ff=1024, **huggingface.GATED_UNTIED
    )


@pytest.fixture(scope="module")
def int8(wide, tmp_path_factory):
    with no_workers():
        return t5_export.export(
            wide, tmp_path_factory.mktemp("int8"), target="onnx", quantize="int8", max_decode_length=8
        )


@pytest.mark.parametrize(
    ("target", "quantize", "file", "share", "gap"),
    [
        ("saved_model", "int8", "variables", 0.28, 0.05),
        ("saved_model", "bfloat16", "variables", 0.52, 0.05),
        ("onnx", "int8", "weights.bin", 0.3, 0.1),
        ("onnx", "int4", "weights.bin", 0.22, 0.6),
    ],
)
def test_a_quantized_export_is_small_and_close(
    in_process, wide, tmp_path, target, quantize, file, share, gap
):
    result = t5_export.export(
        wide, tmp_path, target=target, quantize=quantize, quality_gate=LOOSE, max_decode_length=8
    )
    stored = tmp_path / "1" / file
    assert (
        sum(x.stat().st_size for x in [stored, *stored.glob("*")])
        < share * (wide / "model.safetensors").stat().st_size
    )
    assert {"top-token agreement", "divergence", "identical outputs"} <= {
        check.name for check in result.report.checks
    }
    expected = Reference(wide).log_probs(PROMPTS, PROMPTS)
    found = t5_export.load(result.path).run("score", {"inputs": PROMPTS, "targets": PROMPTS})[
        "token_log_probs"
    ]
    assert 0 < np.abs(found - expected)[expected != 0].mean() < gap
    assert any("AVX-512 BF16" in note for note in result.notes) == (quantize == "bfloat16")


@pytest.mark.parametrize("target", ["onnx", "triton"])
def test_only_a_saved_model_takes_bfloat16(in_process, wide, tmp_path, target):
    with pytest.raises(t5_export.InputError, match=f"only a SavedModel can hold bfloat16.* is {target}"):
        t5_export.export(wide, tmp_path, target=target, quantize="bfloat16")


def test_no_activation_scale_is_shared_among_rows(int8):
    model = t5_export.load(int8.path)
    # One-token inputs and targets leave attention nothing to round differently in company.
    alone = model.score([""], [""])[0]
    assert model.score(["", *PROMPTS], ["", *PROMPTS])[0] == pytest.approx(alone, abs=1e-5)


def test_the_gate_refuses_a_badly_quantized_model(in_process, monkeypatch, wide, tmp_path):
    monkeypatch.setattr(quantization, "quantize_in_pairs", lambda x: quantization.quantize(x, 2, len(x)))
    with pytest.raises(
        t5_export.CheckFailed, match="(?s)FAIL  top-token agreement.*FAIL  divergence.*QualityGate"
    ):
        t5_export.export(wide, tmp_path, target="onnx", quantize="int8", max_decode_length=8)
    assert os.listdir(tmp_path) == []


def test_the_gates_threshold_is_adjustable(in_process, wide, tmp_path):
    strict = t5_export.QualityGate(max_divergence=1e-6)
    with pytest.raises(t5_export.CheckFailed, match="of 1e-06 allowed"):
        t5_export.export(
            wide, tmp_path, target="onnx", quantize="int8", quality_gate=strict, max_decode_length=8
        )


def test_a_matrix_that_cannot_take_rounding_is_found_and_kept(in_process, tmp_path):
    tokenizer = huggingface.tiny_tokenizer(tmp_path / "model")
    model = huggingface.tiny_model(len(tokenizer) + 12)
    # Two equal channels with huge, opposite weights: nothing in float, and all of the range in int8.
    layer = model.decoder.block[1].layer[2].DenseReluDense
    layer.wi.weight.data[1] = layer.wi.weight.data[0]
    layer.wo.weight.data[:, 0] += 3000
    layer.wo.weight.data[:, 1] -= 3000
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    gate = t5_export.QualityGate(max_divergence=0.05)
    result = t5_export.export(
        tmp_path / "model", tmp_path / "out", target="onnx", quantize="int8", quality_gate=gate
    )
    assert "stay in float: decoder.1.feed_forward.wo" in result.notes[-1]


@pytest.mark.parametrize("config", [{}, huggingface.GATED_UNTIED], ids=str)
def test_balancing_changes_weights_and_not_answers(tmp_path, config):
    model = sources.read(SourceRequest(str(huggingface.tiny_t5(tmp_path, **config))))
    balanced = balancing.balance(model).model

    def logits(t5_model):
        class Undoing(NumpyTransformer):
            def look_up(self, ids, stack):
                undo = t5_model.tensors.get("embedding.unbalance")
                return super().look_up(ids, stack) * (undo.read() if undo else 1)

        t5 = Undoing(model.architecture, lambda name: t5_model.tensors[name].read())
        return t5.logits(t5.decode([[0, 9, 30]], t5.project_memory(t5.encode([[5, 17, 44, 1]])))[0])

    name = "decoder.0.feed_forward.wo"
    assert not np.allclose(balanced.tensors[name].read(), model.tensors[name].read(), rtol=0.05)
    np.testing.assert_allclose(logits(balanced), logits(model), atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_graph_of_a_balanced_model_gives_the_same_scores(tmp_path_factory, family):
    model = sources.read(SourceRequest(str(FAMILIES[family](tmp_path_factory.mktemp(family)))))

    def scores(bits):
        directory = str(tmp_path_factory.mktemp("graphs"))
        saving.save(model, directory, bits, kept_in_float=fusion.fused_tensors(model.architecture))
        return OnnxT5(directory, threads=1).score(PROMPTS, PROMPTS)

    added = balancing.balance(model).model.tensors.keys() - model.tensors.keys()
    assert ("decoder.0.feed_forward.wi.balance" in added) != model.architecture.norm_first
    np.testing.assert_allclose(scores(8), scores(None), rtol=1e-4)


def test_a_bias_makes_up_for_its_matrixs_rounding_on_a_typical_input(tmp_path):
    model, typical, *_ = balancing.balance(sources.read(SourceRequest(str(FAMILIES["bart"](tmp_path)))))
    file = WeightFile(stream := io.BytesIO())
    weights.write(model, file, 8, (), typical)

    def stored(name):
        offset, dtype, shape = file.places[name]
        return np.frombuffer(stream.getvalue(), dtype, math.prod(shape), offset).reshape(shape)

    name = "decoder.0.feed_forward.wo"
    bias = model.tensors[f"{name}.bias"].read()
    exact = typical[name] @ model.tensors[name].read() + bias
    product = typical[name] @ (stored(f"{name}.int8") * stored(f"{name}.scales") * 127)
    assert np.abs(product + stored(f"{name}.bias") - exact).max() < np.abs(product + bias - exact).max() / 100


@pytest.mark.parametrize("rows", [1, 7, 512])
def test_two_neighbouring_products_fit_in_16_bits(rows):
    matrix = np.random.default_rng(0).normal(size=(rows, 300)).astype(np.float32)
    matrix[:, :3] = [0, 1, -1]
    (levels,), (scales,) = quantization.quantize_in_pairs(matrix)
    pairs = np.pad(levels.astype(int), [(0, rows % 2), (0, 0)]).reshape(-1, 2, 300)
    assert 255 * max(pairs.clip(min=0).sum(1).max(), -pairs.clip(max=0).sum(1).min()) < 2**15
    assert (np.abs(levels * scales - matrix) <= 0.501 * scales).all()


def test_int8_gives_the_same_scores_on_a_cpu_without_vnni(int8):
    emulator = shutil.which("qemu-x86_64")
    if not emulator or platform.machine() != "x86_64":
        pytest.skip("qemu-x86_64 (Debian's qemu-user) is not installed")
    code = f"import t5_runtime; print(*t5_runtime.OnnxT5('.', threads=1).score({PROMPTS[:3]}, {PROMPTS[:3]}))"
    command = [emulator, "-cpu", "Haswell", os.path.realpath(sys.executable), "-B", "-c", code]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_CORETYPE": "Haswell"}
    printed = subprocess.run(
        command, cwd=int8.path, env=environment, capture_output=True, text=True, check=True
    ).stdout
    expected = t5_export.load(int8.path).score(PROMPTS[:3], PROMPTS[:3])
    np.testing.assert_allclose([float(word) for word in printed.split()], expected, rtol=3e-3)


def test_a_saved_model_has_no_int4(checkpoint, tmp_path):
    with pytest.raises(t5_export.InputError, match="--target=onnx"):
        t5_export.export(checkpoint, tmp_path, quantize="int4")
