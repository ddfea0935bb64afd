"""The keys and values of a batch, in buffers that a graph reads and writes where they lie."""

import numpy as np

from .config import Config


class Cache:
    """For every layer's keys and values, [slots, heads, room, head_size]. It grows when it has to."""

    def __init__(self, config: Config) -> None:
        shape = (2 * config.decoder_layers, 0, config.num_heads, 0, config.head_size)
        self.buffers = np.zeros(shape, np.float32)

    @property
    def slots(self) -> int:
        return self.buffers.shape[1]

    @property
    def room(self) -> int:
        return self.buffers.shape[3]

    def resize(self, slots: int, room: int, lengths: dict[int, int]) -> None:
        """`lengths` has the tokens to keep in each slot. Pages that are never written cost no memory."""
        old = self.buffers
        self.buffers = np.zeros((len(old), slots, old.shape[2], room, old.shape[4]), np.float32)
        for slot, length in lengths.items():
            if length:
                self.buffers[:, slot, :, :length] = old[:, slot, :, :length]

    def write(self, slot: int, encoded: list[np.ndarray], row: int, length: int) -> None:
        """From one row of the encoder's outputs."""
        for buffer, values in zip(self.buffers, encoded, strict=True):
            buffer[slot, :, :length] = values[row, :, :length]

    def copy(self, slot: int, source: int, start: int, end: int) -> None:
        self.buffers[:, slot, :, start:end] = self.buffers[:, source, :, start:end]
