"""Every family and every file form that users have, each written by transformers, torch or PEFT."""

import argparse
import dataclasses
import json
from typing import Any

import numpy as np
import peft
import safetensors.torch
import torch
import transformers

from tests.builders.huggingface import GATED_UNTIED, tiny_model, tiny_tokenizer


@dataclasses.dataclass
class Form:
    """What to export, and the objects in memory whose answers the export must give."""

    source: Any
    network: Any
    tokenizer: Any
    options: dict = dataclasses.field(default_factory=dict)


FORMS = {}


def form(write):
    FORMS[write.__name__] = write
    return write


def edit_json(path, remove=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in remove}))


def saved(directory, tokenizer=None, saving=(), **config):
    tokenizer = tokenizer or tiny_tokenizer(directory)
    tokenizer.save_pretrained(directory)
    network = tiny_model(len(tokenizer) + 6, **config)
    network.save_pretrained(directory, **dict(saving))
    return Form(directory, network, tokenizer)


@form
def t5_1_0(directory):
    return saved(directory)


@form
def t5_1_1_and_flan(directory):
    return saved(directory, **GATED_UNTIED)


@form
def mt5(directory):
    made = saved(directory, tiny_tokenizer(directory, extra_ids=0), family="MT5")
    edit_json(directory / "config.json", remove=["tie_word_embeddings", "dense_act_fn", "feed_forward_proj"])
    return made


@form
def umt5(directory):
    return saved(directory, family="UMT5", tie_word_embeddings=False)


@form
def byt5(directory):
    return saved(directory, transformers.ByT5Tokenizer(), num_layers=3, num_decoder_layers=1, **GATED_UNTIED)


@form
def odd_sizes(directory):
    positions = {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 20}
    sizes = {"num_heads": 3, "d_kv": 20, "num_layers": 1, "num_decoder_layers": 3}
    return saved(directory, feed_forward_proj="gated-silu", layer_norm_epsilon=1e-2, **positions, **sizes)


@form
def exact_gelu(directory):
    return saved(directory, feed_forward_proj="gelu")


@form
def encoder_only(directory):
    return saved(directory, head="EncoderModel")


@form
def sharded_safetensors(directory):
    return saved(directory, saving={"max_shard_size": "60kB"})


@form
def sharded_pytorch_bin(directory):
    return saved(directory, saving={"max_shard_size": "60kB", "safe_serialization": False})


@form
def pytorch_bin_of_2020(directory):
    """The format before zip, transposed views as the first converter left them, and a config with gaps."""
    made = saved(directory)
    state = {name: value.t().contiguous().t() for name, value in made.network.state_dict().items()}
    state["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"] = torch.ones(32, 4)
    torch.save(state, directory / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    for name in ("model.safetensors", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        (directory / name).unlink()
    kept = ("d_model", "d_kv", "d_ff", "num_heads", "num_layers", "vocab_size", "decoder_start_token_id")
    (directory / "config.json").write_text(
        json.dumps({key: getattr(made.network.config, key) for key in kept})
    )
    return made


def _rounded(directory, dtype, **saving):
    made = saved(directory, **GATED_UNTIED)
    (directory / "model.safetensors").unlink()
    made.network.to(dtype).save_pretrained(directory, **saving)
    made.network.float()
    return made


@form
def float16(directory):
    return _rounded(directory, torch.float16, safe_serialization=False)


@form
def bfloat16(directory):
    return _rounded(directory, torch.bfloat16)


@form
def trainer_directory(directory):
    """The tokenizer is only at the top, and the newest checkpoint is still being written."""
    tokenizer = tiny_tokenizer(directory)
    tokenizer.save_pretrained(directory)
    for step in (900, 1000):
        network = tiny_model(len(tokenizer), seed=step)
        network.save_pretrained(directory / f"checkpoint-{step}")
        torch.save({"state": {}}, directory / f"checkpoint-{step}" / "optimizer.pt")
    (directory / "checkpoint-1100").mkdir()
    return Form(directory, network, tokenizer)


@form
def added_tokens_without_spiece(directory):
    made = saved(directory)
    made.tokenizer.add_tokens(["{", "}", "wonderful", *(f"<tag{number}>" for number in range(20))])
    made.network.resize_token_embeddings(len(made.tokenizer), mean_resizing=False)
    made.tokenizer.save_pretrained(directory)
    made.network.save_pretrained(directory)
    (directory / "spiece.model").unlink()
    return made


@form
def vocabulary_given_apart(directory):
    made = saved(directory / "model")
    made.options = {"vocabulary": (made.source / "spiece.model").rename(directory / "mine.model")}
    for path in made.source.glob("*token*"):
        path.unlink()
    return made


@form
def called_tied_with_a_head_of_its_own(directory):
    made = saved(directory, **GATED_UNTIED)
    edit_json(directory / "config.json", tie_word_embeddings=True)
    made.options = {"ignore_setting": ["tie_word_embeddings"]}
    return made


@form
def tied_with_a_stale_head(directory):
    made = saved(directory)
    state = safetensors.torch.load_file(path := directory / "model.safetensors")
    state["lm_head.weight"] = torch.randn_like(state["shared.weight"])
    safetensors.torch.save_file(state, path, {"format": "pt"})
    return made


@form
def fine_tuned_by_version_4_after_version_5(directory):
    """Version 4 keeps the setting, and scales all the same."""
    return saved(directory, scale_decoder_outputs=False)


@form
def embedding_under_another_name(directory):
    made = saved(directory)
    safetensors.torch.save_model(made.network, directory / "model.safetensors", {"format": "pt"})
    return made


def _trained(directory, name, wrap, prefix):
    made = saved(directory / "base")
    made.network = tiny_model(made.network.config.vocab_size, seed=1)
    torch.save(
        wrap({prefix + key: value for key, value in made.network.state_dict().items()}), directory / name
    )
    made.options = {"weights": directory / name}
    return made


@form
def training_loop_file(directory):
    def wrap(state):
        views = {name: value.t().contiguous().t() for name, value in state.items()}
        slots = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}
        return {"epoch": 3, "state_dict": views, "optimizer": slots, "loss": np.float64(0.25)}

    return _trained(directory, "checkpoint.pt", wrap, "module.")


@form
def lightning_file(directory):
    def wrap(state):
        callbacks = {"ModelCheckpoint": {"best_model_score": torch.tensor(0.5)}}
        settings = argparse.Namespace(learning_rate=3e-4)
        return {"state_dict": state, "hyper_parameters": settings, "callbacks": callbacks, "global_step": 9}

    return _trained(directory, "epoch=2-step=9.ckpt", wrap, "model.")


@form
def state_of_a_model_that_was_untied_by_hand(directory):
    made = saved(directory / "base")
    made.network.lm_head.weight = torch.nn.Parameter(made.network.lm_head.weight.roll(1, 1))
    torch.save(made.network.state_dict(), directory / "last.pt")
    made.options = {"weights": directory / "last.pt"}
    return made


def _adapted(directory, config=(), **lora):
    made = saved(directory / "base", **dict(config))
    settings = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=4, lora_alpha=6, **lora)
    adapted = peft.get_peft_model(made.network, settings).eval()
    with torch.no_grad():
        for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
            weight.add_(0.05 * torch.randn_like(weight))
    adapted.save_pretrained(directory / "adapter")
    return Form(made.source, adapted.get_base_model(), made.tokenizer, {"weights": directory / "adapter"})


@form
def lora(directory):
    return _adapted(directory)


@form
def lora_with_patterns_and_a_trained_head(directory):
    patterns = {"rank_pattern": {"wo": 2}, "alpha_pattern": {"EncDecAttention.k": 16}}
    targets = ["k", "wi", "wo"]
    return _adapted(
        directory, target_modules=targets, use_rslora=True, modules_to_save=["lm_head"], **patterns
    )


@form
def lora_with_a_resized_head(directory):
    made = saved(directory / "base", **GATED_UNTIED)
    made.tokenizer.add_tokens(["<new>"])
    made.network.resize_token_embeddings(len(made.tokenizer), mean_resizing=False)
    made.network.config.name_or_path = made.network.name_or_path = str(made.source)
    settings = {"target_modules": ["q", "v"], "modules_to_save": ["lm_head"], "init_lora_weights": False}
    adapted = peft.get_peft_model(made.network, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", **settings)).eval()
    adapted.get_base_model().lm_head.modules_to_save["default"].weight.data *= 0.5
    for part in (adapted, made.tokenizer):
        part.save_pretrained(directory / "adapter")
    return Form(made.source, adapted.get_base_model(), made.tokenizer, {"weights": directory / "adapter"})


@form
def mt5_saved_by_transformers_5(directory):
    """Version 5 saves every mT5 as tied, and never scales its logits."""
    made = saved(directory, family="MT5", tie_word_embeddings=True)
    edit_json(directory / "config.json", tie_word_embeddings=True, transformers_version="5.27.1")
    made.network.config.tie_word_embeddings = False  # In version 4, this is what turns the scaling off.
    return made


@form
def a_huge_max_distance(directory):
    return saved(directory, relative_attention_max_distance=10**9)


@form
def dora_that_names_its_base(directory):
    made = _adapted(directory, GATED_UNTIED, use_dora=True, target_modules=["q", "wi_1", "lm_head"])
    edit_json(directory / "adapter" / "adapter_config.json", base_model_name_or_path=str(made.source))
    return Form(directory / "adapter", made.network, made.tokenizer)
