"""The choice of tokens, as `select` makes it, and each row's move to its next step. One program has one row.

Its threads pass scores to each other through memory, so a barrier follows every pass that stores any.
"""

import torch
import triton
import triton.language as tl

from .. import state as b
from .sampling import sample

_BLOCK = 4096


def choose(state: torch.Tensor, logits: torch.Tensor, vocab_size: int) -> None:
    """`logits` is float32, and may have more columns than there are tokens."""
    block = min(triton.next_power_of_2(vocab_size), _BLOCK)
    _choose[(len(logits),)](
        state,
        state.view(torch.float32),
        logits,
        torch.empty_like(logits),
        logits.stride(0),
        vocab_size,
        block,
        num_warps=8,
    )


@triton.jit
def _choose(state, floats, logits, scratch, STRIDE: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """`floats` is the state too."""
    row = tl.program_id(0)
    record, numbers = state + b.HEADER + row * b.RECORD, floats + b.HEADER + row * b.RECORD
    if tl.load(record + b.IS_GOING) != 0:
        line, scores = logits + row.to(tl.int64) * STRIDE, scratch + row.to(tl.int64) * STRIDE
        count, candidates = tl.load(record + b.COUNT), tl.load(record + b.CANDIDATES)
        length, temperature = tl.load(record + b.LENGTH), tl.load(numbers + b.TEMPERATURE)
        results, width = tl.load(record + b.RESULTS_AT) + count, tl.load(state + b.WIDTH)
        top, token, log_total = _summary(line, VOCAB, BLOCK)
        is_sound = log_total == log_total
        if is_sound & (candidates > 0):
            _edit(state, floats, record, numbers, line, scores, top, log_total, VOCAB, BLOCK)
            renormalizes = tl.load(state + b.RENORMALIZES) != 0
            _search(scores, renormalizes, candidates, state + results, floats + results + width, VOCAB, BLOCK)
            count = candidates
        else:
            if is_sound & (_has_edits(record) | (temperature > 0)):
                _edit(state, floats, record, numbers, line, scores, 0.0, 0.0, VOCAB, BLOCK)
                best, token, left = _summary(scores, VOCAB, BLOCK)
                if (temperature > 0) & (left == left):
                    uniform = tl.load(floats + tl.load(record + b.UNIFORMS_AT) + count)
                    token = sample(numbers, scores, best, uniform, VOCAB, BLOCK)
            tl.store(state + results, token)
            tl.store(floats + results + width, tl.load(line + token) - top - log_total)
            count += 1
        goes_on = is_sound & (count < tl.load(record + b.MOST_STEPS))
        for stop in range(tl.load(state + b.STOPS_AT), tl.load(state + b.STOPS_END)):
            goes_on = goes_on & (token != tl.load(state + stop))
        tl.debug_barrier()
        tl.store(record + b.COUNT, count)
        if goes_on:  # A row that has ended keeps a position that the next step can look up.
            tl.store(record + b.TOKEN, token)
            tl.store(record + b.LENGTH, length + 1)
        else:
            tl.store(record + b.IS_GOING, 0)
            tl.atomic_add(state + b.ENDED, 1)


@triton.jit
def _summary(scores, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The best score, its lowest id, and log(sum(exp(score - best))): NaN unless the best is a number."""
    best, best_ids = tl.full([BLOCK], float("-inf"), tl.float32), tl.arange(0, BLOCK)
    for first in range(0, VOCAB, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        x = tl.load(scores + ids, ids < VOCAB, float("-inf"))
        best_ids = tl.where(x > best, ids, best_ids)
        best = tl.where(x > best, x, best)
    top, totals = tl.max(best), tl.full([BLOCK], 0.0, tl.float32)
    for first in range(0, VOCAB, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        totals += tl.exp(tl.load(scores + ids, ids < VOCAB, float("-inf")) - top)
    return top, tl.min(tl.where(best == top, best_ids, VOCAB)), tl.log(tl.sum(totals))


@triton.jit
def _has_edits(record):
    is_biased = tl.load(record + b.BIASED_END) > tl.load(record + b.BIASED_AT)
    is_penalized = tl.load(record + b.PENALIZED_END) > tl.load(record + b.PENALIZED_AT)
    return is_biased | is_penalized | (tl.load(record + b.MASK_AT) != 0)


@triton.jit
def _edit(
    state, floats, record, numbers, line, scores, top, log_total, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):
    """Fills `scores`. The mask may come first, since no later edit lifts a ban."""
    mask, lane = tl.load(record + b.MASK_AT), tl.arange(0, BLOCK)
    for first in range(0, VOCAB, BLOCK):
        ids = first + lane
        word = tl.load(state + mask + ids // 32, ids < tl.where(mask != 0, VOCAB, 0), -1)
        x = tl.load(line + ids, ids < VOCAB) - top - log_total
        tl.store(scores + ids, tl.where((word >> (ids % 32)) & 1 != 0, x, float("-inf")), ids < VOCAB)
    tl.debug_barrier()
    start, end = tl.load(record + b.BIASED_AT), tl.load(record + b.BIASED_END)
    biases = floats + (tl.load(record + b.BIASES_AT) - start)
    for first in range(start, end, BLOCK):
        inside = first + lane < end
        at = scores + tl.load(state + first + lane, inside, 0)
        x = tl.load(at, inside)
        tl.store(at, tl.where(x == float("-inf"), x, x + tl.load(biases + first + lane, inside)), inside)
    tl.debug_barrier()
    end, penalty = tl.load(record + b.PENALIZED_END), tl.load(numbers + b.PENALTY)
    for first in range(tl.load(record + b.PENALIZED_AT), end, BLOCK):
        inside = first + lane < end
        at = scores + tl.load(state + first + lane, inside, 0)
        x = tl.load(at, inside)
        tl.store(at, tl.where(x < 0, x * penalty, x / penalty), inside)
    tl.debug_barrier()


@triton.jit
def _search(scores, renormalizes, candidates, out_ids, out_scores, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """A pass for each candidate. A key orders tokens by score and then by id, so no two are equal."""
    LOWEST: tl.constexpr = -(2**63) + 1
    top, log_total = 0.0, 0.0
    if renormalizes:
        best, _, left = _summary(scores, VOCAB, BLOCK)
        top, log_total = tl.where(left == left, best, 0.0), tl.where(left == left, left, 0.0)
    previous = tl.full([], -LOWEST, tl.int64)
    for place in range(candidates):
        highest = tl.full([BLOCK], LOWEST, tl.int64)
        for first in range(0, VOCAB, BLOCK):
            ids = first + tl.arange(0, BLOCK)
            bits = (tl.load(scores + ids, ids < VOCAB) - top - log_total).to(tl.int32, bitcast=True)
            keys = (tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) << 32) + (VOCAB - ids)
            highest = tl.maximum(highest, tl.where((ids < VOCAB) & (keys < previous), keys, LOWEST))
        previous = tl.max(highest)
        token = VOCAB - previous.to(tl.int32)
        tl.store(out_ids + place, token)
        tl.store(out_scores + place, tl.load(scores + token) - top - log_total)
