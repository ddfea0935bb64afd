"""Finds a glossary's terms in a text: whole words, and the longest term first."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from ..api.cancellation import cancellable
from ..api.errors import OptionError
from .passage import UNSPACED

_TOKEN = re.compile(rf"[^\W{UNSPACED}]+|\S")
_SURROGATE = re.compile("[\ud800-\udfff]")
_LONGEST_TERM = 200
_TERMS = ""  # In a node of the trie, the key of the terms that end there. No token is empty.


class Glossary:
    """A term in lower case also matches with capitals. One with a capital matches only as it is written."""

    def __init__(self, entries: Mapping[str, str] | None) -> None:
        if entries is not None and not isinstance(entries, Mapping):
            raise OptionError(
                f"the glossary must map terms to translations, not be a {type(entries).__name__}"
            )
        self._trie: dict[str, Any] = {}
        for term, translation in cancellable((entries or {}).items()):
            if not all(
                isinstance(x, str) and 0 < len(x.strip()) <= _LONGEST_TERM for x in (term, translation)
            ):
                raise OptionError(
                    f"the glossary's entry {term!r:.40} must be two texts of 1 to {_LONGEST_TERM} "
                    "characters. To keep a term as it is, give it as its own translation"
                )
            if _SURROGATE.search(term + translation):
                raise OptionError(f"the glossary's entry {term!r:.40} has half of a surrogate pair")
            for spelling in {unicodedata.normalize(form, term) for form in ("NFC", "NFD")}:
                node = self._trie
                for token in _TOKEN.findall(spelling):
                    node = node.setdefault(_folded(token), {})
                node.setdefault(_TERMS, {})[_spaced(spelling)] = " ".join(translation.split())

    def find(self, text: str) -> Iterator[tuple[int, int, str]]:
        """The start, end and translation of the longest term at each word. They may overlap."""
        tokens = list(cancellable(_TOKEN.finditer(text))) if self._trie else []
        keys = [_folded(token[0]) for token in cancellable(tokens)]
        for first, token in enumerate(cancellable(tokens)):
            node, ends = self._trie, []
            for last in range(first, len(tokens)):
                if not (node := node.get(keys[last], {})):
                    break
                if _TERMS in node:
                    ends.append((tokens[last].end(), node[_TERMS]))
            start = token.start()
            for end, terms in () if _is_accent(text[start - 1 : start]) else reversed(ends):
                if not _is_accent(text[end : end + 1]) and (
                    translation := _translation(text[start:end], terms)
                ):
                    yield start, end, translation
                    break


def _is_accent(character: str) -> bool:
    """Or a vowel sign. Either is part of a word, though Python's \\w does not match it."""
    return bool(character) and unicodedata.category(character)[0] == "M"


def _folded(token: str) -> str:
    return token.lower().replace("’", "'")


def _spaced(term: str) -> str:
    return " ".join(term.replace("’", "'").split())


def _translation(found: str, terms: Mapping[str, str]) -> str | None:
    found = _spaced(found)
    if found in terms:
        return terms[found]
    translation = terms.get(found.lower())
    return translation and (translation[0].upper() + translation[1:] if found[0].isupper() else translation)
