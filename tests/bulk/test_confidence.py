"""`predict --confidence` and `evaluate --by_confidence`, against transformers' probabilities."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from t5_export.tf_files.session import Session
from tests.bulk.conftest import TEXTS
from tests.fixtures.exports import TARGETS

STDIN = "\n".join(TEXTS).encode()


def confidences(reference, texts):
    found = reference.generate(texts)[1]
    ids = found.sequences[:, 1:]
    logits = reference.model(**reference.encode(texts), decoder_input_ids=found.sequences[:, :-1]).logits
    log_probs = logits.log_softmax(-1).gather(2, ids[..., None])[..., 0].detach().numpy()
    ends = (ids == reference.tokenizer.eos_token_id).numpy()
    return np.exp(log_probs.mean(axis=1, where=ends.cumsum(axis=1) - ends == 0)).tolist()


@pytest.fixture(scope="module")
def expected(reference):
    return pytest.approx(confidences(reference, TEXTS), rel=1e-3)


@pytest.mark.parametrize("target", TARGETS)
def test_a_line_gets_it_after_a_tab(predict, answers, expected, target):
    blank, *lines = predict("--confidence", stdin=b"\n" + STDIN, target=target).lines
    texts, found = zip(*(line.split("\t") for line in lines), strict=True)
    assert (blank, list(texts), list(map(float, found))) == ("", answers, expected)


def test_every_format_holds_it_as_a_number(predict, expected):
    parquet, openpyxl = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("openpyxl")
    readers = {
        "csv": lambda path: [float(row[1]) for row in csv.reader(path.read_text().splitlines())],
        "json": lambda path: [row["output_confidence"] for row in json.loads(path.read_text())],
        "parquet": lambda path: parquet.read_table(path)["output_confidence"].to_pylist(),
        "xlsx": lambda path: [cell.value for cell in openpyxl.load_workbook(path).active["C"][1:]],
        "npy": lambda path: np.load(path).tolist(),
        "npz": lambda path: [np.load(path)[f"output_confidence/{row}"].item() for row in range(len(TEXTS))],
    }
    for suffix, read in readers.items():
        assert predict("--confidence", f"--output_file=out.{suffix}", stdin=STDIN).status == 0
        assert read(Path(f"out.{suffix}")) == expected, suffix
    objects = map(json.loads, predict("--confidence", "--json", stdin=STDIN).lines)
    assert [row["output_confidence"] for row in objects] == expected


def test_with_choices_it_is_the_chosen_label_s_probability(on_file):
    flags = ("--column=text", "--choice=the", "--choice=a", "--confidence", "--output_column=x")
    answered, blank = csv.DictReader(on_file("id,text\n1,Why not?\n2,\n", *flags).lines)
    assert answered["x_confidence"] == answered[f"x_{answered['x']}"] != blank["x_confidence"] == ""


def test_it_is_refused_where_there_is_none(predict, t5, exports, monkeypatch):
    assert "only a generated text or a choice" in predict("--confidence", "--signature=embed").err
    done = t5("evaluate", exports["onnx"].path, "--translate", "--by_confidence", "--reference_file=x")
    assert "has no confidence" in done.err
    start = Session.__init__

    def as_in_format_3(session, *arguments):
        start(session, *arguments)
        del session.signatures["generate"].outputs["confidence"]

    monkeypatch.setattr(Session, "__init__", as_in_format_3)
    done = predict("--confidence", stdin=STDIN, target="saved_model")
    assert (done.status, done.out) == (2, b"") and "Export it again" in done.err


def test_the_most_confident_rows_get_sacrebleu_s_score(t5, exports, reference):
    import sacrebleu

    texts = [f"the {word} is {number}" for number in range(5) for word in ("house", "day", "man")]
    outputs, sureness = reference.generate(texts)[0], confidences(reference, texts)
    due = [f"{text[row:]} day" for row, text in enumerate(outputs)]
    Path("ref.txt").write_text("\n".join(due), "utf-8")
    command = (
        "evaluate",
        exports["onnx"].path,
        "--reference_file=ref.txt",
        "--metric=chrf",
        "--by_confidence",
    )
    stdin = "\n".join(texts).encode()
    found = json.loads(t5(*command, "--json", stdin=stdin).out)["exports"][0]["by_confidence"]
    table = [line.split() for line in t5(*command, stdin=stdin).lines if "%" in line]
    for entry, line, (percent, rows) in zip(
        found, table, [(50, 8), (80, 12), (90, 14), (100, 15)], strict=True
    ):
        kept = np.argsort(sureness)[-rows:]
        score = sacrebleu.corpus_chrf([outputs[x] for x in kept], [[due[x] for x in kept]]).score
        assert (entry["percent"], entry["rows"]) == (percent, rows)
        assert entry["threshold"] == pytest.approx(sureness[kept[0]], rel=1e-3)
        assert entry["metrics"] == {"chrf": pytest.approx(score)}
        assert (line[0], line[3]) == (f"{percent}%", f"{score:.2f}") and float(line[1]) <= entry["threshold"]
