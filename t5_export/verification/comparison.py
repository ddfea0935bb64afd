"""Holds a float export's replies against an oracle's answers."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from t5_export.models.text import TextModel
from t5_export.runtime.api.options import ONNX_ONLY, Options
from t5_export.runtime.text.tokenizer import Tokenizer
from t5_export.verification.artifact import Outputs, best_texts
from t5_export.verification.oracles.question import Answer, visible
from t5_export.verification.report import Check

TOLERANCE = 1e-3
NOTHING = "there was nothing to compare"


def token_ids(answers: list[Answer], forced: list[Outputs]) -> Check:
    found = [(row["input_ids"], row["target_ids"]) for row in forced]
    return equal("token ids", found, [(answer.input_ids, answer.target_ids) for answer in answers])


def embeddings(answers: list[Answer], embedded: list[Outputs]) -> Check:
    pairs = zip(answers, embedded, strict=True)
    return within("embeddings", [gap(answer.embedding, row["embeddings"]) for answer, row in pairs])


def log_probabilities(answers: list[Answer], forced: list[Outputs]) -> Check:
    gaps = [gap(a.target_log_probs, row["token_log_probs"]) for a, row in zip(answers, forced, strict=True)]
    return within("log-probabilities", gaps)


def of_greedy(answers: list[Answer], generated: list[Outputs], model: TextModel) -> list[Check]:
    tokenizer, texts = Tokenizer(model.vocabulary), best_texts(generated)
    follows = [
        text == answer.greedy_text or _parts_at_a_tie(text, answer, tokenizer)
        for answer, text in zip(answers, texts, strict=True)
    ]
    gaps = [
        gap([sum(answer.greedy_log_probs)], row["scores"]) / len(answer.greedy_ids)
        for answer, row in zip(answers, generated, strict=True)
        if min(answer.greedy_margins) > TOLERANCE
    ]
    of_texts = tally("greedy text", texts, [answer.greedy_text for answer in answers], follows)
    return [of_texts, within("greedy scores, per token", gaps)] if gaps else [of_texts]


def of_greedy_default(answers: list[Answer], served: list[str], model: TextModel, asked_length: int) -> Check:
    """The oracle wrote at most `asked_length` tokens, and serving_default has a limit of its own."""
    tokenizer, special = Tokenizer(model.vocabulary), model.vocabulary.special
    limit = model.policy.defaults.max_decode_length
    # Both are free to choose until the earlier of their limits, where a last token may be forced.
    free_steps = min(limit, asked_length) - (1 if special.forced_last else 0)

    def agrees(text: str, answer: Answer) -> bool:
        if answer.searched_text is not None:
            return text == answer.searched_text
        shared = answer.greedy_ids[:free_steps]
        if limit == asked_length or (shared and shared[-1] in special.stops):
            return text == answer.greedy_text
        if limit < asked_length and not special.forced_last:
            return says_only(text, shared, tokenizer)
        return begins_with(text, shared, tokenizer)

    follows = [
        agrees(text, answer) or _parts_at_a_tie(text, answer, tokenizer)
        for answer, text in zip(answers, served, strict=True)
    ]
    wanted = [a.greedy_text if a.searched_text is None else a.searched_text for a in answers]
    return tally("serving_default text", served, wanted, follows)


def of_searched_default(answers: list[Answer], served: list[str], searched: list[Outputs]) -> Check:
    """`searched` has the export's best few for each row. Only the rows that the oracle searched count."""
    rows = [row for row in zip(answers, served, searched, strict=True) if row[0].searched_text is not None]
    follows = [
        text == answer.searched_text or {text, answer.searched_text} <= tied_for_best(best, TOLERANCE)
        for answer, text, best in rows
    ]
    return tally(
        "serving_default text", [x for _, x, _ in rows], [x.searched_text for x, _, _ in rows], follows
    )


def of_rules(texts: Sequence[str], options: Options, tokenizer: Tokenizer) -> list[Check]:
    """Judged by Python's own `re` and `json`, and not by what compiles the rules."""
    if not any(getattr(options, name) for name in ("target_prefix", *ONNX_ONLY)):
        return []
    start, pattern = tokenizer.pieces(options.target_prefix, is_target=True), None
    with contextlib.suppress(re.error):  # llguidance reads a few patterns that Python does not.
        pattern = re.compile(options.regex) if options.regex else None

    def keeps(text: str) -> bool:
        return (
            begins_with(text, start, tokenizer)
            and not any(word in text for word in options.banned_words)
            and (pattern is None or bool(pattern.fullmatch(text)))
            and (not options.json_schema or _is_json(text))
        )

    broken = [text for text in texts if not keeps(text)]
    detail = f"{len(texts) - len(broken)} of {len(texts)} texts keep them"
    return [Check("rules", bool(texts) and not broken, detail, f"not {broken[0]!r:.120}" if broken else "")]


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except ValueError:
        return False
    return True


def settings(expected: Mapping[str, float], defaults: Options) -> list[Check]:
    """Samples cannot be compared, so what shapes them is. Two greedy decoders have nothing to show."""
    found = {name: getattr(defaults, name) for name in expected}
    if not expected or not (found["temperature"] or expected["temperature"]):
        return []
    detail = ", ".join(f"{name} is {found[name]:g}" for name in found)
    if wrong := [f"{name} is {found[name]:g}, not {x:g}" for name, x in expected.items() if x != found[name]]:
        detail = "; ".join(wrong)
    return [Check("sampling", not wrong, detail)]


def tied_for_best(generated: Outputs, margin: float) -> set[str]:
    scored = zip(generated["outputs"], generated["scores"], strict=True)
    return {text for text, score in scored if generated["scores"][0] - score <= margin}


def begins_with(text: str, ids: Sequence[int], tokenizer: Tokenizer) -> bool:
    return visible(text).startswith(visible(tokenizer.decode_so_far(ids)))


def says_only(text: str, ids: Sequence[int], tokenizer: Tokenizer) -> bool:
    return visible(text) == visible(tokenizer.decode(ids))


def _parts_at_a_tie(text: str, answer: Answer, tokenizer: Tokenizer) -> bool:
    ties = (step for step, margin in enumerate(answer.greedy_margins) if margin <= TOLERANCE)
    return any(begins_with(text, answer.greedy_ids[:step], tokenizer) for step in ties)


def gap(expected: Any, found: Any) -> float:
    if np.shape(expected) != np.shape(found) or not np.size(expected):
        return np.inf
    # Float32 rounds more coarsely on large values, such as the log-probability of a hopeless token.
    return float(np.max(np.abs(np.subtract(expected, found)) / np.maximum(1, np.abs(expected) / 20)))


def within(name: str, gaps: list[float]) -> Check:
    if not gaps:
        return Check(name, False, NOTHING)
    worst = float(np.max(gaps))
    return Check(name, worst <= TOLERANCE, f"largest difference {worst:.1e}, of {TOLERANCE:.0e} allowed")


def equal(name: str, found: Sequence[Any], expected: Sequence[Any]) -> Check:
    return tally(name, found, expected, [a == b for a, b in zip(found, expected, strict=True)])


def tally(name: str, found: Sequence[Any], expected: Sequence[Any], agree: list[bool]) -> Check:
    detail = f"{sum(agree)} of {len(agree)} agree"
    if all(agree):
        return Check(name, bool(agree), detail)
    first = agree.index(False)
    return Check(
        name, False, detail, f"input {first + 1} gives {found[first]!r:.120}, not {expected[first]!r:.120}"
    )
