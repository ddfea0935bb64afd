"""`serve` as a user starts it, around a real export."""

import concurrent.futures
import json
import os
import signal

import pytest

import t5_export
from t5_export.errors import InputError
from tests.builders import huggingface
from tests.runtime.server.harness import serving

PREDICT = "/v1/models/any-name:predict"
TEXTS = [f"{huggingface.PROMPTS[i % 4][: 10 + i % 47]} {i}" for i in range(1000)]


@pytest.fixture(scope="module", params=["saved_model_export", "triton_repository"])
def export(request):
    """The second is there for its ONNX export."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def server(export):
    with serving(export, "--port=0") as running:
        yield running


def test_32_clients_with_1000_requests_get_predicts_answers(export, server):
    expected = t5_export.load(export).predict(TEXTS)
    assert len(set(expected)) > 100

    with concurrent.futures.ThreadPoolExecutor(32) as clients:
        replies = list(clients.map(lambda text: server.call(PREDICT, {"instances": [text]}), TEXTS))

    assert {status for status, _ in replies} == {200}
    assert [reply["predictions"][0]["outputs"] for _, reply in replies] == expected


def test_mixed_options_and_bad_requests_do_not_disturb_each_other(export, server):
    model = t5_export.load(export)
    choices = [
        {"beam_size": 1},
        {"beam_size": 3, "n_best": 3},
        {"beam_size": 0},
        {"temperature": 1, "seed": 5},
    ]
    requests = [{"instances": [text], "parameters": choices[i % 4]} for i, text in enumerate(TEXTS[:48])]

    with concurrent.futures.ThreadPoolExecutor(16) as clients:
        replies = list(clients.map(lambda body: server.call("/predict", body), requests))

    for body, (status, reply) in zip(requests, replies, strict=True):
        if body["parameters"] == {"beam_size": 0}:
            assert (status, "beam_size must be" in reply["error"]) == (400, True)
        else:
            [expected] = model.generate(body["instances"], **body["parameters"])
            assert reply["predictions"][0]["outputs"] == expected["outputs"]


def test_malformed_json_and_wrong_types_get_400_with_the_cause(server):
    for body, cause in ((b'{"instances": [', "JSON parse error"), ({"instances": [7]}, "not a number")):
        status, reply = server.call(PREDICT, body)
        assert (status, cause in reply["error"]) == (400, True)


def test_inspect_describes_the_export(command, export):
    status, output = command("inspect", export)
    assert (status, "huggingface" in output) == (0, True)
    is_saved_model = os.path.exists(f"{export}/saved_model.pb")
    assert command("inspect", export, platform="ml_engine")[0] == (not is_saved_model)


def test_vertex_ais_container_contract_and_sigterm(sound_model):
    route = "/v1/endpoints/12/deployedModels/34"
    contract = {"AIP_HTTP_PORT": "0", "AIP_HEALTH_ROUTE": route, "AIP_PREDICT_ROUTE": f"{route}:predict"}
    with serving(**contract, AIP_STORAGE_URI=f"file://{sound_model}") as server:
        assert server.call(route)[0] == 200
        body = json.dumps({"instances": ["two"]}).encode()
        in_flight = server.connect()
        in_flight.request("POST", f"{route}:predict", body[:5], {"Content-Length": str(len(body))})
        assert server.call(f"{route}:predict", {"instances": ["one"]}) == (200, {"predictions": [1.5]})

        server.process.send_signal(signal.SIGTERM)

        server.wait_for("Finishing 1 request")
        in_flight.send(body[5:])
        assert json.load(in_flight.getresponse()) == {"predictions": [2.5]}
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"port": 70000},
        {"host": ""},
        {"max_queue": 0},
        {"model_name": "a/b"},
        {"request_timeout": 0},
        {"api_key_file": ""},
    ],
    ids=str,
)
def test_bad_flags_are_named(command, sound_model, options):
    with pytest.raises(InputError, match=f"--{next(iter(options))}"):
        command("serve", sound_model, **options)
