"""setup.py, the locks and the requirements inside an export agree."""

import runpy
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from t5_export.exporters.onnx import packaging

ROOT = Path(__file__).parents[1]
SETUP = runpy.run_path(str(ROOT / "setup.py"))
EXTRAS = SETUP["SETTINGS"]["extras_require"]


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_a_lock_pins_what_make_installs_and_nothing_but_versions(python):
    lines = (ROOT / "locks" / f"{python}.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    assert not any("/" in line for line in lines)
    wanted = [*SETUP["SETTINGS"]["install_requires"], *EXTRAS["test"], *EXTRAS["torch"], "uv"]
    for requirement in map(Requirement, wanted):
        applies = not requirement.marker or requirement.marker.evaluate({"python_version": python})
        if applies and (name := canonicalize_name(requirement.name)) != "torch":
            assert name in pins and pins[name] in requirement.specifier, f"{requirement}: run `make lock`"


def test_an_export_asks_for_the_bounds_that_the_package_does():
    ours = [*SETUP["EVERYWHERE"], *(pin.partition(";")[0] for pins in EXTRAS.values() for pin in pins)]
    assert set(packaging.requirements(on_gpu=True)) <= set(ours)


def test_the_cuda_extra_keeps_out_the_tensorflows_that_crash_triton_and_brings_none_to_the_light_install(
    monkeypatch,
):
    (tensorflow,) = (x for x in map(Requirement, EXTRAS["cuda"]) if x.name == "tensorflow")
    assert list(tensorflow.specifier.filter(["2.20.0", "2.21.0", "2.22.0"])) == ["2.22.0"]
    light = {}
    monkeypatch.setattr("setuptools.setup", light.update)
    monkeypatch.chdir(ROOT / "light")
    runpy.run_path("setup.py")
    assert [Requirement(x).name for x in light["extras_require"]["cuda"]] == ["torch", "triton"]


def test_the_gpu_image_pins_a_torch_for_cuda_12_that_the_package_allows(tmp_path):
    packaging.add_runtime(str(tmp_path))
    assert "-r requirements-cuda.txt 'torch==2.10.*'" in (tmp_path / "Dockerfile.cuda").read_text()
    assert "2.10.0" in Requirement(EXTRAS["cuda"][0]).specifier
