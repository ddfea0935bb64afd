"""The formats of Hugging Face's tasks, which `huggingface_hub.InferenceClient` speaks.

The client posts every task to the one address that it is given, so at `/` the request's shape must tell the
task. `/pipeline/TASK` names it.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from msgspec import Meta, Struct

from ...api.calls import Call, Kind, Result, Row
from ...api.limits import MAX_CHOICES
from ...api.model import Model
from .. import parameters, wire
from ..context import Job, RequestContext, Route
from ..wire import BELONGS_IN_PARAMETERS, BadRequest, Fields, HttpError, Texts
from . import tgi

# translation(), summarization() and text_generation() can send the very same bytes, so a reply has all three.
_TEXT_FIELDS = ("generated_text", "translation_text", "summary_text")
_EMBEDDING_FIELDS = {"normalize", "truncate", "truncation_direction", "prompt_name"}
# Releases of InferenceClient.
_OLDEST_HUB = "0.33.1"  # Earlier ones ask for a vector and for a translation with the very same bytes.
_HUB_WITH_PARAMETERS = (0, 28, 0)  # From here on, a request for text has parameters, if only empty ones.
_HUB_WITH_LISTS = (1, 1, 5)  # Zero-shot's reply went from one object with two lists to a list of objects.

_Own = TypeVar("_Own", bound="_Parameters")


class _Body(Struct):
    inputs: Texts
    parameters: Fields = {}


class _TextBody(_Body):
    stream: bool = False


class _Sentences(Struct):
    source_sentence: str
    sentences: Texts


class _SimilarityBody(Struct):
    inputs: Fields
    parameters: Fields = {}


class _Parameters(Struct, kw_only=True):
    """Every task takes these, besides our own options for reading an input."""

    src_lang: str | None = None
    tgt_lang: str | None = None
    truncation: Annotated[
        Literal["do_not_truncate", "longest_first", "only_first"] | bool | None,
        Meta(description="do_not_truncate, longest_first or only_first"),
    ] = None

    def options(self) -> list[parameters.Derived]:
        cuts = self.truncation and self.truncation != "do_not_truncate"
        return [
            ("src_lang", "source_language", self.src_lang),
            ("tgt_lang", "target_language", self.tgt_lang),
            ("truncation", "truncate", cuts),
        ]


class _TextParameters(_Parameters):
    max_length: int | None = None
    min_length: int | None = None
    clean_up_tokenization_spaces: bool | None = None
    use_cache: Any = None


class _ZeroShotParameters(_Parameters):
    candidate_labels: Texts
    hypothesis_template: str = ""


class _ClassificationParameters(_Parameters):
    top_k: Annotated[int, Meta(ge=1)] | None = None


class _FeatureParameters(_Parameters):
    normalize: bool = False


def routes() -> list[Route]:
    return [
        Route.post("/", parse, describe=tgi.describe),
        Route.post("/pipeline/{task}", parse, describe=tgi.describe, label="/pipeline/TASK"),
    ]


def parse(fields: Fields, context: RequestContext) -> Job:
    task = context.request.match_info.get("task") or _task_of(fields, context)
    if task not in _TASKS:
        raise HttpError(404, f"there is no task {wire.quoted(task)}: choose from {', '.join(_TASKS)}")
    # `options` is for Hugging Face's own hosting: its cache, and waiting for a model to load.
    return _TASKS[task](wire.without(fields, ["options"]), context)


def _task_of(fields: Fields, context: RequestContext) -> str:
    given, kinds, hub = fields.get("parameters"), context.model.kinds, _hub_version(context)
    if isinstance(fields.get("inputs"), dict):
        return "sentence-similarity"
    if isinstance(given, dict) and "candidate_labels" in given:
        return "zero-shot-classification"
    if isinstance(given, dict) and "function_to_apply" in given:
        return "text-classification"
    if "stream" in fields:
        return "text-generation"
    if fields.keys() & _EMBEDDING_FIELDS or (
        not given and Kind.EMBED in kinds and Kind.GENERATE not in kinds
    ):
        return "feature-extraction"
    if given is None and () < hub < _HUB_WITH_PARAMETERS:
        raise BadRequest(
            f"this InferenceClient does not say which task it wants: use huggingface_hub {_OLDEST_HUB} or "
            "later, or add /pipeline/TASK to the address"
        )
    # Of InferenceClient's methods, only feature_extraction() sends no parameters, not even empty ones.
    return "feature-extraction" if given is None and hub else "text-generation"


def _hub_version(context: RequestContext) -> tuple[int, ...]:
    """Empty for any other client."""
    agent = context.request.headers.get("User-Agent", "")
    found = re.search(r"\bhf_hub/([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})", agent)
    return tuple(map(int, found.groups())) if found else ()


def _text(fields: Fields, context: RequestContext) -> Job:
    body, model = wire.typed(fields, _TextBody, BELONGS_IN_PARAMETERS), context.model
    inner = body.parameters.pop("generate_parameters", None) or {}
    if not isinstance(inner, dict):
        raise BadRequest("generate_parameters must be an object", "generate_parameters")
    given = wire.joined(body.parameters, inner)
    others = wire.without(given, _TextParameters.__struct_fields__)
    own = wire.typed(wire.without(given, others), _TextParameters)
    if own.clean_up_tokenization_spaces not in (None, model.policy.clean_up_spaces):
        raise BadRequest(
            "clean_up_tokenization_spaces is fixed by the export's clean_up_spaces: leave it out"
        )
    lengths = (
        ("max_length", "max_decode_length", own.max_length),
        ("min_length", "min_decode_length", own.min_length),
    )
    # transformers counts the start token too.
    derived = [(name, option, max(length - 1, 0)) for name, option, length in lengths if length is not None]
    read = tgi.read_parameters(others, model, [*own.options(), *derived])
    inputs = [tgi.Input(text, *read) for text in wire.rows(body.inputs, "inputs")]
    return tgi.streamed(inputs, context) if body.stream else tgi.whole(inputs, model, _with_every_name)


def _with_every_name(replies: tgi.Replies) -> Iterator[dict[str, Any]]:
    for reply, result in replies:
        reply |= dict.fromkeys(_TEXT_FIELDS, reply["generated_text"])
        if ranking := result.ranking:
            reply |= {"label": result.text, "score": ranking[result.text], **_columns(ranking)}
        yield reply


def _read(given: Fields, own_kind: type[_Own], model: Model, kind: Kind) -> tuple[_Own, parameters.Chosen]:
    own = wire.typed(wire.without(given, parameters.READING), own_kind)
    return own, parameters.read(given, model, kind, parameters.READING, own.options())


def _job(
    kind: Kind,
    texts: Sequence[str],
    chosen: parameters.Chosen,
    reply: Callable[[list[Result]], Any],
    choices: Sequence[str] = (),
) -> Job:
    return Job(Call(kind, [Row(text, chosen.options, choices) for text in texts]), reply, chosen.client_names)


def _zero_shot(fields: Fields, context: RequestContext) -> Job:
    body = wire.typed(fields, _Body, BELONGS_IN_PARAMETERS)
    given = wire.supported(body.parameters, {"multi_label": (False,)})
    own, chosen = _read(given, _ZeroShotParameters, context.model, Kind.RANK)
    texts, labels, template = wire.rows(body.inputs, "inputs"), _labels(own), own.hypothesis_template or "{}"
    if template.count("{}") != 1 or "\t" in template:
        raise BadRequest("hypothesis_template must have one {} for the label, and no tab")
    parameters.limit_repetition(len(labels), len(template))
    choices = {template.replace("{}", label): label for label in labels}
    parameters.limit_repetition(len(texts), sum(map(len, (*choices, *labels))) + len(labels))
    wants_list = _hub_version(context) >= _HUB_WITH_LISTS

    def shaped(text: str, result: Result) -> Any:
        ranking = {choices[choice]: probability for choice, probability in result.ranking.items()}
        return _entries(ranking) if wants_list else {"sequence": text, **_columns(ranking)}

    def reply(results: list[Result]) -> Any:
        return map(shaped, texts, results) if isinstance(body.inputs, list) else shaped(texts[0], results[0])

    return _job(Kind.RANK, texts, chosen, reply, list(choices))


def _labels(own: _ZeroShotParameters) -> list[str]:
    labels = own.candidate_labels
    if isinstance(labels, str):
        labels = [label.strip() for label in labels.split(",", MAX_CHOICES)]
    if not 1 <= len(labels) <= MAX_CHOICES:
        raise BadRequest(f"candidate_labels must be a list of 1 to {MAX_CHOICES} texts")
    if len(set(labels)) < len(labels) or not all(label and "\t" not in label for label in labels):
        raise BadRequest("candidate_labels must all differ, and none may be empty or hold a tab")
    return labels


def _classification(fields: Fields, context: RequestContext) -> Job:
    body = wire.typed(fields, _Body, BELONGS_IN_PARAMETERS)
    if not context.model.policy.choices:
        raise BadRequest("this export has no choices: export with --choice, or send candidate_labels")
    given = wire.supported(body.parameters, {"function_to_apply": ("softmax",)})
    own, chosen = _read(given, _ClassificationParameters, context.model, Kind.GENERATE)
    texts = wire.rows(body.inputs, "inputs")
    return _job(
        Kind.GENERATE, texts, chosen, lambda results: (_entries(x.ranking)[: own.top_k] for x in results)
    )


def _columns(ranking: dict[str, float]) -> dict[str, list[Any]]:
    return {"labels": list(ranking), "scores": list(ranking.values())}


def _entries(ranking: dict[str, float]) -> list[dict[str, Any]]:
    return [{"label": label, "score": score} for label, score in ranking.items()]


def _features(fields: Fields, context: RequestContext) -> Job:
    """Its parameters may stand beside the inputs."""
    beside = wire.without(fields, _Body.__struct_fields__)
    body = wire.typed(wire.without(fields, beside), _Body)
    unsupported = {"prompt_name": (), "truncation_direction": ("Right", "right")}
    given = wire.supported(wire.joined(beside, body.parameters), unsupported)
    own, chosen = _read(given, _FeatureParameters, context.model, Kind.EMBED)

    def reply(results: list[Result]) -> Any:
        vectors = _vectors(results, own.normalize)
        return vectors if isinstance(body.inputs, list) else vectors[0]

    return _job(Kind.EMBED, wire.rows(body.inputs, "inputs"), chosen, reply)


def _similarity(fields: Fields, context: RequestContext) -> Job:
    body = wire.typed(fields, _SimilarityBody, BELONGS_IN_PARAMETERS)
    given = wire.typed(body.inputs, _Sentences)
    _, chosen = _read(body.parameters, _Parameters, context.model, Kind.EMBED)

    def reply(results: list[Result]) -> np.ndarray:
        vectors = _vectors(results, normalizes=True)
        return vectors[1:] @ vectors[0]

    return _job(Kind.EMBED, [given.source_sentence, *wire.rows(given.sentences, "sentences")], chosen, reply)


def _vectors(results: list[Result], normalizes: bool) -> np.ndarray:
    vectors = np.array([result.vector for result in results], np.float32)
    return (
        vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12) if normalizes else vectors
    )


_TASKS: dict[str, Callable[[Fields, RequestContext], Job]] = {
    **dict.fromkeys(("text-generation", "text2text-generation", "translation", "summarization"), _text),
    "zero-shot-classification": _zero_shot,
    "text-classification": _classification,
    "feature-extraction": _features,
    "sentence-similarity": _similarity,
}
