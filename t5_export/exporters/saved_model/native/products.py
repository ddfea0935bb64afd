"""How each matrix lies in memory, and the product that is quickest on that layout.

One graph has to serve with and without oneDNN, which TensorFlow turns on by the CPU at hand. The figures
here are milliseconds for 1, 4 and 16 rows of T5-Small, on two cores of a Zen 5.
"""

import copy
import math
from typing import Any, Self

import numpy as np
import tensorflow as tf

from t5_export.models.base import Shape
from t5_export.runtime.description.architecture import Architecture, Role, WeightSpec

# All the layers and the output projection, with oneDNN: 5.3, 6.5, 11.5 at 64; 5.3, 6.9, 11.5 at 32.
_PANEL_WIDTH = 64
# The output projection twice, without oneDNN: 5.8, 5.2, 9.8 in such shares; 9.3, 7.9, 11.3 whole; and
# 6.5, 11.1, 17.3 in panels, each of which TensorFlow copies before a product with several rows.
_SHARE_WIDTH = 4096
# Without oneDNN, one row by 96 MB takes 7.4 of CPU time at a width of 4,016, 9.5 at 1,024, 16.5 at 256, and
# 6.9 in panels. So narrow shares do not pay, and a few wide ones would leave cores idle.
_WIDE = 4 * _SHARE_WIDTH


def permuted(x: tf.Tensor, order: list[int]) -> tf.Tensor:
    """Transposes as integers, which oneDNN leaves alone. Its own op took a fifth of a beam search."""
    return tf.bitcast(tf.transpose(tf.bitcast(x, tf.int32), order), tf.float32)


class Matrix:
    """[inputs, outputs], as it is. Best for the encoder's many rows."""

    dtype = tf.float32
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


class _Shares(Matrix):
    """[shares, inputs, width]. One op with few rows keeps to one core, so each share has an op of its own."""

    def __init__(self, shape: Shape, count: int) -> None:
        inputs, outputs = self.shape = shape
        self._count, self._width = count, math.ceil(outputs / count)
        self._padding = count * self._width - outputs
        self.stored_shape = (count, inputs, self._width)

    def arrange(self, values: Any, library: Any) -> Any:
        if self._padding:
            values = library.pad(values, [[0, 0], [0, self._padding]])
        return library.transpose(library.reshape(values, [self.shape[0], self._count, -1]), [1, 0, 2])

    def attach(self, stored: tf.Tensor) -> None:
        self.parts = (stored, *tf.unstack(stored))  # Views, not copies.

    def multiply(self, x: tf.Tensor) -> tf.Tensor:
        return self._joined([tf.matmul(x, share) for share in self.parts[1:]])

    def columns(self, ids: tf.Tensor) -> tf.Tensor:
        inputs, ids = self.shape[0], tf.cast(ids, tf.int64)
        firsts = ids // self._width * (inputs * self._width) + ids % self._width
        steps = np.arange(inputs, dtype=np.int64) * self._width
        return tf.gather(tf.reshape(self.stored, [-1]), firsts[:, None] + steps)

    def _joined(self, products: list[tf.Tensor]) -> tf.Tensor:
        product = products[0] if len(products) == 1 else tf.concat(products, axis=1)
        return tf.slice(product, [0, 0], [-1, self.shape[1]]) if self._padding else product


class _Panels(_Shares):
    """Shares so narrow that each is one run of memory. Two ops each take half of them in turn."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, 2 * math.ceil(shape[1] / _PANEL_WIDTH / 2))

    def attach(self, stored: tf.Tensor) -> None:
        self.parts = (stored, *tf.split(stored, 2))

    def multiply(self, x: tf.Tensor) -> tf.Tensor:
        # Not BatchMatMulV2, which oneDNN would take over and compile anew for every count of rows.
        halves = [tf.raw_ops.BatchMatMulV3(x=x, y=half, Tout=tf.float32) for half in self.parts[1:]]
        return self._joined(
            [tf.reshape(permuted(tf.concat(halves, 0), [1, 0, 2]), [-1, self._count * self._width])]
        )


class _Transposed(_Shares):
    """[shares, width, inputs]: for a table that is only looked up, and for bfloat16.

    The layers in bfloat16 take 3.2, 4.3, 5.6 so, and 3.2, 4.5, 7.1 untransposed. As constants, which oneDNN
    packs only once, they take 3.1, 4.1, 5.1, but a graph cannot hold more than 2 GB of those.
    """

    def __init__(self, shape: Shape, count: int, dtype: tf.DType) -> None:
        super().__init__(shape, count)
        self.dtype, self.stored_shape = dtype, (count, self._width, shape[0])

    def arrange(self, values: Any, library: Any) -> Any:
        return library.transpose(super().arrange(values, library), [0, 2, 1])

    def multiply(self, x: tf.Tensor) -> tf.Tensor:
        x = tf.cast(x, self.dtype)
        product = self._joined([tf.matmul(x, share, transpose_b=True) for share in self.parts[1:]])
        return tf.cast(product, tf.float32)

    def columns(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.gather(tf.reshape(self.stored, [-1, self.shape[0]]), ids), tf.float32)


def matrix_for(
    architecture: Architecture, name: str, spec: WeightSpec, shape: Shape, dtype: tf.DType
) -> Matrix:
    """The matrix's own `dtype` is float32 where that is the faster."""
    is_head = architecture.decoder_layers and name == architecture.head_name
    if spec.role is Role.TOKEN_TABLE and not is_head:
        return _Transposed(shape, 1, dtype)
    if not is_head and (
        spec.stack == "encoder" or (spec.block == "cross_attention" and spec.part in ("k", "v"))
    ):
        return Matrix(shape) if dtype == tf.float32 else _Transposed(shape, 1, dtype)
    if spec.part == "wo" and architecture.activation == "relu":
        return _AfterRelu(shape)
    count = 2 * math.ceil(shape[1] / _SHARE_WIDTH / 2)
    if dtype != tf.float32:
        return _Transposed(shape, count, dtype)
    return _Shares(shape, count) if shape[1] >= _WIDE else _Panels(shape)
