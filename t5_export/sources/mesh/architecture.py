"""Works out which model a Mesh-TF checkpoint holds, from its shapes and its config together."""

import re
from collections.abc import Mapping
from typing import Any

from t5_export.errors import InputError
from t5_export.mesh_tf import catalog
from t5_export.models.base import Shape
from t5_export.runtime.description.architecture import (
    Architecture,
    AttentionSpec,
    Buckets,
    StackSpec,
    WeightSpec,
)
from t5_export.sources.formats.gin_syntax import GinReference
from t5_export.sources.mesh.operative_config import STACKS, ModelConfig, part_name
from t5_export.sources.notes import Notes

_LAYERS = {
    "encoder": {"self_attention": "SelfAttention", "feed_forward": "DenseReluDense"},
    "decoder": {
        "self_attention": "SelfAttention",
        "cross_attention": "EncDecAttention",
        "feed_forward": "DenseReluDense",
    },
}
_SUBLAYERS = {
    "sublayers_initial": [],
    "sublayers_per_layer": ["sublayer_rms_norm", "sublayer_call_layer", "sublayer_residual"],
    "sublayers_final": ["sublayer_rms_norm"],
}
_SUBLAYERS_OF_TRAINING = (
    "sublayer_dropout",
    "sublayer_annealed_dropout",
    "sublayer_clip_activation_gradient",
)
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu_tanh", "swish": "silu"}  # Mesh-TF's GELU is the tanh one.
_MOST_LAYERS = 1000
# Models differ in these, and no shape shows it. Each has T5's value.
_UNSEEN = {
    ("sublayer_rms_norm", "epsilon"): ("what the norms' epsilon is", 1e-6),
    ("SelfAttention", "fold_scaling_into_initializer"): ("how products are scaled", True),
    ("unit_scaling_convention", "value"): ("how products are scaled", False),
}

# What the two stacks of a plain T5 must agree on.
_SHARED = {
    "Unitransformer": ("d_model",),
    "DenseReluDense": ("hidden_size", "activation"),
    "SelfAttention": (
        "num_heads",
        "key_value_size",
        "relative_attention_type",
        "relative_attention_num_buckets",
    ),
}
# The parts of a plain T5, each with the arguments that are looked at below or that change nothing.
# Any other argument must have Mesh-TF's default.
_MAY_VARY = {
    "Unitransformer": (
        "d_model",
        "max_length",
        "vocab_divisor",
        "positional_embedding",
        "shared_embedding_and_softmax_weights",
    ),
    "DenseReluDense": _SHARED["DenseReluDense"],
    "SelfAttention": (*_SHARED["SelfAttention"], "hyperprompt_task_num"),
    "LayerStack": (*_SUBLAYERS, "dropout_rate", "norm_epsilon"),
    "make_layer_stack": ("layers", "num_layers"),
    "sublayer_rms_norm": ("epsilon", "name"),
    **dict.fromkeys(("Bitransformer", "make_bitransformer", "EncDecAttention", "VocabEmbedding"), ()),
    **dict.fromkeys(("get_vocab_embedding_cls", "unit_scaling_convention", "beam_search"), ()),
    **dict.fromkeys(("enc_dec_attention", "enc_dec_attention_bias"), ()),
}
_DEFAULT_CLASSES = {
    "layer_stack_cls": "LayerStack",
    "bitransformer_cls": "Bitransformer",
    "cls": "VocabEmbedding",
}


def embedding_rows(shapes: Mapping[str, Shape]) -> int | None:
    for name, shape in shapes.items():
        if len(shape) >= 2 and name.endswith("/embedding"):
            return shape[-2]
    return next(
        (shape[-1] for name, shape in shapes.items() if re.fullmatch(r"\w+/logits/kernel", name)), None
    )


def settle_norms(config: ModelConfig, shapes: Mapping[str, Shape]) -> None:
    """The variables' names say whether Mesh-TF must build its legacy layers, whatever the config does."""
    epsilon = config.get("decoder", "LayerStack", "norm_epsilon")
    config.remove("LayerStack", "norm_epsilon")
    if epsilon is not None:
        # Releases that had no sublayers used this value. Later ones look only at whether it is set.
        config.set_default("", "sublayer_rms_norm", "epsilon", epsilon)
    if any(name.endswith("/final_layer_norm/scale") for name in shapes):
        config.set("", "LayerStack", "norm_epsilon", config.get("", "sublayer_rms_norm", "epsilon"))
        config.set("", "LayerStack", "dropout_rate", 0.0)
        for argument in _SUBLAYERS:
            config.remove("LayerStack", argument)
        return
    if "decoder/layer_norm/scale" in shapes:
        config.set_default("", "sublayer_rms_norm", "name", "layer_norm")
    for scope in ("", *STACKS):
        for argument, names in _SUBLAYERS.items():
            if config.get(scope, "LayerStack", argument) is None:
                config.set(scope, "LayerStack", argument, [GinReference(name, False) for name in names])


def fill_from_shapes(config: ModelConfig, shapes: Mapping[str, Shape], notes: Notes) -> None:
    """Binds what the config leaves out and a T5's shapes settle, and asks for the rest."""
    for stack, layers in _LAYERS.items():
        block = f"{stack}/block_000/layer_"
        query = shapes.get(f"{block}000/SelfAttention/q", ())
        bias = shapes.get(f"{block}000/SelfAttention/relative_attention_bias", ())
        feed_forward = f"{block}{len(layers) - 1:03d}/DenseReluDense"
        output = shapes.get(f"{feed_forward}/wo/kernel", ())
        if len(query) != 2 or len(output) != 2 or len(bias) not in (1, 2) or 0 in bias:
            continue
        heads = bias[0] if len(bias) == 2 else 1
        gated = f"{feed_forward}/wi_0/kernel" in shapes
        blocks = [int(match[1]) for name in shapes if (match := re.match(rf"{stack}/block_(\d+)/", name))]
        biases = [name for name in shapes if re.fullmatch(f"{stack}/.*/relative_attention_bias", name)]
        _ask_for_the_unseen(config, stack, gated, notes)
        required: dict[str, dict[str, Any]] = {
            "make_layer_stack": {
                "layers": [GinReference(f"transformer_layers.{name}", False) for name in layers.values()],
                "num_layers": max(blocks) + 1,
            },
            "Unitransformer": {
                "d_model": query[0],
                "max_length": 512,
                "positional_embedding": False,
                # Every published gated T5 is untied, so one with no output projection has lost it.
                "shared_embedding_and_softmax_weights": not gated and "decoder/logits/kernel" not in shapes,
            },
            "SelfAttention": {
                "num_heads": heads,
                "key_value_size": query[1] // heads,
                "relative_attention_type": "bias" if len(biases) > 1 else "bias_shared",
                "relative_attention_num_buckets": bias[-1],
            },
            "DenseReluDense": {"hidden_size": output[0]},
        }
        for configurable, values in required.items():
            for argument, value in values.items():
                config.set_default(stack, configurable, argument, value)


def _ask_for_the_unseen(config: ModelConfig, stack: str, gated: bool, notes: Notes) -> None:
    """What a config of training lacks had Mesh-TF's default, but that activation has no gate."""
    activation = ("what the activation is", ["gelu", "linear"] if gated else "relu")
    unseen: dict[tuple[str, str], Any] = {}
    if gated or not config.from_training:
        unseen["DenseReluDense", "activation"] = activation
    if not config.from_training:
        unseen |= _UNSEEN
    for (configurable, argument), (what, usual) in unseen.items():
        if not config.find(stack, configurable, argument):
            config.set(stack, configurable, argument, notes.ask(what, f"{configurable}.{argument}", usual))


def beyond_plain_t5(config: ModelConfig, model_type: str) -> str:
    """Why only Mesh-TF can run the model, or "" for a plain T5."""
    if model_type != "bitransformer":
        return "it is a decoder-only model" if "lm" in model_type else f"its model_type is {model_type!r}"
    if config.get("", "make_bitransformer", "encoder_name") == config.get(
        "", "make_bitransformer", "decoder_name"
    ):
        return "its encoder and decoder share one stack"
    for stack in STACKS:
        if reason := _beyond_plain_stack(config, stack):
            return reason
    for configurable, arguments in _SHARED.items():
        for argument in arguments:
            if config.get("encoder", configurable, argument) != config.get("decoder", configurable, argument):
                return f"its encoder and decoder differ in {configurable}.{argument}"
    if not _activation(config):
        return f"its activation is {config.get('decoder', 'DenseReluDense', 'activation')!r}"
    for scope, configurable, argument in config.bindings:
        if scope in ("", *STACKS) and argument not in _MAY_VARY.get(configurable, (argument,)):
            value = config.get(scope, configurable, argument)
            part = catalog.model_part(configurable)
            assert part
            if (part_name(value) or value) != _DEFAULT_CLASSES.get(argument, part.defaults[argument]):
                return f"it sets {configurable}.{argument} = {value!r}"
    return ""


def _beyond_plain_stack(config: ModelConfig, stack: str) -> str:
    layers = config.get(stack, "make_layer_stack", "layers")
    if _names(layers) != list(_LAYERS[stack].values()):
        if "TalkingHeads" in repr(layers):
            return "it has talking heads"
        return f"its {stack} has other layers than T5's, or settings for single layers"
    if config.get(stack, "Unitransformer", "positional_embedding"):
        return "it has learned positions"
    if config.get(stack, "SelfAttention", "relative_attention_type") not in ("bias", "bias_shared"):
        return "it has no relative position bias"
    if _is_legacy(config):
        return ""
    for argument, plain in _SUBLAYERS.items():
        names = _names(config.get(stack, "LayerStack", argument))
        if [name for name in names if name not in _SUBLAYERS_OF_TRAINING] != plain:
            return f"it has other {argument} than T5's"
    return ""


def _names(references: Any) -> list[str | None]:
    return [part_name(item) for item in references] if isinstance(references, list | tuple) else [None]


def _is_legacy(config: ModelConfig) -> bool:
    return config.get("", "LayerStack", "norm_epsilon") is not None


def _activation(config: ModelConfig) -> tuple[str, bool] | None:
    """Our name for it and whether it is gated, if it is one of plain T5's."""
    value = config.get("decoder", "DenseReluDense", "activation")
    for name, ours in _ACTIVATIONS.items():
        if value in (name, [name], [name, "linear"]):
            return ours, value == [name, "linear"]
    return None


def architecture(config: ModelConfig, vocab_size: int) -> Architecture:
    """For a config that `beyond_plain_t5` has let pass."""

    def number(scope: str, configurable: str, argument: str, kind: Any = int, most: int = 2**24) -> Any:
        value = config.get(scope, configurable, argument)
        if isinstance(value, bool) or not isinstance(value, kind) or not 0 < value <= most:
            binding = config.find(scope, configurable, argument)
            raise InputError(
                f"{binding and binding.location}: {configurable}.{argument} cannot be {value!r:.80}.\n"
                "Give it the value that the model was trained with."
            )
        return value

    activation = _activation(config)
    assert activation
    d_model = number("decoder", "Unitransformer", "d_model")
    tied = bool(config.get("decoder", "Unitransformer", "shared_embedding_and_softmax_weights"))
    buckets = Buckets(
        number("decoder", "SelfAttention", "relative_attention_num_buckets"),
        per_layer=config.get("decoder", "SelfAttention", "relative_attention_type") == "bias",
    )
    heads, d_ff = (
        number("decoder", "SelfAttention", "num_heads"),
        number("decoder", "DenseReluDense", "hidden_size"),
    )
    layer = AttentionSpec(heads, heads, number("decoder", "SelfAttention", "key_value_size"), buckets)
    encoder, decoder = (
        StackSpec(
            d_model, d_ff, (layer,) * number(stack, "make_layer_stack", "num_layers", most=_MOST_LAYERS)
        )
        for stack in ("encoder", "decoder")
    )
    return Architecture(
        vocab_size=vocab_size,
        encoder=encoder,
        decoder=decoder,
        activation=activation[0],
        gated=activation[1],
        tied=tied,
        logit_scale=d_model**-0.5 if tied else 1.0,
        # Norms are built after the stacks' scopes have closed, so only an unscoped binding reaches them.
        norm_epsilon=float(number("", "sublayer_rms_norm", "epsilon", int | float)),
    )


def variable_of(spec: WeightSpec, plain: Architecture, config: ModelConfig) -> tuple[str, Shape, bool]:
    """For one of the neutral tensors: its variable, that variable's shape, and whether it is transposed."""
    stack, block, part, shape = spec.stack, spec.block, spec.part, spec.shape
    if part == "embedding":
        return "shared/embedding", shape, False
    if part == "lm_head":
        return "decoder/logits/kernel", shape[::-1], True
    norm = config.get("", "sublayer_rms_norm", "name")
    if part == "final_norm":
        return f"{stack}/{'final_layer_norm' if _is_legacy(config) else norm}/scale", shape, False
    assert stack and block
    layer = f"{stack}/block_{spec.layer:03d}/layer_{plain.blocks(stack, 0).index(block):03d}"
    if part == "norm":
        return f"{layer}/{'layer_norm' if _is_legacy(config) else norm}/scale", shape, False
    scope = f"{layer}/{_LAYERS[stack][block]}"
    if part == "position_bias":
        # With one head, Mesh-TF leaves the dimension out.
        return f"{scope}/relative_attention_bias", shape[::-1] if shape[1] > 1 else shape[:1], True
    if block == "feed_forward":
        part = {"wi": "wi_0", "wi_linear": "wi_1"}.get(part, part) if plain.gated else part
        return f"{scope}/{part}/kernel", shape, False
    return f"{scope}/{part}", shape, False
