"""A batch's keys and values on a device, where only graphs can reach them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..caches import Cache
from ..config import Config
from ..sessions import Session
from .binding import Buffer, Device, DeviceBinding, by_layer


class CacheSessions(NamedTuple):
    copy: Session
    clear: Session


class _Copy(NamedTuple):
    slot: int
    source: int
    positions: range


class DeviceCache(Cache):
    """Copies wait until the buffers are next needed, so that all of a step's take one run of a graph."""

    def __init__(self, config: Config, device: Device, sessions: CacheSessions) -> None:
        super().__init__(config)
        self._config, self._device, self._sessions = config, device, sessions
        self._slots = self._room = 0
        self._buffers: list[Buffer] = []
        self._waiting: list[_Copy] = []
        self._source: Sequence[Buffer] = ()  # Of every copy that waits.

    @property
    def slots(self) -> int:
        return self._slots

    @property
    def room(self) -> int:
        return self._room

    def on_device(self) -> list[Buffer]:
        """Each layer's keys and values. The list is the same one until the cache is resized."""
        self._flush()
        return self._buffers

    def resize(self, slots: int, room: int, lengths: dict[int, int]) -> None:
        old, config = self.on_device(), self._config
        shape = (slots, config.num_heads, room, config.head_size)
        self._buffers = [self._zeros(shape) for _ in range(2 * config.decoder_layers)]
        self._slots, self._room = slots, room
        for slot, length in lengths.items():
            self._add(old, _Copy(slot, slot, range(length)))

    def write(self, slot: int, encoded: list[Buffer], row: int, length: int) -> None:
        self._add(encoded, _Copy(slot, row, range(length)))

    def copy(self, slot: int, source: int, start: int, end: int) -> None:
        self._add(self._buffers, _Copy(slot, source, range(start, end)))

    def _zeros(self, shape: tuple[int, ...]) -> Buffer:
        buffer, binding = self._device.allocate(shape), DeviceBinding(self._sessions.clear, self._device)
        binding.write({"zeros": buffer})
        binding.run({"shape": np.array(shape, np.int64)}, {})
        return buffer

    def _add(self, source: Sequence[Buffer], copy: _Copy) -> None:
        if not copy.positions:
            return
        # A run reads everything before it writes anything, and writes in no particular order.
        touched = (copy.slot, copy.source) if source is self._buffers else (copy.slot,)
        if source is not self._source or any(earlier.slot in touched for earlier in self._waiting):
            self._flush()
        self._source = source
        self._waiting.append(copy)

    def _flush(self) -> None:
        if not self._waiting:
            return
        binding = DeviceBinding(self._sessions.copy, self._device)
        binding.read(by_layer("source", self._source) | by_layer("target", self._buffers))
        binding.write(by_layer("written", self._buffers))
        slots, sources, ranges = zip(*self._waiting, strict=True)
        counts, positions = list(map(len, ranges)), np.concatenate(ranges, dtype=np.int64)
        places = {
            "source_slots": np.repeat(np.array(sources, np.int64), counts),
            "target_slots": np.repeat(np.array(slots, np.int64), counts),
            "source_positions": positions,
            "target_positions": positions,
        }
        binding.run(places, {})
        self._waiting, self._source = [], ()
