import importlib

import pytest

import t5_export
from t5_export import isolation


@pytest.fixture
def command(capsys):
    """Runs a command in this process, with its flags' defaults. Returns its exit status and stdout."""

    def run(name, path, **options):
        module = importlib.import_module(f"t5_export.cli.{name}")
        defaults = {flag.name: flag.default for flag in module.FLAGS}
        assert set(options) <= set(defaults)
        capsys.readouterr()
        status = module.run(str(path), defaults | options)
        return status, capsys.readouterr().out

    return run


@pytest.fixture(scope="session")
def two_metagraphs(tmp_path_factory):
    from tests.builders import saved_models

    return saved_models.tpu_estimator_export(tmp_path_factory.mktemp("tpu_estimator"))


@pytest.fixture(scope="session")
def sound_model(tmp_path_factory):
    """Shared: copy it before changing it."""
    from tests.builders import saved_models

    return saved_models.word_scorer(tmp_path_factory.mktemp("sound") / "it's a $model; really")


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    pytest.importorskip("torch")
    from tests.builders import huggingface

    directory = tmp_path_factory.mktemp("checkpoint")
    huggingface.tiny_t5(directory)
    return directory


def _export_in_process(checkpoint, directory, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(isolation, "run", lambda function, *arguments: function(*arguments))
        return t5_export.export(checkpoint, directory, max_decode_length=12, **options).path


@pytest.fixture(scope="session")
def saved_model_export(tiny_checkpoint, tmp_path_factory):
    return _export_in_process(tiny_checkpoint, tmp_path_factory.mktemp("saved_model"))


@pytest.fixture(scope="session")
def triton_repository(tiny_checkpoint, tmp_path_factory):
    """Shared: copy it before changing it."""
    directory = tmp_path_factory.mktemp("triton") / "my models"
    return _export_in_process(tiny_checkpoint, directory, target="triton", decode_length_limit=20_000)
