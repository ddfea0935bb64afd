"""A checkpoint's generation settings are applied or stop the export, and the oracle notices a lost one."""

import collections
import dataclasses
import re
import shutil

import numpy as np
import pytest
import transformers

import t5_export
from t5_export import sources
from t5_export.errors import CheckFailed, InputError
from t5_export.sources.huggingface import generation
from t5_export.sources.request import SourceRequest
from t5_export.verification.oracles import transformers_oracle
from tests.builders.huggingface import PROMPTS
from tests.builders.huggingface_forms import edit_json
from tests.sources.huggingface.original import Original

TARGETS = [
    "onnx",
    pytest.param("saved_model", marks=pytest.mark.thorough),
    pytest.param("triton", marks=pytest.mark.thorough),
]


@pytest.fixture
def directory(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


@pytest.fixture(scope="module")
def rules(checkpoint):
    """Each is aimed at what the model would write without it."""
    written = Original(checkpoint).generate(forced_bos_token_id=9, max_new_tokens=12).sequences.tolist()
    longest = max(written, key=np.count_nonzero)
    common = [token for token, _ in collections.Counter(sum(written, [])).most_common() if token > 9]
    rules = {
        "forced_bos_token_id": 9,
        "forced_eos_token_id": 1,
        "bad_words_ids": [[common[0]], longest[3:5], [1]],
        "suppress_tokens": [common[1], 10**6],
        "begin_suppress_tokens": [row[2] for row in written[:3]],
        "max_length": 13,
    }
    written = Original(checkpoint).generate(**rules).sequences.tolist()
    early = {token for row in written for token in row[:5]}
    return rules | {
        "eos_token_id": [1, next(token for row in written for token in row if token not in early)]
    }


def read(directory, *ignored):
    return sources.read(SourceRequest(str(directory), ignored_settings=ignored))


def export(directory, target="onnx", oracle="transformers", **options):
    result = t5_export.export(directory, directory.parent / "export", target=target, **options)
    assert oracle in result.report.oracle, result.report.caveat
    return t5_export.load(result.path, threads=1)


@pytest.mark.parametrize("target", TARGETS)
def test_forced_and_banned_tokens_and_several_ends_are_inherited(
    checkpoint, directory, rules, target, in_process
):
    edit_json(directory / "generation_config.json", renormalize_logits=True, **rules)
    original, exported = Original(directory), export(directory, target)
    assert exported.predict(PROMPTS) == original.texts() != Original(checkpoint).texts(max_length=13)
    found = exported.run("generate", {"inputs": PROMPTS, "options": ["beam_size=3"] * len(PROMPTS)})
    assert [text.decode() for text in found["outputs"][:, 0]] == original.texts(num_beams=3)
    np.testing.assert_allclose(
        found["scores"][:, 0], original.generate(num_beams=3).sequences_scores, atol=1e-4
    )


def test_the_numpy_oracle_follows_the_same_rules(directory, rules, in_process, monkeypatch):
    edit_json(directory / "generation_config.json", **rules)
    monkeypatch.setattr(transformers_oracle, "is_usable", lambda model: False)
    assert export(directory, oracle="NumPy").predict(PROMPTS) == Original(directory).texts()


@pytest.mark.parametrize("target", TARGETS)
def test_beams_in_config_json_overrule_a_generation_config_that_was_made_from_it(
    directory, target, in_process
):
    edit_json(directory / "config.json", num_beams=4, no_repeat_ngram_size=2, max_length=12)
    assert export(directory, target).predict(PROMPTS) == Original(directory).texts()


def test_a_generation_config_of_its_own_overrules_config_json(directory):
    edit_json(directory / "config.json", num_beams=4)
    edit_json(directory / "generation_config.json", remove=["_from_model_config"], num_return_sequences=1)
    assert Original(directory).texts(max_length=9) == Original(directory).texts(max_length=9, num_beams=1)
    model = read(directory)
    assert model.policy.defaults.beam_size == 1
    assert "config.json sets num_beams, but" in model.source.notes[0]


@pytest.mark.parametrize(
    "setting",
    [
        {"num_beams": 3},
        {"max_length": 4},
        {"min_length": 15},
        {"forced_bos_token_id": 9},
        {"do_sample": True},
    ],
    ids=str,
)
def test_a_setting_that_the_reader_drops_fails_verification(directory, setting, in_process, monkeypatch):
    model = read(directory)
    stale = generation.GenerationConfig(model.decoding, model.vocabulary.special)
    monkeypatch.setattr(generation, "read", lambda *arguments: stale)
    edit_json(directory / "generation_config.json", **setting)
    with pytest.raises(CheckFailed, match="FAIL  (.* text|.* settings)"):
        export(directory)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0},
        {"encoder_repetition_penalty": 1.5},
        {"do_sample": True, "eta_cutoff": 0.1},
        {"do_sample": True, "num_beams": 2},
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_applied_stops_the_export_until_it_is_overruled(directory, settings):
    edit_json(directory / "generation_config.json", **settings)
    with pytest.raises(InputError, match="pass --ignore_setting=") as refusal:
        read(directory)
    advised = re.findall(r"=(\w+)", str(refusal.value).split("pass ")[1].split(". ")[0])
    assert read(directory, *advised).policy.defaults.beam_size == settings.get("num_beams", 1)
    with pytest.raises(InputError, match="has no setting num_beam that"):
        read(directory, *advised, "num_beam")


def test_what_the_user_chooses_or_overrules_is_no_difference(checkpoint, directory, in_process):
    overruled = {"no_repeat_ngram_size": 1, "encoder_repetition_penalty": 3.0}
    edit_json(directory / "generation_config.json", num_beams=4, min_length=9, **overruled)
    exported = export(directory, beam_size=2, max_decode_length=6, ignore_setting=list(overruled))
    assert exported.predict(PROMPTS) == Original(checkpoint).texts(
        num_beams=2, min_length=9, max_new_tokens=6
    )


def test_sampling_is_inherited_with_its_settings(directory, in_process):
    edit_json(directory / "generation_config.json", temperature=0.7, typical_p=0.9, min_p=0.1, max_length=9)
    assert read(directory).policy.defaults.temperature == 0
    edit_json(directory / "generation_config.json", do_sample=True)
    exported = export(directory)
    found = exported.policy.defaults
    assert (found.temperature, found.top_k, found.top_p, found.min_p, found.typical_p) == (
        0.7,
        50,
        1,
        0.1,
        0.9,
    )
    assert len(set(exported.predict([PROMPTS[0]] * 20))) > 1
    assert exported.predict(PROMPTS, do_sample=False) == Original(directory).texts(do_sample=False)


@pytest.mark.parametrize("was_saved_as_a_dict", [False, True])
def test_a_sequence_bias_is_inherited(checkpoint, directory, rules, was_saved_as_a_dict, in_process):
    (common,), pair, _ = rules["bad_words_ids"]
    bias = {(common,): -4.0, tuple(pair): -9.0, (pair[0], 17): 9.0}
    original = Original(directory)
    written = bias if was_saved_as_a_dict else [[list(ids), value] for ids, value in bias.items()]
    original.network.generation_config.update(sequence_bias=written, max_length=13, num_beams=2)
    original.network.save_pretrained(directory)
    unbiased = Original(checkpoint).texts(max_length=13, num_beams=2)
    assert export(directory).predict(PROMPTS) == original.texts() != unbiased


def test_every_setting_that_transformers_has_is_known_and_any_other_is_reported_or_stops_the_export(
    directory,
):
    for name, config in (
        ("config.json", transformers.AutoConfig),
        ("generation_config.json", transformers.GenerationConfig),
    ):
        every = config.from_pretrained(directory).to_dict()
        edit_json(directory / name, **{key: value for key, value in every.items() if key != "_commit_hash"})
    assert read(directory).source.notes == ()
    unset = {key for key, value in every.items() if value is None} - {"max_new_tokens", "min_new_tokens"}
    edit_json(directory / "generation_config.json", **dict.fromkeys(unset, []))
    assert read(directory).source.notes == ()
    edit_json(directory / "config.json", rope_theta=1e4)
    assert "sets rope_theta, which transformers does not read" in read(directory).source.notes[0]
    edit_json(directory / "config.json", transformers_version="6.0.0", auto_map={"AutoModel": "mine.Model"})
    with pytest.raises(InputError, match="never run.*\n.*--ignore_setting=auto_map"):
        read(directory)
    with pytest.raises(InputError, match="--ignore_setting=rope_theta"):
        read(directory, "auto_map")


@pytest.mark.parametrize(
    "changes", [{"forced_bos_token_id": 10**6}, {"eos_token_id": "1"}, {"bad_words_ids": [[1.5]]}], ids=str
)
def test_an_id_that_the_model_lacks_is_refused(directory, changes):
    edit_json(directory / "generation_config.json", **changes)
    with pytest.raises(InputError, match=f"{next(iter(changes))} must be made of ids from 0"):
        read(directory)


def test_a_prefix_that_leaves_no_room_for_the_input_is_refused(checkpoint):
    model, prefix = read(checkpoint), "translate English to German: "
    taken = len(Original(checkpoint).tokenizer(prefix.strip()).input_ids)
    filled = t5_export.Decoding(prefix=prefix, max_input_length=taken)
    with pytest.raises(InputError, match=f"take {taken} tokens .* never see its input"):
        model.with_decoding(filled)
    assert (
        model.with_decoding(dataclasses.replace(filled, max_input_length=taken + 1)).policy.prefix == prefix
    )
