"""A SavedModel as a `Model`. Only this module knows which of its signatures and columns serve a call."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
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
from t5_export.runtime.text.special_tokens import SpecialTokens
from t5_export.tf_files import names
from t5_export.tf_files.batching import Batcher
from t5_export.tf_files.session import Session

_BATCH_ROWS = 512  # The graph sorts a batch's rows by length, so a large one wastes less.
_NEEDED = {Kind.SCORE: "scores", Kind.RANK: "scores", Kind.EMBED: "embeddings"}


class _Plan(NamedTuple):
    """How rows are run. Those with the same plan may share a batch."""

    kind: Kind
    signature: str
    log_probs: bool = False
    echoes: bool = False
    reading: tuple[Any, ...] = ()  # The values of READING_OPTIONS, for a signature with no `options` input.
    apart: object = None  # Keeps tensors apart that cannot be joined.


class SavedModel(LoadedModel):
    backend, gives_tokens = "tensorflow", False
    instruction_set, instruction_set_note = None, ""

    def __init__(self, directory: str, placement: Placement, record: Mapping[str, Any] | None) -> None:
        """`record` is the manifest. Someone else's model has none, and ELMo's has no policy."""
        record = record or {}
        self.session = Session(directory, placement.threads)
        self._is_text_export = "defaults" in (record.get("decoding") or {})
        self.policy = Policy.from_json(record["decoding"]) if self._is_text_export else Policy()
        self._unknown_id = (record.get("vocabulary") or {}).get("unknown_id", SpecialTokens().unknown)
        self.signatures = {
            name: dataclasses.replace(found, kind=kind_of(name, found.outputs))
            if self._is_text_export
            else found
            for name, found in self.session.signatures.items()
        }
        self.kinds = frozenset(self._kinds())
        self._batcher = Batcher(self._run, placement.batch_rows or _BATCH_ROWS)

    def options(self, chosen: Mapping[str, Any], kind: Kind = Kind.GENERATE) -> Options:
        options = super().options(chosen, kind)
        changed: Collection[str] = options.changed(self.policy.defaults)
        if not self._is_text_export:  # Nobody knows its defaults.
            changed = [name for name in chosen if chosen[name] is not None]
        for name in ONNX_ONLY:
            if getattr(options, name):
                raise OptionError(NEEDS_ONNX.format(name=name))
        has_input = kind is Kind.GENERATE and self._is_text_export and "generate" in self.signatures
        fed = READING_OPTIONS if self._is_text_export and self.session.takes_feeds else ()
        if not has_input and (unused := [name for name in changed if name not in fed]):
            raise OptionError(
                f"this SavedModel does not take {', '.join(unused)} here: leave that out, "
                "or choose it when you export"
            )
        return options

    def submit(self, call: Call) -> Future[list[Result]]:
        self.session.check_process()
        if call.kind is Kind.TENSORS:
            return self._batcher.submit(call, [self._tensors_plan(call, row) for row in call.rows])
        distinct = {id(row.options): row.options for row in call.rows}
        plans = {key: self._plan(call, options) for key, options in distinct.items()}
        return self._batcher.submit(call, [plans[id(row.options)] for row in call.rows])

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

    def _plan(self, call: Call, options: Options) -> _Plan:
        name = str(call.kind)
        if call.kind is Kind.TOKENIZE:
            name = "score" if call.rows[0].targets else "serving_default"
        elif call.kind is Kind.GENERATE and not self._needs_generate(call, options):
            name = "serving_default"
        reading = () if name == "generate" else tuple(getattr(options, x) for x in READING_OPTIONS)
        return _Plan(call.kind, name, call.log_probs, call.echoes, reading)

    def _needs_generate(self, call: Call, options: Options) -> bool:
        """`serving_default` is faster, and has the probabilities of an export's choices."""
        if self.policy.choices or not (self._is_text_export and "generate" in self.signatures):
            return False
        fed = READING_OPTIONS if self.session.takes_feeds else ()
        # Up to format 3, only `generate` tells whether an output met its limit.
        tells_enough = call.echoes or self.session.has(names.detail("serving_default", "finished"))
        return (
            call.log_probs
            or not tells_enough
            or any(x not in fed for x in options.changed(self.policy.defaults))
        )

    def _tensors_plan(self, call: Call, row: Row) -> _Plan:
        """Another call's rows must not change a reply, as they would by its padding."""
        signature, shapes = self.signatures[call.signature], [x.shape for x in (row.tensors or {}).values()]
        specs = (*signature.inputs.values(), *signature.outputs.values())
        if any(not x.shape or x.shape[0] for x in specs) or len({x[:1] for x in shapes} - {(), (0,)}) != 1:
            return _Plan(Kind.TENSORS, call.signature, apart=object())
        is_padded = any(None in (spec.shape or ())[1:] for spec in signature.outputs.values())
        return _Plan(Kind.TENSORS, call.signature, apart=(is_padded and id(call), *(x[1:] for x in shapes)))

    def _run(self, plan: _Plan, rows: Sequence[Row], stops_early: bool) -> list[Result | None]:
        if plan.kind is Kind.TENSORS:
            return list(self._run_tensors(plan.signature, [row.tensors or {} for row in rows]))
        name, signature = plan.signature, self.signatures[plan.signature]
        inputs = self._inputs(signature, rows)
        feeds = dict(zip(READING_OPTIONS, plan.reading, strict=False)) if self._is_text_export else {}
        try:
            columns = self._fetch(name, inputs, self._wanted(plan), feeds | {"row_errors": not stops_early})
        except OptionError:
            if not (stops_early and self.session.takes_feeds):
                raise
            # The graph's own failure neither names the row nor quotes it.
            errors = self._fetch(name, inputs, ["refusals"], feeds | {"row_errors": True})["refusals"]
            if not any(errors):
                return self._run(plan, rows, False)
            return [Result(error=as_str(error)) if error else None for error in errors]
        if self._is_text_export and "unknown_tokens" not in columns:
            columns = self._counted(rows) | columns
        if any(column.shape[:1] != (len(rows),) for column in columns.values()):
            raise OptionError(f"{name} does not give one row for each row that it takes")
        lists = (x if key == "embeddings" else x.tolist() for key, x in columns.items())
        fields = (dict(zip(columns, values, strict=True)) for values in zip(*lists, strict=True))
        results = [self._result(plan, row, own) for row, own in zip(rows, fields, strict=True)]
        if plan.kind is Kind.GENERATE and self.policy.choices and plan.log_probs:
            self._score_choices(plan, rows, results)
        return list(results)

    def _run_tensors(self, name: str, requests: list[Arrays]) -> Iterable[Result]:
        if len(requests) == 1:
            return [Result(tensors=self.session.run(name, requests[0]))]
        whole = self.session.run(
            name, {key: np.concatenate([x[key] for x in requests]) for key in requests[0]}
        )
        ends = np.cumsum([len(next(iter(request.values()))) for request in requests])
        if any(value.shape[:1] != (ends[-1],) for value in whole.values()):
            raise OptionError(f"{name} does not give one row for each row that it takes")
        parts = zip(*(np.split(value, ends[:-1]) for value in whole.values()), strict=True)
        return [Result(tensors=dict(zip(whole, part, strict=True))) for part in parts]

    def _inputs(self, signature: Signature, rows: Sequence[Row]) -> dict[str, list[Any]]:
        """Any input that the rows do not fill, such as the key, is empty."""
        inputs: dict[str, list[Any]] = dict.fromkeys(signature.inputs, [""] * len(rows))
        inputs[_text_input(signature) or "inputs"] = [row.text for row in rows]
        if "options" in inputs:
            distinct = {id(row.options): row.options for row in rows}
            written = {key: join_options(x.changed(self.policy.defaults)) for key, x in distinct.items()}
            inputs["options"] = [written[id(row.options)] for row in rows]
        for name in inputs.keys() & {"targets", "choices"}:
            inputs[name] = [b"\t".join(map(_as_bytes, row.targets)) for row in rows]
        return inputs

    def _wanted(self, plan: _Plan) -> list[str]:
        signature = self.signatures[plan.signature]
        counts = ["errors", "input_tokens", "truncated", "unknown_tokens"]
        if plan.kind is Kind.TOKENIZE:  # These do not wait for the model.
            return ["inputs", "targets", "refusals", *counts[1:]]
        unwanted = {KEY, "confidence", "labels", *(() if plan.echoes else ("inputs", "targets"))}
        if plan.signature == "generate" and not plan.log_probs:
            unwanted |= {"output_ids", "token_log_probs"}
        outputs = signature.outputs.keys() - unwanted
        if plan.kind is Kind.GENERATE and not self._is_text_export:
            outputs = {_text_output(signature), *outputs & {"inputs"}}
        return [*outputs, *counts, *(("output_tokens", "finished") if plan.kind is Kind.GENERATE else ())]

    def _fetch(
        self, name: str, inputs: Mapping[str, Any], wanted: Iterable[str], feeds: Mapping[str, Any]
    ) -> dict[str, np.ndarray]:
        """Those of `wanted` that the signature has, as outputs or as details."""
        outputs = self.signatures[name].outputs
        tensors = {x: x if x in outputs else names.detail(name, x) for x in wanted}
        tensors = {x: tensor for x, tensor in tensors.items() if x in outputs or self.session.has(tensor)}
        found = self.session.run(name, inputs, tensors.values(), feeds if self.session.takes_feeds else {})
        return {x: found[tensor] for x, tensor in tensors.items()}

    def _counted(self, rows: Sequence[Row]) -> dict[str, np.ndarray]:
        """Up to format 3 a graph has no details. The tokenizer's part of two signatures stands in."""
        if not self.signatures.keys() >= {"generate", "score"}:
            return {}
        feeds = {"truncate": True, "row_errors": True, **self.policy.example()[1]}
        generate, score = (self._inputs(self.signatures[name], rows) for name in ("generate", "score"))
        try:
            found = self._fetch("generate", generate, ["input_tokens", "truncated"], feeds)
            ids = self._fetch("score", score | {"targets": [""] * len(rows)}, ["input_ids"], feeds)[
                "input_ids"
            ]
        except OptionError:  # Such as for the padding of rows that the call's own signature took.
            return {}
        # Less the end token, which stands in for the unknown one where a tokenizer has none.
        is_text = np.arange(1, ids.shape[1] + 1) < found["input_tokens"][:, None]
        return found | {"unknown_tokens": ((ids == self._unknown_id) & is_text).sum(axis=1)}

    def _result(self, plan: _Plan, row: Row, fields: Mapping[str, Any]) -> Result:
        own = ("errors", "refusals", ROW_ERROR) if self._is_text_export else ()
        if error := next(filter(None, map(fields.get, own)), None):
            return Result(error=as_str(error))
        result = Result(
            echo=as_str(fields["inputs"]) if "inputs" in fields else None,
            vector=fields.get("embeddings"),
            input_tokens=fields.get("input_tokens"),
            output_tokens=fields.get("output_tokens"),
            unknown_tokens=fields.get("unknown_tokens", 0),
            truncated=fields.get("truncated", False),
            finished=fields.get("finished", True),
        )
        if plan.signature == "score":
            result.outputs, result.input_ids = (
                [_scored(fields)],
                _unpadded(fields, "input_ids", "input_tokens"),
            )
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
        scored = self._run(_Plan(Kind.SCORE, "score", reading=plan.reading), chosen, False)
        for result, found in zip(results, scored, strict=True):
            if result.outputs and found and found.outputs:
                best = found.outputs[0]._replace(text=result.text)
                shift = best.score - result.outputs[0].score
                result.choices = [choice._replace(score=choice.score + shift) for choice in result.choices]
                result.outputs, result.output_tokens = [best], len(best.ids)


def _generated(fields: Mapping[str, Any]) -> list[Output]:
    outputs = []
    for slot, (text, score) in enumerate(zip(fields["outputs"], fields["scores"], strict=True)):
        if score != NO_SCORE:
            ids = (
                [token for token in fields["output_ids"][slot] if token != NO_ID]
                if "output_ids" in fields
                else []
            )
            log_probs = fields["token_log_probs"][slot][: len(ids)] if ids else []
            outputs.append(Output(as_str(text), score, ids, log_probs))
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


def _as_bytes(text: str | bytes) -> bytes:
    return text.encode(errors="replace") if isinstance(text, str) else text
