"""Rewrites anyone's SavedModel so that it keeps the platforms' rules, with no checkpoint at hand."""

import dataclasses
import os
import shutil
import tempfile
from typing import TYPE_CHECKING, Any

from t5_export.artifacts import layout, loading, manifest
from t5_export.artifacts.publishing import Destination
from t5_export.errors import CheckFailed, InputError
from t5_export.system import downloads, files, isolation, progress, resources
from t5_export.tf_files import names as tf_names
from t5_export.tf_files import platform_rules
from t5_export.verification.report import Report

if TYPE_CHECKING:
    from t5_export.tf_files.saved_model_files import MetaGraph, SavedModelInfo

_STRICTEST = "ml_engine"
_MENDABLE = ("tags", "devices")
# Beyond mending, but no reason to refuse: over gRPC, or on a newer server, the repaired model works.
_WAIVED = (platform_rules.REST_TYPES, platform_rules.TEXT_OPS)
# These describe the old graph file.
_NOT_COPIED = (*tf_names.GRAPHS, tf_names.FINGERPRINT)


@dataclasses.dataclass(frozen=True)
class Probes:
    """What the user wants the two models compared on, beside the built-in inputs."""

    texts: tuple[str, ...] = ()
    request_files: tuple[str, ...] = ()  # Each holds the JSON of one predict request.


@dataclasses.dataclass(frozen=True)
class Repair:
    path: str
    changes: tuple[str, ...]
    report: Report

    def __str__(self) -> str:
        changes = self.changes or ("Nothing needed repair: this is a copy.",)
        return "\n".join([*changes, str(self.report)])


@downloads.temporary()
def repair(path: str, export_dir: str, probes: Probes | None = None) -> Repair:
    original = loading.find_version(path)
    if not layout.is_saved_model(original):
        raise InputError(f"{original} is not a SavedModel.\nOnly SavedModels need `repair`.")
    if (_real(export_dir) + "/").startswith(_real(original) + "/"):
        raise InputError(
            f"{export_dir} is inside the original, which is never modified.\nChoose another --export_dir."
        )
    original = downloads.local_directory(original)
    record = manifest.read(original)
    if record and (damaged := manifest.damaged_files(original, record)):
        raise CheckFailed(f"{original} is damaged: {'; '.join(damaged)}.\nCopy it again, or export again.")
    destination = Destination(export_dir)
    with destination.staging() as staged:
        size = files.tree_size(original)
        resources.require(staged, disk=size, memory=size)
        changes, report = isolation.run(_rewrite_and_compare, original, staged, probes or Probes())
        if not report.passed:
            raise CheckFailed(f"the repaired model does not answer as the original does.\n{report}")
        account = {
            "original": downloads.origin(original),
            "changes": changes,
            "comparison": report.to_json(),
        }
        manifest.write(staged, {**(record or {"target": "saved_model"}), "repair": account})
        return Repair(destination.publish(staged), tuple(changes), report)


def _real(path: str) -> str:
    path = path.removeprefix("file://")
    return path.rstrip("/") if files.is_remote(path) else os.path.realpath(path)


def _rewrite_and_compare(original: str, staged: str, probes: Probes) -> tuple[list[str], Report]:
    from t5_export.deployment import same_answers
    from t5_export.tf_files import saved_model_files

    model = saved_model_files.describe(original)
    kept = _graph_to_keep(model)
    requests = same_answers.read_requests(probes.request_files, kept.signatures)
    with progress.stage("Rewriting the model"):
        changes = _rewrite(model, kept, staged)
        if kept.hides_fixed_batch:
            _lift_batch_size(staged)
            changes.append("Lifted the fixed batch size.")
    repaired = saved_model_files.describe(staged)
    for warning in platform_rules.require(repaired, _STRICTEST, "the repaired model", _WAIVED):
        if warning.rule in _WAIVED:
            progress.say(str(warning))
    with progress.stage("Comparing its answers with the original's"):
        return changes, same_answers.compare(original, kept, staged, probes.texts, requests)


def _graph_to_keep(model: "SavedModelInfo") -> "MetaGraph":
    kept = platform_rules.servable_graph(model)
    if kept is None or kept.tpu_ops:
        is_tpu = any(graph.tpu_ops or "tpu" in graph.tags for graph in model.meta_graphs)
        raise CheckFailed(
            f"{model.directory} holds {'only a TPU graph' if is_tpu else 'no graph tagged serve'}, "
            "which cannot be repaired.\n"
            "It must be exported again from the checkpoint: `t5-export export --model_dir=CHECKPOINT`."
        )
    # As it will be once the batch size is lifted, which rewrites the shapes too.
    signatures = {} if kept.hides_fixed_batch else kept.signatures
    alone = dataclasses.replace(kept, hides_fixed_batch=False, signatures=signatures)
    mendable = (*_MENDABLE, "signatures") if kept.hides_fixed_batch else _MENDABLE
    findings = platform_rules.check(dataclasses.replace(model, meta_graphs=(alone,)), _STRICTEST)
    if beyond := [
        f for f in findings if f.status == platform_rules.FAIL and f.rule not in mendable + _WAIVED
    ]:
        raise CheckFailed("\n".join([f"{model.directory} cannot be repaired:", *map(str, beyond)]))
    return kept


def _rewrite(model: "SavedModelInfo", kept: "MetaGraph", staged: str) -> list[str]:
    from t5_export.tf_files import saved_model_files

    for name in files.walk(model.directory):
        if name not in _NOT_COPIED:
            files.copy(os.path.join(model.directory, name), os.path.join(staged, name))
    proto = saved_model_files.read_proto(model.directory)
    changes = []
    for index, graph in reversed(list(enumerate(model.meta_graphs))):
        if graph is not kept:
            del proto.meta_graphs[index]
            changes.append(f"Dropped the metagraph tagged [{', '.join(graph.tags)}].")
    [meta_graph] = proto.meta_graphs
    if kept.tags != ("serve",):
        meta_graph.meta_info_def.tags[:] = ["serve"]
        changes.append(f"Changed the tags from [{', '.join(kept.tags)}] to [serve].")
    variables = (node.variable for node in meta_graph.object_graph_def.nodes if node.HasField("variable"))
    placed: list[Any] = [*saved_model_files.nodes(meta_graph), *variables]
    for holder in placed:
        if saved_model_files.is_pinned(holder.device):
            holder.device = ""
    if kept.device_pins:
        changes.append(f"Cleared {sum(kept.device_pins.values())} pins to {', '.join(kept.device_pins)}.")
    with open(os.path.join(staged, tf_names.GRAPH), "wb") as stream:
        stream.write(proto.SerializeToString(deterministic=True))
    return changes


def _lift_batch_size(staged: str) -> None:
    from t5_export.tf_files import batch_lifting

    with tempfile.TemporaryDirectory(dir=os.path.dirname(staged)) as scratch:
        fixed = os.path.join(scratch, "fixed")
        os.rename(staged, fixed)
        os.mkdir(staged)
        batch_lifting.lift(fixed, staged)
        # Lifting writes the graph and its variables anew. Whatever else the original held stays.
        for name in files.walk(fixed):
            target = os.path.join(staged, name)
            if not name.startswith(("variables/", *_NOT_COPIED)) and not os.path.exists(target):
                os.makedirs(os.path.dirname(target), exist_ok=True)
                shutil.move(os.path.join(fixed, name), target)
