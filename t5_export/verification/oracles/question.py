"""The question that a T5 oracle is asked, and the form of its answer.

An oracle is a module with `answer(model, question) -> Answers`, which runs in a worker process.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from t5_export.models.text import TextModel
from t5_export.runtime.api.languages import Direction
from t5_export.runtime.api.options import Options, Policy

_LONG_LIMIT = 256
# A large model's full search takes seconds for each prompt, and a few prompts show a wrong setting.
_LARGE_MODEL, _SEARCHES_OF_A_LARGE_MODEL = 2 * 10**8, 4
LEAST_SEARCHED = 2


@dataclasses.dataclass(frozen=True)
class OraclePrompt:
    text: str  # As a request has it.
    target: str  # A text to force the decoder through.
    prefix: str = ""  # What the export puts in front.
    source_language: str = ""  # The model's own codes, where it has any.
    target_language: str = ""
    named_languages: tuple[str, str] | None = None  # Those two, if the export's defaults are others.

    @property
    def prefixed(self) -> str:
        return self.prefix + self.text

    def direction(self, policy: Policy) -> Direction:
        return policy.languages.direction(
            self.source_language, self.target_language, policy.prefix, self.text
        )


@dataclasses.dataclass(frozen=True)
class Question:
    prompts: tuple[OraclePrompt, ...]
    greedy_length: int  # New tokens, the end token included.
    # If given, also decode each prompt, on its own, with these options. They never sample.
    options: Options | None = None
    compares_tokenizers: bool = True  # transformers' slow one with its fast one.


@dataclasses.dataclass(frozen=True)
class Answer:
    """For one prompt. Ids end with the end token, where there is one, and have no padding."""

    input_ids: list[int]
    embedding: np.ndarray | None = None  # The encoder's final states, pooled.
    target_ids: list[int] = dataclasses.field(default_factory=list)
    target_log_probs: list[float] = dataclasses.field(default_factory=list)
    target_top_ids: list[int] = dataclasses.field(default_factory=list)  # The likeliest id at each of those.
    greedy_ids: list[int] = dataclasses.field(default_factory=list)
    greedy_text: str = ""
    greedy_log_probs: list[float] = dataclasses.field(default_factory=list)
    greedy_margins: list[float] = dataclasses.field(default_factory=list)  # Best allowed less second best.
    greedy_top_ids: list[int] = dataclasses.field(default_factory=list)  # Before any ban or bias.
    # What serving_default must say, if this oracle searched: under `Question.options`, or unasked where the
    # source's own settings call for more than the greedy ids above show.
    searched_text: str | None = None


@dataclasses.dataclass(frozen=True)
class Answers:
    oracle: str  # Such as "transformers 4.57.6".
    rows: list[Answer]
    caveat: str = ""
    # What the source's library would decode with, by the names of `Options`, `Policy` and `SpecialTokens`.
    settings: Mapping[str, float | frozenset] = dataclasses.field(default_factory=dict)
    quotation: str = ""  # These two are a `Report`'s.
    is_independent: bool = True


def worth_searching(rows: Sequence[Answer], question: Question, model: TextModel) -> list[int]:
    have_ended = [len(row.greedy_ids) < question.greedy_length for row in rows]
    places = worth_finishing(have_ended, model.policy.defaults.max_decode_length, LEAST_SEARCHED)
    return places[:_SEARCHES_OF_A_LARGE_MODEL] if model.parameter_count > _LARGE_MODEL else places


def worth_finishing(have_ended: Sequence[bool], limit: int, least: int) -> list[int]:
    """The prompts to decode in full, given which greedy texts ended within their few tokens.

    A model may ramble on an odd prompt right up to a generous limit, which takes long and shows nothing new.
    """
    places = range(len(have_ended))
    if limit <= _LONG_LIMIT:
        return list(places)
    ended_first = sorted(places, key=lambda place: not have_ended[place])
    return sorted(ended_first[: max(sum(have_ended), least)])
