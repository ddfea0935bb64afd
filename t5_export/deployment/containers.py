"""The containers that can serve an export on Vertex AI, and what each needs first."""

import dataclasses
import os
import re

from t5_export.artifacts import layout
from t5_export.deployment import gcloud
from t5_export.deployment.gcloud import Step
from t5_export.deployment.upload_settings import Upload
from t5_export.errors import InputError
from t5_export.system import files
from t5_export.tf_files import names as tf_names

_TF_SERVING_SOURCE = os.path.join(os.path.dirname(__file__), "tf_serving_image")
_REPOSITORY = "t5-export"
_SERVED_NAME = "t5"
_PORT = 8080
_REQUEST_MILLISECONDS = 60_000  # What a shared endpoint allows. TensorFlow Serving's own default is half.
_WILDCARDS = "*?[]"  # gcloud storage expands these in any path.


@dataclasses.dataclass(frozen=True)
class Container:
    name: str  # As --container has it.
    image: str
    flags: tuple[str, ...]  # Of `gcloud ai models upload`.
    preparation: tuple[Step, ...]
    remark: str  # What it is and how long it lasts, for the user.
    files_url: str | None = None  # None where the image holds the model.


def choose(version: str, upload: Upload, model_id: str) -> Container:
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
