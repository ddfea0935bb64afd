"""Opens ONNX Runtime's sessions, on the providers that were asked for and no others."""

import contextlib
import os
import pathlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from ...description import Description
from ...versions import WEIGHTS_FILE
from ..seam import BackendError

Session = Any

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_NVIDIA = (_CUDA, "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")
_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_environment_lock = threading.Lock()


def open_sessions(
    description: Description, files: Sequence[str], threads: int, providers: Sequence[Any] | None
) -> list[Session]:
    """A provider is a name, or a name and its options."""
    asked = dict((one, {}) if isinstance(one, str) else one for one in providers or [_CPU])
    if not description.is_portable and (gpus := [name for name in asked if name in _NVIDIA]):
        raise BackendError(  # ONNX Runtime would hand those ops back to the CPU without a word.
            f"this export's graphs are tuned for CPUs, and {gpus[0]} lacks some of their ops.\n"
            "Use device=cuda in place of providers, or export the model again without --quantize."
        )
    if _CUDA in asked:  # By default it rounds a product's factors to 10 bits, as no verification did.
        asked[_CUDA] = {"use_tf32": "0", **asked[_CUDA]}
    with _without_telemetry(), description.weights.opened() as weights:
        return [_open(description, name, weights.content, threads, asked) for name in files]


def _open(description: Description, file: str, weights: Any, threads: int, asked: dict[str, Any]) -> Session:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.enable_mem_pattern = False  # It would keep a plan for every shape ever seen.
    options.add_session_config_entry("session.force_spinning_stop", "1")  # The other session needs the cores.
    if description.may_saturate:
        options.add_session_config_entry("session.x64quantprecision", "1")
    # The session copies these. Given a path it would map the file, and change when the file does.
    options.add_external_initializers_from_files_in_memory([WEIGHTS_FILE], [weights], [len(weights)])
    graph = pathlib.Path(description.directory, file).read_bytes()
    session = onnxruntime.InferenceSession(graph, options, providers=list(asked.items()))
    session.disable_fallback()
    if missing := [name for name in asked if name not in session.get_providers()]:
        raise BackendError(  # ONNX Runtime only warns, and goes on with the CPU.
            f"ONNX Runtime could not start {missing[0]}.\n"
            "Install the build that has it (onnxruntime-gpu for CUDA) and its drivers, or run on the CPU."
        )
    return session


@contextlib.contextmanager
def _without_telemetry() -> Iterator[None]:
    """ONNX Runtime reads the variable once, as it starts. No call can stop its first report."""
    with _environment_lock, contextlib.ExitStack() as undo:
        if _NO_TELEMETRY not in os.environ:
            os.environ[_NO_TELEMETRY] = "1"
            undo.callback(os.environ.pop, _NO_TELEMETRY)
        yield
