"""Published versions: numbered directories, each with a manifest that holds its files' hashes."""

import concurrent.futures
import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, Protocol

from .api.typed_json import read_json

MANIFEST = "t5_export.json"
SAVED_MODEL_MANIFEST = f"assets.extra/{MANIFEST}"
FORMAT_VERSION = 4
DESCRIPTION_FILE, WEIGHTS_FILE = "runtime.json", "weights.bin"
ENCODER_FILE, DECODER_FILE = "encoder.onnx", "decoder.onnx"
REQUIREMENTS, DOCKERFILE, DOCKERIGNORE = "requirements.txt", "Dockerfile", ".dockerignore"
CUDA_REQUIREMENTS, CUDA_DOCKERFILE = "requirements-cuda.txt", "Dockerfile.cuda"
WARM_UP_REQUESTS = "assets.extra/tf_serving_warmup_requests"
# No load reads these, and users adapt them to their own environment.
_ADAPTABLE = (REQUIREMENTS, DOCKERFILE, DOCKERIGNORE, CUDA_REQUIREMENTS, CUDA_DOCKERFILE, WARM_UP_REQUESTS)
_CODE = ("t5_runtime/", "t5_triton/", "model.py")  # The installed package runs its own instead.
_WEIGHTS = (WEIGHTS_FILE, "variables/variables.data-")


class DamagedExport(OSError):
    """A file is not as it was published. The message names it, and the fix."""


class Files(Protocol):
    """The installed package passes its own, which also reads buckets."""

    def exists(self, path: str) -> bool: ...

    def is_dir(self, path: str) -> bool: ...

    def list_dir(self, path: str) -> list[str]: ...

    def open_binary(self, path: str) -> contextlib.AbstractContextManager[IO[bytes]]: ...


class LocalFiles:
    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def is_dir(self, path: str) -> bool:
        return os.path.isdir(path)

    def list_dir(self, path: str) -> list[str]:
        return os.listdir(path)

    def open_binary(self, path: str) -> IO[bytes]:
        return open(path, "rb")


def number_of(version: str) -> int | None:
    name = os.path.basename(version.rstrip("/"))
    return int(name) if name.isascii() and name.isdigit() else None


def numbered(directory: str, files: Files) -> list[str]:
    """The numeric directories below `directory`, oldest first."""
    names = files.list_dir(directory) if files.is_dir(directory) else []
    numeric = sorted((name for name in names if number_of(name) is not None), key=int)
    return [os.path.join(directory, name) for name in numeric]


@dataclasses.dataclass(frozen=True)
class Contents:
    """The files of a local version, and their published hashes. Every load of any export goes through it:

    contents = Contents.checked(directory)  # Before any file is parsed.
    with contents.checking_weights():
        ...  # Load the weights.
    """

    directory: str
    hashes: Mapping[str, str]

    @classmethod
    def checked(cls, directory: str) -> "Contents":
        """Checks every file but the weights, which take long enough to be checked as they load."""
        listed = (read_manifest(directory) or {}).get("files", {})
        contents = cls(directory, {name: listed[name] for name in _read_by_a_load(directory, listed)})
        small = {name: value for name, value in contents.hashes.items() if not name.startswith(_WEIGHTS)}
        if damaged_files(directory, small, LocalFiles()):
            contents.check()  # So that the error names them all.
        return contents

    def check(self) -> None:
        if damaged := damaged_files(self.directory, self.hashes, LocalFiles()):
            raise DamagedExport(
                f"{self.directory} is damaged: {', '.join(damaged)}.\nCopy or export it again."
            )

    @contextlib.contextmanager
    def checking_weights(self) -> Iterator[None]:
        """Hashes in a thread while the body loads. Damage replaces any error that it caused in the body.

        It covers the small files again, because a forked process may load them anew much later.
        """
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            check = pool.submit(self.check)
            try:
                yield
            finally:
                check.result()


def _read_by_a_load(directory: str, names: Iterable[str]) -> Iterator[str]:
    runs_its_code = os.path.realpath(__file__).startswith(os.path.join(os.path.realpath(directory), ""))
    for name in names:
        # The library ends in a hash of its own, and the Dockerfile builds it again with another compiler.
        is_free = name in _ADAPTABLE or name.endswith(".so")
        if not is_free and (runs_its_code or not name.startswith(_CODE)):
            yield name


def read_manifest(directory: str) -> dict[str, Any] | None:
    """None for a SavedModel that is someone else's, or is being verified."""
    for name in (SAVED_MODEL_MANIFEST, MANIFEST):
        path = os.path.join(directory, name)
        if not os.path.lexists(path):
            continue
        try:
            manifest = read_json(path)
        except (OSError, ValueError, RecursionError) as error:
            raise DamagedExport(f"cannot read {path}: {error}.\nCopy or export it again.") from error
        if fault := manifest_fault(manifest):
            raise DamagedExport(f"{path} {fault}")
        return manifest
    return None


def manifest_fault(manifest: Any) -> str | None:
    """Why this code cannot use the manifest, as the rest of a sentence that begins with its path."""
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        return (
            f"has format {version}, and this t5_export reads formats up to {FORMAT_VERSION}.\n"
            "Upgrade t5_export."
        )
    if not isinstance(version, int) or not isinstance(manifest.get("files"), dict):
        return "is damaged: it lacks its format version or its file list.\nExport again."
    return None


def damaged_files(directory: str, hashes: Mapping[str, str], files: Files) -> list[str]:
    """A line for each file that is missing or no longer has its recorded hash."""
    found = []
    for name, recorded in hashes.items():
        path = os.path.join(directory, name)
        is_inside = not os.path.isabs(name) and os.pardir not in name.split("/")
        if not is_inside or not files.exists(path) or files.is_dir(path):
            found.append(f"{name} is missing")
        elif sha256(path, files) != recorded:
            found.append(f"{name} has changed")
    return found


def sha256(path: str, files: Files) -> str:
    digest = hashlib.sha256()
    with files.open_binary(path) as stream:
        while block := stream.read(2**22):
            digest.update(block)
    return digest.hexdigest()
