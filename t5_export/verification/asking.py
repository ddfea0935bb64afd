"""Fits the built-in text and the user's own to a model: its limits, its prefix and its languages."""

import dataclasses
from collections.abc import Callable, Sequence

from t5_export.errors import InputError
from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.languages import Direction
from t5_export.runtime.api.options import Policy
from t5_export.runtime.text.tokenizer import Tokenizer, Vocabulary
from t5_export.verification import prompts
from t5_export.verification.oracles.question import Prompt
from t5_export.verification.settings import VerificationSettings

_CHOICES_FOR_THE_ORACLE = 8
_LONGEST_CUT = 1024  # Tokens. An oracle's memory grows with the square of this.
_PAST_ANY_SENTENCE_LIMIT = 512


class Asking:
    def __init__(self, policy: Policy, vocabulary: Vocabulary) -> None:
        self._policy, self._vocabulary, self._tokenizer = policy, vocabulary, Tokenizer(vocabulary)
        self._usual = (policy.defaults.source_language, policy.defaults.target_language)
        self._examples = policy.languages.examples() if policy.languages else []
        try:
            policy.languages.direction(*self._usual, policy.prefix)
        except OptionError:  # Then every request must name its languages.
            self._usual = self._examples[0]

    def prompts(
        self, settings: VerificationSettings, in_other_languages: bool, is_cut_asked: bool = False
    ) -> tuple[Prompt, ...]:
        pairs = [*prompts.PAIRS, *(prompts.MORE_PAIRS if settings.gate else ())]
        if not any(self._vocabulary.frame):  # No library can run a model on no tokens at all.
            pairs = [pair for pair in pairs if pair[0]]
        # The last added tokens are the user's own, where there are any.
        tokens = sorted(self._vocabulary.added_tokens, key=lambda token: token[1])
        # With a pad in a target, M2M-100's forward pass and its generate() disagree on the positions.
        left_out = {self._vocabulary.special.pad, *(x.token for x in self._policy.languages.known)}
        if added := [text for text, token in tokens if token not in left_out and text[:2] != ">>"][-4:]:
            pairs.append((" and ".join(added) + " too", "".join(added)))
        pairs += self._past_the_cut() if is_cut_asked else []
        found = [self._fitted(text, target, self._usual) for text, target in pairs]
        own = [self._own(number, text) for number, text in enumerate(settings.inputs, 1)]
        example = (own or found)[0]
        found += [
            dataclasses.replace(example, target=x) for x in self._policy.choices[:_CHOICES_FOR_THE_ORACLE]
        ]
        # A language's token changes how a row is framed and started. A prefix is only more text.
        examples = self._examples if self._policy.languages.has_tokens else self._examples[-1:]
        others = zip(prompts.IN_OTHER_LANGUAGES, examples if in_other_languages else (), strict=False)
        return (*found, *own, *(self._fitted(*pair, languages) for pair, languages in others))

    def languages_to_send(self, asked: Sequence[Prompt]) -> dict[str, dict[str, str]]:
        """The options that a text needs beyond the export's defaults. No text is asked in two ways."""
        defaults = self._policy.defaults
        usual = self._codes((defaults.source_language, defaults.target_language))
        return {
            prompt.text: {
                "source_language": prompt.source_language,
                "target_language": prompt.target_language,
            }
            for prompt in asked
            if (prompt.source_language, prompt.target_language) != usual
        }

    def too_long(self, prompt: Prompt) -> str | None:
        """A text that the export must refuse, if it is one that does not cut."""
        text = "The house is wonderful. " * (self._policy.max_input_length // 4 + 1)
        is_refused = not self._policy.defaults.truncate and self._refusal(text, prompt, is_target=False)
        return text if is_refused else None

    def _past_the_cut(self) -> list[tuple[str, str]]:
        """A text that the export cuts, or else one that a sentence encoder would have cut."""
        length = self._policy.max_input_length if self._policy.defaults.truncate else _PAST_ANY_SENTENCE_LIMIT
        text, target = prompts.PAIRS[-1]
        repeats = (length + 8) // max(len(self._tokenizer.pieces(text)), 1)
        return [(" ".join([text] * (repeats + 1)), target)] if repeats and length <= _LONGEST_CUT else []

    def _own(self, number: int, text: str) -> Prompt:
        prompt = self._prompt(text, " ".join(text.split()[-12:]), self._usual)
        if not self._policy.defaults.truncate and (refusal := self._refusal(text, prompt, is_target=False)):
            raise InputError(f"input {number} of --verify_inputs cannot be answered.\n{refusal}.")
        return self._fitted(text, prompt.target, self._usual)

    def _fitted(self, text: str, target: str, languages: tuple[str, str]) -> Prompt:
        prompt = self._prompt(text, target, languages)
        if not self._policy.defaults.truncate:
            text = shortened(text, lambda part: self._refusal(part, prompt, is_target=False))
        target = shortened(target, lambda part: self._refusal(part, prompt, is_target=True))
        return dataclasses.replace(prompt, text=text, target=target)

    def _prompt(self, text: str, target: str, languages: tuple[str, str]) -> Prompt:
        try:
            prefix = self._policy.languages.direction(*languages, self._policy.prefix, text).prefix
        except OptionError as error:
            raise InputError(f"verification cannot ask {text[:40]!r}: {error}.") from error
        return Prompt(text, target, prefix, *self._codes(languages))

    def _codes(self, spellings: tuple[str, str]) -> tuple[str, str]:
        languages, (source, target) = self._policy.languages, spellings
        if not languages.has_tokens:
            return spellings
        return (
            source and languages.find(source, "source").code,
            target and languages.find(target, "target").code,
        )

    def _refusal(self, text: str, prompt: Prompt, is_target: bool) -> str:
        policy, direction = self._policy, direction_of(prompt, self._policy)
        try:
            if is_target:
                self._tokenizer.encode_whole(text, policy.decode_length_limit, True, direction.target)
            else:
                self._tokenizer.encode_whole(
                    prompt.prefix + text, policy.max_input_length, frame=direction.source
                )
        except OptionError as error:
            return str(error)
        return ""


def direction_of(prompt: Prompt, policy: Policy) -> Direction:
    return policy.languages.direction(
        prompt.source_language, prompt.target_language, policy.prefix, prompt.text
    )


def shortened(text: str, is_too_long: Callable[[str], object]) -> str:
    while text and is_too_long(text):
        text = text[: len(text) * 7 // 8].rstrip()
    return text
