"""Hang-ups, timeouts, keys, health, metrics and the log, on every protocol."""

import asyncio
import base64
import contextlib
import json

import pytest

from t5_export.runtime.server import application, settings
from t5_export.runtime.server.catalog import Catalog
from t5_export.runtime.server.loading import Version
from t5_export.runtime.server.process import Server
from t5_export.runtime.server.settings import CannotServe
from tests.runtime.server.harness import PREDICT, Typist, until


def requests_for(text):
    return [
        (PREDICT, {"instances": [text]}),
        ("/generate", {"inputs": text}),
        ("/generate_stream", {"inputs": text}),
        ("/v1/completions", {"prompt": text}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": text}], "stream": True}),
    ]


@pytest.mark.parametrize(("path", "body"), [*requests_for("ab~c"), (PREDICT, {"instances": ["~" * 9000]})])
def test_a_client_that_hangs_up_stops_its_work(start, path, body):
    server = start()
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", path, json.dumps(body))
        until(lambda: server.metric("t5_slots_in_use") == 1)
    until(server.model.futures[0].cancelled)
    until(lambda: server.metric("t5_requests_total", status="499") == 1)
    assert server.metric("t5_requests_in_flight") == server.metric("t5_slots_in_use") == 0


def test_a_stream_arrives_while_it_is_being_written(start):
    server = start()
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", "/generate_stream", json.dumps({"inputs": "a~b"}))
        response = connection.getresponse()
        assert json.loads(response.readline().removeprefix(b"data: "))["token"]["text"] == "a"
        server.model.go.set()
        assert b'"generated_text": "a~b"' in response.read()


def test_a_timeout_stops_the_work_and_takes_each_protocols_shape(start):
    server = start(request_timeout=10)
    rows = server.pool.submit(server.call, PREDICT, {"instances": ["~"]})
    unbegun = server.pool.submit(server.call, "/generate_stream", {"inputs": "~"})
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", "/v1/completions", json.dumps({"prompt": "a~", "stream": True}))
        begun = connection.getresponse()
        until(lambda: len(server.model.futures) == 3)
        server.wait(9)
        assert not any(future.done() for future in server.model.futures)
        server.wait(2)
        assert json.loads(begun.read().split(b"data: ")[-1])["error"]["code"] == "timeout"
    status, reply = rows.result()
    assert (status, "timeout of 10 s" in reply["error"]) == (504, True)
    status, reply = unbegun.result()
    assert (status, reply["error_type"]) == (504, "incomplete_generation")
    assert all(future.cancelled() for future in server.model.futures)
    assert server.metric("t5_requests_total", status="504") == 3


def test_a_failure_in_mid_stream_is_the_last_event(start):
    server = start()
    first, last = server.events("/generate_stream", {"inputs": "a!b"})
    assert first["token"]["text"] == "a"
    assert last == {"error": "the model failed: MemoryError: no room", "error_type": "generation"}
    assert server.call("/v1/completions", {"prompt": "!"})[1]["error"]["type"] == "server_error"


def test_health_fails_while_the_engine_is_stuck(start):
    server = start()
    server.model.stalled_seconds = application.STUCK_STEP_SECONDS + 1
    status, reply = server.call("/health")
    assert (status, "stuck" in reply["error"]) == (503, True)
    server.model.stalled_seconds = 0
    assert server.call("/health") == (200, {})


def test_draining_has_a_bound(start):
    server = start()
    endless = server.pool.submit(server.call, PREDICT, {"instances": ["~"]})
    until(lambda: server.model.futures)
    server.stop()
    until(lambda: server.call("/health")[0] == 503)
    server.loop.call_soon_threadsafe(setattr, server.loop, "now", application.DRAIN_SECONDS + 1)
    assert endless.result() == (503, {"error": "the server is shutting down"})
    server.finished.result(60)
    assert server.model.futures[0].cancelled()


def test_a_key_guards_every_route_but_health(start):
    server = start(api_keys=(b"old", b"new"))
    pages = ("/", "/metrics", "/v1/models", "/v1/models/t5", "/v1/models/t5/metadata", "/info", "/languages")
    for path, body in [*requests_for("a"), ("/", {"inputs": "a"}), *((path, None) for path in pages)]:
        for wrong in ("", "Bearer", "Bearer ne", "Bearer né", "new", "Basic !"):
            assert server.raw(path, body, {"Authorization": wrong})[0].status == 401
        assert server.raw(path, body, {"Authorization": "Bearer new"})[0].status == 200
    assert server.call("/nowhere")[0] == 401
    assert server.call("/v1/models")[1]["error"]["code"] == "invalid_api_key"
    assert server.call("/health")[0] == server.call("/ping")[0] == 200
    password = {"Authorization": f"Basic {base64.b64encode(b'anyone:old').decode()}"}
    assert server.raw("/", None, password)[0].status == 200
    assert (
        server.raw(PREDICT, {"instances": ["a"]}, password | {"Sec-Fetch-Site": "cross-site"})[0].status
        == 401
    )


def test_a_key_file_may_come_from_any_editor_but_must_hold_keys(tmp_path):
    def keys(content):
        (tmp_path / "my keys").write_bytes(content)
        defaults = {flag.name: flag.default for flag in settings.FLAGS}
        return settings.from_flags(defaults | {"api_key_file": str(tmp_path / "my keys")}).api_keys

    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert keys("one \r\n\r\ntwo".encode(encoding)) == (b"one", b"two")
    for content in (b"", b"\n \n", b"#ours\nkey", b"two words"):
        with pytest.raises(CannotServe, match="--api_key_file"):
            keys(content)


def test_the_metrics_and_the_log_add_up_to_what_was_sent_and_hold_no_text(start, capsys):
    server = start(log_requests=True)
    for path, body in requests_for("secret"):
        server.raw(path, body)
    response, _ = server.raw("/generate", {"inputs": "secret" * 20}, {"X-Request-Id": "mine-1"})
    assert (response.headers["X-Request-Id"], response.headers["X-Truncated-Inputs"]) == ("mine-1", "1")
    server.call("/generate", {"inputs": "a", "secret": 1})
    server.call("/secret")
    server.call("/health")

    assert [server.metric("t5_requests_total", status=x) for x in ("200", "422", "404")] == [6, 1, 1]
    assert server.metric("t5_input_tokens_total") == server.metric("t5_output_tokens_total") == 5 * 6 + 60
    assert server.metric("t5_truncated_inputs_total") == 1
    assert server.metric("t5_time_to_first_token_seconds_count") == 6
    assert server.metric("t5_request_duration_seconds_count") == 6
    log = capsys.readouterr().err
    lines = [json.loads(line) for line in log.splitlines()]
    assert [line["status"] for line in lines] == [200] * 6 + [422, 404]
    assert len({line["id"] for line in lines}) == 8
    assert {"id": "mine-1", "route": "/generate", "input_tokens": 60}.items() <= lines[5].items()
    assert "secret" not in log + server.raw("/metrics")[1].decode()


def test_every_reply_names_its_version(start):
    server = start(Version(Typist(), number=7, identity="abc"))
    for path, body in [*requests_for("a"), ("/generate", {}), ("/health", None)]:
        assert server.raw(path, body)[0].headers["X-Model-Version"] == "7"
    assert server.call("/v1/completions", {"prompt": "a"})[1]["system_fingerprint"] == "version-7-abc"
    response, _ = server.raw("/invocations", {"inputs": "a"})
    assert response.headers["X-Amzn-SageMaker-Custom-Attributes"] == "model_version=7"


def test_vertex_ais_routes_win_over_ours(start):
    server = start(health_route="/", predict_route="/generate")
    assert server.call("/") == (200, {})
    assert server.call("/generate", {"instances": ["a"]}) == (200, {"predictions": ["a"]})


def test_a_port_in_use_is_named(start):
    port = int(start().address.rpartition(":")[2])
    with pytest.raises(CannotServe, match=f"cannot listen on 127.0.0.1:{port}"):
        asyncio.run(Server(Catalog(Version(Typist())), settings.Settings(port=port)).run(print))
