"""The text of T5Gemma 2: two stacks of Gemma 3, whose decoder merges self- and cross-attention."""

import dataclasses

from t5_export.errors import InputError
from t5_export.runtime.description.architecture import Architecture, AttentionSpec, Role, Rotary, WeightSpec
from t5_export.sources.formats.json_settings import JsonConfig
from t5_export.sources.huggingface.families import t5gemma
from t5_export.sources.huggingface.families.family import Stored, Tensors
from t5_export.sources.huggingface.families.t5gemma import FULL, SLIDING
from t5_export.sources.notes import Notes

_DEFAULTS = {**t5gemma.STACK_DEFAULTS, "max_position_embeddings": 131_072}
_BASES = {FULL: ("rope_theta", 1_000_000), SLIDING: ("rope_local_base_freq", 10_000)}
_END_OF_IMAGE = "embed_tokens.eoi_embedding"


def _stack(config: JsonConfig, name: str) -> JsonConfig:
    section = config.section(name)
    return t5gemma.with_defaults(section.section("text_config") if name == "encoder" else section, _DEFAULTS)


def _architecture(config: JsonConfig, tensors: Tensors, notes: Notes) -> Architecture:
    encoder, decoder = _stack(config, "encoder"), _stack(config, "decoder")

    def layer(stack: JsonConfig, kind: str) -> AttentionSpec:
        window = None
        if kind == SLIDING and (size := stack.whole("sliding_window")):
            window = ((size - 1) // 2, size // 2) if stack is encoder else (size - 1, 0)
        return AttentionSpec(
            *t5gemma.heads(stack),
            rotary=_rotary(stack, kind),
            window=window,
            head_norms=True,
            merged=stack is decoder,
        )

    found = t5gemma.of_stacks(
        config, tensors, encoder, decoder, layer, lambda stack: stack.whole("sliding_window_pattern", 6)
    )
    if (
        end_of_image := config.section("encoder").whole("eoi_token_index", 256_000, least=0)
    ) >= found.vocab_size:
        raise InputError(
            f"{config.path}: eoi_token_index is past the token table.\nIs it this model's config?"
        )
    return dataclasses.replace(found, own_vector_id=end_of_image)


def _rotary(stack: JsonConfig, kind: str) -> Rotary:
    """Gemma 3's older keys are read too."""
    base = t5gemma.positive(stack, *_BASES[kind])
    by_kind = stack.section("rope_parameters") if "rope_parameters" in stack.values else None
    found = (
        t5gemma.rotary(by_kind.section(kind), base) if by_kind and kind in by_kind.values else Rotary(base)
    )
    if kind == FULL and "rope_scaling" in stack.values:
        return t5gemma.rotary(stack.section("rope_scaling"), found.base)
    return found


def _stored(spec: WeightSpec, architecture: Architecture) -> Stored:
    if spec.role is Role.TOKEN_VECTOR:
        return Stored(f"{spec.stack}.{_END_OF_IMAGE}", spec.shape)
    if spec.part in ("q_norm", "k_norm"):
        return Stored(f"{spec.stack}.layers.{spec.layer}.self_attn.{spec.part}.weight", spec.shape, added=1.0)
    if spec.block == "cross_attention":
        spec = dataclasses.replace(spec, block="self_attention")
    return t5gemma.stored(spec, architecture)


def _query_scale(config: JsonConfig, spec: WeightSpec) -> float:
    return t5gemma.score_scale(_stack(config, str(spec.stack))) if spec.part == "q_norm" else 1.0


T5_GEMMA_2 = dataclasses.replace(
    t5gemma.T5_GEMMA,
    title="T5Gemma 2",
    defaults={"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "tie_word_embeddings": True},
    architecture=_architecture,
    stored=_stored,
    folded_scale=_query_scale,
    # The published files lack this level, and an adapter or a state_dict() has it.
    renames={**t5gemma.T5_GEMMA.renames, r"\.text_model\.": "."},
    tied_tensors={f"decoder.{_END_OF_IMAGE}": f"encoder.{_END_OF_IMAGE}"},
    left_out=(
        r"\.(vision_tower|multi_modal_projector)\.",
        "The vision tower is left out, so the export reads only text.",
    ),
    unread_keys=(
        *t5gemma.T5_GEMMA.unread_keys,
        "attn_logit_softcapping",  # transformers stores it, and never applies it to this model.
        r"vision_config|mm_tokens_per_image|(boi|eoi|image)_token_(index|id)",
    ),
)
