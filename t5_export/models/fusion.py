"""How the graphs arrange a model's tensors: which stand side by side, and the position buckets."""

import math

import numpy as np

from t5_export.runtime.description.architecture import Architecture, WeightSpec

MASKED = -1e9


def fused_tensors(architecture: Architecture) -> dict[str, dict[str, WeightSpec]]:
    """Each tensor of the graphs, with the model's tensors that stand side by side along its last axis."""
    fused: dict[str, dict[str, WeightSpec]] = {}
    for name, spec in architecture.tensors().items():
        fused.setdefault(spec.fused_into or name, {})[name] = spec
    return fused


def bias_by_offset(architecture: Architecture, table: np.ndarray, spec: WeightSpec) -> np.ndarray:
    """Spreads a [buckets, heads] table to [heads, 2 x reach + 1], by key position less query position.

    Farther offsets share the outermost entries. The decoder's future is masked here, once and for all.
    """
    stack, own = spec.stack, architecture.attention_of(spec).buckets
    assert own is not None
    reach, buckets = own.reach, own.count
    offsets = np.arange(-reach, reach + 1)
    if stack == "encoder":
        buckets //= 2
    exact = buckets // 2
    distance = np.abs(offsets)
    # In float32 and in this order, as upstream: some distances fall exactly on a bucket's edge.
    growth = np.log(np.maximum(distance, 1).astype(np.float32) / np.float32(exact))
    span = np.float32(math.log(own.max_distance / exact))
    far = exact + (growth / span * np.float32(buckets - exact)).astype(int)
    bucket = np.where(distance < exact, distance, np.minimum(far, buckets - 1))
    if stack == "encoder":
        return np.ascontiguousarray(table[bucket + buckets * (offsets > 0)].T)
    return np.ascontiguousarray(np.where(offsets > 0, np.float32(MASKED), table[bucket].T))
