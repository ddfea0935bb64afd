"""What the model is told for a row: its input's ids, its languages, and how its outputs begin."""

import functools
from typing import TYPE_CHECKING, NamedTuple

from ..decoding.languages import Direction
from ..decoding.options import OptionError, Options
from ..decoding.refusals import PREFIX_TOO_LONG, PREFIX_UNKNOWN, USE_TRANSLATE
from ..decoding.tasks import Recipe
from ..description import Description
from ..interface import Text
from ..text.tokenizer import Tokenizer, Vocabulary

if TYPE_CHECKING:
    from ..decoding.rules import RuleBook, Rules


class Prompt(NamedTuple):
    ids: list[int]
    was_cut: bool
    direction: Direction


class Prompter:
    def __init__(self, description: Description, vocabulary: Vocabulary) -> None:
        self.policy, self.architecture = description.policy, description.architecture
        self.tokenizer, self.special = Tokenizer(vocabulary), vocabulary.special
        self._vocabulary = vocabulary

    @functools.cached_property
    def rule_book(self) -> "RuleBook":
        from ..decoding.rules import RuleBook

        return RuleBook(self._vocabulary, self.architecture.vocab_size)

    def direction(self, options: Options, text: Text, writes: bool) -> Direction:
        policy = self.policy
        return policy.languages.direction(
            options.source_language, options.target_language, policy.prefix, text, writes
        )

    def prompt(self, text: Text, options: Options, direction: Direction) -> Prompt:
        raw = direction.prefix.encode() + (text.encode(errors="replace") if isinstance(text, str) else text)
        limit = self.policy.max_input_length
        if options.truncate:
            return Prompt(*self.tokenizer.encode(raw, limit, frame=direction.source), direction)
        try:
            return Prompt(self.tokenizer.encode_whole(raw, limit, frame=direction.source), False, direction)
        except OptionError as error:
            raise OptionError(f"{error}{USE_TRANSLATE * self.policy.translates(options, raw)}") from None

    def target(self, text: Text, direction: Direction) -> list[int]:
        limit = self.policy.decode_length_limit
        return self.tokenizer.encode_whole(text, limit, is_target=True, frame=direction.target)

    def start(self, direction: Direction) -> int:
        return self.special.start if direction.start is None else direction.start

    def recipe(
        self, options: Options, direction: Direction, is_scored: bool, rules: "Rules | None"
    ) -> Recipe:
        special = direction.special(self.special)
        opening = tuple(self.tokenizer.output_start(options.target_prefix, special))
        if options.target_prefix and len(opening) >= options.max_decode_length:
            raise OptionError(PREFIX_TOO_LONG.format(length=len(opening)))
        if options.target_prefix and self.tokenizer.has_unknown(opening, is_target=True):
            lacking = self.tokenizer.unknown_characters(options.target_prefix, is_target=True)
            raise OptionError(f"{PREFIX_UNKNOWN} ({lacking[:20]!r})")
        if rules and opening and not all(map(rules.copy().take, opening)):
            raise OptionError("target_prefix breaks the rules for the output: change one of them")
        # Several samples are put in order by their scores.
        return Recipe(options, special.start, opening, is_scored or options.n_best > 1, rules)
