"""ELMo's forward pass in plain NumPy: one sentence at a time, with every step that bilm-tf takes."""

from collections.abc import Sequence

import numpy as np

from t5_export.models.elmo import (
    BACKWARD,
    FORWARD,
    MARKER_WORDS,
    PADDING,
    WORD_END,
    WORD_START,
    ElmoModel,
    cell_name,
)

States = dict[str, tuple[np.ndarray, np.ndarray]]  # The cells and the output of each LSTM.


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(x / 2)


def _clip(x: np.ndarray, limit: float | None) -> np.ndarray:
    return x if limit is None else np.clip(x, -limit, limit)


class NumpyElmo:
    def __init__(self, model: ElmoModel) -> None:
        self._architecture = model.architecture
        self._weights = {name: tensor.read() for name, tensor in model.tensors.items()}

    def layers(self, words: Sequence[str], states: States | None = None) -> list[np.ndarray]:
        """Each layer's vectors for the words. Given `states`, starts from them and updates them."""
        states = {} if states is None else states
        first, last = MARKER_WORDS
        vectors = self._embed([first, *words, last])
        forward = self._stack(FORWARD, vectors, states)
        backward = self._stack(BACKWARD, vectors[::-1], states)
        both = [np.concatenate([f, b[::-1]], 1) for f, b in zip(forward, backward, strict=True)]
        return [layer[1:-1] for layer in (vectors, *both)]

    def _character_ids(self, word: str) -> list[int]:
        length = self._architecture.word_length
        inner = [MARKER_WORDS[word]] if word in MARKER_WORDS else word.encode(errors="surrogateescape")
        ids = [WORD_START, *inner[: length - 2], WORD_END]
        return ids + [PADDING] * (length - len(ids))

    def _embed(self, words: Sequence[str]) -> np.ndarray:
        architecture, weights = self._architecture, self._weights
        characters = weights["char_embed"][np.array([self._character_ids(word) for word in words])]
        found = []
        for index, (width, _) in enumerate(architecture.filters):
            windows = np.lib.stride_tricks.sliding_window_view(characters, width, axis=1)
            responses = np.tensordot(windows, weights[f"CNN/W_cnn_{index}"][0], ((3, 2), (0, 1)))
            found.append((responses + weights[f"CNN/b_cnn_{index}"]).max(1))
        x = np.concatenate(found, 1)
        x = np.maximum(x, 0) if architecture.activation == "relu" else np.tanh(x)
        for scope in (f"CNN_high_{index}" for index in range(architecture.highways)):
            gate = _sigmoid(x @ weights[f"{scope}/W_carry"] + weights[f"{scope}/b_carry"])
            changed = np.maximum(x @ weights[f"{scope}/W_transform"] + weights[f"{scope}/b_transform"], 0)
            x = gate * changed + (1 - gate) * x
        return (
            x @ weights["CNN_proj/W_proj"] + weights["CNN_proj/b_proj"] if architecture.projects_words else x
        )

    def _stack(self, direction: int, inputs: np.ndarray, states: States) -> list[np.ndarray]:
        layers = []
        for layer in range(self._architecture.layers):
            outputs = self._lstm(cell_name(direction, layer), inputs, states)
            inputs = outputs + inputs if layer and self._architecture.skip_connections else outputs
            layers.append(inputs)
        return layers

    def _lstm(self, cell: str, inputs: np.ndarray, states: States) -> np.ndarray:
        architecture, weights = self._architecture, self._weights
        zeros = np.zeros(architecture.cell_size, np.float32), np.zeros_like(inputs[0])
        cells, output = states.get(cell, zeros)
        outputs = []
        for x in inputs:
            gates = np.concatenate([x, output]) @ weights[f"{cell}/W_0"] + weights[f"{cell}/B"]
            admit, new, keep, emit = np.split(gates, 4)
            cells = _clip(_sigmoid(keep + 1) * cells + _sigmoid(admit) * np.tanh(new), architecture.cell_clip)
            output = _sigmoid(emit) * np.tanh(cells)
            if architecture.projects_cells:
                output = _clip(output @ weights[f"{cell}/W_P_0"], architecture.projection_clip)
            outputs.append(output)
        states[cell] = cells, output
        return np.stack(outputs)
