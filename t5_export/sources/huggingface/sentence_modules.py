"""Reads what sentence-transformers puts after an encoder, as in sentence-T5 and GTR."""

import dataclasses
import functools
import json
import os
import re

import numpy as np

from t5_export.errors import InputError
from t5_export.models import tensor_checks
from t5_export.models.base import LazyTensor
from t5_export.models.decoding import Decoding
from t5_export.runtime.api.limits import MAX_LENGTH
from t5_export.runtime.description.architecture import Architecture, bias_of
from t5_export.runtime.description.pooling import Dense, Pooling
from t5_export.sources.formats.folder import Folder
from t5_export.sources.formats.json_settings import JsonConfig
from t5_export.sources.huggingface import weights as hf_weights
from t5_export.sources.huggingface.families.family import Tensors
from t5_export.sources.notes import Notes
from t5_export.system import files

LIST_NAME = "modules.json"
_ORDER = re.compile("Transformer Pooling( Dense)*( Normalize)?")
# sentence-transformers' name for each mode, its flag in older files, and ours. Flags join in this order.
_MODES = (
    ("cls", "cls_token", "first"),
    ("max", "max_tokens", "max"),
    ("mean", "mean_tokens", "mean"),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", "mean_sqrt_length"),
    ("weightedmean", "weightedmean_tokens", "weighted_mean"),
    ("lasttoken", "lasttoken", "last"),
)
_ACTIVATIONS = {"Identity": "identity", "Tanh": "tanh"}
_VECTOR = "sentence_embedding"


@dataclasses.dataclass(frozen=True)
class SentenceModules:
    pooling: Pooling
    tensors: Tensors
    decoding: Decoding  # The length at which sentence-transformers cuts, and the default prompt.


def read(folder: Folder, architecture: Architecture, notes: Notes) -> SentenceModules:
    if architecture.max_positions:
        raise InputError(
            f"{folder.name} has sentence-transformers' modules, which are applied only to a T5.\n"
            f"To export it for generating text, leave out {LIST_NAME}."
        )
    modules = _listed(folder)
    overall = _optional_settings(folder, "config_sentence_transformers.json")
    prompt, kept = _default_prompt(overall, notes), overall.whole("truncate_dim")
    if kept and notes.is_overruled(overall.path, "truncate_dim"):
        kept = None
    overall.stop_at_unknown(["__version__", "model_type", "similarity_fn_name", "prompts"], notes)
    pooling = _settings(folder, os.path.join(modules[1][1], "config.json"))
    if not pooling.flag("include_prompt", True):
        raise InputError(
            f"{pooling.path} leaves the prompt's tokens out of the pooling, as INSTRUCTOR does.\n"
            "Only a model that pools over all of its input can be exported."
        )
    found = Pooling(_modes(pooling), normalizes=modules[-1][0] == "Normalize", kept=kept)
    pooling.stop_at_unknown(["(word_)?embedding_dimension"], notes)
    tensors: Tensors = {}
    for path in (path for kind, path in modules if kind == "Dense"):
        layer, matrix, bias = _dense(folder, path, found.sizes(architecture.encoder.d_model)[-1], notes)
        found = dataclasses.replace(found, dense=(*found.dense, layer))
        *_, name = found.matrix_shapes(architecture.encoder.d_model)
        tensors |= {name: matrix, bias_of(name): bias}
    return SentenceModules(found, tensors, Decoding(max_input_length=_length(folder, notes), prefix=prompt))


def _listed(folder: Folder) -> list[tuple[str, str]]:
    """Each module's class and directory."""
    path = folder.find(LIST_NAME) or LIST_NAME
    try:
        entries = json.loads(files.read_bytes(path))
        modules = [(re.sub(r"^sentence_transformers\.(\w+\.)*", "", x["type"]), x["path"]) for x in entries]
        if not all(re.fullmatch(r"(\w[\w .-]*)?", directory) for _, directory in modules):
            raise ValueError("a module lies outside the model's directory")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a list of modules ({error}).\nCopy it again.") from error
    kinds = [kind for kind, _ in modules]
    if not _ORDER.fullmatch(" ".join(kinds)):
        raise InputError(
            f"{path} lists the modules {', '.join(kinds)}, which cannot be exported.\n"
            "These can, in this order: Transformer, Pooling, any number of Dense, and Normalize."
        )
    return modules


def _settings(folder: Folder, name: str) -> JsonConfig:
    if (path := folder.find(name)) is None:
        raise InputError(
            f"{folder.name} has no {name}, which {LIST_NAME} calls for.\nCopy the whole directory."
        )
    return JsonConfig(path)


def _modes(pooling: JsonConfig) -> tuple[str, ...]:
    flagged = [name for name, flag, _ in _MODES if pooling.flag(f"pooling_mode_{flag}")]
    named = pooling.take("pooling_mode", flagged or "mean")
    names = named if isinstance(named, list) else [named]
    ours = {name: mode for name, _, mode in _MODES}
    if not names or not all(isinstance(name, str) and name in ours for name in names):
        raise pooling.refuse("pooling_mode", f"made of {', '.join(ours)}")
    return tuple(ours[name] for name in names)


def _dense(folder: Folder, directory: str, width: int, notes: Notes) -> tuple[Dense, LazyTensor, LazyTensor]:
    settings = _settings(folder, os.path.join(directory, "config.json"))
    settings.require("out_features")
    size, activation = settings.whole("out_features"), settings.text("activation_function", "Tanh")
    if (activation := re.sub(r"^torch\.(\w+\.)*", "", activation)) not in _ACTIVATIONS:
        raise settings.refuse("activation_function", "torch's Identity or Tanh")
    for key in ("module_input_name", "module_output_name"):
        if settings.text(key, _VECTOR) != _VECTOR:
            raise settings.refuse(key, _VECTOR)
    stored = hf_weights.read_folder(folder, directory)
    expected = {"linear.weight": (size, width)} | (
        {"linear.bias": (size,)} if settings.flag("bias", True) else {}
    )
    shapes = {name: tensor.shape for name, tensor in stored.items()}
    tensor_checks.check_tensors(
        os.path.dirname(settings.path), expected, shapes, "Copy the whole directory again."
    )
    settings.stop_at_unknown(["in_features"], notes)
    zeros = LazyTensor("no bias", (size,), functools.partial(np.zeros, size))
    matrix = hf_weights.transposed(stored["linear.weight"])
    return Dense(size, _ACTIVATIONS[activation]), matrix, stored.get("linear.bias", zeros)


def _optional_settings(folder: Folder, name: str) -> JsonConfig:
    return JsonConfig(folder.find(name) or name, folder.json(name))


def _length(folder: Folder, notes: Notes) -> int | None:
    settings = _optional_settings(folder, "sentence_bert_config.json")
    if settings.flag("do_lower_case"):
        raise InputError(
            f"{settings.path} sets do_lower_case, which an export cannot apply.\n"
            "Set it to false, and lower the case of your texts yourself."
        )
    # Newer releases keep the length with the tokenizer, where a huge number stands for none.
    tokenizers = _optional_settings(folder, "tokenizer_config.json").number("model_max_length")
    length = settings.whole("max_seq_length", tokenizers)
    if settings.text("transformer_task", "feature-extraction") != "feature-extraction":
        raise settings.refuse("transformer_task", "feature-extraction")
    settings.stop_at_unknown(["modality_config", "module_output_name", "unpad_inputs"], notes)
    return length if length and length <= MAX_LENGTH else None


def _default_prompt(settings: JsonConfig, notes: Notes) -> str | None:
    prompts = settings.section("prompts") if "prompts" in settings.values else JsonConfig(settings.path, {})
    if default := settings.text("default_prompt_name"):
        prompts.require(default)
    if others := [f"{name} ({text!r})" for name, text in prompts.values.items() if text and name != default]:
        notes.append(f"{settings.path} has the prompts {', '.join(others)}. To use one, pass it as --prefix.")
    return prompts.text(default) if default else None
