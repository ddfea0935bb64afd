"""Keeps a long-running server's memory flat under glibc. Other C libraries lack these calls."""

import asyncio
import ctypes
import gc

_M_ARENA_MAX = -8
_TRIM_SECONDS = 0.5


def share_among_threads() -> None:
    """Lanes are threads that come and go. Each would leave freed memory behind in a heap of its own."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_ARENA_MAX, 1)


def give_back_what_is_free() -> None:
    gc.collect()  # A model may be part of a cycle, and a quiet server seldom collects those.
    _trim()


def trim_soon() -> None:
    """After a large request. Its data is freed only once its reply has gone."""
    loop = asyncio.get_running_loop()
    loop.call_later(_TRIM_SECONDS, loop.run_in_executor, None, _trim)


def _trim() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
