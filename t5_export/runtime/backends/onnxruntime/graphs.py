"""encoder.onnx and decoder.onnx as two functions. A cache is a list: each layer's keys, then its values."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import machine
from ...description import Description
from ...versions import DECODER_FILE, ENCODER_FILE
from .sessions import Session, open_sessions

Cache = list[np.ndarray]  # Of [rows, kv_heads, tokens, head_size].

_SURELY_FITS = 2048
_BYTES_FOR_A_SCORE = 24


class Graphs:
    def __init__(self, description: Description, threads: int, providers: Sequence[Any] | None) -> None:
        layers = range(description.architecture.decoder_layers)
        files = [ENCODER_FILE, DECODER_FILE] if layers else [ENCODER_FILE]
        self._description, self._settings = description, (files, threads, providers)
        self._sessions = open_sessions(description, *self._settings)
        _loaded.add(self)
        self._memory, self._past, self._present = (
            [f"{cache}.{layer}.{part}" for layer in layers for part in ("keys", "values")]
            for cache in ("memory", "past", "present")
        )

    def states(self, ids: np.ndarray) -> np.ndarray:
        return self._encode(ids, ["states"])[0]

    def memory(self, ids: np.ndarray) -> Cache:
        return self._encode(ids, self._memory) if self._memory else []

    def decode(
        self, ids: np.ndarray, mask: np.ndarray, memory: Cache, past: Cache, age: int
    ) -> tuple[np.ndarray, Cache]:
        """The logits after each of [rows, new] ids that follow `age` others, and the longer past."""
        inputs = {"ids": ids.astype(np.int64), "attention_mask": mask.astype(np.int64)}
        inputs["past_length"] = np.array(age, np.int64)
        inputs.update(zip([*self._memory, *self._past], [*memory, *past], strict=True))
        outputs = ["unscaled_logits", "logit_scales", *self._present]
        logits, scales, *present = self._opened()[1].run(outputs, inputs)
        with np.errstate(all="ignore"):
            return logits * scales, present

    def _encode(self, ids: np.ndarray, outputs: list[str]) -> list[np.ndarray]:
        """One input at a time, so that no neighbour's length can change its rounding."""
        needed = (
            _BYTES_FOR_A_SCORE * self._description.architecture.attention("encoder").num_heads * len(ids) ** 2
        )
        if (
            self._description.attends_at_once
            and len(ids) > _SURELY_FITS
            and needed > min(machine.usable_memory() / 2, machine.available_memory())
        ):
            raise ValueError(
                f"an input of {len(ids)} tokens would fill the memory in this export's encoder.onnx: "
                "export the model again"
            )
        row = ids.astype(np.int64)[None]
        return self._opened()[0].run(outputs, {"input_ids": row, "attention_mask": np.ones_like(row)})

    def _opened(self) -> list[Session]:
        self._sessions = self._sessions or open_sessions(self._description, *self._settings)
        return self._sessions

    def abandon_sessions(self) -> None:
        """A fork copies a session but not its threads, so running or freeing it would never end."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._sessions))
        self._sessions = []


def _after_a_fork() -> None:
    for graphs in _loaded:
        graphs.abandon_sessions()


_loaded: weakref.WeakSet[Graphs] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_a_fork)
