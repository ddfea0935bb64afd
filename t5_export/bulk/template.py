"""Makes a model's input from a row's cells. A field is a column's name, never an expression."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from t5_export.errors import InputError

_PARTS = re.compile(r"(?P<brace>\{\{|\}\})|\{(?P<field>[^{}]+)\}|(?P<text>[^{}]+)|.")


class Part(NamedTuple):
    text: str
    is_field: bool


class Template:
    def __init__(self, parts: list[Part]) -> None:
        self._parts = parts
        self.fields = [part.text for part in parts if part.is_field]

    @classmethod
    def of_column(cls, name: str) -> "Template":
        return cls([Part(name, is_field=True)])

    @classmethod
    def parse(cls, text: str) -> "Template":
        parts = []
        for found in _PARTS.finditer(text):
            if not found.lastgroup:
                raise InputError(
                    f"--template has a stray {found[0]} at character {found.start() + 1}.\n"
                    "Write a column as {name}, and a brace that is text twice."
                )
            piece = found[0][0] if found["brace"] else found[found.lastgroup]
            parts.append(Part(piece, is_field=bool(found["field"])))
        return cls(parts)

    def fill(self, cells: Mapping[str, str]) -> str:
        return "".join(cells[part.text] if part.is_field else part.text for part in self._parts)
