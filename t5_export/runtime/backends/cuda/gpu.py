"""All that only a GPU can run: its stream, transfers, free memory and captured graphs."""

import contextlib
import gc
import re
import threading
import weakref
from collections.abc import Callable, Iterator

import numpy as np
import torch

from ..seam import BackendError

# A process captures one graph at a time, and emptying PyTorch's cache would spoil a capture.
_capturing = threading.Lock()
_LEAST_DRIVERS = {"12": 525, "13": 580}  # By CUDA's major version.
_LEAST_CARD = (7, 0)  # For Triton.
_FOR_OLDER = "torch 2.10 from PyPI runs from driver 525 and compute capability 7.0 (V100) on."
_STREAMS = 32  # PyTorch hands out that many in turn.
_open: "weakref.WeakSet[Gpu]" = weakref.WeakSet()


class Gpu:
    """Work is queued in order on one stream. Only the result of a `download` waits for it."""

    # A call's rows are padded to one of these. Each is captured at load.
    step_sizes: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512)
    attention_tile = 64  # How many of a step's query channels one program of its attention takes.
    tokens_at_once, logits_at_once = 8192, 2**25  # These bound the memory of a pass over whole sequences.

    def __init__(self, name: str) -> None:
        if torch.version.cuda is None:
            raise BackendError(
                f"device={name} needs PyTorch's build for CUDA, and {torch.__version__} is not one.\n"
                "Install torch from PyPI, or leave out device to run on the CPU."
            )
        index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
        if index >= count or not torch.cuda.is_available():
            driver = _LEAST_DRIVERS.get(torch.version.cuda.partition(".")[0], 580)
            raise BackendError(
                f"there is no usable GPU {name}: PyTorch for CUDA {torch.version.cuda} counts {count}, and "
                f"needs driver {driver} or later.\n"
                f"Check nvidia-smi, CUDA_VISIBLE_DEVICES and Docker's --gpus. {_FOR_OLDER}"
            )
        self.device = torch.device("cuda", index)
        card = torch.cuda.get_device_capability(self.device)
        built = (divmod(int(re.sub(r"\D", "", arch)), 10) for arch in torch.cuda.get_arch_list())
        if card < (least := max(min(built, default=_LEAST_CARD), _LEAST_CARD)):
            raise BackendError(
                f"{torch.cuda.get_device_name(self.device)} has compute capability {card[0]}.{card[1]}, and "
                f"with torch {torch.__version__} the least is {least[0]}.{least[1]}.\n{_FOR_OLDER}"
            )
        self.has_bfloat16 = card >= (8, 0)
        # A graph that is destroyed frees the cuBLAS workspace of its stream, whose address every other graph
        # of that stream holds. So none goes before `close`, even if it failed, and no stream is shared.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._pool = torch.cuda.graph_pool_handle()
        with _capturing:
            taken = [gpu._stream for gpu in _open]
            streams = (torch.cuda.Stream(self.device) for _ in range(_STREAMS))
            if (stream := next((x for x in streams if x not in taken), None)) is None:
                raise BackendError(f"{name} has {_STREAMS} models of this process already.\nClose one.")
            self._stream: torch.cuda.Stream = stream
            _open.add(self)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Surrounds all work, since each thread has its own current device and stream."""
        with (
            torch.cuda.device(self.device),
            torch.cuda.stream(self._stream),
            torch.autocast("cuda", enabled=False),
        ):
            yield

    def upload(self, values: np.ndarray) -> torch.Tensor:
        # PyTorch keeps the pinned copy from being used again until the transfer is over.
        return torch.from_numpy(values).pin_memory().to(self.device, non_blocking=True)

    def download(self, values: torch.Tensor) -> Callable[[], np.ndarray]:
        """Queues a copy, and returns what waits for it, without the GIL."""
        copy = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
        copy.copy_(values, non_blocking=True)
        copied = self._stream.record_event()

        def result() -> np.ndarray:
            copied.synchronize()
            return copy.numpy().copy()

        return result

    def wide_product(self, x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        """Of bfloat16 factors, with the float32 sums left unrounded."""
        return torch.mm(x, matrix, out_dtype=torch.float32)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns what queues the same kernels, on the same addresses, in one launch."""
        work()  # Triton compiles and cuBLAS allocates at a first call, which a capture does not allow.
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        # "thread_local" lets another model's thread go on using CUDA meanwhile.
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with _capturing, _collecting_no_garbage(), capturing:
            work()
        return graph.replay

    def free_bytes(self) -> int:
        with _capturing:
            torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def close(self) -> None:
        """Gives back to the driver whatever nothing refers to any longer."""
        self._stream.synchronize()
        with _capturing:
            self._graphs.clear()
            _open.discard(self)
            torch.cuda.empty_cache()


@contextlib.contextmanager
def _collecting_no_garbage() -> Iterator[None]:
    """Garbage may hold a graph, and destroying one spoils the capture that its thread is in."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
