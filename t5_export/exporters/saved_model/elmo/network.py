"""ELMo's arithmetic in TensorFlow. It does no work twice and none on padding.

Words come packed: the first word of every sentence, then every second word, and so on, with the longest
sentence first, so that the sentences still running at each step are the first few.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from t5_export.models import elmo as elmo_model
from t5_export.models.elmo import BACKWARD, FORWARD, MARKER_WORDS, ElmoModel, cell_name
from t5_export.system import progress


class State(NamedTuple):
    cells: tf.Tensor
    output: tf.Tensor


class ElmoNetwork(tf.Module):
    def __init__(self, model: ElmoModel) -> None:
        super().__init__()
        self._architecture = model.architecture
        self.weights: dict[str, tf.Variable] = {}
        for name in progress.track(list(model.tensors), "weights"):
            values = model.tensors[name].read()
            if name.endswith("/W_0"):
                for part, half in zip(("input", "state"), np.split(values, 2), strict=True):
                    self._add(f"{name}_{part}", half)
            elif name.endswith("/B"):
                # TensorFlow's LSTMCell adds 1 to the forget gate at every step.
                self._add(name, values + np.repeat(np.array([0, 0, 1, 0], np.float32), len(values) // 4))
            else:
                self._add(name, values)
        for direction, marker in zip((FORWARD, BACKWARD), MARKER_WORDS, strict=True):
            self._add_first_states(direction, marker)

    def _add(self, name: str, values: np.ndarray | tf.Tensor) -> None:
        self.weights[name] = tf.Variable(values, trainable=False, name=name)

    def _add_first_states(self, direction: int, marker: str) -> None:
        """Every sentence begins with the same marker, so that step is taken once, here.

        Nothing reads the step on the marker at the other end, which is never taken.
        """
        architecture = self._architecture
        inputs = self.embed_words(tf.constant([marker]))
        zeros = State(tf.zeros([1, architecture.cell_size]), tf.zeros([1, architecture.projection_size]))
        for layer in range(architecture.layers):
            cell = cell_name(direction, layer)
            state = self._step(cell, self._input_gates(cell, inputs), zeros)
            self._add(f"{cell}/first_cells", state.cells)
            self._add(f"{cell}/first_output", state.output)
            inputs = self._skip(layer, inputs, state.output)

    def layers(self, words: tf.Tensor, running: tf.Tensor, reversal: tf.Tensor) -> list[tf.Tensor]:
        """Each layer's vectors for packed words.

        `running` counts the sentences at each step, and `reversal` turns every sentence around.
        """
        distinct, places = tf.unique(words)
        vectors = self.embed_words(distinct)
        forward = self._stack(FORWARD, vectors, places, running)
        backward = self._stack(BACKWARD, vectors, tf.gather(places, reversal), running)
        both = [tf.concat([f, tf.gather(b, reversal)], 1) for f, b in zip(forward, backward, strict=True)]
        return [tf.gather(vectors, places), *both]

    def embed_words(self, words: tf.Tensor) -> tf.Tensor:
        architecture, weights = self._architecture, self.weights
        characters = tf.gather(weights["char_embed"], self._character_ids(words))[:, None]
        found = [
            tf.reduce_max(tf.nn.conv2d(characters, weights[f"CNN/W_cnn_{index}"], 1, "VALID"), (1, 2))
            + weights[f"CNN/b_cnn_{index}"]
            for index in range(len(architecture.filters))
        ]
        x = (tf.nn.relu if architecture.activation == "relu" else tf.tanh)(tf.concat(found, 1))
        for index in range(architecture.highways):
            gate = tf.sigmoid(self._dense(x, f"CNN_high_{index}", "carry"))
            x += gate * (tf.nn.relu(self._dense(x, f"CNN_high_{index}", "transform")) - x)
        return self._dense(x, "CNN_proj", "proj") if architecture.projects_words else x

    def _dense(self, x: tf.Tensor, scope: str, name: str) -> tf.Tensor:
        return tf.nn.bias_add(x @ self.weights[f"{scope}/W_{name}"], self.weights[f"{scope}/b_{name}"])

    def _character_ids(self, words: tf.Tensor) -> tf.Tensor:
        most = self._architecture.word_length - 2
        words = tf.strings.substr(words, 0, most + len(max(MARKER_WORDS, key=len)))
        ids = tf.cast(tf.io.decode_raw(words, tf.uint8, fixed_length=most), tf.int32)
        lengths = tf.minimum(tf.strings.length(words), most)[:, None]
        for word, marker in MARKER_WORDS.items():
            is_marker = tf.equal(words, word)[:, None]
            ids, lengths = tf.where(is_marker, marker, ids), tf.where(is_marker, 1, lengths)
        ids = tf.pad(ids, [[0, 0], [1, 1]], constant_values=elmo_model.WORD_START)
        columns = tf.range(most + 2)
        ending = tf.where(tf.equal(columns, lengths + 1), elmo_model.WORD_END, elmo_model.PADDING)
        # Past one whole window of padding, more of it cannot change a maximum.
        widest = max(width for width, _ in self._architecture.filters)
        return tf.where(columns <= lengths, ids, ending)[:, : tf.reduce_max(lengths) + 2 + widest]

    def _stack(
        self, direction: int, vectors: tf.Tensor, places: tf.Tensor, running: tf.Tensor
    ) -> list[tf.Tensor]:
        outputs = []
        for layer in range(self._architecture.layers):
            cell = cell_name(direction, layer)
            found = self._lstm(cell, self._input_gates(cell, vectors), places, running)
            vectors, places = self._skip(layer, vectors, found), tf.range(tf.size(places))
            outputs.append(vectors)
        return outputs

    def _skip(self, layer: int, inputs: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return outputs + inputs if layer and self._architecture.skip_connections else outputs

    def _input_gates(self, cell: str, inputs: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(inputs @ self.weights[f"{cell}/W_0_input"], self.weights[f"{cell}/B"])

    def _lstm(self, cell: str, input_gates: tf.Tensor, places: tf.Tensor, running: tf.Tensor) -> tf.Tensor:
        starts = tf.cumsum(running, exclusive=True)
        size = self._architecture.projection_size
        outputs = tf.TensorArray(tf.float32, tf.size(running), element_shape=[None, size], infer_shape=False)

        def advance(step: tf.Tensor, state: State, outputs: tf.TensorArray) -> tuple:
            start, count = starts[step], running[step]
            gates = tf.gather(input_gates, places[start : start + count])
            state = self._step(cell, gates, State(state.cells[:count], state.output[:count]))
            return step + 1, state, outputs.write(step, state.output)

        # One row, which the first step broadcasts.
        first = State(*(self.weights[f"{cell}/first_{part}"].read_value() for part in State._fields))
        shapes = State(*(tf.TensorShape([None, part.shape[1]]) for part in first))
        return tf.while_loop(
            lambda step, *_: step < tf.size(running),
            advance,
            (0, first, outputs),
            shape_invariants=(tf.TensorShape([]), shapes, tf.TensorShape(None)),
        )[2].concat()

    def _step(self, cell: str, input_gates: tf.Tensor, state: State) -> State:
        architecture = self._architecture
        gates = input_gates + state.output @ self.weights[f"{cell}/W_0_state"]
        admit, new, keep, emit = tf.split(gates, 4, axis=1)
        cells = tf.sigmoid(keep) * state.cells + tf.sigmoid(admit) * tf.tanh(new)
        cells = _clip(cells, architecture.cell_clip)
        output = tf.sigmoid(emit) * tf.tanh(cells)
        if architecture.projects_cells:
            output = _clip(output @ self.weights[f"{cell}/W_P_0"], architecture.projection_clip)
        return State(cells, output)


def _clip(x: tf.Tensor, limit: float | None) -> tf.Tensor:
    return x if limit is None else tf.clip_by_value(x, -limit, limit)
