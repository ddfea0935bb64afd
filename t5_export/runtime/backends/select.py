"""The choice of tokens in NumPy. Every back end either calls this, or is tested against it."""

import numpy as np

from .seam import NO_MASK, Choices, Edits, Forced, Ragged, Rows, Sampling

_FIRST_HEAD = 256  # How many tokens a cut by mass looks at first.


def select(logits: np.ndarray, rows: Rows, step: int = 0, among: np.ndarray | None = None) -> Choices:
    """One step's choices from float32 [rows, vocabulary] logits, which are left as they are.

    `step` says which of the uniforms to use. If only some rows have logits, `among` has their numbers.
    """
    among = np.arange(len(logits)) if among is None else among
    counts = np.clip(rows.candidates[among], 1, logits.shape[1]).astype(np.int32)
    shape = (len(logits), int(counts.max(initial=1)))
    ids, scores = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
    for line, row in enumerate(among):
        own, count = logits[line], counts[line]
        if not np.isfinite(own.max()):  # NaN counts as the largest.
            scores[line, 0], counts[line] = np.nan, 1
        elif rows.candidates[row]:
            edited = _edited(log_softmax(own), rows.edits, row)
            if rows.renormalizes and np.isfinite(edited.max()):
                edited = log_softmax(edited)
            ids[line, :count] = best = _best(edited, count)
            scores[line, :count] = edited[best]
        else:
            ids[line, 0] = token = _written(_edited(own, rows.edits, row), rows.sampling, row, step)
            if rows.scored[row]:
                scores[line, 0] = log_softmax(own)[token]
    return Choices(ids, scores, counts)


def score(logits: np.ndarray, targets: np.ndarray) -> Forced:
    """What `force` reports, from each place's logits and its target id."""
    log_probs = log_softmax(logits)[np.arange(len(targets)), targets]
    return Forced(log_probs, logits.argmax(axis=1).astype(np.int32))


def log_softmax(scores: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        shifted = scores - scores.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def _edited(scores: np.ndarray, edits: Edits | None, row: int) -> np.ndarray:
    if edits is None:
        return scores
    scores = scores.copy()
    part = _part(edits.biased, row)
    scores[edits.biased.ids[part]] += edits.biases[part]
    seen, penalty = edits.penalized.ids[_part(edits.penalized, row)], edits.penalties[row]
    with np.errstate(over="ignore"):
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    if edits.mask_of[row] != NO_MASK:
        words = edits.masks[edits.mask_of[row]].astype("<u4")
        scores[np.unpackbits(words.view(np.uint8), count=len(scores), bitorder="little") == 0] = -np.inf
    return scores


def _part(lists: Ragged, row: int) -> slice:
    return slice(lists.starts[row], lists.starts[row + 1])


def _kth_largest(scores: np.ndarray, k: int) -> float:
    return np.partition(scores, -k)[-k]


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    """Best first, and equal scores by id."""
    edge = _kth_largest(scores, count)
    ids = np.concatenate([np.flatnonzero(scores > edge), np.flatnonzero(scores == edge)])[:count]
    return ids[np.argsort(-scores[ids], kind="stable")]


def _written(scores: np.ndarray, sampling: Sampling | None, row: int, step: int) -> int:
    best = int(scores.argmax())
    if sampling is None or not sampling.temperatures[row] or not np.isfinite(scores[best]):
        return best
    ids = np.arange(len(scores))
    cuts = {name: column[row] for name, column in sampling.cuts.items()}
    if 0 < cuts["top_k"] < len(scores):
        ids = np.flatnonzero(scores >= _kth_largest(scores, int(cuts["top_k"])))
    with np.errstate(over="ignore"):
        logs = (scores[ids] - scores[best]) / sampling.temperatures[row]
    weights = np.exp(logs)
    kept = weights > 0
    ids, logs, weights = ids[kept], logs[kept], weights[kept].astype(np.float64)
    if cuts["top_p"] < 1:
        kept = _nucleus(-logs, weights, cuts["top_p"])
        ids, logs, weights = ids[kept], logs[kept], weights[kept]
    kept = weights >= cuts["min_p"]  # The best token's weight is 1.
    ids, logs, weights = ids[kept], logs[kept], weights[kept]
    if cuts["typical_p"] < 1:
        # A token's surprise less the entropy. The softmax's total is in both, and cancels.
        kept = _nucleus(np.abs(logs - np.average(logs, weights=weights)), weights, cuts["typical_p"])
        ids, weights = ids[kept], weights[kept]
    running = np.cumsum(weights)
    return int(ids[np.searchsorted(running[:-1], sampling.uniforms[row, step] * running[-1], side="right")])


def _nucleus(ranks: np.ndarray, weights: np.ndarray, share: float) -> np.ndarray:
    """Marks the fewest tokens, lowest rank first, that hold `share` of the weight, and their ties."""
    wanted, size = share * weights.sum(), _FIRST_HEAD
    while size < len(ranks):
        head = np.argpartition(ranks, size)[:size]
        if weights[head].sum() >= wanted:
            break
        size *= 8
    else:
        head = np.arange(len(ranks))
    head = head[np.argsort(ranks[head])]
    return ranks <= ranks[head[np.searchsorted(np.cumsum(weights[head])[:-1], wanted)]]
