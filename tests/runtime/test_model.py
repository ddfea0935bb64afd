"""Damage and odd use end in the right answer or in a clear error, never in a wrong answer or a hang."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import t5_export
from t5_export.runtime.api.errors import NotANumber, RowError
from t5_export.runtime.api.signatures import call_of, fields_of
from tests.builders import families, huggingface
from tests.builders.huggingface import PROMPTS
from tests.fixtures.workers import no_workers


def run_python(code, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def version(exports):
    return exports["onnx"].path


@pytest.fixture
def copy(version, tmp_path):
    return Path(shutil.copytree(version, tmp_path / "1"))


def test_nan_is_never_an_answer(copy):
    """With the hash made to match, as if the numbers had overflowed."""
    (copy / "weights.bin").write_bytes(b"\xff" * (copy / "weights.bin").stat().st_size)
    manifest = json.loads((copy / "t5_export.json").read_text())
    (copy / "t5_export.json").write_text(json.dumps(manifest | {"files": {}}))
    model = t5_export.load(copy)
    for ask in (
        lambda: model.predict(["a"]),
        lambda: model.predict(["a"], beam_size=2),
        lambda: model.predict(["a"], temperature=1),
        lambda: list(model.stream("a")),
        lambda: model.score(["a"], ["b"]),
        lambda: model.rank(["a"], ["b", "c"]),
        lambda: model.embed(["a"]),
    ):
        with pytest.raises(NotANumber):
            ask()


@pytest.mark.parametrize("size", [0, None], ids=["cut short", "overwritten"])
def test_a_running_model_does_not_depend_on_its_weight_file(copy, size):
    code = f"""
import os, sys, t5_export
model, path = t5_export.load(sys.argv[1], threads=2), sys.argv[1] + "/weights.bin"
before, size = model.predict({PROMPTS}), os.path.getsize(path)
os.truncate(path, 0)
os.truncate(path, size if {size} is None else 0)
assert model.predict({PROMPTS} * 9) == before * 9
"""
    run_python(code, copy)


def test_a_forked_child_answers_whether_its_parent_is_idle_or_at_work(version):
    code = f"""
import os, sys, threading, t5_export
from t5_export.runtime.api.signatures import call_of
model = t5_export.load(sys.argv[1], threads=2)
expected = model.predict({PROMPTS})

def fork():
    if os.fork() == 0:
        sys.exit(model.predict({PROMPTS} * 20) != expected * 20)
    assert os.wait()[1] == 0

def hold(*_):
    working.set()
    forked.wait()

fork()
working, forked = threading.Event(), threading.Event()
busy = model.submit(call_of(model, "serving_default", {{"inputs": ["a"]}}, listener=hold))
working.wait()
fork()
forked.set()
assert busy.result() and model.predict({PROMPTS}) == expected
"""
    run_python(code, version)


def test_closing_a_stream_stops_the_decoder(runtimes):
    model, activity = runtimes["onnx"], []
    stream = model.stream(PROMPTS[0], min_decode_length=1024, max_decode_length=1024)
    next(stream)
    stream.close()
    model.answer(
        call_of(
            model, "serving_default", {"inputs": ["a"]}, listener=lambda *_: activity.append(model.activity())
        )
    )
    assert activity[-1].slots_in_use == 1


def test_the_back_end_is_chosen_and_named(exports):
    assert t5_export.load(exports["onnx"].path, backend="onnxruntime").backend == "onnxruntime"
    with pytest.raises(t5_export.InputError, match="set device=cuda"):
        t5_export.load(exports["onnx"].path, dtype="bfloat16")
    with pytest.raises(t5_export.InputError, match=r"SavedModel.*device=cuda"):
        t5_export.load(exports["saved_model"].path, device="cuda")


@pytest.mark.parametrize("backend", ["compiled", "onnxruntime"])
def test_cache_tokens_bounds_the_caches_and_changes_no_answer(version, backend):
    small = t5_export.load(version, backend=backend, cache_tokens=64)
    texts = [PROMPTS[2], PROMPTS[-1]] * 4
    roomy = t5_export.load(version, backend=backend)
    assert small.predict(texts, max_decode_length=20) == roomy.predict(texts, max_decode_length=20)
    with pytest.raises(RowError, match="64 tokens.*raise cache_tokens"):
        small.predict(["the lazy dog " * 30])


def test_cache_tokens_must_hold_a_row_and_is_not_for_a_saved_model(exports):
    for tokens in (0, 31, -1, 64.0, "64", True, 2**40):
        with pytest.raises(t5_export.InputError, match="cache_tokens must be a whole number from 32"):
            t5_export.load(exports["onnx"].path, cache_tokens=tokens)
    for tokens in (0, 64):
        with pytest.raises(t5_export.InputError, match=f"SavedModel.*cache_tokens={tokens}"):
            t5_export.load(exports["saved_model"].path, dtype="float32", cache_tokens=tokens)


LONG = "the lazy dog " * 700


@pytest.mark.parametrize(
    ("signature", "second"),
    [
        ("serving_default", {}),
        ("embed", {}),
        ("generate", {"options": ""}),
        ("score", {"targets": "dog"}),
        ("rank", {"choices": "the\tdog"}),
    ],
)
def test_a_long_row_is_refused_alone_and_cut_only_when_asked(loaded, signature, second):
    def answer(texts, *options, **fields):
        columns = {"inputs": texts} | {name: [text] * len(texts) for name, text in second.items()}
        return loaded.answer(call_of(loaded, signature, columns, *options, **fields))

    with pytest.raises(RowError, match=r"has \d{4} tokens.*at most 2048.*truncate") as raised:
        answer([PROMPTS[0], LONG])
    assert raised.value.row == 1 and PROMPTS[0] not in str(raised.value)
    (failed, sound), [alone] = answer([LONG, PROMPTS[0]], row_errors=True), answer([PROMPTS[0]])
    assert (failed.error, sound.error) == (str(raised.value), "") and not failed.outputs
    np.testing.assert_equal(fields_of(loaded, signature, sound), fields_of(loaded, signature, alone))
    [cut] = answer([LONG], {"truncate": True})
    assert cut.truncated and cut.input_tokens == 2048


def test_a_target_is_never_cut(runtimes):
    with pytest.raises(ValueError, match=r"target has \d+ tokens"):
        runtimes["onnx"].score(["a"], [LONG], truncate=True)


@pytest.mark.parametrize(
    ("choices", "cause"), [(["the dog", "the  dog"], "same tokens"), (["the", "犬"], "lacks")]
)
def test_choices_that_the_model_cannot_tell_apart_are_refused(runtimes, choices, cause):
    with pytest.raises(ValueError, match=cause):
        runtimes["onnx"].rank(["a"], choices)


@pytest.fixture(scope="module")
def for_long_inputs(checkpoint, tmp_path_factory):
    with no_workers():
        return t5_export.export(
            checkpoint, tmp_path_factory.mktemp("long"), target="onnx", max_input_length=8192
        ).path


def test_attention_in_blocks_gives_transformers_scores(for_long_inputs, reference):
    texts = [huggingface.CORPUS * 5, "a dog"]
    assert len(reference.tokenizer(texts[0]).input_ids) ** 2 * 4 > 2**23, "it must take several blocks"
    found = t5_export.load(for_long_inputs).score(texts, ["the house"] * 2)
    np.testing.assert_allclose(found, reference.log_probs(texts, ["the house"] * 2).sum(1), atol=1e-3)


def test_the_graph_attends_in_blocks_over_a_padded_batch(for_long_inputs, reference):
    import onnxruntime

    encoded = reference.encode([huggingface.CORPUS * 5, "a dog"])
    expected = reference.model.encoder(**encoded).last_hidden_state[encoded.attention_mask.bool()]
    inputs = {name: encoded[name].numpy() for name in ("input_ids", "attention_mask")}
    [states] = onnxruntime.InferenceSession(f"{for_long_inputs}/encoder.onnx").run(["states"], inputs)
    np.testing.assert_allclose(states, expected.detach(), atol=1e-3)


def test_attention_in_blocks_works_with_absolute_positions(tmp_path, in_process):
    source = families.tiny_bart(tmp_path / "bart", max_position_embeddings=2100)
    result = t5_export.export(source, tmp_path / "out", target="onnx", max_input_length=2100)
    compiled, graphs = (t5_export.load(result.path, backend=name) for name in ("compiled", "onnxruntime"))
    assert result.report.passed
    np.testing.assert_allclose(graphs.embed(["a dog"]), compiled.embed(["a dog"]), atol=1e-4)


def test_a_row_of_8000_tokens_fits_in_a_small_memory(for_long_inputs):
    code = """
import re, sys, t5_export
[row] = t5_export.load(sys.argv[1]).generate(["the lazy dog " * 4000], max_decode_length=2)
assert row["input_tokens"] > 8000
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    if not os.path.exists("/proc/self/status"):
        pytest.skip("only Linux tells a process's peak memory this way")
    assert int(run_python(code, for_long_inputs)) < 2**20
