"""A text export under test. It is loaded in a worker, which is sent each `Call` and sends back `Result`s."""

import collections
import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from t5_export.artifacts import loading
from t5_export.errors import InputError
from t5_export.runtime.api.calls import Call, Kind, Output, Placement, Result, Row, Token
from t5_export.runtime.api.errors import NotANumber
from t5_export.runtime.api.limits import MAX_TOP_TOKENS
from t5_export.runtime.api.options import Options, Policy
from t5_export.runtime.model import LoadedModel
from t5_export.system import files, resources
from t5_export.verification.oracles.question import OraclePrompt

Run = Callable[..., Any]  # Takes a function and its arguments, and runs it where the export is.
TopTokens = Sequence[Mapping[int, float]]  # For each step, the log-probabilities of the likeliest ids.

_ROWS_AT_ONCE = 256  # A SavedModel limits the padding of one reply.
_MOST_BYTES_LOADED_TWICE = 2**29  # Of files. T5-Small's 245 MB load in 1 s, and its generate takes 2 s.


class Broken(InputError):
    """The artifact, and not the source, is at fault."""


class Trace(NamedTuple):
    """What an export was asked to generate, and what it told of that."""

    prompt: OraclePrompt
    options: Options
    result: Result
    top: TopTokens = ()

    @property
    def output(self) -> Output:
        return self.result.outputs[0] if self.result.outputs else Output("")


class Artifact:
    """Making one unloads the last, since each holds all the weights."""

    def __init__(self, directory: str, placement: Placement, policy: Policy, run: Run) -> None:
        self.run, self._defaults, self._adapter = run, policy.defaults, ""
        self.backend, self.dtype, self.gives_ids = run(_open, directory, placement, policy)

    def with_adapter(self, name: str, defaults: Options | None = None) -> "Artifact":
        """The same loaded export, which every row asks for that adapter."""
        adapted = copy.copy(self)
        adapted._adapter, adapted._defaults = name, defaults or self._defaults
        return adapted

    def embed(self, prompts: Sequence[OraclePrompt], **fields: Any) -> list[Result]:
        return self._ask(Call(Kind.EMBED, self._rows(prompts), **fields))

    def score(self, prompts: Sequence[OraclePrompt], targets: Sequence[str], **fields: Any) -> list[Result]:
        return self._ask(Call(Kind.SCORE, self._rows(prompts, [[x] for x in targets]), **fields))

    def rank(self, prompts: Sequence[OraclePrompt], choices: Sequence[Sequence[str]]) -> list[Result]:
        return self._ask(Call(Kind.RANK, self._rows(prompts, choices)))

    def serve(self, prompts: Sequence[OraclePrompt]) -> list[Result]:
        """As serving_default: all in a batch, then the first alone, which may take another path."""
        calls = (Call(Kind.GENERATE, self._rows(part), echoes=True) for part in (prompts, prompts[:1]))
        return [result for call in calls for result in self._ask(call)]

    def generate(
        self, prompts: Sequence[OraclePrompt], options: Options, with_top: bool = False
    ) -> list[Trace]:
        rows = self._rows(prompts, options=options)
        call = Call(Kind.GENERATE, rows, log_probs=True, top_tokens=MAX_TOP_TOKENS * with_top)
        return [Trace(x, options, *found) for x, found in zip(prompts, self._ask(call, _traced), strict=True)]

    def _rows(
        self,
        prompts: Sequence[OraclePrompt],
        targets: Sequence[Sequence[str]] = (),
        options: Options | None = None,
    ) -> list[Row]:
        usual = dataclasses.replace(options or self._defaults, adapter=self._adapter)
        by_languages = {None: usual} | {
            pair: dataclasses.replace(usual, source_language=pair[0], target_language=pair[1])
            for pair in {prompt.named_languages for prompt in prompts}
            if pair
        }
        return [
            Row(prompt.text, by_languages[prompt.named_languages], own)
            for prompt, own in zip(prompts, targets or [()] * len(prompts), strict=True)
        ]

    def _ask(self, call: Call, function: Callable[[Call], list[Any]] | None = None) -> list[Any]:
        found = []
        for start in range(0, len(call.rows), _ROWS_AT_ONCE):
            part = dataclasses.replace(call, rows=call.rows[start : start + _ROWS_AT_ONCE])
            found += self.run(function or _answer, part)
        return found


_loaded: list[LoadedModel] = []  # At most one.
_for_generate: list[Future[LoadedModel]] = []  # The same SavedModel again, if any.


def unload() -> None:
    _loaded.clear()
    _for_generate.clear()


def _open(directory: str, placement: Placement, policy: Policy) -> tuple[str, str, bool]:
    """Its back end, its dtype, and whether it gives output ids. A SavedModel gets its manifest later."""
    unload()
    record = {"decoding": dataclasses.asdict(policy)}
    try:
        model = loading.open(directory, placement, record)
    except InputError as error:
        if placement.device != "cpu":  # A missing GPU is no finding about the export.
            raise
        raise Broken(str(error)) from error
    _loaded.append(model)
    if model.backend == "tensorflow" and "rank" in model.signatures:
        # A session optimizes each signature at its first call, one at a time, and generate takes the longest.
        meanwhile, size = ThreadPoolExecutor(2), files.tree_size(directory)
        meanwhile.submit(_prepared, model, "rank", "serving_default")
        has_room = size <= _MOST_BYTES_LOADED_TWICE and 4 * size + 10**9 <= resources.available_memory()
        if has_room and not policy.choices:
            again = meanwhile.submit(
                lambda: _prepared(loading.open(directory, placement, record), "generate")
            )
            _for_generate.append(again)
        meanwhile.shutdown(wait=False)
    generate = model.signatures.get("generate")
    return model.backend, model.dtype, generate is not None and "output_ids" in generate.outputs


def _prepared(model: Any, *signatures: str) -> LoadedModel:
    for name in signatures:
        with contextlib.suppress(Exception):  # The real request meets the error again.
            model.prepare(name)
    return model


def _answer(call: Call) -> list[Result]:
    (model,) = _loaded
    try:
        if _for_generate and call.kind is Kind.GENERATE and call.log_probs:
            model = _for_generate[0].result()
        model.options({}, call.kind)  # Refuses a kind that the export lacks.
        return model.answer(call)
    except (InputError, ValueError, NotANumber) as error:
        raise Broken(f"{call.kind} fails: {error}") from error


def _traced(call: Call) -> list[tuple[Result, TopTokens]]:
    tops = collections.defaultdict(list)

    def listen(row: int, token: Token) -> None:
        tops[row].append({x.id: x.log_prob for x in token.top})

    results = _answer(dataclasses.replace(call, listener=listen) if call.top_tokens else call)
    return [(result, tops[row]) for row, result in enumerate(results)]
