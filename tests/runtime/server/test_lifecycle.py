"""`python -m t5_runtime.serve` in an export's directory: its start, new versions, and its end."""

import concurrent.futures
import json
import pathlib
import shutil
import signal
import subprocess
import sys
import threading

import pytest

import t5_export
from t5_export.artifacts.serving import AnyExportLoader
from t5_export.runtime import serve
from t5_export.runtime.server import settings
from tests.builders import huggingface
from tests.runtime.server.harness import PREDICT, Typist, started, until

PROMPT = huggingface.PROMPTS[0]


def own_server(export, *flags):
    return started([sys.executable, "-m", "t5_runtime.serve", "--port=0", *flags], cwd=export)


@pytest.fixture
def copy(onnx_export, tmp_path):
    return pathlib.Path(shutil.copytree(onnx_export, tmp_path / "my versions" / "1"))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_a_damaged_export_does_not_start(copy, capsys, command):
    flip_a_bit(copy / "weights.bin")
    (copy / "encoder.onnx").unlink()
    assert serve.main([str(copy.parent), "--port=0"]) == 2
    assert "is damaged: encoder.onnx is missing, weights.bin has changed" in capsys.readouterr().err
    with pytest.raises(t5_export.InputError, match="weights.bin has changed"):
        command("serve", copy, port=0)


def test_damaged_weights_are_named_though_the_back_end_finds_them(copy):
    flip_a_bit(copy / "weights.bin")
    with pytest.raises(t5_export.InputError, match="is damaged: weights.bin has changed"):
        AnyExportLoader().load(str(copy), settings.Settings(threads=1))


def test_the_back_end_can_be_chosen_and_a_wrong_choice_is_named(copy, exports, start, capsys, command):
    server = start(AnyExportLoader().load(str(copy), settings.Settings(threads=1, backend="onnxruntime")))
    assert server.call("/info")[1]["backend"] == "onnxruntime"
    assert serve.main([str(copy), "--port=0", "--dtype=bfloat16"]) == 2
    assert "dtype=bfloat16 is for a GPU" in capsys.readouterr().err
    assert serve.main([str(copy), "--port=0", "--cache_tokens=8"]) == 2
    assert "cache_tokens must be" in capsys.readouterr().err
    with pytest.raises(t5_export.InputError, match="is a SavedModel.*device=cuda cannot apply"):
        command("serve", exports["saved_model"].path, port=0, device="cuda")


def test_the_instruction_set_is_shown_with_its_note(start):
    typist = Typist()
    typist.instruction_set, typist.instruction_set_note = "avx2", "the compiler is too old for amx"
    info = start(typist.served()).call("/info")[1]
    assert (info["instruction_set"], info["instruction_set_note"]) == ("avx2", typist.instruction_set_note)


def test_sagemakers_port_is_8080(monkeypatch):
    monkeypatch.delenv("SAGEMAKER_BIND_TO_PORT", raising=False)
    assert settings.from_flags({x.name: x.default for x in settings.FLAGS}, in_sagemaker=True).port == 8080


def test_the_runtime_says_what_it_cannot_serve(copy, tmp_path, capsys, monkeypatch):
    (copy / "t5_export.json").write_text('{"format_version": 99}')
    (empty := tmp_path / "empty").mkdir()
    for path, cause in ((copy, "Upgrade t5_export"), (empty, "holds no ONNX export")):
        assert serve.main([str(path), "--port=0"]) == 2
        assert cause in capsys.readouterr().err
    monkeypatch.setenv("AIP_STORAGE_URI", "gs://bucket/model")
    assert serve.main(["--port=0"]) == 2
    assert "gs://bucket/model is not a local directory" in capsys.readouterr().err


def test_reload_needs_numbered_versions(copy, capsys):
    assert serve.main([str(copy.rename(copy.parent / "model")), "--port=0", "--reload"]) == 2
    assert "--reload needs numbered versions" in capsys.readouterr().err


def test_both_commands_have_the_same_flags(capsys):
    from t5_export import main

    with pytest.raises(SystemExit):
        serve.main(["--help"])
    ours = capsys.readouterr().out
    main.main(["serve", "--help"])
    installed = capsys.readouterr().out
    assert all(f"--{flag.name}" in ours and f"--{flag.name}" in installed for flag in settings.FLAGS)


def test_importing_the_runtime_leaves_the_servers_packages_alone(onnx_export):
    code = "import sys, t5_runtime; print(*{'aiohttp', 'prometheus_client'} & set(sys.modules))"
    assert not subprocess.check_output([sys.executable, "-B", "-c", code], cwd=onnx_export).strip()


def test_reload_refuses_a_damaged_version_and_switches_to_a_sound_one(copy, tmp_path, in_process):
    other_model = huggingface.tiny_t5(tmp_path / "other", seed=1)
    newer = pathlib.Path(
        t5_export.export(other_model, tmp_path / "new", target="onnx", max_decode_length=8).path
    )
    [old], [new] = (t5_export.load(str(path)).predict([PROMPT]) for path in (copy, newer))
    assert old != new
    flip_a_bit(newer / "weights.bin")
    (copy / "requirements.txt").write_text("onnxruntime-gpu\n")  # Users may adapt it.
    done = threading.Event()

    def ask_until_done():
        answers = []
        while not done.wait(0.02):
            answers.append(server.call("/generate", {"inputs": PROMPT})[1]["generated_text"])
        return answers

    with own_server(copy, "--reload") as server, concurrent.futures.ThreadPoolExecutor() as pool:
        clients = [pool.submit(ask_until_done) for _ in range(4)]
        try:
            newer = newer.rename(copy.parent / "2")
            server.wait_for("refused.*weights.bin has changed")
            assert server.call("/generate", {"inputs": PROMPT}) == (200, {"generated_text": old})
            flip_a_bit(newer / "weights.bin")
            server.wait_for("Now serving version 2")
            shutil.rmtree(copy)
            assert server.call("/generate", {"inputs": PROMPT}) == (200, {"generated_text": new})
        finally:
            done.set()
        for answers in (client.result() for client in clients):
            assert answers == [old] * answers.count(old) + [new] * answers.count(new)
        assert server.call("/v1/models/t5")[1]["model_version_status"][0]["version"] == "2"
        # Its own code has gone with version 1.
        assert server.raw("/")[0].status == server.raw("/translate", {"q": "Hello."})[0].status == 200
        assert [server.metric("t5_reloads_total", result=x) for x in ("refused", "switched")] == [1, 1]
        server.process.terminate()
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(
    "signals", [(signal.SIGTERM, signal.SIGINT), (signal.SIGINT, signal.SIGTERM)], ids=str
)
def test_a_second_signal_of_either_kind_ends_it_at_once(copy, signals):
    with own_server(copy) as server:
        body = json.dumps({"instances": ["never sent"]})
        uploading = server.connect()
        uploading.request("POST", PREDICT, body[:5], {"Content-Length": str(len(body))})
        until(lambda: server.metric("t5_requests_in_flight"))
        server.process.send_signal(signals[0])
        server.wait_for("Finishing 1 request")
        server.process.send_signal(signals[1])
        assert server.process.wait(60) == 128 + signals[1]
        assert "Traceback" not in "".join(server.log)


STUCK_SERVER = """
import threading
from t5_export.runtime.server import loading, process, settings
from tests.runtime.server.harness import Typist

class Stuck(Typist):
    instruction_set, instruction_set_note = "avx2", "no tiles"

    def close(self):
        threading.Event().wait()

class Loader(loading.Loader):
    find = lambda self, path: path
    load = lambda self, version, settings: Stuck().served()

process.serve(["."], settings.Settings(port=0), Loader())
"""


def test_a_stuck_model_does_not_keep_the_process_alive(pytestconfig):
    with started([sys.executable, "-c", STUCK_SERVER], cwd=pytestconfig.rootpath) as server:
        server.wait_for(r"Serving on \S+ with avx2 \(no tiles\)")
        server.process.terminate()
        assert server.process.wait(60) == 0


@pytest.mark.thorough
def test_a_short_soak_passes(onnx_export, tmp_path, pytestconfig):
    (tmp_path / "texts").write_text(
        "\n".join(f"{huggingface.PROMPTS[i % 4][: 10 + i]} {i}" for i in range(64))
    )
    flags = [f"--input_file={tmp_path}/texts", "--seconds=30", "--timing_seconds=1"]
    subprocess.run(
        [sys.executable, "-m", "tools.soak", onnx_export, *flags], cwd=pytestconfig.rootpath, check=True
    )
