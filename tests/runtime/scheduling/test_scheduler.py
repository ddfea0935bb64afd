"""Rows come and go between steps, and each gets the answer that it gets alone."""

import concurrent.futures
import dataclasses
import itertools
import random
import threading

import numpy as np
import pytest

from t5_export.runtime.api.calls import Activity, Call, Kind, Row
from t5_export.runtime.api.errors import DeadlineExceeded, NotANumber, RowError
from t5_export.runtime.api.signatures import call_of
from t5_export.runtime.backends.seam import CacheFull
from t5_export.runtime.decoding.rules import Rules
from tests.builders.huggingface import CORPUS, PROMPTS
from tests.runtime.toy import STEP_SECONDS, toy_model

WORDS = CORPUS.split()
MODES = [
    *({}, {}, {"beam_size": 2}, {"beam_size": 5, "n_best": 3}, {"beam_size": 12}),
    *({"beam_size": 3, "no_repeat_ngram_size": 2}, {"repetition_penalty": 1.7}),
    *({"temperature": 1, "seed": 7}, {"temperature": 0.8, "top_k": 9, "seed": 1, "n_best": 4}),
    *({"encoder_no_repeat_ngram_size": 1}, {"beam_size": 2, "banned_words": ["e"]}),
]


@pytest.fixture
def start(exports):
    opened = []

    def start(**settings):
        opened.append(toy_model(exports["onnx"].path, **settings))
        return opened[-1]

    yield start
    for model, toy in opened:
        model.close()
        assert model.activity() == Activity(0, 0, 0) and not toy.inputs


def exactly(tokens):
    return {"min_decode_length": tokens, "max_decode_length": tokens}


def call(model, texts=PROMPTS[:1], options=(), **fields):
    """`options` are those of all rows, or a list with each row's."""
    own = options if isinstance(options, list) else [dict(options)] * len(texts)
    return Call(Kind.GENERATE, list(map(Row, texts, map(model.options, own))), **fields)


def generate(model, *rows, **settings):
    return model.submit(call(model, *rows, log_probs=True, **settings))


def texts_of(results):
    return [result.text for result in results]


def outcome(result):
    return dataclasses.replace(result, first_token_time=None, vector=np.asarray(result.vector).tolist())


def at_steps(toy, actions):
    """Does each in the middle of the step with that number."""
    toy.on_step = lambda: actions.pop(toy.steps, lambda: None)()


def random_request(generator):
    def text(most):
        return " ".join(generator.choices(WORDS, k=generator.randint(0, most)))

    def options():
        longest = generator.choice([1, 3, 12, 70])
        lengths = {"max_decode_length": longest, "min_decode_length": generator.choice([0, 0, longest])}
        prefix = {"target_prefix": "the"} if longest > 3 and generator.random() < 0.2 else {}
        mode = generator.choice(MODES)
        return mode | lengths | ({} if "banned_words" in mode else prefix)

    signature = generator.choice(["generate"] * 4 + ["serving_default", "score", "rank", "embed"])
    makers = {
        "generate": {"options": options},
        "score": {"targets": lambda: text(generator.choice([3, 30]))},
        "rank": {"choices": lambda: "\t".join("the " * n + "dog" for n in range(generator.choice([1, 19])))},
    }
    columns = {"inputs": lambda: text(generator.choice([4, 20])), **makers.get(signature, {})}
    rows = generator.choice([1, 1, 2, 5])
    return signature, {name: [make() for _ in range(rows)] for name, make in columns.items()}


@pytest.mark.parametrize(
    ("seed", "settings"), [(0, {}), (1, {"lanes": 3}), (2, {"capacity": 1100, "batch_rows": 64})]
)
def test_every_surviving_row_has_the_answer_that_it_has_alone_bit_for_bit(start, seed, settings):
    generator, (model, toy), (alone, _) = random.Random(seed), start(is_fickle=True, **settings), start()
    requests = [(generator.randrange(60), *random_request(generator)) for _ in range(24)]
    futures, ticks = {}, iter(range(1000))

    def tick(*_):
        now = next(ticks)
        for index, (arrival, signature, inputs) in enumerate(requests):
            if arrival == now:
                futures[index] = model.submit(call_of(model, signature, inputs))
            if index % 4 == 0 and arrival + index % 3 == now:
                futures[index].cancel()

    generate(model, options=exactly(64), listener=tick).result()
    survivors = {index: future.result() for index, future in futures.items() if not future.cancelled()}
    assert 18 <= len(survivors) < 24
    for index, reply in survivors.items():
        _, signature, inputs = requests[index]
        for row, result in enumerate(reply):
            [own] = alone.answer(
                call_of(alone, signature, {name: x[row : row + 1] for name, x in inputs.items()})
            )
            assert outcome(result) == outcome(own)
    assert len(toy.threads) > 1 or "lanes" not in settings


def test_rows_that_outgrow_the_memory_start_over_and_a_stream_repeats_nothing(start):
    def run(**settings):
        (model, toy), heard = start(**settings), [[] for _ in range(6)]
        options = {"regex": "[a-z ]{150}", "temperature": 1, "seed": 3, "max_decode_length": 200}
        reply = generate(
            model,
            ["a", "the", "dog", "", "is", "it"],
            options=options,
            listener=lambda row, token: heard[row].append(token),
        )
        return texts_of(reply.result()), heard, toy.refusals

    roomy, cramped = run(), run(capacity=320)
    assert cramped[:2] == roomy[:2] and cramped[2] > roomy[2] == 0


def test_a_row_that_cannot_fit_fails_alone(start):
    model, _ = start(capacity=128)
    rows = ["a", "a", "the dog " * 200], [exactly(200), exactly(20), {}]
    assert ["128 tokens" in x.error for x in generate(model, *rows, row_errors=True).result()] == [
        True,
        False,
        True,
    ]


def test_a_generous_limit_costs_no_room(start):
    model, toy = start(capacity=1024)
    generate(model, PROMPTS[:1] * 8, options={"max_decode_length": 1024}).result()
    assert len(toy.calls[0]["lengths"]) == 8


def test_greedy_sampled_and_beam_rows_of_different_ages_share_a_step(start):
    (model, toy), later = start(), []
    beams, samples = {"beam_size": 3, **exactly(9)}, {"temperature": 1, "n_best": 2, **exactly(9)}
    at_steps(
        toy,
        {
            2: lambda: later.append(generate(model, options=samples)),
            4: lambda: later.append(generate(model, options=beams)),
        },
    )
    generate(model, options=exactly(16)).result()
    assert all(future.result() for future in later)
    shared = max(toy.calls, key=lambda call: len(call["lengths"]))
    assert shared["lengths"] == [4, 2, 2, 0, 0, 0] and list(map(bool, shared["candidates"])) == [
        0,
        0,
        0,
        1,
        1,
        1,
    ]


def test_a_lone_caller_runs_many_steps_a_call_on_its_own_thread_and_asks_for_no_scores(start):
    model, toy = start()
    model.answer(call(model, ["a"], exactly(100)))
    assert toy.threads == {threading.current_thread()} and toy.steps == 100
    assert len(toy.calls) <= 4 and not any(call["scored"] for call in toy.calls)


def test_a_caller_works_for_nobody_else(start):
    (model, toy), others = start(), []
    at_steps(toy, {2: lambda: others.append(generate(model, options=exactly(30))), 4: toy.threads.clear})
    model.answer(call(model, ["a"], exactly(9)))
    assert others[0].result()[0].output_tokens == 30
    assert toy.threads and threading.current_thread() not in toy.threads


def test_ctrl_c_cancels_the_work_and_leaves_the_model_sound(start):
    model, toy = start()
    arguments = call(model, PROMPTS * 4, exactly(9))

    def interrupt():
        raise KeyboardInterrupt

    expected = texts_of(model.answer(arguments))
    at_steps(toy, {toy.steps + 3: interrupt})
    with pytest.raises(KeyboardInterrupt):
        model.answer(arguments)
    assert model.activity() == Activity(0, 0, 0) and not toy.inputs
    assert texts_of(model.answer(arguments)) == expected


def test_ctrl_c_between_the_halves_of_a_refused_group_keeps_no_cache(start, monkeypatch):
    model, toy = start()
    outcomes, encode = [CacheFull(), None, KeyboardInterrupt()], toy.encode

    def eventful(ids, lengths):
        if error := outcomes.pop(0):
            raise error
        return encode(ids, lengths)

    monkeypatch.setattr(toy, "encode", eventful)
    with pytest.raises(KeyboardInterrupt):
        model.predict(PROMPTS[:2])
    assert not toy.inputs


def test_a_large_request_is_encoded_in_groups_and_answered_in_its_order(start):
    (model, toy), generator = start(batch_rows=16), random.Random(0)
    texts = [" ".join(generator.choices(WORDS, k=generator.randint(1, 5))) for _ in range(200)]
    found = model.predict(texts)
    assert np.median(toy.encoded) >= 4 and max(len(call["lengths"]) for call in toy.calls) == 16
    parts = [generate(model, texts[n : n + 100]) for n in (0, 100)]
    assert found == [text for part in parts for text in texts_of(part.result())]
    assert found[::40] == [generate(model, [text]).result()[0].text for text in texts[::40]]


@pytest.mark.parametrize("beams", [1, 8])
def test_a_short_request_overtakes_one_that_fills_every_slot(start, beams):
    (model, toy), short = start(), concurrent.futures.Future()
    at_steps(
        toy,
        {
            3: lambda: generate(model, options=exactly(4)).add_done_callback(
                lambda _: short.set_result(toy.steps)
            )
        },
    )
    hog = generate(model, PROMPTS * 4, options={"beam_size": beams, **exactly(1024)})
    assert short.result() < 20
    hog.cancel()


def test_a_slow_rule_gets_a_batch_apart(exports):
    """By this clock whatever is timed takes 20 ms, and so each of the rule's masks does."""
    ticks = itertools.count()
    model, toy = toy_model(exports["onnx"].path, clock=lambda: next(ticks) * 0.02)
    options = [{"regex": "[a-z]{60}", "max_decode_length": 99}, exactly(40)]
    together = texts_of(generate(model, ["a", "a"], options).result())
    assert 0 < sum(len(call["lengths"]) == 2 for call in toy.calls) < 6
    assert len(together[0]) == 60


def test_a_cancelled_row_takes_no_further_step(start):
    (model, toy), submitted = start(), concurrent.futures.Future()
    at_steps(toy, {5: lambda: submitted.result().cancel()})
    submitted.set_result(generate(model, PROMPTS * 4, options=exactly(1024)))
    ended = threading.Event()
    submitted.result().add_done_callback(lambda _: ended.set())
    ended.wait()
    assert generate(model, options=exactly(2)).result() and toy.steps == 5 + 2


def test_a_deadline_ends_a_request_whether_it_runs_or_waits(start):
    model, toy = start()
    with pytest.raises(DeadlineExceeded):
        generate(model, PROMPTS * 4, options=exactly(1024), deadline=30.5 * STEP_SECONDS).result()
    assert toy.steps == 31


def test_closing_cancels_what_is_left(start):
    model, _ = start()
    future = generate(model, PROMPTS * 4, options=exactly(1024))
    model.close()
    assert future.cancelled()
    with pytest.raises(RuntimeError, match="closed"):
        generate(model)


def test_a_listener_that_fails_or_stops_affects_only_its_own_row(start):
    model, _ = start()
    expected = generate(model, options=exactly(16)).result()[0].outputs
    failing = generate(model, options=exactly(16), listener=lambda *_: 1 / 0)
    stopping = generate(model, options=exactly(16), listener=lambda *_: True)
    assert generate(model, options=exactly(16)).result()[0].outputs == expected
    assert isinstance(failing.exception(), ZeroDivisionError)
    assert [(x.output_tokens, x.finished) for x in stopping.result()] == [(1, True)]


@pytest.mark.parametrize(
    "options", [{}, {"beam_size": 2}, {"temperature": 1, "seed": 0, "n_best": 2}], ids=str
)
def test_nan_in_one_row_is_that_rows_error(start, options):
    model, toy = start()
    sound = generate(model, PROMPTS[:3], options=options).result()
    toy.spoiled = sound[1].input_tokens
    reply = generate(model, PROMPTS[:3], options=options, row_errors=True).result()
    assert ["NaN" in result.error for result in reply] == [False, True, False]
    assert [x.outputs for x in reply[::2]] == [x.outputs for x in sound[::2]]
    with pytest.raises(NotANumber):
        generate(model, PROMPTS[:3], options=options).result()


def test_a_refusal_late_in_a_large_request_withdraws_the_rest(start):
    model, _ = start()
    options = [exactly(1024)] * 199 + [{"target_prefix": "the dog", "max_decode_length": 1}]
    with pytest.raises(RowError, match="target_prefix") as raised:
        generate(model, ["the dog"] * 199 + ["a"], options).result()
    assert raised.value.row == 199 and model.activity().waiting_rows == 0


def test_a_large_call_that_is_cancelled_is_not_tokenized_to_its_end(start, monkeypatch):
    (model, toy), read, submitted = start(), [], concurrent.futures.Future()
    encode = model.tokenizer.encode_whole

    def cancelling(*arguments, **more):
        read.append(threading.current_thread())
        submitted.result().cancel()
        return encode(*arguments, **more)

    monkeypatch.setattr(model.tokenizer, "encode_whole", cancelling)
    submitted.set_result(generate(model, ["a"] * 1000))
    with pytest.raises(concurrent.futures.CancelledError):
        submitted.result().result()
    read[0].join()
    assert len(read) == 1 and not toy.steps


def test_many_slow_rules_in_one_step_do_not_hold_up_another_call(start, monkeypatch):
    (model, toy), masks, short = start(batch_rows=64), itertools.count(1), concurrent.futures.Future()
    mask = Rules.mask

    def slow(self):
        toy.now += 0.04
        if next(masks) == 1:
            generate(model, options=exactly(1)).add_done_callback(lambda _: short.set_result(toy.now))
        return mask(self)

    monkeypatch.setattr(Rules, "mask", slow)
    ruled = generate(model, ["a"] * 60, {"banned_words": ["e"], **exactly(3)})
    assert all(x.output_tokens == 3 and "e" not in x.text for x in ruled.result())
    assert short.result() < 60 * 0.04 / 4
