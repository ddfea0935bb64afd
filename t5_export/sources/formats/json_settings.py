"""Typed access to a checkpoint's JSON configs."""

import math
import re
from collections.abc import Iterable
from typing import Any

from t5_export.errors import InputError
from t5_export.sources.notes import Notes
from t5_export.system import files


class JsonConfig:
    """A JSON config, whose values are checked as they are taken. A null is the same as no value."""

    def __init__(self, path: str, values: dict[str, Any] | None = None) -> None:
        self.path = path
        values = files.read_json(path) if values is None else values
        self.values = {key: value for key, value in values.items() if value is not None}
        self.written_keys = frozenset(values)
        self.taken: set[str] = set()
        self.sections: dict[str, JsonConfig] = {}  # Those that were asked for.

    def take(self, key: str, default: Any = None) -> Any:
        """The value as it is. The key then counts as accounted for."""
        self.taken.add(key)
        return self.values.get(key, default)

    def unknown_keys(self, harmless: Iterable[str]) -> list[str]:
        """The keys that nobody took and that match none of the `harmless` patterns."""
        pattern = re.compile("|".join(harmless))
        left = sorted(self.values.keys() & self.written_keys - self.taken)
        return [key for key in left if not pattern.fullmatch(key)]

    def stop_at_unknown(self, harmless: Iterable[str], notes: Notes) -> None:
        """For a library that writes only what it reads. A setting that is off does nothing."""
        unknown = [key for key in self.unknown_keys(harmless) if self.values[key]]
        notes.cannot_apply(self.path, unknown, "which the export does not know, and which may change answers")

    def require(self, *keys: str) -> None:
        if missing := [key for key in keys if key not in self.values]:
            raise InputError(f"{self.path} lacks {' and '.join(missing)}.\nUse the file that training wrote.")

    def section(self, key: str) -> "JsonConfig":
        self.require(key)
        if not isinstance(self.values[key], dict):
            raise self.refuse(key, "an object")
        self.taken.add(key)
        return self.sections.setdefault(key, JsonConfig(self.path, self.values[key]))

    def with_sections(self) -> list["JsonConfig"]:
        return [self, *(inner for section in self.sections.values() for inner in section.with_sections())]

    def refuse(self, key: str, expected: str) -> InputError:
        return InputError(
            f"{self.path}: {key} must be {expected}, not {str(self.values[key])[:60]!r}.\nMend that line."
        )

    def whole(self, key: str, default: Any = None, least: int = 1) -> Any:
        value = self.number(key, default)
        if key in self.values and (value != int(value) or not least <= value < 2**31):
            raise self.refuse(key, f"a whole number of at least {least}")
        return value and int(value)

    def number(self, key: str, default: Any = None) -> Any:
        value = self.take(key, default)
        if key in self.values and (type(value) not in (int, float) or not abs(value) < math.inf):
            raise self.refuse(key, "a number, without quotes")
        return value

    def flag(self, key: str, default: Any = None) -> Any:
        value = self.take(key, default)
        if key in self.values and value not in (True, False):
            raise self.refuse(key, "true or false, without quotes")
        return value if value is None else bool(value)

    def text(self, key: str, default: Any = None) -> Any:
        value = self.take(key, default)
        if key in self.values and not isinstance(value, str):
            raise self.refuse(key, "text")
        return value
