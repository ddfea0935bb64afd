import os
import shutil
import tempfile
from pathlib import Path

import pytest

from t5_export.system import isolation
from tests.fixtures import sharing

os.environ.update(isolation.QUIET_ENVIRONMENT, NO_GCE_CHECK="true", TOKENIZERS_PARALLELISM="false")
# gRPC, which the bucket tests leave loaded, would start its threads anew in every forked child.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
# Tests run side by side, and OpenMP's threads spin while they wait for a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Triton reads this when it is first imported, which torch may do. With 0, the cuda back end needs a real GPU.
os.environ.setdefault("TRITON_INTERPRET", "1")

pytest_plugins = [
    "tests.ci",
    "tests.fixtures.workers",
    "tests.fixtures.exports",
    "tests.fixtures.mesh",
    "tests.fixtures.deployment",
    "tests.fixtures.buckets",
]

ROOT = Path(__file__).resolve().parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"


def pytest_configure(config):
    """xdist's workers start after this, and inherit the directory in which they share what they build."""
    if not hasattr(config, "workerinput"):
        directory = os.environ[sharing.ROOT_VARIABLE] = tempfile.mkdtemp(prefix="t5-export-tests-")
        config.add_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True))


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
