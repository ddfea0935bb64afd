"""What readers give and writers take."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass(slots=True)
class Row:
    number: int  # Of its first line, counted from 1.
    texts: Sequence[str]  # What was asked of it. A blank row of a table has none, and is only copied.
    stored: Any = None  # What its table needs to write it again.


class Writer(abc.ABC):
    @abc.abstractmethod
    def write(self, rows: Sequence[Row], answers: Sequence[Any]) -> None:
        """A row without texts has the answer None."""

    def close(self) -> None:  # noqa: B027
        """Ends the file, and leaves its stream open."""
