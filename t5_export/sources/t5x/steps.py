"""Finds the step of a T5X run that the user means, in any of the layouts that T5X has written."""

import dataclasses
import os
import re

from t5_export.errors import InputError
from t5_export.sources.notes import Notes
from t5_export.system import downloads, files

INDEX_NAME = "checkpoint"
_STEP = re.compile(r"(?:.*\.)?checkpoint_(\d+)")
# A small msgpack map, and the first of its keys. Mesh-TF's file of the same name is text.
_INDEX_START = re.compile(rb"[\x81-\x88][\xa5-\xaa](version|_?optimizer|target|state|params_axes)")
_ORBAX_MARKS = ("_METADATA", "manifest.ocdbt")
_COMMIT_MARK = "commit_success.txt"
_ORBAX_ITEMS = ("", "state", "default")
_OF_TRAINING = re.compile(r"(_?optimizer\.)?state\.|train_ds-")


@dataclasses.dataclass(frozen=True)
class SavedStep:
    path: str  # Of its one file, or of the directory that has the arrays.
    number: int | None
    homes: tuple[str, ...]  # Where its config.gin may be, the nearest first.

    def downloaded(self) -> tuple[str, list[str]]:
        """The local `path` and its files. A bucket's optimizer state is left there, where it lies apart."""
        if not files.is_dir(self.path):
            return (path := downloads.local_file(self.path)), [path]
        names = files.walk(self.path)
        if not any(mark in names for mark in _ORBAX_MARKS):
            names = [name for name in names if not _OF_TRAINING.match(name)]
        copies = [downloads.local_file(os.path.join(self.path, name)) for name in names]
        return downloads.place_of(self.path), copies


def is_there(location: str) -> bool:
    return files.exists(location) and bool(_arrays_of(location) or _steps_in(location))


def find(location: str, wanted: int, notes: Notes) -> SavedStep:
    location = location.rstrip("/")
    if os.path.basename(location) == INDEX_NAME and not files.is_dir(location):
        location = os.path.dirname(location) or "."
    steps = _steps_in(location)
    if not steps and (path := _arrays_of(location)):
        step = _named(location, path, wanted)
        if not _is_committed(path):
            raise InputError(f"{location} is not complete.\n{_uncommitted(path)}")
        return step
    begun = {number: path for number, place in sorted(steps.items()) if (path := _arrays_of(place))}
    whole = {number: path for number, path in begun.items() if _is_committed(path)}
    if not whole or wanted not in (-1, *whole):
        there = f"Its steps are {', '.join(map(str, whole))}." if whole else "Copy the whole of a step."
        if unmarked := begun.get(max(begun, default=-1) if wanted == -1 else wanted):
            there = _uncommitted(unmarked) + (f" {there}" if whole else "")
        raise InputError(f"{location} has no complete checkpoint_{'N' if wanted == -1 else wanted}.\n{there}")
    number = max(whole) if wanted == -1 else wanted
    if wanted == -1 and max(steps) > number:
        notes.append(f"checkpoint_{max(steps)} is not complete, so checkpoint_{number} is exported.")
    return SavedStep(whole[number], number, (location,))


def _named(location: str, path: str, wanted: int) -> SavedStep:
    whole_name = location if files.is_remote(location) else os.path.abspath(location)
    if os.path.basename(whole_name) in _ORBAX_ITEMS:
        whole_name = os.path.dirname(whole_name)
    own = _STEP.fullmatch(os.path.basename(whole_name))
    number = int(own[1]) if own else None
    if wanted not in (-1, number):
        raise InputError(f"{location} is one step, and not {wanted}.\nName the run's directory instead.")
    parent = os.path.dirname(whole_name)
    if not files.is_dir(location):
        return SavedStep(path, number, (parent,))
    return SavedStep(path, number, (whole_name, parent) if own else (whole_name,))


def _steps_in(location: str) -> dict[int, str]:
    matches = map(_STEP.fullmatch, files.list_dir(location) if files.is_dir(location) else ())
    return {int(match[1]): os.path.join(location, match[0]) for match in matches if match}


def _arrays_of(step: str) -> str | None:
    if not files.is_dir(step):
        return step if _is_index(step) else None
    for item in _ORBAX_ITEMS:
        directory = os.path.join(step, item).rstrip("/")
        has_mark = any(files.exists(os.path.join(directory, mark)) for mark in _ORBAX_MARKS)
        if has_mark or _is_index(os.path.join(directory, INDEX_NAME)):
            return directory
    return None


def _step_of(arrays: str) -> str:
    return os.path.dirname(arrays) if os.path.basename(arrays) in _ORBAX_ITEMS else arrays


def _is_committed(arrays: str) -> bool:
    """Orbax renames a step when it is whole. In Cloud Storage it writes in place, and marks the step last.

    T5X's own checkpointer leaves no mark, and writes its `checkpoint` file after the arrays.
    """
    if not arrays.startswith(("gs://", "gcs://")) or not files.is_dir(arrays):
        return True
    step = _step_of(arrays)
    is_orbax = step != arrays or any(files.exists(os.path.join(step, mark)) for mark in _ORBAX_MARKS)
    return not is_orbax or files.exists(os.path.join(step, _COMMIT_MARK))


def _uncommitted(arrays: str) -> str:
    return (
        f"Orbax has not marked {_step_of(arrays)} as whole: it is still being written, or its save failed. "
        f"If you copied a whole step there, add an empty {_COMMIT_MARK} to it."
    )


def _is_index(path: str) -> bool:
    return (
        files.exists(path)
        and not files.is_dir(path)
        and bool(_INDEX_START.match(files.first_bytes(path, 16)))
    )
