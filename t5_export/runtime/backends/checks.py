"""What a back end in Python checks before it changes anything. Each failure is a ValueError."""

from collections.abc import Sequence

import numpy as np

from ..description.architecture import Architecture, Stack
from .seam import MAX_SLOTS, NO_MASK, Edits, Ragged, Rows, Sampling

_ANY = np.iinfo(np.int32).max


def within(what: str, values: np.ndarray, first: int, last: int) -> None:
    # On small arrays, argmin takes a fifth of min's time, and this runs for every step of a search.
    if values.size and not first <= values.item(values.argmin()) <= values.item(values.argmax()) <= last:
        wrong = values[(values < first) | (values > last)].flat[0]
        raise ValueError(f"{what} must be from {first} to {last}, and {wrong} is not")


def sequences(architecture: Architecture, stack: Stack, ids: np.ndarray, lengths: np.ndarray) -> None:
    within("a length", lengths, 1, architecture.max_positions or _ANY)
    if lengths.sum(dtype=np.int64) != len(ids):
        raise ValueError(f"the lengths add up to {lengths.sum(dtype=np.int64)}, but there are {len(ids)} ids")
    own_size = architecture.source_vocab_size if stack == "encoder" else None
    within("an id", ids, 0, (own_size or architecture.vocab_size) - 1)


def targets(
    architecture: Architecture, handles: np.ndarray, start: int, ids: np.ndarray, lengths: np.ndarray
) -> None:
    _one_each(len(handles), [lengths])
    sequences(architecture, "decoder", ids, lengths)
    within("the start id", np.array([start]), 0, architecture.vocab_size - 1)


def has_decoder(architecture: Architecture) -> None:
    if not architecture.decoder_layers:
        raise ValueError("this model has no decoder")


def step(architecture: Architecture, rows: Rows, steps: int) -> None:
    """All but the handles and the pasts' lengths, which only the back end knows."""
    count, last_id = len(rows.handles), architecture.vocab_size - 1
    _one_each(count, [rows.slots, rows.parents, rows.lengths, rows.tokens, rows.candidates, rows.scored])
    if steps < 1:
        raise ValueError(f"steps must be at least 1, and {steps} is not")
    within("a slot", rows.slots, 0, MAX_SLOTS - 1)
    within("a parent", rows.parents, 0, MAX_SLOTS - 1)
    within("a past's length", rows.lengths, 0, (architecture.max_positions or _ANY) - 1)
    within("an id", rows.tokens, 0, last_id)
    within("a stop id", rows.stops, 0, last_id)
    within("a number of candidates", rows.candidates, 0, _ANY)
    if len(set((rows.handles.astype(np.int64) * MAX_SLOTS + rows.slots).tolist())) != count:
        raise ValueError("a slot is given twice")
    if rows.edits is not None:
        _edits(rows.edits, count, architecture.vocab_size)
    if rows.sampling is not None:
        _sampling(rows.sampling, count, 1 if rows.candidates.any() else steps)


def pasts(wanted: np.ndarray, held: np.ndarray) -> None:
    if (beyond := (wanted > held).nonzero()[0]).size:
        raise ValueError(f"a row continues {wanted[beyond[0]]} tokens, but its parent has {held[beyond[0]]}")


def _edits(edits: Edits, count: int, vocab_size: int) -> None:
    _one_each(count, [edits.penalties, edits.mask_of])
    _one_each(len(edits.biased.ids), [edits.biases])
    for lists in (edits.biased, edits.penalized):
        _ragged(lists, count, vocab_size)
    within("a mask's line", edits.mask_of, NO_MASK, len(edits.masks) - 1)
    if len(edits.masks) and edits.masks.shape[1:] != (-(-vocab_size // 32),):
        raise ValueError(f"masks of shape {edits.masks.shape} do not fit a vocabulary of {vocab_size}")


def _ragged(lists: Ragged, count: int, vocab_size: int) -> None:
    _one_each(count + 1, [lists.starts])
    within("a list's start", lists.starts, 0, len(lists.ids))
    within("a list's length", lists.starts[1:] - lists.starts[:-1], 0, vocab_size)
    within("an edited id", lists.ids, 0, vocab_size - 1)


def _sampling(sampling: Sampling, count: int, steps: int) -> None:
    _one_each(count, [sampling.temperatures, sampling.uniforms, *sampling.cuts.values()])
    if sampling.uniforms.shape[1] < steps:
        raise ValueError(f"{steps} steps need as many uniforms, not {sampling.uniforms.shape[1]}")


def _one_each(count: int, arrays: Sequence[np.ndarray]) -> None:
    if wrong := [len(array) for array in arrays if len(array) != count]:
        raise ValueError(f"an array has {wrong[0]} entries, where {count} are needed")
