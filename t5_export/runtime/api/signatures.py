"""Columns, as TensorFlow Serving and Triton have them on the wire: `call_of` in, and `columns_of` out."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from . import limits
from .calls import Arrays, Call, Kind, Result, Row, Text, require_rules_kept
from .cancellation import cancellable
from .errors import OptionError, RowError
from .option_strings import split_options
from .options import Options

if TYPE_CHECKING:
    from .model import Model

KEY = "key"  # An optional input that comes back unchanged, so that a batch job can match up its rows.
ROW_ERROR = "error"  # An optional output: why a row's other outputs are empty slots.
ADAPTER = "adapter"  # An optional input of every signature for text: each row's adapter, or "" for the base.
# What fills the slots of a row that has fewer than its neighbours. A real score may be lower, never equal.
NO_SCORE, NO_ID = -1e9, -1


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    dtype: str  # NumPy's name, or "string".
    shape: tuple[int | None, ...] | None  # None for an unknown dimension, or an unknown rank.


@dataclasses.dataclass(frozen=True)
class Signature:
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    kind: Kind = Kind.TENSORS

    def __str__(self) -> str:
        return f"{', '.join(self.inputs)} -> {', '.join(self.outputs)}"


class _Column(NamedTuple):
    dtype: str
    rank: int  # Of one row's value.
    read: Callable[[Result], Any]
    filler: float = 0


def _real(score: float) -> float:
    """Around NO_SCORE, float32 has steps of 64."""
    return NO_SCORE + 64 if abs(score - NO_SCORE) <= 32 else score


_TEXT = _Column("string", 0, lambda result: result.text)
_INPUT_TOKENS = _Column("int32", 0, lambda result: result.input_tokens)
_RANKING = {
    "probabilities": _Column("float32", 1, lambda result: result.probabilities),
    "labels": _Column("string", 1, lambda result: [choice.text for choice in result.choices]),
}
_OUTPUTS = {
    "serving_default": {"inputs": _Column("string", 0, lambda result: result.echo), "outputs": _TEXT}
    | _RANKING,
    "embed": {"embeddings": _Column("float32", 1, lambda result: result.vector)},
    "generate": {
        "outputs": _Column("string", 1, lambda result: [x.text for x in result.outputs]),
        "scores": _Column("float32", 1, lambda result: [_real(x.score) for x in result.outputs], NO_SCORE),
        "output_ids": _Column("int32", 2, lambda result: [list(x.ids) for x in result.outputs], NO_ID),
        "token_log_probs": _Column("float32", 2, lambda result: [list(x.log_probs) for x in result.outputs]),
        "confidence": _Column("float32", 1, lambda result: [x.confidence for x in result.outputs]),
        "truncated": _Column("bool", 0, lambda result: result.truncated),
        "finished": _Column("bool", 0, lambda result: result.finished),
        "input_tokens": _INPUT_TOKENS,
        "output_tokens": _Column("int32", 0, lambda result: result.output_tokens),
        "unknown_tokens": _Column("int32", 0, lambda result: result.unknown_tokens),
    },
    "rank": {
        "outputs": _TEXT,
        "scores": _Column("float32", 1, lambda result: [_real(x.score) for x in result.choices], NO_SCORE),
    }
    | _RANKING,
    "score": {
        "scores": _Column("float32", 0, lambda result: _real(result.outputs[0].score)),
        "targets": _TEXT,
        "token_log_probs": _Column("float32", 1, lambda result: list(result.outputs[0].log_probs)),
        "top_ids": _Column("int32", 1, lambda result: list(result.outputs[0].top_ids)),
        "input_ids": _Column("int32", 1, lambda result: list(result.input_ids)),
        "target_ids": _Column("int32", 1, lambda result: list(result.outputs[0].ids)),
        "input_tokens": _INPUT_TOKENS,
        "target_tokens": _Column("int32", 0, lambda result: result.output_tokens),
    },
}
_SECOND_INPUTS = {"generate": "options", "rank": "choices", "score": "targets"}


def standard_signatures(has_decoder: bool, embedding_size: int, choices: int) -> dict[str, Signature]:
    """Those of an ONNX export, which a native SavedModel has too."""

    def signature(name: str, widths: Mapping[str, int]) -> Signature:
        inputs = filter(None, ("inputs", _SECOND_INPUTS.get(name)))
        outputs = {
            output: TensorSpec(column.dtype, (None, *[widths.get(output)] * column.rank))
            for output, column in _OUTPUTS[name].items()
            if widths.get(output) != 0
        }
        return Signature(
            dict.fromkeys(inputs, TensorSpec("string", (None,))), outputs, kind_of(name, outputs)
        )

    embed = signature("embed", {"embeddings": embedding_size})
    if not has_decoder:
        return {"serving_default": embed, "embed": embed}
    default = signature("serving_default", dict.fromkeys(_RANKING, choices))
    return {"serving_default": default, "embed": embed} | {x: signature(x, {}) for x in _SECOND_INPUTS}


def kind_of(name: str, outputs: Collection[str]) -> Kind:
    """Of one of a text export's signatures."""
    if name == "serving_default":
        return Kind.EMBED if "embeddings" in outputs else Kind.GENERATE
    return Kind(name) if name in _OUTPUTS else Kind.TENSORS


def call_of(
    model: "Model", name: str, inputs: Mapping[str, Any], chosen: Mapping[str, Any] | None = None, **more: Any
) -> Call:
    """`chosen` are options for every row, beneath any of its own. `more` are other fields of the call."""
    if name not in model.signatures:
        raise OptionError(f"this export has no signature {name!r:.42}, only {', '.join(model.signatures)}")
    signature = model.signatures[name]
    optional = set() if signature.kind is Kind.TENSORS else {ADAPTER}
    if set(inputs) - optional != set(signature.inputs):
        raise OptionError(f"{name} takes the inputs {sorted(signature.inputs)}, not {sorted(inputs)}")
    common = model.options(chosen or {}, signature.kind)
    if signature.kind is Kind.TENSORS:
        tensors = {
            key: np.asarray(value, object if signature.inputs[key].dtype == "string" else None)
            for key, value in inputs.items()
        }
        return Call(Kind.TENSORS, [Row(tensors=tensors)], signature=name, **more)
    columns = {key: _checked_column(key, value, inputs["inputs"]) for key, value in inputs.items()}
    texts = columns["inputs"]
    own = zip(
        columns.get("options", [""] * len(texts)), columns.get(ADAPTER, [None] * len(texts)), strict=True
    )
    options = _own_options(model, signature.kind, own, chosen or {}, common)
    targets: list[Sequence[Text]] = [(text,) for text in columns.get("targets", ())] or [()] * len(texts)
    if "choices" in columns:
        split = {text: as_str(text).split("\t", limits.MAX_CHOICES) for text in set(columns["choices"])}
        targets = [split[text] for text in columns["choices"]]
        _limit_padding(len(targets) * max(map(len, targets), default=0), sum(map(len, targets)))
    more = {"log_probs": name == "generate", "echoes": name in ("serving_default", "score"), **more}
    return Call(signature.kind, list(map(Row, texts, options, targets)), **more)


def columns_of(model: "Model", name: str, inputs: Mapping[str, Any], results: Sequence[Result]) -> Arrays:
    """The signature's outputs for `call_of`'s results. Strings are object arrays of bytes."""
    signature = model.signatures[name]
    if signature.kind is Kind.TENSORS:
        return dict(results[0].tensors or {})
    if name == "serving_default":
        require_rules_kept(results)
    columns = {
        output: _padded(list(map(column.read, results)), column, signature.outputs[output])
        for output, column in _columns(name, signature).items()
    }
    passed = {KEY: inputs.get(KEY, ()), ROW_ERROR: [result.error for result in results]}
    columns |= {x: _as_bytes(np.array(passed[x], object)) for x in passed if x in signature.outputs}
    return {output: columns[output] for output in signature.outputs}


def fields_of(model: "Model", name: str, result: Result) -> dict[str, Any]:
    """One row's outputs by their names in the signature, with no padding. Vectors stay arrays."""
    return {output: column.read(result) for output, column in _columns(name, model.signatures[name]).items()}


def as_str(text: Text) -> str:
    return text if isinstance(text, str) else text.decode(errors="replace")


def _columns(name: str, signature: Signature) -> dict[str, _Column]:
    """A stored export may lack some of today's."""
    known = _OUTPUTS["embed" if signature.kind is Kind.EMBED else name]
    return {output: column for output, column in known.items() if output in signature.outputs}


def _checked_column(name: str, values: Any, texts: Any) -> list[Any]:
    kinds = (str, bytes, Mapping) if name == "options" else (str, bytes)
    is_list = (
        isinstance(values, Collection)
        and not isinstance(values, kinds)
        and getattr(values, "shape", None) != ()
    )
    if not is_list or not all(isinstance(value, kinds) for value in values):
        raise OptionError(f"{name} must be a list of texts")
    if len(values) > limits.MAX_ROWS:
        raise OptionError(limits.TOO_MANY_ROWS)
    if isinstance(texts, Collection) and len(values) != len(texts):
        raise OptionError(f"{name} must have one entry for each of inputs")
    return list(values)


def _own_options(
    model: "Model",
    kind: Kind,
    rows: Iterable[tuple[Any, Text | None]],
    chosen: Mapping[str, Any],
    common: Options,
) -> list[Options]:
    """Each row has its options and its adapter."""
    known: dict[object, Options] = {("", None): common, (b"", None): common}
    found = []
    for row, (own, adapter) in enumerate(cancellable(rows)):
        if (key := (id(own) if isinstance(own, Mapping) else own, adapter)) not in known:
            try:
                given = {**chosen, **(own if isinstance(own, Mapping) else split_options(as_str(own)))}
                named = {} if adapter is None else {ADAPTER: as_str(adapter)}
                if named and given.get(ADAPTER) not in (None, "", named[ADAPTER]):
                    raise OptionError("the input adapter and the option adapter differ: give only one")
                known[key] = model.options(given | named, kind)
            except OptionError as error:
                raise RowError(str(error), row) from None
        found.append(known[key])
    return found


def _padded(values: list[Any], column: _Column, spec: TensorSpec) -> np.ndarray:
    is_text = column.dtype == "string"
    if not column.rank:
        return _as_bytes(np.array(values, object)) if is_text else np.array(values, column.dtype)
    lines = values if column.rank == 1 else [line for value in values for line in value]
    widths = [max(map(len, x), default=0) for x in (values, lines)[: column.rank]]
    shape = [len(values), (spec.shape or (0, 0))[1] or max(widths[0], 1), *widths[1:]]
    most = limits.MAX_GENERATED_PADDING if column.rank == 2 else limits.MAX_PADDING
    _limit_padding(int(np.prod(shape)), sum(map(len, lines)), most)
    table = np.full(shape, "" if is_text else column.filler, object if is_text else column.dtype)
    for row, value in cancellable(zip(table, values, strict=True)):
        for slot, line in zip(*((row, value) if column.rank == 2 else ([row], [value])), strict=False):
            slot[: len(line)] = line
    return _as_bytes(table) if is_text else table


def _limit_padding(slots: int, filled: int, most: int = limits.MAX_PADDING) -> None:
    if slots - filled > most:
        raise OptionError(limits.TOO_MUCH_PADDING.format(limit=most))


def _as_bytes(texts: np.ndarray) -> np.ndarray:
    texts.flat[:] = [text.encode(errors="replace") if isinstance(text, str) else text for text in texts.flat]
    return texts
