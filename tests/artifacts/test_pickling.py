"""A loaded model travels to other processes as its path."""

import multiprocessing
import os
import pickle
import shutil

import pytest

import t5_export
from t5_export.artifacts import loading, manifest, references
from t5_export.runtime.api.calls import Placement
from tests.builders.huggingface import PROMPTS

BATCHES = [PROMPTS[:2], PROMPTS[2:]]


def in_pool(method, function):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.map_async(function, BATCHES, chunksize=1).get(120)


@pytest.mark.parametrize(
    ("target", "method"),
    [("onnx", "fork"), ("onnx", "spawn"), pytest.param("saved_model", "spawn", marks=pytest.mark.thorough)],
)
def test_a_model_works_in_a_pool(runtimes, reference, target, method):
    assert in_pool(method, runtimes[target].predict) == [reference.generate(batch)[0] for batch in BATCHES]


def test_a_saved_model_refuses_a_forked_child_and_does_not_hang(runtimes):
    model = runtimes["saved_model"]
    with pytest.raises(t5_export.ExportError, match='get_context."spawn"'):
        in_pool("fork", model.predict)

    def use_the_inherited_one():
        with pytest.raises(t5_export.ExportError, match="forked"):
            model.predict(PROMPTS)

    child = multiprocessing.get_context("fork").Process(target=use_the_inherited_one, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0 and model.predict(PROMPTS)


def test_a_pickle_names_one_version_and_loads_it_once(exports, reference, tmp_path, monkeypatch):
    shutil.copytree(exports["onnx"].path, tmp_path / "t5" / "1")
    monkeypatch.chdir(tmp_path)
    stored = pickle.dumps(t5_export.load("t5", threads=1, providers=["CPUExecutionProvider"]))
    shutil.copytree(exports["onnx"].path, tmp_path / "t5" / "2")
    monkeypatch.chdir("/")
    loads, open_version = [], loading.open
    monkeypatch.setattr(loading, "open", lambda *x, **named: loads.append(x) or open_version(*x, **named))
    copies = [pickle.loads(stored), pickle.loads(pickle.dumps(pickle.loads(stored)))]
    assert len(stored) < 1000 and not loads
    expected = reference.generate(PROMPTS)[0]
    assert copies[0].predict(PROMPTS) == expected and "".join(copies[1].stream(PROMPTS[0])) == expected[0]
    assert loads == [
        (os.path.realpath(tmp_path / "t5" / "1"), Placement(1, providers=["CPUExecutionProvider"]))
    ]


def test_someone_else_s_saved_model_is_known_by_its_content(sound_model, tmp_path):
    copy = shutil.copytree(sound_model, tmp_path / "copy", copy_function=shutil.copy)
    assert references.fingerprint(str(copy)) == references.fingerprint(str(sound_model))
    (copy / "variables" / "variables.index").write_bytes(b"other weights")
    assert references.fingerprint(str(copy)) != references.fingerprint(str(sound_model))


def test_a_worker_refuses_a_missing_or_replaced_export(exports, tmp_path):
    path = shutil.copytree(exports["onnx"].path, tmp_path / "1")
    copy = pickle.loads(pickle.dumps(t5_export.load(path)))
    (path / "requirements.txt").write_text("another export")
    manifest.write(str(path), {})
    with pytest.raises(t5_export.InputError, match="another export"):
        copy.predict(PROMPTS)
    shutil.rmtree(path)
    with pytest.raises(t5_export.InputError, match="same path"):
        copy.predict(PROMPTS)
