"""The English names and the plain codes of a model's languages, from Unicode's CLDR by way of Babel."""

import collections
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from t5_export.errors import InputError
from t5_export.runtime.api.languages import ANY, Language, Languages, Pair
from t5_export.runtime.text import splitting
from t5_export.runtime.text.vocabulary import Vocabulary

BCP_47 = re.compile(r"([a-z]{2,3})(?:[-_]([a-z]{4}))?(?:[-_]([a-z]{2}|[0-9]{3}))?")
_NO_ONE_LANGUAGE = ("mul", "und", "zxx")
_MADLAD_TAG = re.compile(r"<2([a-z]{2,3}(?:[_-][\w-]+)?)>", re.ASCII)


def named(tokens: Mapping[str, int | None]) -> tuple[Language, ...]:
    """Takes codes such as de, deu, deu_Latn or de_DE, each with its token if it has one."""
    bases = collections.Counter(code.partition("_")[0] for code in tokens)
    found = []
    for code, token in tokens.items():
        base, _, variant = code.partition("_")
        usual = usual_code(base)
        # Akan and Twi have one entry, and a model that has both keeps them apart.
        others = [old for old in _aliases_of().get(usual, ()) if old == base or old not in bases]
        plain = sorted(dict.fromkeys([usual, *others, base]), key=len)
        name = _names().get(base) or _names().get(usual)
        if script := _english().scripts.get(variant):
            plain += [f"{short}-{variant}" for short in plain]
        if name and bases[base] > 1 and variant:
            name = f"{name} ({script or variant})"
        found.append(Language(code, name or code, tuple(plain), token))
    return tuple(found)


def of_pairs(pairs: Sequence[Pair], is_tagged: bool = False) -> Languages:
    codes = [code for pair in pairs for code in (pair.source, pair.target) if code != ANY]
    return Languages(named(dict.fromkeys(codes)), tuple(pairs), is_tagged)


def labelled(source: object, target: object) -> Languages:
    """The one pair that a user says a model translates. Without a source it reads any language."""
    if not target:
        raise InputError(
            "the checkpoint names no languages, so source_language can only say what it translates from.\n"
            "Give target_language too, or neither."
        )
    return of_pairs([Pair(_code(source, "source") if source else ANY, _code(target, "target"), "")])


def _code(spelling: object, side: str) -> str:
    """As models spell it: pt_BR for pt-br, and de for German. CLDR need not know the language."""
    text = str(spelling).strip().lower()
    by_name = {name.lower(): code for code, name in _names().items() if "_" not in code}
    if not (found := BCP_47.fullmatch(by_name.get(text, text))):
        raise InputError(
            f"{side}_language {spelling!r:.40} is no language.\n"
            "Give a code such as de, pt-BR or zh-Hant, or an English name."
        )
    language, script, region = found.groups("")
    return "_".join(filter(None, (language, script.title() or region.upper())))


def of_madlad(vocabulary: Vocabulary) -> Languages | None:
    """It reads any language, and a token such as <2de> before the text names the one to write."""
    texts = vocabulary.surfaces
    if vocabulary.is_plain_sentencepiece:
        texts = splitting.processor(vocabulary.sentencepiece_model).id_to_piece(list(range(vocabulary.size)))
    codes = sorted({found[1] for text in texts if "<2" in text and (found := _MADLAD_TAG.search(text))})
    return of_pairs([Pair(ANY, code, f"<2{code}> ") for code in codes]) or None


def is_one_language(code: str) -> bool:
    """As against a family, such as gem or ROMANCE, or a code that CLDR lacks."""
    return code not in _NO_ONE_LANGUAGE and usual_code(code) in _english().languages


def usual_code(code: str) -> str:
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
def _names() -> dict[str, str]:
    """By code. Letter case is ignored, so Ga goes without its name: ga is the code of Irish."""
    names = _english().languages
    return {
        code: name
        for code, name in names.items()
        if not is_one_language(name.lower()) or usual_code(name.lower()) == usual_code(code)
    }


@functools.cache
def _english() -> Any:
    from babel import Locale

    return Locale("en")
