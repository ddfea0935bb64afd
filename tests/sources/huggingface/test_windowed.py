"""T5Gemma, T5Gemma 2 and LongT5 against transformers, on texts longer than their windows."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import t5_export
from t5_export import sources
from t5_export.errors import InputError
from t5_export.runtime.text.tokenizer import Tokenizer
from t5_export.sources.request import SourceRequest
from t5_export.verification.checks import NativeChecks
from t5_export.verification.settings import VerificationSettings
from tests.builders import windowed
from tests.builders.windowed import LENGTH, SEARCHES, TEXTS, WINDOWED
from tests.columns import to_rows, without_padding
from tests.fixtures.sharing import built_once
from tests.fixtures.workers import no_workers

THOROUGH = pytest.mark.thorough
BUILDERS = WINDOWED | {
    "t5gemma_by_5": functools.partial(windowed.saved_by_5, "t5gemma"),
    "t5gemma_2_lora": functools.partial(windowed.saved_by_5, "t5gemma_2_lora"),
}
ANY_LOSS = t5_export.QualityGate(
    min_top_token_agreement=0, max_divergence=9
)  # Random weights have close ties.
QUICK = {(name, "onnx") for name in ("t5gemma", "t5gemma_by_5", "t5gemma_2", "longt5_global")}


def checkpoint(name):
    return built_once(f"tiny {name}", BUILDERS[name])


def load(directory):
    """Only eager attention applies the cap on scores."""
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(directory, attn_implementation="eager")


def answers_of(directory, network=None):
    if (directory / "answers.json").exists():
        return json.loads((directory / "answers.json").read_text())
    return windowed.answers(network or load(directory), transformers.AutoTokenizer.from_pretrained(directory))


def export(name, directory, **options):
    if name.endswith("_lora"):
        name, options = name.removesuffix("_lora"), options | {"weights": str(checkpoint(name))}
    oracle = {"oracle": "numpy"} if name == "t5gemma_2" else {}  # transformers 4 does not have it.
    with no_workers():
        result = t5_export.export(checkpoint(name), directory, max_decode_length=LENGTH, **oracle | options)
    assert oracle or result.report.oracle.startswith("transformers"), result.report.caveat
    assert not [note for note in result.notes if "does not read" in note or "changes no id" in note]
    return result


def assert_answers(model, answers):
    rows = map(without_padding, to_rows(model.run("score", {"inputs": TEXTS, "targets": TEXTS[::-1]})))
    for row, answer in zip(rows, answers, strict=True):
        assert row["input_ids"] == answer["input_ids"]
        np.testing.assert_allclose(row["token_log_probs"], answer["token_log_probs"], atol=1e-4, rtol=0)
    for name, search in SEARCHES.items():
        expected = [answer[name] for answer in answers]
        assert len(set(expected)) > 2, "the model is too dull to show a fault"
        assert model.predict(TEXTS, **search) == expected


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=() if (name, target) in QUICK else THOROUGH)
        for name in BUILDERS
        for target in ("onnx", "saved_model", "triton")
        if name in WINDOWED or target == "onnx"
    ],
)
def test_an_export_gives_transformers_answers(name, target, tmp_path):
    path, answers = export(name, tmp_path, target=target).path, answers_of(checkpoint(name))
    for backend in ("compiled", "onnxruntime") if target == "onnx" else ("auto",):
        assert_answers(t5_export.load(path, threads=1, backend=backend), answers)


@THOROUGH
@pytest.mark.parametrize(
    ("target", "quantize"), [("onnx", "int8"), ("onnx", "int4"), ("saved_model", "int8")]
)
@pytest.mark.parametrize("name", WINDOWED)
def test_a_quantized_export_stays_near_transformers(name, target, quantize, tmp_path):
    result = export(name, tmp_path, target=target, quantize=quantize, quality_gate=ANY_LOSS)
    rows = to_rows(
        t5_export.load(result.path, threads=1).run("score", {"inputs": TEXTS, "targets": TEXTS[::-1]})
    )
    found = np.concatenate([without_padding(row)["token_log_probs"] for row in rows])
    expected = np.concatenate([answer["token_log_probs"] for answer in answers_of(checkpoint(name))])
    # Random weights round badly. An unrelated model would be more than one standard deviation away.
    assert 0 < np.abs(found - expected).mean() < {"int8": 0.1, "int4": 0.6}[quantize] * expected.std()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("t5gemma", {"target_modules": ["q_proj", "k_proj", "gate_proj", "out_proj"]}),
        pytest.param(
            "t5gemma",
            {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["lm_head", "norm"]},
            marks=THOROUGH,
        ),
        pytest.param("longt5_global", {"target_modules": ["q", "k", "v"]}, marks=THOROUGH),
    ],
)
def test_an_adapter_is_merged(name, settings, tmp_path):
    import peft

    torch.manual_seed(0)
    adapted = peft.get_peft_model(load(checkpoint(name)), peft.LoraConfig(r=2, **settings)).eval()
    with torch.no_grad():
        for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
            weight += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(tmp_path / "adapter")
    result = export(name, tmp_path / "export", target="onnx", weights=str(tmp_path / "adapter"))
    assert_answers(t5_export.load(result.path), answers_of(checkpoint(name), adapted.get_base_model()))


@pytest.mark.parametrize("target", ["onnx", pytest.param("saved_model", marks=THOROUGH)])
def test_gemmas_tokenizer_neither_restarts_an_output_nor_hides_a_choice(target, tmp_path):
    """It puts the decoder's own start before every text, and nothing after it."""
    model = t5_export.load(export("t5gemma", tmp_path, target=target, target_prefix="the dog").path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("t5gemma"))
    start, network = tokenizer("the dog", return_tensors="pt").input_ids, load(checkpoint("t5gemma"))
    expected = network.generate(
        **tokenizer(TEXTS[0], return_tensors="pt"),
        decoder_input_ids=start,
        max_length=LENGTH + 1,
        use_cache=False,
    )
    (row,) = to_rows(model.run("generate", {"inputs": TEXTS[:1], "options": [""]}))
    assert without_padding(row)["output_ids"] == expected[:, 1:].tolist()

    assert len(model.rank(TEXTS[:3], [["1.", "10."], ["1", "2"], ["10", "12", "2"]])) == 3
    with pytest.raises(ValueError, match="the start of another") as refusal:
        model.rank(TEXTS[:2], [["1", "2", "3"], ["10", "2", "1"]])
    assert refusal.value.row == 1
    with pytest.raises(InputError, match="the start of another"):
        export("t5gemma", tmp_path, target=target, choices=["1", "10"])


def test_verification_asks_about_a_text_that_is_longer_than_the_window(tmp_path):
    model = read(edited("longt5_local", tmp_path, local_radius=450))
    checks = NativeChecks(model.policy, model.vocabulary, model.architecture, VerificationSettings())
    assert max(len(Tokenizer(model.vocabulary).pieces(x.text)) for x in checks.question.prompts) > 700


def edited(name, directory, stack="", **changes):
    directory = shutil.copytree(checkpoint(name), directory / name)
    config = json.loads((directory / "config.json").read_text())
    functools.reduce(dict.get, stack.split(), config).update(changes)
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def read(directory, **request):
    return sources.read(SourceRequest(str(directory), **request))


@pytest.mark.parametrize(("version", "reach"), [("4.57.6", 5), ("5.3.0", 5), ("5.4.0", 6)])
def test_the_encoders_window_is_that_of_the_release_that_saved_it(version, reach, tmp_path):
    architecture = read(edited("t5gemma", tmp_path, transformers_version=version)).architecture
    assert [architecture.attention(x).window for x in architecture.stacks] == [(reach, reach), (3, 0)]


@pytest.mark.parametrize(
    ("name", "stack", "changes", "message"),
    [
        ("t5gemma", "decoder", {"attention_bias": True}, "sets attention_bias"),
        ("t5gemma", "decoder", {"hidden_activation": "relu"}, "each stack its own hidden_activation"),
        ("t5gemma", "decoder", {"layer_types": ["chunked_attention"] * 2}, "layer_types must be"),
        ("t5gemma", "encoder", {"num_key_value_heads": 3}, "kv_heads"),
        ("t5gemma", "encoder", {"rope_scaling": {"rope_type": "yarn"}}, "default or linear"),
        ("t5gemma", "encoder", {"attn_logit_softcapping": 0}, "above 0"),
        ("t5gemma", "", {"decoder": 3}, "decoder must be an object"),
        ("t5gemma_2", "encoder text_config", {"use_bidirectional_attention": True}, "sets use_bidir"),
        ("t5gemma_2", "encoder", {"eoi_token_index": 10**6}, "eoi_token_index"),
        ("longt5_global", "", {"encoder_attention_type": "local"}, "left over: .*global_input_layer_norm"),
        ("longt5_local", "", {"encoder_attention_type": "dense"}, "local or transient-global"),
    ],
)
def test_what_an_export_would_not_compute_is_refused_by_name(name, stack, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(edited(name, tmp_path, stack, **changes))


@THOROUGH
def test_a_t5gemma_with_its_own_head_and_scaled_positions_is_verified(tmp_path, in_process):
    untied = {"tie_word_embeddings": False}
    decoder = untied | {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}
    source = windowed.tiny_t5gemma(tmp_path / "source", decoder=decoder, **untied)
    result = t5_export.export(source, tmp_path / "export", target="onnx", max_decode_length=LENGTH)
    assert result.report.oracle.startswith("transformers"), result.report.caveat
    assert not read(source).architecture.tied


def test_weights_that_were_trained_with_the_windows_in_other_layers_are_refused(tmp_path):
    weights = edited("t5gemma", tmp_path, "decoder", layer_types=["full_attention", "sliding_attention"])
    with pytest.raises(InputError, match="differ in window"):
        read(checkpoint("t5gemma"), weights=str(weights))


def test_a_null_switches_a_cap_off_and_an_unknown_key_of_a_stack_is_named(tmp_path):
    model = read(edited("t5gemma", tmp_path, "decoder", final_logit_softcapping=None, novelty=1))
    assert model.architecture.logit_cap is None
    assert any("sets novelty" in note for note in model.source.notes)


def test_without_a_generation_config_the_decoders_ids_count(tmp_path):
    directory = edited("t5gemma", tmp_path, "decoder", bos_token_id=5)
    config = json.loads((directory / "config.json").read_text())
    del config["bos_token_id"], config["eos_token_id"]
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "generation_config.json").unlink()
    vocabulary = read(directory).vocabulary
    assert (vocabulary.special.start, vocabulary.special.stops) == (5, (1, windowed.END_OF_TURN))
    assert Tokenizer(vocabulary).decode([windowed.END_OF_TURN, windowed.END_OF_IMAGE]) == "<end_of_image>"


def test_the_vision_tower_is_left_out_with_a_note():
    assert any("vision tower is left out" in note for note in read(checkpoint("t5gemma_2")).source.notes)


def test_transformers_4_says_that_it_cannot_verify_t5gemma_2(tmp_path, in_process):
    with pytest.raises(InputError, match=r"(?s)needs transformers 5\.0 or later, not 4.*--oracle=numpy"):
        t5_export.export(checkpoint("t5gemma_2"), tmp_path, target="onnx")


def test_longt5_reads_16384_tokens_and_refuses_more():
    policy = read(checkpoint("longt5_local")).policy
    assert (policy.max_input_length, policy.defaults.truncate) == (16_384, False)
