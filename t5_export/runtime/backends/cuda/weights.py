"""An export's weights on the device, with int8 and int4 widened. Matrices and token tables are [out, in]."""

import collections
from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F

from ...description import Description
from ...description.architecture import LOGIT_BIAS, Architecture, Role, Shape
from ...description.weights import INT4_BLOCK, DamagedWeights

_TOKEN_MULTIPLE = 64  # cuBLAS is several times slower on a table whose size is odd, as BART's is.
Weights = dict[str, torch.Tensor]


def factors_of(name: str) -> str:
    """The vector that multiplies a table's token, or the encoder's final states."""
    return f"{name}.unbalance"


def load(description: Description, device: torch.device, dtype: torch.dtype) -> Weights:
    """What goes into a product has `dtype`, and all else is float32."""
    architecture, roles = description.architecture, description.architecture.fused_roles()
    shapes = shapes_of(architecture)
    with description.weights.opened() as opened:
        stored = _Stored(opened.arrays, device)
        weights = {name: stored.widened(name, Role(roles[name]), shapes[name], dtype) for name in shapes}
        for table in {architecture.table_name("encoder"), architecture.table_name("decoder")}:
            # A tied table has taken in its projection's factors, which a token's vector must lose again.
            factors = stored.factors(factors_of(table)) / stored.factors(f"{table}.balance")
            weights[factors_of(table)] = factors * architecture.encoder.embedding_scale
        weights[factors_of("encoder.final_norm")] = stored.factors(factors_of("encoder.final_norm"))
    for name, shape in shapes.items():
        if roles[name] == Role.TOKEN_TABLE.value:
            weights[name] = F.pad(weights[name], (0, 0, 0, -shape[0] % _TOKEN_MULTIPLE))
        elif name == LOGIT_BIAS:
            weights[name] = F.pad(weights[name], (0, -shape[0] % _TOKEN_MULTIPLE))
        elif roles[name] == Role.POSITION_TABLE.value:  # A last row of zeros, for a token with no position.
            weights[name] = F.pad(weights[name], (0, 0, 0, 1))
    return weights


class _Stored:
    def __init__(self, arrays: Mapping[str, np.ndarray], device: torch.device) -> None:
        self._arrays, self._device = arrays, device

    def widened(self, name: str, role: Role, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        if role is Role.MATRIX or role is Role.TOKEN_TABLE:
            values = (self._matrix(name, role, shape[1]) * self.factors(f"{name}.balance")).to(dtype)
        else:
            values = self._read(name).T if role is Role.POSITION_BIAS else self._read(name)
        if values.shape != shape:  # The kernels would read beyond it.
            raise DamagedWeights(f"{name} has the shape {tuple(values.shape)}, and the model needs {shape}")
        return values.contiguous()

    def factors(self, name: str) -> torch.Tensor:
        return self._read(name) if name in self._arrays else torch.ones(1, device=self._device)

    def _matrix(self, name: str, role: Role, width: int) -> torch.Tensor:
        if f"{name}.int4" in self._arrays:
            pairs = self._read(f"{name}.int4")
            levels = torch.stack([pairs & 15, pairs >> 4], dim=-1).view(-1, INT4_BLOCK).float() - 8
            return (levels * self._read(f"{name}.scales")[:, None]).view(len(pairs), -1)[:, :width]
        is_int8 = f"{name}.int8" in self._arrays
        values = self._read(f"{name}.int8" if is_int8 else name)
        values = values.T if role is Role.MATRIX else values
        return values * (127 * self._read(f"{name}.scales")[:, None]) if is_int8 else values

    def _read(self, name: str) -> torch.Tensor:
        if name not in self._arrays:
            raise DamagedWeights(f"the weights' index lacks {name}")
        return torch.from_numpy(self._arrays[name]).to(self._device, copy=True)


def shapes_of(architecture: Architecture) -> dict[str, Shape]:
    """Of each tensor that the network reads."""
    parts = collections.defaultdict(list)
    for name, spec in architecture.tensors().items():
        shape = architecture.stored_shape(spec)
        if spec.role is not Role.POOLING:
            is_transposed = spec.role in (Role.MATRIX, Role.POSITION_BIAS)
            parts[spec.fused_into or name].append(shape[::-1] if is_transposed else shape)
    return {name: (sum(shape[0] for shape in own), *own[0][1:]) for name, own in parts.items()}
