"""The output projection's results, shared out among the tasks of a step."""

import math
from collections.abc import Mapping

import numpy as np

from .config import Config
from .sessions import Binding
from .shortlist import Shortlist
from .tasks import NotANumber, Scores, Task


class Logits(Scores):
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


class _LogProbs(Scores):
    def __init__(self, log_probs: np.ndarray, log_totals: np.ndarray) -> None:
        self._log_probs, self._log_totals = log_probs, log_totals

    def best(self, index: int) -> int:
        return int(self.log_probs()[0][index].argmax())

    def logits(self) -> np.ndarray:
        return self._log_probs + self._log_totals

    def log_probs(self) -> tuple[np.ndarray, np.ndarray]:
        if not math.isfinite(self._log_totals.sum()):
            raise NotANumber
        return self._log_probs, self._log_totals


class _Estimates(Scores):
    def __init__(self, shortlist: Shortlist, task: Task, outputs: list[np.ndarray]) -> None:
        self._shortlist, self._task = shortlist, task
        self._estimates, self._scales, self._states, self._levels = outputs

    def best(self, index: int) -> int:
        token, is_reliable = self._shortlist.best(
            self._estimates[index],
            float(self._scales[index, 0]),
            self._states[index],
            self._levels[index],
            self._task.distinct_input_ids,
        )
        self._task.suits_the_shortlist &= is_reliable
        return token


class Head:
    """For `decoder.onnx`. It belongs to one batch, and holds the buffers that each step overwrites."""

    def __init__(self, vocab_size: int) -> None:
        self._room = np.empty((0, vocab_size), np.float32)
        self._scores: dict[Task, Scores] = {}

    def prepare(self, binding: Binding, counts: Mapping[Task, int]) -> None:
        """`counts` are the tokens that each task feeds, in the order of the step's tokens."""
        unscaled = self._rows(sum(counts.values()))
        scales = np.empty((len(unscaled), 1), np.float32)
        binding.outputs({"unscaled_logits": unscaled, "logit_scales": scales})
        self._scores = {task: Logits(unscaled[part], scales[part]) for task, part in parts(counts).items()}

    def scores(self) -> dict[Task, Scores]:
        return self._scores

    def _rows(self, count: int) -> np.ndarray:
        if count > len(self._room):
            self._room = np.empty((count, self._room.shape[1]), np.float32)
        return self._room[:count]


class SplitHead(Head):
    """For `step.onnx`, which gives log-probabilities after some tokens and only estimates after others."""

    def __init__(self, config: Config, shortlist: Shortlist | None) -> None:
        super().__init__(config.vocab_size)
        self._width, self._shortlist = config.d_model, shortlist

    def prepare(self, binding: Binding, counts: Mapping[Task, int]) -> None:
        places = parts(counts)
        estimated = {
            task: n for task, n in counts.items() if task.wants_only_the_best and task.suits_the_shortlist
        }
        scored = {task: n for task, n in counts.items() if task not in estimated}
        for name, tasks in (("scored_tokens", scored), ("estimated_tokens", estimated)):
            tokens = [token for task in tasks for token in range(places[task].start, places[task].stop)]
            binding.inputs({name: np.array(tokens, np.int32)})
        rows, count = self._rows(sum(counts.values())), sum(estimated.values())
        log_probs, log_totals = rows[count:], np.empty((len(rows) - count, 1), np.float32)
        outputs = {"estimates": rows[:count], "estimate_scales": np.empty((count, 1), np.float32)}
        if self._shortlist:
            outputs["states"] = np.empty((count, self._width), np.float32)
            outputs["state_levels"] = np.empty((count, self._width), np.uint8)
        binding.outputs({"log_probs": log_probs, "log_totals": log_totals} | outputs)
        self._scores = {
            task: _LogProbs(log_probs[part], log_totals[part]) for task, part in parts(scored).items()
        }
        for task, part in parts(estimated).items():
            own = [values[part] for values in outputs.values()]
            self._scores[task] = _Estimates(self._shortlist, task, own) if self._shortlist else Logits(*own)


def parts(counts: Mapping[Task, int]) -> dict[Task, slice]:
    found, start = {}, 0
    for task, count in counts.items():
        found[task] = slice(start, start + count)
        start += count
    return found
