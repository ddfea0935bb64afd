"""Serves an export over HTTP, with TensorFlow Serving's REST routes and Vertex AI's, and a page at /.

It is for trying a model and for writing its clients. In a Vertex AI container it follows AIP_HTTP_PORT,
AIP_HEALTH_ROUTE and AIP_PREDICT_ROUTE, and without a PATH it serves AIP_STORAGE_URI.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

from t5_export.cli.flags import Flag
from t5_export.errors import InputError

PATH_VARIABLE = "AIP_STORAGE_URI"

FLAGS = (
    Flag("host", str, "127.0.0.1", "The address to listen on. A container needs 0.0.0.0."),
    Flag("port", int, None, "0 takes a free one. Default: AIP_HTTP_PORT, or else 8501."),
    Flag("model_name", str, None, "The NAME in /v1/models/NAME. Default: any name."),
    Flag("threads", int, None, "Threads for the model. Default: one for each core."),
    Flag("max_batch_size", int, 32, "The most rows of separate requests that run together."),
    Flag("max_queue", int, 256, "Requests that may wait or run at once; more get status 429."),
    Flag("max_request_bytes", int, 10 * 2**20, "A larger request gets status 413."),
)
_LIMITS = ("max_batch_size", "max_queue", "max_request_bytes")


def run(path: str, options: Mapping[str, Any]) -> int:
    from t5_export.artifacts import loading, manifest
    from t5_export.runtime.server import application as server
    from t5_export.system import progress

    for name in (*_LIMITS, "threads"):
        if options[name] is not None and options[name] < 1:
            raise InputError(f"--{name} must be at least 1, not {options[name]}.")
    if not options["host"]:
        raise InputError("--host is empty.\nFor every interface, pass --host=0.0.0.0.")
    if options["model_name"] is not None and not re.fullmatch(r"[\w.-]+", options["model_name"]):
        raise InputError("--model_name may hold only letters, digits, '.', '-' and '_'.")
    version = loading.find_version(path)
    number = os.path.basename(version.rstrip("/"))
    settings = server.Settings(
        host=options["host"],
        port=_port(options["port"], server.Settings.port),
        model_name=options["model_name"],
        version=int(number) if number.isdecimal() else 1,
        health_route=_route("AIP_HEALTH_ROUTE", server.Settings.health_route),
        predict_route=_route("AIP_PREDICT_ROUTE", server.Settings.predict_route),
        **{name: options[name] for name in _LIMITS},
    )
    with progress.stage(f"Loading {version}"):
        model = loading.load_quietly(version, options["threads"])
        # The health route should not say ready before this. A stranger's model may refuse our text.
        if (manifest.read(version) or {}).get("family"):
            model.warm_up()
    try:
        server.serve(model, settings)
    except server.CannotListen as error:
        raise InputError(str(error)) from error
    return 0


def _port(given: int | None, default: int) -> int:
    port = os.environ.get("AIP_HTTP_PORT") or str(default) if given is None else str(given)
    if not port.isdecimal() or int(port) > 65535:
        source = "AIP_HTTP_PORT" if given is None else "--port"
        raise InputError(f"{source} must be a number from 0 to 65535, not {port!r}.")
    return int(port)


def _route(variable: str, default: str) -> str:
    route = os.environ.get(variable) or default
    if not re.fullmatch(r"/[^\s{}?#]*", route):
        raise InputError(f"{variable} must be a path such as {default}, not {route!r}.")
    return route
