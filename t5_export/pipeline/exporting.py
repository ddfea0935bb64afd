"""Read, write, verify, publish."""

import concurrent.futures
import contextlib
import dataclasses
import errno
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from typing import Any

from t5_export import exporters, sources, verification
from t5_export.artifacts import manifest, publishing
from t5_export.errors import CheckFailed, ExportError, InputError
from t5_export.exporters.base import Exporter, Plan, Writer
from t5_export.models.base import Source, SourceModel
from t5_export.models.decoding import as_meant
from t5_export.models.text import Seq2SeqModel
from t5_export.pipeline.draft import with_draft
from t5_export.pipeline.export_dir import check_export_dir
from t5_export.pipeline.result import ExportResult
from t5_export.pipeline.settings import ExportJob, check_types
from t5_export.system import downloads, files, isolation, packages, progress, resources, text_lines
from t5_export.verification.report import Report
from t5_export.verification.settings import VerificationSettings
from t5_export.verification.verifier import Verifier

# A library that fails to write reports it in its own way, so the disk itself is asked.
_FULL_DISK_BYTES = 2**20
# A version that was checked without one of these is not reused once it is installed.
_ORACLE_PACKAGES = ("torch", "transformers", "peft", "sentence-transformers", "flax", "orbax-checkpoint")


@packages.explaining_a_light_install()
@downloads.temporary()
def run(job: ExportJob, live_model: Any = None) -> ExportResult:
    settings = job.settings
    if not settings.export_dir or (not settings.model_dir and live_model is None):
        raise InputError(
            "an export needs a model and a place to go.\n"
            "Pass --model_dir and --export_dir, or --gin_file=export.gin for their defaults."
        )
    if exporters.target_of(settings.target, settings.exporter, job.configured_exporters) == "saved_model":
        if settings.draft:
            raise InputError("a SavedModel cannot have a draft.\nAdd --target=onnx, or leave --draft out.")
        if settings.adapters:
            raise InputError(
                "a SavedModel cannot keep adapters apart.\n"
                "Add --target=onnx, or export each one merged, with --weights in place of --adapter."
            )
        packages.require_tensorflow()  # Now, and not after a download.
    with contextlib.closing(verification.start_ahead(job.source_request, settings.oracle)) as head_start:
        return _export(job, live_model, head_start)


def _export(job: ExportJob, live_model: Any, head_start: isolation.Worker) -> ExportResult:
    settings = job.settings
    inputs = text_lines.as_lines(settings.verify_inputs)
    with progress.stage(f"Reading {settings.model_dir or 'the live model'}"):
        model = sources.read(job.source_request, live_model).with_decoding(as_meant(settings.decoding))
        progress.say(f"  chose {_checkpoint_of(model.source)}")
    if settings.draft:
        with progress.stage(f"Reading the draft {settings.draft}"):
            model = with_draft(model, settings.draft)
    job.refuse_idle_settings(model)
    others = (
        [model.draft, *(x.model for x in model.adapters.values())] if isinstance(model, Seq2SeqModel) else []
    )
    for read in filter(None, (model, *others)):
        check_export_dir(settings.export_dir, read.source)
    exporter, plan = _plan(job, model)
    gate = settings.quality_gate if plan.is_quantized else None
    checks = VerificationSettings(inputs, gate, oracle=settings.oracle)
    destination = exporter.destination(settings.export_dir)
    fingerprint = _fingerprint(model, exporter, checks)
    if settings.reuse and (version := _reusable(destination, fingerprint)):
        return ExportResult.of(version, destination.reported_path(version), reused=True)
    with destination.staging() as staged, _naming_a_full_disk(staged, settings.export_dir):
        with contextlib.closing(verification.verifier_for(model, checks, head_start)) as verifier:
            record, hashes, report = _first_verified(plan, staged, verifier)
        if _fingerprint(model, exporter, checks) != fingerprint:
            raise InputError(
                f"the files of {model.source.location} changed during the export.\n"
                "Wait until training has finished writing them, or export a copy."
            )
        manifest.write(
            staged,
            {
                **_provenance(model, exporter),
                **record,
                "notes": [*map(downloads.origin, model.source.notes), *record["notes"]],
                "verification": report.to_json(),
                "quality_gate": checks.gate and dataclasses.asdict(checks.gate),
                "gin_config": job.gin_config,
                "fingerprint": fingerprint,
            },
            hashes,
        )
        version = destination.publish(staged)
    # The stored report has no quotations.
    return dataclasses.replace(ExportResult.of(version, destination.reported_path(version)), report=report)


def _checkpoint_of(source: Source) -> str:
    step = "" if source.step is None else f"step {source.step} in "
    overlay = f", with {source.weights} over it" if source.weights else ""
    return downloads.origin(f"{step}{source.directory}{overlay}")


def _plan(job: ExportJob, model: SourceModel) -> tuple[Exporter, Plan]:
    settings = job.settings
    exporter = exporters.choose(
        model.family,
        settings.exporter,
        job.configured_exporters,
        settings.target,
        settings.engine,
        quantize=settings.quantize,
        instance_key=settings.instance_key,
        portable=settings.portable,
    )
    check_types(exporter)
    plan = exporter.plan(model)
    others = [*filter(None, [settings.exporter]), *job.configured_exporters]
    notes = (*exporters.notes_on_unused(exporter, others), *plan.notes)
    return exporter, dataclasses.replace(plan, notes=notes)


def _first_verified(
    plan: Plan, staged: str, verifier: Verifier
) -> tuple[dict[str, Any], dict[str, str], Report]:
    """Leaves in `staged` the first artifact that passes. Returns its record, hashes and report."""
    notes = list(plan.notes)
    refusals: list[Report] = []
    for writer in plan.writers:
        engine = manifest.Engine(writer.engine)
        try:
            disk, memory = writer.needs()
            resources.require(staged, disk, memory)
            verifier.prepare(engine, writer.loader, memory)
            with progress.stage(f"Writing the {writer.engine} graph"):
                run = verifier.run_in_loader if writer.leaves_no_state else isolation.run
                record = run(_write, writer, staged)
        except InputError:
            if not refusals:
                raise
            break  # A fall-back that cannot be written must not hide why it was needed.
        with progress.stage("Verifying"), concurrent.futures.ThreadPoolExecutor(1) as meanwhile:
            hashes = meanwhile.submit(manifest.hashes, staged)
            report = verifier.verify(staged, engine)
        if report.passed:
            if refusals and writer.engine != plan.writers[0].engine:
                causes = "; ".join(f"{check.name}: {check.detail}" for check in refusals[0].failures)
                notes.append(f"The {plan.writers[0].engine} graph was set aside: {causes}.")
            return (
                record | {"engine": writer.engine, "notes": notes + record["notes"]},
                hashes.result(),
                report,
            )
        progress.say(f"  refused: {'; '.join(check.finding for check in report.failures)}")
        refusals.append(report)
        shutil.rmtree(staged)
        os.mkdir(staged)
    fix = (
        "Use more bits, or relax the QualityGate bindings if this loss is acceptable."
        if refusals[-1].is_loss
        else "If the checkpoint is sound, this is a bug in t5_export: please report it with the lines above."
    )
    raise CheckFailed(
        f"the export does not give the checkpoint's answers, so nothing was published.\n{refusals[-1]}\n{fix}"
    )


def _write(writer: Writer, staged: str) -> dict[str, Any]:
    written = writer.write(staged)
    signatures = {name: str(signature) for name, signature in written.signatures.items()}
    return {"notes": list(written.notes), "signatures": signatures}


@contextlib.contextmanager
def _naming_a_full_disk(staged: str, export_dir: str) -> Iterator[None]:
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        is_full = os.strerror(errno.ENOSPC) in str(error)
        if is_full or shutil.disk_usage(os.path.dirname(staged)).free < _FULL_DISK_BYTES:
            raise InputError(
                f"the disk filled up while exporting to {export_dir}, and nothing was published.\n"
                "Free some space or choose another --export_dir."
            ) from error
        raise


def _provenance(model: SourceModel, exporter: Exporter) -> dict[str, Any]:
    source = model.source
    return {
        "family": model.family,
        "target": exporter.target,
        "exporter": {"name": type(exporter).__name__, **dataclasses.asdict(exporter)},
        "source": {
            "kind": source.kind,
            "location": source.location,
            "step": source.step,
            "weights": source.weights and downloads.origin(source.weights),
        },
        **model.describe(),
    }


def _fingerprint(model: SourceModel, exporter: Exporter, checks: VerificationSettings) -> str:
    """Changes whenever the source's files, the settings or the software do."""
    try:
        paths = map(downloads.origin, model.source.files)
        stamps = [(path, files.size(path), files.modified_ns(path)) for path in paths]
    except OSError as error:
        raise InputError(
            f"{error.filename} disappeared during the export: training may have deleted an old checkpoint.\n"
            "Export a newer step, or a copy."
        ) from error
    software = [manifest.package_versions(), *map(packages.version, _ORACLE_PACKAGES)]
    everything = [_provenance(model, exporter), stamps, repr(checks), software]
    return hashlib.sha256(json.dumps(everything).encode()).hexdigest()


def _reusable(destination: publishing.Destination, fingerprint: str) -> str | None:
    # Only the newest counts, since that is the one a server would load.
    for version in publishing.versions(destination.versions_dir)[-1:]:
        record = manifest.read(version)
        if (
            record
            and record.get("fingerprint") == fingerprint
            and not manifest.damaged_files(version, record)
        ):
            return version
    return None
