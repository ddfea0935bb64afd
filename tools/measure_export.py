"""Runs a command, and prints its time and the peak memory of all its processes together.

python tools/measure_export.py python -m t5_export.main --model_dir=t5-3b-shaped --export_dir=out
"""

import contextlib
import subprocess
import sys
import time

import psutil

_SAMPLE_SECONDS = 0.05


def _resident_bytes(root: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            total += process.memory_info().rss
    return total


def main() -> int:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        print(__doc__)
        return 2
    start, peak = time.monotonic(), 0
    with subprocess.Popen(sys.argv[1:]) as command:
        root = psutil.Process(command.pid)
        while command.poll() is None:
            peak = max(peak, _resident_bytes(root))
            time.sleep(_SAMPLE_SECONDS)
    print(f"{time.monotonic() - start:.0f} s, peak memory {peak / 1e9:.2f} GB", file=sys.stderr)
    return command.returncode


if __name__ == "__main__":
    sys.exit(main())
