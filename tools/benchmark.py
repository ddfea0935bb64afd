"""Times the exports and their peers, text in to text out, interleaved in one run.

    python tools/benchmark.py --model=google-t5/t5-small --text=news.txt [--device=cuda]
    python tools/benchmark.py --model=sentence-transformers/sentence-t5-base --workloads embed \\
        --contenders onnx-float32 sentence-transformers-float32 sentence-transformers-bfloat16

Needs `pip install '.[benchmark,torch]'`. Only ratios within one run mean anything. A contender such as
onnx-int8@../old is that export as another checkout makes and runs it.
"""

import argparse
import contextlib
import json
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from t5_export import sources  # noqa: E402
from t5_export.models.text import TextModel  # noqa: E402
from t5_export.runtime import machine  # noqa: E402
from t5_export.runtime.text.tokenizer import Tokenizer  # noqa: E402
from t5_export.sources.request import SourceRequest  # noqa: E402
from t5_export.system import files  # noqa: E402
from tools.benchmarking import adapters, workloads  # noqa: E402
from tools.benchmarking.contenders import CONTENDERS, usual_on  # noqa: E402
from tools.benchmarking.worker import ENVIRONMENT, Worker, contender_of, prepared  # noqa: E402

# Thread pools spin for up to 200 ms after their work, and would slow the next contender.
_SETTLE_SECONDS = 0.25
_FILE_ROWS = {"cpu": 512, "cuda": 2000}
_USUAL_COLUMNS = ["short", "long", "batch", "beam", "file", "file_beams", "load", "start"]
_ONLY_OURS = ["rank", "score", "alone", "beside", "after", "models", "servers"]


def _cpu_name() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as stream:
        info = stream.read()
        if name := re.search(r"model name\s*: (.*)", info):
            return f"{name[1]} ({'with' if 'vnni' in info else 'without'} VNNI)"
    return platform.processor()


def _gpu_names() -> str:
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        return ", ".join(subprocess.check_output(command, text=True).splitlines())
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"--device=cuda needs an NVIDIA GPU, and nvidia-smi finds none: {error}") from None


def _spread(values: list[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}


def _time(
    workload: workloads.Workload, workers: dict[str, Worker], rounds: int, tokenizer: Tokenizer, device: str
) -> dict[str, Any]:
    times: dict[str, list[float]] = {name: [] for name in workers}
    tokens, how = {}, (workload.beam_size, workload.job)
    # On a GPU every shape has a first use that is slow, and the peers try out their batch sizes.
    warm_up = [workload.requests[0][:32]] if device == "cpu" else workload.requests
    for worker in workers.values():
        worker.ask(warm_up, *how)
    for number in range(rounds):
        for name in list(workers)[:: -1 if number % 2 else 1]:
            time.sleep(_SETTLE_SECONDS)
            seconds, outputs = workers[name].ask(workload.requests, *how)
            times[name].append(1000 * seconds / len(workload.requests))
            tokens[name] = sum(len(tokenizer.encode(text, 1024)[0]) for text in outputs) / len(
                workload.requests
            )
    return {name: _spread(times[name]) | {"tokens": tokens[name]} for name in workers}


def _time_start_up(
    directories: dict[str, str], request: list[str], threads: int, rounds: int
) -> dict[str, Any]:
    times: dict[str, list[float]] = {name: [] for name in directories}
    resident = {}
    for _ in range(rounds):
        for name, directory in directories.items():
            start = time.perf_counter()
            with Worker(name, directory, threads) as worker:
                worker.ask([request])
                times[name].append(1000 * (time.perf_counter() - start))
                resident[name] = worker.resident_bytes()
    return {
        name: _spread(times[name])
        | {"resident_bytes": resident[name], "file_bytes": files.tree_size(directory)}
        for name, directory in directories.items()
    }


def _time_exports(names: list[str], model: str, rounds: int) -> dict[str, Any]:
    times: dict[str, list[float]] = {
        name: [] for name in names if name in CONTENDERS and CONTENDERS[name].command
    }
    for _ in range(rounds):
        for name in times:
            with tempfile.TemporaryDirectory() as scratch:
                words = [
                    word.format(model=model, directory=f"{scratch}/out") for word in CONTENDERS[name].command
                ]
                start = time.perf_counter()
                subprocess.run(
                    [sys.executable, "-m", *words], check=True, capture_output=True, env=ENVIRONMENT
                )
                times[name].append(1000 * (time.perf_counter() - start))
    return {name: _spread(found) for name, found in times.items()}


def _takes_part(name: str, label: str) -> bool:
    contender = contender_of(name)
    if contender.is_ours:
        return label not in contender.skips
    return label not in (*contender.skips, *_ONLY_OURS) and (label == "embed") == contender.only_embeds


def _table(results: dict[str, dict[str, Any]], names: list[str]) -> str:
    def cell(found: dict[str, float] | None) -> str:
        if found is None:
            return ""
        timing = f"{found['median']:.0f} ({found['low']:.0f}-{found['high']:.0f})"
        if "tokens" in found:
            return f"{timing}, {found['tokens']:.0f} tok"
        if "file_bytes" not in found:
            return timing
        resident, stored = (files.format_size(found[key]) for key in ("resident_bytes", "file_bytes"))
        return f"{timing}, {resident} for {stored} of files"

    rows = [["ms per request", *results], ["---"] * (len(results) + 1)]
    rows += [[name, *(cell(column.get(name)) for column in results.values())] for name in names]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--text", help="English sentences, one a line; a small built-in text by default")
    parser.add_argument("--document_ids", help="each line's document; 20 lines make a document by default")
    parser.add_argument("--device", choices=_FILE_ROWS, default="cpu", help="chooses the usual contenders")
    parser.add_argument("--contenders", nargs="+", help=" ".join(CONTENDERS))
    columns = [*_USUAL_COLUMNS, "summary", "report", "embed", *_ONLY_OURS, "export"]
    parser.add_argument("--workloads", nargs="*", choices=columns, default=_USUAL_COLUMNS)
    parser.add_argument("--rounds", type=int, default=5, help="timings of each contender on a workload")
    parser.add_argument("--file_rounds", type=int, default=3, help="the same for the files, load and export")
    parser.add_argument("--threads", type=int, default=machine.usable_cores(), help="for each contender")
    parser.add_argument(
        "--work_dir", default="exports/benchmark", help="keeps each contender's files between runs"
    )
    parser.add_argument("--json", action="store_true", help="print the results as data, not as a table")
    given = parser.parse_args()
    processor = _cpu_name() if given.device == "cpu" else f"{_cpu_name()}, with {_gpu_names()}"
    given.contenders = given.contenders or usual_on(given.device)

    directories = {name: prepared(name, given.model, given.work_dir) for name in given.contenders}
    model = sources.read(SourceRequest(given.model))
    assert isinstance(model, TextModel)
    requests = workloads.build(given.text, given.document_ids, _FILE_ROWS[given.device])
    results = {}
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(Worker(name, path, given.threads)) for name, path in directories.items()
        }
        for label in filter(requests.__contains__, given.workloads):
            print(f"Timing {label} ...", file=sys.stderr)
            entrants = {name: worker for name, worker in workers.items() if _takes_part(name, label)}
            rounds = given.file_rounds if label in ("file", "file_beams", "load") else given.rounds
            results[label] = _time(
                requests[label], entrants, rounds, Tokenizer(model.vocabulary), given.device
            )
    if "start" in given.workloads:
        results["start"] = _time_start_up(
            directories, requests["short"].requests[0], given.threads, given.rounds
        )
    if "export" in given.workloads:
        results["export"] = _time_exports(given.contenders, given.model, given.file_rounds)
    if given.json:
        print(
            json.dumps(
                {"model": given.model, "cpu": processor, "threads": given.threads, "results": results},
                indent=1,
            )
        )
    else:
        print(f"{given.model} on {given.threads} threads of {processor}: median (range), output tokens\n")
        print(_table(results, given.contenders))
        if adapters.APART in directories:
            print("", *adapters.targets(results, directories[adapters.APART]), sep="\n")


if __name__ == "__main__":
    main()
