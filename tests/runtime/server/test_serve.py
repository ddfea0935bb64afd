"""`serve` as a user starts it, around a real export."""

import concurrent.futures
import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys

import pytest

import t5_export
from t5_export.errors import InputError
from tests.builders import huggingface

PREDICT = "/v1/models/any-name:predict"
TEXTS = [f"{huggingface.PROMPTS[i % 4][: 10 + i % 47]} {i}" for i in range(1000)]


@contextlib.contextmanager
def serving(*arguments, **environment):
    command = [sys.executable, "-m", "t5_export.main", "serve", *arguments]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            seen = []
            for line in process.stderr:
                seen.append(line)
                if found := re.match(r"Serving on http://(127\.0\.0\.1:\d+)", line):
                    break
            assert found, "".join(seen)
            yield process, found[1]
        finally:
            process.kill()


def call(address, path, body=None):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=120)) as connection:
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content)
        response = connection.getresponse()
        return response.status, json.load(response)


@pytest.fixture(scope="module", params=["saved_model_export", "triton_repository"])
def export(request):
    """The second is there for its ONNX export."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def address(export):
    with serving(export, "--port=0") as (_, found):
        yield found


def test_32_clients_with_1000_requests_get_predicts_answers(export, address):
    expected = t5_export.load(export).predict(TEXTS)
    assert len(set(expected)) > 100

    with concurrent.futures.ThreadPoolExecutor(32) as clients:
        replies = list(clients.map(lambda text: call(address, PREDICT, {"instances": [text]}), TEXTS))

    assert {status for status, _ in replies} == {200}
    assert [reply["predictions"][0]["outputs"] for _, reply in replies] == expected


def test_mixed_options_and_bad_requests_do_not_disturb_each_other(export, address):
    model = t5_export.load(export)
    choices = [
        {"beam_size": 1},
        {"beam_size": 3, "n_best": 3},
        {"beam_size": 0},
        {"temperature": 1, "seed": 5},
    ]
    requests = [{"instances": [text], "parameters": choices[i % 4]} for i, text in enumerate(TEXTS[:48])]

    with concurrent.futures.ThreadPoolExecutor(16) as clients:
        replies = list(clients.map(lambda body: call(address, "/predict", body), requests))

    for body, (status, reply) in zip(requests, replies, strict=True):
        if body["parameters"] == {"beam_size": 0}:
            assert (status, "beam_size must be" in reply["error"]) == (400, True)
        else:
            [expected] = model.generate(body["instances"], **body["parameters"])
            assert reply["predictions"][0]["outputs"] == expected["outputs"]


def test_malformed_json_and_wrong_types_get_400_with_the_cause(address):
    for body, cause in ((b'{"instances": [', "JSON parse error"), ({"instances": [7]}, "not a number")):
        status, reply = call(address, PREDICT, body)
        assert (status, cause in reply["error"]) == (400, True)


def test_inspect_describes_the_export(command, export):
    status, output = command("inspect", export)
    assert (status, "huggingface" in output) == (0, True)
    is_saved_model = os.path.exists(f"{export}/saved_model.pb")
    assert command("inspect", export, platform="ml_engine")[0] == (not is_saved_model)


def test_vertex_ais_container_contract_and_sigterm(sound_model):
    route = "/v1/endpoints/12/deployedModels/34"
    contract = {"AIP_HTTP_PORT": "0", "AIP_HEALTH_ROUTE": route, "AIP_PREDICT_ROUTE": f"{route}:predict"}
    with serving(**contract, AIP_STORAGE_URI=f"file://{sound_model}") as (process, found):
        assert call(found, route)[0] == 200
        body = json.dumps({"instances": ["two"]}).encode()
        in_flight = http.client.HTTPConnection(found, timeout=120)
        in_flight.request("POST", f"{route}:predict", body[:5], {"Content-Length": str(len(body))})
        assert call(found, f"{route}:predict", {"instances": ["one"]}) == (200, {"predictions": [1.5]})

        process.send_signal(signal.SIGTERM)

        assert any("Finishing 1 request" in line for line in process.stderr)
        in_flight.send(body[5:])
        assert json.load(in_flight.getresponse()) == {"predictions": [2.5]}
        assert process.wait(60) == 0


@pytest.mark.parametrize(
    "options", [{"port": 70000}, {"host": ""}, {"max_queue": 0}, {"model_name": "a/b"}], ids=str
)
def test_bad_flags_are_named(command, sound_model, options):
    with pytest.raises(InputError, match=f"--{next(iter(options))}"):
        command("serve", sound_model, **options)
