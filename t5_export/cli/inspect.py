"""Describes a checkpoint, an export or anyone's SavedModel, without running it.

A SavedModel is also checked against the rules of --platform. Exit status 1 means that one failed.
"""

import json
from collections.abc import Mapping
from typing import Any

from t5_export.cli.flags import Flag

FLAGS = (
    Flag(
        "platform",
        str,
        None,
        "Whose rules a SavedModel must keep; vertex by default. With this flag, only a SavedModel passes.",
        choices=("ml_engine", "vertex", "tf_serving"),
    ),
    Flag("json", bool, False, "Print JSON."),
    Flag(
        "checkpoint_step",
        int,
        -1,
        "Which step of a training run to describe. -1 is its final model or its highest complete step.",
    ),
    Flag("vocabulary", str, None, "Replaces a checkpoint's tokenizer, as it does for `export`."),
)


def run(path: str, options: Mapping[str, Any]) -> int:
    from t5_export.deployment import inspection
    from t5_export.sources.request import SourceRequest

    request = SourceRequest(path, options["checkpoint_step"], options["vocabulary"])
    found = inspection.inspect(request, options["platform"])
    print(json.dumps(found.to_json(), indent=2) if options["json"] else found)
    return 0 if found.passed else 1
