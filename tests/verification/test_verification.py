"""Verification refuses an export that was written wrongly, and nothing is published."""

import dataclasses
import os

import numpy as np
import pytest

import t5_export
from t5_export import sources
from t5_export.pipeline import exporting
from t5_export.sources.request import SourceRequest
from t5_export.verification import comparison
from t5_export.verification.oracles import transformers_oracle
from t5_export.verification.oracles.question import Answer
from tests.builders import huggingface


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return huggingface.tiny_t5(tmp_path_factory.mktemp("untied"), **huggingface.GATED_UNTIED)


def zeroed_head(model, _):
    head = model.tensors["lm_head"]
    zeroed = dataclasses.replace(head, load=lambda: np.zeros(head.shape))
    return dataclasses.replace(model, tensors={**model.tensors, "lm_head": zeroed})


def wrong_logit_scale(model, _):
    return dataclasses.replace(
        model, architecture=dataclasses.replace(model.architecture, logit_scale=32**-0.5)
    )


def swapped_tensors(model, _):
    k, v = "decoder.1.cross_attention.k", "decoder.1.cross_attention.v"
    return dataclasses.replace(model, tensors={**model.tensors, k: model.tensors[v], v: model.tensors[k]})


def another_vocabulary(model, directory):
    (directory / "other.model").write_bytes(huggingface.sentencepiece_model(150))
    other = sources.read(SourceRequest(model.source.location, vocabulary=str(directory / "other.model")))
    return dataclasses.replace(model, vocabulary=other.vocabulary)


def damage_writers(monkeypatch, damage, directory):
    write = exporting._write

    def write_damaged(writer, staged):
        return write(dataclasses.replace(writer, model=damage(writer.model, directory)), staged)

    monkeypatch.setattr(exporting, "_write", write_damaged)


DAMAGES = [
    (zeroed_head, "FAIL  greedy text"),
    (wrong_logit_scale, r"FAIL  log-probabilities.*\n  ok    greedy text"),
    (swapped_tensors, "FAIL  log-probabilities"),
    (another_vocabulary, "FAIL  token ids"),
]


@pytest.mark.parametrize(("damage", "finding"), DAMAGES)
@pytest.mark.parametrize(
    ("target", "oracle"),
    [
        ("onnx", "transformers"),
        ("onnx", "a NumPy"),
        pytest.param("saved_model", "transformers", marks=pytest.mark.thorough),
    ],
)
def test_a_damaged_export_is_refused(
    in_process, monkeypatch, untied, tmp_path, damage, finding, target, oracle
):
    monkeypatch.setattr(transformers_oracle, "is_usable", lambda model: oracle == "transformers")
    damage_writers(monkeypatch, damage, tmp_path)
    with pytest.raises(t5_export.CheckFailed, match=finding) as refusal:
        t5_export.export(untied, tmp_path / "out", target=target)
    assert f"against {oracle}" in str(refusal.value)
    assert os.listdir(tmp_path / "out") == []


def test_a_damaged_saved_model_is_refused(in_process, monkeypatch, untied, tmp_path):
    damage_writers(monkeypatch, wrong_logit_scale, tmp_path)
    with pytest.raises(t5_export.CheckFailed, match="FAIL  log-probabilities"):
        t5_export.export(untied, tmp_path / "out", max_decode_length=20)
    assert os.listdir(tmp_path / "out") == []


@pytest.mark.parametrize(
    "config",
    [{}, huggingface.GATED_UNTIED, {"feed_forward_proj": "gelu"}, {"feed_forward_proj": "gated-silu"}],
    ids=str,
)
def test_the_numpy_oracle_agrees_with_transformers(tmp_path, config):
    from t5_export.verification import prompts
    from t5_export.verification.oracles import numpy_oracle
    from t5_export.verification.oracles.question import OraclePrompt, Question

    model = sources.read(SourceRequest(str(huggingface.tiny_t5(tmp_path, **config))))
    question = Question(tuple(OraclePrompt(*pair) for pair in prompts.PAIRS), greedy_length=8)
    ours, theirs = numpy_oracle.answer(model, question), transformers_oracle.answer(model, question)
    assert "cannot see a misread" in ours.caveat and theirs.oracle.startswith("transformers")
    for found, expected in zip(ours.rows, theirs.rows, strict=True):
        assert (found.input_ids, found.greedy_text) == (expected.input_ids, expected.greedy_text)
        np.testing.assert_allclose(found.target_log_probs, expected.target_log_probs, atol=1e-4)
        np.testing.assert_allclose(found.embedding, expected.embedding, atol=1e-4)


def test_texts_may_part_only_where_the_oracle_is_tied(checkpoint):
    from t5_export.runtime.text.tokenizer import Tokenizer

    tokenizer = Tokenizer(sources.read(SourceRequest(str(checkpoint))).vocabulary)
    ids, _ = tokenizer.encode("Hello world every day", 99)
    parted = tokenizer.decode(ids[:2]) + "X"

    def answer(tied_step):
        return Answer(
            [], greedy_ids=ids, greedy_margins=[1e-5 if step == tied_step else 1 for step in range(len(ids))]
        )

    assert comparison._parts_at_a_tie(parted, answer(2), tokenizer)
    assert not comparison._parts_at_a_tie(parted, answer(4), tokenizer)
    assert not comparison._parts_at_a_tie(parted, answer(None), tokenizer)


def test_the_users_own_inputs_are_verified_too(in_process, checkpoint, exports, tmp_path):
    (tmp_path / "mine.txt").write_bytes(b"\xef\xbb\xbfone\r\n\r\ntwo\r\n")
    result = t5_export.export(
        checkpoint, tmp_path / "out", target="onnx", verify_inputs=tmp_path / "mine.txt"
    )
    assert exports["onnx"].report.checks[0].detail == "7 of 7 agree"
    assert result.report.checks[0].detail == "9 of 9 agree"
