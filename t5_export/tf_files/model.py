"""A SavedModel as a `Model`. Only this module knows which of its signatures and columns serve a call."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from t5_export.runtime.api.calls import Activity, Arrays, Call, Kind, Output, Placement, Result, Row
from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.option_strings import join_options
from t5_export.runtime.api.options import NEEDS_ONNX, ONNX_ONLY, READING_OPTIONS, Options, Policy
from t5_export.runtime.api.signatures import (
    KEY,
    NO_ID,
    NO_SCORE,
    ROW_ERROR,
    Signature,
    as_str,
    call_of,
    kind_of,
)
from t5_export.runtime.model import LoadedModel
from t5_export.runtime.text.vocabulary import SpecialTokens
from t5_export.tf_files import names
from t5_export.tf_files.batching import Batcher
from t5_export.tf_files.session import Session

_BATCH_ROWS = 512  # The graph sorts a batch's rows by length, so a large one wastes less.
_NEEDED = {Kind.SCORE: "scores", Kind.RANK: "scores", Kind.EMBED: "embeddings"}
_COUNTS = ("input_tokens", "truncated", "unknown_tokens")
_OF_PADDING = "ids of padding"  # In the one refusal of a graph that depends on a row's neighbours.


class _Plan(NamedTuple):
    """How rows are run. Those with the same plan may share a batch."""

    kind: Kind
    signature: str
    log_probs: bool = False
    echoes: bool = False
    feeds: tuple[tuple[str, Any], ...] = ()  # The options of a signature that has no input for them.
    apart: object = None  # Keeps tensors apart that cannot be joined.


class SavedModel(LoadedModel):
    backend, gives_tokens = "tensorflow", False
    instruction_set, instruction_set_note = None, ""

    def __init__(self, directory: str, placement: Placement, record: Mapping[str, Any] | None) -> None:
        """`record` is the manifest. Someone else's model has none, and ELMo's has no policy."""
        record = record or {}
        self.session = Session(directory, placement.threads)
        self._is_ours = "defaults" in (record.get("decoding") or {})  # And a text export.
        self.policy = Policy.from_json(record["decoding"]) if self._is_ours else Policy()
        self._unknown_id = (record.get("vocabulary") or {}).get("unknown_id", SpecialTokens().unknown)
        self.signatures = {
            name: dataclasses.replace(found, kind=kind_of(name, found.outputs)) if self._is_ours else found
            for name, found in self.session.signatures.items()
        }
        self.kinds = frozenset(self._kinds())
        self._has_generate = self._is_ours and "generate" in self.signatures
        takes_feeds = self._is_ours and self.session.takes_feeds
        self._fed_options = [name for name in READING_OPTIONS if takes_feeds and name not in ONNX_ONLY]
        self._batcher = Batcher(placement.batch_rows or _BATCH_ROWS)

    def options(self, chosen: Mapping[str, Any], kind: Kind = Kind.GENERATE) -> Options:
        options = super().options(chosen, kind)
        for name in ONNX_ONLY:
            if getattr(options, name):
                raise OptionError(NEEDS_ONNX.format(name=name))
        # Nobody knows the defaults of someone else's model.
        unused = self._unfed(options) if self._is_ours else [x for x in chosen if chosen[x] is not None]
        if unused and not (kind is Kind.GENERATE and self._has_generate):
            raise OptionError(
                f"this SavedModel does not take {', '.join(unused)} here: leave that out, "
                "or choose it when you export"
            )
        return options

    def submit(self, call: Call) -> Future[list[Result]]:
        self.session.check_process()
        if call.kind is Kind.TENSORS:
            return self._batcher.submit(call, [self._tensors_plan(call, row) for row in call.rows], self._run)
        if any(row.is_bare for row in call.rows):
            raise OptionError(
                "a SavedModel puts tokens around every input that this chat template leaves out: "
                "export with --target=onnx for chat"
            )
        distinct = {id(row.options): row.options for row in call.rows}
        plans = {key: self._plan(call, options) for key, options in distinct.items()}
        return self._batcher.submit(call, [plans[id(row.options)] for row in call.rows], self._run)

    def prepare(self, name: str) -> None:
        """Has TensorFlow optimize a signature for `run`, beside whatever batch is running."""
        call = call_of(self, name, dict.fromkeys(self.signatures[name].inputs, ()))
        self._run(self._plan(call, self.policy.defaults), [], True)

    def activity(self) -> Activity:
        return self._batcher.activity()

    def close(self) -> None:
        self._batcher.close(self.session.close)

    def _kinds(self) -> Iterable[Kind]:
        yield Kind.TENSORS
        default = self.signatures.get("serving_default")
        if default and _text_input(default) and _text_output(default):
            yield from (Kind.GENERATE, Kind.TOKENIZE)
        for kind, output in _NEEDED.items():
            if kind in self.signatures and output in self.signatures[kind].outputs:
                yield kind

    def _unfed(self, options: Options) -> list[str]:
        """Those that only the `options` input of `generate` can carry."""
        return [name for name in options.changed(self.policy.defaults) if name not in self._fed_options]

    def _plan(self, call: Call, options: Options) -> _Plan:
        if call.kind is Kind.GENERATE and self._needs_generate(call, options):
            return _Plan(call.kind, "generate", call.log_probs)
        name = str(call.kind) if call.kind in _NEEDED else "serving_default"
        if call.kind is Kind.TOKENIZE and call.rows[0].targets:
            name = "score"
        feeds = tuple((option, getattr(options, option)) for option in self._fed_options)
        return _Plan(call.kind, name, call.log_probs, call.echoes, feeds)

    def _needs_generate(self, call: Call, options: Options) -> bool:
        """`serving_default` is faster, and has the probabilities of an export's choices."""
        if self.policy.choices or not self._has_generate:
            return False
        # Up to format 3, only `generate` tells whether an output met its limit.
        tells_enough = call.echoes or self.session.has(names.detail("serving_default", "finished"))
        return call.log_probs or not tells_enough or bool(self._unfed(options))

    def _tensors_plan(self, call: Call, row: Row) -> _Plan:
        """Another call's rows must not change a reply, as they would by its padding."""
        signature, tensors = self.signatures[call.signature], row.tensors or {}
        specs = (*signature.inputs.values(), *signature.outputs.values())
        counts = {sum(tensor.shape[:1]) for tensor in tensors.values()}
        if any(not spec.shape or spec.shape[0] for spec in specs) or len(counts) != 1 or 0 in counts:
            return _Plan(Kind.TENSORS, call.signature, apart=object())
        is_padded = any(None in (spec.shape or ())[1:] for spec in signature.outputs.values())
        forms = frozenset((name, tensor.dtype, tensor.shape[1:]) for name, tensor in tensors.items())
        return _Plan(Kind.TENSORS, call.signature, apart=(is_padded and id(call), forms))

    def _run(self, plan: _Plan, rows: Sequence[Row], stops_early: bool) -> Sequence[Result | None]:
        if plan.kind is Kind.TENSORS:
            return self._run_tensors(plan.signature, [row.tensors or {} for row in rows])
        try:
            columns = self._fetch(plan, rows, self._wanted(plan), row_errors=not stops_early)
        except OptionError:
            if not (stops_early and self.session.takes_feeds):
                raise
            # The graph's own failure neither names the row nor quotes it.
            errors = _errors(self._fetch(plan, rows, ["refusals"], row_errors=True))
            if not any(errors):
                return self._run(plan, rows, False)
            return [Result(error=error) if error else None for error in errors]
        if self._has_generate and "unknown_tokens" not in columns:
            columns = self._with_counts(plan, rows, columns)
        _require_rows(plan.signature, columns, len(rows))
        lists = {name: x if name == "embeddings" else x.tolist() for name, x in columns.items()}
        results = [
            Result(error=error) if error else self._result(plan, row, {x: lists[x][place] for x in lists})
            for place, (row, error) in enumerate(zip(rows, _errors(columns) or [""] * len(rows), strict=True))
        ]
        if plan.kind is Kind.GENERATE and self.policy.choices and plan.log_probs:
            self._score_choices(plan, rows, results)
        return results

    def _run_tensors(self, name: str, requests: list[Arrays]) -> list[Result]:
        if len(requests) == 1:
            return [Result(tensors=self.session.run(name, requests[0]))]
        joined = {key: np.concatenate([request[key] for request in requests]) for key in requests[0]}
        whole = self.session.run(name, joined)
        ends = np.cumsum([len(next(iter(request.values()))) for request in requests])
        _require_rows(name, whole, ends[-1])
        parts = zip(*(np.split(value, ends[:-1]) for value in whole.values()), strict=True)
        return [Result(tensors=dict(zip(whole, part, strict=True))) for part in parts]

    def _wanted(self, plan: _Plan) -> list[str]:
        signature = self.signatures[plan.signature]
        if plan.kind is Kind.TOKENIZE:  # These do not wait for the model.
            return ["inputs", *(("targets", "refusals", *_COUNTS) if self._is_ours else ())]
        if not self._is_ours:  # Its other outputs may mean anything, whatever their names.
            errors = ["errors"] * self.session.takes_feeds
            return [_NEEDED.get(plan.kind) or _text_output(signature), *["inputs"] * plan.echoes, *errors]
        unwanted = {KEY, "confidence", "labels", *(() if plan.echoes else ("inputs", "targets"))}
        if plan.signature == "generate" and not plan.log_probs:
            unwanted |= {"output_ids", "token_log_probs"}
        ending = ("output_tokens", "finished") if plan.kind is Kind.GENERATE else ()
        return [*signature.outputs.keys() - unwanted, "errors", *_COUNTS, *ending]

    def _fetch(self, plan: _Plan, rows: Sequence[Row], wanted: Iterable[str], **feeds: Any) -> Arrays:
        """Those of `wanted` that the signature has, as outputs or as details."""
        name, outputs = plan.signature, self.signatures[plan.signature].outputs
        tensors = {x: x if x in outputs else names.detail(name, x) for x in wanted}
        tensors = {x: tensor for x, tensor in tensors.items() if x in outputs or self.session.has(tensor)}
        feeds = dict(plan.feeds) | feeds if self.session.takes_feeds else {}
        found = self.session.run(name, self._inputs(self.signatures[name], rows), tensors.values(), feeds)
        return {x: found[tensor] for x, tensor in tensors.items()}

    def _inputs(self, signature: Signature, rows: Sequence[Row]) -> dict[str, list[Any]]:
        """Any input that the rows do not fill, such as the key, is empty."""
        inputs: dict[str, list[Any]] = dict.fromkeys(signature.inputs, [""] * len(rows))
        inputs[_text_input(signature) or "inputs"] = [row.text for row in rows]
        if "options" in inputs:
            distinct = {id(row.options): row.options for row in rows}
            written = {key: join_options(x.changed(self.policy.defaults)) for key, x in distinct.items()}
            inputs["options"] = [written[id(row.options)] for row in rows]
        if "targets" in inputs:
            inputs["targets"] = [row.targets[0] if row.targets else "" for row in rows]
        if "choices" in inputs:
            inputs["choices"] = [_joined([*map(as_str, row.targets)]) for row in rows]
        return inputs

    def _with_counts(self, plan: _Plan, rows: Sequence[Row], columns: Arrays) -> Arrays:
        """Up to format 3 a graph has no details. The tokenizer's part of two signatures stands in."""
        feeds = {"truncate": True, "row_errors": True, **self.policy.example()[1]}
        bare = [row._replace(targets=()) for row in rows]
        try:
            if plan.signature != "generate":
                columns = {
                    **self._fetch(plan._replace(signature="generate"), bare, _COUNTS, **feeds),
                    **columns,
                }
            ids = self._fetch(plan._replace(signature="score"), bare, ["input_ids"], **feeds)["input_ids"]
        except OptionError:  # Such as for the padding of rows that the call's own signature took.
            return columns
        # Less the end token, which stands in for the unknown one where a tokenizer has none.
        is_text = np.arange(1, ids.shape[1] + 1) < columns["input_tokens"][:, None]
        return {**columns, "unknown_tokens": ((ids == self._unknown_id) & is_text).sum(axis=1)}

    def _result(self, plan: _Plan, row: Row, fields: Mapping[str, Any]) -> Result:
        told = {name: fields[name] for name in (*_COUNTS, "output_tokens", "finished") if name in fields}
        echo = as_str(fields["inputs"]) if "inputs" in fields else None
        result = Result(echo=echo, vector=fields.get("embeddings"), **told)
        if plan.signature == "score":
            result.outputs = [_scored(fields)]
            result.input_ids = _unpadded(fields, "input_ids", "input_tokens")
            result.output_tokens = len(result.outputs[0].ids) or None
        elif plan.signature == "generate":
            result.outputs = _generated(fields)
            if "finished" not in fields:  # Format 1.
                result.finished = fields["output_tokens"] < row.options.max_decode_length
        elif plan.kind is Kind.RANK or (plan.kind is Kind.GENERATE and self.policy.choices):
            scores = fields.get("scores") or [math.log(max(x, 1e-45)) for x in fields["probabilities"]]
            labels = map(as_str, row.targets or self.policy.choices)
            result.choices = [Output(label, score) for label, score in zip(labels, scores, strict=False)]
            result.outputs = [max(result.choices, key=lambda choice: choice.score)]
        elif plan.kind is Kind.GENERATE:
            text = np.ravel(np.array(fields[_text_output(self.signatures[plan.signature])], object))[0]
            result.outputs = [Output(as_str(text))]
        return result

    def _score_choices(self, plan: _Plan, rows: Sequence[Row], results: Sequence[Result]) -> None:
        """`serving_default` gives the choices' probabilities among themselves, and not their scores."""
        chosen = [row._replace(targets=[result.text]) for row, result in zip(rows, results, strict=True)]
        scored = self._run(_Plan(Kind.SCORE, "score", feeds=plan.feeds), chosen, False)
        for result, found in zip(results, scored, strict=True):
            if result.outputs and found and found.outputs:
                best = found.outputs[0]._replace(text=result.text)
                shift = best.score - result.outputs[0].score
                result.choices = [choice._replace(score=choice.score + shift) for choice in result.choices]
                result.outputs, result.output_tokens = [best], len(best.ids)


def _errors(columns: Arrays) -> list[str]:
    """Each row's, if the graph tells them. What a row's neighbours caused fails the batch, to be halved."""
    name = next((name for name in ("errors", "refusals", ROW_ERROR) if name in columns), None)
    errors = list(map(as_str, columns[name])) if name else []
    for error in errors:
        if _OF_PADDING in error:
            raise OptionError(error)
    return errors


def _require_rows(signature: str, columns: Arrays, count: int) -> None:
    if any(column.shape[:1] != (count,) for column in columns.values()):
        raise OptionError(f"{signature} does not give one row for each row that it takes")


def _joined(choices: Sequence[str]) -> str:
    if any("\t" in choice for choice in choices):
        raise OptionError("a SavedModel cannot take a choice with a tab in it: reword it")
    return "\t".join(choices)


def _generated(fields: Mapping[str, Any]) -> list[Output]:
    empty: list[list[Any]] = [[]] * len(fields["outputs"])
    by_token = (fields.get(name, empty) for name in ("output_ids", "token_log_probs"))
    outputs = []
    for text, score, padded, log_probs in zip(fields["outputs"], fields["scores"], *by_token, strict=True):
        if score != NO_SCORE:
            ids = [token for token in padded if token != NO_ID]
            outputs.append(Output(as_str(text), score, ids, log_probs[: len(ids)]))
    return outputs


def _scored(fields: Mapping[str, Any]) -> Output:
    ids = _unpadded(fields, "target_ids", "target_tokens")
    log_probs, top_ids = (fields.get(name, [])[: len(ids)] for name in ("token_log_probs", "top_ids"))
    return Output(as_str(fields.get("targets", "")), fields.get("scores", 0.0), ids, log_probs, top_ids)


def _unpadded(fields: Mapping[str, Any], name: str, count: str) -> list[int]:
    """Format 1 has no counts, and there the end token is never the zero that pads."""
    ids = fields.get(name, [])
    return ids[: fields.get(count) or len(np.trim_zeros(np.array(ids), "b"))]


def _text_input(signature: Signature) -> str:
    """The name of the only input besides the key, if that is a column of text."""
    found = [name for name in signature.inputs if name != KEY]
    return found[0] if len(found) == 1 and signature.inputs[found[0]].dtype == "string" else ""


def _text_output(signature: Signature) -> str:
    found = [
        name for name, x in signature.outputs.items() if x.dtype == "string" and name not in (KEY, ROW_ERROR)
    ]
    if "outputs" in found:
        return "outputs"
    return found[0] if len(found) == 1 and found[0] not in signature.inputs else ""
