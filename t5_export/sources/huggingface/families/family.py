"""What a family of models has to say for itself."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from t5_export.errors import InputError
from t5_export.models.base import LazyTensor, Shape
from t5_export.runtime.description.architecture import Architecture, WeightSpec
from t5_export.sources.formats.json_settings import JsonConfig
from t5_export.sources.notes import Notes

Tensors = dict[str, LazyTensor]

EMBEDDING, HEAD, HEAD_BIAS = "shared.weight", "lm_head.weight", "final_logits_bias"
SOURCE_EMBEDDING = "encoder.embed_tokens.weight"  # It is left only where the encoder has a table of its own.
DECODER_EMBEDDING = "decoder.embed_tokens.weight"
_ACTIVATIONS = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate"), "gelu_tanh"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
}


@dataclasses.dataclass(frozen=True)
class Stored:
    """Where transformers keeps a tensor, and what turns it into the neutral one."""

    name: str
    shape: Shape
    transposed: bool = False
    added: float = 0.0  # Before the scale.
    scale: float = 1.0
    unused_rows: int = 0  # At its start.
    if_absent: Callable[[Shape], np.ndarray] | None = None  # For what transformers makes anew as it loads.


@dataclasses.dataclass(frozen=True)
class Family:
    title: str
    first_query: str  # A tensor's name, by which the model is found inside whatever wraps it.
    defaults: Mapping[str, Any]  # Those of transformers' config class that the shapes cannot show.
    architecture: Callable[[JsonConfig, Tensors, Notes], Architecture]
    stored: Callable[[WeightSpec, Architecture], Stored]
    unused_tensors: tuple[str, ...] = ()
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Other names of config keys.
    unread_keys: tuple[str, ...] = ()  # Old configs have them, and transformers does not look at them.
    starts_with_last_label: bool = False  # In training, the decoder's first input is the target's last token.
    # Patterns in the names of tensors and modules, and what the reader calls them instead.
    renames: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # For a factor that no `Architecture` holds, and that is folded into this tensor.
    folded_scale: Callable[[JsonConfig, WeightSpec], float] | None = None
    # Where the config ties, a file may lack each of these, and hold only the tensor that it names.
    tied_tensors: Mapping[str, str] = dataclasses.field(default_factory=dict)
    left_out: tuple[str, str] | None = None  # A pattern for a part that no export has, and a note on it.

    def without_left_out(self, tensors: Tensors, notes: Notes) -> Tensors:
        if not self.left_out:
            return tensors
        pattern, note = self.left_out
        kept = {name: tensor for name, tensor in tensors.items() if not re.search(pattern, name)}
        if len(kept) < len(tensors) and note not in notes:
            notes.append(note)
        return kept

    def renamed(self, name: str) -> str:
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name


def activation(config: JsonConfig, name: str) -> str:
    if name not in _ACTIVATIONS:
        raise InputError(
            f"{config.path} names the activation {name!r}, which cannot be exported.\n"
            f"Those that can are {', '.join(sorted(_ACTIVATIONS))}."
        )
    return _ACTIVATIONS[name]


def matrix_shape(tensors: Tensors, name: str, fallback: tuple[int, int]) -> Shape:
    found = tensors[name].shape if name in tensors else ()
    return found if len(found) == 2 and all(found) else fallback


def source_vocab_size(tensors: Tensors) -> int | None:
    return matrix_shape(tensors, SOURCE_EMBEDDING, (1, 1))[0] if SOURCE_EMBEDDING in tensors else None


def token_table(spec: WeightSpec) -> Stored:
    own = SOURCE_EMBEDDING if spec.stack == "encoder" else EMBEDDING
    return Stored(own if spec.part == "embedding" else HEAD, spec.shape)


def depth(config: JsonConfig, tensors: Tensors, layers: int) -> int:
    """Checks the config's number of layers, before a spec is made for each."""
    if layers > len(tensors):
        raise InputError(f"{config.path} has more layers than there are tensors.\nIs it this model's config?")
    return layers


def layer_count(tensors: Tensors, start: str) -> int:
    return len({name.removeprefix(start).partition(".")[0] for name in tensors if name.startswith(start)})


def is_tied(config: JsonConfig, tensors: Tensors, notes: Notes) -> bool:
    """A head that only copies the embedding has been dropped by now, so one that is left is its own."""
    return config.flag("tie_word_embeddings") and HEAD not in tensors


def saver_of(settings: JsonConfig) -> tuple[int, ...]:
    """The major and minor version of the transformers that wrote the file. Empty if it does not say."""
    return tuple(map(int, re.findall(r"\d{1,9}", str(settings.take("transformers_version", "")))[:2]))


def is_from_version_5(config: JsonConfig) -> bool:
    return saver_of(config) >= (5,)
