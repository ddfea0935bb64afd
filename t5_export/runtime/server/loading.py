"""Finds a version, checks its files, and brings it to the point where it answers quickly."""

import dataclasses
import hashlib
import json
import os
import time
from typing import Any

from .. import versions
from ..backends.seam import BackendError
from ..interface import warm_up_options
from ..scheduling.service import OnnxService
from ..service import Service
from .errors import CannotServe
from .settings import PATH_VARIABLE, Settings

_WARMED_SIGNATURES = ("serving_default", "generate")


@dataclasses.dataclass(eq=False)
class Model:
    """One loaded version."""

    service: Service
    version: int = 1
    identity: str = ""  # Tells apart two exports that had the same number. Empty for a stranger's model.
    gives_tokens: bool = True  # False where each batch runs to its end in one call.
    loaded_at: float = dataclasses.field(default_factory=time.time)
    users: int = 0  # The requests that began on it, and will end on it.


class Loader:
    """For local ONNX exports. The installed package extends it to every other kind."""

    files: versions.Files = versions.LocalFiles()

    def find(self, path: str) -> str:
        """`path` itself if it is an export, and else the newest version below it."""
        if not os.path.isdir(path):
            raise CannotServe(
                f"{path} is not a local directory.\n"
                f"Name one, or give neither PATH nor {PATH_VARIABLE} to serve this code's own export."
            )
        for version in (path, *reversed(versions.numbered(path, self.files))):
            if self.is_complete(version):
                return version
        raise CannotServe(f"{path} holds no ONNX export.\nFor any other kind, use `t5-export serve`.")

    def is_complete(self, version: str) -> bool:
        return os.path.exists(os.path.join(version, versions.MANIFEST))

    def identity(self, version: str) -> str:
        return _identity(self._manifest(version) or {})

    def load(self, version: str, settings: Settings, *, checks_first: bool = False) -> Model:
        """`checks_first` is for a server that is running already, and must not map a file in mid-copy."""
        try:
            manifest = self._manifest(version) or {}
            if checks_first:
                versions.Contents.checked(version).check()
            model = self._open(version, manifest, settings)
        except versions.DamagedExport as error:
            raise CannotServe(str(error)) from error
        number = versions.number_of(version)
        model.version, model.identity = 1 if number is None else number, _identity(manifest)
        if manifest.get("family"):  # A stranger's model may refuse our text.
            try:
                _warm_up(model.service)
            except Exception as error:
                model.service.close()
                raise CannotServe(
                    f"{version} loads, but does not answer: {error}\nExport it again."
                ) from error
        return model

    def _manifest(self, version: str) -> dict[str, Any] | None:
        return versions.read_manifest(version)

    def _open(self, version: str, record: dict[str, Any], settings: Settings) -> Model:
        try:
            return Model(
                OnnxService(version, settings.threads, slots=settings.max_batch_size, **settings.placement)
            )
        except versions.DamagedExport:
            raise
        except BackendError as error:
            raise CannotServe(f"{version} does not load: {error}") from error
        except Exception as error:  # ONNX Runtime's errors have no narrower base.
            raise CannotServe(
                f"{version} does not load: {str(error).strip()}\n"
                f"Check that the packages in its {versions.REQUIREMENTS} are installed."
            ) from error


def _identity(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest["files"]).encode()).hexdigest()[:12] if manifest else ""


def _warm_up(service: Service) -> None:
    for name in _WARMED_SIGNATURES:
        if name in service.signatures and (request := service.signatures[name].warm_up_request()):
            service.submit(name, request, options=warm_up_options(service.policy)).result()
