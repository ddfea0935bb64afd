import json
import os
import pathlib
import shutil

import numpy as np
import pytest
import tensorflow as tf

import t5_export
from t5_export.artifacts import manifest, publishing
from t5_export.deployment import repair
from t5_export.errors import CheckFailed, InputError
from t5_export.system import files
from tests.builders import mesh, saved_models

pytestmark = pytest.mark.usefixtures("in_process")


def contents(directory):
    return {name: pathlib.Path(directory, name).read_bytes() for name in files.walk(directory)}


def test_tpu_estimators_export_fails_then_passes_with_equal_answers(command, two_metagraphs, tmp_path):
    before = contents(two_metagraphs)
    assert command("inspect", two_metagraphs, platform="ml_engine")[0] == 1

    status, output = command("repair", two_metagraphs, export_dir=str(tmp_path))

    assert (status, output) == (0, f"{tmp_path}/1\n")
    assert command("inspect", tmp_path, platform="ml_engine")[0] == 0
    x = np.random.default_rng(0).random((5, 4), dtype=np.float32)
    original, repaired = (
        tf.saved_model.load(path, ["serve"]).signatures["serving_default"](x=tf.constant(x))["logits"]
        for path in (two_metagraphs, output.strip())
    )
    np.testing.assert_array_equal(original, repaired)
    assert contents(two_metagraphs) == before


def test_a_tpu_graph_alone_must_be_exported_again(command, two_metagraphs, tmp_path):
    model = shutil.copytree(two_metagraphs, str(tmp_path / "tpu"))
    saved_models.edit_graph(model, lambda proto: proto.meta_graphs.pop(0))
    assert "Export again from the checkpoint" in command("inspect", model)[1]
    with pytest.raises(CheckFailed, match="(?s)only a TPU graph.*exported again from the checkpoint"):
        repair.repair(model, str(tmp_path / "out"))
    assert os.listdir(tmp_path / "out") == []


@pytest.mark.parametrize("device", ["/device:GPU:1", "/job:worker/task:2/device:CPU:0"])
def test_pins_go_while_variables_and_assets_stay(sound_model, tmp_path, device):
    pinned = shutil.copytree(sound_model, str(tmp_path / "pinned"))
    for op in ("ResourceGather", "LookupTableFindV2", "VarHandleOp"):
        saved_models.edit_ops(pinned, op, device=device)
    files.copy(f"{pinned}/assets/words.txt", f"{pinned}/assets.extra/notes")
    with pytest.raises(InputError, match="does not load"):
        t5_export.load(pinned)

    result = repair.repair(pinned, str(tmp_path / "out"))

    shutil.rmtree(pinned)
    answer = t5_export.load(result.path).run("serving_default", {"words": ["two", "many"]})
    assert answer["values"].tolist() == [2.5, -1]
    assert device in result.changes[0]
    assert os.path.exists(f"{result.path}/assets.extra/notes")
    assert manifest.damaged_files(result.path, manifest.read(result.path)) == []


def test_a_gpu_tag_is_dropped(sound_model, tmp_path):
    tagged = shutil.copytree(sound_model, str(tmp_path / "gpu"))
    saved_models.edit_graph(tagged, lambda proto: proto.meta_graphs[0].meta_info_def.tags.append("gpu"))
    assert repair.repair(tagged, str(tmp_path / "out")).changes == (
        "Changed the tags from [gpu, serve] to [serve].",
    )


def test_a_repair_that_changes_an_answer_is_not_published(sound_model, tmp_path, monkeypatch):
    rewrite = repair._rewrite

    def damage(model, kept, staged):
        changes = rewrite(model, kept, staged)
        pathlib.Path(staged, "assets/words.txt").write_text("zero\nuno\ntwo\n")
        return changes

    monkeypatch.setattr(repair, "_rewrite", damage)
    with pytest.raises(CheckFailed, match=r"values was \[1.5\], and is now \[-1.0\]"):
        repair.repair(sound_model, str(tmp_path), repair.Probes(texts=("one",)))
    assert publishing.versions(str(tmp_path)) == []


def test_a_model_that_samples_can_be_compared(tmp_path):
    model = saved_models.word_scorer(tmp_path / "m", through=lambda v: v + tf.random.uniform(tf.shape(v)))
    repaired = t5_export.load(repair.repair(model, str(tmp_path / "out")).path)
    again = t5_export.load(str(tmp_path / "out"))
    request = {"words": ["one"] * 4}
    # The seeds of the comparison must not end up in the artifact.
    assert (
        repaired.run("serving_default", request)["values"] != again.run("serving_default", request)["values"]
    ).any()


def test_a_model_that_refuses_made_up_inputs_needs_a_request(command, tmp_path):
    def known_words_only(values):
        tf.debugging.assert_positive(values)
        return tf.identity(values)

    model = saved_models.word_scorer(tmp_path / "m", through=known_words_only)
    with pytest.raises(CheckFailed, match="--verify_request"):
        command("repair", model, export_dir=str(tmp_path / "out"))
    request = tmp_path / "request.json"
    request.write_text(json.dumps({"instances": [1]}))
    with pytest.raises(InputError, match="request.json: input words takes text"):
        command("repair", model, export_dir=str(tmp_path / "out"), verify_request=[str(request)])
    request.write_text(json.dumps({"instances": ["one", "two"]}))
    assert command("repair", model, export_dir=str(tmp_path / "out"), verify_request=[str(request)])[0] == 0


def test_what_cannot_be_mended_is_listed(tmp_path):
    model = saved_models.word_scorer(tmp_path / "m", 8, lambda v: tf.py_function(abs, [v], tf.float32))
    with pytest.raises(CheckFailed, match="(?s)cannot be repaired.*outer dimension.*EagerPyFunc"):
        repair.repair(model, str(tmp_path / "out"))


def test_the_original_is_never_the_destination(sound_model, tmp_path):
    (tmp_path / "link").symlink_to(sound_model)
    for export_dir in (sound_model, f"{sound_model}/assets/new", str(tmp_path / "link")):
        with pytest.raises(InputError, match="inside the original"):
            repair.repair(sound_model, export_dir)


def test_remote_in_and_remote_out(command, two_metagraphs, tmp_path):
    for name in files.walk(two_metagraphs):
        files.copy(f"{two_metagraphs}/{name}", f"file://{tmp_path}/repair/in/{name}")
    repair.repair(f"file://{tmp_path}/repair/in", f"file://{tmp_path}/repair/out")
    assert command("inspect", f"file://{tmp_path}/repair/out", platform="ml_engine")[0] == 0


@pytest.fixture(scope="module")
def upstream_exports(tmp_path_factory):
    """The real `MtfModel.export` with a batch size of 1: greedy, and sampling as it does by default."""
    options = [{"temperature": 0.0}, {"temperature": 1.0}]
    return [
        str(path) for path in mesh.upstream_exports(mesh.model_dir(), tmp_path_factory.mktemp("t5"), options)
    ]


def test_an_upstream_export_of_batch_size_1_answers_50_rows(command, upstream_exports, tmp_path):
    greedy = upstream_exports[0]
    texts = [f"{mesh.PROMPTS[i % len(mesh.PROMPTS)]} {i}" for i in range(50)]
    original = t5_export.load(greedy)
    [name] = original.signatures["serving_default"].inputs
    with pytest.raises(ValueError, match="more than one element"):
        original.run("serving_default", {name: texts})  # `predict` would halve the batch until it fits.
    status, table = command("inspect", greedy)
    assert (status, "FAIL  outer dimension" in table) == (1, True)

    result = repair.repair(greedy, str(tmp_path))

    expected = [original.predict([text])[0] for text in texts]
    assert len(set(expected)) > 5
    answers = t5_export.load(result.path).run("serving_default", {name: texts})["outputs"]
    assert [text.decode() for text in answers.ravel()] == expected
    assert command("inspect", result.path, platform="ml_engine")[0] == 0


def test_an_upstream_export_that_samples_is_compared_too(upstream_exports, tmp_path):
    report = repair.repair(upstream_exports[1], str(tmp_path)).report
    assert [(check.name, check.passed) for check in report.checks] == [
        ("serving_default", True),
        ("batch", True),
    ]
