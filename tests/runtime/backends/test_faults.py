"""Bad calls and failed arithmetic harm nothing else."""

import dataclasses
import shutil
import signal

import numpy as np
import pytest

from t5_export.runtime.backends.seam import MAX_SLOTS, PAGE
from t5_export.runtime.description import Description
from t5_export.runtime.description.weights import DamagedWeights
from tests.runtime.backends import models
from tests.runtime.backends.calls import Row, ints, rows_of

NAME = "gated-float32"
POISON = 274
HUGE = 2**31 - 1


def copy_of(name, tmp_path):
    return Description.load(shutil.copytree(models.export(name).directory, tmp_path / name))


def bad_calls(caller, handle, released):
    backend, size, good = caller.backend, caller.vocab_size, Row(handle, 5, 1)

    def advance(row=good, steps=1, **changes):
        rows = rows_of([row], vocab_size=size)
        return lambda: backend.advance(dataclasses.replace(rows, **changes), steps)

    for token in (-1, size, HUGE):
        yield f"encode id {token}", lambda token=token: caller.encode([5], [6, token])
        yield f"states id {token}", lambda token=token: caller.states([token])
        yield f"target id {token}", lambda token=token: caller.force([handle], [[5, token]])
        yield f"start id {token}", lambda token=token: caller.force([handle], [[5]], start=token)
        yield f"fed id {token}", advance(good.but(token=token))
        yield f"stop id {token}", advance(stops=ints([token]))
        yield f"biased id {token}", advance(good.but(biases={token: 1.0}))
        yield f"penalized id {token}", advance(good.but(penalized=(token,)))
    for lengths in ([0, 2], [3], [1], [-1, 3], [HUGE, HUGE, 4]):
        arrays = ints([5, 6]), ints(lengths)
        yield f"encode lengths {lengths}", lambda arrays=arrays: backend.encode(*arrays)
        yield f"states lengths {lengths}", lambda arrays=arrays: backend.states(*arrays)
        yield f"force lengths {lengths}", lambda a=arrays: backend.force(ints([handle] * len(a[1])), 0, *a)
    for other in (-1, released, 10**6, HUGE):
        yield f"advance handle {other}", advance(Row(other))
        yield f"force handle {other}", lambda other=other: caller.force([other], [[5]])
        yield f"release handle {other}", lambda other=other: caller.release(handle, other)
    for value in (-1, MAX_SLOTS):
        yield f"slot {value}", advance(good.but(slot=value, parent=0))
        yield f"parent {value}", advance(good.but(parent=value, length=0))
    for length in (-1, 2, HUGE):
        yield f"length {length}", advance(good.but(length=length))
    yield "a past from an empty slot", advance(good.but(parent=3))
    yield "a slot twice", lambda: caller.advance([good, good])
    yield "negative candidates", advance(good.but(candidates=-1))
    yield "no steps", advance(steps=0)
    yield "too few uniforms", advance(good.but(temperature=1.0), steps=2)
    yield "too few tokens", advance(tokens=ints([]))
    masked = good.but(allowed=(5,), biases={6: 1.0})
    edits = rows_of([masked], vocab_size=size).edits
    for changes in (
        {"mask_of": ints([1])},
        {"mask_of": ints([-2])},
        {"masks": edits.masks[:, :-1].copy()},
        {"biases": edits.biases[:0]},
        {"biased": edits.biased._replace(starts=ints([0, 2]))},
        {"biased": edits.biased._replace(starts=ints([-1, 1]))},
    ):
        yield f"edits {changes}", advance(masked, edits=dataclasses.replace(edits, **changes))


def test_whatever_is_out_of_range_is_refused_and_changes_nothing(opened):
    caller, source = opened(NAME), models.checkpoint(NAME)
    handle, released = caller.encode(source.inputs[0], [5])
    caller.release(released)
    ((first, _),) = caller.advance([Row(handle)])
    for name, call in bad_calls(caller, handle, released):
        with pytest.raises(ValueError):
            call()
            pytest.fail(f"{name} was taken")
    assert caller.advance([Row(handle).after(first)])[0][0] == source.targets[0][1:2]


@pytest.mark.parametrize("kind", ["onnxruntime", "compiled"])
def test_ctrl_c_during_encode_keeps_no_cache(open_own):
    caller = open_own(NAME, capacity=1024 * PAGE)
    inputs = ints([5] * 1024 * PAGE), ints([128 * PAGE] * 8)  # They fill the caches.
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)  # Of this process's work, however busy the machine.
            caller.backend.encode(*inputs)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    caller.encode([5])


def test_nothing_goes_beyond_the_last_position(opened):
    caller, last = opened("bart-float32"), models.checkpoint("bart").architecture.max_positions
    (handle,) = caller.encode([5] * last)
    caller.force([handle], [[6] * last])
    too_long = [5] * (last + 1)
    for call in (caller.encode, caller.states, lambda ids: caller.force([handle], [ids])):
        with pytest.raises(ValueError):
            call(too_long)


def test_a_row_writes_up_to_the_last_position(open_own):
    description, last = models.export("bart-float32"), 3
    index = dict(description.weights.index)
    for name in ("encoder.positions", "decoder.positions"):
        index[name] = dataclasses.replace(index[name], shape=(last, description.architecture.encoder.d_model))
    architecture = dataclasses.replace(description.architecture, max_positions=last)
    weights = dataclasses.replace(description.weights, index=index)
    caller = open_own(dataclasses.replace(description, architecture=architecture, weights=weights))
    (handle,) = caller.encode([5])
    row = Row(handle).after(caller.advance([Row(handle)])[0][0])
    row = row.after(caller.advance([row, Row(handle, slot=1)], steps=last + 9)[0][0])
    while row.length < last:
        row = row.after(caller.advance([row], steps=last + 9)[0][0])
    assert row.length == last
    with pytest.raises(ValueError):
        caller.advance([row])


def test_a_model_without_a_decoder_has_only_states(opened):
    with pytest.raises(ValueError):
        opened("encoder-float32").encode([5])


@pytest.mark.parametrize("name", [NAME, "gated-int4"])
def test_nan_ends_its_own_row_and_stays_out_of_the_others(open_own, name, tmp_path):
    description = copy_of(name, tmp_path)
    index = description.weights.index
    entry = index.get("embedding") or index["embedding.scales"]
    table = np.memmap(description.weights.path, np.float32, "r+", entry.offset, entry.shape)
    table[POISON] = np.nan
    table.flush()
    caller = open_own(description, capacity=256)
    healthy = {"biases": {POISON: -np.inf}}
    sick, sound = caller.encode([5] * 15 + [POISON], [5, 6])
    rows = [Row(sick), Row(sick, slot=1, temperature=1.0, top_p=0.5), Row(sick, slot=2, scored=0)]
    rows += [Row(sound, allowed=(POISON,)), Row(sound, slot=1, **healthy)]
    *failed, late, (ids, scores) = caller.write(rows, 3)
    assert [np.isnan(own).tolist() for _, own in [*failed, late]] == [[True]] * 3 + [[False, True]]
    assert len(ids) == 3 and np.isfinite(scores).all()
    searched = caller.advance([Row(sick, candidates=3), Row(sound, candidates=3)])
    assert [np.isnan(own[-1]) for _, own in searched] == [True, False]
    assert np.isnan(caller.force([sick, sound], [[7], [7, 8]]).log_probs).tolist() == [True, False, False]

    caller.release(sick, sound)  # The next rows get the pages that hold NaN.
    for again, _ in caller.write([Row(handle, **healthy) for handle in caller.encode(*[[5, 6]] * 4)], 3):
        assert again == ids


def test_an_open_back_end_no_longer_needs_its_files(open_own, tmp_path):
    description, source = copy_of(NAME, tmp_path), models.checkpoint(NAME)
    caller = open_own(description)
    content = np.memmap(description.weights.path, np.uint8, "r+")
    content[:] = 0
    content.flush()
    shutil.rmtree(description.directory)
    assert caller.write([Row(*caller.encode(source.inputs[0]))], 2)[0][0] == source.targets[0][:2]


def test_weights_that_are_cut_short_are_refused(open_own, tmp_path):
    description = copy_of(NAME, tmp_path)
    with open(description.weights.path, "r+b") as weights:
        weights.truncate(5000)
    with pytest.raises(DamagedWeights):
        open_own(description)
