"""How a call fails, and how the row at fault is found."""

from collections.abc import Callable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")

CLOSED = "the model has been closed"


class OptionError(ValueError):
    """A call that cannot be answered as it stands. The message names the option or the input."""


class UnknownAdapter(OptionError):
    """The message lists the export's adapters."""


class RowError(OptionError):
    """One row of a call is at fault. The message says nothing of the others."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


class DeadlineExceeded(TimeoutError):
    """The call's deadline passed before it was answered."""


class NotANumber(ArithmeticError):
    def __str__(self) -> str:
        return "the model computed NaN or infinity: check its files with `t5-export verify`"


class LossWarning(UserWarning):
    """An input was cut or had unknown tokens, or an output met its length limit."""


def by_halves(
    work: Callable[[list[_Item]], _Answer], items: list[_Item], *faults: type[Exception]
) -> Iterator[tuple[list[_Item], _Answer | Exception]]:
    """For work that can only fail as a whole: each group with its answer, or a lone item with its fault."""
    answer: _Answer | Exception
    try:
        answer = work(items)
    except faults as error:
        answer = error
    if isinstance(answer, Exception) and (half := len(items) // 2):
        yield from by_halves(work, items[:half], *faults)
        yield from by_halves(work, items[half:], *faults)
    else:
        yield items, answer
