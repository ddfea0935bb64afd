"""Lets the server load whatever the installed package can: SavedModels, Triton repositories and buckets."""

from typing import Any

from t5_export.artifacts import layout, loading, manifest
from t5_export.runtime.api.options import Policy
from t5_export.runtime.server.batching import BatchingService
from t5_export.runtime.server.loading import Loader, Model
from t5_export.runtime.server.settings import DEFAULT_BATCH_ROWS, Settings
from t5_export.system import downloads
from t5_export.system import files as any_files


class AnyExportLoader(Loader):
    files = any_files

    def __init__(self) -> None:
        self._is_serving = False

    def find(self, path: str) -> str:
        return loading.find_version(path)

    def is_complete(self, version: str) -> bool:
        return layout.is_complete(version)

    def load(self, version: str, *arguments: Any, **options: Any) -> Model:
        load_local = super().load
        return downloads.opened(version, lambda copy: load_local(copy, *arguments, **options))

    def _manifest(self, version: str) -> dict[str, Any] | None:
        return manifest.read(version)

    def _open(self, version: str, record: dict[str, Any], settings: Settings) -> Model:
        # Silencing TensorFlow silences all of stderr, which from the first load on is the server's log.
        load = loading.load if self._is_serving else loading.load_quietly
        self._is_serving = True
        if not layout.is_saved_model(version):
            return super()._open(version, record, settings)
        # ELMo keeps other settings under this name, and a stranger's model has no record.
        decoding = record.get("decoding") or {}
        policy = Policy.from_json(decoding) if "defaults" in decoding else None
        service = BatchingService(
            load(version, settings.threads, **settings.placement),
            settings.max_batch_size or DEFAULT_BATCH_ROWS,
            policy,
        )
        return Model(service, gives_tokens=False)
