"""What a call tells beyond its text, on both targets: ids, log-probabilities, confidence and losses."""

import gc
import pickle
import threading
import warnings
import weakref

import numpy as np
import pytest

import t5_export
from t5_export.runtime.api.calls import Call, Kind, Row
from t5_export.runtime.api.errors import NotANumber, RowError
from t5_export.runtime.decoding.tasks import Hypothesis
from tests.artifacts.test_stored_exports import unpacked
from tests.builders.huggingface import PROMPTS

LONG = "the lazy dog " * 700
SEARCHES = {
    "greedy": {},
    "sampling": {"temperature": 1.5, "n_best": 3, "seed": 4, "repetition_penalty": 1.5},
    "beams": {"beam_size": 3, "n_best": 3},
    "beams with bans": {"beam_size": 3, "n_best": 2, "no_repeat_ngram_size": 2, "target_prefix": "the"},
    "beams with a penalty": {"beam_size": 3, "n_best": 2, "repetition_penalty": 1.7, "min_decode_length": 3},
}


def log_softmax_after(reference, text, ids):
    """transformers' log-probabilities of every token, in each place of these ids."""
    import torch

    return (
        reference.model(**reference.encode([text]), labels=torch.tensor([ids]))
        .logits[0]
        .log_softmax(-1)
        .detach()
    )


@pytest.mark.parametrize("options", SEARCHES.values(), ids=SEARCHES)
def test_log_probabilities_are_transformers_before_any_penalty(loaded, reference, options):
    for text, row in zip(PROMPTS, loaded.generate(PROMPTS, **options), strict=True):
        assert len(row["output_ids"]) == options.get("n_best", 1)
        assert len(row["output_ids"][0]) == row["output_tokens"]
        assert (row["output_ids"][0][-1] == 1) == row["finished"]
        for ids, log_probs, confidence in zip(
            row["output_ids"], row["token_log_probs"], row["confidence"], strict=True
        ):
            expected = log_softmax_after(reference, text, ids)[range(len(ids)), ids].numpy()
            np.testing.assert_allclose(log_probs, expected, atol=1e-4)
            assert confidence == pytest.approx(np.exp(expected.mean()), abs=1e-4)


@pytest.mark.parametrize("beams", [1, 3])
def test_output_ids_are_transformers(loaded, reference, beams):
    for text, row in zip(PROMPTS, loaded.generate(PROMPTS, beam_size=beams), strict=True):
        assert row["output_ids"] == reference.generate([text], num_beams=beams)[1].sequences[:, 1:].tolist()


def test_unknown_tokens_are_counted(loaded, reference):
    texts = ["the dog", "the 犬 and the 猫", "犬"]
    expected = [reference.tokenizer(text).input_ids.count(2) for text in texts]
    assert [row["unknown_tokens"] for row in loaded.generate(texts)] == expected == [0, 2, 1]


@pytest.mark.parametrize("name", ["onnx_from_mesh", "onnx_int8"])
def test_the_known_parts_of_an_output_hold_no_spelling_of_the_unknown_token(name, tmp_path_factory):
    model = t5_export.load(unpacked("format_1_every_target", tmp_path_factory) / name)
    ids, _ = model.tokenizer.encode("犬he dog and the 猫ox a犬a", 99)
    output = model._processor.output(Hypothesis(ids, 0.0), None)
    assert output.known_parts == ["", "he dog and the ", "ox a", "a"]


@pytest.mark.parametrize(
    "inputs",
    [
        {"serving_default": {}},
        {"embed": {}},
        {"generate": {"options": ["beam_size=3,n_best=2", "", "max_decode_length=2"]}},
        {"score": {"targets": ["a", "the lazy dog", ""]}},
        {"rank": {"choices": ["the\tdog", "a\tthe\tlazy dog", "dog"]}},
    ],
    ids=lambda inputs: next(iter(inputs)),
)
def test_every_model_gives_the_columns_that_tensorflow_serving_would(runtimes, loaded, inputs):
    [(signature, columns)] = inputs.items()
    columns = {"inputs": ["the house", "a 犬", "the quick brown fox"], **columns}
    found, expected = loaded.run(signature, columns), runtimes["saved_model"].session.run(signature, columns)
    assert found.keys() == expected.keys()
    for name, column in expected.items():
        assert (found[name].dtype, found[name].shape) == (column.dtype, column.shape), name
        if column.dtype == np.float32:
            np.testing.assert_allclose(found[name], column, atol=1e-3, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], column, name)


METHODS = {
    "predict": lambda model, texts, **options: model.predict(texts, max_decode_length=1, **options),
    "plain predict": lambda model, texts, **options: model.predict(texts, **options),
    "stream": lambda model, texts, **options: list(model.stream(texts[-1], **options)),
    "score": lambda model, texts, **options: model.score(texts, ["a"] * len(texts), **options),
    "rank": lambda model, texts, **options: model.rank(texts, ["a", "the"], **options),
    "embed": lambda model, texts, **options: model.embed(texts, **options),
}


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_a_method_that_cannot_say_what_was_lost_warns_once(loaded, method):
    with pytest.warns(t5_export.LossWarning) as caught:
        method(loaded, ["a 犬", "犬 " + LONG], truncate=True)
    [warning] = [x for x in caught if x.category is t5_export.LossWarning]
    assert "inputs were cut" in str(warning.message) and "vocabulary lacks" in str(warning.message)
    assert warning.filename == __file__


def test_predict_warns_of_exactly_the_outputs_that_met_their_limit(loaded):
    rows = loaded.generate(PROMPTS)
    for text, row in zip(PROMPTS, rows, strict=True):
        with warnings.catch_warnings(record=True, action="always", category=t5_export.LossWarning) as caught:
            loaded.predict([text])
        assert any("length limit" in str(x.message) for x in caught) != row["finished"]
    with pytest.warns(t5_export.LossWarning, match="2 of 2 outputs were cut at the length limit"):
        loaded.predict(["a", "the"], min_decode_length=2, max_decode_length=2)


def test_nothing_warns_where_nothing_is_lost_or_the_answer_says_it(loaded):
    with warnings.catch_warnings(action="error", category=t5_export.LossWarning):
        assert loaded.embed(["the dog"]).any() and loaded.score(["the dog"], ["a"])[0] < 0
        [row] = loaded.generate(["犬 " + LONG], truncate=True, min_decode_length=1, max_decode_length=1)
    assert row["truncated"] and row["unknown_tokens"] and not row["finished"]


@pytest.mark.parametrize("options", SEARCHES.values(), ids=SEARCHES)
def test_top_tokens_are_transformers_and_change_no_answer(runtimes, reference, options):
    model, heard = runtimes["onnx"], [[] for _ in PROMPTS]
    rows = [Row(text, model.options(options)) for text in PROMPTS]
    call = Call(Kind.GENERATE, rows, True, listener=lambda row, x: heard[row].append(x), top_tokens=3)
    for text, result, tokens, alone in zip(
        PROMPTS, model.answer(call), heard, model.generate(PROMPTS, **options), strict=True
    ):
        ids = [token.id for token in tokens]
        assert ids == result.outputs[0].ids == alone["output_ids"][0]
        expected = log_softmax_after(reference, text, ids).topk(3)
        assert [[top.id for top in token.top] for token in tokens] == expected.indices.tolist()
        np.testing.assert_allclose(
            [[x.log_prob for x in token.top] for token in tokens], expected.values, atol=1e-4
        )


def test_a_row_at_fault_costs_only_itself(loaded):
    options = loaded.options({})
    rows = [Row(text, options) for text in (PROMPTS[0], LONG, PROMPTS[1])]
    first, failed, last = loaded.answer(Call(Kind.GENERATE, rows, row_errors=True))
    assert [first.text, last.text] == loaded.predict(PROMPTS[:2])
    assert "at most 2048" in failed.error and not failed.outputs
    with pytest.raises(ValueError, match="at most 2048") as raised:
        loaded.submit(Call(Kind.GENERATE, rows)).result()
    assert raised.value.row == 1


def test_an_option_that_cannot_apply_is_refused(loaded):
    with pytest.raises(ValueError, match="score does not decode: leave out num_beams"):
        loaded.score(["a"], ["a"], num_beams=2)


@pytest.mark.parametrize("target", ["onnx", "saved_model"])
def test_a_model_that_is_dropped_is_freed_at_once(exports, target):
    model = t5_export.load(exports[target].path)
    gc.disable()
    try:
        model.submit(Call(Kind.EMBED, [Row("a")])).result()
        for thread in threading.enumerate():
            if thread.name.startswith("t5 "):
                thread.join(60)
        reference = weakref.ref(model)
        del model
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("error", [NotANumber(), RowError("too long", 3)])
def test_an_error_survives_the_way_back_from_a_worker(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
