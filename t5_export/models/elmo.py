"""The neutral description of an ELMo. Its tensors keep the names and shapes of bilm-tf's HDF5 files."""

import dataclasses
from typing import Any, ClassVar, Self

from t5_export.errors import InputError
from t5_export.models import decoding as decoding_rules
from t5_export.models.base import Shape, SourceModel
from t5_export.models.decoding import Decoding

# Characters are UTF-8 bytes, and then these.
SENTENCE_START, SENTENCE_END, WORD_START, WORD_END, PADDING = range(256, 261)
CHARACTER_COUNT = 261
# bilm-tf's vocabularies read these two words as the sentence markers.
MARKER_WORDS = {"<S>": SENTENCE_START, "</S>": SENTENCE_END}
FORWARD, BACKWARD = 0, 1


@dataclasses.dataclass(frozen=True)
class ElmoArchitecture:
    character_size: int
    word_length: int  # In characters, the two word markers included.
    filters: tuple[tuple[int, int], ...]  # The width and the number of each kind.
    activation: str  # "relu" or "tanh".
    highways: int
    projection_size: int
    cell_size: int
    layers: int
    cell_clip: float | None
    projection_clip: float | None
    skip_connections: bool

    @property
    def filter_count(self) -> int:
        return sum(count for _, count in self.filters)

    @property
    def projects_words(self) -> bool:
        return self.filter_count != self.projection_size

    @property
    def projects_cells(self) -> bool:
        return self.projection_size < self.cell_size

    @property
    def layer_outputs(self) -> tuple[str, ...]:
        """TF Hub's names for the layers, bottom first."""
        return ("word_emb", *(f"lstm_outputs{number + 1}" for number in range(self.layers)))

    def tensor_shapes(self) -> dict[str, Shape]:
        found, size, cells = self.filter_count, self.projection_size, self.cell_size
        shapes: dict[str, Shape] = {"char_embed": (CHARACTER_COUNT, self.character_size)}
        for index, (width, count) in enumerate(self.filters):
            shapes[f"CNN/W_cnn_{index}"] = (1, width, self.character_size, count)
            shapes[f"CNN/b_cnn_{index}"] = (count,)
        for index in range(self.highways):
            for part in ("carry", "transform"):
                shapes[f"CNN_high_{index}/W_{part}"] = (found, found)
                shapes[f"CNN_high_{index}/b_{part}"] = (found,)
        if self.projects_words:
            shapes |= {"CNN_proj/W_proj": (found, size), "CNN_proj/b_proj": (size,)}
        for direction in (FORWARD, BACKWARD):
            for layer in range(self.layers):
                cell = cell_name(direction, layer)
                # The rows are the input's and then the state's. The columns are the gates i, j, f and o.
                shapes |= {f"{cell}/W_0": (2 * size, 4 * cells), f"{cell}/B": (4 * cells,)}
                if self.projects_cells:
                    shapes[f"{cell}/W_P_0"] = (cells, size)
        return shapes


def cell_name(direction: int, layer: int) -> str:
    return f"RNN_{direction}/RNN/MultiRNNCell/Cell{layer}/LSTMCell"


@dataclasses.dataclass(frozen=True)
class ElmoModel(SourceModel):
    family: ClassVar[str] = "elmo"

    architecture: ElmoArchitecture
    max_input_length: int = 2048  # In words.
    truncate: bool = False  # Whether a longer sentence is cut. If not, it is refused.

    def with_decoding(self, decoding: Decoding) -> Self:
        chosen = decoding_rules.given(decoding)
        length = chosen.pop("max_input_length", self.max_input_length)
        chosen.pop("truncate", None)
        if chosen:
            raise InputError(
                f"{self.source.location} is an ELMo, which generates no text.\nLeave out {', '.join(chosen)}."
            )
        truncate = decoding_rules.resolve(decoding).defaults.truncate
        return dataclasses.replace(self, max_input_length=length, truncate=truncate)

    def describe(self) -> dict[str, Any]:
        return {
            "architecture": dataclasses.asdict(self.architecture),
            "decoding": {"max_input_length": self.max_input_length, "truncate": self.truncate},
        }


@dataclasses.dataclass(frozen=True)
class Mix:
    """The output `elmo` is scale x the sum of each layer times its weight. An export records it."""

    layer_weights: tuple[float, ...]
    scale: float
