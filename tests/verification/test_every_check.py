"""Each check is seen to fail: on a damaged reply, on nonsense under any defaults, and on nothing at all."""

import functools
import json
import shutil

import numpy as np
import pytest

import t5_export
from t5_export import main, sources, verification
from t5_export.artifacts import layout
from t5_export.runtime.api.options import Options
from t5_export.sources.request import SourceRequest
from t5_export.verification import artifact, comparison, consistency, elmo, quality
from t5_export.verification.report import Report
from t5_export.verification.settings import VerificationSettings
from tests.builders import mesh
from tests.fixtures.workers import no_workers

pytestmark = pytest.mark.usefixtures("in_process")

# Just loose enough for random weights in int8.
GATE = t5_export.QualityGate(min_top_token_agreement=0.7, max_divergence=0.5, min_identical_outputs=0.1)
WRITING = ("generate", "serving_default")
THOROUGH = pytest.mark.thorough
DEFAULTS = {
    "greedy": {},
    "beams": {"beam_size": 3},
    "sampling": {"temperature": 0.2},
    "seeded": {"temperature": 0.7, "seed": 3},
    "choices": {"choices": ("yes", "not at all", "no"), "max_decode_length": None},
    "ban_unknown": {"ban_unknown": True},
    "banned_words": {"banned_words": ("e",)},
    "regex": {"regex": "[a-z]{3,9}"},
    "json_schema": {"json_schema": {"type": "integer", "minimum": 10, "maximum": 999}},
    "prefix": {"target_prefix": "Das"},
    "low penalty": {"repetition_penalty": 0.7},
    "bias": {"sequence_bias": [[[20], 2.0]]},
    "no input token": {"encoder_no_repeat_ngram_size": 1},
    "ruled beams": {"regex": "[a-z]{3,9}", "beam_size": 3},
    "ruled samples": {"regex": "[a-z]{3,9}", "temperature": 0.7},
}
# Each keeps its rule, so only the model can tell that it is wrong.
NONSENSE = {"banned_words": "qq zk", "json_schema": "987", "prefix": "Das garbage"}


@pytest.fixture(scope="module")
def exported(checkpoint, tmp_path_factory):
    @functools.cache
    def make(defaults, quantize):
        options = {"max_decode_length": 12, "quantize": quantize, "quality_gate": GATE, **DEFAULTS[defaults]}
        with no_workers():
            return t5_export.export(
                checkpoint, tmp_path_factory.mktemp("x"), target="onnx", oracle="numpy", **options
            )

    return make


@pytest.fixture
def failures(checkpoint, exported, monkeypatch):
    """The names of the checks that fail once `damage(row, options)` has changed those signatures' replies."""

    def verify(defaults, quantize, signatures, damage):
        path, reply = exported(defaults, quantize).path, artifact._reply

        def damaged(place, policy, signature, columns, options):
            rows = reply(place, policy, signature, columns, options)
            for row in rows if signature in signatures else ():
                damage(row, policy.options(columns.get("options", [""])[0]))
            return rows

        monkeypatch.setattr(artifact, "_reply", damaged)
        model = sources.read(SourceRequest(str(checkpoint)))
        model = model.with_decoding(t5_export.Decoding(**{"max_decode_length": 12} | DEFAULTS[defaults]))
        settings = VerificationSettings(gate=None if quantize == "none" else GATE, oracle="numpy")
        return {check.name for check in verification.verify(model, path, "native", settings).failures}

    return verify


def saying(text, when=lambda options: True):
    def damage(row, options):
        if when(options):
            row["outputs"] = [text] * len(row["outputs"]) if isinstance(row["outputs"], list) else text

    return damage


def adding(name, amount):
    def damage(row, _):
        row[name] = np.add(row[name], amount).tolist()

    return damage


def refusing(*_):
    raise artifact.Broken("no such file")


DAMAGES = [
    ("token ids", "greedy", "none", ["score"], adding("input_ids", 1)),
    ("embeddings", "greedy", "none", ["embed"], adding("embeddings", 0.01)),
    ("embeddings", "greedy", "none", ["embed"], adding("embeddings", np.nan)),
    ("embeddings", "greedy", "int8", ["embed"], adding("embeddings", 1)),
    ("log-probabilities", "greedy", "none", ["score"], adding("token_log_probs", -0.01)),
    ("greedy text", "greedy", "none", ["generate"], saying("garbage")),
    ("greedy text", "greedy", "int8", ["generate"], saying("garbage")),
    ("greedy scores, per token", "greedy", "none", ["generate"], adding("scores", -0.1)),
    ("top-token agreement", "greedy", "int8", ["score"], adding("top_ids", 1)),
    ("divergence", "greedy", "int8", ["score"], adding("token_log_probs", -1)),
    ("identical outputs", "greedy", "int8", ["generate"], saying("garbage")),
    ("serving_default text", "greedy", "none", ["serving_default"], saying("garbage")),
    ("serving_default text", "beams", "none", WRITING, saying("garbage", lambda x: x.beam_size > 1)),
    ("serving_default text", "sampling", "none", ["serving_default"], saying("garbage")),
    ("serving_default text", "seeded", "none", ["serving_default"], saying("garbage")),
    ("beam search", "beams", "int8", WRITING, saying("garbage", lambda x: x.beam_size > 1)),
    ("sampling from the top token", "sampling", "none", ["generate"], saying("garbage", lambda x: x.top_k)),
    ("first tokens", "regex", "int8", ["serving_default"], saying("garbage")),
    ("rules", "regex", "none", ["serving_default"], saying("Garbage")),
    ("rules", "banned_words", "int8", ["serving_default"], saying("garbage")),
    ("rules", "json_schema", "none", ["serving_default"], saying("garbage")),
    ("rules", "prefix", "int8", ["serving_default"], saying("garbage")),
    ("rank", "greedy", "none", ["rank"], adding("scores", -1)),
    ("rank", "greedy", "none", ["rank"], adding("probabilities", 0.1)),
    ("rank", "greedy", "none", ["rank"], saying("garbage")),
    ("serving_default choice", "choices", "none", ["serving_default"], saying("garbage")),
    ("loading", "greedy", "none", ["embed"], refusing),
]


@pytest.mark.parametrize(("check", "defaults", "quantize", "signatures", "damage"), DAMAGES)
def test_a_damaged_reply_fails_its_check(failures, check, defaults, quantize, signatures, damage):
    assert check in failures(defaults, quantize, signatures, damage)


def test_an_input_that_is_too_long_and_answered_fails(exported, failures, monkeypatch):
    exported("greedy", "none")
    reply = artifact._reply

    def cutting(place, policy, signature, columns, options):
        return reply(
            place, policy, signature, columns, {"truncate": True} if signature == "embed" else options
        )

    monkeypatch.setattr(artifact, "_reply", cutting)
    assert failures("greedy", "none", [], None) == {"an input that is too long"}


def test_every_check_that_an_export_faces_is_failed_above(exported):
    reports = [exported(*case).report for case in {damage[1:3] for damage in DAMAGES}]
    names = {check.name.removesuffix(", on onnxruntime") for report in reports for check in report.checks}
    assert names <= {"an input that is too long", *(damage[0] for damage in DAMAGES)}


@pytest.mark.parametrize(
    ("defaults", "quantize"),
    [
        pytest.param(name, quantize, marks=() if is_quick else THOROUGH)
        for name in list(DEFAULTS)[list(DEFAULTS).index("ban_unknown") :]
        for quantize in ("none", "int8")
        for is_quick in [name in ("ban_unknown", "regex", "prefix", "low penalty")]
    ],
)
def test_nonsense_that_keeps_the_rules_is_refused(failures, defaults, quantize):
    """The plain greedy text, which is asked for 20 tokens, is left sound."""
    damage = saying(NONSENSE.get(defaults, "garbage"), lambda options: options.max_decode_length == 12)
    assert failures(defaults, quantize, WRITING, damage) & {"serving_default text", "first tokens"}


def test_a_dropped_sampling_setting_fails():
    (check,) = comparison.settings({"temperature": 0.7, "top_k": 50}, Options(temperature=0.7))
    assert str(check) == "FAIL  sampling: top_k is 0, not 50"


def test_a_manifest_that_lists_no_files_fails(exported, tmp_path):
    path = shutil.copytree(exported("greedy", "none").path, tmp_path / "1") / layout.MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()) | {"files": {}}))
    assert main.main(["verify", str(path.parent)]) != 0


def test_a_figure_of_which_nothing_is_required_is_not_shown_as_passed():
    assert str(quality._at_least("identical outputs", [False], 0, "texts")).split()[0] == "identical"


@THOROUGH
@pytest.mark.parametrize(("temperature", "text", "check"), [(0, "garbage", "text"), (1, "", "replies")])
def test_an_estimator_graphs_text_can_fail(tmp_path, monkeypatch, temperature, text, check):
    source, options = mesh.model_dir("t5.1.1"), {"temperature": temperature, "max_decode_length": 8}
    result = t5_export.export(source, tmp_path, engine="estimator", **options)
    assert str(result.report).startswith("Checked only" if temperature else "Verified")
    monkeypatch.setattr(artifact.Artifact, "serve", lambda self, texts: [{"outputs": text}] * len(texts))
    model = sources.read(SourceRequest(str(source))).with_decoding(t5_export.Decoding(**options))
    report = verification.verify(model, result.path, "estimator", VerificationSettings())
    assert [found.name for found in report.failures] == [check]


@pytest.mark.parametrize("wrong", [np.ones(2), np.full(2, np.nan), np.zeros(3)], ids=str)
def test_elmo_vectors_of_other_values_or_shape_fail(wrong):
    assert not elmo._check("sentences", [(*elmo._gap(wrong.astype(np.float32), np.zeros(2)), "elmo")]).passed


def test_no_check_passes_on_nothing():
    gate = t5_export.QualityGate()
    checks = [
        comparison.token_ids([], []),
        comparison.embeddings([], []),
        comparison.log_probabilities([], []),
        comparison.of_searched_default([], [], []),
        consistency.of_openings([], []),
        quality.embeddings([], [], gate),
        *quality.of_decoder([], [], [], [], gate),
        elmo._check("sentences", []),
        Report("nothing", ()),
    ]
    assert [check for check in checks if check.passed] == []
