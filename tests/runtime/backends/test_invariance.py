"""A row's answer does not depend on its company, on the threads, or on how its steps are cut into calls."""

import concurrent.futures
import itertools
import os
import signal

import numpy as np
import pytest

from tests.runtime.backends import models
from tests.runtime.backends.calls import Row
from tests.runtime.backends.conftest import ON_A_CPU

NAMES = ["wide-float32", "wide-int8", "wide-int4", "t5-int8", "bart-int8"]
WINDOWED = ["t5gemma_2-float32", "wide_gemma-int8", "longt5_global-int8"]


def assert_same(kind, name, found, expected):
    """Bit for bit on the compiled back end. The others' libraries choose their kernels by the shapes."""
    if kind == "compiled":
        np.testing.assert_array_equal(found, expected)
    else:  # The least change can tip an activation to its next level.
        assert np.abs(found - expected).mean() < (1e-5 if "float32" in name else 0.02)


def answers(caller, inputs, targets, count):
    """For each input: its states, a target's log-probabilities, written tokens' and the next candidates'."""
    handles = caller.encode(*inputs)
    states = np.split(caller.states(*inputs), np.cumsum(list(map(len, inputs)))[:-1])
    forced = np.split(caller.force(handles, targets).log_probs, np.cumsum(list(map(len, targets)))[:-1])
    rows = [
        Row(handle, temperature=len(ids) % 2, top_k=9) for handle, ids in zip(handles, inputs, strict=True)
    ]
    written = caller.write(rows, count)
    searched = caller.advance(
        [row.after(ids).but(candidates=3) for row, (ids, _) in zip(rows, written, strict=True)]
    )
    caller.release(*handles)
    return [
        np.concatenate([own.ravel(), log_probs, scores, best])
        for own, log_probs, (_, scores), (_, best) in zip(states, forced, written, searched, strict=True)
    ]


@pytest.mark.parametrize(
    ("kind", "name"),
    [*itertools.product(ON_A_CPU, NAMES), ("cuda", NAMES[0]), *itertools.product(["compiled"], WINDOWED)],
)
def test_neither_the_batch_nor_the_threads_change_an_answer(kind, opened, open_own, name):
    source, caller = models.checkpoint(name), opened(name)
    pairs = list(zip(source.inputs, source.targets, strict=True))[: 2 if caller.is_slow else None]
    count = 2 if caller.is_slow else 20
    alone = [answers(caller, [ids], [target], count)[0] for ids, target in pairs]
    batches = [(caller, 1)] if kind == "cuda" else [(caller, 7), (open_own(name, threads=3), 1)]
    for other, copies in batches + [(open_own(name, threads=2), 7)] * (kind == "compiled"):
        together = answers(other, *zip(*pairs[::-1] * copies, strict=True), count)
        assert_same(kind, name, np.concatenate(together), np.concatenate(alone[::-1] * copies))


@pytest.mark.parametrize("name", ["wide-float32", "wide-int8"])
def test_writing_stepping_searching_and_forcing_agree(kind, opened, name):
    caller = opened(name)
    row = Row(*caller.encode(models.checkpoint(name).inputs[1]))
    ((ids, scores),) = caller.write([row], 2 if caller.is_slow else 35)
    rows = [row, *(row.after(ids[:count]) for count in range(1, len(ids)))]
    for candidates in (0, 2):
        stepped = [caller.advance([own.but(candidates=candidates)])[0][1][0] for own in rows]
        assert_same(kind, name, np.array(stepped), scores)
    assert_same(kind, name, caller.force([row.handle], [ids]).log_probs, scores)


@pytest.mark.parametrize("kind", ["compiled"])
@pytest.mark.parametrize("name", ["wide_gemma-float32", "wide_gemma-int8"])
def test_writing_and_forcing_agree_where_a_softmax_is_taken_in_parts(opened, name):
    caller = opened(name)
    row = Row(*caller.encode([5, 6, 7] * 100), temperature=1)
    ((ids, scores),) = caller.write([row], 300)
    np.testing.assert_array_equal(caller.force([row.handle], [ids]).log_probs, scores)


@pytest.mark.parametrize("kind", ON_A_CPU)
def test_lanes_run_side_by_side(kind, open_own):
    name = "wide-int8"
    source, caller = models.checkpoint(name), open_own(name, threads=4)
    lanes = caller.backend.lanes_for(1000)
    assert lanes >= caller.backend.lanes_for(1) >= 1 and caller.backend.batch_rows >= 1

    def ask(number):
        own = type(caller)(caller.backend, source.architecture, caller.is_slow)
        return answers(own, [source.inputs[number % 2]], [source.targets[0]], 20)[0]

    expected = [ask(0), ask(1)]
    with concurrent.futures.ThreadPoolExecutor(lanes) as pool:
        for number, found in enumerate(pool.map(ask, range(6 * lanes))):
            assert_same(kind, name, found, expected[number % 2])


@pytest.mark.parametrize("kind", ON_A_CPU)  # CUDA itself cannot survive one.
def test_a_forked_child_goes_on(kind, open_own):
    source, caller = models.checkpoint("wide"), open_own("wide-float32", threads=2)

    def is_right():
        return caller.write([Row(*caller.encode(source.inputs[0]))], 5)[0][0] == source.targets[0][:5]

    assert is_right()
    if not (child := os.fork()):
        status = 1
        try:
            signal.alarm(120)
            was_right = is_right()
            caller.backend.close()
            status = int(not was_right)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0 and is_right()
