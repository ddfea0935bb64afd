"""Writes what each adapter changes, in the scale and the order in which the base's tensors are stored."""

import numpy as np

from t5_export.exporters.onnx import weights
from t5_export.exporters.onnx.graph import WeightFile
from t5_export.models import fusion
from t5_export.models.text import Adapter, LowRank, Seq2SeqModel
from t5_export.quantization.balancing import Balanced
from t5_export.runtime.description.architecture import LOGIT_BIAS, Role, WeightSpec, bias_of
from t5_export.runtime.description.weights import ADAPTED, OWNERS

_Piece = tuple[tuple[int, ...], list[np.ndarray]]  # A row of NAME.owners, and its part of NAME.adapted.


def write(model: Seq2SeqModel, file: WeightFile, balanced: Balanced) -> None:
    architecture = model.architecture
    for name, parts in fusion.fused_tensors(architecture).items():
        spec = next(iter(parts.values()))
        if spec.role is Role.BIAS and (spec.fused_into or name == LOGIT_BIAS):
            continue  # It goes with its matrix's updates.
        pieces: list[_Piece] = []
        for number, adapter in enumerate(model.adapters.values(), 1):
            if spec.role in (Role.MATRIX, Role.TOKEN_TABLE):
                first = 0
                for part, own in parts.items():
                    if update := _update(model, adapter, part, own, balanced):
                        pieces.append(((number, first, *update[0]), update[1]))
                    first += architecture.stored_shape(own)[1]
            elif name in adapter.copies:
                values = adapter.model.tensors[name].read() * balanced.output_factors.get(name, 1)
                padded = weights.with_padded_heads(architecture, spec, values)
                pieces.append(((number,), [weights.as_stored(architecture, spec, padded)]))
        if pieces:
            file.add(name + OWNERS, np.array([owner for owner, _ in pieces], np.int32))
            arrays = [array.ravel() for _, own in pieces for array in own]
            file.add(name + ADAPTED, np.concatenate(arrays, dtype=np.float32))


def _update(
    model: Seq2SeqModel, adapter: Adapter, name: str, spec: WeightSpec, balanced: Balanced
) -> _Piece | None:
    """With its columns, its rank, and whether it has gains and shifts."""
    is_head = name == model.architecture.head_name
    bias = LOGIT_BIAS if is_head else bias_of(name)
    if name not in adapter.updates and bias not in adapter.copies:
        return None
    inputs, outputs = spec.shape[::-1] if is_head else spec.shape
    nothing = LowRank(np.zeros((inputs, 0)), np.zeros((0, outputs)), None)
    down, up, gain = adapter.updates[name]() if name in adapter.updates else nothing
    factors = balanced.output_factors.get(name, 1)
    down, by_column = down * np.reshape(balanced.input_factors.get(name, 1), (-1, 1)), [*(up * factors)]
    if is_affine := gain is not None or bias in adapter.copies:
        gain, shift = np.ones(outputs) if gain is None else gain, np.zeros(outputs)
        if bias in model.tensors:  # The gain meets a product that has the base's bias already.
            shift = adapter.model.tensors[bias].read() - gain * model.tensors[bias].read()
        by_column += [gain, shift * factors]
    columns = np.stack(by_column)
    if spec.heads_axis == 0:
        down = weights.with_padded_heads(model.architecture, spec, down)
    else:
        columns = weights.with_padded_heads(model.architecture, spec, columns)
    return (columns.shape[1], len(up), is_affine), [down.T, columns]
