"""Finds an export below a path and loads it with the runtime that it needs."""

import contextlib
import io
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from t5_export.artifacts import layout, manifest, publishing
from t5_export.artifacts.references import OncePerProcess, Reference
from t5_export.errors import InputError
from t5_export.runtime import model as runtime_model
from t5_export.runtime.api.calls import Call, Kind, Placement, Result
from t5_export.runtime.api.options import Options
from t5_export.runtime.model import LoadedModel
from t5_export.system import downloads, files, isolation

_STDERR = 2


def find_version(path: str) -> str:
    """`path` itself if it is an export; else the newest version below it, or in its Triton repository."""
    if not files.is_dir(path):
        raise InputError(f"{path} is not a directory.\nGive the directory that `export` printed.")
    if layout.is_complete(path):
        return path
    models = [os.path.join(path, name) for name in files.list_dir(path)]
    models = list(filter(layout.is_triton_model, models))
    for parents in ([path], models):
        complete = [list(filter(layout.is_complete, publishing.versions(parent))) for parent in parents]
        newest = [found[-1] for found in complete if found]
        if len(newest) > 1:
            raise InputError(f"{path} holds several models.\nName one of: {', '.join(newest)}.")
        if newest:
            return newest[0]
    raise InputError(f"{path} holds no export.\nGive the directory that `export` printed.")


def load(path: str, placement: Placement) -> LoadedModel:
    """The newest version below `path`, as a model that pickles as its path."""
    version = find_version(path)
    reference = Reference.to(version, placement)
    model = open(version, placement)
    # On the instance, because the runtimes' classes know nothing of versions and manifests.
    model.__reduce_ex__ = _Unpickled(reference).__reduce_ex__  # type: ignore[method-assign]
    return model


def open(version: str, placement: Placement, record: Mapping[str, Any] | None = None) -> LoadedModel:
    """Any kind of export, local or in a bucket. `record` stands in for a manifest that is yet to come."""
    if files.is_remote(version):
        return downloads.opened(version, lambda copy: open(copy, placement))
    if not layout.is_saved_model(version):
        try:
            return runtime_model.open(version, placement)
        except runtime_model.CannotLoad as error:
            raise InputError(str(error)) from error
    for name in ("providers", "backend", "device", "dtype", "cache_tokens"):
        if (value := getattr(placement, name)) not in (getattr(Placement, name), "float32", [], ()):
            raise InputError(
                f"{version} is a SavedModel, which TensorFlow runs, so {name}={value} cannot apply.\n"
                "Leave it out, or export with --target=onnx."
            )
    from t5_export.tf_files.model import SavedModel

    return SavedModel(version, placement, manifest.read(version) or record)


def open_quietly(version: str, placement: Placement) -> LoadedModel:
    """Only TensorFlow is silenced. What the ONNX runtime says, such as which back end stands in, matters."""
    with quietly() if layout.is_saved_model(version) else contextlib.nullcontext():
        return open(version, placement)


models = OncePerProcess(lambda reference: open(reference.version, reference.placement))


class _Unpickled(LoadedModel):
    """Loads at its first use: a scheduler only passes it on, and a pool hangs on an error in unpickling."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference

    def __reduce__(self) -> tuple[Any, ...]:
        return _Unpickled, (self._reference,)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Libraries probe objects for their own hooks.
            raise AttributeError(name)
        return getattr(models.get(self._reference), name)

    def options(self, chosen: Mapping[str, Any], kind: Kind = Kind.GENERATE) -> Options:
        return models.get(self._reference).options(chosen, kind)

    def submit(self, call: Call) -> Future[list[Result]]:
        return models.get(self._reference).submit(call)

    def close(self) -> None:
        """The process's other copies share the model."""


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For commands, which own stderr. A current TensorFlow logs as it loads, whatever its log level."""
    if os.environ.get(isolation.VERBOSE_VARIABLE):
        yield
        return
    original = os.dup(_STDERR)
    try:
        with io.FileIO(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR)
        yield
    finally:
        os.dup2(original, _STDERR)
        os.close(original)
