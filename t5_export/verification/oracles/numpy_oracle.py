"""The weaker oracle, for when the source's own library is absent or the user does without it."""

import dataclasses
from typing import Protocol

import numpy as np

from t5_export.models.text import Seq2SeqModel
from t5_export.reference.transformer import NumpyTransformer, log_softmax
from t5_export.runtime.api.options import Policy
from t5_export.runtime.text.special_tokens import SpecialTokens
from t5_export.runtime.text.tokenizer import Tokenizer
from t5_export.system import progress, resources
from t5_export.verification.asking import direction_of
from t5_export.verification.oracles.question import Answer, Answers, Question

Memory = dict[str, list[np.ndarray]]  # Whatever the decoder needs of the inputs, in parts for each.

_PROMPTS_AT_ONCE = 32
_CAVEAT = "This oracle shares the export's reader and vocabulary, so it cannot see a misread checkpoint."


class _StreamedWeights:
    """Reads a tensor when it is needed. While there is room, keeps those that every step needs."""

    def __init__(self, model: Seq2SeqModel) -> None:
        self._model = model
        self._specs = model.architecture.tensors()
        self._kept: dict[str, np.ndarray] = {}
        self._room = resources.available_memory() // 2

    def __call__(self, name: str) -> np.ndarray:
        if name in self._kept:
            return self._kept[name]
        values = self._model.tensors[name].read()
        spec = self._specs[name]
        is_used_once = spec.stack == "encoder" or (spec.block == "cross_attention" and spec.part in "kv")
        if not is_used_once and values.nbytes < self._room:
            self._kept[name] = values
            self._room -= values.nbytes
        return values


class Network(Protocol):
    """`NumpyTransformer`, or another library's arithmetic in its shape."""

    def encode(self, inputs: list[list[int]]) -> list[np.ndarray]: ...
    def pool(self, states: np.ndarray) -> np.ndarray: ...
    def project_memory(self, encoded: list[np.ndarray]) -> Memory: ...
    def decode(self, fed: list[list[int]], memory: Memory) -> list[np.ndarray]: ...
    def logits(self, states: np.ndarray) -> np.ndarray: ...


def answer(model: Seq2SeqModel, question: Question) -> Answers:
    t5 = NumpyTransformer(model.architecture, _StreamedWeights(model))
    return Answers("a NumPy forward pass", rows_of(t5, model, question), _CAVEAT, is_independent=False)


def rows_of(t5: Network, model: Seq2SeqModel, question: Question) -> list[Answer]:
    tokenizer, policy, rows = Tokenizer(model.vocabulary), model.policy, []
    for start in range(0, len(question.prompts), _PROMPTS_AT_ONCE):
        asked = [(x, direction_of(x, policy)) for x in question.prompts[start : start + _PROMPTS_AT_ONCE]]
        inputs = [
            tokenizer.encode(x.prefixed, policy.max_input_length, frame=way.source)[0] for x, way in asked
        ]
        encoded = t5.encode(inputs)
        found = [Answer(ids, t5.pool(states)) for ids, states in zip(inputs, encoded, strict=True)]
        if model.architecture.decoder_layers:
            memory = t5.project_memory(encoded)
            specials = [model.vocabulary.special.in_direction(way) for _, way in asked]
            targets = [tokenizer.encode_whole(x.target, is_target=True, frame=way.target) for x, way in asked]
            _force(t5, memory, specials, targets, found)
            _decode_greedily(t5, memory, specials, policy, question.greedy_length, found)
        rows += [dataclasses.replace(row, greedy_text=tokenizer.decode(row.greedy_ids)) for row in found]
    return rows


def _force(
    t5: Network, memory: Memory, specials: list[SpecialTokens], targets: list[list[int]], rows: list[Answer]
) -> None:
    fed = [[special.start, *ids[:-1]] for special, ids in zip(specials, targets, strict=True)]
    for row, ids, states in zip(rows, targets, t5.decode(fed, memory), strict=True):
        log_probs = log_softmax(t5.logits(states))
        row.target_ids.extend(ids)
        row.target_log_probs.extend(log_probs[np.arange(len(ids)), ids].tolist())
        row.target_top_ids.extend(log_probs.argmax(axis=1).tolist())


def _decode_greedily(
    t5: Network,
    memory: Memory,
    specials: list[SpecialTokens],
    policy: Policy,
    length: int,
    rows: list[Answer],
) -> None:
    for _ in progress.track(range(length), "greedy steps"):
        going = [index for index, row in enumerate(rows) if not {*specials[index].stops} & {*row.greedy_ids}]
        if not going:
            continue
        their_memory = {name: [parts[index] for index in going] for name, parts in memory.items()}
        states = t5.decode([[specials[i].start, *rows[i].greedy_ids] for i in going], their_memory)
        last = log_softmax(t5.logits(np.stack([sequence[-1] for sequence in states])))
        for index, log_probs in zip(going, last, strict=True):
            row = rows[index]
            allowed = _allowed(log_probs, row.greedy_ids, specials[index], policy, length)
            second, best = np.partition(allowed, -2)[-2:].tolist()
            token = int(allowed.argmax())
            row.greedy_ids.append(token)
            row.greedy_log_probs.append(float(log_probs[token]))
            row.greedy_margins.append(best - second)
            row.greedy_top_ids.append(int(log_probs.argmax()))


def _allowed(
    scores: np.ndarray, written: list[int], special: SpecialTokens, policy: Policy, length: int
) -> np.ndarray:
    """The scores of the next token, after what is biased, what is banned and what is forced."""
    scores, history = scores.copy(), [special.start, *written]
    for (*before, last), bias in (*policy.sequence_bias, *((ids, -np.inf) for ids in special.banned)):
        # transformers skips a sequence that is longer than the history, even by its last token alone.
        if len(before) < len(history) and history[len(history) - len(before) :] == before:
            scores[last] += bias
    if len(written) == (0 if special.forced_first is None else 1):
        scores[list(special.banned_first)] = -np.inf
    forced: list[int] = []
    if not written and special.forced_first is not None:
        forced = [special.forced_first]
    if len(written) == length - 1 and special.forced_last:
        forced = list(special.forced_last)
    if forced:
        scores[:] = -np.inf
        scores[forced] = 0
    return scores
