"""`evaluate`, against the command of sacrebleu and the scorer of rouge-score."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import t5_export
from t5_export.bulk import metrics
from tests.builders import huggingface
from tests.fixtures.exports import LENGTH, no_workers

INPUTS = [f"the {word} is {number}" for number in range(10) for word in ("house", "day", "man", "water")]


@pytest.fixture(scope="module")
def worse(tmp_path_factory):
    with no_workers():
        source = huggingface.tiny_t5(tmp_path_factory.mktemp("other"), seed=1)
        return t5_export.export(
            source, tmp_path_factory.mktemp("worse"), target="onnx", max_decode_length=LENGTH
        ).path


@pytest.fixture
def texts(t5, reference):
    """transformers' outputs, and references that are those in part."""
    outputs = reference.generate(INPUTS)[0]
    references = [" ".join(text.split()[row % 3 :] + ["day"] * (row % 2)) for row, text in enumerate(outputs)]
    for name, lines in (("in", INPUTS), ("out", outputs), ("ref", references), ("ref2", outputs[::-1])):
        Path(f"{name}.txt").write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return outputs, references


@pytest.mark.parametrize("names", [["ref.txt"], ["ref.txt", "ref2.txt"]])
def test_the_figures_are_sacrebleu_s_own(t5, exports, texts, names):
    flags = [f"--reference_file={name}" for name in names]
    done = t5(
        "evaluate", exports["onnx"].path, exports["saved_model"].path, "--input_file=in.txt", *flags, "--json"
    )
    first, second = json.loads(done.out)["exports"]
    theirs = [sys.executable, "-m", "sacrebleu", *names, "-i", "out.txt", "-m", "bleu", "chrf", "-w", "6"]
    for name, expected in zip(("bleu", "chrf"), json.loads(subprocess.check_output(theirs)), strict=True):
        assert 0 < expected["score"] < 100
        assert first["metrics"][name]["score"] == pytest.approx(expected["score"], abs=1e-6)
        assert first["metrics"][name]["signature"] == expected["signature"]
        assert second["metrics"][name]["interval"] == [0, 0]
    assert second["same_as_first"] == len(INPUTS) and first["bytes"] == exports["onnx"].size


def test_rouge_and_accuracy_on_a_table(t5, exports, texts):
    from rouge_score import rouge_scorer

    outputs, references = texts
    rows = (json.dumps({"q": text, "a": right}) for text, right in zip(INPUTS, references, strict=True))
    flags = ("--column=q", "--reference_column=a", "--metric=rouge,accuracy", "--json")
    done = t5("evaluate", exports["onnx"].path, *flags, stdin="\n".join(rows).encode())
    found = {name: x["score"] for name, x in json.loads(done.out)["exports"][0]["metrics"].items()}
    scorer = rouge_scorer.RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    scores = list(map(scorer.score, references, outputs))
    expected = {name: 100 * np.mean([row[name].fmeasure for row in scores]) for name in scores[0]}
    expected["accuracy"] = 100 * np.mean(np.char.strip(outputs) == np.array(references))
    assert found == pytest.approx(expected) and 0 < found["accuracy"] < 100


def test_a_classifier_gets_accuracy(t5, exports):
    flags = ("--column=text", "--reference_column=label", "--choice=yes")
    done = t5("evaluate", exports["onnx"].path, *flags, stdin=b"text,label\na,yes\nb,Yes\n\nc,yes\nd,yes\n")
    assert "accuracy" in done.lines[0] and " 75.00 " in done.lines[1]
    assert "none of the choices, so no answer can match them (line 3)" in done.err


def test_max_drop_is_a_gate_in_one_direction(t5, exports, worse, texts):
    flags, better = ("--input_file=in.txt", "--reference_file=ref.txt"), exports["onnx"].path
    failed = t5("evaluate", better, worse, *flags, "--max_drop=1", "--json")
    report = json.loads(failed.out)
    chrf = report["exports"][1]["metrics"]["chrf"]
    assert (failed.status, report["passed"]) == (1, False) and f"{worse} loses" in failed.err
    assert chrf["interval"][0] < chrf["difference"] < chrf["interval"][1] < 0
    assert t5("evaluate", worse, better, *flags, "--max_drop=0").status == 0
    assert t5("evaluate", better, worse, *flags, "--max_drop=100").status == 0


def test_the_interval_is_paired_and_as_wide_as_theory_says():
    accuracy = metrics.named(["accuracy"])["accuracy"]
    references, first = [["a"]] * 2000, ["a", "b"] * 1000
    second = ["b"] * 200 + first[200:]  # It loses 100 rows: 5 points.
    margin = 1.96 * 100 * np.sqrt(0.05 * 0.95 / 2000)
    found = metrics.interval_of_difference(accuracy(first, references), accuracy(second, references))
    assert found == pytest.approx((-5 - margin, -5 + margin), abs=0.15)


def test_an_export_s_prefix_is_used_once(t5, checkpoint, reference, in_process):
    path = t5_export.export(
        checkpoint, "prefixed", target="onnx", prefix="the day: ", max_decode_length=LENGTH
    ).path
    Path("ref.txt").write_text("\n".join(reference.generate([f"the day: {x}" for x in INPUTS])[0]), "utf-8")
    done = t5(
        "evaluate", path, "--reference_file=ref.txt", "--metric=accuracy", stdin="\n".join(INPUTS).encode()
    )
    assert " 100.00 " in done.lines[1]


@pytest.mark.parametrize(
    ("flags", "stdin", "message"),
    [
        ([], b"a\n", "--reference_file or --reference_column"),
        (["--reference_file=ref.txt"], b"a\nb\nc\n", "3 inputs, and ref.txt has 2 lines"),
        (["--reference_file=ref.txt"], b"", "no input"),
        (["--reference_file=ref.txt"], b"a\ncaf\xe9\n", "line 2: this is not utf-8"),
        (["--reference_file=ref.txt", "--metric=meteor"], b"", "not a metric"),
        (["--reference_file=ref.txt", "--max_drop=1"], b"", "at least two"),
        (["--reference_column=a"], b"", "--column too"),
    ],
)
def test_a_mistake_is_named(t5, exports, flags, stdin, message):
    Path("ref.txt").write_text("a\nb\n")
    done = t5("evaluate", exports["onnx"].path, *flags, stdin=stdin)
    assert done.status == 2 and message in done.err


def test_a_metric_that_cannot_see_the_script_says_so(t5, exports):
    Path("ref.txt").write_text("今天天气很好\n", "utf-8")
    done = t5(
        "evaluate", exports["onnx"].path, "--reference_file=ref.txt", "--metric=bleu,rouge1", stdin=b"a"
    )
    assert "BLEU splits words at spaces" in done.err and "ROUGE sees only" in done.err
