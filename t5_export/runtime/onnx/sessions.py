"""ONNX Runtime's sessions, and the arrays that they are bound to."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from . import denormals, saturation
from .providers import check_started
from .weights import Weights

Session = Any

_CPU = "CPUExecutionProvider"
_MICROSECONDS_BETWEEN_STEPS = 2000


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # That kernel is for long prompts. On one token at a time it is 40% slower.
    os.environ.setdefault("ORT_GQA_DISABLE_FLASH_ATTENTION", "1")
    import onnxruntime

    return onnxruntime


def open_session(
    graph: bytes, weights: Weights, threads: int, providers: Sequence[Any] | None, runs_in_a_loop: bool
) -> Session:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.enable_mem_pattern = False  # It would keep a plan for every shape ever seen.
    if weights.may_saturate and saturation.int8_products_saturate():
        options.add_session_config_entry("session.x64quantprecision", "1")  # Slower, and exact everywhere.
    # Idle threads that spin would take cores from the other session.
    if runs_in_a_loop:
        options.add_session_config_entry(
            "session.intra_op.spin_duration_us", str(_MICROSECONDS_BETWEEN_STEPS)
        )
    else:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    with weights.lent_to(options), denormals.making_a_session(options):
        session = onnxruntime.InferenceSession(graph, options, providers=providers or [_CPU])
    session.disable_fallback()
    check_started(session, providers)
    return session


def is_on_cpu(session: Session) -> bool:
    return session.get_providers() == [_CPU]


class Binding:
    """The graph reads and writes the arrays where they lie, so they may be changed between runs."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._binding = session.io_binding()
        self._is_on_cpu = is_on_cpu(session)
        self._inputs: dict[str, np.ndarray] = {}
        self._outputs: dict[str, np.ndarray] = {}
        self._caches: dict[str, tuple[np.ndarray, int]] = {}

    def inputs(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._inputs.update(arrays)
        _bind(self._binding.bind_input, arrays)

    def outputs(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._outputs.update(arrays)
        _bind(self._binding.bind_output, arrays)

    def cache(self, input_name: str, output_name: str | None, buffers: np.ndarray, slots: int) -> None:
        """Binds the first slots of each layer's keys and values, as inputs and perhaps as outputs too."""
        bound, bound_slots = self._caches.get(input_name, (None, 0))
        if bound is buffers and bound_slots == slots:
            return
        self._caches[input_name] = buffers, slots
        names = [f"{layer}.{part}" for layer in range(len(buffers) // 2) for part in ("keys", "values")]
        self.inputs({f"{input_name}.{name}": x for name, x in zip(names, buffers[:, :slots], strict=True)})
        if output_name:
            self.outputs(
                {f"{output_name}.{name}": x for name, x in zip(names, buffers[:, :slots], strict=True)}
            )

    def run(self) -> None:
        if not self._is_on_cpu:  # There an input is a copy, made when it was bound.
            _bind(self._binding.bind_input, self._inputs)
        with denormals.flushed():
            self.session.run_with_iobinding(self._binding)


def _bind(bind: Any, arrays: Mapping[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        bind(name, "cpu", 0, array.dtype.type, array.shape, array.__array_interface__["data"][0])
