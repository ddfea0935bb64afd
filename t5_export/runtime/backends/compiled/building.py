"""Compiles c/ into one shared library, which needs nothing of Python. As a script it builds it in place.

setup.py and an export's Dockerfile run this before anything is installed, so it imports no other package.
"""

import concurrent.futures
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).parent / "c"
FLAGS_VARIABLE = "T5_EXPORT_CFLAGS"

# A product and a sum are fused only where the source says so, or tiles of two shapes could round differently.
FLAGS = (
    "-std=gnu11",
    "-O2",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-pthread",
    "-fPIC",
    "-fvisibility=hidden",
)
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mavx512vnni")
# Only these files get more than the architecture's baseline, so the library loads on any of its CPUs.
OWN_FLAGS = {
    "avx2.c": _AVX2,
    "avx_vnni.c": (*_AVX2, "-mavxvnni"),
    "avx512_vnni.c": _AVX512,
    "amx.c": (*_AVX512, "-mamx-tile", "-mamx-int8", "-mamx-bf16"),
    "neon_dot.c": ("-march=armv8.2-a+dotprod",),
    "neon_i8mm.c": ("-march=armv8.2-a+dotprod+i8mm",),
    "adapters.c": ("-O3",),
    "estimates.c": ("-O3",),
    "head.c": ("-O3",),
    "matrix.c": ("-O3",),
    "transformer.c": ("-O3",),
}


class BuildError(OSError):
    pass


@functools.cache
def library_name() -> str:
    """It changes with the sources, so a library that was built from others is never loaded."""
    digest = hashlib.sha256(repr((FLAGS, OWN_FLAGS, _users_flags())).encode())
    for path in sorted(SOURCES.rglob("*.[ch]")):
        digest.update(path.read_bytes())
    return f"library-{sys.platform}-{platform.machine()}-{digest.hexdigest()[:16]}.so"


def build(directory: Path, jobs: int | None = None) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *FLAGS, *_users_flags()]
    with tempfile.TemporaryDirectory(dir=directory) as work:
        objects = compile_all(compiler, sorted(SOURCES.rglob("*.c")), Path(work), jobs)
        built = Path(work, "library.so")
        run([*compiler, "-shared", *objects, "-lm", "-o", str(built)])
        content = built.read_bytes()
        built.write_bytes(content + hashlib.sha256(content).digest())  # The loader ignores what follows.
        built.chmod(0o755)
        return built.replace(directory / library_name())


def is_whole(library: Path) -> bool:
    """Whether it ends in its own hash. The loader would crash on a short file, and run a damaged one."""
    content = library.read_bytes()
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def compile_all(
    compiler: Sequence[str], sources: Sequence[Path], directory: Path, jobs: int | None = None
) -> list[str]:
    """Returns the object files. An instruction set that the compiler does not know is left empty."""

    def compile_one(source: Path) -> str:
        target, own = str(directory / f"{source.stem}.o"), OWN_FLAGS.get(source.name, ())
        probe = [*compiler, *own, "-Werror", "-fsyntax-only", str(SOURCES / "errors.c")]
        try:
            if own:
                run(probe)
        except BuildError:
            own = ()
        run([*compiler, *own, "-c", str(source), "-o", target])
        return target

    slowest_first = sorted(sources, key=lambda source: source.parent.name != "isa")
    with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
        return list(pool.map(compile_one, slowest_first))


def run(command: Sequence[str]) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"{command[0]} cannot be run: {error.strerror}") from error
    if done.returncode:
        raise BuildError(f"{command[0]} failed\n{done.stderr}")


def _users_flags() -> list[str]:
    return shlex.split(os.environ.get(FLAGS_VARIABLE, ""))


if __name__ == "__main__":
    print(build(SOURCES.parent))
