"""Runs the float model over the built-in text and shows each matrix what it is multiplied with."""

from collections.abc import Callable

import numpy as np

from t5_export.models.model import T5Model
from t5_export.quantization import calibration_text
from t5_export.reference.transformer import NumpyT5
from t5_export.runtime.tokenizer import PAD_ID, Tokenizer

Observer = Callable[[str, np.ndarray, np.ndarray], None]  # A matrix's name, its input, and the matrix.


def observe(model: T5Model, observer: Observer) -> None:
    class Observed(NumpyT5):
        def project(self, x: np.ndarray, name: str) -> np.ndarray:
            matrix = self.weight(name)
            observer(name, x, matrix)
            return x @ matrix

    architecture, tokenizer = model.plain_architecture(), Tokenizer(model.vocabulary)
    t5 = Observed(architecture, lambda name: model.tensors[name].read())
    pairs = calibration_text.PAIRS
    encoded = t5.encode([tokenizer.encode(model.policy.prefix + text, 256)[0] for text, _ in pairs])
    if architecture.decoder_layers:
        states = t5.decode(
            [[PAD_ID, *tokenizer.encode(text, 256)[0][:-1]] for _, text in pairs], t5.remember(encoded)
        )
        observer(architecture.head_name, np.concatenate(states), t5.weight(architecture.head_name).T)
