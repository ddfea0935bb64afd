"""Each check is seen to fail: on a damaged reply, on nonsense under any defaults, and on nothing at all."""

import dataclasses
import functools
import json
import shutil
from unittest import mock

import numpy as np
import pytest

import t5_export
from t5_export import main, sources, verification
from t5_export.artifacts import layout
from t5_export.runtime.api.calls import Kind, Output, Result
from t5_export.runtime.api.options import Options, Policy
from t5_export.runtime.text.tokenizer import Tokenizer, Vocabulary
from t5_export.runtime.text.vocabulary import SpecialTokens
from t5_export.sources.request import SourceRequest
from t5_export.verification import artifact, comparison, elmo
from t5_export.verification.checks import NativeChecks
from t5_export.verification.oracle_choice import Oracle
from t5_export.verification.report import Report
from t5_export.verification.settings import VerificationSettings
from tests.builders import mesh
from tests.fixtures.workers import no_workers

pytestmark = pytest.mark.usefixtures("in_process")

# Just loose enough for random weights in int8.
GATE = t5_export.QualityGate(min_top_token_agreement=0.7, max_divergence=0.5, min_identical_outputs=0.1)
WRITING = ("generate", "serving_default")
BY_IDS, GAPS = "output ids under the defaults", "token log-probabilities under the defaults"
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
    "high penalty": {"repetition_penalty": 3.0},
    "no repeats": {"no_repeat_ngram_size": 1, "min_decode_length": 6},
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


@pytest.fixture(scope="module", autouse=True)
def one_answer_to_each_question():
    """Only the export is damaged, and the oracle would take a quarter of each test's time."""
    known, consult = {}, Oracle.consult

    def remembered(oracle, model, question):
        key = repr((oracle.answer, model.policy, question))
        if key not in known:
            known[key] = consult(oracle, model, question)
        return known[key]

    with mock.patch.object(Oracle, "consult", remembered):
        yield


@pytest.fixture
def report(checkpoint, exported, monkeypatch):
    """Verifies the compiled back end again, with `answer(original, call)` for a function of the worker's."""
    of_backend = NativeChecks.of_backend

    def unless_onnxruntime(checks, asked, *more, **named):
        return [] if asked.backend == "onnxruntime" else of_backend(checks, asked, *more, **named)

    def verify(defaults, quantize, answer, function="_answer"):
        path = exported(defaults, quantize).path
        monkeypatch.setattr(NativeChecks, "of_backend", unless_onnxruntime)
        monkeypatch.setattr(artifact, function, functools.partial(answer, getattr(artifact, function)))
        model = sources.read(SourceRequest(str(checkpoint)))
        model = model.with_decoding(t5_export.Decoding(**{"max_decode_length": 12} | DEFAULTS[defaults]))
        settings = VerificationSettings(gate=None if quantize == "none" else GATE, oracle="numpy")
        return verification.verify(model, path, "native", settings)

    return verify


def failures(report):
    return {check.name for check in report.failures}


def damaging(signatures, damage, when=lambda call: True):
    def answer(original, call):
        results = original(call)
        is_served = call.kind is Kind.GENERATE and not call.log_probs
        if ("serving_default" if is_served else call.kind) in signatures and when(call):
            for result in (x for x in results if not x.error):
                damage(result)
        return results

    return answer


def under_defaults(call):
    """The plain greedy text is asked for 20 tokens."""
    return call.kind is Kind.GENERATE and call.rows[0].options.max_decode_length == 12


def saying(text):
    def damage(result):
        result.outputs = [output._replace(text=text) for output in result.outputs]

    return damage


def adding(name, amount, among="outputs"):
    def damage(result):
        if name in Output._fields:
            found = getattr(result, among)
            setattr(
                result,
                among,
                [x._replace(**{name: np.add(getattr(x, name), amount).tolist()}) for x in found],
            )
        else:
            setattr(result, name, np.add(getattr(result, name), amount))

    return damage


def reversing_choices(result):
    result.choices = [
        x._replace(score=y.score) for x, y in zip(result.choices, result.choices[::-1], strict=True)
    ]


def decoding_with(when=under_defaults, **changes):
    """The export takes other options. Its ids, text and log-probabilities still fit each other."""

    def answer(original, call):
        rows = [row._replace(options=dataclasses.replace(row.options, **changes)) for row in call.rows]
        return original(dataclasses.replace(call, rows=rows) if when(call) else call)

    return answer


def refusing(*_):
    raise artifact.Broken("no such file")


SERVED, GARBAGE = ["serving_default"], saying("garbage")
DAMAGES = [
    ("token ids", "greedy", "none", damaging(["score"], adding("input_ids", 1))),
    ("embeddings", "greedy", "none", damaging(["embed"], adding("vector", 0.01))),
    ("embeddings", "greedy", "none", damaging(["embed"], adding("vector", np.nan))),
    ("embeddings", "greedy", "int8", damaging(["embed"], adding("vector", 1))),
    ("log-probabilities", "greedy", "none", damaging(["score"], adding("log_probs", -0.01))),
    ("greedy text", "greedy", "none", damaging(["generate"], GARBAGE)),
    ("greedy text", "greedy", "int8", damaging(["generate"], GARBAGE)),
    ("greedy text", "greedy", "int8", damaging(["generate"], adding("ids", 10**6))),
    ("greedy text", "greedy", "int8", damaging(["generate"], adding("score", -2))),
    ("greedy scores, per token", "greedy", "none", damaging(["generate"], adding("score", -0.1))),
    ("output ids", "greedy", "none", damaging(["generate"], adding("ids", 1))),
    ("token log-probabilities", "greedy", "none", damaging(["generate"], adding("log_probs", -0.01))),
    ("token log-probabilities", "greedy", "int8", damaging(["generate"], adding("log_probs", -2))),
    (GAPS, "beams", "none", damaging(["generate"], adding("log_probs", -0.005), under_defaults)),
    (BY_IDS, "beams", "none", damaging(["generate"], adding("ids", 1), under_defaults)),
    (BY_IDS, "beams", "int8", decoding_with(length_penalty=1.5)),
    (BY_IDS, "sampling", "none", decoding_with(lambda call: call.rows[0].options.top_k, top_k=0, seed=0)),
    ("top-token agreement", "greedy", "int8", damaging(["score"], adding("top_ids", 1))),
    ("divergence", "greedy", "int8", damaging(["score"], adding("log_probs", -1))),
    ("identical outputs", "greedy", "int8", damaging(["generate"], GARBAGE)),
    ("serving_default text", "greedy", "none", damaging(SERVED, GARBAGE)),
    (
        "serving_default text",
        "greedy",
        "int8",
        damaging(SERVED, saying(""), lambda call: len(call.rows) == 1),
    ),
    ("serving_default text", "greedy", "int8", decoding_with(lambda call: call.echoes, max_decode_length=11)),
    ("serving_default text", "beams", "none", damaging(WRITING, GARBAGE, under_defaults)),
    (
        "serving_default text",
        "sampling",
        "none",
        decoding_with(lambda call: call.echoes, temperature=50, seed=0),
    ),
    ("serving_default text", "seeded", "none", damaging(SERVED, GARBAGE)),
    ("rules", "regex", "none", damaging(SERVED, saying("Garbage"))),
    ("rules", "banned_words", "int8", damaging(SERVED, GARBAGE)),
    ("rules", "json_schema", "none", damaging(SERVED, GARBAGE)),
    ("rules", "prefix", "int8", damaging(SERVED, GARBAGE)),
    ("rank", "greedy", "none", damaging(["rank"], adding("score", -1, "choices"))),
    ("rank", "greedy", "int8", damaging(["rank"], adding("score", -2, "choices"))),
    ("rank", "greedy", "none", damaging(["rank"], GARBAGE)),
    ("serving_default choice", "choices", "none", damaging(SERVED, GARBAGE)),
    ("serving_default choice", "choices", "none", damaging(SERVED, reversing_choices)),
    (
        "an input that is too long",
        "greedy",
        "none",
        decoding_with(lambda call: call.row_errors, truncate=True),
    ),
    ("loading", "greedy", "none", refusing),
]


@pytest.mark.parametrize(("check", "defaults", "quantize", "answer"), DAMAGES)
def test_a_damaged_reply_fails_its_check(report, check, defaults, quantize, answer):
    assert check in failures(report(defaults, quantize, answer))


@pytest.mark.parametrize(
    ("defaults", "changes"),
    [
        ("regex", {"regex": "[a-m]{3,9}"}),
        ("banned_words", {"banned_words": ("e", "a", "o", "t")}),
        ("prefix", {"target_prefix": "Das Haus"}),
        ("low penalty", {"repetition_penalty": 1.0}),
        ("high penalty", {"repetition_penalty": 1.0}),
        ("no repeats", {"no_repeat_ngram_size": 2}),
        ("ban_unknown", {"no_repeat_ngram_size": 1}),
        ("beams", {"target_prefix": "Das Haus"}),
    ],
    ids=str,
)
def test_quantized_text_that_was_decoded_under_other_controls_is_refused(report, defaults, changes):
    assert BY_IDS in failures(report(defaults, "int8", decoding_with(**changes)))


def test_one_wrong_token_at_the_end_of_one_quantized_output_is_refused(report, exported):
    tokenizer = Tokenizer(Vocabulary.load(exported("prefix", "int8").path))

    def with_the_runner_up(original, call):
        found = original(call)
        if under_defaults(call) and len(found) > 1:
            result, top = next(x for x in found if len(x[0].outputs[0].ids) == 12)
            output = result.outputs[0]
            token = next(x for x in top[-1] if top[-1][x] < output.log_probs[-1] - 0.1)
            ids, log_probs = [*output.ids[:-1], token], [*output.log_probs[:-1], top[-1][token]]
            result.outputs = [Output(tokenizer.decode(ids), sum(log_probs), ids, log_probs)]
        return found

    (failure,) = report("prefix", "int8", with_the_runner_up, "_traced").failures
    assert failure.name == BY_IDS and "token 12 is behind" in failure.quotation


def test_a_quantized_export_without_ids_is_not_called_verified(exported, checkpoint, monkeypatch):
    path, open_export = exported("greedy", "int8").path, artifact._open
    # Only an old SavedModel lacks ids.
    monkeypatch.setattr(artifact, "_open", lambda *given: ("tensorflow", open_export(*given)[1], False))
    model = sources.read(SourceRequest(str(checkpoint))).with_decoding(
        t5_export.Decoding(max_decode_length=12)
    )
    found = verification.verify(model, path, "native", VerificationSettings(gate=GATE))
    assert str(found).startswith("Checked only against transformers") and "no output ids" in found.caveat
    assert not {"greedy text", BY_IDS} & {check.name for check in found.checks}


def test_every_check_that_an_export_faces_is_failed_above(exported):
    reports = [exported(*case).report for case in {damage[1:3] for damage in DAMAGES}]
    names = {check.name.removesuffix(", on onnxruntime") for report in reports for check in report.checks}
    assert names <= {damage[0] for damage in DAMAGES}


@pytest.mark.parametrize(
    ("defaults", "quantize"),
    [
        pytest.param(name, quantize, marks=() if is_quick else THOROUGH)
        for name in list(DEFAULTS)[list(DEFAULTS).index("ban_unknown") :]
        for quantize in ("none", "int8")
        for is_quick in [name in ("ban_unknown", "regex", "prefix", "low penalty")]
    ],
)
def test_nonsense_that_keeps_the_rules_is_refused(report, defaults, quantize):
    answer = damaging(WRITING, saying(NONSENSE.get(defaults, "garbage")), under_defaults)
    assert failures(report(defaults, quantize, answer)) & {"serving_default text", BY_IDS}


@pytest.mark.parametrize(
    ("regex", "results", "start"),
    [
        ("[a-z]+!", [Result([Output("done!")]), Result([Output("rambl")], breaks_rule=True)], "ok"),
        ("[a-z]+!", [Result([Output("rambl")], breaks_rule=True)], "rules:"),
        ("[[:alpha:]]+", [Result([Output("word")])], "ok"),
    ],
)
def test_the_check_of_rules_refuses_no_sound_text(checkpoint, regex, results, start):
    tokenizer = Tokenizer(sources.read(SourceRequest(str(checkpoint))).vocabulary)
    assert str(comparison.of_rules(results, Options(regex=regex), tokenizer)[0]).split()[0] == start


def test_a_fault_that_is_not_of_rounding_is_not_blamed_on_the_gate(checkpoint, tmp_path, monkeypatch):
    answer = damaging(["score"], adding("input_ids", 1))
    monkeypatch.setattr(artifact, "_answer", functools.partial(answer, artifact._answer))
    with pytest.raises(t5_export.CheckFailed, match="(?s)FAIL  token ids.*please report it"):
        t5_export.export(
            checkpoint, tmp_path, target="onnx", quantize="int8", oracle="numpy", max_decode_length=4
        )


def test_a_dropped_sampling_setting_fails():
    policy = Policy(Options(temperature=0.7))
    check = comparison.settings({"temperature": 0.7, "top_k": 50}, policy, SpecialTokens())
    assert str(check) == "FAIL  the checkpoint's settings: top_k is 0, not 50"


def test_a_manifest_that_lists_no_files_fails(exported, tmp_path):
    path = shutil.copytree(exported("greedy", "none").path, tmp_path / "1") / layout.MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()) | {"files": {}}))
    assert main.main(["verify", str(path.parent)]) != 0


def test_a_figure_of_which_nothing_is_required_is_not_shown_as_passed():
    assert str(comparison._at_least("identical outputs", [False], 0, "texts")).split()[0] == "identical"


@THOROUGH
@pytest.mark.parametrize(("temperature", "text", "check"), [(0, "garbage", "text"), (1, "", "replies")])
def test_an_estimator_graphs_text_can_fail(tmp_path, monkeypatch, temperature, text, check):
    source, options = mesh.model_dir("t5.1.1"), {"temperature": temperature, "max_decode_length": 8}
    result = t5_export.export(source, tmp_path, engine="estimator", **options)
    assert str(result.report).startswith("Checked only" if temperature else "Verified")
    monkeypatch.setattr(
        artifact.Artifact, "serve", lambda self, asked: [Result([Output(text)])] * (len(asked) + 1)
    )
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
        comparison.embeddings([], [], None),
        comparison.embeddings([], [], gate),
        comparison.output_ids([], []),
        comparison.of_searched_default([], [], []),
        *comparison.quality([], [], [], [], gate),
        elmo._check("sentences", []),
        Report("nothing", ()),
    ]
    assert [check for check in checks if check.passed] == []
