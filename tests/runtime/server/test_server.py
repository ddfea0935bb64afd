"""The server around a model that the tests can hold still. test_serve.py has it around real exports."""

import asyncio
import concurrent.futures
import contextlib
import gzip
import http.client
import json
import queue
import shutil
import threading
import time

import numpy as np
import pytest

from t5_export.errors import InputError
from t5_export.runtime.interface import LoadedExport, Signature, TensorSpec
from t5_export.runtime.options import NO_SCORE, Policy
from t5_export.runtime.server.application import Server, Settings

TEXT = TensorSpec("string", (None,))
PREDICT = "/v1/models/t5:predict"


class Shouter(LoadedExport):
    signatures = {
        "serving_default": Signature({"inputs": TEXT}, {"outputs": TEXT}),
        "generate": Signature(
            {"inputs": TEXT, "options": TEXT},
            {"outputs": TensorSpec("string", (None, None)), "scores": TensorSpec("float32", (None, None))},
        ),
        "codes": Signature({"inputs": TEXT}, {"codes": TensorSpec("int32", (None, None))}),
    }

    def __init__(self):
        self.batches = []
        self.open = threading.Event()
        self.open.set()

    def _run(self, signature, inputs):
        texts = list(inputs["inputs"])
        self.batches.append(texts)
        assert self.open.wait(60)
        if b"bad" in texts:
            raise ValueError("bad is not a word")
        if b"crash" in texts:
            raise MemoryError("no room")
        if signature == "codes":
            return {"codes": np.int32([list(text.ljust(max(map(len, texts)), b"\0")) for text in texts])}
        if signature == "serving_default":
            return {"outputs": np.array([text.upper() for text in texts], dtype=object)}
        counts = np.array([Policy().options(options.decode()).n_best for options in inputs["options"]])
        is_used = np.arange(counts.max()) < counts[:, None]
        outputs = np.where(is_used, np.array(texts, dtype=object)[:, None], b"")
        return {"outputs": outputs, "scores": np.where(is_used, -1, NO_SCORE)}


class Running:
    def __init__(self, settings):
        self.model = Shouter()
        self.server = Server(self.model, settings)
        self.pool = concurrent.futures.ThreadPoolExecutor(16)
        ready = queue.Queue()
        coroutine = self.server.run(lambda url: ready.put((url, asyncio.get_running_loop())))
        self.finished = self.pool.submit(asyncio.run, coroutine)
        self.url, self.loop = ready.get(timeout=60)

    def connect(self):
        return http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=60)

    def call(self, path, body=None, headers=None):
        with contextlib.closing(self.connect()) as connection:
            content = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, content, headers or {})
            response = connection.getresponse()
            return response.status, json.load(response)

    def hold(self, *bodies):
        """Keeps the model busy with one request while the others line up behind it."""
        self.model.open.clear()
        self.first = self.pool.submit(self.call, PREDICT, {"instances": ["first"]})
        until(lambda: self.model.batches)
        replies = []
        for body in bodies:
            replies.append(self.pool.submit(self.call, PREDICT, body))
            until(lambda: len(self.server._batcher._waiting) == len(replies))
        return replies

    def together(self, *bodies):
        replies = self.hold(*bodies)
        self.model.open.set()
        return [reply.result() for reply in replies]

    def stop(self):
        self.loop.call_soon_threadsafe(self.server.stop)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def start():
    started = []

    def run(**settings):
        started.append(Running(Settings(port=0, **settings)))
        return started[-1]

    yield run
    for running in started:
        running.model.open.set()
        with contextlib.suppress(RuntimeError):  # The test has stopped it.
            running.stop()
        running.finished.result(60)


def test_tensorflow_servings_routes(start):
    running = start(model_name="t5", version=7)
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


def test_waiting_requests_run_together_up_to_the_batch_size(start):
    running = start(max_batch_size=3)
    replies = running.together({"instances": ["a", "b"]}, {"inputs": ["c"]}, {"instances": ["d"]})
    assert [body for _, body in replies] == [
        {"predictions": ["A", "B"]},
        {"outputs": ["C"]},
        {"predictions": ["D"]},
    ]
    assert running.model.batches == [[b"first"], [b"a", b"b", b"c"], [b"d"]]


def test_a_bad_request_fails_alone(start):
    replies = start().together(*({"instances": [text]} for text in ("a", "bad", "b", "crash", "c")))
    assert replies == [
        (200, {"predictions": ["A"]}),
        (400, {"error": "bad is not a word"}),
        (200, {"predictions": ["B"]}),
        (500, {"error": "the model failed: MemoryError: no room"}),
        (200, {"predictions": ["C"]}),
    ]


def test_no_reply_is_padded_for_a_neighbour(start):
    running = start()
    bodies = [
        {"instances": ["a"], "parameters": {"beam_size": 4, "n_best": 3}},
        {"instances": ["b"], "parameters": {"beam_size": 4}},
        {"instances": ["c"], "signature_name": "codes"},
        {"instances": ["longer"], "signature_name": "codes"},
    ]
    assert running.together(*bodies) == [running.call(PREDICT, body) for body in bodies]
    assert [b"a", b"b"] in running.model.batches


def test_oversized_requests_get_413_however_they_are_sent(start):
    running = start(max_request_bytes=1000)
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


def test_overload_gets_429_and_passes(start):
    running = start(max_queue=2)
    [waiting] = running.hold({"instances": ["a"]})
    assert running.call(PREDICT, {"instances": ["b"]})[0] == 429
    assert running.call("/health")[0] == 200
    running.model.open.set()
    assert waiting.result()[0] == running.call(PREDICT, {"instances": ["b"]})[0] == 200


def test_a_request_whose_client_has_gone_is_not_run(start):
    running = start()
    running.hold()
    with contextlib.closing(running.connect()) as connection:
        connection.request("POST", PREDICT, json.dumps({"instances": ["gone"]}))
        until(lambda: running.server._batcher._waiting)
    until(lambda: not running.server._batcher._waiting)
    running.model.open.set()
    assert running.first.result()[0] == 200
    assert running.model.batches == [[b"first"]]


def test_stopping_finishes_what_is_running_waiting_or_still_uploading(start):
    running = start()
    [waiting] = running.hold({"instances": ["a"]})
    body = json.dumps({"instances": ["slow"]}).encode()
    uploading = running.connect()
    uploading.request("POST", PREDICT, body[:5], {"Content-Length": str(len(body))})
    until(lambda: len(running.server._in_flight) == 3)

    running.stop()

    until(lambda: running.call("/health")[0] == 503)
    assert running.call(PREDICT, {"instances": ["late"]})[0] == 503
    uploading.send(body[5:])
    running.model.open.set()
    assert json.load(uploading.getresponse()) == {"predictions": ["SLOW"]}
    assert (running.first.result()[0], waiting.result()) == (200, (200, {"predictions": ["A"]}))
    running.finished.result(60)


def test_a_port_in_use_is_an_input_error(start):
    port = int(start().url.rsplit(":", 1)[1])
    with pytest.raises(InputError, match=f"cannot listen on 127.0.0.1:{port}"):
        asyncio.run(Server(Shouter(), Settings(port=port)).run(print))


def test_the_page_in_a_real_browser_shows_markup_as_text(start):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("chromium is not on PATH: run tools/install_test_programs.sh")
    running = start(model_name="mine")
    markup = "<script>document.title='run'</script><b>NaN</b>"
    with playwright.sync_playwright() as driver:
        offline = [
            "--disable-background-networking",
            "--disable-quic",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]
        page = driver.chromium.launch(executable_path=chromium, args=offline).new_page()
        page.goto(running.url)
        newest = page.locator("article").first

        def send(text, options=""):
            page.get_by_label("Text").fill(text)
            page.get_by_label("Options").fill(options)
            page.get_by_role("button", name="Send").click()
            newest.locator("small, .error").wait_for()
            return newest.locator("p").all_text_contents()

        assert send(markup) == [markup, markup.upper()]
        assert page.locator("article script, article b").count() == 0
        assert page.title() == "t5_export"
        assert send("a", "beam_size=2,n_best=2") == ["a", *["a   (score -1.00)"] * 2]
        assert send("bad") == ["bad", "bad is not a word"]
