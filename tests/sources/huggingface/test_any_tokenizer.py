"""Checkpoints whose tokenizer or token tables are not their family's usual ones, held to transformers."""

import pytest
import torch
import transformers

import t5_export
from tests.builders import families, tokenizers
from tests.builders.huggingface import PROMPTS

LENGTH = 12
TEXTS = [*PROMPTS[:4], "日本 dogs."]


def network_with(kind, class_name="BartForConditionalGeneration", **config):
    def tokenizer(directory):
        tokenizers.KINDS[kind](directory)
        return transformers.AutoTokenizer.from_pretrained(directory)

    def settings(tokenizer):
        end = tokenizer.sep_token_id if tokenizer.eos_token is None else tokenizer.eos_token_id
        ends = dict.fromkeys(("eos_token_id", "forced_eos_token_id", "decoder_start_token_id"), end)
        return ends | {"pad_token_id": tokenizer.pad_token_id}

    return lambda directory: families.save(directory, class_name, tokenizer, settings, config)


def marian_with_one_table_for_two_vocabularies(directory):
    return families.marian_with_two_tables(directory, share_encoder_decoder_embeddings=True)


KINDS = {
    "two_tables": families.marian_with_two_tables,
    "no_end_token": network_with("kobart"),
    "word_pieces": network_with("bert_from_its_vocab_txt"),
    "two_vocabularies": marian_with_one_table_for_two_vocabularies,
    "bartpho": network_with("bartpho", "MBartForConditionalGeneration"),
    "mbart_with_berts": network_with("bert_from_its_vocab_txt", "MBartForConditionalGeneration"),
    "pegasus_with_gpt_2s": network_with("gpt_2", "PegasusForConditionalGeneration"),
}
QUICK = {
    ("two_tables", "onnx"),
    ("no_end_token", "onnx"),
    ("word_pieces", "onnx"),
}


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        pytest.param(kind, target, marks=() if (kind, target) in QUICK else pytest.mark.thorough)
        for kind in KINDS
        for target in ("onnx", "saved_model", "triton")
    ],
)
def test_the_export_writes_transformers_text(kind, target, tmp_path, in_process):
    KINDS[kind](directory := tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    result = t5_export.export(directory, tmp_path / "out", target=target, max_decode_length=LENGTH)
    assert result.report.oracle.startswith("transformers"), result.report.caveat
    export = t5_export.load(result.path, threads=1)
    inputs = [tokenizer(text, return_tensors="pt", return_token_type_ids=False) for text in TEXTS]
    for beams in (1, 3):
        written = [network.generate(**row, num_beams=beams, max_new_tokens=LENGTH)[0] for row in inputs]
        right = tokenizer.batch_decode(written, skip_special_tokens=True)
        assert len(set(right)) > 2, "the model is too dull to tell a wrong export from a right one"
        assert export.predict(TEXTS, beam_size=beams) == right
    if kind == "two_tables":
        assert export.run("serving_default", {"inputs": ["the dog"]})["inputs"][0] == b"the dog"


def test_token_tables_of_two_sizes(tmp_path, in_process):
    """transformers saves such a Marian, and cannot load it again."""
    directory = families.marian_with_two_tables(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    network = transformers.MarianMTModel.from_pretrained(directory)
    network.config.vocab_size, encoder = len(tokenizer), network.model.encoder
    encoder.embed_tokens = torch.nn.Embedding.from_pretrained(
        encoder.embed_tokens.weight[: len(tokenizer)].clone()
    )
    network.save_pretrained(directory)
    result = t5_export.export(
        directory, tmp_path / "out", target="onnx", max_decode_length=LENGTH, oracle="numpy"
    )
    written = network.generate(**tokenizer(TEXTS, padding=True, return_tensors="pt"), max_new_tokens=LENGTH)
    assert t5_export.load(result.path).predict(TEXTS) == tokenizer.batch_decode(
        written, skip_special_tokens=True
    )
