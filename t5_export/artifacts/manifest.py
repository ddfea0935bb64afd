"""The record that travels inside every export."""

import enum
import hashlib
import json
import os
from typing import Any

from t5_export.artifacts import layout
from t5_export.errors import InputError
from t5_export.system import files, packages

FORMAT_VERSION = 2
_LOCATIONS = (layout.SAVED_MODEL_MANIFEST, layout.MANIFEST)
_PACKAGES = ("tensorflow", "tensorflow-text", "t5", "mesh-tensorflow", "onnx", "onnxruntime")


class Engine(enum.StrEnum):
    """Whose graph an export holds: this package's own, or Mesh-TF's through its estimator."""

    NATIVE = "native"
    ESTIMATOR = "estimator"


def write(directory: str, fields: dict[str, Any]) -> None:
    """Adds the format version, the package versions and the hash of every file now in `directory`."""
    path = os.path.join(
        directory, layout.SAVED_MODEL_MANIFEST if layout.is_saved_model(directory) else layout.MANIFEST
    )
    hashes = {
        name: _sha256(os.path.join(directory, name)) for name in files.walk(directory) if _is_hashed(name)
    }
    manifest = {"format_version": FORMAT_VERSION, **fields, "packages": package_versions(), "files": hashes}
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w", encoding="utf-8") as stream:
        json.dump(manifest, stream, indent=2)
        stream.write("\n")


def read(directory: str) -> dict[str, Any] | None:
    """None for a SavedModel that someone else wrote."""
    for location in _LOCATIONS:
        path = os.path.join(directory, location)
        if not files.exists(path):
            continue
        manifest = files.read_json(path)
        version = manifest.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format {version}, and this t5_export reads formats up to {FORMAT_VERSION}.\n"
                "Upgrade t5_export."
            )
        if not isinstance(version, int) or not isinstance(manifest.get("files"), dict):
            raise InputError(
                f"{path} is damaged: it lacks its format version or its file list.\nExport again."
            )
        return manifest
    return None


def damaged_files(directory: str, manifest: dict[str, Any]) -> list[str]:
    """A line for each file that is missing or no longer has its recorded hash."""
    present = set(files.walk(directory))
    return [
        f"{name} {'has changed' if name in present else 'is missing'}"
        for name, recorded in manifest["files"].items()
        if name not in present or _sha256(os.path.join(directory, name)) != recorded
    ]


def package_versions() -> dict[str, str]:
    installed = {name: version for name in _PACKAGES if (version := packages.version(name))}
    return {"t5-export": packages.own_version()} | installed


def _is_hashed(name: str) -> bool:
    return name not in _LOCATIONS and "__pycache__" not in name


def _sha256(path: str) -> str:
    digest = hashlib.sha256()
    with files.open_binary(path) as stream:
        while block := stream.read(2**24):
            digest.update(block)
    return digest.hexdigest()
