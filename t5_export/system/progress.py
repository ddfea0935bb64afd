"""Progress on stderr, for terminals, log files and notebooks alike."""

import contextlib
import sys
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeVar

from t5_export.system import streams

_Item = TypeVar("_Item")


class Event(NamedTuple):
    """A message, or a bar's label with how much is done and its total."""

    text: str
    done: int = 0
    total: int = 0


_forward: Callable[[Event], None] | None = None
_bars: dict[str, Any] = {}


def forward_to(send: Callable[[Event], None]) -> None:
    """Makes a child process hand its events to the parent, which owns the screen."""
    global _forward
    _forward = send


def show(event: Event) -> None:
    if _forward is not None:
        _forward(event)
        return
    text, done, total = event
    in_notebook = "ipykernel" in sys.modules
    # Jupyter paints stderr red, which reads as a failure.
    stream = sys.stdout if in_notebook else sys.stderr
    if not total:
        if in_notebook:
            print(text, flush=True)
        else:
            streams.warn(text)
        return
    if not (in_notebook or (stream and stream.isatty())):
        return
    if text not in _bars:
        from tqdm import tqdm

        _bars[text] = tqdm(desc=f"  {text}", total=total, file=stream, leave=False, delay=1)
    _bars[text].update(done - _bars[text].n)
    if done == total:
        _bars.pop(text).close()


def say(message: str) -> None:
    show(Event(message))


@contextlib.contextmanager
def stage(label: str) -> Iterator[None]:
    say(f"{label} ...")
    start = time.monotonic()
    yield
    if (seconds := time.monotonic() - start) >= 1:
        say(f"  done in {seconds:.0f} s")


def track(items: Collection[_Item], label: str) -> Iterator[_Item]:
    for done, item in enumerate(items, 1):
        yield item
        show(Event(label, done, len(items)))
