"""Keeps an export out of the places where it would change a source or an earlier export."""

import os
from collections.abc import Iterator

from t5_export.artifacts import layout, publishing
from t5_export.errors import InputError
from t5_export.models.base import Source
from t5_export.system import downloads, files

_HUB_SNAPSHOTS = "snapshots"


def check_export_dir(export_dir: str, source: Source) -> None:
    resolved = _resolved(export_dir)
    for directory in _upwards(resolved):
        if _is_version(directory, is_export_dir=directory == resolved):
            raise InputError(
                f"exporting to {export_dir} would write inside the version {directory}.\n"
                f"Versions are numbered for you: use --export_dir={os.path.dirname(directory)}."
            )
    for directory in map(_resolved, filter(None, (source.directory, source.weights))):
        # A directory of its own below a training run, such as runs/qa/export, is t5's custom.
        is_download = os.path.basename(os.path.dirname(directory)) == _HUB_SNAPSHOTS
        if resolved == directory or (is_download and directory in _upwards(resolved)):
            raise InputError(
                f"exporting to {export_dir} would put versions among the checkpoint's own files.\n"
                "Give --export_dir a directory of its own."
            )


def _resolved(path: str) -> str:
    path = downloads.origin(path)
    return path.rstrip("/") if files.is_remote(path) else os.path.realpath(path)


def _upwards(path: str) -> Iterator[str]:
    while os.path.basename(path):
        yield path
        path = os.path.dirname(path)


def _is_version(directory: str, is_export_dir: bool) -> bool:
    """A stray saved_model.pb far above the export does not make everything below it a version."""
    if not os.path.basename(directory).isdigit():
        if is_export_dir:
            return layout.is_complete(directory)
        own_marks = (layout.MANIFEST, layout.SAVED_MODEL_MANIFEST)
        return any(os.path.exists(os.path.join(directory, name)) for name in own_marks)
    if files.exists(directory):
        return layout.is_complete(directory)
    # A server would take a new number beside real versions for one more of them.
    return any(map(layout.is_complete, publishing.versions(os.path.dirname(directory))))
