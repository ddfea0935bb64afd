"""The export flags inside someone else's program: a training script or a notebook."""

import os
import sys
from typing import Any

from absl import flags

from t5_export.cli import export as export_command
from t5_export.cli import flags as our_flags
from t5_export.cli import gin_job
from t5_export.errors import InputError
from t5_export.pipeline import exporting
from t5_export.pipeline.result import ExportResult
from t5_export.system import isolation

_KERNEL_FLAG = our_flags.Flag("f", str, None, "The connection file that Jupyter passes to a kernel.")


def define_flags() -> None:
    our_flags.define((*export_command.FLAGS, _KERNEL_FLAG), flags.FLAGS)
    gin_job.register()  # The host may parse a gin file that holds our names too.


def export(source: Any) -> ExportResult:
    define_flags()
    try:
        if not flags.FLAGS.is_parsed():
            flags.FLAGS(sys.argv, known_only=True)
        options = our_flags.read(export_command.FLAGS, flags.FLAGS)
    except flags.Error as error:
        raise InputError(str(error)) from error
    if isinstance(source, str | os.PathLike):
        options["model_dir"], source = os.fspath(source), None
    # In a worker, so that the host's gin config and its lock stay as they are.
    return exporting.run(isolation.run(gin_job.build, options, True), source)
