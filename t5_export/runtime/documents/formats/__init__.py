"""The readers, which take a document apart into passages and literal source."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from ..passage import Document
from . import html, markdown, plain

# All in a document that is not text: for each item, the byte where it is, and what it is.
Markup = Callable[[str], Iterable[tuple[int, Hashable]]]


class Format(NamedTuple):
    read: Callable[[str], Document]
    markup: Markup
    # Changes the markup that must follow the text. It gets the source, the translation, each attribute's
    # translation, and the two languages.
    finish: Callable[[str, str, Mapping[str, str], tuple[str, str]], str] = lambda source, text, *_: text


FORMATS = {
    "text": Format(plain.read, lambda source: ()),
    "markdown": Format(markdown.read, markdown.markup, markdown.finish),
    "html": Format(html.read, html.markup, html.finish),
}
_SUFFIXES = {
    **dict.fromkeys((".md", ".markdown", ".mdown", ".mkd"), "markdown"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
}


def format_of(path: str) -> str:
    return _SUFFIXES.get(os.path.splitext(path.lower().removesuffix(".gz"))[1], "text")
