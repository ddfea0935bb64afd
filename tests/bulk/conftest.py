import io
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import pytest

from t5_export import main
from t5_export.runtime.model import OnnxT5

TEXTS = [
    "Good morning.",
    "The house is small, but old.",
    'She said "no" twice',
    "Thank you very much",
    "Why not?",
]


class Outcome(NamedTuple):
    status: int
    out: bytes
    err: str

    @property
    def lines(self):
        assert self.status == 0, self.err
        return self.out.decode().split("\n")[:-1]


class Pipe(io.BytesIO):
    """Standard input that can be read only once."""

    def seekable(self):
        return False


@pytest.fixture
def t5(capfdbinary, monkeypatch, tmp_path):
    """Runs a command in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=b""):
        capfdbinary.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Pipe(stdin)))
        status = main.main([str(argument) for argument in arguments])
        out, err = capfdbinary.readouterr()
        return Outcome(status, out, err.decode())

    return run


@pytest.fixture
def predict(t5, exports):
    return lambda *flags, stdin=b"", target="onnx": t5("predict", exports[target].path, *flags, stdin=stdin)


@pytest.fixture
def on_file(predict):
    def run(content, *flags, name="in.csv"):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return predict(f"--input_file={name}", *flags)

    return run


@pytest.fixture
def calls(monkeypatch):
    """The rows of each call that reaches an ONNX model. Ctrl-C comes in place of call number `stop_at`."""
    submit, seen = OnnxT5.submit, Calls()

    def counting(model, call):
        if len(seen) + 1 == seen.stop_at:
            seen.stop_at = None
            raise KeyboardInterrupt
        seen.append([row.text for row in call.rows])
        future, done = submit(model, call), Future()
        done.set_result(future.result())
        return done

    monkeypatch.setattr(OnnxT5, "submit", counting)
    return seen


class Calls(list):
    stop_at = None


@pytest.fixture(scope="session")
def answers(reference):
    """What transformers says to TEXTS. They all differ, so a shifted row shows."""
    found = reference.generate(TEXTS)[0]
    assert len(set(found)) == len(TEXTS)
    return found


def command_line(*arguments):
    return [sys.executable, "-m", "t5_export.main", *map(str, arguments)]


@pytest.fixture
def spawn():
    """Starts processes that end with the test."""
    started = []

    def start(arguments, **options):
        started.append(subprocess.Popen(list(map(str, arguments)), **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
