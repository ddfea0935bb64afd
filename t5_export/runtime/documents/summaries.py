"""Summarizes texts of any length: in parts that the model can read, and then those parts' summaries."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..api.calls import Call, Kind, Result, Row, Text
from ..api.cancellation import cancellable
from ..api.errors import OptionError, RowError
from ..api.limits import MAX_ROWS
from ..api.model import Model
from ..api.options import READING_OPTIONS, Options, Policy, spaced_prefix
from ..api.signatures import as_str
from . import sentences

_LEAST_SHRINKING = 0.9  # Of each round's tokens, so that all rounds together take linear time.


class _Piece(NamedTuple):
    text: str
    tokens: int  # Without the prefix and the special tokens.


class Summarizer:
    """A model with one job's prefix and options."""

    def __init__(self, model: Model, prefix: str | None, chosen: Mapping[str, Any]) -> None:
        if chosen.get("truncate"):
            raise OptionError("a summary reads all of a long text, and never cuts it: leave out truncate")
        self._model, self._options = model, model.options(chosen)
        self._prefix = _prefix_of(model.policy, self._options, prefix)
        # These shape the answer, which a part's summary is not.
        self._for_parts = dataclasses.replace(self._options, target_prefix="", regex="", json_schema="")
        self._counting = model.options({x: chosen.get(x) for x in READING_OPTIONS} | {"truncate": True})
        self._language = self._options.source_language.replace("_", "-").lower().partition("-")[0] or "en"
        [empty] = self._read([""])
        if empty.input_tokens is None:
            raise OptionError(
                "this SavedModel does not count tokens, so a text could be cut unseen: "
                "export it with --engine=native or --target=onnx"
            )
        self._overhead = empty.input_tokens

    def results(self, texts: Sequence[Text]) -> list[Result]:
        """Each has the losses of all its rounds. A round is one batch for all the texts."""
        results = [Result() for _ in texts]
        pending, most = dict(enumerate(map(as_str, texts))), dict[int, float]()
        while pending:
            rows: list[tuple[int, Row]] = []
            for (number, text), read in zip(pending.items(), self._read([*pending.values()]), strict=True):
                parts = self._parts(text) if read.truncated else [_Piece(text, 0)]
                if (tokens := sum(part.tokens for part in parts)) > most.get(number, tokens):
                    raise RowError(
                        "the summaries of its parts are hardly shorter than the parts: "
                        "lower max_decode_length, or check that the model and the prefix summarize",
                        number,
                    )
                most[number] = _LEAST_SHRINKING * tokens
                options = self._for_parts if len(parts) > 1 else self._options
                rows += [(number, Row(self._prefix + part.text, options)) for part in parts]
            pending = dict(self._summarize(rows, results))
        return results

    def _summarize(self, rows: list[tuple[int, Row]], results: list[Result]) -> Iterator[tuple[int, str]]:
        """Yields the texts that need another round."""
        answers = zip(rows, self._ask(Kind.GENERATE, [row for _, row in rows]), strict=True)
        for number, own in itertools.groupby(answers, lambda answer: answer[0][0]):
            found, result = [answer for _, answer in own], results[number]
            if error := next((x.error for x in found if x.error), None):
                raise RowError(error, number)
            result.unknown_tokens += sum(x.unknown_tokens for x in found)
            result.finished &= all(x.finished for x in found)
            if len(found) > 1:
                yield number, " ".join(x.text for x in found)
            else:
                result.outputs, result.output_tokens = found[0].outputs, found[0].output_tokens
                result.breaks_rule = found[0].breaks_rule

    def _parts(self, text: str) -> list[_Piece]:
        pieces = self._fitting([text[start:end] for start, end in sentences.ranges(text, self._language)])
        # A word can take one token more in another place.
        room = self._model.policy.max_input_length - self._overhead - 1
        cuts = _even_cuts([piece.tokens for piece in pieces], room)
        parts = (
            "".join(x.text for x in pieces[start:end]).strip() for start, end in itertools.pairwise(cuts)
        )
        return self._fitting([*filter(None, parts)] or [""])

    def _fitting(self, texts: list[str]) -> list[_Piece]:
        """The texts, each halved until the model reads it whole."""
        pieces = []
        for text, read in zip(texts, self._read(texts), strict=True):
            if not read.truncated:
                pieces.append(_Piece(text, max((read.input_tokens or 0) - self._overhead, 1)))
            elif len(text) > 1:
                middle = sentences.halfway(text, 0, len(text)) or len(text) // 2
                pieces += self._fitting([text[:middle], text[middle:]])
            else:
                raise OptionError("the prefix leaves no room for a text within max_input_length: shorten it")
        return pieces

    def _read(self, texts: list[str]) -> list[Result]:
        found = self._ask(Kind.TOKENIZE, [Row(self._prefix + x, self._counting) for x in cancellable(texts)])
        if error := next((x.error for x in found if x.error), None):
            raise OptionError(error)
        return found

    def _ask(self, kind: Kind, rows: list[Row]) -> list[Result]:
        calls = (Call(kind, rows[i : i + MAX_ROWS], row_errors=True) for i in range(0, len(rows), MAX_ROWS))
        return [result for call in calls for result in self._model.answer(call)]


def _even_cuts(sizes: list[int], room: int) -> list[int]:
    """Into the fewest runs that fit the room, each as near to its share of the rest as it can be."""
    ends = [0, *itertools.accumulate(sizes)]
    earliest = [len(sizes)]  # From the last cut back: where it can be if all runs after it are full.
    while earliest[-1]:
        earliest.append(min(bisect.bisect_left(ends, ends[earliest[-1]] - room), earliest[-1] - 1))
    cuts = [0]
    for runs_left in range(len(earliest) - 1, 0, -1):
        done = ends[cuts[-1]]
        even = bisect.bisect_right(ends, done + min((ends[-1] - done) / runs_left, room)) - 1
        cuts.append(max(even, earliest[runs_left - 1], cuts[-1] + 1))
    return cuts


def _prefix_of(policy: Policy, options: Options, given: str | None) -> str:
    """What goes before each text, after the export's own prefix."""
    if given is not None and not isinstance(given, str):
        raise OptionError(f"prefix must be text, not {given!r:.40}")
    if policy.choices:
        raise OptionError("this export answers with one of its choices, so it cannot summarize")
    if policy.prefix and given is not None and given.strip() != policy.prefix.strip():
        raise OptionError(
            f"this export puts {policy.prefix!r} before every input, and prefix cannot replace that: "
            "leave it out, or export again without one"
        )
    prefix = "" if policy.prefix else policy.summary_prefix if given is None else spaced_prefix(given)
    if policy.translates(options, (policy.prefix + (prefix or "")).encode(errors="replace")):
        raise OptionError("with this prefix and these languages the export translates: use translate")
    if prefix is None and any(pair.prefix for pair in policy.languages.pairs):
        raise OptionError("this export is told its task by a prefix: give one, such as 'summarize: '")
    return prefix or ""
