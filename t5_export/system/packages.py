"""What is installed. The light install has no TensorFlow, t5 or Mesh-TF."""

import contextlib
import importlib
import re
from collections.abc import Iterator
from typing import Any

from t5_export.errors import InputError

_DISTRIBUTIONS = ("t5-export", "t5-export-light")
_NOT_IN_THE_LIGHT_INSTALL = ("tensorflow", "tensorflow_text", "mesh_tensorflow", "t5", "seqio")


def version(distribution: str) -> str | None:
    import importlib.metadata

    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def release(distribution: str) -> tuple[int, ...]:
    """Its major and minor version, or nothing if it is not installed."""
    return tuple(map(int, re.findall(r"\d+", version(distribution) or "")[:2]))


def own_name() -> str:
    return next(filter(version, _DISTRIBUTIONS), _DISTRIBUTIONS[0])


def own_version() -> str:
    return version(own_name()) or "(not installed)"


@contextlib.contextmanager
def explaining_a_light_install() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _NOT_IN_THE_LIGHT_INSTALL:
            raise
        raise _absent(package) from error


def require_tensorflow() -> None:
    import importlib.util

    if importlib.util.find_spec("tensorflow") is None:
        raise _absent("tensorflow")


def _absent(package: str) -> InputError:
    return InputError(
        f"SavedModels and Mesh-TF checkpoints need {package}, which is not installed.\n"
        "Install the full t5-export, or export a Hugging Face model with --target=onnx."
    )


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module.partition('.')[0]} ({error}).\n"
            f"Run `pip install '{own_name()}[{extra}]'`."
        ) from error
