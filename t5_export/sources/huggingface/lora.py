"""Merges a PEFT LoRA adapter into its base model's tensors, one at a time as they are read."""

import dataclasses
import re
from typing import Any

import numpy as np

from t5_export.errors import InputError
from t5_export.models import tensor_checks
from t5_export.models.base import LazyTensor
from t5_export.sources.formats.folder import Folder
from t5_export.sources.formats.json_settings import JsonConfig
from t5_export.sources.huggingface import weights as hf_weights
from t5_export.sources.huggingface.config import Config
from t5_export.sources.huggingface.families.family import (
    DECODER_EMBEDDING,
    EMBEDDING,
    HEAD,
    HEAD_BIAS,
    SOURCE_EMBEDDING,
    Tensors,
)
from t5_export.sources.notes import Notes

CONFIG_NAME = "adapter_config.json"
FILE_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
_PART = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save(\.default)?)\.")
_FROZEN = ".original_module."  # The twin of a module that PEFT copied in order to train it whole.
_TABLES = (EMBEDDING, SOURCE_EMBEDDING, DECODER_EMBEDDING, HEAD)
_INNER_MODEL = "model."  # Where BART and its relatives keep their stacks.
# Variants whose update is not the scaled product of two matrices.
_OTHER_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
    "velora_config",
)
# These change the base model's weights before training, and the adapter only fits the changed ones.
_ALTERS_BASE = re.compile("pissa|olora|corda|astra|loftq|lora_ga")
# Keys that cannot change the merged weights, by the reason. Each is a regular expression.
_HARMLESS = {
    "only training reads it": r"lora_dropout|inference_mode|(loftq|eva|corda|astra|lora_ga)_config",
    "the saved tensors show it": r"(target|exclude)_modules|layers_\w+|bias|ensure_weight_tying"
    r"|(target_)?modules_to_tie",
    "it says where it came from": r"task_type|auto_mapping|peft_version|base_model_name_or_path|revision",
    "it concerns other kinds of layer": r"fan_in_fan_out|megatron_\w+|qalora_group_size|runtime_config",
}


@dataclasses.dataclass(frozen=True)
class Merged:
    base: LazyTensor
    down: LazyTensor
    up: LazyTensor
    scale: float
    is_table: bool
    magnitude: LazyTensor | None  # DoRA's length for each output.

    def __call__(self) -> np.ndarray:
        merged = self._sum()
        if self.magnitude:
            merged *= (self.magnitude.read() / np.linalg.norm(merged, axis=1))[:, None]
        return np.ascontiguousarray(merged.T) if self.is_table else merged

    def apart(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Down, up and each output's gain, if it has any: the merged matrix is gain * base + up @ down."""
        down, up = self.down.read(), self.up.read() * self.scale
        if not self.magnitude:
            return down, up, None
        gain = self.magnitude.read() / np.linalg.norm(self._sum(), axis=1)
        return down, up * gain[:, None], gain

    def _sum(self) -> np.ndarray:
        merged = self.up.read() @ self.down.read()
        merged *= self.scale
        merged += self.base.read().T if self.is_table else self.base.read()
        return merged


@dataclasses.dataclass(frozen=True)
class _Resized:
    """As in resize_token_embeddings(), a new token's logit has a bias of zero."""

    bias: LazyTensor
    size: int

    def __call__(self) -> np.ndarray:
        kept = self.bias.read()[:, : self.size]
        return np.pad(kept, ((0, 0), (0, self.size - kept.shape[1])))


def settings_of(folder: Folder) -> JsonConfig:
    settings = JsonConfig(folder.find(CONFIG_NAME) or CONFIG_NAME)
    kind = settings.text("peft_type", "LORA")
    variants = [key for key in _OTHER_VARIANTS if settings.take(key)]
    if _ALTERS_BASE.match(start := str(settings.take("init_lora_weights")).lower()):
        variants.append(f"init_lora_weights={start}")
    if kind != "LORA" or variants:
        raise InputError(
            f"{settings.path} describes an adapter with {variants[0] if variants else kind}, "
            "and only LoRA, rsLoRA and DoRA are merged.\n"
            "Merge it with PEFT's merge_and_unload(), save the model, and export that."
        )
    return settings


def merge(base: Tensors, folder: Folder, config: Config, notes: Notes) -> Tensors:
    settings = settings_of(folder)
    path = next(filter(None, map(folder.find, FILE_NAMES)), None)
    if path is None:
        raise InputError(f"{folder.name} has no {FILE_NAMES[0]}.\nCopy the whole adapter directory.")
    renamed = config.family.renamed
    modules: dict[str, Tensors] = {}
    saved: Tensors = {}  # Whole modules that were trained, or resized, beside the adapter.
    for name, tensor in config.family.without_left_out(hf_weights.read_file(path), notes).items():
        name = name.removeprefix("base_model.model.")
        if part := _PART.fullmatch(name):
            modules.setdefault(part[1], {})[part[2]] = tensor
        else:
            saved[renamed(_WRAPPER.sub(".", name)).removeprefix(_INNER_MODEL)] = tensor
    if not modules:
        raise InputError(f"{path} holds no LoRA matrices.\nSave the adapter again with save_pretrained().")

    copied = settings.take("modules_to_save", [])
    if not isinstance(copied, list):
        raise settings.refuse("modules_to_save", "a list of names")
    is_head_adapted = "lm_head" in map(renamed, modules)
    tables = _tables(base, saved, tuple(renamed(str(name)) for name in copied), config, is_head_adapted)
    tensors = {name: x for name, x in (base | saved).items() if name not in _TABLES and _FROZEN not in name}
    tensors |= tables
    if HEAD_BIAS in base and EMBEDDING in tables and HEAD_BIAS not in saved:
        shape = (1, *tables[EMBEDDING].shape[:1])
        tensors[HEAD_BIAS] = LazyTensor(base[HEAD_BIAS].label, shape, _Resized(base[HEAD_BIAS], shape[-1]))
    expected: dict[str, Any] = {}
    found: dict[str, Any] = {}
    for module, parts in modules.items():
        found |= {f"{module}.lora_{part}": tensor.shape for part, tensor in parts.items()}
        is_table = any(part.startswith("embedding") for part in parts)
        if is_table and module.endswith(("shared", "embed_tokens")):
            raise InputError(
                f"{path} adapts {module}, which gives the one embedding table different values in "
                "different places.\nMerge it with PEFT's merge_and_unload(), save the model, and export that."
            )
        name = renamed(f"{module}.weight").removeprefix(_INNER_MODEL)
        if (target := tensors.get(name)) is None or len(target.shape) != 2:
            continue
        down, up = ("embedding_A", "embedding_B") if is_table else ("A", "B")
        outputs, inputs = target.shape[::-1] if is_table else target.shape
        rank = _for_module(settings, "rank_pattern", module, settings.whole("r", 8))
        shapes = {down: (rank, inputs), up: (outputs, rank)}
        shapes |= {"magnitude_vector": (outputs,)} if settings.flag("use_dora") else {}  # type: ignore[dict-item]
        expected |= {f"{module}.lora_{part}": shape for part, shape in shapes.items()}
        if shapes.keys() == parts.keys():
            alpha = _for_module(settings, "alpha_pattern", module, settings.number("lora_alpha", 8))
            scale = alpha / (rank**0.5 if settings.flag("use_rslora") else rank)
            load = Merged(target, parts[down], parts[up], scale, is_table, parts.get("magnitude_vector"))
            tensors[name] = LazyTensor(target.label, target.shape, load)
    fix = "Merge it into the model that it was trained over."
    tensor_checks.check_tensors(path, expected, found, fix)
    settings.stop_at_unknown(_HARMLESS.values(), notes)
    return tensors


def _tables(
    base: Tensors, saved: Tensors, copied: tuple[str, ...], config: Config, is_head_adapted: bool
) -> Tensors:
    """The table that each stack and the head read in training, each kept only if it is its own.

    PEFT trains a copy of each module in `copied`, which only that module's users read. A table that
    was resized or trained in place changes for all that are tied to it.
    """

    def in_place(name: str) -> LazyTensor | None:
        module = name.removesuffix(".weight")
        if not f"{_INNER_MODEL}{module}".endswith(copied):
            return saved.get(name)
        # Where the copy is of a resized table, nothing else may hold the new rows.
        is_resized = name in saved and saved[name].shape != base[EMBEDDING].shape
        return saved.get(f"{module}{_FROZEN}weight") or (saved[name] if is_resized else None)

    if EMBEDDING not in base:
        return {}
    is_tied = config.says_tied and HEAD not in base
    shared = in_place(EMBEDDING)
    decoders = shared or (in_place(HEAD) if is_tied else None) or base[EMBEDDING]
    encoders = shared or (
        decoders if config.says_stacks_share else base.get(SOURCE_EMBEDDING, base[EMBEDDING])
    )
    head = saved.get(HEAD) or (decoders if is_tied else base.get(HEAD))
    encoders, decoders = saved.get(SOURCE_EMBEDDING, encoders), saved.get(DECODER_EMBEDDING, decoders)
    if not any(name.startswith("decoder.") for name in base):
        return {EMBEDDING: encoders}
    tables = {EMBEDDING: decoders}
    if not hf_weights.same_values(encoders, decoders):
        tables[SOURCE_EMBEDDING] = encoders
    if head and (is_head_adapted or not is_tied or not hf_weights.same_values(head, decoders)):
        tables[HEAD] = head
    return tables


def _for_module(settings: JsonConfig, key: str, module: str, default: float) -> Any:
    """PEFT matches each pattern against the end of a module's name."""
    try:
        for pattern, value in settings.take(key, {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module) and value > 0:
                return value
    except (AttributeError, TypeError, re.error) as error:
        raise settings.refuse(key, "a map from module names to numbers") from error
    return default
