"""Writes T5's tensors to the weight file, one at a time, in the form that each kernel takes."""

from collections.abc import Collection

import numpy as np

from t5_export import quantization
from t5_export.exporters.onnx.graph import WeightFile
from t5_export.models import layout
from t5_export.models.model import Architecture, T5Model
from t5_export.system import progress

INT4_BLOCK = 32
# Stored as [token, width], unlike every other matrix: a column would cost a cache miss for each entry.
TRANSPOSED = "embedding"


def head_size(architecture: Architecture) -> int:
    """GroupQueryAttention takes only multiples of 8. Zeros fill the rest, and change nothing."""
    return -(-architecture.d_kv // 8) * 8


def write(model: T5Model, file: WeightFile, bits: int | None, kept_in_float: Collection[str]) -> None:
    architecture = model.plain_architecture()

    def read(name: str) -> np.ndarray:
        return _with_padded_heads(architecture, name, model.tensors[name].read())

    for name, parts in progress.track(layout.fused_matrices(architecture).items(), "weights"):
        matrix = np.concatenate([read(part) for part in parts], axis=1)
        _add_matrix(file, name, matrix, None if name in kept_in_float else bits)
    for name, tensor in model.tensors.items():
        if name in ("embedding", "lm_head"):
            # Four bits would cost too much here: every error in this table lands straight on a logit.
            _add_matrix(file, name, tensor.read().T, 8 if bits and name not in kept_in_float else None)
        elif name.endswith("position_bias"):
            file.add(name, layout.bias_by_offset(architecture, tensor.read(), name.partition(".")[0]).T)
        elif name == "decoder.final_norm":
            file.add(name, tensor.read() * np.float32(architecture.logit_scale))
        elif len(tensor.shape) == 1:
            file.add(name, tensor.read())


def _with_padded_heads(architecture: Architecture, name: str, matrix: np.ndarray) -> np.ndarray:
    missing = head_size(architecture) - architecture.d_kv
    if not missing or "attention" not in name:
        return matrix
    by_column = matrix.T if name.endswith(".o") else matrix
    heads = by_column.reshape(architecture.d_model, architecture.num_heads, architecture.d_kv)
    padded = np.pad(heads, [(0, 0), (0, 0), (0, missing)]).reshape(architecture.d_model, -1)
    return padded.T if name.endswith(".o") else padded


def _add_matrix(file: WeightFile, name: str, matrix: np.ndarray, bits: int | None) -> None:
    if bits is None:
        file.add(name, matrix.T if name == TRANSPOSED else matrix)
    elif bits == 8:
        levels, scales = quantization.quantize(matrix, 8, len(matrix))
        file.add(f"{name}.int8", levels[0].T if name == TRANSPOSED else levels[0])
        file.add(f"{name}.scales", scales[0, 0] / np.float32(127))  # And the activations' step.
    else:
        padded = np.pad(matrix, [(0, -len(matrix) % INT4_BLOCK), (0, 0)])
        levels, scales = quantization.quantize(padded, 4, INT4_BLOCK)
        nibbles = (levels.transpose(2, 0, 1) + 8).astype(np.uint8)
        file.add(f"{name}.int4", nibbles[:, :, 0::2] | nibbles[:, :, 1::2] << 4)
        file.add(f"{name}.scales", scales[:, 0].T.reshape(-1))
