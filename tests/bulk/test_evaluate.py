"""`evaluate`, against the command of sacrebleu and the scorer of rouge-score."""

import csv
import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import t5_export
from t5_export.bulk import metrics
from t5_export.bulk.references import Survey
from tests.builders import huggingface
from tests.fixtures.exports import LENGTH, TARGETS, no_workers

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


def test_a_classifier_gets_scikit_learn_s_figures_and_saves_its_predictions(t5, exports, runtimes):
    from sklearn import metrics as theirs

    choices = ["yes", "no", "the"]
    given = [next(iter(row)) for row in runtimes["onnx"].rank(INPUTS, choices)]
    due = [label if row % 2 else choices[row % 3] for row, label in enumerate(given)]
    rows = "".join(f"{text},{label.title()}\n" for text, label in zip(INPUTS, due, strict=True))
    flags = ["--column=text", "--reference_column=label", *(f"--choice={x}" for x in choices)]
    stdin = f"text,label\n{rows}unlabelled,\n".encode()
    done = t5("evaluate", exports["onnx"].path, *flags, "--json", "--output_file=saved.csv", stdin=stdin)
    (found,) = json.loads(done.out)["exports"]
    assert found["rows"] == len(INPUTS) and "left out of the scores (line 42)" in done.err
    assert found["metrics"]["accuracy"]["score"] == pytest.approx(100 * theirs.accuracy_score(due, given))
    assert found["metrics"]["f1"]["score"] == pytest.approx(
        100 * theirs.f1_score(due, given, average="macro")
    )
    by_class = theirs.precision_recall_fscore_support(due, given, labels=choices, zero_division=0)
    for label, expected in zip(choices, np.transpose(by_class) * [100, 100, 100, 1], strict=True):
        assert list(found["classes"][label].values()) == pytest.approx(expected)
    saved = list(csv.DictReader(Path("saved.csv").read_text().splitlines()))
    assert [row["output"] for row in saved[:-1]] == given and "output_yes" in saved[0]


@pytest.mark.parametrize(
    ("references", "chosen"),
    [
        (["not good", "good"] * 2, "accuracy"),
        (["1", "2", "3", "1"], "accuracy"),
        (["a b", "c d", "e", "f"], "bleu"),
    ],
)
def test_labels_are_told_from_sentences(t5, exports, references, chosen):
    Path("ref.txt").write_text("\n".join(references))
    done = t5("evaluate", exports["onnx"].path, "--reference_file=ref.txt", stdin=b"a\nb\nc\nd\n")
    assert done.lines[0].split()[1] == chosen and ("precision" in done.out.decode()) == (chosen == "accuracy")


@pytest.mark.parametrize("target", TARGETS)
def test_what_the_model_cannot_write_or_answer_is_named(t5, exports, target):
    Path("ref.txt").write_text("the day\nthe \u2603 day\nthe man\n", "utf-8")
    stdin = f"a\nb\n{'a ' * 2100}\n".encode()
    done = t5("evaluate", exports[target].path, "--reference_file=ref.txt", "--json", stdin=stdin)
    assert "cannot write, such as \u2603 (line 2)" in done.err and "line 3 has no answer" in done.err
    assert (done.status, json.loads(done.out)["passed"]) == (1, False)


def test_an_accent_counts_however_it_is_stored(t5, exports):
    Path("ref.txt").write_text("cafe\u0301\n", "utf-8")
    done = t5("evaluate", exports["onnx"].path, "--reference_file=ref.txt", "--json", stdin=b"a")
    assert list(json.loads(done.out)["exports"][0]["classes"]) == ["caf\xe9"]


def test_memory_does_not_grow_with_the_rows():
    row, peaks = "the house is small, but old", []
    for batches in (2, 12):
        measurement = metrics.Measurement(metrics.named("chrf", Survey([[row]])))
        tracemalloc.start()
        for _ in range(batches):
            measurement.add([row] * 50, [[row]] * 50)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert measurement.score == 100 and peaks[1] < peaks[0] + 500 * 100


def test_without_references_the_first_export_s_outputs_are_the_references(t5, exports, worse, texts):
    paths, flags = (exports["onnx"].path, worse), ("--input_file=in.txt", "--json")
    alone, given = (
        json.loads(t5("evaluate", *paths, *flags, *more).out)["exports"]
        for more in ([], ["--reference_file=out.txt"])
    )
    assert [x["metrics"] for x in alone] == [x["metrics"] for x in given]
    assert alone[0]["metrics"]["chrf"]["score"] == 100 > alone[1]["metrics"]["chrf"]["score"]
    assert t5("evaluate", *paths, flags[0], "--max_drop=1").status == 1


def test_max_drop_is_a_gate_in_one_direction(t5, exports, worse, texts):
    flags, better = ("--input_file=in.txt", "--reference_file=ref.txt"), exports["onnx"].path
    failed = t5("evaluate", better, worse, *flags, "--max_drop=1", "--json", "--output_file=saved.jsonl")
    saved = list(map(json.loads, Path("saved.jsonl").read_text().splitlines()))
    assert [row["output_1"] for row in saved] == texts[0] != [row["output_2"] for row in saved]
    report = json.loads(failed.out)
    chrf = report["exports"][1]["metrics"]["chrf"]
    assert (failed.status, report["passed"]) == (1, False) and f"{worse} loses" in failed.err
    assert chrf["interval"][0] < chrf["difference"] < chrf["interval"][1] < 0
    assert t5("evaluate", worse, better, *flags, "--max_drop=0").status == 0
    assert t5("evaluate", better, worse, *flags, "--max_drop=100").status == 0


@pytest.mark.parametrize("rows", [2000, 3 * metrics.GROUPS])
def test_the_interval_is_paired_and_as_wide_as_theory_says(rows):
    random = np.random.default_rng(0)
    first = np.array(["a", "b"] * (rows // 2))
    second = first.copy()
    second[2 * random.choice(rows // 2, rows // 20, replace=False)] = "b"  # It loses 5 points.
    sides = [metrics.Measurement(metrics.named("accuracy", Survey([]))) for _ in range(2)]
    for side, outputs in zip(sides, (first, second), strict=True):
        side.add(outputs, [["a"]] * rows)
    margin = 1.96 * 100 * np.sqrt(0.05 * 0.95 / rows)
    assert metrics.interval_of_difference(*sides) == pytest.approx((-5 - margin, -5 + margin), abs=margin / 6)


def test_an_export_s_prefix_is_used_once(t5, checkpoint, reference, in_process):
    path = t5_export.export(
        checkpoint, "prefixed", target="onnx", prefix="the day: ", max_decode_length=LENGTH
    ).path
    Path("ref.txt").write_text("\n".join(reference.generate([f"the day: {x}" for x in INPUTS])[0]), "utf-8")
    done = t5(
        "evaluate", path, "--reference_file=ref.txt", "--metric=accuracy", stdin="\n".join(INPUTS).encode()
    )
    assert " 100.00 " in done.lines[1]
    assert t5("predict", path, "--prefix=the day:", stdin=b"a").lines == t5("predict", path, stdin=b"a").lines
    assert "cannot replace" in t5("predict", path, "--prefix=the man:").err


@pytest.mark.parametrize(
    ("flags", "stdin", "message"),
    [
        ([], b"a\n", "--reference_file or --reference_column"),
        (["--reference_file=ref.txt"], b"a\nb\nc\n", "3 inputs, and ref.txt has 2 lines"),
        (["--reference_file=ref.txt"], b"", "no input"),
        (["--reference_file=ref.txt"], b"a\ncaf\xe9\n", "line 2: this is not utf-8"),
        (["--reference_file=ref.txt", "--metric=meteor"], b"", "not a metric"),
        (["--reference_file=ref.txt", "--max_drop=1"], b"", "at least two"),
        (["--reference_file=ref.txt", "--choice=a", "--choice=the"], b"a\nb\n", "line 2 is 'b', which no"),
        (["--reference_file=ref.txt", "--output_file=ref.txt"], b"a\nb\n", "input file too"),
        (["--reference_column=a"], b"", "--column too"),
    ],
)
def test_a_mistake_is_named(t5, exports, flags, stdin, message):
    Path("ref.txt").write_text("a\nb\n")
    done = t5("evaluate", exports["onnx"].path, *flags, stdin=stdin)
    assert done.status == 2 and message in done.err


@pytest.mark.parametrize(
    "text", ["今天天气很好我们出去", "きょうはいいてんきですね", "сегодня очень хорошая погода у нас"]
)
@pytest.mark.parametrize("name", ["bleu", "rouge1"])
def test_a_nearly_right_answer_scores_well_in_any_script(text, name):
    measurement = metrics.Measurement(metrics.named(name, Survey([[text]])))
    measurement.add([text[:-1]], [[text]])
    assert 60 < measurement.score < 100
