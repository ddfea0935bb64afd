"""LibreTranslate's routes, with its own client."""

import contextlib
import dataclasses
import json
import string
import threading
import urllib.error

import pytest

import t5_export
from t5_export.artifacts.serving import AnyExportLoader
from t5_export.runtime.documents import protection, sentences
from t5_export.runtime.server import application, concurrency
from t5_export.runtime.server.protocols import libretranslate
from t5_export.runtime.server.settings import Settings
from tests.fixtures.exports import LENGTH, no_workers
from tests.runtime.server.harness import PREDICT, Interpreter, until

libretranslatepy = pytest.importorskip("libretranslatepy")


def client_of(server, key=None):
    return libretranslatepy.LibreTranslateAPI(server.url, key)


def test_a_document_comes_back_whole_in_the_language_that_was_asked_for(start):
    model = Interpreter()
    client = client_of(start(model.served()))
    listed = {entry["code"]: (entry["name"], entry["targets"]) for entry in client.languages()}
    assert listed == {"en": ("English", ["de", "fr"]), "de": ("German", ["en"]), "fr": ("French", [])}
    document = "Hello, {name}! Größer & 1+1.\r\n\r\n- Bye now."
    assert client.translate(document, "en", "de") == "HELLO, {name}! GRÖSSER & 1+1.\r\n\r\n- BYE NOW."
    assert "Bye now." in model.asked
    assert client.translate("Bye Now.", "en", "fr") == "bye now."


def test_a_catalog_gets_the_target_language_and_a_broken_one_is_refused(start):
    server, fields = start(Interpreter().served()), {"source": "en", "target": "de", "format": "po"}
    status, reply = server.call("/translate", {"q": 'msgid "Bye now."\nmsgstr ""', **fields})
    assert status == 200 and "Language: de" in reply["translatedText"]
    assert reply["translatedText"].endswith('#, fuzzy\nmsgid "Bye now."\nmsgstr "BYE NOW."')
    assert server.call("/translate", {"q": "Bye now.", **fields})[0] == 400


def test_a_real_export_gives_what_its_translate_method_does(server, exports, onnx_export):
    is_onnx = server.current.gives_tokens
    model = t5_export.load(onnx_export if is_onnx else exports["saved_model"].path)
    document = "The house is wonderful. Why does it rain?\n\nA fox.\n\n東京"
    [found] = model.translate([document], details=True)
    assert server.call("/translate", {"q": document}) == (
        200,
        {"translatedText": found["text"], "doubts": found["doubts"]},
    )
    assert found["doubts"][-1]["source"] == "東京"
    status, reply = server.call("/translate", {"q": document, "source": "en", "target": "ja"})
    assert status == 400 and "--target_language" in reply["error"]


@pytest.mark.parametrize("target", ["onnx", pytest.param("saved_model", marks=pytest.mark.thorough)])
def test_a_labelled_export_translates_only_its_own_pair(start, checkpoint, onnx_export, tmp_path, target):
    labels = {"source_language": "English", "target_language": "pt-br"}
    with no_workers():
        path = t5_export.export(checkpoint, tmp_path, target=target, max_decode_length=LENGTH, **labels).path
    client = client_of(start(AnyExportLoader().load(path, Settings(threads=1))))
    assert [(x["code"], x["targets"]) for x in client.languages()] == [("en", ["pt"]), ("pt", [])]
    [expected] = t5_export.load(onnx_export).translate(["A fox."])
    assert (
        client.translate("A fox.", "en-GB", "pt") == client.translate("A fox.", "auto", "pt-BR") == expected
    )
    for pair in (("en", "de"), ("pt", "en")):
        with pytest.raises(urllib.error.HTTPError, match="400"):
            client.translate("A fox.", *pair)


def test_fields_may_come_in_the_address(start):
    server = start(Interpreter().served(), api_keys=(b"key",))
    path = "/translate?api_key=key&source=en-US&target=de-DE"
    for reply in (
        server.call(path + "&q=gr%C3%BCn+1%2B1", ""),
        server.call(path, "q=gr%C3%BCn+1%2B1"),
        server.call(path + "&_=1&tag=a&tag=b", {"q": "grün 1+1"}),
        server.call(path, {"q": "grün 1+1", "target": "de-DE"}),
    ):
        assert reply == (200, {"translatedText": "GRÜN 1+1", "doubts": []})
    assert server.call(path, {"q": "a", "target": "fr"})[0] == 400
    assert [server.call(f"/languages?api_key={key}")[0] for key in ("key", "ke")] == [200, 401]


def test_auto_is_told_the_one_language_that_the_model_reads(start):
    model = Interpreter()
    languages = dataclasses.replace(model.policy.languages, pairs=model.policy.languages.pairs[:2])
    model.policy = dataclasses.replace(model.policy, languages=languages)
    server, english = start(model.served()), {"confidence": 0, "language": "en"}
    for q, detected in (("a", english), (["a", "b"], [english] * 2)):
        _, reply = server.call("/translate", {"q": q, "source": "auto", "target": "de"})
        assert reply["detectedLanguage"] == detected


def test_json_may_hold_several_texts_markup_and_a_glossary(start):
    body = {"q": ["<p>A <b>big</b> cat.</p>", ""], "source": "en", "target": "de", "format": "html"}
    reply = start(Interpreter().served()).call(
        "/translate", body | {"glossary": {"cat": "Katze"}, "alternatives": 3}
    )
    texts = ["<p>A <b>BIG</b> Katze.</p>", ""]
    assert reply == (200, {"translatedText": texts, "doubts": [[], []], "alternatives": [[], []]})


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("q=a&source=en&target=es", "unknown target 'es'"),
        ("q=a&source=de&target=fr", "does not translate de to fr"),
        ("q=a&source=auto&target=de", "cannot detect"),
        ("q=a&source=en", "target_language is missing"),
        ("source=en&target=de", "q is missing"),
        ("q=a&q=b&target=de", "each field once"),
        ("q=%ff&target=de", "UTF-8"),
        ("q=a&target=de&format=pdf", "format must be"),
        ('{"q": 7}', "q: expected text or a list, got a whole number"),
    ],
)
def test_a_bad_request_gets_its_cause(start, body, cause):
    status, reply = start(Interpreter().served()).call("/translate", body)
    assert status == 400 and cause in reply["error"]


def test_the_key_may_come_in_a_small_body(start):
    server = start(Interpreter().served(), api_keys=(b"key",))
    assert client_of(server, "key").translate("a", "en", "de") == "A" and client_of(server, "key").languages()
    for key, text in ((None, "a"), ("ke", "a"), ("key", "a" * application.MAX_BODY_WITH_KEY)):
        with pytest.raises(urllib.error.HTTPError, match="401"):
            client_of(server, key).translate(text, "en", "de")
    assert server.call(PREDICT, {"instances": ["a"], "api_key": "key"})[0] == 401


def test_many_documents_wait_together_and_a_hang_up_stops_their_work(start):
    model = Interpreter()
    model.go.clear()
    server = start(model.served())
    first = server.pool.submit(client_of(server).translate, "First.", "en", "de")
    until(lambda: model.asked)
    with contextlib.ExitStack() as stack:
        for _ in range(40):  # More than asyncio has threads.
            connection = stack.enter_context(contextlib.closing(server.connect()))
            connection.request("POST", "/translate", json.dumps({"q": "Gone.", "target": "de"}))
        until(lambda: server.metric("t5_requests_in_flight") == 41)
        until(lambda: server.model.activity().waiting_rows >= 40)
    until(lambda: server.metric("t5_requests_in_flight") == 1 and not server.model.activity().waiting_rows)
    model.go.set()
    assert first.result() == "FIRST." and "Gone." not in model.asked


def test_a_document_keeps_its_place_until_its_work_has_stopped_after_a_hang_up(start, monkeypatch):
    split, go, ranges = [], threading.Event(), sentences.ranges

    def held(text, language):
        split.append(text)
        assert go.wait(60)
        return ranges(text, language)

    monkeypatch.setattr(sentences, "ranges", held)
    server, other = start(Interpreter().served(), max_queue=1), {"instances": ["a"]}
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", "/translate", json.dumps({"q": "One.\n\n" * 100, "target": "de"}))
        until(lambda: split)
    until(lambda: not server.metric("t5_requests_in_flight"))
    status_meanwhile = server.call(PREDICT, other)[0]
    go.set()
    until(lambda: server.call(PREDICT, other)[0] == 200)
    assert (status_meanwhile, split) == (429, ["One."])


def test_a_long_passage_is_searched_in_windows_that_lose_no_placeholder(start, monkeypatch):
    monkeypatch.setattr(protection, "_WINDOW", 16)
    server, kept = start(Interpreter().served()), ["{name}", "https://example.org/" + "a" * 40, "%(count)d"]
    for gap in range(1, 40):
        word = (string.ascii_lowercase + string.ascii_lowercase[::-1])[:gap]
        text, expected = ("".join(f"{own} {span} " for span in kept) for own in (word, word.upper()))
        assert server.call("/translate", {"q": text, "target": "de"})[1]["translatedText"] == expected


def test_large_documents_are_bounded_alone_and_together(start, monkeypatch):
    monkeypatch.setattr(libretranslate, "MAX_CHARACTERS", 30_000)
    monkeypatch.setattr(concurrency, "MAX_DOCUMENT_CHARACTERS", 30_000)
    model = Interpreter()
    model.go.clear()
    server, body = start(model.served()), {"q": "One." + " " * 29_996, "target": "de"}
    assert server.call("/translate", body | {"glossary": {"a": "b"}})[0] == 413
    first = server.pool.submit(server.call, "/translate", body)
    until(lambda: model.asked)
    assert server.call("/translate", body)[0] == 429
    assert server.call("/translate", {"q": "12", "target": "de", "format": "pdf"})[0] == 400  # It was let in.
    model.go.set()
    assert first.result()[0] == server.call("/translate", body)[0] == 200
