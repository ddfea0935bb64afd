"""Makes an ONNX export self-contained: its runtime, what that needs, and an image that serves it."""

import contextlib
import os
import pathlib

from t5_export import runtime
from t5_export.artifacts import layout
from t5_export.runtime.backends.compiled import library
from t5_export.system import files

# The bounds are setup.py's, where CI tries them.
_TO_RUN = (
    "babel>=2.14",
    "cffi>=1.17,<3",
    "llguidance>=1.9,<2",
    "msgspec>=0.19",
    "numpy>=1.26,<3",
    "onnxruntime>=1.24,<2",
    "sentencepiece>=0.2",
)
_ON_A_GPU = ("torch>=2.9", "triton>=3.5")
# For images. PyPI's later builds are for CUDA 13, which needs driver 580 and has no kernels for a V100.
TORCH_FOR_CUDA_12 = "torch==2.10.*"
_TO_SERVE = (
    "aiohttp>=3.9,<4",
    "jinja2>=3.1.6",
    "prometheus-client>=0.17",
    "pyromark>=0.10",
    "sentencex>=1.0.32,<2",
)

_DOCKERFILE = """\
# Serves this export on port 8501, or as Vertex AI's AIP_* variables say:
#   docker build -t my-model . && docker run --rm -p 8501:8501 my-model [FLAGS]
# With the argument `serve`, which SageMaker gives it, it listens on port 8080.
FROM python:3.12 AS library
COPY t5_runtime/backends/compiled /compiled
RUN rm -f /compiled/*.so && python /compiled/building.py

FROM python:3.12-slim
ENV PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1 ORT_DISABLE_TELEMETRY=1
WORKDIR /model
COPY requirements.txt .
RUN pip install --no-cache-dir -r requirements.txt
COPY --chown=65532:65532 . .
COPY --from=library /compiled/*.so t5_runtime/backends/compiled/
USER 65532:65532
EXPOSE 8501 8080
HEALTHCHECK --interval=15s --timeout=10s --start-period=120s CMD ["python", "-I", "t5_runtime/server/probe.py"]
ENTRYPOINT ["python", "-m", "t5_runtime.serve", "--host=0.0.0.0", "--request_timeout=60"]
"""  # noqa: E501
_CUDA_DOCKERFILE = f"""\
# As Dockerfile, on an NVIDIA GPU. PyTorch brings CUDA 12.8, and the host a driver from 525 on:
#   docker build -f Dockerfile.cuda -t my-model .
#   docker run --rm --gpus=all -p 8501:8501 my-model [--dtype=bfloat16] [FLAGS]
FROM python:3.12-slim
# Triton builds its launchers with a C compiler, and keeps its kernels under HOME.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
ENV PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1 HOME=/tmp NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Where Kubernetes and Vertex AI mount the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /model
COPY requirements-cuda.txt .
RUN pip install --no-cache-dir -r requirements-cuda.txt '{TORCH_FOR_CUDA_12}'
COPY --chown=65532:65532 . .
USER 65532:65532
EXPOSE 8501 8080
HEALTHCHECK --interval=15s --timeout=10s --start-period=300s CMD ["python", "-I", "t5_runtime/server/probe.py"]
ENTRYPOINT ["python", "-m", "t5_runtime.serve", "--host=0.0.0.0", "--request_timeout=60", "--device=cuda"]
"""  # noqa: E501
_DOCKERIGNORE = "**/__pycache__\n.venv\nvenv\n"


def requirements(with_server: bool = True, on_gpu: bool = False) -> list[str]:
    """The lines of requirements.txt. Another server, such as Triton, needs only those of the model."""
    return [*_TO_RUN, *(_TO_SERVE if with_server else ()), *(_ON_A_GPU if on_gpu else ())]


def add_runtime(directory: str) -> None:
    source = os.path.dirname(runtime.__file__)
    for name in files.walk(source):
        if "__pycache__" not in name and not name.endswith(".so"):
            files.copy(os.path.join(source, name), os.path.join(directory, layout.RUNTIME_PACKAGE, name))
    with contextlib.suppress(library.NotBuilt):  # Where the export is run, it is built from its sources.
        built = library.path()
        files.copy(
            str(built), os.path.join(directory, layout.RUNTIME_PACKAGE, "backends/compiled", built.name)
        )
    texts = {
        layout.REQUIREMENTS: "".join(f"{line}\n" for line in requirements()),
        layout.DOCKERFILE: _DOCKERFILE,
        layout.CUDA_REQUIREMENTS: "".join(f"{line}\n" for line in requirements(on_gpu=True)),
        layout.CUDA_DOCKERFILE: _CUDA_DOCKERFILE,
        layout.DOCKERIGNORE: _DOCKERIGNORE,
    }
    for name, text in texts.items():
        pathlib.Path(directory, name).write_text(text, "utf-8")
