"""An encoder-decoder transformer as a set of switches, and the tensors that those switches call for."""

import dataclasses
import enum
from collections.abc import Iterator
from typing import Literal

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


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The defaults are T5's. Attention is never scaled: a reader folds 1/sqrt(d_kv) into the query."""

    vocab_size: int  # Rows of the decoder's token table, and of the output projection.
    d_model: int
    d_kv: int
    num_heads: int
    d_ff: int
    encoder_layers: int
    decoder_layers: int  # 0 for an encoder-only model.
    activation: str  # "relu", "gelu", "gelu_tanh" or "silu".
    gated: bool
    tied: bool  # The embedding table is the output projection too.
    logit_scale: float  # Scales the final norm's result. T5's is d_model ** -0.5 when it is tied.
    position_bias_per_layer: bool = False
    position_buckets: int = 32
    position_max_distance: int = 128
    norm_epsilon: float = 1e-6
    norm: Literal["rms", "layer"] = "rms"  # A layer norm subtracts the mean, and has a bias.
    norm_first: bool = True  # Before each block and at the end of a stack; or else after each block.
    max_positions: int | None = None  # Rows of each stack's position table. None is relative buckets.
    biases: bool = False  # On every matrix, and on the logits.
    embedding_norm: bool = False
    embedding_scale: float = 1.0
    pooling: Pooling = Pooling()
    source_vocab_size: int | None = None  # Rows of the encoder's token table, if it has one of its own.
    # This token gets no position vector, and in the encoder it takes up no position: M2M-100's pad token.
    positionless_id: int | None = None

    @property
    def head_size(self) -> int:
        """`d_kv` in weights.bin and in the graphs' caches: a multiple of 8, with zeros for the rest."""
        return -(-self.d_kv // 8) * 8

    @property
    def embedding_size(self) -> int:
        return self.pooling.size(self.d_model)

    @property
    def inner_size(self) -> int:
        return self.num_heads * self.d_kv

    @property
    def head_name(self) -> str:
        return "embedding" if self.tied else "lm_head"

    @property
    def position_reach(self) -> int:
        """The largest offset that has a position bias of its own. No text is longer than MAX_LENGTH."""
        return min(self.position_max_distance, MAX_LENGTH)

    def table_name(self, stack: Stack) -> str:
        """Of the token table that the stack reads."""
        return "encoder.embedding" if stack == "encoder" and self.source_vocab_size else "embedding"

    def depth(self, stack: Stack) -> int:
        return self.encoder_layers if stack == "encoder" else self.decoder_layers

    def blocks(self, stack: Stack) -> tuple[Block, ...]:
        """What each layer of the stack does, in order."""
        if stack == "encoder":
            return ("self_attention", "feed_forward")
        return ("self_attention", "cross_attention", "feed_forward")

    def position_bias_name(self, stack: Stack, layer: int) -> str:
        return f"{stack}.{layer if self.position_bias_per_layer else 0}.self_attention.position_bias"

    def position_bias_names(self, stack: Stack) -> list[str]:
        """Each table once, and none where positions are absolute."""
        layers = range(0 if self.max_positions else self.depth(stack))
        return list(dict.fromkeys(self.position_bias_name(stack, layer) for layer in layers))

    def tensors(self) -> dict[str, WeightSpec]:
        """Every tensor that the model has."""
        found = {}
        for name, spec in self._tensors_without_biases():
            found[name] = spec
            if (spec.role is Role.MATRIX and self.biases) or (
                spec.role is Role.NORM and self.norm == "layer"
            ):
                found[bias_of(name)] = _bias(spec)
        if self.decoder_layers and self.biases:
            found[LOGIT_BIAS] = WeightSpec(Role.BIAS, (self.vocab_size,), "logits")
        for index, (name, shape) in enumerate(self.pooling.matrix_shapes(self.d_model).items()):
            found[name] = WeightSpec(Role.POOLING, shape, "dense", layer=index)
            found[bias_of(name)] = WeightSpec(Role.POOLING, shape[1:], "dense", layer=index)
        return found

    def fused_roles(self) -> dict[str, str]:
        return {spec.fused_into or name: spec.role.value for name, spec in self.tensors().items()}

    def tensor_shapes(self) -> dict[str, Shape]:
        return {name: spec.shape for name, spec in self.tensors().items()}

    def _tensors_without_biases(self) -> Iterator[tuple[str, WeightSpec]]:
        width, table = self.d_model, (self.vocab_size, self.d_model)
        yield "embedding", WeightSpec(Role.TOKEN_TABLE, table, "embedding")
        if self.source_vocab_size:
            own = WeightSpec(Role.TOKEN_TABLE, (self.source_vocab_size, width), "embedding", "encoder")
            yield self.table_name("encoder"), own
        stacks: tuple[Stack, ...] = ("encoder", "decoder") if self.decoder_layers else ("encoder",)
        for stack in stacks:
            if self.max_positions:
                shape = (self.max_positions, width)
                yield f"{stack}.positions", WeightSpec(Role.POSITION_TABLE, shape, "positions", stack)
            for layer, name in enumerate(self.position_bias_names(stack)):
                shape = (self.position_buckets, self.num_heads)
                yield (
                    name,
                    WeightSpec(Role.POSITION_BIAS, shape, "position_bias", stack, layer, "self_attention"),
                )
            for part, is_there in (("embedding_norm", self.embedding_norm), ("final_norm", self.norm_first)):
                if is_there:
                    yield f"{stack}.{part}", WeightSpec(Role.NORM, (width,), part, stack)
            for layer in range(self.depth(stack)):
                for block in self.blocks(stack):
                    yield from self._block_tensors(stack, layer, block)
        if self.decoder_layers:
            fed_by = "decoder.final_norm" if self.norm_first else None
            yield self.head_name, WeightSpec(Role.TOKEN_TABLE, table, self.head_name, fed_by=fed_by)

    def _block_tensors(self, stack: Stack, layer: int, block: Block) -> Iterator[tuple[str, WeightSpec]]:
        prefix, width = f"{stack}.{layer}.{block}", self.d_model
        # A norm that comes after a block makes the residual too, so it cannot scale one input alone.
        norm, encoder_norm = (f"{prefix}.norm", "encoder.final_norm") if self.norm_first else (None, None)

        def matrix(
            part: str, shape: Shape, fed_by: str | None, fused: str = "", heads_axis: int | None = None
        ) -> tuple[str, WeightSpec]:
            fused_into = f"{prefix}.{fused or part}"
            spec = WeightSpec(Role.MATRIX, shape, part, stack, layer, block, fed_by, fused_into, heads_axis)
            return f"{prefix}.{part}", spec

        yield f"{prefix}.norm", WeightSpec(Role.NORM, (width,), "norm", stack, layer, block)
        if block == "feed_forward":
            # The activation is applied to wi's product; wi_linear's is the other factor of a gated layer.
            yield matrix("wi", (width, self.d_ff), norm)
            scales_hidden = f"{prefix}.wi" if self.activation == "relu" else None
            if self.gated:
                yield matrix("wi_linear", (width, self.d_ff), norm, fused="wi")
                scales_hidden = f"{prefix}.wi_linear"
            yield matrix("wo", (self.d_ff, width), scales_hidden)
            return
        for part in "qkv":
            reads_encoder = block == "cross_attention" and part != "q"
            fused = "qkv" if block == "self_attention" else "kv" if reads_encoder else "q"
            yield matrix(part, (width, self.inner_size), encoder_norm if reads_encoder else norm, fused, 1)
        yield matrix("o", (self.inner_size, width), f"{prefix}.v", heads_axis=0)


def _bias(owner: WeightSpec) -> WeightSpec:
    return dataclasses.replace(
        owner,
        role=Role.BIAS,
        shape=owner.shape[-1:],
        fed_by=None,
        fused_into=owner.fused_into and bias_of(owner.fused_into),
        heads_axis=0 if owner.heads_axis == 1 else None,
    )
