"""Lets the server load whatever the installed package can: SavedModels, Triton repositories and buckets."""

from typing import Any

from t5_export.artifacts import layout, loading, manifest
from t5_export.runtime.api.calls import Placement
from t5_export.runtime.model import LoadedModel
from t5_export.runtime.server.loading import Loader, Version
from t5_export.runtime.server.settings import Settings
from t5_export.system import files as any_files


class AnyExportLoader(Loader):
    files = any_files
    find = staticmethod(loading.find_version)
    is_complete = staticmethod(layout.is_complete)
    _is_serving = False

    def read_manifest(self, version: str) -> dict[str, Any] | None:
        return manifest.read(version)

    def load(self, version: str, settings: Settings, *, checks_first: bool = False) -> Version:
        self._is_serving = checks_first
        return super().load(version, settings, checks_first=checks_first)

    def open(self, version: str, placement: Placement) -> LoadedModel:
        # Silencing TensorFlow silences all of stderr, which is a running server's log.
        return (loading.open if self._is_serving else loading.open_quietly)(version, placement)
