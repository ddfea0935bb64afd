"""Holds `rank`, and a serving_default that chooses, to `score`, which is compared with the oracle."""

from collections.abc import Sequence

import numpy as np

from t5_export.models.text import TextModel
from t5_export.runtime.text.tokenizer import Tokenizer
from t5_export.verification import comparison
from t5_export.verification.artifact import Artifact, Outputs
from t5_export.verification.oracles.question import Prompt
from t5_export.verification.report import Check

# Rows with more and with fewer choices, of several lengths, so that padding shows.
_CHOICES = (
    ("Das Haus ist wunderbar.", "no", "The house."),
    ("yes",),
    ("true", "It is false, as far as I know."),
)
_PIECES_TRIED = 500
_ROWS_SCORED = 2  # With an export's own choices, of which there may be a thousand.
# Quantized, the two signatures round their activations differently.
_QUANTIZED_TOLERANCE = 0.1


def checks(
    artifact: Artifact, prompts: Sequence[Prompt], model: TextModel, is_quantized: bool
) -> list[Check]:
    tolerance = _QUANTIZED_TOLERANCE if is_quantized else comparison.TOLERANCE
    texts, own = [prompt.text for prompt in prompts], model.policy.choices
    tokenizer = Tokenizer(model.vocabulary)
    usable = [choices for row in _CHOICES if (choices := _usable(row, model, tokenizer))]
    if not usable:  # A model can write its own pieces, whatever its script.
        pieces = [tokenizer.decode([token]).strip() for token in range(_PIECES_TRIED)]
        usable = [_usable(pieces, model, tokenizer)[-3:]]
    lists = [*usable, *([own] * _ROWS_SCORED if own else [])]
    found = [_of_rank(artifact, texts[: len(lists)], lists, tolerance)]
    if own:
        found.append(_of_default(artifact, texts, own, tolerance))
    return found


def _usable(choices: Sequence[str], model: TextModel, tokenizer: Tokenizer) -> Sequence[str]:
    """Those that `rank` takes: a small vocabulary or limit, or another script, may rule some out."""
    room = model.policy.decode_length_limit - 2
    by_ids = {tuple(tokenizer.pieces(choice, is_target=True)): choice for choice in choices}
    return [x for ids, x in by_ids.items() if 0 < len(ids) <= room and not tokenizer.has_unknown(ids, True)]


def _of_rank(artifact: Artifact, texts: Sequence[str], lists: list[Sequence[str]], tolerance: float) -> Check:
    pairs = [(text, choice) for text, choices in zip(texts, lists, strict=True) for choice in choices]
    scored = artifact.score([text for text, _ in pairs], [choice for _, choice in pairs])
    ranked = artifact.rank(texts, lists)
    for number, (row, choices) in enumerate(zip(ranked, lists, strict=True), 1):
        if len(row["scores"]) != len(choices) or not _is_distribution_of(row, _softmax(row["scores"])):
            return Check("rank", False, f"input {number} has probabilities that are not its scores' softmax")
        if not _names_the_likeliest(row, choices):
            detail = f"input {number} is not given its likeliest choice"
            return Check("rank", False, detail, f"it is given {row['outputs']!r:.120}")
    scores = [score for row in ranked for score in row["scores"]]
    gaps = [
        comparison.gap(row["scores"], score) / len(row["target_ids"])
        for row, score in zip(scored, scores, strict=True)
    ]
    worst = float(np.max(gaps))
    detail = f"largest difference from score {worst:.1e} a token, of {tolerance:.0e} allowed"
    return Check("rank", worst <= tolerance, detail)


def _of_default(artifact: Artifact, texts: Sequence[str], choices: Sequence[str], tolerance: float) -> Check:
    served = artifact.serve(texts) + artifact.serve(texts[:1])
    ranked = artifact.rank(texts, [choices] * len(texts))
    ranked.append(ranked[0])
    agree = [
        _is_distribution_of(row, expected["probabilities"], tolerance) and _names_the_likeliest(row, choices)
        for row, expected in zip(served, ranked, strict=True)
    ]
    found, wanted = ([(r["outputs"], r.get("probabilities")) for r in rows] for rows in (served, ranked))
    return comparison.tally("serving_default choice", found, wanted, agree)


def _softmax(scores: Sequence[float]) -> np.ndarray:
    weights = np.exp(np.subtract(scores, max(scores)))
    return weights / weights.sum()


def _is_distribution_of(row: Outputs, expected: np.ndarray, tolerance: float = comparison.TOLERANCE) -> bool:
    return comparison.gap(expected, row.get("probabilities", ())) <= tolerance


def _names_the_likeliest(row: Outputs, choices: Sequence[str]) -> bool:
    probability_of = dict(zip(choices, row["probabilities"], strict=True))
    return probability_of.get(row["outputs"]) == max(row["probabilities"])
