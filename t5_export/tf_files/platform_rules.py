"""What ML Engine, Vertex AI and TensorFlow Serving demand of a SavedModel."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable
from itertools import chain
from typing import TYPE_CHECKING

from t5_export.errors import CheckFailed
from t5_export.runtime.api.signatures import KEY, TensorSpec
from t5_export.system.files import format_size

if TYPE_CHECKING:
    from t5_export.tf_files.saved_model_files import MetaGraph, SavedModelInfo

PASS, WARN, FAIL = "pass", "warn", "fail"
REST_TYPES, TEXT_OPS = "REST types", "text ops"
_REPAIR = "Run `t5-export repair PATH --export_dir=DIR`."
_EXPORT_AGAIN = "Export again from the checkpoint: `t5-export export --model_dir=CHECKPOINT`."
# What TensorFlow Serving's util/json_tensor.cc reads and writes.
_REST_TYPES = frozenset(
    ("string", "bool", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint32", "uint64")
)


@dataclasses.dataclass(frozen=True)
class Platform:
    title: str
    # TensorFlow Serving picks its metagraph by the whole set of tags; the cloud counts every `serve`.
    allows_other_serve_graphs: bool
    # A managed service takes rows of JSON. A server of one's own also takes whole tensors, and gRPC.
    takes_only_json_rows: bool
    needs_instance_key: bool = False  # Vertex AI's batch jobs return each instance beside its prediction.
    size_limits: tuple[tuple[int, str], ...] = ()  # Largest first.


PLATFORMS = {
    "ml_engine": Platform(
        "ML Engine",
        allows_other_serve_graphs=False,
        takes_only_json_rows=True,
        needs_instance_key=True,
        size_limits=((10 * 10**9, "N1 machines"), (500 * 10**6, "mls1 machines")),
    ),
    "vertex": Platform("Vertex AI", allows_other_serve_graphs=False, takes_only_json_rows=True),
    "tf_serving": Platform("TensorFlow Serving", allows_other_serve_graphs=True, takes_only_json_rows=False),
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


def check(model: SavedModelInfo, platform_name: str) -> list[Finding]:
    platform = PLATFORMS[platform_name]
    graph = servable_graph(model) or model.meta_graphs[0]
    findings = [
        _tags(model, platform),
        _signatures(graph),
        _outer_dimension(graph, platform),
        _rest_types(graph, platform),
        _ops(graph),
        _text_ops(graph),
        _devices(graph),
        _files(graph),
        _size(model, platform),
    ]
    return [*findings, _instance_key(graph)] if platform.needs_instance_key else findings


def require(
    model: SavedModelInfo, platform_name: str, subject: str, waived: Collection[str] = ()
) -> list[Finding]:
    """Returns the warnings. Raises CheckFailed with every rule that failed, unless it is `waived`."""
    findings = [
        dataclasses.replace(finding, status=WARN)
        if finding.rule in waived and finding.status == FAIL
        else finding
        for finding in check(model, platform_name)
    ]
    if failed := [str(finding) for finding in findings if finding.status == FAIL]:
        title = PLATFORMS[platform_name].title
        raise CheckFailed("\n".join([f"{subject} breaks the rules of {title}:", *failed]))
    return [finding for finding in findings if finding.status == WARN]


def check_export(model: SavedModelInfo) -> list[str]:
    """Holds a staged SavedModel to ML Engine's rules, which include those of the other platforms."""
    # An ELMo's outputs are float16 only where its user asked for that, and gRPC carries them.
    warnings = require(model, "ml_engine", "the exported model", waived=(REST_TYPES,))
    # Most exports never meet a batch job.
    return [f"{found.detail}. {found.fix}" for found in warnings if found.rule != "instance key"]


def servable_graph(model: SavedModelInfo) -> MetaGraph | None:
    """The metagraph that a server without a TPU could run: for choice, the one tagged only `serve`."""
    candidates = [graph for graph in model.meta_graphs if "serve" in graph.tags and "tpu" not in graph.tags]
    return min(candidates, key=lambda graph: (bool(graph.tpu_ops), len(graph.tags)), default=None)


def format_spec(spec: TensorSpec) -> str:
    return f"{spec.dtype} {'of unknown rank' if spec.shape is None else list(spec.shape)}"


def _listed(names: Iterable[str], most: int = 5) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _tags(model: SavedModelInfo, platform: Platform) -> Finding:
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


def _outer_dimension(graph: MetaGraph, platform: Platform) -> Finding:
    if graph.hides_fixed_batch:
        detail = "the graph fails on more rows than the batch size that MtfModel.export fixed"
        return Finding("outer dimension", FAIL, detail, _REPAIR)
    fixed = _tensors_that(graph, lambda spec: spec.shape is not None and spec.shape[:1] != (None,))
    if not fixed:
        return Finding("outer dimension", PASS, "no input or output fixes the batch size")
    detail = _listed(chain.from_iterable(fixed.values()))
    if platform.takes_only_json_rows:
        fix = "Save the model again with None as the first dimension of every input and output."
        return Finding("outer dimension", FAIL, detail, fix)
    fix = 'Leave --enable_batching off, and send REST requests as "inputs", not "instances".'
    return Finding("outer dimension", WARN, detail, fix)


def _rest_types(graph: MetaGraph, platform: Platform) -> Finding:
    beyond = _tensors_that(graph, lambda spec: spec.dtype not in _REST_TYPES)
    if not beyond:
        return Finding(REST_TYPES, PASS, "every input and output can be written as JSON")
    detail = f"REST cannot carry these: {_listed(chain.from_iterable(beyond.values()))}"
    fix = "Save the model again with dense tensors, cast to float32 or int64"
    if not platform.takes_only_json_rows:
        return Finding(REST_TYPES, WARN, detail, f"{fix}, or call it over gRPC.")
    is_unusable = "serving_default" in beyond or len(beyond) == len(graph.signatures)
    return Finding(REST_TYPES, FAIL if is_unusable else WARN, detail, f"{fix}.")


def _tensors_that(graph: MetaGraph, offends: Callable[[TensorSpec], bool]) -> dict[str, list[str]]:
    """For each signature that has any, its offending inputs and outputs in words."""
    found: dict[str, list[str]] = {}
    for title, signature in graph.signatures.items():
        for name, spec in (*signature.inputs.items(), *signature.outputs.items()):
            if offends(spec):
                found.setdefault(title, []).append(f"{title}/{name} is {format_spec(spec)}")
    return found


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


def _text_ops(graph: MetaGraph) -> Finding:
    if graph.newer_text_ops:
        detail = f"TensorFlow Serving 2.15 to 2.19 lacks {_listed(graph.newer_text_ops)}"
        fix = "Save the model without these ops, or run TensorFlow Serving 2.20 or later yourself."
        return Finding(TEXT_OPS, FAIL, detail, fix)
    return Finding(TEXT_OPS, PASS, "the stock server links every TF Text op that the graph has")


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


def _size(model: SavedModelInfo, platform: Platform) -> Finding:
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
