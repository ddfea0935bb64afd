"""Builds a checkpoint's model with the real Mesh-TF. It sets gin's global state, so it is for workers.

Like Mesh-TF itself, this module can be imported only after `patches.apply()`.
"""

import contextlib
import importlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import gin
import mesh_tensorflow as mtf
import seqio
import tensorflow.compat.v1 as tf
from mesh_tensorflow.transformer import transformer, utils

from t5_export.errors import InputError
from t5_export.mesh_tf import catalog, tasks
from t5_export.models.tensor_checks import check_tensors
from t5_export.models.text import MeshRecipe, TextModel
from t5_export.runtime.api.options import Options, Policy
from t5_export.system import files, isolation, progress
from t5_export.tf_files import tf_checkpoint

# MtfModel always passes a layout and a mesh shape, and they select which beam search Mesh-TF runs.
_LAYOUT = "ensemble:ensemble,batch:batch,d_ff:model,heads:model,vocab:model,experts:batch"


def load(model: TextModel) -> Any:
    """Sets gin, builds Mesh-TF's model, and checks that the checkpoint holds exactly its variables."""
    recipe = model.mesh
    assert recipe
    for module in catalog.MODEL_MODULES:
        importlib.import_module(module)
    tasks.import_modules(recipe.module_imports)
    gin.clear_config()
    with explained(model), tf.Graph().as_default():
        gin.parse_config(recipe.gin_config)
        layout, size = mtf.convert_to_layout_rules(_LAYOUT), recipe.vocab_size
        built = utils.build_model(recipe.model_type, size, size, layout, mtf.Shape([]))
        graph = mtf.Graph()
        shape = [mtf.Dimension("batch", 1), mtf.Dimension("length", model.policy.max_input_length)]
        ids = mtf.zeros(mtf.Mesh(graph, "mesh"), shape, tf.int32)
        built.call_simple(
            ids, ids, compute_loss=False, mode="eval", variable_dtype=utils.get_variable_dtype()
        )
    check_tensors(
        recipe.checkpoint,
        {variable.name: tuple(variable.shape.to_integer_list) for variable in graph.all_variables},
        recipe.variables,
        "Copy the checkpoint again with the operative_config.gin of the same run, "
        "or correct the config with --gin_param.",
    )
    # Mesh-TF itself would restore NaN without a word.
    for tensor in progress.track(model.tensors.values(), "checking tensors"):
        tensor.read()
    return built


@contextlib.contextmanager
def explained(model: TextModel) -> Iterator[None]:
    """Mesh-TF checks little, so a senseless config fails deep inside it, with any kind of error."""
    assert model.mesh
    errors = tf.errors
    try:
        yield
    except (errors.NotFoundError, errors.DataLossError, errors.OutOfRangeError) as error:
        raise tf_checkpoint.unreadable(model.mesh.checkpoint, error) from error
    except (
        ValueError,
        TypeError,
        AttributeError,
        AssertionError,
        LookupError,
        ArithmeticError,
        RuntimeError,
    ) as error:
        if os.environ.get(isolation.VERBOSE_VARIABLE):
            raise
        if not files.exists(f"{model.mesh.checkpoint}.index"):
            raise tf_checkpoint.unreadable(model.mesh.checkpoint, error) from error
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
        raise InputError(
            f"Mesh-TF cannot build the model of {model.source.location}: {cause}\n"
            "Check its operative_config.gin, your gin bindings, --max_input_length and --max_decode_length."
        ) from error


def vocabulary(recipe: MeshRecipe) -> Any:
    if recipe.sentencepiece_model is None:
        return seqio.ByteVocabulary(recipe.extra_ids)
    with tempfile.NamedTemporaryFile(suffix=".model") as file:
        file.write(recipe.sentencepiece_model)
        file.flush()
        pieces = seqio.SentencePieceVocabulary(file.name, recipe.extra_ids)
        pieces.load_model()
    return pieces


def ends_inputs(recipe: MeshRecipe) -> bool:
    """A plain language model continues its input, so that must not end."""
    return recipe.model_type != "lm"


def decode(built: Any, inputs: Any, options: Options, policy: Policy) -> Any:
    """The ids that Mesh-TF generates for a Mesh-TF tensor of padded inputs."""
    settings = {"temperature": options.temperature, "variable_dtype": utils.get_variable_dtype()}
    if options.temperature and options.top_k:
        settings["sampling_keep_top_k"] = options.top_k
    if isinstance(built, transformer.Unitransformer):
        room = mtf.pad(inputs, [0, options.max_decode_length], "length")
        return built.sample_autoregressive(
            room, max_steps=options.max_decode_length, remove_partial_sequences=True, **settings
        )
    return built.decode(
        inputs,
        beam_size=options.beam_size,
        alpha=options.length_penalty,
        decode_length_multiplier=policy.decode_length_multiplier,
        decode_length_constant=policy.decode_length_constant,
        max_decode_length=options.max_decode_length,
        **settings,
    )
