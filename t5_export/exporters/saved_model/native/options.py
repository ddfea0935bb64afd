"""Parses each row's options string inside the graph, by the rules of `runtime.options`."""

import collections
import dataclasses
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import tensorflow as tf

from t5_export.runtime import options as rules
from t5_export.runtime.options import OPTION_NAMES, Policy

# The fields of `Options`, each a tensor with a value for every row.
if TYPE_CHECKING:
    RowOptions: TypeAlias = Any
else:
    RowOptions = collections.namedtuple("RowOptions", OPTION_NAMES)


def require(holds: tf.Tensor, *message: Any) -> tf.Operation:
    """Fails the request unless `holds` is true throughout. A tensor in `message` gives its first culprit."""
    parts = [part if isinstance(part, str) else tf.boolean_mask(part, ~holds)[:1] for part in message]
    return tf.raw_ops.Assert(condition=tf.reduce_all(holds), data=parts, summarize=1)


def defaults(policy: Policy, rows: tf.Tensor) -> RowOptions:
    return _columns(tf.broadcast_to(_default_row(policy), [rows, len(OPTION_NAMES)]))


def parse(texts: tf.Tensor, policy: Policy) -> RowOptions:
    rows, width = tf.size(texts), len(OPTION_NAMES)
    # Skips the empty parts, as `"a=1,,b=2"` has.
    parts = tf.compat.v1.string_split(tf.strings.regex_replace(texts, r"[ \t\r\n]", ""), ",")
    names = tf.strings.regex_replace(parts.values, "=.*", "")
    written = tf.strings.regex_replace(parts.values, "^[^=]*=?", "")
    matches = tf.equal(names[:, None], OPTION_NAMES)
    column = tf.reduce_sum(tf.cast(matches, tf.int64) * np.arange(width), axis=1)
    known = require(
        tf.reduce_any(matches, axis=1),
        "unknown option",
        _shortened(names),
        f"- the options are {', '.join(OPTION_NAMES)}",
    )
    numerals = written
    for word, number in rules.OPTION_WORDS.items():
        numerals = tf.strings.regex_replace(numerals, f"(?i)^{word}$", str(number))
    is_number = tf.strings.regex_full_match(numerals, rules.NUMBER_PATTERN) & (
        tf.strings.length(numerals) < 31
    )
    values = tf.strings.to_number(tf.where(is_number, numerals, "0"), tf.float64)
    low, high = tf.unstack(
        tf.gather(np.array([policy.ranges()[name] for name in OPTION_NAMES], float), column), axis=1
    )
    must_be_whole = tf.gather([name in rules.WHOLE_OPTIONS for name in OPTION_NAMES], column)
    is_valid = (
        is_number & (low <= values) & (values <= high) & (~must_be_whole | tf.equal(values, tf.floor(values)))
    )
    with tf.control_dependencies([known]):
        rule = tf.gather([f"{policy.range_rule(name)}, not" for name in OPTION_NAMES], column)
        in_range = require(is_valid, rule, _shortened(written))
    with tf.control_dependencies([in_range]):
        # The last mention of an option wins.
        last = tf.math.unsorted_segment_max(
            tf.range(tf.size(values)), parts.indices[:, 0] * width + column, rows * width
        )
        last = tf.reshape(last, [rows, width])
        chosen = tf.gather(tf.concat([np.zeros(1), values], axis=0), tf.maximum(last, -1) + 1)
        table = tf.where(last >= 0, chosen, _default_row(policy))
    options, is_given = _columns(table), RowOptions(*tf.unstack(last >= 0, width, axis=1))
    shapes_sampling = (is_given.top_k & (options.top_k > 0)) | (is_given.top_p & (options.top_p < 1))
    checks = [require(~conflicts(options), message) for message, conflicts in rules.CONFLICTS]
    checks.append(require(~shapes_sampling | (options.temperature > 0), rules.NEEDS_TEMPERATURE))
    with tf.control_dependencies(checks):
        return tf.nest.map_structure(tf.identity, options)


def _shortened(texts: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(texts, 0, 40)


def _default_row(policy: Policy) -> np.ndarray:
    return np.array(dataclasses.astuple(policy.defaults), float)


def _columns(table: tf.Tensor) -> RowOptions:
    columns = zip(OPTION_NAMES, tf.unstack(table, len(OPTION_NAMES), axis=1), strict=True)
    return RowOptions(
        *(tf.cast(x, tf.int32 if name in rules.WHOLE_OPTIONS else tf.float32) for name, x in columns)
    )
