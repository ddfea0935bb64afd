"""The three loops that the signatures are built from."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

Nest = Any  # Tensors in tuples.

_CHUNK_BYTES = 2**29
_CHUNK_ROWS = 64


def while_loop(condition: Callable[[Any], tf.Tensor], body: Callable[[Any], Any], state: Any) -> Any:
    """`tf.while_loop` over one nested state, whose dimensions may all change."""
    state = tf.nest.map_structure(tf.convert_to_tensor, state)
    shapes = tf.nest.map_structure(lambda tensor: tf.TensorShape([None] * tensor.shape.rank), state)

    def ranked_body(current: Any) -> list[Any]:
        return [tf.nest.map_structure(_with_rank, body(current), shapes)]

    return tf.while_loop(
        condition,
        ranked_body,
        [state],
        shape_invariants=[shapes],
        parallel_iterations=1,
    )[0]


def _with_rank(tensor: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    tensor.set_shape(shape)
    return tensor


def take(state: Any, rows: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda tensor: tf.gather(tensor, rows), state)


def put(results: Any, rows: tf.Tensor, values: Any) -> Any:
    """Writes `values` into those rows of `results`, padding inner dimensions with zeros or empty text."""

    def put_one(whole: tf.Tensor, part: tf.Tensor) -> tf.Tensor:
        if whole.shape.rank > 1:
            missing = tf.concat([[0], (tf.shape(whole) - tf.shape(part))[1:]], axis=0)
            widths = tf.stack([tf.zeros_like(missing), missing], axis=1)
            part = tf.pad(part, widths, constant_values=tf.zeros([], part.dtype))
        return tf.tensor_scatter_nd_update(whole, rows[:, None], part)

    return tf.nest.map_structure(put_one, results, values)


def in_chunks(
    answer: Callable[[tf.Tensor], Any],
    results: Any,
    row_bytes: tf.Tensor,
    groups: tf.Tensor | None = None,
    wanted: tf.Tensor | None = None,
) -> Any:
    """Fills `results` with `answer(rows)`, for a few rows of like size and of one group at a time.

    That bounds the memory of any request, and wastes little on padding. A row that is not `wanted` is left
    as `results` has it.
    """
    row_bytes = tf.cast(row_bytes, tf.float64)
    groups = tf.zeros_like(row_bytes) if groups is None else tf.cast(groups, tf.float64)
    order = tf.argsort(groups * 2.0**38 + row_bytes, direction="DESCENDING", stable=True)
    if wanted is not None:
        order = tf.gather_nd(order, tf.where(tf.gather(wanted, order)))

    def next_chunk(state: Any) -> Any:
        waiting, filled = state
        fitting = tf.clip_by_value(_CHUNK_BYTES / tf.gather(row_bytes, waiting[0]), 1, _CHUNK_ROWS)
        near_groups = tf.gather(groups, waiting[: tf.cast(fitting, tf.int32)])
        count = tf.reduce_sum(tf.cast(tf.equal(near_groups, near_groups[0]), tf.int32))
        return waiting[count:], put(filled, waiting[:count], answer(waiting[:count]))

    return while_loop(lambda state: tf.size(state[0]) > 0, next_chunk, (order, results))[1]


def each_copy(rows: tf.Tensor, copies: tf.Tensor | int) -> tf.Tensor:
    """Where those rows are in a tensor that holds `copies` of each, such as its beams."""
    return tf.reshape(rows[:, None] * copies + tf.range(copies), [-1])


def until_all_finish(
    step: Callable[[Any, Any], Any], changing: Any, fixed: Any, results: Any, copies: tf.Tensor | int = 1
) -> Any:
    """Repeats `changing = step(changing, fixed)`, and drops finished rows along the way.

    `changing` has `done`; `result`, which `step` must leave alone once a row is done; and `cache`, which
    has `copies` of each row.
    """

    def run_then_drop(state: Any) -> Any:
        rows, current, constants, filled = state
        # Dropping copies every cache, so it waits until a quarter of the rows have finished.
        enough = (tf.size(rows) + 3) // 4
        current = while_loop(
            lambda now: tf.reduce_sum(tf.cast(now.done, tf.int32)) < enough,
            lambda now: step(now, constants),
            current,
        )
        going = tf.cast(tf.where(~current.done)[:, 0], tf.int32)
        cache = take(current.cache, each_copy(going, copies))
        return (
            tf.gather(rows, going),
            take(current._replace(cache=()), going)._replace(cache=cache),
            take(constants, going),
            put(filled, rows, current.result),
        )

    start = (tf.range(tf.size(changing.done)), changing, fixed, results)
    return while_loop(lambda state: tf.size(state[0]) > 0, run_then_drop, start)[3]
