"""The transformer's layers, wired once for the SavedModel, the ONNX graphs and the cuda back end.

Each of them supplies a few coarse operations, and fuses what it can inside them. Values are
[tokens, width] with no padding; only attention sees a batch.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol, TypeVar, runtime_checkable

from .architecture import Architecture, AttentionSpec, Block, Stack

Value = TypeVar("Value")


class Projections(Protocol[Value]):
    def project(self, x: Value, name: str) -> Value:
        """The product with a matrix, plus its bias if it has one."""


class Operations(Projections[Value], Protocol):
    """One pass over one stack. It holds that pass's ids, positions, masks and caches."""

    def embed(self) -> Value:
        """The tokens' vectors, scaled, plus their positions' where those are in a table."""

    def add_and_norm(self, x: Value, change: Value | None, name: str, replaces: bool) -> tuple[Value, Value]:
        """The new residual, and the sum after the norm `name`. A norm that `replaces` is both."""

    def self_attend(self, qkv: Value, layer: int) -> Value:
        """Within the layer's window. A merged layer attends to the encoder's keys as well."""

    def feed_forward(self, x: Value, block: str) -> Value: ...


@runtime_checkable
class DecoderOperations(Operations[Value], Protocol):
    def cross_attend(self, q: Value, layer: int) -> Value: ...


@runtime_checkable
class HeadOperations(Protocol[Value]):
    """Only for rotary positions, and for norms on queries and keys."""

    def split(self, fused: Value, parts: str, attention: AttentionSpec) -> list[Value]:
        """`parts` is "qkv" or "kv"."""

    def join(self, parts: Sequence[Value]) -> Value: ...

    def norm_heads(self, x: Value, name: str, attention: AttentionSpec) -> Value: ...

    def rotate(self, x: Value, attention: AttentionSpec) -> Value: ...


@runtime_checkable
class GlobalOperations(Protocol[Value]):
    """Only for transient global tokens."""

    def sum_blocks(self, x: Value, size: int) -> Value:
        """A sum for each whole block of a sequence. Leftover tokens join the last."""

    def append(self, x: Value, more: Value) -> Value:
        """`self_attend` then finds the global tokens' rows after the others, and returns none for them."""


def run_stack(operations: Operations[Value], architecture: Architecture, stack: Stack) -> tuple[Value, Value]:
    """The stack's final states, twice: as a residual, and as a product's input, which may be narrower."""
    x = normed = operations.embed()
    change = None
    if architecture.embedding_norm:
        x, normed = operations.add_and_norm(x, None, f"{stack}.embedding_norm", True)
    for layer, attention in enumerate(architecture.stack(stack).layers):
        for block in architecture.blocks(stack, layer):
            name = f"{stack}.{layer}.{block}"
            if architecture.norm_first:
                x, normed = operations.add_and_norm(x, change, f"{name}.norm", False)
            change = _run_block(operations, normed, name, layer, block, attention)
            if architecture.output_norms:
                change, _ = operations.add_and_norm(change, None, f"{name}.output_norm", True)
            if not architecture.norm_first:
                x, normed = operations.add_and_norm(x, change, f"{name}.norm", True)
    if architecture.norm_first:
        x, normed = operations.add_and_norm(x, change, f"{stack}.final_norm", True)
    return x, normed


def project_memory(
    products: Projections[Value], architecture: Architecture, states: Value
) -> Iterator[Value]:
    """For each decoder layer, the keys and values of the encoder's states, side by side."""
    for layer, attention in enumerate(architecture.decoder.layers):
        name = f"decoder.{layer}.cross_attention"
        kv = products.project(states, f"{name}.kv")
        if attention.merged and attention.head_norms:
            assert isinstance(products, HeadOperations)
            k, v = products.split(kv, "kv", attention)
            kv = products.join([products.norm_heads(k, f"{name}.k_norm", attention), v])
        yield kv


def _run_block(
    operations: Operations[Value], x: Value, name: str, layer: int, block: Block, attention: AttentionSpec
) -> Value:
    if block == "feed_forward":
        return operations.feed_forward(x, name)
    if block == "cross_attention":
        assert isinstance(operations, DecoderOperations)
        context = operations.cross_attend(operations.project(x, f"{name}.q"), layer)
    else:
        if attention.global_block:
            assert isinstance(operations, GlobalOperations)
            sums = operations.sum_blocks(x, attention.global_block)
            x = operations.append(x, operations.add_and_norm(sums, None, f"{name}.global_norm", True)[1])
        context = operations.self_attend(_queries_keys_and_values(operations, x, name, attention), layer)
    return operations.project(context, f"{name}.o")


def _queries_keys_and_values(
    products: Projections[Value], x: Value, name: str, attention: AttentionSpec
) -> Value:
    qkv = products.project(x, f"{name}.qkv")
    if not attention.head_norms and not attention.rotary:
        return qkv
    assert isinstance(products, HeadOperations)
    q, k, v = products.split(qkv, "qkv", attention)
    if attention.head_norms:
        q = products.norm_heads(q, f"{name}.q_norm", attention)
        k = products.norm_heads(k, f"{name}.k_norm", attention)
    if attention.rotary:
        q, k = products.rotate(q, attention), products.rotate(k, attention)
    return products.join([q, k, v])
