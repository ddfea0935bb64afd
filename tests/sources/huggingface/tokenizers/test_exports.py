"""Tokenizers inside whole exports, which the transformers oracle verifies."""

import pytest
import transformers

import t5_export
from t5_export.errors import InputError
from tests.builders import tokenizers
from tests.builders.huggingface import PROMPTS, tiny_model

pytestmark = pytest.mark.usefixtures("in_process")
TEXTS = ["a\ndog", "the 語", "The house , is n't"]
THOROUGH = pytest.mark.thorough


def checkpoint_of(kind, directory):
    directory.mkdir()
    tokenizers.KINDS[kind](directory)
    (directory / "config.json").write_text('{"model_type": "t5"}')
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, use_fast=kind in tokenizers.FAST)
    pad = tokenizer.pad_token_id or 0
    ids = {"pad_token_id": pad, "eos_token_id": tokenizer.eos_token_id}
    tiny_model(len(tokenizer) + 4, num_layers=1, **ids).save_pretrained(directory)
    return tokenizer


@pytest.mark.parametrize("target", ["onnx", pytest.param("saved_model", marks=THOROUGH)])
@pytest.mark.parametrize(
    "kind",
    [
        *("newline_as_an_added_token", "byte_fallback", "madlad", "codet5"),
        *(
            pytest.param(kind, marks=THOROUGH)
            for kind in ("characters", "whole_words", "pile_t5", "other_settings")
        ),
    ],
)
def test_a_t5_with_another_tokenizer(kind, target, tmp_path):
    tokenizer = checkpoint_of(kind, tmp_path / "model")
    result = t5_export.export(tmp_path / "model", tmp_path / "out", target=target, max_decode_length=12)
    assert result.report.oracle.startswith("transformers")
    if kind == "byte_fallback":
        assert "slow and fast tokenizers disagree" in result.report.caveat
    model = t5_export.load(result.path, threads=1)
    for text in TEXTS:
        found = model.run("score", {"inputs": [text], "targets": ["a"]})["input_ids"][0].tolist()
        assert found == tokenizer(text).input_ids


@pytest.mark.parametrize("target", ["onnx", pytest.param("saved_model", marks=THOROUGH)])
def test_clean_up_spaces(target, tmp_path):
    tokenizer = checkpoint_of("plain", tmp_path / "model")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "model")
    # With only these tokens to write, there is much to clean up.
    allowed = tokenizer.convert_tokens_to_ids(["▁", ".", ",", "'", "s"])
    model.generation_config.suppress_tokens = [i for i in range(model.config.vocab_size) if i not in allowed]
    model.generation_config.no_repeat_ngram_size = 2
    model.save_pretrained(tmp_path / "model")
    written = model.generate(**tokenizer(list(PROMPTS), padding=True, return_tensors="pt"), max_new_tokens=12)
    untidy, right = (
        tokenizer.batch_decode(written, skip_special_tokens=True, clean_up_tokenization_spaces=cleans)
        for cleans in (False, True)
    )
    assert untidy != right
    decoding = t5_export.Decoding(clean_up_spaces=True, max_decode_length=12)
    result = t5_export.export(tmp_path / "model", tmp_path / "out", target=target, decoding=decoding)
    exported = t5_export.load(result.path, threads=1)
    assert result.report.oracle.startswith("transformers")
    assert exported.predict(list(PROMPTS)) == right
    if target == "onnx":
        assert ["".join(exported.stream(text)) for text in PROMPTS] == right


@THOROUGH
def test_clean_up_spaces_of_a_mesh_tf_checkpoint(copied, tmp_path):
    directory, decoding = copied(), t5_export.Decoding(clean_up_spaces=True, max_decode_length=8)
    with pytest.raises(InputError, match="cannot apply Decoding.clean_up_spaces"):
        t5_export.export(directory, tmp_path / "estimator", engine="estimator", decoding=decoding)
    result = t5_export.export(directory, tmp_path / "out", decoding=decoding)
    assert t5_export.load(result.path).run("serving_default", {"inputs": ["the ."]})["inputs"][0] == b"the."
