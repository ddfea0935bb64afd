"""Finds an export below a path and loads it with the runtime that it needs."""

import os
from collections.abc import Sequence
from typing import Any

from t5_export.artifacts import layout, manifest, publishing
from t5_export.errors import InputError
from t5_export.runtime.interface import LoadedExport
from t5_export.system import files, isolation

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


def load(path: str, threads: int | None = None, providers: Sequence[Any] | None = None) -> LoadedExport:
    version = find_version(path)
    manifest.read(version)  # Refuses a format from the future.
    return load_version(version, threads, providers)


def load_quietly(path: str, threads: int | None) -> LoadedExport:
    """For commands, which own stderr. A current TensorFlow logs as it loads, whatever its log level."""
    if os.environ.get(isolation.VERBOSE_VARIABLE):
        return load(path, threads)
    original = os.dup(_STDERR)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR)
        return load(path, threads)
    finally:
        os.dup2(original, _STDERR)
        os.close(original)


def load_version(
    version: str, threads: int | None = None, providers: Sequence[Any] | None = None
) -> LoadedExport:
    if layout.is_saved_model(version):
        if providers:
            raise InputError(f"{version} is a SavedModel, and providers are ONNX Runtime's.\nLeave them out.")
        from t5_export.tf_files.session import SavedModelSession

        return SavedModelSession(version, threads)
    if files.is_remote(version):
        raise InputError(f"ONNX Runtime cannot read {version}.\nCopy it to a local directory first.")
    from t5_export.runtime import OnnxT5

    try:
        return OnnxT5(version, threads=threads, providers=providers)
    except Exception as error:  # ONNX Runtime's errors have no narrower base.
        raise InputError(
            f"{version} does not load: {str(error).strip()}\n"
            "`t5-export verify` says whether its files are intact."
        ) from error
