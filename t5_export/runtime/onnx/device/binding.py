"""Runs a graph on buffers that stay on a device, and on small arrays that cross to it and back."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import denormals, sessions
from ..providers import CUDA

Buffer = Any  # An OrtValue of float32.


class Device(NamedTuple):
    kind: str
    number: int

    @classmethod
    def of(cls, session: sessions.Session) -> "Device":
        """Other providers are given host memory, which ONNX Runtime copies to them as it needs."""
        if CUDA in session.get_providers():
            return cls("cuda", int(session.get_provider_options()[CUDA]["device_id"]))
        return cls("cpu", 0)

    def allocate(self, shape: Sequence[int]) -> Buffer:
        """It holds whatever was there before."""
        value = sessions.import_onnxruntime().OrtValue
        return value.ortvalue_from_shape_and_type(list(shape), np.float32, self.kind, self.number)


class DeviceBinding:
    """A buffer stays bound from run to run. All that crosses to the host passes through `run`."""

    def __init__(self, session: sessions.Session, device: Device) -> None:
        self.session, self._device = session, device
        self._binding = session.io_binding()
        self._held: dict[str, Buffer] = {}  # ONNX Runtime is given only their addresses.

    def read(self, buffers: Mapping[str, Buffer], slots: int | None = None) -> None:
        """Binds inputs, or only their first `slots`."""
        self._bind(self._binding.bind_input, buffers, slots)

    def write(self, buffers: Mapping[str, Buffer], slots: int | None = None) -> None:
        self._bind(self._binding.bind_output, buffers, slots)

    def run(self, inputs: Mapping[str, np.ndarray], results: Mapping[str, np.ndarray]) -> None:
        """Fills the arrays of `results`."""
        for name, array in inputs.items():
            self._binding.bind_cpu_input(name, array)
        for name, array in results.items():
            self._binding.bind_output(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        self._binding.synchronize_inputs()
        with denormals.flushed():
            self.session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()

    def _bind(self, bind: Any, buffers: Mapping[str, Buffer], slots: int | None) -> None:
        self._held.update(buffers)
        for name, buffer in buffers.items():
            every_slot, *rest = buffer.shape()
            bind(name, *self._device, np.float32, [slots or every_slot, *rest], buffer.data_ptr())


def by_layer(cache: str, buffers: Sequence[Buffer]) -> dict[str, Buffer]:
    """Each layer's keys and values, under the names that the graphs give them."""
    layers = range(len(buffers) // 2)
    names = [f"{cache}.{layer}.{part}" for layer in layers for part in ("keys", "values")]
    return dict(zip(names, buffers, strict=True))
