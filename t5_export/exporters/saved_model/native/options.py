"""Parses each row's options string inside the graph, by the rules of `runtime.api.options`."""

import collections
import types
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from t5_export.exporters.saved_model.native import faults, loops
from t5_export.runtime.api import option_strings as syntax
from t5_export.runtime.api import options as rules
from t5_export.runtime.api.options import ALIASES, ONNX_ONLY, REQUEST_TABLE, TABLE, Policy

_NUMBER_OPTIONS = tuple(name for name, option in TABLE.items() if not option.is_text)
_TEXT_OPTIONS = tuple(name for name, option in TABLE.items() if option.is_text)

# The numbers of `Options`, each a tensor with a value for every row.
if TYPE_CHECKING:
    RowOptions: TypeAlias = Any
else:
    RowOptions = collections.namedtuple("RowOptions", _NUMBER_OPTIONS)

_NUMBERS = (*_NUMBER_OPTIONS, "do_sample", *ALIASES)
_NAMES = (*_NUMBERS, *_TEXT_OPTIONS)
_EXCERPT_CHARACTERS = 40
_SIGNIFICANT_DIGITS = 20
_NEVER_IN_TEXT = b"\xff"


class RowTexts(NamedTuple):
    source_language: tf.Tensor
    target_language: tf.Tensor
    target_prefix: tf.Tensor


def defaults(policy: Policy, rows: tf.Tensor) -> RowOptions:
    values = ((name, getattr(policy.defaults, name)) for name in _NUMBER_OPTIONS)
    return RowOptions(*(tf.fill([rows], _dtype(name).as_numpy_dtype(value)) for name, value in values))


def parse(texts: tf.Tensor, policy: Policy) -> tuple[RowOptions, RowTexts, tf.Tensor]:
    """Each row's options and its error. A row with an error has the defaults."""
    rows, width = tf.size(texts), len(_NAMES)
    row, names, written, is_well_quoted = _mentions(texts)
    count = tf.size(row)
    mention = tf.range(count)
    matches = tf.equal(names[:, None], _NAMES)
    is_known = tf.reduce_any(matches, axis=1)
    column = tf.reduce_sum(tf.cast(matches, tf.int32) * tf.range(width), axis=1)
    values = _numbers(written)

    # The last mention of an option is the only one that counts.
    slot = row * width + column
    last = tf.math.unsorted_segment_max(tf.where(is_known, mention, -1), slot, rows * width)
    is_overruled = is_known & (mention < tf.gather(last, slot))
    is_fine = is_well_quoted & (is_overruled | (is_known & _is_allowed(values, written, column, policy)))
    culprit = tf.math.unsorted_segment_min(tf.where(is_fine, count, mention), row, rows)
    at_fault = tf.where(culprit < count)
    blamed = loops.take((names, written, is_well_quoted, is_known, column), tf.gather_nd(culprit, at_fault))
    complaint = tf.tensor_scatter_nd_update(tf.fill([rows], ""), at_fault, _complaints(policy, *blamed))

    last = tf.maximum(tf.reshape(last, [rows, width]), -1)
    given = tf.gather(tf.concat([np.zeros(1), values], axis=0), last[:, : len(_NUMBERS)] + 1)
    numbers, conflicts = _folded(given, last[:, : len(_NUMBERS)] >= 0, policy)
    default_texts = [getattr(policy.defaults, name) for name in RowTexts._fields]
    last_texts = tf.gather(last, [_NAMES.index(name) for name in RowTexts._fields], axis=1)
    own_texts = tf.where(
        last_texts >= 0, tf.gather(tf.concat([[""], written], 0), last_texts + 1), default_texts
    )
    if policy.choices:
        has_no_prefix = tf.equal(own_texts[:, RowTexts._fields.index("target_prefix")], "")
        conflicts.append(faults.unless(has_no_prefix, rules.HAS_CHOICES.format(name="target_prefix")))

    errors = faults.first_of(complaint, *conflicts)
    is_sound = faults.is_sound(errors)[:, None]
    table = tf.where(is_sound, numbers, _default_row(policy, _NUMBER_OPTIONS))
    columns = zip(_NUMBER_OPTIONS, tf.unstack(table, len(_NUMBER_OPTIONS), axis=1), strict=True)
    return (
        RowOptions(*(tf.cast(x, _dtype(name)) for name, x in columns)),
        RowTexts(*tf.unstack(tf.where(is_sound, own_texts, default_texts), len(default_texts), axis=1)),
        errors,
    )


def _mentions(texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
    """For each `name=value`: its row, its name, its value without quotes, and whether those were sound."""
    texts = tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8")
    marked = tf.strings.regex_replace(texts, syntax.PART, _NEVER_IN_TEXT + rb"\0" + _NEVER_IN_TEXT)
    places, parts, _ = tf.raw_ops.StringSplit(input=marked, delimiter=_NEVER_IN_TEXT)
    kept = tf.where(~tf.strings.regex_full_match(parts, f"[,{syntax.SPACE}]*"))[:, 0]
    row, parts = tf.cast(tf.gather(places[:, 0], kept), tf.int32), tf.gather(parts, kept)
    names = _trimmed(tf.strings.regex_replace(parts, "(?s)=.*", ""))
    written = _trimmed(tf.strings.regex_replace(parts, "^[^=]*=?", "", replace_global=False))
    is_well_quoted = tf.strings.regex_full_match(written, f'[^"]*|{syntax.QUOTED}')
    unquoted = tf.strings.regex_replace(tf.strings.regex_replace(written, r'^"|"\z', ""), '""', '"')
    return row, names, unquoted, is_well_quoted


def _trimmed(texts: tf.Tensor) -> tf.Tensor:
    return tf.strings.regex_replace(texts, rf"^[{syntax.SPACE}]+|[{syntax.SPACE}]+\z", "")


def _numbers(written: tf.Tensor) -> tf.Tensor:
    """NaN where a text is no number."""
    numerals = tf.strings.lower(written)
    for word, number in rules.OPTION_WORDS.items():
        numerals = tf.where(tf.equal(numerals, word), str(number), numerals)
    is_number = tf.strings.regex_full_match(numerals, rules.NUMBER_PATTERN)
    values = tf.strings.to_number(_shortened(tf.where(is_number, numerals, "0")), tf.float64)
    return tf.where(is_number, values, np.float64("nan"))


def _shortened(numerals: tf.Tensor) -> tf.Tensor:
    """The same numbers as sign, digits and exponent, since TensorFlow fails on over 31 characters."""
    sign, whole, fraction, exponent = (
        tf.strings.regex_replace(numerals, r"^([-+]?)([0-9]*)\.?([0-9]*)e?(.*)$", group, replace_global=False)
        for group in (r"\1", r"\2", r"\3", r"\4")
    )
    digits = tf.strings.regex_replace(whole + fraction, "^0*", "")
    kept = tf.strings.substr(digits, 0, _SIGNIFICANT_DIGITS)
    shift = tf.strings.length(digits) - tf.strings.length(kept) - tf.strings.length(fraction)
    power = tf.strings.to_number(tf.where(tf.equal(exponent, ""), "0", exponent), tf.float32)
    power = tf.clip_by_value(tf.cast(power, tf.int32) + shift, -999, 999)
    return tf.strings.join([sign, tf.where(tf.equal(kept, ""), "0", kept), "e", tf.strings.as_string(power)])


def _is_allowed(values: tf.Tensor, written: tf.Tensor, column: tf.Tensor, policy: Policy) -> tf.Tensor:
    """A number must be in its range. So must a text's length, which is 0 for what only ONNX can do."""
    ours = [ALIASES.get(name, name) for name in _NAMES]
    ranges = np.array([(0, 0) if name in ONNX_ONLY else policy.range_of(name) for name in ours], float)
    low, high = tf.unstack(tf.gather(ranges, column), 2, axis=1)
    characters = tf.cast(tf.strings.length(written, unit="UTF8_CHAR"), tf.float64)
    values = tf.where(column < len(_NUMBERS), values, characters)
    must_be_whole = tf.gather([REQUEST_TABLE[name].is_whole for name in ours], column)
    return (low <= values) & (values <= high) & (~must_be_whole | tf.equal(values, tf.floor(values)))


def _complaints(
    policy: Policy,
    names: tf.Tensor,
    written: tf.Tensor,
    is_well_quoted: tf.Tensor,
    is_known: tf.Tensor,
    column: tf.Tensor,
) -> tf.Tensor:
    """What to say of each of these mentions, which are at fault."""

    def rule(name: str) -> str:
        if name in ONNX_ONLY:
            return rules.NEEDS_ONNX.format(name=name)
        return policy.rule_of(name) + ", not "

    of_value = tf.where(
        tf.gather([name in ONNX_ONLY for name in _NAMES], column), "", faults.quoted(_excerpt(written))
    )
    before, _, after = rules.UNKNOWN_OPTION.partition("{name}")
    complaints = tf.where(
        is_known,
        tf.gather([rule(ALIASES.get(name, name)) for name in _NAMES], column) + of_value,
        tf.strings.join([before, faults.quoted(_excerpt(names)), after]),
    )
    return tf.where(is_well_quoted, complaints, syntax.BAD_QUOTES)


def _folded(given: tf.Tensor, is_given: tf.Tensor, policy: Policy) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """From the columns of `_NUMBERS` to those of `RowOptions`, with each way in which they may conflict."""
    table = tf.where(is_given, given, _default_row(policy, _NUMBERS))
    values, has = (
        dict(zip(_NUMBERS, tf.unstack(x, len(_NUMBERS), 1), strict=True)) for x in (table, is_given)
    )
    errors = []
    for alias, name in ALIASES.items():
        differ = has[alias] & has[name] & tf.not_equal(values[alias], values[name])
        errors.append(faults.unless(~differ, rules.TWO_NAMES.format(alias=alias, name=name)))
        values[name], has[name] = tf.where(has[alias], values[alias], values[name]), has[alias] | has[name]
    values |= rules.fold(values, has, tf.where)
    options = types.SimpleNamespace(**values)
    errors += [faults.unless(~conflicts(options), message) for message, conflicts in rules.CONFLICTS]
    for name in rules.NOT_WITH_CHOICES if policy.choices else ():
        if name in values:
            idle = np.array([getattr(policy.defaults, name), getattr(rules.Options, name)], float)
            is_idle = tf.reduce_any(tf.equal(values[name][:, None], idle), axis=1)
            errors.append(faults.unless(is_idle, rules.HAS_CHOICES.format(name=name)))
    return tf.stack([values[name] for name in _NUMBER_OPTIONS], axis=1), errors


def _excerpt(texts: tf.Tensor) -> tf.Tensor:
    # The op fails on an empty string when it counts in characters.
    padded = tf.strings.substr(texts + "\1", 0, _EXCERPT_CHARACTERS, unit="UTF8_CHAR")
    return tf.strings.regex_replace(padded, r"\x01\z", "")


def _default_row(policy: Policy, names: tuple[str, ...]) -> np.ndarray:
    return np.array([getattr(policy.defaults, name, 0) for name in names], float)


def _dtype(name: str) -> tf.DType:
    return tf.int32 if TABLE[name].is_whole else tf.float32
