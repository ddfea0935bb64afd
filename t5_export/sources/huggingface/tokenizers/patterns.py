"""Parts of regular expressions that Python and RE2 read alike, and the markers that rules pass on."""

import functools
import itertools
import re
import sys
import unicodedata
from collections.abc import Iterable
from typing import Any

from t5_export.runtime.text.vocabulary import BREAK, TOKEN, UNKNOWN

WORD_START = "\u2581"
TEXT_START = "\ufdd2"
DISARM_MARKERS = (f"[{BREAK}{TOKEN}{TEXT_START}]", UNKNOWN)
# Unicode's White_Space, spelled out because RE2's \s is ASCII. Python adds the four separators.
SPACES = "\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
SPACE, PYTHON_SPACE = f"[{SPACES}]", f"[{SPACES}\x1c-\x1f]"
_MOST_ALTERNATIVES = 256

Json = dict[str, Any]


class Unsupported(Exception):
    """A tokenizer does something that the exported one could not follow."""


def literal(text: str) -> str:
    """A pattern for `text` that Python and RE2 both accept, which `re.escape` does not promise."""
    return re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", text)


def replacement(text: str) -> str:
    return text.replace("\\", "\\\\")


def any_of(texts: Iterable[str]) -> str:
    """The longest that matches. Python tries each in turn, so thousands are grouped by their start."""
    ordered = sorted(texts, key=len, reverse=True)
    if len(ordered) <= _MOST_ALTERNATIVES:
        return "|".join(map(literal, ordered))
    endings: dict[str, list[str]] = {}
    for text in ordered:
        endings.setdefault(text[:1], []).append(text[1:])
    return "|".join(f"{literal(first)}(?:{any_of(rest)})" for first, rest in endings.items())


def members(characters: Iterable[str]) -> str:
    """For use between square brackets."""
    return "".join(rf"\x{ord(c):02x}" if c.isascii() else c for c in sorted(characters))


def category_members(*categories: str) -> str:
    """Unicode's categories, such as "L" or "Nd", for use between square brackets. Python has no \\p."""
    spans: list[list[int]] = []
    for category, first, last in _category_spans():
        if category.startswith(categories):
            if spans and spans[-1][1] == first - 1:
                spans[-1][1] = last
            else:
                spans.append([first, last])
    return "".join(f"{members(chr(first))}-{members(chr(last))}" for first, last in spans)


def word_members() -> str:
    """Rust's \\w, less the few symbols that Unicode counts as letters."""
    return category_members("L", "M", "Nd", "Nl", "Pc") + "\u200c\u200d"


@functools.cache
def _category_spans() -> list[tuple[str, int, int]]:
    spans, first = [], 0
    for category, run in itertools.groupby(map(unicodedata.category, map(chr, range(sys.maxunicode + 1)))):
        count = len(list(run))
        spans.append((category, first, first + count - 1))
        first += count
    return spans


def steps(step: Json | None, key: str) -> list[Json]:
    """One part of tokenizer.json as a flat list. A Sequence keeps its members under `key`."""
    if step and step["type"] == "Sequence":
        return [inner for member in step[key] for inner in steps(member, key)]
    return [step] if step else []
