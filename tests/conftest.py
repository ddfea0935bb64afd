import os
from pathlib import Path

import pytest

from t5_export.system import isolation

os.environ.update(isolation.QUIET_ENVIRONMENT, NO_GCE_CHECK="true", TOKENIZERS_PARALLELISM="false")
# Tests run side by side, and OpenMP's threads spin while they wait for a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest_plugins = ["tests.fixtures.exports", "tests.fixtures.mesh", "tests.fixtures.deployment"]

ROOT = Path(__file__).resolve().parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the public test data in ../shared/data is not here")
    return SHARED_DATA


@pytest.fixture(scope="session")
def ntrex(shared_data):
    """The 1,997 sentences of NTREX-128 in each language."""
    names = {"en": "src.eng", "de": "ref.deu", "fr": "ref.fra"}
    return {
        language: (shared_data / "ntrex" / f"newstest2019-{name}.txt")
        .read_text("utf-8")
        .rstrip("\n")
        .split("\n")
        for language, name in names.items()
    }


@pytest.fixture
def in_process(monkeypatch):
    """Spares a test the seconds that each worker process takes to import TensorFlow or torch."""
    monkeypatch.setattr(isolation, "run", lambda function, *arguments: function(*arguments))
