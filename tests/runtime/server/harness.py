"""Servers for the tests: in a thread around a model that can be held still, or as a user starts one."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import http.client
import json
import os
import queue
import re
import subprocess
import sys
import threading
import time

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from t5_export.runtime.api.calls import Activity, Kind, Output, Result, Token
from t5_export.runtime.api.languages import Language, Languages, Pair
from t5_export.runtime.api.options import Options, Policy
from t5_export.runtime.api.signatures import Signature, TensorSpec, as_str
from t5_export.runtime.model import LoadedModel
from t5_export.runtime.server.catalog import Catalog
from t5_export.runtime.server.loading import Version
from t5_export.runtime.server.process import Server
from t5_export.tf_files.batching import Batcher

TEXT = TensorSpec("string", (None,))
PREDICT = "/v1/models/t5:predict"
GENERATE = Signature(
    {"inputs": TEXT, "options": TEXT},
    {"outputs": TensorSpec("string", (None, None)), "scores": TensorSpec("float32", (None, None))},
    Kind.GENERATE,
)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Client:
    def __init__(self, address):
        self.address = address
        self.url = f"http://{address}"

    def connect(self):
        return http.client.HTTPConnection(self.address, timeout=120)

    def raw(self, path, body=None, headers=None):
        with contextlib.closing(self.connect()) as connection:
            content = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, content, headers or {})
            response = connection.getresponse()
            return response, response.read()

    def call(self, path, body=None, headers=None):
        response, content = self.raw(path, body, headers)
        return response.status, json.loads(content)

    def events(self, path, body):
        response, content = self.raw(path, body)
        assert (response.status, response.headers["Content-Type"]) == (200, "text/event-stream"), content
        data = [event.removeprefix("data: ") for event in content.decode().split("\n\n")[:-1]]
        return [event if event == "[DONE]" else json.loads(event) for event in data]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.raw("/metrics")[1].decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(x.value for x in samples if x.name == name and labels.items() <= x.labels.items())


class StoppedClock(asyncio.SelectorEventLoop):
    """No timeout or pause of the server's ends until a test moves the clock."""

    now = 0.0

    def time(self):
        return self.now


class InThread(Client):
    def __init__(self, version, settings, watcher=None):
        """In place of the only version, it takes a catalog of several."""
        if not isinstance(catalog := version, Catalog):
            self.model = version.model
            catalog = Catalog(dataclasses.replace(version, name=settings.shown_name))
        self.server = Server(catalog, settings, watcher)
        self.pool = concurrent.futures.ThreadPoolExecutor(16)
        self.loop, ready = StoppedClock(), queue.Queue()
        self.finished = self.pool.submit(self._run, ready.put)
        super().__init__(ready.get(timeout=60).removeprefix("http://"))

    def _run(self, on_ready):
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self.server.run(on_ready))

    @property
    def current(self):
        [version] = self.server.catalog.current.values()
        return version.model

    def wait(self, seconds):
        """Lets that much of the server's time pass, a second at a time."""

        async def tick():
            for _ in range(seconds):
                self.loop.now += 1
                for _ in range(3):  # For the timers to fire, and for what they wake to run.
                    await asyncio.sleep(0)

        asyncio.run_coroutine_threadsafe(tick(), self.loop).result(60)

    def wait_until(self, condition):
        until(lambda: condition() or self.wait(1))

    def stop(self):
        with contextlib.suppress(RuntimeError):  # It has already ended.
            self.loop.call_soon_threadsafe(self.server.stopping.set)

    def close(self):
        self.stop()
        while not concurrent.futures.wait([self.finished], 0.02).done:
            assert self.loop.now < 1e6
            self.loop.now += 100
            with contextlib.suppress(RuntimeError):
                self.loop.call_soon_threadsafe(int)  # Wakes it.
        self.finished.result()
        self.pool.submit(asyncio.run, self.server.catalog.close()).result(60)


class Process(Client):
    def __init__(self, process):
        self.process = process
        self.log = []
        self._reader = threading.Thread(
            target=lambda: [self.log.append(x) for x in process.stderr], daemon=True
        )
        self._reader.start()
        super().__init__(self.wait_for(r"Serving on http://(127\.0\.0\.1:\d+)")[1])

    def wait_for(self, pattern):
        until(lambda: re.search(pattern, "".join(self.log)) or not self._reader.is_alive())
        assert (found := re.search(pattern, "".join(self.log))), "".join(self.log)
        return found


@contextlib.contextmanager
def started(command, **options):
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield Process(process)
        finally:
            process.kill()
            process.wait()


def serving(*arguments, **environment):
    return started(
        [sys.executable, "-m", "t5_export.main", "serve", *arguments], env=os.environ | environment
    )


class StandIn(LoadedModel):
    signatures = {
        "serving_default": Signature({"inputs": TEXT}, {"outputs": TEXT}, Kind.GENERATE),
        "generate": GENERATE,
    }
    policy, kinds = Policy(), frozenset({Kind.GENERATE, Kind.TOKENIZE, Kind.TENSORS})
    backend, instruction_set, instruction_set_note = "none", None, ""

    def served(self, number=1):
        return Version(self, number)


class Batching(StandIn):
    """Runs whole batches, as a SavedModel does. A subclass has `results(kind, rows)`."""

    gives_tokens = False

    def __init__(self, batch_rows=32):
        self._batcher = Batcher(batch_rows)

    def submit(self, call):
        plans = [call.kind] * len(call.rows)
        return self._batcher.submit(call, plans, lambda kind, rows, _: self.results(kind, rows))

    def activity(self):
        return self._batcher.activity()

    def close(self):
        self._batcher.close(lambda: None)


class Typist(StandIn):
    """Writes its input back, a character to a token. At a `~` it waits for `go`, and at a `!` it fails."""

    policy, gives_tokens = Policy(max_input_length=60), True

    def __init__(self):
        self.go = threading.Event()
        self.futures = []
        self.seen_options = []  # Of each row.
        self.stalled_seconds = 0.0

    def submit(self, call):
        self.seen_options += [row.options for row in call.rows]
        future = concurrent.futures.Future()
        self.futures.append(future)
        threading.Thread(target=self._type, args=(call, future), daemon=True).start()
        return future

    def _type(self, call, future):
        [text], listener = [as_str(row.text) for row in call.rows], call.listener
        kept, first_token_time = text[: self.policy.max_input_length], time.monotonic()
        for position, character in enumerate(kept, 1):
            while character == "~" and not self.go.wait(0.005):
                if future.cancelled():
                    return
            if character == "!":
                future.set_exception(MemoryError("no room"))
                return
            if listener and listener(0, Token(ord(character), character, -1.0, False, position == len(kept))):
                break
        result = Result([Output(kept, -1.0)], truncated=kept != text, first_token_time=first_token_time)
        result.input_tokens = result.output_tokens = len(kept)
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            future.set_result([result])

    def activity(self):
        return Activity(0, sum(not future.done() for future in self.futures), self.stalled_seconds)

    def close(self):
        for future in self.futures:
            future.cancel()


class Interpreter(Batching):
    """Its German is English in capitals, and its French is English in small letters."""

    policy = Policy(
        languages=Languages(
            tuple(
                Language(code, name, (code,))
                for code, name in [("en", "English"), ("de", "German"), ("fr", "French")]
            ),
            (
                Pair("en", "de", "to German: "),
                Pair("en", "fr", "to French: "),
                Pair("de", "en", "to English: "),
            ),
        )
    )

    def __init__(self):
        super().__init__()
        self.asked = []
        self.go = threading.Event()
        self.go.set()

    def results(self, kind, rows):
        texts = [as_str(row.text) for row in rows]
        if kind is Kind.TOKENIZE:
            return [Result(echo=text) for text in texts]
        self.asked += texts
        assert self.go.wait(60)
        cases = (str.upper if row.options.target_language[:2] == "de" else str.lower for row in rows)
        written = (case(text) for case, text in zip(cases, texts, strict=True))
        return [Result([Output(text)], input_tokens=1, output_tokens=1) for text in written]


class Signer(Batching):
    """Puts its own word, and the row's adapter, before the text."""

    def __init__(self, word, adapters=(), **policy):
        super().__init__()
        self._word = word
        self.policy = Policy(adapters=tuple(Options(adapter=name) for name in adapters), **policy)

    def results(self, kind, rows):
        if kind is Kind.TOKENIZE:
            return [Result(echo=as_str(row.text)) for row in rows]
        signed = (f"{self._word}:{row.options.adapter}".rstrip(":") + f" {as_str(row.text)}" for row in rows)
        return [Result([Output(text)], input_tokens=1, output_tokens=1) for text in signed]


def several(**models):
    catalog = Catalog()
    for name, model in models.items():
        catalog.serve(Version(model, name=name))
    return catalog


def with_options(text, **options):
    """The same request on every route that generates, each with the way to the text in its reply."""
    tgi, chat = {"inputs": text, "parameters": options}, {"messages": [{"role": "user", "content": text}]}

    def predicted(reply):
        return np.ravel(reply["predictions"][0]["outputs"])[0]

    return [
        (PREDICT, {"instances": [text], "parameters": options}, predicted),
        ("/predict", {"instances": [tgi]}, lambda reply: reply["predictions"][0]),
        ("/invocations", {"instances": [text], "parameters": options}, predicted),
        ("/invocations", tgi, lambda reply: reply[0]["generated_text"]),
        ("/invocations", chat | options, lambda reply: reply["choices"][0]["message"]["content"]),
        ("/generate", tgi, lambda reply: reply["generated_text"]),
        (
            "/",
            {"inputs": [text], "parameters": {"generate_parameters": options}},
            lambda x: x[0]["summary_text"],
        ),
        ("/v1/completions", {"prompt": text} | options, lambda reply: reply["choices"][0]["text"]),
    ]
