"""weights.bin and its index. The file is checked as it is loaded, and never read again afterwards.

Tensors have `Architecture.tensors`' names, fused as its specs say, with heads padded to `head_size`.

| name | holds |
|---|---|
| `NAME` | float32: a matrix [in, out], a token table [token, width], or a vector |
| `NAME.int8` | the same as levels. Times 127 x `NAME.scales`, one for each column or token, they are the weights |
| `NAME.int4` | [out, in / 32, 16]: levels plus 8, two to a byte, the low one first. `NAME.scales` is [out x in / 32] |
| `NAME.balance` | multiplies the matrix's input |
| `NAME.unbalance` | multiplies a token's vector, or the encoder's states where they leave the model |
| `...position_bias` | [2 x reach + 1, heads], by key position less query position. The decoder's future is masked, and no window is |
| `...global_bias` | the same, by global token less the query's block |
| `NAME.owners` | int32, a row for each adapter that has its own copy of a small tensor: its number, from 1. For a matrix, a row for each update of some columns: the adapter, the first column, the columns, the rank, and whether it is affine |
| `NAME.adapted` | float32, end to end for those rows: the copy; or down [rank, in], up [rank, columns] and, if it is affine, gains and shifts [2, columns]. The product becomes gains x (product + bias) + shifts + input @ down.T @ up |

The logit scale is part of `decoder.final_norm`.
"""  # noqa: E501

import contextlib
import dataclasses
import math
import mmap
import os
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np

from .. import versions
from ..versions import WEIGHTS_FILE

INT4_BLOCK = 32
OWNERS, ADAPTED = ".owners", ".adapted"
_TYPES = ("float32", "int8", "uint8", "int32")


class DamagedWeights(OSError):
    pass


@dataclasses.dataclass(frozen=True)
class Entry:
    role: str  # The value of a `Role`, "scales", "factors" or "adapters".
    type: str
    shape: tuple[int, ...]
    offset: int
    order: Literal["C", "F"] = "C"  # As in NumPy.


class Opened(NamedTuple):
    content: mmap.mmap  # The whole file.
    arrays: dict[str, np.ndarray]  # Views of it. Copy whatever must outlive the `with`.


@dataclasses.dataclass(frozen=True)
class Weights:
    directory: str
    index: Mapping[str, Entry]
    hashes: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Of the files, as they were loaded.

    @property
    def path(self) -> str:
        return os.path.join(self.directory, WEIGHTS_FILE)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Opened]:
        with versions.Contents(self.directory, self.hashes).checking_weights():
            content = self._mapped()
            yield Opened(content, self.views(content))

    def views(self, content: mmap.mmap) -> dict[str, np.ndarray]:
        return {name: self._view(content, name) for name in self.index}

    def read(self, name: str) -> np.ndarray:
        """A copy of one tensor. Only `opened` checks the file."""
        return self._view(self._mapped(), name).copy()

    def copies(self, name: str) -> dict[int, np.ndarray]:
        """Of a tensor that is no matrix, by the numbers of the adapters that have their own."""
        if name + OWNERS not in self.index:
            return {}
        values = self.read(name + ADAPTED).reshape(-1, *self.index[name].shape)
        return dict(zip(self.read(name + OWNERS)[:, 0].tolist(), values, strict=True))

    def _mapped(self) -> mmap.mmap:
        with open(self.path, "rb") as stream:
            if not os.fstat(stream.fileno()).st_size:
                raise DamagedWeights(f"{self.path} is cut short")
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)

    def _view(self, content: mmap.mmap, name: str) -> np.ndarray:
        entry = self.index[name]
        if entry.type not in _TYPES or min(entry.offset, *entry.shape) < 0 or entry.offset % 4:
            raise DamagedWeights(f"the index of {self.path} is damaged at {name}")
        count = math.prod(entry.shape)
        if entry.offset + count * np.dtype(entry.type).itemsize > len(content):
            raise DamagedWeights(f"{self.path} is cut short")
        return np.frombuffer(content, entry.type, count, entry.offset).reshape(entry.shape, order=entry.order)


def role_of(name: str, roles: Mapping[str, str]) -> str | None:
    """Of a tensor in the file, given those of `Architecture.fused_roles`."""
    owner, _, suffix = name.rpartition(".")
    if name in roles or owner not in roles:
        return roles.get(name)
    if name.endswith((OWNERS, ADAPTED)):
        return "adapters"
    return {"scales": "scales", "balance": "factors", "unbalance": "factors"}.get(suffix, roles[owner])
