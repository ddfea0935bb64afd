"""A quantized export's text cannot show a misread generation config, so the settings are compared."""

import dataclasses
import json
import shutil
import tarfile

import pytest

import t5_export
from t5_export import sources
from t5_export.sources.huggingface import generation
from t5_export.sources.mesh import bindings
from t5_export.sources.request import SourceRequest
from t5_export.sources.t5x import config as t5x_config
from t5_export.verification import comparison
from t5_export.verification.oracles import gin_settings
from tests.builders import t5x_runs
from tests.fixtures import mesh

pytestmark = pytest.mark.usefixtures("in_process")

LOOSE = t5_export.QualityGate(min_top_token_agreement=0, max_divergence=9)
BEAMS = {
    "num_beams": 3,
    "length_penalty": 2.0,
    "early_stopping": "never",
    "repetition_penalty": 1.3,
    "no_repeat_ngram_size": 3,
    "encoder_no_repeat_ngram_size": 4,
    "min_length": 6,
    "max_length": 9,
}
RULES = {
    "bad_words_ids": [[20, 21], [1]],
    "suppress_tokens": [22, 10**6],
    "begin_suppress_tokens": [23],
    "sequence_bias": [[[24, 25], 1.0]],
    "renormalize_logits": True,
    "max_length": 6,
}


def with_settings(checkpoint, directory, settings):
    path = shutil.copytree(checkpoint, directory / "model") / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings | {"_from_model_config": False}))
    return path.parent


def export_misread(source, monkeypatch, part, **changes):
    def misread(*arguments, read=generation.read):
        found = read(*arguments)
        return dataclasses.replace(found, **{part: dataclasses.replace(getattr(found, part), **changes)})

    monkeypatch.setattr(generation, "read", misread)
    t5_export.export(source, source.parent / "export", target="onnx", quantize="int8", quality_gate=LOOSE)


def test_dropped_beams_and_penalties_are_refused(checkpoint, tmp_path, monkeypatch):
    source = with_settings(checkpoint, tmp_path, BEAMS)
    with pytest.raises(
        t5_export.CheckFailed, match="repetition_penalty is 1, not 1.3; beam_size is 1, not 3"
    ):
        export_misread(source, monkeypatch, "decoding", beam_size=None, repetition_penalty=None)


def test_another_forced_first_token_is_refused(checkpoint, tmp_path, monkeypatch):
    source = with_settings(checkpoint, tmp_path, {"forced_bos_token_id": 20, "max_length": 6})
    with pytest.raises(t5_export.CheckFailed, match="lacks a token that the oracle forces"):
        export_misread(source, monkeypatch, "special", forced_first=21)


def test_misread_bans_and_biases_are_refused(checkpoint, tmp_path, monkeypatch):
    source = with_settings(checkpoint, tmp_path, RULES)
    monkeypatch.setattr(generation, "_sequence_bias", lambda settings: [[[24, 25], -1.0]])
    with pytest.raises(t5_export.CheckFailed) as refusal:
        export_misread(
            source, monkeypatch, "special", banned=((20, 21),), banned_first=(23, 26), renormalizes=False
        )
    assert (
        "banned lacks (22,); banned_first should not have 26; sequence_bias lacks ((24, 25), 1.0); "
        "renormalizes is 0, not 1"
    ) in str(refusal.value)


@pytest.mark.parametrize(
    ("settings", "chosen", "ignored"),
    [
        (RULES, {}, ()),
        (RULES, {"sequence_bias": [[[7], 2]]}, ()),
        (RULES, {}, tuple(RULES)),
        (BEAMS, {}, ()),
        (BEAMS, {"beam_size": 1, "repetition_penalty": 1.0, "min_decode_length": 0}, ()),
        (BEAMS, {"top_p": 0.9}, ()),
        (BEAMS, {"beam_scoring": "mesh"}, ()),
        (BEAMS, {"max_decode_length": 3}, ()),
        (BEAMS, {"decode_length_limit": 3}, ()),
        (BEAMS, {}, tuple(BEAMS)),
        (BEAMS | {"do_sample": True}, {}, ("num_beams",)),
        (BEAMS | {"do_sample": True}, {}, ("do_sample",)),
        ({"do_sample": True, "top_k": 5}, {"beam_size": 2}, ()),
        ({"min_length": 30, "min_new_tokens": 2, "max_new_tokens": 10**6}, {}, ()),
        ({"min_length": 30, "max_length": 9}, {}, ()),
    ],
)
def test_what_the_user_overruled_is_no_difference(checkpoint, tmp_path, settings, chosen, ignored):
    from t5_export.verification.oracles.transformers_asking import TransformersAsker

    request = SourceRequest(str(with_settings(checkpoint, tmp_path, settings)), ignored_settings=ignored)
    model = sources.read(request).with_decoding(t5_export.Decoding(**chosen))
    asker = TransformersAsker(model)
    expected = asker._sampling() | asker._search_settings() | asker._token_rules()
    assert expected and comparison.settings(expected, model.policy, model.vocabulary.special).passed


def test_a_misread_mesh_setting_is_refused(copied, tmp_path, monkeypatch):
    mesh.append(directory := copied(), "Bitransformer.decode.beam_size = 2\nBitransformer.decode.alpha = 0.9")
    monkeypatch.delitem(bindings._DECODE, "alpha")
    with pytest.raises(t5_export.CheckFailed, match="length_penalty is 0.6, not 0.9"):
        t5_export.export(
            directory, tmp_path / "out", target="onnx", quantize="int8", quality_gate=LOOSE, oracle="numpy"
        )


def test_a_misread_t5x_setting_is_refused(tmp_path, monkeypatch):
    with tarfile.open(t5x_runs.ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    with open(tmp_path / "gated" / "config.gin", "a") as config:
        config.write("\nEncoderDecoderModel.decode_fn = @temperature_sample\ntemperature_sample.topk = 7\n")
    monkeypatch.setattr(
        t5x_config, "_sampling", lambda decoder, read=t5x_config._sampling: read(decoder) and {}
    )
    with pytest.raises(t5_export.CheckFailed, match="temperature is 0, not 1; top_k is 0, not 7"):
        t5_export.export(
            tmp_path / "gated",
            tmp_path / "out",
            target="onnx",
            quantize="int8",
            quality_gate=LOOSE,
            oracle="numpy",
        )


@pytest.mark.parametrize(
    ("gin", "chosen"),
    [
        ("", {}),
        ("", {"top_p": 0.9, "decode_length_limit": 3, "beam_scoring": "transformers"}),
        ("Bitransformer.decode.temperature = 0.5\nBitransformer.decode.sampling_keep_top_k = -1", {}),
        ("run.sequence_length = {'inputs': 9, 'targets': 5}\nBEAMS = 2", {}),
    ],
)
def test_what_the_user_overruled_in_a_mesh_config_is_no_difference(copied, gin, chosen):
    saved = {"beam_size": "%BEAMS", "alpha": 0.9, "max_decode_length": 7, "temperature": 1.0}
    lines = (f"Bitransformer.decode.{name} = {value}" for name, value in saved.items())
    mesh.append(directory := copied(), "\n".join(["BEAMS = 3", *lines]))
    model = mesh.read(directory, gin).with_decoding(t5_export.Decoding(**chosen))
    expected = gin_settings.expected(model)
    assert expected and comparison.settings(expected, model.policy, model.vocabulary.special).passed
