"""Runs any SavedModel the way TensorFlow Serving does: in a session, by signature name."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model import loader_impl

from t5_export.errors import ExportError, InputError
from t5_export.runtime import machine, versions
from t5_export.runtime.api.errors import OptionError
from t5_export.tf_files.names import REQUEST_FEEDS
from t5_export.tf_files.signatures import definitions_of, signatures_of
from t5_export.tf_files.tf_checkpoint import openable

with warnings.catch_warnings(action="ignore"):
    import tensorflow_text  # noqa: F401  Registers the SentencePiece ops.


def _cause(error: tf.errors.OpError) -> str:
    """The message of a failed assertion, without TensorFlow's account of the graph around it."""
    if asserted := re.search(r"assertion failed: (.*)", error.message):
        return asserted[1].strip().removeprefix("[").removesuffix("]").replace("] [", " ")
    return error.message.split("\n\t")[0].strip()


def _config(threads: int | None, is_native: bool) -> tf.compat.v1.ConfigProto:
    threads = threads or machine.usable_cores()  # TensorFlow's own default knows nothing of a quota.
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=threads, inter_op_parallelism_threads=threads
    )
    # Every pass that rewrites arithmetic runs, once. The rest would only delay each first call.
    passes = config.graph_options.rewrite_options
    passes.layout_optimizer, passes.memory_optimization = passes.OFF, passes.NO_MEM_OPT
    passes.meta_optimizer_iterations, passes.disable_tfg_optimizer = passes.ONE, True
    if is_native:  # Its weights are variables and its shapes dynamic, so the slowest pass has little to fold.
        passes.constant_folding = passes.OFF
    return config


class Session:
    _first_process: int | None = None  # The one that started TensorFlow's threads.

    def __init__(self, directory: str, threads: int | None = None) -> None:
        self.check_process()
        Session._first_process = os.getpid()
        try:
            contents = versions.Contents.checked(directory)
            with contents.checking_weights(), openable(os.path.join(directory, "")) as path:
                # The public function around this class only adds a deprecation warning.
                loader = loader_impl.SavedModelLoader(path)
                meta_graph = loader.get_meta_graph_def_from_tags(["serve"])
                self._tensors = {
                    f"{x.name}:0" for x in meta_graph.graph_def.node if x.name.startswith("request/")
                }
                self.takes_feeds = self._tensors.issuperset(REQUEST_FEEDS.values())
                self._session = tf.compat.v1.Session(
                    graph=tf.Graph(), config=_config(threads, self.takes_feeds)
                )
                with self._session.graph.as_default():
                    loader.load(self._session, ["serve"])
        except versions.DamagedExport as error:
            raise InputError(str(error)) from error
        except (OSError, RuntimeError, ValueError, tf.errors.OpError) as error:
            raise InputError(
                f"{directory} does not load: {str(error).strip().splitlines()[0]}\n"
                "`t5-export inspect` and `t5-export verify` can say why."
            ) from error
        self._definitions = definitions_of(meta_graph)
        self.signatures = signatures_of(meta_graph)

    def close(self) -> None:
        """Cancels what is running, and frees the model."""
        self._session.close()

    def has(self, tensor: str) -> bool:
        return tensor in self._tensors

    def check_process(self) -> None:
        if self._first_process not in (None, os.getpid()):
            raise ExportError(
                "this process was forked after a SavedModel was loaded, and TensorFlow would hang in it.\n"
                'Start workers with multiprocessing.get_context("spawn"), or load only after the fork.'
            )

    def run(
        self,
        signature: str,
        inputs: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        feeds: Mapping[str, Any] | None = None,
    ) -> dict[str, np.ndarray]:
        """Computes only what these outputs need. One that the signature lacks is a tensor's own name."""
        self.check_process()
        definition = self._definitions[signature]
        values = {REQUEST_FEEDS[name]: value for name, value in (feeds or {}).items()}
        for name, value in inputs.items():
            is_text = self.signatures[signature].inputs[name].dtype == "string"
            values[definition.inputs[name].name] = (
                _to_bytes(np.array(value, dtype=object)) if is_text else value
            )
        fetches = {
            name: definition.outputs[name].name if name in definition.outputs else name
            for name in (self.signatures[signature].outputs if outputs is None else outputs)
        }
        try:
            return {name: np.asarray(value) for name, value in self._session.run(fetches, values).items()}
        except tf.errors.InvalidArgumentError as error:
            raise OptionError(_cause(error)) from None


def _to_bytes(texts: np.ndarray) -> np.ndarray:
    for index, text in np.ndenumerate(texts):
        if not isinstance(text, str | bytes):
            raise OptionError(f"expected text, not {type(text).__name__}")
        texts[index] = text.encode(errors="replace") if isinstance(text, str) else text
    return texts
