"""The quality gate: how far a quantized export strays from the float model."""

import numpy as np

from t5_export.verification.artifact import Outputs
from t5_export.verification.comparison import NOTHING
from t5_export.verification.oracles.question import Answer
from t5_export.verification.report import Check
from t5_export.verification.settings import QualityGate


def embeddings(answers: list[Answer], embedded: list[Outputs], gate: QualityGate) -> Check:
    expected = np.array([answer.embedding for answer in answers])
    found = np.array([row["embeddings"] for row in embedded])
    if not answers:
        return Check("embeddings", False, NOTHING)
    if expected.shape != found.shape:
        return Check("embeddings", False, f"their shape is {found.shape}, not {expected.shape}")
    error = float(np.mean(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)))
    return _at_most("embeddings", error, gate.max_divergence, "mean relative error")


def of_decoder(
    answers: list[Answer], forced: list[Outputs], retold: list[Outputs], greedy: list[str], gate: QualityGate
) -> list[Check]:
    """The export was forced through the targets, and in `retold` through the oracle's or its own text."""
    agreements: list[bool] = []
    gaps: list[float] = []
    for answer, target in zip(answers, forced, strict=True):
        agreements += list(np.equal(target["top_ids"], answer.target_top_ids))
        gaps += list(np.subtract(target["token_log_probs"], answer.target_log_probs))
    for answer, own in zip(answers, retold, strict=False):
        for step in _comparable_steps(answer, own["target_ids"]):
            agreements.append(own["top_ids"][step] == answer.greedy_top_ids[step])
            if own["target_ids"][step] == answer.greedy_ids[step]:
                gaps.append(own["token_log_probs"][step] - answer.greedy_log_probs[step])
    identical = [text == answer.greedy_text for answer, text in zip(answers, greedy, strict=False)]
    divergence = float(np.mean(np.abs(gaps))) if gaps else np.nan
    return [
        _at_least("top-token agreement", agreements, gate.min_top_token_agreement, "tokens"),
        _at_most("divergence", divergence, gate.max_divergence, "mean gap in log-probability"),
        *([_at_least("identical outputs", identical, gate.min_identical_outputs, "texts")] if greedy else []),
    ]


def _comparable_steps(answer: Answer, retold_ids: list[int]) -> list[int]:
    """Those at which both were fed the same ids, less the steps that a rule forced."""
    steps = []
    for step, (retold, written) in enumerate(zip(retold_ids, answer.greedy_ids, strict=False)):
        if np.isfinite(answer.greedy_margins[step]):
            steps.append(step)
        if retold != written:
            break
    return steps


def _at_least(name: str, hits: list[bool], floor: float, unit: str) -> Check:
    if not hits:
        return Check(name, False, NOTHING)
    share = float(np.mean(hits))
    detail = f"{share:.1%} of {len(hits)} {unit}" + (f", of {floor:.0%} required" if floor else "")
    return Check(name, share >= floor, detail, is_figure=not floor)


def _at_most(name: str, value: float, ceiling: float, meaning: str) -> Check:
    return Check(name, value <= ceiling, f"{meaning} {value:.3f}, of {ceiling:g} allowed")
