import dataclasses
import json
import os
import re
import shutil

import pytest
import tensorflow as tf
import tensorflow_text

from t5_export.deployment import repair
from t5_export.errors import CheckFailed, InputError
from t5_export.system import files
from t5_export.tf_files import platform_rules, saved_model_files
from tests.builders import saved_models


@pytest.fixture
def copy(sound_model, tmp_path):
    return shutil.copytree(sound_model, str(tmp_path / "1"))


@pytest.fixture
def rules(command):
    """The rules that do not pass, by name."""

    def inspect(path, platform="tf_serving"):
        status, output = command("inspect", path, platform=platform, json=True)
        found = {rule["rule"]: rule for rule in json.loads(output)["rules"] if rule["status"] != "pass"}
        assert all(rule["fix"] for rule in found.values())
        assert status == any(rule["status"] == "fail" for rule in found.values())
        return {name: f"{rule['status']}: {rule['detail']}" for name, rule in found.items()}

    return inspect


def test_a_sound_model_is_described_and_passes(command, sound_model):
    status, table = command("inspect", os.path.dirname(sound_model))
    assert status == 0
    assert "input  words   string [None]" in table
    assert "output values  float32 [None]" in table
    assert "Passes the rules of Vertex AI" in table
    assert command("inspect", f"{sound_model}/saved_model.pb") == (0, table)


def test_a_missing_key_warns_only_where_batch_jobs_need_one(rules, sound_model):
    assert rules(sound_model, "tf_serving") == rules(sound_model, "vertex") == {}
    assert rules(sound_model, "ml_engine")["instance key"].startswith("warn")
    assert platform_rules.check_export(saved_model_files.describe(sound_model)) == []


def test_two_serve_graphs_fail_in_the_cloud_but_load_in_tf_serving(command, rules, two_metagraphs):
    for platform in ("ml_engine", "vertex"):
        assert "exactly one metagraph with tag: serve" in rules(two_metagraphs, platform)["tags"]
    assert rules(two_metagraphs, "tf_serving") == {}
    assert "TPUPartitionedCall" in command("inspect", two_metagraphs)[1]
    with pytest.raises(CheckFailed, match="repair"):
        platform_rules.check_export(saved_model_files.describe(two_metagraphs))


def test_a_fixed_outer_dimension_fails_in_the_cloud_and_only_rules_out_batching_elsewhere(rules, tmp_path):
    fixed = saved_models.word_scorer(tmp_path / "fixed", batch=8)
    assert rules(fixed)["outer dimension"].startswith("warn")
    assert rules(fixed, "vertex")["outer dimension"].startswith("fail: serving_default/words is string [8]")
    scalar = saved_models.word_scorer(tmp_path / "scalar", through=tf.reduce_sum)
    assert rules(scalar) == {"outer dimension": "warn: serving_default/values is float32 []"}
    assert rules(scalar, "vertex") == {"outer dimension": "fail: serving_default/values is float32 []"}
    with pytest.raises(CheckFailed, match="outer dimension"):
        platform_rules.check_export(saved_model_files.describe(scalar))


def test_float16_cannot_travel_as_json_but_is_no_reason_to_refuse_an_export_or_a_repair(
    rules, tmp_path, in_process
):
    half = saved_models.word_scorer(tmp_path / "half", through=lambda values: tf.cast(values, tf.float16))
    detail = "REST cannot carry these: serving_default/values is float16 [None]"
    assert rules(half) == {"REST types": f"warn: {detail}"}
    assert rules(half, "vertex") == {"REST types": f"fail: {detail}"}
    [warning] = platform_rules.check_export(saved_model_files.describe(half))
    assert warning.startswith(detail)
    saved_models.edit_ops(half, "ResourceGather", device="/device:GPU:0")
    assert list(rules(repair.repair(half, str(tmp_path / "repaired")).path)) == ["REST types"]


def test_only_the_text_ops_that_the_stock_server_links_pass(rules, tmp_path):
    def linked(values):
        words = tensorflow_text.normalize_utf8(tf.as_string(values))
        return tensorflow_text.regex_split(tensorflow_text.case_fold_utf8(words), "5").row_lengths()

    def newer(values):
        bits = tensorflow_text.utf8_binarize(tf.as_string(values))
        trimmer, rows = tensorflow_text.RoundRobinTrimmer(2), [tf.RaggedTensor.from_tensor(bits)]
        return trimmer.trim(rows)[0].row_lengths() + trimmer.generate_mask(rows)[0].row_lengths()

    assert rules(saved_models.word_scorer(tmp_path / "linked", through=linked)) == {}
    lacking = "TFText>RoundRobinGenerateMasks, TFText>RoundRobinTrim, TFText>Utf8Binarize"
    assert rules(saved_models.word_scorer(tmp_path / "newer", through=newer)) == {
        "text ops": f"fail: TensorFlow Serving 2.15 to 2.19 lacks {lacking}"
    }


def test_python_ops_fail_and_are_not_run(rules, tmp_path):
    calls = []
    model = saved_models.word_scorer(
        tmp_path / "python", through=lambda values: tf.py_function(calls.append, [values], tf.float32)
    )
    assert rules(model) == {"ops": "fail: ops that call Python, which a server lacks: EagerPyFunc"}
    assert not calls


def test_xla_warns(rules, tmp_path):
    model = saved_models.word_scorer(tmp_path / "xla", through=tf.function(tf.exp, jit_compile=True))
    assert rules(model) == {"ops": "warn: The graph needs XLA"}


def test_a_custom_op_inside_a_function_fails_and_its_name_stays_text(command, rules, copy):
    saved_models.edit_ops(copy, "ResourceGather", op="Mine\x1b[2J")
    assert "neither TensorFlow nor TF Text: Mine" in rules(copy)["ops"]
    assert "\x1b" not in command("inspect", copy)[1]


@pytest.mark.parametrize(
    ("device", "fails"),
    [
        ("/device:GPU:0", True),
        ("/job:worker/task:3", True),
        ("/job:tpu_worker/device:CPU:0", True),
        ("/device:CPU:1", True),
        ("/cpu:0", False),
        ("/job:localhost/replica:0/task:0/device:CPU:0", False),
    ],
)
def test_only_devices_that_a_server_may_lack_are_pins(rules, copy, device, fails):
    saved_models.edit_ops(copy, "ResourceGather", device=device)
    assert list(rules(copy)) == ["devices"] * fails


@pytest.mark.parametrize(
    "name", ["variables/variables.index", "variables/variables.data-00000-of-00001", "assets/words.txt"]
)
def test_a_missing_file_is_named(rules, copy, name):
    os.remove(os.path.join(copy, name))
    assert rules(copy) == {"files": f"fail: missing: {name}"}


def test_size_only_warns(sound_model):
    large = dataclasses.replace(saved_model_files.describe(sound_model), size_bytes=501 * 10**6)
    warnings = {found.rule: found.detail for found in platform_rules.require(large, "ml_engine", "it")}
    assert "500.0 MB" in warnings["size"]


@pytest.mark.parametrize("content", [b"", b"not a model"])
def test_a_damaged_graph_is_an_input_error(command, copy, content):
    with open(f"{copy}/saved_model.pb", "wb") as stream:
        stream.write(content)
    with pytest.raises(InputError, match="saved_model.pb"):
        command("inspect", copy)


def test_the_text_format_is_read(rules, copy):
    with open(f"{copy}/saved_model.pbtxt", "w") as stream:
        stream.write(str(saved_model_files.read_proto(copy)))
    os.remove(f"{copy}/saved_model.pb")
    assert rules(copy) == {}


def test_a_remote_path_is_read(rules, sound_model, tmp_path):
    for name in files.walk(sound_model):
        files.copy(f"{sound_model}/{name}", f"file://{tmp_path}/inspect/7/{name}")
    assert rules(f"file://{tmp_path}/inspect") == {}


def test_a_checkpoint_is_described_and_is_no_saved_model(command, tiny_checkpoint):
    status, output = command("inspect", tiny_checkpoint, json=True)
    facts = json.loads(output)
    config = json.loads((tiny_checkpoint / "config.json").read_text())
    assert (status, facts["kind"]) == (0, "huggingface checkpoint")
    assert facts["architecture"]["encoder"]["d_ff"] == config["d_ff"]
    assert facts["size_bytes"] > 4 * facts["parameters"] > 0
    status, table = command("inspect", tiny_checkpoint, platform="vertex")
    assert (status, "--target=saved_model" in table) == (1, True)
    assert table.count("kv_heads") == 2, "once for each stack, and not for each layer"


def test_a_path_with_nothing_to_inspect_is_explained(command, tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(InputError, match=re.escape(str(path))):
            command("inspect", path)
