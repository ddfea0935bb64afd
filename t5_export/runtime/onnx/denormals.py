"""Flushes denormal numbers to zero while a graph runs, and only then.

T5's attention is sharp, so its softmax gives many such numbers, and some CPUs multiply them a hundred
times more slowly. ONNX Runtime flushes them in its own threads. It also does so, once and for good, in
the thread that makes its first session, which is our caller's. So that mode is captured and undone,
and then lent to whichever thread runs a graph.
"""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from typing import Any

_ENVIRONMENT_BYTES = 128  # More than any platform's fenv_t.


def _c_library() -> Any:
    with contextlib.suppress(OSError, TypeError):  # Windows has no such handle.
        if hasattr(library := ctypes.CDLL(None), "fegetenv"):
            return library
    return None


_library = _c_library()
_flushing: Any = None
_lock = threading.Lock()


def _current() -> Any:
    environment = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    _library.fegetenv(environment)
    return environment


@contextlib.contextmanager
def making_a_session(options: Any) -> Iterator[None]:
    global _flushing
    if _library is None:
        yield
        return
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    with _lock:
        before = _current()
        try:
            yield
        finally:
            _flushing = _flushing or _current()
            _library.fesetenv(before)


@contextlib.contextmanager
def flushed() -> Iterator[None]:
    if _flushing is None:
        yield
        return
    before = _current()
    _library.fesetenv(_flushing)
    try:
        yield
    finally:
        _library.fesetenv(before)
