"""The back end for NVIDIA's GPUs: PyTorch's products, our Triton kernels, and a CUDA graph for each step."""

import importlib.metadata
import importlib.util
import sys

from ..seam import BackendError

if _missing := [name for name in ("torch", "triton") if not importlib.util.find_spec(name)]:
    raise BackendError(
        f"device=cuda needs the extra `cuda`, of which {' and '.join(_missing)} cannot be found.\n"
        "Install the `cuda` extra, or in an export, run pip install -r requirements-cuda.txt."
    )

# With this module TensorFlow makes its LLVM's symbols global, and a Triton that loads later calls into them.
if (
    "tensorflow.python.pywrap_dlopen_global_flags" in sys.modules
    and "triton" not in sys.modules
    and tuple(map(int, importlib.metadata.version("triton").split(".")[:2])) >= (3, 7)
):
    raise BackendError(
        "device=cuda needs Triton, which from 3.7 on crashes a process that has imported TensorFlow 2.20 "
        "or 2.21.\nInstall tensorflow>=2.22, or start again and import triton first."
    )

from .backend import CudaBackend  # noqa: E402

__all__ = ["CudaBackend"]
