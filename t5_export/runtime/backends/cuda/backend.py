"""The seam's calls: each is checked, given its pages, and queued on the GPU."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch

from ...api.calls import Placement
from ...description import Description
from .. import checks
from ..seam import PAGE, Backend, BackendError, CacheFull, Choices, Forced, Rows
from . import weights
from .gpu import Gpu
from .network import CudaTransformer
from .pages import PagePlan, Pages, starts_of
from .state import Memories, StepState
from .steps import Steps

# The rest is for products' results, and for the next version of the model while this one still answers.
_SHARE_OF_FREE_MEMORY = 1 / 2
_TOKENS_FOR_A_ROW, _LONGEST_INPUTS = 128, 4
_MOST_STEPS = 64  # Of one call, whose pages are set aside before it starts.


class CudaBackend(Backend):
    name = "cuda"
    batch_rows = 512

    def __init__(self, description: Description, placement: Placement) -> None:
        self._architecture, self._gpu = description.architecture, Gpu(placement.device)
        self.dtype = placement.dtype
        if self.dtype == "auto":  # Widened to float32, quantized weights would take 4 to 7 times their size.
            is_quantized = any(entry.type != "float32" for entry in description.weights.index.values())
            self.dtype = "bfloat16" if is_quantized and self._gpu.has_bfloat16 else "float32"
        if self.dtype == "bfloat16" and not self._gpu.has_bfloat16:
            raise BackendError(
                f"{placement.device} has no bfloat16, which needs compute capability 8.0 (A100, A10, L4).\n"
                "Leave out dtype."
            )
        self._dtype = getattr(torch, self.dtype)
        try:
            with self._running():
                self._open(description, placement)
        except CacheFull as error:
            fixes = ["Free some", *["lower cache_tokens"] * bool(placement.cache_tokens)]
            if self.dtype == "float32" and self._gpu.has_bfloat16:
                fixes.append("set dtype=bfloat16, which needs half as much")
            raise BackendError(
                f"{placement.device} has too little free memory for this model.\n{', or '.join(fixes)}."
            ) from error

    def encode(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        checks.has_decoder(self._architecture)
        checks.sequences(self._architecture, "encoder", ids, lengths)
        handles = self._pages.add_inputs(lengths)
        try:
            with self._running():
                for own, tokens in _groups(lengths, self._gpu.tokens_at_once):
                    self._network.remember(ids[tokens], lengths[own], self._pages.places(handles[own]))
        except BaseException:
            self._pages.release(handles)
            raise
        return handles

    def states(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        checks.sequences(self._architecture, "encoder", ids, lengths)
        with self._running():
            parts = [
                self._gpu.download(self._network.states(ids[at], lengths[own]))
                for own, at in _groups(lengths, self._gpu.tokens_at_once)
            ]
        return np.concatenate(
            [np.empty((0, self._architecture.encoder.d_model), np.float32), *(part() for part in parts)]
        )

    def advance(self, rows: Rows, steps: int, interrupt: np.ndarray | None = None) -> Choices:
        checks.step(self._architecture, rows, steps)
        self._pages.check(rows.handles)
        if not len(rows.handles):
            return Choices(np.zeros((0, 1), np.int32), np.zeros((0, 1), np.float32), np.zeros(0, np.int32))
        plan = self._pages.plan(rows, 1 if np.count_nonzero(rows.candidates) else min(steps, _MOST_STEPS))
        state = self._state(rows, plan, self._steps.size_for(len(rows.handles)))
        with self._running():
            self._steps.prepare(state.size, len(state.words))
            lines = self._pages.commit(rows, plan)
            found = self._steps.run(state, interrupt)
        self._pages.cut(lines, rows.lengths + np.where(rows.candidates, 1, found.counts))
        return found

    def force(self, handles: np.ndarray, start: int, targets: np.ndarray, lengths: np.ndarray) -> Forced:
        checks.targets(self._architecture, handles, start, targets, lengths)
        self._pages.check(handles)
        fed, vocab_size = np.roll(targets, 1), self._architecture.vocab_size
        fed[starts_of(lengths)[:-1]] = start
        with self._running():
            wanted = self._gpu.upload(targets.astype(np.int64))
            log_probs, top_ids = (
                torch.empty_like(wanted, dtype=torch.float32),
                torch.empty_like(wanted, dtype=torch.int32),
            )
            for own, tokens in _groups(lengths, self._gpu.tokens_at_once):
                states = self._network.read(fed[tokens], lengths[own], self._memories(handles[own]))
                columns = states, wanted[tokens], log_probs[tokens], top_ids[tokens]
                parts = (column.split(max(self._gpu.logits_at_once // vocab_size, 1)) for column in columns)
                for part, ids, its_log_probs, its_top_ids in zip(*parts, strict=True):
                    logits = self._network.logits(part)[:, :vocab_size]
                    its_log_probs.copy_(logits.log_softmax(1).gather(1, ids[:, None])[:, 0])
                    its_top_ids.copy_(logits.argmax(1))
            results = self._gpu.download(log_probs), self._gpu.download(top_ids)
        return Forced(*(result() for result in results))

    def release(self, handles: np.ndarray) -> None:
        self._pages.check(handles)
        self._pages.release(handles)  # Work that is still queued on them runs before their next user's.

    def close(self) -> None:
        if hasattr(self, "_network"):
            del self._network, self._steps
            self._gpu.close()

    def _open(self, description: Description, placement: Placement) -> None:
        loaded = weights.load(description, self._gpu.device, self._dtype)
        pages = (placement.cache_tokens or self._usual_tokens(description, placement)) // PAGE
        self.capacity, self._pages = pages * PAGE, Pages(pages)
        self._network = CudaTransformer(self._architecture, loaded, self._gpu, self._dtype, pages)
        self._steps = Steps(self._gpu, self._network)
        if self._architecture.decoder_layers and self._gpu.step_sizes:
            self._capture_steps()

    def _usual_tokens(self, description: Description, placement: Placement) -> int:
        """For a full batch of sentences, or a few of the longest inputs, if the memory allows."""
        numbers = max(self._architecture.cached_floats, 1)
        affordable = self._gpu.free_bytes() * _SHARE_OF_FREE_MEMORY / (numbers * self._dtype.itemsize)
        batch = max(self.batch_rows, placement.batch_rows or 0) * _TOKENS_FOR_A_ROW
        return int(min(affordable, max(batch, _LONGEST_INPUTS * description.policy.max_input_length)))

    def _capture_steps(self) -> None:
        """And has Triton compile now the kernels that a first request would wait for."""
        ids, lengths = np.arange(3, dtype=np.int32), np.array([3], np.int32)
        handle = self.encode(ids, lengths)
        self.force(handle, 0, ids, lengths)
        self.release(handle)
        for size in sorted(self._gpu.step_sizes, reverse=True):  # Small ones reuse memory.
            self._steps.prepare(size)

    def _state(self, rows: Rows, plan: PagePlan, size: int) -> StepState:
        most_steps = np.full(len(rows.lengths), plan.steps)
        if self._architecture.max_positions:
            most_steps = np.minimum(most_steps, self._architecture.max_positions - rows.lengths)
        return StepState(
            rows, size, plan, self._memories(rows.handles), most_steps, self._architecture.vocab_size
        )

    def _memories(self, handles: np.ndarray) -> Memories:
        return Memories(self._pages.of(handles), self._pages.lengths[handles])

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        if self._dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            raise BackendError(
                "this process lets PyTorch round products to TF32, so dtype=float32 would not be exact.\n"
                "Turn that off (allow_tf32, set_float32_matmul_precision, TORCH_ALLOW_TF32_CUBLAS_OVERRIDE), "
                "or set dtype=bfloat16."
            )
        try:
            with self._gpu.in_use():
                yield
        except torch.OutOfMemoryError as error:
            raise CacheFull(f"the GPU's memory is full: {error}") from None


def _groups(lengths: np.ndarray, most: int) -> Iterator[tuple[slice, slice]]:
    """Runs of whole sequences, each few enough for one pass: which sequences, and which tokens."""
    starts, first = starts_of(lengths), 0
    while first < len(lengths):
        end = max(int(np.searchsorted(starts, starts[first] + most, side="right")) - 1, first + 1)
        yield slice(first, end), slice(int(starts[first]), int(starts[end]))
        first = end
