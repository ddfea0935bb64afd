"""Evens out activations before they are rounded, without changing what the float model computes.

A few of T5's channels are far larger than the rest, and would use up a row's 8 bits. Dividing a
channel by a factor and multiplying the matrix's row by it shares that burden between the two
(SmoothQuant, Xiao et al., 2023). The division costs nothing: it is folded into whatever made the channel.
"""

import dataclasses
import functools

import numpy as np

from t5_export.models.model import Architecture, LazyTensor, T5Model
from t5_export.quantization import calibration

_LARGEST_FACTOR = 32


def _maker_of_input(architecture: Architecture, matrix: str) -> str | None:
    """The tensor whose last axis scales a matrix's input."""
    block, _, part = matrix.rpartition(".")
    if not block:
        return "decoder.final_norm"
    if block.endswith("cross_attention") and part in "kv":
        return "encoder.final_norm"
    if part == "o":
        return f"{block}.v"
    if part != "wo":
        return f"{block}.norm"
    if architecture.gated:
        return f"{block}.wi_linear"
    return f"{block}.wi" if architecture.activation == "relu" else None


def balanced(model: T5Model) -> T5Model:
    """The same function with other weights. `NAME.unbalance` restores a value that has another use."""
    architecture = model.plain_architecture()
    activations: dict[str, np.ndarray] = {}
    weights: dict[str, np.ndarray] = {}
    readers: dict[str, str] = {}

    def note(name: str, x: np.ndarray, matrix: np.ndarray) -> None:
        if maker := _maker_of_input(architecture, name):
            readers[name] = maker
            activations[maker] = np.abs(x).max(axis=0)
            # Each column has its own scale, so a weight is large or small only beside its column.
            relative = np.abs(matrix) / (np.sqrt(np.mean(np.square(matrix), axis=0)) + 1e-20)
            weights[maker] = np.maximum(weights.get(maker, 0), np.sqrt(np.mean(np.square(relative), axis=1)))

    calibration.observe(model, note)
    factors = {maker: _factors(activations[maker], weights[maker]) for maker in activations}
    tensors = dict(model.tensors)

    def scale(name: str, by: np.ndarray) -> None:
        tensors[name] = dataclasses.replace(tensors[name], load=functools.partial(_scaled, tensors[name], by))

    for name, maker in readers.items():
        scale(name, factors[maker] if name == architecture.head_name else factors[maker][:, None])
    for maker, factor in factors.items():
        scale(maker, 1 / factor)
    if architecture.decoder_layers:
        undone = {"encoder.final_norm": factors["encoder.final_norm"]}
        if architecture.tied:
            undone["embedding"] = 1 / factors["decoder.final_norm"]
        tensors |= {f"{name}.unbalance": LazyTensor(name, by.shape, by.copy) for name, by in undone.items()}
    return dataclasses.replace(model, tensors=tensors)


def _factors(activations: np.ndarray, weights: np.ndarray) -> np.ndarray:
    # A channel that the short built-in text leaves quiet may be loud on other text.
    activations = np.maximum(activations, np.median(activations) + 1e-3 * activations.mean() + 1e-20)
    factors = np.sqrt(activations / (weights + 1e-20))
    return np.clip(factors / np.median(factors), 1 / _LARGEST_FACTOR, _LARGEST_FACTOR).astype(np.float32)


def _scaled(tensor: LazyTensor, by: np.ndarray) -> np.ndarray:
    return tensor.read() * by
