"""Runs a call's steps, each as one captured graph, and keeps the GPU a step ahead of the host."""

import functools
from collections.abc import Callable

import numpy as np
import torch
import triton

from ..seam import BackendError, Choices
from .gpu import Gpu
from .network import CudaTransformer
from .state import ENDED, HEADER, StepState

_FIRST_WORDS = 2**20
# The GPU idles between calls, so one that has many rows goes on a little after the first of them has ended.
_STEPS_AFTER_AN_END, _SHARE_ENDED = 8, 1 / 4


class Steps:
    def __init__(self, gpu: Gpu, network: CudaTransformer) -> None:
        self._gpu, self._network = gpu, network
        self._words = torch.zeros(_FIRST_WORDS, dtype=torch.int32, device=gpu.device)
        self._graphs: dict[int, Callable[[], None]] = {}

    def size_for(self, rows: int) -> int:
        return next((size for size in self._gpu.step_sizes if size >= rows), triton.next_power_of_2(rows))

    def prepare(self, state: StepState) -> None:
        """Allocates whatever `run` needs."""
        if len(state.words) > len(self._words):
            self._graphs.clear()
            self._words = self._words.new_zeros(2 * len(state.words))
        if state.size not in self._graphs:
            self._words.zero_()  # Capturing runs a step, in which no row may be going.
            self._graphs[state.size] = self._gpu.capture(self._plain(state))

    def run(self, state: StepState, interrupt: np.ndarray | None) -> Choices:
        return self._run(state, self._graphs[state.size], interrupt)

    def check(self, state: StepState, tolerance: float) -> None:
        """Compares the scores of the best tokens, which a close call between two of them does not change."""
        self.prepare(state)
        captured, plain = self.run(state, None), self._run(state, self._plain(state), None)
        is_alike = np.allclose(captured.scores, plain.scores, rtol=0, atol=tolerance, equal_nan=True)
        if not (is_alike and (captured.counts == plain.counts).all() and plain.counts.all()):
            raise BackendError(
                f"on this GPU, a captured step of {state.size} rows does not give the plain step's answer.\n"
                f"Please report this with torch's version, {torch.__version__}, and the GPU's name. "
                "Meanwhile, run on the CPU."
            )

    def _plain(self, state: StepState) -> Callable[[], None]:
        return functools.partial(self._network.step, self._words, state.size)

    def _run(self, state: StepState, step: Callable[[], None], interrupt: np.ndarray | None) -> Choices:
        self._words[: len(state.words)] = self._gpu.upload(state.words)
        if state.copies:
            self._network.copy_pages(self._words, state.copies)
        step()
        done, last = 1, state.steps
        while done < last and not (interrupt is not None and interrupt[0]):
            header = self._gpu.download(self._words[: HEADER.value])
            step()  # The GPU has this to do while the host waits for the step before.
            done += 1
            if ended := header()[ENDED.value]:
                last = done if ended >= _SHARE_ENDED * state.rows else min(last, done + _STEPS_AFTER_AN_END)
        return state.choices(self._gpu.download(self._words[: state.results_end])())
