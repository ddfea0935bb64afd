"""The readers, which take a document apart into passages and literal source."""

import os
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from ..passage import Document
from . import html, markdown, plain

# All in a document that is not text: for each item, the byte where it is, and what it is.
Markup = Callable[[str], Iterable[tuple[int, Hashable]]]


class Format(NamedTuple):
    read: Callable[[str], Document]
    markup: Markup


FORMATS = {
    "text": Format(plain.read, lambda source: ()),
    "markdown": Format(markdown.read, markdown.markup),
    "html": Format(html.read, html.markup),
}
_SUFFIXES = {
    **dict.fromkeys((".md", ".markdown", ".mdown", ".mkd"), "markdown"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
}


def format_of(path: str) -> str:
    return _SUFFIXES.get(os.path.splitext(path.lower().removesuffix(".gz"))[1], "text")
