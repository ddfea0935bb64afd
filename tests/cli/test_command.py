"""The command as a user types it."""

import importlib.metadata
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

import t5_export
from t5_export import main
from t5_export.artifacts import manifest
from tests.builders import huggingface
from tests.builders.huggingface import PROMPTS


@pytest.fixture
def command(capfd, monkeypatch, in_process):
    def run(*arguments, stdin=b""):
        capfd.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return (main.main([str(argument) for argument in arguments]), *capfd.readouterr())

    return run


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from t5_export import main\n"
        "for name in main.COMMANDS: assert main.main([name, '--help']) == 0\n"
        "sys.exit(sorted({'tensorflow', 't5', 'torch', 'onnxruntime', 'numpy'} & sys.modules.keys()) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "--model_dir" in done.stdout and "--input_file" in done.stdout


def test_export_prints_only_its_path_and_leaves_earlier_versions_alone(command, checkpoint, tmp_path):
    arguments = [
        "--gin_file=export.gin",
        "--gin_file=onnx.gin",
        "--model_dir",
        checkpoint,
        f"--export_dir={tmp_path}/a b",
    ]
    assert command(*arguments)[:2] == (0, f"{tmp_path}/a b/1\n")
    before = (tmp_path / "a b/1/t5_export.json").read_bytes()
    status, out, err = command("export", *arguments, "--beam_size=2")
    assert (status, out) == (0, f"{tmp_path}/a b/2\n")
    for expected in (
        "kB",
        f"chose {checkpoint}",
        "serving_default: inputs -> ",
        "Verified against transformers",
        f"predict '{tmp_path}/a b/2'",
    ):
        assert expected in err or expected.replace("kB", "MB") in err
    assert (tmp_path / "a b/1/t5_export.json").read_bytes() == before
    assert (
        "Decoding.beam_size = 2" in json.loads((tmp_path / "a b/2/t5_export.json").read_text())["gin_config"]
    )


def test_reuse_holds_only_while_nothing_changed(in_process, checkpoint, tmp_path):
    source = shutil.copytree(checkpoint, tmp_path / "model")

    def export(**options):
        return os.path.basename(
            t5_export.export(source, tmp_path / "out", target="onnx", reuse=True, **options).path
        )

    assert [export(), export(), export(beam_size=2), export(beam_size=2)] == ["1", "1", "2", "2"]
    huggingface.tiny_t5(source, seed=1)
    assert export(beam_size=2) == "3"
    (tmp_path / "out/3/weights.bin").write_bytes(b"")
    assert export(beam_size=2) == "4"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--model_dir and --export_dir"),
        (["--modeldir=x"], "Unknown command line flag 'modeldir'"),
        (["--modeldir", "x"], "Unknown command line flag 'modeldir'"),
        (["predcit", "x"], "'predcit' is not a command"),
        (["predcit", "x", "--input_file=a"], "Did you mean predict?"),
        (["--verbose", "run", "--help"], "'run' is not a command"),
        (["--input_file", "serve", "predict", "MODEL"], "holds no export"),
        (["export", "/no/such/model", "OUT"], "/no/such/model does not exist"),
        (["export", "my", "model", "OUT"], "is too many"),
        (["--target=tflite"], "saved_model, onnx, triton"),
        (["--beam_size=four"], "beam_size"),
        (["--model_dir=/no/such/model", "--export_dir=OUT"], "/no/such/model does not exist"),
        (["--model_dir=MODEL", "--export_dir=OUT", "--beam_size=0"], "beam_size must be"),
        (
            ["--model_dir=MODEL", "--export_dir=OUT", "--beam_size=2", "--temperature=1"],
            "temperature=0 or beam_size=1",
        ),
        (["--model_dir=MODEL", "--export_dir=OUT", "--engine=estimator"], "Mesh-TF"),
        (["--model_dir=MODEL", "--export_dir=OUT", "--target=onnx", "--instance_key"], "instance_key"),
        (
            ["--model_dir=MODEL", "--export_dir=OUT", "--verify_inputs=/no/such.txt"],
            "cannot read /no/such.txt",
        ),
        (["--model_dir=MODEL", "--export_dir=OUT", "--max_decode_length=-1"], "max_decode_length must be"),
        (["--model_dir=MODEL", "--export_dir=OUT", "--portable"], "does not take portable"),
        (["--model_dir=MODEL", "--export_dir=OUT", "--choice=yes"], "choices must be"),
        (["--model_dir=MODEL", "--export_dir=MODEL/."], "among the checkpoint's own files"),
        (["predict"], "one PATH"),
        (["predict", "MODEL"], "holds no export"),
    ],
)
def test_a_mistake_gets_exit_2_and_one_message(command, checkpoint, tmp_path, arguments, message):
    filled = [word.replace("MODEL", str(checkpoint)).replace("OUT", str(tmp_path)) for word in arguments]
    status, out, err = command(*filled)
    assert (status, out, err.count("error: ")) == (2, "", 1)
    assert message in err and os.listdir(tmp_path) == []


def test_an_unknown_python_option_is_named(checkpoint, tmp_path):
    with pytest.raises(t5_export.InputError, match="Did you mean beam_size"):
        t5_export.export(checkpoint, tmp_path, beams_size=2)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_predict_prints_a_line_for_each_line(command, exports, reference, encoding, newline):
    status, out, _ = command(
        "predict", os.path.dirname(exports["onnx"].path), stdin=newline.join(PROMPTS).encode(encoding)
    )
    answers = zip(PROMPTS, reference.generate(PROMPTS)[0], strict=True)
    assert (status, out.split("\n")) == (0, [*(answer if x.strip() else "" for x, answer in answers), ""])


def test_predict_reaches_every_signature(command, exports, runtimes, tmp_path):
    path, model = exports["onnx"].path, runtimes["onnx"]
    _, out, _ = command("predict", path, "--json", "--beam_size=3", "--options=n_best=2", stdin=b"Hello\n")
    assert json.loads(out) == model.generate(["Hello"], beam_size=3, n_best=2)[0]
    assert (
        float(command("predict", path, "--signature=score", stdin=b"a\tb\n")[1])
        == model.score(["a"], ["b"])[0]
    )
    assert (
        command("predict", path, "--signature=embed", f"--output_file={tmp_path}/e.npz", stdin=b"a\nb c\n")[0]
        == 0
    )
    np.testing.assert_allclose(
        np.load(tmp_path / "e.npz")["embeddings/1"], model.embed(["b c"])[0], atol=1e-5
    )


def test_predict_with_a_bad_option_keeps_the_old_output(command, exports, tmp_path):
    (tmp_path / "out.txt").write_text("kept")
    status, _, err = command(
        "predict", exports["onnx"].path, "--beam_size=99", f"--output_file={tmp_path}/out.txt"
    )
    assert (status, (tmp_path / "out.txt").read_text()) == (2, "kept")
    assert "beam_size must be" in err


def test_verify_checks_hashes_and_answers(command, checkpoint, exports, tmp_path):
    copy = shutil.copytree(exports["onnx"].path, tmp_path / "1")
    assert command("verify", copy)[0] == 0
    status, out, _ = command("verify", tmp_path, f"--model_dir={checkpoint}")
    assert status == 0 and "ok    log-probabilities" in out
    status, out, _ = command("verify", copy, f"--model_dir={huggingface.tiny_t5(tmp_path / 'other', seed=1)}")
    assert status == 1 and "FAIL  log-probabilities" in out
    with open(copy / "weights.bin", "r+b") as weights:
        weights.write(b"x")
    (copy / "decoder.onnx").unlink()
    status, out, _ = command("verify", copy)
    assert status == 1 and "weights.bin has changed" in out and "decoder.onnx is missing" in out
    status, _, err = command("predict", copy)
    assert status == 2 and "decoder.onnx is missing" in err


@pytest.mark.parametrize("name", ["verify", "predict"])
def test_a_newer_format_is_refused(command, exports, tmp_path, name):
    path = shutil.copytree(exports["onnx"].path, tmp_path / "1") / "t5_export.json"
    path.write_text(json.dumps({"format_version": manifest.FORMAT_VERSION + 1}))
    status, _, err = command(name, tmp_path)
    assert status == 2 and "Upgrade t5_export" in err


def test_version(command):
    assert command("--version")[:2] == (0, f"t5-export {importlib.metadata.version('t5-export')}\n")


def test_verify_takes_gin(command, checkpoint, exports):
    status, out, _ = command("verify", exports["onnx"].path, f"--gin_param=export.model_dir='{checkpoint}'")
    assert status == 0 and "ok    log-probabilities" in out and "ok    rank" in out


@pytest.mark.parametrize("below", ["1", "1/deeper", "1/t5_runtime", "2", "link"])
def test_nothing_is_published_inside_a_version(command, checkpoint, exports, tmp_path, below):
    shutil.copytree(exports["onnx"].path, tmp_path / "1")
    (tmp_path / "link").symlink_to(tmp_path / "1")
    before = sorted(tmp_path.rglob("*"))
    status, _, err = command(f"--model_dir={checkpoint}", f"--export_dir={tmp_path / below}", "--target=onnx")
    assert status == 2 and f"use --export_dir={tmp_path}." in err
    assert sorted(tmp_path.rglob("*")) == before


def in_a_shell(line):
    command = f"{shlex.quote(sys.executable)} -m t5_export.main {line}"
    return subprocess.run(["bash", "-o", "pipefail", "-c", command], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("predict PATH <&-", 2, "stdin is closed"),
        ("predict PATH </dev/null >&-", 2, "stdout is closed"),
        ("verify PATH <&- >&- 2>&-", 0, ""),
        ("verify /no/such/export 2>&-", 2, ""),
        ("verify /no/such/export 2>/dev/full", 2, ""),
        ("verify PATH >/dev/full", 2, "No space left"),
        ("--help | true", 0, ""),
    ],
)
def test_a_stream_that_is_closed_or_full(exports, line, status, message):
    done = in_a_shell(line.replace("PATH", shlex.quote(exports["onnx"].path)))
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr and not re.search("Traceback|Exception", done.stderr)
