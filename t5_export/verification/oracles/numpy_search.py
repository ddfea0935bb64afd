"""Greedy decoding and beam search over the NumPy pass, with none of the runtime's search.

The tokenizer is the export's, and so is the compiler that says which tokens a rule on the wording allows.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from t5_export.errors import InputError
from t5_export.reference.transformer import NumpyTransformer, Past, log_softmax
from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.options import Options, Policy
from t5_export.runtime.decoding.rules import RuleBook, Rules
from t5_export.runtime.text.tokenizer import Tokenizer, Vocabulary
from t5_export.runtime.text.vocabulary import SpecialTokens
from t5_export.verification.oracles.question import OraclePrompt


@dataclasses.dataclass(frozen=True)
class SearchInput:
    """One input, and all that decides its output."""

    input_ids: list[int]
    special: SpecialTokens
    options: Options
    policy: Policy
    tokenizer: Tokenizer
    rules: Rules | None = None  # At the start of an output.

    @functools.cached_property
    def start(self) -> list[int]:
        return self.tokenizer.output_start(self.options.target_prefix, self.special)

    @property
    def limit(self) -> int:
        options, policy = self.options, self.policy
        if options.beam_size == 1 or policy.beam_scoring != "mesh":
            return options.max_decode_length
        by_input = int(len(self.input_ids) * policy.decode_length_multiplier + policy.decode_length_constant)
        return min(
            options.max_decode_length, max(by_input, options.min_decode_length + 1, len(self.start) + 1)
        )

    @property
    def beam_candidates(self) -> int:
        """So many that a full set of beams goes on even if every beam could end."""
        return self.options.beam_size * (1 + len(set(self.special.stops)))

    def length_penalty(self, length: int) -> float:
        base = (5 + length) / 6 if self.policy.beam_scoring == "mesh" else length
        return base**self.options.length_penalty

    def text(self, ids: list[int]) -> str:
        usual = self.tokenizer.decode(ids)
        return self.rules.text(ids, usual) if self.rules else usual

    def processed(self, scores: np.ndarray, written: list[int], rules: Rules | None = None) -> np.ndarray:
        """The next token's scores after transformers' logits processors, in their order."""
        special, options, history = self.special, self.options, [self.special.start, *written]
        forced = self.start[len(written) : len(written) + 1]
        if len(written) == self.limit - 1 and special.forced_last:
            forced = list(special.forced_last)
        if forced:
            scores = np.full_like(scores, -np.inf)
            scores[forced] = 0
            return scores
        scores = scores.copy()
        for ids, bias in self.policy.sequence_bias:
            if _goes_on_with(history, ids):
                scores[ids[-1]] += bias
        seen, penalty = sorted(set(history)), options.repetition_penalty
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        scores[[token for token in self._banned(history) if token < len(scores)]] = -np.inf
        if rules:
            try:
                bits = np.unpackbits(rules.mask().view(np.uint8), count=len(scores), bitorder="little")
            except OptionError:  # A dead end.
                bits = np.zeros(len(scores), np.uint8)
            scores[bits == 0] = -np.inf
        return scores

    def _banned(self, history: list[int]) -> Iterator[int]:
        special, options, length = self.special, self.options, len(history) - 1
        yield from (ids[-1] for ids in special.banned if _goes_on_with(history, ids))
        yield from _repeating(history, history, options.no_repeat_ngram_size)
        yield from _repeating(history, self.input_ids, options.encoder_no_repeat_ngram_size)
        if length < options.min_decode_length:
            yield from special.stops
        if length == (0 if special.forced_first is None else 1):
            yield from special.banned_first
        if options.ban_unknown and special.unknown not in special.stops:
            yield special.unknown


def search_inputs(
    policy: Policy, vocabulary: Vocabulary, size: int, asked: Sequence[tuple[OraclePrompt, Options]]
) -> list[SearchInput]:
    """`size` is the model's count of tokens."""
    tokenizer, inputs = Tokenizer(vocabulary), []
    try:
        rules = {x: RuleBook(vocabulary, size).rules(x) for x in {own for _, own in asked} if x.has_rules}
    except OptionError as error:
        raise InputError(f"{error}.") from error
    for prompt, options in asked:
        way = prompt.direction(policy)
        ids, _ = tokenizer.encode(prompt.prefixed, policy.max_input_length, frame=way.source)
        special = vocabulary.special.in_direction(way)
        inputs.append(SearchInput(ids, special, options, policy, tokenizer, rules.get(options)))
    return inputs


def _goes_on_with(history: list[int], ids: Sequence[int]) -> bool:
    # transformers skips a sequence that is longer than the history, even by its last token alone.
    return len(ids) <= len(history) and history[len(history) + 1 - len(ids) :] == list(ids[:-1])


def _repeating(history: list[int], text: list[int], size: int) -> list[int]:
    """The tokens that would complete an n-gram of `text`."""
    if not 0 < size <= len(history) + 1:
        return []
    latest = history[len(history) + 1 - size :]
    return [text[end] for end in range(size - 1, len(text)) if text[end + 1 - size : end] == latest]


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    ids: list[int]
    score: float
    past: Past
    rules: Rules | None

    def then(self, token: int, score: float = 0.0) -> "Hypothesis":
        if rules := self.rules and self.rules.copy():
            rules.take(token)
        return Hypothesis([*self.ids, token], score, dict(self.past), rules)


class Search:
    """Greedy. It is over when no hypothesis is live."""

    def __init__(self, row: SearchInput) -> None:
        self.row, self.live = row, [Hypothesis([], 0.0, {}, row.rules)]
        self.finished: list[tuple[float, list[int]]] = []  # Best first.

    def advance(self, logits: np.ndarray) -> None:
        (only,) = self.live
        token = int(self.row.processed(logits[0], only.ids, only.rules).argmax())
        if self._ends([*only.ids, token]):
            self.live, self.finished = [], [(0.0, [*only.ids, token])]
        else:
            self.live = [only.then(token)]

    def text(self) -> str:
        """An output that the limit cut off in the middle of its rule is the last resort."""
        row, found = self.row, [ids for _, ids in self.finished]
        whole = [ids for ids in found if len(ids) < row.limit or not row.rules or row.rules.allows(ids)]
        return row.text((whole or found or [[]])[0])

    def _ends(self, ids: list[int]) -> bool:
        return ids[-1] in self.row.special.stops or len(ids) >= self.row.limit


class BeamSearch(Search):
    """As transformers does it, or as Mesh-TF does."""

    def advance(self, logits: np.ndarray) -> None:
        row, beams, length = self.row, self.row.options.beam_size, len(self.live[0].ids) + 1
        is_mesh, candidates = row.policy.beam_scoring == "mesh", self._candidates(logits)
        going = [found for found in candidates if found[2] not in row.special.stops][:beams]
        if is_mesh:  # An unfinished output counts only where there is no other.
            ending = [found for found in candidates if found[2] in row.special.stops]
            ending = going if length == row.limit and not (ending or self.finished) else ending
        else:
            ending = [found for found in candidates[:beams] if self._ends([*found[1].ids, found[2]])]
        self.finished += [
            (total / self.row.length_penalty(length), [*own.ids, token]) for total, own, token in ending
        ]
        self.finished = sorted(self.finished, key=lambda found: -found[0])[:beams]
        is_over = length == row.limit or not going or self._cannot_improve(going[0][0], length)
        self.live = [] if is_over else [own.then(token, total) for total, own, token in going]

    def _candidates(self, logits: np.ndarray) -> list[tuple[float, Hypothesis, int]]:
        """Best first."""
        row, count, found = self.row, self.row.beam_candidates, []
        offered = 2 if row.policy.beam_scoring == "mesh" else count  # Mesh-TF's num_prefilter.
        for hypothesis, own in zip(self.live, log_softmax(logits), strict=True):
            scores = row.processed(own, hypothesis.ids, hypothesis.rules)
            if row.special.renormalizes and np.isfinite(scores.max()):
                scores = log_softmax(scores)
            best = np.argsort(-scores, kind="stable")[:offered].tolist()
            found += [
                (hypothesis.score + float(scores[x]), hypothesis, x) for x in best if scores[x] > -np.inf
            ]
        return sorted(found, key=lambda candidate: -candidate[0])[:count]

    def _cannot_improve(self, best: float, length: int) -> bool:
        options, limit = self.row.options, self.row.limit
        if self.row.policy.beam_scoring == "mesh":
            enough = self.finished[options.n_best - 1 :]
            return bool(enough) and enough[0][0] > best / self.row.length_penalty(limit)
        if len(self.finished) < options.beam_size:
            return False
        reach = limit if options.early_stopping == 2 and options.length_penalty > 0 else length
        return options.early_stopping == 1 or self.finished[-1][0] >= best / self.row.length_penalty(reach)


def run(network: NumpyTransformer, searches: Sequence[Search]) -> None:
    """All step together, so that each weight is read once a step."""
    memory = network.project_memory(network.encode([search.row.input_ids for search in searches]))
    while live := [(place, own) for place, search in enumerate(searches) for own in search.live]:
        states = network.decode_last(
            [[searches[place].row.special.start, *own.ids] for place, own in live],
            {name: [parts[place] for place, _ in live] for name, parts in memory.items()},
            [own.past for _, own in live],
        )
        ends = np.cumsum([len(search.live) for search in searches])[:-1]
        for search, logits in zip(searches, np.split(network.logits(states), ends), strict=True):
            if search.live:
                search.advance(logits)
