"""What the translator asks of an export, whichever runtime is underneath and wherever that runs."""

import dataclasses
import functools
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from ..cancellation import cancellable
from ..decoding.options import MAX_ROWS, Policy
from ..decoding.refusals import OptionError
from ..instance_key import with_key
from ..interface import Signature, to_rows
from ..service import MARKED_OUTPUT, UNKNOWN_MARK, Reply
from . import mending
from .passage import MARKS

# From a signature's name, its prompts and the options to one row for each prompt.
# For `rank`, a prompt ends in one more line, which has its choices.
Answer = Callable[[str, list[str], dict[str, Any]], list[dict[str, Any]]]

_READ = {
    "generate": ("outputs", "input_tokens", "output_tokens", "truncated", "finished", MARKED_OUTPUT),
    "rank": ("probabilities",),
    "serving_default": ("inputs",),
}
_LONGEST_OUTPUT = 256  # No sentence that is sent needs more, so a model that repeats itself stops here.
# A model that learned from sentences ends its output near their greatest length, as if it were done.
# T5-Small never writes more than 114 tokens.
_TRUSTED_OUTPUT = 100
_CHARACTERS_IN_A_ROW = 16
LANGUAGES = ("source_language", "target_language")


def ask(
    call: Callable[..., Reply],
    signatures: Mapping[str, Signature],
    signature: str,
    prompts: Sequence[str],
    options: Mapping[str, Any],
) -> list[dict[str, Any]]:
    """An `Answer`, given a loaded export's `answer` and `signatures`."""
    only = _READ[signature] if "generate" in signatures else ("inputs", "outputs")
    rows = []
    for start in range(0, len(prompts), MAX_ROWS):
        columns = {"inputs": (part := prompts[start : start + MAX_ROWS])}
        if signature == "generate":
            columns["options"] = [""] * len(part)
        elif signature == "rank":
            columns["inputs"], _, columns["choices"] = map(
                list, zip(*(x.rpartition("\n") for x in part), strict=True)
            )
        reply = call(signature, with_key(columns, signatures[signature].inputs), options=options, only=only)
        rows += to_rows({name: column for name, column in reply.outputs.items() if name in only})
    return rows


@dataclasses.dataclass(frozen=True)
class Output:
    text: str
    is_whole: bool  # Neither the input nor the output met a limit.
    is_doubtful: bool  # By its length, a part of it may be missing.


class Model:
    """An export with one job's prefix and options. It is asked for each distinct text once."""

    def __init__(
        self,
        answer: Answer,
        signatures: Collection[str],
        policy: Policy | None,
        prefix: str,
        options: Mapping[str, Any],
    ) -> None:
        self._answer, self._policy, self._prefix = answer, policy or Policy(), prefix
        self._takes_options = "generate" in signatures
        self._options = dict(options)
        self._reading = {name: options[name] for name in LANGUAGES if options.get(name)}
        if self._takes_options:
            # An input that was cut is noticed by its row, and sent again in halves.
            self._reading["truncate"] = True
            self._options = {**options, "truncate": True}
            if not (options.get("max_decode_length") or options.get("max_new_tokens")):
                self._options["max_decode_length"] = min(_LONGEST_OUTPUT, self._policy.decode_length_limit)
        chosen = self._policy.options(self._options)
        self._limit = chosen.max_decode_length
        target = chosen.target_language and self._policy.languages.find(chosen.target_language, "target").name
        self._target = mending.language_named_in(f"{self._policy.prefix} {prefix} {target}")
        self._outputs: dict[str, Output] = {}

    def lacking(self, characters: Iterable[str]) -> set[str]:
        """Those that do not survive the export's tokenizer, which shows in the input that it echoes."""
        every = sorted(x for x in set(characters) if not x.isspace() and x not in MARKS)
        rows = [
            " ".join(every[i : i + _CHARACTERS_IN_A_ROW]) for i in range(0, len(every), _CHARACTERS_IN_A_ROW)
        ]
        suspects = sorted(set(every) - (set("".join(self._echoes(rows))) - {UNKNOWN_MARK}))
        # Alone, a character is neither cut off nor mistaken for its neighbour's plainer spelling.
        return {x for x, echo in zip(suspects, self._echoes(suspects), strict=True) if _is_lost(x, echo)}

    def _echoes(self, texts: list[str]) -> list[str]:
        rows = self._answer("serving_default", texts, self._reading) if texts else []
        return [row.get("inputs", text) for row, text in zip(rows, texts, strict=True)]

    def outputs(self, texts: Sequence[str], lacking: Collection[str]) -> list[Output]:
        if new := [text for text in dict.fromkeys(texts) if text not in self._outputs]:
            prompts = [self._prefix + text for text in new]
            if self._takes_options:
                outputs = map(self._generated, prompts, self._generate(prompts, lacking))
            else:
                outputs = map(self._echoed, new, self._answer("serving_default", prompts, self._options))
            self._outputs.update(zip(new, outputs, strict=True))
        return [self._outputs[text] for text in texts]

    @functools.cached_property
    def _first_options(self) -> dict[str, Any]:
        """An export that can show its unknown tokens may write them, to be mended. Another must not."""
        one_step = {**self._reading, "ban_unknown": True, "beam_size": 1, "max_decode_length": 1}
        try:
            [row] = self._answer("generate", ["."], one_step)
        except OptionError as error:
            if "unknown option" not in str(error):
                raise
            return self._options  # A published SavedModel knows only the options that it was made with.
        return self._options if MARKED_OUTPUT in row else self._options | {"ban_unknown": True}

    def _generate(self, prompts: list[str], lacking: Collection[str]) -> list[dict[str, Any]]:
        rows = self._answer("generate", prompts, self._first_options)
        texts = {i: row.get(MARKED_OUTPUT, "") for i, row in enumerate(rows)}
        marked = {i: text for i, text in texts.items() if UNKNOWN_MARK in text}
        guesses = {i: mending.guesses(text, self._target, lacking) for i, text in cancellable(marked.items())}
        questions = [prompts[i] + "\n" + "\t".join(x) for i in marked for x in guesses[i] if len(x) > 1]
        ranked = iter(self._answer("rank", questions, self._reading) if questions else ())
        for i in filter(guesses.get, marked):
            probabilities = [next(ranked)["probabilities"] if len(x) > 1 else [1.0] for x in guesses[i]]
            rows[i] = rows[i] | {"outputs": [mending.mended(marked[i], guesses[i], probabilities)]}
        if unmended := [i for i in marked if not guesses[i]]:
            again = self._answer(
                "generate", [prompts[i] for i in unmended], self._options | {"ban_unknown": True}
            )
            for i, row in zip(unmended, again, strict=True):
                rows[i] = row
        return rows

    def _generated(self, prompt: str, row: Mapping[str, Any]) -> Output:
        text, read, written = row["outputs"][0], row["input_tokens"], row["output_tokens"]
        is_whole = (
            not row["truncated"] and row.get("finished", written < self._limit) and UNKNOWN_MARK not in text
        )
        counts_bytes = read > len(prompt.encode())
        is_doubtful = (written >= _TRUSTED_OUTPUT and not counts_bytes) or (read > 24 and written < read / 2)
        return Output(text, is_whole, is_doubtful)

    def _echoed(self, source: str, row: Mapping[str, Any]) -> Output:
        """Mesh-TF's own graph gives no counts, so lengths in characters must tell."""
        text, end = row["outputs"], unicodedata.normalize("NFKC", source[-8:]).split()[-1].lower()
        is_whole = row.get("inputs", end).lower().rstrip().endswith(end) and UNKNOWN_MARK not in text
        room = 2 * min(self._limit, _TRUSTED_OUTPUT)
        return Output(
            text, is_whole, len(source) > room or (len(source) > 80 and len(text) < len(source) / 2)
        )


def _is_lost(character: str, echo: str) -> bool:
    """A tokenizer may spell letters and punctuation in a plainer way, but ² is not 2 and ™ is not TM."""
    if character == UNKNOWN_MARK:
        return True
    kind = unicodedata.category(character)
    may_change = kind in ("Ll", "Lu", "Lo", "Nd") or kind[0] == "P"
    plainer = unicodedata.normalize("NFKC", character) if may_change else character
    return not any(spelling in echo for spelling in (character, plainer, plainer.lower()))
