"""A parameter means the same on every route, and no route cuts a text or drops a choice unasked."""

import dataclasses

import numpy as np
import pytest

import t5_export
from t5_export.artifacts.serving import AnyExportLoader
from t5_export.runtime.api.options import Options, Policy
from t5_export.runtime.server.loading import Version
from t5_export.runtime.server.settings import Settings
from tests.builders.huggingface import PROMPTS
from tests.runtime.server.harness import PREDICT, Typist, with_options

SEARCHING = Options(beam_size=4, min_decode_length=56, max_decode_length=142)
CHOICES = ["the house", "a fox"]


@pytest.mark.parametrize(
    ("given", "changes"),
    [
        ({"do_sample": False, "temperature": 1.0}, {}),
        ({"do_sample": False, "temperature": 0.8, "top_p": 0.95}, {"top_p": 0.95}),
        ({"temperature": 0, "top_k": -1}, {}),
        ({"do_sample": True}, {"temperature": 1, "beam_size": 1}),
        ({"top_k": 5, "seed": 2**40 + 3}, {"temperature": 1, "beam_size": 1, "top_k": 5, "seed": 3}),
        ({"top_p": 0}, {"temperature": 1, "beam_size": 1, "top_p": 1e-6}),
        ({"max_new_tokens": 4096}, {"max_decode_length": 1024}),
        ({"max_new_tokens": 9.0}, {"max_decode_length": 9, "min_decode_length": 9}),
        ({"target_prefix": 'Well, "a"'}, {"target_prefix": 'Well, "a"'}),
    ],
    ids=str,
)
def test_one_set_of_rules_serves_every_route(start, given, changes):
    typist = Typist()
    typist.policy = Policy(SEARCHING)
    server = start(Version(typist))
    for path, body, text_in in with_options("a", **given):
        status, reply = server.call(path, body)
        assert status == 200 and text_in(reply) == "a", (path, reply)
        assert typist.seen_options.pop() == dataclasses.replace(SEARCHING, **changes), path


@pytest.mark.parametrize("given", [{"beams": 2}, {"num_beams": 0}, {"top_p": 2}, {"seed": True}], ids=str)
def test_every_route_refuses_a_bad_parameter_by_its_name(start, given):
    server = start()
    for path, body, _ in with_options("a", **given):
        status, reply = server.call(path, body)
        assert status in (400, 422) and next(iter(given)) in str(reply["error"]), (path, reply)


def test_every_route_refuses_an_unknown_key(start):
    server = start()
    others = [("/translate", {"q": "a"}, None), ("/v1/embeddings", {"input": "a"}, None)]
    for path, body, _ in [*with_options("a"), *others]:
        status, reply = server.call(path, body | {"paramaters": {"num_beams": 2}})
        assert status in (400, 422) and "unknown parameter 'paramaters'" in str(reply["error"]), (path, reply)
    assert not server.model.futures


def test_an_option_beside_the_parameters_is_told_where_it_belongs(start):
    server, row = start(), {"inputs": "a", "max_new_tokens": 3}
    for path, body in [("/generate", row), ("/pipeline/translation", row), (PREDICT, row)]:
        status, reply = server.call(path, body)
        assert status in (400, 422) and 'put it in "parameters"' in reply["error"], (path, reply)


def test_no_route_cuts_an_input_unasked(server):
    text, is_onnx = "a fox " * 1100, server.current.gives_tokens
    reading = [
        ("/v1/embeddings", lambda given: {"input": ["a", text], **given}),
        ("/pipeline/feature-extraction", lambda given: {"inputs": text, **given}),
        ("/", lambda given: {"inputs": text, "parameters": {"candidate_labels": CHOICES, **given}}),
        (PREDICT, lambda given: {"instances": [text], "signature_name": "embed", "parameters": given}),
    ]
    for path, body in [*((x, y) for x, y, _ in with_options(text)), *((x, y({})) for x, y in reading)]:
        status, reply = server.call(path, body)
        assert status in (400, 422) and "this export reads at most" in str(reply["error"]), (path, reply)
    for path, body, _ in with_options(text, truncate=True, max_new_tokens=1)[:: 1 if is_onnx else 5]:
        assert server.raw(path, body)[0].headers["X-Truncated-Inputs"] == "1", path
    for path, body in reading[:: 1 if is_onnx else 4]:
        assert server.raw(path, body({"truncate": True}))[0].headers["X-Truncated-Inputs"] == "1", path


def test_the_input_at_fault_is_named_and_so_is_an_output_that_met_its_limit(onnx_server):
    body = {"prompt": ["a", "a fox " * 200], "n": 2}
    assert onnx_server.call("/v1/completions", body)[1]["error"]["message"].startswith(
        "the input at index 1:"
    )
    rows = [{"inputs": "a", "options": options} for options in ("", "beam_size=0")]
    status, reply = onnx_server.call("/predict", {"signature_name": "generate", "instances": rows})
    assert status == 400 and reply["error"].startswith("the input at index 1: beam_size")
    response, _ = onnx_server.raw("/generate", {"inputs": "a", "parameters": {"min_new_tokens": 16}})
    assert response.headers["X-Truncated-Outputs"] == "1"


@pytest.mark.parametrize("target", ["onnx", pytest.param("saved_model", marks=pytest.mark.thorough)])
def test_an_export_with_choices_answers_with_one_or_refuses(
    checkpoint, reference, tmp_path, in_process, start, target
):
    path = t5_export.export(checkpoint, tmp_path, target=target, choices=CHOICES).path
    server = start(AnyExportLoader().load(path, Settings(threads=1)))
    scores = np.array([reference.log_probs(PROMPTS[:1], [choice]).sum() for choice in CHOICES])
    for given in ({}, {"max_new_tokens": 1}, {"do_sample": False, "temperature": 0.8, "seed": 1}):
        for route, body, text_in in with_options(PROMPTS[0], **given):
            assert text_in(server.call(route, body)[1]) == CHOICES[scores.argmax()], (route, given)
    for given in ({"num_beams": 2}, {"temperature": 1.5}, {"stop": ["o"]}):
        for route, body, _ in with_options(PROMPTS[0], **given):
            assert next(iter(given)) in str(server.call(route, body)[1]["error"]), route
    assert server.events("/generate_stream", {"inputs": PROMPTS[0]})[-1]["generated_text"] in CHOICES
    assert "cannot translate" in server.call("/translate", {"q": "a"})[1]["error"]

    [row] = server.call(PREDICT, {"instances": PROMPTS[:1]})[1]["predictions"]
    [task] = server.call("/", {"inputs": PROMPTS[0]})[1]
    [entries] = server.call("/pipeline/text-classification", {"inputs": PROMPTS[0]})[1]
    expected = dict(zip(CHOICES, np.exp(scores - np.logaddexp(*scores)), strict=True))
    for pairs in (
        zip(row["labels"], row["probabilities"], strict=True),
        zip(task["labels"], task["scores"], strict=True),
        ((entry["label"], entry["score"]) for entry in entries),
    ):
        assert dict(pairs) == pytest.approx(expected, abs=1e-4)
