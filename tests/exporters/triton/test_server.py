"""An exported repository in the real tritonserver."""

import concurrent.futures
import json
import pathlib
import queue
import re
import shutil
import subprocess
import sys
import time
import urllib.request

import numpy as np
import pytest

import t5_export
from t5_export.exporters.triton.exporter import TritonExporter
from tests.builders import huggingface
from tools import load_triton, run_triton

if reason := run_triton.why_it_cannot_run():
    pytest.skip(reason, allow_module_level=True)

import tritonclient.grpc  # noqa: E402
import tritonclient.http  # noqa: E402
from tritonclient.utils import InferenceServerException, np_to_triton_dtype  # noqa: E402

TEXTS = [*huggingface.PROMPTS, 'Ünï "quoted"\nand 数字']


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


def tensors(protocol, texts, **options):
    columns = {"text_input": np.array([text.encode() for text in texts], object)}
    for name, value in options.items():
        columns[name] = np.full(len(texts), value, np.float32 if isinstance(value, float) else np.int32)
    inputs = []
    for name, column in columns.items():
        inputs.append(protocol.InferInput(name, [len(texts), 1], np_to_triton_dtype(column.dtype)))
        inputs[-1].set_data_from_numpy(column.reshape(-1, 1))
    return inputs


def connect(server, protocol):
    return protocol.InferenceServerClient(server.grpc if protocol is tritonclient.grpc else server.http)


def texts_of(result):
    return [[text.decode() for text in row] for row in result.as_numpy("text_output")]


def curl(server, route, **fields):
    if not shutil.which("curl"):
        pytest.skip("curl is not on PATH")
    command = ["curl", "-sS", "--noproxy", "*", f"{server.http}/v2/models/{route}", "-d", json.dumps(fields)]
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=120).stdout


def events(stream):
    return [json.loads(line.removeprefix("data: ")) for line in stream.split("\n") if line]


def get(server, route):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{server.http}/v2/models/{route}", timeout=60) as response:
        return json.load(response)


def until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


@pytest.mark.parametrize("protocol", [tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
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
        with pytest.raises(InferenceServerException, match="temperature must be a number"):
            client.infer("t5", tensors(protocol, TEXTS, temperature=float("nan")))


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


def test_requests_run_together_and_a_bad_one_fails_alone(server, model):
    # All have the same inputs, or Triton would keep them apart.
    choices = [{"beam_size": 3, "n_best": n_best} for n_best in (1, 2, 3, 4)]
    bodies = [{"text_input": f"{TEXTS[i % 3]} {i}", **choices[i % 4]} for i in range(64)]
    [before] = get(server, "t5/stats")["model_stats"]

    replies = load_triton.send(server.http, "t5", bodies, clients=16)

    for body, (status, reply) in zip(bodies, replies, strict=True):
        if body["n_best"] == 4:
            assert (status, "n_best must not exceed beam_size" in reply["error"]) == (400, True)
        else:
            [expected] = model.generate([body["text_input"]], beam_size=3, n_best=body["n_best"])
            assert np.atleast_1d(reply["text_output"]).tolist() == expected["outputs"]
    [after] = get(server, "t5/stats")["model_stats"]
    assert after["execution_count"] - before["execution_count"] < len(bodies) / 2


def test_curl_streams_the_same_text_in_pieces(server, model):
    for options in ({}, {"min_decode_length": 10}, {"beam_size": 2}):
        found = events(curl(server, "t5_stream/generate_stream", text_input=TEXTS[0], **options))
        assert "".join(event["text_output"] for event in found) == model.predict(TEXTS[:1], **options)[0]
        assert len(found) > 1 or "min_decode_length" not in options
    assert "beam_size must be" in curl(server, "t5_stream/generate_stream", text_input="a", beam_size=0)


def test_one_grpc_stream_carries_several_requests(server, model):
    arrivals, pieces, open_ids = queue.Queue(), {}, set(map(str, range(len(TEXTS))))
    with connect(server, tritonclient.grpc) as client:
        client.start_stream(lambda result, error: arrivals.put(error or result))
        for number, text in enumerate(TEXTS):
            inputs = tensors(tritonclient.grpc, [text], min_decode_length=8)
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


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_cancelled_stream_stops_decoding(server, log, protocol):
    def cancellations():
        return re.findall(r"stream cancelled after (\d+) pieces", log.read_text())

    earlier = len(cancellations())
    endless = {"min_decode_length": 20_000, "max_decode_length": 20_000, "temperature": 5.0}
    if protocol == "grpc":
        arrivals = queue.Queue()
        with connect(server, tritonclient.grpc) as client:
            client.start_stream(lambda result, error: arrivals.put(error or result))
            client.async_stream_infer("t5_stream", tensors(tritonclient.grpc, TEXTS[:1], **endless))
            assert texts_of(arrivals.get(timeout=120))
            client.stop_stream(cancel_requests=True)
    else:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        body = json.dumps({"text_input": TEXTS[0], **endless}).encode()
        with opener.open(f"http://{server.http}/v2/models/t5_stream/generate_stream", body, 120) as response:
            assert b"text_output" in response.readline()
    [sent] = until(lambda: cancellations()[earlier:])
    assert int(sent) < 10_000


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
        until(lambda: "2" in get(polling, "t5_stream")["versions"])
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
