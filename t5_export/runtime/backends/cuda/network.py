"""The transformer on the device. Its methods only queue work: none waits, or looks at a tensor's values."""

import functools
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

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
        self._architecture, self._weights, self._gpu, self.dtype = architecture, weights, gpu, dtype
        self._heads, self._inner = architecture.num_heads, architecture.num_heads * architecture.head_size
        self._tile_size = sequence_attention.tile_size(architecture.head_size, dtype)
        self.spare_pages = range(pages, pages + 3)  # For trying out a step. They hold made-up numbers.
        shape = (architecture.decoder_layers, self.spare_pages.stop * PAGE, 2 * self._inner)
        self._caches = torch.empty(shape, dtype=dtype, device=gpu.device)
        spare = self._caches[:, pages * PAGE :]
        spare[:] = torch.arange(spare.shape[1:].numel(), device=gpu.device).sin().view(spare.shape[1:])

    def states(self, ids: np.ndarray, lengths: np.ndarray) -> Tensor:
        return self._encode(ids, lengths)[0] * self._weights[factors_of("encoder.final_norm")]

    def remember(self, ids: np.ndarray, lengths: np.ndarray, places: np.ndarray) -> None:
        """Puts each token's keys and values for cross-attention at its place in the caches."""
        (_, states), at = self._encode(ids, lengths), self._gpu.upload(places)
        for layer, cache in enumerate(self._caches):
            cache.index_copy_(0, at, self._project(states, f"decoder.{layer}.cross_attention.kv"))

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
        return self._product(
            states, self._weights[self._architecture.head_name], self._weights.get(LOGIT_BIAS)
        )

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
        choice.choose(words, self.logits(states), self._architecture.vocab_size)

    def copy_pages(self, words: Tensor, count: int) -> None:
        step_attention.copy_pages(words, self._caches, count)

    def _encode(self, ids: np.ndarray, lengths: np.ndarray) -> tuple[Tensor, Tensor]:
        counted = starts_of(ids != self._architecture.positionless_id)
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
        architecture, x, change = self._architecture, self._embed(stack, ids, positions), None
        if architecture.embedding_norm:
            normed = self._norm(x, None, f"{stack}.embedding_norm", keeps_norm=True)
        elif not architecture.norm_first:
            normed = x.to(self.dtype)
        for layer in range(architecture.depth(stack)):
            for block in architecture.blocks(stack):
                name = f"{stack}.{layer}.{block}"
                if architecture.norm_first:
                    normed = self._norm(x, change, f"{name}.norm", keeps_norm=False)
                if block == "feed_forward":
                    change = self._feed_forward(normed, name)
                elif block == "self_attention":
                    change = self._wide(to_self(layer, self._project(normed, f"{name}.qkv")), f"{name}.o")
                else:
                    change = self._wide(to_memory(layer, self._project(normed, f"{name}.q")), f"{name}.o")
                if not architecture.norm_first:
                    normed = self._norm(x, change, f"{name}.norm", keeps_norm=True)
        if architecture.norm_first:
            normed = self._norm(x, change, f"{stack}.final_norm", keeps_norm=True)
        return x, normed

    def _embed(self, stack: Stack, ids: Tensor, positions: Tensor) -> Tensor:
        architecture, table = self._architecture, self._architecture.table_name(stack)
        x = self._weights[table].index_select(0, ids) * self._weights[factors_of(table)]
        if not architecture.max_positions:
            return x
        if architecture.positionless_id is not None:
            positions = positions.masked_fill(ids == architecture.positionless_id, architecture.max_positions)
        return x.add_(self._weights[f"{stack}.positions"].index_select(0, positions))

    def _norm(self, x: Tensor, change: Tensor | None, name: str, keeps_norm: bool) -> Tensor:
        weight, bias = self._weights[name], self._weights.get(bias_of(name))
        return norms.add_and_norm(
            x, change, weight, bias, self._architecture.norm_epsilon, self.dtype, keeps_norm
        )

    def _feed_forward(self, x: Tensor, name: str) -> Tensor:
        hidden, width = self._project(x, f"{name}.wi"), self._architecture.d_ff
        activated = _ACTIVATIONS[self._architecture.activation](hidden[:, :width])
        return self._wide(
            activated.mul_(hidden[:, width:]) if self._architecture.gated else activated, f"{name}.wo"
        )

    def _project(self, x: Tensor, name: str) -> Tensor:
        return self._wide(x, name).to(self.dtype)

    def _wide(self, x: Tensor, name: str) -> Tensor:
        return self._product(x, self._weights[name], self._weights.get(bias_of(name)))

    def _product(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        """In float32. Asked for bfloat16, PyTorch by default lets cuBLAS add its partial sums in that too."""
        if self.dtype == torch.float32:
            return F.linear(x, matrix, bias)
        product = self._gpu.wide_product(x, matrix.T)
        return product if bias is None else product.add_(bias)

    def _position_bias(self, stack: Stack, layer: int) -> Tensor | None:
        return self._weights.get(self._architecture.position_bias_name(stack, layer))
