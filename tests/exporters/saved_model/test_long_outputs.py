"""An export that nobody gave a length: its outputs run on, and share their memory when they do."""

from typing import Any, NamedTuple

import pytest

import t5_export
from tests.builders.huggingface import PROMPTS
from tests.fixtures.exports import no_workers

UNKNOWN = 2
BIAS = [[[1], -2.0], [[UNKNOWN], 1.5], [[9], 3.0], [[9, 12], 8.0], [[9, 12, 30], 8.0]]


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    with no_workers():
        result = t5_export.export(
            checkpoint, tmp_path_factory.mktemp("long"), sequence_bias=BIAS, decode_length_limit=200
        )
    return t5_export.load(result.path, threads=1)


def test_an_output_runs_to_the_limit_and_is_still_transformers(model, reference):
    expected, found = reference.generate(PROMPTS, 200, sequence_bias=BIAS)
    assert (found.sequences[:, :140] != 1).all(1).any() and expected != reference.generate(PROMPTS, 200)[0]
    assert model.predict(PROMPTS) == expected
    assert [model.predict([text])[0] for text in PROMPTS[:2]] == expected[:2]


@pytest.mark.parametrize("beams", [1, 3])
def test_a_bias_comes_before_the_penalty_and_the_unknown_token_can_be_banned(model, reference, beams):
    shared = {"max_new_tokens": 12, "num_beams": beams, "repetition_penalty": 1.3}
    free, found = reference.generate(PROMPTS, sequence_bias=BIAS, **shared)
    banned, _ = reference.generate(PROMPTS, sequence_bias=BIAS, bad_words_ids=[[UNKNOWN]], **shared)
    assert UNKNOWN in found.sequences and free != banned
    assert model.predict(PROMPTS, **shared) == free
    assert model.predict(PROMPTS, ban_unknown=True, **shared) == banned


class Result(NamedTuple):
    ids: Any
    most_cached: Any

    def widened(self, more):
        import tensorflow as tf

        return self._replace(ids=tf.pad(self.ids, [[0, 0], [0, 0], [0, more]]))


class State(NamedTuple):
    result: Result
    done: Any
    cache: Any


def test_rows_that_outgrow_their_room_are_run_again_and_lose_nothing():
    import tensorflow as tf

    from t5_export.exporters.saved_model.native import loops

    lengths, room = tf.constant([3, 40, 7, 40, 25, 2, 90, 40]), 64

    def stepper(own):
        def step(state):
            cache = tf.pad(state.cache, [[0, 0], [0, 1]])
            shared = tf.where(tf.size(own) > 1, tf.size(cache), 0)
            ids = tf.concat([state.result.ids, tf.cast(~state.done, tf.int32)[:, None, None]], 2)
            return State(
                Result(ids, tf.maximum(state.result.most_cached, shared)), tf.shape(cache)[1] >= own, cache
            )

        return step

    def answer(rows):
        nothing = tf.zeros_like(rows)
        start = State(Result(nothing[:, None, None], nothing), nothing > 0, tf.zeros([tf.size(rows), 0]))
        found, is_left = loops.until_all_finish(stepper, start, tf.gather(lengths, rows), 1, room)
        return (tf.reduce_sum(found.ids, [1, 2]), found.most_cached), is_left

    assert answer(tf.range(8))[1].numpy().any()
    written, most_cached = loops.in_chunks_with_retries(
        answer, (lengths * 0, lengths * 0), lengths * 0 + 1, lengths
    )
    assert written.numpy().tolist() == lengths.numpy().tolist()
    assert room // 2 < max(most_cached) <= room
