"""Checkpoints, exports and tables in gs:// and s3://, through the real clients and against emulators."""

import concurrent.futures
import gc
import glob
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time

import fsspec
import pytest

import t5_export
from t5_export import InputError, main
from t5_export.artifacts import layout, loading, manifest, publishing
from t5_export.system import files
from tests.builders import mesh
from tests.fixtures.buckets import ZONAL_BUCKET
from tests.runtime.server import harness

PUBLISH_UNTIL_KILLED = """
import itertools, os, signal, sys
from t5_export.artifacts import publishing
from t5_export.system import files

copy, count = files.copy, itertools.count(1)
def copy_and_count(source, destination):
    copy(source, destination)
    if next(count) == int(sys.argv[3]):
        os.kill(os.getpid(), signal.SIGKILL)
files.copy = copy_and_count
publishing.Destination(sys.argv[2]).publish(sys.argv[1])
"""


def only(scheme):
    return pytest.mark.parametrize("bucket", [scheme], indirect=True)


def put(directory, url):
    for name in files.walk(str(directory)):
        files.copy(os.path.join(directory, name), f"{url}/{name}")
    return url


def contents(directory):
    return {name: files.read_bytes(f"{directory}/{name}") for name in files.walk(str(directory))}


def staged(directory, text):
    (directory / "variables").mkdir(parents=True)
    for name in ("a", "saved_model.pb", "variables/data"):
        (directory / name).write_text(f"{name} of {text}")
    return str(directory)


@pytest.fixture
def leftovers(tmp_path, monkeypatch):
    """Lists the downloads that are on the disk."""
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    return lambda: glob.glob(f"{scratch}/.t5_export*")


@pytest.fixture
def few_files(exports, tmp_path):
    """The ONNX export without its own runtime, whose many files each cost several requests."""
    path = exports["onnx"].path
    copy = shutil.copytree(path, str(tmp_path / "1"), ignore=shutil.ignore_patterns(layout.RUNTIME_PACKAGE))
    manifest.write(copy, manifest.read(copy))
    return copy


@pytest.mark.in_ci
def test_a_hugging_face_checkpoint_goes_from_a_bucket_to_a_bucket(
    bucket, checkpoint, reference, in_process, leftovers
):
    source, options = put(checkpoint, f"{bucket}/run"), {"target": "onnx", "max_decode_length": 16}
    result = t5_export.export(source, f"{bucket}/out", **options)
    record = files.read_json(f"{result.path}/{layout.MANIFEST}")
    assert "transformers" in json.dumps(record["verification"]) and "scratch" not in json.dumps(record)
    assert t5_export.export(source, f"{bucket}/out", reuse=True, **options).path == result.path
    assert not leftovers()
    model = t5_export.load(f"{bucket}/out", threads=1)
    assert model.predict(["Hello world"]) == reference.generate(["Hello world"])[0]
    del model
    gc.collect()
    assert not leftovers()


@only("s3")
def test_a_mesh_checkpoint_is_read_from_a_bucket(bucket):
    from tests.fixtures.mesh import read

    local = read(mesh.model_dir("t5.1.1"))
    remote = read(put(mesh.model_dir("t5.1.1"), bucket))
    assert (remote.architecture, remote.vocabulary) == (local.architecture, local.vocabulary)
    assert all((remote.tensors[name].read() == x.read()).all() for name, x in local.tensors.items())


def test_an_error_names_the_file_in_the_bucket(bucket, checkpoint, in_process):
    files.copy(f"{checkpoint}/config.json", f"{put(checkpoint, bucket)}/model.safetensors")
    with pytest.raises(InputError) as refusal:
        t5_export.export(bucket, f"{bucket}/out")
    assert f"{bucket}/model.safetensors is not a safetensors file" in str(refusal.value)


def test_no_version_shows_until_every_byte_is_in_the_bucket(bucket, monkeypatch, tmp_path):
    copy, seen = files.copy, []

    def observed(source, destination):
        copy(source, destination)
        if not files.is_remote(source):
            assert publishing.versions(bucket) == []
        seen.append(destination)

    monkeypatch.setattr(files, "copy", observed)
    version = publishing.Destination(bucket).publish(staged(tmp_path, "one"))
    assert contents(version) == contents(tmp_path) and seen[-1] == f"{version}/saved_model.pb"


@pytest.mark.parametrize(("bucket", "copies"), [("s3", 2), ("gs", 7)], indirect=["bucket"])
def test_a_killed_export_is_never_served_and_is_cleared_later(bucket, copies, monkeypatch, tmp_path):
    """It dies in the upload, or while the version is being filled."""
    first = publishing.Destination(bucket).publish(staged(tmp_path / "1", "one"))
    command = [sys.executable, "-c", PUBLISH_UNTIL_KILLED, staged(tmp_path / "2", "two"), bucket, str(copies)]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert loading.find_version(bucket) == first and len(publishing.versions(bucket)) == 1 + (copies > 5)

    def remains():
        return [name for name, content in contents(bucket).items() if content.endswith(b"two")]

    second = publishing.Destination(bucket).publish(str(tmp_path / "1"))
    assert remains(), "an upload that may still be running is left alone"
    next_month = time.time() + 30 * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: next_month)
    third = publishing.Destination(bucket).publish(str(tmp_path / "1"))
    assert not remains() and publishing.versions(bucket) == [first, second, third]


def test_exports_in_the_same_second_get_a_version_each_and_no_number_returns(bucket, monkeypatch, tmp_path):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000.0)
    sources = [staged(tmp_path / name, name) for name in "abc"]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        versions = list(pool.map(publishing.Destination(bucket).publish, sources))
    assert list(map(contents, versions)) == list(map(contents, sources))
    files.remove_tree(max(versions))
    assert publishing.Destination(bucket).publish(sources[0]) > max(versions)


@only("gs")
@pytest.mark.parametrize("breaks_at", [2, 7])
def test_a_broken_connection_leaves_nothing(bucket, breaks_at, monkeypatch, tmp_path):
    copy, done = files.copy, []

    def breaking(source, destination):
        done.append(copy(source, destination))
        if len(done) == breaks_at:
            raise OSError("the connection broke")

    monkeypatch.setattr(files, "copy", breaking)
    with pytest.raises(OSError, match="broke"):
        publishing.Destination(bucket).publish(staged(tmp_path, "one"))
    assert not any(contents(bucket).values())


def test_a_write_that_fails_keeps_the_old_file(bucket):
    with files.open_binary(f"{bucket}/answers", "wb") as stream:
        stream.write(b"old")
    with pytest.raises(KeyboardInterrupt), files.open_binary(f"{bucket}/answers", "wb") as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert contents(bucket) == {"answers": b"old"}


@only("gs")
def test_a_saved_model_runs_from_a_bucket(bucket, exports, runtimes):
    publishing.Destination(bucket).publish(exports["saved_model"].path)
    assert t5_export.load(bucket, threads=1).predict(["Hello"]) == runtimes["saved_model"].predict(["Hello"])


@only("gs")
def test_a_server_switches_to_a_new_version_in_the_bucket(bucket, few_files, runtimes):
    publish = publishing.Destination(bucket).publish
    publish(few_files)
    with harness.serving(bucket, "--reload", "--host=127.0.0.1", "--port=0") as server:
        server.wait_for(f"Now serving version {os.path.basename(publish(few_files))}")
        status, reply = server.call(harness.PREDICT, {"instances": ["Hello"]})
    assert (status, [reply["predictions"][0]["outputs"]]) == (200, runtimes["onnx"].predict(["Hello"]))


def test_predict_reads_and_writes_a_bucket(bucket, few_files, runtimes):
    with files.open_binary(f"{bucket}/in.txt", "wb") as stream:
        stream.write(b"Hello\nGood morning\n")
    flags = [f"--input_file={bucket}/in.txt", f"--output_file={bucket}/out.txt"]
    assert main.main(["predict", put(few_files, f"{bucket}/model"), *flags]) == 0
    answers = runtimes["onnx"].predict(["Hello", "Good morning"])
    assert files.read_text(f"{bucket}/out.txt").splitlines() == answers


def test_a_missing_bucket_stops_the_export_before_its_work(bucket):
    missing = f"{bucket.partition(':')[0]}://no-such-bucket/models"
    with (
        pytest.raises(InputError, match="Check that the bucket exists"),
        publishing.Destination(missing).staging(),
    ):
        pass


def test_a_zonal_bucket_stops_the_export_before_its_work(gs_root):
    """Only gcsfs's default class asks what kind a bucket is."""
    destination = publishing.Destination(f"gs://{ZONAL_BUCKET}/models")
    with pytest.raises(InputError, match="Use one that is not zonal"), destination.staging():
        pass


@only("s3")
def test_a_bucket_that_refuses_a_copy_stops_the_export_before_its_work(bucket, monkeypatch):
    """So it goes for an account that may create objects and not read them."""
    client = type(fsspec.filesystem("s3"))

    async def refusing(self, source, destination):
        raise PermissionError("Access Denied") if await self._exists(source) else FileNotFoundError(source)

    monkeypatch.setattr(client, "_cp_file", refusing)
    client.clear_instance_cache()
    try:
        with pytest.raises(InputError, match="Access Denied"), publishing.Destination(bucket).staging():
            pass
    finally:
        client.clear_instance_cache()
    assert not contents(bucket)


@pytest.mark.parametrize("command", [["predict"], ["inspect"], ["--export_dir=out", "--model_dir"]])
def test_an_unknown_scheme_is_named(command, capsys):
    assert main.main([*command, "hdfs://127.0.0.1/models/t5"]) == 2
    assert "unknown scheme hdfs://" in capsys.readouterr().err
