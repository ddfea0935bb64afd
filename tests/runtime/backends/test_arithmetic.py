"""Every family, switch, precision and stored format gives the right numbers."""

import dataclasses
import itertools
import tarfile
from pathlib import Path

import numpy as np
import pytest

from t5_export.runtime.description import Description
from tests.runtime.backends import models
from tests.runtime.backends.calls import Row
from tests.runtime.backends.conftest import KINDS, ON_A_CPU

TOLERANCE = 1e-4
# Mean errors. Back ends have the same weights, but round activations in their own ways, or not at all.
FROM_THE_GRAPHS = 0.05
FROM_TRANSFORMERS = {"int8": 0.08, "int4": 0.3}
STORED = {
    "format_1_every_target": ("onnx_int8", "onnx_int4", "onnx_from_mesh"),
    "format_2": ("onnx_int8", "onnx_bart", "onnx_portable"),
}


def on_each_back_end(names, windowed):
    """`cuda` refuses the windowed models."""
    pairs = [*itertools.product(KINDS, names), *itertools.product(ON_A_CPU, windowed)]
    return pytest.mark.parametrize(("kind", "name"), pairs)


def of_targets(answers, targets):
    pairs = zip(answers.log_probs, targets, strict=True)
    return np.concatenate([log_probs[np.arange(len(target)), target] for log_probs, target in pairs])


def fitting(caller, name):
    """The checkpoint. A slow back end gets all its sequences from one model, and two from the others."""
    source = models.checkpoint(name)
    if not caller.is_slow or name == "t5-float32":
        return source
    return dataclasses.replace(
        source, inputs=source.inputs[:2], targets=source.targets[:2], answers=first(source.answers, 2)
    )


def first(answers, count):
    return models.Answers(answers.states[:count], answers.log_probs[:count])


def mean_error(found, expected):
    assert found.shape == expected.shape
    return np.abs(found - expected).mean()


@on_each_back_end([*models.EXACT, "encoder-float32"], models.WINDOWED_EXACT)
def test_states_are_transformers(opened, name):
    source = fitting(opened(name), name)
    states = opened(name).states(*source.inputs)
    assert states.dtype == np.float32
    np.testing.assert_allclose(states, np.concatenate(source.answers.states), atol=TOLERANCE)


@on_each_back_end(models.EXACT, models.WINDOWED_EXACT)
def test_forced_and_written_tokens_have_transformers_log_probabilities(opened, name):
    source, caller = fitting(opened(name), name), opened(name)
    handles = caller.encode(*source.inputs)
    forced = caller.force(handles, source.targets)
    assert [part.dtype for part in forced] == [np.float32, np.int32]
    np.testing.assert_allclose(forced.log_probs, of_targets(source.answers, source.targets), atol=TOLERANCE)
    assert forced.top_ids.tolist() == np.concatenate(source.answers.log_probs).argmax(axis=1).tolist()

    count = 3 if caller.is_slow and name != "t5-float32" else len(source.targets[0])
    written = caller.write([Row(handle) for handle in handles[: models.GREEDY]], count)
    for (ids, scores), target, expected in zip(
        written, source.targets, source.answers.log_probs, strict=False
    ):
        assert ids == target[:count]
        np.testing.assert_allclose(scores, expected[:count].max(axis=1), atol=TOLERANCE)


@on_each_back_end(models.QUANTIZED, models.WINDOWED_QUANTIZED)
def test_a_quantized_export_is_near_its_graphs_and_transformers(kind, opened, name):
    source, caller = fitting(opened(name), name), opened(name)
    graphs = first(models.graphs_answers(name), len(source.inputs))
    handles = caller.encode(*source.inputs)
    states, forced = caller.states(*source.inputs), caller.force(handles, source.targets).log_probs
    assert mean_error(states, np.concatenate(graphs.states)) < FROM_THE_GRAPHS
    assert mean_error(forced, of_targets(graphs, source.targets)) < FROM_THE_GRAPHS
    assert mean_error(states, np.concatenate(source.answers.states)) < FROM_TRANSFORMERS[name[-4:]]
    if name.endswith("int8"):  # Four bits take a tiny random decoder far from its float self.
        leeway = 1.25 if name == "t5gemma_2-int8" else 1  # Its graphs are at 0.080 too.
        assert (
            mean_error(forced, of_targets(source.answers, source.targets))
            < FROM_TRANSFORMERS["int8"] * leeway
        )
    if kind != "cuda":  # Which has only widened weights by now.
        ids, scores = zip(*caller.write([Row(handle) for handle in handles[:3]], 35), strict=True)
        again = caller.force(handles[:3], ids)
        assert mean_error(np.concatenate(scores), again.log_probs) < FROM_THE_GRAPHS
        assert np.mean(np.concatenate(ids) == again.top_ids) > 0.8


@pytest.mark.parametrize("archive", STORED)
def test_exports_of_older_formats_run(open_own, archive, tmp_path):
    inputs, targets = [list(range(5, 25)), [9, 1]], [list(range(40, 60)), [7, 8, 1]]
    with tarfile.open(Path(__file__).parents[2] / "data" / f"{archive}.tar.xz") as stored:
        stored.extractall(tmp_path, filter="data")
    for name in STORED[archive]:
        directory = tmp_path / name / "1"
        caller = open_own(Description.load(directory))
        forced = caller.force(caller.encode(*inputs), targets).log_probs
        expected = of_targets(models.ask_the_graphs(directory, inputs, targets), targets)
        assert mean_error(forced, expected) < (FROM_THE_GRAPHS if "int" in name else TOLERANCE), name


@on_each_back_end(["t5-float32"], ["longt5_global-float32", "wide_gemma-float32"])
def test_long_sequences_are_like_short_ones(opened, name):
    source, caller, random = models.checkpoint(name), opened(name), np.random.default_rng(1)
    lengths = (300, 150) if caller.is_slow else (699, 300)  # A softmax is taken 256 keys at a time.
    ids, target = (random.integers(3, 250, length).tolist() for length in lengths)
    logits = source.logits(ids, [models.START, *target[:-1]])
    expected = logits[np.arange(len(target)), target] - np.logaddexp.reduce(logits, axis=1)
    (handle,) = caller.encode(ids)
    np.testing.assert_allclose(caller.force([handle], [target]).log_probs, expected, atol=TOLERANCE)
    assert caller.advance([Row(handle)])[0][0] == [logits[0].argmax()]
