"""What the user asks of `upload`."""

import dataclasses
import re

from t5_export.errors import InputError

_ACCOUNT = re.compile(
    r"(projects/[\w.:-]+/serviceAccounts/)?\w[\w.-]*@[\w.-]+\.gserviceaccount\.com", re.ASCII
)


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
