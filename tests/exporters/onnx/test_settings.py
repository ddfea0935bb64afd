"""Which exports are portable, and what is refused."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import t5_export
from t5_export.artifacts import manifest
from t5_export.runtime import OnnxT5
from t5_export.runtime.description import Description
from tests.builders import huggingface
from tests.builders.huggingface import PROMPTS

pytestmark = pytest.mark.usefixtures("in_process")

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def test_an_encoder_alone_can_be_portable(tmp_path):
    tokenizer = huggingface.tiny_tokenizer(tmp_path / "encoder", add_prefix_space=None)
    tokenizer.save_pretrained(tmp_path / "encoder")
    model = huggingface.tiny_model(len(tokenizer), head="EncoderModel")
    model.save_pretrained(tmp_path / "encoder")
    path = t5_export.export(tmp_path / "encoder", tmp_path / "out", target="onnx", portable=True).path
    expected = model(**tokenizer(PROMPTS[0], return_tensors="pt")).last_hidden_state.detach().mean(1)
    assert [file.name for file in Path(path).glob("*.onnx")] == ["encoder.onnx"]
    np.testing.assert_allclose(t5_export.load(path).embed(PROMPTS)[:1], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("exporter", "alternative"),
    [
        (t5_export.OnnxExporter(quantize="int8", portable=True), "leave out --portable"),
        (t5_export.OnnxExporter(quantize="int4", portable=True), "leave out --portable"),
    ],
)
def test_a_precision_that_cuda_lacks_is_refused(portable_of, tmp_path, exporter, alternative):
    with pytest.raises(t5_export.InputError, match=f"(?s)CUDA.*float32.*{alternative}"):
        t5_export.export(portable_of("t5").checkpoint, tmp_path / "out", exporter=exporter)
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("asked", [[CUDA], [CUDA, CPU], [(CUDA, {"device_id": 1}), CPU], ["cuda"]], ids=str)
def test_a_provider_that_did_not_start_is_an_error(portable_of, asked):
    import onnxruntime

    if CUDA in onnxruntime.get_available_providers():
        pytest.skip("this build of ONNX Runtime has CUDA")
    with pytest.raises(t5_export.InputError, match=r"(?si)could not start cuda.*onnxruntime-gpu") as raised:
        t5_export.load(portable_of("t5").path, providers=asked)
    assert "intact" not in str(raised.value)


def test_another_provider_takes_the_same_path(portable_of):
    portable = portable_of("t5")
    model = t5_export.load(portable.path, providers=["AzureExecutionProvider", CPU])
    assert model.predict(PROMPTS) == portable.texts(PROMPTS)


@pytest.mark.parametrize("options", [{}, {"beam_size": 2}], ids=str)
def test_one_logit_of_nan_is_an_error_and_not_a_token(portable_of, tmp_path, options):
    copy = shutil.copytree(portable_of("t5").path, tmp_path / "1")
    manifest.write_draft(copy)
    table = Description.load(copy).weights.index["embedding"]
    np.memmap(copy / "weights.bin", table.type, "r+", table.offset, table.shape)[-1] = np.nan
    with pytest.raises(ArithmeticError, match="NaN"):
        OnnxT5(copy).predict(PROMPTS, **options)
