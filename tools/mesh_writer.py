"""Writes a Mesh-TF model directory from given values, without training.

The real Mesh-TF builds the model, so the variables' names and shapes and the operative config are its
own. Values are written a shard at a time, which keeps memory near the largest tensor.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from t5_export.mesh_tf import patches

Values = Callable[[str, tuple[int, ...]], np.ndarray]

_IMPORTS = ("transformer", "transformer_layers", "utils")
_SHARD_BYTES = 2**28


def configure(gin_files: Sequence[str], bindings: str = "") -> None:
    """Sets gin as t5's trainer would. `gin_files` are t5's own, such as models/t5.1.0.small.gin."""
    patches.apply()
    import importlib.util

    import gin
    from mesh_tensorflow.transformer import utils

    t5 = importlib.util.find_spec("t5")
    assert t5 and t5.origin
    gin.clear_config()
    gin.add_config_file_search_path(os.path.join(os.path.dirname(t5.origin), "models", "gin"))
    defaults = os.path.join(os.path.dirname(utils.__file__), "gin", "defaults.gin")
    gin.parse_config_files_and_bindings([defaults, *gin_files], bindings, finalize_config=False)


def write_model_dir(
    directory: str, vocab_size: int, values: Values, step: int = 0, with_slots: bool = False
) -> None:
    """Writes the model that gin describes. `with_slots` adds Adafactor's variables, as training does."""
    import gin
    import tensorflow as tf

    os.makedirs(directory, exist_ok=True)
    weights, slots = _variables(vocab_size, with_slots)

    def value_of(variable: Any) -> Any:
        shape = tuple(variable.shape.to_integer_list)
        array = values(variable.name, shape) if variable in weights else np.zeros(shape, np.float32)
        return tf.cast(array, variable.master_dtype)

    prefix = os.path.join(directory, f"model.ckpt-{step}")
    parts: list[str] = []

    def write_shard(tensors: dict[str, Any]) -> None:
        parts.append(os.path.join(f"{prefix}_temp", f"part-{len(parts):05d}"))
        os.makedirs(os.path.dirname(parts[-1]), exist_ok=True)
        tf.raw_ops.SaveV2(
            prefix=parts[-1],
            tensor_names=list(tensors),
            shape_and_slices=[""] * len(tensors),
            tensors=list(tensors.values()),
        )
        tensors.clear()

    write_shard({"global_step": tf.constant(step, tf.int64)})
    shard: dict[str, Any] = {}
    for variable in [*weights, *slots]:
        if sum(tensor.shape.num_elements() * tensor.dtype.size for tensor in shard.values()) > _SHARD_BYTES:
            write_shard(shard)
        shard[variable.name] = value_of(variable)
    write_shard(shard)
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=prefix)

    with open(os.path.join(directory, "checkpoint"), "w") as state:
        state.write(f'model_checkpoint_path: "model.ckpt-{step}"\n')
    with open(os.path.join(directory, "operative_config.gin"), "w") as config:
        config.writelines(f"import mesh_tensorflow.transformer.{module}\n" for module in _IMPORTS)
        # The imports of earlier parses linger in gin, so the ones above are written by hand.
        lines = gin.operative_config_str().splitlines(keepends=True)
        config.writelines(line for line in lines if not line.startswith("import "))
        # `run` is the trainer, which was never called and so left no record.
        for name in ("model_type", "sequence_length"):
            config.write(f"\nrun.{name} = {gin.query_parameter(f'utils.run.{name}')!r}\n")


def _variables(vocab_size: int, with_slots: bool) -> tuple[list[Any], list[Any]]:
    import gin
    import mesh_tensorflow as mtf
    import tensorflow.compat.v1 as tf
    from mesh_tensorflow import optimize
    from mesh_tensorflow.transformer import utils

    model = utils.build_model(gin.query_parameter("utils.run.model_type"), vocab_size, vocab_size)
    with tf.Graph().as_default():
        graph = mtf.Graph()
        shape = [mtf.Dimension("batch", 1), mtf.Dimension("length", 8)]
        ids = mtf.zeros(mtf.Mesh(graph, "mesh"), shape, tf.int32)
        _, loss = model.call_simple(
            ids, ids, compute_loss=with_slots, mode="eval", variable_dtype=utils.get_variable_dtype()
        )
        weights = list(graph.all_variables)
        if with_slots:
            gradients = mtf.gradients([loss], [variable.outputs[0] for variable in weights])
            optimize.AdafactorOptimizer(learning_rate=0.1).apply_grads(gradients, weights)
        return weights, graph.all_variables[len(weights) :]
