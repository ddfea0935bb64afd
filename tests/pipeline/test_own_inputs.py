"""The user's own inputs, and what the model makes of them, are printed and never published."""

import json
from pathlib import Path

import pytest

import t5_export
from t5_export import main
from t5_export.runtime.api.calls import Output, Result
from t5_export.verification import artifact
from tests.builders import huggingface, mesh, tokenizers

pytestmark = pytest.mark.usefixtures("in_process")
# The slow and the fast tokenizer disagree on it, and on no shorter text.
SECRET = "☃☂"


def files_with_the_secret(directory):
    paths = [path for path in Path(directory).rglob("*") if path.is_file()]
    spellings = (SECRET.encode(), json.dumps(SECRET).strip('"').encode())
    assert paths
    return [path.name for path in paths if any(x in path.read_bytes() for x in spellings)]


def test_a_quotation_in_the_report_is_not_stored(tmp_path):
    (source := tmp_path / "model").mkdir()
    tokenizers.KINDS["byte_fallback"](source)
    huggingface.tiny_model(600, num_layers=1).save_pretrained(source)
    result = t5_export.export(
        source, tmp_path / "out", target="onnx", max_decode_length=4, verify_inputs=[SECRET]
    )
    assert files_with_the_secret(result.path) == []
    assert SECRET in str(result)


@pytest.mark.parametrize(
    "options",
    [
        ["--target=onnx", "--quantize=int8"],
        pytest.param(["--target=saved_model"], marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_inputs_from_gin_are_not_stored(checkpoint, tmp_path, options):
    gin = [
        f"MINE = [{SECRET!r}]",
        "export.verify_inputs = %MINE",
        "QualityGate.min_top_token_agreement = 0.5",
    ]
    flags = [f"--gin_param={line}" for line in gin] + ["--max_decode_length=4", *options]
    assert main.main(["export", str(checkpoint), str(tmp_path), *flags]) == 0
    assert files_with_the_secret(tmp_path) == []


@pytest.mark.thorough
def test_the_reason_for_falling_back_to_the_estimator_quotes_nothing(tmp_path, monkeypatch, capsys):
    wrong = Result([Output(SECRET)])
    monkeypatch.setattr(artifact, "_traced", lambda call: [(wrong, ())] * len(call.rows))
    result = t5_export.export(
        mesh.model_dir("t5.1.1"), tmp_path, max_decode_length=8, beam_size=1, temperature=0
    )
    assert result.engine == "estimator" and "set aside: greedy text: 0 of" in " ".join(result.notes)
    assert files_with_the_secret(tmp_path) == []
    assert SECRET in capsys.readouterr().err
