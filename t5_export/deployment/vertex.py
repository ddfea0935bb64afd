"""The gcloud commands that take a SavedModel to Vertex AI."""

import dataclasses
import os
import re
import shlex
import shutil
import subprocess
import time

from t5_export.errors import ExportError, InputError
from t5_export.system import files, progress
from t5_export.tf_files import names as tf_names

_PREBUILT_IMAGE = "{}-docker.pkg.dev/vertex-ai/prediction/tf2-cpu.2-15:latest"
_TF_SERVING_IMAGE = "docker.io/tensorflow/serving:2.19.0"
_SERVED_NAME = "t5"
_REST_PORT = 8080
_NEAREST_REGISTRY = {
    "europe": "europe",
    "me": "europe",
    "africa": "europe",
    "asia": "asia",
    "australia": "asia",
}
_WILDCARDS = "*?[]"  # gcloud storage expands these in any path.


class GcloudFailed(ExportError):
    exit_status = 1


@dataclasses.dataclass(frozen=True)
class Upload:
    bucket: str
    region: str = "us-central1"
    project: str | None = None
    display_name: str = "t5"
    container: str = "prebuilt"  # Or "tf_serving".
    container_image: str | None = None
    deploy: bool = False
    endpoint: str | None = None  # None creates one.
    machine_type: str = "n1-standard-4"
    min_replicas: int = 1
    max_replicas: int | None = None  # None is as many as min_replicas.

    def __post_init__(self) -> None:
        if not re.fullmatch(r"gs://[a-z0-9][a-z0-9._-]+(/[^\x00-\x1f#*?\[\]]*)?", self.bucket or ""):
            given = f", not {self.bucket!r}" if self.bucket else ""
            raise InputError(
                f"--bucket must be a Cloud Storage path without wildcards{given}.\n"
                "Pass, for example, --bucket=gs://my-bucket/models."
            )
        if not re.fullmatch(r"[a-z]+-[a-z]+[0-9]+", self.region):
            raise InputError(f"{self.region!r} is not a region.\nPass, for example, --region=europe-west4.")
        if not 1 <= len(self.display_name) <= 128 or not self.display_name.isprintable():
            raise InputError("--display_name must be one line of 1 to 128 characters.")
        if self.endpoint is not None and not re.fullmatch(r"\w[\w/-]*", self.endpoint, re.ASCII):
            raise InputError(
                f"{self.endpoint!r} is not an endpoint's id.\n`gcloud ai endpoints list` shows the ids."
            )
        if self.min_replicas < 1 or (self.max_replicas is not None and self.max_replicas < self.min_replicas):
            raise InputError("--min_replicas must be at least 1, and --max_replicas at least as many.")
        if (self.min_replicas > 1 or self.max_replicas) and not (self.deploy or self.endpoint):
            raise InputError("replicas belong to a deployment.\nAdd --deploy, or --endpoint=ID.")


@dataclasses.dataclass(frozen=True)
class Step:
    label: str
    arguments: tuple[str, ...]  # After `gcloud`.

    def __str__(self) -> str:
        return shlex.join(("gcloud", *self.arguments))


@dataclasses.dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]
    artifact: str
    model_id: str
    endpoint_id: str | None


def plan(version: str, upload: Upload) -> Plan:
    """The ids are chosen here, not by the cloud, so that a dry run prints commands that run as they are."""
    source = _source_url(version)
    words = re.sub(r"[^a-z0-9]+", "-", upload.display_name.lower()).lstrip("-0123456789")[:40].rstrip("-")
    model_id = f"{words or 'model'}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}"
    # A directory of its own: TensorFlow Serving would serve the highest of any other versions beside it.
    parent = f"{upload.bucket.rstrip('/')}/{model_id}"
    artifact = f"{parent}/1"
    graph = tf_names.graph_in(version) or tf_names.GRAPH
    project = (f"--project={upload.project}",) if upload.project else ()
    common = (f"--region={upload.region}", *project, f"--display-name={upload.display_name}")
    all_but_graph = ("--recursive", "--no-ignore-symlinks", f"--exclude=^{re.escape(graph)}$")
    model = (*common, f"--model-id={model_id}", *_container(upload, parent, artifact))
    steps = [
        Step("Copying the weights", ("storage", "rsync", source, artifact, *all_but_graph, *project)),
        # A bucket has no rename, and a server takes the model for whole once this file is there.
        Step("Copying the graph", ("storage", "cp", f"{source}/{graph}", f"{artifact}/{graph}", *project)),
        Step("Uploading the model", ("ai", "models", "upload", *model)),
    ]
    endpoint_id = upload.endpoint or (model_id if upload.deploy else None)
    if endpoint_id and not upload.endpoint:
        creation = ("ai", "endpoints", "create", *common, f"--endpoint-id={endpoint_id}")
        steps.append(Step("Creating the endpoint", creation))
    if endpoint_id:
        deployment = (
            f"--model={model_id}",
            f"--machine-type={upload.machine_type}",
            f"--min-replica-count={upload.min_replicas}",
            f"--max-replica-count={upload.max_replicas or upload.min_replicas}",
            "--traffic-split=0=100",
        )
        steps.append(
            Step("Deploying", ("ai", "endpoints", "deploy-model", endpoint_id, *common, *deployment))
        )
    return Plan(tuple(steps), artifact, model_id, endpoint_id)


def execute(steps: tuple[Step, ...]) -> None:
    gcloud = shutil.which("gcloud")
    if gcloud is None:
        raise InputError(
            "gcloud is not on PATH.\n"
            "Install the Google Cloud CLI and run `gcloud auth login`, or pass --dry_run for the commands."
        )
    for done, step in enumerate(steps):
        with progress.stage(step.label):
            status, message = _run([gcloud, *step.arguments, "--quiet"])
        if status:
            lines = [f"{step.label} failed: gcloud ended with status {status}.", *message]
            lines += ["Once the cause is mended, these commands finish the job:", *map(str, steps[done:])]
            raise GcloudFailed("\n".join(lines))


def _run(command: list[str]) -> tuple[int, list[str]]:
    """Shows gcloud's progress as it comes, and keeps its error for ours."""
    message: list[str] = []
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        assert process.stdout
        for line in map(str.rstrip, process.stdout):
            if message or line.startswith("ERROR"):
                message.append(line)
            elif line.strip(". "):
                progress.say(f"  {line}")
    if not process.returncode:
        for line in message:
            progress.say(f"  {line}")
    return process.returncode, message


def _source_url(version: str) -> str:
    source = version.removeprefix("file://")
    if files.is_remote(source) and not source.startswith("gs://"):
        raise InputError(f"gcloud cannot read {version}.\nCopy it to a local directory first.")
    source = source.rstrip("/") if files.is_remote(source) else os.path.abspath(source)
    if any(character in source for character in _WILDCARDS):
        raise InputError(
            f"gcloud would expand the wildcard in {source}.\nMove the export to a path without {_WILDCARDS}."
        )
    return source


def _container(upload: Upload, parent: str, artifact: str) -> tuple[str, ...]:
    if upload.container == "prebuilt":
        registry = _NEAREST_REGISTRY.get(upload.region.split("-")[0], "us")
        image = upload.container_image or _PREBUILT_IMAGE.format(registry)
        return (f"--container-image-uri={image}", f"--artifact-uri={artifact}")
    # Vertex AI, not the shell, fills in $(AIP_STORAGE_URI).
    arguments = (
        f"--model_name={_SERVED_NAME},--model_base_path=$(AIP_STORAGE_URI),--rest_api_port={_REST_PORT}"
    )
    return (
        f"--container-image-uri={upload.container_image or _TF_SERVING_IMAGE}",
        f"--artifact-uri={parent}",
        "--container-command=/usr/bin/tensorflow_model_server",
        f"--container-args={arguments},--file_system_poll_wait_seconds=0",
        f"--container-ports={_REST_PORT}",
        f"--container-predict-route=/v1/models/{_SERVED_NAME}:predict",
        f"--container-health-route=/v1/models/{_SERVED_NAME}",
    )
