"""LongT5: a T5 whose encoder sees a window, and in the transient-global kind the sums of blocks too."""

import dataclasses

from t5_export.runtime.description.architecture import Architecture, WeightSpec
from t5_export.sources.formats.json_settings import JsonConfig
from t5_export.sources.huggingface.families.family import Stored, Tensors
from t5_export.sources.huggingface.families.t5 import T5
from t5_export.sources.notes import Notes

_GLOBAL_PARTS = {"global_bias": "global_relative_attention_bias", "global_norm": "global_input_layer_norm"}


def _architecture(config: JsonConfig, tensors: Tensors, notes: Notes) -> Architecture:
    found = T5.architecture(config, tensors, notes)
    shown = "transient-global" if any(".global_" in name for name in tensors) else "local"
    if (kind := config.text("encoder_attention_type", shown)) not in ("local", "transient-global"):
        raise config.refuse("encoder_attention_type", "local or transient-global")
    radius, block = config.whole("local_radius", 127, least=0), config.whole("global_block_size", 16)
    layer = dataclasses.replace(
        found.attention("encoder"), window=(radius, radius), global_block=None if kind == "local" else block
    )
    encoder = dataclasses.replace(found.encoder, layers=(layer,) * len(found.encoder.layers))
    return dataclasses.replace(found, encoder=encoder)


def _stored(spec: WeightSpec, architecture: Architecture) -> Stored:
    if spec.part not in _GLOBAL_PARTS:
        return T5.stored(spec, architecture)
    name = f"encoder.block.{spec.layer}.layer.0.SelfAttention.{_GLOBAL_PARTS[spec.part]}.weight"
    return Stored(name, spec.shape)


LONG_T5 = dataclasses.replace(
    T5,
    title="LongT5",
    architecture=_architecture,
    stored=_stored,
    renames={r"\.(Local|TransientGlobal)SelfAttention\.": ".SelfAttention."},
)
