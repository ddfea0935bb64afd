"""`serve`: the runtime's own server, which here also loads SavedModels and reads buckets."""

from collections.abc import Mapping, Sequence
from typing import Any

from t5_export.cli.flags import Flag
from t5_export.errors import InputError
from t5_export.runtime.server import settings
from t5_export.runtime.server.settings import CannotServe

__doc__ = settings.SUMMARY  # The command's help.
PATH_VARIABLE = settings.PATH_VARIABLE
FLAGS = tuple(Flag(*flag) for flag in settings.FLAGS)


def run(paths: Sequence[str], options: Mapping[str, Any]) -> int:
    from t5_export.artifacts.serving import AnyExportLoader
    from t5_export.runtime.server import process

    try:
        process.serve(paths, settings.from_flags(options), AnyExportLoader())
    except CannotServe as error:
        raise InputError(str(error)) from error
    return 0
