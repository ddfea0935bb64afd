import dataclasses
import json
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

import t5_export
from t5_export import sources, verification
from t5_export.reference.elmo import NumpyElmo
from t5_export.sources.request import SourceRequest
from t5_export.verification.settings import VerificationSettings
from tests.builders import elmo as builder
from tests.fixtures.workers import no_workers

pytestmark = pytest.mark.usefixtures("in_process")

AWKWARD = "Größe 日本語\u00a0🙂 a \t </S> " + "long" * 3 + "aéé exactly14chars a"
SENTENCES = ["The cat sat on the mat .", "", AWKWARD, "  ", "Yes", "the the the"]


def read(directory, **request):
    return sources.read(SourceRequest(str(directory), **request))


def run(export, sentences):
    return export.run("serving_default", {"inputs": sentences})


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return builder.tiny_elmo(tmp_path_factory.mktemp("elmo"))


@pytest.fixture(scope="module")
def exported(source, tmp_path_factory):
    with no_workers():
        return t5_export.export(source, tmp_path_factory.mktemp("export")).path


@pytest.fixture(scope="module")
def loaded(exported):
    return t5_export.load(exported)


@pytest.fixture(scope="module")
def authors(shared_data):
    """Three rows of ten sentences, each with the top layer that bilm-tf's authors expect."""
    directory = shared_data / "elmo-tiny"
    rows = []
    for number, sentences in enumerate(json.loads((directory / "lm_embeddings_sentences.json").read_text())):
        with h5py.File(directory / f"lm_embeddings_{number}.hdf5") as expected:
            rows.append(
                [(text, np.concatenate(expected[str(i)][...], -1)) for i, text in enumerate(sentences)]
            )
    return directory, rows


def test_the_export_gives_the_authors_first_batch(authors, tmp_path):
    directory, rows = authors
    export = t5_export.load(t5_export.export(directory, tmp_path).path)
    outputs = run(export, [row[0][0] for row in rows])
    for found, length, row in zip(outputs["lstm_outputs2"], outputs["sequence_len"], rows, strict=True):
        np.testing.assert_allclose(found[:length], row[0][1], atol=1e-5, rtol=0)


def test_the_numpy_pass_gives_all_thirty_when_it_carries_the_state(authors):
    directory, rows = authors
    oracle = NumpyElmo(read(directory))
    assert sum(map(len, rows)) == 30
    for row in rows:
        states = {}
        for text, expected in row:
            np.testing.assert_allclose(oracle.layers(text.split(), states)[-1], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"char_cnn": {"activation": "tanh"}}, id="tanh with skip connections"),
        pytest.param(
            {"lstm": {"use_skip_connections": False}}, id="relu without", marks=pytest.mark.thorough
        ),
        pytest.param(
            {"lstm": {"n_layers": 3, "cell_clip": None}}, id="three layers", marks=pytest.mark.thorough
        ),
        pytest.param(
            {"char_cnn": {"n_highway": 0}, "lstm": {"n_layers": 1, "dim": 20, "projection_dim": 20}},
            id="one layer with no projections",
        ),
    ],
)
def test_a_training_checkpoint_gives_what_tensorflows_cells_do(changes, tmp_path):
    options = builder.tiny_options(**changes)
    expected = builder.training_checkpoint(tmp_path / "run", options, AWKWARD)
    export = t5_export.load(t5_export.export(tmp_path / "run", tmp_path / "export").path)
    found = run(export, [AWKWARD])[f"lstm_outputs{options['lstm']['n_layers']}"][0]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_outputs_have_tf_hubs_names_and_zero_padding(loaded):
    outputs = run(loaded, SENTENCES)
    assert outputs["sequence_len"].tolist() == [7, 0, 8, 0, 1, 3]
    assert {name: values.shape for name, values in outputs.items()} == {
        "word_emb": (6, 8, 8),
        **dict.fromkeys(("lstm_outputs1", "lstm_outputs2", "elmo"), (6, 8, 16)),
        "default": (6, 16),
        "sequence_len": (6,),
    }
    layers = np.tile(outputs["word_emb"], 2) + outputs["lstm_outputs1"] + outputs["lstm_outputs2"]
    np.testing.assert_allclose(outputs["elmo"], layers / 3, atol=1e-6)
    np.testing.assert_allclose(outputs["default"][0], outputs["elmo"][0, :7].mean(0), atol=1e-6)
    np.testing.assert_array_equal(outputs["elmo"].any(-1), np.arange(8) < outputs["sequence_len"][:, None])
    assert not outputs["default"][1].any()


def test_a_sentence_depends_neither_on_its_batch_nor_on_earlier_requests(loaded):
    # Enough words for several chunks.
    batch = [" ".join(["word", str(number)] * (number % 40)) for number in range(200)] + SENTENCES
    together = loaded.embed(batch)
    for row in (0, 1, 39, 101, 200, 202):
        np.testing.assert_allclose(loaded.embed([batch[row]])[0], together[row], atol=1e-6)


def test_empty_and_invalid_text_is_answered_and_endless_text_is_refused(loaded):
    assert run(loaded, [])["elmo"].shape == (0, 0, 16)
    assert run(loaded, [""])["elmo"].shape == (1, 0, 16)
    assert run(loaded, [b"\xff\xfe a\x00b", "a " * 2048])["sequence_len"].tolist() == [2, 2048]
    with pytest.raises(ValueError, match=r"has 3000 words.* at most 2048.*--truncate"):
        run(loaded, ["a", "a " * 3000])
    with pytest.raises(ValueError, match="has 2000001 bytes"):
        run(loaded, [" " * 2_000_000 + "a"])
    with pytest.raises(ValueError, match="has 2049 words"):
        loaded.run("tokens", {"tokens": [["a"] * 2049], "sequence_len": [2049]})


def test_tokens_are_read_up_to_their_length_and_keep_their_columns(loaded):
    tokens = [["Yes", "ignored", "", ""], ["the", "the", "the", ""]]
    outputs = loaded.run("tokens", {"tokens": tokens, "sequence_len": [1, 3]})
    assert outputs["elmo"].shape == (2, 4, 16)
    np.testing.assert_allclose(outputs["elmo"][:, :3], run(loaded, SENTENCES[-2:])["elmo"], atol=1e-6)
    for lengths in ([1, 5], [-1, 1], [1]):
        with pytest.raises(ValueError, match="sequence_len must"):
            loaded.run("tokens", {"tokens": tokens, "sequence_len": lengths})


def test_a_reply_too_large_to_send_is_refused(loaded):
    with pytest.raises(ValueError, match="2 GiB"):
        run(loaded, ["a " * 2048] + [""] * 9000)
    with pytest.raises(ValueError, match="nearly all padding"):
        run(loaded, ["a " * 2048] + [""] * 2000)


@pytest.mark.in_ci
def test_it_loads_in_tensorflow_2_and_as_a_keras_layer(exported, loaded):
    import tensorflow as tf

    hub = pytest.importorskip("tensorflow_hub")
    import tf_keras

    texts, expected = tf.constant(SENTENCES), run(loaded, SENTENCES)
    np.testing.assert_allclose(
        tf.saved_model.load(exported).signatures["default"](texts)["elmo"], expected["elmo"], atol=1e-6
    )
    by_word = hub.KerasLayer(exported, signature="serving_default", output_key="elmo")
    np.testing.assert_allclose(by_word(texts), expected["elmo"], atol=1e-6)
    layer = hub.KerasLayer(exported, input_shape=[], dtype=tf.string)
    np.testing.assert_allclose(layer(texts), expected["default"], atol=1e-6)
    classifier = tf_keras.Sequential([layer, tf_keras.layers.Dense(1)])
    classifier.compile("sgd", "mse")
    losses = classifier.fit(texts, tf.ones(6), epochs=2, verbose=0).history["loss"]
    assert losses[1] < losses[0]


def test_the_exporter_chooses_the_mix_the_outputs_and_their_type(source, loaded, tmp_path):
    exporter = t5_export.ElmoExporter(
        layer_weights=[0, 1, 0.5], scale=2, outputs=["default"], tokens_outputs=["elmo"], dtype="float16"
    )
    result = t5_export.export(source, tmp_path, exporter=exporter, instance_key=True, max_input_length=7)
    export = t5_export.load(result.path)
    assert set(export.signatures["tokens"].outputs) == {"elmo", "key"}
    outputs = export.run("serving_default", {"inputs": [SENTENCES[0] + " cut"], "key": ["k"]})
    assert set(outputs) == {"default", "key"}
    assert (outputs["default"].dtype, outputs["key"].tolist()) == (np.float16, [b"k"])
    full = run(loaded, SENTENCES[:1])
    expected = (2 * full["lstm_outputs1"] + full["lstm_outputs2"]).mean(1)
    np.testing.assert_allclose(outputs["default"], expected, atol=2e-3)


@pytest.mark.parametrize("change", [{"skip_connections": False}, {"cell_clip": None}, {"activation": "tanh"}])
def test_verification_refuses_an_export_of_other_arithmetic(source, exported, change):
    model = read(source)
    other = dataclasses.replace(model, architecture=dataclasses.replace(model.architecture, **change))
    assert not verification.verify(other, exported, "native", VerificationSettings()).passed


def test_weights_that_were_dumped_before_training_went_on_are_not_taken_in_silence(tmp_path):
    builder.training_checkpoint(tmp_path, builder.tiny_options(), "A cat")
    builder.tiny_elmo(tmp_path, seed=1)
    with pytest.raises(t5_export.InputError, match="different weights.\n.*--checkpoint_step=7"):
        read(tmp_path)
    weights = next(tmp_path.glob("*.hdf5"))
    assert read(weights).source.step is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "onnx"}, "no target 'onnx' for elmo"),
        ({"engine": "estimator"}, "no engine"),
        ({"quantize": "int8"}, "quantize"),
        ({"beam_size": 4}, "Leave out beam_size"),
        ({"checkpoint_step": 3}, "no checkpoint"),
        ({"exporter": t5_export.ElmoExporter(layer_weights=[1, 1])}, "one number for each"),
        ({"exporter": t5_export.ElmoExporter(outputs=["pooled"])}, "List some of word_emb"),
    ],
)
def test_settings_that_do_not_suit_an_elmo_are_refused(source, tmp_path, options, message):
    with pytest.raises(t5_export.InputError, match=message):
        t5_export.export(source, tmp_path, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lstm": {"dim": 16}}, r"misshapen: RNN_0.*/W_0 is \[16, 48\], not \[16, 64\]"),
        ({"lstm": {"n_layers": 1}}, "left over: RNN_0/RNN/MultiRNNCell/Cell1"),
        ({"char_cnn": {"n_highway": 3}}, "missing: CNN_high_2/W_carry"),
        ({"char_cnn": {"activation": "gelu"}}, "relu or tanh"),
        ({"char_cnn": {"filters": [[1, 4], [20, 6]]}}, "none wider"),
        ({"lstm": {"use_skip_connections": "false"}}, "without quotes"),
        ({"lstm": {"dim": None}}, "lacks dim"),
    ],
)
def test_options_that_disagree_with_the_weights_are_refused(source, tmp_path, changes, message):
    shutil.copy(source / "weights.hdf5", tmp_path)
    (tmp_path / "options.json").write_text(json.dumps(builder.tiny_options(**changes)))
    with pytest.raises(t5_export.InputError, match=message):
        read(tmp_path)


def test_weights_are_found_under_any_name_and_never_guessed(source, tmp_path):
    shutil.copy(source / "options.json", tmp_path / "elmo_2x12_options.json")
    first = shutil.copy(source / "weights.hdf5", tmp_path / "my weights")
    assert read(tmp_path).source.files[1] == str(first)
    second = shutil.copy(first, tmp_path / "second.h5")
    with pytest.raises(t5_export.InputError, match="Name one with --weights"):
        read(tmp_path)
    assert read(second).source.files[1] == read(tmp_path, weights=str(second)).source.files[1] == str(second)
    second.write_bytes(second.read_bytes()[:5000])
    with pytest.raises(t5_export.InputError, match="second.h5 is truncated"):
        read(second)


@pytest.mark.parametrize("spare", [((1, 0), (0, 0)), ((0, 1), (0, 0))], ids=["padding first", "unused last"])
def test_a_table_of_262_characters_loses_the_right_row(source, tmp_path, spare):
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    with h5py.File(tmp_path / "weights.hdf5", "r+") as content:
        table = content.pop("char_embed")[...]
        content["char_embed"] = np.pad(table, spare, constant_values=spare[0][1])
    np.testing.assert_array_equal(read(tmp_path).tensors["char_embed"].read(), table)


def command(*arguments, stdin=""):
    done = subprocess.run(
        [sys.executable, "-m", "t5_export.main", *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_predict_writes_arrays_without_padding(exported, loaded, tmp_path):
    command("predict", exported, f"--output_file={tmp_path}/out.npz", stdin="Yes\nthe the the\n")
    arrays = np.load(tmp_path / "out.npz")
    np.testing.assert_allclose(arrays["elmo/0"], run(loaded, ["Yes"])["elmo"][0], atol=1e-6)
    assert arrays["word_emb/1"].shape == (3, 8)


@pytest.mark.thorough
def test_the_commands_work_on_it(source, loaded, tmp_path):
    flags = ("--gin_file=export.gin", "--gin_file=elmo_pooled.gin", "--gin_param=ElmoExporter.scale=2")
    path = command(*flags, f"--model_dir={source}", f"--export_dir={tmp_path}").splitlines()[-1]
    row = json.loads(command("predict", path, stdin="Yes\n"))
    assert list(row) == ["default"]
    np.testing.assert_allclose(row["default"], 2 * loaded.embed(["Yes"])[0], atol=1e-6)
    assert "Checked only against a NumPy" in command("verify", path, f"--model_dir={source}")
    assert "tokens" in command("inspect", path, "--platform=ml_engine")
    assert "cell_size" in command("inspect", source)
