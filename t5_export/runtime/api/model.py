"""What every model offers. It implements `submit`, and the rest is written here, once."""

import abc
import queue
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from concurrent.futures import Future
from typing import Any

import numpy as np

from .calls import Activity, Arrays, Call, Kind, Losses, Result, Row, Text, require_rules_kept
from .errors import LossWarning, OptionError, RowError
from .limits import INPUT_MASKED, MAX_ROWS
from .options import READING_OPTIONS, Options, Policy
from .signatures import Signature, call_of, columns_of, fields_of

_LOSSES = (
    "{count} of {total} inputs were cut to max_input_length ({where})",
    "{count} of {total} inputs have characters that the vocabulary lacks, and so are lost ({where})",
    "{count} of {total} outputs were cut at the length limit, which max_decode_length raises ({where})",
)


class Model(abc.ABC):
    """An export, ready to answer. Safe to use from several threads."""

    signatures: Mapping[str, Signature]
    policy: (
        Policy  # The export's defaults and limits. ELMo and someone else's SavedModel have the usual ones.
    )
    kinds: frozenset[Kind]  # The calls that it takes.
    gives_tokens: bool  # Whether a call's listener hears anything.
    dtype = "float32"  # Or bfloat16, on a GPU.

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names that the option `adapter` takes."""
        return tuple(defaults.adapter for defaults in self.policy.adapters)

    @abc.abstractmethod
    def submit(self, call: Call) -> Future[list[Result]]:
        """Returns at once. The future has the call's fault too, and cancelling it stops the work."""

    @abc.abstractmethod
    def close(self) -> None:
        """Cancels whatever is left, and frees the model."""

    def answer(self, call: Call) -> list[Result]:
        """Submits the call, and waits for it."""
        future = self.submit(call)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C.

    def activity(self) -> Activity:
        return Activity(0, 0, 0)

    def options(self, chosen: Mapping[str, Any], kind: Kind = Kind.GENERATE) -> Options:
        """A row's options, from what a caller chose. Raises OptionError for any that cannot apply."""
        if kind not in self.kinds:
            raise OptionError(self._cannot(kind))
        options = self.policy.options(chosen)
        unused = [name for name in chosen if name not in READING_OPTIONS and chosen[name] is not None]
        if unused and kind not in (Kind.GENERATE, Kind.TOKENIZE):
            raise OptionError(f"{kind} does not decode: leave out {', '.join(unused)}")
        return options

    def predict(self, texts: Sequence[Text], **options: Any) -> list[str]:
        """The best output for each text. `options` are decoding options, such as `beam_size=4`."""
        results = self._results(Kind.GENERATE, texts, options)
        require_rules_kept(results)
        return [result.text for result in warned(results)]

    def generate(self, texts: Sequence[Text], **options: Any) -> list[dict[str, Any]]:
        """For each text: its outputs, best first, with their scores, ids and confidence, and its counts."""
        if "generate" not in self.signatures:
            raise OptionError(f"this export has no signature 'generate', only {', '.join(self.signatures)}")
        if self.signatures["generate"].kind is not Kind.GENERATE:
            raise OptionError("generate() needs an export with its manifest: call predict() or run()")
        results = self._results(Kind.GENERATE, texts, options, log_probs=True)
        return [fields_of(self, "generate", result) for result in results]

    def stream(self, text: Text, **options: Any) -> Iterator[str]:
        """Yields the output in pieces, and stops decoding when it is closed.

        A beam search, an export with choices and a SavedModel yield once.
        """
        row = Row(checked_texts([text])[0], self.options(options))
        is_whole = self.policy.choices or row.options.beam_size > 1 or row.options.n_best > 1
        pieces: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        listener = None if is_whole or not self.gives_tokens else lambda _, token: pieces.put(token.text)
        future = self.submit(Call(Kind.GENERATE, [row], listener=listener))
        future.add_done_callback(lambda _: pieces.put(None))
        try:
            yield from filter(None, iter(pieces.get, None))
            require_rules_kept(future.result())
            [result] = warned(future.result())
            if not listener:
                yield result.text
        finally:
            future.cancel()

    def score(self, texts: Sequence[Text], targets: Sequence[Text], **options: Any) -> list[float]:
        """The log-likelihood of each target, given its text."""
        results = self._results(Kind.SCORE, texts, options, [(target,) for target in checked_texts(targets)])
        return [result.outputs[0].score for result in warned(results)]

    def rank(
        self, texts: Sequence[Text], choices: Sequence[str] | Sequence[Sequence[str]], **options: Any
    ) -> list[dict[str, float]]:
        """For each text, every choice's probability, best first. Give one list for all texts, or one each."""
        if isinstance(choices, str | bytes):
            raise OptionError("pass a list of choices, not one string")
        is_shared = all(isinstance(choice, str) for choice in choices)
        lists = [_choices(choices)] * len(texts) if is_shared else list(map(_choices, choices))
        return [result.ranking for result in warned(self._results(Kind.RANK, texts, options, lists))]

    def embed(self, texts: Sequence[Text], **options: Any) -> np.ndarray:
        """One vector for each text."""
        results = warned(self._results(Kind.EMBED, texts, options))
        spec = self.signatures["embed"].outputs["embeddings"]
        empty = np.zeros((0, (spec.shape or (0,))[-1] or 0), spec.dtype)
        return np.array([result.vector for result in results]) if results else empty

    def run(self, signature: str, inputs: Mapping[str, Any]) -> Arrays:
        """Calls one signature as a server would. Strings come back as object arrays of bytes."""
        results = self.answer(call_of(self, signature, inputs))
        return columns_of(self, signature, inputs, results if signature == "generate" else warned(results))

    def warm_up(self) -> None:
        """Pays the first request's extra cost now."""
        text, chosen = self.policy.example()
        if kind := next((kind for kind in (Kind.GENERATE, Kind.EMBED) if kind in self.kinds), None):
            rows = [Row(text, self.options(chosen, kind))]
            try:
                self.answer(Call(kind, rows))
            except OptionError as error:
                if INPUT_MASKED not in str(error):
                    raise
                rows = [Row("", rows[0].options)]  # The vocabulary lacks the example's letters.
                self.answer(Call(kind, rows))
            if "generate" in self.signatures and not self.gives_tokens:  # A SavedModel has a graph for each.
                self.answer(Call(kind, rows, log_probs=True))

    def _cannot(self, kind: Kind) -> str:
        if kind is Kind.GENERATE:
            return "this export does not generate text" + ": call embed()" * (Kind.EMBED in self.kinds)
        return f"this export has no signature {kind.value!r}, only {', '.join(self.signatures)}"

    def _options_of_rows(self, count: int, chosen: Mapping[str, Any], kind: Kind) -> list[Options]:
        """`adapter` may be a list, with a name or None for each row."""
        names: Any = chosen.get("adapter")
        if isinstance(names, str | bytes) or not isinstance(names, Collection):
            return [self.options(chosen, kind)] * count
        is_ordered = not isinstance(names, Set | Mapping)
        if not is_ordered or len(names) != count or not all(isinstance(name, str | None) for name in names):
            raise OptionError(f"adapter must be a name, or a list of one for each of the {count} texts")
        known = {name: self.options({**chosen, "adapter": name}, kind) for name in dict.fromkeys(names)}
        return [known[name] for name in names]

    def _results(
        self,
        kind: Kind,
        texts: Sequence[Text],
        chosen: Mapping[str, Any],
        targets: Sequence[Sequence[Text]] | None = None,
        log_probs: bool = False,
    ) -> list[Result]:
        texts = checked_texts(texts)
        options = self._options_of_rows(len(texts), chosen, kind)
        if targets is not None and len(targets) != len(texts):
            noun = "targets" if kind is Kind.SCORE else "lists of choices"
            raise OptionError(f"there are {len(texts)} texts and {len(targets)} {noun}: pass one of each")
        rows = [Row(text, options[row], targets[row] if targets else ()) for row, text in enumerate(texts)]
        results: list[Result] = []
        for start in range(0, len(rows), MAX_ROWS):
            try:
                results += self.answer(Call(kind, rows[start : start + MAX_ROWS], log_probs))
            except RowError as error:
                error.row += start
                error.add_note(f"It is the text at index {error.row}.")
                raise
        return results


def checked_texts(texts: Any) -> list[Text]:
    if isinstance(texts, str | bytes):
        raise OptionError("pass a list of texts, not one string")
    texts = list(texts)
    for index, text in enumerate(texts):
        if not isinstance(text, str | bytes):
            raise OptionError(f"pass a list of texts: the one at index {index} is a {type(text).__name__}")
    return texts


def _choices(choices: Any) -> tuple[str, ...]:
    if isinstance(choices, str) or not all(isinstance(x, str) and "\t" not in x for x in choices):
        raise OptionError("each text's choices must be a list of strings without tabs")
    if len(set(choices)) < len(choices):
        raise OptionError("a choice is listed twice, and would share its probability with itself")
    return tuple(choices)


def warned(results: list[Result]) -> list[Result]:
    """For a method whose answer has no place for what was lost."""
    findings = [
        finding.format(count=len(rows), total=len(results), where=f"first at index {rows[0]}")
        for finding, rows in zip(_LOSSES, Losses.of(results), strict=True)
        if rows
    ]
    if findings:
        warnings.warn("; ".join(findings), LossWarning, stacklevel=3)
    return results
