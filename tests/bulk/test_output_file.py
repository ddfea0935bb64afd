"""An output appears whole or not at all, and a killed run can go on."""

import json
import os
import resource
import shutil
import signal
import subprocess
import threading
import types
import zlib
from pathlib import Path

import numpy as np
import pytest

from t5_export.artifacts import manifest
from t5_export.bulk import output_file
from tests.bulk.conftest import TEXTS, command_line
from tests.bulk.processes import batches_done, numbered_table, wait_until
from tests.fixtures.exports import TARGETS

STDIN = "\n".join(TEXTS).encode()


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_another_name_for_the_input_is_refused(predict, link):
    Path("a.txt").write_text("kept\n")
    link("a.txt", "b.txt")
    done = predict("--input_file=a.txt", "--output_file=b.txt")
    assert done.status == 2 and "input file too" in done.err and Path("a.txt").read_text() == "kept\n"


@pytest.mark.parametrize(
    ("redirection", "message"),
    [
        ("--output_file=a.txt < a.txt", "input file too"),
        ("--input_file=a.txt >> a.txt", "input file too"),
        ("<&-", "stdin is closed"),
        ("< a.txt >&-", "stdout is closed"),
        ("--input_file=a.txt --output_file=/dev/full", "No space left"),
    ],
)
def test_a_shell_s_redirection_loses_nothing(exports, tmp_path, redirection, message):
    (tmp_path / "a.txt").write_text("kept\n")
    arguments = ["sh", "-c", f'"$@" {redirection}', "sh", *command_line("predict", exports["onnx"].path)]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
    assert (tmp_path / "a.txt").read_text() == "kept\n"


def test_a_file_of_the_export_is_not_overwritten(t5, exports):
    shutil.copytree(exports["onnx"].path, "1")
    assert "part of the export" in t5("predict", "1", "--output_file=1/spiece.model").err
    assert t5("verify", "1").status == 0


@pytest.mark.parametrize("source", [["--input_file=in.csv"], []], ids=["file", "pipe"])
def test_a_late_bad_row_is_found_before_the_model_starts(predict, calls, source):
    Path("in.csv").write_text("id,text\n" + "1,a\n" * 2000 + "2,b,c\n")
    Path("out.csv").write_text("kept")
    done = predict("--column=text", *source, "--output_file=out.csv", stdin=Path("in.csv").read_bytes())
    assert done.status == 2 and "line 2002" in done.err and not calls
    assert Path("out.csv").read_text() == "kept" and sorted(os.listdir()) == ["in.csv", "out.csv"]


def test_a_full_disk_keeps_the_earlier_output(exports, tmp_path):
    (tmp_path / "out.txt").write_text("kept")
    done = subprocess.run(
        command_line("predict", exports["onnx"].path, f"--output_file={tmp_path}/out.txt"),
        input=b"Good morning.\n" * 300,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
    )
    assert done.returncode == 2 and b"too large" in done.stderr
    assert (tmp_path / "out.txt").read_text() == "kept" and os.listdir(tmp_path) == ["out.txt"]


def test_a_link_stays_a_link_and_permissions_are_kept(predict, answers):
    Path("real.txt").touch(0o600)
    os.symlink("real.txt", "link.txt")
    assert predict("--output_file=link.txt", stdin=STDIN).status == 0
    assert Path("link.txt").is_symlink() and Path("real.txt").read_text().splitlines() == answers
    assert Path("real.txt").stat().st_mode & 0o777 == 0o600


def test_pipes_and_devices_are_written_in_place(predict, answers):
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_text()), daemon=True)
    reader.start()
    assert predict("--output_file=pipe", stdin=STDIN).status == 0
    reader.join(60)
    assert received[0].splitlines() == answers and Path("pipe").is_fifo()
    assert predict("--output_file=/dev/stdout", stdin=STDIN).lines == answers


def test_two_runs_cannot_write_one_output(predict):
    with output_file.open_whole("out.txt") as stream:
        stream.write(b"first")
        assert "another run is writing" in predict("--output_file=out.txt", stdin=STDIN).err
    assert Path("out.txt").read_text() == "first"


@pytest.mark.parametrize("target", TARGETS)
def test_ctrl_c_ends_hours_of_work_and_keeps_the_earlier_output(spawn, exports, tmp_path, target):
    source, output = numbered_table(tmp_path / "in.csv", 5000), tmp_path / "out.csv"
    output.write_text("kept")
    flags = ["--column=text", "--options=beam_size=32,min_decode_length=300,max_decode_length=300"]
    process = spawn(
        command_line(
            "predict", exports[target].path, f"--input_file={source}", f"--output_file={output}", *flags
        ),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
    )
    partial = tmp_path / ".out.csv.partial"
    wait_until(lambda: partial.exists() and partial.stat().st_size, process)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.5)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130
    assert output.read_text() == "kept" and sorted(os.listdir(tmp_path)) == ["in.csv", "out.csv"]


def test_a_killed_run_resumes_to_the_same_output(spawn, predict, exports, tmp_path):
    source, output = numbered_table(tmp_path / "in.csv", 2000), tmp_path / "out.csv"
    flags = [f"--input_file={source}", "--column=text", "--max_decode_length=4"]
    process = spawn(command_line("predict", exports["onnx"].path, *flags, f"--output_file={output}"))
    wait_until(lambda: batches_done(output) >= 1, process)
    process.kill()
    process.wait()
    assert not output.exists()
    with open(tmp_path / ".out.csv.resume", "ab") as journal:
        journal.write(b'1f {"torn')
    resumed, whole = predict(*flags, f"--output_file={output}", "--resume"), predict(*flags)
    assert resumed.status == 0 and "Resuming after" in resumed.err and resumed.err.endswith(whole.err)
    assert output.read_bytes() == whole.out and sorted(os.listdir()) == ["in.csv", "out.csv"]


@pytest.fixture
def interrupt(calls):
    """Makes the next run end by Ctrl-C after this many calls, the trial of its options included."""

    def after(count):
        calls.stop_at = len(calls) + count + 1

    return after


def test_resuming_keeps_the_answers_that_it_has(predict, interrupt):
    """Samples without a seed would differ if they were drawn again."""
    Path("in.txt").write_text("a\n" * 600)
    flags = [
        "--input_file=in.txt",
        "--output_file=out.txt",
        "--temperature=5",
        "--max_decode_length=4",
        "--resume",
    ]
    interrupt(2)
    assert "--resume to go on" in predict(*flags).err
    interrupt(2)
    assert predict(*flags).status == 130
    shutil.copy(".out.txt.resume", "saved")
    outputs = []
    for _ in range(2):
        shutil.copy("saved", ".out.txt.resume")
        assert "after 512 rows" in predict(*flags).err
        outputs.append(Path("out.txt").read_text().split("\n"))
    assert len(outputs[0]) == 601 and outputs[0][:512] == outputs[1][:512] and outputs[0] != outputs[1]


def test_a_journal_of_an_earlier_release_is_not_resumed_from(predict, answers):
    job = b'{"the export": "0"}\n'
    Path(".out.txt.resume").write_bytes(b"%x %s" % (zlib.crc32(job), job))
    done = predict("--output_file=out.txt", "--resume", stdin=STDIN)
    assert "another version" in done.err and Path("out.txt").read_text().splitlines() == answers


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("flags", [["--beam_size=2"], ["--signature=rank"], ["--signature=score"]])
def test_every_output_comes_back_from_the_journal(predict, monkeypatch, flags, target):
    Path("in.txt").write_text(f"the day\tthe\n{'a ' * 2100}\tthe\n")
    flags = [*flags, "--json", "--lines", "--input_file=in.txt", "--output_file=out.jsonl", "--resume"]
    with monkeypatch.context() as patch:
        patch.setattr("t5_export.bulk.predict.os", types.SimpleNamespace(remove=lambda _: None))
        predict(*flags, target=target)
    first = Path("out.jsonl").read_text()
    assert "after 1 rows" in predict(*flags, target=target).err
    assert Path("out.jsonl").read_text() == first and "scores" in first and "error" in first


def test_someone_else_s_signature_is_answered_and_resumed(t5, monkeypatch):
    import tensorflow as tf

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        texts = tf.compat.v1.placeholder(tf.string, [None])
        outputs = {"outputs": tf.strings.upper(texts), "bytes": tf.strings.length(texts)}
        tf.compat.v1.saved_model.simple_save(session, "theirs", {"inputs": texts}, outputs)
    assert t5("predict", "theirs", stdin="ab\n\nc é".encode()).lines == ["AB", "", "C é"]
    monkeypatch.setattr("t5_export.bulk.predict.os", types.SimpleNamespace(remove=lambda _: None))
    for _ in range(2):
        done = t5("predict", "theirs", "--json", "--output_file=out.jsonl", "--resume", stdin="é".encode())
        assert json.loads(Path("out.jsonl").read_text("utf-8")) == {"outputs": "é", "bytes": 2}
    assert "Resuming after" in done.err


def test_arrays_resume_too(predict, interrupt, runtimes):
    texts = [f"the {number}" for number in range(70)]
    Path("in.txt").write_text("\n".join(texts))
    flags = ["--input_file=in.txt", "--output_file=out.npz", "--signature=embed"]
    interrupt(1)
    assert (predict(*flags).status, predict(*flags, "--resume").status) == (130, 0)
    arrays = np.load("out.npz")
    found = [arrays[f"embeddings/{number}"] for number in range(70)]
    np.testing.assert_allclose(found, runtimes["onnx"].embed(texts), atol=1e-5)


def test_resume_refuses_another_job_and_takes_a_mended_input(t5, predict, exports, interrupt, calls):
    original = "a,b\n" + "x,y\n" * 300
    Path("in.csv").write_text(original)
    flags = [
        "--input_file=in.csv",
        "--output_file=out.csv",
        "--column=a",
        "--max_decode_length=2",
        "--resume",
    ]
    interrupt(2)
    assert predict(*flags).status == 130
    assert "the options changed" in predict(*flags, "--beam_size=2").err
    assert "the columns changed" in predict(*flags, "--column=b").err
    with pytest.MonkeyPatch.context() as patch:  # As "auto" may choose on another card.
        patch.setattr("t5_export.runtime.backends.seam.Backend.dtype", "bfloat16")
        assert "--dtype changed" in predict(*flags).err
    other = shutil.copytree(exports["onnx"].path, "other")
    Path(other, "notes.txt").write_text("another export")
    manifest.write(other, {})
    assert "the export changed" in t5("predict", other, *flags).err
    Path("in.csv").write_text(original[:-4] + "z,y\n")
    calls.clear()
    assert "after 256 rows" in predict(*flags, "--threads=1", "--dtype=float32").err
    assert calls[1:] == [["x"] * 43 + ["z"]]
    assert Path("out.csv").read_bytes() == predict(*flags[:1], *flags[2:-1]).out


@pytest.mark.parametrize(
    ("arguments", "content"),
    [
        (["predict", "--signature=score"], "no tab\n\nnor here\n"),
        (["translate", "--column=text", "--prefix="], '{"text": " "}\n{"other": "a"}\n'),
        (["evaluate", "--column=text", "--reference_column=n"], '{"n": "a", "text": "%s"}\n' % ("a " * 3000)),
    ],
    ids=["predict", "translate", "evaluate"],
)
def test_a_run_without_any_answer_leaves_an_earlier_output_alone(t5, exports, arguments, content):
    Path("in").write_text(content)
    Path("out.csv").write_text("earlier\n")
    done = t5(*arguments, exports["onnx"].path, "--input_file=in", "--output_file=out.csv")
    assert done.status == 1 and "out.csv was not written" in done.err
    assert Path("out.csv").read_text() == "earlier\n" and sorted(os.listdir()) == ["in", "out.csv"]


def test_one_answer_is_enough_and_so_is_an_empty_input(predict):
    flags = ("--signature=score", "--output_file=out.txt")
    assert predict(*flags, stdin=b"no tab\na\tb\n").status == 1
    assert [bool(line) for line in Path("out.txt").read_text().splitlines()] == [False, True]
    assert predict(*flags).status == 0 and not Path("out.txt").read_text()


@pytest.mark.parametrize("target", TARGETS)
def test_npy_is_one_matrix_with_a_row_for_each_line(predict, reference, target):
    stdin = "\n".join(["", *TEXTS, "a " * 3000]).encode()
    assert predict("--signature=embed", "--output_file=v.npy", stdin=stdin, target=target).status == 1
    blank, *rows, failed = np.load("v.npy")
    expected = [reference.model.encoder(**reference.encode([x]))[0][0].mean(0).detach() for x in TEXTS]
    np.testing.assert_allclose(rows, np.stack(expected), atol=1e-4)
    assert np.isnan([blank, failed]).all() and blank.dtype == np.float32


def test_npy_holds_scores_or_the_labels_probabilities(predict, on_file, reference):
    scores = np.stack([reference.log_probs(TEXTS, [x] * len(TEXTS)).sum(1) for x in ("the", "a")], 1)
    stdin = "".join(f"{text}\tthe\n" for text in TEXTS).encode()
    assert predict("--signature=score", "--output_file=v.npy", stdin=stdin).status == 0
    np.testing.assert_allclose(np.load("v.npy"), scores[:, 0], atol=1e-3)
    flags = ("--column=text", "--choice=the", "--choice=a", "--output_file=v.npy")
    assert on_file(json.dumps([{"text": text} for text in TEXTS]), *flags, name="in.json").status == 0
    np.testing.assert_allclose(np.load("v.npy"), np.exp(scores) / np.exp(scores).sum(1)[:, None], atol=1e-3)


def test_vectors_in_a_json_file_are_json(predict):
    assert predict("--signature=embed", "--output_file=v.json", stdin=STDIN).status == 0
    assert [row["input"] for row in json.loads(Path("v.json").read_text())] == TEXTS


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        *((["predict"], name) for name in ("p.docx", "P.PDF", "p.pkl.gz", "p.html", "p.xml", "p.npy")),
        *((["predict", "--signature=embed"], name) for name in ("v.pt", "v.h5", "v.npy.gz")),
        (["predict", "--signature=rank"], "v.npy"),
        (["predict", "--signature=embed", "--json"], "v.npy"),
        (["predict", "--signature=embed", "--output_column=x"], "v.npz"),
        *((["translate"], name) for name in ("p.docx", "p.html", "p.npz")),
        (["evaluate", "--reference_file=in.txt"], "p.docx"),
    ],
)
def test_a_name_that_promises_another_format_is_refused(t5, exports, arguments, name):
    Path("in.txt").write_text("a\n")
    done = t5(*arguments, exports["onnx"].path, "--input_file=in.txt", f"--output_file={name}")
    assert done.status == 2 and name[-4:] in done.err and os.listdir() == ["in.txt"]


@pytest.mark.parametrize("name", ["out.de", "out.pt", "run.2024", "out"])
def test_any_other_name_gets_lines(predict, answers, name):
    assert predict(f"--output_file={name}", stdin=STDIN).status == 0
    assert Path(name).read_text().splitlines() == answers


def test_the_glossary_is_not_overwritten(t5, exports):
    Path("terms.csv").write_text("house,Haus\n")
    flags = ("--lines", "--glossary=terms.csv", "--output_file=./terms.csv")
    assert t5("translate", exports["onnx"].path, *flags, stdin=b"a\n").status == 2
    assert Path("terms.csv").read_text() == "house,Haus\n"
