"""What a large request, or a client that is slow or gone, may cost the server and the other clients."""

import contextlib
import gc
import gzip
import http.client
import json
import socket
import threading
import tracemalloc
import zlib

import pytest

from t5_export.runtime.api.calls import Output, Result
from t5_export.runtime.server import concurrency, context, wire
from t5_export.runtime.server.loading import Version
from t5_export.runtime.server.wire import TooLarge
from tests.runtime.server.harness import PREDICT, Batching, Typist, until

LONG = 24 * 2**20  # More than the system's buffers hold.
ROWS, TEXT = ["a"] * 10_000, "x" * 4000


class Windbag(Batching):
    def results(self, kind, rows):
        return [Result([Output("x" * (LONG if row.text in (b"all", "all") else 1))]) for row in rows]


@pytest.fixture
def windbag(start):
    return start(Windbag().served(), max_queue=2)


@contextlib.contextmanager
def unread(server, path, body):
    """Yields the response, of which only the head has been read."""
    with contextlib.closing(server.connect()) as client:
        client.connect()
        client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        client.request("POST", path, json.dumps(body))
        yield client.getresponse()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (PREDICT, {"instances": ROWS, "parameters": {"seed": "x" * 100_000}}),
        (PREDICT, {"instances": ROWS, "parameters": {"target_prefix": TEXT}}),
        ("/v1/completions", {"prompt": ROWS, "banned_words": [TEXT]}),
        ("/v1/completions", {"prompt": TEXT * 100, "n": 128, "echo": True}),
        ("/", {"inputs": ROWS, "parameters": {"grammar": {"type": "regex", "value": TEXT}}}),
        ("/", {"inputs": ROWS, "parameters": {"candidate_labels": [TEXT, "b"]}}),
        (
            "/",
            {
                "inputs": "a",
                "parameters": {
                    "candidate_labels": [*map(str, range(999))],
                    "hypothesis_template": TEXT * 9 + "{}",
                },
            },
        ),
        ("/translate", {"q": "A. " * 10_000, "prefix": TEXT}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_all_rows_share_is_not_multiplied_by_them(onnx_server, path, body):
    content = json.dumps(body)
    tracemalloc.start()
    try:
        status, _ = onnx_server.call(path, content)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert status in (400, 413, 422) and peak < 100 * len(content)


def test_nothing_is_inflated_before_the_key_is_checked_or_past_the_limit(start, monkeypatch):
    inflated, inflater = [], zlib.decompressobj

    class Counting:
        def __init__(self, *arguments, **options):
            self.real = inflater(*arguments, **options)

        def decompress(self, *arguments):
            inflated.append(len(content := self.real.decompress(*arguments)))
            return content

        def __getattr__(self, name):
            return getattr(self.real, name)

    monkeypatch.setattr(zlib, "decompressobj", Counting)
    server = start(api_keys=(b"key",), max_request_bytes=100_000)
    spaces, headers = gzip.compress(b" " * 10**7), {"Content-Encoding": "gzip"}
    with contextlib.closing(server.connect()) as client:  # The next request waits for the rest of this one.
        for path in (PREDICT, "/translate", "/nowhere"):
            client.request("POST", path, spaces, headers)
            response = client.getresponse()
            assert (response.status, bool(response.read()), inflated) == (401, True, [])
    headers["Authorization"] = "Bearer key"
    assert (server.call(PREDICT, spaces, headers)[0], sum(inflated)) == (413, 100_001)
    body = json.dumps({"instances": ["a"]}).encode()
    for encoding, content, status in (
        ("gzip", gzip.compress(body), 200),
        ("deflate", zlib.compress(body), 200),
        ("gzip", gzip.compress(body)[:-3], 400),
        ("br", body, 415),
    ):
        assert server.call(PREDICT, content, headers | {"Content-Encoding": encoding})[0] == status


def test_clients_that_stop_reading_keep_nobody_out_and_are_dropped(windbag):
    with (
        unread(windbag, PREDICT, {"instances": ["all"]}) as whole,
        unread(windbag, "/generate_stream", {"inputs": "all"}) as stream,
    ):
        assert windbag.call(PREDICT, {"instances": ["a"]}) == (200, {"predictions": ["x"]})
        assert windbag.metric("t5_requests_in_flight") == 2
        windbag.wait_until(lambda: not windbag.metric("t5_requests_in_flight"))
        assert windbag.loop.now >= context.UNREAD_SECONDS
        for response in (whole, stream):
            with pytest.raises((http.client.IncompleteRead, ConnectionError)):
                response.read()
    assert windbag.metric("t5_requests_total", status="499") == 2


def test_a_stream_gives_up_its_place_when_the_model_is_done(start):
    typist = Typist()
    typist.policy = type(typist.policy)(max_input_length=10**6)
    server = start(Version(typist), max_queue=1)
    with unread(server, "/v1/completions", {"prompt": "a" * 40_000, "stream": True}):
        until(lambda: server.call(PREDICT, {"instances": ["a"]})[0] == 200)
        assert server.metric("t5_requests_in_flight") == 1


def test_stalled_uploads_keep_nobody_out_and_end(start):
    server = start(max_queue=1)
    with contextlib.closing(server.connect()) as stalled:
        stalled.request("POST", PREDICT, "{", {"Content-Length": "2"})
        until(lambda: server.metric("t5_requests_in_flight"))
        assert server.call(PREDICT, {"instances": ["a"]})[0] == 200
        server.wait(context.UPLOAD_SECONDS + 1)
        assert stalled.getresponse().status == 408


@pytest.mark.parametrize(
    ("path", "body"), [(PREDICT, {"instances": ["all"]}), ("/generate_stream", {"inputs": "all"})]
)
def test_stopping_waits_for_a_slow_client_to_read_its_whole_reply(windbag, path, body):
    with unread(windbag, path, body) as response:
        windbag.stop()
        until(lambda: windbag.call("/health")[0] == 503)
        content = b""
        for _ in range(2):  # In all, for longer than any of the server's bounds.
            windbag.wait(context.UNREAD_SECONDS - 5)
            content += response.read(LONG // 3)
        assert (content + response.read()).count(b"x") >= LONG
    windbag.finished.result(60)


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        (b"[]," * 200_000, "200000 lists"),
        (b'{"a":1},' * 100_000, "200000 lists"),
        (b"1," * 2_000_000, "values"),
    ],
    ids=["lists", "keys", "numbers"],
)
def test_json_of_too_many_parts_is_refused_before_they_are_made(items, cause, monkeypatch):
    text = items.decode() + '\\"[' * 40 + "\\"
    assert wire.load(json.dumps({"a": text, "b": text}).encode("utf-16")) == {"a": text, "b": text}
    monkeypatch.delattr(wire.json, "loads")
    with pytest.raises(TooLarge, match=cause):
        wire.load(b'{"\\\\": "\\"", "instances": [' + items + b"0]}")


def test_a_hang_up_stops_the_tokenizing_of_many_rows(onnx_server, monkeypatch):
    tokenizer, read, go = onnx_server.model.tokenizer, [], threading.Event()
    encode = tokenizer.encode_whole

    def held(*arguments, **options):
        read.append(threading.current_thread())
        assert go.wait(60)
        return encode(*arguments, **options)

    monkeypatch.setattr(tokenizer, "encode_whole", held)
    with contextlib.closing(onnx_server.connect()) as client:
        client.request("POST", PREDICT, json.dumps({"instances": ROWS[:100]}))
        until(lambda: read)
    until(lambda: not onnx_server.metric("t5_requests_in_flight"))
    go.set()
    read[0].join(60)
    assert len(read) == 1


def test_no_full_collection_stops_the_server_while_large_documents_are_in_translation():
    def full_collections():
        gc.freeze()  # Whether one is due also depends on how many objects there are already.
        try:
            gc.collect()
            before = gc.get_stats()[2]["collections"]
            assert [[] for _ in range(400_000)]
            return gc.get_stats()[2]["collections"] - before
        finally:
            gc.unfreeze()

    queue = concurrency.Queue(3)
    for holder, characters in (("short", 100), ("long", 2_000_000), ("other", 2_000_000)):
        queue.add_documents(holder, characters)
    queue.leave("other")
    during = full_collections()
    queue.leave("long")
    assert during == 0 < full_collections()
