"""File access that works on local paths and, through `tf.io.gfile`, on URLs such as gs://.

Paths are strings, because pathlib folds the two slashes of a URL into one. Local paths never
import TensorFlow.
"""

import codecs
import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from typing import IO, Any

from t5_export.errors import InputError

# The largest real config, a tokenizer.json of 256,000 pieces, has 17 MB.
MAX_CONFIG_BYTES = 64 * 2**20

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def is_remote(path: str) -> bool:
    return re.match(r"[a-z][a-z0-9+.-]+://", path) is not None


@contextlib.contextmanager
def _gfile(path: str) -> Iterator[Any]:
    """Yields `tf.io.gfile`, with its errors turned into the OSError that a local path would give."""
    import tensorflow as tf

    try:
        yield tf.io.gfile
    except tf.errors.OpError as error:
        raise OSError(0, error.message, path) from error


def exists(path: str) -> bool:
    if not is_remote(path):
        return os.path.exists(path)
    with _gfile(path) as gfile:
        return gfile.exists(path)


def is_dir(path: str) -> bool:
    if not is_remote(path):
        return os.path.isdir(path)
    with _gfile(path) as gfile:
        return gfile.isdir(path)


def list_dir(path: str) -> list[str]:
    if not is_remote(path):
        return sorted(os.listdir(path))
    with _gfile(path) as gfile:
        return sorted(name.rstrip("/") for name in gfile.listdir(path))


def walk(directory: str) -> list[str]:
    """Every file below `directory`, as sorted relative paths."""
    found = []
    for name in list_dir(directory):
        path = os.path.join(directory, name)
        found += [f"{name}/{below}" for below in walk(path)] if is_dir(path) else [name]
    return found


def size(path: str) -> int:
    if not is_remote(path):
        return os.path.getsize(path)
    with _gfile(path) as gfile:
        return gfile.stat(path).length


def modified_ns(path: str) -> int:
    if not is_remote(path):
        return os.stat(path).st_mtime_ns
    with _gfile(path) as gfile:
        return gfile.stat(path).mtime_nsec


def tree_size(directory: str) -> int:
    return sum(size(os.path.join(directory, name)) for name in walk(directory))


def make_dirs(path: str) -> None:
    if not is_remote(path):
        os.makedirs(path, exist_ok=True)
        return
    with _gfile(path) as gfile:
        gfile.makedirs(path)


def remove_tree(path: str) -> None:
    if not is_remote(path):
        shutil.rmtree(path)
        return
    with _gfile(path) as gfile:
        gfile.rmtree(path)


@contextlib.contextmanager
def open_binary(path: str, mode: str = "rb") -> Iterator[IO[bytes]]:
    if not is_remote(path):
        with open(path, mode) as stream:
            yield stream
        return
    with _gfile(path) as gfile, gfile.GFile(path, mode) as stream:
        yield stream


def copy(source: str, destination: str) -> None:
    make_dirs(os.path.dirname(destination))
    with open_binary(source) as reader, open_binary(destination, "wb") as writer:
        shutil.copyfileobj(reader, writer, 2**24)


def rename(source: str, destination: str) -> None:
    """Moves one file within its file system or bucket."""
    make_dirs(os.path.dirname(destination))
    if not is_remote(source):
        os.rename(source, destination)
        return
    with _gfile(source) as gfile:
        gfile.rename(source, destination)


def first_bytes(path: str, count: int) -> bytes:
    try:
        with open_binary(path) as stream:
            return stream.read(count)
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}.\nCheck the path and its permissions."
        ) from error


def refuse_lfs_pointer(path: str) -> None:
    if first_bytes(path, 64).startswith(b"version https://git-lfs."):
        raise InputError(
            f"{path} is a Git LFS pointer, not the file that it points to.\n"
            "Run `git lfs pull` in that repository, or for a Hugging Face model use its hub name."
        )


def read_bytes(path: str, limit: int = MAX_CONFIG_BYTES) -> bytes:
    """Reads a small file whole."""
    content = first_bytes(path, limit + 1)
    if len(content) > limit:
        raise InputError(f"{path} is larger than the limit of {format_size(limit)}.\nIs it the right file?")
    return content


def encoding_of(start: bytes) -> str:
    """UTF-8, unless the first bytes of a file are a byte order mark that says otherwise."""
    return next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), "utf-8")


def read_text(path: str, limit: int = MAX_CONFIG_BYTES) -> str:
    """Reads a config file, whatever editor saved it. Lines come back ending in a bare newline."""
    content = read_bytes(path, limit)
    try:
        text = content.decode(encoding_of(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text.\nSave the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: str) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{path} is not valid JSON: {cause}.\nMend the file or copy it again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object.\nMend the file or copy it again.")
    return content


def format_size(byte_count: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= factor:
            return f"{byte_count / factor:.1f} {unit}"
    return f"{byte_count:.0f} bytes"
