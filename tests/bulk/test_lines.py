"""`predict` on lines: one answer for each, and a word about all that the model did not see."""

import bz2
import csv
import gzip
import json
import lzma
import re
import select
import subprocess
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t5_export.bulk import pacing
from t5_export.bulk.tables import base, delimited_writing
from t5_export.bulk.tables.base import Record
from t5_export.runtime.api.options import ALIASES, TABLE
from t5_export.runtime.model import OnnxT5
from t5_export.system import text_lines
from t5_export.system.tally import Tally
from tests.bulk.conftest import TEXTS, command_line
from tests.fixtures.exports import LENGTH, TARGETS

STDIN = "\n".join(TEXTS).encode()
TOO_LONG = "a " * 2100


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.text("a\r\né\u2028\x0c"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_lines_do_not_depend_on_how_the_bytes_arrive(text, encoding):
    expected = re.split(r"\r*\n|\r+\Z" if "\n" in text else r"\r", text)
    if text.endswith("\n") or not text or ("\r" in text[-1] and not expected[-1]):
        expected.pop()
    content = text.encode(encoding)
    for blocks in ([content], [bytes([byte]) for byte in content]):
        assert list(text_lines.Text(blocks, encoding=encoding.removesuffix("-sig")).lines()) == expected


@pytest.mark.parametrize("end", ["\r\r\n", "\r\n", "\r"])
def test_each_kind_of_line_end_ends_one_line(predict, answers, end):
    assert predict(stdin="".join(text + end for text in TEXTS).encode()).lines == answers


def test_a_lone_carriage_return_shifts_nothing(predict, answers):
    done = predict(stdin="\n".join(["Good\rmorning.", *TEXTS[1:]]).encode())
    assert done.lines == answers and re.search(r"carriage return .*\(line 1\)", done.err)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_undecodable_bytes_are_refused_and_an_encoding_mends_them(on_file, calls, encoding):
    text = "a\n" * 40_000 + "café’s\n"
    refused = on_file(text.encode(encoding), name="in.txt")
    assert (refused.status, refused.out, calls) == (2, b"", []) and f"--encoding={encoding}" in refused.err
    assert f"line {40_001 if encoding == 'cp1252' else 1}: this is not utf-8" in refused.err
    pairs, flags = "café’s\tx\nnaïve\ty\n", ("--signature=score",)
    mended = on_file(pairs.encode(encoding), *flags, f"--encoding={encoding}", name="in.txt")
    assert mended.lines == on_file(pairs, *flags, name="in.txt").lines


def test_a_pipe_s_answers_before_a_bad_line_are_written(predict, answers):
    done = predict(stdin=STDIN + b"\ncaf\xe9\n")
    assert (done.status, done.out.decode().splitlines()) == (2, answers) and "line 6" in done.err


@pytest.mark.parametrize(("module", "suffix"), [(gzip, "gz"), (bz2, "bz2"), (lzma, "xz")])
def test_compressed_files_are_read_and_written(on_file, predict, answers, module, suffix):
    packed = module.compress(STDIN)
    assert on_file(packed, f"--output_file=out.txt.{suffix}", name="misnamed.txt").status == 0
    assert module.decompress(Path(f"out.txt.{suffix}").read_bytes()).decode().splitlines() == answers
    assert predict(stdin=packed).lines == answers
    cut_short = on_file(packed[:-9], name=f"in.{suffix}")
    assert (cut_short.status, cut_short.out) == (2, b"") and "cannot unpack" in cut_short.err


@pytest.mark.parametrize("target", TARGETS)
def test_a_blank_gives_a_blank_and_a_row_without_an_answer_stops_no_other(predict, answers, target):
    stdin = "\n".join(["", TEXTS[0], TOO_LONG, " \t", "\u200b", TEXTS[1], TOO_LONG]).encode()
    done = predict(stdin=stdin, target=target)
    assert (done.status, done.out.decode().splitlines()) == (1, ["", answers[0], "", "", "", answers[1], ""])
    assert re.findall(r"line (\d+) has no answer: the input has 2101 tokens", done.err) == ["3", "7"]
    done = predict("--choice=yes", "--choice=no", "--json", stdin=stdin, target=target)
    rows = list(map(json.loads, done.out.splitlines()))
    assert done.status == 1 and rows[0] == {} and rows[1]["labels"] == ["yes", "no"]
    assert list(rows[2]) == ["error"]


def test_blank_and_faulty_pairs_get_no_score_and_no_vector(predict, runtimes):
    done = predict("--signature=score", stdin=b"no tab\n\na\tb\n")
    assert done.out.decode().splitlines() == ["", "", str(runtimes["onnx"].score(["a"], ["b"])[0])]
    assert done.status == 1 and "line 1 has no answer: it must have one tab" in done.err
    assert "line 2 has no answer: it lacks a choice" in predict("--signature=rank", stdin=b"a\tb\nc\n").err
    assert predict("--signature=embed", "--output_file=out.npz", stdin=b"\na\n").status == 0
    assert [bool(array.size) for array in np.load("out.npz").values()] == [False, True]


def test_an_endless_line_is_never_answered_by_its_start_unless_that_was_asked_for(predict, answers):
    Path("in.txt").write_text(f"{TEXTS[0]}{' ' * 2**25}the end\n{TEXTS[1]}\n")
    done = predict("--input_file=in.txt")
    assert (done.status, done.out.decode().splitlines()) == (1, ["", answers[1]])
    assert predict("--input_file=in.txt", "--truncate").lines == answers[:2]


def test_the_flags_choose_the_back_end(predict, reference, monkeypatch):
    from tests.runtime.backends import devices

    opened, start = [], OnnxT5.__init__

    def noting(model, *arguments, **settings):
        start(model, *arguments, **settings)
        opened.append(model.backend)

    monkeypatch.setattr(OnnxT5, "__init__", noting)
    with devices.a_gpu():
        for flag in ("--backend=onnxruntime", "--device=cuda"):
            assert predict(flag, "--max_decode_length=2", stdin=b"a").lines == reference.generate(["a"], 2)[0]
    assert opened == ["onnxruntime", "cuda"]
    assert "is a SavedModel" in predict("--device=cuda", target="saved_model").err


def test_a_prefix_gets_its_space(predict, reference):
    assert predict("--prefix=the day:", stdin=b"house\n\n").lines == [
        *reference.generate(["the day: house"])[0],
        "",
    ]


@pytest.mark.parametrize(
    ("kind", "written"),
    [(".txt", "a\\nb\\\\c\td\nplain\\\n"), (".tsv", '"a\nb\\c\td"\nplain\\\n')],
)
def test_line_breaks_in_an_answer_are_not_lost(tmp_path, kind, written):
    with open(tmp_path / "out", "wb") as stream:
        writer = delimited_writing.AnswersWriter(base.Output(stream, kind, ["output"], Tally()))
        writer.write([Record(1, ["x"])] * 2, [["a\nb\\c\td"], ["plain\\"]])
    assert (tmp_path / "out").read_text() == written


def test_lines_that_go_into_a_table_make_a_sound_one(predict):
    assert predict("--choice=-a, b", "--output_file=out.csv", stdin=b"a\n").status == 0
    assert list(csv.reader(Path("out.csv").read_text().splitlines())) == [["'-a, b"]]
    assert predict("--choice=b", "--output_file=out.json", stdin=b"a\n").status == 0
    assert json.loads(Path("out.json").read_text()) == [{"input": "a", "output": "b"}]


@pytest.mark.parametrize(
    ("flags", "stdin", "message"),
    [
        (["--encoding=rot13"], b"a", "not a text encoding"),
        (["--encoding=utf-16"], "abc".encode("utf-16-le"), "no byte order mark"),
        ([], "abc".encode("utf-16-be"), "--encoding=utf-16"),
        (["--options=num_beams=2", "--beam_size=3"], b"", "another name for beam_size"),
        (["--choice=a", "--choice=a"], b"", "given twice"),
        (["--choice=a", "--beam_size=2"], b"", "does not decode"),
        (["--choice=a", "--choice=\u2603"], b"", "vocabulary lacks"),
        (["--target_language=de"], b"", "language"),
        (["--dtype=bfloat16"], b"", "is for a GPU"),
        (["--cache_tokens=8"], b"", "cache_tokens must be"),
        (["--device=tpu"], b"", "no device 'tpu'"),
        (["--backend=other"], b"", "no back end"),
        (["--output_file=out.zip"], b"", "in that format"),
        ([], b"\x28\xb5\x2f\xfd", "zstdcat"),
        (["--output_column=x"], b"", "is for tables"),
        (["--resume"], b"", "--resume needs"),
        (["--output_file=no/such/out.txt"], b"", "does not exist"),
    ],
)
def test_a_mistake_is_named(predict, flags, stdin, message):
    done = predict(*flags, stdin=stdin)
    assert (done.status, done.out) == (2, b"") and message in done.err


@pytest.mark.parametrize("target", TARGETS)
def test_cut_inputs_unknown_characters_and_unfinished_outputs_are_counted(predict, reference, target):
    # With its end token, the third fits exactly.
    lines = [TOO_LONG, "the \u2603", "a " * 2047, "a " * 2048, *TEXTS]
    assert len(reference.tokenizer(lines[2]).input_ids) == 2048
    done = predict("--truncate", stdin="\n".join(lines).encode(), target=target)
    assert re.search(r"2 of the inputs .* were cut \(lines 1, 4\)", done.err)
    unknown = sum(reference.tokenizer.unk_token_id in ids for ids in reference.tokenizer(lines).input_ids)
    assert re.search(rf"{unknown} of the inputs had characters .*\(lines? 2\b", done.err)
    done = predict(stdin="\n".join(TEXTS).encode(), target=target)
    ends = reference.generate(TEXTS)[1].sequences == reference.tokenizer.eos_token_id
    assert f"{int((~ends.any(axis=1)).sum())} of the outputs hit the length limit" in done.err
    assert "were cut" not in done.err and ends.shape[1] == LENGTH + 1


def test_transformers_names_are_aliases_and_help_lists_every_option(predict, reference):
    done = predict("--options=num_beams=3,max_new_tokens=5,do_sample=false", stdin=TEXTS[0].encode())
    assert done.lines == reference.generate(TEXTS[:1], 5, num_beams=3)[0]
    listed = set(re.findall(r"\w+", predict("--help").out.decode()))
    assert listed >= {*TABLE, *ALIASES, "do_sample"}


@pytest.mark.parametrize("target", TARGETS)
def test_choices_are_ranked_as_transformers_scores_them(predict, reference, target):
    choices = ["yes", "no, never", "the"]
    scores = [reference.log_probs([text] * 3, choices).sum(axis=1) for text in TEXTS]
    flags, stdin = [f"--choice={choice}" for choice in choices], "\n".join(TEXTS).encode()
    assert predict(*flags, stdin=stdin, target=target).lines == [choices[row.argmax()] for row in scores]
    own = "\t".join([TEXTS[0], *choices]).encode()
    (row,) = map(json.loads, predict("--signature=rank", "--json", stdin=own, target=target).lines)
    assert row["scores"] == pytest.approx(scores[0], abs=1e-3)


@pytest.mark.parametrize(("flags", "header"), [([], b""), (["--column=text"], b"text\n")])
def test_a_caller_that_pipes_one_line_gets_its_answer(spawn, exports, answers, flags, header):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    process = spawn(command_line("predict", exports["onnx"].path, *flags), **pipes)

    def next_line():
        assert select.select([process.stdout], [], [], 120)[0]
        return process.stdout.readline().decode()

    process.stdin.write(header)
    for number, (text, answer) in enumerate(zip(TEXTS, answers, strict=True)):
        process.stdin.write(f"{text}\n".encode())
        if header and not number:
            assert next_line() == "text,output\n"
        assert answer in next_line()
    process.stdin.close()
    assert process.wait(60) == 0


def test_a_slow_row_neither_starves_the_model_nor_lets_the_input_pile_up(monkeypatch):
    """Each wait finishes the newest call, so the oldest is the one with the long output."""
    calls, unfinished = [], []

    def start(_):
        calls.append(Future())
        unfinished.append(sum(not call.done() for call in calls))
        return calls[-1]

    monkeypatch.setattr("concurrent.futures.wait", lambda due, **_: due[-1].set_result(calls.index(due[-1])))
    results = pacing.Pace(1, lambda: 3).overlapped(([number] for number in range(100)), start)
    assert next(results) == ([0], 0) and len(calls) == 24 and max(unfinished) == 3
    assert list(results) == [([number], number) for number in range(1, 100)]


def test_a_file_goes_to_the_model_in_full_batches(on_file, calls):
    assert on_file("a\n" * 600, "--max_decode_length=1", name="in.txt").status == 0
    assert list(map(len, calls)) == [1, 256, 256, 88]
