"""Exports a checkpoint through the real `MtfModel` estimator, at a fixed batch size. For workers."""

import os
from collections.abc import Callable
from typing import Any

import t5.models
import tensorflow.compat.v1 as tf

from t5_export.mesh_tf import mesh_model
from t5_export.models.text import TextModel
from t5_export.runtime.api import limits
from t5_export.runtime.text.tokenizer import bytes_read
from t5_export.tf_files import tf_checkpoint

_REFUSALS = {
    "inputs": (limits.INPUT_TOO_LARGE, limits.INPUT_TOO_LONG),
    "targets": (limits.TARGET_TOO_LARGE, limits.TARGET_TOO_LONG),
}


class _Vocabulary:
    """What the estimator asks of a vocabulary. It sizes the embedding from it, so the size is the table's."""

    def __init__(self, pieces: Any, rows: int) -> None:
        self._pieces, self.vocab_size = pieces, rows

    def decode_tf(self, ids: Any) -> Any:
        return self._pieces.decode_tf(tf.maximum(ids, 0))  # Negative ids are context that is not scored.


def _whole(ids: Any, length: Any, size: Any, limit: int, side: str) -> Any:
    """`ids`, once it is sure that all of their text fits. It is `length` tokens and `size` bytes long."""

    def refusal(holds: Any, template: str, found: Any) -> Any:
        before, after = template.format(length="\0", limit=limit, bytes=bytes_read(limit)).split("\0")
        # This graph has one length for what it writes and for what it scores.
        message = tf.strings.join(
            [before, tf.as_string(found), after.replace("decode_length_limit", "max_decode_length")]
        )
        return tf.control_dependencies([tf.raw_ops.Assert(condition=holds, data=[message], summarize=1)])

    too_large, too_long = _REFUSALS[side]
    with refusal(size <= bytes_read(limit), too_large, size), refusal(length <= limit, too_long, length):
        return tf.identity(ids)


def export(model: TextModel, directory: str, batch_size: int, scores: bool) -> str:
    """Returns the SavedModel's path. It takes exactly `batch_size` rows. `mesh_model.load` comes first."""
    recipe, policy = model.mesh, model.policy
    assert recipe
    pieces = mesh_model.vocabulary(recipe)
    lengths = {"inputs": policy.max_input_length, "targets": policy.defaults.max_decode_length}

    def ids_of(text: Any, side: str) -> Any:
        """Unlike upstream's export, a text that is cut keeps its end token."""
        end = [model.vocabulary.special.end] if side == "targets" or mesh_model.ends_inputs(recipe) else []
        text = tf.strings.join([policy.prefix, text]) if side == "inputs" else text
        ids = pieces.encode_tf(tf.strings.substr(text, 0, bytes_read(lengths[side])))
        if side == "targets" or not policy.defaults.truncate:
            ids = _whole(ids, tf.size(ids) + len(end), tf.strings.length(text), lengths[side], side)
        return tf.concat([ids[: lengths[side] - len(end)], tf.constant(end, tf.int32)], 0)

    rows: dict[str, Callable[[dict[str, Any]], Any]] = {"inputs": lambda row: ids_of(row["inputs"], "inputs")}
    padded = dict(lengths)
    if scores and recipe.model_type == "lm":
        rows = {
            "targets": lambda row: tf.concat(
                [-ids_of(row["inputs"], "inputs"), ids_of(row["targets"], "targets")], 0
            )
        }
        padded["targets"] += lengths["inputs"]
    elif scores:
        rows["targets"] = lambda row: ids_of(row["targets"], "targets")

    def features_of(row: dict[str, Any]) -> dict[str, Any]:
        features = {side: make(row) for side, make in rows.items()}
        return {side: tf.pad(ids, [[0, padded[side] - tf.size(ids)]]) for side, ids in features.items()}

    def serving_input() -> Any:
        # Upstream's own goes through tf.data, which parses the vocabulary again for every request.
        sides = ("inputs", "targets") if scores else ("inputs",)
        texts = {side: tf.placeholder(tf.string, [batch_size], side) for side in sides}
        features = tf.map_fn(features_of, texts, fn_output_signature=dict.fromkeys(rows, tf.int32))
        return tf.estimator.export.ServingInputReceiver(features, texts)

    def predict(**arguments: Any) -> Any:
        return mesh_model.decode(arguments["model"], arguments["features"]["inputs"], policy.defaults, policy)

    with mesh_model.explained(model), tf_checkpoint.openable(recipe.checkpoint) as checkpoint:
        # With no TPU, the estimator is made with export_to_tpu=False. Its model_dir is never read.
        estimator = t5.models.MtfModel(
            model_dir=directory,
            tpu=None,
            batch_size=batch_size,
            sequence_length=padded,
            model_type=recipe.model_type,
            predict_fn=None if scores else predict,
            autostack=False,  # Stacked variables would differ between signatures, and so not be shared.
            extra_gin_bindings=[],
        ).estimator(_Vocabulary(pieces, recipe.vocab_size), disable_tpu=True, score_in_predict_mode=scores)
        return os.fsdecode(estimator.export_saved_model(directory, serving_input, checkpoint_path=checkpoint))
