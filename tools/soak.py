"""Times an ONNX export's own server, then keeps it under rough traffic across two reloads.

python -m tools.soak exports/t5 --input_file=english.txt --prefix='translate English to German: '

Given several exports, it serves them together and reloads each, while one more comes and goes. It asks
every adapter too. Each answer must be exactly the one that `load()` gives. Exits with 1 if a check fails.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

import t5_export
from t5_export.artifacts import loading
from tools.soak_traffic import HANG_UP_ROUTES, TRANSLATE, Case, Traffic

_START_SECONDS = 300
_MAX_GROWTH = 1.1
_VISITOR = "visitor"


def _by_name(exports: Sequence[str]) -> dict[str, str]:
    return {f"m{number}" if len(exports) > 1 else "t5": path for number, path in enumerate(exports)}


class Server:
    """`python -m t5_runtime.serve --reload`, on copies of the exports."""

    def __init__(self, exports: Sequence[str], directory: Path) -> None:
        self.exports, self._directory = _by_name(exports), directory
        self.log = directory / "log"
        self.url = ""
        self.publish(1)
        first = directory / "models" / next(iter(self.exports)) / "1"
        path = "../.." if len(exports) > 1 else "."
        flags = ["--host=127.0.0.1", "--port=0", "--reload", "--log_requests", "--request_timeout=120"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "t5_runtime.serve", path, *flags], cwd=first, stderr=log
            )

    def publish(self, version: int) -> None:
        """Of several models, the second version brings a visitor, and the third takes it away."""
        exports, models = dict(self.exports), self._directory / "models"
        if len(exports) > 1 and version == 2:
            exports[_VISITOR] = exports["m0"]
        shutil.rmtree(models / _VISITOR, ignore_errors=True)
        for name, export in exports.items():
            shutil.copytree(export, self._directory / "staged")
            os.renames(self._directory / "staged", models / name / str(version))

    async def ready(self) -> None:
        async with asyncio.timeout(_START_SECONDS):
            while not (found := re.search(r"Serving on (\S+)\s", self.log.read_text())):
                if self.process.poll() is not None:
                    sys.exit(self.log.read_text())
                await asyncio.sleep(0.1)
        self.url = found[1]

    async def metrics(self, session: aiohttp.ClientSession) -> Callable[..., int]:
        """Takes a name and any labels, and adds up the samples that have them."""
        async with session.get(f"{self.url}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        samples = [sample for family in families for sample in family.samples]

        def total(name: str, **labels: Any) -> int:
            wanted = {(label, str(value)) for label, value in labels.items()}
            return int(sum(x.value for x in samples if x.name == f"t5_{name}" and wanted <= x.labels.items()))

        return total


@contextlib.asynccontextmanager
async def serving(*exports: str) -> AsyncIterator[Server]:
    with tempfile.TemporaryDirectory() as directory:
        server = Server(exports, Path(directory))
        try:
            await server.ready()
            yield server
        finally:
            server.process.kill()
            server.process.wait()


async def _time_clients(traffic: Traffic, clients: int, seconds: float) -> None:
    latencies, start = [], time.monotonic()

    async def client(chooser: random.Random) -> None:
        while (sent := time.monotonic()) < start + seconds:
            await traffic.predict(chooser.choice(traffic.cases))
            latencies.append(1000 * (time.monotonic() - sent))

    await asyncio.gather(*(client(random.Random(seed)) for seed in range(clients)))
    median, p99 = np.percentile(latencies, [50, 99])
    print(f"| {clients} | {len(latencies) / (time.monotonic() - start):.1f} | {median:.0f} | {p99:.0f} |")


async def _soak(server: Server, traffic: Traffic, clients: int, seconds: float) -> list[int]:
    """Returns the server's resident memory at each hundredth of the time."""
    start, memory = time.monotonic(), []

    async def client(chooser: random.Random) -> None:
        while time.monotonic() < start + seconds:
            await traffic.any_request(chooser)

    async def watch() -> None:
        for percent in range(1, 101):
            await asyncio.sleep(start + seconds * percent / 100 - time.monotonic())
            memory.append(psutil.Process(server.process.pid).memory_info().rss)
            if percent in (33, 66):
                await asyncio.to_thread(server.publish, 1 + percent // 33)

    await asyncio.gather(watch(), *(client(random.Random(seed)) for seed in range(clients)))
    return memory


def _checks(
    server: Server, traffic: Traffic, total: Callable[..., int], memory: list[int]
) -> dict[str, bool]:
    log = server.log.read_text().splitlines()
    logged = [json.loads(line) for line in log if line.startswith("{")]
    # A client that hangs up cannot know whether its answer was ready first. The log does.
    finished = [x for x in logged if x["route"] in HANG_UP_ROUTES and x["status"] == 200]
    answered = traffic.answered + [traffic.abandoned[line["id"]] for line in finished]
    sent = {
        200: len(answered) + traffic.translated,
        499: len(traffic.abandoned) - len(finished),
        **traffic.refused,
    }
    counted = {status: total("requests_total", status=status) for status in sent}
    by_model = {}
    for model in server.exports:
        label = {"model": model} if len(server.exports) > 1 else {}
        cases = [case for case in answered if case.name.partition(":")[0] == model]
        # What a document's sentences take is known only to the server.
        documents = [x for x in logged if x["route"] == TRANSLATE and label.items() <= x.items()]
        tokens = [
            (
                sum(getattr(x, name) for x in cases),
                total(f"{name}_total", **label) - sum(x.get(name, 0) for x in documents),
            )
            for name in ("input_tokens", "output_tokens")
        ]
        reloads = total("reloads_total", result="switched", **label)
        by_model[f"{model}: {reloads} reloads; tokens in and out, expected and counted: {tokens}"] = (
            reloads == 2 and all(expected == found for expected, found in tokens)
        )
    if len(server.exports) > 1:
        visit = [f"Now serving version 2 of {_VISITOR}", f"No longer serving {_VISITOR}"]
        by_model["another model came and went"] = all(line in log for line in visit)
    busy = [total(name) for name in ("requests_in_flight", "queue_depth", "slots_in_use")]
    before, after = (statistics.median(part) / 1e6 for part in (memory[20:33], memory[87:]))
    peak, faults = max(memory) / 1e6, f"{len(traffic.faults)} faults {traffic.faults[:3]}"
    return {
        f"{len(traffic.answered) + traffic.translated} good requests, {faults}": not traffic.faults,
        f"by status, sent {sent} and counted {counted}": counted == sent,
        f"{len(logged)} lines in the log": len(logged) == sum(sent.values()) == total("requests_total"),
        "no traceback in the log": not any(line.startswith("Traceback") for line in log),
        **by_model,
        f"in flight, waiting and running at the end: {busy}": not any(busy),
        f"memory {before:.0f} MB before the reloads, {after:.0f} MB at the end, {peak:.0f} MB at most": (
            after <= before * _MAX_GROWTH
        ),
    }


async def run(exports: list[str], cases: list[Case], given: argparse.Namespace) -> bool:
    connector = aiohttp.TCPConnector(limit=0)
    async with serving(*exports) as server, aiohttp.ClientSession(connector=connector) as session:
        traffic = Traffic(session, server.url, cases, given.prefix, len(exports) > 1)
        print("| clients | requests a second | median, ms | 99th percentile, ms |\n|---|---|---|---|")
        for clients in (1, 16, 64):
            await _time_clients(traffic, clients, given.timing_seconds)
        memory = await _soak(server, traffic, given.clients, given.seconds)
        await asyncio.sleep(1)  # For the server to notice the last hang-ups.
        checks = _checks(server, traffic, await server.metrics(session), memory)
        server.process.terminate()
        checks["exit status 0 after SIGTERM"] = await asyncio.to_thread(server.process.wait, 60) == 0
    for line, has_passed in checks.items():
        print(f"{'ok    ' if has_passed else 'FAILED'} {line}")
    return all(checks.values())


def _cases(exports: list[str], given: argparse.Namespace) -> list[Case]:
    lines = Path(given.input_file).read_text("utf-8-sig").splitlines()
    lines = [line for line in lines if line.strip()][: given.texts]
    texts, cases = [given.prefix + line for line in lines], []
    for name, export in _by_name(exports).items():
        with contextlib.closing(t5_export.load(export)) as model:
            for adapter in ("", *model.adapters):
                rows = model.generate(texts, adapter=adapter)
                translations = model.translate(lines, prefix=given.prefix, adapter=adapter)
                asked = f"{name}:{adapter}" if adapter else name
                cases += [
                    Case(
                        asked, text, row["outputs"][0], row["input_tokens"], row["output_tokens"], translation
                    )
                    for text, row, translation in zip(texts, rows, translations, strict=True)
                ]
    names, answers = {case.name for case in cases}, {case.answer for case in cases}
    print(f"{len(texts)} texts for each of {', '.join(sorted(names))}, with {len(answers)} different answers")
    return cases


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("exports", nargs="+", help="an ONNX export's directory")
    parser.add_argument("--input_file", required=True, help="one text a line")
    parser.add_argument("--prefix", default="", help="goes before each line")
    parser.add_argument("--texts", type=int, default=256, help="how many of the lines to use")
    parser.add_argument("--clients", type=int, default=64, help="during the mixed traffic")
    parser.add_argument("--seconds", type=float, default=600, help="of mixed traffic")
    parser.add_argument("--timing_seconds", type=float, default=20, help="for each of 1, 16 and 64 clients")
    arguments = parser.parse_args()
    found = [loading.find_version(export) for export in arguments.exports]
    sys.exit(not asyncio.run(run(found, _cases(found, arguments), arguments)))
