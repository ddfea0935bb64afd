"""Options as one string: `beam_size=4,target_prefix="Well, ""yes"" "`. Quotes work as they do in CSV."""

import re
from collections.abc import Mapping
from typing import Any

from .errors import OptionError

# RE2 reads these too, in the graph. No match ever backtracks, so each takes linear time.
PART = r'(?:[^,"]+|"[^"]*"?)+'
QUOTED = r'(?:"[^"]*")+'
SPACE = " \t\r\n"
BAD_QUOTES = 'put a text option wholly in double quotes, and write each of its own as ""'
LISTS = ("banned_words",)  # Each mention adds an item.


def split_options(text: str) -> dict[str, Any]:
    """Of an option that is no list, the last mention is the only one that counts."""
    found: dict[str, Any] = {}
    for part in re.findall(PART, text):
        name, sign, value = (piece.strip(SPACE) for piece in part.partition("="))
        if '"' in value:
            if not re.fullmatch(QUOTED, value):
                raise OptionError(BAD_QUOTES)
            value = value[1:-1].replace('""', '"')
        if name in LISTS:
            found.setdefault(name, []).extend([value] if value else [])
        elif name or sign:
            found[name] = value
    return found


def join_options(options: Mapping[str, Any]) -> str:
    """Takes checked values."""
    pairs = (
        (name, item)
        for name, value in options.items()
        for item in ((value or [""]) if name in LISTS else [value])
    )
    return ",".join(f"{name}={_written(value)}" for name, value in pairs)


def _written(value: Any) -> str:
    if isinstance(value, str):
        return '"' + value.replace('"', '""') + '"'
    # An exponent has at most two digits, and float32 holds nothing smaller.
    return repr(int(value) if isinstance(value, bool) or abs(value) < 1e-99 else value)
