"""Rewrites anyone's SavedModel so that the cloud accepts it, and checks that its answers are unchanged.

Drops the TPU metagraph, clears device pins and lifts MtfModel.export's fixed batch size. The original
is never modified. Prints the published directory.
"""

from collections.abc import Mapping
from typing import Any

from t5_export.cli.flags import Flag
from t5_export.errors import InputError

FLAGS = (
    Flag("export_dir", str, None, "Required. Where the repaired model is published, as the next version."),
    Flag("verify_inputs", str, None, "A file of texts, one a line, to compare the answers on."),
    Flag("verify_request", list, (), "A file with a JSON predict request to compare on. Repeatable."),
)


def run(path: str, options: Mapping[str, Any]) -> int:
    from t5_export.deployment import repair
    from t5_export.system import progress, text_lines

    if not options["export_dir"]:
        raise InputError("repair needs --export_dir.\nName the directory to publish the repaired model in.")
    probes = repair.Probes(
        text_lines.as_lines(options["verify_inputs"] or ()), tuple(options["verify_request"])
    )
    result = repair.repair(path, options["export_dir"], probes)
    progress.say(str(result))
    print(result.path)
    return 0
