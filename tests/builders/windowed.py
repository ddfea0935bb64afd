"""Tiny seeded T5Gemmas and LongT5s, whose windows are shorter than the tests' inputs and outputs.

`WINDOWED[name](directory)` saves one and returns the directory. Only transformers 5 can build a T5Gemma 2,
so what it saved is kept in an archive, with its own answers:

    PYTHONPATH=DIRECTORY_WITH_TRANSFORMERS_5 python -m tests.builders.windowed A_TINY_T5GEMMA_OF_VERSION_4
"""

import functools
import io
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

from tests.builders.huggingface import CORPUS, GATED_UNTIED, PROMPTS, tiny_t5

ARCHIVE = Path(__file__).parents[1] / "data" / "t5gemma_by_transformers_5.tar.xz"
LENGTH = 16
END_OF_TURN, END_OF_IMAGE = 8, 9
TEXTS = (*PROMPTS, "A fox <end_of_image> jumps\n\nover the dog<end_of_image>", "a <pad> b")
SEARCHES = {"greedy": {"min_new_tokens": 9}, "beams": {"num_beams": 3}}
CHAT_TEMPLATE = """\
{{ bos_token }}
{%- for message in messages %}
    {% if message.role == 'system' %}
        {{ raise_exception('There is no system role') }}
    {% endif %}
<start_of_turn>{{ 'model' if message.role == 'assistant' else message.role }}
{{ message.content | trim }}<end_of_turn>
{% endfor %}
{% if add_generation_prompt %}
<start_of_turn>model
{% endif %}
"""
_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "sliding_window": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "query_pre_attn_scalar": 6,
    "max_position_embeddings": 300,
}
_DECODER = _ENCODER | {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "sliding_window": 4,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 12,
    "query_pre_attn_scalar": 9,
}


@functools.cache
def gemma_pieces():
    """Trained as Gemma's were: bytes, no space before a text, and runs of white space as whole symbols."""
    import sentencepiece

    model = io.BytesIO()
    symbols = ["<mask>", "<unused0>", "<unused1>", "<start_of_turn>", "<end_of_turn>", "<end_of_image>"]
    symbols += ["\n", "\n\n", *("▁" * count for count in range(2, 6)), "<b>"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.splitlines() * 4),
        model_writer=model,
        model_type="bpe",
        vocab_size=480,
        byte_fallback=True,
        character_coverage=1.0,
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        eos_piece="<eos>",
        bos_piece="<bos>",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        split_digits=True,
        normalization_rule_name="identity",
        user_defined_symbols=symbols,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def gemma_tokenizer(directory, **settings):
    import transformers

    directory.mkdir(parents=True, exist_ok=True)
    (directory / "tokenizer.model").write_bytes(gemma_pieces())
    turns = {"additional_special_tokens": ["<start_of_turn>", "<end_of_turn>"]}
    tokenizer = transformers.GemmaTokenizerFast.from_pretrained(directory, **turns | settings)
    tokenizer.save_pretrained(directory)
    return tokenizer


def _lively(network_class, config, tokenizer):
    """Random weights that behave like trained ones: the output follows the prompt, and often ends."""
    import torch

    torch.manual_seed(0)
    config._attn_implementation = "eager"
    model = network_class(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_()
            if name == "model.decoder.norm.weight":  # With signs, or a tied model repeats its last token.
                weight.copy_(weight.sign() + 0.1 * weight - 1)
            elif "norm" in name:
                weight.mul_(0.3)
            elif weight.ndim > 1:
                weight.mul_((1.5 if "embed_tokens" in name else 1) * weight.shape[1] ** -0.5)
        head, written = model.lm_head.out_proj.weight, set(tokenizer(CORPUS).input_ids)
        head[[token for token in range(2, len(head)) if token not in written]] *= 0.5  # Mostly bytes.
        inputs, outputs = torch.tensor(sorted(written))[torch.randint(len(written), (2, 48, 12))]
        outputs[:, 0] = tokenizer.bos_token_id
        states = model.model(input_ids=inputs, decoder_input_ids=outputs).last_hidden_state
        usual = torch.linalg.qr(torch.stack([states.mean((0, 1)), states[:, 0].mean(0)], 1)).Q
        head[10:] -= head[10:] @ usual @ usual.T  # Or some tokens would win whatever the input.
        logits = states.flatten(0, 1) @ head.T
        for end in (1, END_OF_TURN):
            head[end] /= (logits[:, end] / logits[:, 10:].amax(1)).quantile(0.96)
    return model


def tiny_t5gemma(directory, encoder=(), decoder=(), **settings):
    """Instruction-tuned, with stacks that differ in every size."""
    import transformers

    tokenizer = gemma_tokenizer(directory := Path(directory), chat_template=CHAT_TEMPLATE)
    shared = {"vocab_size": len(tokenizer), "eos_token_id": [1, END_OF_TURN]}
    config = transformers.T5GemmaConfig(
        encoder=_ENCODER | shared | {"attn_logit_softcapping": 3.0, "rope_theta": 500.0} | dict(encoder),
        decoder=_DECODER
        | shared
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 9.0}
        | dict(decoder),
        **shared | settings,
    )
    _lively(transformers.T5GemmaForConditionalGeneration, config, tokenizer).save_pretrained(directory)
    return directory


def _t5gemma_2(tokenizer):
    import transformers

    rope = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    }
    text = _ENCODER | {"vocab_size": len(tokenizer), "rope_parameters": rope, "num_key_value_heads": 1}
    text |= {"head_dim": 16, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4, "vision_use_head": False}
    images = {"mm_tokens_per_image": 4, "boi_token_index": 5, "eoi_token_index": END_OF_IMAGE}
    config = transformers.T5Gemma2Config(
        encoder={"text_config": text, "vision_config": vision, **images},
        decoder=text | {"sliding_window": 4, "num_key_value_heads": 2, "intermediate_size": 48},
        image_token_index=6,
    )
    return _lively(transformers.T5Gemma2ForConditionalGeneration, config, tokenizer)


def answers(model, tokenizer, uses_cache=False):
    """What transformers makes of TEXTS, each alone. Its targets are TEXTS backwards."""
    import torch

    silent = {getattr(tokenizer, f"{name}_token_id") for name in ("pad", "eos", "unk", "bos")}
    silent.update(torch.tensor(model.generation_config.eos_token_id).flatten().tolist())
    rows = []
    for text, target in zip(TEXTS, TEXTS[::-1], strict=True):
        inputs = tokenizer(text, text_target=target, return_tensors="pt")
        labels = inputs.pop("labels")
        with torch.no_grad():
            logits = model(**inputs, labels=labels).logits
        log_probs = logits.log_softmax(-1).gather(-1, labels[..., None]).flatten()
        row = {"input_ids": inputs.input_ids[0].tolist(), "token_log_probs": log_probs.tolist()}
        if not uses_cache:  # Or T5Gemma's decoder would not attend to a pad token that it has written.
            inputs["decoder_attention_mask"] = torch.ones((1, 1), dtype=torch.long)
        for name, search in SEARCHES.items():
            written = model.generate(**inputs, **search, max_new_tokens=LENGTH, use_cache=uses_cache)[0]
            kept = [i for i in written.tolist() if i not in silent and i < len(tokenizer)]
            row[name] = tokenizer.decode(kept, clean_up_tokenization_spaces=False)
        rows.append(row)
    return rows


def saved_by_5(name, directory):
    with tarfile.open(ARCHIVE) as archive, tempfile.TemporaryDirectory() as work:
        archive.extractall(work, filter="data")
        return Path(shutil.copytree(Path(work, name), directory, dirs_exist_ok=True))


def tiny_longt5(directory, kind="transient-global", **settings):
    attention = {"encoder_attention_type": kind, "local_radius": 3, "global_block_size": 4}
    return tiny_t5(directory, family="LongT5", **attention | settings)


WINDOWED = {
    "t5gemma": tiny_t5gemma,
    "t5gemma_2": functools.partial(saved_by_5, "t5gemma_2"),
    "longt5_local": functools.partial(tiny_longt5, kind="local"),
    "longt5_global": functools.partial(tiny_longt5, **GATED_UNTIED),
}


def main(by_4):
    """`by_4` is a `tiny_t5gemma` that version 4 saved. Version 5 saves it again, as fine-tuning would."""
    import peft
    import torch
    import transformers

    def load(directory):
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        return transformers.AutoModelForSeq2SeqLM.from_pretrained(directory, **options)

    def record(directory, model):
        (directory / "answers.json").write_text(json.dumps(answers(model.eval(), tokenizer, uses_cache=True)))
        archive.add(directory, directory.name)

    torch.set_num_threads(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(by_4)
    with tempfile.TemporaryDirectory() as work, tarfile.open(ARCHIVE, "w:xz") as archive:
        for name, model in {"t5gemma": load(by_4), "t5gemma_2": _t5gemma_2(tokenizer)}.items():
            model.bfloat16().save_pretrained(directory := Path(work, name))
            tokenizer.save_pretrained(directory)
            record(directory, load(directory))
        settings = peft.LoraConfig(r=2, target_modules=["q_proj", "k_proj", "v_proj", "up_proj"])
        settings.init_lora_weights = False
        adapted = peft.get_peft_model(load(directory), settings)
        adapted.peft_config["default"].base_model_name_or_path = None
        adapted.save_pretrained(directory := Path(work, "t5gemma_2_lora"))
        (directory / "README.md").unlink()
        record(directory, adapted.get_base_model())


if __name__ == "__main__":
    import sys

    main(sys.argv[1])
