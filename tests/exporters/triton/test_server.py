"""An exported repository in the real tritonserver."""

import concurrent.futures
import contextlib
import http.client
import json
import pathlib
import queue
import re
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest
from scipy.special import softmax

import t5_export
from t5_export.exporters.triton.exporter import TritonExporter
from tests.exporters.triton.clients import (
    GRPC,
    HTTP,
    TEXTS,
    Refusal,
    connect,
    curl,
    events,
    generate,
    get,
    streamed,
    tensors,
    texts_of,
    until,
)
from tools import load_triton, run_triton

# Far more work than any test waits for.
ENDLESS = {"min_decode_length": 20_000, "max_decode_length": 20_000, "beam_size": 8}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "triton.log"


@pytest.fixture(scope="module")
def server(triton_repository, log):
    with open(log, "wb") as stream, run_triton.running(triton_repository, log=stream) as running:
        yield running


@pytest.fixture(scope="module")
def model(triton_repository):
    return t5_export.load(triton_repository)


@pytest.mark.parametrize("protocol", [HTTP, GRPC], ids=["http", "grpc"])
def test_tritonclient_gets_predicts_answers(server, model, protocol):
    with connect(server, protocol) as client:
        plain = client.infer(
            "t5", tensors(protocol, TEXTS), outputs=[protocol.InferRequestedOutput("text_output")]
        )
        assert texts_of(plain) == [[text] for text in model.predict(TEXTS)]
        assert plain.as_numpy("scores") is None
        for options in ({"beam_size": 3, "n_best": 2}, {"temperature": 0.7, "top_p": 0.9, "seed": 2**31 - 1}):
            result = client.infer("t5", tensors(protocol, TEXTS, **options))
            expected = model.generate(TEXTS, **options)
            assert texts_of(result) == [row["outputs"] for row in expected]
            np.testing.assert_allclose(
                result.as_numpy("scores"), [row["scores"] for row in expected], atol=1e-4
            )
        with pytest.raises(Refusal, match="temperature must be a number"):
            client.infer("t5", tensors(protocol, TEXTS, temperature=float("nan")))


def test_ids_confidence_and_unknown_tokens_are_generates(server, model):
    expected = model.generate(TEXTS, beam_size=3, n_best=2)
    with connect(server, GRPC) as client:
        result = client.infer("t5", tensors(GRPC, TEXTS, beam_size=3, n_best=2))
    ids, log_probs = (
        result.as_numpy(x).reshape(len(TEXTS), 2, -1) for x in ("output_ids", "token_log_probs")
    )
    assert [[own[own >= 0].tolist() for own in row] for row in ids] == [x["output_ids"] for x in expected]
    flat = [value for row in expected for own in row["token_log_probs"] for value in own]
    np.testing.assert_allclose(log_probs[ids >= 0], flat, atol=1e-4)
    np.testing.assert_allclose(result.as_numpy("confidence"), [x["confidence"] for x in expected], atol=1e-4)
    unknown = result.as_numpy("unknown_tokens")[:, 0].tolist()
    assert unknown == [x["unknown_tokens"] for x in expected] and any(unknown)


def test_min_p_narrows_the_samples(server, model):
    def sampled(**options):
        with connect(server, GRPC) as client:
            result = client.infer("t5", tensors(GRPC, TEXTS, temperature=5.0, seed=1, **options))
        return [row[0] for row in texts_of(result)]

    assert sampled(min_p=1.0) == model.predict(TEXTS) != sampled()
    assert sampled(min_p=0.5) == model.predict(TEXTS, temperature=5, seed=1, min_p=0.5)


def test_curl_sends_one_string_and_gets_one(server, model):
    for text in TEXTS:
        assert (
            json.loads(curl(server, "t5/generate", text_input=text))["text_output"]
            == model.predict([text])[0]
        )
    options = {"beam_size": 4, "n_best": 3}
    [expected] = model.generate(TEXTS[:1], **options)
    for fields in (options, {"parameters": options | {"stream": False}}):
        reply = json.loads(curl(server, "t5/generate", text_input=TEXTS[0], **fields))
        assert (reply["text_output"], reply["input_tokens"]) == (
            expected["outputs"],
            expected["input_tokens"],
        )
    assert "unknown option 'max_tokens'" in curl(server, "t5/generate", text_input="a", max_tokens=5)


def test_a_bad_request_among_others_fails_alone(server, model):
    choices = [{"beam_size": 3, "n_best": n_best} for n_best in (1, 2, 3, 4)]
    bodies = [{"text_input": f"{TEXTS[i % 3]} {i}", **choices[i % 4]} for i in range(64)]

    replies = load_triton.send(server.http, "t5", bodies, clients=16)

    for body, (status, reply) in zip(bodies, replies, strict=True):
        if body["n_best"] == 4:
            assert (status, "n_best must not exceed beam_size" in reply["error"]) == (400, True)
        else:
            [expected] = model.generate([body["text_input"]], beam_size=3, n_best=body["n_best"])
            assert np.atleast_1d(reply["text_output"]).tolist() == expected["outputs"]


def test_curl_streams_the_same_text_in_pieces(server, model):
    for options in ({}, {"min_decode_length": 10}, {"beam_size": 2}):
        found = events(curl(server, "t5_stream/generate_stream", text_input=TEXTS[0], **options))
        assert "".join(event["text_output"] for event in found) == model.predict(TEXTS[:1], **options)[0]
        assert len(found) > 1 or "min_decode_length" not in options
    assert "beam_size must be" in curl(server, "t5_stream/generate_stream", text_input="a", beam_size=0)


def test_one_grpc_stream_carries_several_requests(server, model):
    arrivals, pieces, open_ids = queue.Queue(), {}, set(map(str, range(len(TEXTS))))
    with connect(server, GRPC) as client:
        client.start_stream(lambda result, error: arrivals.put(error or result))
        for number, text in enumerate(TEXTS):
            inputs = tensors(GRPC, [text], min_decode_length=8)
            client.async_stream_infer(
                "t5_stream", inputs, request_id=str(number), enable_empty_final_response=True
            )
        while open_ids:
            result = arrivals.get(timeout=120)
            response = result.get_response()
            if response.outputs:
                pieces.setdefault(int(response.id), []).append(texts_of(result)[0][0])
            if response.parameters["triton_final_response"].bool_param:
                open_ids.remove(response.id)
    assert ["".join(pieces[number]) for number in sorted(pieces)] == model.predict(TEXTS, min_decode_length=8)
    assert max(map(len, pieces.values())) > 1


def requests_taken(server):
    return get(server, "t5/stats")["model_stats"][0]["execution_count"]


@contextlib.contextmanager
def endless_request(server, name, protocol):
    """Enters once the model has it. Leaving cancels it, or hangs up."""
    if protocol == "http":
        with contextlib.closing(http.client.HTTPConnection(server.http, timeout=120)) as connection:
            connection.request(
                "POST", f"/v2/models/{name}/generate_stream", json.dumps({"text_input": TEXTS[0], **ENDLESS})
            )
            with connection.getresponse() as response:
                assert response.readline()
                yield
        return
    with connect(server, GRPC) as client:
        if name == "t5":
            before = requests_taken(server)
            call = client.async_infer(
                name, tensors(GRPC, TEXTS[:1] * 64, **ENDLESS), lambda result, error: None
            )
            until(lambda: requests_taken(server) > before)
            yield
            call.cancel()
        else:
            arrivals = queue.Queue()
            client.start_stream(lambda result, error: arrivals.put(error))
            client.async_stream_infer(name, tensors(GRPC, TEXTS[:1], **ENDLESS))
            assert arrivals.get(timeout=120) is None
            yield
            client.stop_stream(cancel_requests=True)


# Triton does not watch a plain HTTP request's connection, so it cannot tell a model of a hang-up there.
@pytest.mark.parametrize(("name", "protocol"), [("t5", "grpc"), ("t5_stream", "grpc"), ("t5_stream", "http")])
def test_short_requests_overtake_a_heavy_one_which_stops_when_cancelled(server, model, log, name, protocol):
    def cancellations():
        return len(re.findall(r"(request|stream) cancelled", log.read_text()))

    earlier, [expected] = cancellations(), model.predict(TEXTS[1:2])
    with endless_request(server, name, protocol):
        assert generate(server, "t5", text_input=TEXTS[1])["text_output"] == expected
        assert streamed(server, "t5_stream", text_input=TEXTS[1]) == expected
        assert cancellations() == earlier
    until(lambda: cancellations() > earlier)  # The process with the weights logs it, as it stops the work.


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_no_process_outlives_a_server_that_is_killed_at_work(triton_repository):
    with run_triton.running(triton_repository, log=subprocess.DEVNULL) as doomed:
        root = psutil.Process(doomed.process.pid)
        stubs, descendants = root.children(), root.children(recursive=True)
        with endless_request(doomed, "t5", "grpc"), endless_request(doomed, "t5_stream", "http"):
            stubs[0].suspend()  # As helpless as when Triton's code waits for the server with the GIL held.
            doomed.process.kill()
    assert len(stubs) == 2
    until(lambda: all(map(has_ended, descendants)))


def test_one_process_holds_the_weights_and_runs_the_compiled_back_end(server, log):
    assert streamed(server, "t5_stream", text_input=TEXTS[0])
    assert re.findall(r"on the (\w+) back end|loading a copy", log.read_text()) == ["compiled"]


def test_options_that_are_text_reach_the_model(server, model):
    first_word = max(model.predict(TEXTS[:1])[0].split(), key=len)
    for options in (
        {"target_prefix": "the house, a"},
        {"banned_words": [first_word, "fox"]},
        {"regex": "house|fox"},
        {"json_schema": '{"type": "integer", "minimum": 1, "maximum": 5}'},
    ):
        [expected] = model.predict(TEXTS[:1], **options)
        assert expected != model.predict(TEXTS[:1])[0]
        assert generate(server, "t5", text_input=TEXTS[0], **options)["text_output"] == expected
        assert streamed(server, "t5_stream", text_input=TEXTS[0], **options) == expected


def test_a_long_input_is_cut_only_if_the_request_asks(server):
    texts = ["a fox " * 1100]
    with connect(server, GRPC) as client:
        for signature in ("generate", "embed"):
            with pytest.raises(Refusal, match="reads at most 2048"):
                client.infer("t5", tensors(GRPC, texts, signature=[signature]))
            result = client.infer("t5", tensors(GRPC, texts, signature=[signature], truncate=True))
            assert signature == "embed" or result.as_numpy("truncated").tolist() == [[True]]


def test_a_stream_ends_with_its_counts(server, model):
    for options in ({}, {"max_decode_length": 2}):
        [expected] = model.generate(TEXTS[:1], **options)
        last = events(curl(server, "t5_stream/generate_stream", text_input=TEXTS[0], **options))[-1]
        for name in ("finished", "truncated", "input_tokens", "output_tokens", "unknown_tokens"):
            assert last[name] == expected[name]
        assert last["confidence"] == pytest.approx(expected["confidence"][0], abs=1e-4)


def test_an_id_and_transformers_names_are_accepted_and_finished_tells_a_cut_answer(server, reference):
    [expected], _ = reference.generate(TEXTS[:1], num_beams=3, max_new_tokens=5)
    fields = {
        "id": "42",
        "text_input": TEXTS[0],
        "parameters": {"num_beams": 3, "max_new_tokens": 5, "do_sample": False},
    }
    assert (
        generate(server, "t5", **fields)["text_output"] == streamed(server, "t5_stream", **fields) == expected
    )
    for text in TEXTS[:3]:
        _, found = reference.generate([text], max_new_tokens=200)
        length = found.sequences.shape[1] - 1
        for limit in (length, length - 1):
            reply = generate(server, "t5", text_input=text, max_new_tokens=max(limit, 1))
            assert reply["finished"] == (
                found.sequences[0, reply["output_tokens"]] == reference.tokenizer.eos_token_id
            )


def test_score_rank_and_embed_give_transformers_numbers(server, model, reference):
    texts, choices = TEXTS[:3], ["the house", "a fox", "Hello"]
    scores = np.stack([reference.log_probs(texts, [choice] * 3).sum(1) for choice in choices], 1)
    with connect(server, GRPC) as client:
        scored = client.infer("t5", tensors(GRPC, texts, targets=choices))
        np.testing.assert_allclose(scored.as_numpy("scores")[:, 0], scores.diagonal(), atol=1e-3)
        for given in (choices, "\t".join(choices)):
            ranked = client.infer("t5", tensors(GRPC, texts, choices=[given] * 3))
            assert texts_of(ranked) == [[choices[best]] for best in scores.argmax(1)]
            assert ranked.as_numpy("labels").astype(str).tolist() == [choices] * 3
            np.testing.assert_allclose(ranked.as_numpy("probabilities"), softmax(scores, 1), atol=1e-4)
        embedded = client.infer("t5", tensors(GRPC, texts, signature=["embed"] * 3))
        np.testing.assert_allclose(embedded.as_numpy("embeddings"), model.embed(texts), atol=1e-5)
        with pytest.raises(Refusal, match="gives .*text_output.*, not embeddings"):
            client.infer("t5", tensors(GRPC, texts), outputs=[GRPC.InferRequestedOutput("embeddings")])
    assert (
        generate(server, "t5", text_input=texts[0], choices=choices)["text_output"]
        == choices[scores[0].argmax()]
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"signature": "rank"}, "rank needs the input choices"),
        ({"signature": "summarize"}, "no signature 'summarize'"),
        ({"targets": "a", "beam_size": 2}, "leave out beam_size"),
        ({"targets": "a", "choices": "a\tb"}, "unknown option 'choices'"),
        ({"choices": ["a\tb", "c"]}, "not both"),
        ({"choices": ["a", ""]}, "none of them empty"),
        ({"choices": []}, "choices"),
        ({"parameters": {"num_beams": "2,n_best=2"}}, "beam_size must be a whole number"),
        ({"num_beams": 2, "beam_size": 3}, "another name"),
        ({"num-beams": 2}, "unknown option 'num-beams'"),
        ({"stream_size": 2}, "unknown option 'stream_size'"),
        ({"target_language": "de"}, "names no languages"),
    ],
)
def test_a_bad_request_is_told_its_cause(server, fields, cause):
    assert cause in generate(server, "t5", text_input="a", **fields)["error"]


def test_a_second_export_reaches_a_polling_server_with_no_request_lost(
    triton_repository, tiny_checkpoint, tmp_path, model, in_process
):
    repository = shutil.copytree(triton_repository, tmp_path / "models")
    first = repository / "t5" / "1"
    before = {path: path.stat().st_mtime_ns for path in first.iterdir() if path.is_file()}
    expected = {"1": model.predict(TEXTS[:1])[0], "2": model.predict(TEXTS[:1], max_decode_length=2)[0]}
    assert expected["1"] != expected["2"]
    flags = ["--model-control-mode=poll", "--repository-poll-secs=1"]
    with (
        open(tmp_path / "log", "wb") as stream,
        run_triton.running(repository, flags=flags, log=stream) as polling,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        export = pool.submit(
            t5_export.export, tiny_checkpoint, repository, target="triton", max_decode_length=2
        )

        def is_on_the_new_version():
            assert not (export.done() and export.exception())
            [(status, reply)] = load_triton.send(polling.http, "t5", [{"text_input": TEXTS[0]}], 1)
            assert (status, reply["text_output"]) == (200, expected[reply["model_version"]])
            return reply["model_version"] == "2"

        until(is_on_the_new_version)
        assert f"This is version 2, in {repository}/t5/2" in repr(export.result())
        until(lambda: "2" in get(polling, "t5_stream")["versions"])
        assert streamed(polling, "t5_stream/versions/2", text_input=TEXTS[0]) == expected["2"]
    assert "staging" not in (tmp_path / "log").read_text()
    assert {path: path.stat().st_mtime_ns for path in before} == before


def test_the_script_serves_a_renamed_model_with_two_instances(tiny_checkpoint, tmp_path, model, in_process):
    exporter = TritonExporter(model_name="qa", instance_count=2, threads=1, stream=False)
    repository = t5_export.export(
        tiny_checkpoint, tmp_path / "models", exporter=exporter, max_decode_length=12
    ).path
    command = [
        sys.executable,
        "-m",
        "tools.run_triton",
        repository,
        "--http_port=0",
        "--grpc_port=0",
        "--metrics_port=0",
    ]
    root = pathlib.Path(run_triton.__file__).parents[1]
    with subprocess.Popen(
        command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as script:
        try:
            address = next(
                found[1] for line in script.stdout if (found := re.search(r"HTTP on (\S+),", line))
            )
            [(_, reply)] = load_triton.send(address, "qa", [{"text_input": TEXTS[0]}], 1)
            assert reply["text_output"] == model.predict(TEXTS[:1])[0]
        finally:
            script.terminate()
            script.communicate(timeout=120)
    assert script.returncode == 0


def test_under_load_every_good_request_gets_its_own_answer(server, model):
    texts = [f"{TEXTS[i % 4]} {i}" for i in range(50)]
    found = load_triton.soak(server, "t5", dict(zip(texts, model.predict(texts), strict=True)), 300, 16)
    assert (found.good, found.same_as_predict, found.bad, found.refused) == (270, 270, 30, 30)
