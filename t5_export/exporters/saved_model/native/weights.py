"""The graph's variables, and the checkpoint that fills them, written a shard at a time."""

import os
from collections.abc import Callable, Collection
from typing import assert_never

import numpy as np
import tensorflow as tf

from t5_export import quantization
from t5_export.exporters.saved_model.native import products
from t5_export.models import fusion
from t5_export.models.base import Shape
from t5_export.models.text import Seq2SeqModel
from t5_export.runtime.description.architecture import Role, WeightSpec
from t5_export.system import progress

_SHARD_BYTES = 2**29
_INT8_BLOCK = 64


class GraphWeights:
    """The weights as tensors. As matrices, token tables are [d_model, token]."""

    def __init__(self, values: dict[str, tf.Tensor], matrices: dict[str, products.Matrix]) -> None:
        self._values, self._matrices = values, matrices

    def matrix(self, name: str) -> products.Matrix:
        return self._matrices[name]

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __getitem__(self, name: str) -> tf.Tensor:
        return self._values[name]

    def bundled(self) -> Callable[[], "GraphWeights"]:
        """Returns a function that gives these weights again, from one tensor that refers to them all.

        A loop passes each tensor that it uses through six nodes of its own, at every step. With the weights
        apart, those nodes would be most of the graph, and most of the time that it takes to build and load.
        """
        parts = {name: matrix.parts for name, matrix in self._matrices.items()}
        tensors = tf.nest.flatten((self._values, parts))
        # Without the reshape, Python would copy every weight's shape each time that it passes the bundle on.
        bundle = tf.reshape(tf.raw_ops.OptionalFromValue(components=tensors), [])
        kinds = {"output_types": [x.dtype for x in tensors], "output_shapes": [x.shape for x in tensors]}

        def opened() -> GraphWeights:
            found = tf.raw_ops.OptionalGetValue(optional=bundle, **kinds)
            values, own_parts = tf.nest.pack_sequence_as((self._values, parts), found)
            return GraphWeights(
                values, {name: self._matrices[name].with_parts(own) for name, own in own_parts.items()}
            )

        return opened


class Variables(GraphWeights):
    """Declares every variable in the current graph."""

    def __init__(self, model: Seq2SeqModel, bits: int | None, kept_in_float: Collection[str]) -> None:
        super().__init__({}, {})
        self.saved: dict[str, tf.Variable] = {}
        self.widening: tf.Operation | None = None
        self._readers: dict[str, Callable[[], dict[str, np.ndarray]]] = {}
        for name, parts in fusion.fused_tensors(model.architecture).items():
            shape, read = _arranged(model, parts)
            spec = next(iter(parts.values()))
            if spec.role not in (Role.MATRIX, Role.TOKEN_TABLE):
                self._values[name] = self._add_float(name, shape, read)
                continue
            own_bits = None if name in kept_in_float else bits
            dtype = tf.bfloat16 if own_bits == 16 else tf.float32
            matrix = self._matrices[name] = products.matrix_for(model.architecture, name, spec, shape, dtype)
            if own_bits == 8:
                matrix.attach(self._add_int8(name, matrix, read))
            else:
                matrix.attach(self._add_float_matrix(name, matrix, read, dtype))

    def _declare(self, name: str, shape: Shape, dtype: tf.DType) -> tf.Variable:
        self.saved[name] = _variable(name, shape, dtype, tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
        return self.saved[name]

    def _add_float(
        self, name: str, shape: Shape, read: Callable[[], np.ndarray], dtype: tf.DType = tf.float32
    ) -> tf.Tensor:
        self._readers[name] = lambda: {name: np.ascontiguousarray(read(), dtype.as_numpy_dtype)}
        return self._declare(name, shape, dtype).read_value()

    def _add_float_matrix(
        self, name: str, matrix: products.Matrix, read: Callable[[], np.ndarray], dtype: tf.DType
    ) -> tf.Tensor:
        if dtype == matrix.dtype:
            return self._add_float(name, matrix.stored_shape, lambda: matrix.arrange(read(), np), dtype)
        narrow = self._add_float(f"{name}.{dtype.name}", matrix.shape, read, dtype)
        return self._widened(name, matrix, lambda: tf.cast(narrow, tf.float32))

    def _add_int8(self, name: str, matrix: products.Matrix, read: Callable[[], np.ndarray]) -> tf.Tensor:
        """TensorFlow's int8 kernels are slower than its float ones, so these are widened once, at load."""
        rows, columns = matrix.shape
        block = _INT8_BLOCK if rows % _INT8_BLOCK == 0 else rows
        levels = self._declare(f"{name}.levels", (rows // block, block, columns), tf.int8)
        scales = self._declare(f"{name}.scales", (rows // block, 1, columns), tf.float32)
        names = (f"{name}.levels", f"{name}.scales")
        self._readers[name] = lambda: dict(zip(names, quantization.quantize(read(), 8, block), strict=True))
        return self._widened(
            name, matrix, lambda: tf.reshape(tf.cast(levels, tf.float32) * scales, matrix.shape)
        )

    def _widened(self, name: str, matrix: products.Matrix, values: Callable[[], tf.Tensor]) -> tf.Tensor:
        widened = _variable(name, matrix.stored_shape, tf.float32, tf.compat.v1.GraphKeys.LOCAL_VARIABLES)
        # One after another, so that only one matrix at a time needs room for a temporary.
        with tf.control_dependencies([self.widening] if self.widening else []):
            self.widening = widened.assign(matrix.arrange(values(), tf), read_value=False)
        return widened.read_value()

    def write_checkpoint(self, prefix: str) -> None:
        shards: list[str] = []
        pending: dict[str, np.ndarray] = {}

        def flush() -> None:
            shards.append(f"{prefix}_temp/{len(shards)}")
            with tf.Graph().as_default(), tf.compat.v1.Session() as session:
                feeds = {name: tf.compat.v1.placeholder(values.dtype) for name, values in pending.items()}
                save = tf.raw_ops.SaveV2(
                    prefix=shards[-1],
                    tensor_names=list(feeds),
                    shape_and_slices=[""] * len(feeds),
                    tensors=list(feeds.values()),
                )
                session.run(save, {feeds[name]: values for name, values in pending.items()})
            pending.clear()

        os.makedirs(os.path.dirname(prefix))
        for read in progress.track(self._readers.values(), "weights"):
            if sum(values.nbytes for values in pending.values()) > _SHARD_BYTES:
                flush()
            pending.update(read())
        flush()
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            session.run(tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=shards, destination_prefix=prefix))


def _arranged(model: Seq2SeqModel, parts: dict[str, WeightSpec]) -> tuple[Shape, Callable[[], np.ndarray]]:
    """The shape of these tensors as the graph sees them, and a reader of their values."""
    architecture, spec = model.architecture, next(iter(parts.values()))

    def read() -> np.ndarray:
        values = [model.tensors[name].read() for name in parts]
        return values[0] if len(values) == 1 else np.concatenate(values, axis=-1)

    match spec.role:
        case Role.TOKEN_TABLE:
            return spec.shape[::-1], lambda: read().T
        case Role.POSITION_BIAS:
            shape = architecture.stored_shape(spec)[::-1]
            return shape, lambda: fusion.bias_by_offset(architecture, read(), spec)
        case Role.MATRIX | Role.BIAS | Role.NORM | Role.TOKEN_VECTOR | Role.POSITION_TABLE | Role.POOLING:
            return (*spec.shape[:-1], sum(part.shape[-1] for part in parts.values())), read
    assert_never(spec.role)


def _variable(name: str, shape: Shape, dtype: tf.DType, collection: str) -> tf.Variable:
    return tf.compat.v1.Variable(
        lambda: tf.fill(shape, tf.zeros((), dtype)),
        name=name,
        trainable=False,
        collections=[collection],
        use_resource=True,
    )
