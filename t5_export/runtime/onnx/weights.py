"""An export's weight file: checked as it is loaded, and never read again afterwards.

Left to itself ONNX Runtime maps the file, so that changing it would change a running model's answers,
and shortening it would end the process.
"""

import concurrent.futures
import contextlib
import json
import math
import mmap
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import versions
from .config import WEIGHTS_FILE, Config


class DamagedWeights(OSError):
    pass


class Weights:
    def __init__(self, directory: str, config: Config) -> None:
        self._path = os.path.abspath(os.path.join(directory, WEIGHTS_FILE))
        self._identity = _identity(os.stat(self._path))
        self.size, self.may_saturate = self._identity[0], config.may_saturate
        self._manifest = os.path.join(directory, versions.MANIFEST)
        self._shared: dict[str, Any] = {}
        self.arrays = {name: self._read(*place) for name, place in config.arrays.items()}

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        """Compares the file with the manifest's hash while the body loads it, which hides the cost."""
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            check = pool.submit(self._check)
            try:
                yield
            finally:
                check.result()

    @contextlib.contextmanager
    def lent_to(self, options: Any) -> Iterator[None]:
        """A session made in the body copies what it needs, and shares the arrays that are here already."""
        import onnxruntime

        for name, array in self.arrays.items():
            if name not in self._shared:
                self._shared[name] = onnxruntime.OrtValue.ortvalue_from_numpy(array)
            options.add_initializer(name, self._shared[name])
        with open(self._path, "rb") as stream:
            if _identity(os.fstat(stream.fileno())) != self._identity:
                raise DamagedWeights(f"{self._path} has changed since the model was loaded")
            if not hasattr(options, "add_external_initializers_from_files_in_memory"):
                folder = os.path.dirname(self._path)
                options.add_session_config_entry(
                    "session.model_external_initializers_file_folder_path", folder
                )
                yield
                return
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY) as content:
                options.add_external_initializers_from_files_in_memory([WEIGHTS_FILE], [content], [self.size])
                yield

    def _read(self, offset: int, dtype: str, shape: list[int]) -> np.ndarray:
        values = np.fromfile(self._path, dtype, math.prod(shape), offset=offset)
        if values.size < math.prod(shape):
            raise DamagedWeights(f"{self._path} is cut short")
        return values.reshape(shape)

    def _check(self) -> None:
        if not os.path.exists(self._manifest):  # An export is verified before it gets one.
            return
        with open(self._manifest, encoding="utf-8-sig") as text:
            recorded = json.load(text).get("files", {}).get(WEIGHTS_FILE)
        if recorded is not None and versions.sha256(self._path, versions.LocalFiles()) != recorded:
            raise DamagedWeights(f"{self._path} is damaged: it does not have the hash in the manifest")


def _identity(found: os.stat_result) -> tuple[int, int, int]:
    return found.st_size, found.st_ino, found.st_mtime_ns
