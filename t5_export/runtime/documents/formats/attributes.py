"""The attributes of HTML that readers see, and the one that names a page's language.

A tag may stand in the middle of a sentence. So its texts are passages of their own, and their translations
are put in when the rest of the document is done.
"""

import re
from collections.abc import Iterable, Iterator, Mapping

from ...api.cancellation import cancellable
from . import elements

Tags = Iterable[tuple[int, str]]  # Each with the byte at which it starts.

_TEXTS = ("alt", "title", "placeholder")
_DESCRIPTIONS = ("description", "og:description", "twitter:description")
_LANGUAGES = ("lang", "xml:lang")
_ANY = re.compile(r"<html|(?:alt|title|placeholder|content|lang)\s*+=", re.IGNORECASE)
# As a browser takes a tag apart.
_NAME = re.compile(r"</?([a-zA-Z][^\s/>]*+)", re.ASCII)
_ATTRIBUTE = re.compile(
    r"""(?P<name>[^\s/>][^\s/>=]*+)
    (?:\s*+=\s*+(?P<spelled>(?P<quote>["'])(?P<quoted>.*?)(?P=quote)|(?P<open>["'].*)|(?P<bare>[^\s>]*+)))?""",
    re.ASCII | re.DOTALL | re.VERBOSE,
)
_ACTIVE_IN_MARKDOWN = {ord(character): f"&#{ord(character)};" for character in "|`"}

_Attribute = re.Match[str]


def may_be_in(source: str) -> bool:
    return _ANY.search(source) is not None


def escape(text: str) -> str:
    """Beyond what text needs. Quotes are left for `translated`, which knows the ones around the value."""
    return text.translate(_ACTIVE_IN_MARKDOWN)


def texts(tags: Tags) -> list[str]:
    """As the source spells them."""
    found = (_value(x) for _, name, _, own in _start_tags(tags) for x in _with_text(name, own))
    # A quote inside a template's tag ends a value too early.
    return [x for x in dict.fromkeys(found) if x.count("{") == x.count("}")]


def translated(document: str, tags: Tags, values: Mapping[str, str], source: str, target: str) -> str:
    """`source` and `target` are the languages. The target is empty if it is not known."""
    raw, parts, done = document.encode(), [], 0
    for byte, name, tag, own in _start_tags(tags):
        new = {x: values.get(_value(x), _value(x)) for x in _with_text(name, own)}
        for found in filter(None, map(own.get, _LANGUAGES if target else ())):
            if name == "html" or _value(found).lower().partition("-")[0] == source:
                new[found] = _value(found) if "{" in _value(found) else target
        written = tag
        for found in sorted(new, key=lambda x: -x.start()):
            if new[found] != _value(found):
                quote = found["quote"] or '"'
                value = new[found].replace(quote, "&quot;" if quote == '"' else "&#39;")
                written = f"{written[: found.end('name')]}={quote}{value}{quote}{written[found.end() :]}"
        if name == "html" and target and "lang" not in own:
            written = f'{written[: len("<html")]} lang="{target}"{written[len("<html") :]}'
        parts += [raw[done:byte].decode(), written]
        done = byte + len(tag.encode())
    return "".join([*parts, raw[done:].decode()])


def _start_tags(tags: Tags) -> Iterator[tuple[int, str, str, dict[str, _Attribute]]]:
    """Those that are for translation: the byte of each, its element's name, its source and its attributes."""
    nesting, kept_depth = elements.Nesting(), None
    for byte, tag in cancellable(tags):
        if not (named := _NAME.match(tag)) or not tag.endswith(">"):
            continue
        name, is_start = named[1].lower(), not tag.startswith("</")
        (nesting.end_implied_by if is_start else nesting.end)(name)
        if kept_depth is not None and nesting.depth < kept_depth:
            kept_depth = None
        if not is_start:
            continue
        is_forbidden = elements.forbids_translation(tag)
        if kept_depth is None and not is_forbidden:
            own: dict[str, _Attribute] = {}
            for found in cancellable(_ATTRIBUTE.finditer(tag, named.end())):
                own.setdefault(found["name"].lower(), found)
            yield byte, name, tag, own
        if not tag.endswith("/>") and name not in elements.VOID:
            nesting.start(name)
            if kept_depth is None and (is_forbidden or name in elements.KEPT):
                kept_depth = nesting.depth


def _with_text(element: str, own: Mapping[str, _Attribute]) -> list[_Attribute]:
    if element == "meta":
        is_text = any(_value(own[x]).lower() in _DESCRIPTIONS for x in ("name", "property") if x in own)
        return [own["content"]] if is_text and "content" in own else []
    if element in ("link", "style"):  # Their title names a set of style sheets.
        return []
    return [own[name] for name in _TEXTS if name in own]


def _value(found: _Attribute) -> str:
    return found["quoted"] or found["bare"] or ""
