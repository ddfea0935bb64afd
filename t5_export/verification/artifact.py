"""A text export under test. It is loaded in a worker, and asked from here."""

import contextlib
import dataclasses
import itertools
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from t5_export.artifacts import loading
from t5_export.errors import InputError
from t5_export.runtime.api.calls import Placement
from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.options import Policy
from t5_export.runtime.api.signatures import KEY, call_of, fields_of
from t5_export.runtime.model import LoadedModel

Outputs = dict[str, Any]  # A signature's outputs for one input, without padding.
Call = Callable[..., Any]  # Takes a function and its arguments, and runs it where the export is.

_ROWS_AT_ONCE = 256  # `score` limits the padding of one reply.


class Broken(InputError):
    """The artifact, and not the source, is at fault."""


class Refused(Broken):
    """It blames the request."""


@dataclasses.dataclass(frozen=True)
class Place:
    """What to load, and what runs it."""

    directory: str
    backend: str = "auto"
    device: str = "cpu"
    dtype: str = "float32"
    # The attempts of one export share a directory.
    attempt: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)


class Artifact:
    def __init__(
        self, place: Place, call: Call, policy: Policy, languages: Mapping[str, Mapping[str, str]]
    ) -> None:
        """`languages` has the options that go with a text, where the export's defaults will not do."""
        self._place, self._call, self._policy, self._languages = place, call, policy, languages
        self._scored: dict[tuple[str, str], Outputs] = {}

    def backend(self) -> str:
        return self._call(_backend, self._place, self._policy)

    def serve(self, texts: Sequence[str]) -> list[Outputs]:
        return self._ask("serving_default", inputs=texts)

    def embed(self, texts: Sequence[str]) -> list[Outputs]:
        return self._ask("embed", inputs=texts)

    def generate(self, texts: Sequence[str], **options: Any) -> list[Outputs]:
        column = [{**options, **self._languages.get(text, {})} for text in texts]
        return self._in_parts("generate", {"inputs": texts, "options": column}, {})

    def score(self, texts: Sequence[str], targets: Sequence[str]) -> list[Outputs]:
        """Each pair is asked once: the greedy, the served and the oracle's texts are mostly the same."""
        pairs = list(zip(texts, targets, strict=True))
        new = [pair for pair in dict.fromkeys(pairs) if pair not in self._scored]
        rows = self._ask("score", inputs=[text for text, _ in new], targets=[target for _, target in new])
        self._scored |= zip(new, rows, strict=True)
        return [self._scored[pair] for pair in pairs]

    def rank(self, texts: Sequence[str], choices: Sequence[Sequence[str]]) -> list[Outputs]:
        return self._ask("rank", inputs=texts, choices=["\t".join(row) for row in choices])

    def refuses(self, text: str, like: str) -> bool:
        """Whether it refuses to embed `text`, in the languages of `like`."""
        try:
            self._in_parts("embed", {"inputs": [text]}, self._languages.get(like, {}))
        except Refused:
            return True
        return False

    def _ask(self, signature: str, **columns: Sequence[str]) -> list[Outputs]:
        """These signatures take one set of options for a whole request."""
        rows, start = [], 0
        for options, run in itertools.groupby(self._languages.get(text, {}) for text in columns["inputs"]):
            part = slice(start, start := start + len(list(run)))
            rows += self._in_parts(signature, {name: x[part] for name, x in columns.items()}, options)
        return rows

    def _in_parts(
        self, signature: str, columns: Mapping[str, Sequence[Any]], options: Mapping[str, str]
    ) -> list[Outputs]:
        rows = []
        for start in range(0, len(columns["inputs"]), _ROWS_AT_ONCE):
            part = {name: list(column[start : start + _ROWS_AT_ONCE]) for name, column in columns.items()}
            rows += self._call(_reply, self._place, self._policy, signature, part, options)
        return rows


def best_texts(generated: Sequence[Outputs]) -> list[str]:
    return [row["outputs"][0] for row in generated]


_loaded: dict[Place, LoadedModel] = {}


def load(place: Place, policy: Policy | None = None) -> LoadedModel:
    """One at a time, since each holds all the weights. A SavedModel gets its manifest only later."""
    if place not in _loaded:
        unload()
        placement = Placement(device=place.device, dtype=place.dtype, backend=place.backend)
        record = {"decoding": dataclasses.asdict(policy)} if policy else None
        _loaded[place] = model = loading.open(place.directory, placement, record)
        if model.backend == "tensorflow" and "rank" in model.signatures:
            threading.Thread(target=_prepare, args=(model, "rank", "serving_default")).start()
    return _loaded[place]


def _prepare(model: Any, *signatures: str) -> None:
    """TensorFlow optimizes a signature at its first call, on one core. These are the last to be asked."""
    for name in signatures:
        with contextlib.suppress(Exception):  # The real request meets the error again.
            model.prepare(name)


def unload() -> None:
    _loaded.clear()


def _loaded_or_broken(place: Place, policy: Policy) -> LoadedModel:
    try:
        return load(place, policy)
    except InputError as error:
        raise Broken(str(error)) from error


def _backend(place: Place, policy: Policy) -> str:
    return _loaded_or_broken(place, policy).backend


def _reply(
    place: Place, policy: Policy, signature: str, columns: dict[str, list[Any]], options: Mapping[str, str]
) -> list[Outputs]:
    model = _loaded_or_broken(place, policy)
    if signature not in model.signatures:
        raise Broken(f"it has no signature {signature}")
    keys = {KEY: columns["inputs"]} if KEY in model.signatures[signature].inputs else {}
    try:
        results = model.answer(call_of(model, signature, columns | keys, options))
    except OptionError as error:
        raise Refused(f"{signature} fails: {error}") from error
    except (InputError, ValueError) as error:
        raise Broken(f"{signature} fails: {error}") from error
    return [fields_of(model, signature, result) for result in results]
