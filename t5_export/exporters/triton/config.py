"""The text files of a Triton repository: model configs, requirements and the Dockerfile."""

import dataclasses
import re

from t5_export.errors import InputError
from t5_export.runtime.options import MAX_ROWS, OPTION_NAMES, WHOLE_OPTIONS

_KINDS = ("KIND_CPU", "KIND_GPU")
_RANGES = {
    "instance_count": (1, 1024),
    "threads": (0, 1024),
    "max_batch_size": (1, MAX_ROWS),
    "max_queue_delay_microseconds": (0, 10**7),
    "max_streams": (1, 1024),
}
# Name, type and dimensions after the batch. -1 is n_best.
_TEXT_OUTPUT = ("text_output", "TYPE_STRING", -1)
_OUTPUTS = (
    _TEXT_OUTPUT,
    ("scores", "TYPE_FP32", -1),
    ("input_tokens", "TYPE_INT32", 1),
    ("output_tokens", "TYPE_INT32", 1),
    ("truncated", "TYPE_BOOL", 1),
)

DOCKERFILE = """\
# docker build -t t5-triton . && docker run --rm --shm-size=1g -p 8000:8000 -p 8001:8001 t5-triton
ARG RELEASE=25.03
FROM nvcr.io/nvidia/tritonserver:${RELEASE}-py3
ENV ORT_DISABLE_TELEMETRY=1
COPY requirements.txt /tmp/requirements.txt
RUN pip install --no-cache-dir -r /tmp/requirements.txt
COPY . /models
EXPOSE 8000 8001 8002
CMD ["tritonserver", "--model-repository=/models"]
"""


@dataclasses.dataclass(frozen=True)
class Serving:
    """How Triton runs the model."""

    model_name: str = "t5"
    kind: str = "KIND_CPU"
    instance_count: int = 1
    threads: int = 0  # For each instance. 0 shares the server's cores among them.
    max_batch_size: int = 64
    max_queue_delay_microseconds: int = 2000
    stream: bool = True  # Also write the streaming variant.
    max_streams: int = 16  # For each instance. Further streams wait.

    @property
    def stream_name(self) -> str:
        return f"{self.model_name}_stream"

    def check(self) -> None:
        if not isinstance(self.model_name, str) or not re.fullmatch(
            r"[A-Za-z][\w.-]{0,99}", self.model_name, re.ASCII
        ):
            raise InputError(
                f"TritonExporter.model_name is {self.model_name!r}, but it names a directory and a URL.\n"
                "Begin with a letter, and use only letters, digits, '.', '-' and '_'."
            )
        if self.kind not in _KINDS:
            raise InputError(f"TritonExporter.kind must be 'KIND_CPU' or 'KIND_GPU', not {self.kind!r}.")
        if not isinstance(self.stream, bool):
            raise InputError(f"TritonExporter.stream must be True or False, not {self.stream!r}.")
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if type(value) is not int or not low <= value <= high:
                raise InputError(
                    f"TritonExporter.{name} must be a whole number from {low} to {high}, not {value!r}."
                )


def interface(serving: Serving) -> str:
    """The part of the config that a version depends on. All versions of a model share one config."""
    return f"{_tensors(_OUTPUTS)}instance_group [{{ kind: {serving.kind} }}]\n"


def model_config(serving: Serving) -> str:
    batching = (
        f"dynamic_batching {{ max_queue_delay_microseconds: {serving.max_queue_delay_microseconds} }}\n"
    )
    return _config(serving, serving.model_name, serving.max_batch_size, _tensors(_OUTPUTS) + batching)


def stream_config(serving: Serving) -> str:
    body = _tensors((_TEXT_OUTPUT,)) + "model_transaction_policy { decoupled: true }\n"
    settings = {"weights_of": serving.model_name, "max_streams": serving.max_streams}
    return _config(serving, serving.stream_name, 1, body, **settings)


def requirements(of_runtime: str, serving: Serving) -> str:
    lines = [line for line in of_runtime.splitlines() if not line.startswith("numpy")]
    if serving.kind == "KIND_GPU":
        lines = [re.sub(r"^onnxruntime\b", "onnxruntime-gpu", line) for line in lines]
    return "\n".join([*lines, "numpy<2  # With NumPy 2, Triton's Python stub dies on the first request.", ""])


def _config(serving: Serving, name: str, max_batch_size: int, body: str, **settings: object) -> str:
    parameters = "".join(
        f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'
        for key, value in {"threads": serving.threads, **settings}.items()
    )
    instances = f"instance_group [{{ kind: {serving.kind} count: {serving.instance_count} }}]\n"
    return f'name: "{name}"\nmax_batch_size: {max_batch_size}\n{body}{instances}{parameters}'


def _tensors(outputs: tuple[tuple[str, str, int], ...]) -> str:
    def listed(tensors: list[tuple[str, str, int, str]]) -> str:
        return ",\n".join(
            f'  {{ name: "{name}" data_type: {kind} dims: [{size}]{extra} }}'
            for name, kind, size, extra in tensors
        )

    inputs = [("text_input", "TYPE_STRING", 1, "")]
    inputs += [
        (name, "TYPE_INT32" if name in WHOLE_OPTIONS else "TYPE_FP32", 1, " optional: true")
        for name in OPTION_NAMES
    ]
    results = listed([(*output, "") for output in outputs])
    return f'backend: "python"\ninput [\n{listed(inputs)}\n]\noutput [\n{results}\n]\n'
