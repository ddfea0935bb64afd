"""Holds `rank`, and a serving_default that chooses, to `score`, which is compared with the oracle."""

from collections.abc import Sequence

import numpy as np

from t5_export.runtime.api.calls import Result
from t5_export.runtime.api.options import Policy
from t5_export.runtime.text.tokenizer import Tokenizer
from t5_export.verification import comparison
from t5_export.verification.artifact import Artifact
from t5_export.verification.oracles.question import OraclePrompt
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
    artifact: Artifact,
    prompts: Sequence[OraclePrompt],
    policy: Policy,
    tokenizer: Tokenizer,
    is_quantized: bool,
) -> list[Check]:
    tolerance = _QUANTIZED_TOLERANCE if is_quantized else comparison.TOLERANCE
    own = policy.choices
    usable = [choices for row in _CHOICES if (choices := _usable(row, policy, tokenizer))]
    if not usable:  # A model can write its own pieces, whatever its script.
        pieces = [tokenizer.decode([token]).strip() for token in range(_PIECES_TRIED)]
        usable = [_usable(pieces, policy, tokenizer)[-3:]]
    lists = [*usable, *([own] * _ROWS_SCORED if own else [])]
    found = [_of_rank(artifact, prompts[: len(lists)], lists, tolerance)]
    if own:
        found.append(_of_default(artifact, prompts, own, tolerance))
    return found


def _usable(choices: Sequence[str], policy: Policy, tokenizer: Tokenizer) -> Sequence[str]:
    """Those that `rank` takes: a small vocabulary or limit, or another script, may rule some out."""
    room = policy.decode_length_limit - 2
    by_ids = {tuple(tokenizer.pieces(choice, is_target=True)): choice for choice in choices}
    return [x for ids, x in by_ids.items() if 0 < len(ids) <= room and not tokenizer.has_unknown(ids, True)]


def _of_rank(
    artifact: Artifact, prompts: Sequence[OraclePrompt], lists: list[Sequence[str]], tolerance: float
) -> Check:
    pairs = [(prompt, choice) for prompt, choices in zip(prompts, lists, strict=True) for choice in choices]
    scored = [x.outputs[0] for x in artifact.score([x for x, _ in pairs], [choice for _, choice in pairs])]
    ranked = artifact.rank(prompts, lists)
    for number, (result, choices) in enumerate(zip(ranked, lists, strict=True), 1):
        if not _names_the_likeliest(result, choices):
            detail = f"input {number} is not given its likeliest choice"
            return Check("rank", False, detail, f"it is given {result.text!r:.120}")
    scores = [choice.score for result in ranked for choice in result.choices]
    gaps = [comparison.gap(x.score, score) / len(x.ids) for x, score in zip(scored, scores, strict=True)]
    worst = float(np.max(gaps))
    detail = f"largest difference from score {worst:.1e} a token, of {tolerance:.0e} allowed"
    return Check("rank", worst <= tolerance, detail)


def _of_default(
    artifact: Artifact, prompts: Sequence[OraclePrompt], choices: Sequence[str], tolerance: float
) -> Check:
    served, ranked = artifact.serve(prompts), artifact.rank(prompts, [choices] * len(prompts))
    ranked.append(ranked[0])
    agree = [
        _names_the_likeliest(result, choices)
        and comparison.gap(expected.probabilities, result.probabilities) <= tolerance
        for result, expected in zip(served, ranked, strict=True)
    ]
    found, wanted = ([(x.text, x.probabilities) for x in results] for results in (served, ranked))
    return comparison.tally("serving_default choice", found, wanted, agree)


def _names_the_likeliest(result: Result, choices: Sequence[str]) -> bool:
    scores = {choice.text: choice.score for choice in result.choices}
    return list(scores) == list(choices) and scores.get(result.text) == max(scores.values())
