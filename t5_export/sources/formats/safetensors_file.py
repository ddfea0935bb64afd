"""Lists the tensors of a safetensors file.

The format is a JSON header and raw values. Its library maps the whole file and opens no URL.
"""

import json

from t5_export.errors import InputError
from t5_export.models.base import LazyTensor
from t5_export.sources.formats.stored_tensor import StoredTensor, refuse_type
from t5_export.system import files

_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_LENGTH_BYTES = 8


def read(path: str) -> dict[str, LazyTensor]:
    length = int.from_bytes(files.first_bytes(path, _LENGTH_BYTES), "little")
    start, size = _LENGTH_BYTES + length, files.size(path)
    damaged = InputError(f"{path} is not a safetensors file, or its header is damaged.\nCopy it again.")
    if length > files.MAX_CONFIG_BYTES:
        raise damaged
    if start > size:
        raise _truncated(path, size, start)
    tensors, end = {}, start
    try:
        for name, entry in json.loads(files.first_bytes(path, start)[_LENGTH_BYTES:]).items():
            if name == "__metadata__":
                continue
            if entry["dtype"] not in _TYPES:
                raise refuse_type(path, name, entry["dtype"])
            (first, last), shape = entry["data_offsets"], tuple(entry["shape"])
            if not all(isinstance(number, int) and number >= 0 for number in (first, last, *shape)):
                raise damaged
            stored = StoredTensor(path, start + first, _TYPES[entry["dtype"]], shape)
            if stored.byte_count != last - first:
                raise damaged
            tensors[name], end = LazyTensor(f"{name} in {path}", shape, stored), max(end, start + last)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise damaged from error
    if end > size:
        raise _truncated(path, size, end)
    return tensors


def _truncated(path: str, size: int, needed: int) -> InputError:
    return InputError(
        f"{path} is truncated: it has {size:,} bytes, and its header calls for {needed:,}.\n"
        "Copy or download it again. If training is still writing it, wait."
    )
