"""Reads an export's JSON files into their dataclasses."""

import dataclasses
import json
from typing import Any, TypeVar

import msgspec

_Typed = TypeVar("_Typed")


def read_json(path: str) -> Any:
    # Not by msgspec, which refuses the lone surrogates of a vocabulary's bytes, and a bias of -Infinity.
    with open(path, encoding="utf-8-sig") as text:
        return json.load(text)


def from_json(kind: type[_Typed], fields: Any) -> _Typed:
    """Raises a ValueError that names the field that is missing, unknown or of the wrong type."""
    try:
        return _constructed(fields, msgspec.convert(fields, kind, strict=False))
    except (msgspec.ValidationError, TypeError) as error:
        raise ValueError(f"{kind.__name__}: {error}") from error


def _constructed(fields: Any, value: Any) -> Any:
    """msgspec bypasses `__init__`, which refuses unknown fields and puts the defaults in `vars`."""
    if dataclasses.is_dataclass(kind := type(value)):
        typed = {name: _constructed(inner, getattr(value, name, None)) for name, inner in fields.items()}
        return kind(**typed)
    if isinstance(value, tuple) and value and dataclasses.is_dataclass(value[0]):
        return tuple(map(_constructed, fields, value))
    return value
