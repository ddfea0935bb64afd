"""Finds the user's gin files and reads them, includes and all, as plain statements."""

import importlib.util
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from t5_export.errors import InputError
from t5_export.sources.formats import gin_syntax
from t5_export.sources.formats.gin_syntax import Binding, Include, Statement
from t5_export.sources.mesh import bindings as mesh_bindings
from t5_export.sources.mesh import operative_config
from t5_export.system import files, progress

_MAX_INCLUDES = 200
# Gin puts this heading above each configurable of a config that it writes.
_SECTION_OF_A_RECORD = re.compile(r"(?m)^# Parameters for (?:\S+/)?([\w.]+):\n# ={78}$")


def packaged_dir() -> Path:
    package = Path(__file__).resolve().parents[1]
    installed = package / "gin_files"
    return installed if installed.is_dir() else package.parent / "gin"


def _upstream_dirs() -> list[str]:
    """Where t5 and Mesh-TF keep their gin files, found without importing either."""
    found = []
    for package, below in (("t5", "models/gin"), ("mesh_tensorflow", "transformer/gin")):
        spec = importlib.util.find_spec(package)
        found += [os.path.join(root, below) for root in (spec and spec.submodule_search_locations) or ()]
    return found


class GinReader:
    def __init__(self, location_prefixes: Sequence[str], own_names: Collection[str]) -> None:
        self._own_names = set(own_names)
        self._search = ["", *location_prefixes, str(packaged_dir()), *_upstream_dirs()]
        self._files_read = 0
        self.operative_configs: list[str] = []

    def read_file(self, name: str, beside: str = "") -> list[Binding]:
        self._files_read += 1
        if self._files_read > _MAX_INCLUDES:
            raise InputError(f"gin files include each other without end, at {name}.\nBreak the cycle.")
        places = (os.path.join(root, os.path.expanduser(name)) for root in (beside, *self._search))
        path = next((place for place in places if files.exists(place)), None)
        if path is None:
            packaged = ", ".join(sorted(file.name for file in packaged_dir().glob("*.gin")))
            raise InputError(
                f"there is no gin file {name}.\nCheck the path. The packaged files are {packaged}."
            )
        text = files.read_text(path, gin_syntax.MAX_GIN_BYTES)
        statements = gin_syntax.parse(text, path)
        if not self._is_written_by_training(path, text):
            return self._flatten(statements, os.path.dirname(path))
        self.operative_configs.append(path)
        kept = [s for s in statements if not (isinstance(s, Binding) and mesh_bindings.is_sampling(s))]
        if operative_config.FILE_NAME.fullmatch(os.path.basename(path)):
            kept = _only_data(kept, path)
        return self._flatten(kept, os.path.dirname(path))

    def _is_written_by_training(self, path: str, text: str) -> bool:
        recorded = {selector.rpartition(".")[2] for selector in _SECTION_OF_A_RECORD.findall(text)}
        return "operative_config" in os.path.basename(path) or bool(recorded - self._own_names)

    def read_param(self, text: str) -> list[Binding]:
        return self._flatten(gin_syntax.parse(text, f"--gin_param={text[:80]!r}"), "")

    def is_operative(self, binding: Binding) -> bool:
        return binding.origin in self.operative_configs

    def _flatten(self, statements: list[Statement], directory: str) -> list[Binding]:
        # `import` lines are dropped: a config never runs code. --module_import is the way to ask for that.
        bindings = []
        for statement in statements:
            if isinstance(statement, Include):
                bindings += self.read_file(statement.path, directory)
            elif isinstance(statement, Binding):
                bindings.append(statement)
        return bindings


def _only_data(statements: list[Statement], path: str) -> list[Statement]:
    """A checkpoint's own config may be a stranger's, so it can neither pull in files nor name code."""
    kept: list[Statement] = []
    for statement in statements:
        if isinstance(statement, Include):
            progress.say(f"{path}: include {statement.path!r} is not followed. Pass it as a --gin_file.")
        elif isinstance(statement, Binding) and statement.argument == "module_import":
            progress.say(f"{statement.location}: {statement.name} is ignored. Pass --module_import.")
        else:
            kept.append(statement)
    return kept
