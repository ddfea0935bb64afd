"""What ML Engine, Vertex AI and TensorFlow Serving demand of a SavedModel."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING

from t5_export.errors import CheckFailed
from t5_export.runtime.instance_key import KEY
from t5_export.runtime.interface import TensorSpec
from t5_export.system.files import format_size

if TYPE_CHECKING:
    from t5_export.tf_files.saved_model_files import MetaGraph, SavedModel

PASS, WARN, FAIL = "pass", "warn", "fail"
_REPAIR = "Run `t5-export repair PATH --export_dir=DIR`."
_EXPORT_AGAIN = "Export again from the checkpoint: `t5-export export --model_dir=CHECKPOINT`."


@dataclasses.dataclass(frozen=True)
class Platform:
    title: str
    # TensorFlow Serving picks its metagraph by the whole set of tags; the cloud counts every `serve`.
    allows_other_serve_graphs: bool
    runs_batch_jobs: bool
    size_limits: tuple[tuple[int, str], ...] = ()  # Largest first.


PLATFORMS = {
    "ml_engine": Platform(
        "ML Engine",
        allows_other_serve_graphs=False,
        runs_batch_jobs=True,
        size_limits=((10 * 10**9, "N1 machines"), (500 * 10**6, "mls1 machines")),
    ),
    "vertex": Platform("Vertex AI", allows_other_serve_graphs=False, runs_batch_jobs=True),
    "tf_serving": Platform("TensorFlow Serving", allows_other_serve_graphs=True, runs_batch_jobs=False),
}


@dataclasses.dataclass(frozen=True)
class Finding:
    rule: str
    status: str
    detail: str
    fix: str = ""

    def __str__(self) -> str:
        line = f"{self.status.upper()}  {self.rule:<16} {self.detail}"
        return f"{line}\n{'':<23}{self.fix}" if self.fix else line


def check(model: SavedModel, platform_name: str) -> list[Finding]:
    platform = PLATFORMS[platform_name]
    graph = servable_graph(model) or model.meta_graphs[0]
    findings = [
        _tags(model, platform),
        _signatures(graph),
        _outer_dimension(graph),
        _ops(graph),
        _devices(graph),
        _files(graph),
        _size(model, platform),
    ]
    return [*findings, _instance_key(graph)] if platform.runs_batch_jobs else findings


def require(model: SavedModel, platform_name: str, subject: str) -> list[Finding]:
    """Returns the warnings. Raises CheckFailed with every rule that failed."""
    findings = check(model, platform_name)
    if failed := [str(finding) for finding in findings if finding.status == FAIL]:
        title = PLATFORMS[platform_name].title
        raise CheckFailed("\n".join([f"{subject} breaks the rules of {title}:", *failed]))
    return [finding for finding in findings if finding.status == WARN]


def check_export(model: SavedModel) -> list[str]:
    """Holds a staged SavedModel to ML Engine's rules, which include those of the other platforms."""
    warnings = require(model, "ml_engine", "the exported model")
    # Most exports never meet a batch job.
    return [f"{found.detail}. {found.fix}" for found in warnings if found.rule != "instance key"]


def servable_graph(model: SavedModel) -> MetaGraph | None:
    """The metagraph that a server without a TPU could run: for choice, the one tagged only `serve`."""
    candidates = [graph for graph in model.meta_graphs if "serve" in graph.tags and "tpu" not in graph.tags]
    return min(candidates, key=lambda graph: (bool(graph.tpu_ops), len(graph.tags)), default=None)


def format_spec(spec: TensorSpec) -> str:
    return f"{spec.dtype} {'of unknown rank' if spec.shape is None else list(spec.shape)}"


def _listed(names: Iterable[str], most: int = 5) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _tags(model: SavedModel, platform: Platform) -> Finding:
    tag_sets = [graph.tags for graph in model.meta_graphs]
    with_serve = sum("serve" in tags for tags in tag_sets)
    if tag_sets.count(("serve",)) == 1 and (with_serve == 1 or platform.allows_other_serve_graphs):
        return Finding("tags", PASS, "one metagraph is tagged just [serve]")
    found = " and ".join(f"[{', '.join(tags)}]" for tags in tag_sets)
    detail = f"SavedModel must contain exactly one metagraph with tag: serve; this one has {found}"
    return Finding("tags", FAIL, detail, _REPAIR if servable_graph(model) else _EXPORT_AGAIN)


def _signatures(graph: MetaGraph) -> Finding:
    if not graph.signatures:
        return Finding("signatures", FAIL, "there is no signature to call", "Save the model with one.")
    if "serving_default" not in graph.signatures:
        fix = "Send signature_name in every request; on Vertex AI that means rawPredict."
        return Finding("signatures", WARN, "there is no serving_default", fix)
    return Finding("signatures", PASS, "serving_default is there")


def _outer_dimension(graph: MetaGraph) -> Finding:
    if graph.hides_fixed_batch:
        detail = "the graph fails on more rows than the batch size that MtfModel.export fixed"
        return Finding("outer dimension", FAIL, detail, _REPAIR)
    fixed = [
        f"{signature_name}/{name} is {format_spec(spec)}"
        for signature_name, signature in graph.signatures.items()
        for name, spec in (*signature.inputs.items(), *signature.outputs.items())
        if spec.shape is not None and spec.shape[:1] != (None,)
    ]
    if fixed:
        fix = "Save the model again with None as the first dimension of every input and output."
        return Finding("outer dimension", FAIL, _listed(fixed), fix)
    return Finding("outer dimension", PASS, "no input or output fixes the batch size")


def _ops(graph: MetaGraph) -> Finding:
    kinds = (
        (graph.tpu_ops, "run only on a TPU", _EXPORT_AGAIN),
        (graph.python_ops, "call Python, which a server lacks", "Replace tf.py_function by TensorFlow ops."),
        (graph.unknown_ops, "are in neither TensorFlow nor TF Text", "Save the model without custom ops."),
    )
    if broken := [(f"ops that {why}: {_listed(ops)}", fix) for ops, why, fix in kinds if ops]:
        details, fixes = zip(*broken, strict=True)
        return Finding("ops", FAIL, "; ".join(details), " ".join(fixes))
    if graph.needs_xla:
        fix = "Start TensorFlow Serving with --xla_cpu_compilation_enabled=true."
        return Finding("ops", WARN, "The graph needs XLA", fix)
    return Finding("ops", PASS, "every op is in TensorFlow or TF Text and runs without Python or a TPU")


def _devices(graph: MetaGraph) -> Finding:
    if graph.device_pins:
        pins = _listed(f"{device} ({count})" for device, count in graph.device_pins.items())
        return Finding("devices", FAIL, f"ops are pinned to {pins}", _REPAIR)
    return Finding("devices", PASS, "no op is pinned to a device that a server may lack")


def _files(graph: MetaGraph) -> Finding:
    if graph.missing_files:
        fix = "Copy the whole directory again, with variables/ and assets/."
        return Finding("files", FAIL, f"missing: {_listed(graph.missing_files)}", fix)
    return Finding("files", PASS, "the variables and assets are there")


def _size(model: SavedModel, platform: Platform) -> Finding:
    size = format_size(model.size_bytes)
    for limit, machines in platform.size_limits:
        if model.size_bytes > limit:
            detail = f"{size} is over the {format_size(limit)} that {platform.title} allows on {machines}"
            return Finding("size", WARN, detail, "Use Vertex AI, or export with --quantize=int8.")
    return Finding("size", PASS, size)


def _instance_key(graph: MetaGraph) -> Finding:
    default = graph.signatures.get("serving_default")
    # T5's `inputs` comes back under its own name too, but detokenized, so it cannot serve as a key.
    if default and any(KEY in name.lower() and name in default.outputs for name in default.inputs):
        return Finding("instance key", PASS, "a key passes through serving_default")
    fix = "For batch prediction jobs, export with --instance_key."
    return Finding("instance key", WARN, "no key passes through, and batch jobs reorder their rows", fix)
