"""The record that travels inside every export."""

import enum
import json
import os
from typing import Any

from t5_export.artifacts import layout
from t5_export.errors import InputError
from t5_export.runtime import versions
from t5_export.system import files, packages

FORMAT_VERSION = versions.FORMAT_VERSION
_LOCATIONS = (layout.SAVED_MODEL_MANIFEST, layout.MANIFEST)
_PACKAGES = ("tensorflow", "tensorflow-text", "t5", "mesh-tensorflow", "onnx", "onnxruntime")


class Engine(enum.StrEnum):
    """Whose graph an export holds: this package's own, or Mesh-TF's through its estimator."""

    NATIVE = "native"
    ESTIMATOR = "estimator"


def hashes(directory: str) -> dict[str, str]:
    names = filter(_is_hashed, files.walk(directory))
    return {name: versions.sha256(os.path.join(directory, name), files) for name in names}


def write(directory: str, fields: dict[str, Any], known_hashes: dict[str, str] | None = None) -> None:
    """Adds the format version, the package versions and the hash of every file now in `directory`."""
    path = os.path.join(
        directory, layout.SAVED_MODEL_MANIFEST if layout.is_saved_model(directory) else layout.MANIFEST
    )
    manifest = {"format_version": FORMAT_VERSION, **fields, "packages": package_versions()}
    manifest["files"] = known_hashes or hashes(directory)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w", encoding="utf-8") as stream:
        json.dump(manifest, stream, indent=2)
        stream.write("\n")


def write_draft(directory: str) -> None:
    """An ONNX export opens only with a manifest. This one lists no file, and serves for its verification."""
    with open(os.path.join(directory, layout.MANIFEST), "w", encoding="utf-8") as stream:
        json.dump({"format_version": FORMAT_VERSION, "files": {}}, stream)


def read(directory: str) -> dict[str, Any] | None:
    """None for a SavedModel that someone else wrote."""
    for location in _LOCATIONS:
        path = os.path.join(directory, location)
        if not files.exists(path):
            continue
        manifest = files.read_json(path)
        if fault := versions.manifest_fault(manifest):
            raise InputError(f"{path} {fault}")
        return manifest
    return None


def damaged_files(directory: str, manifest: dict[str, Any]) -> list[str]:
    """A line for each file that is missing or no longer has its recorded hash."""
    return versions.damaged_files(directory, manifest["files"], files)


def package_versions() -> dict[str, str]:
    installed = {name: version for name in _PACKAGES if (version := packages.version(name))}
    return {"t5-export": packages.own_version()} | installed


def _is_hashed(name: str) -> bool:
    return name not in _LOCATIONS and "__pycache__" not in name
