"""BART and DistilBART. Pegasus, Marian, mBART and M2M-100 are this model with a few switches thrown."""

import dataclasses

import numpy as np

from t5_export.errors import InputError
from t5_export.runtime.description.architecture import (
    Architecture,
    AttentionSpec,
    Role,
    StackSpec,
    WeightSpec,
)
from t5_export.sources.formats.json_settings import JsonConfig
from t5_export.sources.huggingface.families import family
from t5_export.sources.huggingface.families.family import EMBEDDING, HEAD_BIAS, Family, Stored, Tensors
from t5_export.sources.notes import Notes

_FIRST_QUERY = "encoder.layers.0.self_attn.q_proj.weight"
_POSITION_OFFSET = 2
_STACK_NORMS = {"embedding_norm": "layernorm_embedding", "final_norm": "layer_norm"}
_ATTENTION = {"self_attention": "self_attn", "cross_attention": "encoder_attn"}
_PROJECTIONS = {"q": "q_proj", "k": "k_proj", "v": "v_proj", "o": "out_proj", "wi": "fc1", "wo": "fc2"}


def architecture(config: JsonConfig, tensors: Tensors, notes: Notes) -> Architecture:
    """What the config says. The shapes fill its gaps, and are checked against the rest afterwards."""
    shown_d_ff, shown_width = family.matrix_shape(tensors, "encoder.layers.0.fc1.weight", (4096, 1024))
    width = config.whole("d_model", shown_width)
    heads = _of_both_stacks(config, "attention_heads", 16)
    if width % heads:
        raise InputError(f"{config.path}: {heads} heads do not divide {width}.\nIs it this model's config?")
    encoder_layers = config.whole("encoder_layers", family.layer_count(tensors, "encoder.layers."))
    decoder_layers = config.whole(
        "decoder_layers", family.layer_count(tensors, "decoder.layers.") or encoder_layers
    )
    layer, d_ff = AttentionSpec(heads, heads, width // heads), _of_both_stacks(config, "ffn_dim", shown_d_ff)
    scale = width**0.5 if config.flag("scale_embedding", False) else 1.0
    encoder, decoder = (
        StackSpec(width, d_ff, (layer,) * family.depth(config, tensors, layers), True, scale)
        for layers in (encoder_layers, decoder_layers)
    )
    return Architecture(
        vocab_size=config.whole("vocab_size", family.matrix_shape(tensors, EMBEDDING, (50265, width))[0]),
        encoder=encoder,
        decoder=decoder,
        activation=family.activation(config, config.text("activation_function", "gelu")),
        gated=False,
        tied=family.is_tied(config, tensors, notes),
        logit_scale=1.0,
        norm_epsilon=1e-5,
        norm="layer",
        norm_first=False,
        max_positions=config.whole("max_position_embeddings", 1024, least=4),
        biases=True,
        embedding_norm=True,
        source_vocab_size=family.source_vocab_size(tensors),
    )


def _of_both_stacks(config: JsonConfig, key: str, default: int) -> int:
    encoder, decoder = (config.whole(f"{stack}_{key}", default) for stack in ("encoder", "decoder"))
    if encoder != decoder:
        raise InputError(
            f"{config.path} sets encoder_{key} to {encoder} and decoder_{key} to {decoder}.\n"
            "Only a model whose two stacks differ in nothing but depth can be exported."
        )
    return encoder


def stored(spec: WeightSpec, architecture: Architecture) -> Stored:
    kind = "bias" if spec.role is Role.BIAS else "weight"
    if spec.role is Role.TOKEN_TABLE:
        return family.token_table(spec)
    if spec.part == "logits":
        return Stored(HEAD_BIAS, (1, *spec.shape), if_absent=np.zeros)
    if spec.role is Role.POSITION_TABLE:
        shape = (spec.shape[0] + _POSITION_OFFSET, spec.shape[1])
        return Stored(f"{spec.stack}.embed_positions.weight", shape, unused_rows=_POSITION_OFFSET)
    if spec.block is None:
        return Stored(f"{spec.stack}.{_STACK_NORMS[spec.part]}.{kind}", spec.shape)
    layer = f"{spec.stack}.layers.{spec.layer}"
    if spec.part == "norm":
        return Stored(f"{layer}.{_ATTENTION.get(spec.block, 'final')}_layer_norm.{kind}", spec.shape)
    owner = f"{layer}.{_ATTENTION[spec.block]}" if spec.block in _ATTENTION else layer
    return Stored(
        f"{owner}.{_PROJECTIONS[spec.part]}.{kind}",
        spec.shape[::-1],
        transposed=True,
        scale=architecture.attention_of(spec).d_kv ** -0.5 if spec.part == "q" else 1.0,
    )


def stored_with_sinusoids(spec: WeightSpec, architecture: Architecture) -> Stored:
    found = stored(spec, architecture)
    if spec.role is Role.POSITION_TABLE:
        return dataclasses.replace(found, shape=spec.shape, unused_rows=0, if_absent=_sinusoids)
    return found


def _sinusoids(shape: tuple[int, ...]) -> np.ndarray:
    """All the sines and then all the cosines, not interleaved."""
    positions, width = shape
    angles = np.arange(positions)[:, None] / 10_000 ** (np.arange(0, width, 2) / width)
    return np.concatenate([np.sin(angles), np.cos(angles[:, : width // 2])], axis=1)


BART = Family(
    title="BART",
    first_query=_FIRST_QUERY,
    defaults={
        "tie_word_embeddings": True,
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 2,
        "forced_eos_token_id": 2,
    },
    architecture=architecture,
    stored=stored,
    unused_tensors=("encoder.version", "decoder.version"),
    aliases={"hidden_size": "d_model", "num_attention_heads": "encoder_attention_heads"},
    # These were switches when one class served all three families.
    unread_keys=(
        "add_bias_logits",
        "add_final_layer_norm",
        "do_blenderbot_90_layernorm",
        "extra_pos_embeddings",
        "normalize_before",
        "normalize_embedding",
        "num_hidden_layers",
        "static_position_embeddings",
    ),
)
