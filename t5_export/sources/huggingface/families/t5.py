"""T5, mT5 and UMT5."""

import dataclasses

from t5_export.runtime.description.architecture import (
    Architecture,
    AttentionSpec,
    Buckets,
    Role,
    StackSpec,
    WeightSpec,
)
from t5_export.sources.formats.json_settings import JsonConfig
from t5_export.sources.huggingface.families import family
from t5_export.sources.huggingface.families.family import EMBEDDING, Family, Stored, Tensors
from t5_export.sources.notes import Notes

_FIRST_QUERY = "encoder.block.0.layer.0.SelfAttention.q.weight"


def _t5(config: JsonConfig, tensors: Tensors, notes: Notes, bias_per_layer: bool = False) -> Architecture:
    """What the config says. The shapes fill its gaps, and are checked against the rest afterwards."""
    sizes = {key: config.whole(key, shown) for key, shown in _shown_by(tensors).items()}
    has_decoder = any(name.startswith("decoder.") for name in tensors)
    if not has_decoder:
        classes = str(config.take("architectures") or "Encoder")
        sizes["num_decoder_layers"] = (
            0 if "Encoder" in classes else sizes["num_decoder_layers"] or sizes["num_layers"]
        )
    tied = not has_decoder or family.is_tied(config, tensors, notes)
    # From version 5, transformers calls every T5 tied and keeps the scaling in a setting of its own.
    scaled = config.flag("scale_decoder_outputs", tied)
    gated, activation = _feed_forward(config, tensors, notes)
    if not 0 <= (epsilon := config.number("layer_norm_epsilon", 1e-6)) < 1:
        raise config.refuse("layer_norm_epsilon", "a small positive number")
    count, heads = sizes["relative_attention_num_buckets"], sizes["num_heads"]
    buckets = Buckets(
        count, config.whole("relative_attention_max_distance", 128, count // 2 + 1), bias_per_layer
    )
    layer = AttentionSpec(heads, heads, sizes["d_kv"], buckets)
    encoder, decoder = (
        StackSpec(sizes["d_model"], sizes["d_ff"], (layer,) * family.depth(config, tensors, sizes[key]))
        for key in ("num_layers", "num_decoder_layers")
    )
    return Architecture(
        vocab_size=sizes["vocab_size"],
        encoder=encoder,
        decoder=decoder,
        activation=activation,
        gated=gated,
        tied=tied,
        logit_scale=sizes["d_model"] ** -0.5 if scaled else 1.0,
        norm_epsilon=float(epsilon),
        source_vocab_size=family.source_vocab_size(tensors),
    )


def _mt5(config: JsonConfig, tensors: Tensors, notes: Notes) -> Architecture:
    architecture = _t5(config, tensors, notes)
    # Version 5 saves every mT5 as tied, and never scales its logits.
    is_unscaled = family.is_from_version_5(config)
    return dataclasses.replace(architecture, logit_scale=1.0) if is_unscaled else architecture


def _umt5(config: JsonConfig, tensors: Tensors, notes: Notes) -> Architecture:
    return _t5(config, tensors, notes, bias_per_layer=True)


def _feed_forward(config: JsonConfig, tensors: Tensors, notes: Notes) -> tuple[bool, str]:
    has_gate = any(".wi_1." in name for name in tensors)
    if has_gate and not config.values.keys() & {"feed_forward_proj", "dense_act_fn", "is_gated_act"}:
        config.values["feed_forward_proj"] = notes.ask(
            "what the activation is", "feed_forward_proj", "gated-gelu"
        )
    kind = config.text("feed_forward_proj", "gated-relu" if has_gate else "relu")
    name = config.text("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
    return config.flag("is_gated_act", kind.startswith("gated-")), family.activation(config, name)


def _shown_by(tensors: Tensors) -> dict[str, int]:
    inner, width = family.matrix_shape(tensors, _FIRST_QUERY, (512, 512))
    bias = _FIRST_QUERY.replace(".q.", ".relative_attention_bias.")
    buckets, heads = family.matrix_shape(tensors, bias, (32, 8))
    last_matrix = "encoder.block.0.layer.1.DenseReluDense.wo.weight"
    return {
        "vocab_size": family.matrix_shape(tensors, EMBEDDING, (32128, width))[0],
        "d_model": width,
        "d_kv": inner // heads,
        "num_heads": heads,
        "d_ff": family.matrix_shape(tensors, last_matrix, (width, 2048))[1],
        "num_layers": family.layer_count(tensors, "encoder.block."),
        "num_decoder_layers": family.layer_count(tensors, "decoder.block."),
        "relative_attention_num_buckets": buckets,
    }


def _stored(spec: WeightSpec, architecture: Architecture) -> Stored:
    if spec.role is Role.TOKEN_TABLE:
        return family.token_table(spec)
    if spec.block is None:
        return Stored(f"{spec.stack}.final_layer_norm.weight", spec.shape)
    index, module = {
        "self_attention": (0, "SelfAttention"),
        "cross_attention": (1, "EncDecAttention"),
        "feed_forward": (2 if spec.stack == "decoder" else 1, "DenseReluDense"),
    }[spec.block]
    start = f"{spec.stack}.block.{spec.layer}.layer.{index}"
    if spec.role is Role.NORM:
        return Stored(f"{start}.layer_norm.weight", spec.shape)
    if spec.role is Role.POSITION_BIAS:
        return Stored(f"{start}.{module}.relative_attention_bias.weight", spec.shape)
    part = {"wi": "wi_0", "wi_linear": "wi_1"}.get(spec.part, spec.part) if architecture.gated else spec.part
    return Stored(f"{start}.{module}.{part}.weight", spec.shape[::-1], transposed=True)


T5 = Family(
    title="T5",
    first_query=_FIRST_QUERY,
    defaults={"tie_word_embeddings": True, "pad_token_id": 0, "eos_token_id": 1},
    architecture=_t5,
    stored=_stored,
    # Early conversions hold this tensor, which T5 has never used.
    unused_tensors=("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight",),
    aliases={
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "head_dim": "d_kv",
    },
    unread_keys=("n_positions", "scalable_attention"),
)
_MULTILINGUAL = {**T5.defaults, "feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0}
MT5 = dataclasses.replace(
    T5, title="mT5", architecture=_mt5, defaults=_MULTILINGUAL | {"tie_word_embeddings": False}
)
UMT5 = dataclasses.replace(T5, title="UMT5", architecture=_umt5, defaults=_MULTILINGUAL)
