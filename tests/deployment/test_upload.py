import os
import pathlib
import shlex
import shutil
import subprocess
import threading
from unittest import mock

import pytest

from t5_export.errors import CheckFailed, ExportError, InputError
from t5_export.system import files
from tests.deployment.google_cloud import GoogleCloud

# Only the copy that tools/install_test_programs.sh makes, never the developer's own.
GCLOUD_DIR = pathlib.Path(__file__).resolve().parents[2] / ".tools" / "gcloud" / "bin"
WHERE = {"bucket": "gs://my-bucket/my models/", "project": "my-project", "region": "europe-west4"}
PARENT = "projects/my-project/locations/europe-west4"
AWKWARD_NAME = '-Ann\'s "QA" $(model), v2'


@pytest.fixture(autouse=True)
def no_gcloud_on_path(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture
def cloud(tmp_path, no_gcloud_on_path, sound_model):
    if not (GCLOUD_DIR / "gcloud").exists():
        pytest.skip("gcloud is not in .tools: run tools/install_test_programs.sh")
    with GoogleCloud() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = server.environment(tmp_path / "gcloud") | {"PATH": f"{GCLOUD_DIR}:/usr/bin:/bin"}
        with mock.patch.dict(os.environ, environment, clear=True):
            yield server
        server.shutdown()
    assert server.strays == []


def assert_copied(cloud, version, url):
    expected = {f"{url}/{name}": pathlib.Path(version, name).read_bytes() for name in files.walk(version)}
    assert cloud.objects == expected
    assert list(cloud.objects)[-1] == f"{url}/saved_model.pb"


def test_real_gcloud_uploads_for_the_prebuilt_image_and_deploys(command, cloud, sound_model):
    status, output = command(
        "upload", sound_model, **WHERE, display_name=AWKWARD_NAME, deploy=True, min_replicas=2, max_replicas=5
    )

    printed = dict(line.split(maxsplit=1) for line in output.splitlines())
    assert status == 0
    assert_copied(cloud, sound_model, printed["files"])
    paths, (upload, endpoint, deployment) = zip(*cloud.calls, strict=True)
    assert paths == (
        f"{PARENT}/models:upload",
        f"{PARENT}/endpoints",
        f"{PARENT}/endpoints/{printed['endpoint']}:deployModel",
    )
    assert upload["modelId"] == printed["model"]
    assert upload["model"]["displayName"] == AWKWARD_NAME
    assert upload["model"]["artifactUri"] == printed["files"]
    assert upload["model"]["containerSpec"] == {
        "imageUri": "europe-docker.pkg.dev/vertex-ai/prediction/tf2-cpu.2-15:latest"
    }
    assert endpoint["endpointId"] == printed["endpoint"]
    assert deployment["deployedModel"]["model"] == f"{PARENT}/models/{printed['model']}"
    resources = deployment["deployedModel"]["dedicatedResources"]
    assert (resources["minReplicaCount"], resources["maxReplicaCount"]) == (2, 5)
    assert deployment["trafficSplit"] == {"0": 100}


def test_a_dry_runs_commands_work_in_a_shell_for_stock_tf_serving(command, cloud, sound_model):
    status, script = command(
        "upload", sound_model, **WHERE, display_name=AWKWARD_NAME, container="tf_serving", dry_run=True
    )
    assert (status, cloud.objects, cloud.calls) == (0, {}, [])

    subprocess.run(["bash", "-e", "-c", script], check=True, stdin=subprocess.DEVNULL)

    [(_, upload)] = cloud.calls
    assert upload["model"]["displayName"] == AWKWARD_NAME
    assert_copied(cloud, sound_model, upload["model"]["artifactUri"] + "/1")
    container = upload["model"]["containerSpec"]
    assert container["command"] == ["/usr/bin/tensorflow_model_server"]
    assert container["args"][:3] == [
        "--model_name=t5",
        "--model_base_path=$(AIP_STORAGE_URI)",
        "--rest_api_port=8080",
    ]
    assert container["ports"] == [{"containerPort": 8080}]
    assert (container["predictRoute"], container["healthRoute"]) == ("/v1/models/t5:predict", "/v1/models/t5")


def test_gclouds_failure_is_passed_on_with_what_is_left_to_do(command, cloud, sound_model):
    cloud.refusal = "Billing is not enabled on my-project"
    with pytest.raises(
        ExportError, match="(?s)Uploading the model failed.*Billing is not enabled"
    ) as failure:
        command("upload", sound_model, **WHERE, deploy=True)
    assert failure.value.exit_status == 1
    left = [shlex.split(line)[2:4] for line in str(failure.value).splitlines() if line.startswith("gcloud ")]
    assert left == [["models", "upload"], ["endpoints", "create"], ["endpoints", "deploy-model"]]


def test_an_existing_endpoint_is_not_created_again(command, sound_model):
    script = command("upload", sound_model, **WHERE, endpoint="123", dry_run=True)[1]
    assert "endpoints create" not in script
    assert "endpoints deploy-model 123 " in script


def test_a_model_that_breaks_a_rule_is_not_uploaded(command, two_metagraphs):
    with pytest.raises(CheckFailed, match="exactly one metagraph"):
        command("upload", two_metagraphs, **WHERE, dry_run=True)


def test_a_missing_gcloud_is_explained(command, sound_model):
    with pytest.raises(InputError, match="gcloud is not on PATH"):
        command("upload", sound_model, **WHERE)


def test_a_path_that_gcloud_would_expand_is_refused(command, sound_model, tmp_path):
    with pytest.raises(InputError, match="wildcard"):
        command("upload", shutil.copytree(sound_model, tmp_path / "run[1]"), **WHERE, dry_run=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bucket": None}, "--bucket"),
        ({"bucket": "my-bucket"}, "--bucket"),
        ({"region": "us-central1-a"}, "not a region"),
        ({"display_name": "two\nlines"}, "--display_name"),
        ({"endpoint": "--help"}, "endpoint's id"),
        ({"deploy": True, "min_replicas": 3, "max_replicas": 2}, "--max_replicas"),
        ({"max_replicas": 2}, "--deploy"),
    ],
)
def test_bad_flags_are_named(command, sound_model, options, cause):
    with pytest.raises(InputError, match=cause):
        command("upload", sound_model, **(WHERE | options), dry_run=True)
