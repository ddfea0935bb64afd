"""The task behind `score` and `rank`: feeds given targets, and notes how likely their tokens were."""

from collections.abc import Sequence

import numpy as np

from .tasks import Ids, Kind, Move, Scores, Task

_TOKENS_AT_ONCE = 128  # Which bounds the logits of a step, and how long it takes.


class Forcing(Task):
    """All targets share one run of the encoder. They go through the decoder in groups, longest first."""

    kind = Kind.FORCING

    def __init__(self, input_ids: Ids, targets: Sequence[Ids], start: int, most_slots: int) -> None:
        super().__init__(input_ids)
        self.targets, self._start = targets, start
        self.slots, self.longest = min(len(targets), most_slots), max(map(len, targets))
        self.log_probs: list[list[float]] = [[] for _ in targets]
        self.top_ids: list[Ids] = [[] for _ in targets]
        self._left = sorted(range(len(targets)), key=lambda index: -len(targets[index]))
        self._end = 0

    def feed(self, spare: int) -> list[Ids]:
        group = [self.targets[index] for index in self._left[: self.slots]]
        self._end = min(self.cached + _TOKENS_AT_ONCE // self.slots, len(group[0]))
        # What a row is fed after its target's end, or without a target, is never looked at.
        rows = [*group, *[group[0]] * (self.slots - len(group))]
        return [[self._start, *ids, *[self._start] * self._end][self.cached : self._end] for ids in rows]

    def advance(self, scores: Scores) -> Sequence[Move]:
        for index, log_probs in zip(self._left, np.split(scores.log_probs()[0], self.slots), strict=False):
            if wanted := self.targets[index][self.cached : self._end]:
                self.log_probs[index] += log_probs[np.arange(len(wanted)), wanted].tolist()
                self.top_ids[index] += log_probs[: len(wanted)].argmax(axis=1).tolist()
        self.cached = self._end
        if self.cached == len(self.targets[self._left[0]]):
            del self._left[: self.slots]
            self.cached, self.is_done = 0, not self._left
        return ()
