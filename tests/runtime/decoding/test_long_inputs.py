"""The refusal of a long input recommends `translate` only where the model translates."""

import pytest

import t5_export
from t5_export.runtime.api.languages import Language, Languages, Pair
from t5_export.runtime.api.options import Policy
from tests.builders import huggingface
from tests.fixtures.exports import TARGETS

LONG = "the lazy dog " * 900
ASK = "translate English to German: "
KNOWN = Language("en", "English", token=5), Language("de", "German", token=6)
T5, MARIAN = (Languages(KNOWN, (Pair("en", "de", prefix),)) for prefix in (ASK, ""))


@pytest.mark.parametrize(
    ("languages", "options", "prompt", "translates"),
    [
        (Languages(), {}, "a", False),
        (T5, {}, "summarize: a", False),
        (T5, {}, ASK + "a", True),
        (MARIAN, {}, "a", True),
        (Languages(KNOWN), {"source_language": "en", "target_language": "de"}, "a", True),
        (Languages(KNOWN), {"source_language": "en", "target_language": "English"}, "a", False),
    ],
)
def test_which_rows_are_translated(languages, options, prompt, translates):
    policy = Policy(languages=languages)
    assert policy.translates(policy.options(options), prompt.encode()) is translates


@pytest.mark.parametrize("target", TARGETS)
def test_another_model_is_not_sent_to_translate(runtimes, target):
    with pytest.raises(ValueError, match="split it into shorter texts") as raised:
        runtimes[target].predict([LONG])
    assert "translate" not in str(raised.value)


@pytest.mark.parametrize("target", ["onnx", pytest.param("saved_model", marks=pytest.mark.thorough)])
def test_a_translator_is(tmp_path, in_process, target):
    tasks = {"translation_en_to_de": {"prefix": ASK}}
    source = huggingface.tiny_t5(tmp_path / "t5", task_specific_params=tasks)
    path = t5_export.export(
        source, tmp_path / "out", target=target, target_language="de", max_decode_length=4
    ).path
    with pytest.raises(ValueError, match="translate splits a document"):
        t5_export.load(path).predict([LONG])
