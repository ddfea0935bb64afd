"""Verifies an ELMo export: every output of every signature against the NumPy pass."""

import contextlib
import os
from typing import Any

import numpy as np

from t5_export.artifacts import layout, loading
from t5_export.artifacts.manifest import Engine
from t5_export.errors import InputError
from t5_export.models.elmo import ElmoModel, Mix
from t5_export.reference.elmo import NumpyElmo
from t5_export.runtime.api.calls import Arrays, Placement
from t5_export.runtime.api.model import Model
from t5_export.runtime.api.signatures import KEY
from t5_export.system import files, isolation
from t5_export.verification.artifact import Broken
from t5_export.verification.report import Check, Report, of_failed_loading
from t5_export.verification.settings import VerificationSettings
from t5_export.verification.verifier import Verifier

_SENTENCES = (
    "The cat sat on the mat , and the dog lay by the door .",
    "",
    " Größe\tnaïve\u00a0日本語  🙂 ",
    "<S> " + "long" * 20 + "é </S>",
    "Yes",
)
_ROWS_PER_REQUEST = 32
# As a share of the largest expected value, or of 1. Float16 has eleven bits.
_TOLERANCE = {"float32": 2e-4, "float16": 1e-3, "int32": 0.0}
_ORACLE = "a NumPy forward pass"
_CAVEAT = "That pass shares the export's reader, so it cannot see a misread file."


class ElmoVerifier(Verifier):
    def __init__(
        self, model: ElmoModel, settings: VerificationSettings, head_start: isolation.Worker | None
    ) -> None:
        super().__init__(head_start)
        self._model, self._sentences = model, (*_SENTENCES, *settings.inputs)

    def verify(self, directory: str, engine: Engine) -> Report:
        with contextlib.closing(self._unused_worker()) as worker:
            worker.send(_compare, self._model, directory, self._sentences)
            try:
                checks = worker.receive()
            except Broken as error:
                checks = (of_failed_loading(error),)
        return Report(_ORACLE, checks, _CAVEAT, is_independent=False)


def _compare(model: ElmoModel, directory: str, sentences: tuple[str, ...]) -> tuple[Check, ...]:
    oracle = NumpyElmo(model)
    gaps: dict[str, list[tuple[float, float, str]]] = {}
    try:
        mix = Mix(**files.read_json(os.path.join(directory, layout.ELMO_MIX)))
        artifact = loading.open(directory, Placement())
        for start in range(0, len(sentences), _ROWS_PER_REQUEST):
            texts = sentences[start : start + _ROWS_PER_REQUEST]
            words = [text.split()[: model.max_input_length] for text in texts]
            expected = _expected(model, oracle, mix, words)
            for label, (signature, inputs, count) in _requests(texts, words).items():
                found = gaps.setdefault(label, [])
                for name, values in _run(artifact, signature, inputs).items():
                    wanted = expected[name][:count]
                    wanted = (
                        wanted[:, : max(map(len, words[:count]), default=0)] if wanted.ndim == 3 else wanted
                    )
                    found.append((*_gap(values, wanted), name))
    except (InputError, ValueError, TypeError) as error:
        raise Broken(str(error)) from error
    return tuple(_check(label, found) for label, found in gaps.items())


def _requests(texts: tuple[str, ...], words: list[list[str]]) -> dict[str, tuple[str, dict[str, Any], int]]:
    """By label: a signature, its inputs, and how many of the sentences those are."""
    lengths = np.array([len(row) for row in words], np.int32)
    tokens = np.full((len(words), lengths.max()), "padding", object)
    for row, found in zip(tokens, words, strict=True):
        row[: len(found)] = found
    return {
        "sentences": ("serving_default", {"inputs": texts}, len(texts)),
        "tokens": ("tokens", {"tokens": tokens, "sequence_len": lengths}, len(texts)),
        "pooled vectors": ("embed", {"inputs": texts}, len(texts)),
        "one sentence alone": ("serving_default", {"inputs": texts[:1]}, 1),
        "an empty batch": ("serving_default", {"inputs": ()}, 0),
    }


def _run(artifact: Model, signature: str, inputs: dict[str, Any]) -> Arrays:
    keys = (
        {KEY: [""] * len(next(iter(inputs.values())))} if KEY in artifact.signatures[signature].inputs else {}
    )
    return {name: x for name, x in artifact.run(signature, {**inputs, **keys}).items() if name != KEY}


def _expected(model: ElmoModel, oracle: NumpyElmo, mix: Mix, words: list[list[str]]) -> Arrays:
    lengths = np.array([len(row) for row in words])
    rows = [oracle.layers(row) for row in words]
    layers = [
        np.stack([np.pad(vectors, ((0, lengths.max() - len(vectors)), (0, 0))) for vectors in layer])
        for layer in zip(*rows, strict=True)
    ]
    mixed = mix.scale * np.tensordot(mix.layer_weights, [np.tile(layers[0], 2), *layers[1:]], 1)
    mean = mixed.sum(1) / np.maximum(lengths, 1)[:, None]
    named = dict(zip(model.architecture.layer_outputs, layers, strict=True))
    return named | {"elmo": mixed, "default": mean, "embeddings": mean, "sequence_len": lengths}


def _gap(values: np.ndarray, wanted: np.ndarray) -> tuple[float, float]:
    """The largest difference, and the largest that is allowed."""
    allowed = _TOLERANCE[values.dtype.name] * float(np.abs(wanted).max(initial=1))
    if values.shape != wanted.shape or not np.isfinite(values).all():
        return np.inf, allowed
    return float(np.abs(values - wanted).max(initial=0)), allowed


def _check(label: str, gaps: list[tuple[float, float, str]]) -> Check:
    if not gaps:
        return Check(label, False, "it has no output")
    failed = [found for found in gaps if found[0] > found[1]]
    gap, allowed, name = max(failed or gaps)
    detail = f"{name} is off by {gap:.1e}, and {allowed:.1e} is allowed" if gap else "no difference"
    return Check(label, not failed, detail)
