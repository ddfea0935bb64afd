"""Checks an export's files against the hashes in its manifest. With --model_dir, also compares its
answers with that checkpoint's again. Give it the flags and gin that the export needed to read the
checkpoint. The decoding settings come from the manifest, and so does the step unless you name one."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from t5_export.cli.export import GIN_FLAGS, SOURCE_FLAGS

_OWN_HELP = {
    "model_dir": "The checkpoint to compare with. Without it, only the files' hashes are checked.",
    "checkpoint_step": "Which step of a training run to compare with. By default, the one that was exported.",
}
FLAGS = tuple(
    dataclasses.replace(flag, help=_OWN_HELP.get(flag.name, flag.help))
    for flag in (*GIN_FLAGS, *SOURCE_FLAGS)
)


def run(path: str, options: Mapping[str, Any]) -> int:
    from t5_export.cli import gin_job
    from t5_export.pipeline import reverification

    reports = reverification.verify(path, gin_job.build(options))
    print("\n".join(map(str, reports)))
    return 0 if all(report.passed for report in reports) else 1
