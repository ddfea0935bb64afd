"""Reads config.json and generation_config.json."""

import re
from collections.abc import Mapping

from t5_export.errors import InputError
from t5_export.models.architecture import Architecture
from t5_export.models.base import LazyTensor
from t5_export.models.decoding import Decoding
from t5_export.sources.formats.folder import Folder
from t5_export.sources.formats.json_settings import Settings
from t5_export.sources.huggingface.weights import EMBEDDING, FIRST_QUERY, HEAD

_FAMILIES = ("t5", "mt5", "umt5")
_ALIASES = {
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "num_layers",
    "head_dim": "d_kv",
}
_ACTIVATIONS = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate"), "gelu_tanh"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
}
_TOKEN_IDS = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
# Settings of generate() that change its text and that an export has no counterpart for.
_NOT_APPLIED = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_decoder_ids": None,
    "forced_eos_token_id": None,
    "num_beam_groups": 1,
    "penalty_alpha": None,
    "sequence_bias": None,
    "suppress_tokens": None,
}
_DEFAULT_MAX_LENGTH = 20


class Config(Settings):
    """config.json."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.values |= {name: self.values[alias] for alias, name in _ALIASES.items() if alias in self.values}
        classes = self.values.get("architectures", [])
        self.classes = " ".join(map(str, classes)) if isinstance(classes, list) else str(classes)
        # Configs from before 2020 do not name their kind.
        named = re.match(r"(U?M?T5)[A-Z]", self.classes)
        by_keys = "t5" if "d_kv" in self.values else ""
        self.family = self.text("model_type", named[1].lower() if named else by_keys)
        if self.family not in _FAMILIES:
            kind = f"a {self.family!r} model" if self.family else "no known kind of model"
            raise InputError(
                f"{path} describes {kind}, not a T5.\n"
                "Give --model_dir a T5, Flan-T5, mT5, UMT5 or ByT5 model."
            )
        if task := re.search(r"For(\w+Classification|QuestionAnswering)", self.classes):
            raise InputError(
                f"{path} describes a T5 with a head for {task[1]}, which does not generate text.\n"
                "Export a T5ForConditionalGeneration or a T5EncoderModel."
            )
        if "quantization_config" in self.values:
            raise InputError(
                f"{path} describes a model that is quantized already.\n"
                "Export its float weights, with --quantize for a small export."
            )

    @property
    def says_tied(self) -> bool:
        return self.flag("tie_word_embeddings", self.family != "mt5")

    def architecture(self, tensors: Mapping[str, LazyTensor], notes: list[str]) -> Architecture:
        """What the config says. The shapes fill its gaps, and are checked against the rest afterwards."""
        shown = _shown_by(tensors)
        depth = self.whole("num_layers", shown["num_layers"])
        sizes = {key: self.whole(key, value) for key, value in shown.items()}
        if max(depth, sizes["num_decoder_layers"]) > len(tensors):
            raise InputError(
                f"{self.path} has more layers than there are tensors.\nIs it this model's config?"
            )
        if not any(name.startswith("decoder.") for name in tensors):
            sizes["num_decoder_layers"] = (
                0 if self._may_lack_decoder else sizes["num_decoder_layers"] or depth
            )
        has_decoder = sizes["num_decoder_layers"] > 0

        tied = self.says_tied or not has_decoder
        if tied and has_decoder and HEAD in tensors:
            tied = False
            if "scale_decoder_outputs" not in self.values:
                notes.append(
                    "The config ties the output projection to the embedding, but the weights hold an "
                    "lm_head that differs from it. That lm_head is exported, as an untied model's is."
                )
        # From version 5, transformers calls every T5 tied and keeps the scaling in a setting of its own.
        scaled = self.flag("scale_decoder_outputs", tied)
        gated, activation = self._feed_forward(tensors, notes)
        if not 0 <= (epsilon := self.number("layer_norm_epsilon", 1e-6)) < 1:
            raise self.refuse("layer_norm_epsilon", "a small positive number")
        buckets = sizes["relative_attention_num_buckets"]
        return Architecture(
            vocab_size=sizes["vocab_size"],
            d_model=sizes["d_model"],
            d_kv=sizes["d_kv"],
            num_heads=sizes["num_heads"],
            d_ff=sizes["d_ff"],
            encoder_layers=depth,
            decoder_layers=sizes["num_decoder_layers"],
            activation=activation,
            gated=gated,
            tied=tied,
            logit_scale=sizes["d_model"] ** -0.5 if scaled else 1.0,
            position_bias_per_layer=self.family == "umt5",
            position_buckets=buckets,
            position_max_distance=self.whole("relative_attention_max_distance", 128, buckets // 2 + 1),
            norm_epsilon=float(epsilon),
        )

    @property
    def _may_lack_decoder(self) -> bool:
        return not self.classes or "Encoder" in self.classes

    def _feed_forward(self, tensors: Mapping[str, LazyTensor], notes: list[str]) -> tuple[bool, str]:
        has_gate = any(".wi_1." in name for name in tensors)
        kind = self.text("feed_forward_proj", "gated-gelu" if has_gate else "relu")
        if (
            has_gate
            and self.family == "t5"
            and not self.values.keys() & {"feed_forward_proj", "dense_act_fn"}
        ):
            notes.append(
                "The config names no activation. The weights are gated, so T5 1.1's GELU is assumed."
            )
        name = self.text("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
        if name not in _ACTIVATIONS:
            raise InputError(
                f"{self.path} names the activation {name!r}, which cannot be exported.\n"
                f"Those that can are {', '.join(sorted(_ACTIVATIONS))}."
            )
        return self.flag("is_gated_act", kind.startswith("gated-")), _ACTIVATIONS[name]


def _shown_by(tensors: Mapping[str, LazyTensor]) -> dict[str, int]:
    def shape(name: str, fallback: tuple[int, int]) -> tuple[int, ...]:
        found = tensors[name].shape if name in tensors else ()
        return found if len(found) == 2 and all(found) else fallback

    def depth(stack: str) -> int:
        return len({name.split(".")[2] for name in tensors if name.startswith(f"{stack}.block.")})

    inner, width = shape(FIRST_QUERY, (512, 512))
    buckets, heads = shape(FIRST_QUERY.replace(".q.", ".relative_attention_bias."), (32, 8))
    return {
        "vocab_size": shape(EMBEDDING, (32128, width))[0],
        "d_model": width,
        "d_kv": inner // heads,
        "num_heads": heads,
        "d_ff": shape("encoder.block.0.layer.1.DenseReluDense.wo.weight", (width, 2048))[1],
        "num_layers": depth("encoder"),
        "num_decoder_layers": depth("decoder"),
        "relative_attention_num_buckets": buckets,
    }


def decoding(folder: Folder, config: Config, notes: list[str]) -> Decoding:
    """What `generate()` would do unasked, less sampling and less its cut-off at 20 tokens."""
    path = folder.find("generation_config.json")
    settings = Settings(path) if path else config
    for source in (config, settings):
        for key, expected in _TOKEN_IDS.items():
            if source.values.get(key, expected) not in (expected, [expected]):
                raise InputError(
                    f"{source.path} sets {key} to {source.values[key]}, and T5's is {expected}.\n"
                    "Only models that pad and start with id 0 and end with id 1 can be exported."
                )
    if settings.flag("do_sample"):
        notes.append(
            f"{settings.path} asks for sampling, which is never inherited: pass --temperature for it."
        )
    if ignored := [
        key for key, off in _NOT_APPLIED.items() if settings.values.get(key, off) not in (off, [])
    ]:
        notes.append(f"{settings.path} sets {', '.join(ignored)}, which the export does not apply.")

    # max_length and min_length count the start token.
    total = settings.whole("max_length", _DEFAULT_MAX_LENGTH, least=2)
    longest = settings.whole("max_new_tokens", None if total == _DEFAULT_MAX_LENGTH else total - 1)
    shortest = settings.whole("min_new_tokens", max(settings.whole("min_length", 0, 0) - 1, 0), 0)
    if longest:
        shortest = min(shortest, longest)
    stops = settings.values.get("early_stopping")
    return Decoding(
        beam_size=settings.whole("num_beams"),
        length_penalty=settings.number("length_penalty"),
        early_stopping=stops if stops == "never" else settings.flag("early_stopping"),
        min_decode_length=shortest or None,
        max_decode_length=longest,
        repetition_penalty=settings.number("repetition_penalty"),
        no_repeat_ngram_size=settings.whole("no_repeat_ngram_size", least=0),
        beam_scoring="transformers",
    )
