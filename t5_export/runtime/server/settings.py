"""What `t5-export serve` and `python -m t5_runtime.serve` need before a server exists: flags and the log."""

import contextlib
import dataclasses
import json
import math
import os
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..api.calls import Placement

SUMMARY = """\
Serves an export over HTTP to the clients of TensorFlow Serving, Vertex AI, SageMaker, Hugging Face,
OpenAI and LibreTranslate, with metrics at /metrics and a page at /. Given several exports, or a
folder of them, it serves each under its folder's name.

In a Vertex AI container it follows AIP_HTTP_PORT, AIP_HEALTH_ROUTE and AIP_PREDICT_ROUTE, and without
a PATH it serves AIP_STORAGE_URI."""
PATH_VARIABLE = "AIP_STORAGE_URI"
# Each is a variable that names the port, and the port without it.
USUAL_PORT, SAGEMAKER_PORT = ("AIP_HTTP_PORT", 8501), ("SAGEMAKER_BIND_TO_PORT", 8080)
MAX_BODY_BYTES = 10 * 2**20  # Just above the most that Vertex AI forwards.
NAME, NAME_RULE = re.compile(r"[\w.-]+"), "only letters, digits, '.', '-' and '_'"
_MAX_KEY_FILE_BYTES = 2**16


class CannotServe(Exception):
    """A flag, an address or a version is unusable. The message names the cause and the fix."""


def say(message: str) -> None:
    # One write, so that threads cannot mix their lines. A full disk must not fail the requests.
    with contextlib.suppress(OSError):
        sys.stderr.write(f"{message}\n")
        sys.stderr.flush()


@dataclasses.dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = USUAL_PORT[1]
    model_name: str | None = None  # None answers to any name.
    threads: int | None = None
    device: str = "cpu"
    dtype: str = "auto"
    cache_tokens: int | None = None
    backend: str = "auto"
    max_batch_size: int | None = None
    max_queue: int = 256  # Requests that have been let in and not yet answered.
    max_request_bytes: int = MAX_BODY_BYTES
    request_timeout: float | None = None
    reload: bool = False
    log_requests: bool = False
    api_keys: tuple[bytes, ...] = dataclasses.field(default=(), repr=False)
    health_route: str = "/health"
    predict_route: str = "/predict"

    @property
    def shown_name(self) -> str:
        return self.model_name or "t5"

    @property
    def placement(self) -> Placement:
        return Placement(
            self.threads, self.device, self.dtype, self.backend, None, self.max_batch_size, self.cache_tokens
        )


class Flag(NamedTuple):
    name: str
    kind: type
    default: Any
    help: str


FLAGS = (
    Flag("host", str, Settings.host, "The address to listen on. A container needs 0.0.0.0."),
    Flag("port", int, None, f"The port, or 0 for a free one. Default: AIP_HTTP_PORT, or {Settings.port}."),
    Flag("model_name", str, None, "The NAME in /v1/models/NAME, and OpenAI's model. Default: any name."),
    Flag("threads", int, None, "Threads for all models. Default: one for each core."),
    Flag(
        "device", str, Settings.device, "Where an ONNX export runs: cpu, cuda, or cuda:N for one of several."
    ),
    Flag(
        "dtype",
        str,
        Settings.dtype,
        "On a GPU, float32 or bfloat16. auto is bfloat16 for a quantized export.",
    ),
    Flag("cache_tokens", int, None, "The most tokens that the caches hold. Default: as suits the back end."),
    Flag("backend", str, Settings.backend, "What runs an ONNX export: auto, compiled, cuda or onnxruntime."),
    Flag("max_batch_size", int, None, "The most rows that run together. Default: as suits the back end."),
    Flag("max_queue", int, Settings.max_queue, "Requests that may wait or run at once; more get status 429."),
    Flag("max_request_bytes", int, MAX_BODY_BYTES, "A larger request gets status 413."),
    Flag(
        "request_timeout",
        float,
        None,
        "Seconds until a request is stopped, with status 504. Default: no limit.",
    ),
    Flag("reload", bool, False, "Follow new versions and models, without dropping a request."),
    Flag("api_key_file", str, None, "A file of keys, one a line. Every route but health then needs one."),
    Flag("log_requests", bool, False, "Write one JSON line for each request to stderr, without its text."),
)
_COUNTS = ("threads", "max_batch_size", "max_queue", "max_request_bytes")


def from_flags(flags: Mapping[str, Any], in_sagemaker: bool = False) -> Settings:
    for name in _COUNTS:
        if flags[name] is not None and flags[name] < 1:
            raise CannotServe(f"--{name} must be at least 1, not {flags[name]}.")
    if flags["threads"] and flags["device"].startswith("cuda"):
        raise CannotServe(f"--threads has no effect with --device={flags['device']}.\nLeave it out.")
    if not flags["host"]:
        raise CannotServe("--host is empty.\nFor every interface, pass --host=0.0.0.0.")
    if flags["model_name"] is not None and not NAME.fullmatch(flags["model_name"]):
        raise CannotServe(f"--model_name may hold {NAME_RULE}.")
    if (seconds := flags["request_timeout"]) is not None and not 0 < seconds < math.inf:
        raise CannotServe(f"--request_timeout must be a number of seconds above 0, not {seconds}.")
    as_given = (*_COUNTS, "host", "model_name", "request_timeout", "reload", "log_requests")
    return Settings(
        port=_port(flags["port"], *(SAGEMAKER_PORT if in_sagemaker else USUAL_PORT)),
        api_keys=() if flags["api_key_file"] is None else _keys_in(flags["api_key_file"]),
        health_route=_route("AIP_HEALTH_ROUTE", Settings.health_route),
        predict_route=_route("AIP_PREDICT_ROUTE", Settings.predict_route),
        **{name: flags[name] for name in (*as_given, "device", "dtype", "backend", "cache_tokens")},
    )


def _port(given: int | None, variable: str, default: int) -> int:
    port = os.environ.get(variable) or str(default) if given is None else str(given)
    if not port.isdecimal() or int(port) > 65535:
        source = variable if given is None else "--port"
        raise CannotServe(f"{source} must be a number from 0 to 65535, not {port!r}.")
    return int(port)


def _route(variable: str, default: str) -> str:
    route = os.environ.get(variable) or default
    if not re.fullmatch(r"/[^\s{}?#]*", route):
        raise CannotServe(f"{variable} must be a path such as {default}, not {route!r}.")
    return route


def _keys_in(path: str) -> tuple[bytes, ...]:
    try:
        with open(os.path.expanduser(path), "rb") as stream:
            content = stream.read(_MAX_KEY_FILE_BYTES + 1)
    except OSError as error:
        raise CannotServe(
            f"cannot read --api_key_file={path}: {error.strerror}.\nCheck the path and its permissions."
        ) from error
    lines = content.decode(json.detect_encoding(content), errors="replace").splitlines()
    keys = [line.strip() for line in lines if line.strip()]
    # Without spaces, a comment in the file cannot become a key by accident.
    if (
        not keys
        or len(content) > _MAX_KEY_FILE_BYTES
        or not all(re.fullmatch(r"[!-~]+", key) and key[0] != "#" for key in keys)
    ):
        raise CannotServe(
            f"--api_key_file={path} is not a list of keys.\n"
            "Write one key a line, in ASCII, with no spaces and no comments."
        )
    return tuple(key.encode() for key in keys)
