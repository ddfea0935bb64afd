"""The checkpoint's own library is the oracle, and is told nothing by the reader."""

import dataclasses
import json
import os
import shutil

import pytest

import t5_export
from t5_export import main, sources
from t5_export.artifacts import manifest
from t5_export.cli import export as export_command
from t5_export.cli import gin_job
from t5_export.sources.huggingface import reader, sentence_modules
from t5_export.sources.huggingface.tokenizers import reader as tokenizer_reader
from t5_export.sources.request import SourceRequest
from t5_export.system import packages, resources
from t5_export.verification import oracle_choice
from t5_export.verification.oracles import transformers_oracle
from t5_export.verification.report import Report
from tests.builders import huggingface, mesh, tokenizers
from tests.fixtures import workers

pytestmark = pytest.mark.usefixtures("in_process")


def export(source, directory, **options):
    return t5_export.export(source, directory / "out", target="onnx", **{"max_decode_length": 4} | options)


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


def kill_the_oracle(monkeypatch):
    send = workers.InProcessWorker.send

    def sent(self, function, *arguments):
        send(
            self,
            failing(RuntimeError("status -11")) if function.__name__ == "consult" else function,
            *arguments,
        )

    monkeypatch.setattr(workers.InProcessWorker, "send", sent)


def lack_memory(monkeypatch):
    monkeypatch.setattr(resources, "require", lambda *_: None)
    monkeypatch.setattr(resources, "available_memory", lambda: 2**29)


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [
        (lambda m: m.setattr("transformers.AutoConfig.from_pretrained", failing(OSError("busy"))), "busy"),
        (lambda m: m.setattr("transformers.GenerationMixin.generate", failing(MemoryError())), "MemoryError"),
        (lambda m: m.setattr(packages, "release", lambda name: (2, 7)), "transformers 4.56 or later"),
        (lack_memory, "of memory"),
        (kill_the_oracle, "status -11"),
    ],
)
def test_the_librarys_failure_stops_the_export(checkpoint, tmp_path, monkeypatch, mishap, cause):
    mishap(monkeypatch)
    with pytest.raises(t5_export.InputError, match=f"(?s){cause}.*--oracle=numpy"):
        export(checkpoint, tmp_path)
    assert os.listdir(tmp_path / "out") == []


def test_mesh_tf_does_not_give_way_for_want_of_memory(monkeypatch):
    model = sources.read(SourceRequest(str(mesh.model_dir("t5.1.1"))))
    lack_memory(monkeypatch)
    with pytest.raises(t5_export.InputError, match="(?s)Mesh-TF needs .* of memory.*--oracle=numpy"):
        oracle_choice.choose(model, "auto")


@pytest.mark.parametrize("is_installed", [True, False])
def test_the_weaker_check_is_never_called_verified(checkpoint, tmp_path, monkeypatch, capsys, is_installed):
    monkeypatch.setattr(transformers_oracle, "answer", failing(OSError()))
    monkeypatch.setattr(transformers_oracle, "is_installed", lambda: is_installed)
    options = {"oracle": "numpy"} if is_installed else {}
    result, reused = (export(checkpoint, tmp_path, reuse=True, **options) for _ in range(2))
    flags = [f"--{name}={value}" for name, value in {"model_dir": checkpoint, **options}.items()]
    assert reused.reused and main.main(["verify", result.path, *flags]) == 0
    record = manifest.read(result.path)
    for text in (str(result), str(reused), capsys.readouterr().out):
        assert "Checked only against a NumPy" in text and "verified" not in text.lower().replace(
            tmp_path.name.lower(), ""
        )
    assert record["verification"].pop("is_independent") is False
    assert "Verified" not in str(Report.from_json(record["verification"]))  # As older exports have it.


def test_gin_chooses_the_oracle_too():
    flags = dict.fromkeys(flag.name for flag in export_command.FLAGS)
    assert gin_job.build(flags | {"gin_param": ["export.oracle = 'numpy'"]}).settings.oracle == "numpy"
    with pytest.raises(t5_export.InputError, match="Choose from auto, numpy"):
        gin_job.build(flags | {"gin_param": ["export.oracle = 'none'"]})


def test_a_reader_that_follows_the_wrong_one_of_two_tokenizers_is_found(tmp_path, monkeypatch):
    (source := tmp_path / "model").mkdir()
    tokenizers.KINDS["byte_fallback"](source)
    huggingface.tiny_model(600, num_layers=1).save_pretrained(source)
    monkeypatch.setattr(tokenizer_reader, "_lost_by_conversion", lambda *_: None)
    with pytest.raises(t5_export.CheckFailed, match="FAIL  token ids"):
        export(source, tmp_path)


def test_a_reader_that_takes_the_tokenizer_from_the_wrong_place_is_found(checkpoint, tmp_path, monkeypatch):
    other = shutil.copytree(checkpoint, tmp_path / "other")
    (other / "tokenizer.json").unlink()
    (other / "tokenizer_config.json").unlink()
    (other / "spiece.model").write_bytes(huggingface.sentencepiece_model(150))
    find = reader._vocabulary
    monkeypatch.setattr(
        reader,
        "_vocabulary",
        lambda asked, *more: find(dataclasses.replace(asked, vocabulary=str(other)), *more),
    )
    with pytest.raises(t5_export.CheckFailed, match="FAIL  token ids"):
        export(checkpoint, tmp_path)


def test_a_reader_that_invents_a_cut_is_found(checkpoint, tmp_path, monkeypatch):
    read = sources.read

    def misread(*arguments):
        model = read(*arguments)
        return dataclasses.replace(model, decoding=dataclasses.replace(model.decoding, max_input_length=700))

    assert export(checkpoint, tmp_path, max_input_length=700).report.passed
    monkeypatch.setattr(sources, "read", misread)
    with pytest.raises(t5_export.CheckFailed, match="FAIL  token ids"):
        export(checkpoint, tmp_path)


@pytest.fixture(scope="module")
def sentence_encoder(tmp_path_factory):
    directory = huggingface.tiny_t5(tmp_path_factory.mktemp("sentence"), head="EncoderModel")
    kinds = {"Transformer": "", "Pooling": "pool"}
    listed = [
        {"name": x, "path": path, "type": f"sentence_transformers.models.{x}"} for x, path in kinds.items()
    ]
    (directory / "modules.json").write_text(json.dumps(listed))
    (directory / "sentence_bert_config.json").write_text('{"max_seq_length": 512}')
    (directory / "pool").mkdir()
    (directory / "pool" / "config.json").write_text('{"word_embedding_dimension": 32}')
    return directory


def test_a_misread_sentence_length_is_found_by_transformers_alone(sentence_encoder, tmp_path, monkeypatch):
    version = packages.version
    monkeypatch.setattr(packages, "version", lambda x: None if x == "sentence-transformers" else version(x))
    assert str(export(sentence_encoder, tmp_path, max_decode_length=None).report).startswith(
        "Checked only against transformers"
    )
    for misread in (None, 500, 600):
        monkeypatch.setattr(sentence_modules, "_length", lambda *_, length=misread: length)
        with pytest.raises(t5_export.CheckFailed, match="FAIL  embeddings"):
            export(sentence_encoder, tmp_path, max_decode_length=None)
