"""TensorFlow Serving's routes, around a model that runs whole batches and that the tests can hold still."""

import contextlib
import gzip
import json
import threading

import pytest

from t5_export.runtime.api.calls import Output, Result
from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.signatures import Signature, TensorSpec, as_str
from t5_export.runtime.server.settings import Settings
from tests.runtime.server.harness import PREDICT, TEXT, Batching, InThread, until


class Shouter(Batching):
    signatures = Batching.signatures | {
        "codes": Signature({"inputs": TEXT}, {"codes": TensorSpec("int32", (None, None))})
    }

    def __init__(self, batch_rows):
        super().__init__(batch_rows)
        self.batches = []
        self.open = threading.Event()
        self.open.set()

    def results(self, kind, rows):
        self.batches.append(texts := [row.text for row in rows])
        assert self.open.wait(60)
        if b"bad" in texts:
            raise OptionError("bad is not a word")
        if b"crash" in texts:
            raise MemoryError("no room")
        return [Result([Output(as_str(row.text).upper())] * row.options.n_best) for row in rows]


class Shouting(InThread):
    def __init__(self, version=1, max_rows=32, **settings):
        super().__init__(Shouter(max_rows).served(version), Settings(port=0, **settings))

    def hold(self, *bodies):
        """Keeps the model busy with one request while the others line up behind it."""
        self.model.open.clear()
        self.first = self.pool.submit(self.call, PREDICT, {"instances": ["first"]})
        until(lambda: self.model.batches)
        replies = []
        for body in bodies:
            before = self.model.activity().waiting_rows
            replies.append(self.pool.submit(self.call, PREDICT, body))
            until(lambda before=before: self.model.activity().waiting_rows > before)
        return replies

    def together(self, *bodies):
        replies = self.hold(*bodies)
        self.model.open.set()
        return [reply.result() for reply in replies]


@pytest.fixture
def shouting():
    started = []

    def run(**settings):
        started.append(Shouting(**settings))
        return started[-1]

    yield run
    for running in started:
        running.model.open.set()
        running.close()


def test_tensorflow_servings_routes(shouting):
    running = shouting(version=7, model_name="t5")
    assert running.url.startswith("http://127.0.0.1:")
    assert running.call(PREDICT, {"instances": ["a"]}) == (200, {"predictions": ["A"]})
    assert running.call("/v1/models/t5/versions/7:predict", {"inputs": ["a"]}) == (200, {"outputs": ["A"]})
    [status] = running.call("/v1/models/t5")[1]["model_version_status"]
    assert status == {
        "version": "7",
        "state": "AVAILABLE",
        "status": {"error_code": "OK", "error_message": ""},
    }
    metadata = running.call("/v1/models/t5/versions/7/metadata")[1]
    assert metadata["model_spec"] == {"name": "t5", "signature_name": "", "version": "7"}
    tensor = metadata["metadata"]["signature_def"]["signature_def"]["codes"]["outputs"]["codes"]
    assert (tensor["dtype"], tensor["tensor_shape"]["dim"]) == ("DT_INT32", [{"size": "-1", "name": ""}] * 2)
    assert running.call("/v1/models/half") == (404, {"error": "Servable not found for request: Latest(half)"})
    assert running.call("/v1/models/t5/versions/6:predict", {})[0] == 404
    assert running.call("/nowhere") == (404, {"error": "Not Found: GET /nowhere"})
    assert running.call(PREDICT)[0] == 405


def test_waiting_requests_run_together_up_to_the_batch_size(shouting):
    running = shouting(max_rows=3)
    replies = running.together({"instances": ["a", "b"]}, {"inputs": ["c"]}, {"instances": ["d"]})
    assert [body for _, body in replies] == [
        {"predictions": ["A", "B"]},
        {"outputs": ["C"]},
        {"predictions": ["D"]},
    ]
    assert running.model.batches == [[b"first"], [b"a", b"b", b"c"], [b"d"]]


def test_a_bad_request_fails_alone(shouting):
    replies = shouting().together(*({"instances": [text]} for text in ("a", "bad", "b", "crash", "c")))
    assert replies == [
        (200, {"predictions": ["A"]}),
        (400, {"error": "bad is not a word"}),
        (200, {"predictions": ["B"]}),
        (500, {"error": "the model failed: MemoryError: no room"}),
        (200, {"predictions": ["C"]}),
    ]


def test_no_reply_is_padded_for_a_neighbour(shouting):
    running = shouting()
    bodies = [
        {"instances": ["a"], "parameters": {"beam_size": 4, "n_best": 3}},
        {"instances": ["b"], "parameters": {"beam_size": 4}},
    ]
    assert running.together(*bodies) == [running.call(PREDICT, body) for body in bodies]
    assert [b"a", b"b"] in running.model.batches


def test_oversized_requests_get_413_however_they_are_sent(shouting):
    running = shouting(max_request_bytes=1000)
    body = json.dumps({"instances": ["a" * 2000]}).encode()
    for sent, headers in (
        (body, {}),
        (iter([body]), {}),
        (gzip.compress(body), {"Content-Encoding": "gzip"}),
    ):
        status, reply = running.call(PREDICT, sent, headers)
        assert (status, "1000 bytes" in reply["error"]) == (413, True)
    assert running.call(PREDICT, b"not gzip", {"Content-Encoding": "gzip"})[0] == 400
    assert running.call(PREDICT, {"instances": ["a" * 900]})[0] == 200


def test_overload_gets_429_and_passes(shouting):
    running = shouting(max_queue=2)
    [waiting] = running.hold({"instances": ["a"]})
    assert running.call(PREDICT, {"instances": ["b"]})[0] == 429
    assert running.call("/health")[0] == 200
    running.model.open.set()
    assert waiting.result()[0] == running.call(PREDICT, {"instances": ["b"]})[0] == 200


def test_a_request_whose_client_has_gone_is_not_run(shouting):
    running = shouting()
    running.hold()
    with contextlib.closing(running.connect()) as connection:
        connection.request("POST", PREDICT, json.dumps({"instances": ["gone"]}))
        until(lambda: running.model.activity().waiting_rows)
    until(lambda: not running.model.activity().waiting_rows)
    running.model.open.set()
    assert running.first.result()[0] == 200
    assert running.model.batches == [[b"first"]]


def test_stopping_finishes_what_is_running_waiting_or_still_uploading(shouting):
    running = shouting()
    [waiting] = running.hold({"instances": ["a"]})
    body = json.dumps({"instances": ["slow"]}).encode()
    uploading = running.connect()
    uploading.request("POST", PREDICT, body[:5], {"Content-Length": str(len(body))})
    until(lambda: running.metric("t5_requests_in_flight") == 3)

    running.stop()

    until(lambda: running.call("/health")[0] == 503)
    assert running.call(PREDICT, {"instances": ["late"]})[0] == 503
    uploading.send(body[5:])
    running.model.open.set()
    assert json.load(uploading.getresponse()) == {"predictions": ["SLOW"]}
    assert (running.first.result()[0], waiting.result()) == (200, (200, {"predictions": ["A"]}))
    running.finished.result(60)


def test_a_request_that_times_out_in_the_queue_is_not_run(shouting):
    running = shouting(request_timeout=1000)
    [late] = running.hold({"instances": ["late"]})
    running.wait(1001)
    assert late.result()[0] == running.first.result()[0] == 504
    running.model.open.set()
    until(lambda: not running.model.activity().slots_in_use)
    assert running.model.batches == [[b"first"]]


def test_a_model_without_tokens_or_counts_speaks_the_other_protocols_as_far_as_it_can(shouting):
    running = shouting()
    assert running.call("/generate", {"inputs": "a. b", "parameters": {"stop": ["."]}}) == (
        200,
        {"generated_text": "A."},
    )
    [event] = running.events("/generate_stream", {"inputs": "ab"})
    assert event["token"]["text"] == event["generated_text"] == "AB"
    assert running.call("/v1/completions", {"prompt": "a"})[1]["usage"]["prompt_tokens"] is None
    assert "no signature 'embed'" in running.call("/v1/embeddings", {"input": "a"})[1]["error"]["message"]
