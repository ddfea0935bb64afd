"""The NumPy oracle's own searches, held to transformers' and Mesh-TF's."""

import pytest

import t5_export
from t5_export import sources
from t5_export.runtime.api.options import Options
from t5_export.runtime.backends.compiled import CompiledBackend
from t5_export.runtime.decoding.beams import Beams
from t5_export.sources.request import SourceRequest
from t5_export.verification.oracles import mesh_oracle, numpy_oracle, transformers_oracle
from t5_export.verification.oracles.question import OraclePrompt, Question
from tests.builders import families, mesh
from tests.builders.huggingface import PROMPTS

pytestmark = pytest.mark.usefixtures("in_process")
ASKED = tuple(OraclePrompt(text, "a") for text in PROMPTS[:5])


@pytest.fixture(scope="module")
def models(checkpoint, tmp_path_factory):
    bart = families.FAMILIES["bart"](tmp_path_factory.mktemp("bart"))
    return {name: sources.read(SourceRequest(str(x))) for name, x in (("t5", checkpoint), ("bart", bart))}


def searched(oracle, model, question):
    texts = [row.searched_text for row in oracle.answer(model, question).rows]
    assert None not in texts and any(texts)
    return texts


@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize(
    "options",
    [
        {"beam_size": 4},
        {"beam_size": 3, "length_penalty": 2.0, "early_stopping": True, "min_decode_length": 4},
        {"beam_size": 3, "length_penalty": 1.5, "early_stopping": "never", "no_repeat_ngram_size": 2},
        {"beam_size": 2, "length_penalty": -1.0, "target_prefix": "Das Haus", "repetition_penalty": 1.4},
        {"repetition_penalty": 0.7, "sequence_bias": [[[20], 2.0], [[20, 21], 4.0]]},
        {"encoder_no_repeat_ngram_size": 1, "sequence_bias": [[[2], 3.0], [[3], 3.0]], "ban_unknown": True},
    ],
    ids=str,
)
def test_it_finds_transformers_text(models, family, options):
    model = models[family].with_decoding(t5_export.Decoding(max_decode_length=14, **options))
    question = Question(ASKED, 1, model.policy.defaults)
    assert searched(numpy_oracle, model, question) == searched(transformers_oracle, model, question)


@pytest.mark.thorough
def test_it_finds_mesh_tfs_text():
    model = sources.read(SourceRequest(str(mesh.model_dir("t5.1.1"))))
    options = Options(beam_size=4, length_penalty=0.6, max_decode_length=mesh.TARGET_LENGTH)
    question = Question(tuple(OraclePrompt(text, "a") for text in mesh.PROMPTS), 1, options)
    assert searched(numpy_oracle, model, question) == searched(mesh_oracle, model, question)


@pytest.mark.parametrize(
    "options", [{"oracle": "numpy"}, {"beam_scoring": "mesh"}, {"banned_words": ["a"]}], ids=str
)
def test_a_fault_in_the_runtimes_beams_is_found_where_no_library_searches(
    checkpoint, tmp_path, monkeypatch, options
):
    options = {"target": "onnx", "beam_size": 4, "length_penalty": 2.0, "max_decode_length": 12, **options}
    assert "NumPy" in str(t5_export.export(checkpoint, tmp_path, **options).report)
    monkeypatch.setattr(Beams, "_penalty", lambda self, length, exponent: length * 0 + 1.0)
    decode = CompiledBackend.decode

    def decode_without_a_penalty(backend, rows, searches, *rest):
        searches.length_penalty[:] = 0
        return decode(backend, rows, searches, *rest)

    monkeypatch.setattr(CompiledBackend, "decode", decode_without_a_penalty)
    with pytest.raises(t5_export.CheckFailed, match="FAIL  serving_default text"):
        t5_export.export(checkpoint, tmp_path, **options)


@pytest.mark.thorough
def test_a_mesh_tf_export_with_a_bias_has_its_text_checked(tmp_path):
    options = {"target": "onnx", "sequence_bias": [[[20], 3.0]], "max_decode_length": 8}
    report = t5_export.export(mesh.model_dir("t5.1.1"), tmp_path, **options).report
    assert {"greedy text", "serving_default text"} <= {check.name for check in report.checks}
