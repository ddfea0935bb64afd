"""Whole exports of T5s whose tokenizer is not the usual one."""

import pytest
import sentencepiece
import transformers

import t5_export
from tests.builders.huggingface import CORPUS, PROMPTS, tiny_model
from tests.sources.huggingface.original import Original

TARGETS = ["onnx", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("saved_model", "triton"))]
pytestmark = pytest.mark.parametrize("target", TARGETS)


def slow_tokenizer(directory, **options):
    settings = {"vocab_size": 160, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "minloglevel": 2}
    with open(directory / "spiece.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS.splitlines()),
            model_writer=file,
            hard_vocab_limit=False,
            **settings | options,
        )
    return transformers.T5Tokenizer(str(directory / "spiece.model"), legacy=True)


def export(directory, tokenizer, target, **config):
    tokenizer.save_pretrained(directory)
    tiny_model(len(tokenizer), **config).save_pretrained(directory)
    result = t5_export.export(directory, directory / "export", target=target, max_decode_length=12)
    assert result.report.oracle.startswith("transformers"), result.report.caveat
    return t5_export.load(result.path)


def input_ids(exported, text):
    return exported.run("score", {"inputs": [text], "targets": ["a"]})["input_ids"][0].tolist()


def test_a_newline_that_was_added_as_a_token_is_kept(target, tmp_path, in_process):
    tokenizer = slow_tokenizer(tmp_path)
    tokenizer.add_tokens(["\n"])
    found = input_ids(export(tmp_path, tokenizer, target), "a\ndog")
    assert found == transformers.T5Tokenizer.from_pretrained(tmp_path)("a\ndog").input_ids
    assert len(tokenizer) - 1 in found


def test_an_unknown_character_falls_back_to_bytes(target, tmp_path, in_process):
    tokenizer = slow_tokenizer(tmp_path, byte_fallback=True, vocab_size=400)
    found = input_ids(export(tmp_path, tokenizer, target), "the 語")
    assert found == tokenizer("the 語").input_ids and tokenizer.unk_token_id not in found


def test_madlads_special_ids(target, tmp_path, in_process):
    tokenizer = slow_tokenizer(tmp_path, unk_id=0, pad_id=1, eos_id=2)
    exported, original = (
        export(tmp_path, tokenizer, target, pad_token_id=1, eos_token_id=2),
        Original(tmp_path),
    )
    original.assert_scores_match(exported)
    assert exported.predict(PROMPTS) == original.texts(max_new_tokens=12)
