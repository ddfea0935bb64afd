"""After any fault, earlier versions are whole, no half version shows, and the next run clears up."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

import t5_export
from t5_export import verification
from t5_export.artifacts import manifest, publishing
from t5_export.system import resources

# Exports for real, and stops to wait for a signal once the named function has returned.
PAUSING = """
import pkgutil, signal, sys
from t5_export import main
from t5_export.verification.oracles import transformers_oracle
# A test run that a shell started in the background inherits an ignored Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
transformers_oracle.is_usable = lambda model: False
module, name = sys.argv[1].rsplit(".", 1)
module = pkgutil.resolve_name("t5_export." + module)
original = getattr(module, name)
def pausing(*arguments):
    result = original(*arguments)
    print("paused", flush=True)
    sys.stdin.readline()
    return result
setattr(module, name, pausing)
sys.exit(main.main(sys.argv[2:]))
"""


@pytest.fixture
def export_dir(exports, tmp_path):
    shutil.copytree(exports["onnx"].path, tmp_path / "out" / "1")
    return tmp_path / "out"


@pytest.fixture
def export(in_process, checkpoint):
    return lambda directory, source=checkpoint: t5_export.export(
        source, directory, target="onnx", max_decode_length=4
    )


@contextlib.contextmanager
def paused_after(function, checkpoint, export_dir):
    flags = [
        f"--model_dir={checkpoint}",
        f"--export_dir={export_dir}",
        "--target=onnx",
        "--max_decode_length=4",
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", PAUSING, function, *flags], text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "paused\n"
            yield process
        finally:
            process.kill()


def entries(directory):
    return sorted(name for name in os.listdir(directory) if not name.startswith(".t5_export-claim-"))


def assert_whole(export_dir, *versions):
    assert [os.path.basename(path) for path in publishing.versions(str(export_dir))] == list(versions)
    for version in versions:
        assert not manifest.damaged_files(str(export_dir / version), manifest.read(str(export_dir / version)))


@pytest.mark.parametrize(
    "stage",
    [
        "system.resources.require",
        "system.isolation.run",
        "artifacts.manifest.write",
        "artifacts.publishing._claim",
    ],
)
def test_kill_9(export, checkpoint, export_dir, stage):
    with paused_after(stage, checkpoint, export_dir) as process:
        process.kill()
    assert_whole(export_dir, "1")
    assert len(entries(export_dir)) == 2
    export(export_dir)
    assert entries(export_dir) == ["1", "3" if stage.endswith("claim") else "2"]


def test_a_worker_does_not_outlive_a_killed_parent():
    work = "import time; from t5_export.system import progress; progress.say('up'); time.sleep(600)"
    code = f"from t5_export.system import isolation; isolation.run(exec, {work!r})"
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE) as parent:
        assert parent.stderr.readline() == b"up\n"
        (worker,) = psutil.Process(parent.pid).children()
        parent.kill()
    with contextlib.suppress(psutil.TimeoutExpired):
        worker.wait(20)
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE


def test_a_worker_that_is_killed_is_explained():
    from t5_export.system import isolation

    with pytest.raises(t5_export.ExportError, match="want of memory"):
        isolation.run(exec, "import os; os.kill(os.getpid(), 9)")


def test_ctrl_c(checkpoint, export_dir):
    with paused_after("system.isolation.run", checkpoint, export_dir) as process:
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=60) == 130
        assert "Traceback" not in process.stderr.read()
    assert entries(export_dir) == ["1"]


def test_two_exports_at_once(export, checkpoint, export_dir):
    with paused_after("artifacts.manifest.write", checkpoint, export_dir) as first:
        export(export_dir)
        assert first.communicate("\n")[0] == f"{export_dir}/3\n"
    assert_whole(export_dir, "1", "2", "3")


def test_a_version_number_taken_at_the_last_moment(export, export_dir, monkeypatch):
    stale, first_unused = [1], publishing.first_unused
    monkeypatch.setattr(publishing, "first_unused", lambda path: stale.pop() if stale else first_unused(path))
    assert export(export_dir).path == str(export_dir / "2")
    assert_whole(export_dir, "1", "2")


@pytest.fixture
def small_disk(exports, tmp_path):
    """A real file system with one version on it, and no room for another."""
    size = exports["onnx"].size * 3 // 2
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", tmp_path], capture_output=True
    ).returncode:
        pytest.skip("mounting a tmpfs needs root")
    shutil.copytree(exports["onnx"].path, tmp_path / "1")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.may_skip
def test_a_full_disk(export, small_disk, monkeypatch):
    with pytest.raises(t5_export.InputError, match="needs .* of disk"):
        export(small_disk)
    monkeypatch.setattr(resources, "require", lambda *_: None)  # As if another program filled it meanwhile.
    with pytest.raises(t5_export.InputError, match="the disk filled up"):
        export(small_disk)
    assert entries(small_disk) == ["1"]
    subprocess.run(["mount", "-o", "remount,size=50m", small_disk], check=True)
    export(small_disk)
    assert_whole(small_disk, "1", "2")


@pytest.mark.may_skip
def test_a_read_only_directory(export, small_disk):
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    with pytest.raises(t5_export.InputError, match="cannot write to .*Read-only"):
        export(small_disk)
    assert_whole(small_disk, "1")


def test_too_little_memory_is_said_before_the_work(export, tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: 10**8)
    with pytest.raises(t5_export.InputError, match="needs 1.0 GB of memory, and 100.0 MB is available"):
        export(tmp_path)


@pytest.mark.parametrize(
    ("moment", "fault", "message"),
    [
        ("prepare", os.remove, "model.safetensors"),
        ("close", os.remove, "disappeared"),
        ("close", lambda path: os.utime(path, (1, 1)), "changed during the export"),
    ],
)
def test_a_checkpoint_that_training_touches(
    export, checkpoint, export_dir, tmp_path, monkeypatch, moment, fault, message
):
    """The verifier is prepared before the export is written, and closed once that has passed."""
    source, verifier_for = shutil.copytree(checkpoint, tmp_path / "run"), verification.verifier_for

    def touching(*arguments):
        verifier = verifier_for(*arguments)
        step = getattr(verifier, moment)
        setattr(verifier, moment, lambda *x: (step(*x), fault(source / "model.safetensors"))[0])
        return verifier

    monkeypatch.setattr(verification, "verifier_for", touching)
    with pytest.raises(t5_export.InputError, match=message):
        export(export_dir, source)
    assert entries(export_dir) == ["1"]
