"""The loops that the signatures are built from."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

Nest = Any  # Tensors in tuples.

CHUNK_BYTES = 2**29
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
            whole, part = _padded(whole, part), _padded(part, whole)
        return tf.tensor_scatter_nd_update(whole, rows[:, None], part)

    return tf.nest.map_structure(put_one, results, values)


def _padded(tensor: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    missing = tf.concat([[0], tf.maximum(tf.shape(other) - tf.shape(tensor), 0)[1:]], axis=0)
    widths = tf.stack([tf.zeros_like(missing), missing], axis=1)
    return tf.pad(tensor, widths, constant_values=tf.zeros([], tensor.dtype))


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
    row_bytes, groups, order = _in_order(row_bytes, groups, wanted)

    def next_chunk(state: Any) -> Any:
        waiting, filled = state
        count = _fitting(waiting, row_bytes, groups)
        return waiting[count:], put(filled, waiting[:count], answer(waiting[:count]))

    return while_loop(lambda state: tf.size(state[0]) > 0, next_chunk, (order, results))[1]


def in_chunks_with_retries(
    answer: Callable[[tf.Tensor], tuple[Any, tf.Tensor]],
    results: Any,
    usual_bytes: tf.Tensor,
    most_bytes: tf.Tensor,
    groups: tf.Tensor | None = None,
    wanted: tf.Tensor | None = None,
) -> Any:
    """`in_chunks`, where `answer` also marks the rows that it left. They go again, fewer at a time."""
    usual_bytes, groups, order = _in_order(usual_bytes, groups, wanted)
    # A row's second try has a number of its own, past all the first tries.
    size = tf.size(groups)
    row_bytes = tf.concat([usual_bytes, tf.cast(most_bytes, tf.float64)], axis=0)
    groups = tf.concat([groups, groups + 0.5], axis=0)

    def next_chunk(state: Any) -> Any:
        waiting, filled = state
        count = _fitting(waiting, row_bytes, groups)
        rows = waiting[:count] % size
        values, is_left = answer(rows)
        again = tf.gather_nd(rows, tf.where(is_left)) + size
        return tf.concat([waiting[count:], again], axis=0), put(filled, rows, values)

    return while_loop(lambda state: tf.size(state[0]) > 0, next_chunk, (order, results))[1]


def _in_order(
    row_bytes: tf.Tensor, groups: tf.Tensor | None, wanted: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    row_bytes = tf.cast(row_bytes, tf.float64)
    groups = tf.zeros_like(row_bytes) if groups is None else tf.cast(groups, tf.float64)
    order = tf.math.top_k(groups * 2.0**38 + row_bytes, tf.size(groups)).indices
    return (
        row_bytes,
        groups,
        order if wanted is None else tf.gather_nd(order, tf.where(tf.gather(wanted, order))),
    )


def _fitting(waiting: tf.Tensor, row_bytes: tf.Tensor, groups: tf.Tensor) -> tf.Tensor:
    """How many of the first rows make a chunk: those of one group, none of them larger than the first."""
    largest = tf.gather(row_bytes, waiting[0])
    near = waiting[: tf.cast(tf.clip_by_value(CHUNK_BYTES / largest, 1, _CHUNK_ROWS), tf.int32)]
    near_groups = tf.gather(groups, near)
    fits = tf.equal(near_groups, near_groups[0]) & (tf.gather(row_bytes, near) <= largest)
    return tf.reduce_sum(tf.math.cumprod(tf.cast(fits, tf.int32)))


def each_copy(rows: tf.Tensor, copies: tf.Tensor | int) -> tf.Tensor:
    """Where those rows are in a tensor that holds `copies` of each, such as its beams."""
    return tf.reshape(rows[:, None] * copies + tf.range(copies), [-1])


def until_all_finish(
    stepper: Callable[[Any], Callable[[Any], Any]],
    changing: Any,
    fixed: Any,
    copies: tf.Tensor | int,
    cache_tokens: int,
) -> tuple[Any, tf.Tensor]:
    """Repeats `changing = stepper(fixed)(changing)`, and drops finished rows along the way.

    `changing` has `done`; `result`, whose `ids` grow by one at each step, and which a step must otherwise
    leave alone once a row is done; and `cache`, which has `copies` of each row. When the caches reach
    `cache_tokens`, half of the rows are left unfinished. Returns each row's result, and which rows were left.
    """

    def width_of(result: Any) -> tf.Tensor:
        return tf.shape(result.ids)[2]

    def run_then_drop(state: Any) -> Any:
        rows, current, constants, filled = state
        # Dropping copies every cache, so it waits until a quarter of the rows have finished.
        enough = (tf.size(rows) + 3) // 4
        widest = tf.where(tf.size(rows) > 1, cache_tokens // (tf.size(rows) * copies), tf.int32.max)
        current = while_loop(
            lambda now: (
                (tf.reduce_sum(tf.cast(now.done, tf.int32)) < enough) & (width_of(now.result) <= widest)
            ),
            stepper(constants),
            current,
        )
        going, width = tf.cast(tf.where(~current.done)[:, 0], tf.int32), width_of(current.result)
        count = tf.size(going)
        going = going[: tf.where(count * copies > cache_tokens // width, (count + 1) // 2, count)]
        cache = take(current.cache, each_copy(going, copies))
        results, is_done = filled
        results = results.widened(width - width_of(results))
        return (
            tf.gather(rows, going),
            take(current._replace(cache=()), going)._replace(cache=cache),
            take(constants, going),
            tf.nest.map_structure(
                lambda whole, part: tf.tensor_scatter_nd_update(whole, rows[:, None], part),
                (results, is_done),
                (current.result, current.done),
            ),
        )

    start = (tf.range(tf.size(changing.done)), changing, fixed, (changing.result, changing.done))
    results, is_done = while_loop(lambda state: tf.size(state[0]) > 0, run_then_drop, start)[3]
    return results, ~is_done
