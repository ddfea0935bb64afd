"""The `summarize` command gives what `model.summarize` does, whose own tests say what is right."""

import csv
from pathlib import Path

import pytest

from tests.bulk.conftest import TEXTS

pytestmark = pytest.mark.filterwarnings("ignore::t5_export.LossWarning")

REPORT = "\n".join(TEXTS[:2] * 300)


@pytest.fixture
def summarize(t5, exports):
    return lambda *flags, stdin=b"": t5(
        "summarize", exports["onnx"].path, "--prefix=the:", *flags, stdin=stdin
    )


@pytest.mark.parametrize(
    "saved", [REPORT.encode(), f"{REPORT}\n\n".replace("\n", "\r\n").encode("utf-8-sig")]
)
def test_a_file_is_one_document(summarize, runtimes, saved):
    with pytest.raises(ValueError, match="reads at most"):
        runtimes["onnx"].predict([REPORT])
    Path("report.txt").write_bytes(saved)
    [found] = summarize("--input_file=report.txt").lines
    assert [found.removeprefix("\ufeff")] == runtimes["onnx"].summarize([REPORT], "the:")


def test_a_column_gets_a_summary_for_each_cell(summarize, runtimes):
    with open("in.csv", "w", newline="") as stream:
        csv.writer(stream).writerows([["id", "text"], [1, REPORT], [2, ""], [3, TEXTS[3]]])
    assert summarize("--input_file=in.csv", "--column=text", "--output_file=out.csv").status == 0
    first, last = runtimes["onnx"].summarize([REPORT, TEXTS[3]], "the:")
    with open("out.csv", newline="") as stream:
        assert [row["output"] for row in csv.DictReader(stream)] == [first, "", last]


def test_a_setting_that_cannot_work_is_refused_before_any_input(summarize):
    done = summarize("--options=truncate=true")
    assert done.status == 2 and "never cuts" in done.err
