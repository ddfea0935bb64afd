"""Greedy decoding from a shortlist, against the whole output projection."""

import json
from pathlib import Path

import numpy as np
import pytest

import t5_export
from t5_export import quantization
from t5_export.quantization import shortlists
from t5_export.runtime.onnx import shortlist
from tests.builders import huggingface
from tests.builders.huggingface import PROMPTS
from tests.fixtures.exports import Reference


def rounded(values):
    peak = np.abs(values).max(axis=-1, keepdims=True)
    return np.rint(values / peak * 127), peak


@pytest.mark.parametrize("config", [{}, huggingface.GATED_UNTIED], ids=str)
def test_a_float_export_with_a_shortlist_gives_transformers_text(tmp_path, monkeypatch, in_process, config):
    monkeypatch.setattr(shortlists, "_SMALLEST_VOCABULARY", 1)
    source = huggingface.tiny_t5(tmp_path / "t5", **config)
    path = t5_export.export(source, tmp_path / "out", target="onnx", max_decode_length=16).path
    assert json.loads(Path(path, "runtime.json").read_text())["shortlisted_table"]
    assert t5_export.load(path).predict(PROMPTS) == Reference(source).generate(PROMPTS)[0]


def test_a_quantized_export_with_a_shortlist_scores_its_candidates_exactly(tmp_path, monkeypatch, in_process):
    monkeypatch.setattr(shortlists, "_SMALLEST_VOCABULARY", 1)
    monkeypatch.setattr(shortlists, "_RANK_SHARE", 1)
    source = huggingface.tiny_t5(tmp_path / "t5", **huggingface.GATED_UNTIED)
    path = t5_export.export(source, tmp_path / "out", target="onnx", quantize="int8").path
    assert json.loads(Path(path, "runtime.json").read_text())["shortlisted_table"] == "lm_head"
    model = t5_export.load(path)
    assert [model.predict([text]) for text in PROMPTS] == [
        model.predict([text], beam_size=1) for text in PROMPTS
    ]


def test_the_proof_holds_where_int8_alone_picks_another_token():
    generator = np.random.default_rng(0)
    table = (generator.normal(size=64) + 0.02 * generator.normal(size=(2000, 64))).astype(np.float32)
    states = generator.normal(size=(200, 64)).astype(np.float32)
    arrays = {
        "head": table,
        shortlist.CHANNEL_FACTORS: np.ones(64, np.float32),
        shortlist.ROUNDING_ERRORS: shortlists.rounding_errors(table),
    }
    (levels, peaks), ((weights,), (scales,)) = rounded(states), quantization.quantize_in_pairs(table.T)
    estimates = levels @ weights * scales / 127
    right, proven = (states @ table.T).argmax(1), shortlist.Proven(arrays, "head")
    found = [
        proven.best(estimates[row], peaks[row, 0], states[row], (levels[row] + 128).astype(np.uint8), [])[0]
        for row in range(200)
    ]
    assert (estimates.argmax(1) != right).sum() > 20
    assert found == right.tolist()


def test_estimates_that_know_nothing_of_a_text_are_found_out():
    generator = np.random.default_rng(0)
    table = generator.integers(-127, 128, (20_000, 32), np.int8)
    estimated = shortlist.Estimated({"head.int8": table, "head.scales": np.ones(20_000, np.float32)}, "head")
    levels = generator.integers(1, 256, (40, 32)).astype(np.uint8)
    logits = (levels - np.float32(128)) @ table.T
    nothing = np.zeros(0, int)
    good = [estimated.best(row, 1.0, None, own, nothing) for row, own in zip(logits, levels, strict=True)]
    assert good == [(token, True) for token in logits.argmax(1)]
    bad = [
        estimated.best(row, 1.0, None, own, nothing) for row, own in zip(logits[::-1], levels, strict=True)
    ]
    assert sum(not is_reliable for _, is_reliable in bad) > 10


def test_a_table_without_a_low_rank_gets_no_shortlist():
    generator = np.random.default_rng(0)
    states, noise = (generator.normal(size=(rows, 128)).astype(np.float32) for rows in (200, 16_000))
    assert shortlists.low_rank(noise, states) is None
    assert (
        shortlists.low_rank(noise * np.float32(0.9) ** np.arange(128, dtype=np.float32), states) is not None
    )
