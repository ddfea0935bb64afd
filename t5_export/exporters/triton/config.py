"""The text files of a Triton repository: model configs, requirements and the Dockerfile."""

import dataclasses
import re
from typing import NamedTuple

from t5_export.errors import InputError
from t5_export.exporters.onnx import packaging
from t5_export.runtime.api.limits import MAX_ROWS
from t5_export.runtime.api.options import TABLE
from t5_export.runtime.backends import CACHE_TOKENS, DTYPES


class TensorConfig(NamedTuple):
    name: str
    data_type: str
    size: int = 1  # After the batch dimension. -1 varies.


def _option_input(name: str) -> TensorConfig:
    option = TABLE[name]
    if option.is_text:
        return TensorConfig(name, "TYPE_STRING", 1 if isinstance(option.default, str) else -1)
    return TensorConfig(
        name, "TYPE_BOOL" if option.is_flag else "TYPE_INT32" if option.is_whole else "TYPE_FP32"
    )


_KINDS = ("KIND_CPU", "KIND_GPU")
_RANGES = {
    "instance_count": (1, 1024),
    "threads": (0, 1024),
    "max_batch_size": (1, MAX_ROWS),
    "max_queue_delay_microseconds": (0, 10**7),
    "max_streams": (1, 1024),
    "cache_tokens": (CACHE_TOKENS[0], CACHE_TOKENS[-1]),
}
_OPTION_INPUTS = tuple(map(_option_input, TABLE))
_SIGNATURE_INPUTS = (
    TensorConfig("signature", "TYPE_STRING"),
    TensorConfig("targets", "TYPE_STRING"),
    TensorConfig("choices", "TYPE_STRING", -1),
)
_STREAM_OUTPUTS = (
    TensorConfig("text_output", "TYPE_STRING", -1),
    TensorConfig("input_tokens", "TYPE_INT32"),
    TensorConfig("output_tokens", "TYPE_INT32"),
    TensorConfig("truncated", "TYPE_BOOL"),
    TensorConfig("finished", "TYPE_BOOL"),
    TensorConfig("unknown_tokens", "TYPE_INT32"),
    TensorConfig("confidence", "TYPE_FP32", -1),
)
_OUTPUTS = (
    *_STREAM_OUTPUTS,
    TensorConfig("scores", "TYPE_FP32", -1),
    TensorConfig("probabilities", "TYPE_FP32", -1),
    TensorConfig("labels", "TYPE_STRING", -1),
    TensorConfig("embeddings", "TYPE_FP32", -1),
    TensorConfig("target_tokens", "TYPE_INT32"),
    TensorConfig("token_log_probs", "TYPE_FP32", -1),
    TensorConfig("input_ids", "TYPE_INT32", -1),
    TensorConfig("target_ids", "TYPE_INT32", -1),
    TensorConfig("top_ids", "TYPE_INT32", -1),
    TensorConfig("output_ids", "TYPE_INT32", -1),
)

_DOCKERFILE = """\
# docker build -t t5-triton . && docker run --rm{gpus} --shm-size=1g -p 8000:8000 -p 8001:8001 t5-triton
ARG RELEASE=25.03
FROM nvcr.io/nvidia/tritonserver:${{RELEASE}}-py3
ENV ORT_DISABLE_TELEMETRY=1
# Where a version's own compiled library does not fit this image, it builds one as it loads.
RUN command -v cc || (apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev)
COPY requirements.txt /tmp/requirements.txt
RUN pip install --no-cache-dir -r /tmp/requirements.txt
COPY . /models
EXPOSE 8000 8001 8002
CMD ["tritonserver", "--model-repository=/models"]
"""


@dataclasses.dataclass(frozen=True, kw_only=True)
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
    dtype: str = "auto"  # Of the arithmetic on a GPU.
    cache_tokens: int | None = None  # For each instance. By default, what suits the back end.

    @property
    def stream_name(self) -> str:
        return f"{self.model_name}_stream"

    @property
    def is_on_gpu(self) -> bool:
        return self.kind == "KIND_GPU"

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
        if self.dtype not in (DTYPES if self.is_on_gpu else ("auto", "float32")):
            raise InputError(
                f"TritonExporter.dtype must be 'auto', 'float32', or on a GPU 'bfloat16', not {self.dtype!r}."
            )
        if not isinstance(self.stream, bool):
            raise InputError(f"TritonExporter.stream must be True or False, not {self.stream!r}.")
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is None and name == "cache_tokens":
                continue
            if type(value) is not int or not low <= value <= high:
                raise InputError(
                    f"TritonExporter.{name} must be a whole number from {low} to {high}, not {value!r}."
                )


def interface(serving: Serving) -> str:
    """The part of the config that a version depends on. All versions of a model share one config."""
    return f"{_model_tensors()}instance_group [{{ kind: {serving.kind} }}]\n"


def model_config(serving: Serving) -> str:
    batching = (
        f"dynamic_batching {{ max_queue_delay_microseconds: {serving.max_queue_delay_microseconds} }}\n"
    )
    return _config(serving, serving.model_name, serving.max_batch_size, _model_tensors() + batching)


def stream_config(serving: Serving) -> str:
    body = _declared(_OPTION_INPUTS, _STREAM_OUTPUTS) + "model_transaction_policy { decoupled: true }\n"
    settings = {"weights_of": serving.model_name, "max_streams": serving.max_streams}
    return _config(serving, serving.stream_name, 1, body, **settings)


def dockerfile(serving: Serving) -> str:
    return _DOCKERFILE.format(gpus=" --gpus all" if serving.is_on_gpu else "")


def requirements(serving: Serving) -> str:
    needed = packaging.requirements(with_server=False, on_gpu=serving.is_on_gpu)
    lines = [line for line in needed if not line.startswith("numpy")]
    lines += [packaging.TORCH_FOR_CUDA_12] if serving.is_on_gpu else []
    return "\n".join([*lines, "numpy<2  # With NumPy 2, Triton's Python stub dies on the first request.", ""])


def _config(serving: Serving, name: str, max_batch_size: int, body: str, **settings: object) -> str:
    if serving.dtype != "auto":  # Versions from older releases share this config, and would refuse the word.
        settings = {"dtype": serving.dtype, **settings}
    if serving.cache_tokens:
        settings["cache_tokens"] = serving.cache_tokens
    parameters = "".join(
        f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'
        for key, value in {"threads": serving.threads, **settings}.items()
    )
    instances = f"instance_group [{{ kind: {serving.kind} count: {serving.instance_count} }}]\n"
    return f'name: "{name}"\nmax_batch_size: {max_batch_size}\n{body}{instances}{parameters}'


def _model_tensors() -> str:
    return _declared(_OPTION_INPUTS + _SIGNATURE_INPUTS, _OUTPUTS)


def _declared(optional_inputs: tuple[TensorConfig, ...], outputs: tuple[TensorConfig, ...]) -> str:
    def line(tensor: TensorConfig, extra: str = "") -> str:
        return f'  {{ name: "{tensor.name}" data_type: {tensor.data_type} dims: [{tensor.size}]{extra} }}'

    text_input = line(TensorConfig("text_input", "TYPE_STRING"))
    inputs = ",\n".join([text_input, *(line(tensor, " optional: true") for tensor in optional_inputs)])
    results = ",\n".join(map(line, outputs))
    return f'backend: "python"\ninput [\n{inputs}\n]\noutput [\n{results}\n]\n'
