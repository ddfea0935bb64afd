"""Checkpoints as fine-tuning and converters leave them give what their authors got."""

import shutil

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

import t5_export
from t5_export import sources
from t5_export.sources.request import SourceRequest
from tests.builders import families
from tests.builders.huggingface import PROMPTS, tiny_t5
from tests.builders.huggingface_forms import FORMS, edit_json
from tests.sources.huggingface.original import Original

TEXTS = [text for text in PROMPTS if text]
TARGETS = ["onnx", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("saved_model", "triton"))]
# Those of facebook/bart-large-cnn, with shorter lengths.
SUMMARY = {
    "early_stopping": True,
    "forced_bos_token_id": 0,
    "length_penalty": 2.0,
    "max_length": 24,
    "min_length": 16,
    "no_repeat_ngram_size": 3,
    "num_beams": 3,
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {name: families.FAMILIES[name](tmp_path_factory.mktemp(name)) for name in ("bart", "marian")}


@pytest.fixture
def copy(originals, tmp_path):
    def copied(name, **generation):
        directory = shutil.copytree(originals[name], tmp_path / name)
        edit_json(directory / "generation_config.json", **generation)
        return directory

    return copied


def export(directory, target, **options):
    result = t5_export.export(directory, directory.parent / "export", target=target, **options)
    assert result.report.oracle.startswith("transformers"), result.report.caveat
    return t5_export.load(result.path, threads=1)


@pytest.mark.parametrize("target", TARGETS)
def test_a_summarizer_that_was_saved_again_keeps_its_search_and_a_short_limit_clamps_its_minimum(
    copy, target, in_process
):
    directory = copy("bart", _from_model_config=True, **SUMMARY)
    edit_json(directory / "config.json", force_bos_token_to_be_generated=True, **SUMMARY)
    original = Original(directory)
    whole, short = original.texts(TEXTS), original.texts(TEXTS, max_new_tokens=10)
    transformers.AutoModelForSeq2SeqLM.from_pretrained(directory).save_pretrained(directory)
    exported = export(directory, target)
    assert exported.predict(TEXTS) == whole
    assert exported.predict(TEXTS, max_decode_length=10) == short


@pytest.mark.parametrize("target", TARGETS)
def test_a_tied_marian_ignores_a_stale_head(copy, target, in_process):
    directory = copy("marian", max_length=14)
    expected = Original(directory).texts(TEXTS)
    state = safetensors.torch.load_file(path := directory / "model.safetensors")
    state["lm_head.weight"] = 0.02 * torch.randn_like(state["model.shared.weight"])
    safetensors.torch.save_file(state, path, {"format": "pt"})
    assert export(directory, target).predict(TEXTS) == Original(directory).texts(TEXTS) == expected


@pytest.mark.parametrize("target", TARGETS)
def test_an_output_need_not_copy_its_input_and_may_lose_its_spaces(copy, target, in_process):
    directory = copy("marian", max_length=14, num_beams=2, encoder_no_repeat_ngram_size=2)
    edit_json(directory / "tokenizer_config.json", clean_up_tokenization_spaces=True)
    original = Original(directory)
    space, comma = original.tokenizer.convert_tokens_to_ids(["▁", ","])
    original.network.generation_config.sequence_bias = [[[space], 20.0], [[space, comma], 60.0]]
    original.network.save_pretrained(directory)
    texts = ["The house", "Hello world", "a dog , a fox"]
    spaced = [original.texts([text])[0] for text in texts]
    expected = list(map(original.tokenizer.clean_up_tokenization, spaced))
    assert spaced != expected and spaced != original.texts(texts, encoder_no_repeat_ngram_size=0)
    assert export(directory, target).predict(texts) == expected


@pytest.mark.parametrize("stands_alone", [True, False])
def test_an_adapters_generation_config_is_applied(tmp_path, stands_alone, in_process):
    form = FORMS["lora"](tmp_path)
    edit_json(form.source / "generation_config.json", min_length=7, num_beams=2)
    own = {"num_beams": 3, "max_length": 9}
    ids = {"decoder_start_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
    transformers.GenerationConfig(**own, **ids if stands_alone else {}).save_pretrained(tmp_path / "adapter")
    expected = Original(form.source, form.network).texts(TEXTS, **own, min_length=0 if stands_alone else 7)
    assert export(form.source, "onnx", **form.options).predict(TEXTS) == expected


@pytest.mark.parametrize("target", TARGETS)
def test_an_untied_bart_answers_as_the_model_that_was_saved(target, tmp_path, in_process):
    """transformers 4.57 saves its one token table once, and loads random ones for the two stacks."""
    (directory := tmp_path / "bart").mkdir()
    (tokenizer := families.bart_tokenizer(directory)).save_pretrained(directory)
    network = families.lively_model(
        transformers.BartForConditionalGeneration, tokenizer, tie_word_embeddings=False
    )
    network.save_pretrained(directory)
    expected = Original(directory, network).texts(TEXTS, max_new_tokens=12)
    assert export(directory, target, max_decode_length=12).predict(TEXTS) == expected


def trained_with_lora(directory, adapter, copied, added_tokens=0):
    """One step of training, in effect: whatever has a gradient moves."""
    torch.manual_seed(0)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    network.resize_token_embeddings(network.config.vocab_size + added_tokens, mean_resizing=False)
    settings = peft.LoraConfig(
        task_type="SEQ_2_SEQ_LM", target_modules=["v", "v_proj"], modules_to_save=copied
    )
    adapted, ids = peft.get_peft_model(network, settings).eval(), torch.tensor([[5, 6]])
    adapted(input_ids=ids, decoder_input_ids=ids).logits.sum().backward()
    for weight in (weight for weight in adapted.parameters() if weight.grad is not None):
        weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(adapter)
    return adapted.get_base_model()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "copied",
    [["embed_tokens", "lm_head"], pytest.param(["embed_tokens"], marks=pytest.mark.thorough)],
    ids="+".join,
)
def test_each_stack_reads_the_table_that_peft_trained_for_it(copy, copied, target, tmp_path, in_process):
    directory = copy("bart", max_length=12)
    network = trained_with_lora(directory, tmp_path / "adapter", copied)
    exported = export(directory, target, weights=tmp_path / "adapter")
    assert (
        exported.predict(TEXTS)
        == Original(directory, network).texts(TEXTS)
        != Original(directory).texts(TEXTS)
    )


@pytest.mark.parametrize("build", [tiny_t5, families.tiny_bart, families.marian_with_two_tables])
def test_any_choice_of_tables_may_be_trained_and_resized(build, tmp_path):
    directory = build(tmp_path / "base")
    for copied in (None, ["shared", "lm_head"], ["embed_tokens"], ["decoder.embed_tokens"], ["lm_head"]):
        for added_tokens in (0, 3):
            network = trained_with_lora(directory, tmp_path / "adapter", copied, added_tokens)
            model = sources.read(SourceRequest(str(directory), weights=str(tmp_path / "adapter")))
            for name, module in (
                (model.architecture.table_name("encoder"), network.get_encoder().embed_tokens),
                (model.architecture.table_name("decoder"), network.get_decoder().embed_tokens),
                (model.architecture.head_name, network.lm_head),
            ):
                np.testing.assert_array_equal(model.tensors[name].read(), module.weight.detach(), str(copied))
