"""Holds the compiled back end's shortlist of tokens to the whole output projection, on an export's own model.

The shortlist's bounds are proven, so a failure here is a fault of the library or of its compiler.
"""

import contextlib
import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from t5_export.runtime.backends.compiled import CompiledBackend
from t5_export.runtime.backends.seam import NO_MASK, Backend, Choices, Edits, Ragged, Rows
from t5_export.runtime.description import Description
from t5_export.runtime.text.tokenizer import Vocabulary
from t5_export.verification import artifact
from t5_export.verification.report import Check

MOST_GAP = 0.01  # Between two log-probabilities of a token.
_INPUTS, _STEPS, _CANDIDATES = 12, 16, 8


def checks(directory: str, inputs: Sequence[Sequence[int]]) -> list[Check]:
    """Runs in the export's worker. A table that is too small for a shortlist gets no check."""
    description, start = Description.load(directory), Vocabulary.load(directory).special.start
    if not description.architecture.decoder_layers:
        return []
    artifact.unload()  # It would hold all the weights a second time.
    sample = inputs[:: -(-len(inputs) // _INPUTS)]
    steps = min(_STEPS, description.policy.decode_length_limit)
    with contextlib.closing(CompiledBackend(description)) as backend:
        handles = backend.encode(_ints(np.concatenate(sample)), _ints([len(ids) for ids in sample]))
        written = np.stack([_written_alone(backend, handle, start, steps) for handle in handles])
        tally, vocab_size = backend.tally(), description.architecture.vocab_size
        if tally["exact_scores"] == tally["rows"] * vocab_size:
            return []
        return [_compared(backend, handles, start, written, vocab_size)]


def _compared(
    backend: Backend, handles: np.ndarray, start: int, written: np.ndarray, vocab_size: int
) -> Check:
    count, steps = written.shape
    fed = np.insert(written, 0, start, axis=1)
    rows = [_rows(handles, step, fed[:, step], _CANDIDATES) for step in range(steps)]
    edits = _adding_zero(count, vocab_size)
    beams = _searched(backend, rows)
    whole = _searched(backend, [dataclasses.replace(x, edits=edits, renormalizes=True) for x in rows])
    forced = backend.force(handles, start, written.ravel(), _ints([steps] * count))
    best = whole.ids[..., 0]
    same = (written == best) & (forced.top_ids.reshape(best.shape) == best) & (beams.ids == whole.ids).all(-1)
    scores = np.dstack([beams.scores, forced.log_probs.reshape(best.shape)])
    expected = np.dstack([whole.scores, whole.scores[..., 0]])
    with np.errstate(invalid="ignore"):  # Both may be minus infinity.
        gap = np.where(scores == expected, 0, np.abs(scores - expected)).max()
    return Check(
        "shortlist",
        bool(same.all() and gap <= MOST_GAP),
        f"the whole projection's tokens at {same.sum()} of {same.size} steps, "
        f"and log-probabilities within {gap:.1g} of its (at most {MOST_GAP})",
    )


def _written_alone(backend: Backend, handle: int, start: int, steps: int) -> np.ndarray:
    """A lone row that wants no log-probabilities goes by the coarsest estimates."""
    ids = [start]
    while len(ids) <= steps:
        found = backend.advance(_rows([handle], len(ids) - 1, ids[-1:], 0), steps + 1 - len(ids))
        ids += found.ids[0, : found.counts[0]].tolist()
    return _ints(ids[1:])


def _searched(backend: Backend, steps: Sequence[Rows]) -> Choices:
    """Its arrays are by row, and then by step."""
    found = [backend.advance(rows, 1) for rows in steps]
    return Choices(*(np.stack(arrays, axis=1) for arrays in zip(*found, strict=True)))


def _rows(handles: ArrayLike, length: int, tokens: ArrayLike, candidates: int) -> Rows:
    zeros = np.zeros_like(_ints(handles))
    return Rows(
        _ints(handles), zeros, zeros, zeros + length, _ints(tokens), zeros + candidates, zeros, _ints([])
    )


def _adding_zero(rows: int, vocab_size: int) -> Edits:
    """A score is made exact before it is edited, so this gets the whole projection."""
    biased = Ragged(_ints(np.arange(rows + 1) * vocab_size), _ints(np.tile(np.arange(vocab_size), rows)))
    penalized = Ragged(_ints([0] * (rows + 1)), _ints([]))
    biases, penalties = np.zeros(len(biased.ids), np.float32), np.ones(rows, np.float32)
    return Edits(biased, biases, penalized, penalties, _ints([NO_MASK] * rows), np.zeros((0, 0), np.uint32))


def _ints(values: ArrayLike) -> np.ndarray:
    return np.asarray(values, np.int32)
