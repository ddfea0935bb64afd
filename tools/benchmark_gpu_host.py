"""The host's CPU time for one `advance` of the cuda back end, with nothing launched. It needs no GPU.

    python tools/benchmark_gpu_host.py EXPORT

The GPU idles for this long between calls, which beams, penalties and n-gram bans make at every step.
"""

import dataclasses
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from t5_export.runtime.api.calls import Placement  # noqa: E402
from t5_export.runtime.backends import open_backend  # noqa: E402
from t5_export.runtime.backends.cuda.network import CudaTransformer  # noqa: E402
from t5_export.runtime.backends.seam import Backend  # noqa: E402
from t5_export.runtime.description import Description  # noqa: E402
from tests.runtime.backends import calls, devices  # noqa: E402

_INPUT_TOKENS, _STEPS, _ROUNDS = 40, 48, 15


def _milliseconds(backend: Backend, count: int, beams: int, penalized: tuple[int, ...]) -> float:
    handles = backend.encode(*calls.packed([[5] * _INPUT_TOKENS] * (count // beams)))
    # A row with candidates is one token longer after each call, though no kernel has run.
    first = [
        calls.Row(handle, slot=slot, candidates=2 * beams, penalized=penalized)
        for handle in handles
        for slot in range(beams)
    ]
    rows, random = calls.rows_of(first, stops=[1], vocab_size=32), np.random.default_rng(0)
    steps = [
        dataclasses.replace(
            rows, lengths=rows.lengths + step, parents=random.integers(0, beams, count, np.int32)
        )
        for step in range(_STEPS)
    ]
    start = time.thread_time()
    for step in steps:
        backend.advance(step, 1)
    spent = time.thread_time() - start
    backend.release(handles)
    return 1000 * spent / _STEPS


def main(export: str) -> None:
    nothing: dict[str, Any] = dict.fromkeys(("step", "remember", "copy_pages"), lambda *_: None)
    with devices.standing_in(), mock.patch.multiple(CudaTransformer, **nothing):
        backend = open_backend(Description.load(export), Placement(device="cuda", cache_tokens=2**16))
        for label, count, beams, penalized in (
            ("1 row", 1, 1, ()),
            ("1 row, with a penalty", 1, 1, (3, 4)),
            ("4 beams", 4, 4, ()),
            ("256 rows", 256, 1, ()),
            ("256 rows, with a penalty", 256, 1, (3, 4)),
            ("64 x 4 beams", 256, 4, ()),
        ):
            times = [_milliseconds(backend, count, beams, penalized) for _ in range(_ROUNDS)]
            print(f"{label}: median {np.median(times):.3f} ms, best {min(times):.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
