"""Runs an original SavedModel and its repaired copy on the same inputs, and compares every output."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry
from tensorflow.python.saved_model import loader_impl

from t5_export.errors import CheckFailed, InputError
from t5_export.runtime.api.calls import Arrays
from t5_export.runtime.api.signatures import Signature, TensorSpec
from t5_export.runtime.server.protocols.tf_serving import Tensors, read_tensors
from t5_export.runtime.server.wire import BadRequest
from t5_export.system import files
from t5_export.tf_files import saved_model_files, tf_checkpoint
from t5_export.verification.report import Check, Report

_TEXTS = (
    "translate English to German: The house is wonderful.",
    "summarize: Ünïcödé, 数字 and 3.14 all belong in one line.",
    "",  # Also a valid serialized tf.Example.
)
_UNKNOWN_SIZE = 3
_TOLERANCE = 1e-5

Answer = Arrays | str  # The outputs, or why there are none.


def read_requests(paths: Sequence[str], signatures: Mapping[str, Signature]) -> list[Tensors]:
    requests = []
    for path in paths:
        try:
            requests.append(read_tensors(files.read_bytes(path), signatures))
        except BadRequest as error:
            raise InputError(f"{path}: {error}.\nWrite it as the body of a predict request.") from error
    return requests


def compare(
    original: str,
    graph: saved_model_files.MetaGraph,
    repaired: str,
    texts: Sequence[str],
    own_requests: Sequence[Tensors],
) -> Report:
    requests = [*_probes(graph.signatures, (*_TEXTS, *texts)), *own_requests]
    # One at a time, so that memory need hold only one model.
    expected = _answers(original, graph.tags, requests, ignore_pins=True)
    batch = [_whole_batch(graph.signatures, texts)] if graph.hides_fixed_batch else []
    found = _answers(repaired, ("serve",), [*requests, *batch], ignore_pins=False)
    checks, untried = [], {}
    for name in graph.signatures:
        pairs = [(expected[i], found[i]) for i, request in enumerate(requests) if request.signature == name]
        if answered := [(before, after) for before, after in pairs if not isinstance(before, str)]:
            differences = list(filter(None, (_difference(before, after) for before, after in answered)))
            detail = f"the same outputs for {len(answered) - len(differences)} requests"
            if differences:
                detail += f" of {len(answered)}"
            checks.append(Check(name, not differences, detail, next(iter(differences), "")))
        else:
            untried[name] = pairs[0][0] if pairs else "no inputs could be made up"
    if batch:
        checks.append(_batch_check(batch[0], found[-1]))
    advice = "Pass --verify_request=FILE, with the JSON of a predict request that it answers."
    refusals = "; ".join(f"{name} ({why})" for name, why in untried.items())  # These may quote a request.
    if len(untried) == len(graph.signatures):
        raise CheckFailed(f"the original answers none of the trial inputs: {refusals}.\n{advice}")
    caveat = f"Not compared, as the original refuses the trial inputs: {', '.join(untried)}. {advice}"
    return Report("the original SavedModel", tuple(checks), caveat if untried else "", refusals)


def _probes(signatures: Mapping[str, Signature], texts: Sequence[str]) -> Iterator[Tensors]:
    """Requests of one row, which even a fixed batch size takes."""
    generator = np.random.default_rng(0)
    for name, signature in signatures.items():
        for text in texts:
            with contextlib.suppress(TypeError):  # A type that NumPy lacks.
                inputs = {
                    tensor: _made_up(spec, "" if tensor == "options" else text, generator)
                    for tensor, spec in signature.inputs.items()
                }
                yield Tensors(name, inputs)


def _made_up(spec: TensorSpec, text: str, generator: np.random.Generator) -> np.ndarray:
    shape = (1, *(_UNKNOWN_SIZE if size is None else size for size in (spec.shape or ())[1:]))
    if spec.dtype == "string":
        return np.full(shape, text.encode(), dtype=object)
    dtype = np.dtype(spec.dtype)
    # Whole numbers are often indices, and every table has rows 0 and 1.
    return (generator.random(shape) if dtype.kind == "f" else generator.integers(0, 2, shape)).astype(dtype)


def _whole_batch(signatures: Mapping[str, Signature], texts: Sequence[str]) -> Tensors:
    name, signature = next(iter(signatures.items()))
    column = np.array([text.encode() for text in (*_TEXTS, *texts)], dtype=object)
    return Tensors(name, dict.fromkeys(signature.inputs, column))


def _batch_check(request: Tensors, answer: Answer) -> Check:
    rows = len(next(iter(request.inputs.values())))
    if isinstance(answer, str):
        return Check("batch", False, answer)
    counts = sorted({len(value) for value in answer.values()})
    return Check("batch", counts == [rows], f"{rows} rows in, {' and '.join(map(str, counts))} out")


def _answers(
    directory: str, tags: Sequence[str], requests: Sequence[Tensors], ignore_pins: bool
) -> list[Answer]:
    config = tf.compat.v1.ConfigProto(allow_soft_placement=ignore_pins)
    session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
    with session, tf_checkpoint.openable(os.path.join(directory, "")) as path:
        try:
            loader = loader_impl.SavedModelLoader(path)
            _fix_seeds(loader.get_meta_graph_def_from_tags(tags))
            meta_graph = loader.load(session, tags, clear_devices=ignore_pins)
        except (OSError, RuntimeError, ValueError, KeyError, tf.errors.OpError) as error:
            which = directory if ignore_pins else "the repaired model"
            raise CheckFailed(
                f"{which} does not load: {_first_line(error)}\n"
                "Copy it again, or export again from the checkpoint."
            ) from error
        return [_answer(session, meta_graph.signature_def[r.signature], r.inputs) for r in requests]


def _answer(session: Any, definition: Any, inputs: Arrays) -> Answer:
    try:
        feeds = {definition.inputs[name].name: value for name, value in inputs.items()}
        outputs = session.run({name: info.name for name, info in definition.outputs.items()}, feeds)
    except (ValueError, TypeError, KeyError, tf.errors.OpError) as error:
        return _first_line(error)
    return {name: np.asarray(value) for name, value in outputs.items()}


def _fix_seeds(meta_graph: Any) -> None:
    """`MtfModel.export` samples by default. Seeded alike, in memory only, both models draw the same."""
    for node in saved_model_files.nodes(meta_graph):
        definition = op_def_registry.get(node.op)
        if definition and {"seed", "seed2"} <= {attribute.name for attribute in definition.attr}:
            node.attr["seed"].i = node.attr["seed2"].i = 1


def _difference(before: Arrays, after: Answer) -> str:
    if isinstance(after, str):
        return f"only the repaired model fails: {after}"
    for name, expected in before.items():
        found = after.get(name)
        if found is None or found.shape != expected.shape:
            return f"{name} had the shape {expected.shape}, and now {found if found is None else found.shape}"
        if expected.dtype.kind in "fc":
            is_same = np.allclose(found, expected, rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True)
        else:
            is_same = np.array_equal(found, expected)
        if not is_same:
            return f"{name} was {str(expected.tolist())[:200]}, and is now {str(found.tolist())[:200]}"
    return ""


def _first_line(error: Exception) -> str:
    """TensorFlow puts an op's own complaint after its account of the graph."""
    lines = [line.strip() for line in str(getattr(error, "message", error)).splitlines() if line.strip()]
    causes = [before for before, line in zip(lines, lines[1:], strict=False) if line.startswith("[[")]
    return (causes or lines or [type(error).__name__])[0][:300]
