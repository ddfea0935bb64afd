"""Reads a model that transformers or PEFT saved, from a directory or the hub, using neither of them."""

import dataclasses
import os
import re
from typing import Any

from t5_export.errors import InputError
from t5_export.models import decoding as decoding_rules
from t5_export.models import tensor_checks
from t5_export.models.base import Source
from t5_export.models.text import Seq2SeqModel
from t5_export.runtime.description.architecture import Architecture
from t5_export.runtime.text.tokenizer import Vocabulary
from t5_export.sources.formats import hub
from t5_export.sources.formats.folder import Folder
from t5_export.sources.huggingface import (
    adapters,
    generation,
    generation_file,
    heads,
    languages,
    locations,
    lora,
    sentence_modules,
)
from t5_export.sources.huggingface import weights as hf_weights
from t5_export.sources.huggingface.config import Config
from t5_export.sources.huggingface.families.family import EMBEDDING, HEAD, Tensors
from t5_export.sources.huggingface.locations import CONFIG_NAME, TRAINER_STEP, WEIGHT_FILES, is_file
from t5_export.sources.huggingface.tokenizers import chat_template
from t5_export.sources.huggingface.tokenizers import reader as hf_vocabulary
from t5_export.sources.notes import Notes
from t5_export.sources.request import SourceRequest
from t5_export.system import downloads, files, progress

_OWN_TOKENIZER = "The tokenizer is the one in"
_Known = dict[tuple[str, str], Vocabulary]  # So that the base's tokenizer is not read for each adapter.


def recognizes(request: SourceRequest) -> bool:
    location = request.model_dir
    if not files.exists(location):
        return hub.is_name(location)
    if not files.is_dir(location):
        return os.path.basename(location) in (CONFIG_NAME, *WEIGHT_FILES)
    names = files.list_dir(location)
    if any(name in WEIGHT_FILES or TRAINER_STEP.fullmatch(name) for name in names):
        return True
    # People keep a config.json beside a Mesh-TF or T5X checkpoint in order to convert it.
    is_anothers = any(name.endswith(".index") or re.fullmatch(r"checkpoint(_\d+)?", name) for name in names)
    return bool({CONFIG_NAME, lora.CONFIG_NAME} & {*names}) and not is_anothers


def read(request: SourceRequest) -> Seq2SeqModel:
    notes = Notes(request.ignored_settings)
    location, step = locations.choose_checkpoint(request, notes)
    base, overlay = locations.base_and_overlay(location, request.weights, notes)
    if (config_path := base.find(CONFIG_NAME)) is None:
        if base.is_on_hub:
            raise hub.not_found(base.name)
        raise InputError(
            f"{base.name} has no config.json.\n"
            "Copy it there, or export the base model with your own weights as --weights."
        )
    if overlay and request.adapters:
        raise InputError(
            f"--adapter needs a base that lies whole in one directory, and {overlay} goes over another.\n"
            "Name the model that the adapters were trained over, without --weights."
        )
    known: _Known = {}
    with notes.asking(config_path):
        model = _read(request, step, base, overlay, Config(config_path), notes, known)
    return _with_adapters(model, request, base, config_path, known)


def _with_adapters(
    model: Seq2SeqModel, request: SourceRequest, base: Folder, config_path: str, known: _Known
) -> Seq2SeqModel:
    found, used, told = {}, list(model.source.files), list(model.source.notes)
    for name, named in progress.track(request.adapters, "adapters"):
        notes = Notes(request.ignored_settings)
        location, _ = locations.choose_checkpoint(SourceRequest(named), notes)
        adapters.require_adapter(name, location)
        with notes.asking(config_path):
            own = dataclasses.replace(request, model_dir=location)
            merged = _read(own, None, base, location, Config(config_path), notes, known)
        found[name] = adapters.apart(name, model, merged)
        used += merged.source.files
        # Nothing is wrong with a tokenizer of its own, which `apart` has found to be the base's.
        told += [f"Adapter {name}: {x}" for x in notes if x not in told and not x.startswith(_OWN_TOKENIZER)]
    source = dataclasses.replace(model.source, files=tuple(dict.fromkeys(used)), notes=tuple(told))
    return dataclasses.replace(model, source=source, adapters=found)


def _read(
    request: SourceRequest,
    step: int | None,
    base: Folder,
    overlay: str | None,
    config: Config,
    notes: Notes,
    known: _Known,
) -> Seq2SeqModel:
    overlay_folder = locations.overlay_folder(overlay) if overlay else None
    if overlay and not overlay_folder:
        overlay = downloads.local_file(overlay)
    tensors = _tensors(base, config, overlay, overlay_folder, notes)
    architecture = config.architecture(tensors, notes)
    if not architecture.decoder_layers:
        tensors.pop(HEAD, None)
    neutral = hf_weights.to_neutral(tensors, config, architecture, overlay or base.name)

    folders = [folder for folder in (overlay_folder, base) if folder]
    settings = generation_file.in_force(base, overlay_folder, config, notes)
    values = config.values | {
        "eos_token_id": settings.values.get("eos_token_id", config.take("eos_token_id"))
    }
    vocabulary, vocabulary_location = _vocabulary(request, folders, values, notes, known)
    vocabulary = hf_vocabulary.without_spare_token(vocabulary, architecture.vocab_size, notes)
    _check_vocabularies_fit(vocabulary, architecture, vocabulary_location)
    inherited = generation.read(settings, config, architecture, vocabulary.special, notes)
    vocabulary = dataclasses.replace(vocabulary, special=inherited.special)
    decoding = dataclasses.replace(
        inherited.decoding,
        clean_up_spaces=vocabulary.cleans_up_spaces or None,
        summary_prefix=config.summary_prefix,
        chat=chat_template.read(folders[-1], values, vocabulary, notes),
    )
    spoken, vocabulary = languages.read(folders[-1], config, vocabulary, notes)
    decoding = decoding_rules.overlay(spoken, decoding)
    # Training changes the Dense layers too, and saves them beside the adapter or the weights.
    if home := next((x for x in (overlay_folder, base) if x and x.find(sentence_modules.LIST_NAME)), None):
        modules = sentence_modules.read(home, architecture, notes)
        architecture = dataclasses.replace(architecture, pooling=modules.pooling)
        neutral, decoding = neutral | modules.tensors, decoding_rules.overlay(modules.decoding, decoding)
    config.report_the_rest(notes)
    used = [path for folder in folders for path in folder.found]
    used += [path for path in (overlay, request.vocabulary) if path and is_file(path)]
    source = Source(
        kind="huggingface",
        location=request.model_dir,
        directory=base.directory,
        files=tuple(dict.fromkeys(used)),
        step=step,
        weights=overlay_folder.directory if overlay_folder else overlay,
        notes=tuple(notes),
        vocabulary=vocabulary_location if request.vocabulary else None,
    )
    return Seq2SeqModel(
        source,
        neutral,
        vocabulary,
        decoding,
        mesh=None,
        architecture=architecture,
        declined_settings=notes.overruled,
    )


def _check_vocabularies_fit(vocabulary: Vocabulary, architecture: Architecture, where: str) -> None:
    read, written = vocabulary, vocabulary.written
    if architecture.source_vocab_size:
        tensor_checks.check_vocabulary_fits(read, architecture.source_vocab_size, where)
    elif read.size > written.size:
        written = read
    # Beside an encoder's larger table, the decoder's may have been left as large.
    if architecture.vocab_size != architecture.source_vocab_size or written.size > architecture.vocab_size:
        tensor_checks.check_vocabulary_fits(written, architecture.vocab_size, where)


def _tensors(
    base: Folder, config: Config, overlay: str | None, folder: Folder | None, notes: Notes
) -> Tensors:
    """By transformers' names. Weights that replace the base model's must be whole, so it needs none."""
    adapter = folder if folder and folder.find(lora.CONFIG_NAME) else None
    if overlay and not folder:
        tensors = hf_weights.read_file(overlay)
    else:
        tensors = hf_weights.read_folder(base if adapter or not folder else folder)
    where = overlay if overlay and not adapter else base.name
    tensors = hf_weights.without_prefix(config.family.without_left_out(tensors, notes), config.family, where)
    tensors = hf_weights.without_copies(tensors, config.says_tied, config.says_stacks_share)
    if config.says_tied:
        tensors = {
            copy: tensors[x] for copy, x in config.family.tied_tensors.items() if x in tensors
        } | tensors
    saved_with: Config | None = config
    if overlay and not adapter:
        path = folder.find(CONFIG_NAME) if folder else None
        saved_with = Config(path) if path else None
    tensors = heads.as_its_author_ran_it(tensors, config, saved_with, notes)
    if saved_with and saved_with is not config:
        config.require_same_model(saved_with, tensors)
    if adapter:
        locations.require_own_base(adapter, base, notes)
        tensors = lora.merge(tensors, adapter, config, notes)
    if overlay and EMBEDDING in tensors:
        config.values.pop("vocab_size", None)  # Training may have resized the embedding.
    return tensors


def _vocabulary(
    request: SourceRequest, folders: list[Folder], config: dict[str, Any], notes: Notes, known: _Known
) -> tuple[Vocabulary, str]:
    """The vocabulary and where it is. A folder that it is newly found in joins `folders`."""
    given, base = request.vocabulary, folders[-1]
    if given and is_file(given):
        beside = Folder(os.path.dirname(given) or ".")
        folder = beside if given.endswith(".json") or beside.find("tokenizer_config.json") else base
        folders.append(folder)
        given = downloads.local_file(given)
        return hf_vocabulary.read(folder, config, given, notes), given
    if given and not files.is_dir(given) and (not hub.is_name(given) or given.endswith((".model", ".json"))):
        raise InputError(f"{given} does not exist.\nGive --vocabulary a SentencePiece file or a tokenizer.")
    candidates = [Folder(given)] if given else list(folders)
    if not given and not base.is_on_hub and TRAINER_STEP.fullmatch(os.path.basename(base.name.rstrip("/"))):
        candidates.append(Folder(os.path.dirname(base.name.rstrip("/")) or "."))
    for folder in candidates:
        if hf_vocabulary.has_tokenizer(folder, config if folder is base else {}):
            if folder is not base and not given:
                notes.append(f"{_OWN_TOKENIZER} {folder.name}.")
            folders.append(folder)
            if (key := (folder.name, str(config["eos_token_id"]))) not in known:
                known[key] = hf_vocabulary.read(folder, config, notes=notes)
            return known[key], folder.directory
    origin = config.get("_name_or_path")
    example = origin if isinstance(origin, str) and hub.is_name(origin) else "google-t5/t5-small"
    raise InputError(
        f"{given or base.name} has no tokenizer: neither tokenizer.json nor spiece.model.\n"
        "Give --vocabulary the SentencePiece file, or the directory or hub name of the model that "
        f"training started from, such as {example}."
    )
