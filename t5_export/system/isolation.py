"""Runs a function in a new Python process.

TensorFlow, Mesh-TF and gin keep global state, print freely and never give memory back. In a child
none of that reaches the caller, which may be a notebook in the middle of training. Only this
package's own two processes exchange the pickles used here.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from typing import IO, Any, TypeVar

from t5_export.errors import ExportError
from t5_export.system import progress

_Result = TypeVar("_Result")

VERBOSE_VARIABLE = "T5_EXPORT_VERBOSE"

QUIET_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "ORT_DISABLE_TELEMETRY": "1",
    "USE_TF": "0",  # Otherwise transformers imports TensorFlow.
}


def run(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Returns `function(*arguments)`, computed in a child. All of them must be picklable."""
    verbose = bool(os.environ.get(VERBOSE_VARIABLE))
    # A GPU would be claimed whole, perhaps from under a training job.
    environment = os.environ | QUIET_ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": "-1"}
    environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Spinning is ruinous beside a busy job.
    if verbose:
        environment["TF_CPP_MIN_LOG_LEVEL"] = "0"
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if verbose else log,
            env=environment,
        ) as child,
    ):
        assert child.stdin and child.stdout
        try:
            with contextlib.suppress(BrokenPipeError):
                pickle.dump((function, arguments), child.stdin)
                child.stdin.flush()
            while (message := pickle.load(child.stdout))[0] == "progress":
                progress.show(message[1])
        except (EOFError, pickle.UnpicklingError):
            raise _death(child.wait(), log) from None
        finally:
            child.kill()
    kind, value = message
    if kind == "error":
        raise value
    return value


def _death(status: int, log: IO[bytes]) -> Exception:
    if status == -signal.SIGKILL:
        return ExportError(
            "a worker process was killed, most likely for want of memory.\n"
            "Close other programs or use a larger machine."
        )
    log.seek(0)
    return RuntimeError(
        f"a worker ended with status {status}:\n{log.read()[-4000:].decode(errors='replace')}"
    )


def _exit_with_parent() -> None:
    """The parent holds stdin open, so its end, even by kill -9, shows here."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(1)


def _serve_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C and ends this process.
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def send(kind: str, value: Any) -> None:
        channel.write(pickle.dumps((kind, value)))
        channel.flush()

    progress.forward_to(lambda event: send("progress", event))
    try:
        function, arguments = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        send("result", function(*arguments))
    except (ExportError, OSError) as error:
        send("error", error)
    except Exception:
        send("error", RuntimeError(f"in a worker process:\n{traceback.format_exc()}"))
    os._exit(0)


if __name__ == "__main__":
    _serve_parent()
