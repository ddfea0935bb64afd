"""Checks a published export again: its files always, and its answers if the checkpoint is at hand."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from t5_export import sources, verification
from t5_export.artifacts import layout, loading, manifest
from t5_export.errors import InputError
from t5_export.models.decoding import Decoding, of_policy
from t5_export.models.text import Seq2SeqModel
from t5_export.pipeline.settings import ExportJob
from t5_export.runtime import backends, versions
from t5_export.runtime.api.calls import Placement
from t5_export.runtime.api.options import Policy
from t5_export.runtime.backends.seam import BackendError
from t5_export.system import downloads, progress, text_lines
from t5_export.verification import seq2seq
from t5_export.verification.report import Check, Report
from t5_export.verification.settings import QualityGate, VerificationSettings

_FIRST_FORMAT_WITH_RANK = 2


@downloads.temporary()
def verify(path: str, job: ExportJob, placement: Placement) -> list[Report]:
    try:
        backends.chosen(placement)
    except BackendError as error:
        raise InputError(f"{error}.") from error
    version = downloads.local_directory(loading.find_version(path))
    record = manifest.read(version)
    if record is None:
        raise InputError(
            f"{version} has no t5_export manifest.\nUse `inspect` for other people's SavedModels."
        )
    damaged = manifest.damaged_files(version, record)
    detail = "; ".join(damaged) or f"all {len(record['files'])} have their recorded hashes"
    is_whole = bool(record["files"]) and not damaged
    reports = [Report("its manifest", (Check("files", is_whole, detail),), is_independent=False)]
    if damaged and not _loads(version):
        return reports
    if job.settings.model_dir:
        reports.append(_compare(version, record, job, _settings(version, record, job, placement)))
    elif placement.device != "cpu":
        with progress.stage("Verifying"):
            reports.append(seq2seq.against_cpu(version, _settings(version, record, job, placement)))
    return reports


def _loads(version: str) -> bool:
    """An export whose Dockerfile was adapted still has answers to compare."""
    try:
        versions.Contents.checked(version).check()
    except versions.DamagedExport:
        return False
    return True


@contextlib.contextmanager
def _reading_the_manifest(version: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"the manifest of {version} is damaged: {error!r:.120}.\nExport again.") from error


def _settings(
    version: str, record: dict[str, Any], job: ExportJob, placement: Placement
) -> VerificationSettings:
    if (placement.device != "cpu" or placement.cache_tokens) and layout.is_saved_model(version):
        flag = "--cache_tokens" if placement.cache_tokens else "--device"
        raise InputError(f"{version} is a SavedModel, and {flag} is for ONNX exports.\nLeave it out.")
    with _reading_the_manifest(version):
        gate = record["quality_gate"] and QualityGate(**record["quality_gate"])
    if placement.dtype == "bfloat16":  # Where "auto" chooses it, the export has a gate of its own.
        gate = gate or job.settings.quality_gate
    has_rank = record["format_version"] >= _FIRST_FORMAT_WITH_RANK
    return VerificationSettings(
        text_lines.as_lines(job.settings.verify_inputs), gate, has_rank, placement, job.settings.oracle
    )


def _compare(version: str, record: dict[str, Any], job: ExportJob, checks: VerificationSettings) -> Report:
    request = job.source_request
    if request.checkpoint_step == -1 and record.get("source", {}).get("step") is not None:
        request = dataclasses.replace(request, checkpoint_step=record["source"]["step"])
    model = sources.read(request)
    if model.family != record.get("family"):
        raise InputError(
            f"{version} was not exported from a model like {request.model_dir}.\nCheck --model_dir."
        )
    with _reading_the_manifest(version):
        is_text = "defaults" in record.get("decoding", {})
        decoding = of_policy(Policy.from_json(record["decoding"])) if is_text else Decoding()
        engine = manifest.Engine(record["engine"])
        stored = _adapters_decoding(record)
    if unknown := [name for name, _ in request.adapters if name not in stored]:
        has = f"Its adapters are {', '.join(stored)}." if stored else "Leave --adapter out."
        raise InputError(f"{version} has no adapter {unknown[0]}.\n{has}")
    if isinstance(model, Seq2SeqModel):
        model = dataclasses.replace(model.base.with_decoding(decoding), adapters=model.adapters)
        model = model.with_adapters_decoding(stored)
    else:
        model = model.with_decoding(decoding)
    with progress.stage("Verifying"):
        report = verification.verify(model, version, engine, checks)
    if passed_over := [name for name in stored if name not in dict(request.adapters)]:
        caveat = f"These adapters were not checked, for want of --adapter: {', '.join(passed_over)}."
        return dataclasses.replace(report, caveat=f"{report.caveat} {caveat}".strip(), is_independent=False)
    return report


def _adapters_decoding(record: dict[str, Any]) -> dict[str, Decoding]:
    if "adapters" not in record:
        return {}
    policy = Policy.from_json(record["decoding"])
    return {
        name: of_policy(
            dataclasses.replace(policy, defaults=policy.defaults_of(name), sequence_bias=own["sequence_bias"])
        )
        for name, own in record["adapters"].items()
    }
