"""Edits, samples and candidates are those of `select`, and calls end when they should."""

import numpy as np
import pytest

from t5_export.runtime.backends.select import select
from tests.runtime.backends import models
from tests.runtime.backends.calls import SOON, Row, ints, rows_of

NAME = "gated-float32"
TIED = models.TIED_IDS
TIED_ON_TOP = dict.fromkeys(TIED, 64.0)
ALMOST_ONE = np.nextafter(1, 0)


def selected(logits, row, step=0, **settings):
    rows = rows_of([row], step + 1, vocab_size=logits.shape[1], **settings)
    (ids,), (scores,), (count,) = select(logits[step : step + 1], rows, step)
    return ids[:count].tolist(), scores[:count]


def edited(logits, handle):
    """Rows whose edits each change the best token, or would if they were applied in another order."""
    size, order = len(logits), np.argsort(-logits).tolist()
    best, worst = order[0], order[-1]
    lifted = float(logits[best] - logits[worst])
    settings = [
        {},
        {"biases": {best: -np.inf, order[1]: -np.inf}},
        {"biases": {size - 1: 50.0, 0: 49.0}},
        {"penalized": tuple(order[:5]), "penalty": 9.0},
        {"penalized": tuple(order[-40:-5]), "penalty": 0.01, "allowed": tuple(order[-40:])},
        {"penalized": (worst,), "penalty": 3.0, "biases": {worst: lifted + 1}},
        {
            "penalized": tuple(range(0, size, 2)),
            "penalty": 2.0,
            "biases": dict.fromkeys(range(1, size, 3), -1.0),
        },
        {"allowed": (31, 32, size - 1), "biases": {best: 99.0}},
        {"allowed": (31, 32, size - 1)},
        {"allowed": ()},
        {"biases": TIED_ON_TOP},
    ]
    return [Row(handle, slot=slot, **own) for slot, own in enumerate(settings)]


def check_written(caller, name, rows, count):
    source = models.checkpoint(name)
    for row, (ids, scores) in zip(rows, caller.write(rows, count), strict=True):
        logits = source.logits(source.inputs[0], [row.token, *ids[:-1]])
        for step, (token, score) in enumerate(zip(ids, scores, strict=True)):
            # Rounding may move a draw that falls on the very edge between two tokens.
            draws = (np.clip(np.add(row.uniforms, nudge), 0, ALMOST_ONE) for nudge in (-1e-5, 0, 1e-5))
            options = [selected(logits, row.but(uniforms=tuple(own)), step) for own in draws]
            expected = {own_ids[0]: own_scores[0] for own_ids, own_scores in options}
            assert token in expected, (row, step)
            assert score == pytest.approx(expected[token], abs=1e-4)


@pytest.mark.parametrize("name", [NAME, "wide-float32"])
def test_a_writing_row_edits_its_logits_at_every_step(opened, name):
    caller, source = opened(name), models.checkpoint(name)
    logits = source.logits(source.inputs[0], [models.START])[0]
    check_written(caller, name, edited(logits, *caller.encode(source.inputs[0])), 2 if caller.is_slow else 6)


@pytest.mark.parametrize("renormalizes", [False, True])
@pytest.mark.parametrize("name", [NAME, "wide-float32"])
def test_a_searching_row_edits_its_log_probabilities(opened, name, renormalizes):
    caller, source = opened(name), models.checkpoint(name)
    logits = source.logits(source.inputs[0], [models.START])
    rows = [
        row.but(candidates=4 + row.slot % 3) for row in edited(logits[0], *caller.encode(source.inputs[0]))
    ]
    rows[3] = rows[3].but(candidates=0)
    for row, (ids, scores) in zip(rows, caller.advance(rows, renormalizes=renormalizes), strict=True):
        ranking, expected = selected(
            logits, row.but(candidates=row.candidates and 10**6), renormalizes=renormalizes
        )
        np.testing.assert_allclose(scores, expected[: row.candidates or 1], atol=1e-4, rtol=1e-5)
        for place, token in enumerate(
            ids
        ):  # Rounding may swap two that are close, but never two that are equal.
            assert token == ranking[place] or 0 < abs(expected[place] - expected[ranking.index(token)]) < 1e-6


def test_there_are_never_more_candidates_than_tokens(opened):
    caller = opened(NAME)
    ((ids, scores),) = caller.advance([Row(*caller.encode([5, 6]), candidates=caller.vocab_size + 9)])
    assert sorted(ids) == list(range(caller.vocab_size))
    assert list(zip(-scores, ids, strict=True)) == sorted(zip(-scores, ids, strict=True))


@pytest.mark.parametrize("name", [NAME, "wide-float32"])
def test_samples_are_the_references(opened, name):
    caller, source, random = opened(name), models.checkpoint(name), np.random.default_rng(3)
    settings = [
        {"temperature": 0.0, "top_k": 5},
        {"temperature": 1e-30},
        {"temperature": 0.7},
        {"temperature": 3.0, "top_k": 1},
        {"top_k": 7},
        {"top_k": 10**6},
        {"top_p": 1e-6},
        {"top_p": 0.6},
        {"temperature": 4.0, "top_p": 0.95},
        {"typical_p": 0.3},
        {"temperature": 2.0, "min_p": 0.3},
        {"min_p": 1.0},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.2, "typical_p": 0.7},
        {"top_k": 9, "allowed": (3, 40, 41, 99), "penalized": (40,), "penalty": 2.0},
        {"top_p": 0.5, "allowed": ()},
    ]
    count, (handle,) = (1 + (name == NAME) if caller.is_slow else 12), caller.encode(source.inputs[0])
    rows = [
        Row(handle, slot=slot, uniforms=tuple(random.random(count)), **({"temperature": 1.0} | own))
        for slot, own in enumerate(settings)
    ]
    check_written(caller, name, rows, count)


@pytest.mark.parametrize("cut", [{"top_k": 3}, {"top_p": 0.2}, {"typical_p": 0.2}], ids=str)
def test_cuts_keep_ties_and_draws_go_by_id(opened, cut):
    caller = opened(NAME)
    (handle,) = caller.encode([5, 6])
    rows = [
        Row(handle, slot=slot, biases=TIED_ON_TOP, temperature=1.0, uniforms=(uniform,), **cut)
        for slot, uniform in enumerate([0.0, 0.55, ALMOST_ONE])
    ]
    assert [ids for ids, _ in caller.advance(rows)] == [[TIED[0]], [TIED[5]], [TIED[-1]]]


@pytest.mark.parametrize("name", ["t5-float32", "wide-int8"])
def test_going_without_scores_changes_no_token(opened, name):
    caller = opened(name)
    rows = [Row(handle) for handle in caller.encode(*models.checkpoint(name).inputs[:3])]
    rows[2] = rows[2].but(temperature=1.0)
    count = 2 if caller.is_slow else 30
    scored, unscored = caller.write(rows, count), caller.write([row.but(scored=0) for row in rows], count)
    assert [ids for ids, _ in unscored] == [ids for ids, _ in scored]
    assert all(np.isfinite(scores).all() for _, scores in unscored)


def test_a_row_ends_with_any_stop_id_and_its_past_ends_there(opened):
    caller, source = opened(NAME), models.checkpoint(NAME)
    handles, targets = caller.encode(*source.inputs[:2]), source.targets[:2]
    stops = [targets[0][2], targets[1][5]]
    ends = [1 + min(place for place, token in enumerate(target) if token in stops) for target in targets]
    written = caller.write([Row(handle) for handle in handles], 30, stops)
    assert [ids for ids, _ in written] == [target[:end] for target, end in zip(targets, ends, strict=True)]
    row = Row(handles[0]).after(written[0][0])
    with pytest.raises(ValueError):
        caller.advance([row.but(length=row.length + 1)])
    assert caller.advance([row])[0][0] == [targets[0][ends[0]]]


def test_a_call_returns_soon_after_a_stop_or_an_interrupt(opened):
    caller = opened(NAME)
    first, second = caller.encode([5, 6], [7])
    endless = Row(second, biases={9: -np.inf})
    stopped, other = caller.advance([Row(first, allowed=(9,)), endless], steps=200, stops=[9])
    assert stopped[0] == [9] and len(other[0]) <= 1 + SOON
    ((ids, _),) = caller.advance([endless], steps=200, interrupt=ints([1]))
    assert len(ids) <= SOON
