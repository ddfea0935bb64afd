"""An encoder-decoder transformer as a set of switches, and the tensors that those switches call for."""

import dataclasses
import enum
from collections.abc import Iterator
from typing import Literal

import numpy as np

from ..api.limits import MAX_LENGTH
from .pooling import Pooling

Shape = tuple[int, ...]
Stack = Literal["encoder", "decoder"]
Block = Literal["self_attention", "cross_attention", "feed_forward"]


class Role(enum.Enum):
    MATRIX = "matrix"  # [in, out]
    BIAS = "bias"  # Added to a product or to a norm's result.
    NORM = "norm"
    TOKEN_TABLE = "token table"  # [token, d_model]
    TOKEN_VECTOR = "token vector"  # [d_model]
    POSITION_TABLE = "position table"  # [position, d_model]
    POSITION_BIAS = "position bias"  # [bucket, heads]
    POOLING = "pooling"  # A matrix or a bias of the layers that follow the pooling.


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """All that anyone needs to know of a tensor, so that nobody has to parse its name."""

    role: Role
    shape: Shape
    part: str  # Such as "q", "norm" or "final_norm". A bias has its owner's.
    stack: Stack | None = None
    layer: int | None = None
    block: Block | None = None
    # For a matrix: the tensor whose last axis scales the matrix's input, and has no other effect.
    fed_by: str | None = None
    # The graphs hold matrices that share an input side by side, under this name. Likewise their biases.
    fused_into: str | None = None
    heads_axis: int | None = None  # The axis that runs over heads x d_kv.


def bias_of(name: str) -> str:
    return f"{name}.bias"


LOGIT_BIAS = bias_of("logits")


class InvalidSpec(ValueError):
    pass


class Feature(enum.Enum):
    """What a model may compute beyond T5 and BART. A back end lists those that it has."""

    UNEQUAL_STACKS = "stacks of different sizes"
    GROUPED_HEADS = "grouped heads"
    ROTARY = "rotary positions"
    WINDOW = "windowed attention"
    SCORE_CAP = "capped attention scores"
    HEAD_NORMS = "norms on queries and keys"
    GLOBAL_TOKENS = "transient global tokens"
    MERGED_ATTENTION = "merged self- and cross-attention"
    OUTPUT_NORMS = "norms on each block's output"
    LOGIT_CAP = "capped logits"
    OWN_VECTOR = "a token with a vector outside the table"


@dataclasses.dataclass(frozen=True)
class Buckets:
    """T5's relative positions: a learned bias for each head and bucket of distances."""

    count: int = 32
    max_distance: int = 128
    per_layer: bool = False  # Or else all layers of a stack use the first one's table.

    @property
    def reach(self) -> int:
        """The largest offset that has a bias of its own. No text is longer than MAX_LENGTH."""
        return min(self.max_distance, MAX_LENGTH)


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Turns entries i and i + d_kv / 2 of each query and key by position x `frequencies`[i]."""

    base: float = 10_000.0
    factor: float = 1.0  # Linear scaling: positions count for 1 / factor.

    def frequencies(self, d_kv: int) -> np.ndarray:
        """Rounded to float32 at the same points as in transformers, since far positions magnify an error."""
        exponents = np.arange(0, d_kv, 2, dtype=np.float32) / np.float32(d_kv)
        return 1 / (self.base ** exponents.astype(np.float64)).astype(np.float32) / np.float32(self.factor)


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """One layer's self-attention. Its cross-attention has the same heads and cap, and nothing else.

    Scores are never scaled: a reader folds 1/sqrt(d_kv) into the query, or into the query's norm.
    """

    num_heads: int
    kv_heads: int  # Query head h reads key-value head h // (num_heads / kv_heads).
    d_kv: int
    buckets: Buckets | None = None
    rotary: Rotary | None = None
    window: tuple[int, int] | None = None  # How many tokens a query sees to its left and to its right.
    cap: float | None = None  # A score becomes cap x tanh(score / cap), before any bias.
    head_norms: bool = False  # An RMS norm on each head's query and key, before they are turned.
    # LongT5: every query also sees one token for each whole block of this many, which is their normed sum.
    global_block: int | None = None
    # T5Gemma 2: no block for cross-attention. One softmax covers the decoder's keys and the encoder's.
    merged: bool = False

    def __post_init__(self) -> None:
        if min(self.num_heads, self.kv_heads, self.d_kv) < 1 or self.num_heads % self.kv_heads:
            raise InvalidSpec(f"num_heads, kv_heads and d_kv cannot be {self.sizes}")
        if self.rotary and self.d_kv % 2:
            raise InvalidSpec(f"rotary positions need an even d_kv, not {self.d_kv}")
        if self.window and min(self.window) < 0:
            raise InvalidSpec(f"a window cannot be {self.window}")
        if self.global_block is not None and (self.global_block < 1 or not self.buckets or not self.window):
            raise InvalidSpec("global tokens need a positive block size, buckets and a window")
        if self.global_block and (self.rotary or self.head_norms):
            raise InvalidSpec("global tokens cannot have rotary positions, or norms on their keys")

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.num_heads, self.kv_heads, self.d_kv

    def head_counts(self, parts: str) -> list[int]:
        """Of a fused matrix's parts, such as "qkv"."""
        return [self.num_heads if part == "q" else self.kv_heads for part in parts]

    @property
    def head_size(self) -> int:
        """`d_kv` in weights.bin and in the ONNX caches: a multiple of 8, with zeros for the rest."""
        return -(-self.d_kv // 8) * 8


@dataclasses.dataclass(frozen=True)
class StackSpec:
    d_model: int
    d_ff: int
    layers: tuple[AttentionSpec, ...]  # They share their sizes, buckets and global block.
    position_table: bool = False  # A vector for each of `max_positions` is added to the token's.
    embedding_scale: float = 1.0

    def __post_init__(self) -> None:
        if len({(layer.sizes, layer.buckets, layer.global_block) for layer in self.layers}) > 1:
            raise InvalidSpec("the layers of a stack must have the same heads, buckets and global block")


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The defaults are T5's."""

    vocab_size: int  # Rows of the decoder's token table, and of the output projection.
    encoder: StackSpec
    decoder: StackSpec  # It has no layers in an encoder-only model.
    activation: str  # "relu", "gelu", "gelu_tanh" or "silu".
    gated: bool
    tied: bool  # The embedding table is the output projection too.
    logit_scale: float  # Scales the final norm's result. T5's is d_model ** -0.5 when it is tied.
    logit_cap: float | None = None  # A logit becomes cap x tanh(logit / cap).
    norm_epsilon: float = 1e-6
    norm: Literal["rms", "layer"] = "rms"  # A layer norm subtracts the mean, and has a bias.
    norm_first: bool = True  # Before each block and at the end of a stack; or else after each block.
    output_norms: bool = False  # Another on what each block returns, before it is added to the residual.
    max_positions: int | None = None  # The most tokens that a stack may read.
    biases: bool = False  # On every matrix, and on the logits.
    embedding_norm: bool = False
    pooling: Pooling = Pooling()
    source_vocab_size: int | None = None  # Rows of the encoder's token table, if it has one of its own.
    # This token gets no position vector, and in the encoder it takes up no position: M2M-100's pad token.
    positionless_id: int | None = None
    # This token is read as `STACK.own_vector`, unscaled, and not from the table: T5Gemma 2's end of image.
    own_vector_id: int | None = None

    def __post_init__(self) -> None:
        if not self.encoder.layers:
            raise InvalidSpec("the encoder must have a layer")
        if (self.encoder.position_table or self.decoder.position_table) and not self.max_positions:
            raise InvalidSpec("a table of positions needs max_positions")
        if any(layer.merged for layer in self.encoder.layers):
            raise InvalidSpec("only a decoder's attention can be merged")
        if any(layer.global_block for layer in self.decoder.layers):
            raise InvalidSpec("only an encoder can have global tokens")

    @property
    def decoder_layers(self) -> int:
        return len(self.decoder.layers)

    @property
    def stacks(self) -> tuple[Stack, ...]:
        return ("encoder", "decoder") if self.decoder_layers else ("encoder",)

    @property
    def embedding_size(self) -> int:
        return self.pooling.size(self.encoder.d_model)

    @property
    def cached_floats(self) -> int:
        """The keys and values of one token, of the input or of the output, in all the decoder's layers."""
        return sum(2 * layer.kv_heads * layer.head_size for layer in self.decoder.layers)

    @property
    def head_name(self) -> str:
        return "embedding" if self.tied else "lm_head"

    def stack(self, stack: Stack) -> StackSpec:
        return self.encoder if stack == "encoder" else self.decoder

    def attention(self, stack: Stack, layer: int = 0) -> AttentionSpec:
        return self.stack(stack).layers[layer]

    def attention_of(self, spec: WeightSpec) -> AttentionSpec:
        """Of the layer that has this tensor."""
        assert spec.stack is not None and spec.layer is not None
        return self.attention(spec.stack, spec.layer)

    def features(self) -> set[Feature]:
        layers = self.encoder.layers + self.decoder.layers
        sizes = {
            (own.d_model, own.d_ff, own.embedding_scale, own.layers[0].sizes)
            for own in map(self.stack, self.stacks)
        }
        used = {
            Feature.UNEQUAL_STACKS: len(sizes) > 1,
            Feature.GROUPED_HEADS: any(layer.kv_heads != layer.num_heads for layer in layers),
            Feature.ROTARY: any(layer.rotary for layer in layers),
            Feature.WINDOW: any(layer.window for layer in layers),
            Feature.SCORE_CAP: any(layer.cap for layer in layers),
            Feature.HEAD_NORMS: any(layer.head_norms for layer in layers),
            Feature.GLOBAL_TOKENS: any(layer.global_block for layer in layers),
            Feature.MERGED_ATTENTION: any(layer.merged for layer in layers),
            Feature.OUTPUT_NORMS: self.output_norms,
            Feature.LOGIT_CAP: bool(self.logit_cap),
            Feature.OWN_VECTOR: self.own_vector_id is not None,
        }
        return {feature for feature in Feature if used[feature]}

    def stored_shape(self, spec: WeightSpec) -> Shape:
        """In weights.bin, before fusion and rounding."""
        shape = list(spec.shape)
        if spec.heads_axis is not None:
            attention = self.attention_of(spec)
            shape[spec.heads_axis] = shape[spec.heads_axis] // attention.d_kv * attention.head_size
        if spec.role is Role.POSITION_BIAS and (buckets := self.attention_of(spec).buckets):
            shape[0] = 2 * buckets.reach + 1
        return tuple(shape)

    def table_name(self, stack: Stack) -> str:
        """Of the token table that the stack reads."""
        return "encoder.embedding" if stack == "encoder" and self.source_vocab_size else "embedding"

    def blocks(self, stack: Stack, layer: int) -> tuple[Block, ...]:
        """What the layer does, in order."""
        if stack == "encoder" or self.attention(stack, layer).merged:
            return ("self_attention", "feed_forward")
        return ("self_attention", "cross_attention", "feed_forward")

    def position_bias_name(self, stack: Stack, layer: int, part: str = "position_bias") -> str:
        """Of the table that the layer reads, if it has buckets. The other `part` is "global_bias"."""
        buckets = self.attention(stack, layer).buckets
        return f"{stack}.{layer if buckets and buckets.per_layer else 0}.self_attention.{part}"

    def tensors(self) -> dict[str, WeightSpec]:
        """Every tensor that the model has."""
        found = {}
        for name, spec in self._tensors_without_biases():
            found[name] = spec
            if (spec.role is Role.MATRIX and self.biases) or (
                spec.role is Role.NORM and self.norm == "layer" and spec.heads_axis is None
            ):
                found[bias_of(name)] = _bias(spec)
        if self.decoder_layers and self.biases:
            found[LOGIT_BIAS] = WeightSpec(Role.BIAS, (self.vocab_size,), "logits")
        for index, (name, shape) in enumerate(self.pooling.matrix_shapes(self.encoder.d_model).items()):
            found[name] = WeightSpec(Role.POOLING, shape, "dense", layer=index)
            found[bias_of(name)] = WeightSpec(Role.POOLING, shape[1:], "dense", layer=index)
        return found

    def fused_roles(self) -> dict[str, str]:
        return {spec.fused_into or name: spec.role.value for name, spec in self.tensors().items()}

    def tensor_shapes(self) -> dict[str, Shape]:
        return {name: spec.shape for name, spec in self.tensors().items()}

    def _tensors_without_biases(self) -> Iterator[tuple[str, WeightSpec]]:
        table = (self.vocab_size, self.stack(self.stacks[-1]).d_model)
        yield "embedding", WeightSpec(Role.TOKEN_TABLE, table, "embedding")
        if self.source_vocab_size:
            own = (self.source_vocab_size, self.encoder.d_model)
            yield self.table_name("encoder"), WeightSpec(Role.TOKEN_TABLE, own, "embedding", "encoder")
        for stack in self.stacks:
            yield from self._stack_tensors(stack)
        if self.decoder_layers:
            fed_by = "decoder.final_norm" if self.norm_first else None
            yield self.head_name, WeightSpec(Role.TOKEN_TABLE, table, self.head_name, fed_by=fed_by)

    def _stack_tensors(self, stack: Stack) -> Iterator[tuple[str, WeightSpec]]:
        own, first = self.stack(stack), self.attention(stack)
        if self.own_vector_id is not None:
            yield f"{stack}.own_vector", WeightSpec(Role.TOKEN_VECTOR, (own.d_model,), "own_vector", stack)
        if own.position_table and self.max_positions:
            shape = (self.max_positions, own.d_model)
            yield f"{stack}.positions", WeightSpec(Role.POSITION_TABLE, shape, "positions", stack)
        if first.buckets:
            shape = (first.buckets.count, first.num_heads)
            for layer in range(len(own.layers) if first.buckets.per_layer else 1):
                for part in ("position_bias", "global_bias") if first.global_block else ("position_bias",):
                    spec = WeightSpec(Role.POSITION_BIAS, shape, part, stack, layer, "self_attention")
                    yield self.position_bias_name(stack, layer, part), spec
        for part, is_there in (("embedding_norm", self.embedding_norm), ("final_norm", self.norm_first)):
            if is_there:
                yield f"{stack}.{part}", WeightSpec(Role.NORM, (own.d_model,), part, stack)
        for layer, attention in enumerate(own.layers):
            for block in self.blocks(stack, layer):
                yield from self._block_tensors(stack, layer, block)
            if attention.merged:
                yield from self._block_tensors(stack, layer, "cross_attention")

    def _block_tensors(self, stack: Stack, layer: int, block: Block) -> Iterator[tuple[str, WeightSpec]]:
        prefix, attention = f"{stack}.{layer}.{block}", self.attention(stack, layer)
        width, d_ff = self.stack(stack).d_model, self.stack(stack).d_ff
        inner, kv_inner = attention.num_heads * attention.d_kv, attention.kv_heads * attention.d_kv
        # A norm that comes after a block makes the residual too, so it cannot scale one input alone.
        own_norm, encoder_norm = (f"{prefix}.norm", "encoder.final_norm") if self.norm_first else (None, None)

        def norm(part: str, size: int = width, heads_axis: int | None = None) -> tuple[str, WeightSpec]:
            spec = WeightSpec(Role.NORM, (size,), part, stack, layer, block, heads_axis=heads_axis)
            return f"{prefix}.{part}", spec

        def matrix(
            part: str, shape: Shape, fed_by: str | None, fused: str = "", heads_axis: int | None = None
        ) -> tuple[str, WeightSpec]:
            fused_into = f"{prefix}.{fused or part}"
            spec = WeightSpec(Role.MATRIX, shape, part, stack, layer, block, fed_by, fused_into, heads_axis)
            return f"{prefix}.{part}", spec

        def memory() -> Iterator[tuple[str, WeightSpec]]:
            return (matrix(part, (self.encoder.d_model, kv_inner), encoder_norm, "kv", 1) for part in "kv")

        if block == "cross_attention" and attention.merged:
            # A reader repeats the layer's own tensors here, so that each is rounded for its own input.
            yield from memory()
            if attention.head_norms:
                yield norm("k_norm", attention.d_kv, 0)
            return
        yield norm("norm")
        if self.output_norms:
            yield norm("output_norm")
        if block == "feed_forward":
            # The activation is applied to wi's product; wi_linear's is the other factor of a gated layer.
            yield matrix("wi", (width, d_ff), own_norm)
            scales_hidden = f"{prefix}.wi" if self.activation == "relu" else None
            if self.gated:
                yield matrix("wi_linear", (width, d_ff), own_norm, fused="wi")
                scales_hidden = f"{prefix}.wi_linear"
            yield matrix("wo", (d_ff, width), scales_hidden)
            return
        if block == "cross_attention":
            yield matrix("q", (width, inner), own_norm, "q", 1)
            yield from memory()
        else:
            fed_by = None if attention.global_block else own_norm  # It makes the global tokens too.
            for part, size in zip("qkv", (inner, kv_inner, kv_inner), strict=True):
                yield matrix(part, (width, size), fed_by, "qkv", 1)
            if attention.head_norms:
                yield from (norm(part, attention.d_kv, 0) for part in ("q_norm", "k_norm"))
            if attention.global_block:
                yield norm("global_norm")
        has_own_values = inner == kv_inner and not attention.merged
        yield matrix("o", (inner, width), f"{prefix}.v" if has_own_values else None, heads_axis=0)


def _bias(owner: WeightSpec) -> WeightSpec:
    return dataclasses.replace(
        owner,
        role=Role.BIAS,
        shape=owner.shape[-1:],
        fed_by=None,
        fused_into=owner.fused_into and bias_of(owner.fused_into),
        heads_axis=0 if owner.heads_axis == 1 else None,
    )
