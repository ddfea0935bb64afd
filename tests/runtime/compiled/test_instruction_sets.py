"""Each instruction set's kernels against plain C: on this CPU, under QEMU, or with emulated instructions."""

import ctypes
import errno
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from t5_export.runtime.api.calls import Placement
from t5_export.runtime.backends import open_backend
from t5_export.runtime.backends.compiled import building, library
from t5_export.runtime.description import Description
from tests.runtime.backends import models
from tests.runtime.backends.calls import Row, packed, rows_of

PROGRAMS = Path(__file__).parent / "programs"
SOURCES = building.SOURCES
NORMED = "0.849 1.131"  # (3, 4) over its root mean square.
ONE_SMALL_TILE = bytes([1, *[0] * 15, 32, *[0] * 31, 4, *[0] * 15])  # Four rows of 32 bytes.

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulators are set up for x86")


def needs(program):
    return shutil.which(program) or pytest.skip(f"{program} is missing: run tools/install_test_programs.sh")


def output_of(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def emulated_objects(tmp_path_factory):
    """The whole library, for a CPU that has every x86 set. AVX2 is real, and the later ones are emulated."""
    if not Path("/usr/include/simde").exists():
        pytest.skip("SIMDe is missing: run tools/install_test_programs.sh")
    directory = tmp_path_factory.mktemp("emulated")
    compiler = ["gcc", *building.FLAGS, "-Og", "-fvisibility=default", *building.OWN_FLAGS["avx2.c"]]
    emulation = [f"-I{PROGRAMS}/emulated", "-DEMULATED", "-Wno-psabi"]
    sources = [source for source in SOURCES.rglob("*.c") if not source.name.startswith("neon")]
    output_of(*compiler, *emulation, "-c", *sources, cwd=directory)
    output_of(*compiler, "-c", *SOURCES.glob("isa/neon*.c"), cwd=directory)
    return sorted(directory.glob("*.o"))


class Emulated:
    """Opens back ends on a library of those objects, and shows the state of its CPU and its Linux."""

    def __init__(self, objects, directory, monkeypatch):
        output_of("gcc", "-shared", *objects, "-lm", "-o", directory / "emulated.so")
        opened, self.state = library._open(directory / "emulated.so"), ctypes.CDLL(directory / "emulated.so")
        monkeypatch.setattr(library, "_found", lambda: opened)
        monkeypatch.delenv("T5_EXPORT_ISA", raising=False)
        self.shapes = (ctypes.c_uint8 * 64).in_dll(self.state, "tile_shapes")

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self.state, name)

    def open(self, name):
        return open_backend(models.export(name), Placement(1, backend="compiled"))


@pytest.fixture
def emulated(emulated_objects, tmp_path, monkeypatch):
    return Emulated(emulated_objects, tmp_path, monkeypatch)


def test_the_x86_kernels_agree_with_plain_c(emulated_objects, tmp_path):
    names = ["avx2", "avx_vnni", "avx512_vnni", "amx"]
    sets = "-DSETS=" + ",".join(f"&{name}_kernels" for name in names)
    program = tmp_path / "kernels"
    output_of("gcc", f"-I{SOURCES}", sets, PROGRAMS / "kernels.c", *emulated_objects, "-lm", "-o", program)
    assert output_of(program).splitlines() == [f"{name} 4 caught" for name in names]


def test_no_cut_of_a_product_among_many_threads_changes_a_bit(emulated_objects, tmp_path):
    program = tmp_path / "products"
    output_of("gcc", "-O1", f"-I{SOURCES}", PROGRAMS / "products.c", *emulated_objects, "-lm", "-o", program)
    assert output_of(program, "avx2") == "cut by columns, cut by depth"


def test_float32_with_bfloat16_weights_is_exact_in_tiles(emulated, tmp_path, monkeypatch):
    export = Description.load(shutil.copytree(models.export("wide-float32").directory, tmp_path / "export"))
    with open(export.weights.path, "r+b") as file:
        np.memmap(file, np.uint32)[:] &= 0xFFFF0000
    inputs = [range(3, 23), range(40, 43)]
    backend = open_backend(export, Placement(1, backend="compiled"))
    in_tiles = backend.states(*packed(inputs))
    assert backend.instruction_set == "amx"
    np.testing.assert_array_equal(in_tiles[20:], backend.states(*packed(inputs[1:])))
    monkeypatch.setenv("T5_EXPORT_ISA", "avx512_vnni")
    in_vectors = open_backend(export, Placement(1, backend="compiled")).states(*packed(inputs))
    assert 0 < np.abs(in_tiles - in_vectors).max() < 2e-5 * np.abs(in_vectors).max()


@pytest.mark.parametrize(
    ("name", "callers_shapes"), [("t5-int8", bytes(64)), ("t5-int4", ONE_SMALL_TILE)], ids=["none", "its own"]
)
def test_tiles_change_no_answer_and_the_caller_gets_its_own_shapes_back(
    emulated, name, callers_shapes, monkeypatch
):
    def answers(expected_set):
        backend = emulated.open(name)
        assert backend.instruction_set == expected_set and bytes(emulated.shapes) == callers_shapes
        handles = backend.encode(*packed([range(3, 12)] * 8))
        assert bytes(emulated.shapes) == callers_shapes
        found = backend.advance(rows_of([Row(handle, 5 + handle) for handle in handles], vocab_size=0), 2)
        assert bytes(emulated.shapes) == callers_shapes
        return backend, found

    emulated.shapes[:] = callers_shapes
    backend, in_tiles = answers("amx")
    assert backend.instruction_set_note == ""
    monkeypatch.setenv("T5_EXPORT_ISA", "avx512_vnni")
    np.testing.assert_equal(in_tiles, answers("avx512_vnni")[1])
    states = backend.states(*packed([range(3, 12)]))
    emulated["tiles_are_faulty"].value = 1
    assert (backend.states(*packed([range(3, 12)])) != states).any()  # So the tiles did take part.


@pytest.mark.parametrize("name", ["wide-int8", "wide_gemma-int8", "longt5_global-int8"])
def test_an_encoder_that_attends_in_tiles_is_as_near_to_transformers_in_any_batch(
    emulated, monkeypatch, name
):
    source = models.checkpoint(name)
    inputs, expected = source.inputs[:2], np.concatenate(source.answers.states[:2])
    backend = emulated.open(name)
    in_tiles = backend.states(*packed(inputs))
    np.testing.assert_array_equal(in_tiles[len(inputs[0]) :], backend.states(*packed(inputs[1:])))
    monkeypatch.setenv("T5_EXPORT_ISA", "avx512_vnni")
    in_vectors = emulated.open(name).states(*packed(inputs))
    assert (in_tiles != in_vectors).any()
    assert np.abs(in_tiles - expected).mean() < 1.2 * np.abs(in_vectors - expected).mean()


@pytest.mark.parametrize(
    ("name", "cap", "state", "requests", "reason"),
    [
        ("t5-int8", "", {"tile_refusal": errno.ENOSPC}, 1, "signal stack (sigaltstack) is too small"),
        ("t5-int8", "", {"tile_refusal": errno.EINVAL}, 1, "Linux 5.16"),
        ("t5-int8", "", {"tiles_are_faulty": 1}, 1, "failed its check against plain C"),
        ("t5-int8", "avx512_vnni", {}, 0, "T5_EXPORT_ISA is avx512_vnni"),
        ("t5-float32", "", {}, 0, "only float32 products"),
    ],
)
def test_tiles_are_asked_for_only_to_use_them_and_their_loss_is_explained(
    emulated, monkeypatch, name, cap, state, requests, reason
):
    monkeypatch.setenv("T5_EXPORT_ISA", cap)
    for variable, value in state.items():
        emulated[variable].value = value
    backend = emulated.open(name)
    assert (backend.instruction_set, emulated["tile_requests"].value) == ("avx512_vnni", requests)
    assert (
        backend.instruction_set_note.startswith("amx is not used: ")
        and reason in backend.instruction_set_note
    )


def test_a_compiler_that_does_not_know_a_set_is_named_as_the_reason(emulated_objects, tmp_path, monkeypatch):
    old_compiler = tmp_path / "cc"
    old_compiler.write_text('#!/bin/sh\ncase "$*" in *-mamx*) exit 1;; esac\nexec gcc "$@"\n')
    old_compiler.chmod(0o755)
    objects = building.compile_all([str(old_compiler), *building.FLAGS], [SOURCES / "isa/amx.c"], tmp_path)
    emulated = Emulated(objects + [o for o in emulated_objects if o.name != "amx.o"], tmp_path, monkeypatch)
    backend = emulated.open("t5-int8")
    assert (backend.instruction_set, emulated["tile_requests"].value) == ("avx512_vnni", 0)
    assert (
        "amx is not used: the library was built by a compiler older than gcc 11"
        in backend.instruction_set_note
    )


@pytest.mark.in_ci
def test_on_arm_the_kernels_agree_with_plain_c_and_each_cpu_gets_the_best_that_it_has(tmp_path):
    compiler = [needs("aarch64-linux-gnu-gcc"), *building.FLAGS, "-Og", f"-I{SOURCES}", "-Werror", "-static"]
    objects = building.compile_all(compiler, sorted(SOURCES.rglob("*.c")), tmp_path)
    for name, program in (("dot", "kernels"), ("i8mm", "kernels"), ("chosen", "chosen")):
        sets = f"-DSETS=&neon_{name}_kernels"
        output_of(*compiler, sets, PROGRAMS / f"{program}.c", *objects, "-lm", "-o", tmp_path / name)
    emulator = needs("qemu-aarch64")
    assert output_of(emulator, "-cpu", "neoverse-n1", tmp_path / "dot") == "neon_dot 4 caught"
    assert output_of(emulator, "-cpu", "max", tmp_path / "i8mm") == "neon_i8mm 4 caught"
    assert output_of(emulator, "-cpu", "max", tmp_path / "chosen") == f"neon_i8mm {NORMED}"
    assert output_of(emulator, "-cpu", "neoverse-n1", tmp_path / "chosen") == f"neon_dot {NORMED}"
    assert output_of(emulator, "-cpu", "cortex-a53", tmp_path / "chosen") == f"generic {NORMED}"


@pytest.fixture(scope="module")
def chosen(tmp_path_factory):
    program = tmp_path_factory.mktemp("chosen") / "chosen"
    output_of("gcc", f"-I{SOURCES}", PROGRAMS / "chosen.c", library.path(), "-o", program)
    return program


@pytest.mark.parametrize(
    ("cpu", "cap", "expected", "note"),
    [
        ("Nehalem", "", "generic", ""),
        ("SandyBridge", "amx", "generic", ""),
        ("Haswell", "", "avx2", ""),
        ("Haswell", "avx512_vnni", "avx2", ""),
        ("Haswell", "generic", "generic", "avx2 is not used: T5_EXPORT_ISA is generic"),
        (
            "Haswell,-xsave",
            "",
            "generic",
            "avx2 is not used: the operating system has not enabled its registers",
        ),
    ],
)
def test_one_library_runs_on_any_x86_cpu(chosen, cpu, cap, expected, note):
    assert output_of(needs("qemu-x86_64"), "-cpu", cpu, chosen, cap) == f"{expected} {NORMED}\n{note}".strip()


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="it reads Linux's list of features")
def test_this_cpu_gets_the_best_set_that_it_has(chosen):
    flags = Path("/proc/cpuinfo").read_text().split()
    for name in ("avx2", "avx_vnni", "avx512_vnni"):
        assert output_of(chosen, name).startswith(f"{name} {NORMED}") == (name in flags)


def test_the_thread_pool_has_no_races(tmp_path):
    sources = [SOURCES / "pool.c", PROGRAMS / "pool.c"]
    output_of(
        "gcc", "-O1", "-g", "-fsanitize=thread", f"-I{SOURCES}", *sources, "-lm", "-o", tmp_path / "pool"
    )
    # The sanitizer's own memory map cannot cope with recent kernels' random addresses.
    assert output_of(needs("setarch"), "-R", tmp_path / "pool") == "workers helped"
