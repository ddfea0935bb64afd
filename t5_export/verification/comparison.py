"""Holds a float export's replies against an oracle's answers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from t5_export.models.text import Seq2SeqModel
from t5_export.runtime.tokenizer import EOS_ID, Tokenizer
from t5_export.verification.oracles.question import Answer
from t5_export.verification.report import Check

TOLERANCE = 1e-3

Replies = Mapping[str, list[dict[str, Any]]]


def of_estimator(answers: list[Answer], replies: Replies) -> list[Check]:
    texts = [row["outputs"] for row in replies["default"]]
    if answers[0].searched_text is None:
        detail = f"{len(texts)} of {len(answers)} inputs answered; sampled text cannot be compared"
        return [Check("replies", len(texts) == len(answers), detail)]
    expected = [answer.searched_text for answer in answers]
    return [_tally("text", texts, expected, [a == b for a, b in zip(texts, expected, strict=True)])]


def of_native(answers: list[Answer], replies: Replies, model: Seq2SeqModel) -> list[Check]:
    checks = [_within("embeddings", embedding_gaps(answers, replies))]
    if "forced" not in replies:
        return checks
    checks.insert(0, token_ids(answers, replies))
    if checks[0].passed:
        forced = zip(answers, replies["forced"], strict=True)
        checks.append(
            _within("log-probabilities", [_gap(a.target_log_probs, r["token_log_probs"]) for a, r in forced])
        )
    tokenizer, defaults = Tokenizer(model.vocabulary), model.policy.defaults
    expected = [answer.greedy_text for answer in answers]
    texts = [row["outputs"][0] for row in replies["greedy"]]
    follows = [
        text == a.greedy_text or _parts_at_a_tie(text, a, tokenizer)
        for a, text in zip(answers, texts, strict=True)
    ]
    checks.append(_tally("greedy text", texts, expected, follows))
    same = [(a, row) for a, row in zip(answers, replies["greedy"], strict=True) if _is_clear_cut(a)]
    gaps = [_gap([sum(a.greedy_log_probs)], row["scores"]) / len(a.greedy_ids) for a, row in same]
    checks.append(_within("greedy scores, per token", gaps))
    served = [row["outputs"] for row in replies["default"] + replies["alone"]]
    asked = answers + answers[:1]
    if defaults.is_plain_greedy:
        follows = [
            _begins_as(t, a, tokenizer, defaults.max_decode_length)
            for a, t in zip(asked, served, strict=True)
        ]
        checks.append(_tally("serving_default text", served, [a.greedy_text for a in asked], follows))
    elif "searched" in replies:
        # With no search of its own, an oracle leaves the two signatures to be held to each other.
        rows = replies["searched"] + replies["searched"][:1]
        wanted = [
            r["outputs"][0] if a.searched_text is None else a.searched_text
            for a, r in zip(asked, rows, strict=True)
        ]
        follows = [
            t == w or {t, w} <= _tied_for_best(r) for t, w, r in zip(served, wanted, rows, strict=True)
        ]
        checks.append(_tally("serving_default text", served, wanted, follows))
    return checks


def token_ids(answers: list[Answer], replies: Replies) -> Check:
    found = [(row["input_ids"], row["target_ids"]) for row in replies["forced"]]
    expected = [(answer.input_ids, answer.target_ids) for answer in answers]
    return _tally("token ids", found, expected, [a == b for a, b in zip(found, expected, strict=True)])


def embedding_gaps(answers: list[Answer], replies: Replies) -> list[float]:
    return [
        _gap(answer.embedding, row["embeddings"])
        for answer, row in zip(answers, replies["embed"], strict=True)
    ]


def _gap(expected: Any, found: Any) -> float:
    if np.shape(expected) != np.shape(found):
        return np.inf
    # Float32 rounds more coarsely on large values, such as the log-probability of a hopeless token.
    return float(np.max(np.abs(np.subtract(expected, found)) / np.maximum(1, np.abs(expected) / 20)))


def _within(name: str, gaps: list[float]) -> Check:
    worst = float(np.max(gaps, initial=0))
    return Check(name, worst <= TOLERANCE, f"largest difference {worst:.1e}, of {TOLERANCE:.0e} allowed")


def _tally(name: str, found: Sequence[Any], expected: Sequence[Any], agree: list[bool]) -> Check:
    detail = f"{sum(agree)} of {len(agree)} agree"
    if not all(agree):
        first = agree.index(False)
        detail += f"; input {first + 1} gives {found[first]!r:.120}, not {expected[first]!r:.120}"
    return Check(name, all(agree), detail)


def _is_clear_cut(answer: Answer) -> bool:
    return min(answer.greedy_margins) > TOLERANCE


def _parts_at_a_tie(text: str, answer: Answer, tokenizer: Tokenizer) -> bool:
    ties = (step for step, margin in enumerate(answer.greedy_margins) if margin <= TOLERANCE)
    return any(text.startswith(tokenizer.decode(answer.greedy_ids[:step])) for step in ties)


def _begins_as(text: str, answer: Answer, tokenizer: Tokenizer, limit: int) -> bool:
    """The oracle decodes only the start of a long output."""
    ids = answer.greedy_ids
    if limit < len(ids):
        agrees = text == tokenizer.decode(ids[:limit])
    elif ids[-1] == EOS_ID:
        agrees = text == answer.greedy_text
    else:
        agrees = text.startswith(answer.greedy_text.rstrip("\ufffd"))
    return agrees or _parts_at_a_tie(text, answer, tokenizer)


def _tied_for_best(row: dict[str, Any]) -> set[str]:
    return {
        text
        for text, score in zip(row["outputs"], row["scores"], strict=True)
        if row["scores"][0] - score <= TOLERANCE
    }
