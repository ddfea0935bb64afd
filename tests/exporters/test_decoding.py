"""Every decoding control, in both runtimes, against the real transformers."""

import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

import t5_export
from t5_export.runtime.api.option_strings import join_options
from t5_export.runtime.api.signatures import NO_SCORE
from tests.builders.huggingface import CORPUS, PROMPTS
from tests.columns import run, to_rows, without_padding
from tests.fixtures.exports import LENGTH, TARGETS

TEXTS = [*PROMPTS, *CORPUS.splitlines()]
THEIR_NAMES = {
    "beam_size": "num_beams",
    "n_best": "num_return_sequences",
    "min_decode_length": "min_new_tokens",
    "max_decode_length": "max_new_tokens",
}
CONTROLS = [
    {"max_decode_length": 3},
    {"min_decode_length": 12},
    {"repetition_penalty": 1.8},
    {"repetition_penalty": 0.6},
    {"no_repeat_ngram_size": 1},
    {"no_repeat_ngram_size": 2, "min_decode_length": 60, "max_decode_length": 60},
    {"no_repeat_ngram_size": 3, "repetition_penalty": 0.3, "max_decode_length": 30},
    {"encoder_no_repeat_ngram_size": 1, "repetition_penalty": 1.1},
    {"beam_size": 2},
    {"beam_size": 4, "n_best": 3},
    {"beam_size": 4, "n_best": 4, "max_decode_length": 2},
    {"beam_size": 3, "n_best": 2, "length_penalty": 2.0},
    {"beam_size": 3, "n_best": 3, "length_penalty": -0.5},
    {"beam_size": 3, "n_best": 3, "early_stopping": True},
    {"beam_size": 3, "n_best": 3, "early_stopping": "never"},
    {"beam_size": 3, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_decode_length": 6},
]


def run_rows(model, texts, options):
    return [
        without_padding(row) for row in to_rows(run(model, "generate", {"inputs": texts, "options": options}))
    ]


def test_greedy_text_is_transformers_alone_and_in_company(loaded, reference):
    expected, _ = reference.generate(TEXTS)
    assert len(set(expected)) > len(TEXTS) / 2
    assert loaded.predict(TEXTS) == expected
    assert [loaded.predict([text])[0] for text in TEXTS] == expected


def test_an_output_that_copies_its_prompt_is_unchanged_by_drafts(loaded, reference):
    # Feeding the model its own words makes it meet bigrams of the prompt, and so draft from it.
    texts = [f"{text} {output}" for text, output in zip(TEXTS, reference.generate(TEXTS)[0], strict=True)]
    assert [loaded.predict([text])[0] for text in texts] == reference.generate(texts)[0]


@pytest.mark.parametrize("options", CONTROLS, ids=str)
def test_a_control_does_what_transformers_does(loaded, reference, options):
    expected, found = reference.generate(
        TEXTS, **{THEIR_NAMES.get(name, name): x for name, x in options.items()}
    )
    assert expected != reference.generate(TEXTS)[0]
    rows = loaded.generate(TEXTS, **options)
    assert [text for row in rows for text in row["outputs"]] == expected
    if "beam_size" in options:
        np.testing.assert_allclose(
            [x for row in rows for x in row["scores"]], found.sequences_scores, atol=1e-3
        )


def test_greedy_scores_and_counts_are_the_models(loaded, reference):
    _, found = reference.generate(TEXTS)
    steps = reference.model.compute_transition_scores(found.sequences, found.scores, normalize_logits=True)
    is_real = (found.sequences[:, :-1] == 1).cumsum(1) == 0
    rows = loaded.generate(TEXTS)
    np.testing.assert_allclose([row["scores"][0] for row in rows], (steps * is_real).sum(1), atol=1e-3)
    assert [row["output_tokens"] for row in rows] == is_real.sum(1).tolist()
    assert [row["input_tokens"] for row in rows] == reference.encode(TEXTS).attention_mask.sum(1).tolist()


@pytest.mark.parametrize("beams", [1, 3])
def test_finished_tells_an_output_that_ended_from_one_that_was_cut(loaded, reference, beams):
    _, found = reference.generate(TEXTS, max_new_tokens=6, num_beams=beams)
    ended = (found.sequences == 1).any(1).tolist()
    assert len(set(ended)) == 2
    assert [row["finished"] for row in loaded.generate(TEXTS, max_decode_length=6, beam_size=beams)] == ended


def test_beams_that_score_below_the_marker_of_empty_slots_are_kept(loaded, reference):
    """transformers loses these itself. With all lengths alike, a penalty only scales the scores."""
    expected, found = reference.generate(
        TEXTS, min_new_tokens=LENGTH, num_beams=4, num_return_sequences=4, length_penalty=0.0
    )
    rows = loaded.generate(TEXTS, min_decode_length=LENGTH, beam_size=4, n_best=4, length_penalty=-8)
    scores = [score for row in rows for score in row["scores"]]
    assert max(scores) < NO_SCORE
    assert [text for row in rows for text in row["outputs"]] == expected
    np.testing.assert_allclose(scores, found.sequences_scores * float(LENGTH**8), rtol=1e-4)


def test_rank_is_transformers_for_rows_with_their_own_choices(loaded, reference):
    words = [
        "a",
        "e",
        "the",
        "The",
        "größer",
        "very quiet",
        "Das Haus ist wunderbar.",
        " ",
        *map(str, range(70)),
    ]
    lists = [words[row % 3 :][: (1, 2, 2, 5, 70)[row % 5]] for row in range(len(TEXTS))]
    found = run(loaded, "rank", {"inputs": TEXTS, "choices": ["\t".join(choices) for choices in lists]})
    for text, choices, row in zip(TEXTS, lists, to_rows(found), strict=True):
        scores = reference.log_probs([text] * len(choices), choices).sum(1)
        empty = 70 - len(choices)
        assert (row["outputs"], row["labels"]) == (choices[scores.argmax()], [*choices, *[""] * empty])
        np.testing.assert_allclose(row["scores"], [*scores, *[NO_SCORE] * empty], atol=1e-4, rtol=1e-6)
        np.testing.assert_allclose(row["probabilities"], [*softmax(scores), *[0] * empty], atol=1e-4)


@pytest.mark.parametrize("choices", ["", "yes\t", "\tno", "a\t\tb", "\t".join("a" * 1001)], ids=len)
def test_senseless_choices_are_refused(loaded, choices):
    with pytest.raises(ValueError, match="choices must be 1 to 1000 texts"):
        run(loaded, "rank", {"inputs": ["a", "b"], "choices": ["yes\tno", choices]})


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        (["a b", "a  b"], "the same tokens"),
        (["a", "{a}"], "vocabulary lacks"),
        (["a", "a " * 1100], r"at most 1024"),
    ],
)
def test_choices_that_the_model_cannot_score_apart_are_refused(loaded, choices, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        loaded.rank(["a", "b"], [["a b", "b"], choices])
    assert refusal.value.row == 1


def test_score_counts_its_tokens_and_refuses_a_reply_that_is_mostly_padding(loaded, reference):
    found = run(loaded, "score", {"inputs": TEXTS, "targets": TEXTS[::-1]})
    counts = reference.encode(TEXTS).attention_mask.sum(1).tolist()
    assert (found["input_tokens"].tolist(), found["target_tokens"].tolist()) == (counts, counts[::-1])
    with pytest.raises(ValueError, match="send the long rows apart"):
        run(loaded, "score", {"inputs": [""] * 3000, "targets": ["a " * 1000, *[""] * 2999]})
    with pytest.raises(ValueError, match="send the long rows apart"):
        run(
            loaded,
            "rank",
            {"inputs": [""] * 3000, "choices": ["\t".join(map(str, range(1000))), *"a" * 2999]},
        )


def test_score_and_embed_are_transformers(loaded, reference):
    np.testing.assert_allclose(
        loaded.score(TEXTS, TEXTS[::-1]), reference.log_probs(TEXTS, TEXTS[::-1]).sum(1), atol=1e-3
    )
    inputs = reference.encode(TEXTS)
    states, mask = (
        reference.model.encoder(**inputs).last_hidden_state.detach(),
        inputs.attention_mask[..., None],
    )
    np.testing.assert_allclose(loaded.embed(TEXTS), (states * mask).sum(1) / mask.sum(1), atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.5},
        {"temperature": 2.0, "top_k": 5},
        {"temperature": 0.7, "top_p": 0.6},
        {"temperature": 1.2, "top_k": 40, "typical_p": 0.5},
        {"temperature": 1.5, "top_p": 0.9, "min_p": 0.3},
    ],
    ids=str,
)
def test_samples_follow_transformers_distribution(loaded, reference, options):
    from scipy import stats

    _, found = reference.generate(TEXTS[:1], max_new_tokens=1, do_sample=True, **({"top_k": 0} | options))
    chances = collections.Counter()
    for token, chance in enumerate(found.scores[0][0].double().softmax(0).tolist()):
        chances[
            reference.tokenizer.decode([token] if token > 2 else [], clean_up_tokenization_spaces=False)
        ] += chance
    shared = ",".join(f"{name}={value}" for name, value in options.items()) + ",max_decode_length=1,n_best=25"
    rows = run_rows(loaded, TEXTS[:1] * 120, [f"{shared},seed={seed}" for seed in range(120)])
    counts = collections.Counter(text for row in rows for text in row["outputs"])
    assert all(chances[text] > 0 for text in counts)
    common = [text for text, chance in chances.items() if chance * counts.total() >= 10]
    observed, expected = (
        [counts[text] for text in common],
        [chances[text] * counts.total() for text in common],
    )
    assert len(common) > 1
    assert (
        stats.chi2.sf(sum((o - e) ** 2 / e for o, e in zip(observed, expected, strict=True)), len(common))
        > 1e-3
    )


def test_a_seed_gives_one_text_in_both_runtimes_and_no_seed_gives_many(runtimes):
    options = {"temperature": 1.0, "top_p": 0.95, "typical_p": 0.9, "n_best": 2, "seed": 7}
    first, second = (
        [row["outputs"] for row in model.generate(TEXTS, **options)] for model in runtimes.values()
    )
    assert first == second
    for model in runtimes.values():
        assert len(set(model.predict(TEXTS[:1] * 8, temperature=2.0, min_decode_length=8))) > 4


MODES = [
    "",
    "max_decode_length=5",
    "beam_size=2",
    "beam_size=4,n_best=2,length_penalty=0.3",
    "beam_size=4,min_decode_length=9",
]
MODES += [
    "temperature=1,seed=1",
    "temperature=0.8,top_k=9,seed=2,n_best=3",
    "repetition_penalty=2,no_repeat_ngram_size=2",
]


@settings(derandomize=True, deadline=None, max_examples=15, database=None)
@given(st.lists(st.tuples(st.sampled_from(TEXTS), st.sampled_from(MODES)), min_size=2, max_size=9))
def test_a_rows_result_does_not_depend_on_its_company(loaded, rows):
    together = run_rows(loaded, *map(list, zip(*rows, strict=True)))
    for (text, options), found in zip(rows, together, strict=True):
        (alone,) = run_rows(loaded, [text], [options])
        for name in ("scores", "confidence", "token_log_probs"):
            np.testing.assert_allclose(np.hstack(found.pop(name)), np.hstack(alone.pop(name)), atol=1e-3)
        assert found == alone


@pytest.mark.parametrize("count", [0, 1, 1000])
def test_any_batch_size_is_answered_by_every_signature(loaded, count):
    texts = (TEXTS * 100)[:count]
    assert loaded.predict(texts) == (loaded.predict(TEXTS) * 100)[:count]
    assert (
        len(loaded.generate(texts, beam_size=2, max_decode_length=2))
        == len(loaded.score(texts, texts))
        == len(loaded.rank(texts, ["yes", "no"]))
        == count
    )
    assert loaded.embed(texts).shape == (count, 32)


def test_odd_rows_do_not_fail_their_neighbours(loaded):
    odd = ["", b"\xff\xfe caf\xe9", "word " * 300_000, "\x00", "\ud800"]
    rows = loaded.generate([TEXTS[0], *odd], truncate=True)
    assert rows[0]["outputs"] == loaded.predict(TEXTS[:1])
    assert [row["truncated"] for row in rows] == [False, False, False, True, False, False]
    [ids] = run(loaded, "score", {"inputs": [odd[2]], "targets": [""]}, {"truncate": True})["input_ids"]
    assert len(ids) == 2048 and ids[-1] == 1


def test_a_long_text_is_read_whole_or_refused_with_its_length(loaded, reference):
    fits, long = "a " * 600 + TEXTS[0], "a " * 2100
    assert loaded.predict([fits]) == reference.generate([fits])[0]
    length = len(reference.tokenizer(long).input_ids)
    for ask in (loaded.predict, loaded.generate, loaded.embed, lambda texts: loaded.rank(texts, ["a", "b"])):
        with pytest.raises(ValueError, match=f"has {length} tokens.* at most 2048.* truncate"):
            ask(["a", long])
    with pytest.raises(ValueError, match="has 1000001 bytes"):
        loaded.predict([" " * 10**6 + "a"])
    with pytest.raises(ValueError, match=f"target has {length} tokens.* at most 1024"):
        loaded.score(["a"], [long], truncate=True)


def test_an_output_starts_with_its_rows_own_prefix_and_the_model_goes_on(loaded, reference):
    import torch

    prefixes = ["Das Haus, ", "", "a", "The house is"]
    for beams in (1, 3):
        options = [join_options({"target_prefix": text, "beam_size": beams}) for text in prefixes]
        for text, prefix, row in zip(TEXTS, prefixes, run_rows(loaded, TEXTS[:4], options), strict=False):
            start = reference.tokenizer(prefix, add_special_tokens=False).input_ids

            def forced(ids, scores, start=start):
                if ids.shape[1] > len(start):
                    return scores
                return torch.full_like(scores, -torch.inf).index_fill(
                    1, torch.tensor(start[ids.shape[1] - 1]), 0
                )

            assert row["outputs"] == reference.generate([text], num_beams=beams, logits_processor=[forced])[0]
            assert row["outputs"][0].startswith(prefix.strip())


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("beams=4", "unknown option .?beams"),
        ("beam_size=33", "beam_size must be a whole number from 1 to 32"),
        ("beam_size=1.5", "beam_size must be"),
        ("beam_size", "beam_size must be"),
        ("n_best=2", "n_best must not exceed beam_size"),
        ("temperature=1,n_best=33", "n_best must be"),
        ("temperature=-1", "temperature must be"),
        ("temperature=nan", "temperature must be"),
        ("temperature=1,beam_size=2", "temperature=0 or beam_size=1"),
        ("target_prefix={", "vocabulary lacks"),
        ("target_prefix=a b c,max_decode_length=3", "leave no room"),
        ("target_language=de", "names no languages"),
        ("max_decode_length=1000000000000", "max_decode_length must be"),
        (f"min_decode_length={LENGTH + 1}", "min_decode_length must not exceed"),
    ],
)
def test_a_senseless_option_is_named(loaded, options, named):
    with pytest.raises(ValueError, match=named):
        run_rows(loaded, TEXTS[:1], [options])
    with pytest.raises(ValueError, match=named) as raised:
        loaded.run("generate", {"inputs": TEXTS[:2], "options": ["", options]})
    assert raised.value.row == 1


def test_options_may_be_typed_loosely(loaded):
    loose, strict = run_rows(
        loaded, TEXTS[:1] * 2, [" beam_size = 99,, beam_size=3.0 , n_best=3e0,\n", "beam_size=3,n_best=3"]
    )
    assert loose["outputs"] == strict["outputs"] and len(loose["outputs"]) == 3


def test_a_request_of_the_wrong_size_is_refused(loaded):
    with pytest.raises(ValueError, match="at most 10000 rows"):
        run(loaded, "serving_default", {"inputs": [""] * 10_001})
    with pytest.raises(ValueError, match="one entry for each"):
        run(loaded, "generate", {"inputs": ["a", "b"], "options": [""]})


@pytest.mark.parametrize("target", TARGETS)
def test_an_exports_defaults_and_prefix_apply_to_bare_text(
    in_process, checkpoint, reference, tmp_path, target
):
    result = t5_export.export(
        checkpoint, tmp_path, target=target, prefix="summarize:", beam_size=3, max_decode_length=LENGTH
    )
    prefixed = ["summarize: " + text for text in TEXTS]
    model = t5_export.load(result.path)
    assert model.predict(TEXTS) == reference.generate(prefixed, num_beams=3)[0]
    assert model.predict(TEXTS, beam_size=1) == reference.generate(prefixed)[0]
