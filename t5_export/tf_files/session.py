"""Runs any SavedModel the way TensorFlow Serving does: in a session, by signature name."""

import dataclasses
import functools
import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model import loader_impl

from t5_export.errors import ExportError, InputError
from t5_export.runtime import machine, versions
from t5_export.runtime.decoding.option_strings import split_options
from t5_export.runtime.decoding.options import OptionError, Options, Policy, saved_model_options
from t5_export.runtime.interface import Arrays, LoadedExport, Text, check_request, warm_up_options
from t5_export.runtime.service import Reply, RowError, Usage
from t5_export.runtime.text.special_tokens import SpecialTokens
from t5_export.tf_files import names, usage
from t5_export.tf_files.names import REQUEST_FEEDS, ROW_ERROR, ROW_ERROR_SIGNATURES
from t5_export.tf_files.row_errors import by_halves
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


class SavedModelSession(LoadedExport):
    backend = "tensorflow"
    _first_process: int | None = None  # The one that started TensorFlow's threads.

    def __init__(
        self, directory: str, threads: int | None = None, record: Mapping[str, Any] | None = None
    ) -> None:
        """`record` is the manifest. Someone else's model has none, and ELMo's has no policy."""
        self._record = record or {}
        decoding = self._record.get("decoding") or {}
        self.policy = Policy.from_json(decoding) if "defaults" in decoding else None
        self._check_process()
        SavedModelSession._first_process = os.getpid()
        try:
            contents = versions.Contents.checked(directory)
            with contents.checking_weights(), openable(os.path.join(directory, "")) as path:
                # The public function around this class only adds a deprecation warning.
                loader = loader_impl.SavedModelLoader(path)
                meta_graph = loader.get_meta_graph_def_from_tags(["serve"])
                nodes = {f"{node.name}:0" for node in meta_graph.graph_def.node}
                self._takes_feeds = nodes.issuperset(REQUEST_FEEDS.values())
                self._session = tf.compat.v1.Session(
                    graph=tf.Graph(), config=_config(threads, self._takes_feeds)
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

    def stream(self, text: Text, **options: Any) -> Iterator[str]:
        """Yields once, because the whole search runs inside the graph."""
        yield from self.predict([text], **options)

    def _check_process(self) -> None:
        if self._first_process not in (None, os.getpid()):
            raise ExportError(
                "this process was forked after a SavedModel was loaded, and TensorFlow would hang in it.\n"
                'Start workers with multiprocessing.get_context("spawn"), or load only after the fork.'
            )

    def answer(
        self,
        signature: str,
        inputs: Mapping[str, Any],
        *,
        options: Mapping[str, Any] | None = None,
        only: Collection[str] | None = None,
        row_errors: bool = False,
        counts: bool = True,
    ) -> Reply:
        check_request(self.signatures, signature, inputs)
        reading = ""
        if "options" in inputs:
            inputs = {**inputs, "options": self._as_strings(inputs["options"], options or {})}
        elif options and (reading := saved_model_options(options, self.policy)):
            has_choices = self.policy and self.policy.choices
            is_reading = has_choices or split_options(reading).keys() <= REQUEST_FEEDS.keys()
            if not (self._takes_feeds and is_reading):
                return self._with_options(signature, inputs, options, row_errors, counts)
        specs = dict(self.signatures[signature].outputs)
        if only is not None:
            kept = {*only, ROW_ERROR, *(usage.COUNTS if counts else ())}
            specs = {name: spec for name, spec in specs.items() if name in kept}
        answer = functools.partial(self._answer, signature, specs, reading, row_errors, counts)
        return by_halves(answer, inputs, specs) if row_errors else answer(inputs)

    def _as_strings(self, column: Any, common: Mapping[str, Any]) -> Any:
        """The graph checks a row's own string itself, so that the fault is that row's."""
        if isinstance(column, str | bytes):
            raise OptionError("options must be a list of texts")
        written: dict[object, Any] = {"": saved_model_options(common, self.policy) if common else ""}

        def as_string(own: Any) -> Any:
            is_text = isinstance(own, str | bytes)
            if (is_text and not common) or not (is_text or isinstance(own, Mapping | Options)):
                return own
            if (key := own if is_text else id(own)) not in written:
                if is_text:
                    own = split_options(own if isinstance(own, str) else own.decode(errors="replace"))
                chosen = own if isinstance(own, Options) else {**common, **own}
                written[key] = saved_model_options(chosen, self.policy)
            return written[key]

        return list(map(as_string, column))

    def _with_options(
        self,
        signature: str,
        inputs: Mapping[str, Any],
        options: Mapping[str, Any],
        row_errors: bool,
        counts: bool,
    ) -> Reply:
        """Only `generate` has an input for options, and it can stand in for `serving_default`."""
        if signature != "serving_default" or "generate" not in self.signatures:
            unused = [name for name in options if not (self._takes_feeds and name in REQUEST_FEEDS)]
            raise OptionError(
                f"this SavedModel's {signature} does not take {', '.join(unused)}: leave that out, "
                "or choose it when you export"
            )
        if self.policy and self.policy.choices:
            raise OptionError("this export answers with one of its choices: leave the options out")
        rows = {**inputs, "options": [""] * len(inputs["inputs"])}
        reply = self.answer(
            "generate", rows, options=options, only=("outputs",), row_errors=row_errors, counts=counts
        )
        return dataclasses.replace(reply, outputs={"outputs": reply.outputs["outputs"][:, :1].reshape(-1)})

    def _answer(
        self,
        signature: str,
        wanted: Iterable[str],
        reading: str,
        row_errors: bool,
        counts: bool,
        inputs: Mapping[str, Any],
    ) -> Reply:
        """`reading` has the options of a signature that takes them only through its feeds."""
        feeds: dict[str, Any] = {}
        if self._takes_feeds:
            feeds = {name: x for name, x in split_options(reading).items() if name in REQUEST_FEEDS}
            feeds |= {"row_errors": row_errors} | (
                {"truncate": feeds["truncate"] == "1"} if "truncate" in feeds else {}
            )
        outputs, errors = self._outputs_and_errors(signature, inputs, wanted, feeds)
        if any(errors) and not row_errors:
            raise next(RowError(error, row) for row, error in enumerate(errors) if error)
        measured: tuple[Usage, ...] = ()
        if counts and self.policy and "vocabulary" in self._record and "inputs" in inputs:
            unknown = self._record["vocabulary"].get("unknown_id", SpecialTokens().unknown)
            if feeds:  # Only the tokenizer runs, and it should count every row that it can.
                feeds |= {"truncate": True, "row_errors": True, **warm_up_options(self.policy)}
            fetch = functools.partial(self._fetch, feeds=feeds)
            rows = {"options": [reading] * len(inputs["inputs"]), **inputs}
            measured = usage.measure(fetch, self.signatures, self.policy, unknown, rows, outputs)
        if row_errors:
            return Reply(outputs, measured, errors=errors or ("",) * len(next(iter(inputs.values()))))
        return Reply(outputs, measured)

    def _outputs_and_errors(
        self, signature: str, inputs: Mapping[str, Any], wanted: Iterable[str], feeds: Mapping[str, Any]
    ) -> tuple[Arrays, tuple[str, ...]]:
        if not feeds:
            outputs = self._fetch(signature, inputs, wanted, feeds)
            is_reported = self._record and signature in ROW_ERROR_SIGNATURES
            return outputs, _texts(outputs.get(ROW_ERROR, ()) if is_reported else ())
        errors = names.errors_tensor(signature)
        try:
            outputs = self._fetch(signature, inputs, [*wanted, errors], feeds)
        except OptionError:
            # The graph's own failure neither names the row nor quotes it.
            for name in () if feeds["row_errors"] else (names.refusals_tensor(signature), errors):
                if any(
                    found := _texts(
                        self._fetch(signature, inputs, [name], {**feeds, "row_errors": True})[name]
                    )
                ):
                    return {}, found
            raise
        return outputs, _texts(outputs.pop(errors))

    def _fetch(
        self, signature: str, inputs: Mapping[str, Any], outputs: Iterable[str], feeds: Mapping[str, Any]
    ) -> Arrays:
        """Computes only what these outputs need. One that the signature lacks is a tensor's own name."""
        self._check_process()
        definition = self._definitions[signature]
        values = {REQUEST_FEEDS[name]: value for name, value in feeds.items()}
        for name, value in inputs.items():
            is_text = self.signatures[signature].inputs[name].dtype == "string"
            values[definition.inputs[name].name] = (
                _to_bytes(np.array(value, dtype=object)) if is_text else value
            )
        fetches = {
            name: definition.outputs[name].name if name in definition.outputs else name for name in outputs
        }
        try:
            return {name: np.asarray(value) for name, value in self._session.run(fetches, values).items()}
        except tf.errors.InvalidArgumentError as error:
            raise OptionError(_cause(error)) from None


def _texts(column: Iterable[bytes]) -> tuple[str, ...]:
    return tuple(text.decode(errors="replace") for text in column)


def _to_bytes(texts: np.ndarray) -> np.ndarray:
    for index, text in np.ndenumerate(texts):
        if not isinstance(text, str | bytes):
            raise OptionError(f"expected text, not {type(text).__name__}")
        texts[index] = text.encode(errors="replace") if isinstance(text, str) else text
    return texts
