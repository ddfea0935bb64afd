"""A flag that can have no effect is refused, by every command."""

import dataclasses

import pytest

import t5_export
from t5_export import main, sources
from t5_export.cli import export, gin_job
from t5_export.sources.request import SourceRequest

EXPORT = "export MODEL OUT --target=onnx"
CHOICES = "--choice=a --choice=the"
UPLOAD = "upload ONNX --bucket=gs://bucket --dry_run"
ACCOUNT = "--build_service_account=me@project.iam.gserviceaccount.com"


@pytest.fixture
def run(checkpoint, exports, tmp_path, capsys, in_process):
    (tmp_path / "in.txt").write_text("a\n")
    (tmp_path / "in.jsonl").write_text('{"text": "a"}\n')
    places = {"MODEL": checkpoint, "OUT": tmp_path / "out", "ONNX": exports["onnx"].path, "HERE": tmp_path}

    def run(line):
        words = line.split()
        if words[0] in ("predict", "translate", "evaluate") and "--input_file" not in line:
            words.append("--input_file=HERE/in.txt")
        for name, path in places.items():
            words = [word.replace(name, str(path)) for word in words]
        return main.main(words), capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{EXPORT} {CHOICES} --beam_size=4", "beam_size has no effect"),
        (f"{EXPORT} {CHOICES} --temperature=0.5", "temperature has no effect"),
        (f"{EXPORT} {CHOICES} --max_decode_length=8", "max_decode_length has no effect"),
        (f"{EXPORT} --module_import=json", "module_import has no effect"),
        (f"{EXPORT} --gin_location_prefix=HERE", "gin_location_prefix has no effect"),
        ("predict ONNX --options=seed=1", "seed has no effect"),
        ("predict ONNX --options=top_k=5 --temperature=0", "top_k has no effect"),
        ("predict ONNX --options=length_penalty=2", "length_penalty has no effect"),
        ("predict ONNX --options=num_beams=2,num_return_sequences=2", "n_best has no effect"),
        ("predict ONNX --options=beam_size=2 --beam_size=3", "in --options too"),
        ("predict ONNX --threads=2 --device=cuda", "--threads has no effect"),
        ("predict ONNX --input_file=HERE/in.jsonl --column=text --quoting=none", "Leave out --quoting"),
        ("translate ONNX --options=early_stopping=true", "early_stopping has no effect"),
        ("evaluate ONNX --reference_file=HERE/in.txt --translate --truncate", "Leave out truncate"),
        ("serve ONNX --port=0 --threads=2 --device=cuda", "--threads has no effect"),
        ("verify ONNX --verify_inputs=HERE/in.txt", "--verify_inputs has no effect"),
        ("verify ONNX --checkpoint_step=3", "--checkpoint_step has no effect"),
        ("inspect ONNX --checkpoint_step=3", "is for a checkpoint"),
        ("inspect ONNX --vocabulary=bytes", "is for a checkpoint"),
        (f"{UPLOAD} --machine_type=n1-standard-8", "belongs to a deployment"),
        (f"{UPLOAD} --container_image=mine {ACCOUNT}", "no image is built"),
    ],
)
def test_it_is_refused(run, tmp_path, line, cause):
    status, err = run(line)
    assert status == 2 and cause in err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "flags",
    [
        "--options=seed=1,n_best=2 --temperature=1",
        "--options=top_k=5,seed=1",
        "--options=length_penalty=2,n_best=2 --beam_size=2 --json",
    ],
)
def test_the_same_options_pass_where_they_count(run, flags):
    assert run(f"predict ONNX {flags}")[0] == 0


def test_an_export_with_choices_takes_no_length(run, tmp_path):
    assert run(f"{EXPORT} {CHOICES} --gin_param=Decoding.beam_size=4")[0] == 0  # Gin may serve many models.
    status, err = run("predict OUT --max_decode_length=3")
    assert status == 2 and "max_decode_length has no effect" in err


def test_python_is_held_to_the_same(checkpoint, tmp_path, in_process):
    with pytest.raises(t5_export.InputError, match="top_k has no effect"):
        t5_export.export(checkpoint, tmp_path, target="onnx", choices=["a", "the"], top_k=4)


def test_an_encoder_takes_no_beams(checkpoint):
    model = sources.read(SourceRequest(str(checkpoint)))
    encoder = dataclasses.replace(
        model,
        architecture=dataclasses.replace(
            model.architecture, decoder=dataclasses.replace(model.architecture.decoder, layers=())
        ),
    )
    job = gin_job.build({flag.name: flag.default for flag in export.FLAGS} | {"beam_size": 4})
    job.refuse_idle_settings(model)
    with pytest.raises(t5_export.InputError, match="no decoder, so beam_size has no effect"):
        job.refuse_idle_settings(encoder)
