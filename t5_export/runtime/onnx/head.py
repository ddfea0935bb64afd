"""The output projection's results, shared out among the tasks of a step."""

import math
from collections.abc import Mapping

import numpy as np

from .sessions import Binding
from .tasks import NotANumber, Scores, Task


class Logits:
    def __init__(self, unscaled: np.ndarray, scales: np.ndarray) -> None:
        self._unscaled, self._scales = unscaled, scales

    def best(self, index: int) -> int:
        token = int(self._unscaled[index].argmax())  # A row's scale is positive, so it changes no order.
        if not math.isfinite(self._unscaled[index, token] * self._scales[index, 0]):
            raise NotANumber
        return token

    def logits(self) -> np.ndarray:
        self._unscaled *= self._scales
        return self._unscaled


class Head:
    """Belongs to one batch, and holds the buffers that each of its steps overwrites."""

    def __init__(self, vocab_size: int) -> None:
        self._room = np.empty((0, vocab_size), np.float32)
        self._scores: dict[Task, Scores] = {}

    def prepare(self, binding: Binding, counts: Mapping[Task, int]) -> None:
        """`counts` are the tokens that each task feeds, in the order of the step's tokens."""
        self._scores = self._bind_logits(binding, counts)

    def scores(self) -> dict[Task, Scores]:
        return self._scores

    def _bind_logits(self, binding: Binding, counts: Mapping[Task, int]) -> dict[Task, Scores]:
        total = sum(counts.values())
        if total > len(self._room):
            self._room = np.empty((total, self._room.shape[1]), np.float32)
        unscaled, scales = self._room[:total], np.empty((total, 1), np.float32)
        binding.outputs({"unscaled_logits": unscaled, "logit_scales": scales})
        return {task: Logits(unscaled[part], scales[part]) for task, part in parts(counts).items()}


def parts(counts: Mapping[Task, int]) -> dict[Task, slice]:
    found, start = {}, 0
    for task, count in counts.items():
        found[task] = slice(start, start := start + count)
    return found
