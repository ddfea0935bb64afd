"""What every model's description has. Sources make one and exporters take one; they never meet otherwise.

A model is picklable and holds no weights, so that it can be handed to a worker process.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np

from t5_export.errors import InputError
from t5_export.models.decoding import Decoding

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class LazyTensor:
    label: str  # The file and the name that the user knows it by.
    shape: Shape
    load: Callable[[], np.ndarray]

    def read(self) -> np.ndarray:
        """The values in float32, read anew on every call."""
        values = np.asarray(self.load(), dtype=np.float32)
        if not np.isfinite(values).all():
            raise InputError(
                f"{self.label} holds NaN or infinite values: the training diverged or the file is damaged.\n"
                "Export an earlier checkpoint."
            )
        return values


@dataclasses.dataclass(frozen=True)
class T5xRecipe:
    """What T5X's own libraries need to restore a checkpoint."""

    checkpoint: str  # Its one file, or the directory of its arrays.
    network: Mapping[str, Any]  # T5Config's arguments, as far as gin gives them.


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a model came from."""

    kind: str  # "mesh", "t5x", "huggingface" or "elmo".
    location: str  # As the user named it.
    directory: str  # Where its files are: for a hub name, the download.
    files: tuple[str, ...]  # Every file that the model depends on.
    step: int | None = None
    weights: str | None = None  # The file or adapter applied over it.
    notes: tuple[str, ...] = ()  # Whatever was assumed, substituted or overruled.
    vocabulary: str | None = None  # The Hugging Face tokenizer that the user named, as a local path.
    t5x: T5xRecipe | None = None
    # The run's gin bindings and the user's, as written, for verification to read a second time.
    saved_gin: tuple[Any, ...] = dataclasses.field(default=(), repr=False, compare=False)
    given_gin: tuple[Any, ...] = dataclasses.field(default=(), repr=False, compare=False)


@dataclasses.dataclass(frozen=True)
class SourceModel(abc.ABC):
    family: ClassVar[str]

    source: Source
    tensors: Mapping[str, LazyTensor]

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    @abc.abstractmethod
    def with_decoding(self, decoding: Decoding) -> Self:
        """The model with the user's decoding settings laid over its own."""

    @abc.abstractmethod
    def describe(self) -> dict[str, Any]:
        """The family's part of the manifest, as JSON values."""
