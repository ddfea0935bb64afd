"""The optional `key` input, which comes back unchanged so that a batch job can match up its rows."""

from collections.abc import Collection, Mapping
from typing import Any

KEY = "key"


def with_key(inputs: Mapping[str, Any], expected: Collection[str]) -> dict[str, Any]:
    """Adds empty keys where a signature expects that input and the caller has no use for it."""
    rows = len(next(iter(inputs.values())))
    return {KEY: [""] * rows, **inputs} if KEY in expected else dict(inputs)


def without_key(outputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in outputs.items() if name != KEY}
