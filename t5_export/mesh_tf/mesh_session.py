"""Runs a Mesh-TF model on token ids, without the estimator. For workers."""

from collections.abc import Callable, Sequence
from typing import Any

import mesh_tensorflow as mtf
import numpy as np
import tensorflow.compat.v1 as tf
from mesh_tensorflow.transformer import utils

from t5_export.mesh_tf import mesh_model
from t5_export.runtime.api.options import Options, Policy
from t5_export.system import progress
from t5_export.tf_files import tf_checkpoint

# Takes lists of ids, one for each input of a computation, and gives an array for each output.
Computation = Callable[..., dict[str, np.ndarray]]


class MeshSession:
    """Declare the computations, then `start`: they share one graph and one copy of the weights."""

    def __init__(self, built: Any, input_length: int) -> None:
        self._built, self._input_length = built, input_length
        self._session = tf.Session(graph=tf.Graph())
        self._graph = mtf.Graph()
        self._mesh = mtf.Mesh(self._graph, "mesh")
        self._outputs: list[dict[str, Any]] = []

    def decoder(self, batch_size: int, options: Options, policy: Policy) -> Computation:
        def compute(inputs: Any) -> dict[str, Any]:
            return {"ids": mesh_model.decode(self._built, inputs, options, policy)}

        return self._declare("decoding", compute, batch_size, [self._input_length])

    def forcer(self, batch_size: int, target_length: int) -> Computation:
        """Teacher forcing, for an encoder-decoder model."""

        def compute(inputs: Any, targets: Any) -> dict[str, Any]:
            built, dtype = self._built, utils.get_variable_dtype()
            # Left to itself Mesh-TF takes id 0 for padding, but a decoder may emit it.
            logits, _ = built.call_simple(
                inputs, targets, False, "eval", dtype, decoder_sequence_id=mtf.ones_like(targets)
            )
            vocab = logits.shape.dims[-1]
            top, top_ids = mtf.top_k(logits, vocab, pair := mtf.Dimension("pair", 2))
            is_text = mtf.minimum(inputs, 1)
            shared = built._shared_params(self._mesh, dtype)
            states, _ = built.encoder.call_simple(
                inputs, None, False, "eval", dtype, is_text, shared_params=shared
            )
            length = inputs.shape.dims[-1]
            return {
                "log_probs": mtf.gather(mtf.log_softmax(logits, vocab), targets, vocab),
                "top_ids": mtf.gather(top_ids, 0, pair),
                "margins": mtf.gather(top, 0, pair) - mtf.gather(top, 1, pair),
                "embedding": mtf.reduce_sum(states, reduced_dim=length)
                / mtf.reduce_sum(mtf.to_float(is_text), reduced_dim=length),
            }

        return self._declare("scoring", compute, batch_size, [self._input_length, target_length])

    def start(self, checkpoint: str) -> None:
        if not self._outputs:
            return
        with self._session.graph.as_default():
            placement = mtf.placement_mesh_impl.PlacementMeshImpl([], {}, [""])
            lowering = mtf.Lowering(self._graph, {self._mesh: placement}, autostack=False)
            for outputs in self._outputs:
                outputs |= {name: lowering.export_to_tf_tensor(tensor) for name, tensor in outputs.items()}
            with tf_checkpoint.openable(checkpoint) as path:
                tf.train.Saver().restore(self._session, path)
            self._session.run(lowering.copy_masters_to_slices())

    def _declare(
        self, label: str, compute: Callable[..., dict[str, Any]], batch_size: int, lengths: Sequence[int]
    ) -> Computation:
        with self._session.graph.as_default():
            feeds = [tf.placeholder(tf.int32, [batch_size, length]) for length in lengths]
            shapes = [
                [mtf.Dimension("batch", batch_size), mtf.Dimension("length", length)] for length in lengths
            ]
            outputs = compute(*map(mtf.import_tf_tensor, [self._mesh] * len(feeds), feeds, shapes))
        self._outputs.append(outputs)

        def run(*columns: Sequence[Sequence[int]]) -> dict[str, np.ndarray]:
            count = len(columns[0])
            padded = [
                np.array([[*ids, *[0] * (length - len(ids))] for ids in column])
                for column, length in zip(columns, lengths, strict=True)
            ]
            parts = []
            for start in progress.track(range(0, count, batch_size), label):
                rows = np.minimum(np.arange(start, start + batch_size), count - 1)
                parts.append(
                    self._session.run(outputs, {f: ids[rows] for f, ids in zip(feeds, padded, strict=True)})
                )
            return {name: np.concatenate([part[name] for part in parts])[:count] for name in outputs}

        return run
