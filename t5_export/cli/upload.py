"""Checks a SavedModel against Vertex AI's rules, copies it to a bucket and uploads it with gcloud.

With --deploy or --endpoint it also deploys the model, and Google bills for the replicas from then on.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from t5_export.cli.flags import Flag
from t5_export.errors import InputError

FLAGS = (
    Flag("bucket", str, None, "Where the model is copied, such as gs://my-bucket/models."),
    Flag("region", str, "us-central1", "The Vertex AI region."),
    Flag("project", str, None, "The Google Cloud project. Default: gcloud's own."),
    Flag("display_name", str, "t5", "The name that the console shows."),
    Flag(
        "container",
        str,
        "prebuilt",
        "Vertex AI's prebuilt TensorFlow image, or stock TensorFlow Serving as a custom container.",
        choices=("prebuilt", "tf_serving"),
    ),
    Flag("container_image", str, None, "Another image of that kind, such as your own copy of it."),
    Flag("deploy", bool, False, "Also create an endpoint and deploy the model to it."),
    Flag("endpoint", str, None, "Deploy to this existing endpoint, and give the model all its traffic."),
    Flag("machine_type", str, "n1-standard-4", "The machine of each replica."),
    Flag("min_replicas", int, 1, "The fewest replicas."),
    Flag("max_replicas", int, None, "The most replicas. Default: --min_replicas."),
    Flag("dry_run", bool, False, "Print the commands and run none."),
)


def run(path: str, options: Mapping[str, Any]) -> int:
    from t5_export.artifacts import layout, loading, manifest
    from t5_export.deployment import vertex
    from t5_export.errors import CheckFailed
    from t5_export.system import progress
    from t5_export.tf_files import platform_rules

    upload = vertex.Upload(**{field.name: options[field.name] for field in dataclasses.fields(vertex.Upload)})
    version = loading.find_version(path)
    if not layout.is_saved_model(version):
        raise InputError(
            f"{version} is not a SavedModel, and both containers serve only those.\n"
            "Export with --target=saved_model."
        )
    plan = vertex.plan(version, upload)
    record = manifest.read(version)
    if record and (damaged := manifest.damaged_files(version, record)):
        raise CheckFailed(f"{version} is damaged: {'; '.join(damaged)}.\nCopy it again, or export again.")

    from t5_export.tf_files import saved_model_files

    for warning in platform_rules.require(saved_model_files.describe(version), "vertex", version):
        progress.say(str(warning))
    if options["dry_run"]:
        print(*plan.steps, sep="\n")
        return 0
    vertex.execute(plan.steps)
    print(f"files     {plan.artifact}\nmodel     {plan.model_id}")
    if plan.endpoint_id:
        print(f"endpoint  {plan.endpoint_id}")
    return 0
