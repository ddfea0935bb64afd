"""Finds a Hugging Face model's weight files, and gives their tensors the neutral names and layout."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping

import numpy as np

from t5_export.errors import InputError
from t5_export.models import tensor_checks
from t5_export.models.architecture import Architecture, TensorSpec
from t5_export.models.base import LazyTensor
from t5_export.sources.formats import safetensors_file, torch_file
from t5_export.sources.formats.folder import Folder, first_bytes, refuse_lfs_pointer

Tensors = dict[str, LazyTensor]

EMBEDDING, HEAD = "shared.weight", "lm_head.weight"
FIRST_QUERY = "encoder.block.0.layer.0.SelfAttention.q.weight"
# In transformers' order of preference.
INDEX_NAMES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
FILE_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_EMBEDDING_ALIASES = (EMBEDDING, "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
# Early conversions hold this tensor, which T5 has never used.
_UNUSED = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
# What DataParallel, torch.compile, and FSDP's and PEFT's wrappers put into the middle of a name.
_WRAPPERS = re.compile(r"(?<=\.)(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def read_file(path: str) -> Tensors:
    refuse_lfs_pointer(path)
    is_safetensors = path.endswith(".safetensors") or first_bytes(path, 10)[8:] == b'{"'
    return safetensors_file.read(path) if is_safetensors else torch_file.read(path)


def read_folder(folder: Folder) -> Tensors:
    name = next((name for name in FILE_NAMES if folder.find(name)), None)
    if name is None:
        raise InputError(
            f"{folder.name} has no weights: neither model.safetensors nor pytorch_model.bin.\n"
            "Copy them there, or name their file with --weights. Flax and Keras weights must first be "
            "loaded and saved again by transformers."
        )
    shards = [name]
    if name.endswith(".json"):
        shards = _shards(folder, name)
    tensors: Tensors = {}
    for shard in shards:
        tensors |= read_file(folder.find(shard) or shard)
    return tensors


def _shards(folder: Folder, index: str) -> list[str]:
    places = folder.json(index).get("weight_map")
    if not isinstance(places, dict) or not all(
        isinstance(shard, str) and shard == os.path.basename(shard) for shard in places.values()
    ):
        raise InputError(f"{folder.find(index)} does not list files beside it.\nCopy it again.")
    shards = sorted(set(places.values()))
    if missing := [shard for shard in shards if not folder.find(shard)]:
        raise InputError(
            f"{folder.name} is incomplete: {', '.join(missing)} is missing.\n"
            f"Copy every file that {index} lists."
        )
    return shards


def without_prefix(tensors: Tensors, where: str) -> Tensors:
    """Drops what the modules around the model, such as `module.` or `model.`, put before each name."""
    tensors = {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}
    prefixes = [name.removesuffix(FIRST_QUERY) for name in tensors if name.endswith(FIRST_QUERY)]
    if len(prefixes) > 1:
        raise InputError(
            f"{where} holds several models, under {' and '.join(map(repr, prefixes))}.\n"
            "Save the state_dict() of the one to export."
        )
    if any(".lora_A." in name for name in tensors):
        raise InputError(
            f"{where} holds LoRA matrices, but not the adapter_config.json that says how to scale them.\n"
            "Save the adapter with save_pretrained(), and give that directory as --weights."
        )
    if not prefixes:
        raise InputError(
            f"{where} does not hold a T5: it has {', '.join(list(tensors)[:3]) or 'no tensors'} "
            f"but no {FIRST_QUERY}.\nGive the weights of a T5, mT5, UMT5 or ByT5 model."
        )
    return {name.removeprefix(prefixes[0]): tensor for name, tensor in tensors.items()}


def same_values(first: LazyTensor, second: LazyTensor) -> bool:
    return first.shape == second.shape and (
        first.load == second.load or np.array_equal(first.read(), second.read())
    )


def without_copies(tensors: Tensors, tied: bool) -> Tensors:
    """Keeps one embedding table, whichever of its names a file uses, and a head only if it is its own."""
    tensors = {name: tensor for name, tensor in tensors.items() if name != _UNUSED}
    tables = [tensors.pop(name) for name in _EMBEDDING_ALIASES if name in tensors]
    if not tables and tied and HEAD in tensors:
        tables = [tensors.pop(HEAD)]
    if not tables:
        return tensors
    for other in tables[1:]:
        if not same_values(tables[0], other):
            raise InputError(
                f"{other.label} differs from {tables[0].label}, and T5 has one embedding table.\n"
                "Export a checkpoint whose encoder and decoder share their embedding."
            )
    if tied and HEAD in tensors and same_values(tables[0], tensors[HEAD]):
        del tensors[HEAD]
    return tensors | {EMBEDDING: tables[0]}


def _own_name(spec: TensorSpec, architecture: Architecture) -> tuple[str, bool]:
    """transformers' name for a tensor, and whether it keeps that tensor transposed."""
    stack, layer, block, part = spec.stack, spec.layer, spec.block, spec.part
    if part in ("embedding", "lm_head"):
        return EMBEDDING if part == "embedding" else HEAD, False
    if block is None:
        return f"{stack}.final_layer_norm.weight", False
    index, module = {
        "self_attention": (0, "SelfAttention"),
        "cross_attention": (1, "EncDecAttention"),
        "feed_forward": (2 if stack == "decoder" else 1, "DenseReluDense"),
    }[block]
    start = f"{stack}.block.{layer}.layer.{index}"
    if part == "norm":
        return f"{start}.layer_norm.weight", False
    if part == "position_bias":
        return f"{start}.{module}.relative_attention_bias.weight", False
    part = {"wi": "wi_0", "wi_linear": "wi_1"}.get(part, part) if architecture.gated else part
    return f"{start}.{module}.{part}.weight", True


@dataclasses.dataclass(frozen=True)
class _Transposed:
    load: Callable[[], np.ndarray]

    def __call__(self) -> np.ndarray:
        return np.ascontiguousarray(self.load().T)


def to_neutral(tensors: Mapping[str, LazyTensor], architecture: Architecture, where: str) -> Tensors:
    shapes = architecture.tensor_shapes()
    own_names = {name: _own_name(spec, architecture) for name, spec in architecture.tensors().items()}
    tensor_checks.check_tensors(
        where,
        {own: shapes[name][::-1] if flipped else shapes[name] for name, (own, flipped) in own_names.items()},
        {name: tensor.shape for name, tensor in tensors.items()},
        "Check that config.json and the weights are of the same model, and that all of it was saved.",
    )
    return {
        name: LazyTensor(tensors[own].label, shapes[name], _Transposed(tensors[own].load))
        if flipped
        else tensors[own]
        for name, (own, flipped) in own_names.items()
    }
