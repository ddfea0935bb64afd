"""Runs the float model over the built-in text and shows each matrix what it is multiplied with."""

import itertools
from collections.abc import Callable

import numpy as np

from t5_export.models.text import Seq2SeqModel
from t5_export.quantization import calibration_text
from t5_export.reference.transformer import NumpyTransformer
from t5_export.runtime.api.languages import Direction
from t5_export.runtime.text.tokenizer import Tokenizer

Observer = Callable[[str, np.ndarray, np.ndarray], None]  # A matrix's name, its input, and the matrix.


def observe(model: Seq2SeqModel, observer: Observer) -> None:
    class Observed(NumpyTransformer):
        def multiply(self, x: np.ndarray, name: str) -> np.ndarray:
            matrix = self.weight(name)
            if len(x):  # A short text makes no global tokens.
                observer(name, x, matrix)
            return x @ matrix

    architecture, tokenizer = model.architecture, Tokenizer(model.vocabulary)
    t5 = Observed(architecture, lambda name: model.tensors[name].read())
    pairs, longest = calibration_text.PAIRS, min(256, architecture.max_positions or 256)
    ways = list(itertools.islice(itertools.cycle(_directions(model)), len(pairs)))
    encoded = t5.encode(
        [
            tokenizer.encode(way.prefix + text, longest, frame=way.source)[0]
            for way, (text, _) in zip(ways, pairs, strict=True)
        ]
    )
    if architecture.decoder_layers:
        fed = [
            [
                model.vocabulary.special.in_direction(way).start,
                *tokenizer.encode(text, longest, True, way.target)[0][:-1],
            ]
            for way, (_, text) in zip(ways, pairs, strict=True)
        ]
        states = t5.decode(fed, t5.project_memory(encoded))
        observer(architecture.head_name, np.concatenate(states), t5.weight(architecture.head_name).T)


def _directions(model: Seq2SeqModel) -> list[Direction]:
    """A translator is shown the export's own languages, and others where a request would choose them."""
    policy, languages = model.policy, model.policy.languages
    source, target = policy.defaults.source_language, policy.defaults.target_language
    pairs = languages.examples() if languages.is_required else [("", "")]
    return [languages.direction(source or read, target or written, policy.prefix) for read, written in pairs]
