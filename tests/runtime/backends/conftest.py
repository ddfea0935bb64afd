"""A test that takes `kind`, `opened` or `open_own` runs on every back end. `-k compiled` picks one."""

import pytest

from t5_export.runtime.api.calls import Placement
from t5_export.runtime.backends import open_backend
from tests.runtime.backends import models
from tests.runtime.backends.calls import Caller

ON_A_CPU = ("onnxruntime", "compiled")
KINDS = (*ON_A_CPU, "cuda")


def _open(kind, export, threads=1, capacity=None, dtype="float32", **settings):
    settings |= {"cache_tokens": capacity, "dtype": dtype}
    description = models.export(export) if isinstance(export, str) else export
    if kind == "cuda":
        from tests.runtime.backends import devices

        with devices.a_gpu():
            backend = open_backend(description, Placement(device="cuda", **settings))
    else:
        backend = open_backend(description, Placement(threads, backend=kind, **settings))
    assert backend.name == kind
    return Caller(backend, description.architecture, is_slow=kind == "cuda" and devices.IS_INTERPRETED)


@pytest.fixture(scope="session", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def kept_open():
    callers = {}
    yield callers
    for caller in callers.values():
        caller.backend.close()


@pytest.fixture
def opened(kind, kept_open):
    """Gives an export's back end, which other tests have used before, and will use again."""

    def get(name):
        if (kind, name) not in kept_open:
            kept_open[kind, name] = _open(kind, name)
        return kept_open[kind, name]

    yield get
    for caller in kept_open.values():
        if caller.handles:
            caller.release(*caller.handles)


@pytest.fixture
def open_own(kind):
    """Opens a new back end, on an export's name or on a description."""
    callers = []

    def open_one(export, **settings):
        callers.append(_open(kind, export, **settings))
        return callers[-1]

    yield open_one
    for caller in callers:
        caller.backend.close()
