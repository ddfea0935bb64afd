"""Reads a Mesh-TF model directory from its files alone: t5 is not imported, and no task is needed."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence

import numpy as np

from t5_export.errors import InputError
from t5_export.mesh_tf.tasks import VocabularySpec
from t5_export.models import decoding as decoding_rules
from t5_export.models.base import LazyTensor, Shape, Source
from t5_export.models.decoding import Decoding
from t5_export.models.tensor_checks import check_tensors, check_vocabulary_fits
from t5_export.models.text import MeshOnlyModel, MeshRecipe, Seq2SeqModel, TextModel
from t5_export.runtime.api.options import Options, Policy
from t5_export.runtime.description.architecture import Architecture
from t5_export.sources.formats import gin_syntax
from t5_export.sources.formats.gin_syntax import Binding
from t5_export.sources.mesh import architecture as mesh_architecture
from t5_export.sources.mesh import bindings as mesh_bindings
from t5_export.sources.mesh import operative_config
from t5_export.sources.mesh import vocabulary as mesh_vocabulary
from t5_export.sources.mesh.operative_config import ModelConfig
from t5_export.sources.notes import Notes
from t5_export.sources.request import SourceRequest
from t5_export.system import files
from t5_export.tf_files import tf_checkpoint
from t5_export.tf_files.tf_checkpoint import Checkpoint

_MODEL_TYPES = ("bitransformer", "lm", "delimited_lm", "bi_student_teacher")

# Given the task's name, if the config has one, and the embedding's rows.
TaskLookup = Callable[[str | None, int | None], VocabularySpec | None]


def recognizes(request: SourceRequest) -> bool:
    directory, named = tf_checkpoint.split(request.model_dir)
    if not files.is_dir(directory):
        return False
    found = tf_checkpoint.survey(directory)
    if named is not None:
        return named in found or (bool(found) and named.startswith("model.ckpt"))
    return bool(found) or operative_config.find_file(directory) is not None


def read(
    request: SourceRequest, live_bindings: Sequence[Binding] = (), task_lookup: TaskLookup | None = None
) -> TextModel:
    """The last two arguments carry what a live model knows beyond its directory."""
    if request.weights:
        raise InputError(
            f"--weights applies to a Hugging Face model, and {request.model_dir} is Mesh-TF's.\n"
            "Give --model_dir the base model that the file was trained from."
        )
    directory, _ = tf_checkpoint.split(request.model_dir)
    config_path, notes = operative_config.find_file(directory), Notes(request.ignored_settings)
    with notes.asking(config_path or os.path.join(directory, "operative_config.gin")):
        return _read(request, config_path, live_bindings, task_lookup, notes)


def _read(
    request: SourceRequest,
    config_path: str | None,
    live_bindings: Sequence[Binding],
    task_lookup: TaskLookup | None,
    notes: Notes,
) -> TextModel:
    directory, _ = tf_checkpoint.split(request.model_dir)
    checkpoint = tf_checkpoint.find(request.model_dir, request.checkpoint_step)
    statements = gin_syntax.parse_file(config_path) if config_path else []
    written = [*operative_config.only_bindings(statements), *live_bindings]
    macros = [binding for binding in (*written, *request.upstream_bindings) if not binding.argument]
    own = gin_syntax.expand_macros([*written, *macros])
    users = gin_syntax.expand_macros([*macros, *request.upstream_bindings])

    config = ModelConfig(own, users, imported=bool(request.module_imports))
    notes += checkpoint.notes
    for binding in config.unknown:
        why = f"which this Mesh-TF's {binding.configurable} does not have, and which may change answers"
        notes.cannot_apply(binding.location, [binding.argument], why)
    model_type = _model_type([*own, *users], checkpoint)
    _complete(config, checkpoint, notes)
    if operative_config.last_value([*own, *users], ["run", "MtfModel"], "predict_fn"):
        notes.cannot_apply(config_path or directory, ["predict_fn"], "which is code that no export can hold")

    rows = mesh_architecture.embedding_rows(checkpoint.shapes)
    bindings = [*macros, *own, *users]
    registered = task_lookup(mesh_vocabulary.task_name(bindings), rows) if task_lookup else None
    mesh_vocabulary.require_usual(bindings, notes)
    found = mesh_vocabulary.find(request, directory, bindings, rows, registered)
    found = found.with_sentinels_for(rows, notes)
    vocabulary = found.mesh_vocabulary()
    rows = rows or vocabulary.size
    check_vocabulary_fits(vocabulary, rows, found.path or directory)

    chosen = mesh_bindings.decoding_from(users, notes)
    inherited = mesh_bindings.decoding_from((b for b in own if not mesh_bindings.is_sampling(b)), notes)
    inherited = _within_positions(dataclasses.replace(inherited, beam_scoring="mesh"), checkpoint, model_type)
    decoding = decoding_rules.overlay(chosen, inherited)

    source = Source(
        kind="mesh",
        location=request.model_dir,
        directory=directory,
        files=(*checkpoint.files, *filter(None, (config_path, found.path))),
        step=checkpoint.step,
        notes=(*dict.fromkeys(notes), *found.notes),
        saved_gin=tuple(written),
        given_gin=tuple(request.upstream_bindings),
    )
    recipe = MeshRecipe(
        checkpoint=checkpoint.prefix,
        gin_config=f"{config}utils.get_variable_dtype.master_dtype = {checkpoint.dtype!r}\n",
        model_type=model_type,
        variables=checkpoint.shapes,
        vocab_size=rows,
        sentencepiece_model=found.sentencepiece_model,
        extra_ids=found.extra_ids or 0,
        module_imports=request.module_imports if config.custom_layers else (),
    )
    if reason := mesh_architecture.beyond_plain_t5(config, model_type):
        # Mesh-TF checks these against the model when it builds it.
        tensors = {name: _lazy(checkpoint, name, shape, False) for name, shape in checkpoint.shapes.items()}
        return MeshOnlyModel(
            source, tensors, vocabulary, decoding, recipe, reason, declined_settings=notes.overruled
        )
    architecture = mesh_architecture.architecture(config, rows)
    tensors = _tensors(checkpoint, architecture, config)
    return Seq2SeqModel(
        source, tensors, vocabulary, decoding, recipe, architecture, declined_settings=notes.overruled
    )


def _model_type(bindings: Sequence[Binding], checkpoint: Checkpoint) -> str:
    model_type = operative_config.last_value(bindings, ["run", "MtfModel"], "model_type")
    if model_type is None:
        # A config records only what gin supplied, and notebooks pass the type as an argument.
        if not any(name.startswith("transformer/") for name in checkpoint.shapes):
            return "bitransformer"
        raise InputError(
            f"{checkpoint.prefix} has a single stack, and its config does not say how inputs were fed.\n"
            "Pass --gin_param=\"run.model_type = 'delimited_lm'\" if it learned from inputs and targets, "
            "or 'lm' if on plain text."
        )
    if model_type not in _MODEL_TYPES:
        raise InputError(
            f"{checkpoint.prefix} has model_type {model_type!r:.80}, which Mesh-TF cannot decode.\n"
            f"An export takes {', '.join(_MODEL_TYPES)}."
        )
    return model_type


def _complete(config: ModelConfig, checkpoint: Checkpoint, notes: Notes) -> None:
    """Makes up from the checkpoint what the config lacks, as far as its shapes show it."""
    mesh_architecture.settle_norms(config, checkpoint.shapes)
    mesh_architecture.fill_from_shapes(config, checkpoint.shapes, notes)
    if not any(key[1:] == ("make_layer_stack", "layers") for key in config.bindings):
        raise InputError(
            f"{checkpoint.prefix} is not a plain T5, so its shapes do not settle its architecture.\n"
            "Put the operative_config.gin of its training beside it, or pass that as --gin_file."
        )


def _within_positions(decoding: Decoding, checkpoint: Checkpoint, model_type: str) -> Decoding:
    tables = [shape for name, shape in checkpoint.shapes.items() if name.endswith("/positional_embedding")]
    if not tables:
        return decoding
    # Learned positions end somewhere, and a decoder-only model spends them on both sides.
    positions = min(shape[-2] for shape in tables)
    is_one_stack = model_type.endswith("lm")
    outputs = decoding.max_decode_length or Options.max_decode_length
    outputs = min(outputs, positions // 2 if is_one_stack else positions)
    inputs = decoding.max_input_length or Policy.max_input_length
    inputs = min(inputs, positions - outputs if is_one_stack else positions)
    is_cut = None if decoding.max_input_length else False  # The end of the table is nobody's wish to cut.
    return dataclasses.replace(decoding, max_input_length=inputs, max_decode_length=outputs, truncate=is_cut)


def _lazy(checkpoint: Checkpoint, variable: str, shape: Shape, transposed: bool) -> LazyTensor:
    load = functools.partial(
        _load, checkpoint.prefix, variable, checkpoint.shapes[variable], transposed, shape
    )
    return LazyTensor(f"{variable} in {checkpoint.prefix}", shape, load)


def _tensors(checkpoint: Checkpoint, plain: Architecture, config: ModelConfig) -> dict[str, LazyTensor]:
    specs = plain.tensors()
    variables = {name: mesh_architecture.variable_of(spec, plain, config) for name, spec in specs.items()}
    check_tensors(
        checkpoint.prefix,
        {variable: shape for variable, shape, _ in variables.values()},
        checkpoint.shapes,
        "Copy the checkpoint again with the operative_config.gin of the same run, "
        "or correct the config with --gin_param.",
    )
    return {
        name: _lazy(checkpoint, variable, specs[name].shape, flip)
        for name, (variable, _, flip) in variables.items()
    }


def _load(prefix: str, variable: str, stored: Shape, transposed: bool, shape: Shape) -> np.ndarray:
    values = tf_checkpoint.load(prefix, variable, stored)
    return np.ascontiguousarray(values.T if transposed else values).reshape(shape)
