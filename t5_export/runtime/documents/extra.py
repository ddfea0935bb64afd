"""The packages of the `translate` extra, which nothing else in the runtime needs."""

import importlib
from collections.abc import Callable
from typing import Any


class LibraryFailure(Exception):
    """A fault of one of these packages, on one text."""


def require(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ImportError(
            "cutting a text into sentences needs the `translate` extra: install it, "
            "or run `pip install pyromark sentencex`"
        ) from error


def call(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Both are in Rust, whose panic is a BaseException that would end a whole run. It cannot be imported."""
    try:
        return function(*arguments, **options)
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise LibraryFailure(str(error)[:100]) from error
