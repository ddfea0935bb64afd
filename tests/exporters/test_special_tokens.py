"""A checkpoint's own start, end, forced and banned tokens, in both runtimes, against transformers."""

import collections

import numpy as np
import pytest

import t5_export
from tests.builders.families import FAMILIES, POSITIONS
from tests.builders.huggingface import CORPUS, PROMPTS
from tests.columns import run
from tests.fixtures.exports import LENGTH, TARGETS, Reference, no_workers

TEXTS = [*PROMPTS[:3], *CORPUS.splitlines()]
THEIR_NAMES = {"beam_size": "num_beams", "n_best": "num_return_sequences"}
THEIR_NAMES |= {"min_decode_length": "min_new_tokens", "max_decode_length": "max_new_tokens"}


def add_rules(reference):
    """Rules of every kind. Each is about a token that the model would write without it."""
    config = reference.model.generation_config

    def written():
        return written_by(reference, TEXTS)[0]

    def commonest(size):
        runs = (tuple(ids[i : i + size]) for ids in written() for i in range(2, len(ids) - size))
        return list(collections.Counter(runs).most_common(1)[0][0])

    end = config.eos_token_id
    config.decoder_start_token_id = end
    config.forced_bos_token_id = reference.tokenizer("the").input_ids[-2]
    config.suppress_tokens = commonest(1)
    config.begin_suppress_tokens = [written()[0][1]]
    config.bad_words_ids = [*(config.bad_words_ids or []), commonest(3)]
    config.bad_words_ids.append(commonest(2))
    config.eos_token_id = [end, next(ids[5] for ids in written() if len(ids) > 7)]


def written_by(reference, texts, **options):
    """Each output's ids up to its end, and what generate() returned."""
    _, found = reference.generate(texts, **{THEIR_NAMES.get(name, name): x for name, x in options.items()})
    stops = np.ravel(reference.model.generation_config.eos_token_id)
    rows = found.sequences[:, 1:].tolist()
    return [ids[: next((i + 1 for i, x in enumerate(ids) if x in stops), None)] for ids in rows], found


def without_ties(reference, options):
    """Less any text whose two best outputs only rounding tells apart."""
    best_two = written_by(reference, TEXTS, **options | {"n_best": 2})[1].sequences_scores.reshape(-1, 2)
    texts = [text for text, (best, second) in zip(TEXTS, best_two, strict=True) if best - second > 1e-5]
    assert len(texts) >= len(TEXTS) - 1
    return texts


def as_text(reference, rows):
    return reference.tokenizer.batch_decode(
        rows, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )


# Marian's end id is 0, and its pad comes last.
@pytest.fixture(scope="module", params=["marian", pytest.param("bart", marks=pytest.mark.thorough)])
def ruled(request, tmp_path_factory):
    directory = FAMILIES[request.param](tmp_path_factory.mktemp(request.param))
    reference = Reference(directory)
    add_rules(reference)
    reference.model.generation_config._from_model_config = False
    reference.model.generation_config.save_pretrained(directory)
    return directory, Reference(directory)


@pytest.fixture(scope="module")
def reference(ruled):
    return ruled[1]


@pytest.fixture(scope="module", params=TARGETS)
def model(request, ruled, tmp_path_factory):
    with no_workers():
        directory = tmp_path_factory.mktemp(request.param)
        result = t5_export.export(ruled[0], directory, target=request.param, max_decode_length=LENGTH)
    return t5_export.load(result.path, threads=1)


def test_bare_text_follows_the_rules_alone_with_drafts_and_in_company(model, reference):
    outputs = as_text(reference, written_by(reference, TEXTS)[0])
    texts = [*TEXTS, *(f"{text} {output}" for text, output in zip(TEXTS, outputs, strict=True))]
    expected = as_text(reference, written_by(reference, texts)[0])
    assert model.predict(texts) == expected
    assert [model.predict([text])[0] for text in texts] == expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_decode_length": 1},
        {"max_decode_length": 5},
        {"min_decode_length": 9, "no_repeat_ngram_size": 1, "repetition_penalty": 1.3},
        {"beam_size": 2},
        {"beam_size": 2, "encoder_no_repeat_ngram_size": 2},
        {"beam_size": 4, "n_best": 3, "length_penalty": 2.0, "early_stopping": True},
        {"beam_size": 3, "n_best": 3, "max_decode_length": 6, "min_decode_length": 6},
    ],
    ids=str,
)
def test_text_counts_and_finished_are_transformers(model, reference, options):
    texts = without_ties(reference, options) if "beam_size" in options else TEXTS
    expected, found = written_by(reference, texts, **options)
    rows = model.generate(texts, **options)
    assert [text for row in rows for text in row["outputs"]] == as_text(reference, expected)
    lengths = [len(ids) for ids in expected[:: options.get("n_best", 1)]]
    assert [row["output_tokens"] for row in rows] == lengths
    # An end token that the limit forces is not the output's own.
    assert [row["finished"] for row in rows] == [
        x < options.get("max_decode_length", LENGTH) for x in lengths
    ]
    if "beam_size" in options:
        np.testing.assert_allclose(
            [x for row in rows for x in row["scores"]], found.sequences_scores, atol=1e-3
        )


def test_samples_follow_the_rules(model, reference):
    rows = model.generate(TEXTS, temperature=5, top_k=1, n_best=2)
    assert [row["outputs"] for row in rows] == [
        [x, x] for x in as_text(reference, written_by(reference, TEXTS)[0])
    ]


def test_targets_and_choices_follow_the_start_token(model, reference):
    import torch

    choices = ["Das Haus ist wunderbar.", "Hello", "très bien"]
    scores = []
    for choice in choices:
        ids = reference.tokenizer(text_target=choice).input_ids
        fed = torch.tensor([[reference.model.generation_config.decoder_start_token_id, *ids[:-1]]])
        logits = reference.model(**reference.encode(TEXTS[:1]), decoder_input_ids=fed).logits[0].detach()
        scores.append(logits.log_softmax(1)[range(len(ids)), ids].sum().item())
    np.testing.assert_allclose(model.score(TEXTS[:1] * 3, choices), scores, atol=1e-4, rtol=1e-5)
    ranked = run(model, "rank", {"inputs": TEXTS[:1], "choices": ["\t".join(choices)]})
    np.testing.assert_allclose(ranked["scores"][0], scores, atol=1e-4, rtol=1e-5)


def test_every_position_can_be_used_and_no_more(model):
    long = CORPUS * 3
    [row] = model.generate([long], min_decode_length=POSITIONS, max_decode_length=POSITIONS, truncate=True)
    assert (row["input_tokens"], row["truncated"], row["output_tokens"]) == (POSITIONS, True, POSITIONS)
    for text, target in ((long, "a"), ("a", long)):
        with pytest.raises(ValueError, match=f"at most {POSITIONS}:"):
            model.score([text], [target])
    with pytest.raises(ValueError, match=f"max_decode_length must be a whole number from 1 to {POSITIONS}"):
        model.generate([long], max_decode_length=POSITIONS + 1)
