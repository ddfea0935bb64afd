"""The neutral description of a model. Sources make one and exporters take one; they never meet otherwise.

A model is picklable and holds no weights, so that it can be handed to a worker process.
"""

import abc
import dataclasses
import hashlib
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np

from t5_export.errors import InputError
from t5_export.models import decoding as decoding_rules
from t5_export.models.decoding import Decoding
from t5_export.runtime.options import Policy
from t5_export.runtime.tokenizer import Vocabulary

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
class Source:
    """Where a model came from."""

    kind: str  # "mesh", "huggingface" or "elmo".
    location: str  # As the user named it.
    directory: str  # Where its files are: for a hub name, the download.
    files: tuple[str, ...]  # Every file that the model depends on.
    step: int | None = None
    weights: str | None = None  # The file or adapter applied over it.
    notes: tuple[str, ...] = ()  # Whatever was assumed, substituted or overruled.
    vocabulary: str | None = None  # The file or directory that a Hugging Face tokenizer was read from.


@dataclasses.dataclass(frozen=True)
class Model(abc.ABC):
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


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Plain T5, which is what the native graph, the ONNX graphs and the NumPy pass compute."""

    vocab_size: int  # Rows of the embedding table.
    d_model: int
    d_kv: int
    num_heads: int
    d_ff: int
    encoder_layers: int
    decoder_layers: int  # 0 for an encoder-only model.
    activation: str  # "relu", "gelu", "gelu_tanh" or "silu".
    gated: bool
    tied: bool  # The embedding table is the output projection too.
    logit_scale: float  # Usually d_model ** -0.5 when tied, and 1 when not.
    position_bias_per_layer: bool = False
    position_buckets: int = 32
    position_max_distance: int = 128
    norm_epsilon: float = 1e-6

    @property
    def inner_size(self) -> int:
        return self.num_heads * self.d_kv

    @property
    def head_name(self) -> str:
        return "embedding" if self.tied else "lm_head"

    def position_bias_name(self, stack: str, layer: int) -> str:
        return f"{stack}.{layer if self.position_bias_per_layer else 0}.self_attention.position_bias"

    def tensor_shapes(self) -> dict[str, Shape]:
        """Every tensor that the model has. Matrices are [in, out], and token tables [token, d_model]."""
        width, inner = self.d_model, self.inner_size
        attention = {"norm": (width,), "o": (inner, width)} | dict.fromkeys("qkv", (width, inner))
        # The activation is applied to wi's product; wi_linear's is the other factor of a gated layer.
        feed_forward = {"norm": (width,), "wi": (width, self.d_ff), "wo": (self.d_ff, width)}
        if self.gated:
            feed_forward["wi_linear"] = (width, self.d_ff)
        shapes: dict[str, Shape] = {"embedding": (self.vocab_size, width)}
        for stack, depth in (("encoder", self.encoder_layers), ("decoder", self.decoder_layers)):
            blocks = {"self_attention": attention, "feed_forward": feed_forward}
            if stack == "decoder":
                blocks["cross_attention"] = attention
            for layer in range(depth):
                shapes[self.position_bias_name(stack, layer)] = (self.position_buckets, self.num_heads)
                for block, parts in blocks.items():
                    shapes |= {f"{stack}.{layer}.{block}.{part}": shape for part, shape in parts.items()}
                shapes[f"{stack}.final_norm"] = (width,)
        if self.decoder_layers:
            shapes[self.head_name] = (self.vocab_size, width)
        return shapes


@dataclasses.dataclass(frozen=True)
class MeshRecipe:
    """What the real Mesh-TF needs to build a checkpoint's model again."""

    checkpoint: str  # The prefix of its files.
    gin_config: str  # Only what builds the model: no import, task, path or decoding setting.
    model_type: str
    variables: Mapping[str, Shape] = dataclasses.field(repr=False)  # The weights, by their own names.
    vocab_size: int  # Rows of the embedding table.
    # The vocabulary as seqio takes it: the file before sentinels are added (None is bytes), and how many.
    sentencepiece_model: bytes | None = dataclasses.field(repr=False)
    extra_ids: int
    module_imports: tuple[str, ...] = ()  # The user's own, where the config names layers from them.


@dataclasses.dataclass(frozen=True)
class T5Model(Model):
    """With no architecture, only Mesh-TF can run it, and `tensors` go by the checkpoint's own names."""

    family: ClassVar[str] = "t5"

    architecture: Architecture | None
    vocabulary: Vocabulary
    decoding: Decoding  # Starts as the source's own settings, which never include sampling.
    mesh: MeshRecipe | None = None
    beyond_plain_t5: str = ""  # Why there is no architecture, such as "it has talking heads".

    @property
    def policy(self) -> Policy:
        return decoding_rules.resolve(self.decoding)

    def plain_architecture(self) -> Architecture:
        if self.architecture is None:
            raise InputError(
                f"only Mesh-TF itself can run {self.source.location}, because {self.beyond_plain_t5}.\n"
                "Export it as a float SavedModel with --engine=estimator."
            )
        return self.architecture

    def with_decoding(self, decoding: Decoding) -> Self:
        combined = decoding_rules.overlay(decoding, self.decoding)
        decoding_rules.resolve(combined)
        return dataclasses.replace(self, decoding=combined)

    def describe(self) -> dict[str, Any]:
        pieces = self.vocabulary.sentencepiece_model or b""
        return {
            "architecture": self.architecture and dataclasses.asdict(self.architecture),
            "vocabulary": {
                "convention": self.vocabulary.convention,
                "size": self.vocabulary.size,
                "sha256": hashlib.sha256(pieces + repr(self.vocabulary).encode()).hexdigest(),
            },
            "decoding": dataclasses.asdict(self.policy),
            "mesh_gin_config": self.mesh and self.mesh.gin_config,
        }
