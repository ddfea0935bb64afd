"""Keeps the links to a Markdown document's own headings working, though a heading's words make its id.

Generators make different ids of the same words: über-uns, uber-uns. So a link is left as it is, and the
heading gets an anchor with the id that the link names.
"""

import collections
import html
import re
import unicodedata
import urllib.parse
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...api.cancellation import cancellable
from .sites import Site

_MAY_LINK = re.compile(r"#[^\s#]")
_HREF = re.compile(r"""\shref\s*+=\s*+["']?([^\s"'>]++)""", re.IGNORECASE)
_ID = re.compile(r"""\s(?:id|name)\s*+=\s*+["']?([^\s"'>]++)""", re.IGNORECASE)
_EXPLICIT_ID = re.compile(r"\{(?::|/\*)? *+(?:\.[\w-]++ ++)*+#([^\s{}*]++)")
_HASHES = re.compile(rb"#{1,6}[ \t]++")
_RELATIVE = re.compile(r"(?!//)[^:#]*+#([\w.-]++)")
_NOT_IN_A_WIKI_LINK = re.compile(r"[\s#|^\[\]\\{}<>]+")


class _Heading(NamedTuple):
    start: int  # The byte at which its text starts.
    text: str
    has_id: bool


def may_be_linked(source: str) -> bool:
    return _MAY_LINK.search(source) is not None


class Outline:
    def __init__(self, source: bytes, site: Site, events: Iterable[tuple[str, str, Any, int, int]]) -> None:
        self.source, self.wiki_links = source, site.wiki_links
        self.headings: list[_Heading] = []
        self.ids: set[str] = set()
        addresses: list[str] = []
        words: list[str] = []
        for edge, kind, details, start, end in events:
            if kind == "Heading" and edge == "Start":
                words = []
            elif kind == "Heading" and (site.view[start] == ord("#")) == (source[start] == ord("#")):
                # The others are containers' titles.
                ids = _EXPLICIT_ID.findall(source[start:end].decode())
                self.ids.update(ids)
                hashes = _HASHES.match(source, start)
                self.headings.append(_Heading(hashes.end() if hashes else start, "".join(words), bool(ids)))
            elif kind == "Text" and details.encode() == site.view[start:end]:
                words.append(source[start:end].decode())
            elif kind in ("Text", "Code", "SoftBreak"):
                words.append(details or " ")
            elif kind == "Link" and edge == "Start":
                addresses.append(details["dest_url"])
            elif kind in ("Html", "InlineHtml"):
                addresses += map(html.unescape, _HREF.findall(details))
                self.ids.update(_ID.findall(details))
        # A link may name its own file, whose name is not known here.
        found = (_RELATIVE.fullmatch(urllib.parse.unquote(address)) for address in cancellable(addresses))
        self.fragments = dict.fromkeys(x[1] for x in found if x)

    def slugs(self) -> dict[str, int]:
        """The number of the heading that each reaches on GitHub, where the second Usage is usage-1."""
        found: dict[str, int] = {}
        repeats: collections.Counter[str] = collections.Counter()
        for number, heading in enumerate(cancellable(self.headings)):
            slug = first = re.sub(r"[^\w -]", "", heading.text.strip().lower()).replace(" ", "-")
            while slug in found:
                repeats[first] += 1
                slug = f"{first}-{repeats[first]}"
            if not heading.has_id:
                found[slug] = number
        return found


def with_links_kept(source: Outline, translation: Outline) -> str:
    """The two have the same markup, and so the same headings and links."""
    old, new = source.slugs(), translation.slugs()
    loosely = {_letters(slug): number for slug, number in reversed(old.items())}
    edits: list[tuple[int, int, str]] = []
    for fragment in cancellable(source.fragments):
        number = old.get(fragment, loosely.get(_letters(fragment)))
        if number is None or fragment in source.ids:
            continue
        heading = translation.headings[number]
        is_reached = new.get(fragment) == number or (
            fragment not in old and heading.text == source.headings[number].text
        )
        if not is_reached:
            edits.append((heading.start, heading.start, f'<a id="{fragment}"></a>'))
    # Obsidian knows no anchors: [[#Known problems]] names a heading by its words.
    numbers = {_letters(x.text): number for number, x in reversed(list(enumerate(source.headings)))}
    for link in cancellable(translation.wiki_links):
        page = link["page"].removesuffix(b"\\")
        if re.match(rb"#[^^]", page) and (number := numbers.get(_letters(page.decode()))) is not None:
            words = _NOT_IN_A_WIKI_LINK.sub(" ", translation.headings[number].text).strip()
            edits.append((link.start("page") + 1, link.start("page") + len(page), words))
    parts, done = [], 0
    for start, end, text in sorted(edits):
        parts += [translation.source[done:start].decode(), text]
        done = end
    return "".join([*parts, translation.source[done:].decode()])


def _letters(text: str) -> str:
    """What all generators' ids of a heading have in common."""
    return "".join(
        x for character in text.lower() for x in unicodedata.normalize("NFKD", character) if x.isalnum()
    )
