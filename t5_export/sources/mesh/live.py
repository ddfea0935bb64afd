"""Reads a live `MtfModel`. It only looks: the model, its TPU and gin's state stay as they are."""

import dataclasses
import os
import sys
from typing import Any

import gin

from t5_export.errors import InputError
from t5_export.mesh_tf import tasks
from t5_export.mesh_tf.tasks import VocabularySpec
from t5_export.models.text import TextModel
from t5_export.sources.formats import gin_syntax
from t5_export.sources.formats.gin_syntax import Binding
from t5_export.sources.mesh import operative_config
from t5_export.sources.mesh import reader as mesh
from t5_export.sources.mesh import vocabulary as mesh_vocabulary
from t5_export.sources.request import SourceRequest
from t5_export.system import files

_DECODERS = ("decode", "sample_autoregressive")


def read(mtf_model: Any, request: SourceRequest) -> TextModel:
    """The newest checkpoint in the model's directory, with what only the live model knows."""
    if not all(hasattr(mtf_model, name) for name in ("_model_dir", "_sequence_length", "_model_type")):
        raise InputError(
            f"cannot export a {type(mtf_model).__name__}.\n"
            "Pass a t5.models.MtfModel, a model directory or a hub name. Save any other model first."
        )
    directory = os.fspath(mtf_model._model_dir)
    request = dataclasses.replace(request, model_dir=directory)
    if not files.is_dir(directory) or not mesh.recognizes(request):
        raise InputError(
            f"the model has no checkpoint in {directory} yet, and its weights live nowhere else.\n"
            "Call train() or finetune() first."
        )
    return mesh.read(
        request,
        _bindings(mtf_model, has_config=operative_config.find_file(directory) is not None),
        None if request.vocabulary else _registered_vocabulary,
    )


def _bindings(mtf_model: Any, has_config: bool) -> list[Binding]:
    live = operative_config.only_bindings(gin_syntax.parse(gin.config_str(), "the live gin config"))
    if has_config:
        # Gin may by now describe another model of the same notebook. The directory's own config cannot.
        live = [binding for binding in gin_syntax.expand_macros(live) if binding.configurable in _DECODERS]
    extra = getattr(mtf_model, "_gin_bindings", None) or ""
    text = extra if isinstance(extra, str) else "\n".join(extra)
    attributes = {
        "sequence_length": dict(mtf_model._sequence_length),
        "model_type": mtf_model._model_type,
        "predict_fn": getattr(mtf_model, "_predict_fn", None) is not None,
    }
    return [
        *live,
        *operative_config.only_bindings(gin_syntax.parse(text, "the model's extra_gin_bindings")),
        *(Binding("", "MtfModel", name, value, "the live model") for name, value in attributes.items()),
    ]


def _registered_vocabulary(task: str | None, rows: int | None) -> VocabularySpec | None:
    """An MtfModel forgets which task it trained on, so failing the config's, all registered ones count."""
    if task and (spec := tasks.vocabulary_of(task)):
        return spec
    fitting: dict[bytes | None, tuple[str, VocabularySpec]] = {}
    standard: dict[str | None, tuple[str, VocabularySpec]] = {}
    for name in tasks.task_names():
        try:
            spec = tasks.vocabulary_of(name)
            if spec is None:
                continue
            if mesh_vocabulary.is_standard(spec):
                if mesh_vocabulary.fits_standard(spec, rows):
                    standard.setdefault(spec.path, (name, spec))
                continue
            vocabulary = mesh_vocabulary.from_spec(spec, os.path.dirname(spec.path or "")).mesh_vocabulary()
        except (InputError, OSError):
            continue
        if rows is None or 0 <= rows - vocabulary.size < 128:
            fitting.setdefault(vocabulary.sentencepiece_model, (name, spec))
    found = list(fitting.values())
    # t5's own module registers hundreds of tasks, which say nothing against the user's own vocabulary.
    if not found or "t5.data.tasks" not in sys.modules:
        found += list(standard.values())[:1]
    if len(found) > 1:
        raise InputError(
            f"the tasks {', '.join(name for name, _ in found)} have different vocabularies, "
            "and each fits the model.\nPass the one that it was trained with: export(..., vocabulary=PATH)."
        )
    return found[0][1] if found else None
