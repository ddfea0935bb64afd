"""What every signature does with a request: check it, keep each row's error to that row, and count tokens."""

import abc
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from ..cancellation import cancellable
from ..decoding.languages import Direction
from ..decoding.option_strings import split_options
from ..decoding.options import MAX_ROWS, NO_SCORE, TOO_MANY_ROWS, OptionError, Options
from ..interface import Arrays
from ..scheduling.tasks import Task
from ..service import Listener, Reply, RowError, Usage
from .prompts import Prompt, Prompter

Own = TypeVar("Own", bound=Task)

_TEXT, _OPTIONS = (str, bytes), (str, bytes, Options, Mapping)


class Arguments(NamedTuple):
    """The arguments of `LoadedExport.answer`."""

    signature: str
    inputs: Mapping[str, Any]
    options: Mapping[str, Any] | None = None
    only: Collection[str] | None = None
    row_errors: bool = False
    counts: bool = True
    listener: Listener | None = None


class Handler(abc.ABC, Generic[Own]):
    uses_decoder: ClassVar[bool] = True

    def __init__(self, arguments: Arguments, prompter: Prompter) -> None:
        self.arguments, self._prompter, self._tokenizer = arguments, prompter, prompter.tokenizer
        self._columns = {name: _column(name, values) for name, values in arguments.inputs.items()}
        self.rows = len(self._columns["inputs"])
        for name, column in self._columns.items():
            if len(column) != self.rows:
                raise OptionError(f"{name} must have one entry for each of inputs")
        self._common = prompter.policy.options(arguments.options or "")
        self._options: dict[object, Options | OptionError] = {"": self._common}
        self._directions: dict[tuple[str, str], Direction] = {}
        self._prompts: dict[int, Prompt] = {}
        self._tasks: list[Own | None] = [None] * self.rows
        self._errors = [""] * self.rows

    def order(self) -> list[int]:
        """Rows of like length then share steps, and the short ones fill the gaps at the end."""
        lengths = [-len(text) for text in self._columns["inputs"]]
        return sorted(range(self.rows), key=lengths.__getitem__)

    def tasks(self, rows: Iterable[int]) -> list[Task]:
        """Tokenizes those rows."""
        tasks: list[Task] = []
        for row in cancellable(sorted(rows)):
            try:
                options = self._options_of(row)
                self._prompts[row] = prompt = self._prompt(self._columns["inputs"][row], options)
                self._tasks[row] = task = self._task(row, prompt, options)
                tasks.append(task)
            except OptionError as error:
                if not self.arguments.row_errors:
                    raise RowError(str(error), row) from None
                self._errors[row] = str(error)
        return sorted(tasks, key=lambda task: -len(task.input_ids))

    def check_size(self) -> None:  # noqa: B027
        """Is called once every row has its task."""

    def digest(self, tasks: Sequence[Any]) -> None:  # noqa: B027
        """May do some of `reply`'s work for tasks that have finished, while others still run."""

    def blame(self, error: Exception) -> Exception:
        """Tells a task's error which row it is about."""
        if isinstance(error, RowError):
            error.row = next((row for row, x in enumerate(self._tasks) if x and x.error is error), error.row)
        return error

    def reply(self) -> Reply:
        for row, task in enumerate(self._tasks):
            if task and task.error:
                if not self.arguments.row_errors:
                    raise self.blame(task.error)
                self._tasks[row], self._errors[row] = None, str(task.error)
        times = [task.first_token_time for task in self._tasks if task and task.first_token_time is not None]
        return Reply(
            self._outputs(),
            tuple(map(self._usage, range(self.rows))) if self.arguments.counts else (),
            min(times, default=None),
            tuple(self._errors) if self.arguments.row_errors else (),
        )

    @abc.abstractmethod
    def _task(self, row: int, prompt: Prompt, options: Options) -> Own: ...

    @abc.abstractmethod
    def _outputs(self) -> Arrays:
        """A row that has no task has failed."""

    def _written(self, task: Own) -> tuple[int, bool]:
        """The tokens of the best output, and whether the length limit ended it."""
        return 0, False

    def _wants(self, *names: str) -> bool:
        return self.arguments.only is None or any(name in self.arguments.only for name in names)

    def _options_of(self, row: int) -> Options:
        if "options" not in self._columns:
            return self._common
        given = self._columns["options"][row]
        key = given if isinstance(given, _TEXT) else id(given)
        if key not in self._options:
            try:
                self._options[key] = self._prompter.policy.options(self._over_common(given))
            except OptionError as error:
                self._options[key] = error
        if isinstance(found := self._options[key], OptionError):
            raise OptionError(str(found))
        return found

    def _over_common(self, given: Any) -> Any:
        given = as_str(given) if isinstance(given, bytes) else given
        if not self.arguments.options or isinstance(given, Options):
            return given
        return {**self.arguments.options, **(split_options(given) if isinstance(given, str) else given)}

    def _prompt(self, text: str | bytes, options: Options) -> Prompt:
        key = options.source_language, options.target_language
        # A text may bring a language tag of its own.
        if key not in self._directions or self._prompter.policy.languages.is_tagged:
            self._directions[key] = self._prompter.direction(options, text, self.uses_decoder)
        return self._prompter.prompt(text, options, self._directions[key])

    def _usage(self, row: int) -> Usage:
        if (task := self._tasks[row]) is None:
            return Usage(0)
        written, hit_limit = self._written(task)
        has_unknown = self._tokenizer.has_unknown(task.input_ids)
        return Usage(len(task.input_ids), written, self._prompts[row].was_cut, has_unknown, hit_limit)

    def _input_ids(self) -> list[list[int]]:
        return [task.input_ids if task else [] for task in self._tasks]

    def _echo(self) -> Arrays:
        if not self._wants("inputs"):
            return {}
        texts = [self._tokenizer.decode_source(ids).encode() for ids in self._input_ids()]
        return {"inputs": np.array(texts, object)}

    def _generated(self, texts: list[list[bytes]], scores: list[list[float]], width: int) -> Arrays:
        """The outputs of `generate`, from each row's best ones."""
        outputs = {"outputs": padded(texts, object, b"", width)}
        if self._wants("scores"):
            outputs["scores"] = padded(list(map(real_scores, scores)), np.float32, NO_SCORE, width)
        if self._wants("input_tokens", "output_tokens", "truncated", "finished"):
            written = [self._written(task) if task else (0, True) for task in self._tasks]
            cuts = [bool(task) and self._prompts[row].was_cut for row, task in enumerate(self._tasks)]
            outputs["input_tokens"] = counts(self._input_ids())
            outputs["output_tokens"] = np.array([count for count, _ in written], np.int32)
            outputs["truncated"] = np.array(cuts, bool)
            outputs["finished"] = np.array([not hit_limit for _, hit_limit in written], bool)
        return outputs

    def _decoded(self, sequences: Sequence[Sequence[int]]) -> np.ndarray:
        return np.array([self._tokenizer.decode(ids).encode() for ids in sequences], object)


def _column(name: str, values: Any) -> list[Any]:
    kinds = _OPTIONS if name == "options" else _TEXT
    if isinstance(values, _OPTIONS) or not all(isinstance(value, kinds) for value in values):
        raise OptionError(f"{name} must be a list of texts")
    if len(values) > MAX_ROWS:
        raise OptionError(TOO_MANY_ROWS)
    return list(values)


def padded(sequences: Sequence[Any], dtype: type, filler: object = 0, width: int = 0) -> np.ndarray:
    width = max(max(map(len, sequences), default=0), width)
    if all(len(sequence) == width for sequence in sequences):
        return np.array(sequences, dtype).reshape(len(sequences), width)
    table: np.ndarray = np.full((len(sequences), width), filler, dtype)
    for row, sequence in zip(table, sequences, strict=True):
        row[: len(sequence)] = sequence
    return table


def real_scores(scores: Iterable[float]) -> list[float]:
    """Finite in float32, and never the mark of an empty slot. Around that, float32 has steps of 64."""
    return [NO_SCORE + 64 if abs(x - NO_SCORE) <= 32 else max(x, -3.4028234663852886e38) for x in scores]


def counts(sequences: Sequence[Sequence[int]]) -> np.ndarray:
    return np.array([len(ids) for ids in sequences], np.int32)


def as_str(text: str | bytes) -> str:
    return text if isinstance(text, str) else text.decode(errors="replace")
