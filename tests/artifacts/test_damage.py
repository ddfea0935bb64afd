"""Every way of opening an export refuses a file that is not as it was published."""

import hashlib
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import t5_export
from t5_export import main
from t5_export.runtime import OnnxT5
from tests.artifacts.test_stored_exports import unpacked

VARIABLES = "variables/variables.data-00000-of-00001"


def damaged(version, tmp_path, name):
    copy = Path(shutil.copytree(version, tmp_path / "1"))
    with open(copy / name, "ab") as stream:
        stream.write(b"\n")
    return copy


@pytest.mark.parametrize(
    "name", ["vocabulary.json", "runtime.json", "weights.bin", "spiece.model", "encoder.onnx", "decoder.onnx"]
)
@pytest.mark.parametrize("backend", ["auto", "onnxruntime"])
def test_an_onnx_export_does_not_load(exports, tmp_path, name, backend):
    copy = damaged(exports["onnx"].path, tmp_path, name)
    with pytest.raises(t5_export.InputError, match=f"is damaged: {name} has changed.\nCopy or export"):
        t5_export.load(copy, backend=backend)
    with pytest.raises(OSError, match=f"{name} has changed"):
        OnnxT5(copy, backend=backend)


def test_an_onnx_export_does_not_load_without_its_manifest(exports, tmp_path):
    copy = damaged(exports["onnx"].path, tmp_path, "vocabulary.json")
    (copy / "t5_export.json").unlink()
    with pytest.raises(OSError, match="t5_export.json is missing"):
        OnnxT5(copy)


@pytest.mark.parametrize("name", ["saved_model.pb", "variables/variables.index", VARIABLES])
def test_a_saved_model_does_not_load(exports, tmp_path, name):
    with pytest.raises(t5_export.InputError, match=f"is damaged: {name} has changed"):
        t5_export.load(damaged(exports["saved_model"].path, tmp_path, name))


@pytest.mark.parametrize(("target", "name"), [("onnx", "vocabulary.json"), ("saved_model", VARIABLES)])
@pytest.mark.parametrize("command", [["predict"], ["translate"], ["evaluate", "--reference_column=targets"]])
def test_no_command_answers(exports, tmp_path, capsys, target, name, command):
    copy, table = damaged(exports[target].path, tmp_path, name), tmp_path / "in.csv"
    table.write_text("inputs,targets\na,b\n")
    assert main.main([*command, str(copy), f"--input_file={table}", "--column=inputs"]) == 2
    printed = capsys.readouterr()
    assert f"{name} has changed" in printed.err and not printed.out


def test_verify_reports_the_file_and_compares_nothing(exports, checkpoint, tmp_path, capsys):
    copy = damaged(exports["onnx"].path, tmp_path, "vocabulary.json")
    assert main.main(["verify", str(copy), f"--model_dir={checkpoint}"]) == 1
    assert "vocabulary.json has changed" in "".join(capsys.readouterr())


@pytest.mark.parametrize("name", ["vocabulary.json", "t5_runtime/text/tokenizer.py"])
def test_the_exports_own_runtime_checks_its_code_too(exports, tmp_path, name):
    copy = damaged(exports["onnx"].path, tmp_path, name)
    code = "import t5_runtime; t5_runtime.OnnxT5('.')"
    done = subprocess.run([sys.executable, "-B", "-c", code], cwd=copy, capture_output=True, text=True)
    assert f"{name} has changed" in done.stderr


def test_the_library_may_be_built_again_as_the_dockerfile_does(exports, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "/no/compiler")  # So that no other library can stand in for it.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    copy = Path(shutil.copytree(exports["onnx"].path, tmp_path / "1"))
    (library,) = copy.rglob("*.so")
    content = library.read_bytes()
    library.write_bytes(content + hashlib.sha256(content).digest())  # Whole, but not the same bytes.
    code = "import t5_runtime; print(t5_runtime.OnnxT5('.').backend)"
    done = subprocess.run([sys.executable, "-B", "-c", code], cwd=copy, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("compiled\n", "")


def test_a_worker_checks_its_own_copy(exports, tmp_path):
    copy = Path(shutil.copytree(exports["onnx"].path, tmp_path / "1"))
    sent = pickle.dumps(t5_export.load(copy))
    (copy / "vocabulary.json").write_text((copy / "vocabulary.json").read_text() + "\n")
    with pytest.raises(t5_export.InputError, match="vocabulary.json has changed"):
        pickle.loads(sent).predict(["a"])


def test_an_export_of_the_first_format_is_checked(tmp_path, tmp_path_factory):
    stored = unpacked("format_1", tmp_path_factory) / "onnx"
    (version,) = {path.parent for path in stored.rglob("t5_export.json")}
    with pytest.raises(t5_export.InputError, match="vocabulary.json has changed"):
        t5_export.load(damaged(version, tmp_path, "vocabulary.json"))


@pytest.mark.parametrize(
    ("target", "name"), [("onnx", "Dockerfile"), ("saved_model", "assets.extra/tf_serving_warmup_requests")]
)
def test_a_file_that_no_load_reads_may_be_adapted(exports, runtimes, tmp_path, target, name):
    model = t5_export.load(damaged(exports[target].path, tmp_path, name))
    assert model.predict(["a"]) == runtimes[target].predict(["a"])
