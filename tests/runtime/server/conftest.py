import pytest

import t5_export
from t5_export.artifacts.serving import AnyExportLoader
from t5_export.runtime.server.loading import Version
from t5_export.runtime.server.settings import Settings
from tests.fixtures.exports import LENGTH, no_workers
from tests.runtime.server.harness import InThread, Typist


@pytest.fixture
def start():
    """Starts a server in a thread, by default around a Typist."""
    running = []

    def run(model=None, watcher=None, **settings):
        running.append(InThread(model or Version(Typist()), Settings(port=0, **settings), watcher))
        return running[-1]

    yield run
    for server in running:
        server.close()


@pytest.fixture(scope="session")
def onnx_export(checkpoint, tmp_path_factory):
    """Shared: copy it before changing it."""
    with no_workers():
        directory = tmp_path_factory.mktemp("served") / "my model"
        return t5_export.export(
            checkpoint,
            directory,
            target="onnx",
            max_decode_length=LENGTH,
            max_input_length=128,
            truncate=False,
        ).path


def _served(path):
    settings = Settings(port=0, threads=1)
    server = InThread(AnyExportLoader().load(path, settings), settings)
    yield server
    server.close()


@pytest.fixture(scope="package")
def onnx_server(onnx_export):
    yield from _served(onnx_export)


@pytest.fixture(scope="package")
def saved_model_server(exports):
    yield from _served(exports["saved_model"].path)


@pytest.fixture(params=["onnx_server", "saved_model_server"])
def server(request):
    return request.getfixturevalue(request.param)
