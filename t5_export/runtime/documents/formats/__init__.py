"""The readers, which take a document apart into passages and literal source."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from ..passage import Document
from . import catalogs, html, markdown, messages, plain, subtitles
from .messages import DocumentTexts

# All in a document that is not text: for each item, the byte where it is, and what it is.
Markup = Callable[[str], Iterable[tuple[int, Hashable]]]


class Format(NamedTuple):
    """The syntax of one text."""

    read: Callable[[str], Document]
    markup: Markup
    # Changes the markup that must follow the text. It gets the source, the translation, each attribute's
    # translation, and the two languages.
    finish: Callable[[str, str, Mapping[str, str], tuple[str, str]], str] = lambda source, text, *_: text


SYNTAXES = {
    "text": Format(plain.read, lambda source: ()),
    "markdown": Format(markdown.read, markdown.markup, markdown.finish),
    "html": Format(html.read, html.markup, html.finish),
    "srt": Format(subtitles.read_srt, subtitles.markup),
    "vtt": Format(subtitles.read_vtt, subtitles.markup),
    "message": Format(messages.PLAIN.read, messages.PLAIN.markup),
    "printf": Format(messages.PRINTF.read, messages.PRINTF.markup),
}


def _open_whole(syntax: str, source: str, languages: tuple[str, str]) -> DocumentTexts:
    return DocumentTexts([(source, syntax)], "".join)


# What users can name. Each finds a document's texts, given its source and the two languages.
FORMATS: dict[str, Callable[[str, tuple[str, str]], DocumentTexts]] = {
    **{name: functools.partial(_open_whole, name) for name in ("text", "markdown", "html")},
    **{name: functools.partial(subtitles.open_subtitles, name) for name in ("srt", "vtt")},
    "po": catalogs.open_catalog,
    "json": messages.open_json,
}
SUFFIXES = {
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".md", ".markdown", ".mdown", ".mkd"), "markdown"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    **dict.fromkeys((".po", ".pot"), "po"),
    **{f".{name}": name for name in ("srt", "vtt", "json")},
}
