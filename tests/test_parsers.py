import itertools
import os
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import t5_export
from t5_export.runtime.api.limits import MAX_TEXT_BYTES
from t5_export.runtime.api.options import ONNX_ONLY, TABLE
from t5_export.system import files, text_lines
from tools import fuzz


@pytest.mark.parametrize("name", fuzz.PARSERS)
def test_mutated_input_is_read_or_refused(name):
    fuzz.fuzz(name, cases=60 if name in ("rules", "documents") else 1000, seed=0)


@pytest.mark.parametrize(
    ("parse", "fault"),
    [
        (lambda content: os.kill(os.getpid(), signal.SIGKILL), "ended with status -9"),
        (lambda content: sum(itertools.count()), "took"),
        (lambda content: [b"a" * 2**28, signal.pause()], "took"),
        (lambda content: signal.pause(), "hung"),
    ],
    ids=["crash", "time", "memory", "hang"],
)
def test_the_fuzzer_notices_more_than_exceptions(monkeypatch, parse, fault):
    monkeypatch.setitem(fuzz.PARSERS, "bad", (parse, [b"sample"]))
    monkeypatch.setattr(fuzz, "_MOST_SECONDS", 0.5)
    monkeypatch.setattr(fuzz, "_MOST_BYTES", 2**27)
    monkeypatch.setattr(fuzz, "_HUNG_SECONDS", 0 if fault == "hung" else 600)
    assert f"case 1 of seed 0 {fault}" in fuzz.watch("bad", cases=5, seed=0, seconds=60)


SHARED_OPTIONS = [name for name in TABLE if name not in ONNX_ONLY]
VALUES = ["0", "1", "2", "3.0", "-1", "0.5", "1e1", "1e99", "", "never", "True", "x", "33", "1=1", "+2", "٣"]


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from([*SHARED_OPTIONS, "", "x"]), st.sampled_from(VALUES)),
        max_size=3,
        unique_by=lambda x: x[0],
    )
)
def test_the_graph_and_the_runtime_read_options_alike(runtimes, pairs):
    def outcome(model):
        options = "seed=0," + ",".join(
            f"{name}={value}" for name, value in pairs if (name, value) != ("seed", "-1")
        )
        try:
            return model.run("generate", {"inputs": ["Hello"], "options": [options]})["outputs"].tolist()
        except ValueError as error:
            # Of several faulty options, either may be named first.
            return str(error).split()[0] if len(pairs) == 1 else "refused"

    assert outcome(runtimes["saved_model"]) == outcome(runtimes["onnx"])


def test_an_endless_line_is_cut_and_the_next_one_kept():
    lines = list(text_lines.Text([*[b"a" * MAX_TEXT_BYTES] * 3, b"\nnext"]).lines(MAX_TEXT_BYTES))
    assert [len(line) for line in lines] == [MAX_TEXT_BYTES + 1, 4]


def test_json_that_is_nested_too_deeply_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"a":' * 100_000)
    with pytest.raises(t5_export.InputError, match="nested too deeply"):
        files.read_json(str(tmp_path / "config.json"))
