"""An export whose scores are right, and whose text or ranking is not, is refused."""

import functools
import re

import pytest

import t5_export
from t5_export import sources, verification
from t5_export.models.decoding import Decoding
from t5_export.sources.request import SourceRequest
from t5_export.verification import artifact
from t5_export.verification.oracles import transformers_oracle
from t5_export.verification.settings import VerificationSettings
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
GARBAGE = "7 zebras 9 (ç 6"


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


def saying(text):
    def change(row, _):
        row["outputs"] = [text] * len(row["outputs"]) if isinstance(row["outputs"], list) else text

    return change


def garbage_when_alone(row, rows):
    if rows == 1:
        row["outputs"] = GARBAGE


def shifted(row, _):
    row["scores"] = [score - 2 for score in row["scores"]]


def reversed_probabilities(row, _):
    row["probabilities"] = row["probabilities"][::-1]


@pytest.mark.parametrize(
    ("family", "defaults", "quantize", "signatures", "damage", "failing"),
    [
        ("t5", "greedy", "int8", ["generate", "serving_default"], saying(GARBAGE), "greedy text"),
        ("t5", "greedy", "int8", ["serving_default"], saying(""), "serving_default text"),
        ("t5", "greedy", "int8", ["serving_default"], garbage_when_alone, "serving_default text"),
        ("t5", "constrained", "int8", ["serving_default"], saying(""), "serving_default text"),
        ("t5", "beams", "int8", ["serving_default"], saying(""), "serving_default text"),
        ("t5", "beams", "int8", ["generate", "serving_default"], saying(GARBAGE), "beam search"),
        ("t5", "sampling", "int8", ["serving_default"], saying(""), "serving_default text"),
        ("t5", "choices", "int8", ["serving_default"], saying("yes?"), "serving_default choice"),
        ("t5", "choices", "int8", ["serving_default"], reversed_probabilities, "serving_default choice"),
        ("t5", "greedy", "int8", ["rank"], shifted, "rank"),
        ("bart", "greedy", "int8", ["generate"], saying(GARBAGE), "greedy text"),
        ("bart", "greedy", "int8", ["serving_default"], saying(""), "serving_default text"),
        ("bart", "greedy", "none", ["serving_default"], saying(""), "serving_default text"),
        ("bart", "sampling", "none", ["serving_default"], saying(""), "serving_default text"),
        ("bart", "greedy", "none", ["rank"], reversed_probabilities, "rank"),
    ],
)
def test_a_damaged_signature_is_found(
    export, monkeypatch, family, defaults, quantize, signatures, damage, failing
):
    checkpoint, result = export(family, defaults, quantize)
    reply = artifact._reply

    def damaged(place, policy, signature, columns, options):
        rows = reply(place, policy, signature, columns, options)
        is_spared = failing == "beam search" and "beam_size=1" in columns.get("options", [""])[0]
        for row in rows if signature in signatures and not is_spared else ():
            damage(row, len(rows))
        return rows

    monkeypatch.setattr(artifact, "_reply", damaged)
    monkeypatch.setattr(transformers_oracle, "is_usable", lambda model: False)
    model = sources.read(SourceRequest(str(checkpoint)))
    model = model.with_decoding(Decoding(**{"max_decode_length": 12} | DEFAULTS[defaults]))
    settings = VerificationSettings(gate=None if quantize == "none" else LOOSE)
    report = verification.verify(model, result.path, "native", settings)
    assert failing in [check.name for check in report.checks if not check.passed], report
