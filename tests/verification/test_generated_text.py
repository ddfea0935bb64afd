"""A sound export passes however it decodes, and on whichever target."""

import functools
import re

import pytest

import t5_export
from tests.builders import families, huggingface
from tests.fixtures.workers import no_workers

pytestmark = pytest.mark.usefixtures("in_process")

# Random weights take rounding badly, and these tests are not about that.
LOOSE = t5_export.QualityGate(min_top_token_agreement=0, max_divergence=9)
DEFAULTS = {
    "greedy": {},
    "constrained": {"min_decode_length": 6, "no_repeat_ngram_size": 2, "repetition_penalty": 1.5},
    "beams": {"beam_size": 4, "min_decode_length": 3},
    "sampling": {"temperature": 0.8},
    "choices": {"choices": ("yes", "not at all", "no"), "max_decode_length": None},
}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Gives the checkpoint and the export, which has passed verification."""

    @functools.cache
    def checkpoint(family):
        return (families.FAMILIES | {"t5": huggingface.tiny_t5})[family](tmp_path_factory.mktemp(family))

    @functools.cache
    def make(family, defaults, quantize):
        options = {"max_decode_length": 12, "quantize": quantize, "quality_gate": LOOSE, **DEFAULTS[defaults]}
        with no_workers():
            result = t5_export.export(
                checkpoint(family), tmp_path_factory.mktemp("x"), target="onnx", **options
            )
        return checkpoint(family), result

    return make


@pytest.mark.parametrize("defaults", DEFAULTS)
@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        ("t5", "int8"),
        ("bart", "int8"),
        ("bart", "none"),
        *(
            pytest.param(*pair, marks=pytest.mark.thorough)
            for pair in [("t5", "int4"), ("pegasus", "int8"), ("marian", "int8"), ("marian", "none")]
        ),
    ],
)
def test_a_sound_export_passes_at_the_first_attempt(export, family, quantize, defaults):
    _, result = export(family, defaults, quantize)
    assert result.report.oracle.startswith("transformers")
    assert any(check.name.startswith("serving_default") for check in result.report.checks)
    assert not [note for note in result.notes if "stay in float" in note]


@pytest.mark.parametrize(
    ("family", "defaults"),
    [
        ("bart", {"target_prefix": "Das Haus", "beam_size": 3}),
        ("t5", {"target_prefix": "Das", "sequence_bias": [[[20], 3.0]], "encoder_no_repeat_ngram_size": 1}),
        ("t5", {"regex": "[a-z ]{3,9}"}),
    ],
    ids=str,
)
def test_the_users_own_rules_are_no_difference(export, family, defaults, tmp_path):
    checkpoint, _ = export(family, "greedy", "int8")
    result = t5_export.export(checkpoint, tmp_path, target="onnx", max_decode_length=14, **defaults)
    assert result.report.oracle.startswith("transformers")
    for text in t5_export.load(result.path).predict(["Hello world", "The house"]):
        assert re.fullmatch(defaults.get("regex", f"(?s){defaults.get('target_prefix')}.*"), text)


@pytest.mark.parametrize(
    "defaults",
    [
        {"beam_size": 3, "repetition_penalty": 1.3, "target_prefix": "Das"},
        *(
            pytest.param(x, marks=pytest.mark.thorough)
            for x in (DEFAULTS["constrained"], {"temperature": 0.7, "seed": 1}, DEFAULTS["sampling"])
        ),
    ],
    ids=str,
)
def test_a_quantized_saved_model_is_checked_by_ids(checkpoint, tmp_path, defaults):
    options = {"quantize": "int8", "quality_gate": LOOSE, "max_decode_length": 12, **defaults}
    result = t5_export.export(checkpoint, tmp_path, oracle="numpy", **options)
    assert {"greedy text", "output ids under the defaults"} <= {x.name for x in result.report.checks}
    assert not [note for note in result.notes if "stay in float" in note]
