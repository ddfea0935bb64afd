"""Quantization, apart from any one target: the precisions to try, and the rounding itself."""

import dataclasses

import numpy as np

from t5_export.errors import InputError
from t5_export.models.text import Seq2SeqModel

_BITS = {"none": None, "bfloat16": 16, "int8": 8, "int4": 4}
# If the quality gate refuses, ever more of the most damaged matrices stay in float.
_FLOAT_SHARES = (0.0, 0.05, 0.2)


@dataclasses.dataclass(frozen=True)
class Precision:
    bits: int | None  # None is float32, and 16 is bfloat16.
    float_share: float = 0.0

    def stored_bytes(self, model: Seq2SeqModel) -> int:
        bits = 32 if self.bits is None else (self.bits + 1) * (1 - self.float_share) + 32 * self.float_share
        return int(model.parameter_count * bits / 8) + 2**23


def attempts(quantize: str) -> tuple[Precision, ...]:
    if not isinstance(quantize, str) or quantize not in _BITS:
        raise InputError(f"quantize cannot be {quantize!r}.\nChoose from {', '.join(_BITS)}.")
    bits = _BITS[quantize]
    return tuple(Precision(bits, share) for share in (_FLOAT_SHARES if bits else (0.0,)))


def quantize(matrix: np.ndarray, bits: int, block: int) -> tuple[np.ndarray, np.ndarray]:
    """Rounds an [in, out] matrix, symmetrically, with a scale for every `block` entries of a column.

    Returns int8 levels [in / block, block, out] and float32 scales [in / block, 1, out].
    """
    blocks = matrix.reshape(-1, block, matrix.shape[1])
    top = 2 ** (bits - 1) - 1
    scales = np.abs(blocks).max(axis=1, keepdims=True) / np.float32(top)
    scales[scales == 0] = 1
    return np.rint(blocks / scales).astype(np.int8), scales


def quantize_in_pairs(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `quantize` with 8 bits and a scale for each column, for x86's fast kernel.

    Without VNNI that adds each two neighbouring products in 16 bits. They fit, whatever the activations,
    if the two weights' levels add up to no more than 128.
    """
    even = len(matrix) // 2 * 2
    pairs = matrix[0:even:2] + matrix[1:even:2]
    peaks = np.maximum(_peaks(matrix), _peaks(pairs))
    scales = np.where(peaks == 0, np.float32(1), peaks / np.float32(127))
    levels = matrix / scales
    return np.rint(levels, out=levels).astype(np.int8)[None], scales[None, None]


def _peaks(matrix: np.ndarray) -> np.ndarray:
    return np.maximum(matrix.max(axis=0, initial=0), -matrix.min(axis=0, initial=0))


def matrices_kept_in_float(model: Seq2SeqModel, precision: Precision) -> tuple[str, ...]:
    if not precision.bits or not precision.float_share:
        return ()
    from t5_export.quantization import damage

    return damage.worst_matrices(model, precision.bits, precision.float_share)


def notes_on(kept: tuple[str, ...]) -> tuple[str, ...]:
    return (f"To pass the quality gate, these matrices stay in float: {', '.join(kept)}.",) if kept else ()
