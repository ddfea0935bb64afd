"""What makes a run in CI strict, and a run on several cores short."""

import os
import sysconfig
from pathlib import Path

import pytest

import t5_export

# Whole files go to the workers in this order, so that none is left with a long one at the end.
LONGEST_FILES = (
    "sources/mesh/test_parity.py",
    "exporters/saved_model/test_estimator.py",
    "mesh_tf/test_notebook.py",
    "exporters/triton/test_server.py",
    "exporters/saved_model/test_elmo.py",
    "exporters/test_decoding.py",
    "test_readme.py",
    "test_real_weights.py",
)


def pytest_addoption(parser):
    parser.addoption("--installed", action="store_true", help="Insist that t5_export is an installed wheel.")


def pytest_sessionstart(session):
    is_installed = Path(t5_export.__file__).is_relative_to(sysconfig.get_path("purelib"))
    if session.config.getoption("--installed") and not is_installed:
        raise pytest.UsageError(f"these tests would import {t5_export.__file__}, and not the wheel")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    ranks = {Path(__file__).parent / name: rank for rank, name in enumerate(LONGEST_FILES)}
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("may_skip") else _without_skipping(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _without_skipping((yield))


def _without_skipping(report):
    """A program, a package or a data set that is missing would otherwise leave CI green."""
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI", "").lower() == "true":
        *_, reason = report.longrepr
        report.outcome, report.longrepr = "failed", f"with CI=true, no test may skip. {reason}"
    return report
