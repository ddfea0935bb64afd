"""The English names and the plain codes of a model's languages, from Unicode's CLDR by way of Babel."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

from t5_export.runtime.api.languages import Language

_NO_ONE_LANGUAGE = ("mul", "und", "zxx")


def named(tokens: Mapping[str, int | None]) -> tuple[Language, ...]:
    """Takes codes such as de, deu, deu_Latn or de_DE, each with its token if it has one."""
    bases = collections.Counter(code.partition("_")[0] for code in tokens)
    found = []
    for code, token in tokens.items():
        base, _, variant = code.partition("_")
        usual = _usual(base)
        # Akan and Twi have one entry, and a model that has both keeps them apart.
        others = [old for old in _aliases_of().get(usual, ()) if old == base or old not in bases]
        plain = sorted(dict.fromkeys([usual, *others, base]), key=len)
        name = _english().languages.get(base) or _english().languages.get(usual)
        if script := _english().scripts.get(variant):
            plain += [f"{short}-{variant}" for short in plain]
        if name and bases[base] > 1 and variant:
            name = f"{name} ({script or variant})"
        found.append(Language(code, name or code, tuple(plain), token))
    return tuple(found)


def is_one_language(code: str) -> bool:
    """As against a family, such as gem or ROMANCE, or a code that CLDR lacks."""
    return code not in _NO_ONE_LANGUAGE and _usual(code) in _english().languages


def _usual(code: str) -> str:
    """de for deu, and ar for Standard Arabic, arb, but for no other Arabic."""
    usual = _aliases().get(code, code)
    return code if "_" in usual else usual


@functools.cache
def _aliases() -> Mapping[str, str]:
    from babel.core import get_global

    return get_global("language_aliases")


@functools.cache
def _aliases_of() -> dict[str, list[str]]:
    found = collections.defaultdict(list)
    for old, new in sorted(_aliases().items()):
        if len(old) <= len("deu"):
            found[new].append(old)
    return found


@functools.cache
def _english() -> Any:
    from babel import Locale

    return Locale("en")
