"""Vertex AI's prediction route: TensorFlow Serving's JSON, or TGI's, whose instances have own parameters."""

from typing import Any

from aiohttp import web

from ...api.cancellation import cancellable
from ...api.limits import MAX_ROWS, TOO_MANY_ROWS
from ...api.options import Policy
from ..errors import BadRequest, TooLarge
from ..exchange import Exchange
from ..json_body import BELONGS_IN_PARAMETERS, Fields, checked_text
from ..routes import Route, taking_json
from . import tf_serving, tgi


def routes(path: str) -> list[Route]:
    return [Route("POST", path, taking_json(read, predict))]


def read(fields: Fields, exchange: Exchange) -> tf_serving.Request | tgi.Request:
    instances, service = fields.peek("instances"), exchange.model.service
    rows = instances if isinstance(instances, list) else ()
    if any(isinstance(row, dict) and "parameters" in row for row in rows) and not any(
        "parameters" in signature.inputs for signature in service.signatures.values()
    ):
        return parse_instances(fields, service.policy)
    return tf_serving.read(fields, exchange)


def parse_instances(fields: Fields, policy: Policy | None) -> tgi.Request:
    instances = fields.required("instances")
    if len(instances) > MAX_ROWS:
        raise TooLarge(TOO_MANY_ROWS)
    if fields.object("parameters"):
        raise BadRequest('give "parameters" either for the request or for its instances, not for both')
    fields.refuse_the_rest()
    return tgi.Request([_instance(number, row, policy) for number, row in enumerate(cancellable(instances))])


def _instance(number: int, row: Any, policy: Policy | None) -> tuple[str, tgi.Parameters]:
    try:
        own = Fields(row if isinstance(row, dict) else {"inputs": row})
        text = checked_text(own.required("inputs"), "inputs")
        chosen = tgi.read_parameters(own.object("parameters"), policy)
        own.refuse_the_rest(BELONGS_IN_PARAMETERS)
    except BadRequest as error:
        raise BadRequest(f"instance {number}: {error}") from None
    return text, chosen


async def predict(exchange: Exchange, request: tf_serving.Request | tgi.Request) -> web.StreamResponse:
    if isinstance(request, tf_serving.Request):
        return await tf_serving.predict(exchange, request)
    replies = await tgi.whole(exchange, request)
    return await exchange.json_reply(
        lambda: {"predictions": [reply["generated_text"] for reply, _ in replies]}
    )
