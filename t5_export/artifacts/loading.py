"""Finds an export below a path and loads it with the runtime that it needs."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from t5_export.artifacts import layout, manifest, publishing
from t5_export.artifacts.references import OncePerProcess, Reference
from t5_export.errors import InputError
from t5_export.runtime import versions
from t5_export.runtime.backends.seam import BackendError
from t5_export.runtime.interface import LoadedExport
from t5_export.runtime.service import Reply, Service
from t5_export.system import downloads, files, isolation

_STDERR = 2
_USUAL_PLACEMENT = {"backend": "auto", "device": "cpu", "dtype": "float32"}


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


def load(
    path: str, threads: int | None = None, providers: Sequence[Any] | None = None, **placement: str
) -> LoadedExport:
    """`placement` is any of `backend`, `device` and `dtype`, here and below."""
    version = find_version(path)
    reference = Reference.to(version, threads, providers, **placement)  # Refuses a format from the future.
    model = load_version(version, threads, providers, **placement)
    # On the instance, because the runtimes' classes know nothing of versions and manifests.
    model.__reduce_ex__ = _Unpickled(reference).__reduce_ex__  # type: ignore[method-assign]
    return model


_models = OncePerProcess(lambda x: load_version(x.version, x.threads, x.providers, **x.placement))


class _Unpickled(LoadedExport):
    """Loads at its first use: a scheduler only passes it on, and a pool hangs on an error in unpickling."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference

    def __reduce__(self) -> tuple[Any, ...]:
        return _Unpickled, (self._reference,)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Libraries probe objects for their own hooks.
            raise AttributeError(name)
        return getattr(_models.get(self._reference), name)

    def answer(self, signature: str, inputs: Mapping[str, Any], **settings: Any) -> Reply:
        return _models.get(self._reference).answer(signature, inputs, **settings)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For commands, which own stderr. A current TensorFlow logs as it loads, whatever its log level."""
    if os.environ.get(isolation.VERBOSE_VARIABLE):
        yield
        return
    original = os.dup(_STDERR)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR)
        yield
    finally:
        os.dup2(original, _STDERR)
        os.close(original)


def load_quietly(path: str, threads: int | None, **placement: str) -> LoadedExport:
    """Only TensorFlow is silenced. What the ONNX runtime says, such as which back end stands in, matters."""
    with quietly() if layout.is_saved_model(find_version(path)) else contextlib.nullcontext():
        return load(path, threads, **placement)


def load_version(
    version: str, threads: int | None = None, providers: Sequence[Any] | None = None, **placement: str
) -> LoadedExport:
    if files.is_remote(version):
        return downloads.opened(version, lambda copy: load_version(copy, threads, providers, **placement))
    if layout.is_saved_model(version):
        if providers:
            raise InputError(f"{version} is a SavedModel, and providers are ONNX Runtime's.\nLeave them out.")
        for name, value in placement.items():
            if value != _USUAL_PLACEMENT[name]:
                raise InputError(
                    f"{version} is a SavedModel, which TensorFlow runs, so {name}={value} cannot apply.\n"
                    "Leave it out, or export with --target=onnx."
                )
        from t5_export.tf_files.session import SavedModelSession

        return SavedModelSession(version, threads, manifest.read(version))
    from t5_export.runtime import OnnxT5

    with _loading_onnx(version):
        return OnnxT5(version, threads, providers, **placement)


def load_service(version: str, threads: int | None = None, **placement: Any) -> Service:
    """Of an ONNX export."""
    from t5_export.runtime.scheduling.service import OnnxService

    if files.is_remote(version):
        return downloads.opened(version, lambda copy: load_service(copy, threads, **placement))
    with _loading_onnx(version):
        return OnnxService(version, threads, **placement)


@contextlib.contextmanager
def _loading_onnx(version: str) -> Iterator[None]:
    try:
        yield
    except versions.DamagedExport as error:
        raise InputError(str(error)) from error
    except BackendError as error:
        raise InputError(f"{version} does not load: {error}") from error
    except Exception as error:  # ONNX Runtime's errors have no narrower base.
        raise InputError(f"{version} does not load: {str(error).strip()}") from error
