"""Damaged files, missing memory, forks and missing compilers."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import t5_export
from t5_export.artifacts import manifest
from t5_export.runtime.backends.compiled import building
from tests.builders.huggingface import PROMPTS
from tests.runtime.compiled.conftest import ints, opened, rows_of

LAYER = {"num_heads": 4, "kv_heads": 4, "d_kv": 8, "buckets": {}}
QKV = "encoder.1.self_attention.qkv"


@pytest.fixture
def copy(exports, tmp_path):
    return Path(shutil.copytree(exports["onnx"].path, tmp_path / "1"))


def run_python(code, cwd, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    done = subprocess.run(
        [sys.executable, "-B", "-c", code], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("stacks", {"d_model": 4096}, "does not fit the architecture"),
        ("architecture", {"vocab_size": 2**31 - 1}, "vocab_size must be"),
        ("layers", {"num_heads": -4}, "num_heads"),
        ("decoder", {"layers": [LAYER] * 3}, "decoder.2.self_attention.norm is missing"),
        ("layers", {"buckets": {"max_distance": 4000}}, "position_bias"),
        ("architecture", {"tied": "maybe"}, r"Architecture: Expected `bool`.* at `\$.tied`"),
        ("architecture", {"pooling": {"dense": [{"size": 4, "skips": True}]}}, "unexpected .* 'skips'"),
        ("policy", {"suffix": "a"}, "Policy: .* unexpected .* 'suffix'"),
        (QKV, {"shape": [96, 32]}, QKV),
        (QKV, {"type": "int8"}, QKV),
        (QKV, {"type": "object"}, "damaged"),
        (QKV, {"offset": -4096}, "damaged"),
        (QKV, {"offset": 2**40}, "cut short"),
    ],
)
def test_no_size_in_a_file_is_trusted(copy, part, change, cause):
    fields = json.loads((copy / "runtime.json").read_text())
    stacks = [fields["architecture"][stack] for stack in ("encoder", "decoder")]
    groups = {"stacks": stacks, "decoder": stacks[1:], "layers": stacks[0]["layers"] + stacks[1]["layers"]}
    for own in groups.get(part) or [fields.get(part) or fields["weights"][part]]:
        own.update(change)
    (copy / "runtime.json").write_text(json.dumps(fields))
    manifest.write(str(copy), {})  # Whoever changes a file can change its hash too.
    with pytest.raises(t5_export.InputError, match=cause):
        t5_export.load(copy, backend="compiled")


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="the sanitizer maps terabytes")
@pytest.mark.may_skip
def test_a_failed_allocation_is_reported_and_the_model_goes_on(exports):
    code = """
import resource, numpy as np, psutil
from t5_runtime.api.calls import Placement
from t5_runtime.backends import open_backend
from t5_runtime.description import Description
backend = open_backend(Description.load("."), Placement(2, backend="compiled"))
ids = np.ones(60_000, np.int32)
before = backend.states(ids[:3], np.array([3], np.int32))
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 20_000_000, -1))
try:
    backend.states(ids, np.array([60_000], np.int32))
except MemoryError as error:
    print(error)
print((backend.states(ids[:3], np.array([3], np.int32)) == before).all())
"""
    assert run_python(code, exports["onnx"].path).stdout == "there is not enough memory\nTrue\n"


def test_a_forked_child_has_threads_of_its_own(wide_exports):
    backend = opened(wide_exports["int8"], threads=3)
    handles = backend.encode(ints(range(3, 43)), ints([10] * 4))
    expected = backend.advance(rows_of(handles), 30).ids

    def in_child():
        others = psutil.Process().num_threads() - 1
        is_same = (backend.advance(rows_of(handles), 30).ids == expected).all()
        threads = psutil.Process().num_threads() - others
        backend.close()
        os._exit(0 if is_same and threads == 3 else 1)

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(120)
    assert child.exitcode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="it reads threads' states")
def test_idle_threads_sleep_and_closing_ends_them(wide_exports):
    def threads():
        return {thread.id for thread in psutil.Process().threads()} - {
            thread.native_id for thread in threading.enumerate()
        }

    def eventually(condition):
        return any(condition() or time.sleep(0.05) for _ in range(1200))

    others = threads()
    backend = opened(wide_exports["int8"], threads=4)
    backend.advance(rows_of(backend.encode(ints(range(3, 43)), ints([40]))), 30)
    assert eventually(lambda: len(threads() - others) == 3)
    workers = threads() - others
    assert eventually(lambda: all(psutil.Process(worker).status() == "sleeping" for worker in workers))
    backend.close()
    assert eventually(lambda: not workers & threads())


def test_more_callers_than_threads_get_their_own_answers(wide_exports):
    backend, found = opened(wide_exports["int8"], threads=2), {}

    def answer(number):
        handles = backend.encode(ints(range(3, 13 + number)), ints([10 + number]))
        return backend.advance(rows_of(handles), 50).ids

    callers = [threading.Thread(target=lambda n=n: found.update({n: answer(n)})) for n in range(6)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, callers))
    for number in range(6):
        np.testing.assert_array_equal(found[number], answer(number))


ANSWER = f"""
from t5_runtime import OnnxT5
first, second = OnnxT5("."), OnnxT5(".")
print(first.backend, second.predict({PROMPTS[:2]}))
"""


def test_an_export_brings_its_library(copy, runtimes, tmp_path):
    done = run_python(ANSWER, copy, CC="/no/compiler", XDG_CACHE_HOME=str(tmp_path))
    assert (done.stdout, done.stderr) == (f"compiled {runtimes['onnx'].predict(PROMPTS[:2])}\n", "")


def test_without_a_library_or_a_compiler_onnxruntime_answers_and_says_so_once(copy, runtimes, tmp_path):
    (copy / "t5_runtime/backends/compiled" / building.library_name()).write_bytes(b"for another machine")
    done = run_python(ANSWER, copy, CC="/no/compiler", XDG_CACHE_HOME=str(tmp_path))
    assert done.stdout == f"onnxruntime {runtimes['onnx'].predict(PROMPTS[:2])}\n"
    (line,) = done.stderr.splitlines()
    assert "slower onnxruntime back end" in line and "gcc or clang" in line


@pytest.mark.thorough
def test_on_another_machine_an_export_builds_its_library(copy, runtimes, tmp_path):
    (copy / "t5_runtime/backends/compiled" / building.library_name()).unlink()
    done = run_python(ANSWER, copy, XDG_CACHE_HOME=str(tmp_path))
    assert done.stdout == f"compiled {runtimes['onnx'].predict(PROMPTS[:2])}\n"


def test_an_unknown_instruction_set_is_refused(exports, monkeypatch):
    monkeypatch.setenv("T5_EXPORT_ISA", "sse9")
    with pytest.raises(t5_export.InputError, match="T5_EXPORT_ISA.*avx2"):
        t5_export.load(exports["onnx"].path)
