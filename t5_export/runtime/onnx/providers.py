"""What the runtime knows about ONNX Runtime's execution providers."""

from collections.abc import Sequence
from typing import Any

CUDA = "CUDAExecutionProvider"
_NVIDIA = (CUDA, "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")


class ProviderError(RuntimeError):
    """The export may be sound, but it cannot run where it was asked to."""


def names(providers: Sequence[Any] | None) -> list[str]:
    """A provider is a name, or a name and its options."""
    return [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]


def refuse_gpus(providers: Sequence[Any] | None) -> None:
    """For graphs with fused ops, which ONNX Runtime would hand back to the CPU without a word."""
    if asked := [name for name in names(providers) if name in _NVIDIA]:
        raise ProviderError(
            f"this export is tuned for CPUs, and {asked[0]} lacks some of its ops.\n"
            "Export the model again with --portable, or run it on the CPU."
        )


def check_started(session: Any, providers: Sequence[Any] | None) -> None:
    """ONNX Runtime only warns of a provider that it lacks or cannot start, and goes on with the CPU."""
    if missing := [name for name in names(providers) if name not in session.get_providers()]:
        raise ProviderError(
            f"ONNX Runtime could not start {missing[0]}.\n"
            "Install the build that has it (onnxruntime-gpu for CUDA) and its drivers, or run on the CPU."
        )


def in_full_precision(providers: Sequence[Any] | None) -> list[Any]:
    """By default CUDA rounds the factors of a product to 10 bits, which no export was verified with."""
    pairs: list[Any] = [
        (provider, {}) if isinstance(provider, str) else provider for provider in providers or ()
    ]
    return [(name, {"use_tf32": "0", **options} if name == CUDA else options) for name, options in pairs]
