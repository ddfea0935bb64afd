"""Attention for one new token of each row, over the pages that the state lists.

A layer's cache is [places, 2 x heads x size]: a token's keys, then its values.
"""

import torch
import triton
import triton.language as tl

from ... import seam
from ..state import COPIES_AT, HEADER, IS_GOING, LENGTH, MEMORY_AT, MEMORY_LENGTH, PAST_AT, RECORD

PAGE = tl.constexpr(seam.PAGE)
_KEYS_AT_ONCE = 64
_COPIED_AT_ONCE = 2048


def attend(
    state: torch.Tensor,
    new: torch.Tensor,
    cache: torch.Tensor,
    bias: torch.Tensor | None,
    heads: int,
    tile: int,
) -> torch.Tensor:
    """Queries alone attend to their memories. With keys and values, they attend to and join their pasts."""
    inner = cache.shape[1] // 2
    out, size, pairs = new.new_empty(len(new), inner), inner // heads, len(new) * heads
    block, reach = triton.next_power_of_2(size), 0 if bias is None else bias.shape[1] // 2
    together = min(max(tile // block, 1), triton.next_power_of_2(pairs))
    _attend[(triton.cdiv(pairs, together),)](
        state,
        new,
        cache,
        bias,
        out,
        pairs,
        new.shape[1] > inner,
        heads,
        size,
        reach,
        together,
        _KEYS_AT_ONCE,
        block,
    )
    return out


def copy_pages(state: torch.Tensor, caches: torch.Tensor, count: int) -> None:
    """The state's copies, in every layer of [layers, places, width]."""
    layers, places, width = caches.shape
    _copy_page[count, layers](state, caches, places // seam.PAGE, seam.PAGE * width, _COPIED_AT_ONCE)


@triton.jit(do_not_specialize=["pairs"])
def _attend(
    state,
    new,
    cache,
    bias,
    out,
    pairs,
    IS_SELF: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    REACH: tl.constexpr,
    PAIRS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A pair is one head of one row. The axes are [pair, key, channel], and the softmax is kept running."""
    INNER: tl.constexpr = HEADS * SIZE
    pair = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)[:, None, None]
    channel = tl.arange(0, BLOCK)[None, None, :]
    row, head, is_channel = pair // HEADS, pair % HEADS, channel < SIZE
    record, within = state + HEADER + row * RECORD, head * SIZE + channel
    is_going = tl.load(record + IS_GOING, pair < pairs, 0) != 0
    length = tl.load(record + (LENGTH if IS_SELF else MEMORY_LENGTH), is_going, 0)
    pages = state + tl.load(record + (PAST_AT if IS_SELF else MEMORY_AT), is_going, 0)
    own, is_own = new + row * ((3 if IS_SELF else 1) * INNER) + within, is_going & is_channel
    query = tl.load(own, is_own, 0.0).to(tl.float32)
    if IS_SELF:
        key, value = tl.load(own + INNER, is_own, 0.0), tl.load(own + 2 * INNER, is_own, 0.0)
        last = tl.load(pages + length // PAGE, is_going, 0).to(tl.int64) * PAGE + length % PAGE
        tl.store(cache + last * (2 * INNER) + within, key, is_own)
        tl.store(cache + last * (2 * INNER) + INNER + within, value, is_own)
        top, mixed = tl.sum(query * key.to(tl.float32), 2, keep_dims=True), value.to(tl.float32)
        if bias is not None:
            top += tl.load(bias + head * (2 * REACH + 1) + REACH)
        total = tl.full([PAIRS, 1, 1], 1.0, tl.float32)
    else:
        top, mixed = tl.full([PAIRS, 1, 1], -1e30, tl.float32), tl.full([PAIRS, 1, BLOCK], 0.0, tl.float32)
        total = tl.full([PAIRS, 1, 1], 0.0, tl.float32)
    for first in range(0, tl.max(length), KEYS):
        position = first + tl.arange(0, KEYS)[None, :, None]
        inside = position < length
        place = tl.load(pages + position // PAGE, inside, 0).to(tl.int64) * PAGE + position % PAGE
        at, is_held = cache + place * (2 * INNER) + within, inside & is_channel
        scores = tl.sum(tl.load(at, is_held, 0.0).to(tl.float32) * query, 2, keep_dims=True)
        if bias is not None:
            offset = tl.maximum(position - length, -REACH)
            scores += tl.load(bias + head * (2 * REACH + 1) + REACH + offset, inside, 0.0)
        scores = tl.where(inside, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        weights, fade = tl.exp(scores - higher), tl.exp(top - higher)
        values = tl.load(at + INNER, is_held, 0.0).to(tl.float32)
        mixed = mixed * fade + tl.sum(weights * values, 1, keep_dims=True)
        top, total = higher, total * fade + tl.sum(weights, 1, keep_dims=True)
    tl.store(out + pair * SIZE + channel, tl.where(is_going, mixed / total, 0.0), (pair < pairs) & is_channel)


@triton.jit(do_not_specialize=["pages"])
def _copy_page(state, caches, pages, WORDS: tl.constexpr, BLOCK: tl.constexpr):
    copy, before = (
        state + tl.load(state + COPIES_AT) + 2 * tl.program_id(0),
        tl.program_id(1).to(tl.int64) * pages,
    )
    source, target = caches + (before + tl.load(copy)) * WORDS, caches + (before + tl.load(copy + 1)) * WORDS
    for first in range(0, WORDS, BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(target + at, tl.load(source + at, at < WORDS), at < WORDS)
