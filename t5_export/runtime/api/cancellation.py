"""Lets a server pause and stop the long Python work of a request, which nothing can do to a thread."""

import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")

# The server sets it in a request's own thread.
ON_CHECKPOINT: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar(
    "on_checkpoint", default=None
)


def checkpoint() -> None:
    """Raises `concurrent.futures.CancelledError` once the request is over. It may wait for others' turns.

    Call it in every loop whose length a request decides. Outside a server it does nothing.
    """
    if act := ON_CHECKPOINT.get():
        act()


def cancellable(items: Iterable[_Item]) -> Iterator[_Item]:
    """The items, with a checkpoint before each."""
    for item in items:
        checkpoint()
        yield item
