"""Translators as fine-tuning leaves them are told their languages as they were in training."""

import json
import shutil

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES

import t5_export
from t5_export.runtime.api.option_strings import join_options
from tests.builders import translators
from tests.builders.huggingface import CORPUS, PROMPTS, tiny_model
from tests.builders.huggingface_forms import edit_json
from tests.columns import run
from tests.sources.huggingface.test_as_people_save import TARGETS
from tests.sources.huggingface.test_translators import checkpoint_of

TEXTS, LENGTH = list(PROMPTS[:3]), 10


def thorough(*values):
    return [pytest.param(value, marks=pytest.mark.thorough) for value in values]


def export(directory, target, **options):
    options |= {"target": target, "max_decode_length": LENGTH}
    result = t5_export.export(directory, directory.parent / "export", **options)
    assert result.report.oracle.startswith("transformers"), result.report.caveat
    return t5_export.load(result.path, threads=1)


def generated(network, tokenizer, texts=TEXTS, **settings):
    rows = [tokenizer(text, return_tensors="pt") for text in texts]
    written = [network.generate(**row, **settings, max_new_tokens=LENGTH)[0, 1:] for row in rows]
    return tokenizer.batch_decode(written, skip_special_tokens=True)


def loaded(name, tmp_path):
    directory = shutil.copytree(checkpoint_of(name), tmp_path / "model")
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    return directory, network, transformers.AutoTokenizer.from_pretrained(directory)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("added", ["no language", *thorough("before the mask", "after the mask")])
def test_an_nllb_that_transformers_4_33_saved_keeps_its_ids(added, target, tmp_path, in_process):
    """Its slow tokenizer numbered the pieces, then the languages, then the mask, and saved none of that."""
    directory, network, _ = loaded("nllb", tmp_path)
    for name in ("tokenizer.json", "added_tokens.json"):
        (directory / name).unlink(missing_ok=True)
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(directory / "sentencepiece.bpe.model"))
    codes, last, written = list(FAIRSEQ_LANGUAGE_CODES), ["<mask>"], "deu_Latn"
    if added != "no language":
        (codes if added == "before the mask" else last).append(written := "tyv_Cyrl")
    ids = {token: number for number, token in enumerate([*codes, *last], len(pieces) + 1)}
    if added == "after the mask":
        (directory / "added_tokens.json").write_text(json.dumps({written: ids[written]}))
    listed = last[1:] or codes  # add_special_tokens() replaces the list.
    (directory / "special_tokens_map.json").write_text(json.dumps({"additional_special_tokens": listed}))
    (directory / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "NllbTokenizer"}))
    network.resize_token_embeddings(max(ids.values()) + 1, mean_resizing=False)
    network.save_pretrained(directory)

    exported = export(directory, target, source_language="eng_Latn", target_language=written)
    for text, answer in zip(TEXTS, exported.predict(TEXTS), strict=True):
        row = torch.tensor([[ids["eng_Latn"], *(piece + 1 for piece in pieces.encode(text)), 2]])
        output = network.generate(row, forced_bos_token_id=ids[written], max_new_tokens=LENGTH)[0].tolist()
        assert answer == pieces.decode([token - 1 for token in output if 3 < token <= len(pieces)])
    assert exported.policy.languages.find(written, "target").token == ids[written]


def test_an_m2m_that_transformers_4_33_saved_with_an_added_token_keeps_its_languages(tmp_path, in_process):
    directory, network, tokenizer = loaded("m2m", tmp_path)
    added = len(tokenizer.encoder) + 100 + tokenizer.num_madeup_words
    (directory / "added_tokens.json").write_text(json.dumps({"zzz": added}))
    edit_json(directory / "tokenizer_config.json", remove=["added_tokens_decoder"])
    network.resize_token_embeddings(added + 1, mean_resizing=False)
    network.save_pretrained(directory)
    exported = export(directory, "onnx", source_language="en", target_language="de")
    assert exported.predict(TEXTS) == generated(
        network, tokenizer, forced_bos_token_id=tokenizer.get_lang_id("de")
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("forced", ["gsw_Latn_BE", *thorough("<swiss>", "<s>")])
def test_a_forced_first_token_beats_a_stale_tgt_lang(forced, target, tmp_path, in_process):
    directory, network, _ = loaded("nllb", tmp_path)
    tokenizer = translators.nllb_tokenizer(directory, src_lang="eng_Latn", tgt_lang="deu_Latn")
    tokenizer.add_special_tokens({"additional_special_tokens": ["gsw_Latn_BE", "<swiss>"]}, False)
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    network.generation_config.forced_bos_token_id = tokenizer.convert_tokens_to_ids(forced)
    for part in (network, tokenizer):
        part.save_pretrained(directory)
    german = generated(network, tokenizer, forced_bos_token_id=tokenizer.convert_tokens_to_ids("deu_Latn"))
    exported = export(directory, target)
    assert exported.predict(TEXTS) == generated(network, tokenizer) != german
    assert exported.predict(TEXTS, target_language="de") == german


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["mbart25", *thorough("mbart50")])
def test_an_mbart_that_was_trained_with_no_target_language(name, target, tmp_path, in_process):
    directory, network, tokenizer = loaded(name, tmp_path)
    network.generation_config.decoder_start_token_id = start = tokenizer.eos_token_id
    network.save_pretrained(directory)
    tokenizer.src_lang = "en_XX"
    told = "decoder_start_token_id" if name == "mbart25" else "forced_bos_token_id"
    plain, german = (
        generated(network, tokenizer),
        generated(network, tokenizer, **{told: tokenizer.lang_code_to_id["de_DE"]}),
    )
    exported = export(directory, target, source_language="en_XX", target_language="none")
    assert exported.predict(TEXTS) == plain != german

    options = [join_options({"target_language": code}) for code in ("none", "de", "None")]
    mixed = run(exported, "generate", {"inputs": TEXTS, "options": options})["outputs"]
    assert [outputs[0].decode() for outputs in mixed] == [plain[0], german[1], plain[2]]

    labels = [*tokenizer("Das Haus", add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    fed = torch.tensor([[start, *labels[:-1]]])
    logits = network(**tokenizer(TEXTS[0], return_tensors="pt"), decoder_input_ids=fed).logits[0].detach()
    right = logits.log_softmax(-1)[range(len(labels)), labels].sum()
    np.testing.assert_allclose(exported.score(TEXTS[:1], ["Das Haus"]), [right], atol=1e-3)


@pytest.mark.parametrize("target", TARGETS)
def test_madlad_is_told_its_target_by_a_tag(target, tmp_path, in_process):
    (directory := tmp_path / "model").mkdir()
    with open(path := directory / "spiece.model", "wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS.splitlines() * 4),
            model_writer=model,
            vocab_size=160,
            hard_vocab_limit=False,
            user_defined_symbols=["<2de>", "<2zh_Hant>", "<2translate>"],
            minloglevel=2,
        )
    tokenizer = transformers.T5TokenizerFast(str(path), extra_ids=0, pad_token="<s>", legacy=False)
    network = tiny_model(len(tokenizer), pad_token_id=1, eos_token_id=2)
    network.generation_config.suppress_tokens = list(range(6))
    for part in (network, tokenizer):
        part.save_pretrained(directory)
    exported, tagged = export(directory, target), [f"<2de> {text}" for text in TEXTS]
    german = generated(network, tokenizer, tagged)
    assert exported.predict(TEXTS, target_language="German") == exported.predict(tagged) == german
    assert exported.predict(TEXTS) == generated(network, tokenizer) != german
    with pytest.raises(ValueError, match=r"the model writes de \(German\), zh_Hant \(Chinese\)\W*$"):
        exported.predict(TEXTS, target_language="fr")
