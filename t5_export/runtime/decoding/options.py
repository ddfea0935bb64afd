"""Decoding options: what a request may choose, what an export has fixed, and the rules that join the two."""

import dataclasses
import json
import re
import types
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

from .languages import Languages
from .option_strings import join_options, split_options
from .refusals import OptionError

MAX_SEED = 2**31 - 1
MAX_TEXT_BYTES = 2**20  # Longer text is never tokenized whole. No max_input_length comes near it.
MAX_LENGTH = 65_536  # Tokens, in or out.
MAX_ROWS = 10_000
TOO_MANY_ROWS = f"a request may have at most {MAX_ROWS} rows: send several"
# The score of the empty slots of a row that has fewer results than its neighbours. A real score may
# be lower, but is never exactly this.
NO_SCORE = -1e9
MAX_CHOICES = 1000
BAD_CHOICES = f"choices must be 1 to {MAX_CHOICES} texts with tabs between them, none of them empty"
# Of the ids in a `score` reply, whose rows are all as long as its longest.
MAX_PADDING = 2**21
TOO_MUCH_PADDING = f"the reply would hold over {MAX_PADDING} ids of padding: send the long rows apart"
NUMBER_PATTERN = r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?"
MAX_BANNED_WORDS = 1000
LEAST_TOP_P = 1e-6  # What a top_p of 0 becomes: it keeps only the likeliest token.


@dataclasses.dataclass(frozen=True)
class Options:
    """What each row of a request may set."""

    beam_size: int = 1
    n_best: int = 1
    temperature: float = 0.0  # 0 is no sampling.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    seed: int = -1  # -1 draws a new one for each row.
    min_decode_length: int = 0
    max_decode_length: int = 1024  # New tokens: forced ones, target_prefix and the end token included.
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    length_penalty: float = 1.0  # Mesh-TF's alpha.
    early_stopping: int = 0  # transformers' False, True and "never" are 0, 1 and 2.
    typical_p: float = 1.0
    encoder_no_repeat_ngram_size: int = 0
    truncate: bool = False  # Whether an input past max_input_length is cut. If not, it is refused.
    ban_unknown: bool = False  # The unknown token is never written.
    source_language: str = ""
    target_language: str = ""
    target_prefix: str = ""
    banned_words: tuple[str, ...] = ()
    regex: str = ""
    json_schema: str = ""  # As JSON text.

    @property
    def is_constrained(self) -> bool:
        """Whether the options edit the scores at some step."""
        return self.repetition_penalty != 1 or any(getattr(self, name) for name in _CONSTRAINTS)

    @property
    def is_plain_greedy(self) -> bool:
        """Whether the options always take the likeliest token."""
        return self.beam_size == 1 and not self.temperature and not self.is_constrained


OPTION_NAMES = tuple(field.name for field in dataclasses.fields(Options))
# The most characters of each; for banned_words, of all together.
TEXT_OPTIONS = {
    "source_language": 64,
    "target_language": 64,
    "target_prefix": 4096,
    "banned_words": 2**16,
    "regex": 2**16,
    "json_schema": 2**16,
}
NUMBER_OPTIONS = tuple(name for name in OPTION_NAMES if name not in TEXT_OPTIONS)
WHOLE_OPTIONS = frozenset(field.name for field in dataclasses.fields(Options) if field.type in (int, bool))
ONNX_ONLY = ("banned_words", "regex", "json_schema")
NEEDS_ONNX = "{name} works only on ONNX and Triton exports: leave it out, or export with --target=onnx"
READING_OPTIONS = ("truncate", "source_language", "target_language")  # Every signature takes these.
CUTS = ("top_k", "top_p", "typical_p")
# transformers' names, which work wherever ours do. So does do_sample.
ALIASES = {
    "num_beams": "beam_size",
    "max_new_tokens": "max_decode_length",
    "min_new_tokens": "min_decode_length",
    "num_return_sequences": "n_best",
}
TWO_NAMES = "{alias} is another name for {name}: give only one of them"
UNKNOWN_OPTION = "unknown option {name}: the options are " + ", ".join(OPTION_NAMES)
OPTION_WORDS = {"false": 0, "true": 1, "never": 2}
FLAGS = ("truncate", "ban_unknown", "do_sample")

_CONSTRAINTS = (
    "min_decode_length",
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "ban_unknown",
    "target_prefix",
    *ONNX_ONLY,
)
# What an export with choices cannot honour. The other options cannot change which choice is the likeliest.
NOT_WITH_CHOICES = ("beam_size", "n_best", "temperature", "repetition_penalty", *_CONSTRAINTS)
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


def settled(o: Any, has: Any, where: Callable[[Any, Any, Any], Any]) -> dict[str, Any]:
    """The options that follow from others: a default gives way to what a request chose.

    `o` has the request's values over the defaults, with do_sample, and `has` says which the request gave.
    Their fields are numbers or tensors, and `where` is the conditional that suits them.
    """
    is_cut = (has.top_k & (o.top_k > 0)) | (has.top_p & (o.top_p < 1)) | (has.typical_p & (o.typical_p < 1))
    samples, searches = (has.do_sample & (o.do_sample > 0)) | is_cut, has.beam_size & (o.beam_size > 1)
    off = o.temperature * 0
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
        "top_p": where(o.top_p < LEAST_TOP_P, off + LEAST_TOP_P, o.top_p),
        "min_decode_length": where(has.min_decode_length | (shortest < longest), shortest, longest),
    }


@dataclasses.dataclass(frozen=True)
class Policy:
    """What an export fixes: its defaults and its limits."""

    defaults: Options = Options()
    max_input_length: int = 2048
    prefix: str = ""
    beam_scoring: str = "transformers"  # Or "mesh".
    # Mesh-TF ends a beam search at multiplier x the input's length + constant.
    decode_length_multiplier: float = 1.5
    decode_length_constant: int = 10
    beam_size_limit: int = 32
    n_best_limit: int = 32
    decode_length_limit: int = 1024
    clean_up_spaces: bool = False
    choices: tuple[str, ...] = ()  # If there are any, serving_default and generate answer with one of them.
    # Each is added to the score of its last id, wherever an output ends in its other ids.
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    languages: Languages = Languages()

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Policy":
        # Every export that says nothing of truncate was made to cut.
        defaults = {"truncate": True, **fields["defaults"]}
        defaults["banned_words"] = tuple(defaults.get("banned_words", ()))
        nested: dict[str, Any] = {
            "defaults": Options(**defaults),
            "choices": tuple(fields.get("choices", ())),
            "sequence_bias": tuple((tuple(ids), bias) for ids, bias in fields.get("sequence_bias", ())),
            "languages": Languages.from_json(fields.get("languages") or {}),
        }
        return cls(**{**fields, **nested})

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

    def ranges(self) -> dict[str, tuple[float, float]]:
        """The lowest and highest value of each option that is a number."""
        return {
            "beam_size": (1, self.beam_size_limit),
            "n_best": (1, self.n_best_limit),
            "temperature": (0, 100),
            "top_k": (0, 1_000_000),
            "top_p": (0, 1),
            "seed": (-1, MAX_SEED),
            "min_decode_length": (0, self.decode_length_limit),
            "max_decode_length": (1, self.decode_length_limit),
            "repetition_penalty": (0.01, 100),
            "no_repeat_ngram_size": (0, 32),
            "length_penalty": (-10, 10),
            "early_stopping": (0, 2),
            "typical_p": (1e-6, 1),
            "encoder_no_repeat_ngram_size": (0, 32),
            **dict.fromkeys(FLAGS, (0, 1)),
        }

    def range_rule(self, name: str) -> str:
        if name in FLAGS:
            return f"{name} must be true or false"
        low, high = self.ranges()[name]
        kind = "whole number" if name in WHOLE_OPTIONS else "number"
        return f"{name} must be a {kind} from {low} to {high}"

    def options(self, chosen: "str | Mapping[str, Any] | Options" = "") -> Options:
        """Lays one row's choices over the defaults, and checks the whole."""
        if not chosen:
            return self.defaults
        options = _over(self.defaults, _checked(chosen, self))
        for message, conflicts in CONFLICTS:
            if conflicts(options):
                raise OptionError(message)
        for name in NOT_WITH_CHOICES if self.choices else ():
            if getattr(options, name) not in (getattr(self.defaults, name), getattr(Options, name)):
                raise OptionError(HAS_CHOICES.format(name=name))
        self.languages.check(options.source_language, options.target_language)
        if options.regex and options.json_schema:
            raise OptionError("regex and json_schema are two rules for one output: give only one of them")
        return options


def _over(defaults: Options, given: Mapping[str, Any]) -> Options:
    values = {**vars(defaults), "do_sample": False, **given}
    has = types.SimpleNamespace(**{name: name in given for name in values})
    values |= settled(types.SimpleNamespace(**values), has, lambda test, yes, no: yes if test else no)
    del values["do_sample"]
    return Options(**values)


def _checked(chosen: str | Mapping[str, Any] | Options, policy: Policy | None) -> dict[str, Any]:
    """Typed values by our names. None is no choice. Without a policy, ranges are left to the export."""
    if isinstance(chosen, str):
        chosen = split_options(chosen)
    elif isinstance(chosen, Options):
        chosen = vars(chosen)
    ranges = (policy or Policy()).ranges()
    values: dict[str, Any] = {}
    for written, value in chosen.items():
        name = ALIASES.get(written, written)
        if name not in ranges and name not in TEXT_OPTIONS:
            raise OptionError(UNKNOWN_OPTION.format(name=repr(_excerpt(name))))
        if value is None:
            continue
        value = _text(name, value) if name in TEXT_OPTIONS else _number(name, value, policy, ranges[name])
        if values.setdefault(name, value) != value:
            alias = next(alias for alias in ALIASES if ALIASES[alias] == name)
            raise OptionError(TWO_NAMES.format(alias=alias, name=name))
    return values


def _number(name: str, value: Any, policy: Policy | None, bounds: tuple[float, float]) -> float:
    number: Any = value
    if isinstance(value, str):
        is_numeral = re.fullmatch(NUMBER_PATTERN, value)
        number = float(value) if is_numeral else OPTION_WORDS.get(value[:6].lower())
    elif getattr(value, "shape", None) == ():
        number = value.item()  # NumPy's.
    low, high = bounds
    is_own_limit = name in ("beam_size", "n_best", "min_decode_length", "max_decode_length")
    if is_own_limit and policy is None:
        high = MAX_LENGTH
    is_whole = name in WHOLE_OPTIONS or name in FLAGS
    if not isinstance(number, int | float) or not low <= number <= high or (is_whole and number % 1):
        rule = (policy or Policy()).range_rule(name)
        if is_own_limit and policy is None:
            rule = f"{name} must be a whole number from {low} to the export's limit"
        raise OptionError(f"{rule}, not {_excerpt(value)}")
    return bool(number) if name in FLAGS else int(number) if is_whole else float(number)


def text_rule(name: str) -> str:
    return f"{name} must be text of at most {TEXT_OPTIONS[name]} characters"


def _text(name: str, value: Any) -> str | tuple[str, ...]:
    if name == "banned_words":
        return _words([value] if isinstance(value, str) and value else value)
    if name == "json_schema" and isinstance(value, Mapping):
        try:
            value = json.dumps(value, separators=(",", ":"), allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise OptionError(f"json_schema cannot be written as JSON: {error!s:.80}") from None
    if not isinstance(value, str) or len(value) > TEXT_OPTIONS[name] or _has_surrogate(value):
        raise OptionError(f"{text_rule(name)}, not {_excerpt(value)}")
    return value


def _words(words: Any) -> tuple[str, ...]:
    most = TEXT_OPTIONS["banned_words"]
    if words == "":
        return ()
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


def format_options(chosen: str | Mapping[str, Any] | Options, policy: Policy | None = None) -> str:
    """As the `options` input of `generate` takes them: checked, short, and in names that every graph knows.

    Give the export's policy where it is known. What follows from a choice, such as do_sample's
    temperature, depends on its defaults.
    """
    if policy:
        options, defaults = vars(policy.options(chosen)), vars(policy.defaults)
        written = {name: value for name, value in options.items() if value != defaults[name]}
        temperature = options["temperature"]
    else:
        given = _checked(chosen, None)
        options = vars(_over(Options(), given))
        temperature = options["temperature"]
        implied = ["temperature", "beam_size"] if temperature else ["temperature"] * ("do_sample" in given)
        written = {name: value for name, value in options.items() if name in given or name in implied}
    return join_options({name: value for name, value in written.items() if temperature or name not in CUTS})


def saved_model_options(chosen: str | Mapping[str, Any] | Options, policy: Policy | None = None) -> str:
    """`format_options`, less what no SavedModel can do: that is refused before it is copied to each row."""
    given = _checked(chosen, policy)
    for name in ONNX_ONLY:
        if given.pop(name, None):
            raise OptionError(NEEDS_ONNX.format(name=name))
    return format_options(given, policy)


def split_choices(text: str) -> list[str]:
    choices = text.split("\t", MAX_CHOICES)
    if len(choices) > MAX_CHOICES or not all(choices):
        raise OptionError(BAD_CHOICES)
    return choices


def spaced_prefix(prefix: str) -> str:
    """A user's prefix, with the space that keeps it from running into the first word of the input.

    An opening bracket or quote needs none, nor does a script that is written without spaces.
    """
    last = prefix[-1:] or " "
    is_open = unicodedata.category(last) in ("Ps", "Pi") or (last == '"' and prefix.count('"') % 2)
    is_unspaced = unicodedata.east_asian_width(last) in "WF" and "HANGUL" not in unicodedata.name(last, "")
    return prefix if last.isspace() or is_open or is_unspaced else prefix + " "
