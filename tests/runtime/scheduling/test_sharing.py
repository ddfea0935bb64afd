"""Several models take turns at the cores, and keep to one budget for their caches."""

import os
import threading

import pytest

import t5_export
from t5_export.runtime import machine
from t5_export.runtime.api.calls import Activity
from t5_export.runtime.api.errors import RowError
from t5_export.runtime.scheduling.sharing import Resources
from tests.builders.huggingface import PROMPTS
from tests.runtime.scheduling.test_scheduler import exactly, generate, texts_of
from tests.runtime.server.harness import until
from tests.runtime.toy import toy_model


@pytest.fixture
def share(exports):
    resources, opened = Resources(), []

    def share(**settings):
        model, toy = toy_model(exports["onnx"].path, **settings)
        toy.token_bytes = 100
        model.share(resources)
        opened.append(model)
        return model, toy

    share.resources = resources
    yield share
    for model in opened:
        model.close()
        assert model.activity() == Activity(0, 0, 0)
    until(lambda: not (resources.lanes or resources.reserved or resources.waiting_models))


def test_models_take_turns_and_a_busy_one_starves_no_other(share):
    (busy, busy_toy), (other, other_toy) = share(), share()
    inside, overlaps, others_turn = threading.Lock(), [], threading.Event()

    def on_step():
        if not inside.acquire(blocking=False):
            overlaps.append(True)
            return
        others_turn.wait(0.002)  # Lets any thread run that could.
        inside.release()

    busy_toy.on_step = other_toy.on_step = on_step
    endless = generate(busy, PROMPTS * 2000, exactly(16))
    until(lambda: busy_toy.steps)
    assert generate(other, options=exactly(16)).result(60)[0].output_tokens == 16
    assert not endless.done() and not overlaps


def run_together(shared, texts, options):
    """Each model's texts, and the tokens in all caches at each step. No step ends until all have work."""
    totals, go = [], threading.Event()
    for _, toy in shared:
        toy.on_step = lambda: go.wait() and totals.append(sum(toy.cached() for _, toy in shared))
    futures = [generate(model, texts, options) for model, _ in shared]
    until(lambda: all(model.activity().waiting_rows for model, _ in shared))
    go.set()
    return [texts_of(future.result(60)) for future in futures], totals


def test_the_caches_keep_to_one_budget_and_no_answer_changes(share, exports):
    alone, _ = toy_model(exports["onnx"].path)
    shared = [share(capacity=192) for _ in range(3)]
    options = [exactly(16), {"beam_size": 3}, {}, {"beam_size": 2}] * 6
    found, totals = run_together(shared, PROMPTS * 6, options)
    assert found == [texts_of(generate(alone, PROMPTS * 6, options).result())] * 3
    assert max(totals) <= 192
    until(lambda: not any(toy.capacity for _, toy in shared))  # Which frees an idle model's spare memory.


def test_rows_that_outgrow_their_part_start_over_with_the_same_answer(share, exports):
    alone, shared = toy_model(exports["onnx"].path), [share(capacity=192) for _ in range(2)]
    for _, toy in (alone, *shared):
        toy.end_bias = -100
    texts, options = ["a", "the", "fox"] * 3, {"max_decode_length": 70}
    expected = texts_of(generate(alone[0], texts, options).result())
    # The model that comes second may be let in a row at a time, and so never outgrow its part.
    for order in (shared, shared[::-1]):
        assert run_together(order, texts, options)[0] == [expected] * 2
    assert all(toy.refusals for _, toy in shared)


def test_a_row_that_needs_the_whole_budget_gets_it_beside_a_busy_model(share):
    (busy, busy_toy), (other, _) = share(capacity=160), share(capacity=160)
    endless = generate(busy, PROMPTS * 2000, exactly(16))
    until(lambda: busy_toy.steps)
    assert generate(other, ["a"], {"beam_size": 9}).result(60)
    with pytest.raises(RowError, match="160 tokens"):
        generate(other, ["a"], {"beam_size": 12}).result(60)
    steps = busy_toy.steps
    until(lambda: busy_toy.steps > steps)
    assert not endless.done()


def test_a_model_that_gives_up_waiting_for_memory_holds_nobody_up(share):
    (first, first_toy), (second, _) = share(capacity=64), share(capacity=64)
    share.resources.most_lanes, go = 2, threading.Event()
    first_toy.on_step = go.wait
    held = generate(first, ["a"] * 4, exactly(16))
    until(lambda: first_toy.steps)
    waiting = generate(second)
    until(lambda: share.resources.waiting_models)
    waiting.cancel()
    until(lambda: not share.resources.waiting_models)
    go.set()
    assert len(held.result(60)) == 4


def test_compiled_models_share_their_threads(exports):
    def threads():
        return len(os.listdir("/proc/self/task"))

    resources, models = Resources(), [t5_export.load(exports["onnx"].path, threads=5) for _ in range(3)]
    expected, before = texts_of(generate(models[0], PROMPTS * 30).result()), threads()
    for model in models:
        model.share(resources)
    until(lambda: threads() <= before - 2 * (min(machine.usable_cores(), 5) - 1))
    models.pop(0).close()
    for _ in range(2):  # The second time, after they have freed their workspaces.
        futures = [generate(model, PROMPTS * 30) for model in models]
        assert [texts_of(future.result(60)) for future in futures] == [expected] * 2
        until(lambda: not resources.lanes)
