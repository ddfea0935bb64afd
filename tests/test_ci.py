"""The rules of tests/ci.py, tried on a small suite of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = {
    "test_at_import.py": "import pytest\npytest.importorskip('no_such_package')",
    "test_inside.py": """
import pytest
@pytest.fixture
def data(): pytest.skip("no data")
def test_fixture(data): pass
def test_body(): pytest.skip("no program")
@pytest.mark.skipif(True, reason="no program")
def test_mark(): pass
@pytest.mark.may_skip
def test_machine(): pytest.skip("no GPU")
""",
}


def run_suite(directory, ci, *arguments):
    for name, text in SUITE.items():
        (directory / name).write_text(text)
    root = str(Path(__file__).parents[1])
    environment = os.environ | {"CI": ci, "PYTHONPATH": root, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.ci", "--continue-on-collection-errors"]
    command += ["--disable-warnings", *arguments]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("ci", "status", "counts"), [("", 0, ["5 skipped"]), ("true", 1, ["1 failed", "1 skipped", "3 errors"])]
)
def test_only_ci_fails_for_what_is_missing(tmp_path, ci, status, counts):
    done = run_suite(tmp_path, ci)
    assert done.returncode == status
    assert all(count in done.stdout.splitlines()[-1] for count in counts), done.stdout


def test_the_wheels_tests_refuse_the_checkout(tmp_path):
    done = run_suite(tmp_path, "", "--installed")
    assert done.returncode and "not the wheel" in done.stderr
