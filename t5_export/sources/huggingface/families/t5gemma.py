"""T5Gemma: two stacks of Gemma 2, which may differ in every size."""

from collections.abc import Callable, Mapping
from typing import Any

from t5_export.errors import InputError
from t5_export.runtime.description.architecture import (
    Architecture,
    AttentionSpec,
    Role,
    Rotary,
    StackSpec,
    WeightSpec,
)
from t5_export.sources.formats.json_settings import JsonConfig
from t5_export.sources.huggingface.families import family
from t5_export.sources.huggingface.families.family import EMBEDDING, Family, Stored, Tensors
from t5_export.sources.notes import Notes

SLIDING, FULL = "sliding_attention", "full_attention"
# transformers' defaults for a stack. A null switches a window or a cap off.
STACK_DEFAULTS: dict[str, Any] = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "rms_norm_eps": 1e-6,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 4096,
}
_OWN_DEFAULTS = {"max_position_embeddings": 8192, "attn_logit_softcapping": 50, "final_logit_softcapping": 30}
_REFUSED = {"attention_bias": False, "use_bidirectional_attention": False, "is_causal": True}  # Unless so.
_WINDOW_GREW = (5, 4)  # From this release of transformers, the encoder sees one more token on each side.
_MODULES = {"self_attention": "self_attn", "cross_attention": "cross_attn", "feed_forward": "mlp"}
_PROJECTIONS = {"wi": "gate", "wi_linear": "up", "wo": "down"}


def _architecture(config: JsonConfig, tensors: Tensors, notes: Notes) -> Architecture:
    encoder, decoder = (
        with_defaults(config.section(name), STACK_DEFAULTS | _OWN_DEFAULTS) for name in ("encoder", "decoder")
    )

    def layer(stack: JsonConfig, kind: str) -> AttentionSpec:
        window = None
        if kind == SLIDING and (size := stack.whole("sliding_window")):
            reach = size if family.saver_of(config) >= _WINDOW_GREW else size - 1
            window = (reach, reach) if stack is encoder else (size - 1, 0)
        base = positive(stack, "rope_theta", 10_000)
        # Version 4 keeps version 5's key without reading it.
        is_old = () < family.saver_of(config) < (5,) or "rope_scaling" in stack.values
        key = "rope_scaling" if is_old else "rope_parameters"
        stack.taken.add("rope_parameters")
        turning = rotary(stack.section(key), base) if key in stack.values else Rotary(base)
        cap = positive(stack, "attn_logit_softcapping")
        return AttentionSpec(*heads(stack), rotary=turning, window=window, cap=cap)

    return of_stacks(config, tensors, encoder, decoder, layer, full_every=lambda _: 2)


def of_stacks(
    config: JsonConfig,
    tensors: Tensors,
    encoder: JsonConfig,
    decoder: JsonConfig,
    layer: Callable[[JsonConfig, str], AttentionSpec],
    full_every: Callable[[JsonConfig], int],
) -> Architecture:
    """`layer` gives the attention of a stack's layers of one kind."""
    if not any(name.startswith("decoder.") for name in tensors):
        raise InputError(
            f"the weights that {config.path} describes have no decoder.\n"
            "Export the whole model, which can embed too."
        )
    for key in ("hidden_activation", "rms_norm_eps"):
        if encoder.take(key) != decoder.take(key):
            raise InputError(
                f"{config.path} gives each stack its own {key}.\nSuch a model cannot be exported."
            )
    encoder.taken.add("final_logit_softcapping")  # It has no logits.
    specs = []
    for stack in (encoder, decoder):
        for key, usual in _REFUSED.items():
            if stack.flag(key, usual) != usual:
                raise InputError(
                    f"{config.path} sets {key} to {not usual}.\nSuch a model cannot be exported."
                )
        depth = family.depth(config, tensors, stack.whole("num_hidden_layers"))
        every = full_every(stack)
        kinds = stack.take("layer_types", [SLIDING if (i + 1) % every else FULL for i in range(depth)])
        if not isinstance(kinds, list) or len(kinds) != depth or any(x not in (SLIDING, FULL) for x in kinds):
            raise stack.refuse("layer_types", f"a list of {SLIDING} or {FULL} for each of {depth} layers")
        by_kind, width = {kind: layer(stack, kind) for kind in (SLIDING, FULL)}, stack.whole("hidden_size")
        layers = tuple(by_kind[kind] for kind in kinds)
        specs.append(StackSpec(width, stack.whole("intermediate_size"), layers, embedding_scale=width**0.5))
    return Architecture(
        vocab_size=family.matrix_shape(tensors, EMBEDDING, (256_000, 1))[0],
        encoder=specs[0],
        decoder=specs[1],
        activation=family.activation(config, decoder.text("hidden_activation")),
        gated=True,
        tied=family.is_tied(config, tensors, Notes()),
        logit_scale=1.0,
        logit_cap=positive(decoder, "final_logit_softcapping"),
        norm_epsilon=positive(decoder, "rms_norm_eps"),
        output_norms=True,
        max_positions=min(stack.whole("max_position_embeddings", least=4) for stack in (encoder, decoder)),
        source_vocab_size=family.source_vocab_size(tensors),
    )


def with_defaults(stack: JsonConfig, defaults: Mapping[str, Any]) -> JsonConfig:
    may_be_off = {key for key in stack.written_keys if key == "sliding_window" or key.endswith("softcapping")}
    stack.values = {key: value for key, value in defaults.items() if key not in may_be_off} | stack.values
    return stack


def heads(stack: JsonConfig) -> tuple[int, int, int]:
    return stack.whole("num_attention_heads"), stack.whole("num_key_value_heads"), stack.whole("head_dim")


def positive(settings: JsonConfig, key: str, default: float | None = None) -> Any:
    if (value := settings.number(key, default)) is not None and value <= 0:
        raise settings.refuse(key, "a number above 0")
    return value and float(value)


def rotary(settings: JsonConfig, base: float) -> Rotary:
    key = "rope_type" if "rope_type" in settings.values else "type"
    if (kind := settings.text(key, "default")) not in ("default", "linear"):
        raise settings.refuse(key, "default or linear for an export")
    if settings.number("partial_rotary_factor", 1) != 1:
        raise settings.refuse("partial_rotary_factor", "1 for an export")
    settings.taken.add("type")
    factor = positive(settings, "factor", 1)
    return Rotary(positive(settings, "rope_theta", base), factor if kind == "linear" else 1.0)


def stored(spec: WeightSpec, architecture: Architecture) -> Stored:
    if spec.role is Role.TOKEN_TABLE:
        return family.token_table(spec)
    if spec.block is None:
        return Stored(f"{spec.stack}.norm.weight", spec.shape, added=1.0)
    layer, module = f"{spec.stack}.layers.{spec.layer}", _MODULES[spec.block]
    if spec.role is Role.NORM:
        name = f"{'pre' if spec.part == 'norm' else 'post'}_{module.replace('mlp', 'feedforward')}_layernorm"
        return Stored(f"{layer}.{name}.weight", spec.shape, added=1.0)
    name = f"{layer}.{module}.{_PROJECTIONS.get(spec.part, spec.part)}_proj.weight"
    return Stored(name, spec.shape[::-1], transposed=True)


def _query_scale(config: JsonConfig, spec: WeightSpec) -> float:
    return score_scale(config.section(str(spec.stack))) if spec.part == "q" else 1.0


def score_scale(stack: JsonConfig) -> float:
    return positive(stack, "query_pre_attn_scalar") ** -0.5


T5_GEMMA = Family(
    title="T5Gemma",
    first_query="encoder.layers.0.self_attn.q_proj.weight",
    defaults={
        "pad_token_id": 0,
        "eos_token_id": 1,
        "bos_token_id": 2,
        "tie_word_embeddings": True,
        "share_encoder_decoder_embeddings": False,
    },
    architecture=_architecture,
    stored=stored,
    folded_scale=_query_scale,
    renames={r"\.out_proj\b": "", "^out_proj$": "lm_head"},
    # The first two repeat what is said elsewhere. Gemma 2's configs have the others.
    unread_keys=("num_hidden_layers", "model_type", "hidden_act", "cache_implementation"),
)
