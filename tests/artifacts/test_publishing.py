"""Publishing to a bucket, as a server that watches it would see it. A URL takes the same path as gs://."""

import json
import os
import pathlib
import subprocess
import sys
import time

import pytest
import tensorflow as tf

from t5_export.artifacts import publishing
from t5_export.system import files
from t5_export.tf_files import saved_model_files
from tests.builders import saved_models

C_LOADER = pathlib.Path(__file__).parents[1] / "exporters" / "saved_model" / "c_loader.py"


def after_each(monkeypatch, name, observe):
    real = getattr(files, name)
    monkeypatch.setattr(files, name, lambda source, target: real(source, target) or observe(target))


def test_no_version_shows_until_every_byte_is_in_the_bucket(monkeypatch, sound_model):
    bucket, seen, moved = "ram://publishing/t5", [], []
    after_each(monkeypatch, "copy", lambda _: seen.append(publishing.versions(bucket)))
    after_each(monkeypatch, "rename", moved.append)
    version = publishing.Destination(bucket).publish(sound_model)
    assert seen == [[]] * len(files.walk(sound_model))
    assert sorted(moved) == sorted(f"{version}/{name}" for name in files.walk(sound_model))
    assert moved[-1] == f"{version}/saved_model.pb"


@pytest.mark.skipif(sys.platform != "linux", reason="the libraries have other names there")
def test_the_cpp_loader_runs_what_was_published(tmp_path):
    model = saved_models.word_scorer(tmp_path / "model", through=lambda values: tf.as_string(values, 1))
    (tmp_path / "bucket").mkdir()
    version = publishing.Destination(f"file://{tmp_path}/bucket").publish(model).removeprefix("file://")
    assert os.listdir(tmp_path / "bucket") == [os.path.basename(version)]
    signature = saved_model_files.read_proto(version).meta_graphs[0].signature_def["serving_default"]
    ops = [x.name.removesuffix(":0") for x in (signature.inputs["words"], signature.outputs["values"])]
    done = subprocess.run(
        [sys.executable, "-I", C_LOADER, version, *ops, "two"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == ["2.5"]


@pytest.mark.parametrize("step", ["copy", "rename"])
def test_a_broken_connection_leaves_nothing(monkeypatch, sound_model, tmp_path, step):
    def break_off(_):
        raise OSError("the connection broke")

    after_each(monkeypatch, step, break_off)
    with pytest.raises(OSError, match="broke"):
        publishing.Destination(f"file://{tmp_path}").publish(sound_model)
    assert os.listdir(tmp_path) == []


def test_a_killed_upload_is_cleared_and_a_running_one_is_not(sound_model, tmp_path):
    killed, running = (tmp_path / f".t5_export-staging-{start}-{'a' * 32}" for start in (1, int(time.time())))
    killed.mkdir(), running.mkdir()
    publishing.Destination(f"file://{tmp_path}").publish(sound_model)
    assert (killed.exists(), running.exists()) == (False, True)
