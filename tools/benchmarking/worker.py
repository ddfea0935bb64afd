"""Keeps each contender in a process of its own, so that no two share a thread pool or a heap."""

import json
import os
import shutil
import subprocess
import sys
import time
from typing import Any

import psutil

from t5_export.system import isolation
from tools.benchmarking.contenders import CONTENDERS

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_ENVIRONMENT = os.environ | isolation.QUIET_ENVIRONMENT | {"PYTHONWARNINGS": "ignore", "PYTHONPATH": _ROOT}


def prepared(name: str, model: str, work_dir: str) -> str:
    """The directory of a contender's files, made the first time that it is asked for."""
    directory = os.path.join(os.path.abspath(work_dir), model.strip("/").replace("/", "--"), name)
    if not os.path.isdir(directory):
        print(f"Preparing {name} ...", file=sys.stderr)
        unfinished = f"{directory}.unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        os.makedirs(unfinished)
        command = [sys.executable, "-m", __name__, "prepare", name, model, unfinished]
        subprocess.run(command, check=True, env=_ENVIRONMENT, stdout=sys.stderr)
        os.rename(unfinished, directory)
    return directory


class Worker:
    def __init__(self, name: str, directory: str, threads: int) -> None:
        command = [sys.executable, "-m", __name__, "answer", name, directory, str(threads)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=_ENVIRONMENT
        )

    def ask(self, requests: list[list[str]], beam_size: int = 1) -> tuple[float, list[str]]:
        """The seconds that the requests took, one after another, and their outputs."""
        assert self._process.stdin and self._process.stdout
        print(json.dumps([requests, beam_size]), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise SystemExit("A contender died; its error is above.")
        return json.loads(reply)

    def resident_bytes(self) -> int:
        return psutil.Process(self._process.pid).memory_info().rss

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: Any) -> None:
        self._process.kill()
        self._process.wait()


def _answer_requests(name: str, directory: str, threads: int) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    answer = CONTENDERS[name].load(directory, threads)
    for line in sys.stdin:
        requests, beam_size = json.loads(line)
        start = time.perf_counter()
        outputs = [text for request in requests for text in answer(request, beam_size)]
        print(json.dumps([time.perf_counter() - start, outputs]), file=replies, flush=True)


if __name__ == "__main__":
    job, contender, first, second = sys.argv[1:]
    if job == "prepare":
        CONTENDERS[contender].prepare(first, second)
    else:
        _answer_requests(contender, first, int(second))
