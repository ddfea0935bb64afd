"""Reads a model that transformers or PEFT saved, from a directory or the hub, using neither of them."""

import dataclasses
import os
import re

from t5_export.errors import InputError
from t5_export.models import tensor_checks
from t5_export.models.base import Source
from t5_export.models.text import Seq2SeqModel
from t5_export.runtime.tokenizer import Vocabulary
from t5_export.sources.formats import hub
from t5_export.sources.formats.folder import Folder
from t5_export.sources.huggingface import generation, lora
from t5_export.sources.huggingface import weights as hf_weights
from t5_export.sources.huggingface.config import Config
from t5_export.sources.huggingface.families.family import EMBEDDING, HEAD, Tensors
from t5_export.sources.huggingface.tokenizers import reader as hf_vocabulary
from t5_export.sources.request import SourceRequest
from t5_export.system import files

_CONFIG_NAME = "config.json"
_TRAINER_STEP = re.compile(r"checkpoint-(\d+)")
_WEIGHT_FILES = (*hf_weights.FILE_NAMES, *lora.FILE_NAMES)


def recognizes(request: SourceRequest) -> bool:
    location = request.model_dir
    if not files.exists(location):
        return hub.is_name(location)
    if not files.is_dir(location):
        return os.path.basename(location) in (_CONFIG_NAME, *_WEIGHT_FILES)
    names = files.list_dir(location)
    if any(name in _WEIGHT_FILES or _TRAINER_STEP.fullmatch(name) for name in names):
        return True
    # People keep a config.json beside a Mesh-TF checkpoint in order to convert it.
    return bool({_CONFIG_NAME, lora.CONFIG_NAME} & {*names}) and not any(n.endswith(".index") for n in names)


def read(request: SourceRequest) -> Seq2SeqModel:
    notes: list[str] = []
    location, step = _choose_checkpoint(request, notes)
    base, overlay = Folder(location), request.weights
    if not base.find(_CONFIG_NAME) and base.find(lora.CONFIG_NAME) and not overlay:
        base, overlay = _base_of(base, notes), location
    if (config_path := base.find(_CONFIG_NAME)) is None:
        if base.is_on_hub:
            raise hub.not_found(base.name)
        raise InputError(
            f"{base.name} has no config.json.\n"
            "Copy it there, or give --model_dir the base model and --weights your own weights."
        )
    config = Config(config_path)
    overlay_folder = _overlay_folder(overlay) if overlay else None
    tensors = _tensors(base, config, overlay, overlay_folder)
    architecture = config.architecture(tensors, notes)
    if not architecture.decoder_layers:
        tensors.pop(HEAD, None)
        if base.find("modules.json"):
            notes.append(
                "Only the T5 encoder is exported: the other modules in modules.json are not applied."
            )
    neutral = hf_weights.to_neutral(tensors, config.family, architecture, overlay or base.name)

    folders = [folder for folder in (overlay_folder, base) if folder]
    vocabulary, vocabulary_location = _vocabulary(request, folders, config, notes)
    tensor_checks.check_vocabulary_fits(vocabulary, architecture.vocab_size, vocabulary_location)
    inherited = generation.read(base, config, architecture, vocabulary.special, notes)
    vocabulary = dataclasses.replace(vocabulary, special=inherited.special)
    config.report_the_rest(notes)
    used = [path for folder in folders for path in folder.found]
    used += [path for path in (overlay, request.vocabulary) if path and _is_file(path)]
    source = Source(
        kind="huggingface",
        location=request.model_dir,
        directory=base.directory,
        files=tuple(dict.fromkeys(used)),
        step=step,
        weights=overlay_folder.directory if overlay_folder else overlay,
        notes=tuple(notes),
        vocabulary=vocabulary_location,
    )
    return Seq2SeqModel(
        source,
        neutral,
        vocabulary,
        inherited.decoding,
        mesh=None,
        architecture=architecture,
        declined_settings=inherited.declined,
    )


def _is_file(path: str) -> bool:
    return files.exists(path) and not files.is_dir(path)


def _choose_checkpoint(request: SourceRequest, notes: list[str]) -> tuple[str, int | None]:
    """A Trainer's output directory holds checkpoint-N directories, and at the end the final model."""
    location, wanted = request.model_dir, request.checkpoint_step
    if _is_file(location):
        location = os.path.dirname(location) or "."
    names = files.list_dir(location) if files.is_dir(location) else []
    own = _TRAINER_STEP.fullmatch(os.path.basename(location.rstrip("/")))
    own_step = int(own[1]) if own else None
    matches = [match for match in map(_TRAINER_STEP.fullmatch, names) if match]
    steps = {int(match[1]): os.path.join(location, match[0]) for match in matches}
    saved = sorted(step for step, path in steps.items() if _has_weights(path))
    if wanted in (-1, own_step) and (_has_weights(location) or not saved):
        return location, own_step
    if wanted != -1 and wanted not in saved:
        there = f"Its steps are {', '.join(map(str, saved))}." if saved else "Leave --checkpoint_step out."
        raise InputError(f"{location} has no checkpoint-{wanted} with weights.\n{there}")
    if wanted == -1 and max(steps) > saved[-1]:
        notes.append(f"checkpoint-{max(steps)} has no weights yet, so checkpoint-{saved[-1]} is exported.")
    step = saved[-1] if wanted == -1 else wanted
    return steps[step], step


def _has_weights(directory: str) -> bool:
    return any(files.exists(os.path.join(directory, name)) for name in _WEIGHT_FILES)


def _base_of(adapter: Folder, notes: list[str]) -> Folder:
    name = lora.settings_of(adapter).text("base_model_name_or_path", "")
    if not (files.is_dir(name) or hub.is_name(name)):
        raise InputError(
            f"{adapter.name} is a LoRA adapter, and its base model {name!r} is not here.\n"
            "Give --model_dir the base model and --weights the adapter."
        )
    notes.append(f"{adapter.name} is a LoRA adapter. It is merged into {name}, the base model that it names.")
    return Folder(name)


def _overlay_folder(weights: str) -> Folder | None:
    """None where --weights is one file of a whole model."""
    if _is_file(weights):
        is_part = os.path.basename(weights) in (
            lora.CONFIG_NAME,
            *lora.FILE_NAMES,
            *hf_weights.INDEX_NAMES,
        )
        return Folder(os.path.dirname(weights) or ".") if is_part else None
    if files.is_dir(weights) or (hub.is_name(weights) and not re.search(r"\.[a-z]+$", weights)):
        return Folder(weights)
    raise InputError(
        f"{weights} does not exist.\nGive --weights a PyTorch file or a LoRA adapter's directory."
    )


def _tensors(base: Folder, config: Config, overlay: str | None, folder: Folder | None) -> Tensors:
    """By transformers' names. Weights that replace the base model's must be whole, so it needs none."""
    adapter = folder if folder and folder.find(lora.CONFIG_NAME) else None
    if overlay and not folder:
        tensors = hf_weights.read_file(overlay)
    else:
        tensors = hf_weights.read_folder(base if adapter or not folder else folder)
    where = overlay if overlay and not adapter else base.name
    tensors = hf_weights.without_copies(
        hf_weights.without_prefix(tensors, config.family, where), config.says_tied
    )
    if adapter:
        scaled = config.flag("scale_decoder_outputs", config.says_tied and HEAD not in tensors)
        # A head that was trained apart from a tied model's embedding still gets that model's scaled input.
        config.values["scale_decoder_outputs"] = scaled
        tensors = lora.merge(tensors, adapter, config.says_tied)
    if overlay and EMBEDDING in tensors:
        config.values.pop("vocab_size", None)  # Training may have resized the embedding.
    return tensors


def _vocabulary(
    request: SourceRequest, folders: list[Folder], config: Config, notes: list[str]
) -> tuple[Vocabulary, str]:
    """The vocabulary and where it is. A folder that it is newly found in joins `folders`."""
    given, base = request.vocabulary, folders[-1]
    if given and _is_file(given):
        beside = Folder(os.path.dirname(given) or ".")
        folder = beside if given.endswith(".json") or beside.find("tokenizer_config.json") else base
        folders.append(folder)
        return hf_vocabulary.read(folder, config.values, given), given
    if given and not files.is_dir(given) and (not hub.is_name(given) or given.endswith((".model", ".json"))):
        raise InputError(f"{given} does not exist.\nGive --vocabulary a SentencePiece file or a tokenizer.")
    candidates = [Folder(given)] if given else list(folders)
    if not given and not base.is_on_hub and _TRAINER_STEP.fullmatch(os.path.basename(base.name.rstrip("/"))):
        candidates.append(Folder(os.path.dirname(base.name.rstrip("/")) or "."))
    for folder in candidates:
        if hf_vocabulary.has_tokenizer(folder, config.values if folder is base else {}):
            if folder is not base and not given:
                notes.append(f"The tokenizer is the one in {folder.name}.")
            folders.append(folder)
            return hf_vocabulary.read(folder, config.values), folder.directory
    origin = config.values.get("_name_or_path")
    example = origin if isinstance(origin, str) and hub.is_name(origin) else "google-t5/t5-small"
    raise InputError(
        f"{given or base.name} has no tokenizer: neither tokenizer.json nor spiece.model.\n"
        "Give --vocabulary the SentencePiece file, or the directory or hub name of the model that "
        f"training started from, such as {example}."
    )
