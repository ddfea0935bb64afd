import os
import pathlib
import re
import shlex
import shutil
import subprocess
import tarfile
import threading
from unittest import mock

import pytest

from t5_export.cli import upload as upload_command
from t5_export.errors import CheckFailed, ExportError, InputError
from t5_export.system import files
from tests.deployment.google_cloud import GoogleCloud

# Only the copy that tools/install_test_programs.sh makes, never the developer's own.
GCLOUD_DIR = pathlib.Path(__file__).resolve().parents[2] / ".tools" / "gcloud" / "bin"
WHERE = {"bucket": "gs://my-bucket/my models/", "project": "my-project", "region": "europe-west4"}
PARENT = "projects/my-project/locations/europe-west4"
REGISTRY = "europe-west4-docker.pkg.dev/my-project/t5-export"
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


def test_real_gcloud_uploads_for_the_users_own_image_and_deploys(command, cloud, sound_model):
    status, output = command(
        "upload",
        sound_model,
        **WHERE,
        container_image=f"{REGISTRY}/mine",
        display_name=AWKWARD_NAME,
        deploy=True,
        min_replicas=2,
        max_replicas=5,
    )

    printed = dict(line.split(maxsplit=1) for line in output.splitlines())
    assert status == 0
    assert_copied(cloud, sound_model, printed["files"])
    assert (printed["container"], cloud.builds) == ("tf_serving", [])
    paths, (upload, endpoint, deployment) = zip(*cloud.calls, strict=True)
    assert paths == (
        f"{PARENT}/models:upload",
        f"{PARENT}/endpoints",
        f"{PARENT}/endpoints/{printed['endpoint']}:deployModel",
    )
    assert upload["modelId"] == printed["model"]
    assert upload["model"]["displayName"] == AWKWARD_NAME
    assert upload["model"]["artifactUri"] + "/1" == printed["files"]
    assert upload["model"]["containerSpec"]["imageUri"] == f"{REGISTRY}/mine"
    assert endpoint["endpointId"] == printed["endpoint"]
    assert deployment["deployedModel"]["model"] == f"{PARENT}/models/{printed['model']}"
    resources = deployment["deployedModel"]["dedicatedResources"]
    assert (resources["minReplicaCount"], resources["maxReplicaCount"]) == (2, 5)
    assert deployment["trafficSplit"] == {"0": 100}


def test_a_dry_runs_commands_work_in_a_shell(command, cloud, sound_model):
    os.environ["CLOUDSDK_CORE_PROJECT"] = "my-project"
    account = "123-compute@developer.gserviceaccount.com"
    chosen = {"project": None, "display_name": AWKWARD_NAME, "build_service_account": account}
    status, script = command("upload", sound_model, **WHERE | chosen, dry_run=True)
    assert (status, cloud.objects, cloud.calls) == (0, {}, [])

    subprocess.run(["bash", "-e", "-c", script], check=True, stdin=subprocess.DEVNULL)

    [(_, upload)], [build] = cloud.calls, cloud.builds
    with cloud.source_of(build) as source:
        assert b"\nFROM docker.io/tensorflow/serving:" in source.extractfile("Dockerfile").read()
    assert build["serviceAccount"] == f"projects/my-project/serviceAccounts/{account}"
    assert build["logsBucket"] == "gs://my-bucket/my models/builds/logs"
    assert upload["model"]["displayName"] == AWKWARD_NAME
    assert_copied(cloud, sound_model, upload["model"]["artifactUri"] + "/1")
    container = upload["model"]["containerSpec"]
    assert [container["imageUri"]] == build["images"] == [f"{REGISTRY}/tensorflow-serving"]
    assert container["command"] == ["/usr/bin/tensorflow_model_server"]
    assert container["args"][:4] == [
        "--model_name=t5",
        "--model_base_path=$(AIP_STORAGE_URI)",
        "--rest_api_port=8080",
        "--rest_api_timeout_in_ms=60000",
    ]
    assert container["ports"] == [{"containerPort": 8080}]
    assert (container["predictRoute"], container["healthRoute"]) == ("/v1/models/t5:predict", "/v1/models/t5")


def test_gclouds_failure_is_passed_on_with_what_is_left_to_do(command, cloud, sound_model):
    cloud.refusal = "Billing is not enabled on my-project"
    with pytest.raises(
        ExportError, match="(?s)Uploading the model failed.*Billing is not enabled"
    ) as failure:
        command("upload", sound_model, **WHERE, container_image=f"{REGISTRY}/mine", deploy=True)
    assert failure.value.exit_status == 1
    left = [shlex.split(line)[2:4] for line in str(failure.value).splitlines() if line.startswith("gcloud ")]
    assert left == [["models", "upload"], ["endpoints", "create"], ["endpoints", "deploy-model"]]


@pytest.mark.parametrize(
    ("options", "said", "builds"),
    [
        ({}, "tf_serving", True),
        ({"container_image": f"{REGISTRY}/mine"}, "tf_serving. Your own image", False),
        ({"container": "tf_serving", "container_image": "a/b"}, "tf_serving. Warning", False),
    ],
)
def test_the_container_is_named(sound_model, capsys, options, said, builds):
    defaults = {flag.name: flag.default for flag in upload_command.FLAGS}
    upload_command.run(sound_model, defaults | WHERE | options | {"dry_run": True})
    script, messages = capsys.readouterr()
    assert re.fullmatch(f"Container: {said}.*\n", messages)  # And no word of an instance key.
    assert ("builds submit" in script) == builds


def test_a_misspelt_bucket_is_not_created(command, cloud, sound_model):
    with pytest.raises(ExportError, match="Checking the bucket failed"):
        command("upload", sound_model, **WHERE | {"bucket": "gs://my-bukcet"}, container="tf_serving")
    assert (cloud.repositories, cloud.builds) == ({}, [])


def test_an_onnx_export_without_a_dockerfile_is_told_what_to_do(command, tmp_path):
    with tarfile.open(pathlib.Path(__file__).parents[1] / "data" / "format_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with pytest.raises(InputError, match="(?s)has no Dockerfile.*again with --target=onnx"):
        command("upload", tmp_path / "onnx", **WHERE, dry_run=True)
    with pytest.raises(InputError, match="Leave out --container"):
        command("upload", tmp_path / "onnx", **WHERE, container="tf_serving", dry_run=True)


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
        ({"project": "My Project"}, "project's id"),
        ({"container": "onnx"}, "needs the tf_serving container"),
        ({"display_name": "two\nlines"}, "--display_name"),
        ({"build_service_account": "builder"}, "email address"),
        ({"endpoint": "--help"}, "endpoint's id"),
        ({"deploy": True, "min_replicas": 3, "max_replicas": 2}, "--max_replicas"),
        ({"max_replicas": 2}, "--deploy"),
    ],
)
def test_bad_flags_are_named(command, sound_model, options, cause):
    with pytest.raises(InputError, match=cause):
        command("upload", sound_model, **(WHERE | options), dry_run=True)


def test_real_gcloud_builds_an_onnx_exports_image_and_deploys_it(command, triton_repository, cloud, tmp_path):
    version = shutil.copytree(f"{triton_repository}/t5/1", tmp_path / "it's [v]1")
    whole = sorted(name for name in files.walk(str(version)) if "__pycache__" not in name)
    (version / ".venv").mkdir()
    (version / ".venv" / "python").touch()
    (version / ".gitignore").write_text("*.bin\n")
    os.environ["CLOUDSDK_CORE_PROJECT"] = "my-project"
    cloud.repositories[f"{PARENT}/repositories/t5-export"] = {
        "name": f"{PARENT}/repositories/t5-export",
        "format": "DOCKER",
    }

    status, output = command("upload", version, **WHERE | {"project": None}, endpoint="123")

    printed = dict(line.split(maxsplit=1) for line in output.splitlines())
    [build], [(_, upload), (_, deployment)] = cloud.builds, cloud.calls
    with cloud.source_of(build) as source:
        assert sorted(file.name for file in source if file.isfile()) == sorted([*whole, ".gitignore"])
        assert source.extractfile("weights.bin").read() == (version / "weights.bin").read_bytes()
    assert (status, printed["container"], cloud.objects) == (0, "onnx", {})
    assert build["images"] == [printed["image"]] == [f"{REGISTRY}/{printed['model']}"]
    assert "artifactUri" not in upload["model"]
    assert upload["model"]["containerSpec"] == {
        "imageUri": printed["image"],
        "ports": [{"containerPort": 8080}],
        "predictRoute": "/predict",
        "healthRoute": "/health",
    }
    assert deployment["deployedModel"]["model"] == f"{PARENT}/models/{printed['model']}"
