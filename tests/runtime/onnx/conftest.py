import json
import shutil
import time
from pathlib import Path

import pytest

import t5_export
from t5_export.runtime.onnx.service import OnnxService
from t5_export.runtime.service import Activity
from tests.fixtures.workers import no_workers


def without_step_graph(version, directory):
    """As the first release wrote it, with only the documented graphs."""
    copy = Path(shutil.copytree(version, directory / "1"))
    (copy / "step.onnx").unlink()
    config = json.loads((copy / "runtime.json").read_text())
    (copy / "runtime.json").write_text(json.dumps(config | {"has_step_graph": False}))
    return str(copy)


def wait_until_idle(service):
    give_up = time.monotonic() + 60
    while service.activity() != Activity(0, 0, 0):
        assert time.monotonic() < give_up
        time.sleep(0.002)


@pytest.fixture(scope="module")
def tiny_export(checkpoint, tmp_path_factory):
    with no_workers():
        return t5_export.export(
            checkpoint, tmp_path_factory.mktemp("onnx"), target="onnx", max_decode_length=16
        ).path


@pytest.fixture(scope="module", params=["step.onnx", "decoder.onnx"])
def version(request, tiny_export, tmp_path_factory):
    if request.param == "step.onnx":
        return tiny_export
    return without_step_graph(tiny_export, tmp_path_factory.mktemp("released"))


@pytest.fixture
def service(version):
    opened = OnnxService(version, threads=1)
    yield opened
    opened.close()
