"""Files that transformers 5 saved, and transformers 5 as the oracle."""

import json
import os
import subprocess
import sys
import tarfile

import numpy as np
import pytest

import t5_export
from tests.builders import translators, version_5, windowed
from tests.builders.huggingface import PROMPTS
from tests.builders.huggingface_forms import FORMS, edit_json
from tests.columns import to_rows, without_padding

EXPORT_EACH = """
import sys, t5_export
from t5_export.system import isolation
isolation.run = lambda function, *arguments: function(*arguments)
for path in sys.argv[1:]:
    try:
        report = t5_export.export(path, path + " export", target="onnx").report
        print(path, "is verified by", report.oracle, report.caveat)
    except t5_export.ExportError as error:
        print(path, "fails:", *str(error).splitlines())
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved by 5")
    with tarfile.open(version_5.ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.mark.parametrize("target", ["onnx", pytest.param("saved_model", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", version_5.NAMES)
def test_an_export_gives_the_answers_of_the_version_that_saved_it(saved, name, target, tmp_path, in_process):
    result = t5_export.export(saved / name, tmp_path, target=target)
    assert result.report.oracle.startswith("transformers 4"), result.report.caveat
    assert not [note for note in result.notes if "does not read" in note]
    export, answers = t5_export.load(result.path), json.loads((saved / name / "answers.json").read_text())
    rows = map(without_padding, to_rows(export.run("score", {"inputs": PROMPTS, "targets": PROMPTS[::-1]})))
    for row, answer in zip(rows, answers, strict=True):
        assert row["input_ids"] == answer["input_ids"]
        np.testing.assert_allclose(row["token_log_probs"], answer["token_log_probs"], atol=1e-4, rtol=0)
    assert export.predict(PROMPTS) == [answer["text"] for answer in answers]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """A directory with transformers 5 and what it needs: TRANSFORMERS_5_DIRECTORY, or else a new one."""
    if directory := os.environ.get("TRANSFORMERS_5_DIRECTORY"):
        return directory
    directory = str(tmp_path_factory.mktemp("transformers 5"))
    wanted = ["transformers==5.27.1", f"numpy=={np.__version__}"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--target", directory, *wanted], check=True
    )
    return directory


@pytest.mark.thorough
def test_version_5_verifies_its_own_files_and_those_of_version_4(saved, library, tmp_path):
    version_5.save_with_version_4(tmp_path)
    edit_json(tmp_path / "t5" / "config.json", num_beams=3, max_length=9, no_repeat_ngram_size=2)
    (tmp_path / "pegasus" / "generation_config.json").unlink()
    paths = [directory / name for directory in (saved, tmp_path) for name in version_5.NAMES]
    forms = ("byt5", "encoder_only", "dora_that_names_its_base", "tied_with_a_stale_head")
    paths += [FORMS[name](tmp_path / name).source for name in forms]
    paths += [build(tmp_path / name) for name, build in windowed.WINDOWED.items()]
    paths.append(windowed.saved_by_5("t5gemma", tmp_path / "t5gemma by 5"))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([library, *filter(None, [os.environ.get("PYTHONPATH")])])
    }
    done = subprocess.run(
        [sys.executable, "-c", EXPORT_EACH, *paths], env=environment, capture_output=True, text=True
    )
    lines = done.stdout.splitlines()
    assert len(lines) == len(paths), done.stderr[-3000:]
    assert not "\n".join(line for line in lines if "is verified by transformers 5" not in line)


SAVE_AGAIN = """
import sys, transformers
for path in sys.argv[1:]:
    for loader in (transformers.AutoModelForSeq2SeqLM, transformers.AutoTokenizer):
        loader.from_pretrained(path).save_pretrained(path + " by 5")
"""


@pytest.mark.thorough
def test_translators_pass_from_either_version_to_the_other(library, tmp_path, in_process):
    by_4 = [str(build(tmp_path / name)) for name, build in translators.TRANSLATORS.items()]
    by_5 = [f"{path} by 5" for path in by_4]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([library, *filter(None, [os.environ.get("PYTHONPATH")])])
    }
    subprocess.run([sys.executable, "-c", SAVE_AGAIN, *by_4], env=environment, check=True)
    done = subprocess.run(
        [sys.executable, "-c", EXPORT_EACH, *by_4, *by_5], env=environment, capture_output=True, text=True
    )
    assert done.stdout.count("is verified by transformers 5") == 2 * len(by_4), (
        done.stdout + done.stderr[-3000:]
    )
    for path in by_5:
        report = t5_export.export(path, f"{path} again", target="onnx", max_decode_length=12).report
        assert report.oracle.startswith("transformers 4"), report.caveat
