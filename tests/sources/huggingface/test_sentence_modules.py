"""sentence-T5 and GTR, against sentence-transformers itself."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import t5_export
from t5_export import sources
from t5_export.errors import CheckFailed, InputError
from t5_export.sources.huggingface import sentence_modules
from t5_export.sources.request import SourceRequest
from tests.builders.huggingface import PROMPTS, tiny_t5
from tests.builders.huggingface_forms import edit_json

TARGETS = ["onnx", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("saved_model", "triton"))]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_t5(tmp_path_factory.mktemp("encoder"), head="EncoderModel")


@pytest.fixture(scope="module")
def published(encoder, tmp_path_factory):
    """In the files' form of 2022, which the published models have."""
    directory = shutil.copytree(encoder, tmp_path_factory.mktemp("published") / "model")
    kinds = ("Transformer", "Pooling", "Dense", "Normalize")
    listed = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{kind}" if i else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for i, kind in enumerate(kinds)
    ]
    identity = "torch.nn.modules.linear.Identity"
    for name, content in {
        "modules.json": listed,
        "sentence_bert_config.json": {"max_seq_length": 24, "do_lower_case": False},
        "1_Pooling/config.json": {
            "word_embedding_dimension": 32,
            "pooling_mode_cls_token": False,
            "pooling_mode_mean_tokens": True,
        },
        "2_Dense/config.json": {
            "in_features": 32,
            "out_features": 20,
            "bias": False,
            "activation_function": identity,
        },
    }.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(json.dumps(content))
    torch.manual_seed(0)
    torch.save({"linear.weight": torch.randn(20, 32)}, directory / "2_Dense" / "pytorch_model.bin")
    return directory


def assert_same_vectors(directory, export_dir, target):
    result = t5_export.export(directory, export_dir, target=target)
    assert "sentence-transformers" in result.report.oracle, result.report.caveat
    expected = SentenceTransformer(str(directory), device="cpu").encode(list(PROMPTS))
    np.testing.assert_allclose(t5_export.load(result.path).embed(PROMPTS), expected, atol=1e-4)
    return result


@pytest.mark.parametrize("target", TARGETS)
def test_sentence_t5_gives_the_models_own_vectors(published, target, tmp_path, in_process):
    assert_same_vectors(published, tmp_path, target)


@pytest.mark.parametrize("target", TARGETS)
def test_every_pooling_mode_with_two_layers_a_prompt_and_a_cut_vector(encoder, target, tmp_path, in_process):
    torch.manual_seed(0)
    pooling = modules.Pooling(32, modules.Pooling.POOLING_MODES[::-1])
    layers = [
        modules.Transformer(str(encoder), max_seq_length=30),
        pooling,
        modules.Dense(192, 16),
        modules.Dense(16, 8),
        modules.Normalize(),
    ]
    prompts = {"query": "question: ", "document": "context: "}
    SentenceTransformer(modules=layers, prompts=prompts, default_prompt_name="query", truncate_dim=5).save(
        str(tmp_path / "model"), create_model_card=False
    )
    result = assert_same_vectors(tmp_path / "model", tmp_path / "export", target)
    assert t5_export.load(result.path).embed(["a"]).shape == (1, 5)
    assert "document ('context: ')" in " ".join(result.notes)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("as_weights", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_the_dense_layer_that_was_trained_beside_an_adapter_counts(
    published, as_weights, target, tmp_path, in_process
):
    tuned = SentenceTransformer(str(published), device="cpu")
    tuned.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", target_modules=["q", "v"]))
    torch.manual_seed(0)
    for weight in (weight for weight in tuned.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    tuned.max_seq_length = 12
    tuned.save(str(adapter := tmp_path / "tuned"), create_model_card=False)
    source, options = (published, {"weights": adapter}) if as_weights else (adapter, {})
    result = t5_export.export(source, tmp_path / "export", target=target, **options)
    assert "sentence-transformers" in result.report.oracle, result.report.caveat
    np.testing.assert_allclose(
        t5_export.load(result.path).embed(PROMPTS), tuned.encode(list(PROMPTS)), atol=1e-4
    )


@pytest.mark.thorough
def test_an_adapter_that_stays_apart_keeps_its_own_dense_layer(published, tmp_path, in_process):
    tuned = SentenceTransformer(str(published), device="cpu")
    before = tuned.encode(PROMPTS[0])
    tuned.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", target_modules=["q", "v"]))
    torch.manual_seed(0)
    for weight in (weight for weight in tuned.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    tuned.save(str(adapter := tmp_path / "tuned"), create_model_card=False)
    result = t5_export.export(published, tmp_path / "export", target="onnx", adapters={"own": adapter})
    found = t5_export.load(result.path).embed([PROMPTS[0]] * 2, adapter=[None, "own"])
    np.testing.assert_allclose(found, [before, tuned.encode(PROMPTS[0])], atol=1e-4)


def test_a_module_that_the_reader_drops_fails_verification(published, tmp_path, in_process, monkeypatch):
    listed = sentence_modules._listed
    monkeypatch.setattr(sentence_modules, "_listed", lambda folder: listed(folder)[:-1])
    with pytest.raises(CheckFailed, match="embeddings"):
        t5_export.export(published, tmp_path, target="onnx")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: edit_json(path / "1_Pooling/config.json", include_prompt=False), "INSTRUCTOR"),
        (
            lambda path: edit_json(path / "2_Dense/config.json", activation_function="torch.nn.ReLU"),
            "Identity or Tanh",
        ),
        (lambda path: edit_json(path / "2_Dense/config.json", bias=True), "missing: linear.bias"),
        (lambda path: edit_json(path / "sentence_bert_config.json", do_lower_case=True), "do_lower_case"),
        (lambda path: shutil.rmtree(path / "2_Dense"), "has no 2_Dense/config.json"),
        (
            lambda path: (path / "modules.json").write_text('[{"type": "mine.LSTM", "path": ""}]'),
            "mine.LSTM, which",
        ),
        (lambda path: (path / "modules.json").write_text("{"), "not a list of modules"),
    ],
)
def test_modules_that_cannot_be_applied_are_refused(published, tmp_path, damage, message):
    damage(directory := shutil.copytree(published, tmp_path / "model"))
    with pytest.raises(InputError, match=message):
        sources.read(SourceRequest(str(directory)))
