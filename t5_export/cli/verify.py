"""Checks an export's files against the hashes in its manifest. With --model_dir, also compares its
answers with that checkpoint's again. Give it the flags and gin that the export needed to read the
checkpoint. The decoding settings come from the manifest, and so does the step unless you name one.

With --device, an ONNX export is run on that GPU, and compared with the checkpoint or, without
--model_dir, with its own answers on the CPU."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from t5_export.cli.export import GIN_FLAGS, SOURCE_FLAGS
from t5_export.cli.flags import Flag
from t5_export.errors import InputError
from t5_export.runtime.api.calls import Placement

_USED_ON_A_GPU = ("verify_inputs", "cache_tokens", *(flag.name for flag in GIN_FLAGS))
_OWN_HELP = {
    "model_dir": "The checkpoint to compare with. Without it, only the files' hashes are checked.",
    "checkpoint_step": "Which step of a training run to compare with. By default, the one that was exported.",
}
FLAGS = (
    *(dataclasses.replace(x, help=_OWN_HELP.get(x.name, x.help)) for x in (*GIN_FLAGS, *SOURCE_FLAGS)),
    Flag("device", str, "cpu", "Where to run an ONNX export: cpu, cuda or cuda:N."),
    Flag("dtype", str, "auto", "On a GPU, float32 or bfloat16. auto is bfloat16 for a quantized export."),
    Flag("cache_tokens", int, None, "The most tokens that the caches hold. Default: as suits the back end."),
)


def run(path: str, options: Mapping[str, Any]) -> int:
    from t5_export.cli import gin_job
    from t5_export.pipeline import reverification

    others = dict(options)
    placement = Placement(**{name: others.pop(name) for name in ("device", "dtype", "cache_tokens")})
    job = gin_job.build(others)
    used = _USED_ON_A_GPU if placement.device != "cpu" else ()
    given = [x for x in (*others, "cache_tokens") if options[x] is not None]
    if not job.settings.model_dir and (idle := [x for x in given if x not in used]):
        raise InputError(f"--{idle[0]} has no effect without a checkpoint to compare with.\nAdd --model_dir.")
    reports = reverification.verify(path, job, placement)
    print("\n".join(map(str, reports)))
    return 0 if all(report.passed for report in reports) else 1
