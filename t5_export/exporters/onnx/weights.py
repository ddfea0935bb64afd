"""Writes T5's tensors to the weight file, one at a time, in the form that each kernel takes."""

from collections.abc import Collection, Mapping

import numpy as np

from t5_export import quantization
from t5_export.exporters.onnx.graph import WeightFile
from t5_export.models import fusion
from t5_export.models.text import Seq2SeqModel
from t5_export.quantization.balancing import balancer_of
from t5_export.runtime.description.architecture import Architecture, Role, WeightSpec, bias_of
from t5_export.runtime.description.weights import INT4_BLOCK
from t5_export.system import progress

# Stored as [token, width], unlike every other matrix: a column would cost a cache miss for each entry.
TRANSPOSED = ("embedding", "encoder.embedding", "lm_head")


def write(
    model: Seq2SeqModel,
    file: WeightFile,
    bits: int | None,
    kept_in_float: Collection[str],
    typical_inputs: Mapping[str, np.ndarray],
) -> None:
    architecture = model.architecture
    # What rounding a matrix takes from its product with a typical input, its bias gives back.
    drifts: dict[str, np.ndarray] = {}
    for name, parts in progress.track(fusion.fused_tensors(architecture).items(), "weights"):
        padded = [with_padded_heads(architecture, parts[part], model.tensors[part].read()) for part in parts]
        values, spec = np.concatenate(padded, axis=-1), next(iter(parts.values()))
        its_bits = None if name in kept_in_float else bits
        match spec.role:
            case Role.MATRIX:
                rounded = _add_matrix(file, name, values, its_bits)
                if rounded and (typical := typical_inputs.get(next(iter(parts)))) is not None:
                    if spec.heads_axis == 0:
                        typical = with_padded_heads(architecture, spec, typical)
                    drifts[bias_of(name)] = _drift(typical, values, *rounded)
            case Role.TOKEN_TABLE:
                # Four bits would cost too much here: every error in this table lands straight on a logit.
                _add_matrix(file, name, values.T, its_bits and 8)
            case _:
                file.add(name, as_stored(architecture, spec, values) + drifts.get(name, 0))
    specs = architecture.tensors()
    by_head = {balancer_of(name): spec for name, spec in specs.items() if spec.heads_axis == 0}
    for name in sorted(model.tensors.keys() - specs.keys()):  # What balancing has added.
        values = model.tensors[name].read()
        file.add(name, with_padded_heads(architecture, by_head[name], values) if name in by_head else values)


def as_stored(architecture: Architecture, spec: WeightSpec, values: np.ndarray) -> np.ndarray:
    """A tensor that is neither a matrix nor a token table, once its heads are padded."""
    if spec.role is Role.POSITION_BIAS:
        return fusion.bias_by_offset(architecture, values, spec).T
    is_last = (spec.stack, spec.part) == ("decoder", "final_norm")
    return values * np.float32(architecture.logit_scale) if is_last else values


def with_padded_heads(architecture: Architecture, spec: WeightSpec, values: np.ndarray) -> np.ndarray:
    if spec.heads_axis is None:
        return values
    attention = architecture.attention_of(spec)
    if not (missing := attention.head_size - attention.d_kv):
        return values
    head_ends = np.arange(0, values.shape[spec.heads_axis], attention.d_kv) + attention.d_kv
    return np.insert(values, np.repeat(head_ends, missing), 0, axis=spec.heads_axis)


def _add_matrix(
    file: WeightFile, name: str, matrix: np.ndarray, bits: int | None
) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns the levels and scales, if it was rounded."""
    file.input_widths[name] = len(matrix)
    if bits is None:
        file.add(name, matrix.T if name in TRANSPOSED else matrix)
        return None
    if bits == 8:
        levels, scales = quantization.quantize_in_pairs(matrix)
        file.add(f"{name}.int8", levels[0].T if name in TRANSPOSED else levels[0])
        file.add(f"{name}.scales", scales[0, 0] / np.float32(127))  # And the activations' step.
    else:
        padded = np.pad(matrix, [(0, -len(matrix) % INT4_BLOCK), (0, 0)])
        levels, scales = quantization.quantize(padded, 4, INT4_BLOCK)
        # As bfloat16s they are off by 0.4% at most, and the compiled back end has a tenth less to read.
        scales = ((scales.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
        nibbles = (levels.transpose(2, 0, 1) + 8).astype(np.uint8)
        file.add(f"{name}.int4", nibbles[:, :, 0::2] | nibbles[:, :, 1::2] << 4)
        file.add(f"{name}.scales", scales[:, 0].T.reshape(-1))
    return levels, scales


def _drift(typical: np.ndarray, matrix: np.ndarray, levels: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """What rounding takes from the product with a typical input, which the bias then makes up for."""
    rounded = (levels * scales).reshape(-1, matrix.shape[1])[: len(matrix)]
    return typical @ (matrix - rounded)
