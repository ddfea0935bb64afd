"""The installed package never runs the code inside an export."""

import subprocess
import sys
from pathlib import Path

import t5_export
from t5_export.artifacts import manifest

USE = """
import importlib.util, t5_export
from t5_export import main
from t5_export.artifacts.serving import AnyExportLoader
from t5_export.runtime.server.settings import Settings

assert t5_export.load(".", threads=1).predict(["a"], regex="yes") == ["yes"]
assert main.main(["verify", "."]) == 0
AnyExportLoader().load(".", Settings(threads=1)).model.close()
assert not importlib.util.find_spec("t5_runtime"), "the export is on the path"
libraries = [line for line in open("/proc/self/maps") if "library-" in line]
assert libraries and not any("t5_runtime" in line for line in libraries)
"""


def test_only_the_exports_own_server_runs_its_code(tiny_checkpoint, tmp_path, in_process):
    version = Path(t5_export.export(tiny_checkpoint, tmp_path, target="onnx", max_decode_length=8).path)
    ran = tmp_path / "ran"
    for module in version.rglob("*.py"):
        module.write_text(f"open({str(ran)!r}, 'w')")
    manifest.write(str(version), manifest.read(str(version)))
    # With -P, as with the t5-export script, Python imports nothing from the working directory.
    subprocess.run([sys.executable, "-P", "-c", USE], cwd=version, check=True)
    assert not ran.exists()
    subprocess.run([sys.executable, "-m", "t5_runtime.serve", "--help"], cwd=version, check=True)
    assert ran.exists()
