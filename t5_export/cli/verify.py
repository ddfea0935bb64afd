"""Checks an export's files against the hashes in its manifest. With --model_dir, also compares its
answers with that checkpoint's again."""

from collections.abc import Mapping
from typing import Any

from t5_export.cli.export import SOURCE_FLAGS

FLAGS = SOURCE_FLAGS


def run(path: str, options: Mapping[str, Any]) -> int:
    from t5_export.pipeline import reverification, settings

    chosen = settings.from_options({name: value for name, value in options.items() if value is not None})
    reports = reverification.verify(path, settings.Job(chosen))
    print("\n".join(map(str, reports)))
    return 0 if all(report.passed for report in reports) else 1
