"""Finds the matrices that rounding hurts most."""

import math

import numpy as np

from t5_export import quantization
from t5_export.models import fusion
from t5_export.models.text import Seq2SeqModel
from t5_export.quantization import calibration


def worst_matrices(model: Seq2SeqModel, bits: int, share: float) -> tuple[str, ...]:
    """That share of the graphs' matrices whose products on the built-in text change the most when rounded."""
    errors: dict[str, float] = {}

    def measure(name: str, x: np.ndarray, matrix: np.ndarray) -> None:
        exact = x @ matrix
        rounded = _rounded(x.T, max(bits, 8)).T @ _rounded(matrix, bits)
        errors[name] = float(
            np.mean(np.linalg.norm(rounded - exact, axis=1) / (np.linalg.norm(exact, axis=1) + 1e-20))
        )

    calibration.observe(model, measure)
    architecture = model.architecture
    fused = {
        name: parts
        for name, parts in fusion.fused_tensors(architecture).items()
        if parts.keys() <= errors.keys()
    }
    ranked = sorted(fused, key=lambda name: -max(errors[part] for part in fused[name]))
    return tuple(ranked[: math.ceil(share * len(ranked))])


def _rounded(matrix: np.ndarray, bits: int) -> np.ndarray:
    if bits == 16:  # A bfloat16 is the upper half of a float32.
        return ((matrix.view(np.uint32) + np.uint32(0x8000)) & np.uint32(0xFFFF0000)).view(np.float32)
    levels, scales = quantization.quantize(matrix, bits, len(matrix))
    return (levels * scales)[0]
