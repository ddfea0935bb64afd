"""Lists the Zarr arrays that TensorStore wrote: a directory for each, or all in one OCDBT database.

Only names are taken from a checkpoint. Its own specs could point TensorStore at any path or host.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from t5_export.errors import InputError
from t5_export.models.base import LazyTensor
from t5_export.sources.formats.stored_tensor import FLOAT_TYPES, refuse_type
from t5_export.system import packages

_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}  # By the file that describes an array.
_OLD_BFLOAT16 = "uint16"  # Before TensorStore had that type.


@dataclasses.dataclass(frozen=True)
class ZarrArray:
    directory: str
    name: str
    driver: str

    def __call__(self, part: Any = ...) -> np.ndarray:
        with _explained(f"{self.name} in {self.directory}"):
            values = self.opened()[part].read().result()
        return values.view(ml_dtypes.bfloat16) if values.dtype.name == _OLD_BFLOAT16 else values

    def opened(self) -> Any:
        # By default, a chunk that is missing would be read as zeros.
        spec = {"driver": self.driver, "path": self.name, "fill_missing_data_reads": False}
        return _library().open(spec | {"kvstore": _store(self.directory)}, read=True, open=True).result()


def read(directory: str, is_wanted: Callable[[str], object]) -> dict[str, LazyTensor]:
    directory, tensors = os.path.abspath(directory), {}
    for name, driver in _arrays_in(directory):
        if not is_wanted(name):
            continue
        array, label = ZarrArray(directory, name, driver), f"{name} in {directory}"
        with _explained(label):
            opened = array.opened()
        if opened.dtype.name not in (*FLOAT_TYPES, _OLD_BFLOAT16):
            raise refuse_type(directory, name, opened.dtype.name)
        tensors[name] = LazyTensor(label, tuple(opened.shape), array)
    return tensors


def _arrays_in(directory: str) -> list[tuple[str, str]]:
    if _is_one_database(directory):
        with _explained(directory):
            keys = [
                key.decode() for key in _library().KvStore.open(_store(directory)).result().list().result()
            ]
    else:
        keys = [f"{name}/{mark}" for name in sorted(os.listdir(directory)) for mark in _DRIVERS]
        keys = [key for key in keys if os.path.exists(os.path.join(directory, key))]
    parts = (key.rpartition("/") for key in keys)
    return [(name, _DRIVERS[last]) for name, _, last in parts if last in _DRIVERS]


def _is_one_database(directory: str) -> bool:
    return os.path.exists(os.path.join(directory, "manifest.ocdbt"))


def _store(directory: str) -> dict[str, Any]:
    plain = {"driver": "file", "path": os.path.join(directory, "")}
    return {"driver": "ocdbt", "base": plain} if _is_one_database(directory) else plain


def _library() -> Any:
    return packages.import_extra("tensorstore", "t5x", "A T5X checkpoint")


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        cause = str(error).partition(" [")[0][:300]
        raise InputError(
            f"{what} is incomplete or damaged ({cause}).\n"
            "Copy the whole step again, with its hidden .zarray files. If training is still writing it, wait."
        ) from error
