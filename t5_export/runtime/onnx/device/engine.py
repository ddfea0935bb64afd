"""A portable export's graphs, loaded."""

import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import sessions
from ..caches import Cache
from ..config import CLEAR_FILE, COPY_FILE, DEVICE_STEP_FILE, Config
from ..engine import Engine, encoder_inputs
from ..providers import in_full_precision
from ..steps import Stepper
from .binding import Buffer, Device, DeviceBinding, by_layer
from .caches import CacheSessions, DeviceCache
from .steps import DeviceStepper


class DeviceEngine(Engine):
    def __init__(self, directory: str, config: Config, cores: int, providers: Sequence[Any] | None) -> None:
        providers = in_full_precision(providers)
        super().__init__(directory, config, cores, providers)
        self._device = Device.of(self._together.encoder)

        def opened(name: str) -> sessions.Session:
            graph = pathlib.Path(directory, name).read_bytes()
            return sessions.open_session(graph, self.weights, 1, providers, runs_in_a_loop=False)

        self._cache_sessions = None
        if config.decoder_layers:
            self._cache_sessions = CacheSessions(opened(COPY_FILE), opened(CLEAR_FILE))

    def new_cache(self) -> Cache:
        if self._cache_sessions is None:
            return super().new_cache()
        return DeviceCache(self.config, self._device, self._cache_sessions)

    def new_stepper(self) -> Stepper:
        return DeviceStepper(self._decoder, self._device, self.config.vocab_size)

    def encode(
        self, inputs: Sequence[Sequence[int]], is_alone: bool, wants_states: bool
    ) -> tuple[np.ndarray, list[Buffer]]:
        """Gives the states, or else the memory, which stays on the device, and states of no width."""
        config, arrays = self.config, encoder_inputs(inputs)
        binding = DeviceBinding(self._sessions(is_alone).encoder, self._device)
        states = np.empty((sum(map(len, inputs)), config.d_model if wants_states else 0), np.float32)
        if wants_states:
            binding.run(arrays, {"states": states})
            return states, []
        shape = (len(inputs), config.num_heads, max(map(len, inputs)), config.head_size)
        memory = [self._device.allocate(shape) for _ in range(2 * config.decoder_layers)]
        binding.write(by_layer("memory", memory))
        binding.run(arrays, {})
        return states, memory

    def _decoder_file(self) -> str:
        return DEVICE_STEP_FILE
