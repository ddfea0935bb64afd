"""What the user asks of `upload`, the container that will serve the export, and gcloud's commands for it."""

import dataclasses
import datetime
import os
import re

from t5_export.artifacts import layout
from t5_export.deployment import gcloud
from t5_export.deployment.gcloud import Step
from t5_export.errors import InputError
from t5_export.system import files
from t5_export.tf_files import names as tf_names

_ACCOUNT = re.compile(
    r"(projects/[\w.:-]+/serviceAccounts/)?\w[\w.-]*@[\w.-]+\.gserviceaccount\.com", re.ASCII
)
_TF_SERVING_SOURCE = os.path.join(os.path.dirname(__file__), "tf_serving_image")
_REPOSITORY = "t5-export"
_SERVED_NAME = "t5"
_PORT = 8080
_REQUEST_MILLISECONDS = 60_000  # What a shared endpoint allows. TensorFlow Serving's own default is half.
_WILDCARDS = "*?[]"  # gcloud storage expands these in any path.


@dataclasses.dataclass(frozen=True)
class Upload:
    bucket: str
    region: str = "us-central1"
    project: str | None = None
    display_name: str = "t5"
    container: str | None = None  # "tf_serving" or "onnx". None chooses.
    container_image: str | None = None
    build_service_account: str | None = None  # None is the project's default for Cloud Build.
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
        if self.project and not re.fullmatch(r"([a-z0-9.-]+:)?[a-z0-9][a-z0-9-]*", self.project):
            raise InputError(
                f"{self.project!r} is not a project's id.\n`gcloud projects list` shows the ids."
            )
        if not 1 <= len(self.display_name) <= 128 or not self.display_name.isprintable():
            raise InputError("--display_name must be one line of 1 to 128 characters.")
        if self.endpoint is not None and not re.fullmatch(r"\w[\w/-]*", self.endpoint, re.ASCII):
            raise InputError(
                f"{self.endpoint!r} is not an endpoint's id.\n`gcloud ai endpoints list` shows the ids."
            )
        if self.build_service_account is not None and not _ACCOUNT.fullmatch(self.build_service_account):
            raise InputError(
                f"{self.build_service_account!r} is not a service account's email address.\n"
                "`gcloud iam service-accounts list` shows the addresses."
            )
        if self.min_replicas < 1 or (self.max_replicas is not None and self.max_replicas < self.min_replicas):
            raise InputError("--min_replicas must be at least 1, and --max_replicas at least as many.")
        if (self.min_replicas > 1 or self.max_replicas) and not (self.deploy or self.endpoint):
            raise InputError("replicas belong to a deployment.\nAdd --deploy, or --endpoint=ID.")
        if self.machine_type != Upload.machine_type and not (self.deploy or self.endpoint):
            raise InputError("--machine_type belongs to a deployment.\nAdd --deploy, or --endpoint=ID.")
        if self.build_service_account and self.container_image:
            raise InputError("no image is built, so --build_service_account has no effect.\nLeave it out.")

    @property
    def project_flag(self) -> tuple[str, ...]:
        return (f"--project={self.project}",) if self.project else ()


@dataclasses.dataclass(frozen=True)
class Container:
    name: str  # As --container has it.
    image: str
    flags: tuple[str, ...]  # Of `gcloud ai models upload`.
    preparation: tuple[Step, ...]
    remark: str  # What it is and how long it lasts, for the user.
    files_url: str | None = None  # None where the image holds the model.


def _container_for(version: str, upload: Upload, model_id: str) -> Container:
    name = "tf_serving" if layout.is_saved_model(version) else "onnx"
    if upload.container not in (None, name):
        raise InputError(
            f"{version} needs the {name} container, not {upload.container}.\nLeave out --container."
        )
    return (_onnx if name == "onnx" else _tf_serving)(version, upload, model_id)


def _tf_serving(version: str, upload: Upload, model_id: str) -> Container:
    # A directory of its own: no server is watching it yet, and it holds no other version to prefer.
    parent = f"{upload.bucket.rstrip('/')}/{model_id}"
    url = f"{parent}/1"
    steps = _copy(version, url, upload)
    if image := upload.container_image:
        remark = _own_image(image)
    else:
        image = _image_name(upload, "tensorflow-serving")
        steps = (*_build(_TF_SERVING_SOURCE, image, upload), *steps)
        remark = "Stock TensorFlow Serving, copied to your Artifact Registry."
    arguments = (
        f"--model_name={_SERVED_NAME}",
        "--model_base_path=$(AIP_STORAGE_URI)",  # Vertex AI, not the shell, fills this in.
        f"--rest_api_port={_PORT}",
        f"--rest_api_timeout_in_ms={_REQUEST_MILLISECONDS}",
        "--file_system_poll_wait_seconds=0",
    )
    flags = (
        f"--artifact-uri={parent}",
        "--container-command=/usr/bin/tensorflow_model_server",
        f"--container-args={','.join(arguments)}",
        *_routes(f"/v1/models/{_SERVED_NAME}:predict", f"/v1/models/{_SERVED_NAME}"),
    )
    return Container("tf_serving", image, flags, steps, remark, url)


def _onnx(version: str, upload: Upload, model_id: str) -> Container:
    flags = _routes("/predict", "/health")
    if upload.container_image:
        remark = f"{_own_image(upload.container_image)} It must hold the model: nothing is copied."
        return Container("onnx", upload.container_image, flags, (), remark)
    source = version.removeprefix("file://")
    if files.is_remote(source):
        raise InputError(f"Cloud Build cannot take {version} as its source.\nCopy it to a local directory.")
    if not os.path.exists(os.path.join(source, layout.DOCKERFILE)):
        raise InputError(
            f"{version} has no {layout.DOCKERFILE}, so no image can be built of it.\n"
            "Export the checkpoint again with --target=onnx, and upload that version."
        )
    image = _image_name(upload, model_id)
    remark = "The export's own server, built from its Dockerfile into your Artifact Registry."
    return Container("onnx", image, flags, _build(os.path.abspath(source), image, upload), remark)


def _own_image(image: str) -> str:
    if re.match(r"([\w-]+-docker\.pkg\.dev|(\w+\.)?gcr\.io)/", image):
        return "Your own image."
    return f"Warning: Vertex AI asks for an image in Artifact Registry, and {image} is elsewhere."


def _routes(predict: str, health: str) -> tuple[str, ...]:
    return (
        f"--container-ports={_PORT}",
        f"--container-predict-route={predict}",
        f"--container-health-route={health}",
    )


def _image_name(upload: Upload, name: str) -> str:
    project = gcloud.project_in_image(upload.project) if upload.project else gcloud.DEFAULT_PROJECT
    return f"{upload.region}-docker.pkg.dev/{project}/{_REPOSITORY}/{name}"


def _account_name(account: str, upload: Upload) -> str:
    if account.startswith("projects/"):
        return account
    own = re.search(r"@([\w-]+)\.iam\.gserviceaccount\.com$", account)
    return f"projects/{own[1] if own else upload.project or gcloud.DEFAULT_PROJECT}/serviceAccounts/{account}"


def _build(source: str, image: str, upload: Upload) -> tuple[Step, ...]:
    project = upload.project_flag
    bucket = "/".join(upload.bucket.split("/")[:3])
    repository = (_REPOSITORY, f"--location={upload.region}", *project)
    builds = f"{upload.bucket.rstrip('/')}/builds"
    build = [source, f"--tag={image}", f"--gcs-source-staging-dir={builds}"]
    if account := upload.build_service_account:
        # Cloud Build refuses an account of the user's own unless the logs have a place of the user's too.
        build += [f"--service-account={_account_name(account, upload)}", f"--gcs-log-dir={builds}/logs"]
    if os.path.exists(os.path.join(source, layout.DOCKERIGNORE)):
        # Or a virtual environment would be uploaded, and weights that a .gitignore names would not.
        build.append(f"--ignore-file={layout.DOCKERIGNORE}")
    return (
        # `builds submit` would create a bucket under a misspelt name.
        Step("Checking the bucket", ("storage", "buckets", "describe", bucket, "--format=none", *project)),
        Step(
            "Creating the image repository",
            ("artifacts", "repositories", "create", *repository, "--repository-format=docker"),
            unless=("artifacts", "repositories", "describe", *repository),
        ),
        Step("Building the image", ("builds", "submit", *build, *project)),
    )


def _copy(version: str, url: str, upload: Upload) -> tuple[Step, ...]:
    source, project = _source_url(version), upload.project_flag
    graph = tf_names.graph_in(version) or tf_names.GRAPH
    all_but_graph = ("--recursive", "--no-ignore-symlinks", f"--exclude=^{re.escape(graph)}$")
    return (
        Step("Copying the weights", ("storage", "rsync", source, url, *all_but_graph, *project)),
        # Last, so that a copy that broke off is never taken for a SavedModel.
        Step("Copying the graph", ("storage", "cp", f"{source}/{graph}", f"{url}/{graph}", *project)),
    )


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


@dataclasses.dataclass(frozen=True)
class Rollout:
    steps: tuple[Step, ...]
    container: Container
    model_id: str
    endpoint_id: str | None


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


def rollout(version: str, upload: Upload, moment: datetime.datetime) -> Rollout:
    """The ids are chosen here, not by the cloud, so that a dry run prints commands that run as they are."""
    words = re.sub(r"[^a-z0-9]+", "-", upload.display_name.lower()).lstrip("-0123456789")[:40].rstrip("-")
    model_id = f"{words or 'model'}-{moment:%Y%m%d-%H%M%S}"
    container = _container_for(version, upload, model_id)
    common = (f"--region={upload.region}", *upload.project_flag, f"--display-name={upload.display_name}")
    model = (*common, f"--model-id={model_id}", f"--container-image-uri={container.image}", *container.flags)
    steps = [*container.preparation, Step("Uploading the model", ("ai", "models", "upload", *model))]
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
    return Rollout(tuple(steps), container, model_id, endpoint_id)
