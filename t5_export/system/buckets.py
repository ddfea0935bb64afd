"""Reaches Cloud Storage and S3 through fsspec. Other modules use `files`, which also takes local paths."""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any

from t5_export.errors import InputError

_EXTRAS = {"gs": "gcs", "s3": "s3"}
# Their errors have no common base.
_CLIENT_PACKAGES = ("aiobotocore", "aiohttp", "botocore", "fsspec", "gcsfs", "google", "requests", "s3fs")
_ERROR_NUMBERS: dict[type, int] = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES}


def _file_system(url: str) -> Any:
    import fsspec

    scheme = url.partition("://")[0]
    if scheme == "file":
        return fsspec.filesystem(scheme, auto_mkdir=True)
    if scheme not in _EXTRAS:
        raise InputError(
            f"{url} has the unknown scheme {scheme}://.\nUse a local path, or one in gs:// or s3://."
        )
    try:
        # A server that waits for a new version must see it, so no listing is kept.
        return fsspec.filesystem(scheme, use_listings_cache=False)
    except ImportError as error:
        raise InputError(
            f"{url} needs the `{_EXTRAS[scheme]}` extra, which is not installed.\n"
            f"Install it, or run `pip install {_EXTRAS[scheme]}fs`."
        ) from error


@contextlib.contextmanager
def holding(url: str) -> Iterator[Any]:
    """Yields the file system of `url`, and turns its errors into the OSError that a local path would give."""
    try:
        yield _file_system(url)
    except NotImplementedError as error:
        raise OSError(errno.ENOTSUP, str(error) or os.strerror(errno.ENOTSUP), url) from error
    except Exception as error:
        is_bare = isinstance(error, OSError) and not error.strerror
        if not is_bare and type(error).__module__.partition(".")[0] not in _CLIENT_PACKAGES:
            raise
        number = _ERROR_NUMBERS.get(type(error), errno.EIO)
        cause = os.strerror(number) if number == errno.ENOENT else " ".join(str(error).split())
        raise OSError(number, cause or type(error).__name__, url) from error


def kind_of(url: str) -> str | None:
    """Whether it is a file or a directory. `exists` and `isdir` of fsspec would hide a refused login."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), holding(url) as bucket:
        return bucket.info(url.rstrip("/"))["type"]
    return None


def names_in(url: str) -> set[str]:
    with holding(url) as bucket:
        return {name.rstrip("/") for name in _relative(url, bucket.ls(url.rstrip("/"), detail=False))}


def files_below(url: str) -> list[str]:
    with holding(url) as bucket:
        # Consoles and TensorFlow make a "folder" by writing an empty object whose name ends in a slash.
        return [name for name in _relative(url, bucket.find(url.rstrip("/"))) if not name.endswith("/")]


def _relative(url: str, keys: list[str]) -> list[str]:
    start = url.partition("://")[2].rstrip("/") + "/"
    return [key.removeprefix(start) for key in keys if key.startswith(start) and key != start]
