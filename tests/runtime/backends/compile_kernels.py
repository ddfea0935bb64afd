"""Compiles every kernel for a GPU that is not here: python -m tests.runtime.backends.compile_kernels

The real network queues its work, on released models' shapes, to a driver that launches nothing. So each
kernel is compiled with the very arguments that it would get. Prints a line for each.
"""

import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from t5_export.runtime.backends.cuda import weights
from t5_export.runtime.backends.cuda.gpu import Gpu
from t5_export.runtime.backends.cuda.network import CudaTransformer
from t5_export.runtime.backends.cuda.state import Memories
from t5_export.runtime.backends.seam import Ragged
from t5_export.runtime.description.architecture import Architecture, AttentionSpec, Buckets, Role, StackSpec
from tests.runtime.backends.devices import StandIn

SHARED_KIB = {70: 96, 75: 64, 80: 99, 90: 99}  # For a program. From sm_80 on, the least of any card.


def shaped(vocab_size, d_model, d_kv, heads, d_ff, is_bart=False):
    layer = AttentionSpec(heads, heads, d_kv, None if is_bart else Buckets())
    stack = StackSpec(d_model, d_ff, (layer,), position_table=is_bart)
    switches = (
        {"norm": "layer", "norm_first": False, "max_positions": 1024, "biases": True} if is_bart else {}
    )
    return Architecture(vocab_size, stack, stack, "relu", gated=False, tied=True, logit_scale=1.0, **switches)


SHAPES = {
    "t5": shaped(32128, 512, 64, 8, 2048),
    "bart": shaped(50265, 768, 64, 12, 2048, is_bart=True),
    "t5-3b": shaped(32128, 1024, 128, 32, 2048),
    "byt5": shaped(384, 1472, 64, 6, 2048),
    "tiny": shaped(275, 37, 3, 4, 51),
}


class Driver:
    def __init__(self, capability):
        self._capability = capability
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 1024 * SHARED_KIB[capability]},
            load_binary=lambda *_: (object(), None, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_device(self):
        return self._capability  # Triton keeps its kernels by device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self._capability, 32)

    def launcher_cls(self, source, metadata):
        print(
            f"sm_{metadata.target.arch}", source.fn.__module__.rpartition(".")[2], metadata.name, flush=True
        )
        return lambda *arguments: None


class Weightless(StandIn):
    """Its tensors have no values, so code that looked at one, which no captured graph may, would fail."""

    attention_tile = Gpu.attention_tile

    def __init__(self):
        self.device = torch.device("meta")

    def upload(self, values):
        return torch.from_numpy(values).to(self.device)


def run(architecture, dtype):
    roles, loaded = architecture.fused_roles(), {}
    products = [name for name, role in roles.items() if Role(role) in (Role.MATRIX, Role.TOKEN_TABLE)]
    for name, shape in weights.shapes_of(architecture).items():
        loaded[name] = torch.zeros(shape, dtype=dtype if name in products else None)
    loaded[weights.factors_of("embedding")] = torch.ones(1)
    network = CudaTransformer(architecture, loaded, Weightless(), dtype, pages=2)
    ids, lengths, words = np.zeros(1, np.int32), np.ones(1, np.int32), torch.zeros(64, dtype=torch.int32)
    network.remember(ids, lengths, np.arange(1))
    network.read(ids, lengths, Memories(Ragged(np.arange(2), np.arange(1)), lengths))
    network.copy_pages(words, 1)
    network.step(words, 1)


if __name__ == "__main__":
    everything = [
        f"{gpu}:{shape}:{dtype}" for gpu in (80, 90) for shape in SHAPES for dtype in ("float32", "bfloat16")
    ]
    for capability, shape, dtype in (choice.split(":") for choice in sys.argv[1:] or everything):
        triton.runtime.driver.set_active(Driver(int(capability)))
        with torch.device("meta"):
            run(SHAPES[shape], getattr(torch, dtype))
