"""Runs a call's steps, each as one captured graph, and keeps the GPU a step ahead of the host."""

import functools
from collections.abc import Callable

import numpy as np
import torch
import triton

from ..seam import BackendError, Choices, Ragged, Rows
from .gpu import Gpu
from .network import CudaTransformer
from .pages import PagePlan
from .state import ENDED, HEADER, Memories, StepState

_FIRST_WORDS = 2**20
# The GPU idles between calls, so one that has many rows goes on a little after the first of them has ended.
_STEPS_AFTER_AN_END, _SHARE_ENDED = 8, 1 / 4
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # cuBLAS may choose other kernels in a graph.


class Steps:
    def __init__(self, gpu: Gpu, network: CudaTransformer) -> None:
        self._gpu, self._network = gpu, network
        self._words = torch.zeros(_FIRST_WORDS, dtype=torch.int32, device=gpu.device)
        self._graphs: dict[int, Callable[[], None]] = {}

    def size_for(self, rows: int) -> int:
        return next((size for size in self._gpu.step_sizes if size >= rows), triton.next_power_of_2(rows))

    def prepare(self, size: int, words: int = 0) -> None:
        """Allocates whatever `run` needs for such a state. No row's pages change."""
        if words > self._words.numel():
            self._words = self._words.new_zeros(2 * words)
            self._graphs.clear()
        if size not in self._graphs:
            self._words.zero_()  # Capturing runs a step, in which no row may be going.
            step = functools.partial(self._network.step, self._words, size)
            if (graph := self._gpu.capture(step)) is not step:
                self._check(self._trial(size), graph, step)
            self._graphs[size] = graph

    def run(self, state: StepState, interrupt: np.ndarray | None) -> Choices:
        return self._run(state, self._graphs[state.size], interrupt)

    def _trial(self, size: int) -> StepState:
        """In the network's spare pages: two rows go on from one past, so that a page is read and copied."""
        memory, first, second = self._network.spare_pages
        numbers = np.arange(min(size, 2))
        zeros, ones = np.zeros_like(numbers), np.ones_like(numbers)
        rows = Rows(zeros, numbers, zeros, ones, numbers + 1, zeros, ones, zeros[:0])
        plan = PagePlan(
            1, zeros, ones, np.array([[first], [second]])[numbers], np.array([[first, second]]), zeros
        )
        memories = Memories(Ragged(np.arange(len(numbers) + 1), zeros + memory), 3 * ones)
        return StepState(rows, size, plan, memories, ones, vocab_size=1)

    def _check(self, state: StepState, graph: Callable[[], None], step: Callable[[], None]) -> None:
        """Compares the scores of the best tokens, which a close call between two of them does not change."""
        captured, plain = self._run(state, graph, None), self._run(state, step, None)
        tolerance = _TOLERANCES[self._network.dtype]
        is_alike = np.allclose(captured.scores, plain.scores, rtol=0, atol=tolerance, equal_nan=True)
        if not (is_alike and (captured.counts == plain.counts).all() and plain.counts.all()):
            raise BackendError(
                f"on this GPU, a captured step of {state.size} rows does not give the plain step's answer.\n"
                f"Please report this with torch's version, {torch.__version__}, and the GPU's name. "
                "Meanwhile, run on the CPU."
            )

    def _run(self, state: StepState, step: Callable[[], None], interrupt: np.ndarray | None) -> Choices:
        self._words[: len(state.words)].copy_(self._gpu.upload(state.words))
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
