"""Reads what torch.save() pickled, without torch, and without importing or calling anything that it names."""

import dataclasses
import pickle
from typing import IO, Any

from t5_export.models.base import Shape

# Each storage class, with its type and the bytes of one element.
_STORAGES = {
    "DoubleStorage": ("float64", 8),
    "FloatStorage": ("float32", 4),
    "HalfStorage": ("float16", 2),
    "BFloat16Storage": ("bfloat16", 2),
    "LongStorage": ("int64", 8),
    "IntStorage": ("int32", 4),
    "ShortStorage": ("int16", 2),
    "CharStorage": ("int8", 1),
    "ByteStorage": ("uint8", 1),
    "UntypedStorage": ("uint8", 1),
    "BoolStorage": ("bool", 1),
    "ComplexFloatStorage": ("complex64", 8),
    "ComplexDoubleStorage": ("complex128", 16),
    "QInt8Storage": ("qint8", 1),
    "QUInt8Storage": ("quint8", 1),
    "QInt32Storage": ("qint32", 4),
}


@dataclasses.dataclass(frozen=True)
class Storage:
    key: str
    dtype: str
    item_bytes: int


@dataclasses.dataclass(frozen=True)
class PickledTensor:
    storage: Storage
    offset: int  # In elements, as the strides are.
    shape: Shape
    strides: Shape

    def __setstate__(self, state: Any) -> None:
        raise pickle.UnpicklingError("it alters a tensor's description")


class Inert(dict):
    """Stands for every other class, function and object. It keeps items, so any mapping can be read."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *arguments: Any, **keywords: Any) -> "Inert":
        return Inert()

    def _ignore(self, value: Any) -> None:
        pass

    __setstate__ = append = extend = add = _ignore


def _ordered_dict(pairs: Any = ()) -> Inert:
    """Python 2 pickled the items as an argument."""
    found = Inert()
    found.update(pairs)
    return found


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, *ignored: Any) -> PickledTensor:
    is_sound = all(type(number) is int and number >= 0 for number in (offset, *shape, *strides))
    if not (is_sound and isinstance(storage, Storage) and len(shape) == len(strides)):
        raise pickle.UnpicklingError("a tensor's description makes no sense")
    return PickledTensor(storage, offset, tuple(shape), tuple(strides))


def _parameter(tensor: Any, *ignored: Any) -> Any:
    return tensor


def _tensor_subclass(rebuild: Any, kind: Any, arguments: Any, state: Any) -> Any:
    return _tensor(*arguments) if rebuild is _tensor else Inert()


_KNOWN = {
    "collections.OrderedDict": _ordered_dict,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type_v2": _tensor_subclass,
}


# The C unpickler sizes its memo by a number in the file, so one damaged byte can take all memory.
class Unpickler(pickle._Unpickler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, encoding="utf-8", errors="replace")
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "torch" and name in _STORAGES:
            return _STORAGES[name]
        # A class of its own, since a pickle can set a class's attributes.
        return _KNOWN.get(f"{module}.{name}") or type("Inert", (Inert,), {})

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] != "storage":
            return reference[1]  # The format before torch 1.6 keeps the source of a module's class here.
        _, kind, key, _device, _count, *view = reference
        if any(view):
            raise pickle.UnpicklingError("it was saved before torch 0.4")
        return self.storages.setdefault(str(key), Storage(str(key), *kind))
