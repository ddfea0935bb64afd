"""Checks an export's files against the hashes in its manifest. With --model_dir, also compares its
answers with that checkpoint's again. Give it the flags and gin that the export needed to read the
checkpoint; the decoding settings come from the manifest."""

from collections.abc import Mapping
from typing import Any

from t5_export.cli.export import GIN_FLAGS, SOURCE_FLAGS

FLAGS = (*GIN_FLAGS, *SOURCE_FLAGS)


def run(path: str, options: Mapping[str, Any]) -> int:
    from t5_export.cli import gin_job
    from t5_export.pipeline import reverification

    reports = reverification.verify(path, gin_job.build(options))
    print("\n".join(map(str, reports)))
    return 0 if all(report.passed for report in reports) else 1
