"""The back ends, and the choice among them. `seam` says what each does."""

import functools
import logging
import re
from numbers import Integral

from ..api.calls import Placement
from ..description import Description
from .seam import PAGE, Backend, BackendError

BACKENDS = ("auto", "compiled", "cuda", "onnxruntime")
DTYPES = ("auto", "float32", "bfloat16")
CACHE_TOKENS = range(2 * PAGE, 2**30 + 1)  # A row needs a page for its input, and one for its output.


def open_backend(description: Description, placement: Placement) -> Backend:
    name, capacity = chosen(placement), placement.cache_tokens
    if name == "cuda":
        from .cuda import CudaBackend

        _require_features(CudaBackend, description)
        return CudaBackend(description, placement)
    if name == "compiled" or (name == "auto" and _has_library()):
        from .compiled import CompiledBackend

        if name == "compiled" or description.architecture.features() <= CompiledBackend.features:
            _require_features(CompiledBackend, description)
            return CompiledBackend(description, placement.threads, capacity)
    from .onnxruntime import OnnxRuntimeBackend

    return OnnxRuntimeBackend(description, placement.threads, placement.providers, capacity)


def _require_features(backend: type[Backend], description: Description) -> None:
    if lacking := description.architecture.features() - backend.features:
        names = ", ".join(sorted(feature.value for feature in lacking))
        raise BackendError(
            f"the {backend.name} back end lacks what this model has ({names}): leave out backend and device"
        )


@functools.cache
def _has_library() -> bool:
    from .compiled import library

    try:
        library.load()
    except library.NotBuilt as error:
        logging.getLogger(__name__).warning("Using the slower onnxruntime back end, because %s.", error)
        return False
    return True


def chosen(placement: Placement) -> str:
    """The back end that these settings call for. It refuses those that contradict each other."""
    backend, device, dtype, providers = (
        placement.backend,
        placement.device,
        placement.dtype,
        placement.providers,
    )
    if backend not in BACKENDS:
        raise BackendError(f"there is no back end {backend!r}: choose from {', '.join(BACKENDS)}")
    if dtype not in DTYPES:
        why = ", in which Flan-T5 and mT5 overflow" if dtype == "float16" else ""
        raise BackendError(f"dtype cannot be {dtype!r}{why}: choose from {', '.join(DTYPES)}")
    if (tokens := placement.cache_tokens) is not None and not (
        isinstance(tokens, Integral) and int(tokens) in CACHE_TOKENS
    ):
        raise BackendError(
            f"cache_tokens must be a whole number from {CACHE_TOKENS[0]} to {CACHE_TOKENS[-1]}, "
            f"not {tokens!r}"
        )
    if not isinstance(device, str) or not re.fullmatch(r"cpu|cuda(:[0-9]+)?", device):
        raise BackendError(f"there is no device {device!r}: choose cpu, cuda, or cuda:N for one of several")
    if device != "cpu":
        if providers or backend not in ("auto", "cuda"):
            other = "providers" if providers else f"backend={backend}"
            raise BackendError(f"device={device} is run by the cuda back end: leave out {other}")
        return "cuda"
    if backend == "cuda" or dtype == "bfloat16":
        setting = "backend=cuda" if backend == "cuda" else f"dtype={dtype}"
        raise BackendError(f"{setting} is for a GPU: set device=cuda as well, or leave it out")
    if providers and backend == "compiled":
        raise BackendError("providers are ONNX Runtime's: leave out either them or backend=compiled")
    return "onnxruntime" if providers else backend
