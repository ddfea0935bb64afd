"""Several models and adapters in one server."""

import json
import pathlib
import shutil
import sys

import huggingface_hub
import pytest

import t5_export
from t5_export.artifacts import manifest, publishing
from t5_export.artifacts.serving import AnyExportLoader
from t5_export.models import language_names
from t5_export.runtime.api.languages import ANY, Languages, Pair
from t5_export.runtime.server import loading, process
from t5_export.runtime.server.loading import Finder, Loader, Version
from t5_export.runtime.server.reloading import Watcher
from t5_export.runtime.server.settings import CannotServe, Settings
from tests.builders.huggingface import PROMPTS
from tests.runtime.server.harness import Signer, Typist, several, started, until, with_options

openai = pytest.importorskip("openai")
libretranslatepy = pytest.importorskip("libretranslatepy")


@pytest.fixture
def server(start):
    return start(several(a=Signer("A"), b=Signer("B", adapters=("x", "y"))))


def openai_client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def completed(url, model, **more):
    reply = openai_client(url).completions.create(model=model, prompt="hi", **more)
    return reply.model, reply.choices[0].text


def test_openais_client_lists_and_chooses_models_and_adapters(server):
    client, names = openai_client(server.url), ["a", "b", "b:x", "b:y"]
    assert [model.id for model in client.models.list()] == names
    assert [client.models.retrieve(name).id for name in names] == names
    assert [completed(server.url, name) for name in names] == [
        (x, f"{x[0].upper()}{x[1:]} hi") for x in names
    ]
    chat = client.chat.completions.create(model="b:y", messages=[{"role": "user", "content": "hi"}])
    assert chat.choices[0].message.content == "B:y hi"
    for name, listed in (("c", "'a', 'b'"), ("a:x", "'a'"), ("b:z", "'b', 'b:x', 'b:y'"), ("", "'a', 'b'")):
        with pytest.raises(openai.NotFoundError) as refusal:
            completed(server.url, name)
        assert refusal.value.body["message"].endswith(f"this server has {listed}")
    assert completed(f"{server.url}/models/b:x", "gpt-4") == ("b:x", "B:x hi")
    with pytest.raises(openai.BadRequestError, match="two models"):
        completed(f"{server.url}/models/b", "a")
    with pytest.raises(openai.BadRequestError, match="two adapters"):
        completed(server.url, "b:x", extra_body={"adapter": "y"})


def test_hugging_faces_client_takes_the_prefix_and_adapter_id(server):
    client = huggingface_hub.InferenceClient(f"{server.url}/models/b", token="none")
    assert client.text_generation("hi") == client.translation("hi").translation_text == "B hi"
    assert client.text_generation("hi", adapter_id="y") == "B:y hi"
    assert "".join(client.text_generation("hi", adapter_id="x", stream=True)) == "B:x hi"
    assert client.chat_completion([{"role": "user", "content": "hi"}]).choices[0].message.content == "B hi"
    status, reply = server.call("/models/b/generate", {"inputs": "hi", "parameters": {"adapter_id": "z"}})
    assert (status, reply["error"]) == (404, "unknown adapter 'z': the adapters are x, y")


@pytest.mark.parametrize(("name", "signed"), [("a", "A hi"), ("b:x", "B:x hi")])
def test_every_route_reaches_the_model_that_it_names(server, name, signed):
    for path, body, text_of in with_options("hi", max_decode_length=9):
        assert text_of(server.call(f"/models/{name}{path}", body)[1]) == signed
        status, reply = server.call(path, body)
        assert (status, "this server has 'a', 'b'" in json.dumps(reply)) == (404, True)
    for path in (f"/v1/models/{name}:predict", f"/v1/models/{name}/versions/1:predict"):
        assert server.call(path, {"instances": ["hi"]}) == (200, {"predictions": [signed]})
    assert server.call("/invocations", {"model": name, "prompt": "hi"})[1]["choices"][0]["text"] == signed
    assert server.call(f"/models/{name}/translate", {"q": "hi"})[1]["translatedText"] == signed
    assert server.call(f"/models/{name}/info")[1]["model_id"] == name
    assert server.call(f"/v1/models/{name}/metadata")[1]["model_spec"]["name"] == name
    assert server.call(f"/v1/models/{name}/versions/2")[0] == 404


def test_one_model_takes_any_name_but_never_answers_for_an_adapter_with_its_base(start):
    plain, adapted = (start(Signer("T", adapters=names).served()).url for names in ((), ("x",)))
    assert completed(plain, "llama3:8b") == completed(f"{adapted}/models/t5", "gpt-4") == ("t5", "T hi")
    assert {completed(adapted, name) for name in ("t5:x", "mine:x", "x")} == {("t5:x", "T:x hi")}
    for url, name in ((plain, "t5:x"), (adapted, "mine:z"), (adapted, "z"), (f"{adapted}/models/z", "t5")):
        with pytest.raises(openai.NotFoundError):
            completed(url, name)


def test_the_names_are_not_told_without_the_key(start):
    server = start(several(secret=Signer("A")), api_keys=(b"key",))
    for path in ("/models/c/health", "/models/c/info", "/v1/models/c", "/v1/models", "/languages"):
        assert server.call(path)[0] == 401
    assert server.call("/health") == (200, {})


def translator(word, *pairs):
    return Signer(word, languages=language_names.of_pairs([Pair(*pair, f"{pair[1]} ") for pair in pairs]))


def test_a_folder_of_translators_is_one_translator(start):
    any_two = Languages(language_names.named({"eng_Latn": 5, "deu_Latn": 6, "jpn_Jpan": 7}))
    models = {
        "broad": Signer("BROAD", languages=any_two),
        "de-en": translator("DEEN", ("de", "en")),
        "en-de": translator("ENDE", ("en", "de")),
        "en-fr": translator("ENFR", ("en", "fr")),
        "en-fr-2": translator("ENFR", ("en", "fr")),
        "mul-en": translator("MULEN", (ANY, "en")),
        "other": Signer("OTHER"),
    }
    server = start(several(**models))
    client = libretranslatepy.LibreTranslateAPI(server.url)
    offered = {x["code"]: x["targets"] for x in client.languages()}
    assert offered == {"de": ["en", "ja"], "en": ["de", "fr", "ja"], "fr": ["en"], "ja": ["de", "en"]}
    asked = [("en", "de"), ("German", "en-GB"), ("ja", "en"), ("fr", "en"), ("auto", "en")]
    signers = [client.translate("hi", *pair).split()[0] for pair in asked]
    assert signers == ["ENDE", "DEEN", "BROAD", "MULEN", "MULEN"]
    assert (
        server.raw("/translate", {"q": "hi", "source": "en", "target": "ja"})[0].headers["X-Model-Name"]
        == "broad"
    )
    for source, target, cause in (
        ("fr", "de", "no model translates 'fr' to 'de'"),
        ("auto", "de", "name the source"),
        ("en", "", "name the target"),
        ("en", "fr", "'en-fr', 'en-fr-2' all translate"),
    ):
        status, reply = server.call("/translate", {"q": "hi", "source": source, "target": target})
        assert (status, cause in reply["error"]) == (400, True)
    assert [x["code"] for x in server.call("/models/de-en/languages")[1]] == ["de", "en"]


def test_a_model_whose_queue_is_full_leaves_room_for_the_others(start):
    typists = {name: Typist() for name in "abc"}
    server = start(several(**typists), max_queue=4)
    held = []
    for name, places in (("a", 4), ("b", 2)):
        held += [
            server.pool.submit(server.call, f"/models/{name}/generate", {"inputs": "~"})
            for _ in range(places)
        ]
        until(lambda name=name, places=places: len(typists[name].futures) == places)
        assert server.call("/v1/completions", {"model": name, "prompt": "a"})[0] == 429
    assert server.call("/models/c/generate", {"inputs": "hi"}) == (200, {"generated_text": "hi"})
    assert [server.metric("t5_slots_in_use", model=name) for name in "abc"] == [4, 2, 0]
    for typist in typists.values():
        typist.go.set()
    assert {reply.result()[0] for reply in held} == {200}
    assert server.call("/models/a/generate", {"inputs": "hi"})[0] == 200


def test_metrics_and_the_log_name_the_model_and_the_version(start, capsys):
    catalog = several(a=Typist())
    catalog.serve(Version(Typist(), 7, name="b"))
    server = start(catalog, log_requests=True)
    for name in ("a", "b", "b", "made up"):
        server.call("/v1/completions", {"model": name, "prompt": "four"})
    until(lambda: server.metric("t5_requests_total") == 4)
    assert (
        server.metric("t5_requests_total", model="b", version="7", route="/v1/completions", status="200") == 2
    )
    assert server.metric("t5_requests_total", model="", status="404") == 1
    assert server.metric("t5_output_tokens_total", model="a", version="1") == 4
    assert server.metric("t5_model_version", model="b") == 7
    lines = map(json.loads, capsys.readouterr().err.splitlines())
    assert [(x.get("model"), x.get("version")) for x in lines] == [("a", 1), ("b", 7), ("b", 7), (None, None)]


class Signers(Loader):
    def open(self, version, placement):
        if (word := pathlib.Path(version, "word").read_text()) == "damaged":
            raise OSError("it is damaged")
        return Typist() if word == "typist" else Signer(word, adapters=word.split(":")[1:])


@pytest.fixture
def publish(tmp_path):
    def run(name, word):
        destination = publishing.Destination(str(tmp_path / name))
        with destination.staging() as staged:
            pathlib.Path(staged, "word").write_text(word)
            manifest.write(staged, {})
            return destination.publish(staged)

    return run


def test_paths_name_their_models(publish, tmp_path, capsys):
    def found(*paths, **settings):
        finder = Finder([str(tmp_path / path) for path in paths], Signers(), Settings(**settings))
        return {name: str(pathlib.Path(path).relative_to(tmp_path)) for name, path in finder.found.items()}

    for name in ("all/a", "all/a", "all/b", "all/.hidden", "all/a b", "c", "more/a"):
        publish(name, "word")
    shutil.copytree(tmp_path / "c/1", tmp_path / "all/bare")
    (tmp_path / "all/logs").mkdir()
    assert found("all") == {"a": "all/a/2", "b": "all/b/1", "bare": "all/bare"}
    assert ["a b cannot name a model" in x for x in capsys.readouterr().err.splitlines()] == [True, False]
    assert found("all/a/1", "c/") == {"a": "all/a/1", "c": "c/1"}
    assert found("more", "c") == {"a": "more/a/1", "c": "c/1"}
    assert found("all/a") == {"t5": "all/a/2"}
    for paths, settings, cause in (
        (["all/a", "more/a"], {}, "both called a"),
        (["all", "more"], {}, "both called a"),
        (["c", "typo"], {}, "typo is not a local directory"),
        (["all/logs"], {}, "holds no ONNX export"),
        (["all"], {"model_name": "x"}, "--model_name"),
    ):
        with pytest.raises(CannotServe, match=cause):
            found(*paths, **settings)


def test_no_model_in_a_folder_hides_the_others_or_passes_for_another(publish, tmp_path, capsys):
    def finder():
        return Finder([str(tmp_path / "all")], AnyExportLoader(), Settings())

    publish("all/triton", "word")
    (tmp_path / "all/triton/config.pbtxt").touch()
    assert not finder().has_several
    publish("all/a", "word")
    running = finder()
    shutil.copytree(tmp_path / "all/a/1", tmp_path / "all/2")
    assert running.look_again() == ["a", "triton"]
    assert "all/2 is a version" in capsys.readouterr().err
    assert finder().found == {"t5": str(tmp_path / "all/2")}
    assert f"not served: {tmp_path}/all/a, {tmp_path}/all/triton" in capsys.readouterr().err


def test_a_stray_folder_is_left_alone_for_longer_than_a_look_takes(publish, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_REST_AFTER_A_LOOK", 1e12)
    publish("a", "word")
    (tmp_path / "stray").mkdir()
    finder = Finder([str(tmp_path)], Signers(), Settings())
    for name in ("b", "stray"):
        publish(name, "word")
    assert finder.look_again() == ["a", "b"]
    monkeypatch.setattr(loading.time, "monotonic", lambda: 1e15)
    assert finder.look_again() == ["a", "b", "stray"]


def test_retired_versions_leave_the_metrics_and_a_server_without_models_is_unwell(start, publish, tmp_path):
    for name in "ab":
        publish(name, "word")
    finder = Finder([str(tmp_path)], Signers(), Settings())
    server = start(process._loaded(finder, Settings()), Watcher(finder, Settings()))

    def switch_to(number):
        publish("a", "word")
        server.wait_until(lambda: server.metric("t5_model_version", model="a") == number)

    for name in "ab":
        server.call(f"/models/{name}/generate", {"inputs": "hi"})
    until(lambda: server.metric("t5_requests_total") == 2)
    switch_to(2)
    assert server.metric("t5_requests_total", model="a", version="1") == 1
    server.loop.now += 4000
    switch_to(3)
    assert b'model="a",version="1"' not in server.raw("/metrics")[1]
    assert [server.metric("t5_requests_total", model=name) for name in "ab"] == [0, 1]
    for name in "ab":
        shutil.rmtree(tmp_path / name)
    server.wait_until(lambda: server.call("/health")[0] == 503)


def test_reload_follows_versions_and_folders_and_a_damaged_model_stops_no_other(start, publish, tmp_path):
    for name, word in (("a", "A1"), ("b", "damaged"), ("held", "typist")):
        publish(f"all/{name}", word)
    finder = Finder([str(tmp_path / "all")], Signers(), Settings())
    server = start(process._loaded(finder, Settings()), Watcher(finder, Settings()))

    def answers():
        replies = (server.call(f"/models/{name}/generate", {"inputs": ""}) for name in "abc")
        return [reply["generated_text"].strip() if status == 200 else status for status, reply in replies]

    assert (answers(), server.call("/health")[0]) == (["A1", 503, 404], 200)
    for name, word in (("a", "damaged"), ("b", "B2"), ("c", "C1")):
        publish(f"all/{name}", word)
    server.wait_until(lambda: answers() == ["A1", "B2", "C1"])
    server.wait_until(lambda: server.metric("t5_reloads_total", model="a", result="refused"))

    typist = server.server.catalog.current["held"].model
    slow = server.pool.submit(server.call, "/v1/completions", {"model": "held", "prompt": "a~"})
    until(lambda: typist.futures)
    closed, typist.close = [], lambda: closed.append(True)
    for name in ("held", "c"):
        shutil.rmtree(tmp_path / "all" / name)
    publish("all/a", "A3")
    server.wait_until(lambda: answers() == ["A3", "B2", 404])
    assert ([x["id"] for x in server.call("/v1/models")[1]["data"]], closed) == (["a", "b"], [])
    typist.go.set()
    assert slow.result()[1]["choices"][0]["text"] == "a~"
    until(lambda: closed)

    (tmp_path / "all").rename(tmp_path / "unmounted")
    for _ in range(20):
        server.wait(1)
        assert answers() == ["A3", "B2", 404]


def test_a_new_version_may_retire_some_adapters_but_not_all(start, publish):
    finder = Finder([publish("a", "A:x:y")], Signers(), Settings())
    server = start(process._loaded(finder, Settings()), Watcher(finder, Settings()))
    publish("a", "A")
    server.wait_until(lambda: server.metric("t5_reloads_total", result="refused"))
    publish("a", "A:y")
    server.wait_until(lambda: server.current.adapters == ("y",))


def test_an_exports_own_server_takes_a_folder_of_real_exports(onnx_export, tmp_path):
    for name in ("good", "other", "damaged"):
        shutil.copytree(onnx_export, tmp_path / name / "1")
    (tmp_path / "damaged/1/weights.bin").write_bytes(b"cut off")
    command = [sys.executable, "-B", "-m", "t5_runtime.serve", tmp_path, "--port=0", "--cache_tokens=256"]
    alone = t5_export.load(onnx_export, threads=1)
    with started(command, cwd=onnx_export) as server:
        server.wait_for("not serving damaged: .*weights.bin has changed")
        for name in ("good", "other"):
            reply = openai_client(server.url).completions.create(model=name, prompt=list(PROMPTS))
            assert [x.text for x in reply.choices] == [x["outputs"][0] for x in alone.generate(PROMPTS)]
        assert server.call("/v1/models/damaged")[0] == 503
