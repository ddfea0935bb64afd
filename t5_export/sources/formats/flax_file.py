"""Lists the arrays of a file that Flax serialized: nested msgpack maps, with an extension type for arrays."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from t5_export.errors import InputError
from t5_export.models.base import LazyTensor, Shape
from t5_export.sources.formats.stored_tensor import FLOAT_TYPES, StoredTensor
from t5_export.system import files, packages

Path = tuple[str, ...]

_ARRAY_CODE = 1
_SPLIT_MARK = "__msgpack_chunked_array__"  # Flax splits an array of over 1 GiB into flat parts.
_MOST_LEAF_BYTES = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class _Joined:
    parts: tuple[StoredTensor, ...]
    shape: Shape

    def __call__(self) -> np.ndarray:
        return np.concatenate([part() for part in self.parts]).reshape(self.shape)


def read(path: str) -> dict[Path, LazyTensor]:
    """The arrays of floats, by their keys. The file is passed through once, an array at a time."""
    msgpack = packages.import_extra("msgpack", "t5x", f"Reading {path}")
    files.refuse_lfs_pointer(path)

    def header(code: int, content: bytes) -> StoredTensor | None:
        if code != _ARRAY_CODE:
            return None
        shape, dtype, values = msgpack.unpackb(content)
        if dtype not in FLOAT_TYPES:
            return None
        stored = StoredTensor(path, 0, dtype, tuple(map(int, shape)))
        if stored.byte_count != len(values) or min(shape, default=0) < 0:
            raise ValueError("an array's values do not fill its shape")
        return stored

    try:
        with files.open_binary(path) as stream:
            unpacker = msgpack.Unpacker(stream, ext_hook=header, max_buffer_size=_MOST_LEAF_BYTES)
            leaves = dict(_leaves(unpacker, unpacker.read_map_header(), ()))
        return dict(_arrays(leaves, path))
    except (OSError, ValueError, TypeError, LookupError, RecursionError, msgpack.UnpackException) as error:
        raise InputError(
            f"{path} is truncated, damaged or not a Flax file ({error or 'it ends early'}).\n"
            "Copy or download it again. If training is still writing it, wait."
        ) from error


def _leaves(unpacker: Any, count: int, above: Path) -> Iterator[tuple[Path, Any]]:
    for _ in range(count):
        keys = (*above, str(unpacker.unpack()))
        try:
            inner_count = unpacker.read_map_header()
        except ValueError:
            leaf = unpacker.unpack()
            if isinstance(leaf, StoredTensor):  # Its values are the last bytes that were read.
                leaf = dataclasses.replace(leaf, offset=unpacker.tell() - leaf.byte_count)
            yield keys, leaf
        else:
            yield from _leaves(unpacker, inner_count, keys)


def _arrays(leaves: dict[Path, Any], path: str) -> Iterator[tuple[Path, LazyTensor]]:
    def listed(owner: Path, key: str) -> tuple[Any, ...]:
        return tuple(leaf for keys, leaf in leaves.items() if keys[:-1] == (*owner, key))

    for keys, leaf in leaves.items():
        if keys[-1] == _SPLIT_MARK and all(parts := listed(keys[:-1], "chunks")):
            keys, leaf = keys[:-1], _Joined(parts, listed(keys[:-1], "shape"))
            if sum(math.prod(part.shape) for part in parts) != math.prod(leaf.shape):
                raise ValueError("an array's parts do not fill its shape")
        elif not isinstance(leaf, StoredTensor) or (*keys[:-2], _SPLIT_MARK) in leaves:
            continue
        yield keys, LazyTensor(f"{'/'.join(keys)} in {path}", leaf.shape, leaf)
