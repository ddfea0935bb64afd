"""An export's graphs, loaded: one set that splits each op among the cores, and one for a core each."""

import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import denormals, sessions
from .caches import Cache
from .config import DECODER_FILE, ENCODER_FILE, STEP_FILE, Config
from .head import Head, SplitHead
from .providers import refuse_gpus
from .sessions import Session
from .shortlist import Estimated, Proven, Shortlist
from .steps import MixedStepper, Stepper, UniformStepper
from .weights import Weights

# GroupQueryAttention's query_seqlens is new. Earlier releases run decoder.onnx instead.
_FIRST_RELEASE_FOR_MIXED_STEPS = (1, 32)
# With fewer rows for each core, it is quicker to split every op than to give each core its own rows.
_SLOTS_FOR_A_LANE = 4
# Sessions cannot share packed weights, so all lanes together take one second copy. A larger model
# would gain little for it: its products are long enough to split well among threads.
_LARGEST_COPIED_BYTES = 2**30


class _Sessions(NamedTuple):
    encoder: Session
    decoder: Session | None


class Engine:
    def __init__(self, directory: str, config: Config, cores: int, providers: Sequence[Any] | None) -> None:
        self.config, self.cores, self._providers = config, cores, providers
        if not config.is_portable:
            refuse_gpus(providers)
        decoder_file = self._decoder_file()
        self.mixes_rows = decoder_file != DECODER_FILE
        self._graphs = [_read(directory, ENCODER_FILE)]
        if config.decoder_layers:
            self._graphs.append(_read(directory, decoder_file))
        self.weights = Weights(directory, config)
        with self.weights.checked():
            self._together = self._open(cores)
        self._shortlist: Shortlist | None = None
        if head := config.shortlisted_table:
            kind = Proven if head in self.weights.arrays else Estimated
            self._shortlist = kind(self.weights.arrays, head)
        self._apart: _Sessions | None = None
        self._may_copy = (
            sessions.is_on_cpu(self._together.encoder) and self.weights.size <= _LARGEST_COPIED_BYTES
        )
        self._lock = threading.Lock()

    @property
    def most_lanes(self) -> int:
        return self.cores if self._may_copy else 1

    def lanes_for(self, slots: int) -> int:
        return self.most_lanes if slots >= _SLOTS_FOR_A_LANE * self.cores else 1

    def new_cache(self) -> Cache:
        return Cache(self.config)

    def new_stepper(self) -> Stepper:
        if self.mixes_rows:
            return MixedStepper(self._decoder, SplitHead(self.config, self._shortlist))
        return UniformStepper(self._decoder, Head(self.config.vocab_size))

    def encode(
        self, inputs: Sequence[Sequence[int]], is_alone: bool, wants_states: bool
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """The final states, [tokens, d_model], and every layer's keys and values for the decoder."""
        session = self._sessions(is_alone).encoder
        with denormals.flushed():
            states, *memory = session.run(None, encoder_inputs(inputs))
        return states, memory

    def _decoder_file(self) -> str:
        release = tuple(map(int, sessions.import_onnxruntime().__version__.split(".")[:2]))
        can_mix = self.config.has_step_graph and release >= _FIRST_RELEASE_FOR_MIXED_STEPS
        return STEP_FILE if can_mix else DECODER_FILE

    def _decoder(self, is_alone: bool) -> Session:
        return self._sessions(is_alone).decoder

    def _sessions(self, is_alone: bool) -> _Sessions:
        if is_alone:
            return self._together
        if self._apart is None:
            with self._lock:
                if self._apart is None and self._may_copy:
                    try:
                        self._apart = self._open(1)
                    except OSError:  # The export has been deleted or replaced.
                        self._may_copy = False
        return self._apart or self._together

    def _open(self, threads: int) -> _Sessions:
        encoder, *decoders = (
            sessions.open_session(graph, self.weights, threads, self._providers, runs_in_a_loop=index > 0)
            for index, graph in enumerate(self._graphs)
        )
        return _Sessions(encoder, decoders[0] if decoders else None)


def encoder_inputs(inputs: Sequence[Sequence[int]]) -> dict[str, np.ndarray]:
    ids = padded(inputs, np.int64)
    mask = np.arange(ids.shape[1]) < np.array([len(row) for row in inputs])[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def padded(sequences: Sequence[Sequence[Any] | np.ndarray], dtype: type, filler: float = 0) -> np.ndarray:
    table: np.ndarray = np.full((len(sequences), max(map(len, sequences), default=0)), filler, dtype)
    for row, sequence in zip(table, sequences, strict=True):
        row[: len(sequence)] = sequence
    return table


def _read(directory: str, name: str) -> bytes:
    with open(os.path.join(directory, name), "rb") as stream:
        return stream.read()
