"""Finds a Hugging Face model's weight files, and gives their tensors the neutral names and layout."""

import dataclasses
import os
import re
from collections.abc import Mapping

import numpy as np

from t5_export.errors import InputError
from t5_export.models import tensor_checks
from t5_export.models.base import LazyTensor, Shape
from t5_export.runtime.description.architecture import Architecture, Role
from t5_export.sources.formats import safetensors_file, torch_file
from t5_export.sources.formats.folder import Folder
from t5_export.sources.huggingface import other_frameworks
from t5_export.sources.huggingface.config import Config
from t5_export.sources.huggingface.families.family import (
    DECODER_EMBEDDING,
    EMBEDDING,
    HEAD,
    SOURCE_EMBEDDING,
    Family,
    Stored,
    Tensors,
)
from t5_export.system import files

_WHOLE_FILES = ("model.safetensors", "pytorch_model.bin", "flax_model.msgpack", "tf_model.h5")
INDEX_NAMES = tuple(f"{name}.index.json" for name in _WHOLE_FILES)
# In transformers' order of preference.
FILE_NAMES = tuple(name for pair in zip(_WHOLE_FILES, INDEX_NAMES, strict=True) for name in pair)
_EMBEDDING_ALIASES = (EMBEDDING, SOURCE_EMBEDDING, DECODER_EMBEDDING)
# What DataParallel, torch.compile, and FSDP's and PEFT's wrappers put into the middle of a name.
_WRAPPERS = re.compile(r"(?<=\.)(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def read_file(path: str) -> Tensors:
    files.refuse_lfs_pointer(path)
    if path.endswith(".msgpack"):
        return other_frameworks.read_flax(path)
    if path.endswith(".h5"):
        return other_frameworks.read_keras(path)
    is_safetensors = path.endswith(".safetensors") or files.first_bytes(path, 10)[8:] == b'{"'
    return safetensors_file.read(path) if is_safetensors else torch_file.read(path)


def read_folder(folder: Folder, subdirectory: str = "") -> Tensors:
    name = next(filter(folder.find, (os.path.join(subdirectory, name) for name in FILE_NAMES)), None)
    if name is None:
        raise InputError(
            f"{os.path.join(folder.name, subdirectory).rstrip('/')} has no weights: none of "
            f"{', '.join(_WHOLE_FILES)}.\nCopy them there, or name their file with --weights."
        )
    tensors: Tensors = {}
    for shard in _shards(folder, name) if name.endswith(".json") else [name]:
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


def without_prefix(tensors: Tensors, family: Family, where: str) -> Tensors:
    """Drops what the modules around the model, such as `module.` or `model.`, put before each name."""
    tensors = {family.renamed(_WRAPPERS.sub("", name)): tensor for name, tensor in tensors.items()}
    prefixes = [
        name.removesuffix(family.first_query) for name in tensors if name.endswith(family.first_query)
    ]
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
            f"{where} does not hold a {family.title}: it has {', '.join(list(tensors)[:3]) or 'no tensors'} "
            f"but no {family.first_query}.\nGive the weights of the model that config.json describes."
        )
    # BART and its relatives keep their stacks in `model`, and their head beside it.
    inner, outer = prefixes[0], prefixes[0].removesuffix("model.")
    tensors = {
        name.removeprefix(inner if name.startswith(inner) else outer): x for name, x in tensors.items()
    }
    return {name: tensor for name, tensor in tensors.items() if name not in family.unused_tensors}


def same_values(first: LazyTensor, second: LazyTensor) -> bool:
    return first.shape == second.shape and (
        first.load == second.load or np.array_equal(first.read(), second.read())
    )


def without_copies(tensors: Tensors, tied: bool, stacks_share: bool = True) -> Tensors:
    """Keeps one embedding table, whichever of its names a file uses, and a head only if it is its own.

    Unless the stacks share a table, the encoder's stays too, if it differs from the decoder's.
    """
    tensors = dict(tensors)
    decoders = tensors.get(DECODER_EMBEDDING) or (tensors.get(HEAD) if tied else None)
    if not stacks_share and decoders and (encoders := tensors.pop(SOURCE_EMBEDDING, None)):
        tensors.pop(EMBEDDING, None)  # Neither stack reads it.
        own = {} if same_values(encoders, decoders) else {SOURCE_EMBEDDING: encoders}
        return without_copies(tensors, tied) | own
    tables = [tensors.pop(name) for name in _EMBEDDING_ALIASES if name in tensors]
    if not tables and tied and HEAD in tensors:
        tables = [tensors.pop(HEAD)]
    if not tables:
        return tensors
    for other in tables[1:]:
        if not same_values(tables[0], other):
            raise InputError(
                f"{other.label} differs from {tables[0].label}, but the config says that they are one.\n"
                "For a table in each stack, set tie_word_embeddings to false, or in a Marian "
                "share_encoder_decoder_embeddings."
            )
    if tied and HEAD in tensors and same_values(tables[0], tensors[HEAD]):
        del tensors[HEAD]
    return tensors | {EMBEDDING: tables[0]}


@dataclasses.dataclass(frozen=True)
class Converted:
    original: LazyTensor | None
    stored: Stored
    shape: Shape

    def __call__(self) -> np.ndarray:
        stored = self.stored
        if self.original is None:
            assert stored.if_absent
            return stored.if_absent(self.shape)
        values = self.original.load()[stored.unused_rows :]
        if stored.added:
            values = np.asarray(values, np.float32) + np.float32(stored.added)
        if stored.scale != 1:
            values = np.asarray(values, np.float32) * np.float32(stored.scale)
        return np.ascontiguousarray(values.T if stored.transposed else values).reshape(self.shape)


def transposed(tensor: LazyTensor) -> LazyTensor:
    shape = tensor.shape[::-1]
    return LazyTensor(
        tensor.label, shape, Converted(tensor, Stored("", tensor.shape, transposed=True), shape)
    )


def to_neutral(
    tensors: Mapping[str, LazyTensor], config: Config, architecture: Architecture, where: str
) -> Tensors:
    specs = {name: spec for name, spec in architecture.tensors().items() if spec.role is not Role.POOLING}
    places = {name: config.stored(spec, architecture) for name, spec in specs.items()}
    tensor_checks.check_tensors(
        where,
        {x.name: x.shape for x in places.values() if x.name in tensors or not x.if_absent},
        {name: tensor.shape for name, tensor in tensors.items()},
        "Check that config.json and the weights are of the same model, and that all of it was saved.",
    )
    neutral = {}
    for name, stored in places.items():
        original, shape = tensors.get(stored.name), specs[name].shape
        label = original.label if original else stored.name
        neutral[name] = LazyTensor(label, shape, Converted(original, stored, shape))
    return neutral
