"""The standard streams, which a scheduler, a daemon or the far end of a pipe may have closed."""

import contextlib
import os
import sys
from typing import IO

_MODES = {"stdin": "r", "stdout": "w", "stderr": "w"}  # In the order of their descriptors.


def replace_closed() -> list[str]:
    """Puts the null device in the place of each closed stream, and returns their names.

    The next file to be opened would otherwise get that descriptor, and with it a library's logs.
    """
    closed = [name for name in _MODES if getattr(sys, name) is None]
    for name in closed:
        stream = open(os.devnull, _MODES[name], errors="backslashreplace")  # noqa: SIM115
        os.set_inheritable(stream.fileno(), True)
        setattr(sys, name, stream)
    return closed


def flush_or_discard(stream: IO[str]) -> None:
    """Keeps a stream that cannot be written from failing again, and changing the exit status."""
    try:
        stream.flush()
    except OSError:
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def warn(text: str) -> None:
    """Writes a line to stderr. That nobody is listening is no reason to stop the work."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            print(text, file=sys.stderr)
        flush_or_discard(sys.stderr)
