"""Runs functions in a new Python process.

TensorFlow, Mesh-TF and gin keep global state, print freely and never give memory back. In a child
none of that reaches the caller, which may be a notebook in the middle of training. Only this
package's own two processes exchange the pickles used here.
"""

import contextlib
import gc
import importlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from t5_export.errors import ExportError
from t5_export.system import packages, progress

_Result = TypeVar("_Result")

VERBOSE_VARIABLE = "T5_EXPORT_VERBOSE"

QUIET_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "ORT_DISABLE_TELEMETRY": "1",
    "USE_TF": "0",  # Otherwise transformers imports TensorFlow.
}
# Importing torch or TensorFlow makes millions of objects, which Python would search for garbage
# every time that it has made 700 more.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
# transformers and TensorFlow import these whenever they find them, which takes seconds and is of no use here.
_OPTIONAL_PACKAGES = ("jax", "pandas", "sklearn")


class Worker:
    """A child that computes what it is sent, in order, while the parent goes on. It must be closed."""

    def __init__(self, *modules: str) -> None:
        """The child begins by importing `modules`."""
        is_verbose = bool(os.environ.get(VERBOSE_VARIABLE))
        # A GPU would be claimed whole, perhaps from under a training job.
        environment = os.environ | QUIET_ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": "-1"}
        environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Spinning is ruinous beside a busy job.
        if is_verbose:
            environment["TF_CPP_MIN_LOG_LEVEL"] = "0"
        environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._child: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if is_verbose else self._log,
            env=environment,
        )

    def send(self, function: Callable[..., Any], *arguments: Any) -> None:
        """The function, its arguments and its result must be picklable."""
        with contextlib.suppress(BrokenPipeError):  # `receive` says why.
            # Twice, so that the child can take the bytes at once, and import what they name later.
            pickle.dump(pickle.dumps((function, arguments)), self._child.stdin)
            self._child.stdin.flush()

    def receive(self) -> Any:
        """Waits for the oldest call that is still unanswered, and returns or raises what it did."""
        try:
            while isinstance(message := pickle.load(self._child.stdout), progress.Event):
                progress.show(message)
        except (EOFError, pickle.UnpicklingError):
            raise self._death() from None
        result, error = message
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self._child.kill()
        with contextlib.suppress(BrokenPipeError):
            self._child.stdin.close()
        self._child.stdout.close()
        self._child.wait()
        self._log.close()

    def _death(self) -> Exception:
        status = self._child.wait()
        if status == -signal.SIGKILL:
            return ExportError(
                "a worker process was killed, most likely for want of memory.\n"
                "Close other programs or use a larger machine."
            )
        self._log.seek(0)
        tail = self._log.read()[-4000:].decode(errors="replace")
        return RuntimeError(f"a worker ended with status {status}:\n{tail}")


def start(*modules: str) -> Worker:
    """A worker for later, which imports `modules` meanwhile. Tests replace this, and `run`."""
    return Worker(*modules)


def run(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Returns `function(*arguments)`, computed in a child of its own."""
    with contextlib.closing(Worker()) as worker:
        worker.send(function, *arguments)
        return worker.receive()


def _listen(calls: "queue.SimpleQueue[bytes]") -> None:
    """The parent holds stdin open, so its end, even by kill -9, shows here."""
    with contextlib.suppress(EOFError, pickle.UnpicklingError), open(sys.stdin.fileno(), "rb") as pipe:
        while True:
            calls.put(pickle.load(pipe))
    os._exit(1)


def _outcome(call: bytes) -> bytes:
    """A result and an error, of which one is None."""
    try:
        with packages.explaining_a_light_install():
            function, arguments = pickle.loads(call)
            return pickle.dumps((function(*arguments), None))
    except (ExportError, OSError) as error:
        return pickle.dumps((None, error))
    except Exception:
        return pickle.dumps((None, RuntimeError(f"in a worker process:\n{traceback.format_exc()}")))


def _import_ahead(modules: list[str]) -> None:
    hidden = [name for name in _OPTIONAL_PACKAGES if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    for module in modules:
        with contextlib.suppress(Exception):  # The call that needs the module meets the error again.
            importlib.import_module(module)
    for name in hidden:
        del sys.modules[name]


def _serve_parent(modules: list[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C and ends this process.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def send(message: bytes) -> None:
        channel.write(message)
        channel.flush()

    progress.forward_to(lambda event: send(pickle.dumps(event)))
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(calls,), daemon=True).start()
    _import_ahead(modules)
    while True:
        send(_outcome(calls.get()))


if __name__ == "__main__":
    _serve_parent(sys.argv[1:])
