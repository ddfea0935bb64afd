"""The transformer on the device. Its methods only queue work: none waits, or looks at a tensor's values."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...description import wiring
from ...description.architecture import LOGIT_BIAS, Architecture, Stack, bias_of
from ..seam import PAGE
from . import state
from .gpu import Gpu
from .kernels import choice, norms, sequence_attention, step_attention
from .pages import places_in, starts_of
from .state import Memories
from .weights import Weights, factors_of

# From a layer's number and its [tokens, width] projection: queries, or those beside keys and values.
Attention = Callable[[int, Tensor], Tensor]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


class CudaTransformer:
    def __init__(
        self, architecture: Architecture, weights: Weights, gpu: Gpu, dtype: torch.dtype, pages: int
    ) -> None:
        self.architecture, self.weights, self._gpu, self.dtype = architecture, weights, gpu, dtype
        attention = architecture.attention("encoder")
        self._heads, self._inner = attention.num_heads, attention.num_heads * attention.head_size
        self._tile_size = sequence_attention.tile_size(attention.head_size, dtype)
        self.spare_pages = range(pages, pages + 3)  # For trying out a step. They hold made-up numbers.
        shape = (architecture.decoder_layers, self.spare_pages.stop * PAGE, 2 * self._inner)
        self._caches = torch.empty(shape, dtype=dtype, device=gpu.device)
        spare = self._caches[:, pages * PAGE :]
        spare[:] = torch.arange(spare.shape[1:].numel(), device=gpu.device).sin().view(spare.shape[1:])

    def states(self, ids: np.ndarray, lengths: np.ndarray) -> Tensor:
        return self._encode(ids, lengths)[0] * self.weights[factors_of("encoder.final_norm")]

    def remember(self, ids: np.ndarray, lengths: np.ndarray, places: np.ndarray) -> None:
        """Puts each token's keys and values for cross-attention at its place in the caches."""
        (_, states), at = self._encode(ids, lengths), self._gpu.upload(places)
        for cache, kv in zip(
            self._caches, wiring.project_memory(self, self.architecture, states), strict=True
        ):
            cache.index_copy_(0, at, kv.to(self.dtype))

    def read(self, fed: np.ndarray, lengths: np.ndarray, memories: Memories) -> Tensor:
        """The decoder's final states after each token of whole sequences."""
        tiles = sequence_attention.tiles_for(
            lengths, self._tile_size, memories.pages.starts[:-1], memories.lengths
        )
        ids, positions, tiles, pages = map(
            self._gpu.upload, (fed, places_in(lengths), tiles, memories.pages.ids)
        )

        def to_memory(layer: int, queries: Tensor) -> Tensor:
            return sequence_attention.attend(
                tiles, queries, self._caches[layer], pages, None, self._heads, False
            )

        return self._run("decoder", ids, positions, self._among_themselves("decoder", lengths), to_memory)[1]

    def logits(self, states: Tensor) -> Tensor:
        """In float32, with some columns to spare."""
        return self._product(states, self.weights[self.architecture.head_name], self.weights.get(LOGIT_BIAS))

    def step(self, words: Tensor, size: int) -> None:
        """One token for each of the state's rows that is still going."""

        def attend(layer: int, new: Tensor, bias: Tensor | None = None) -> Tensor:
            return step_attention.attend(
                words, new, self._caches[layer], bias, self._heads, self._gpu.attention_tile
            )

        def to_past(layer: int, qkv: Tensor) -> Tensor:
            return attend(layer, qkv, self._position_bias("decoder", layer))

        ids, positions = state.column(words, state.TOKEN, size), state.column(words, state.LENGTH, size)
        _, states = self._run("decoder", ids, positions, to_past, attend)
        choice.choose(words, self.logits(states), self.architecture.vocab_size)

    def copy_pages(self, words: Tensor, count: int) -> None:
        step_attention.copy_pages(words, self._caches, count)

    def _encode(self, ids: np.ndarray, lengths: np.ndarray) -> tuple[Tensor, Tensor]:
        counted = starts_of(ids != self.architecture.positionless_id)
        positions = counted[:-1] - np.repeat(counted[starts_of(lengths)[:-1]], lengths)
        attend = self._among_themselves("encoder", lengths)
        return self._run("encoder", self._gpu.upload(ids), self._gpu.upload(positions), attend, attend)

    def _among_themselves(self, stack: Stack, lengths: np.ndarray) -> Attention:
        tiles = self._gpu.upload(
            sequence_attention.tiles_for(lengths, self._tile_size, starts_of(lengths)[:-1], lengths)
        )

        def attend(layer: int, qkv: Tensor) -> Tensor:
            queries, keys, bias = (
                qkv[:, : self._inner],
                qkv[:, self._inner :],
                self._position_bias(stack, layer),
            )
            return sequence_attention.attend(
                tiles, queries, keys, None, bias, self._heads, stack == "decoder"
            )

        return attend

    def _run(
        self, stack: Stack, ids: Tensor, positions: Tensor, to_self: Attention, to_memory: Attention
    ) -> tuple[Tensor, Tensor]:
        """The stack's final states in float32, and in the products' type."""
        operations = _Pass(self, stack, ids, positions, to_self, to_memory)
        return wiring.run_stack(operations, self.architecture, stack)

    def project(self, x: Tensor, name: str) -> Tensor:
        return self._product(x.to(self.dtype), self.weights[name], self.weights.get(bias_of(name)))

    def _product(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        """In float32. Asked for bfloat16, PyTorch by default lets cuBLAS add its partial sums in that too."""
        if self.dtype == torch.float32:
            return F.linear(x, matrix, bias)
        product = self._gpu.wide_product(x, matrix.T)
        return product if bias is None else product.add_(bias)

    def _position_bias(self, stack: Stack, layer: int) -> Tensor | None:
        return self.weights.get(self.architecture.position_bias_name(stack, layer))


@dataclasses.dataclass(frozen=True)
class _Pass:
    """The operations of `wiring`. The residual is float32, and is changed in place."""

    network: CudaTransformer
    stack: Stack
    ids: Tensor
    positions: Tensor
    to_self: Attention
    to_memory: Attention

    def embed(self) -> Tensor:
        architecture, weights, positions = self.network.architecture, self.network.weights, self.positions
        table = architecture.table_name(self.stack)
        x = weights[table].index_select(0, self.ids) * weights[factors_of(table)]
        if not architecture.stack(self.stack).position_table:
            return x
        table_of_positions = weights[f"{self.stack}.positions"]
        if architecture.positionless_id is not None:
            positions = positions.masked_fill(
                self.ids == architecture.positionless_id, len(table_of_positions) - 1
            )
        return x.add_(table_of_positions.index_select(0, positions))

    def add_and_norm(
        self, x: Tensor, change: Tensor | None, name: str, replaces: bool
    ) -> tuple[Tensor, Tensor]:
        network = self.network
        weight, bias = network.weights[name], network.weights.get(bias_of(name))
        epsilon = network.architecture.norm_epsilon
        return x, norms.add_and_norm(x, change, weight, bias, epsilon, network.dtype, replaces)

    def project(self, x: Tensor, name: str) -> Tensor:
        return self.network.project(x, name)

    def self_attend(self, qkv: Tensor, layer: int) -> Tensor:
        return self.to_self(layer, qkv.to(self.network.dtype))

    def cross_attend(self, q: Tensor, layer: int) -> Tensor:
        return self.to_memory(layer, q.to(self.network.dtype))

    def feed_forward(self, x: Tensor, block: str) -> Tensor:
        architecture = self.network.architecture
        hidden, width = (
            self.project(x, f"{block}.wi").to(self.network.dtype),
            architecture.stack(self.stack).d_ff,
        )
        activated = _ACTIVATIONS[architecture.activation](hidden[:, :width])
        return self.project(
            activated.mul_(hidden[:, width:]) if architecture.gated else activated, f"{block}.wo"
        )
