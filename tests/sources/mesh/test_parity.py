"""The native graph and the ONNX graphs of a Mesh-TF checkpoint, held to the real Mesh-TF."""

import dataclasses
import functools
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import t5_export
from t5_export.exporters.saved_model.exporter import NativeWriter
from t5_export.pipeline import exporting
from t5_export.runtime.api.options import Options
from t5_export.runtime.text.tokenizer import Tokenizer
from t5_export.verification.oracles import mesh_oracle
from t5_export.verification.oracles.question import OraclePrompt, Question
from tests.builders import mesh
from tests.columns import to_rows, without_padding
from tests.fixtures.mesh import append, read

pytestmark = pytest.mark.usefixtures("in_process")

PROMPTS = (*mesh.PROMPTS, "", "  odd\t white\u00a0space 東京 🙂 </s>", "the dog " * 100)
TARGETS = tuple(prompt[:20] for prompt in PROMPTS[::-1])
ASKED = tuple(map(OraclePrompt, PROMPTS, TARGETS))
BEAMS = Options(beam_size=4, length_penalty=0.6, max_decode_length=mesh.TARGET_LENGTH)


@pytest.fixture(scope="module", autouse=True)
def one_answer_for_all_targets():
    """Mesh-TF takes seconds to build its graph, and each target's verification asks it the same."""
    known, answer = {}, mesh_oracle.answer

    def remembered(model, question):
        key = (model.mesh.checkpoint, model.mesh.gin_config, model.policy, question)
        if key not in known:
            known[key] = answer(model, question)
        return known[key]

    with mock.patch.object(mesh_oracle, "answer", remembered):
        yield


@functools.cache
def mesh_answers(name):
    question = Question(ASKED, mesh.TARGET_LENGTH, BEAMS)
    return mesh_oracle.answer(read(mesh.model_dir(name)), question).rows


@pytest.mark.parametrize("target", ["saved_model", "onnx"])
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "legacy_names" else pytest.mark.in_ci) for name in mesh.PLAIN],
)
def test_ids_log_probabilities_greedy_and_beam_text_are_mesh_tfs(name, target, tmp_path):
    result = t5_export.export(mesh.model_dir(name), tmp_path, target=target)
    assert result.engine != "estimator" and result.report.oracle.startswith("Mesh-TF")
    model, expected = t5_export.load(result.path), mesh_answers(name)
    rows = to_rows(model.run("score", {"inputs": PROMPTS, "targets": TARGETS}))
    for row, answer in zip(map(without_padding, rows), expected, strict=True):
        assert (row["input_ids"], row["target_ids"]) == (answer.input_ids, answer.target_ids)
        np.testing.assert_allclose(row["token_log_probs"], answer.target_log_probs, atol=1e-4)
    assert model.predict(PROMPTS) == [answer.greedy_text for answer in expected]
    assert model.predict(PROMPTS, beam_size=4) == [answer.searched_text for answer in expected]


@pytest.mark.in_ci
def test_a_native_graph_that_fails_verification_gives_way_to_the_estimator(monkeypatch, tmp_path):
    write = exporting._write

    def write_native_wrongly(writer, staged):
        if isinstance(writer, NativeWriter):
            unscaled = dataclasses.replace(writer.model.architecture, logit_scale=1.0)
            writer = dataclasses.replace(
                writer, model=dataclasses.replace(writer.model, architecture=unscaled)
            )
        return write(writer, staged)

    monkeypatch.setattr(exporting, "_write", write_native_wrongly)
    result = t5_export.export(mesh.model_dir("legacy_names"), tmp_path)
    assert (result.engine, list(result.signatures)) == ("estimator", ["serving_default"])
    assert any("native graph was set aside: log-probabilities" in note for note in result.notes)
    expected = [answer.greedy_text for answer in mesh_answers("legacy_names")]
    assert t5_export.load(result.path).predict(PROMPTS) == expected


@pytest.mark.thorough
def test_the_oracle_decodes_as_t5s_own_predict_does():
    directory, count = mesh.model_dir("t5.1.1"), len(mesh.PROMPTS)
    jobs = [(directory, mesh.PROMPTS, {"beam_size": size}) for size in (1, 4)]
    greedy, searched = mesh.upstream_predictions(jobs)
    assert greedy != searched
    assert [answer.greedy_text for answer in mesh_answers("t5.1.1")[:count]] == greedy
    assert [answer.searched_text for answer in mesh_answers("t5.1.1")[:count]] == searched


@pytest.mark.thorough
@pytest.mark.real_weights
@pytest.mark.parametrize("folder", ["mesh-config-2019", "mesh-tiny-missing-shard"])
@pytest.mark.parametrize("engine", ["native", "estimator"])
def test_published_configs_export_unchanged(shared_data, folder, engine, tmp_path):
    config, directory = shared_data / folder / "operative_config.gin", tmp_path / "model"
    mesh.build_from_config(directory, config)
    shutil.copyfile(config, directory / config.name)
    # The first config is T5-Base's, so short texts save minutes.
    result = t5_export.export(
        directory, tmp_path / "export", engine=engine, max_input_length=24, max_decode_length=4
    )
    assert result.engine == engine and result.report.oracle.startswith("Mesh-TF")
    assert any("hub's copy, in google-t5/t5-small" in note for note in result.notes)
    assert len(t5_export.load(result.path).predict(["one", "two"])) == 2


def test_the_config_of_2019_describes_the_same_model_as_todays(shared_data, copied):
    directory = copied("legacy_names")
    shutil.copyfile(
        shared_data / "mesh-config-2019" / "operative_config.gin", directory / "operative_config.gin"
    )
    append(directory, "d_model = 32\nd_ff = 48\nd_kv = 12\nnum_heads = 2\nnum_layers = 2")
    question = Question(ASKED, 0, dataclasses.replace(BEAMS, beam_size=1))
    model = read(directory, gin=f"run.sequence_length = {mesh.INPUT_LENGTH}")
    assert model.architecture == read(mesh.model_dir("legacy_names")).architecture
    texts = [answer.searched_text for answer in mesh_oracle.answer(model, question).rows]
    assert texts == [answer.greedy_text for answer in mesh_answers("legacy_names")]


@pytest.fixture(scope="module")
def t5_small(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mesh-t5-small")
    tool = Path(__file__).parents[3] / "tools" / "make_mesh_checkpoint.py"
    subprocess.run(
        [sys.executable, tool, "--model_dir=google-t5/t5-small", f"--output_dir={directory}"], check=True
    )
    return directory


@pytest.mark.thorough
@pytest.mark.real_weights
def test_the_real_t5_small_answers_batches_of_0_1_and_100_through_the_estimator(t5_small, tmp_path):
    options = {
        "exporter": t5_export.EstimatorExporter(batch_size=8),
        "max_input_length": 24,
        "max_decode_length": 12,
    }
    model = t5_export.load(t5_export.export(t5_small, tmp_path, **options).path)
    for count in (0, 1, 100):
        texts = ["translate English to German: The house is wonderful."] * count
        assert model.predict(texts) == ["Das Haus ist wunderbar."] * count


@pytest.mark.thorough
@pytest.mark.real_weights
def test_four_beams_on_the_real_t5_small_give_mesh_tfs_translations(t5_small, ntrex, tmp_path):
    prompts = [f"translate English to German: {sentence}" for sentence in ntrex["en"][:200]]
    native = t5_export.load(t5_export.export(t5_small, tmp_path, engine="native").path)
    source = read(t5_small)
    tokenizer, same = Tokenizer(source.vocabulary), 0
    lengths = {prompt: len(tokenizer.encode(prompt, 512)[0]) for prompt in prompts}
    prompts.sort(key=lengths.get)
    # Mesh-TF pads to the longest, so like goes with like. Its search ends at 1.5 x the input + 10.
    for part in (tuple(prompts[start : start + 40]) for start in range(0, 200, 40)):
        options = dataclasses.replace(BEAMS, max_decode_length=min(128, int(1.5 * lengths[part[-1]] + 10)))
        answers = mesh_oracle.answer(source, Question(tuple(map(OraclePrompt, part, part)), 0, options)).rows
        found = native.predict(part, beam_size=4)
        same += sum(text == answer.searched_text for text, answer in zip(found, answers, strict=True))
    assert same >= 196
