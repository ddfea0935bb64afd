"""The compiled back end's own searches are held, to the bit, to those that Python makes of its steps."""

import array
import collections
import contextlib
import dataclasses
import queue
import random

import numpy as np
import pytest

from t5_export.runtime import machine
from t5_export.runtime.api.calls import Placement
from t5_export.runtime.api.options import Options, Policy
from t5_export.runtime.backends import open_backend
from t5_export.runtime.backends.seam import ENDED, GOING, PAGE, Ragged, Rows, Until
from t5_export.runtime.decoding.search import SearchBatch, SearchContext
from t5_export.runtime.decoding.slots import Slots
from t5_export.runtime.decoding.tasks import Search, SearchParams, Turn
from t5_export.runtime.description import Draft
from t5_export.runtime.model import OnnxT5
from t5_export.runtime.scheduling import scheduler
from t5_export.runtime.scheduling.scheduler import Limits, Scheduler
from t5_export.runtime.scheduling.submissions import Submission
from t5_export.runtime.text.vocabulary import SpecialTokens
from tests.runtime.backends import models
from tests.runtime.backends.calls import ints, packed

COMMON = range(3, 11)  # A bias keeps outputs to these, so that they repeat, copy and stop.


def compiled(name, threads=1, **settings):
    description = models.export(name)
    backend = open_backend(description, Placement(threads, backend="compiled", **settings))
    return backend, description.architecture.vocab_size


class Trial:
    """A model's rules, and tasks with options of their own, all by chance."""

    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        self.special = SpecialTokens(
            unknown=chance.choice(COMMON),
            stops=self.ids(1, 2),
            forced_last=self.ids(0, 2),
            banned=tuple(self.ids(2, 3) for _ in range(chance.randint(0, 3))),
            banned_first=self.ids(0, 2),
            renormalizes=chance.random() < 0.3,
        )
        biases = [((token,), 3.0 if token in self.special.stops else 5.0) for token in COMMON]
        biases += [(self.ids(1, 3), chance.uniform(-2, 2)) for _ in range(6)]
        scoring = chance.choice(["mesh", "transformers"])
        self.policy = Policy(beam_scoring=scoring, sequence_bias=tuple(biases * (chance.random() < 0.8)))
        self.asked = [(list(self.ids(1, 24)), self.params()) for _ in range(10)]

    def ids(self, least, most):
        return tuple(self.random.choices(COMMON, k=self.random.randint(least, most)))

    def params(self):
        pick, opening = self.random.choice, self.ids(0, self.random.choice([0, 3]))
        beams = pick([1, 1, 2, 4, 5])
        samples = beams == 1 and pick([False, True])
        options = Options(
            beam_size=beams,
            n_best=self.random.randint(1, 2 if samples else beams),
            temperature=0.9 * samples,
            seed=7,
            max_decode_length=len(opening) + pick([1, 2, 9, PAGE + 3, 2 * PAGE + 5]),
            min_decode_length=pick([0, 0, 4, PAGE + 1]),
            no_repeat_ngram_size=pick([0, 0, 1, 2, 3]),
            encoder_no_repeat_ngram_size=pick([0, 0, 0, 1, 2, 3]),
            repetition_penalty=pick([1, 1, 0.8, 1.3]),
            ban_unknown=pick([False, True]),
            length_penalty=pick([-0.5, 0, 0.6, 1, 2]),
            early_stopping=pick([0, 1, 2]),
        )
        return SearchParams(options, models.START, opening, is_scored=pick([False, True]))

    def tasks(self):
        return [Search(ids, params, self.policy) for ids, params in self.asked]

    def run(self, backend, vocabulary, share):
        """The back end decodes at that share of the turns. Tasks come in while others are under way."""
        batch, pick = (
            SearchBatch(SearchContext(backend, self.special, self.policy, vocabulary)),
            self.random.choice,
        )
        tasks, left = self.tasks(), 0
        waiting = tasks.copy()
        while left < len(tasks):
            for _ in range(min(pick([1, 1, 4]), len(waiting))):
                batch.add(waiting.pop())
            backend.decodes = self.random.random() < share
            left += len(batch.step(Turn(pick([0, 0.0005, 9]), pick([1, 5, 99]), array.array("i", [0]))))
        return outputs(tasks)


def outputs(tasks):
    assert not any(task.error or task.was_preempted for task in tasks)
    return [task.hypotheses for task in tasks]


@pytest.mark.parametrize(
    ("name", "seeds"),
    [
        ("gated-float32", range(30)),
        ("bart-int8", range(30, 45)),
        pytest.param("wide-int8", range(45, 300), marks=pytest.mark.thorough),
    ],
)
def test_the_compiled_searches_are_pythons_and_either_can_take_over(name, seeds):
    (backend, vocabulary), seen = compiled(name), collections.Counter()
    for seed in seeds:
        trial = Trial(seed)
        expected = trial.run(backend, vocabulary, share=0)
        assert trial.run(backend, vocabulary, share=1) == expected, seed
        assert trial.run(backend, vocabulary, share=0.5) == expected, seed
        seen.update(found.ids[-1] in trial.special.stops for own in expected for found in own)
    assert min(seen[True], seen[False]) > len(seeds)


def test_compiled_searches_are_the_same_on_many_threads():
    (alone, vocabulary), (crowd, _) = compiled("wide-int8"), compiled("wide-int8", threads=16)
    for trial in map(Trial, range(3)):
        assert trial.run(crowd, vocabulary, share=1) == trial.run(alone, vocabulary, share=1)


def test_a_compiled_model_has_no_more_threads_than_cores(monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: 3)
    directory = models.export("gated-float32").directory
    for threads, lanes in ((2, 2), (None, 3), (16, 3)):
        with contextlib.closing(OnnxT5(directory, threads, backend="compiled")) as model:
            assert model._backend.lanes_for(10**6) == lanes


class Copying(Trial):
    """One search, whose beams mostly go round the same ids as its input."""

    def __init__(self, seed, length):
        super().__init__(seed)
        cycle = list(range(20, 34))
        biases = [
            ((token, cycle[place - 13]), self.random.uniform(5, 12)) for place, token in enumerate(cycle)
        ]
        biases += [((token,), 3.0) for token in cycle]
        self.special = dataclasses.replace(self.special, stops=(self.random.choice([1, 1, 33]),))
        self.policy = dataclasses.replace(self.policy, sequence_bias=tuple(biases))
        params, beams = self.asked[0][1], self.random.randint(2, 5)
        own = {
            "beam_size": beams,
            "temperature": 0,
            "max_decode_length": length,
            "encoder_no_repeat_ngram_size": 0,
        }
        self.asked = [(cycle * 3, params._replace(options=dataclasses.replace(params.options, **own)))]


@pytest.mark.parametrize(
    ("name", "seeds", "length", "part"),
    [("gated-float32", 20, 40, 0.9), ("wide_gemma-float32", 6, 6 * PAGE, 1)],
)
def test_compiled_beams_that_copy_their_input_take_fewer_steps_to_the_same_outputs(name, seeds, length, part):
    (backend, vocabulary), passes = compiled(name), collections.Counter()
    for seed in range(seeds):
        trial, found = Copying(seed, length=length), []
        for share in (0, 1, 0.5):
            before = backend.tally()["passes"]
            found.append(trial.run(backend, vocabulary, share))
            passes[share] += backend.tally()["passes"] - before
        assert found[0] == found[1] == found[2], seed
    assert passes[1] < part * passes[0]


@pytest.mark.parametrize("name", ["wide_gemma-float32", "t5gemma_2-float32"])
def test_a_draft_changes_no_output_while_the_windows_move_on(name):
    """The model is its own draft, which is wrong where a bias or a ban decides."""
    (plain, vocabulary), description, guesses = compiled(name), models.export(name), 0
    draft = Draft(description.architecture, description.weights.index)
    for seed in range(6):
        trial = Trial(seed)
        options = Options(max_decode_length=6 * PAGE, min_decode_length=5 * PAGE, no_repeat_ngram_size=seed)
        trial.asked = [([20, 21, 22], SearchParams(options, models.START))]
        trial.policy = dataclasses.replace(trial.policy, sequence_bias=trial.policy.sequence_bias[-6:])
        drafted = open_backend(
            dataclasses.replace(description, draft=draft), Placement(1, backend="compiled")
        )
        assert trial.run(drafted, vocabulary, share=0.8) == trial.run(plain, vocabulary, share=0), seed
        guesses += drafted.tally()["guesses"]
    assert guesses > 100


def test_compiled_searches_that_outgrow_the_caches_start_over_and_lose_no_page():
    (roomy, vocabulary), (backend, _) = (
        compiled("gated-float32"),
        compiled("gated-float32", cache_tokens=20 * PAGE),
    )
    for seed in range(8):
        trial, ended = Trial(seed), queue.SimpleQueue()
        context, tasks = SearchContext(backend, trial.special, trial.policy, vocabulary), trial.tasks()
        for task in tasks:
            task.cache_tokens = PAGE  # So that too many are let in.
        limits = Limits(64, backend.capacity, backend.lanes_for)
        Scheduler(lambda _, context=context: SearchBatch(context), limits).submit(
            Submission(ended.put), tasks, lends_thread=True
        )
        assert ended.get() is None and outputs(tasks) == trial.run(roomy, vocabulary, share=0)
    backend.encode(*packed([[5] * PAGE] * 20))


def test_a_compiled_call_returns_for_a_refill_or_an_answer_and_not_for_every_row(monkeypatch):
    monkeypatch.setattr(scheduler, "_LONE_SECONDS", 99)
    (backend, vocabulary), calls, answers = compiled("gated-float32"), [], queue.SimpleQueue()
    decode, context = backend.decode, SearchContext(backend, SpecialTokens(stops=()), Policy(), vocabulary)
    backend.decode = lambda *arguments: calls.append(decode(*arguments)) or calls[-1]
    scheduled = Scheduler(lambda _: SearchBatch(context), Limits(16, backend.capacity, lambda _: 1))

    def submit(limits, finish, **settings):
        options = [Options(max_decode_length=limit) for limit in limits]
        tasks = [Search([5], SearchParams(own, models.START), Policy()) for own in options]
        scheduled.submit(Submission(finish), tasks, **settings)

    submit([*range(1, 17), *range(101, 109)], answers.put, lends_thread=True)
    assert answers.get() is None and [outcomes.sum() for outcomes in calls] == [4, 4, 16]

    def add_a_short_one(*arguments):
        backend.decode = lambda rows, *others: (decode(rows, *others), calls.append(rows.lengths.tolist()))[0]
        submit([3], answers.put)
        return decode(*arguments)

    calls.clear()
    backend.decode = add_a_short_one
    submit([50, 50], answers.put)
    assert [answers.get(), answers.get()] == [None, None] and calls[0][-1] == 3 and max(calls[0]) < 30


class Direct:
    """One call's arguments, for searches of two beams that end at these lengths."""

    def __init__(self, *limits):
        self.backend, vocabulary = compiled("gated-float32")
        context = SearchContext(self.backend, SpecialTokens(stops=()), Policy(), vocabulary)
        options = [Options(beam_size=2, max_decode_length=limit, no_repeat_ngram_size=2) for limit in limits]
        tasks = [Search([5, 6], SearchParams(own, models.START), Policy()) for own in options]
        self.slots = slots = Slots(0, vocabulary, False)
        slots.add(tasks, dict(zip(tasks, self.backend.encode(*packed([[5, 6]] * len(tasks))), strict=True)))
        columns = slots.handle, slots.slot, slots.parent, slots.length, slots.token
        self.rows, self.rules = Rows(*columns, slots.candidates, slots.scored, ints([])), context.token_rules

    def decode(self, steps=99, seconds=9, ended_rows=99, interrupt=None):
        until = Until(steps, seconds, ended_rows, interrupt)
        return self.backend.decode(self.rows, self.slots, self.rules, until)[::2].tolist()


@pytest.mark.parametrize(
    ("until", "lengths"),
    [
        ({}, [3, 8, 63]),  # The tables are 64 wide.
        ({"ended_rows": 1}, [3, 3, 3]),
        ({"ended_rows": 3}, [3, 8, 8]),
        ({"steps": 5}, [3, 5, 5]),
        ({"seconds": 0}, [1, 1, 1]),
        ({"interrupt": ints([1])}, [1, 1, 1]),
    ],
)
def test_a_compiled_call_goes_on_past_ends_for_as_long_as_it_is_told(until, lengths):
    call = Direct(3, 8, 100)
    outcomes = call.decode(**until)
    assert call.slots.length[::2].tolist() == lengths
    assert outcomes == [
        ENDED if own == limit else GOING for own, limit in zip(lengths, (3, 8, 100), strict=True)
    ]


def test_the_compiled_back_end_refuses_searches_that_are_out_of_range():
    call = Direct(5, 5)
    slots, rows, rules = call.slots, call.rows, call.rules
    wrong = {
        "line": [-1, 4],
        "beams": [0, 1, 3, 5],
        "ended_length": [-1, 64],
        "limit": [0],
        "candidates": [0, 3],
    }
    for name, values in wrong.items():
        column = getattr(slots, name)
        for value in values:
            right, column[0] = column[0], value
            with pytest.raises(ValueError):
                call.decode()
            column[0] = right
    call.rows = dataclasses.replace(rows, lengths=rows.lengths.astype(np.int64))
    with pytest.raises(ValueError):
        call.decode()
    call.rows = rows
    call.rules = rules._replace(sequences=Ragged(ints([0, 2]), ints([5])), biases=np.ones(1, np.float32))
    with pytest.raises(ValueError):
        call.decode()
    call.rules = rules
    assert call.decode() == [ENDED, ENDED]
