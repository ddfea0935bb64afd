"""Checks a generated output token by token, by its ids, where it cannot be compared with the oracle's text.

The float model is forced through the ids, and the NumPy search's bans, rules and penalties are applied at
each step. The written token must be one that the search could then choose. The scores are the export's own
wherever it tells them: the written token's, and on ONNX the likeliest tokens'. Any other score is the float
model's, moved in the export's favour by `error`, the most that its rounding can account for.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from t5_export.models.text import Seq2SeqModel
from t5_export.reference.transformer import NumpyTransformer, log_softmax
from t5_export.runtime.api.calls import Output
from t5_export.runtime.api.options import Policy
from t5_export.runtime.text.tokenizer import Vocabulary
from t5_export.verification.artifact import Trace
from t5_export.verification.oracles.numpy_search import SearchInput, search_inputs

# Between an export's own scores of one step. The shortlist may move each of them by 0.01.
OWN_ROUNDING = 0.05
# Of log(chance of tokens drawn evenly / chance under the model). By Ville's inequality, a true sample
# passes this with a probability of e ** -16, which is one in nine million.
_MOST_SURPRISE = 16
_ROWS_AT_ONCE, _STEPS_AT_ONCE = 32, 64


class Replay(NamedTuple):
    fault: str  # Empty if the output is sound.
    log_probs: Sequence[float] = ()  # The float model's, of the output's ids.


def with_weights(model: Seq2SeqModel, traces: Sequence[Trace], error: float) -> list[Replay]:
    """Runs in a worker. It holds no weights but the output projection and its bias."""
    network = NumpyTransformer(model.architecture, functools.lru_cache(2)(lambda x: model.tensors[x].read()))
    inputs = _inputs(model.policy, model.vocabulary, size := model.architecture.vocab_size, traces)

    def logits(states: np.ndarray) -> Iterator[np.ndarray]:
        for start in range(0, len(states), _STEPS_AT_ONCE):
            yield from network.logits(states[start : start + _STEPS_AT_ONCE])

    replays = []
    for start in range(0, len(traces), _ROWS_AT_ONCE):
        part = list(zip(inputs, traces, strict=True))[start : start + _ROWS_AT_ONCE]
        fed = [np.clip([x.special.start, *y.output.ids[:-1]], 0, size - 1).tolist() for x, y in part]
        memory = network.project_memory(network.encode([given.input_ids for given, _ in part]))
        for (given, trace), states in zip(part, network.decode(fed, memory), strict=True):
            replays.append(_replay(given, trace, logits(states), size, error))
    return replays


def without_weights(
    policy: Policy, vocabulary: Vocabulary, size: int, traces: Sequence[Trace]
) -> list[Replay]:
    """By the export's own scores alone."""
    return [
        Replay(_replay(given, trace, [np.zeros(size)] * len(trace.output.ids), size, np.inf).fault)
        for given, trace in zip(_inputs(policy, vocabulary, size, traces), traces, strict=True)
    ]


def _inputs(policy: Policy, vocabulary: Vocabulary, size: int, traces: Sequence[Trace]) -> list[SearchInput]:
    return search_inputs(policy, vocabulary, size, [(trace.prompt, trace.options) for trace in traces])


def _replay(given: SearchInput, trace: Trace, steps: Iterable[np.ndarray], size: int, error: float) -> Replay:
    output, options = trace.output, given.options
    if fault := _fault_of_form(given, output, size):
        return Replay(fault)
    ids, rules, rounding = list(output.ids), given.rules and given.rules.copy(), min(OWN_ROUNDING, error)
    expected, total, surprise = [], 0.0, 0.0
    for step, (token, logits) in enumerate(zip(ids, steps, strict=True)):
        log_probs, top = log_softmax(logits), trace.top[step] if step < len(trace.top) else {}
        expected.append(float(log_probs[token]))
        told = output.log_probs[step] if output.log_probs else min(expected[-1] + error, 0)
        if options.is_plain_greedy and abs(top.get(token, told) - told) > rounding:
            return Replay(f"token {step + 1} has a log-probability that is not the one it was chosen by")
        if token == 0 and not rules and np.isneginf(given.processed(np.zeros(size), ids[:step])).all():
            continue  # Where bans leave no token, transformers writes the first.
        estimates = _estimates(log_probs - error, {token: told}, top)
        for offset in _offsets(given, float(logits[token]) - expected[-1], error):
            scores = given.processed(estimates + offset, ids[:step], rules)
            rivals = np.count_nonzero(scores > scores[token] + rounding * max(options.repetition_penalty, 1))
            if scores[token] > -np.inf and rivals < (_candidates(given) or size):
                break
        else:
            cause = "not allowed" if scores[token] == -np.inf else f"behind {rivals} others"
            return Replay(f"token {step + 1} is {cause}")
        total += float((log_softmax(scores) if given.special.renormalizes else scores)[token])
        if options.temperature:
            surprise -= log_softmax(scores / options.temperature)[token] + np.log(np.isfinite(scores).sum())
            if surprise > _MOST_SURPRISE:
                return Replay(f"its first {step + 1} tokens are too unlikely to be a sample")
        if rules and token not in given.special.stops:
            rules.take(token)
    if output.log_probs and not _has_its_score(given, output, total, error):
        return Replay("its score is not that of its tokens")
    return Replay("", expected)


def _fault_of_form(given: SearchInput, output: Output, size: int) -> str:
    ids = list(output.ids)
    if not all(0 <= token < size for token in ids) or len(output.log_probs) not in (0, len(ids)):
        return "its ids are not tokens with a log-probability each"
    end = next((step for step, token in enumerate(ids, 1) if token in given.special.stops), given.limit)
    if len(ids) != min(end, given.limit):
        return "it does not end at an end token or at the length limit"
    return "" if output.text == given.text(ids) else "its text is not that of its ids"


def _estimates(lowest: np.ndarray, written: Mapping[int, float], top: Mapping[int, float]) -> np.ndarray:
    estimates, known = np.minimum(lowest, min(top.values(), default=0)), {**written, **top}
    estimates[list(known)] = list(known.values())
    return estimates


def _offsets(given: SearchInput, offset: float, error: float) -> list[float]:
    """Logits less log-probabilities, which only a penalty outside a beam search can see.

    No export tells its own, and rounding moves it in proportion to its size.
    """
    if given.options.beam_size > 1 or given.options.repetition_penalty == 1:
        return [0.0]
    return [offset + sign * error * max(abs(offset) / 10, 1) for sign in (0, -1, 1)]


def _candidates(given: SearchInput) -> int:
    """From how many of the best tokens the search takes one, or 0 for any."""
    options = given.options
    if options.temperature:
        return options.top_k
    return given.beam_candidates if options.beam_size > 1 else 1


def _has_its_score(given: SearchInput, output: Output, total: float, error: float) -> bool:
    """`total` is the sum of the tokens' scores after the edits, by which beams are ranked."""
    length, penalty, allowed = len(output.ids), given.options.repetition_penalty, min(OWN_ROUNDING, error)
    if given.options.beam_size == 1:
        return abs(output.score - sum(output.log_probs)) <= allowed * length
    if penalty != 1 or given.policy.sequence_bias or given.special.renormalizes:
        allowed = error * max(penalty, 1)  # The export computed the log-probabilities in another pass.
    return abs(output.score * given.length_penalty(length) - total) <= allowed * length
