"""The weaker oracle, for when the source's own library is absent or the user does without it."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from t5_export.models.text import Seq2SeqModel
from t5_export.reference.transformer import NumpyTransformer, log_softmax
from t5_export.runtime.api.options import Options
from t5_export.system import progress, resources
from t5_export.verification.oracles import numpy_search
from t5_export.verification.oracles.numpy_search import SearchInput
from t5_export.verification.oracles.question import Answer, Answers, OraclePrompt, Question, worth_searching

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
    t5 = _network(model)
    rows = _searched(rows_of(t5, model, question), t5, model, question)
    return Answers("a NumPy forward pass", rows, _CAVEAT, is_independent=False)


def completed(answers: Answers, model: Seq2SeqModel, question: Question) -> Answers:
    """Adds the decoding that a library cannot do. The network is still held to its log-probabilities."""
    t5, rows, caveat = _network(model), answers.rows, answers.caveat
    if model.mesh and model.policy.sequence_bias and question.greedy_length:  # Mesh-TF has no bias.
        rows = [
            dataclasses.replace(
                row, **{name: x for name, x in vars(own).items() if name.startswith("greedy_")}
            )
            for row, own in zip(rows, rows_of(t5, model, question), strict=True)
        ]
    if question.options and all(row.searched_text is None for row in rows):
        rows = _searched(rows, t5, model, question)
        caveat += (
            " That library cannot decode as this export does, so a search in NumPy wrote the expected text."
        )
    return dataclasses.replace(answers, rows=rows, caveat=caveat.strip())


def rows_of(t5: Network, model: Seq2SeqModel, question: Question) -> list[Answer]:
    answers = []
    for start in range(0, len(question.prompts), _PROMPTS_AT_ONCE):
        prompts = question.prompts[start : start + _PROMPTS_AT_ONCE]
        rows = _rows(model, prompts, Options(max_decode_length=question.greedy_length))
        encoded = t5.encode([row.input_ids for row in rows])
        found = [Answer(row.input_ids, t5.pool(states)) for row, states in zip(rows, encoded, strict=True)]
        if model.architecture.decoder_layers:
            memory = t5.project_memory(encoded)
            _force(t5, memory, rows, prompts, found)
            _decode_greedily(t5, memory, rows, found)
        answers += [
            dataclasses.replace(x, greedy_text=row.text(x.greedy_ids))
            for row, x in zip(rows, found, strict=True)
        ]
    return answers


def _network(model: Seq2SeqModel) -> NumpyTransformer:
    return NumpyTransformer(model.architecture, _StreamedWeights(model))


def _rows(model: Seq2SeqModel, prompts: Sequence[OraclePrompt], options: Options) -> list[SearchInput]:
    asked = [(prompt, options) for prompt in prompts]
    return numpy_search.search_inputs(model.policy, model.vocabulary, model.architecture.vocab_size, asked)


def _searched(
    answers: list[Answer], t5: NumpyTransformer, model: Seq2SeqModel, question: Question
) -> list[Answer]:
    if (options := question.options) is None:
        return answers
    places = worth_searching(answers, question, model)
    kind = numpy_search.BeamSearch if options.beam_size > 1 else numpy_search.Search
    searches = list(map(kind, _rows(model, [question.prompts[place] for place in places], options)))
    count = max(_PROMPTS_AT_ONCE // options.beam_size, 1)
    for start in range(0, len(searches), count):
        numpy_search.run(t5, searches[start : start + count])
    texts = {place: search.text() for place, search in zip(places, searches, strict=True)}
    return [dataclasses.replace(x, searched_text=texts.get(place)) for place, x in enumerate(answers)]


def _force(
    t5: Network,
    memory: Memory,
    rows: list[SearchInput],
    prompts: Sequence[OraclePrompt],
    answers: list[Answer],
) -> None:
    targets = [
        row.tokenizer.encode_whole(x.target, is_target=True, frame=x.direction(row.policy).target)
        for row, x in zip(rows, prompts, strict=True)
    ]
    fed = [[row.special.start, *ids[:-1]] for row, ids in zip(rows, targets, strict=True)]
    for found, ids, states in zip(answers, targets, t5.decode(fed, memory), strict=True):
        log_probs = log_softmax(t5.logits(states))
        found.target_ids.extend(ids)
        found.target_log_probs.extend(log_probs[np.arange(len(ids)), ids].tolist())
        found.target_top_ids.extend(log_probs.argmax(axis=1).tolist())


def _decode_greedily(t5: Network, memory: Memory, rows: list[SearchInput], answers: list[Answer]) -> None:
    for _ in progress.track(range(rows[0].limit), "greedy steps"):
        going = [
            index for index, x in enumerate(answers) if not {*rows[index].special.stops} & {*x.greedy_ids}
        ]
        if not going:
            continue
        their_memory = {name: [parts[index] for index in going] for name, parts in memory.items()}
        states = t5.decode([[rows[i].special.start, *answers[i].greedy_ids] for i in going], their_memory)
        last = log_softmax(t5.logits(np.stack([sequence[-1] for sequence in states])))
        for index, log_probs in zip(going, last, strict=True):
            found = answers[index]
            allowed = rows[index].processed(log_probs, found.greedy_ids)
            second, best = np.partition(allowed, -2)[-2:].tolist()
            token = int(allowed.argmax())
            found.greedy_ids.append(token)
            found.greedy_log_probs.append(float(log_probs[token]))
            found.greedy_margins.append(best - second)
            found.greedy_top_ids.append(int(log_probs.argmax()))
