"""Merges a PEFT LoRA adapter into its base model's tensors, one at a time as they are read."""

import dataclasses
import re
from typing import Any

import numpy as np

from t5_export.errors import InputError
from t5_export.models import tensor_checks
from t5_export.models.base import LazyTensor
from t5_export.sources.formats.folder import Folder
from t5_export.sources.formats.json_settings import Settings
from t5_export.sources.huggingface import weights as hf_weights
from t5_export.sources.huggingface.families.family import EMBEDDING, HEAD, Tensors

CONFIG_NAME = "adapter_config.json"
FILE_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
_PART = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
# Variants whose update is not the scaled product of two matrices.
_OTHER_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
# These change the base model's weights before training, and the adapter only fits the changed ones.
_ALTERS_BASE = re.compile("pissa|olora|corda|loftq|lora_ga")


@dataclasses.dataclass(frozen=True)
class _Merged:
    base: LazyTensor
    down: LazyTensor
    up: LazyTensor
    scale: float
    is_table: bool
    magnitude: LazyTensor | None  # DoRA's length for each output.

    def __call__(self) -> np.ndarray:
        merged = self.up.read() @ self.down.read()
        merged *= self.scale
        merged += self.base.read().T if self.is_table else self.base.read()
        if self.magnitude:
            merged *= (self.magnitude.read() / np.linalg.norm(merged, axis=1))[:, None]
        return np.ascontiguousarray(merged.T) if self.is_table else merged


def settings_of(folder: Folder) -> Settings:
    settings = Settings(folder.find(CONFIG_NAME) or CONFIG_NAME)
    kind = settings.text("peft_type", "LORA")
    variants = [key for key in _OTHER_VARIANTS if settings.values.get(key)]
    if _ALTERS_BASE.match(start := str(settings.values.get("init_lora_weights")).lower()):
        variants.append(f"init_lora_weights={start}")
    if kind != "LORA" or variants:
        raise InputError(
            f"{settings.path} describes an adapter with {variants[0] if variants else kind}, "
            "and only LoRA, rsLoRA and DoRA are merged.\n"
            "Merge it with PEFT's merge_and_unload(), save the model, and export that."
        )
    return settings


def merge(base: Tensors, folder: Folder, tied: bool) -> Tensors:
    settings = settings_of(folder)
    path = next(filter(None, map(folder.find, FILE_NAMES)), None)
    if path is None:
        raise InputError(f"{folder.name} has no {FILE_NAMES[0]}.\nCopy the whole adapter directory.")
    modules: dict[str, Tensors] = {}
    saved: Tensors = {}  # Whole modules that were trained, or resized, beside the adapter.
    for name, tensor in hf_weights.read_file(path).items():
        name = name.removeprefix("base_model.model.")
        if part := _PART.fullmatch(name):
            modules.setdefault(part[1], {})[part[2]] = tensor
        else:
            saved[name.replace(".base_layer.", ".")] = tensor
    if not modules:
        raise InputError(f"{path} holds no LoRA matrices.\nSave the adapter again with save_pretrained().")

    saved = hf_weights.without_copies(saved, tied=False)
    if tied and HEAD not in base and EMBEDDING in base and (HEAD in saved or "lm_head" in modules):
        base = base | {HEAD: saved.get(EMBEDDING, base[EMBEDDING])}
    tensors = base | saved
    expected: dict[str, Any] = {}
    found: dict[str, Any] = {}
    for module, parts in modules.items():
        found |= {f"{module}.lora_{part}": tensor.shape for part, tensor in parts.items()}
        if any(part.startswith("embedding") for part in parts) and module.endswith(
            ("shared", "embed_tokens")
        ):
            raise InputError(
                f"{path} adapts {module}, which gives T5's one embedding table different values in "
                "different places.\nMerge it with PEFT's merge_and_unload(), save the model, and export that."
            )
        if (target := tensors.get(f"{module}.weight")) is None or len(target.shape) != 2:
            continue
        is_table = module.endswith("relative_attention_bias")
        down, up = ("embedding_A", "embedding_B") if is_table else ("A", "B")
        outputs, inputs = target.shape[::-1] if is_table else target.shape
        rank = _for_module(settings, "rank_pattern", module, settings.whole("r", 8))
        shapes = {down: (rank, inputs), up: (outputs, rank)}
        shapes |= {"magnitude_vector": (outputs,)} if settings.flag("use_dora") else {}  # type: ignore[dict-item]
        expected |= {f"{module}.lora_{part}": shape for part, shape in shapes.items()}
        if shapes.keys() == parts.keys():
            alpha = _for_module(settings, "alpha_pattern", module, settings.number("lora_alpha", 8))
            scale = alpha / (rank**0.5 if settings.flag("use_rslora") else rank)
            load = _Merged(target, parts[down], parts[up], scale, is_table, parts.get("magnitude_vector"))
            tensors[f"{module}.weight"] = LazyTensor(target.label, target.shape, load)
    fix = "Give --model_dir the model that this adapter was trained over."
    tensor_checks.check_tensors(path, expected, found, fix)
    return tensors


def _for_module(settings: Settings, key: str, module: str, default: float) -> Any:
    """PEFT matches each pattern against the end of a module's name."""
    try:
        for pattern, value in settings.values.get(key, {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module) and value > 0:
                return value
    except (AttributeError, TypeError, re.error) as error:
        raise settings.refuse(key, "a map from module names to numbers") from error
    return default
