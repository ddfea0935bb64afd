"""Which version `--reload` serves."""

import dataclasses
import pathlib
import shutil
import threading
import weakref

import pytest

from t5_export.artifacts import manifest, publishing
from t5_export.artifacts.serving import AnyExportLoader
from t5_export.runtime.api.signatures import Signature
from t5_export.runtime.server.loading import Finder, Loader, Version
from t5_export.runtime.server.reloading import Watcher
from t5_export.runtime.server.settings import Settings
from tests.runtime.server.harness import GENERATE, PREDICT, TEXT, Typist, until

# By the word in a version's file.
SIGNATURES = {
    "fewer outputs": {
        **Typist.signatures,
        "generate": dataclasses.replace(GENERATE, outputs={"outputs": TEXT}),
    },
    "fewer signatures": {"serving_default": Typist.signatures["serving_default"]},
    "a new input": {
        **Typist.signatures,
        "serving_default": Signature({"inputs": TEXT, "key": TEXT}, {"outputs": TEXT}),
    },
    "more signatures": {**Typist.signatures, "again": GENERATE},
}


class Typists(Loader):
    def __init__(self):
        self.loads = []

    def load(self, version, settings, **_):
        typist = Typist()
        typist.word = pathlib.Path(version, "word").read_text()
        typist.signatures = SIGNATURES.get(typist.word, Typist.signatures)
        self.loads.append(typist.word)
        return Version(typist, int(pathlib.Path(version).name), self.identity(version))


@pytest.fixture
def publish(tmp_path):
    def run(word):
        destination = publishing.Destination(str(tmp_path / "prod"))
        with destination.staging() as staged:
            pathlib.Path(staged, "word").write_text(word)
            manifest.write(staged, {})
            return pathlib.Path(destination.publish(staged))

    return run


@pytest.fixture
def reloading(start, publish):
    first, loader = str(publish("first")), Typists()
    server = start(loader.load(first, None), Watcher(Finder([first], loader, Settings()), Settings()))
    server.loads = loader.loads
    server.wait_for = lambda word: server.wait_until(lambda: server.current.word == word)
    return server


def test_moving_a_version_away_rolls_back_and_its_fix_gets_a_new_number(reloading, publish, tmp_path):
    bad = publish("bad")
    reloading.wait_for("bad")
    bad.rename(tmp_path / "withdrawn")
    reloading.wait_for("first")
    assert publish("fixed").name == "3"
    reloading.wait_for("fixed")
    assert reloading.raw("/health")[0].headers["X-Model-Version"] == "3"


def test_another_export_under_the_same_number_is_noticed(reloading, publish, tmp_path):
    by_hand = publish("copied in by hand")
    (tmp_path / "prod/1").rename(tmp_path / "withdrawn")
    by_hand.rename(tmp_path / "prod/1")
    reloading.wait_for("copied in by hand")
    assert reloading.metric("t5_model_version") == 1


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("fewer outputs", "its generate has no output scores"),
        ("fewer signatures", "it has no signature generate"),
        ("a new input", "its serving_default takes inputs, key and not inputs"),
    ],
)
def test_a_version_that_would_break_clients_is_refused(reloading, publish, capsys, word, cause):
    publish(word)
    reloading.wait_until(lambda: reloading.metric("t5_reloads_total", result="refused"))
    reloading.wait(200)
    assert cause in capsys.readouterr().err
    assert reloading.metric("t5_model_version") == 1
    publish("more signatures")
    reloading.wait_for("more signatures")
    assert reloading.loads == ["first", word, "more signatures"]


def test_a_request_ends_on_the_version_that_it_began_on(reloading, publish):
    closed = threading.Event()
    reloading.model.close = closed.set
    slow = reloading.pool.submit(reloading.raw, PREDICT, {"instances": ["a~"]})
    until(lambda: reloading.model.futures)
    publish("second")
    reloading.wait_for("second")
    assert not closed.is_set()
    reloading.model.go.set()
    assert (slow.result()[0].status, slow.result()[0].headers["X-Model-Version"]) == (200, "1")
    assert closed.wait(60)


def test_an_earlier_version_is_freed(onnx_export, tmp_path, start):
    first = shutil.copytree(onnx_export, tmp_path / "1")
    chosen, loader = Settings(threads=1), AnyExportLoader()
    server = start(loader.load(str(first), chosen), Watcher(Finder([str(first)], loader, chosen), chosen))
    del server.model
    for version in (2, 3):
        earlier = weakref.ref(server.current)
        assert server.events("/generate_stream", {"inputs": "a"})
        assert server.call("/translate", {"q": "a"})[0] == 200
        assert server.call("/predict", {"instances": ["a fox " * 200]})[0] == 400
        shutil.copytree(first, tmp_path / "staged").rename(tmp_path / str(version))
        server.wait_until(lambda earlier=earlier: earlier() is None)
