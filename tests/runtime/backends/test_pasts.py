"""What a row remembers: its own past or a parent's, as far as it asks, and nobody else's."""

import numpy as np
import pytest

from t5_export.runtime.backends.seam import MAX_SLOTS, PAGE, CacheFull
from t5_export.runtime.backends.select import log_softmax
from tests.runtime.backends import models
from tests.runtime.backends.calls import Row

NAME = "gated-float32"


class Follower:
    """Notes what each slot was fed, and holds every answer to a pass over that whole sequence."""

    def __init__(self, caller, name, numbers):
        self.caller, self.source = caller, models.checkpoint(name)
        inputs = [self.source.inputs[number] for number in numbers]
        self.inputs = dict(zip(caller.encode(*inputs), inputs, strict=True))
        self.pasts = {}

    def advance(self, rows, steps=1):
        before, answers = dict(self.pasts), self.caller.advance(rows, steps)
        for row, (ids, scores) in zip(rows, answers, strict=True):
            past = before.get((row.handle, row.slot if row.parent is None else row.parent), [])
            fed = [*past[: row.length], row.token, *([] if row.candidates else ids[:-1])]
            self.pasts[row.handle, row.slot] = fed
            expected = log_softmax(self.source.logits(self.inputs[row.handle], fed)[row.length :])
            places = 0 if row.candidates else np.arange(len(ids))
            np.testing.assert_allclose(scores, expected[places, ids], atol=1e-4, err_msg=str(row))
        return answers

    def fill(self, row, length):
        while row.length < length:
            row = row.after(self.advance([row], length - row.length)[0][0])


@pytest.mark.parametrize("name", [NAME, "bart-float32"])
def test_beams_swap_share_and_drop_pasts_across_a_pages_end(opened, name):
    follower, random = Follower(opened(name), name, [0, 1]), np.random.default_rng(0)
    first, second = follower.inputs
    follower.fill(Row(first), PAGE - 2)
    for step, parents in enumerate([(0, 0, 0), (1, 2, 0), (2, 2, 0), (1, 0, 0), (2, 1, 1)]):
        rows = [
            Row(handle, int(random.integers(3, 200)), age + step, slot, parent, candidates=2)
            for handle, age in ((first, PAGE - 2), (second, 0))
            for slot, parent in enumerate(parents)
        ]
        follower.advance(rows)


def test_a_slot_forgets_what_lies_beyond_its_length_and_its_relatives_do_not(opened):
    follower = Follower(opened(NAME), NAME, [1])
    (handle,) = follower.inputs
    follower.fill(Row(handle), PAGE + 3)
    last = MAX_SLOTS - 1
    follower.advance([Row(handle, 7, PAGE + 2, slot=last, parent=0)])
    follower.advance([Row(handle, 8, 5), Row(handle, 9, PAGE + 1, slot=1, parent=0)], steps=2)
    follower.advance(
        [Row(handle, 10, 6), Row(handle, 11, PAGE + 2, slot=1), Row(handle, 12, PAGE + 3, slot=last)]
    )
    follower.advance([Row(handle, 13, 0), Row(handle, 14, PAGE, slot=1), Row(handle, 15, 3, slot=last)])
    with pytest.raises(ValueError):
        follower.caller.advance([Row(handle, 5, 2)])


@pytest.mark.parametrize("order", [1, -1])
def test_a_slot_goes_back_into_a_page_that_another_inherits_whole(opened, order):
    follower = Follower(opened(NAME), NAME, [1])
    (handle,) = follower.inputs
    follower.fill(Row(handle), PAGE)
    follower.advance([Row(handle, 8, 5), Row(handle, 9, PAGE, slot=1, parent=0)][::order])
    follower.advance([Row(handle, 10, 6), Row(handle, 11, PAGE + 1, slot=1)])


def test_rows_of_any_age_and_kind_come_and_go_at_random(opened):
    caller, random = opened(NAME), np.random.default_rng(2)
    follower = Follower(caller, NAME, [0, 1, 4])
    for _ in range(8 if caller.is_slow else 120):
        rows, searches = [], random.random() < 0.4
        for handle in random.permutation(list(follower.inputs))[: random.integers(1, 4)].tolist():
            for slot in random.permutation(4)[: random.integers(1, 4)].tolist():
                parent = int(random.integers(4))
                held = len(follower.pasts.get((handle, parent), []))
                length = held if random.random() < 0.8 else int(random.integers(held + 1))
                candidates = int(random.integers(3)) if searches else 0
                rows.append(Row(handle, int(random.integers(3, 275)), length, slot, parent, candidates))
        follower.advance(rows, int(random.integers(1, 4 if caller.is_slow else 9)))
        if random.random() < 0.15:
            caller.release(gone := rows[0].handle)
            ids = follower.inputs.pop(gone)[::-1]
            follower.pasts = {key: past for key, past in follower.pasts.items() if key[0] != gone}
            follower.inputs[caller.encode(ids)[0]] = ids


def test_a_call_with_a_searching_row_runs_one_step(opened):
    follower = Follower(opened(NAME), NAME, [0, 1])
    first, second = follower.inputs
    written, searched = follower.advance([Row(first), Row(second, candidates=3)], steps=5)
    assert (len(written[0]), len(searched[0])) == (1, 3)


def test_forcing_may_repeat_a_handle_and_leaves_its_rows_alone(opened):
    follower = Follower(opened(NAME), NAME, [0, 1])
    first, second = follower.inputs
    follower.fill(Row(first), 2)
    handles, targets = [first, second, first], [[5, 6, 7], [8], list(range(30, 50))]
    forced = follower.caller.force(handles, targets, start=9)
    expected = [
        log_softmax(follower.source.logits(follower.inputs[handle], [9, *ids[:-1]]))[np.arange(len(ids)), ids]
        for handle, ids in zip(handles, targets, strict=True)
    ]
    np.testing.assert_allclose(forced.log_probs, np.concatenate(expected), atol=1e-4)
    follower.advance([Row(first, 4, 2)])


def test_a_call_that_does_not_fit_changes_nothing_and_fits_after_a_release(open_own):
    caller = open_own(NAME, capacity=5 * PAGE)
    assert caller.backend.capacity == 5 * PAGE
    follower = Follower(caller, NAME, [0, 4])  # One page and two.
    first, second = follower.inputs
    with pytest.raises(CacheFull):
        caller.encode([5], [6] * (PAGE + 1))
    follower.advance([Row(first), Row(second)])
    crowd = [Row(first, 5, 1), Row(first, 6, 1, slot=1, parent=0)]
    with pytest.raises(CacheFull):
        caller.advance(crowd)
    follower.advance([Row(first, 7, 1), Row(second, 8, 1)])
    caller.release(second)
    follower.advance(crowd)
    caller.release(first)
    caller.release(*caller.encode([5] * 5 * PAGE))


def test_a_row_writes_as_far_as_there_is_room(open_own):
    follower = Follower(open_own(NAME, capacity=3 * PAGE), NAME, [4])  # Its input takes two pages.
    row = Row(*follower.inputs)
    while row.length < PAGE:
        row = row.after(follower.advance([row], steps=100)[0][0])
    assert row.length == PAGE
    with pytest.raises(CacheFull):
        follower.advance([row])
    follower.advance([row.but(length=3)])


@pytest.mark.parametrize("kind", ["onnxruntime", "compiled"])
@pytest.mark.parametrize("name", ["wide_gemma-float32", "t5gemma_2-float32"])
def test_rows_fork_and_forget_up_to_a_page_while_their_windows_move_on(opened, name):
    follower, random = Follower(opened(name), name, [1]), np.random.default_rng(3)
    (handle,) = follower.inputs
    follower.fill(Row(handle), 3 * PAGE)
    parents = [0, 0, 0]
    for step in range(24):
        forgotten = random.choice([0, 1, PAGE], 3) * (step % 4 == 3)
        lengths = [len(follower.pasts[handle, parent]) for parent in parents] - forgotten
        rows = [Row(handle, 20 + slot, lengths[slot], slot, parents[slot]) for slot in range(3)]
        follower.advance(rows, steps=7)
        parents = random.integers(3, size=3).tolist()


@pytest.mark.parametrize("kind", ["onnxruntime", "compiled"])
def test_a_row_cannot_go_back_behind_its_window(opened):
    name, length = "wide_gemma-float32", 12 * PAGE
    follower = Follower(opened(name), name, [0])
    (handle,) = follower.inputs
    follower.fill(Row(handle), length - 1)
    follower.advance([Row(handle, 5, length - 1)])
    with pytest.raises(ValueError, match="window has left that behind"):
        follower.caller.advance([Row(handle, 5, length - 3 * PAGE)])
    follower.advance([Row(handle, 5, length - PAGE)])
    follower.advance([Row(handle, 5, 0)])


@pytest.mark.parametrize("kind", ["compiled"])
def test_layers_with_a_window_give_up_what_it_has_left_behind(open_own):
    name, pages = "wide_gemma-float32", 10  # One of its two layers has a window.
    follower = Follower(open_own(name, capacity=pages * PAGE), name, [0])
    caller, (handle,), length = follower.caller, follower.inputs, (pages + 2) * PAGE
    follower.fill(Row(handle), length)
    caller.release(handle)
    caller.release(*caller.encode([5] * pages * PAGE))
    with pytest.raises(CacheFull):
        caller.encode([5] * (pages * PAGE + 1))
