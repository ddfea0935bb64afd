"""Describes a checkpoint, an export or anyone's SavedModel from its files, without running it."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

from t5_export import sources
from t5_export.artifacts import changes, layout, loading, manifest, publishing
from t5_export.errors import InputError
from t5_export.models.text import MeshOnlyModel
from t5_export.sources.request import SourceRequest
from t5_export.system import downloads, files
from t5_export.tf_files import names as tf_names
from t5_export.tf_files import platform_rules
from t5_export.tf_files.platform_rules import FAIL, Finding, format_spec

DEFAULT_PLATFORM = "vertex"
# Too long for a table; the manifest itself has them.
_BULKY_FIELDS = ("files", "gin_config", "mesh_gin_config", "operative_gin_config")

Table = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Inspection:
    facts: Table  # JSON values.
    table: Table  # The same, as people read it.
    platform: str | None = None
    findings: tuple[Finding, ...] = ()

    @property
    def passed(self) -> bool:
        return all(finding.status != FAIL for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        rules = [dataclasses.asdict(finding) for finding in self.findings]
        return {**self.facts, "platform": self.platform, "rules": rules, "passed": self.passed}

    def __str__(self) -> str:
        lines = list(_lines(self.table))
        if self.platform:
            title = platform_rules.PLATFORMS[self.platform].title
            lines += ["", f"{'Passes' if self.passed else 'Fails'} the rules of {title}:"]
            lines += "\n".join(map(str, self.findings)).split("\n")
        # Names in a stranger's file must not reach the terminal as control codes.
        return "\n".join(line if line.isprintable() else ascii(line)[1:-1] for line in lines)


@downloads.temporary()
def inspect(request: SourceRequest, platform: str | None = None) -> Inspection:
    """`request.model_dir` is the path; the rest of the request matters only for a checkpoint."""
    path = request.model_dir
    if os.path.basename(path) in tf_names.GRAPHS and not files.is_dir(path):
        path = os.path.dirname(path) or "."
    version = _find_export(path)
    if version and (request.vocabulary or request.checkpoint_step != -1):
        flag = "--vocabulary" if request.vocabulary else "--checkpoint_step"
        raise InputError(f"{version} is an export, and {flag} is for a checkpoint.\nLeave it out.")
    if version and layout.is_saved_model(version):
        return _saved_model(version, platform or DEFAULT_PLATFORM)
    facts = _other_export(version) if version else _checkpoint(request)
    findings: tuple[Finding, ...] = ()
    if platform:
        fix = "Export the checkpoint with --target=saved_model."
        findings = (Finding("format", FAIL, f"this is not a SavedModel but: {facts['kind']}", fix),)
    return Inspection(facts, _readable(facts), platform, findings)


def _find_export(path: str) -> str | None:
    """None for a checkpoint, even one with exports below it."""
    if not files.is_dir(path):
        return None
    names = files.list_dir(path)
    if not layout.is_saved_model(path) and any(name.startswith("model.ckpt") for name in names):
        return None
    try:
        return loading.find_version(path)
    except InputError:
        if any(layout.is_triton_model(os.path.join(path, name)) for name in names):
            raise
        return None


def _checkpoint(request: SourceRequest) -> dict[str, Any]:
    model = sources.read(request)
    source = model.source
    return {
        "kind": f"{source.kind} checkpoint",
        "path": source.location,
        "family": model.family,
        "step": source.step,
        "size_bytes": sum(files.size(name) for name in source.files if files.exists(name)),
        "parameters": model.parameter_count,
        "tensors": len(model.tensors),
        "only_the_estimator_engine_runs_it": model.reason if isinstance(model, MeshOnlyModel) else None,
        **_without_bulk(model.describe()),
        "notes": list(map(downloads.origin, source.notes)),
    }


def _other_export(version: str) -> dict[str, Any]:
    facts: dict[str, Any] = {"kind": "ONNX export", "path": version, "size_bytes": files.tree_size(version)}
    model_dir = os.path.dirname(version.rstrip("/") if files.is_remote(version) else os.path.abspath(version))
    if layout.is_triton_model(model_dir):
        facts |= {"kind": "Triton model", "model": os.path.basename(model_dir)}
        facts["versions"] = [os.path.basename(path) for path in publishing.versions(model_dir)]
    return {**facts, "manifest": _without_bulk(manifest.read(version) or {})}


def _saved_model(version: str, platform: str) -> Inspection:
    from t5_export.tf_files import saved_model_files

    model = saved_model_files.describe(version)
    head = {"kind": "SavedModel", "path": version, "size_bytes": model.size_bytes}
    record = {"manifest": _without_bulk(manifest.read(version) or {}) or None}
    table = _readable(head)
    for number, graph in enumerate(model.meta_graphs, 1):
        table[f"metagraph {number}"] = {
            "tags": graph.tags or "none",
            "written by": f"TensorFlow {graph.tensorflow_version}",
            "ops": f"{graph.op_count:,}",
            "TPU-only ops": graph.tpu_ops or "none",
            "Python-only ops": graph.python_ops or "none",
            "unknown ops": graph.unknown_ops or "none",
            "device pins": tuple(graph.device_pins) or "none",
            **{
                f"signature {name}": {
                    f"{side} {tensor}": format_spec(spec)
                    for side, specs in (("input ", signature.inputs), ("output", signature.outputs))
                    for tensor, spec in specs.items()
                }
                for name, signature in graph.signatures.items()
            },
        }
    facts = {**head, "meta_graphs": [dataclasses.asdict(graph) for graph in model.meta_graphs], **record}
    findings = tuple(platform_rules.check(model, platform))
    return Inspection(facts, table | _readable(record), platform, findings)


def _without_bulk(fields: Table) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in _BULKY_FIELDS}


def _readable(facts: Table) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for name, value in facts.items():
        if name == "size_bytes":
            table["size"] = files.format_size(value)
        elif name == "parameters" and isinstance(value, int):
            table[name] = f"{value:,}"
        elif name == "checks" and isinstance(value, list):
            table |= {str(check.get("name")): check.get("detail") for check in value if type(check) is dict}
        elif name == "adapters" and isinstance(value, list):
            continue  # Their defaults. The manifest's other entry of that name lists them.
        elif name in ("encoder", "decoder") and isinstance(value, Mapping) and "layers" in value:
            table[name] = _readable(changes.folded(value))
        elif value not in (None, "", [], {}):
            table[name] = _readable(value) if isinstance(value, Mapping) else value
    return table


def _lines(table: Table, indent: str = "") -> Iterator[str]:
    plain = [str(name) for name, value in table.items() if not isinstance(value, Mapping)]
    width = max(map(len, plain), default=0)
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield f"{indent}{name}"
            yield from _lines(value, indent + "  ")
        else:
            text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else value
            yield f"{indent}{name!s:<{width}}  {text}"
