"""The formats of Hugging Face's tasks, which `huggingface_hub.InferenceClient` speaks.

The client posts every task to the one address that it is given, so at `/` the request's shape must tell the
task. `/pipeline/TASK` names it.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import numpy as np
from aiohttp import web

from ...api.limits import MAX_CHOICES
from ...instance_key import with_key
from ...service import Service
from .. import embedding, generation, parameters
from ..errors import BadRequest, Refusal
from ..exchange import Exchange
from ..json_body import BELONGS_IN_PARAMETERS, Fields, checked_text, quoted
from ..parameters import Decoding
from ..routes import Route, taking_json
from . import tgi

Answer = Callable[[Exchange], Awaitable[web.StreamResponse]]

# translation(), summarization() and text_generation() can send the very same bytes, so a reply has all three.
_TEXT_FIELDS = ("generated_text", "translation_text", "summary_text")
_TRUNCATIONS = {"do_not_truncate": False, "longest_first": True, "only_first": True, False: False, True: True}
# Releases of InferenceClient.
_OLDEST_HUB = "0.33.1"  # Earlier ones ask for a vector and for a translation with the very same bytes.
_HUB_WITH_PARAMETERS = (0, 28, 0)  # From here on, a request for text has parameters, if only empty ones.
_HUB_WITH_LISTS = (1, 1, 5)  # Zero-shot's reply went from one object with two lists to a list of objects.
_EMBEDDING_FIELDS = ("normalize", "truncate", "truncation_direction", "prompt_name")


@dataclasses.dataclass(frozen=True)
class _Inputs:
    texts: list[str]
    is_list: bool

    @classmethod
    def of(cls, fields: Fields) -> "_Inputs":
        is_list = isinstance(fields.peek("inputs"), list)
        return cls(fields.rows("inputs"), is_list)

    def shaped(self, results: Iterator[Any]) -> Any:
        return results if self.is_list else next(results)


def routes() -> list[Route]:
    handler = taking_json(parse_request, lambda exchange, answer: answer(exchange))
    return [
        Route("POST", "/", handler, tgi.describe),
        Route("POST", "/pipeline/{task}", handler, tgi.describe, label="/pipeline/TASK"),
    ]


def parse_request(fields: Fields, exchange: Exchange) -> Answer:
    fields.ignore(["options"])  # For Hugging Face's own hosting: its cache, and waiting for a model to load.
    task = exchange.request.match_info.get("task") or _task_of(fields, exchange)
    if task not in _TASKS:
        raise Refusal(404, f"there is no task {quoted(task)}: choose from {', '.join(_TASKS)}")
    answer = _TASKS[task](fields, exchange)
    fields.refuse_the_rest(BELONGS_IN_PARAMETERS)
    return answer


def _task_of(fields: Fields, exchange: Exchange) -> str:
    given = fields.peek("parameters")
    if isinstance(fields.peek("inputs"), dict):
        return "sentence-similarity"
    if isinstance(given, dict) and "candidate_labels" in given:
        return "zero-shot-classification"
    if isinstance(given, dict) and "function_to_apply" in given:
        return "text-classification"
    # Of InferenceClient's methods, only feature_extraction() sends no parameters, not even empty ones.
    is_bare = given is None and "stream" not in fields
    service, hub = exchange.model.service, _hub_version(exchange)
    only_embeds = embedding.embeds(service) and not generation.writes_text(service)
    if fields.among(_EMBEDDING_FIELDS) or (only_embeds and not given and "stream" not in fields):
        return "feature-extraction"
    if is_bare and () < hub < _HUB_WITH_PARAMETERS:
        raise BadRequest(
            f"this InferenceClient does not say which task it wants: use huggingface_hub {_OLDEST_HUB} or "
            "later, or add /pipeline/TASK to the address"
        )
    return "feature-extraction" if is_bare and hub else "text-generation"


def _hub_version(exchange: Exchange) -> tuple[int, ...]:
    """Empty for any other client."""
    agent = exchange.request.headers.get("User-Agent", "")
    found = re.search(r"\bhf_hub/([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})", agent)
    return tuple(map(int, found.groups())) if found else ()


def _text(fields: Fields, exchange: Exchange) -> Answer:
    inputs, policy = _Inputs.of(fields), exchange.model.service.policy
    given = fields.object("parameters")
    given.absorb(given.object("generate_parameters"))
    given.ignore(["use_cache"])
    cleans_up = given.flag("clean_up_tokenization_spaces")
    if cleans_up is not None and cleans_up != bool(policy and policy.clean_up_spaces):
        raise BadRequest(
            "clean_up_tokenization_spaces is fixed by the export's clean_up_spaces: leave it out"
        )
    found = _reading_in(given)
    for name, option in (("max_length", "max_decode_length"), ("min_length", "min_decode_length")):
        if (length := given.whole_number(name)) is not None:  # transformers counts the start token too.
            found.append((name, option, max(length - 1, 0)))
    chosen = tgi.read_parameters(given, policy, found)
    request = tgi.Request([(text, chosen) for text in inputs.texts], bool(fields.flag("stream")))
    return functools.partial(tgi.stream if request.streams else _texts, request=request)


async def _texts(exchange: Exchange, request: tgi.Request) -> web.StreamResponse:
    def with_all_names(reply: dict[str, Any], completion: generation.Completion) -> dict[str, Any]:
        reply |= dict.fromkeys(_TEXT_FIELDS, reply["generated_text"])
        if found := completion.probabilities:
            reply |= {"label": completion.text, "score": found[completion.text], **_columns(found)}
        return reply

    replies = await tgi.whole(exchange, request)
    return await exchange.json_reply(lambda: itertools.starmap(with_all_names, replies))


def _reading_in(given: Fields) -> list[tuple[str, str, Any]]:
    names = {"src_lang": "source_language", "tgt_lang": "target_language"}
    found = [(name, names[name], given.required(name)) for name in given.among(names)]
    if "truncation" in given:
        how = given.required("truncation")
        if not isinstance(how, str | bool) or how not in _TRUNCATIONS:
            raise BadRequest("truncation must be do_not_truncate, longest_first or only_first", "truncation")
        found.append(("truncation", "truncate", _TRUNCATIONS[how]))
    return found


def _reading(given: Fields, service: Service) -> Decoding:
    """Takes the last of the fields."""
    reading = parameters.read(given, service.policy, parameters.READING, _reading_in(given))
    given.refuse_the_rest()
    return reading


def _zero_shot(fields: Fields, exchange: Exchange) -> Answer:
    inputs, given, service = _Inputs.of(fields), fields.object("parameters"), exchange.model.service
    if "rank" not in service.signatures:
        raise BadRequest("this model has no rank signature, so it cannot choose among labels")
    labels = _labels(given)
    template = given.text("hypothesis_template") or "{}"
    if template.count("{}") != 1 or "\t" in template:
        raise BadRequest("hypothesis_template must have one {} for the label, and no tab")
    parameters.limit_repetition(len(labels), len(template))
    choices = "\t".join(template.replace("{}", label) for label in labels)
    parameters.limit_repetition(len(inputs.texts), len(choices) + sum(map(len, labels)))
    given.refuse_unsupported({"multi_label": (False,)})
    reading = _reading(given, service)
    wants_list = _hub_version(exchange) >= _HUB_WITH_LISTS

    async def answer(exchange: Exchange) -> web.StreamResponse:
        rows = await _ranked(exchange, inputs.texts, labels, choices, reading)
        results = (
            _entries(found) if wants_list else {"sequence": text, **_columns(found)}
            for text, found in zip(inputs.texts, rows, strict=True)
        )
        return await exchange.json_reply(lambda: inputs.shaped(results))

    return answer


def _labels(given: Fields) -> list[str]:
    value = given.required("candidate_labels")
    if isinstance(value, str):
        value = [label.strip() for label in value.split(",", MAX_CHOICES)]
    if not isinstance(value, list) or not 1 <= len(value) <= MAX_CHOICES:
        raise BadRequest(f"candidate_labels must be a list of 1 to {MAX_CHOICES} texts")
    labels = [checked_text(label, "candidate_labels") for label in value]
    if len(set(labels)) < len(labels) or not all(label and "\t" not in label for label in labels):
        raise BadRequest("candidate_labels must all differ, and none may be empty or hold a tab")
    return labels


def _classification(fields: Fields, exchange: Exchange) -> Answer:
    inputs, given, service = _Inputs.of(fields), fields.object("parameters"), exchange.model.service
    if not (service.policy and service.policy.choices):
        raise BadRequest("this export has no choices: export with --choice, or send candidate_labels")
    given.refuse_unsupported({"function_to_apply": ("softmax",)})
    most = given.count("top_k", MAX_CHOICES)
    reading = _reading(given, service)
    choices = service.policy.choices

    async def answer(exchange: Exchange) -> web.StreamResponse:
        rows = await _ranked(exchange, inputs.texts, choices, "\t".join(choices), reading)
        return await exchange.json_reply(lambda: (_entries(found)[:most] for found in rows))

    return answer


async def _ranked(
    exchange: Exchange, texts: list[str], labels: Sequence[str], choices: str, reading: Decoding
) -> Iterator[dict[str, float]]:
    """`choices` is what the model scores for the labels, with tabs between."""
    columns = {"inputs": texts, "choices": [choices.encode()] * len(texts)}
    inputs = with_key(columns, exchange.model.service.signatures["rank"].inputs)
    rows = len(texts) * len(labels)
    reply = await exchange.run("rank", inputs, rows, options=reading.reading, only=("probabilities",))
    return (generation.labelled(labels, row) for row in reply.outputs["probabilities"])


def _columns(probabilities: dict[str, float]) -> dict[str, list[Any]]:
    return {"labels": list(probabilities), "scores": list(probabilities.values())}


def _entries(probabilities: dict[str, float]) -> list[dict[str, Any]]:
    return [{"label": label, "score": score} for label, score in probabilities.items()]


def _features(fields: Fields, exchange: Exchange) -> Answer:
    inputs = _Inputs.of(fields)
    fields.absorb(fields.object("parameters"))
    fields.refuse_unsupported({"prompt_name": (), "truncation_direction": ("Right", "right")})
    normalizes, reading = fields.flag("normalize"), _reading(fields, exchange.model.service)

    async def answer(exchange: Exchange) -> web.StreamResponse:
        vectors = await embedding.embed(exchange, inputs.texts, reading)
        vectors = _normalized(vectors) if normalizes else vectors
        return await exchange.json_reply(lambda: vectors if inputs.is_list else vectors[0])

    return answer


def _similarity(fields: Fields, exchange: Exchange) -> Answer:
    given = fields.object("inputs")
    texts = [checked_text(given.required("source_sentence"), "source_sentence"), *given.rows("sentences")]
    given.refuse_the_rest()
    reading = _reading(fields.object("parameters"), exchange.model.service)

    async def answer(exchange: Exchange) -> web.StreamResponse:
        vectors = _normalized(await embedding.embed(exchange, texts, reading))
        return await exchange.json_reply(lambda: vectors[1:] @ vectors[0])

    return answer


def _normalized(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


_TASKS: dict[str, Callable[[Fields, Exchange], Answer]] = {
    **dict.fromkeys(("text-generation", "text2text-generation", "translation", "summarization"), _text),
    "zero-shot-classification": _zero_shot,
    "text-classification": _classification,
    "feature-extraction": _features,
    "sentence-similarity": _similarity,
}
