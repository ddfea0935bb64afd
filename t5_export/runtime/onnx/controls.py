"""What the decoding options do to one row's scores. The order and the edge cases are transformers'."""

import numpy as np

from .. import randomness
from ..options import Options
from ..tokenizer import EOS_ID


def log_sum_exp(logits: np.ndarray) -> np.ndarray:
    peak = logits.max(axis=-1, keepdims=True)
    shifted = logits - peak
    # Far below this, exp gives denormal numbers, which are slow and add nothing.
    np.maximum(shifted, -80, out=shifted)
    return peak[..., 0] + np.log(np.exp(shifted, out=shifted).sum(axis=-1))


def constrain(scores: np.ndarray, history: list[int], options: Options) -> None:
    """Applies the penalty and the bans in place. `history` leads with the start token."""
    if options.repetition_penalty != 1:
        seen = scores[history]
        scores[history] = np.where(
            seen < 0, seen * options.repetition_penalty, seen / options.repetition_penalty
        )
    if size := options.no_repeat_ngram_size:
        latest = history[len(history) - size + 1 :]
        starts = range(len(history) - size + 1)
        scores[[history[i + size - 1] for i in starts if history[i : i + size - 1] == latest]] = -np.inf
    if len(history) <= options.min_decode_length:
        scores[EOS_ID] = -np.inf


def choose(scores: np.ndarray, options: Options, key: int, step: int) -> int:
    """The best token, or a sample if there is a temperature."""
    if not options.temperature:
        return int(scores.argmax())
    with np.errstate(over="ignore"):
        weights = np.exp((scores - scores.max()) / np.float32(max(options.temperature, 1e-30)))
    if options.top_k or options.top_p < 1:
        ranked = np.sort(weights)[::-1][: options.top_k or None]
        running = np.cumsum(ranked, dtype=np.float64)
        count = (
            len(ranked) if options.top_p == 1 else np.searchsorted(running, options.top_p * running[-1]) + 1
        )
        weights[weights < ranked[count - 1]] = 0
    running = np.cumsum(weights, dtype=np.float64)
    uniform = randomness.draw(key, step) / randomness.DRAW_RANGE
    return min(int(np.searchsorted(running, uniform * running[-1], side="right")), len(scores) - 1)
