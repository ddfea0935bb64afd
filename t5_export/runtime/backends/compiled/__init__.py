"""The back end in C. This side only makes sure that each array is as long as the library takes it to be."""

import ctypes
import math
import os
import weakref
from typing import Any

import numpy as np

from ... import machine
from ...description import Description
from ...description.architecture import Architecture
from .. import checks
from ..seam import PAGE, Backend, BackendError, Choices, Edits, Forced, OutOfRoom, Ragged, Rows, Sampling
from . import library

ISA_VARIABLE = "T5_EXPORT_ISA"
INSTRUCTION_SETS = ("generic", "avx2", "avx_vnni", "avx512_vnni", "amx", "neon_dot")

_ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
_TYPES = ("float32", "int8", "uint8")
_ERRORS = {1: ValueError, 2: OutOfRoom, 3: MemoryError}
_MOST_STEPS = 256  # Of one call, which bounds its arrays.
_CACHE_SHARE = 0.25  # Of the memory.
_ROWS_FOR_A_LANE = 24  # With fewer, a core would wait for the weights more than it multiplies.


class CompiledBackend(Backend):
    name = "compiled"
    batch_rows = 64

    def __init__(
        self, description: Description, threads: int | None = None, capacity: int | None = None
    ) -> None:
        self._library = library.load()
        self._architecture = description.architecture
        self._threads = threads or machine.usable_cores()
        model = self._open(description)
        self._model: ctypes.c_void_p | None = model
        self._free = weakref.finalize(self, self._library.t5_close, model)
        self._free.atexit = False  # A daemon thread may still be in a call.
        self.instruction_set = self._library.t5_instruction_set(model).decode()
        affordable = _CACHE_SHARE * machine.usable_memory() / self._library.t5_bytes_per_token(model)
        self.capacity = (capacity or int(min(affordable, 2**30))) // PAGE * PAGE
        self._library.t5_set_capacity(model, self.capacity)

    def lanes_for(self, rows: int) -> int:
        return max(min(self._threads, rows // _ROWS_FOR_A_LANE), 1)

    def encode(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        held, handles = _Held(), np.empty(len(lengths), np.int32)
        self._call("t5_encode", held.sequences(ids, lengths), handles.ctypes.data)
        return handles

    def states(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        held, states = _Held(), np.empty((len(ids), self._architecture.d_model), np.float32)
        self._call("t5_states", held.sequences(ids, lengths), states.ctypes.data)
        return states

    def advance(self, rows: Rows, steps: int, interrupt: np.ndarray | None = None) -> Choices:
        count, held, vocab_size = len(rows.handles), _Held(), self._architecture.vocab_size
        columns = (
            rows.handles,
            rows.slots,
            rows.parents,
            rows.lengths,
            rows.tokens,
            rows.candidates,
            rows.scored,
        )
        table = np.array(columns, np.int32).reshape(len(columns), count)
        candidates = min(int(table[5].max(initial=0)), vocab_size)
        steps = max(min(steps, 1 if candidates else _MOST_STEPS), 0)
        width, start = max(steps, candidates), table.ctypes.data
        found = Choices(
            np.zeros((count, width), np.int32), np.zeros((count, width), np.float32), table[0].copy()
        )
        asked = library.Rows(
            *(start + 4 * count * column for column in range(len(columns))),
            held.address(rows.stops, np.int32, len(rows.stops)),
            count,
            len(rows.stops),
            rows.renormalizes,
            None if rows.edits is None else ctypes.pointer(held.edits(rows.edits, count, vocab_size)),
            None if rows.sampling is None else ctypes.pointer(held.sampling(rows.sampling, count)),
        )
        if interrupt is not None and (interrupt.dtype != np.int32 or not interrupt.size):
            raise ValueError("interrupt must hold an int32")
        answers = library.Choices(*(array.ctypes.data for array in found), width)
        self._call("t5_advance", asked, steps, None if interrupt is None else interrupt.ctypes.data, answers)
        return found

    def force(self, handles: np.ndarray, start: int, targets: np.ndarray, lengths: np.ndarray) -> Forced:
        checks.within("the start id", np.array([start]), 0, self._architecture.vocab_size - 1)
        held, found = _Held(), Forced(np.empty(len(targets), np.float32), np.empty(len(targets), np.int32))
        arguments = held.address(handles, np.int32, len(lengths)), start, held.sequences(targets, lengths)
        self._call("t5_force", *arguments, *(array.ctypes.data for array in found))
        return found

    def release(self, handles: np.ndarray) -> None:
        held = _Held()
        self._call("t5_release", held.address(handles, np.int32, len(handles)), len(handles))

    def close(self) -> None:
        self._model = None
        self._free()

    def _open(self, description: Description) -> ctypes.c_void_p:
        cap = os.environ.get(ISA_VARIABLE, "").strip().lower()
        if cap and cap not in INSTRUCTION_SETS:
            raise BackendError(f"{ISA_VARIABLE} cannot be {cap!r}: choose from {', '.join(INSTRUCTION_SETS)}")
        model, held = ctypes.c_void_p(), _Held()
        try:
            with description.weights.opened() as opened:
                tensors = [held.tensor(name, values) for name, values in opened.arrays.items()]
                listed = (library.Tensor * len(tensors))(*tensors)
                arguments = _architecture(description.architecture), listed, len(tensors), cap.encode()
                self._check(self._library.t5_open(*arguments, self._threads, ctypes.byref(model)))
        except BaseException:
            if model:  # The file's hash is known only once it is loaded.
                self._library.t5_close(model)
            raise
        return model

    def _call(self, function: str, *arguments: Any) -> None:
        if (model := self._model) is None:
            raise BackendError("the model is closed")
        self._check(getattr(self._library, function)(model, *arguments))

    def _check(self, status: int) -> None:
        if status:
            raise _ERRORS[status](self._library.t5_error().decode(errors="replace"))


class _Held(list[np.ndarray]):
    """Keeps arrays alive while the library has their addresses."""

    def address(self, values: np.ndarray, dtype: Any, *shape: int) -> int:
        self.append(np.ascontiguousarray(values, dtype))
        if self[-1].shape != shape:
            raise ValueError(f"an array has the shape {self[-1].shape}, where {shape} is needed")
        return self[-1].ctypes.data

    def tensor(self, name: str, values: np.ndarray) -> library.Tensor:
        address = self.address(values, values.dtype, *values.shape)
        sizes = len(values), math.prod(values.shape[1:])
        return library.Tensor(name.encode(), address, *sizes, _TYPES.index(values.dtype.name))

    def sequences(self, ids: np.ndarray, lengths: np.ndarray) -> library.Sequences:
        addresses = (self.address(values, np.int32, len(values)) for values in (ids, lengths))
        return library.Sequences(*addresses, len(ids), len(lengths))

    def ragged(self, lists: Ragged, rows: int) -> library.Ragged:
        size = len(lists.ids)
        return library.Ragged(
            self.address(lists.starts, np.int32, rows + 1), self.address(lists.ids, np.int32, size), size
        )

    def edits(self, edits: Edits, rows: int, vocab_size: int) -> library.Edits:
        masks = len(edits.masks)
        return library.Edits(
            self.ragged(edits.biased, rows),
            self.ragged(edits.penalized, rows),
            self.address(edits.biases, np.float32, len(edits.biased.ids)),
            self.address(edits.penalties, np.float32, rows),
            self.address(edits.mask_of, np.int32, rows),
            self.address(edits.masks, np.uint32, masks, -(-vocab_size // 32)) if masks else None,
            masks,
        )

    def sampling(self, sampling: Sampling, rows: int) -> library.Sampling:
        steps = sampling.uniforms.shape[-1]
        return library.Sampling(
            self.address(sampling.temperatures, np.float32, rows),
            self.address(sampling.top_ks, np.int32, rows),
            self.address(sampling.top_ps, np.float32, rows),
            self.address(sampling.typical_ps, np.float32, rows),
            self.address(sampling.uniforms, np.float64, rows, steps),
            steps,
        )


def _architecture(architecture: Architecture) -> library.Architecture:
    special = {
        "activation": _ACTIVATIONS.index(architecture.activation),
        "subtracts_mean": architecture.norm == "layer",
        "positionless_id": -1 if architecture.positionless_id is None else architecture.positionless_id,
    }
    names = (field[0] for field in library.Architecture._fields_)
    return library.Architecture(
        *(special[name] if name in special else getattr(architecture, name) or 0 for name in names)
    )
