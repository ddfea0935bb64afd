"""Exports of the multilingual translators, held to transformers with several language pairs in one batch."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import t5_export
from t5_export.runtime.api.option_strings import join_options
from tests.builders.huggingface import PROMPTS
from tests.builders.translators import PAIRS, TRANSLATORS
from tests.columns import run, to_rows, without_padding
from tests.fixtures.sharing import built_once
from tests.fixtures.workers import no_workers

LENGTH = 12
TEXTS = [*PROMPTS[:2], "the <pad> dog"]  # M2M-100 gives that token no position.
QUICK = {*((name, "onnx") for name in TRANSLATORS), ("nllb", "saved_model"), ("mbart25", "saved_model")}
CASES = [
    pytest.param(
        (name, target), id=f"{name}-{target}", marks=() if (name, target) in QUICK else pytest.mark.thorough
    )
    for name in TRANSLATORS
    for target in ("onnx", "saved_model", "triton")
]


def checkpoint_of(name):
    return built_once(f"translator {name}", TRANSLATORS[name])


class Translator:
    """As each model's page in transformers' documentation runs it."""

    def __init__(self, name):
        self.name, directory = name, checkpoint_of(name)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
        self.network = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
        self.rows = [(text, *pair) for text in TEXTS for pair in PAIRS[name]]

    def encode(self, text, source, target, **more):
        self.tokenizer.src_lang, self.tokenizer.tgt_lang = source, target
        return self.tokenizer(text, return_tensors="pt", **more)

    def translate(self, text, source, target, prefix="", **settings):
        language = self.tokenizer.convert_tokens_to_ids(f"__{target}__" if self.name == "m2m" else target)
        settings["decoder_start_token_id" if self.name == "mbart25" else "forced_bos_token_id"] = language
        inputs = self.encode(text, source, target)
        if prefix:
            pieces = self.tokenizer(text_target=prefix, add_special_tokens=False).input_ids
            settings["logits_processor"] = [Forcing(pieces, after=1 if self.name == "mbart25" else 2)]
        ids = self.network.generate(**inputs, **settings, max_new_tokens=LENGTH)[0]
        return self.tokenizer.decode(ids, skip_special_tokens=True)


class Forcing(transformers.LogitsProcessor):
    def __init__(self, ids, after):
        self.forced = dict(enumerate(ids, after))

    def __call__(self, written, scores):
        if (token := self.forced.get(written.shape[1])) is None:
            return scores
        return torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor(token), 0)


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    name, target = request.param
    with no_workers():
        result = t5_export.export(
            checkpoint_of(name),
            tmp_path_factory.mktemp(name) / "out",
            target=target,
            max_decode_length=LENGTH,
        )
    assert result.report.oracle.startswith("transformers"), result.report.caveat
    return t5_export.load(result.path, threads=1), Translator(name)


def generated(export, rows, **options):
    """In one batch."""
    columns = {
        "inputs": [text for text, _, _ in rows],
        "options": [
            join_options({"source_language": s, "target_language": t, **options}) for _, s, t in rows
        ],
    }
    return [outputs[0].decode() for outputs in run(export, "generate", columns)["outputs"]]


@pytest.mark.parametrize("beams", [1, 3])
def test_one_batch_mixes_languages(case, beams):
    export, original = case
    right = [original.translate(*row, num_beams=beams) for row in original.rows]
    assert len(set(right)) > len(TEXTS), "the languages must matter, or a wrong one would pass"
    assert generated(export, original.rows, beam_size=beams) == right


@pytest.mark.parametrize("beams", [1, 3])
def test_an_output_goes_on_from_its_target_prefix(case, beams):
    export, original = case
    rows, prefix = original.rows[:3], "Das,"
    right = [original.translate(*row, prefix, num_beams=beams, min_new_tokens=9) for row in rows]
    assert all(text.startswith(prefix) for text in right) and set(right) != {prefix}
    assert generated(export, rows, beam_size=beams, target_prefix=prefix, min_decode_length=9) == right


@torch.no_grad()
def test_ids_log_probabilities_and_embeddings(case):
    export, original = case
    targets = [*PROMPTS[2:4], "a cat"]
    for source, target in PAIRS[original.name]:
        options = {"source_language": source, "target_language": target}
        reply = run(export, "score", {"inputs": TEXTS, "targets": targets}, options)
        vectors = export.embed(TEXTS, source_language=source)
        for row, vector, text, written in zip(to_rows(reply), vectors, TEXTS, targets, strict=True):
            row, given = without_padding(row), original.encode(text, source, target, text_target=written)
            assert [row["input_ids"], row["target_ids"]] == [
                given.input_ids[0].tolist(),
                given.labels[0].tolist(),
            ]
            found = original.network(**given)
            right = found.logits.log_softmax(-1).gather(-1, given.labels[..., None]).flatten()
            np.testing.assert_allclose(row["token_log_probs"], right, atol=1e-4, rtol=0)
            np.testing.assert_allclose(vector, found.encoder_last_hidden_state[0].mean(0), atol=1e-4)


def test_a_document_is_translated_between_the_languages_that_are_named(case):
    model, _ = case
    source, target = model.policy.languages.examples()[0]
    [result] = model.translate(
        ["- {x} cat"], source_language=source, target_language=target, max_decode_length=6
    )
    assert result.startswith("- ") and result.count("{x}") == 1


def test_plain_codes_work_and_a_missing_or_unknown_language_is_refused(case):
    export, original = case
    right = original.translate(TEXTS[0], *PAIRS[original.name][0])
    assert export.predict(TEXTS[:1], source_language="EN", target_language="German") == [right]
    with pytest.raises(ValueError, match="target_language is missing"):
        export.predict(TEXTS, source_language="en")
    with pytest.raises(
        ValueError, match=r"unknown target_language \\?'germn\\?': the nearest are .*\(German\)"
    ):
        run(export, "generate", {"inputs": ["a"], "options": ["source_language=en,target_language=germn"]})


@pytest.mark.parametrize(
    ("name", "setting"), [("mbart25", "decoder_start_token_id"), ("mbart50", "forced_bos_token_id")]
)
def test_a_fine_tuned_models_own_languages_are_the_defaults(name, setting, tmp_path, in_process):
    directory, original = shutil.copytree(checkpoint_of(name), tmp_path / "model"), Translator(name)
    original.network.generation_config.update(**{setting: original.tokenizer.lang_code_to_id["ro_RO"]})
    original.network.save_pretrained(directory)
    original.tokenizer.src_lang = "de_DE"
    original.tokenizer.save_pretrained(directory)
    assert json.loads((directory / "tokenizer_config.json").read_text())["src_lang"] == "de_DE"
    result = t5_export.export(directory, tmp_path / "out", target="onnx", max_decode_length=LENGTH)
    export = t5_export.load(result.path, threads=1)
    assert export.predict(TEXTS) == [original.translate(text, "de_DE", "ro_RO") for text in TEXTS]
    in_french = [original.translate(text, "de_DE", "fr_XX") for text in TEXTS]
    assert export.predict(TEXTS, target_language="fr") == in_french
    assert repr(result).endswith(f"predict {result.path}")


def test_the_suggested_command_names_the_language_that_has_no_default(tmp_path, in_process):
    chosen = {"source_language": "fr", "max_decode_length": LENGTH}
    result = t5_export.export(checkpoint_of("nllb"), tmp_path, target="onnx", **chosen)
    assert repr(result).endswith(f"predict {result.path} --target_language=deu_Latn")


@pytest.mark.thorough
def test_a_quantized_translator_with_languages_chosen_at_export(tmp_path, in_process):
    chosen = {"source_language": "en", "target_language": "de", "max_decode_length": LENGTH}
    result = t5_export.export(checkpoint_of("nllb"), tmp_path, target="onnx", quantize="int8", **chosen)
    export, original = t5_export.load(result.path, threads=1), Translator("nllb")
    given = original.encode(TEXTS[0], "eng_Latn", "deu_Latn", text_target=TEXTS[1])
    right = -original.network(**given).loss.item() * given.labels.shape[1]
    assert export.score(TEXTS[:1], TEXTS[1:2]) == [pytest.approx(right, rel=0.02)]
