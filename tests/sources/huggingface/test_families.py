"""BART, Pegasus and Marian on every target, against transformers."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch

import t5_export
from t5_export import sources
from t5_export.deployment import inspection
from t5_export.errors import InputError
from t5_export.sources.request import SourceRequest
from t5_export.verification.oracles import transformers_oracle
from tests.builders.families import FAMILIES, POSITIONS
from tests.builders.huggingface import PROMPTS
from tests.builders.huggingface_forms import edit_json
from tests.exporters.saved_model.test_native import read_meta_graphs
from tests.fixtures.exports import no_workers
from tests.sources.huggingface.original import Original

LENGTH = 12
THOROUGH = pytest.mark.thorough


def matrix(quick, targets=("onnx", "saved_model")):
    pairs = ((name, target) for name in FAMILIES for target in targets)
    return [pytest.param(pair, id="-".join(pair), marks=() if quick(*pair) else THOROUGH) for pair in pairs]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return {name: build(tmp_path_factory.mktemp(name)) for name, build in FAMILIES.items()}


@pytest.fixture
def bart(checkpoints, tmp_path):
    return shutil.copytree(checkpoints["bart"], tmp_path / "bart")


@pytest.fixture(scope="module")
def export_once(checkpoints, tmp_path_factory):
    @functools.cache
    def export(name, target):
        with no_workers():
            options = {"target": target, "max_decode_length": LENGTH}
            result = t5_export.export(checkpoints[name], tmp_path_factory.mktemp(target), **options)
        assert result.report.oracle.startswith("transformers"), result.report.caveat
        return Original(checkpoints[name]), t5_export.load(result.path, threads=1), result

    return export


@pytest.fixture(params=matrix(lambda name, target: target == "onnx" or name == "bart"))
def exported(request, export_once):
    return export_once(*request.param)


def test_ids_and_log_probabilities_are_transformers(exported):
    original, export, _ = exported
    original.assert_scores_match(export)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_new_tokens": 1},
        {"max_new_tokens": 2},
        {"min_new_tokens": 6, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3},
        {"num_beams": 3},
        {
            "num_beams": 4,
            "length_penalty": 2.0,
            "early_stopping": True,
            "min_new_tokens": 5,
            "no_repeat_ngram_size": 3,
        },
    ],
    ids=str,
)
def test_text_is_transformers(exported, settings):
    original, export, _ = exported
    expected = original.texts(**{"max_new_tokens": LENGTH} | settings)
    assert "max_new_tokens" in settings or len(set(expected)) > 2, "the model is too dull to show a fault"
    assert export.predict(PROMPTS, **settings) == expected


def test_lengths_stop_at_the_table_of_positions(exported):
    original, export, _ = exported
    original.tokenizer.model_max_length = POSITIONS
    texts, longest = [PROMPTS[1] * 20], {"min_new_tokens": POSITIONS, "max_new_tokens": POSITIONS}
    with pytest.raises(ValueError, match=f"reads at most {POSITIONS}"):
        export.predict(texts)
    assert export.predict(texts, truncate=True, **longest) == original.texts(texts, **longest)
    with pytest.raises((InputError, ValueError), match=f"to {POSITIONS}"):
        export.predict(PROMPTS, max_decode_length=POSITIONS + 1)


@pytest.mark.skipif(sys.platform != "linux", reason="the libraries have other names there")
@pytest.mark.parametrize(
    "exported", matrix(lambda name, target: name == "bart", ["saved_model"]), indirect=True
)
def test_a_saved_model_suits_tensorflow_serving_and_its_loader(exported):
    original, _, result = exported
    assert inspection.inspect(SourceRequest(result.path), "tf_serving").passed
    signature = read_meta_graphs(result.path)[0].signature_def["serving_default"]
    ops = [x.name.removesuffix(":0") for x in (signature.inputs["inputs"], signature.outputs["outputs"])]
    loader = Path(__file__).parents[2] / "exporters" / "saved_model" / "c_loader.py"
    done = subprocess.run(
        [sys.executable, "-I", loader, result.path, *ops, *PROMPTS], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == original.texts(max_new_tokens=LENGTH)


@pytest.mark.parametrize("name", FAMILIES)
def test_without_torch_the_numpy_pass_verifies_a_triton_repository(
    name, checkpoints, tmp_path, in_process, monkeypatch
):
    monkeypatch.setattr(transformers_oracle, "is_usable", lambda model: False)
    result = t5_export.export(checkpoints[name], tmp_path, target="triton", max_decode_length=LENGTH)
    assert "NumPy" in result.report.oracle
    assert t5_export.load(result.path).predict(PROMPTS) == Original(checkpoints[name]).texts(
        max_new_tokens=LENGTH
    )


@pytest.mark.parametrize("name", ["bart", *(pytest.param(x, marks=THOROUGH) for x in ("pegasus", "marian"))])
@pytest.mark.parametrize(
    ("target", "bits"),
    [
        ("onnx", "int8"),
        pytest.param("onnx", "int4", marks=THOROUGH),
        pytest.param("saved_model", "int8", marks=THOROUGH),
    ],
)
def test_a_quantized_export_passes_the_gate(name, target, bits, checkpoints, tmp_path, in_process):
    # Random weights of this size have none of the slack that lets a trained model bear four bits.
    slack = {"min_top_token_agreement": 0.5, "max_divergence": 1.0} if bits == "int4" else {}
    gate = t5_export.QualityGate(**slack)
    options = {"target": target, "quantize": bits, "quality_gate": gate, "max_decode_length": LENGTH}
    result = t5_export.export(checkpoints[name], tmp_path, **options)
    assert result.report.passed and result.report.oracle.startswith("transformers")


@pytest.mark.parametrize("case", matrix(lambda name, target: target == "onnx"))
def test_an_adapter_is_merged(case, checkpoints, tmp_path, in_process):
    name, target = case
    original = Original(checkpoints[name])
    settings = {
        "target_modules": ["q_proj", "out_proj", "fc1"],
        "rank_pattern": {"model.decoder.layers.0.fc1": 2},
    }
    if name == "bart":
        original.tokenizer.add_tokens(["wonderful"])
        original.network.resize_token_embeddings(len(original.tokenizer) + 3, mean_resizing=False)
    extras = {"bart": {"bias": "all"}, "pegasus": {"use_dora": True}, "marian": {"modules_to_save": ["fc2"]}}[
        name
    ]
    adapted = peft.get_peft_model(
        original.network, peft.LoraConfig(r=4, task_type="SEQ_2_SEQ_LM", **settings, **extras)
    )
    with torch.no_grad():
        for weight in (weight for weight in adapted.eval().parameters() if weight.requires_grad):
            weight.add_(0.05 * torch.randn_like(weight))
    for part in (adapted, original.tokenizer):
        part.save_pretrained(tmp_path / "adapter")
    result = t5_export.export(
        tmp_path / "adapter", tmp_path / "export", target=target, max_decode_length=LENGTH
    )
    assert result.report.oracle.startswith("transformers"), result.report.caveat
    assert not [note for note in result.notes if "does not know" in note]
    original.assert_scores_match(t5_export.load(result.path))


def test_the_files_of_bart_large_cnn_and_distilbart(tmp_path, in_process):
    """No bias for the logits, the table under the decoder's name, no row for <mask>, a shallow decoder."""
    directory = FAMILIES["bart"](tmp_path / "bart", decoder_layers=1)
    tensors = safetensors.numpy.load_file(directory / "model.safetensors")
    del tensors["final_logits_bias"]
    table = tensors["model.decoder.embed_tokens.weight"] = tensors.pop("model.shared.weight")[:-1]
    safetensors.numpy.save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    edit_json(directory / "config.json", vocab_size=len(table), normalize_before=False, prefix=" ")
    result = t5_export.export(directory, tmp_path / "export", target="onnx", max_decode_length=LENGTH)
    assert result.report.oracle.startswith("transformers"), result.report.caveat
    export = t5_export.load(result.path)
    Original(directory).assert_scores_match(export)
    np.testing.assert_array_equal(export.embed(["a<mask>"]), export.embed(["a<unk>"]))


@pytest.mark.parametrize("name", ["max_input_length", "max_decode_length", "decode_length_limit"])
def test_a_length_past_the_table_is_refused_at_export(name, bart, tmp_path):
    with pytest.raises(InputError, match=f"{name} is {POSITIONS + 1}, .* only {POSITIONS} tokens"):
        t5_export.export(bart, tmp_path / "export", **{name: POSITIONS + 1})


def test_an_inherited_length_is_cut_to_the_table(bart):
    edit_json(bart / "generation_config.json", max_length=5000)
    model = sources.read(SourceRequest(str(bart)))
    assert model.policy.defaults.max_decode_length == model.policy.max_input_length == POSITIONS
    assert f"can write only {POSITIONS}" in model.source.notes[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "prophetnet"},
            "'prophetnet' model, which cannot be exported.\nThese can: .*Pegasus, Marian",
        ),
        ({"architectures": ["BartForSequenceClassification"]}, "head for SequenceClassification"),
        ({"decoder_attention_heads": 2}, "differ in nothing but depth"),
        ({"model_type": "pegasus"}, "left over: .*layernorm_embedding"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(bart, changes, message):
    edit_json(bart / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        sources.read(SourceRequest(str(bart)))
