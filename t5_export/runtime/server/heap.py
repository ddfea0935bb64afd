"""Keeps a long-running server's memory flat under glibc. Other C libraries lack these calls."""

import ctypes
import gc

_M_ARENA_MAX = -8


def share_among_threads() -> None:
    """Lanes are threads that come and go. Each would leave freed memory behind in a heap of its own."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_ARENA_MAX, 1)


def give_back_what_is_free() -> None:
    gc.collect()  # A model may be part of a cycle, and a quiet server seldom collects those.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
