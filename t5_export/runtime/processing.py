"""The text side of the ONNX model: a call's rows become tasks, and finished tasks become results."""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any

import numpy as np

from .api import limits
from .api.calls import Call, Kind, Output, Result, Row, Text, Token, TopToken
from .api.cancellation import cancellable
from .api.errors import OptionError, RowError
from .api.languages import Direction
from .api.options import Options
from .api.signatures import as_str
from .decoding.tasks import Embedding, Forcing, Hypothesis, Search, SearchParams, Task
from .description import Description
from .text.tokenizer import Tokenizer, Vocabulary
from .text.vocabulary import SpecialTokens

if TYPE_CHECKING:
    from .decoding.rules import RuleBook, Rules

_MOST_RULES = 64  # A short rule can take a good part of a second to compile.
_LOWEST_SCORE = float(np.finfo(np.float32).min)
_CONTEXT_TOKENS = 4  # Enough to tell a word's start, and to hold the bytes of any one character.


class Processor:
    """What all of a model's calls share."""

    def __init__(self, description: Description, vocabulary: Vocabulary) -> None:
        self.policy, self.tokenizer, self.special = (
            description.policy,
            Tokenizer(vocabulary),
            vocabulary.special,
        )
        self._vocabulary, self._vocabulary_size = vocabulary, description.architecture.vocab_size
        self.masks_unknown = vocabulary.masks_unknown
        self.adapter_numbers = {
            x.adapter: n for n, x in enumerate((self.policy.defaults, *self.policy.adapters))
        }
        self._token_rules = rules = description.token_rules
        firsts = {own: name for name, own in reversed(rules.items())}
        # Searches share steps if they share their token rules. Such a group is named after its first adapter.
        self.search_groups = {name: firsts[own] for name, own in rules.items()}
        self._rule_books: dict[tuple[int, ...], RuleBook] = {}

    def special_of(self, options: Options) -> SpecialTokens:
        own = self._token_rules.get(options.adapter)
        return own.special if own else self.special

    def rule_book(self, options: Options) -> "RuleBook":
        from .decoding.rules import RuleBook

        if (special := self.special_of(options)).stops not in self._rule_books:
            vocabulary = dataclasses.replace(self._vocabulary, special=special)
            self._rule_books.setdefault(special.stops, RuleBook(vocabulary, self._vocabulary_size))
        return self._rule_books[special.stops]

    @functools.cached_property
    def _bare_tokenizer(self) -> Tokenizer:
        return Tokenizer(dataclasses.replace(self._vocabulary, opening=(), closing=(), doubles_end=True))

    def input_ids(self, row: Row, direction: Direction) -> tuple[list[int], bool]:
        """With whether they were cut."""
        text = row.text.encode(errors="replace") if isinstance(row.text, str) else row.text
        text, limit = direction.prefix.encode() + text, self.policy.max_input_length
        tokenizer = self._bare_tokenizer if row.is_bare else self.tokenizer
        if row.options.truncate:
            return tokenizer.encode(text, limit, frame=direction.source)
        try:
            return tokenizer.encode_whole(text, limit, frame=direction.source), False
        except OptionError as error:
            raise OptionError(f"{error}{self.policy.advice_on_length(row.options, text)}") from None

    def target_ids(self, text: Text, direction: Direction) -> list[int]:
        return self.tokenizer.encode_whole(text, self.policy.decode_length_limit, True, direction.target)

    def search_params(
        self, options: Options, direction: Direction, is_scored: bool, rules: "Rules | None"
    ) -> SearchParams:
        special = self.special_of(options).in_direction(direction)
        opening = tuple(self.tokenizer.output_start(options.target_prefix, special))
        if options.target_prefix and len(opening) >= options.max_decode_length:
            raise OptionError(limits.PREFIX_TOO_LONG.format(length=len(opening)))
        if options.target_prefix and self.tokenizer.has_unknown(opening, is_target=True):
            lacking = self.tokenizer.unknown_characters(options.target_prefix, is_target=True)
            raise OptionError(f"{limits.PREFIX_UNKNOWN} ({lacking[:20]!r})")
        if rules and opening and not all(map(rules.copy().take, opening)):
            raise OptionError("target_prefix breaks the rules for the output: change one of them")
        # Several samples are put in order by their scores.
        is_scored = is_scored or (options.n_best > 1 and options.beam_size == 1)
        return SearchParams(options, special.start, opening, is_scored, rules)

    def output(self, found: Hypothesis, rules: "Rules | None") -> Output:
        ids, text = found.ids, self.tokenizer.decode(found.ids)
        parts = self._known_parts(ids) if self.tokenizer.has_unknown(ids, is_target=True) else ()
        text = rules.text(ids, text) if rules else text
        return Output(text, _float32(found.score), ids, found.log_probs, known_parts=parts)

    def _known_parts(self, ids: Sequence[int]) -> list[str]:
        """Not cut from the text, where one tokenizer spells an unknown token and another drops it."""
        decode, parts, context = self.tokenizer.decode, [], list[int]()
        places = [place for place, token in enumerate(ids) if token == self.special.unknown]
        for before, after in itertools.pairwise([-1, *places, len(ids)]):
            known = [*context, *ids[before + 1 : after]]
            parts.append(decode(known)[len(decode(context)) :])
            context = known[-_CONTEXT_TOKENS:]
        return parts


class CallState:
    """One call on its way through the model. `results` fill as its tasks finish."""

    def __init__(self, call: Call, processor: Processor) -> None:
        self.call, self.results = call, [Result() for _ in call.rows]
        self.is_over = threading.Event()  # It ends the compiling of a rule.
        self._processor, self._tokenizer, self._policy = processor, processor.tokenizer, processor.policy
        self._rows: dict[Task, int] = {}  # Of the tasks whose results are still due.
        self._directions: dict[tuple[str, str], Direction] = {}
        self._params: dict[int, SearchParams] = {}
        self._rules: dict[tuple[object, ...], Rules | str] = {}  # Or why they are refused.
        self._choices: dict[tuple[object, ...], list[list[int]]] = {}

    def order(self) -> list[int]:
        """The longest rows first: those of like length share steps, and short ones fill the last gaps."""
        rows = self.call.rows
        if rows and self._searches and all(row.options is rows[0].options for row in rows):
            self._rules_of(rows[0].options)  # A fault in these is the call's, and no row's.
        lengths = [-len(row.text) for row in rows]
        return sorted(range(len(rows)), key=lengths.__getitem__)

    def tasks(self, numbers: Iterable[int]) -> list[Task]:
        """Tokenizes those rows."""
        tasks = []
        for number in cancellable(sorted(numbers)):
            if self.is_over.is_set():
                raise CancelledError
            try:
                task = self._task(number)
            except OptionError as error:
                self._fail(number, RowError(str(error)))
                continue
            if task:
                task.adapter = self._processor.adapter_numbers[self.call.rows[number].options.adapter]
                self._rows[task] = number
                tasks.append(task)
        return sorted(tasks, key=lambda task: -len(task.input_ids))

    def finish(self, tasks: Sequence[Task] | None = None) -> None:
        """Makes the results of those tasks, or of all that are left."""
        for task in cancellable(sorted(self._rows, key=self._rows.__getitem__) if tasks is None else tasks):
            number = self._rows.pop(task)
            if task.error:
                self._fail(number, task.error)
            elif isinstance(task, Search):
                self._searched(number, task)
            elif isinstance(task, Forcing):
                self._forced(number, task)
            elif isinstance(task, Embedding):
                self.results[number].vector = task.vector

    def blamed(self, error: Exception) -> Exception:
        """Tells a task's error which row it is about."""
        if isinstance(error, RowError):
            error.row = next((row for task, row in self._rows.items() if task.error is error), error.row)
        return error

    @property
    def _searches(self) -> bool:
        return self.call.kind is Kind.GENERATE and not self._policy.choices

    def _fail(self, number: int, error: Exception) -> None:
        if not self.call.row_errors:
            if isinstance(error, RowError):
                error.row = number
            raise error from None
        self.results[number] = Result(error=str(error))

    def _task(self, number: int) -> Task | None:
        call, row, result = self.call, self.call.rows[number], self.results[number]
        if row.options.adapter:
            self._policy.defaults_of(row.options.adapter)  # The options may be another model's.
        direction = self._direction(row)
        ids, result.truncated = self._processor.input_ids(row, direction)
        result.input_ids, result.input_tokens = ids, len(ids)
        result.unknown_tokens = self._tokenizer.count_unknown(ids)
        if result.unknown_tokens and self._processor.masks_unknown and call.kind is not Kind.TOKENIZE:
            raise OptionError(limits.INPUT_MASKED)
        if call.echoes:
            result.echo = self._tokenizer.decode_source(ids)
        if call.kind is Kind.EMBED:
            return Embedding(ids)
        if self._searches:
            return self._search(number, ids, direction)
        if call.kind in (Kind.GENERATE, Kind.RANK):
            targets = self._choice_ids(self._labels(number), direction)
        else:
            targets = [self._processor.target_ids(text, direction) for text in row.targets]
        if call.kind is Kind.TOKENIZE:
            result.outputs = [Output(self._tokenizer.decode(own), ids=own) for own in targets]
            return None
        return Forcing(ids, self._processor.special_of(row.options).in_direction(direction).start, targets)

    def _direction(self, row: Row) -> Direction:
        languages, key = self._policy.languages, (row.options.source_language, row.options.target_language)
        if key not in self._directions or languages.is_tagged:  # A text may bring a tag of its own.
            writes = self.call.kind is not Kind.EMBED
            self._directions[key] = languages.direction(*key, self._policy.prefix, row.text, writes)
        return self._directions[key]

    def _labels(self, number: int) -> Sequence[Text]:
        return self.call.rows[number].targets if self.call.kind is Kind.RANK else self._policy.choices

    def _choice_ids(self, labels: Sequence[Text], direction: Direction) -> list[list[int]]:
        if (key := (id(labels), direction.target)) not in self._choices:
            if not (0 < len(labels) <= limits.MAX_CHOICES and all(labels)):
                raise OptionError(limits.BAD_CHOICES)
            ids = [self._processor.target_ids(text, direction) for text in labels]
            if self.call.kind is Kind.RANK:  # An export's own were checked when it was made.
                unknown = [self._tokenizer.has_unknown(own, is_target=True) for own in ids]
                limits.check_choices(list(map(as_str, labels)), ids, unknown, self._tokenizer.ends_targets)
            self._choices[key] = ids
        return self._choices[key]

    def _search(self, number: int, ids: list[int], direction: Direction) -> Search:
        call, options = self.call, self.call.rows[number].options
        if (params := self._params.get(id(options))) is None:
            params = self._processor.search_params(
                options, direction, call.log_probs, self._rules_of(options)
            )
            self._params[id(options)] = params
        task = Search(ids, params, self._policy)
        if group := self._processor.search_groups.get(options.adapter):
            task.kind += f":{group}"
        if call.listener:
            task.top_tokens = call.top_tokens
            if task.slots == 1:
                task.on_token = self._reporter(number, params.opening, params.rules, task.top)
        return task

    def _rules_of(self, options: Options) -> "Rules | None":
        if not options.has_rules:
            return None
        stops = self._processor.special_of(options).stops
        if (key := (options.banned_words, options.regex, options.json_schema, stops)) not in self._rules:
            if len(self._rules) == _MOST_RULES:
                raise OptionError(f"a request may have at most {_MOST_RULES} different rules: send several")
            try:
                self._rules[key] = self._processor.rule_book(options).rules(options, self.is_over)
            except OptionError as error:
                self._rules[key] = str(error)
        if isinstance(rules := self._rules[key], str):
            raise OptionError(rules)
        return rules

    def _searched(self, number: int, task: Search) -> None:
        result, params, found = self.results[number], task.params, task.hypotheses
        if rules := params.rules:  # What the length limit cut off within its rule is the last resort.
            whole = [x for x in found if len(x.ids) < task.limit or rules.allows(x.ids)]
            found, result.breaks_rule = whole or found, not whole
        result.outputs = [self._processor.output(x, rules) for x in found[: params.options.n_best]]
        ids, special = found[0].ids if found else [], self._processor.special_of(params.options)
        was_forced = bool(special.forced_last) and len(ids) >= task.limit
        result.finished = task.was_stopped or (bool(ids) and ids[-1] in special.stops and not was_forced)
        result.output_tokens, result.first_token_time = len(ids), task.first_token_time
        if self.call.listener and found and not task.on_token:
            self._reporter(number, params.opening, rules, task.top).replay(result.outputs[0])

    def _forced(self, number: int, task: Forcing) -> None:
        call, result = self.call, self.results[number]
        if call.kind is Kind.SCORE:
            texts = [self._tokenizer.decode(task.targets[0]) if call.echoes else ""]
        else:
            texts = list(map(as_str, self._labels(number)))
        log_probs = [own.tolist() for own in task.log_probs]
        outputs = [
            Output(text, _float32(sum(own)), ids, own, top_ids.tolist())
            for text, ids, own, top_ids in zip(texts, task.targets, log_probs, task.top_ids, strict=True)
        ]
        best = max(outputs, key=lambda output: output.score)
        result.outputs, result.output_tokens = [best], len(best.ids)
        if call.kind is not Kind.SCORE:
            result.choices = outputs
            if call.listener:
                self._reporter(number, best.ids, None, {}).replay(best)

    def _reporter(self, number: int, *about: Any) -> "_TokenReporter":
        assert self.call.listener
        special = self._processor.special_of(self.call.rows[number].options)
        return _TokenReporter(self._processor, special, functools.partial(self.call.listener, number), *about)


class _TokenReporter:
    """Tells a listener one output's tokens, each with the text that it adds."""

    def __init__(
        self,
        processor: Processor,
        special: SpecialTokens,
        tell: Any,
        opening: Sequence[int],
        rules: "Rules | None",
        top: Any,
    ) -> None:
        self._text = (rules.spelling if rules and rules.spells_plainly else processor.tokenizer).stream()
        self._tell, self._top, self._decode = tell, top, processor.tokenizer.decode
        self._ids: list[int] = []
        self._special_ids = {special.pad, special.unknown, *special.stops}
        # Such as a language's token. A lone word start has no text either, but only at the very start.
        self._special_ids.update(token for token in opening[:1] if not self._decode([token, token]))

    def __call__(self, token: int, log_prob: float, is_last: bool) -> bool | None:
        text = self._text.add(token) + (self._text.finish() if is_last else "")
        top = self._top_tokens(token, text) if self._top else ()
        self._ids.append(token)
        return self._tell(Token(token, text, log_prob, token in self._special_ids, is_last, top))

    def replay(self, output: Output) -> None:
        """For an output that was known only at the end."""
        for place, token in enumerate(output.ids):
            if self(
                token, output.log_probs[place] if output.log_probs else 0.0, place + 1 == len(output.ids)
            ):
                return

    def _top_tokens(self, written: int, text: str) -> list[TopToken]:
        context = self._ids[-_CONTEXT_TOKENS:]
        before = len(self._decode(context))
        return [
            TopToken(token, text if token == written else self._decode([*context, token])[before:], log_prob)
            for token, log_prob in self._top[Search.key_of(self._ids)]
        ]


def _float32(score: float) -> float:
    """As every target gives it, and finite."""
    return float(np.float32(max(score, _LOWEST_SCORE)))
