"""TensorFlow Serving's REST API, with Vertex AI's `parameters` added to it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from aiohttp import web

from ...api.options import Policy
from ...api.signatures import Signature
from .. import parameters
from ..errors import BadRequest, Refusal
from ..exchange import Exchange
from ..json_body import Fields
from ..routes import Route, taking_json
from . import openai, tf_serving_json

_MODEL_PATHS = ("/v1/models/{name:[^/:]+}", "/v1/models/{name:[^/:]+}/versions/{version:[0-9]{1,20}}")


@dataclasses.dataclass(frozen=True)
class Request(tf_serving_json.Request):
    reading: Mapping[str, Any]  # The options of a signature that has no input for them.


def parse_request(fields: Fields, signatures: Mapping[str, Signature], policy: Policy | None) -> Request:
    given = fields.object("parameters")
    chosen = parameters.read(given, policy, parameters.EVERY_OPTION)
    given.refuse_the_rest()
    # Vertex AI's `predict` cannot name a signature, so options ask for the one that takes them.
    has_choices = bool(policy and policy.choices)
    generates = chosen.given and "generate" in signatures and not has_choices
    name = tf_serving_json.signature_in(fields, signatures, "generate" if generates else None)
    specs = dict(signatures[name].inputs)
    has_column = bool(chosen.given) and "options" in specs and len(specs) > 1
    if has_column:
        del specs["options"]
    elif not (has_choices and name == tf_serving_json.DEFAULT_SIGNATURE):
        for option in chosen.given.keys() - chosen.reading.keys():
            raise BadRequest(f"{name} does not decode: leave out {chosen.client_names[option]}")
    inputs, by_row = tf_serving_json.tensors_in(fields, specs)
    if has_column:
        inputs["options"] = np.full(next(iter(inputs.values())).shape[:1], chosen.given, object)
        parameters.limit_repetition(inputs["options"].size, chosen.text_size)
    return Request(name, inputs, by_row, {} if has_column else chosen.reading)


def read(fields: Fields, exchange: Exchange) -> Request:
    _require_model(exchange)
    return parse_request(fields, exchange.model.service.signatures, exchange.model.service.policy)


async def predict(exchange: Exchange, request: Request) -> web.StreamResponse:
    rows = max((value.size for value in request.inputs.values()), default=0)
    call = {"options": request.reading, "may_have_rules": "options" in request.inputs}
    reply = await exchange.run(request.signature, request.inputs, rows, **call)
    return await exchange.json_reply(lambda: tf_serving_json.format_reply(reply.outputs, request.by_row))


class TfServing:
    def __init__(self) -> None:
        self.state = "AVAILABLE"

    def routes(self) -> list[Route]:
        return [
            route
            for path in _MODEL_PATHS
            for route in (
                Route("GET", path, self._status, label="/v1/models/NAME"),
                Route("GET", f"{path}/metadata", _metadata, label="/v1/models/NAME/metadata"),
                Route("POST", f"{path}:predict", taking_json(read, predict), label="/v1/models/NAME:predict"),
            )
        ]

    async def _status(self, exchange: Exchange) -> web.Response:
        _require_model(exchange)
        status = {
            "version": str(exchange.model.version),
            "state": self.state,
            "status": {"error_code": "OK", "error_message": ""},
        }
        # OpenAI's `models.retrieve` has the same path.
        model = openai.model_object(exchange)
        return web.json_response({"model_version_status": [status], **model})


async def _metadata(exchange: Exchange) -> web.Response:
    _require_model(exchange)
    spec = {
        "name": exchange.settings.shown_name,
        "signature_name": "",
        "version": str(exchange.model.version),
    }
    signatures = tf_serving_json.signature_metadata(exchange.model.service.signatures)
    return web.json_response(
        {"model_spec": spec, "metadata": {"signature_def": {"signature_def": signatures}}}
    )


def _require_model(exchange: Exchange) -> None:
    name, version = exchange.request.match_info.get("name"), exchange.request.match_info.get("version")
    is_other_model = name is not None and exchange.settings.model_name not in (None, name)
    if is_other_model or (version is not None and int(version) != exchange.model.version):
        wanted = f"Specific({name}, {version})" if version else f"Latest({name})"
        raise Refusal(404, f"Servable not found for request: {wanted}")
