"""Calls share the batches of a model that only runs whole ones, and each gets what it would have alone."""

import threading
from concurrent.futures import CancelledError

import pytest

from t5_export.runtime.api.calls import Call, Kind, Output, Result, Row
from t5_export.runtime.api.errors import DeadlineExceeded, OptionError, RowError
from t5_export.tf_files.batching import Batcher


class Shouter:
    """Is held in its first batch, while calls line up behind it."""

    def __init__(self):
        self.batcher, self.batches = Batcher(3), []
        self.has_begun, self.may_end = threading.Event(), threading.Event()
        self.first = self.submit("first")
        assert self.has_begun.wait(60)

    def submit(self, texts, plan="shout", **fields):
        rows = list(map(Row, texts.split()))
        return self.batcher.submit(Call(Kind.GENERATE, rows, **fields), [plan] * len(rows), self.run)

    def run(self, plan, rows, stops_early):
        texts = [row.text for row in rows]
        self.batches.append(" ".join(texts))
        self.has_begun.set()
        assert self.may_end.wait(60)
        if "bad" in texts:
            raise OptionError("bad is not a word")
        if "crash" in texts:
            raise MemoryError("no room")
        if "named" in texts and stops_early:
            return [Result(error="it is named") if text == "named" else None for text in texts]
        return [Result([Output(text.upper())]) for text in texts]

    def said(self, future):
        self.may_end.set()
        return " ".join(result.error or result.text for result in future.result(60))


@pytest.fixture
def model():
    model = Shouter()
    yield model
    model.batcher.close(model.may_end.set)


def test_calls_with_one_plan_share_a_batch_up_to_its_size(model):
    futures = [model.submit("a b"), model.submit("x", "other"), model.submit("c"), model.submit("d")]
    assert model.batcher.activity()[:2] == (5, 1)
    assert list(map(model.said, futures)) == ["A B", "X", "C", "D"]
    assert model.batches == ["first", "a b c", "x", "d"]


def test_a_large_call_takes_turns_and_keeps_its_order(model):
    large, small = model.submit("a bbb cc ddd eee f"), model.submit("x")
    assert (model.said(large), model.said(small)) == ("A BBB CC DDD EEE F", "X")
    assert model.batches == ["first", "bbb ddd eee", "x", "a cc f"]


@pytest.mark.parametrize(("text", "fault"), [("bad", RowError), ("named", RowError), ("crash", MemoryError)])
def test_a_call_at_fault_fails_alone(model, text, fault):
    faulty, sound = model.submit(f"a {text}"), model.submit("b")
    assert model.said(sound) == "B"
    assert type(faulty.exception(60)) is fault and getattr(faulty.exception(), "row", 1) == 1


def test_with_row_errors_a_row_fails_alone(model):
    assert model.said(model.submit("a bad b", row_errors=True)) == "A bad is not a word B"


def test_a_call_that_is_cancelled_late_or_empty_is_not_run(model):
    cancelled, late, empty = model.submit("a"), model.submit("b", deadline=0), model.submit("")
    assert cancelled.cancel() and empty.result(0) == []
    assert model.said(model.submit("c")) == "C"
    assert isinstance(late.exception(0), DeadlineExceeded) and model.batches == ["first", "c"]


def test_closing_cancels_what_runs_and_waits(model):
    waiting = model.submit("a")
    model.batcher.close(model.may_end.set)
    for future in (model.first, waiting):
        with pytest.raises(CancelledError):
            future.result(0)
    assert model.batches == ["first"]
    with pytest.raises(RuntimeError, match="closed"):
        model.submit("b")
