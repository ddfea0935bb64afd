"""What exporting does to a repository. No server is needed here."""

import ast
import concurrent.futures
import os
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

import t5_export
from t5_export import main
from t5_export.artifacts import loading
from t5_export.deployment import inspection
from t5_export.errors import InputError
from t5_export.exporters.triton import repository
from t5_export.exporters.triton.exporter import TritonExporter
from t5_export.sources.request import SourceRequest
from t5_export.system import files


@pytest.fixture
def copy(triton_repository, tmp_path):
    return shutil.copytree(triton_repository, tmp_path / "models")


@pytest.fixture
def publish(triton_repository):
    """Publishes the shared export's files again, which spares writing and verifying them."""

    def run(root, **settings):
        destination = TritonExporter(**settings).destination(str(root))
        with destination.staging() as staged:
            shutil.copytree(f"{triton_repository}/t5/1", staged, dirs_exist_ok=True)
            return destination.publish(staged)

    return run


def entries(directory):
    return [name for name in files.list_dir(directory) if not name.startswith(".t5_export-claim-")]


def stamps(root):
    return {x: (root / x).stat().st_mtime_ns for x in files.walk(str(root)) if ".t5_export-claim-" not in x}


def test_the_layout_holds_the_weights_once(triton_repository):
    assert files.list_dir(triton_repository) == ["Dockerfile", "requirements.txt", "t5", "t5_stream"]
    assert entries(f"{triton_repository}/t5") == ["1", "config.pbtxt"]
    twin = [name for name in files.walk(f"{triton_repository}/t5_stream") if "__pycache__" not in name]
    assert twin == ["1/model.py", "config.pbtxt"]
    needs = pathlib.Path(triton_repository, "requirements.txt").read_text()
    assert [line.split()[0] for line in needs.splitlines() if "numpy" in line] == ["numpy<2"]


def test_the_server_needs_only_what_the_requirements_list(triton_repository, publish, tmp_path):
    imported = set()
    for path in pathlib.Path(triton_repository).rglob("*.py"):
        if {"server", "serve.py", "documents", "chat_worker.py"} & set(
            path.relative_to(triton_repository).parts
        ):
            continue  # The export's own HTTP server, which Triton does not run.
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    publish(tmp_path / "gpu", kind="KIND_GPU")
    on_cpu, on_gpu = (
        set(re.findall(r"(?m)^\w+", pathlib.Path(root, "requirements.txt").read_text()))
        for root in (triton_repository, tmp_path / "gpu")
    )
    assert on_gpu - on_cpu == {"torch", "triton"}
    given = {"t5_runtime", "t5_triton", "triton_python_backend_utils", "google"}  # protobuf, by onnxruntime.
    assert {
        name.replace("_cffi_backend", "cffi") for name in imported
    } - sys.stdlib_module_names == on_gpu | given


def test_predict_inspect_and_verify_take_the_repository(
    triton_repository, tiny_checkpoint, tmp_path, capsys, in_process
):
    (tmp_path / "input").write_text("Hello world\n")
    expected = t5_export.load(triton_repository).predict(["Hello world"])[0]
    assert main.main(["predict", triton_repository, f"--input_file={tmp_path}/input"]) == 0
    assert capsys.readouterr().out == f"{expected}\n"
    assert main.main(["inspect", triton_repository]) == 0
    assert "Triton model" in capsys.readouterr().out
    assert main.main(["verify", triton_repository, f"--model_dir={tiny_checkpoint}"]) == 0


def test_a_second_export_only_adds_files(copy, publish):
    before = stamps(copy)
    assert publish(copy) == loading.find_version(str(copy)) == f"{copy}/t5/2"
    assert stamps(copy).items() > before.items()
    assert (copy / "t5_stream/2/model.py").exists()


@pytest.mark.parametrize("is_mount", [False, True])
def test_staging_is_never_a_model_or_a_version(copy, monkeypatch, is_mount):
    monkeypatch.setattr(os.path, "ismount", lambda directory: is_mount)
    with TritonExporter().destination(str(copy)).staging() as staged:
        assert staged.startswith(f"{copy}/t5/." if is_mount else f"{copy.parent}/.")
        assert [path.name for path in sorted(copy.iterdir()) if path.is_dir()] == ["t5", "t5_stream"]


def test_simultaneous_first_exports_each_get_a_version(tmp_path, publish):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(publish, [tmp_path / "new" / "models"] * 4))
    for name in ("t5", "t5_stream"):
        assert entries(f"{tmp_path}/new/models/{name}") == ["1", "2", "3", "4", "config.pbtxt"]
    assert os.listdir(tmp_path / "new") == ["models"]


def test_tuning_may_change_and_edits_are_kept(copy, publish):
    config = copy / "t5/config.pbtxt"
    publish(copy, instance_count=3)
    assert "count: 3" in config.read_text()
    for path in (config, copy / "Dockerfile"):
        path.write_text(path.read_text() + "# mine\n")
    publish(copy, instance_count=3)
    assert config.read_text().endswith("# mine\n")
    assert (copy / "Dockerfile").read_text().endswith("# mine\n")
    with pytest.raises(InputError, match="config.pbtxt is edited"):
        publish(copy, instance_count=2)


def test_a_config_that_would_break_old_versions_is_refused(copy, publish):
    before = stamps(copy)
    with pytest.raises(InputError, match="would break .*t5/1: it was exported for KIND_CPU"):
        publish(copy, kind="KIND_GPU")
    with pytest.raises(InputError, match="t5_stream would go on streaming"):
        publish(copy, stream=False)
    assert stamps(copy) == before
    interface = copy / "t5/1" / repository.INTERFACE_FILE
    interface.write_text(interface.read_text().replace("top_p", "top_a"))
    with pytest.raises(InputError, match="other inputs or outputs"):
        publish(copy)
    interface.unlink()
    with pytest.raises(InputError, match="did not write that version"):
        publish(copy)


def test_other_layouts_are_refused(copy, publish, tmp_path):
    (tmp_path / "plain/1").mkdir(parents=True)
    for root in (tmp_path / "plain", copy / "t5", copy / "t5/1"):
        with pytest.raises(InputError, match="--export_dir"):
            publish(root)


def test_a_deleted_versions_twin_goes_too(copy, publish):
    publish(copy)
    shutil.rmtree(copy / "t5/1")
    publish(copy)
    assert files.list_dir(f"{copy}/t5_stream") == ["2", "3", "config.pbtxt"]


def test_a_gpu_instance_asks_for_the_cuda_back_end_and_does_not_start_without_it(publish, tmp_path):
    version = publish(tmp_path / "gpu", kind="KIND_GPU", dtype="bfloat16", cache_tokens=4096)
    config = (tmp_path / "gpu/t5/config.pbtxt").read_text()
    assert "KIND_GPU" in config and "--gpus all" in (tmp_path / "gpu/Dockerfile").read_text()
    assert "torch==2.10.*" in (tmp_path / "gpu/requirements.txt").read_text()
    settings = dict(re.findall(r'key: "(\w+)" value { string_value: "(\w+)"', config))
    args = {"model_instance_kind": "GPU", "model_instance_device_id": "1"}
    program = (
        "import sys; sys.modules['torch'] = None; from t5_triton.instance import Instance; "
        f"own = Instance.of('.', dict(instance_group=[], output=[]), {settings}, {args}); "
        "print(own.placement.device, own.placement.dtype, own.placement.cache_tokens); own.load()"
    )
    done = subprocess.run([sys.executable, "-Bc", program], cwd=version, capture_output=True, text=True)
    assert done.stdout == "cuda:1 bfloat16 4096\n"
    assert done.returncode and "device=cuda needs the extra" in done.stderr


def test_a_number_is_not_used_again_after_a_roll_back(copy, publish):
    for model in ("t5", "t5_stream"):
        shutil.rmtree(copy / model / "1")
    assert publish(copy) == f"{copy}/t5/2"


def test_a_remote_repository_has_no_streaming_twin(publish, tmp_path):
    version = publish(f"file://{tmp_path}/triton")
    assert files.exists(f"{version}/model.py")
    assert files.exists(f"file://{tmp_path}/triton/t5/config.pbtxt")
    assert not files.exists(f"file://{tmp_path}/triton/t5_stream/config.pbtxt")
    facts = inspection.inspect(SourceRequest(f"file://{tmp_path}/triton")).facts
    assert (facts["kind"], facts["versions"]) == ("Triton model", [os.path.basename(version)])


@pytest.mark.parametrize(
    "binding",
    ["model_name = '../x\"'", "kind = 'gpu'", "threads = -1", "stream = 'no'", "dtype = 'bfloat16'"],
)
def test_bad_gin_settings_are_named(tiny_checkpoint, tmp_path, capsys, binding):
    flags = [f"--model_dir={tiny_checkpoint}", f"--export_dir={tmp_path}/m", "--gin_file=triton.gin"]
    assert main.main([*flags, f"--gin_param=TritonExporter.{binding}"]) == 2
    assert re.search(rf"error: (TritonExporter\.)?{binding.split()[0]} (is|must)", capsys.readouterr().err)
    assert os.listdir(tmp_path) == []
