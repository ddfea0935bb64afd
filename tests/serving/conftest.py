import importlib

import pytest

import t5_export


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
    from tests.builders import huggingface

    directory = tmp_path_factory.mktemp("checkpoint")
    huggingface.tiny_t5(directory)
    return directory


@pytest.fixture(scope="session")
def triton_repository(tiny_checkpoint, tmp_path_factory):
    """Shared: copy it before changing it."""
    directory = tmp_path_factory.mktemp("triton") / "my models"
    options = {"max_decode_length": 12, "decode_length_limit": 20_000}
    return t5_export.export(tiny_checkpoint, directory, target="triton", **options).path
