"""The transformer's layers, wired once for the SavedModel, the ONNX graphs and the cuda back end.

Each of them supplies a few coarse operations, and fuses what it can inside them. Values are
[tokens, width] with no padding; only attention sees a batch.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar, runtime_checkable

from .architecture import Architecture, Block, Stack

Value = TypeVar("Value")


class Operations(Protocol[Value]):
    """One pass over one stack. It holds that pass's ids, positions, masks and caches."""

    def embed(self) -> Value:
        """The tokens' vectors, scaled, plus their positions' where those are in a table."""

    def add_and_norm(self, x: Value, change: Value | None, name: str, replaces: bool) -> tuple[Value, Value]:
        """The new residual, and the sum after the norm `name`. A norm that `replaces` is both."""

    def project(self, x: Value, name: str) -> Value:
        """The product with a matrix, plus its bias if it has one."""

    def self_attend(self, qkv: Value, layer: int) -> Value:
        """Within the layer's window. A merged layer attends to the encoder's keys as well."""

    def feed_forward(self, x: Value, block: str) -> Value: ...


@runtime_checkable
class DecoderOperations(Operations[Value], Protocol):
    def cross_attend(self, q: Value, layer: int) -> Value: ...


def run_stack(operations: Operations[Value], architecture: Architecture, stack: Stack) -> tuple[Value, Value]:
    """The stack's final states, twice: as a residual, and as a product's input, which may be narrower."""
    x = normed = operations.embed()
    change = None
    if architecture.embedding_norm:
        x, normed = operations.add_and_norm(x, None, f"{stack}.embedding_norm", True)
    for layer in range(len(architecture.stack(stack).layers)):
        for block in architecture.blocks(stack, layer):
            name = f"{stack}.{layer}.{block}"
            if architecture.norm_first:
                x, normed = operations.add_and_norm(x, change, f"{name}.norm", False)
            change = _run_block(operations, normed, name, layer, block)
            if architecture.output_norms:
                change, _ = operations.add_and_norm(change, None, f"{name}.output_norm", True)
            if not architecture.norm_first:
                x, normed = operations.add_and_norm(x, change, f"{name}.norm", True)
    if architecture.norm_first:
        x, normed = operations.add_and_norm(x, change, f"{stack}.final_norm", True)
    return x, normed


def project_memory(
    project: Callable[[Value, str], Value], architecture: Architecture, states: Value
) -> list[Value]:
    """For each decoder layer, the keys and values of the encoder's states, side by side."""
    layers = range(architecture.decoder_layers)
    return [project(states, f"decoder.{layer}.cross_attention.kv") for layer in layers]


def _run_block(operations: Operations[Value], x: Value, name: str, layer: int, block: Block) -> Value:
    if block == "feed_forward":
        return operations.feed_forward(x, name)
    if block == "self_attention":
        context = operations.self_attend(operations.project(x, f"{name}.qkv"), layer)
    else:
        assert isinstance(operations, DecoderOperations)
        context = operations.cross_attend(operations.project(x, f"{name}.q"), layer)
    return operations.project(context, f"{name}.o")
