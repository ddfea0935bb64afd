"""Names an export in a way that another process can follow, and lets each process load it only once."""

import dataclasses
import hashlib
import json
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from t5_export.artifacts import layout, manifest
from t5_export.errors import InputError
from t5_export.runtime import versions
from t5_export.runtime.api.calls import Placement
from t5_export.system import files
from t5_export.tf_files import names

_Loaded = TypeVar("_Loaded")

_VARIABLES_INDEX = "variables/variables.index"


def fingerprint(version: str) -> str:
    """The same for any copy of an export, and different for another export at the same path."""
    if record := manifest.read(version):
        facts: Mapping[str, Any] = record["files"]
    else:  # Someone else's SavedModel, whose index has a checksum of each variable.
        paths = {name: os.path.join(version, name) for name in (*names.GRAPHS, _VARIABLES_INDEX)}
        facts = {name: versions.sha256(path, files) for name, path in paths.items() if files.exists(path)}
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class Reference:
    version: str  # Absolute.
    placement: Placement
    fingerprint: str

    @classmethod
    def to(cls, version: str, placement: Placement) -> "Reference":
        # A link such as `latest` may point elsewhere by the time a worker follows it.
        absolute = version if files.is_remote(version) else os.path.realpath(version)
        return cls(absolute, placement, fingerprint(version))

    def check(self) -> None:
        advice = "Every worker needs the same export at the same path: use a shared disk, or copy it there."
        if not layout.is_complete(self.version):
            raise InputError(f"a worker found no export at {self.version}.\n{advice}")
        if fingerprint(self.version) != self.fingerprint:
            raise InputError(f"a worker found another export at {self.version} than was loaded.\n{advice}")


class OncePerProcess(Generic[_Loaded]):
    def __init__(self, load: Callable[[Reference], _Loaded]) -> None:
        self._load = load
        self._start()
        os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        # A forked child lacks the threads of its parent's models, so it can neither use nor free them.
        self._inherited = dict(vars(self))
        self._lock = threading.Lock()
        self._loaded: dict[str, _Loaded] = {}

    def get(self, reference: Reference) -> _Loaded:
        key = repr(reference)  # Providers may be lists and dictionaries, which have no hash.
        with self._lock:
            if key not in self._loaded:
                reference.check()
                self._loaded[key] = self._load(reference)
            return self._loaded[key]
