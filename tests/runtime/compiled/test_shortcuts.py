"""Estimates of the output projection and drafts save time, and must change no answer."""

import dataclasses

import numpy as np
import pytest

import t5_export
from t5_export.artifacts import manifest
from t5_export.runtime.api.options import CUTS, TABLE
from t5_export.runtime.backends.compiled import CompiledBackend
from t5_export.runtime.backends.seam import Sampling
from t5_export.runtime.description import Description
from t5_export.verification import shortlist
from tests.runtime.compiled.conftest import VOCABULARY, biasing, ints, opened, rows_of

LENGTHS = ints([3, 17, 40, 9, 64, 21, 30, 12])
IDS = np.random.default_rng(0).integers(3, VOCABULARY, LENGTHS.sum()).astype(np.int32)
STEPS = 100


def with_every_score_exact(rows, vocab_size=VOCABULARY):
    """A score is made exact before it is edited."""
    return biasing(rows, np.arange(vocab_size), 0)


def sampling_of(uniforms, temperature=1, **chosen):
    cuts = {name: np.full(len(uniforms), chosen.get(name, TABLE[name].default), np.float32) for name in CUTS}
    return Sampling(np.full(len(uniforms), temperature, np.float32), cuts, uniforms)


def tallied(backend, call, *arguments):
    """The call's result, and the work that it took."""
    before = backend.tally()
    return call(*arguments), backend.tally() - before


def exact_share(work, vocab_size=VOCABULARY):
    return work["exact_scores"] / work["rows"] / vocab_size


@pytest.fixture(scope="module")
def whole(wide_exports):
    """The int8 projection's best 8 tokens and their log-probabilities, by row and step of its greedy text."""
    backend, tokens, steps = opened(wide_exports["int8"]), 0, []
    handles, edits = backend.encode(IDS, LENGTHS), with_every_score_exact(len(LENGTHS))
    for step in range(STEPS):
        steps.append(backend.advance(rows_of(handles, step, tokens, 8, edits=edits, renormalizes=True), 1))
        tokens = steps[-1].ids[:, 0]
    assert exact_share(backend.tally()) == 1
    return np.stack([x.ids for x in steps], axis=1), np.stack([x.scores for x in steps], axis=1)


def test_float32_finds_the_whole_projections_token(wide_exports):
    backend = opened(wide_exports["none"])
    handles = backend.encode(IDS, LENGTHS)
    quick, little = tallied(backend, backend.advance, rows_of(handles), 200)
    expected, much = tallied(backend, backend.advance, rows_of(handles, scored=1), 200)
    assert len(np.unique(expected.ids)) > 100
    np.testing.assert_array_equal(quick.ids, expected.ids)
    assert exact_share(little) < 0.01 and exact_share(much) == 1


def test_a_lone_row_finds_the_whole_projections_token_from_4_bits(wide_exports, whole):
    for handle, expected in enumerate(whole[0][..., 0]):
        backend = opened(wide_exports["int8"])
        found = backend.advance(rows_of(backend.encode(IDS, LENGTHS)[[handle]]), STEPS)
        np.testing.assert_array_equal(found.ids[0], expected)
        work = backend.tally()
        assert work["coarse_rows"] > 25
        assert work["coarse_exact_scores"] < 0.4 * work["coarse_rows"] * VOCABULARY


def test_4_bits_are_left_alone_while_they_leave_too_many_tokens_in_doubt(wide_exports):
    backend = opened(wide_exports["int8"])
    backend.advance(rows_of(backend.encode(IDS[:3], ints([3])), edits=with_every_score_exact(1)), 200)
    assert 8 < backend.tally()["coarse_rows"] < 20


@pytest.mark.parametrize("scored", [0, 1])
def test_a_greedy_batch_gets_the_whole_projections_answers(wide_exports, whole, scored):
    backend = opened(wide_exports["int8"])
    found = backend.advance(rows_of(backend.encode(IDS, LENGTHS), scored=scored), STEPS)
    np.testing.assert_array_equal(found.ids, whole[0][..., 0])
    if scored:
        np.testing.assert_allclose(found.scores, whole[1][..., 0], atol=0.001)
    assert exact_share(backend.tally()) < 0.1


def test_a_large_greedy_batch_finds_the_best_token_with_or_without_bans(wide_exports, whole):
    """It keeps only the scores that might be the best, unless they are edited."""
    backend, copies = opened(wide_exports["int8"]), 3
    handles, slots = np.repeat(backend.encode(IDS, LENGTHS), copies), [*range(copies)] * len(LENGTHS)
    found = backend.advance(rows_of(handles, slot=slots), STEPS)
    np.testing.assert_array_equal(found.ids, whole[0][..., 0].repeat(copies, axis=0))
    assert backend.tally()["coarse_rows"] == 0
    banned = np.unique(whole[0][:, 0, :7])
    ranked = backend.advance(rows_of(handles, candidates=len(banned) + 1, slot=slots), 1).ids
    backend.advance(rows_of(handles, tokens=9, slot=slots), 1)  # Leaves other scores behind.
    found = backend.advance(rows_of(handles, slot=slots, edits=biasing(len(handles), banned, -np.inf)), 1)
    assert found.ids[:, 0].tolist() == [next(x for x in row if x not in banned) for row in ranked]


def test_beams_get_the_whole_projections_candidates(wide_exports, whole):
    backend, tokens = opened(wide_exports["int8"]), 0
    handles = backend.encode(IDS, LENGTHS)
    for step in range(STEPS):
        found = backend.advance(rows_of(handles, step, tokens, 8), 1)
        np.testing.assert_array_equal(found.ids, whole[0][:, step])
        np.testing.assert_allclose(found.scores, whole[1][:, step], atol=0.001)
        tokens = found.ids[:, 0]
    assert exact_share(backend.tally()) < 0.02


@pytest.mark.parametrize("precision", ["none", "int8"])
def test_estimates_change_no_token_under_a_cap_on_the_logits(wide_exports, precision):
    plain = Description.load(wide_exports[precision])
    architecture = dataclasses.replace(plain.architecture, logit_cap=10.0)
    backend = CompiledBackend(dataclasses.replace(plain, architecture=architecture), 1)
    handles, exact = backend.encode(IDS, LENGTHS), with_every_score_exact(len(LENGTHS))
    expected = backend.advance(rows_of(handles, scored=1, edits=exact), 30)
    assert expected.scores.max() < -1  # The cap leaves no token far ahead.
    for scored in (0, 1):
        found, work = tallied(backend, backend.advance, rows_of(handles, scored=scored), 30)
        np.testing.assert_array_equal(found.ids, expected.ids)
        assert scored or exact_share(work) < 0.5
    forced = backend.force(handles, 0, expected.ids.ravel(), ints([30] * len(handles)))
    np.testing.assert_allclose(forced.log_probs, expected.scores.ravel(), atol=0.01)


def test_targets_get_the_whole_projections_log_probabilities(wide_exports, whole):
    backend, best = opened(wide_exports["int8"]), whole[0][..., 0]
    targets = np.column_stack([best[:, :-1], whole[0][:, -1, 7]])
    found = backend.force(backend.encode(IDS, LENGTHS), 0, targets.ravel(), ints([STEPS] * len(LENGTHS)))
    expected = np.column_stack([whole[1][:, :-1, 0], whole[1][:, -1, 7]])
    np.testing.assert_allclose(found.log_probs, expected.ravel(), atol=0.001)
    np.testing.assert_array_equal(found.top_ids, best.ravel())
    assert exact_share(backend.tally()) < 0.02


@pytest.mark.parametrize(
    "cuts", [{}, {"top_k": 40}, {"temperature": 0.7, "top_p": 0.95}, {"typical_p": 0.9}], ids=str
)
def test_samples_are_the_whole_projections(wide_exports, cuts):
    backend, count = opened(wide_exports["int8"]), len(LENGTHS)
    sampling = sampling_of(np.random.default_rng(2).random((count, STEPS)), **cuts)
    rows = rows_of(backend.encode(IDS, LENGTHS), sampling=sampling)
    found, work = tallied(backend, backend.advance, rows, STEPS)
    expected = backend.advance(dataclasses.replace(rows, edits=with_every_score_exact(count)), STEPS)
    np.testing.assert_array_equal(found.ids, expected.ids)
    assert exact_share(work) < 0.3


def test_a_very_unlikely_token_is_drawn_from_exact_scores(wide_exports):
    backend, count = opened(wide_exports["int8"]), 20
    handles, edits = backend.encode(IDS[:3], ints([3])), with_every_score_exact(1)
    ranked = backend.advance(rows_of(handles, candidates=VOCABULARY, edits=edits), 1)
    ids, scores = ranked.ids[0], ranked.scores[0]
    unlikely = ids[scores < scores[0] - 10.5][:count]
    weights = np.exp(scores[np.argsort(ids)], dtype=float)
    middles = (weights.cumsum() - weights / 2) / weights.sum()
    sampling = sampling_of(middles[unlikely, None])
    rows = rows_of(handles.repeat(count), slot=range(count), sampling=sampling)
    found, work = tallied(backend, backend.advance, rows, 1)
    np.testing.assert_array_equal(found.ids[:, 0], unlikely)
    assert exact_share(work) == 1


@pytest.mark.parametrize("precision", ["none", "int8"])
def test_the_best_token_that_is_left_is_found_after_the_likely_ones_are_banned(wide_exports, precision):
    backend = opened(wide_exports[precision])
    (handle,) = backend.encode(IDS[:20], ints([20]))
    ranked = backend.advance(rows_of([handle], candidates=VOCABULARY), 1).ids[0]
    for banned in (1, 50, 3000, VOCABULARY - 1):
        found = backend.advance(rows_of([handle], edits=biasing(1, ranked[:banned], -np.inf)), 1)
        assert found.ids[0, 0] == ranked[banned]


def test_int8_is_close_to_its_public_graphs(wide_exports):
    def log_probs(name):
        backend = opened(wide_exports["int8"], backend=name)
        return backend.force(backend.encode(IDS, LENGTHS), 0, IDS, LENGTHS).log_probs

    ours, graphs = log_probs("compiled"), log_probs("onnxruntime")
    assert np.abs(ours - graphs).mean() < 0.03 * graphs.std()


@pytest.mark.parametrize("precision", ["none", "int8"])
def test_a_row_is_the_same_to_the_bit_alone_or_not_and_on_any_threads(wide_exports, precision):
    together, alone = opened(wide_exports[precision], threads=3), opened(wide_exports[precision], threads=1)
    expected = together.advance(
        rows_of(np.repeat(together.encode(IDS, LENGTHS), 5), scored=1, slot=[*range(5)] * 8), 40
    )
    for row, ids in enumerate(np.split(IDS, np.cumsum(LENGTHS)[:-1])):
        handles = alone.encode(ids, ints([len(ids)]))
        found = alone.advance(rows_of(handles, scored=1), 40)
        np.testing.assert_array_equal(found.ids[0], expected.ids[5 * row])
        np.testing.assert_array_equal(found.scores[0], expected.scores[5 * row])
        np.testing.assert_array_equal(
            alone.force(handles, 0, found.ids[0], ints([40])).log_probs, found.scores[0]
        )


@pytest.mark.parametrize("temperature", [0, 1])
def test_drafts_change_nothing(wide_exports, temperature):
    """A row that may write only its input's two tokens is always drafted for, rightly about half the time."""
    backend, random = opened(wide_exports["int8"]), np.random.default_rng(1)
    handles = backend.encode(ints(random.choice([20, 30], 100)), ints([100]))
    edits, uniforms = biasing(1, [20, 30], 100), random.random((1, 120))

    def written(steps):
        ids, scores = [0], []
        while len(scores) < 120:
            sampling = sampling_of(uniforms[:, len(scores) :], temperature)
            found = backend.advance(
                rows_of(handles, len(scores), ids[-1], scored=1, edits=edits, sampling=sampling), steps
            )
            ids += found.ids[0, : found.counts[0]].tolist()
            scores += found.scores[0, : found.counts[0]].tolist()
        return ids, scores

    (drafted, fewer), (plain, all_of_them) = (tallied(backend, written, steps) for steps in (120, 1))
    assert drafted == plain
    assert fewer["passes"] < all_of_them["passes"] == 120


def test_verification_holds_a_quantized_export_to_the_whole_projection(wide_exports):
    def checks(precision):
        report = manifest.read(wide_exports[precision])["verification"]
        return [check["passed"] for check in report["checks"] if check["name"] == "shortlist"]

    assert (checks("int8"), checks("none")) == ([True], [])


@pytest.mark.parametrize("fault", ["token", "candidate", "candidate's score", "target's score"])
def test_verification_refuses_a_shortlist_that_strays(wide_exports, monkeypatch, fault):
    class Straying(CompiledBackend):
        def advance(self, rows, steps):
            found = super().advance(rows, steps)
            if rows.edits is None and rows.candidates.any():
                found.ids[0, -1] ^= fault == "candidate"
                found.scores[0, -1] -= 0.02 * (fault == "candidate's score")
            elif rows.edits is None:
                found.ids[0, -1] ^= fault == "token"
            return found

        def force(self, *arguments):
            found = super().force(*arguments)
            found.log_probs[-1] -= 0.02 * (fault == "target's score")
            return found

    monkeypatch.setattr(shortlist, "CompiledBackend", Straying)
    (check,) = shortlist.checks(wide_exports["int8"], [IDS[:20]])
    assert not check.passed


@pytest.mark.real_weights
@pytest.mark.thorough
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_a_trained_models_answers_are_the_whole_projections(ntrex, tmp_path, name):
    path = t5_export.export(name, tmp_path, target="onnx", quantize="int8").path
    tokenizer = t5_export.load(path).tokenizer
    for prefix in ("translate English to Romanian: ", "summarize: ", "Write a story about: "):
        inputs = [tokenizer.encode_whole(prefix + line) for line in ntrex["en"][::50]]
        for start in range(0, len(inputs), 10):
            (check,) = shortlist.checks(path, inputs[start : start + 10])
            assert check.passed, check
