"""A quantized export's text cannot show a misread generation config, so the settings are compared."""

import dataclasses
import json
import shutil

import pytest

import t5_export
from t5_export import sources
from t5_export.sources.huggingface import generation
from t5_export.sources.request import SourceRequest
from t5_export.verification import comparison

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


@pytest.mark.parametrize(
    ("settings", "chosen", "ignored"),
    [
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
    expected = asker._sampling() | asker._search_settings()
    assert expected and all(x.passed for x in comparison.settings(expected, model.policy.defaults))
