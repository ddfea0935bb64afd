"""The graph's variables, and the checkpoint that fills them, written a shard at a time."""

import functools
import os
from collections.abc import Callable, Collection

import numpy as np
import tensorflow as tf

from t5_export import quantization
from t5_export.models import layout
from t5_export.models.model import Shape, T5Model
from t5_export.system import progress

_SHARD_BYTES = 2**29
_INT8_BLOCK = 64


class Weights:
    """Declares every variable in the current graph. Token tables are [d_model, token]."""

    def __init__(self, model: T5Model, bits: int | None, kept_in_float: Collection[str]) -> None:
        architecture = model.plain_architecture()
        shapes = architecture.tensor_shapes()
        self.saved: dict[str, tf.Variable] = {}
        self.widening: tf.Operation | None = None
        self._values: dict[str, tf.Tensor] = {}
        self._readers: dict[str, Callable[[], dict[str, np.ndarray]]] = {}

        def add(name: str, shape: Shape, read: Callable[[], np.ndarray], is_matrix: bool = False) -> None:
            if bits and is_matrix and name not in kept_in_float:
                self._add_int8(name, shape, read)
            else:
                self._values[name] = self._declare(name, shape, tf.float32).read_value()
                self._readers[name] = lambda: {name: read()}

        def read_bias(name: str) -> np.ndarray:
            return layout.bias_by_offset(architecture, model.tensors[name].read(), name.partition(".")[0])

        for name, parts in layout.fused_matrices(architecture).items():
            shape = (shapes[parts[0]][0], sum(shapes[part][1] for part in parts))
            add(name, shape, functools.partial(layout.read_fused, model, parts), is_matrix=True)
        for name, any_shape in shapes.items():
            if name in ("embedding", "lm_head"):
                add(name, any_shape[::-1], lambda name=name: model.tensors[name].read().T, is_matrix=True)  # type: ignore[misc]
            elif name.endswith("norm"):
                add(name, any_shape, model.tensors[name].read)
            elif name.endswith("position_bias"):
                width = 2 * architecture.position_max_distance + 1
                add(name, (architecture.num_heads, width), functools.partial(read_bias, name))

    def __getitem__(self, name: str) -> tf.Tensor:
        return self._values[name]

    def _declare(self, name: str, shape: Shape, dtype: tf.DType) -> tf.Variable:
        self.saved[name] = _variable(name, shape, dtype, tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
        return self.saved[name]

    def _add_int8(self, name: str, shape: Shape, read: Callable[[], np.ndarray]) -> None:
        """TensorFlow's int8 kernels are slower than its float ones, so these are widened once, at load."""
        rows, columns = shape
        block = _INT8_BLOCK if rows % _INT8_BLOCK == 0 else rows
        levels = self._declare(f"{name}.levels", (rows // block, block, columns), tf.int8)
        scales = self._declare(f"{name}.scales", (rows // block, 1, columns), tf.float32)
        widened = _variable(name, shape, tf.float32, tf.compat.v1.GraphKeys.LOCAL_VARIABLES)
        # One after another, so that only one matrix at a time needs room for a temporary.
        with tf.control_dependencies([self.widening] if self.widening else []):
            values = tf.reshape(tf.cast(levels, tf.float32) * scales, shape)
            self.widening = widened.assign(values, read_value=False)
        self._values[name] = widened.read_value()
        names = (f"{name}.levels", f"{name}.scales")
        self._readers[name] = lambda: dict(zip(names, quantization.quantize(read(), 8, block), strict=True))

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


def _variable(name: str, shape: Shape, dtype: tf.DType, collection: str) -> tf.Variable:
    return tf.compat.v1.Variable(
        lambda: tf.fill(shape, tf.zeros((), dtype)),
        name=name,
        trainable=False,
        collections=[collection],
        use_resource=True,
    )
