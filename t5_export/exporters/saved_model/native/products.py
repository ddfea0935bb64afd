"""How each matrix lies in memory, and the product that is quickest on that layout.

A decoder step multiplies a few rows by every weight. For more than one row TensorFlow first copies the
matrix into panels, which takes as long as the product. It skips that for a narrow, contiguous matrix.
"""

import copy
import math
from typing import Any, Self

import numpy as np
import tensorflow as tf

from t5_export.models.base import Shape
from t5_export.runtime.description.architecture import Architecture, Role, WeightSpec

_PANEL_WIDTH = 64
_FLOATS_FOR_MORE_OPS = 2**22


class Matrix:
    """[inputs, outputs], as it is. Best for the encoder's many rows."""

    parts: tuple[tf.Tensor, ...]  # The stored tensor, and then any views of it that the product reads.

    def __init__(self, shape: Shape) -> None:
        self.shape = self.stored_shape = shape

    def arrange(self, values: Any, library: Any) -> Any:
        """From `shape` to `stored_shape`. The library is NumPy or TensorFlow, whichever holds the values."""
        return values

    def attach(self, stored: tf.Tensor) -> None:
        self.parts = (stored,)

    def with_parts(self, parts: tuple[tf.Tensor, ...]) -> Self:
        other = copy.copy(self)
        other.parts = parts
        return other

    @property
    def stored(self) -> tf.Tensor:
        return self.parts[0]

    def multiply(self, x: tf.Tensor) -> tf.Tensor:
        return tf.matmul(x, self.stored)

    def columns(self, ids: tf.Tensor) -> tf.Tensor:
        """[ids, inputs]"""
        return tf.transpose(tf.gather(self.stored, ids, axis=1))


class _AfterRelu(Matrix):
    """Its input is mostly zeros, and the rows that meet only zeros need not be read."""

    def multiply(self, x: tf.Tensor) -> tf.Tensor:
        places = tf.where(tf.not_equal(x, 0))

        def sparse() -> tf.Tensor:
            return tf.raw_ops.SparseTensorDenseMatMul(
                a_indices=places,
                a_values=tf.gather_nd(x, places),
                a_shape=tf.shape(x, tf.int64),
                b=self.stored,
            )

        # Beyond this, the sparse product would read more than the whole matrix.
        return tf.cond(tf.shape(places)[0] <= self.shape[0], sparse, lambda: tf.matmul(x, self.stored))


class _LookedUp(Matrix):
    """A token table that no product reads."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.stored_shape = shape, shape[::-1]

    def arrange(self, values: Any, library: Any) -> Any:
        return library.transpose(values)

    def multiply(self, x: tf.Tensor) -> tf.Tensor:
        return tf.matmul(x, self.stored, transpose_b=True)

    def columns(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.stored, ids)


class _Panels(Matrix):
    """[panels, inputs, width]. One op takes its panels in turn, so several ops share them among the cores."""

    def __init__(self, shape: Shape) -> None:
        inputs, outputs = self.shape = shape
        self._ops = 4 if inputs * outputs >= _FLOATS_FOR_MORE_OPS else 2
        self._width = min(_PANEL_WIDTH, math.ceil(outputs / self._ops))
        panels = self._ops * math.ceil(outputs / (self._ops * self._width))
        self._padded = panels * self._width
        self.stored_shape = (panels, inputs, self._width)

    def arrange(self, values: Any, library: Any) -> Any:
        inputs, outputs = self.shape
        if self._padded > outputs:
            values = library.pad(values, [[0, 0], [0, self._padded - outputs]])
        return library.transpose(library.reshape(values, [inputs, -1, self._width]), [1, 0, 2])

    def attach(self, stored: tf.Tensor) -> None:
        self.parts = (stored, *tf.split(stored, self._ops))  # Views, not copies.

    def multiply(self, x: tf.Tensor) -> tf.Tensor:
        # Not BatchMatMulV2, which oneDNN would take over and compile anew for every count of rows.
        parts = [tf.raw_ops.BatchMatMulV3(x=x, y=share, Tout=tf.float32) for share in self.parts[1:]]
        product = tf.reshape(tf.transpose(tf.concat(parts, axis=0), [1, 0, 2]), [-1, self._padded])
        return product if self._padded == self.shape[1] else tf.slice(product, [0, 0], [-1, self.shape[1]])

    def columns(self, ids: tf.Tensor) -> tf.Tensor:
        inputs, ids = self.shape[0], tf.cast(ids, tf.int64)
        firsts = ids // self._width * (inputs * self._width) + ids % self._width
        steps = np.arange(inputs, dtype=np.int64) * self._width
        return tf.gather(tf.reshape(self.stored, [-1]), firsts[:, None] + steps)


def matrix_for(architecture: Architecture, name: str, spec: WeightSpec, shape: Shape) -> Matrix:
    if spec.role is Role.TOKEN_TABLE:
        is_head = architecture.decoder_layers and name == architecture.head_name
        return _Panels(shape) if is_head else _LookedUp(shape)
    if spec.stack == "encoder" or (spec.block == "cross_attention" and spec.part in ("k", "v")):
        return Matrix(shape)
    if spec.part == "wo" and architecture.activation == "relu":
        return _AfterRelu(shape)
    return _Panels(shape)
