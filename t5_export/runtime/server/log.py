"""The server's log, on stderr."""

import contextlib
import sys


def say(message: str) -> None:
    # One write, so that threads cannot mix their lines. A full disk must not fail the requests.
    with contextlib.suppress(OSError):
        sys.stderr.write(f"{message}\n")
        sys.stderr.flush()
