"""Lists the tensors of a PyTorch file: a zip archive, or from before torch 1.6 pickles and then values."""

import dataclasses
import io
import math
import struct
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from t5_export.errors import InputError
from t5_export.models.base import LazyTensor
from t5_export.sources.formats import inert_pickle
from t5_export.sources.formats.inert_pickle import PickledTensor
from t5_export.sources.formats.stored_tensor import FLOAT_TYPES, StoredTensor, refuse_type
from t5_export.system import files

# Where training loops put the weights, beside the optimizer and the epoch.
_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "module", "model_state", "net", "weights")
_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and the extra field that follow.
_COUNT_BYTES = 8


@dataclasses.dataclass(frozen=True)
class _Place:
    start: int
    size: int
    member: str | None = None  # Where the values are compressed. `start` then counts within this member.


@dataclasses.dataclass(frozen=True)
class _Compressed:
    stored: StoredTensor
    member: str

    def __call__(self) -> np.ndarray:
        path = self.stored.path
        try:
            with files.open_binary(path) as stream, zipfile.ZipFile(stream) as archive:
                content = archive.read(self.member)
        except (OSError, zipfile.BadZipFile, zlib.error) as error:
            raise _damaged(path, str(error)) from error
        return self.stored.values_in(content[self.stored.offset :][: self.stored.byte_count])


def read(path: str) -> dict[str, LazyTensor]:
    is_archive, size = files.first_bytes(path, 2) == b"PK", files.size(path)
    try:
        with files.open_binary(path) as stream:
            content, places = _read_archive(stream) if is_archive else _read_old_format(stream)
    # A damaged pickle can fail in almost any way.
    except Exception as error:
        raise _damaged(path, str(error).partition("\n")[0][:120] or "it ends early") from error
    tensors = {}
    for name, tensor in _weights(content, path).items():
        storage = tensor.storage
        if storage.dtype not in FLOAT_TYPES:
            raise refuse_type(path, name, storage.dtype)
        place, skipped = places.get(storage.key, _Place(0, 0)), tensor.offset * storage.item_bytes
        strides = None if _is_in_row_order(tensor) else tensor.strides
        stored = StoredTensor(path, place.start + skipped, storage.dtype, tensor.shape, strides)
        if skipped + stored.byte_count > place.size or (not place.member and place.start + place.size > size):
            raise _damaged(path, f"{name} lies beyond its end")
        load = _Compressed(stored, place.member) if place.member else stored
        tensors[name] = LazyTensor(f"{name} in {path}", tensor.shape, load)
    return tensors


def _is_in_row_order(tensor: PickledTensor) -> bool:
    return all(stride == math.prod(tensor.shape[axis + 1 :]) for axis, stride in enumerate(tensor.strides))


def _read_archive(stream: IO[bytes]) -> tuple[Any, dict[str, _Place]]:
    with zipfile.ZipFile(stream) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "data.pkl" not in members:
            raise ValueError("it has no data.pkl")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("a big-endian machine wrote it")
        content = inert_pickle.Unpickler(io.BytesIO(archive.read(members["data.pkl"]))).load()
    places = {
        name.removeprefix("data/"): _place_of(member, stream)
        for name, member in members.items()
        if name.startswith("data/")
    }
    return content, places


def _place_of(member: zipfile.ZipInfo, stream: IO[bytes]) -> _Place:
    if member.compress_type != zipfile.ZIP_STORED:
        return _Place(0, member.file_size, member.filename)
    stream.seek(member.header_offset)
    lengths = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))
    return _Place(member.header_offset + _ZIP_HEADER.size + sum(lengths), member.file_size)


def _read_old_format(stream: IO[bytes]) -> tuple[Any, dict[str, _Place]]:
    def next_object() -> Any:
        return inert_pickle.Unpickler(stream).load()

    if next_object() != _OLD_FORMAT_MAGIC:
        raise ValueError("it does not begin as one")
    _version, _machine = next_object(), next_object()
    unpickler = inert_pickle.Unpickler(stream)
    content, places = unpickler.load(), {}
    for key in next_object():
        if len(count := stream.read(_COUNT_BYTES)) < _COUNT_BYTES:
            raise EOFError
        size = int.from_bytes(count, "little") * unpickler.storages[key].item_bytes
        places[key] = _Place(stream.tell(), size)
        stream.seek(size, io.SEEK_CUR)
    return content, places


def _weights(content: Any, path: str) -> dict[str, PickledTensor]:
    def holds_tensors(value: Any) -> bool:
        return (
            isinstance(value, Mapping)
            and sum(isinstance(x, PickledTensor) for x in value.values()) > len(value) / 2
        )

    if isinstance(content, Mapping):
        nested = [key for key, value in content.items() if holds_tensors(value)]
        chosen = [key for key in _WEIGHT_KEYS if key in nested][:1] or nested
        if len(chosen) > 1:
            raise InputError(
                f"{path} holds several sets of tensors: {', '.join(map(str, chosen))}.\n"
                "Save the one to export under the key state_dict."
            )
        if chosen or holds_tensors(content):
            weights = content[chosen[0]] if chosen else content
            return {str(name): value for name, value in weights.items() if isinstance(value, PickledTensor)}
    raise InputError(f"{path} holds no model weights.\nGive a file that holds a model's state_dict().")


def _damaged(path: str, cause: str) -> InputError:
    return InputError(
        f"{path} is truncated, damaged or not a PyTorch file ({cause}).\n"
        "Copy or download it again. If training is still writing it, wait."
    )
