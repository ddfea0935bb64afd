"""The two ONNX Runtime sessions, and the buffers that a decoding run keeps between steps."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import denormals, saturation
from .config import DECODER_FILE, ENCODER_FILE, Config

_FIRST_ROOM = 48  # Tokens of cache; it doubles when it is full.


def padded(sequences: Sequence[Sequence[Any]], dtype: type) -> np.ndarray:
    table: np.ndarray = np.zeros((len(sequences), max(map(len, sequences), default=0)), dtype)
    for row, sequence in zip(table, sequences, strict=True):
        row[: len(sequence)] = sequence
    return table


@dataclasses.dataclass
class Encoded:
    states: np.ndarray  # [tokens, d_model], with no padding.
    memory: dict[str, np.ndarray]  # The decoder's inputs that stay the same at every step.


class Engine:
    def __init__(
        self, directory: str, config: Config, threads: int | None, providers: Sequence[Any] | None
    ) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        # That kernel is for long prompts. On one token at a time it is 40% slower.
        os.environ.setdefault("ORT_GQA_DISABLE_FLASH_ATTENTION", "1")
        import onnxruntime

        def session(name: str, runs_in_a_loop: bool) -> Any:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads or 0
            options.log_severity_level = 3
            options.enable_mem_pattern = False  # It would keep a plan for every shape ever seen.
            if saturation.int8_products_saturate():
                # This picks a kernel that is exact everywhere, at half the speed.
                options.add_session_config_entry("session.x64quantprecision", "1")
            # Idle threads that spin would take cores from the other session.
            options.add_session_config_entry("session.force_spinning_stop", "0" if runs_in_a_loop else "1")
            path = os.path.join(directory, name)
            with denormals.making_a_session(options):
                return onnxruntime.InferenceSession(
                    path, options, providers=providers or ["CPUExecutionProvider"]
                )

        self.config = config
        self._encoder = session(ENCODER_FILE, runs_in_a_loop=False)
        self._memory_names = [output.name for output in self._encoder.get_outputs()][1:]
        self.decoder = session(DECODER_FILE, runs_in_a_loop=True) if config.decoder_layers else None
        self.is_on_cpu = self._encoder.get_providers() == ["CPUExecutionProvider"]

    def encode(self, inputs: Sequence[Sequence[int]]) -> Encoded:
        ids = padded(inputs, np.int64)
        mask = (np.arange(ids.shape[1]) < np.array([len(row) for row in inputs])[:, None]).astype(np.int64)
        with denormals.flushed():
            states, *memory = self._encoder.run(None, {"input_ids": ids, "attention_mask": mask})
        return Encoded(states, dict(zip(self._memory_names, memory, strict=True)) | {"attention_mask": mask})


class Decoder:
    """One run of the decoder over a batch, with `beams` rows for each input. It writes its cache in place."""

    def __init__(self, engine: Engine, memory: dict[str, np.ndarray], beams: int = 1) -> None:
        assert engine.decoder is not None
        self.length = 0  # Tokens in the cache. Lowering it takes the last ones back.
        self._session, self._config, self._is_on_cpu = engine.decoder, engine.config, engine.is_on_cpu
        self._memory, self._beams = memory, beams
        self._inputs = len(memory["attention_mask"])
        self._cache = self._new_cache(0)
        self._binding = self._session.io_binding()
        self._is_bound = False
        self._past_length = np.zeros((), np.int64)
        self._ids = np.zeros((0, 0), np.int64)
        self._logits = self._scales = self._logit_room = np.zeros((0, self._config.vocab_size), np.float32)

    def step(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Feeds [rows, new] ids. Returns [rows x new, vocabulary] logits and their positive scales.

        Both are overwritten by the next step.
        """
        new = ids.shape[1]
        if self.length + new > self._cache.shape[3]:
            self._grow(max(_FIRST_ROOM, 2 * self.length, self.length + new))
        is_resized = ids.shape != self._ids.shape
        if is_resized:
            self._resize(ids.shape)
        self._ids[:] = ids
        self._past_length[()] = self.length
        # On the CPU a binding points at the array. Elsewhere it is a copy, made when it was bound.
        if not self._is_bound or not self._is_on_cpu:
            self._bind_state()
        if is_resized or not self._is_on_cpu:
            self._bind(self._binding.bind_input, "ids", self._ids)
            self._bind(self._binding.bind_output, "unscaled_logits", self._logits)
            self._bind(self._binding.bind_output, "logit_scales", self._scales)
        with denormals.flushed():
            self._session.run_with_iobinding(self._binding)
        self.length += new
        return self._logits, self._scales

    def follow(self, parents: np.ndarray) -> None:
        """Gives each row the cache of the row that it continues."""
        moved = np.flatnonzero(parents != np.arange(len(parents)))
        self._cache[:, moved, :, : self.length] = self._cache[:, parents[moved], :, : self.length]

    def drop(self, finished: np.ndarray) -> np.ndarray:
        """Drops the inputs that are `finished`. Returns the old positions of those that remain.

        The last inputs move into the gaps, so that all the others stay where they are.
        """
        self._inputs -= int(finished.sum())
        order = np.arange(self._inputs)
        gaps = np.flatnonzero(finished[: self._inputs])
        order[gaps] = self._inputs + np.flatnonzero(~finished[self._inputs :])
        by_input = self._cache.reshape(len(self._cache), -1, self._beams, *self._cache.shape[2:])
        for gap in gaps:
            by_input[:, gap, :, :, : self.length] = by_input[:, order[gap], :, :, : self.length]
            for array in self._memory.values():
                array[gap] = array[order[gap]]
        self._is_bound = False
        return order

    def _new_cache(self, room: int) -> np.ndarray:
        config = self._config
        shape = (
            2 * config.decoder_layers,
            self._inputs * self._beams,
            config.num_heads,
            room,
            config.head_size,
        )
        return np.empty(shape, np.float32)

    def _grow(self, room: int) -> None:
        old, self._cache = self._cache, self._new_cache(room)
        self._cache[:, :, :, : self.length] = old[:, : self._cache.shape[1], :, : self.length]
        self._is_bound = False

    def _resize(self, shape: tuple[int, ...]) -> None:
        self._ids = np.empty(shape, np.int64)
        if self._ids.size > len(self._logit_room):
            self._logit_room = np.empty((self._ids.size, self._config.vocab_size), np.float32)
        self._logits, self._scales = (
            self._logit_room[: self._ids.size],
            np.empty((self._ids.size, 1), np.float32),
        )

    def _bind_state(self) -> None:
        self._bind(self._binding.bind_input, "past_length", self._past_length)
        for name, array in self._memory.items():
            self._bind(self._binding.bind_input, name, array[: self._inputs])
        for index, array in enumerate(self._cache[:, : self._inputs * self._beams]):
            name = f"{index // 2}.{'values' if index % 2 else 'keys'}"
            self._bind(self._binding.bind_input, f"past.{name}", array)
            self._bind(self._binding.bind_output, f"present.{name}", array)
        self._is_bound = True

    @staticmethod
    def _bind(bind: Any, name: str, array: np.ndarray) -> None:
        bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
