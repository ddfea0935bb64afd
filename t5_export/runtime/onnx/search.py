"""Greedy decoding and sampling."""

import dataclasses
import secrets
from collections.abc import Iterator, Sequence

import numpy as np

from .. import randomness
from ..options import MAX_SEED, Options
from ..tokenizer import EOS_ID, PAD_ID
from . import controls
from .engine import Decoder, Engine

# Checking a few tokens costs little more than one, as both wait for the same weights to come from memory.
_DRAFT_LENGTH = 7
_DRAFT_CONTEXT = 2


@dataclasses.dataclass
class Hypothesis:
    ids: list[int]  # Leading with the start token.
    score: float = 0.0


class Sampler:
    """One output in the making."""

    def __init__(self, prompt: list[int], options: Options, key: int, is_scored: bool) -> None:
        self.found = Hypothesis([PAD_ID])
        self.is_done = False
        self._prompt, self._options, self._key, self._is_scored = prompt, options, key, is_scored
        self._needs_only_the_best = options.is_plain_greedy and not is_scored
        self._places: dict[tuple[int, ...], int] | None = None

    def take(self, unscaled_logits: np.ndarray, scale: np.ndarray) -> int:
        ids = self.found.ids
        if self._needs_only_the_best:
            token = int(unscaled_logits.argmax())
        else:
            scores = unscaled_logits * scale
            total = controls.log_sum_exp(scores) if self._is_scored else 0
            controls.constrain(scores, ids, self._options)
            token = controls.choose(scores, self._options, self._key, len(ids) - 1)
            self.found.score += float(unscaled_logits[token] * scale[0] - total)
        ids.append(token)
        self.is_done = token == EOS_ID or len(ids) > self._options.max_decode_length
        return token

    def draft(self) -> list[int]:
        """What would follow if the output went on copying the prompt."""
        if self._places is None:
            ends = range(len(self._prompt), _DRAFT_CONTEXT - 1, -1)
            self._places = {tuple(self._prompt[end - _DRAFT_CONTEXT : end]): end for end in ends}
        start = self._places.get(tuple(self.found.ids[-_DRAFT_CONTEXT:]))
        return [] if start is None else self._prompt[start : start + _DRAFT_LENGTH]


def samplers_for(prompt: list[int], options: Options, is_scored: bool) -> list[Sampler]:
    seed = options.seed if options.seed >= 0 else secrets.randbelow(MAX_SEED)
    is_scored = is_scored or options.n_best > 1
    return [
        Sampler(prompt, options, randomness.stream_key(seed, n), is_scored) for n in range(options.n_best)
    ]


def run(engine: Engine, memory: dict[str, np.ndarray], samplers: Sequence[Sampler]) -> Iterator[None]:
    """Decodes until every sampler is done, and yields after each step. `memory` has a row for each."""
    decoder, active = Decoder(engine, memory), list(samplers)
    while len(active) > 1:
        logits, scales = decoder.step(np.array([[sampler.found.ids[-1]] for sampler in active]))
        for sampler, row, scale in zip(active, logits, scales, strict=True):
            sampler.take(row, scale)
        if any(finished := [sampler.is_done for sampler in active]):
            active = [active[index] for index in decoder.drop(np.array(finished))]
        yield
    while active and not active[0].is_done:
        _step_with_draft(decoder, active[0])
        yield


def _step_with_draft(decoder: Decoder, sampler: Sampler) -> None:
    """Feeds a guess as well, and keeps as much of it as the sampler would have written anyway."""
    draft = sampler.draft()
    logits, scales = decoder.step(np.array([[sampler.found.ids[-1], *draft]]))
    for row, scale, guess in zip(logits, scales, [*draft, None], strict=True):
        if sampler.take(row, scale) != guess or sampler.is_done:
            break
    decoder.length = len(sampler.found.ids) - 1
