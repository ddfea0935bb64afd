"""Lets the server load whatever the installed package can: SavedModels, Triton repositories and buckets."""

from typing import Any

from t5_export.artifacts import layout, loading, manifest
from t5_export.runtime.api.calls import Placement
from t5_export.runtime.model import LoadedModel
from t5_export.runtime.server.loading import Loader
from t5_export.system import files as any_files


class AnyExportLoader(Loader):
    files = any_files
    find = staticmethod(loading.find_version)
    is_complete = staticmethod(layout.is_complete)
    _is_serving = False

    def read_manifest(self, version: str) -> dict[str, Any] | None:
        return manifest.read(version)

    def open(self, version: str, placement: Placement) -> LoadedModel:
        # Silencing TensorFlow silences all of stderr, which from the first load on is the server's log.
        load, self._is_serving = loading.open if self._is_serving else loading.open_quietly, True
        return load(version, placement)
