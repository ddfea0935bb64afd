"""The Hugging Face example. tests/mesh_tf/test_notebook.py runs the Mesh-TF one."""

import re
import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "fine_tune_and_serve.py"


@pytest.mark.in_ci
def test_a_classifier_is_trained_exported_evaluated_and_served(in_process, tmp_path, capfd):
    runpy.run_path(str(EXAMPLE))["main"](tmp_path / "my work")
    printed = capfd.readouterr().out
    assert printed.count("Verified against transformers") == 2
    assert re.search(r"float32/1 +100\.00", printed) and re.search(r"int8/1 +100\.00", printed), printed
    assert "what a clever ending: positive" in printed and "the cast is dull: negative" in printed
