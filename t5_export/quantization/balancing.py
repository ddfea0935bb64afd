"""Evens out activations before they are rounded, without changing what the float model computes.

A few of T5's channels are far larger than the rest, and would use up a row's 8 bits. Dividing a
channel by a factor and multiplying the matrix's row by it shares that burden between the two
(SmoothQuant, Xiao et al., 2023). The division is folded into whatever made the channel. Where that has
another use, as a norm that also makes the residual has, the graph multiplies by a vector of its own.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from t5_export.models.base import LazyTensor
from t5_export.models.text import Seq2SeqModel
from t5_export.quantization import calibration
from t5_export.runtime.description.architecture import WeightSpec, bias_of

_LARGEST_FACTOR = 32


def unbalancer_of(name: str) -> str:
    """The name of the vector that restores a balanced value where it has another use."""
    return f"{name}.unbalance"


def balancer_of(matrix: str) -> str:
    """The name of the vector that a fused matrix's input must be multiplied by, if it has one."""
    return f"{matrix}.balance"


class Balanced(NamedTuple):
    model: Seq2SeqModel  # The same function, with other weights.
    typical_inputs: dict[str, np.ndarray]  # Of each matrix that has a bias: every channel's median.
    # What multiplies a tensor along its inputs, and along its outputs. An adapter's must follow suit.
    input_factors: dict[str, np.ndarray]
    output_factors: dict[str, np.ndarray]


def balance(model: Seq2SeqModel) -> Balanced:
    architecture, specs = model.architecture, model.architecture.tensors()
    activations: dict[str, np.ndarray] = {}
    weights: dict[str, np.ndarray] = {}
    readers: dict[str, str] = {}
    medians: dict[str, np.ndarray] = {}

    def note(name: str, x: np.ndarray, matrix: np.ndarray) -> None:
        if bias_of(name) in specs:
            medians[name] = np.median(x, axis=0)
        if maker := _maker(name, specs[name]):
            readers[name] = maker
            activations[maker] = np.maximum(activations.get(maker, 0), np.abs(x).max(axis=0))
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
    added = {maker: 1 / factor for maker, factor in factors.items() if maker not in specs}
    of_outputs = {x: 1 / by for maker, by in factors.items() for x in (maker, bias_of(maker)) if x in specs}
    for name, by in of_outputs.items():
        scale(name, by)
    if "encoder.final_norm" in factors:
        added[unbalancer_of("encoder.final_norm")] = factors["encoder.final_norm"]
    if architecture.decoder_layers and architecture.tied:
        added[unbalancer_of("embedding")] = 1 / factors[readers[architecture.head_name]]
    tensors |= {name: LazyTensor(name, by.shape, by.copy) for name, by in added.items()}
    typical = {name: x / factors[readers[name]] if name in readers else x for name, x in medians.items()}
    of_inputs = {name: factors[maker] for name, maker in readers.items()}
    return Balanced(dataclasses.replace(model, tensors=tensors), typical, of_inputs, of_outputs)


def _maker(name: str, spec: WeightSpec) -> str | None:
    """The tensor that is to take the division of a matrix's input."""
    # Which channels are loud after an activation changes with the text, so factors there do harm.
    if spec.fed_by or spec.part == "wo":
        return spec.fed_by
    return balancer_of(spec.fused_into or name)


def _factors(activations: np.ndarray, weights: np.ndarray) -> np.ndarray:
    # A channel that the short built-in text leaves quiet may be loud on other text.
    activations = np.maximum(activations, np.median(activations) + 1e-3 * activations.mean() + 1e-20)
    factors = np.sqrt(activations / (weights + 1e-20))
    return np.clip(factors / np.median(factors), 1 / _LARGEST_FACTOR, _LARGEST_FACTOR).astype(np.float32)


def _scaled(tensor: LazyTensor, by: np.ndarray) -> np.ndarray:
    return tensor.read() * by
