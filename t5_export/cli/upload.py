"""Checks a SavedModel or an ONNX export, and uploads it to Vertex AI with gcloud.

With --deploy or --endpoint it also deploys the model, and Google bills for the replicas from then on.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from t5_export.cli.flags import Flag
from t5_export.errors import CheckFailed

FLAGS = (
    Flag("bucket", str, None, "Required. Where the model is copied, such as gs://my-bucket/models."),
    Flag("region", str, "us-central1", "The Vertex AI region."),
    Flag("project", str, None, "The Google Cloud project. Default: gcloud's own."),
    Flag("display_name", str, "t5", "The name that the console shows."),
    Flag(
        "container",
        str,
        None,
        "Stock TensorFlow Serving for a SavedModel, or an ONNX export's own server. Default: whichever fits.",
        choices=("tf_serving", "onnx"),
    ),
    Flag("container_image", str, None, "Your own image of that kind, so that none is built."),
    Flag(
        "build_service_account",
        str,
        None,
        "The email address of the service account that builds the image. Default: the project's own for "
        "Cloud Build, which in a new project may have no roles.",
    ),
    Flag("deploy", bool, False, "Also create an endpoint and deploy the model to it."),
    Flag("endpoint", str, None, "Deploy to this existing endpoint, and give the model all its traffic."),
    Flag("machine_type", str, "n1-standard-4", "The machine of each replica."),
    Flag("min_replicas", int, 1, "The fewest replicas."),
    Flag("max_replicas", int, None, "The most replicas. Default: --min_replicas."),
    Flag("dry_run", bool, False, "Print the commands and run none."),
)


def run(path: str, options: Mapping[str, Any]) -> int:
    from t5_export.artifacts import loading
    from t5_export.deployment import gcloud, vertex
    from t5_export.system import progress

    upload = vertex.Upload(**{field.name: options[field.name] for field in dataclasses.fields(vertex.Upload)})
    version, moment = loading.find_version(path), vertex.now()
    rollout = vertex.rollout(version, upload, moment)
    _check(version)
    progress.say(f"Container: {rollout.container.name}. {rollout.container.remark}")
    if options["dry_run"]:
        print(*rollout.steps, sep="\n")
        return 0
    if gcloud.DEFAULT_PROJECT in rollout.container.image:
        rollout = vertex.rollout(
            version, dataclasses.replace(upload, project=gcloud.default_project()), moment
        )
    gcloud.execute(rollout.steps)
    results = {
        "files": rollout.container.files_url,
        "model": rollout.model_id,
        "endpoint": rollout.endpoint_id,
        "container": rollout.container.name,
        "image": rollout.container.image,
    }
    print(*(f"{name:<10}{value}" for name, value in results.items() if value), sep="\n")
    return 0


def _check(version: str) -> None:
    from t5_export.artifacts import layout, manifest
    from t5_export.system import progress

    record = manifest.read(version)
    if record and (damaged := manifest.damaged_files(version, record)):
        raise CheckFailed(f"{version} is damaged: {'; '.join(damaged)}.\nCopy it again, or export again.")
    if layout.is_saved_model(version):
        from t5_export.tf_files import platform_rules, saved_model_files

        for warning in platform_rules.require(saved_model_files.describe(version), "vertex", version):
            progress.say(str(warning))
