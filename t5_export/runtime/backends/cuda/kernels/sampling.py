"""Drawing one row's token. Nothing is sorted: a cut finds its edge four bits at a time."""

import triton
import triton.language as tl

from ..state import CUT_FIELDS, TEMPERATURE

TOP_K, TOP_P, MIN_P, TYPICAL_P = CUT_FIELDS.values()
_INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def sample(numbers, scores, best, uniform, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """`best` is the highest of the scores, and a token's *gap* is how far it lies below that."""
    temperature, top_k = tl.load(numbers + TEMPERATURE), tl.load(numbers + TOP_K)
    top_p, min_p, typical_p = tl.load(numbers + TOP_P), tl.load(numbers + MIN_P), tl.load(numbers + TYPICAL_P)
    if (top_k > 0) & (top_k < VOCAB):
        _cut(scores, best, temperature, 0.0, top_k, False, VOCAB, BLOCK)
    if top_p < 1:
        mass, _ = _weigh(scores, best, temperature, VOCAB, BLOCK)
        _cut(scores, best, temperature, 0.0, top_p * mass, True, VOCAB, BLOCK)
    if min_p > 0:
        _keep(scores, best, 0.0, tl.abs(tl.log(min_p) * temperature).to(tl.int32, bitcast=True), VOCAB, BLOCK)
    if typical_p < 1:  # A token's surprise is as far from the entropy as its gap is from the mean gap.
        mass, mean_gap = _weigh(scores, best, temperature, VOCAB, BLOCK)
        _cut(scores, best, temperature, mean_gap, typical_p * mass, True, VOCAB, BLOCK)
    total, _mean = _weigh(scores, best, temperature, VOCAB, BLOCK)
    return _draw(scores, best, temperature, uniform * total, VOCAB, BLOCK)


@triton.jit
def _weigh(scores, best, temperature, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The sum of the weights, and the weighted mean of the gaps."""
    totals, moments = tl.full([BLOCK], 0.0, tl.float32), tl.full([BLOCK], 0.0, tl.float32)
    for first in range(0, VOCAB, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        gaps = best - tl.load(scores + ids, ids < VOCAB, float("-inf"))
        weights = tl.exp(-gaps / temperature)
        totals += weights
        moments += weights * tl.where(weights > 0, gaps, 0.0)
    total = tl.sum(totals)
    return total, tl.sum(moments) / total


@triton.jit
def _cut(
    scores, best, temperature, center, wanted, WEIGHS: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):
    """Keeps the tokens whose gaps are nearest `center`, as far as their weight, or count, reaches `wanted`.

    Distances are not negative, so their bits are ordered as they are. Each pass tries 16 edges.
    """
    PART: tl.constexpr = BLOCK if BLOCK < 1024 else 1024
    edge = tl.full([], 0, tl.int64)
    for shift in range(28, -4, -4):
        tried = edge + ((tl.arange(0, 16).to(tl.int64) + 1) << shift) - 1
        edges = tl.minimum(tried, _INFINITY_BITS).to(tl.int32)[None, :]
        masses = tl.full([PART, 16], 0.0, tl.float32)
        for first in range(0, VOCAB, PART):
            part = first + tl.arange(0, PART)[:, None]
            gaps = best - tl.load(scores + part, part < VOCAB, float("-inf"))
            is_near = tl.abs(gaps - center).to(tl.int32, bitcast=True) <= edges
            masses += tl.where(is_near, tl.exp(-gaps / temperature) if WEIGHS else 1.0, 0.0)
        mass = tl.sum(masses, 0)
        too_near = tl.sum(((mass < wanted) | (mass == 0)).to(tl.int64))
        edge += tl.minimum(too_near, 15) << shift
    _keep(scores, best, center, edge, VOCAB, BLOCK)


@triton.jit
def _keep(scores, best, center, edge, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Bans the tokens whose gaps are further from `center` than the number whose bits are `edge`."""
    tl.debug_barrier()
    for first in range(0, VOCAB, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        distances = tl.abs(best - tl.load(scores + ids, ids < VOCAB) - center)
        tl.store(scores + ids, float("-inf"), (ids < VOCAB) & (distances.to(tl.int32, bitcast=True) > edge))
    tl.debug_barrier()


@triton.jit
def _draw(scores, best, temperature, target, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The first token at which the running weight passes `target`, or the last if rounding lets none."""
    chosen, last = tl.full([BLOCK], VOCAB, tl.int32), tl.full([BLOCK], 0, tl.int32)
    for first in range(0, VOCAB, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        weights = tl.exp((tl.load(scores + ids, ids < VOCAB, float("-inf")) - best) / temperature)
        chosen = tl.minimum(chosen, tl.where((weights > 0) & (tl.cumsum(weights, 0) > target), ids, VOCAB))
        last = tl.where(weights > 0, ids, last)
        target -= tl.sum(weights)
    return tl.minimum(tl.min(chosen), tl.max(last))
