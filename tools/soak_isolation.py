"""Sends an ONNX export's own server the costliest requests that its limits allow, one kind at a time.

python -m tools.soak_isolation exports/t5

The server may map at most 4 GB of data. For each kind it must live, answer /health within 0.5 s
throughout, and two seconds later be idle and within 200 MB of where it began. Exits with 1 otherwise.
Run it on a quiet machine: on a busy one, only the wait in the server's CPU time means anything.
The export must translate into German.
"""

import argparse
import asyncio
import contextlib
import json
import resource
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import aiohttp
import psutil

from t5_export.artifacts import loading
from tools.soak import Server, serving

MEMORY_CAP = 4 * 10**9
HEALTH_SECONDS, SETTLING_SECONDS, GROWTH_BYTES = 0.5, 2.0, 200 * 10**6
_IDLE_SECONDS, _IDLE_SHARE = 0.5, 0.1  # Over that time, it may use that share of a core.
_SENTENCE = "The house number {} is wonderful. "


class Case(NamedTuple):
    name: str
    path: str
    body: Any
    clients: int = 1
    patience: float = 5.0  # Seconds until each client hangs up.


def _document(text: str, **fields: Any) -> dict[str, Any]:
    return {"q": text, "source": "en", "target": "de", **fields}


def _repeated(pattern: str, characters: int) -> str:
    return "".join(map(pattern.format, range(characters // len(pattern) + 1)))[:characters]


def cases() -> Iterator[Case]:
    def ruled(name: str, **rule: Any) -> Case:
        return Case(name, "/generate", {"inputs": "Hello.", "parameters": rule}, patience=15)

    definitions: dict[str, Any] = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(1200)}
    definitions["d1200"] = {}
    yield ruled("a schema of 1,200 $defs", json_schema={"$defs": definitions, "$ref": "#/$defs/d0"})
    yield ruled("the regex a? 30,000 times", regex="a?" * 30_000)
    yield ruled("the regex a? 30,000 times, hung up on", regex="a?" * 30_001)._replace(patience=0.3)
    yield ruled("the regex [ 16,000 times", regex="[" * 16_000)

    yield Case("8 documents of 1 MB", "/translate", _document(_repeated(_SENTENCE, 10**6)), 8)
    yield Case("64 documents of 1 MB", "/translate", _document(_repeated(_SENTENCE, 10**6)), 64)
    yield Case("250 documents of 10 kB", "/translate", _document(_repeated(_SENTENCE, 10**4)), 250, 15)
    table = "|a" * 500 + "|\n" + "|-" * 500 + "|\n" + "|b\n" * 2700
    yield Case("a table of 500 ragged columns", "/translate", _document(table, format="markdown"))
    for name, pattern, format in (
        ("one paragraph", _SENTENCE, "text"),
        ("one sentence", "word{} ", "text"),
        ("lines", "a\n", "text"),
        ("placeholders", "%s a ", "text"),
        ("emphasis", "*a* ", "markdown"),
        ("a list", "- a\n", "markdown"),
        ("tags", "<b>a</b>", "html"),
    ):
        body = _document(_repeated(pattern, 2 * 10**6), format=format)
        yield Case(f"2 MB of {name}", "/translate", body, patience=10)

    yield Case("10 MB of empty lists", "/predict", {"instances": [[]] * 3_400_000})
    yield Case("10 MB of keys", "/generate", dict.fromkeys(map(str, range(900_000)), 0))
    yield Case("16 times 10 MB of numbers", "/predict", {"instances": [[1000] * 1_999_000]}, 16)
    yield Case("10 MB of stop sequences", "/v1/completions", {"prompt": "a", "stop": ["ab"] * 1_999_000})
    instances = [{"inputs": "a", "parameters": {"max_new_tokens": 1, "seed": i}} for i in range(10_000)]
    yield Case("10,000 rows with own options", "/predict", {"instances": instances}, 4)
    long_rows = [_repeated(_SENTENCE, 1000)] * 10_000
    yield Case("8 times 10,000 long rows", "/predict", {"instances": long_rows}, 8, patience=3)
    stopped = {"prompt": ["a"] * 10_000, "max_tokens": 2, "stop": list("wxyz"), "logprobs": 0}
    yield Case("10,000 rows with stops", "/v1/completions", stopped, patience=30)
    yield Case("10,000 streamed rows", "/v1/completions", stopped | {"stream": True}, patience=30)
    yield Case("10,000 vectors", "/v1/embeddings", {"input": ["a"] * 10_000}, patience=30)
    vectors = {"signature_name": "embed", "instances": ["a"] * 10_000}
    yield Case("10,000 vectors as tensors", "/predict", vectors, patience=30)
    labels = {"inputs": ["a"] * 1000, "parameters": {"candidate_labels": [*map(str, range(1000))]}}
    yield Case("1,000 labels for 1,000 rows", "/", labels)
    yield Case("131 kB to tokenize", "/tokenize", {"inputs": _repeated(_SENTENCE, 2**17)}, 8)


def _usage(server: Server) -> tuple[float, int]:
    """CPU seconds and resident bytes, of the server and its children."""
    seconds, resident = 0.0, 0
    parent = psutil.Process(server.process.pid)
    for process in (parent, *parent.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
            resident += process.memory_info().rss
    return seconds, resident


async def _measure(server: Server, session: aiohttp.ClientSession, case: Case) -> bool:
    body = json.dumps(case.body, separators=(",", ":")).encode()
    start = peak = _usage(server)[1]
    slowest = busiest = 0.0

    async def send() -> str:
        try:
            async with (
                asyncio.timeout(case.patience),
                session.post(server.url + case.path, data=body) as reply,
            ):
                async for _ in reply.content.iter_any():
                    pass
                return str(reply.status)
        except TimeoutError:
            return "hung up"

    async def watch() -> None:
        nonlocal slowest, busiest, peak
        while True:
            used, sent = _usage(server)[0], time.monotonic()
            try:
                async with session.get(f"{server.url}/health", raise_for_status=True):
                    pass
            finally:
                waited, (now_used, resident) = time.monotonic() - sent, _usage(server)
                slowest, peak = max(slowest, waited), max(peak, resident)
                busiest = max(busiest, min(waited, now_used - used))
            await asyncio.sleep(0.05)

    async with asyncio.TaskGroup() as group:
        watching = group.create_task(watch())
        outcomes = await asyncio.gather(*(send() for _ in range(case.clients)))
        await asyncio.sleep(SETTLING_SECONDS)
        watching.cancel()
    seconds, resident = _usage(server)
    await asyncio.sleep(_IDLE_SECONDS)
    share, growth = (_usage(server)[0] - seconds) / _IDLE_SECONDS, resident - start
    has_passed = slowest <= HEALTH_SECONDS and share <= _IDLE_SHARE and growth <= GROWTH_BYTES
    has_passed &= not {"424", "500"} & set(outcomes)
    print(
        f"| {case.name} | {', '.join(sorted(set(outcomes)))} | {slowest:.2f} | {busiest:.2f} | {share:.0%} "
        f"| {(peak - start) / 1e6:.0f} | {growth / 1e6:.0f} | {'ok' if has_passed else 'FAILED'} |",
        flush=True,
    )
    return has_passed


async def run(export: str, only: list[str]) -> bool:
    print(
        "| request | reply | slowest /health, s | in CPU time | CPU after | peak MB more | MB more after | |"
    )
    print("|---" * 8 + "|")
    results = []
    for case in cases():
        if only and not any(part in case.name for part in only):
            continue
        connector = aiohttp.TCPConnector(limit=0)
        async with serving(export) as server, aiohttp.ClientSession(connector=connector) as session:
            resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
            try:
                results.append(await _measure(server, session, case))
            except* (aiohttp.ClientError, psutil.NoSuchProcess):
                print(f"| {case.name} | the server died, or dropped a connection | | | | | | FAILED |")
                results.append(False)
    return bool(results) and all(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("export", help="an ONNX export's directory")
    parser.add_argument("--only", action="append", default=[], help="a part of the names of the requests")
    arguments = parser.parse_args()
    sys.exit(not asyncio.run(run(loading.find_version(arguments.export), arguments.only)))
