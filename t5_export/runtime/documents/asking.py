"""What the translator asks of a model: which characters it lacks, and each sentence's translation."""

import dataclasses
import functools
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..api.calls import Call, Kind, Result, Row
from ..api.cancellation import cancellable
from ..api.errors import OptionError
from ..api.limits import MAX_ROWS
from ..api.model import Model
from ..api.options import READING_OPTIONS, Options
from . import mending
from .mending import UNKNOWN_MARK
from .passage import MARKS

_LONGEST_OUTPUT = 256  # No sentence that is sent needs more, so a model that repeats itself stops here.
# A model that learned from sentences ends its output near their greatest length, as if it were done.
# T5-Small never writes more than 114 tokens.
_TRUSTED_OUTPUT = 100
_CHARACTERS_AT_ONCE = 2**16  # A set holds the GIL while it fills.
_CHARACTERS_IN_A_ROW = 16
_BEAMS = 2  # On T5-Small's least confident twentieth they add 0.42 BLEU; 4 add 0.54, in twice the time.
LANGUAGES = ("source_language", "target_language")


class Translation(NamedTuple):
    text: str
    is_whole: bool  # Neither the input nor the output met a limit.
    may_be_cut: bool  # It is so long that the model may have ended it early.
    confidence: float | None = None


class Asker:
    """A model with one job's prefix and options. It is asked for each distinct text once."""

    def __init__(self, model: Model, prefix: str, chosen: Mapping[str, Any]) -> None:
        self._model, self._prefix, policy = model, prefix, model.policy
        self._takes_options = "generate" in model.signatures
        if self._takes_options:
            chosen = {**chosen, "truncate": True}  # An input that was cut is sent again in halves.
            if not (chosen.get("max_decode_length") or chosen.get("max_new_tokens")):
                chosen["max_decode_length"] = min(_LONGEST_OUTPUT, policy.decode_length_limit)
        self._options = model.options(chosen)
        self._reading = model.options({name: chosen.get(name) for name in READING_OPTIONS})
        code = self._options.target_language
        target = code and policy.languages.find(code, "target").name
        self._target = mending.language_named_in(f"{policy.prefix} {prefix} {target}")
        beams = min(max(_BEAMS, 2 * self._options.beam_size), policy.beam_size_limit)
        self.has_beams = self._takes_options and beams > self._options.beam_size
        self._searching: dict[str, Any] = {"beam_size": beams, "temperature": 0.0, "n_best": 1}
        # A sample, or a text under a rule, is unlikely by design, so its confidence says nothing.
        is_given = self._takes_options and "confidence" in model.signatures["generate"].outputs
        self._wants_confidence = is_given and not (self._options.temperature or self._options.has_rules)
        self._outputs: dict[tuple[str, bool], Translation] = {}

    def lacking(self, text: str) -> set[str]:
        """The characters that do not survive the tokenizer, as the input that the model echoes shows."""
        characters: set[str] = set()
        for start in cancellable(range(0, len(text), _CHARACTERS_AT_ONCE)):
            characters.update(text[start : start + _CHARACTERS_AT_ONCE])
        characters.update("".join(characters).swapcase())  # A sentence may be tried in another case.
        every = sorted(x for x in characters if not x.isspace() and x not in MARKS)
        rows = [
            " ".join(every[i : i + _CHARACTERS_IN_A_ROW]) for i in range(0, len(every), _CHARACTERS_IN_A_ROW)
        ]
        suspects = sorted(set(every) - (set("".join(self._echoes(rows))) - {UNKNOWN_MARK}))
        # Alone, a character is neither cut off nor mistaken for its neighbour's plainer spelling.
        return {x for x, echo in zip(suspects, self._echoes(suspects), strict=True) if _is_lost(x, echo)}

    def outputs(
        self, texts: Sequence[str], lacking: Collection[str], has_beams: bool = False
    ) -> list[Translation]:
        if new := [text for text in dict.fromkeys(texts) if (text, has_beams) not in self._outputs]:
            prompts = [self._prefix + text for text in new]
            if self._takes_options:
                outputs = map(_counted, prompts, self._generate(prompts, lacking, has_beams))
            else:
                outputs = map(
                    self._echoed, new, self._ask(Kind.GENERATE, prompts, self._options, echoes=True)
                )
            self._outputs.update(((text, has_beams), x) for text, x in zip(new, outputs, strict=True))
        return [self._outputs[text, has_beams] for text in texts]

    def _ask(self, kind: Kind, texts: Sequence[str], options: Options, **fields: Any) -> list[Result]:
        return self._answer(kind, [Row(text, options) for text in texts], **fields)

    def _answer(self, kind: Kind, rows: Sequence[Row], **fields: Any) -> list[Result]:
        parts = (rows[start : start + MAX_ROWS] for start in range(0, len(rows), MAX_ROWS))
        return [result for part in parts for result in self._model.answer(Call(kind, part, **fields))]

    def _echoes(self, texts: list[str]) -> list[str]:
        results = self._ask(Kind.TOKENIZE, texts, self._reading, echoes=True)
        return [
            text if result.echo is None else result.echo for result, text in zip(results, texts, strict=True)
        ]

    @functools.cached_property
    def _without_unknown(self) -> Options:
        one_step = dataclasses.replace(
            self._reading, ban_unknown=True, min_decode_length=0, max_decode_length=1
        )
        try:
            self._ask(Kind.GENERATE, ["."], dataclasses.replace(one_step, target_prefix=""))
        except OptionError as error:
            if "unknown option" not in str(error):
                raise
            return self._options  # A published SavedModel knows only the options that it was made with.
        return dataclasses.replace(self._options, ban_unknown=True)

    def _generate(self, prompts: list[str], lacking: Collection[str], has_beams: bool) -> list[Result]:
        """A model that shows its unknown tokens may write them, to be mended. Another must not."""

        def ask(some: list[str], options: Options) -> list[Result]:
            options = dataclasses.replace(options, **self._searching) if has_beams else options
            return self._ask(Kind.GENERATE, some, options, log_probs=self._wants_confidence)

        results = ask(prompts, self._options if self._model.gives_tokens else self._without_unknown)
        parts = {i: x.outputs[0].known_parts for i, x in enumerate(results) if x.outputs}
        marked = {i: UNKNOWN_MARK.join(own) for i, own in parts.items() if own}
        guesses = {i: mending.guesses(text, self._target, lacking) for i, text in cancellable(marked.items())}
        questions = [Row(prompts[i], self._reading, [*x]) for i in marked for x in guesses[i] if len(x) > 1]
        ranked = iter(self._answer(Kind.RANK, questions))
        for i in filter(guesses.get, marked):
            probabilities = [next(ranked).probabilities if len(x) > 1 else [1.0] for x in guesses[i]]
            mended = mending.mended(marked[i], guesses[i], probabilities)
            results[i].outputs = [results[i].outputs[0]._replace(text=mended)]
        if unmended := [i for i in marked if not guesses[i]]:
            again = ask([prompts[i] for i in unmended], self._without_unknown)
            for i, result in zip(unmended, again, strict=True):
                results[i] = result
        return results

    def _echoed(self, source: str, result: Result) -> Translation:
        """Mesh-TF's own graph gives no counts, so lengths in characters must tell."""
        text, end = result.text, unicodedata.normalize("NFKC", source[-8:]).split()[-1].lower()
        is_read = result.echo is None or result.echo.lower().rstrip().endswith(end)
        most = 2 * min(self._options.max_decode_length, _TRUSTED_OUTPUT)
        return Translation(text, is_read and UNKNOWN_MARK not in text, len(source) > most)


def _counted(prompt: str, result: Result) -> Translation:
    read, written = result.input_tokens or 0, result.output_tokens or 0
    is_whole = not result.truncated and result.finished and UNKNOWN_MARK not in result.text
    counts_bytes = read > len(prompt.encode())
    confidence = result.outputs[0].confidence if result.outputs and result.outputs[0].log_probs else None
    return Translation(result.text, is_whole, written >= _TRUSTED_OUTPUT and not counts_bytes, confidence)


def _is_lost(character: str, echo: str) -> bool:
    """A tokenizer may spell letters and punctuation in a plainer way, but ² is not 2 and ™ is not TM."""
    if character == UNKNOWN_MARK:
        return True
    kind = unicodedata.category(character)
    may_change = kind in ("Ll", "Lu", "Lo", "Nd") or kind[0] == "P"
    plainer = unicodedata.normalize("NFKC", character) if may_change else character
    return not any(spelling in echo for spelling in (character, plainer, plainer.lower()))
