"""Holds the text that an export writes to what the same export chooses when it is forced through it.

`score` is compared with the oracle, and the searches are other code. Where their text cannot be compared
with the oracle's, because it is quantized or sampled, this ties them to `score`.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from t5_export.runtime.api.options import ONNX_ONLY, Options, Policy
from t5_export.runtime.text.special_tokens import SpecialTokens
from t5_export.runtime.text.tokenizer import Tokenizer, Vocabulary
from t5_export.verification import comparison
from t5_export.verification.artifact import Artifact, Outputs, best_texts
from t5_export.verification.asking import direction_of, shortened
from t5_export.verification.oracles.question import Answer, Prompt, visible
from t5_export.verification.report import Check

# Writing and forcing round their activations differently, so they may order close tokens differently.
_NEAR_TIE = 0.3  # In log-probability.
# Not all rows: some ties cannot be measured.
_ROWS_REQUIRED = 0.8
# A search's text and the greedy one are both tokenized again, which can change their scores either way.
_SEARCHED_ROWS_REQUIRED = 0.5
_SEARCH_SLACK = 1.5
_MOST_SPECIAL_TOKENS = 2
# A sample is implausible if it is this much less likely, a token, than the least likely of a few others.
_RIVAL_SAMPLES, _SAMPLE_SLACK, _SAMPLED_ROWS = 4, 1.0, 8


class OwnChoices:
    def __init__(
        self, artifact: Artifact, policy: Policy, vocabulary: Vocabulary, prompts: Sequence[Prompt]
    ) -> None:
        self._artifact, self._inputs, self._policy = artifact, [prompt.text for prompt in prompts], policy
        self._specials = [vocabulary.special.in_direction(direction_of(prompt, policy)) for prompt in prompts]
        self._tokenizer = Tokenizer(vocabulary)
        # Its rows differ in which tokens are forced first, and not in how many are.
        self._forced_steps = len(
            self._tokenizer.output_start(policy.defaults.target_prefix, self._specials[0])
        )

    def of_greedy(self, name: str, texts: Sequence[str], options: Options) -> Check:
        """`texts` answer the inputs, or the first few of them."""
        inputs = self._inputs[: len(texts)]
        forced = self._artifact.score(inputs, texts := self.scorable(texts))
        steps = {
            row: self._first_departure(row, text, forced[row], options) for row, text in enumerate(texts)
        }
        departures = {row: step for row, step in steps.items() if step is not None}
        # `score` names the likeliest token but not its probability, so it is forced through that too.
        preferred = {
            row: [*forced[row]["target_ids"][:step], forced[row]["top_ids"][step]]
            for row, step in departures.items()
        }
        probes = self._artifact.score(
            [inputs[row] for row in preferred], self.scorable(map(self._tokenizer.decode, preferred.values()))
        )
        follows = [True] * len(texts)
        for (row, step), probe in zip(departures.items(), probes, strict=True):
            follows[row] = (
                probe["target_ids"][: step + 1] == preferred[row]
                and probe["token_log_probs"][step] - forced[row]["token_log_probs"][step] <= _NEAR_TIE
            )
        return _most(name, texts, follows, _ROWS_REQUIRED, "follow the export's own likeliest tokens")

    def of_default(self, answers: Callable[[], Sequence[Answer]]) -> list[Check]:
        """serving_default, under whichever kind of decoding the export has by default."""
        defaults, name = self._policy.defaults, "serving_default text"
        # A row that comes alone may take another path through the graph.
        alone = [self._artifact.serve([text])[0]["outputs"] for text in self._inputs[:2]]
        served = [row["outputs"] for row in self._artifact.serve(self._inputs)]
        options = as_greedy(defaults)
        if defaults.temperature:
            greedy = best_texts(self._artifact.generate(self._inputs, top_k=1, n_best=1))
            checks = [self._of_samples(name, served + alone, greedy)]
            if _can_follow(options):
                checks.insert(0, self.of_greedy("sampling from the top token", greedy, options))
        elif defaults.beam_size > 1:
            unsearched = self._artifact.generate(self._inputs, beam_size=1, n_best=1)
            greedy, checks = best_texts(unsearched), self._of_beams(name, served, alone, unsearched)
        else:
            greedy, checks = served, []
            if _can_follow(options):
                in_a_batch = self.of_greedy(name, served, defaults)
                checks = [_with_lone_rows(in_a_batch, self._differ_without_cause(alone, served))]
        if overrules_freely(self._policy):
            expected = answers()
            opening = of_openings(greedy, expected)
            are_lone_wrong = greedy is served and not any(
                text == other or _opens_as(text, answer)
                for text, other, answer in zip(alone, served, expected, strict=False)
            )
            checks.append(_with_lone_rows(opening, are_lone_wrong))
        return checks + comparison.of_rules(served + alone, defaults, self._tokenizer)

    def _of_beams(
        self, name: str, served: list[str], alone: list[str], unsearched: list[Outputs]
    ) -> list[Check]:
        count = min(self._policy.defaults.beam_size, self._policy.n_best_limit)
        searched = self._artifact.generate(self._inputs, n_best=count)
        near_best = [comparison.tied_for_best(row, _NEAR_TIE) for row in searched]
        same = [text in texts for text, texts in zip(served, near_best, strict=True)]
        are_lone_wrong = not any(text in texts for text, texts in zip(alone, near_best, strict=False))
        return [
            _with_lone_rows(_most(name, served, same, _ROWS_REQUIRED, "are generate's"), are_lone_wrong),
            self._of_search(searched, unsearched),
        ]

    def scorable(self, texts: Iterable[str]) -> list[str]:
        """An output that ran into the limit is too long a target, with its special tokens."""
        room = self._policy.decode_length_limit - _MOST_SPECIAL_TOKENS
        return [shortened(x, lambda part: len(self._tokenizer.pieces(part, True)) > room) for x in texts]

    def _differ_without_cause(self, alone: list[str], served: list[str]) -> bool:
        """Whether every row that came alone has other text than in the batch, and no near tie to blame."""
        if any(text == other for text, other in zip(alone, served, strict=False)):
            return False
        return not self.of_greedy("", alone, self._policy.defaults).passed

    def _of_samples(self, name: str, served: list[str], likeliest: list[str]) -> Check:
        """Any one sample is possible, but not silence or nonsense in most rows."""
        if self._policy.defaults.seed >= 0:
            expected = best_texts(self._artifact.generate(self._inputs))
            same = [text == other for text, other in zip(served, expected, strict=False)]
            check = _most(name, served, same, _SEARCHED_ROWS_REQUIRED, "are generate's")
        else:
            plausible = self._are_plausible(served)
            check = _most(
                name, served, plausible, _SEARCHED_ROWS_REQUIRED, "are about as likely as generate's"
            )
        return of_silence(name, served, likeliest) if check.passed and not any(served) else check

    def _are_plausible(self, served: list[str]) -> list[bool]:
        inputs = self._inputs[:_SAMPLED_ROWS]

        def likelihoods(texts: Sequence[str]) -> list[float]:
            forced = self._artifact.score(inputs, self.scorable(texts[: len(inputs)]))
            free = [row["token_log_probs"][self._forced_steps :] for row in forced]
            return [sum(log_probs) / max(len(log_probs), 1) for log_probs in free]

        rivals = [
            likelihoods(best_texts(self._artifact.generate(inputs, seed=seed, n_best=1)))
            for seed in range(_RIVAL_SAMPLES)
        ]
        return [
            own >= min(others) - _SAMPLE_SLACK
            for own, *others in zip(likelihoods(served), *rivals, strict=True)
        ]

    def _of_search(self, searched: list[Outputs], unsearched: list[Outputs]) -> Check:
        """A beam search nearly always finds a text that scores as well as the greedy one."""
        texts = best_texts(searched)
        forced = self._artifact.score(self._inputs, self.scorable(texts))
        rivals = self._artifact.score(self._inputs, self.scorable(best_texts(unsearched)))
        # Texts that never even begin with the likeliest token get no benefit of the doubt.
        slack = _SEARCH_SLACK if any(map(self._begins_with_its_likeliest, texts, forced)) else 1
        is_as_good = [
            self._search_score(own, row) >= slack * self._search_score(rival, other) - _NEAR_TIE
            for own, row, rival, other in zip(forced, searched, rivals, unsearched, strict=True)
        ]
        return _most(
            "beam search", texts, is_as_good, _SEARCHED_ROWS_REQUIRED, "score about as well as greedy"
        )

    def _begins_with_its_likeliest(self, text: str, forced: Outputs) -> bool:
        step = self._forced_steps
        start = self._tokenizer.decode(forced["top_ids"][step : step + 1]).strip()
        return bool(start) and text.strip().startswith(start)

    def _search_score(self, forced: Outputs, generated: Outputs) -> float:
        defaults, log_probs = self._policy.defaults, forced["token_log_probs"]
        if generated["output_tokens"] >= defaults.max_decode_length or not generated.get("finished", True):
            log_probs = log_probs[:-1]  # `score` added an end token that the model did not choose.
        log_probs = log_probs[self._forced_steps :]
        length = max(len(log_probs), 1)
        base = (5 + length) / 6 if self._policy.beam_scoring == "mesh" else length
        return sum(log_probs) / base**defaults.length_penalty

    def _first_departure(self, row: int, text: str, forced: Outputs, options: Options) -> int | None:
        """The first step at which `text` cannot have taken the likeliest token, if there is one.

        The text is tokenized again, and its ids are the written ones only while they are the likeliest.
        """
        ids, special = forced["target_ids"], self._specials[row]
        start = self._tokenizer.output_start(options.target_prefix, special)
        free_steps = options.max_decode_length - (1 if special.forced_last else 0)

        def goes_on_with(token: int, step: int) -> bool:
            if token in special.stops:
                return comparison.says_only(text, ids[:step], self._tokenizer)
            return comparison.begins_with(text, [*ids[:step], token], self._tokenizer)

        for step in range(min(len(ids), free_steps, self._policy.decode_length_limit * 3 // 4)):
            is_forced = step < len(start)
            likeliest = start[step] if is_forced else forced["top_ids"][step]
            if ids[step] == likeliest:
                continue
            biases = {} if is_forced else self._biases((special.start, *ids[:step]))
            is_held_back = not is_forced and (
                biases.get(likeliest, 0) < 0
                or self._is_held_back(likeliest, ids[:step], forced["input_ids"], special, options)
            )
            possible = [likeliest, *(token for token, bias in biases.items() if bias > 0)]
            return None if is_held_back or any(goes_on_with(token, step) for token in possible) else step
        return None

    def _biases(self, history: tuple[int, ...]) -> dict[int, float]:
        biases: dict[int, float] = {}
        for ids, bias in self._policy.sequence_bias:
            if len(ids) <= len(history) and history[len(history) + 1 - len(ids) :] == ids[:-1]:
                biases[ids[-1]] = biases.get(ids[-1], 0) + bias
        return biases

    def _is_held_back(
        self, token: int, written: list[int], read: list[int], special: SpecialTokens, options: Options
    ) -> bool:
        """Whether a rule may have put another token before the likeliest."""
        history = (special.start, *written)
        extended = (*history, token)

        def repeats(ids: Sequence[int], size: int) -> bool:
            return size > 0 and any(tuple(ids[i : i + size]) == extended[-size:] for i in range(len(ids)))

        return (
            (token in special.stops and len(written) < options.min_decode_length)
            or (token in special.banned_first and len(written) <= 1)
            or any(extended[-len(sequence) :] == sequence for sequence in special.banned)
            or (options.ban_unknown and token == special.unknown)
            or any(
                visible(word) in visible(self._tokenizer.decode(extended)) for word in options.banned_words
            )
            or repeats(history, options.no_repeat_ngram_size)
            or repeats(read, options.encoder_no_repeat_ngram_size)
            or (options.repetition_penalty > 1 and token in history)
        )


def as_greedy(options: Options) -> Options:
    return dataclasses.replace(options, beam_size=1, n_best=1, temperature=0)


def overrules_freely(policy: Policy) -> bool:
    """Whether the defaults may overrule the first token, so that `score` could vouch for none of a text."""
    options, names = (
        policy.defaults,
        ("target_prefix", "ban_unknown", "encoder_no_repeat_ngram_size", *ONNX_ONLY),
    )
    return options.repetition_penalty < 1 or any(
        (policy.sequence_bias, *(getattr(options, x) for x in names))
    )


def _can_follow(options: Options) -> bool:
    """These may overrule any token in favour of any other, so that check would pass whatever was written."""
    return not (options.regex or options.json_schema or options.repetition_penalty < 1)


def of_openings(texts: Sequence[str], answers: Sequence[Answer]) -> Check:
    agree = [_opens_as(text, answer) for text, answer in zip(texts, answers, strict=True)]
    return _most("first tokens", texts, agree, _SEARCHED_ROWS_REQUIRED, "are those of a search in NumPy")


def _opens_as(text: str, answer: Answer) -> bool:
    shown = visible(text)
    return any(shown == start if ends else shown.startswith(start) for start, ends in answer.openings)


def of_silence(name: str, samples: Sequence[str], likeliest: Sequence[str]) -> Check:
    """Fails if no sample has text, and most of the greedy texts do."""
    is_talkative = sum(map(bool, likeliest)) >= _ROWS_REQUIRED * len(likeliest)
    detail = f"{sum(map(bool, samples))} of {len(samples)} samples have text"
    return Check(name, any(samples) or not is_talkative, detail)


def _most(name: str, texts: Sequence[str], are_sound: list[bool], share: float, claim: str) -> Check:
    detail = f"{sum(are_sound)} of {len(are_sound)} {claim}, of {share:.0%} required"
    if sum(are_sound) >= share * len(are_sound):
        return Check(name, bool(are_sound), detail)
    first = are_sound.index(False)
    return Check(name, False, detail, f"input {first + 1} gives {texts[first]!r:.120}")


def _with_lone_rows(check: Check, are_wrong: bool) -> Check:
    if check.passed and are_wrong:
        return Check(check.name, False, "a row that is sent alone gets other text than in a batch")
    return check
