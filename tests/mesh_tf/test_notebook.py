import copy
import json
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

NOTEBOOK = Path(__file__).parents[2] / "examples" / "fine_tune_and_export.ipynb"

BEFORE_EXPORT = """
class Tripwire:
    def __getattr__(self, name):
        raise AssertionError(f"the TPU cluster was asked for {name}")

def state():
    attributes = {name: id(value) for name, value in vars(model).items()}
    gin_state = gin.config_str(), gin.operative_config_str(), gin.config_is_locked()
    return attributes, gin_state, tf.executing_eagerly(), sorted(os.listdir(model._model_dir))

# As t5's predict() leaves it. An export must not inherit that.
gin.bind_parameter("Bitransformer.decode.temperature", 1.0)
if ON_TPU:
    model._tpu, model._cluster = "a TPU", Tripwire()
    gin.config._set_config_is_locked(True)
before = state()
"""
AFTER_EXPORT = """
assert state() == before
assert result.report.passed and result.report.oracle.startswith("Mesh-TF"), result
assert any("'numbers'" in note for note in result.notes), result.notes
model._tpu = model._cluster = None
"""
AFTER_RUN = """
assert answers == ["4 2", "9 0", "1 7"], answers
"""
AFTERWARDS = """
model.train("numbers", steps=401)
assert tf.train.latest_checkpoint(model._model_dir).endswith("-401")
"""


def kernel_of_this_interpreter(directory):
    (directory / "here").mkdir()
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (directory / "here" / "kernel.json").write_text(
        json.dumps({"argv": command, "display_name": "here", "language": "python"})
    )
    specs = KernelSpecManager(kernel_dirs=[str(directory)])
    return AsyncKernelManager(kernel_name="here", kernel_spec_manager=specs)


@pytest.mark.both_tensorflows
@pytest.mark.in_ci
def test_the_example_runs_twice_in_one_kernel_and_training_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()  # t5's gin files are named models/*.gin.
    example, code = nbformat.read(NOTEBOOK, 4), nbformat.v4.new_code_cell
    cells = [code("import tensorflow")]  # Hosted notebooks have often done so before the first cell.
    for on_tpu in (False, True):
        for cell in copy.deepcopy(example.cells):
            cell.id += f"-{on_tpu}"
            is_export = "export" in cell.metadata.get("tags", ())
            around = code(f"ON_TPU = {on_tpu}\n{BEFORE_EXPORT}"), cell, code(AFTER_EXPORT)
            cells += around if is_export else [cell]
        cells.append(code(AFTER_RUN))
    notebook = nbformat.v4.new_notebook(cells=[*cells, code(AFTERWARDS)])

    client = nbclient.NotebookClient(notebook, km=kernel_of_this_interpreter(tmp_path), timeout=900)
    client.execute(cleanup_kc=True)

    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert printed.count("\n") < 60, printed
    exports = [cell for cell in notebook.cells if "export" in cell.metadata.get("tags", ())]
    assert len(exports) == 2
    for cell in exports:
        assert "Published" in cell.outputs[-1]["data"]["text/html"]
        assert "Verifying" in "".join(output.get("text", "") for output in cell.outputs)
        assert not [output for output in cell.outputs if output.get("name") == "stderr"]
