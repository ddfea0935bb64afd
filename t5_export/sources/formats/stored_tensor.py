"""Reads one tensor from its place in a file. Nothing is mapped, so nothing stays in memory afterwards."""

import dataclasses
import math

import ml_dtypes
import numpy as np

from t5_export.errors import InputError
from t5_export.models.base import Shape
from t5_export.system import files

FLOAT_TYPES: dict[str, type] = {
    "float64": np.float64,
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
}


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    path: str
    offset: int
    dtype: str  # A key of FLOAT_TYPES.
    shape: Shape
    strides: Shape | None = None  # In elements, where the values are not in row order.

    @property
    def byte_count(self) -> int:
        count = math.prod(self.shape)
        if count and self.strides:
            count = 1 + sum(
                (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
            )
        return count * np.dtype(FLOAT_TYPES[self.dtype]).itemsize

    def __call__(self) -> np.ndarray:
        try:
            with files.open_binary(self.path) as stream:
                stream.seek(self.offset)
                content = stream.read(self.byte_count)
        except OSError as error:
            raise InputError(
                f"cannot read {self.path} any more: {error.strerror}.\n"
                "If training deletes its checkpoints, export from a copy."
            ) from error
        if len(content) < self.byte_count:
            raise InputError(
                f"{self.path} became shorter while it was being read.\n"
                "If training rewrites its checkpoints, export from a copy."
            )
        return self.values_in(content)

    def values_in(self, content: bytes) -> np.ndarray:
        values: np.ndarray = np.frombuffer(content, FLOAT_TYPES[self.dtype])
        if self.strides:
            strides = [stride * values.itemsize for stride in self.strides]
            return np.ndarray(self.shape, values.dtype, content, strides=strides).astype(
                np.float32, order="C"
            )
        return values.reshape(self.shape)


def refuse_type(path: str, name: str, dtype: str) -> InputError:
    return InputError(
        f"{name} in {path} has the type {dtype}: the model looks quantized already.\n"
        "Export its float32, float16 or bfloat16 weights, with --quantize for a small export."
    )
