"""T5X's example networks, t5 and scalable_t5: their architecture, and where they keep each tensor."""

import dataclasses
import re
from collections.abc import Mapping

import numpy as np

from t5_export.errors import InputError
from t5_export.models import tensor_checks
from t5_export.models.base import LazyTensor, Shape
from t5_export.runtime.description.architecture import (
    Architecture,
    AttentionSpec,
    Buckets,
    Role,
    StackSpec,
    WeightSpec,
)
from t5_export.sources.formats.json_settings import JsonConfig
from t5_export.sources.formats.tensorstore_files import ZarrArray
from t5_export.sources.notes import Notes

_EMBEDDING, _HEAD = "token_embedder/embedding", "decoder/logits_dense/kernel"
_BIAS = "relpos_bias/rel_embedding"
_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}  # Flax's GELU is the tanh.
_PROJECTIONS = {"q": "query", "k": "key", "v": "value", "o": "out"}
# Each block's module and norm.
_BLOCKS = {
    ("encoder", "self_attention"): ("attention", "pre_attention_layer_norm"),
    ("decoder", "self_attention"): ("self_attention", "pre_self_attention_layer_norm"),
    ("decoder", "cross_attention"): ("encoder_decoder_attention", "pre_cross_attention_layer_norm"),
    **dict.fromkeys(
        [("encoder", "feed_forward"), ("decoder", "feed_forward")], ("mlp", "pre_mlp_layer_norm")
    ),
}
# They shape training, precision or memory, or the tensors show them.
_HARMLESS = ("dtype", "dropout_rate", "float32_attention_logits", "remat_policy", "scan_layers")
_MOST_LAYERS = 1000


@dataclasses.dataclass(frozen=True)
class _Layer:
    stacked: LazyTensor
    axis: int
    number: int

    def __call__(self) -> np.ndarray:
        part, load = (*[slice(None)] * self.axis, self.number), self.stacked.load
        return load(part) if isinstance(load, ZarrArray) else load()[part]


@dataclasses.dataclass(frozen=True)
class _Neutral:
    original: LazyTensor
    is_transposed: bool
    shape: Shape

    def __call__(self) -> np.ndarray:
        values = self.original.load()
        return np.ascontiguousarray(values.T if self.is_transposed else values).reshape(self.shape)


def unstacked(weights: Mapping[str, LazyTensor], settings: JsonConfig) -> dict[str, LazyTensor]:
    """scalable_t5 keeps a tensor of all of a stack's layers in one array, below the stack's name again."""
    axis, tensors = settings.whole("param_scan_axis", 1, least=0), {}
    for name, tensor in weights.items():
        stacked = re.fullmatch(r"(encoder|decoder)/\1/(.+)", name)
        if not stacked or axis >= len(tensor.shape) or tensor.shape[axis] > _MOST_LAYERS:
            tensors[name] = tensor
            continue
        shape = tensor.shape[:axis] + tensor.shape[axis + 1 :]
        for number in range(tensor.shape[axis]):
            layer = LazyTensor(tensor.label, shape, _Layer(tensor, axis, number))
            tensors[f"{stacked[1]}/layers_{number}/{stacked[2]}"] = layer
    return tensors


def read(
    tensors: Mapping[str, LazyTensor], settings: JsonConfig, where: str, notes: Notes
) -> tuple[Architecture, dict[str, LazyTensor]]:
    """What the config says. The shapes fill its gaps, and are checked against the rest."""
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    activation, gate_order = _feed_forward(settings, "encoder/layers_0/mlp/wi_0/kernel" in shapes, notes)
    architecture = _architecture(shapes, settings, activation, bool(gate_order), where, notes)
    settings.stop_at_unknown(_HARMLESS, notes)
    has_split_heads = any(len(shape) == 3 for shape in shapes.values())
    specs = architecture.tensors()
    places = {name: _place(spec, architecture, gate_order, has_split_heads) for name, spec in specs.items()}
    tensor_checks.check_tensors(
        where,
        {stored: shape for stored, shape, _ in places.values()},
        shapes,
        "Copy the whole step again, with its hidden .zarray files and the config.gin of the same run.",
    )
    neutral = {}
    for name, (stored, _, is_transposed) in places.items():
        load = _Neutral(tensors[stored], is_transposed, specs[name].shape)
        neutral[name] = LazyTensor(tensors[stored].label, specs[name].shape, load)
    return architecture, neutral


def _is_whole(settings: JsonConfig) -> bool:
    """Whether T5X could build a network from these, so that what they lack had its default."""
    return "vocab_size" in settings.values


def _feed_forward(settings: JsonConfig, has_gate: bool, notes: Notes) -> tuple[str, tuple[str, ...]]:
    """The activation, and for a gated layer the names of the activated matrix and of the linear one."""
    activations = settings.take("mlp_activations")
    if activations is None and (has_gate or not _is_whole(settings)):
        usual = ("gelu", "linear") if has_gate else ("relu",)
        activations = notes.ask("what the activation is", "T5Config.mlp_activations", usual)
    match ("relu",) if activations is None else activations:
        case [str(name)] if name in _ACTIVATIONS:
            return _ACTIVATIONS[name], ()
        case [str(name), "linear"] if name in _ACTIVATIONS:
            return _ACTIVATIONS[name], ("wi_0", "wi_1")
        case ["linear", str(name)] if name in _ACTIVATIONS:
            return _ACTIVATIONS[name], ("wi_1", "wi_0")
    raise settings.refuse("mlp_activations", f"one of {', '.join(_ACTIVATIONS)}, alone or with linear")


def _architecture(
    shapes: Mapping[str, Shape], settings: JsonConfig, activation: str, gated: bool, where: str, notes: Notes
) -> Architecture:
    def shown(*names: str) -> Shape:
        if found := next((shapes[x] for x in names if len(shapes.get(x, ())) > 1 and all(shapes[x])), None):
            return found
        raise InputError(
            f"{where} has no {names[0]}, so it is incomplete or not an encoder-decoder T5.\n"
            "Copy the whole step again, with its hidden .zarray files."
        )

    def depth(stack: str) -> int:
        found = len({name.split("/")[1] for name in shapes if name.startswith(f"{stack}/layers_")})
        return min(settings.whole(f"num_{stack}_layers", found or 1), _MOST_LAYERS)

    rows, width = shown(_EMBEDDING)[:2]
    heads, buckets = shown(f"encoder/{_BIAS}", f"encoder/layers_0/{_BIAS}")[:2]
    inner_size = int(np.prod(shown("encoder/layers_0/attention/query/kernel")[1:]))
    tied = settings.flag("logits_via_embedding")
    if tied is None and _HEAD not in shapes and not _is_whole(settings):
        # Each array is a directory of its own, which a copy may have lost.
        what = f"whether the embedding stands in for the absent {_HEAD}"
        tied = notes.ask(what, "T5Config.logits_via_embedding", not gated)
    d_kv, heads = settings.whole("head_dim", inner_size // heads), settings.whole("num_heads", heads)
    layer = AttentionSpec(heads, heads, d_kv, Buckets(buckets, per_layer=f"encoder/{_BIAS}" not in shapes))
    d_ff = settings.whole("mlp_dim", shown("encoder/layers_0/mlp/wo/kernel")[0])
    encoder, decoder = (
        StackSpec(settings.whole("emb_dim", width), d_ff, (layer,) * depth(stack))
        for stack in ("encoder", "decoder")
    )
    return Architecture(
        vocab_size=settings.whole("vocab_size", rows),
        encoder=encoder,
        decoder=decoder,
        activation=activation,
        gated=gated,
        tied=bool(tied),
        logit_scale=width**-0.5 if tied else 1.0,
    )


def _place(
    spec: WeightSpec, architecture: Architecture, gate_order: tuple[str, ...], has_split_heads: bool
) -> tuple[str, Shape, bool]:
    """The parameter's name and shape, and whether it is transposed."""
    if spec.role is Role.TOKEN_TABLE:
        return (
            (_EMBEDDING, spec.shape, False) if spec.part == "embedding" else (_HEAD, spec.shape[::-1], True)
        )
    if spec.stack is None or spec.block is None:
        return f"{spec.stack}/{spec.stack}_norm/scale", spec.shape, False
    layer, (module, norm) = f"{spec.stack}/layers_{spec.layer}", _BLOCKS[spec.stack, spec.block]
    if spec.role is Role.NORM:
        return f"{layer}/{norm}/scale", spec.shape, False
    attention = architecture.attention_of(spec)
    if spec.role is Role.POSITION_BIAS:
        return (
            f"{layer if attention.buckets and attention.buckets.per_layer else spec.stack}/{_BIAS}",
            spec.shape[::-1],
            True,
        )
    shape = spec.shape
    if has_split_heads and (axis := spec.heads_axis) is not None:
        shape = (*shape[:axis], attention.num_heads, attention.d_kv, *shape[axis + 1 :])
    names = _PROJECTIONS | dict(zip(("wi", "wi_linear"), gate_order, strict=False))
    return f"{layer}/{module}/{names.get(spec.part, spec.part)}/kernel", shape, False
