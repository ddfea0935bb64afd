"""SavedModels that are not quite our own, and rows that a graph would not take together."""

import shutil

import pytest
import tensorflow as tf

import t5_export
from t5_export.runtime.api.calls import Call, Kind, Row
from tests.artifacts.test_stored_exports import unpacked

LONG = "the lazy dog " * 700


def test_someone_elses_text_model_predicts_and_translates(tmp_path):
    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "text")])
    def shout(text):
        return {"loud": tf.strings.upper(text), "errors": tf.strings.length(text)}

    tf.saved_model.save(tf.Module(), str(tmp_path / "1"), {"serving_default": shout})
    model = t5_export.load(tmp_path)
    assert model.predict(["a", "b c"]) == ["A", "B C"]
    assert model.translate(["One fox. Two dogs."]) == ["ONE FOX. TWO DOGS."]
    with pytest.raises(ValueError, match="does not take num_beams"):
        model.predict(["a"], num_beams=1)


def test_an_export_without_its_manifest_invents_no_answer(exports, tmp_path):
    shutil.copytree(
        exports["saved_model"].path, tmp_path / "1", ignore=shutil.ignore_patterns("assets.extra")
    )
    model = t5_export.load(tmp_path)
    sound, failed = model.answer(Call(Kind.GENERATE, [Row("a"), Row(LONG)], row_errors=True))
    assert sound.outputs and "at most 2048" in failed.error
    with pytest.raises(ValueError, match="needs an export with its manifest"):
        model.generate(["a"])


def test_a_choice_with_a_tab_is_not_taken_for_two(runtimes):
    rows = [Row("a", targets=["the\tdog", "a"]), Row("a", targets=["the", "a"])]
    failed, sound = runtimes["saved_model"].answer(Call(Kind.RANK, rows, row_errors=True))
    assert "tab" in failed.error and sound.ranking.keys() == {"the", "a"}


@pytest.mark.thorough
def test_a_long_row_is_scored_among_many_short_ones(tiny_checkpoint, tmp_path, in_process):
    path = t5_export.export(tiny_checkpoint, tmp_path, max_input_length=8192, max_decode_length=4).path
    model = t5_export.load(path)
    texts = ["a " * 4200, *["a"] * 511]
    with pytest.raises(ValueError, match="ids of padding"):
        model.session.run("score", {"inputs": texts, "targets": ["a"] * 512})
    assert model.score(texts, ["a"] * 512)[1:] == pytest.approx(model.score(["a"], ["a"]) * 511, abs=1e-4)


@pytest.mark.parametrize(
    ("archive", "name"),
    [
        ("format_1", "saved_model_tf_2_15"),
        pytest.param("format_3", "saved_model_nllb", marks=pytest.mark.thorough),
    ],
)
def test_a_stored_saved_model_warns_of_every_loss(archive, name, tmp_path_factory):
    model = t5_export.load(unpacked(archive, tmp_path_factory) / name)
    texts, options = ["the", "犬 " + LONG], {"truncate": True, **model.policy.example()[1]}
    with pytest.warns(
        t5_export.LossWarning, match="1 of 2 inputs were cut.*1 of 2 inputs have.*2 of 2 outputs"
    ):
        model.predict(texts, min_decode_length=2, max_decode_length=2, **options)
    with pytest.warns(t5_export.LossWarning, match="1 of 2 inputs were cut.*1 of 2 inputs have"):
        model.embed(texts, **options)
