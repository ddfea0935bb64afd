"""The back end in C. This side only makes sure that each array is as long as the library takes it to be."""

import collections
import dataclasses
import functools
import math
import os
import weakref
from typing import Any

import numpy as np

from ... import machine
from ...api.limits import MAX_LENGTH
from ...api.options import CUTS
from ...description import Description
from ...description.architecture import Architecture, AttentionSpec, Feature, StackSpec
from .. import checks
from ..seam import (
    PAGE,
    Backend,
    BackendError,
    CacheFull,
    Choices,
    Edits,
    Forced,
    Ragged,
    Rows,
    Sampling,
    Searches,
    TokenRules,
    Until,
)
from . import library
from .library import ffi

ISA_VARIABLE = "T5_EXPORT_ISA"
INSTRUCTION_SETS = ("generic", "avx2", "avx_vnni", "avx512_vnni", "amx", "neon_dot", "neon_i8mm")

_ERRORS = {"T5_INVALID": ValueError, "T5_CACHE_FULL": CacheFull, "T5_NO_MEMORY": MemoryError}
# cffi refuses an array whose C type is not the one that t5.h asks for.
_ARRAYS = {
    np.int32: ffi.typeof("int32_t[]"),
    np.uint32: ffi.typeof("uint32_t[]"),
    np.float32: ffi.typeof("float[]"),
    np.float64: ffi.typeof("double[]"),
}
_TABLES = ("ids", "log_probs", "ended_ids", "ended_log_probs")
_MOST_STEPS = 256  # Of one call, which bounds its arrays.
_CACHED_WEIGHT_BYTES = 128 << 20  # T5-Small's in int8 are 82 MB, of which a step reads a third.


class CompiledBackend(Backend):
    name = "compiled"
    decodes = True
    features = frozenset({
        Feature.UNEQUAL_STACKS, Feature.GROUPED_HEADS, Feature.ROTARY, Feature.WINDOW, Feature.SCORE_CAP,
        Feature.HEAD_NORMS, Feature.GLOBAL_TOKENS, Feature.MERGED_ATTENTION, Feature.OUTPUT_NORMS,
        Feature.LOGIT_CAP, Feature.OWN_VECTOR,
    })  # fmt: skip
    batch_tokens = 2048
    runs_adapters = True

    def __init__(
        self, description: Description, threads: int | None = None, capacity: int | None = None
    ) -> None:
        self._library = library.load()
        self._architecture, self._adapter_count = description.architecture, len(description.policy.adapters)
        self._threads = threads or machine.usable_cores()
        self._model = model = self._open(description)
        self._free = weakref.finalize(self, self._library.t5_close, model)
        self._free.atexit = False  # A daemon thread may still be in a call.
        self.instruction_set = _text(self._library.t5_instruction_set(model))
        self.instruction_set_note = _text(self._library.t5_instruction_set_note(model))
        sizes = self._library.t5_sizes(model)
        affordable = machine.cache_budget(sizes.weights, sizes.workspaces) / sizes.token
        self._lane_rows = _rows_for_a_lane(sizes.weights, self._threads)
        self.batch_rows, self.token_bytes = max(2 * self._lane_rows, 64), sizes.token
        self.resize((capacity or int(min(affordable, 2**30))) // PAGE * PAGE)

    def lanes_for(self, rows: int) -> int:
        return max(min(self._threads, rows // self._lane_rows), 1)

    def encode(self, ids: np.ndarray, lengths: np.ndarray, adapters: np.ndarray | None = None) -> np.ndarray:
        held, handles = _Held(), np.full(len(lengths), self._library.T5_NO_HANDLE, np.int32)
        try:
            self._call("t5_encode", held.sequences(ids, lengths, self._checked(adapters)), _pointer(handles))
            return handles
        except BaseException:  # Ctrl-C is raised as the call returns, when the inputs have their caches.
            if len(made := handles[handles != self._library.T5_NO_HANDLE]):
                self.release(made)
            raise

    def states(self, ids: np.ndarray, lengths: np.ndarray, adapters: np.ndarray | None = None) -> np.ndarray:
        held, states = _Held(), np.empty((len(ids), self._architecture.encoder.d_model), np.float32)
        self._call("t5_states", held.sequences(ids, lengths, self._checked(adapters)), _pointer(states))
        return states

    def advance(self, rows: Rows, steps: int, interrupt: np.ndarray | None = None) -> Choices:
        count, held, vocab_size = len(rows.handles), _Held(), self._architecture.vocab_size
        asked = held.rows(rows, vocab_size)
        candidates = min(int(rows.candidates.max(initial=0)), vocab_size)
        steps = max(min(steps, 1 if candidates else _MOST_STEPS), 0)
        width = max(steps, candidates)
        ids, scores = np.zeros((count, width), np.int32), np.zeros((count, width), np.float32)
        counts = np.zeros(count, np.int32)
        answers = held.struct(
            "Choices", ids=_pointer(ids), scores=_pointer(scores), counts=_pointer(counts), width=width
        )
        self._call("t5_advance", asked, steps, _flag(interrupt), answers)
        return Choices(ids, scores, counts)

    def decode(self, rows: Rows, searches: Searches, rules: TokenRules, until: Until) -> np.ndarray:
        count, held = len(rows.handles), _Held()
        for written in (rows.parents, rows.lengths, rows.tokens):
            held.in_place(written, np.int32, count)
        outcomes = np.zeros(count, np.int32)
        self._call(
            "t5_decode",
            held.rows(rows, self._architecture.vocab_size),
            held.searches(searches, rules, count),
            held.struct("Until", **until._asdict() | {"interrupt": _flag(until.interrupt)}),
            _pointer(outcomes),
        )
        return outcomes

    def force(self, handles: np.ndarray, start: int, targets: np.ndarray, lengths: np.ndarray) -> Forced:
        checks.within("the start id", np.array([start]), 0, self._architecture.vocab_size - 1)
        held, found = _Held(), Forced(np.empty(len(targets), np.float32), np.empty(len(targets), np.int32))
        arguments = held.array(handles, np.int32, len(lengths)), start, held.sequences(targets, lengths)
        self._call("t5_force", *arguments, _pointer(found.log_probs), _pointer(found.top_ids))
        return found

    def release(self, handles: np.ndarray) -> None:
        held = _Held()
        self._call("t5_release", held.array(handles, np.int32, len(handles)), len(handles))

    def share_threads(self) -> int:
        self._call("t5_share_threads")
        return self._threads

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        self._call("t5_set_capacity", capacity)

    def tally(self) -> collections.Counter[str]:
        """The output projection's work so far: see `Tally` in c/t5.h."""
        if self._model is None:
            raise BackendError("the model is closed")
        tally = self._library.t5_tally(self._model)
        return collections.Counter({name: getattr(tally, name) for name in dir(tally)})

    def close(self) -> None:
        self._model = None
        self._free()

    def _open(self, description: Description) -> Any:
        cap = os.environ.get(ISA_VARIABLE, "").strip().lower()
        if cap and cap not in INSTRUCTION_SETS:
            raise BackendError(f"{ISA_VARIABLE} cannot be {cap!r}: choose from {', '.join(INSTRUCTION_SETS)}")
        opened, small, held = ffi.new("Model **"), ffi.new("Model **"), _Held()

        def load(architecture: Architecture, arrays: dict[str, np.ndarray], model: Any) -> None:
            tensors = [held.tensor(name, values)[0] for name, values in arrays.items()]
            arguments = held.architecture(architecture), tensors, len(tensors), cap.encode()
            self._check(self._library.t5_open(*arguments, self._threads, model))

        try:
            with description.weights.opened() as weights:
                load(description.architecture, weights.arrays, opened)
                if draft := description.draft:
                    index = dataclasses.replace(description.weights, index=draft.index)
                    load(draft.architecture, index.views(weights.content), small)
            if draft:
                # Given up first: Ctrl-C is raised as the call returns, when the model has come to own it.
                given, small[0] = small[0], ffi.NULL
                self._check(self._library.t5_take_draft(opened[0], given))
        except BaseException:  # The file's hash is known only once it is loaded.
            for model in filter(None, (opened[0], small[0])):
                self._library.t5_close(model)
            raise
        return opened[0]

    def _checked(self, adapters: np.ndarray | None) -> np.ndarray | None:
        """To the library, one that it lacks would be one that changes nothing."""
        if adapters is not None:
            checks.within("an adapter", adapters, 0, self._adapter_count)
        return adapters

    def _call(self, function: str, *arguments: Any) -> None:
        if (model := self._model) is None:
            raise BackendError("the model is closed")
        self._check(getattr(self._library, function)(model, *arguments))

    def _check(self, status: int) -> None:
        if status:
            raise _ERRORS[ffi.typeof("Status").elements[status]](_text(self._library.t5_error()))


def _rows_for_a_lane(weight_bytes: int, threads: int) -> int:
    """Each lane reads all the weights at every step, so fewer rows had better share one, and its team.

    Microseconds a token in int8 on two cores of a Zen 5, as one lane / as two:

        rows       16         32         64         128        256
        T5-Small   146 / 187  101 / 98   89 / 85               91 / 82
        T5-Base    340 / 823  275 / 463  297 / 304  280 / 245  248 / 223

    Many cores each get less of the memory's bandwidth. That has not been measured.
    """
    if weight_bytes <= _CACHED_WEIGHT_BYTES:
        return 24
    return 64 if threads <= 8 else 128


class _Held(list[Any]):
    """Makes the library's arguments, and keeps them alive, which a pointer inside a struct does not."""

    def struct(self, struct: str, /, **fields: Any) -> Any:
        kind, names = _layout(struct)
        if len(fields) != len(names):  # cffi refuses an unknown field, but would fill a missing one with 0.
            raise TypeError(f"t5.h and its caller differ on {struct}: {sorted(fields.keys() ^ names)}")
        self.append(made := ffi.new(kind, fields))
        return made

    def array(self, values: np.ndarray, dtype: Any, *shape: int) -> Any:
        if values.shape != shape:
            raise ValueError(f"an array has the shape {values.shape}, where {shape} is needed")
        self.append(made := ffi.from_buffer(_ARRAYS[dtype], np.ascontiguousarray(values, dtype)))
        return made

    def in_place(self, values: np.ndarray, dtype: Any, *shape: int) -> Any:
        """Of an array that the library may write, and that the caller keeps alive."""
        if values.shape != shape or values.dtype != dtype:
            raise ValueError(f"an array is {values.dtype} {values.shape}, not {np.dtype(dtype)} {shape}")
        return ffi.from_buffer(_ARRAYS[dtype], values, require_writable=True)

    def spec(self, struct: str, source: Any, /, **special: Any) -> Any:
        """The struct's other fields are the attributes of `source` that have their names."""
        fields = {name: getattr(source, name) or 0 for name in _layout(struct)[1] - set(special)} | special
        if wide := [name for name, x in fields.items() if isinstance(x, int) and not -(2**31) <= x < 2**31]:
            raise ValueError(f"{min(wide)} is out of range")
        return self.struct(struct, **fields)

    def architecture(self, architecture: Architecture) -> Any:
        ids = {name: getattr(architecture, name) for name in ("positionless_id", "own_vector_id")}
        return self.spec(
            "Architecture",
            architecture,
            encoder=self.stack(architecture.encoder),
            decoder=self.stack(architecture.decoder),
            activation=_constant(architecture.activation),
            subtracts_mean=architecture.norm == "layer",
            **{name: -1 if value is None else value for name, value in ids.items()},
        )

    def stack(self, stack: StackSpec) -> Any:
        if not stack.layers:
            return {}  # Zeros.
        first, buckets = stack.layers[0], stack.layers[0].buckets
        self.append(layers := ffi.new("AttentionSpec[]", list(map(self.attention, stack.layers))))
        return self.spec(
            "StackSpec",
            stack,
            layers=layers,
            depth=len(layers),
            has_buckets=bool(buckets),
            position_bias_per_layer=bool(buckets and buckets.per_layer),
            position_reach=buckets.reach if buckets else 0,
            **{name: getattr(first, name) or 0 for name in ("num_heads", "kv_heads", "d_kv", "global_block")},
        )[0]

    def attention(self, layer: AttentionSpec) -> Any:
        before, after = (min(side, MAX_LENGTH) for side in layer.window or (MAX_LENGTH, MAX_LENGTH))
        base, factor = (layer.rotary.base, layer.rotary.factor) if layer.rotary else (0, 0)
        special = {"before": before, "after": after, "rotary_base": float(base), "rotary_factor": factor}
        return self.spec("AttentionSpec", layer, **special)[0]

    def tensor(self, name: str, values: np.ndarray) -> Any:
        text, content = ffi.new("char[]", name.encode()), ffi.from_buffer(np.ascontiguousarray(values))
        self += text, content
        rows, columns, kind = len(values), math.prod(values.shape[1:]), _constant(values.dtype.name)
        return self.struct("Tensor", name=text, values=content, rows=rows, columns=columns, type=kind)

    def sequences(self, ids: np.ndarray, lengths: np.ndarray, adapters: np.ndarray | None = None) -> Any:
        return self.struct(
            "Sequences",
            ids=self.array(ids, np.int32, len(ids)),
            lengths=self.array(lengths, np.int32, len(lengths)),
            size=len(ids),
            count=len(lengths),
            adapters=ffi.NULL if adapters is None else self.array(adapters, np.int32, len(lengths)),
        )

    def rows(self, rows: Rows, vocab_size: int) -> Any:
        count = len(rows.handles)
        return self.struct(
            "Rows",
            handles=self.array(rows.handles, np.int32, count),
            slots=self.array(rows.slots, np.int32, count),
            parents=self.array(rows.parents, np.int32, count),
            lengths=self.array(rows.lengths, np.int32, count),
            tokens=self.array(rows.tokens, np.int32, count),
            candidates=self.array(rows.candidates, np.int32, count),
            scored=self.array(rows.scored, np.int32, count),
            stops=self.array(rows.stops, np.int32, len(rows.stops)),
            count=count,
            stop_count=len(rows.stops),
            renormalizes=rows.renormalizes,
            edits=ffi.NULL if rows.edits is None else self.edits(rows.edits, count, vocab_size),
            sampling=ffi.NULL if rows.sampling is None else self.sampling(rows.sampling, count),
        )

    def ragged(self, lists: Ragged, rows: int) -> Any:
        size = len(lists.ids)
        starts, ids = self.array(lists.starts, np.int32, rows + 1), self.array(lists.ids, np.int32, size)
        return self.struct("Ragged", starts=starts, ids=ids, size=size)[0]

    def edits(self, edits: Edits, rows: int, vocab_size: int) -> Any:
        masks = len(edits.masks)
        return self.struct(
            "Edits",
            biased=self.ragged(edits.biased, rows),
            penalized=self.ragged(edits.penalized, rows),
            biases=self.array(edits.biases, np.float32, len(edits.biased.ids)),
            penalties=self.array(edits.penalties, np.float32, rows),
            mask_of=self.array(edits.mask_of, np.int32, rows),
            masks=self.array(edits.masks, np.uint32, masks, -(-vocab_size // 32)) if masks else ffi.NULL,
            mask_count=masks,
        )

    def searches(self, searches: Searches, rules: TokenRules, rows: int) -> Any:
        lines, width = searches.ids.shape
        arrays = {
            name: self.in_place(
                getattr(searches, name), dtype, *((lines, width) if name in _TABLES else (rows,))
            )
            for name, dtype in _arrays_of("Searches").items()
        }
        return self.struct("Searches", **arrays, rules=self.rules(rules), lines=lines, width=width)

    def rules(self, rules: TokenRules) -> Any:
        def ids(values: np.ndarray) -> Any:
            return self.array(values, np.int32, len(values)), len(values)

        count = len(rules.biases)
        return self.struct(
            "TokenRules",
            forced_last=ids(rules.forced_last),
            banned_first=ids(rules.banned_first),
            unknown=ids(rules.unknown),
            sequences=self.ragged(rules.sequences, count),
            biases=self.array(rules.biases, np.float32, count),
            sequence_count=count,
            is_mesh=rules.is_mesh,
        )[0]

    def sampling(self, sampling: Sampling, rows: int) -> Any:
        steps = sampling.uniforms.shape[-1]
        return self.struct(
            "Sampling",
            temperatures=self.array(sampling.temperatures, np.float32, rows),
            cuts=self.array(np.stack([sampling.cuts[name] for name in CUTS], 1), np.float32, rows, len(CUTS)),
            cut_count=len(CUTS),
            uniforms=self.array(sampling.uniforms, np.float64, rows, steps),
            uniform_count=steps,
        )


@functools.cache
def _layout(struct: str) -> tuple[Any, frozenset[str]]:
    """The type of a pointer to the struct, and the names of its fields."""
    pointer = ffi.typeof(f"{struct} *")
    return pointer, frozenset(name for name, _ in pointer.item.fields)


@functools.cache
def _arrays_of(struct: str) -> dict[str, Any]:
    """The dtype of each of its fields that is a pointer."""
    dtypes = {kind.item: dtype for dtype, kind in _ARRAYS.items()}
    fields = ffi.typeof(struct).fields
    return {name: dtypes[field.type.item] for name, field in fields if field.type.kind == "pointer"}


def _flag(interrupt: np.ndarray | None) -> Any:
    if interrupt is not None and (interrupt.dtype != np.int32 or not interrupt.size):
        raise ValueError("interrupt must hold an int32")
    return ffi.NULL if interrupt is None else _pointer(interrupt)


def _pointer(values: np.ndarray) -> Any:
    """To the array itself, which the library may write."""
    return ffi.from_buffer(_ARRAYS[values.dtype.type], values)


def _constant(name: str) -> int:
    return getattr(library.load(), f"T5_{name.upper()}")


def _text(characters: Any) -> str:
    return ffi.string(characters).decode(errors="replace")
