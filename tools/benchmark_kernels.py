"""Times the compiled back end's matrix products alone, on random weights that come from memory.

    python tools/benchmark_kernels.py [--shapes 288x65536x1024 1x3072x768:4] [--precisions int8 int4]

A shape is rows x depth x columns. After a colon comes the percentage of the input that a ReLU left.
T5_EXPORT_ISA caps the instruction set, and T5_EXPORT_CFLAGS adds to the build.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from t5_export.runtime.backends.compiled import building  # noqa: E402

_PRECISIONS = ["float32", "bfloat16", "int8", "int4"]  # In the order of the C's Precision.
# T5-Base's wi and wo for one row, a batch and an encoder's pass, and then T5-3B's and T5-11B's wo.
_SHAPES = [f"{rows}x{matrix}" for rows in (1, 16, 288) for matrix in ("768x3072", "3072x768:4")]
_SHAPES += [f"288x{depth}x1024{live}" for depth in (16384, 65536) for live in ("", ":4")]
_SOURCES = ["agreement", "arena", "cpu", "errors", "matrix", "pool", "product"]


class Shape(NamedTuple):
    rows: int
    depth: int
    columns: int
    live_percent: int

    def __str__(self) -> str:
        live = f", {self.live_percent}% live" if self.live_percent < 100 else ""
        return f"{self.rows} x {self.depth} x {self.columns}{live}"


def shape(text: str) -> Shape:
    match = re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d*)x([1-9]\d{0,5})(?::(\d\d?))?", text)
    if not match or int(match[2]) % 2 or int(match[2]) > 65536:
        raise argparse.ArgumentTypeError(f"{text} is not like 16x768x3072, with an even depth up to 65536")
    return Shape(*map(int, match.groups("100")))


def _build(directory: Path) -> str:
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *building.FLAGS, f"-I{building.SOURCES}"]
    compiler += shlex.split(os.environ.get(building.FLAGS_VARIABLE, ""))
    sources = [*building.SOURCES.glob("isa/*.c"), *(building.SOURCES / f"{name}.c" for name in _SOURCES)]
    objects = building.compile_all(
        compiler, [*sources, Path(__file__).parent / "benchmarking/kernels.c"], directory
    )
    building.run([*compiler, *objects, "-lm", "-o", str(directory / "kernels")])
    return str(directory / "kernels")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shapes", nargs="+", type=shape, default=list(map(shape, _SHAPES)))
    parser.add_argument("--precisions", nargs="+", choices=_PRECISIONS, default=_PRECISIONS)
    parser.add_argument("--threads", type=int, choices=range(1, 1025), metavar="N", default=1)
    parser.add_argument("--seconds", type=float, default=0.1, help="spent on each product")
    given = parser.parse_args()
    words = [os.environ.get("T5_EXPORT_ISA", ""), given.threads, given.seconds]
    for each in given.shapes:
        words += [word for name in given.precisions for word in (_PRECISIONS.index(name), *each)]
    with tempfile.TemporaryDirectory() as directory:
        lines = iter(
            subprocess.check_output([_build(Path(directory)), *map(str, words)], text=True).splitlines()
        )
    print(
        f"{next(lines)} on {given.threads} threads: G multiply-adds a second (us to multiply + us to round)\n"
    )
    print(f"| shape | {' | '.join(given.precisions)} |\n|{'---|' * (len(given.precisions) + 1)}")
    for each in given.shapes:
        times = [map(float, next(lines).split()) for _ in given.precisions]
        work = each.rows * each.depth * each.columns / 1000
        cells = (f"{work / product:.0f} ({product:.0f} + {rounding:.0f})" for rounding, product in times)
        print(f"| {each} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
