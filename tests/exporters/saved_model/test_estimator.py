"""The estimator engine, held to what the real t5 predicts and exports."""

import functools
import shutil

import numpy as np
import pytest

import t5_export
from t5_export import EstimatorExporter, InputError, SavedModelExporter
from t5_export.tf_files import saved_model_files
from tests.builders import mesh
from tests.builders.mesh import PROMPTS
from tests.fixtures.mesh import append, read, rewrite_checkpoint
from tests.fixtures.workers import no_workers

pytestmark = pytest.mark.usefixtures("in_process")

QUICK = ("talking_heads", "decoder_only")
IN_CI = tuple(name for name in mesh.BEYOND_PLAIN if name not in QUICK)
TARGETS = PROMPTS[2:3] + ["green tree", "", "the house", "<extra_id_0> dog", "never"]


@functools.cache
def predictions(names):
    answers = mesh.upstream_predictions([(mesh.model_dir(name), PROMPTS, {}) for name in names])
    return dict(zip(names, answers, strict=True))


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=pytest.mark.both_tensorflows) for name in QUICK),
        *(pytest.param(name, marks=pytest.mark.in_ci) for name in IN_CI),
        *(pytest.param(name, marks=pytest.mark.thorough) for name in mesh.PLAIN),
    ],
)
def test_every_architecture_gives_mesh_tfs_own_predictions(name, tmp_path):
    expected = predictions(next(names for names in (QUICK, IN_CI, tuple(mesh.PLAIN)) if name in names))[name]
    assert len(set(expected)) > 1
    result = t5_export.export(
        mesh.model_dir(name), tmp_path, engine="estimator" if name in mesh.PLAIN else None
    )
    assert result.engine == "estimator"
    found = t5_export.load(result.path).predict(PROMPTS)
    # Where a text is cut, upstream drops its end token and an export keeps it.
    whole = [row for row, text in enumerate(PROMPTS) if name != "bytes" or len(text) < mesh.INPUT_LENGTH]
    assert [found[row] for row in whole] == [expected[row] for row in whole]


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """With every setting, from a checkpoint that is gone afterwards, and moved."""
    root = tmp_path_factory.mktemp("estimator")
    source = shutil.copytree(mesh.model_dir("t5.1.1"), root / "run [1]")
    with no_workers():
        exporter = EstimatorExporter(batch_size=4, score=True, instance_key=True)
        result = t5_export.export(source, root / "export", exporter=exporter, prefix="summarize: ")
    shutil.rmtree(source)
    return str(shutil.move(result.path, root / "moved"))


@pytest.fixture(scope="module")
def loaded(full):
    return t5_export.load(full)


def test_one_serving_graph_with_any_batch_size_and_each_weight_once(full, loaded):
    import tensorflow as tf

    (graph,) = saved_model_files.read_proto(full).meta_graphs
    assert list(graph.meta_info_def.tags) == ["serve"]
    assert set(loaded.signatures["serving_default"].outputs) == {"inputs", "outputs", "key"}
    for signature in loaded.signatures.values():
        assert {spec.shape for spec in (*signature.inputs.values(), *signature.outputs.values())} == {(None,)}
    stored = sum(
        np.prod(shape) for _, shape in tf.train.list_variables(f"{full}/variables/variables") if shape
    )
    assert stored == read(mesh.model_dir("t5.1.1")).parameter_count


def test_a_rows_answer_does_not_depend_on_the_batch(loaded):
    alone = [loaded.predict([prompt])[0] for prompt in PROMPTS]
    assert len(set(alone)) > 1
    assert loaded.predict([]) == []
    assert loaded.predict(PROMPTS[::-1] * 3) == alone[::-1] * 3


def test_odd_rows_fail_no_others_and_keys_pass_through(loaded):
    texts = ["", b"\xff\xfe", "the dog " * 5000, PROMPTS[0]]
    reply = loaded.run("serving_default", {"inputs": texts, "key": list("abcd")})
    assert reply["key"].tolist() == [b"a", b"b", b"c", b"d"]
    assert reply["inputs"][0].strip() == b"summarize:"
    assert reply["outputs"][3].decode() == loaded.predict(PROMPTS[:1])[0]
    # The cut text must be the same to the model as its detokenized form, which is short enough to end.
    assert loaded.score([texts[2]], ["a"]) == loaded.score([reply["inputs"][2][len("summarize: ") :]], ["a"])


def test_a_target_is_never_cut(loaded):
    with pytest.raises(ValueError, match=r"the target has \d+ tokens.* larger max_decode_length"):
        loaded.score(["a"], ["the dog " * 100])


def test_an_input_is_cut_only_if_somebody_asked(tmp_path):
    model = t5_export.load(t5_export.export(mesh.model_dir("talking_heads"), tmp_path, truncate=False).path)
    with pytest.raises(ValueError, match=rf"the input has \d+ tokens.* at most {mesh.INPUT_LENGTH}"):
        model.predict(["a", "the dog " * 100])


def test_unequal_columns_are_refused(loaded):
    with pytest.raises(ValueError, match="same number of rows"):
        loaded.session.run("score", {"inputs": ["a", "b"], "targets": ["a"], "key": ["1", "2"]})


def test_it_loads_in_tensorflow_2_too(full, loaded):
    import tensorflow as tf

    model = tf.saved_model.load(full)
    reply = model.signatures["serving_default"](inputs=tf.constant(PROMPTS), key=tf.constant(PROMPTS))
    assert [text.decode() for text in reply["outputs"].numpy()] == loaded.predict(PROMPTS)


@pytest.mark.thorough
def test_scores_of_both_engines_match_upstreams_export(loaded, tmp_path):
    source = mesh.model_dir("t5.1.1")
    upstream = t5_export.load(mesh.upstream_export(source, tmp_path / "theirs", 6, eval_with_score=True))
    request = {"inputs": [f"summarize: {prompt}" for prompt in PROMPTS], "targets": TARGETS}
    expected = upstream.run("serving_default", request)["scores"]
    native = t5_export.load(t5_export.export(source, tmp_path / "native", prefix="summarize: ").path)
    np.testing.assert_allclose(loaded.score(PROMPTS, TARGETS), expected, atol=1e-3)
    np.testing.assert_allclose(native.score(PROMPTS, TARGETS), expected, atol=1e-3)


@pytest.mark.thorough
def test_beam_search_gives_each_row_what_mesh_tf_gives_it_alone(tmp_path):
    source = mesh.model_dir("t5.1.1")
    (expected,) = mesh.upstream_predictions([(source, PROMPTS, {"beam_size": 4})])
    result = t5_export.export(source, tmp_path, exporter=EstimatorExporter(batch_size=6), beam_size=4)
    assert t5_export.load(result.path).predict(PROMPTS) == expected


@pytest.mark.thorough
def test_sampling_varies_between_rows_and_servers_within_the_top_k(tmp_path):
    options = {"engine": "estimator", "temperature": 5.0, "top_k": 3, "max_decode_length": 1}
    path = t5_export.export(mesh.model_dir("t5.1.1"), tmp_path, **options).path
    first, second = (t5_export.load(path).predict(PROMPTS[:1] * 100) for _ in range(2))
    assert first != second
    assert len(set(first + second)) == 3


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("t5.1.1", {"engine": "estimator", "repetition_penalty": 1.2}, "repetition_penalty=1.2"),
        ("t5.1.1", {"engine": "estimator", "temperature": 1.0, "top_p": 0.9, "seed": 1}, "top_p=0.9, seed=1"),
        ("t5.1.1", {"engine": "estimator", "beam_size": 2, "beam_scoring": "transformers"}, "beam_scoring"),
        ("t5.1.1", {"exporter": EstimatorExporter(batch_size=0)}, "batch_size must be"),
        ("t5.1.1", {"engine": "estimator", "choices": ["yes", "no"]}, "cannot rank(?s:.*)--engine=native"),
        ("talking_heads", {"choices": ["yes", "no"]}, "cannot rank"),
        ("talking_heads", {"target_prefix": "the", "typical_p": 0.5}, "typical_p=0.5, target_prefix=the"),
        (
            "talking_heads",
            {"exporter": SavedModelExporter(row_errors=True), "truncate": False},
            "row's error",
        ),
        ("t5.1.1", {"regex": "a"}, "only on ONNX"),
        ("decoder_only", {"beam_size": 2}, "beam_size=2"),
        ("talking_heads", {"engine": "native"}, "it has talking heads"),
        ("learned_positions", {"max_input_length": 65}, "positional embedding table"),
    ],
)
def test_what_the_engine_cannot_honour_is_refused(name, options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        t5_export.export(mesh.model_dir(name), tmp_path, **options)
    assert not list(tmp_path.glob("[0-9]*"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors: tensors.pop("decoder/logits/kernel"), "missing: decoder/logits/kernel"),
        (lambda tensors: tensors.update(adapter=tensors["shared/embedding"]), "left over: adapter"),
        (lambda tensors: tensors["shared/embedding"].fill(np.nan), "shared/embedding.* holds NaN"),
    ],
)
def test_tensors_are_checked_beyond_plain_t5_too(copied, damage, cause, tmp_path):
    directory = copied("talking_heads")
    rewrite_checkpoint(directory, damage)
    with pytest.raises(InputError, match=cause):
        t5_export.export(directory, tmp_path / "export")


@pytest.mark.thorough
def test_a_layer_of_the_users_own_needs_its_module(copied, tmp_path, monkeypatch):
    (tmp_path / "their_layers.py").write_text(
        "import gin\nfrom mesh_tensorflow.transformer import transformer_layers\n"
        "@gin.configurable\ndef theirs(width):\n"
        "    return transformer_layers.DenseReluDense(hidden_size=width)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    directory = copied("talking_heads")
    append(
        directory,
        "encoder/make_layer_stack.layers = [@TalkingHeadsSelfAttention, @theirs]\ntheirs.width = 48",
    )
    with pytest.raises(InputError, match="--module_import"):
        t5_export.export(directory, tmp_path / "export")
    result = t5_export.export(directory, tmp_path / "export", module_import="their_layers")
    assert t5_export.load(result.path).predict(PROMPTS) == predictions(QUICK)["talking_heads"]
