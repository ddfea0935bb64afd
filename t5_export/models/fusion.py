"""How both graph builders arrange T5's weights: which matrices are fused, and the position buckets."""

import math

import numpy as np

from t5_export.models.model import Architecture, T5Model

MASKED = -1e9


def fused_matrices(architecture: Architecture) -> dict[str, tuple[str, ...]]:
    """Each matrix of the graphs, with the tensors that stand side by side in it. They share an input."""
    gates = ("wi", "wi_linear") if architecture.gated else ("wi",)
    fusions: dict[str, dict[str, tuple[str, ...]]] = {
        "self_attention": {"qkv": ("q", "k", "v"), "o": ("o",)},
        "cross_attention": {"q": ("q",), "kv": ("k", "v"), "o": ("o",)},
        "feed_forward": {"wi": gates, "wo": ("wo",)},
    }
    blocks = (name.removesuffix(".norm") for name in architecture.tensor_shapes() if name.endswith(".norm"))
    return {
        f"{block}.{fused}": tuple(f"{block}.{part}" for part in parts)
        for block in blocks
        for fused, parts in fusions[block.rpartition(".")[2]].items()
    }


def read_fused(model: T5Model, parts: tuple[str, ...]) -> np.ndarray:
    return np.concatenate([model.tensors[part].read() for part in parts], axis=1)


def bias_by_offset(architecture: Architecture, table: np.ndarray, stack: str) -> np.ndarray:
    """Spreads a [buckets, heads] table to [heads, 2 x max_distance + 1], by key position less query position.

    Farther offsets share the outermost entries. The decoder's future is masked here, once and for all.
    """
    reach, buckets = architecture.position_max_distance, architecture.position_buckets
    offsets = np.arange(-reach, reach + 1)
    if stack == "encoder":
        buckets //= 2
    exact = buckets // 2
    distance = np.abs(offsets)
    # In float32 and in this order, as upstream: some distances fall exactly on a bucket's edge.
    growth = np.log(np.maximum(distance, 1).astype(np.float32) / np.float32(exact))
    far = exact + (growth / np.float32(math.log(reach / exact)) * np.float32(buckets - exact)).astype(int)
    bucket = np.where(distance < exact, distance, np.minimum(far, buckets - 1))
    if stack == "encoder":
        return np.ascontiguousarray(table[bucket + buckets * (offsets > 0)].T)
    return np.ascontiguousarray(np.where(offsets > 0, np.float32(MASKED), table[bucket].T))
