"""The quality gate: how far a quantized export strays from the float model."""

import numpy as np

from t5_export.verification import comparison
from t5_export.verification.comparison import Replies
from t5_export.verification.oracles.question import Answer
from t5_export.verification.report import Check
from t5_export.verification.settings import QualityGate


def checks(answers: list[Answer], replies: Replies, gate: QualityGate) -> list[Check]:
    expected = np.array([answer.embedding for answer in answers])
    found = np.array([row["embeddings"] for row in replies["embed"]])
    if expected.shape != found.shape:
        return [Check("embeddings", False, f"their shape is {found.shape}, not {expected.shape}")]
    error = float(np.mean(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)))
    embeddings = _at_most("embeddings", error, gate.max_divergence, "mean relative error")
    if "forced" not in replies:
        return [embeddings]
    ids = comparison.token_ids(answers, replies)
    if not ids.passed:
        return [ids]
    agreements, gaps = [], []
    for answer, forced, own in zip(answers, replies["forced"], replies["own_text"], strict=True):
        # The float model's own text counts as far as it tokenizes back into the ids that it was made of.
        pairs = list(zip(own["target_ids"], answer.greedy_ids, strict=False))
        shared = next((step for step, (a, b) in enumerate(pairs) if a != b), len(pairs))
        agreements += list(
            np.equal(
                forced["top_ids"] + own["top_ids"][:shared],
                answer.target_top_ids + answer.greedy_ids[:shared],
            )
        )
        gaps += list(
            np.subtract(
                forced["token_log_probs"] + own["token_log_probs"][:shared],
                answer.target_log_probs + answer.greedy_log_probs[:shared],
            )
        )
    identical = [
        row["outputs"][0] == answer.greedy_text
        for answer, row in zip(answers, replies["greedy"], strict=True)
    ]
    return [
        ids,
        _at_least("top-token agreement", agreements, gate.min_top_token_agreement, "tokens"),
        _at_most(
            "divergence", float(np.mean(np.abs(gaps))), gate.max_divergence, "mean gap in log-probability"
        ),
        _at_least("identical outputs", identical, gate.min_identical_outputs, "texts"),
        embeddings,
    ]


def _at_least(name: str, hits: list[bool], floor: float, unit: str) -> Check:
    share = float(np.mean(hits))
    return Check(name, share >= floor, f"{share:.1%} of {len(hits)} {unit}, of {floor:.0%} required")


def _at_most(name: str, value: float, ceiling: float, meaning: str) -> Check:
    return Check(name, value <= ceiling, f"{meaning} {value:.3f}, of {ceiling:g} allowed")
