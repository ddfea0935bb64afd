"""One module for each API. The routes of Vertex AI and SageMaker, here, take the bodies of several."""

from ...api.calls import Kind
from ...api.cancellation import cancellable
from ...api.limits import MAX_ROWS, TOO_MANY_ROWS
from .. import wire
from ..context import Job, RequestContext, Route
from ..wire import BadRequest, Fields, TooLarge
from . import huggingface, libretranslate, openai, tf_serving, tgi

SAGEMAKER_PING = "/ping"


def routes() -> list[Route]:
    apis = (tf_serving, tgi, huggingface, openai, libretranslate)
    return [*(route for api in apis for route in api.routes()), Route.post("/invocations", _parse_sagemaker)]


def parse_vertex(fields: Fields, context: RequestContext) -> Job:
    """TensorFlow Serving's JSON, or TGI's, whose instances have parameters of their own."""
    instances, model = fields.get("instances"), context.model
    rows = instances if isinstance(instances, list) else []
    if len(rows) > MAX_ROWS:
        raise TooLarge(TOO_MANY_ROWS)
    has_own = any(isinstance(row, dict) and "parameters" in row for row in rows)
    if not has_own or any("parameters" in signature.inputs for signature in model.signatures.values()):
        return tf_serving.parse(fields, context)
    body = wire.typed(fields, tf_serving.Body)
    if wire.present(body.parameters) or body.signature_name or body.inputs is not None:
        raise BadRequest('instances with "parameters" of their own take no other field beside them')
    inputs = []
    for number, row in enumerate(cancellable(rows)):
        with wire.within(f"instance {number}"):
            inputs.append(tgi.read_input(row if isinstance(row, dict) else {"inputs": row}, model))
    return tgi.whole(
        inputs, model, lambda replies: {"predictions": (x["generated_text"] for x, _ in replies)}
    )


def _parse_sagemaker(fields: Fields, context: RequestContext) -> Job:
    if ("messages" in fields or "prompt" in fields) and isinstance(fields.get("model"), str):
        context.choose(fields["model"])
    # The only header that SageMaker hands on to its caller.
    context.headers["X-Amzn-SageMaker-Custom-Attributes"] = f"model_version={context.version.number}"
    if "messages" in fields:
        return openai.parse_chat(fields, context)
    if "prompt" in fields:
        return openai.parse_completion(fields, context)
    # TensorFlow Serving's columns are called "inputs" too. It has those that name a signature or tensors.
    inputs, takes_text = fields.get("inputs"), bool(context.model.kinds & {Kind.GENERATE, Kind.EMBED})
    is_task = "source_sentence" in inputs if isinstance(inputs, dict) else inputs is not None and takes_text
    return (huggingface.parse if is_task and "signature_name" not in fields else parse_vertex)(
        fields, context
    )
