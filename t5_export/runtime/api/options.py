"""The table of options, what an export fixes, and the one rule by which a choice meets the defaults."""

import dataclasses
import enum
import functools
import json
import operator
import re
import types
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .chat import ChatTemplate
from .errors import OptionError, UnknownAdapter
from .languages import Languages
from .limits import MAX_BANNED_WORDS, MAX_SEED, USE_SUMMARIZE, USE_TRANSLATE
from .option_strings import split_options
from .typed_json import from_json


class OptionRole(enum.Enum):
    READING = enum.auto()  # How an input is read. Scoring, ranking and embedding take these too.
    SEARCH = enum.auto()  # Chooses among greedy decoding, sampling and beams.
    CUT = enum.auto()  # Narrows the tokens that are sampled from. Setting one asks for sampling.
    EDIT = enum.auto()  # Edits the scores at some step.
    OTHER = enum.auto()


# What may run an export: the ONNX runtime, a native SavedModel, or one of Mesh-TF's own graph.
_ONNX, _NOT_MESH, _ALL = ("onnx",), ("onnx", "native"), ("onnx", "native", "estimator")


class Option(NamedTuple):
    """A row of the table."""

    default: Any
    role: OptionRole
    low: float
    high: float | str  # Of a number, or of a text's length. A string names a limit of the `Policy`.
    help: str
    alias: str = ""  # transformers' name, which works wherever ours does.
    engines: tuple[str, ...] = _NOT_MESH

    @property
    def is_text(self) -> bool:
        return isinstance(self.default, str | tuple)

    @property
    def is_whole(self) -> bool:
        return isinstance(self.default, int)

    @property
    def is_flag(self) -> bool:
        return isinstance(self.default, bool)


def _option(default: Any, *columns: Any, **more: Any) -> Any:
    return dataclasses.field(default=default, metadata={"option": Option(default, *columns, **more)})


READING, SEARCH, CUT, EDIT, OTHER = OptionRole


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """What each row may set. `Decoding`, the flags, the routes, Triton and the graph all read this table."""

    # fmt: off
    beam_size: int = _option(
        1, SEARCH, 1, "beam_size_limit", "Above 1, search with that many beams.", "num_beams", _ALL)
    n_best: int = _option(
        1, SEARCH, 1, "n_best_limit", "How many beams or samples to return.", "num_return_sequences")
    temperature: float = _option(
        0.0, SEARCH, 0, 100, "Above 0, sample.", engines=_ALL)
    top_k: int = _option(
        0, CUT, 0, 1_000_000, "Sample from that many of the likeliest tokens.", engines=_ALL)
    top_p: float = _option(
        1.0, CUT, 0, 1, "Sample from the likeliest tokens that hold this probability.")
    min_p: float = _option(
        0.0, CUT, 0, 1, "Sample from the tokens that have at least this share of the best one's probability.")
    typical_p: float = _option(
        1.0, CUT, 1e-6, 1, "Sample from the most typical tokens that hold this probability.")
    seed: int = _option(
        -1, OTHER, -1, MAX_SEED, "Makes a sample repeatable. -1 draws a new one for each row.")
    min_decode_length: int = _option(
        0, EDIT, 0, "decode_length_limit", "The fewest tokens before the end token.", "min_new_tokens")
    max_decode_length: int = _option(
        1024, OTHER, 1, "decode_length_limit", "The most tokens of an output.", "max_new_tokens", _ALL)
    repetition_penalty: float = _option(
        1.0, EDIT, 0.01, 100, "Above 1, discourage the tokens of the output so far.")
    no_repeat_ngram_size: int = _option(
        0, EDIT, 0, 32, "Never write that many tokens in a row twice.")
    encoder_no_repeat_ngram_size: int = _option(
        0, EDIT, 0, 32, "Never copy that many tokens in a row from the input.")
    length_penalty: float = _option(
        1.0, OTHER, -10, 10, "How much a beam search favours long outputs.", engines=_ALL)
    early_stopping: int = _option(
        0, OTHER, 0, 2, "When a beam search ends: false, true or never, as in transformers.", engines=_ALL)
    truncate: bool = _option(
        False, READING, 0, 1, "Cut an input that is too long, and do not refuse it.", engines=_ALL)
    source_language: str = _option(
        "", READING, 0, 64, "The input's language, such as en.", engines=_ALL)
    target_language: str = _option(
        "", READING, 0, 64, "The language to translate into, such as de.", engines=_ALL)
    adapter: str = _option(
        "", READING, 0, 64, "Which of the export's adapters answers, in place of its base.", engines=_ONNX)
    target_prefix: str = _option(
        "", EDIT, 0, 4096, "Text that the output starts with.")
    ban_unknown: bool = _option(
        False, EDIT, 0, 1, "Never write the unknown token.")
    banned_words: tuple[str, ...] = _option(
        (), EDIT, 0, 2**16, "Texts that the output must not hold.", engines=_ONNX)
    regex: str = _option(
        "", EDIT, 0, 2**16, "A regular expression that the whole output matches.", engines=_ONNX)
    json_schema: str = _option(
        "", EDIT, 0, 2**16, "A JSON schema under which the output is valid.", engines=_ONNX)
    # fmt: on

    def changed(self, defaults: "Options | None" = None) -> dict[str, Any]:
        """Those that differ from the defaults and have an effect, which a cut has only in sampling."""
        idle, usual = () if self.temperature else (*CUTS, "seed"), defaults or Options
        return {
            name: value
            for name, value in vars(self).items()
            if value != getattr(usual, name) and name not in idle
        }

    @property
    def is_constrained(self) -> bool:
        """Whether the options edit the scores at some step."""
        return any(TABLE[name].role is EDIT for name in self.changed())

    @property
    def is_plain_greedy(self) -> bool:
        """Whether the options always take the likeliest token."""
        return self.beam_size == 1 and not self.temperature and not self.is_constrained

    @property
    def has_rules(self) -> bool:
        return bool(self.banned_words or self.regex or self.json_schema)


TABLE: dict[str, Option] = {field.name: field.metadata["option"] for field in dataclasses.fields(Options)}
# A request may also say do_sample, which `fold` turns into a temperature.
REQUEST_TABLE = TABLE | {"do_sample": Option(False, SEARCH, 0, 1, "Whether to sample, as in transformers.")}
ALIASES = {option.alias: name for name, option in TABLE.items() if option.alias}
CUTS = tuple(name for name, option in TABLE.items() if option.role is CUT)
READING_OPTIONS = tuple(name for name, option in TABLE.items() if option.role is READING)
ONNX_ONLY = tuple(name for name, option in TABLE.items() if option.engines == _ONNX)
# The other options cannot change which of an export's choices is the likeliest.
NOT_WITH_CHOICES = tuple(name for name, option in TABLE.items() if option.role in (SEARCH, EDIT))

NUMBER_PATTERN = r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?"
OPTION_WORDS = {"false": 0, "true": 1, "never": 2}
_LEAST_TOP_P = 1e-6  # What a top_p of 0 becomes: it keeps only the likeliest token.

NEEDS_ONNX = "{name} works only on ONNX and Triton exports: leave it out, or export with --target=onnx"
TWO_NAMES = "{alias} is another name for {name}: give only one of them"
UNKNOWN_OPTION = "unknown option {name}: the options are " + ", ".join(TABLE)
HAS_CHOICES = "this export answers with one of its choices, so {name} has no meaning: leave it out"

# Each takes options whose fields are numbers or tensors, so that the graph applies the same rules.
CONFLICTS: tuple[tuple[str, Any], ...] = (
    (
        "temperature samples and beam_size searches: set temperature=0 or beam_size=1",
        lambda o: (o.temperature > 0) & (o.beam_size > 1),
    ),
    (
        "n_best must not exceed beam_size, unless a temperature asks for that many samples",
        lambda o: (o.temperature <= 0) & (o.n_best > o.beam_size),
    ),
    (
        "min_decode_length must not exceed max_decode_length",
        lambda o: o.min_decode_length > o.max_decode_length,
    ),
)


def _choose(test: Any, yes: Any, no: Any) -> Any:
    return yes if test else no


def fold(
    values: Mapping[str, Any], is_chosen: Mapping[str, Any], where: Callable[[Any, Any, Any], Any] = _choose
) -> dict[str, Any]:
    """The options that follow from others, where what was inherited gives way to what was chosen.

    It is the only rule of precedence: gin over the checkpoint, a flag over gin, and a request over the
    export. `values` has the chosen over the inherited. In the graph they are tensors, under `tf.where`.
    """
    o, has = types.SimpleNamespace(**values), types.SimpleNamespace(**is_chosen)
    cuts = (is_chosen[name] & (abs(values[name] - TABLE[name].default) > 0) for name in CUTS)
    samples = functools.reduce(operator.or_, cuts, has.do_sample & (o.do_sample > 0))
    searches, off = has.beam_size & (o.beam_size > 1), o.temperature * 0
    implied = where(
        samples, where(o.temperature > 0, o.temperature, off + 1), where(searches, off, o.temperature)
    )
    temperature = where(
        has.do_sample & (o.do_sample < 1), off, where(has.temperature, o.temperature, implied)
    )
    beams = where(has.beam_size | (temperature <= 0), o.beam_size, o.beam_size * 0 + 1)
    shortest, longest = o.min_decode_length, o.max_decode_length
    return {
        "temperature": temperature,
        "beam_size": beams,
        "n_best": where(has.n_best | (temperature > 0) | (o.n_best < beams), o.n_best, beams),
        "top_p": where(o.top_p < _LEAST_TOP_P, off + _LEAST_TOP_P, o.top_p),
        "min_decode_length": where(has.min_decode_length | (shortest < longest), shortest, longest),
    }


def overlaid(inherited: Options, chosen: Mapping[str, Any]) -> Options:
    """`fold`, of values that have their right types."""
    values = {**vars(inherited), "do_sample": False, **chosen}
    values |= fold(values, {name: name in chosen for name in values})
    del values["do_sample"]
    return Options(**values)


@dataclasses.dataclass(frozen=True)
class Policy:
    """What an export fixes: its defaults and its limits."""

    defaults: Options = Options()
    max_input_length: int = 2048
    prefix: str = ""
    summary_prefix: str | None = (
        None  # What `summarize` puts first. None if the checkpoint names no such task.
    )
    beam_scoring: str = "transformers"  # Or "mesh".
    # Mesh-TF ends a beam search at multiplier x the input's length + constant.
    decode_length_multiplier: float = 1.5
    decode_length_constant: int = 10
    beam_size_limit: int = 32
    n_best_limit: int = 32
    decode_length_limit: int = 1024
    clean_up_spaces: bool = False
    choices: tuple[str, ...] = ()  # If there are any, what it generates is one of them.
    # Each is added to the score of its last id, wherever an output ends in its other ids.
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    languages: Languages = Languages()
    chat: ChatTemplate | None = None
    adapters: tuple[Options, ...] = ()  # The defaults of each, among which is its name.

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Policy":
        # Every export that says nothing of truncate was made to cut.
        return from_json(cls, {**fields, "defaults": {"truncate": True, **fields["defaults"]}})

    def options(self, chosen: str | Mapping[str, Any] = "") -> Options:
        """Lays one row's choices over its adapter's defaults, or the base's, and checks the whole."""
        if not chosen:
            return self.defaults
        typed = self._typed(split_options(chosen) if isinstance(chosen, str) else chosen)
        defaults = self.defaults_of(typed.get("adapter", ""))
        options = overlaid(defaults, typed)
        for message, conflicts in CONFLICTS:
            if conflicts(options):
                raise OptionError(message)
        for name in NOT_WITH_CHOICES if self.choices else ():
            if getattr(options, name) not in (getattr(defaults, name), TABLE[name].default):
                raise OptionError(HAS_CHOICES.format(name=name))
        self.languages.check(options.source_language, options.target_language)
        if options.regex and options.json_schema:
            raise OptionError("regex and json_schema are two rules for one output: give only one of them")
        return options

    def defaults_of(self, adapter: str) -> Options:
        """The empty name is the base model's."""
        for defaults in (self.defaults, *self.adapters):
            if defaults.adapter == adapter:
                return defaults
        names = ", ".join(defaults.adapter for defaults in self.adapters)
        known = f"the adapters are {names}" if names else "this export has none, so leave it out"
        raise UnknownAdapter(f"unknown adapter {_excerpt(adapter)!r}: {known}")

    def translates(self, options: Options, prompt: bytes) -> bool:
        """Of a row, whose `prompt` is its text after the prefix. Every T5 names pairs, whatever its task."""
        languages, source, target = self.languages, options.source_language, options.target_language
        if self.choices or not languages:
            return False
        if languages.has_tokens:  # A summarizer made of mBART has one language on both sides.
            return not (source and target) or languages.find(source, "source") != languages.find(
                target, "target"
            )
        is_asked = any(prompt.startswith(pair.prefix.encode()) for pair in languages.pairs)
        return languages.is_tagged or bool(target) or is_asked

    def advice_on_length(self, options: Options, prompt: bytes) -> str:
        """What else could read a row that is too long. `prompt` is as for `translates`."""
        if self.translates(options, prompt):
            return USE_TRANSLATE
        prefix = "summarize" if self.summary_prefix is None else self.summary_prefix
        return USE_SUMMARIZE * (not self.choices and prompt.startswith(prefix.strip().encode()))

    def range_of(self, name: str) -> tuple[float, float]:
        """The lowest and highest value of a number, or length of a text."""
        option = REQUEST_TABLE[name]
        return option.low, getattr(self, option.high) if isinstance(option.high, str) else option.high

    def rule_of(self, name: str) -> str:
        option, (low, high) = REQUEST_TABLE[name], self.range_of(name)
        if option.is_text:
            return f"{name} must be text of at most {high} characters"
        if option.is_flag:
            return f"{name} must be true or false"
        return f"{name} must be a {'whole number' if option.is_whole else 'number'} from {low} to {high}"

    def example(self) -> tuple[str, dict[str, str]]:
        """A text and options that the export is sure to take, for a warm-up or a trial."""
        text = "Good morning." if self.max_input_length >= len(self.prefix.encode()) + 64 else ""
        try:
            self.languages.direction(
                self.defaults.source_language, self.defaults.target_language, self.prefix
            )
        except OptionError:  # A translator may have no default languages.
            source, target = self.languages.examples(1)[0]
            return text, {"source_language": source, "target_language": target}
        return text, {}

    def _typed(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """By our names. None is no choice."""
        values: dict[str, Any] = {}
        for written, given in chosen.items():
            if (name := ALIASES.get(written, written)) not in REQUEST_TABLE:
                raise OptionError(UNKNOWN_OPTION.format(name=repr(_excerpt(name))))
            if given is None:
                continue
            option = REQUEST_TABLE[name]
            value = (_text if option.is_text else _number)(name, given, *self.range_of(name))
            if value is None:
                raise OptionError(f"{self.rule_of(name)}, not {_excerpt(given)}")
            if values.setdefault(name, value) != value:
                raise OptionError(TWO_NAMES.format(alias=option.alias, name=name))
        return values


def _number(name: str, value: Any, low: float, high: float) -> Any:
    """None if it is not one of the option's values."""
    if isinstance(value, str):
        value = float(value) if re.fullmatch(NUMBER_PATTERN, value) else OPTION_WORDS.get(value[:6].lower())
    elif getattr(value, "shape", None) == ():
        value = value.item()  # NumPy's.
    option = REQUEST_TABLE[name]
    if not isinstance(value, int | float) or not low <= value <= high or (option.is_whole and value % 1):
        return None
    return type(option.default)(value)


def _text(name: str, value: Any, _: float, most: float) -> str | tuple[str, ...] | None:
    """None if it is not one of the option's values."""
    if name == "banned_words":
        return _words([value] * bool(value) if isinstance(value, str) else value, most)
    if name == "json_schema" and isinstance(value, Mapping):
        try:
            value = json.dumps(value, separators=(",", ":"), allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise OptionError(f"json_schema cannot be written as JSON: {error!s:.80}") from None
    return value if isinstance(value, str) and len(value) <= most and not _has_surrogate(value) else None


def _words(words: Any, most: float) -> tuple[str, ...]:
    if (
        not isinstance(words, list | tuple)
        or len(words) > MAX_BANNED_WORDS
        or not all(isinstance(word, str) and word and not _has_surrogate(word) for word in words)
        or sum(map(len, words)) > most
    ):
        raise OptionError(
            f"banned_words must be a list of at most {MAX_BANNED_WORDS} texts, none of them empty, "
            f"with at most {most} characters in all"
        )
    return tuple(words)


def _has_surrogate(text: str) -> bool:
    """JSON can spell one, and UTF-8 cannot."""
    return re.search("[\ud800-\udfff]", text) is not None


def _excerpt(value: Any) -> str:
    if isinstance(value, str):
        return value[:40].encode(errors="replace").decode()
    if isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**40):
        return str(value)
    return "so large a number" if isinstance(value, int) else f"a {type(value).__name__}"


def spaced_prefix(prefix: str) -> str:
    """A user's prefix, with the space that keeps it from running into the first word of the input.

    An opening bracket or quote needs none, nor does a script that is written without spaces.
    """
    last = prefix[-1:] or " "
    is_open = unicodedata.category(last) in ("Ps", "Pi") or (last == '"' and prefix.count('"') % 2)
    is_unspaced = unicodedata.east_asian_width(last) in "WF" and "HANGUL" not in unicodedata.name(last, "")
    return prefix if last.isspace() or is_open or is_unspaced else prefix + " "
