"""Holds an export's results against an oracle's answers: to a tolerance, or to the quality gate."""

import contextlib
import json
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from t5_export.runtime.api.calls import Output, Result
from t5_export.runtime.api.options import Options, Policy
from t5_export.runtime.text.tokenizer import Tokenizer
from t5_export.runtime.text.vocabulary import SpecialTokens
from t5_export.verification.oracles.question import Answer
from t5_export.verification.report import Check
from t5_export.verification.settings import QualityGate

TOLERANCE = 1e-3
_NOTHING = "there was nothing to compare"


def token_ids(answers: list[Answer], forced: list[Result]) -> Check:
    found = [(list(x.input_ids), list(x.outputs[0].ids)) for x in forced]
    return equal("token ids", found, [(answer.input_ids, answer.target_ids) for answer in answers])


def embeddings(answers: list[Answer], embedded: list[Result], gate: QualityGate | None) -> Check:
    pairs: list[tuple[Any, Any]] = [(x.embedding, y.vector) for x, y in zip(answers, embedded, strict=True)]
    if not gate:
        return within("embeddings", [gap(*pair) for pair in pairs])
    errors = [np.linalg.norm(y - x) / np.linalg.norm(x) if x.shape == y.shape else np.inf for x, y in pairs]
    return mean_at_most("embeddings", errors, gate.max_divergence, "mean relative error")


def target_gaps(answers: list[Answer], forced: list[Result]) -> list[float]:
    return [gap(x.target_log_probs, y.outputs[0].log_probs) for x, y in zip(answers, forced, strict=True)]


def quality(
    answers: list[Answer], forced: list[Result], retold: list[Result], greedy: list[str], gate: QualityGate
) -> list[Check]:
    """The export was forced through the targets, and in `retold` through the oracle's greedy texts."""
    agreements: list[bool] = []
    differences: list[float] = []
    for answer, result in zip(answers, forced, strict=True):
        agreements += list(np.equal(result.outputs[0].top_ids, answer.target_top_ids))
        differences += list(np.subtract(result.outputs[0].log_probs, answer.target_log_probs))
    for answer, own in ((x, y.outputs[0]) for x, y in zip(answers, retold, strict=False) if y.outputs):
        shared = _shared_steps(answer, own)
        for step in range(min(shared + 1, len(own.ids), len(answer.greedy_ids))):
            if np.isfinite(answer.greedy_margins[step]):  # No rule forced it.
                agreements.append(own.top_ids[step] == answer.greedy_top_ids[step])
                differences += [own.log_probs[step] - answer.greedy_log_probs[step]] * (step < shared)
    identical = [text == answer.greedy_text for answer, text in zip(answers, greedy, strict=False)]
    return [
        _at_least("top-token agreement", agreements, gate.min_top_token_agreement, "tokens"),
        mean_at_most("divergence", differences, gate.max_divergence, "mean gap in log-probability"),
        *([_at_least("identical outputs", identical, gate.min_identical_outputs, "texts")] if greedy else []),
    ]


def output_ids(answers: list[Answer], greedy: list[Output]) -> Check:
    def agrees(answer: Answer, output: Output) -> bool:
        if (step := _shared_steps(answer, output)) < min(len(output.ids), len(answer.greedy_ids)):
            return answer.greedy_margins[step] <= TOLERANCE
        return len(output.ids) == len(answer.greedy_ids)

    found, expected = [x.ids for x in greedy], [x.greedy_ids for x in answers]
    return tally("output ids", found, expected, list(map(agrees, answers, greedy)))


def greedy_gaps(answers: list[Answer], greedy: list[Output]) -> list[float]:
    """Of each token's log-probability, as far as both wrote the same ids."""
    return [
        found
        for answer, output in zip(answers, greedy, strict=True)
        if (steps := _shared_steps(answer, output))
        for found in gaps(answer.greedy_log_probs[:steps], output.log_probs[:steps])
    ]


def _shared_steps(answer: Answer, output: Output) -> int:
    same = [x == y for x, y in zip(answer.greedy_ids, output.ids, strict=False)]
    return [*same, False].index(False)


def of_greedy(answers: list[Answer], greedy: list[Output], tokenizer: Tokenizer) -> list[Check]:
    pairs = list(zip(answers, greedy, strict=True))
    follows = [y.text == x.greedy_text or _parts_at_a_tie(y.text, x, tokenizer) for x, y in pairs]
    of_scores = [
        gap(sum(answer.greedy_log_probs), output.score) / len(answer.greedy_ids)
        for answer, output in pairs
        if min(answer.greedy_margins) > TOLERANCE
    ]
    of_texts = tally("greedy text", [x.text for x in greedy], [x.greedy_text for x in answers], follows)
    return [of_texts, within("greedy scores, per token", of_scores)] if of_scores else [of_texts]


def of_greedy_default(
    answers: list[Answer],
    served: list[Result],
    tokenizer: Tokenizer,
    special: SpecialTokens,
    limit: int,
    asked_length: int,
) -> Check:
    """The oracle wrote at most `asked_length` tokens, and serving_default at most `limit`."""
    # Both are free to choose until the earlier of their limits, where a last token may be forced.
    free_steps = min(limit, asked_length) - (1 if special.forced_last else 0)

    def agrees(text: str, answer: Answer) -> bool:
        if answer.searched_text is not None:
            return text == answer.searched_text
        shared = answer.greedy_ids[:free_steps]
        if limit == asked_length or (shared and shared[-1] in special.stops):
            return text == answer.greedy_text
        if limit < asked_length and not special.forced_last:
            return _visible(text) == _visible(tokenizer.decode(shared))
        return _begins_with(text, shared, tokenizer)

    texts = [result.text for result in served]
    follows = [
        agrees(text, answer) or _parts_at_a_tie(text, answer, tokenizer)
        for answer, text in zip(answers, texts, strict=True)
    ]
    wanted = [a.greedy_text if a.searched_text is None else a.searched_text for a in answers]
    return tally("serving_default text", texts, wanted, follows)


def of_searched_default(answers: list[Answer], served: list[Result], searched: list[Result]) -> Check:
    """`searched` has generate's best few for each row. Only the rows that the oracle searched count."""
    found, wanted, follows = [], [], []
    for answer, result, best in zip(answers, served, searched, strict=True):
        if answer.searched_text is not None:
            tied = {x.text for x in best.outputs if best.outputs[0].score - x.score <= TOLERANCE}
            found.append(result.text)
            wanted.append(answer.searched_text)
            follows.append(result.text == answer.searched_text or {result.text, answer.searched_text} <= tied)
    return tally("serving_default text", found, wanted, follows)


def of_silence(name: str, samples: Sequence[str], likeliest: Sequence[str]) -> Check:
    """For samples without ids. Fails if none has text, and most of the greedy texts do."""
    is_talkative = 2 * sum(map(bool, likeliest)) >= len(likeliest)
    detail = f"{sum(map(bool, samples))} of {len(samples)} samples have text"
    return Check(name, any(samples) or not is_talkative, detail)


def of_rules(served: Sequence[Result], options: Options, tokenizer: Tokenizer) -> list[Check]:
    """Judged by Python's own `re` and `json`, and not by what compiles the rules."""
    if not (options.target_prefix or options.has_rules):
        return []
    start, pattern = tokenizer.pieces(options.target_prefix, is_target=True), None
    # llguidance reads a few patterns that Python does not, or warns of, such as [[:alpha:]].
    with contextlib.suppress(re.error, FutureWarning), warnings.catch_warnings(action="error"):
        pattern = re.compile(options.regex) if options.regex else None

    def keeps(text: str) -> bool:
        return (
            _begins_with(text, start, tokenizer)
            and not any(word in text for word in options.banned_words)
            and (pattern is None or bool(pattern.fullmatch(text)))
            and (not options.json_schema or _is_json(text))
        )

    # A model may ramble on an odd prompt. The export then says that the limit cut its rule short.
    if not (texts := [result.text for result in served if not result.breaks_rule]):
        return [
            Check("rules", True, "not judged, since max_decode_length cut every text short", is_figure=True)
        ]
    broken = [text for text in texts if not keeps(text)]
    detail = f"{len(texts) - len(broken)} of {len(texts)} texts keep them"
    return [Check("rules", not broken, detail, f"not {broken[0]!r:.120}" if broken else "")]


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except ValueError:
        return False
    return True


def settings(expected: Mapping[str, Any], policy: Policy, special: SpecialTokens) -> Check:
    """What shapes a text is compared, since a few texts cannot show all of it, and quantized ones little."""
    own, wrong = vars(policy) | vars(policy.defaults) | vars(special), []
    for name, value in expected.items():
        if not isinstance(value, frozenset):
            wrong += [f"{name} is {own[name]:g}, not {value:g}"] * (value != own[name])
        elif lacking := value - {*own[name]}:
            wrong.append(f"{name} lacks {min(lacking)}")
        elif extra := {*own[name]} - value:
            wrong.append(f"{name} should not have {min(extra)}")
    detail = "; ".join(wrong) or f"{len(expected)} of {len(expected)} agree"
    return Check("the checkpoint's settings", not wrong, detail)


def misses_a_forced_token(answer: Answer, output: Output) -> bool:
    """Rounding cannot excuse another token where the oracle had no choice, as with a language's."""
    step = _shared_steps(answer, output)
    return step < min(len(output.ids), len(answer.greedy_ids)) and math.isinf(answer.greedy_margins[step])


def _visible(text: str) -> str:
    """Later tokens can change the spaces before them, and complete a character that is still broken."""
    return "".join(text.split()).replace("\ufffd", "")


def _begins_with(text: str, ids: Sequence[int], tokenizer: Tokenizer) -> bool:
    return _visible(text).startswith(_visible(tokenizer.decode_so_far(ids)))


def _parts_at_a_tie(text: str, answer: Answer, tokenizer: Tokenizer) -> bool:
    ties = (step for step, margin in enumerate(answer.greedy_margins) if margin <= TOLERANCE)
    return any(_begins_with(text, answer.greedy_ids[:step], tokenizer) for step in ties)


def gaps(expected: Any, found: Any) -> list[float]:
    if np.shape(expected) != np.shape(found) or not np.size(expected):
        return [np.inf]
    # Float32 rounds more coarsely on large values, such as the log-probability of a hopeless token.
    return np.ravel(np.abs(np.subtract(expected, found)) / np.maximum(1, np.abs(expected) / 20)).tolist()


def gap(expected: Any, found: Any) -> float:
    return float(np.max(gaps(expected, found)))


def within(name: str, differences: list[float]) -> Check:
    if not differences:
        return Check(name, False, _NOTHING)
    worst = float(np.max(differences))
    return Check(name, worst <= TOLERANCE, f"largest difference {worst:.1e}, of {TOLERANCE:.0e} allowed")


def mean_at_most(name: str, differences: Sequence[Any], ceiling: float, meaning: str) -> Check:
    if not differences:
        return Check(name, False, _NOTHING)
    mean = float(np.mean(np.abs(differences)))
    return Check(name, mean <= ceiling, f"{meaning} {mean:.3f}, of {ceiling:.3g} allowed", is_of_gate=True)


def _at_least(name: str, hits: list[bool], floor: float, unit: str) -> Check:
    if not hits:
        return Check(name, False, _NOTHING)
    share = float(np.mean(hits))
    detail = f"{share:.1%} of {len(hits)} {unit}" + (f", of {floor:.0%} required" if floor else "")
    return Check(name, share >= floor, detail, is_figure=not floor, is_of_gate=True)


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
