"""A translator's languages, and what a row's `source_language` and `target_language` do to the row."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from .errors import OptionError

Side = Literal["source", "target"]
ANY = ""  # As a pair's source: the model reads several languages, and need not be told which.
UNTAGGED = "none"  # The target of a multilingual model that was fine-tuned without naming one.
NO_LANGUAGES = (
    "this model names no languages: leave source_language and target_language out, "
    "or give them at export to say what it translates"
)
OTHER_TAG = "which is not the target_language: drop one of the two"
MISSPELLED = "which this model spells "
LONGEST_SPELLING = 64
TAG, TAG_BYTES = "(?s)^>>(.*?)<<", LONGEST_SPELLING + len(">><<")
# Letter case aside, this is all that two spellings of a language may differ in. RE2 reads it too.
SPELLING_RULES = ((r"[ \t\r\n<>]", ""), ("-", "_"), ("^__|__$", ""))
# Makes pt_br the key pt_*, which stands for every region that has no key of its own.
ANY_REGION = (r"_([a-z]{2}|[0-9]{3})$", "_*")
_KOREAN = ("kore", "hang")  # CLDR names Hangul with Han where NLLB names Hangul.
_MOST_LISTED = 12


@dataclasses.dataclass(frozen=True)
class Language:
    code: str  # The model's own.
    name: str  # In English.
    plain_codes: tuple[str, ...] = ()  # The usual one first. Other languages may have them too.
    token: int | None = None

    @property
    def usual_code(self) -> str:
        return self.plain_codes[0] if self.plain_codes else self.code

    def __str__(self) -> str:
        return self.code if self.name == self.code else f"{self.code} ({self.name})"


class Frame(NamedTuple):
    """The ids around a text."""

    before: tuple[int, ...]
    after: tuple[int, ...]


NO_FRAME = Frame((), ())
NO_TARGET = Language(UNTAGGED, UNTAGGED)


class Pair(NamedTuple):
    source: str
    target: str
    prefix: str  # The text that asks the model for this pair.


class Direction(NamedTuple):
    """One row's languages, as the model is told them."""

    prefix: str  # All the text that goes before the input: it takes the place of the export's prefix.
    source: Frame = NO_FRAME
    target: Frame = NO_FRAME  # Around a text that is scored or ranked.
    start: int | None = None
    forced_first: int | None = None


@dataclasses.dataclass(frozen=True)
class Languages:
    """With `pairs`, a prefix tells the model. Without, each language has a token and any two go together."""

    known: tuple[Language, ...] = ()
    pairs: tuple[Pair, ...] = ()
    is_tagged: bool = False  # Every input starts with a tag such as >>deu<<, which a text may bring along.
    token_comes_last: bool = False  # After the end token, and not before the text.
    token_starts_decoder: bool = False  # The target's is the decoder's first input, not its first output.

    def __bool__(self) -> bool:
        return bool(self.known)

    @property
    def has_tokens(self) -> bool:
        return bool(self.known) and not self.pairs

    @property
    def is_required(self) -> bool:
        """Whether a row that names no language cannot be answered."""
        return self.has_tokens or self.is_tagged

    @property
    def reads_any(self) -> bool:
        return any(pair.source == ANY for pair in self.pairs)

    def of(self, side: Side) -> tuple[Language, ...]:
        if not self.pairs:
            return self.known
        codes = {getattr(pair, side) for pair in self.pairs}
        return tuple(language for language in self.known if language.code in codes)

    def spellings(self, side: Side) -> Mapping[str, Sequence[Language]]:
        """The languages that fit each folded spelling. A model's own code fits no other language."""
        return self._spellings[side]

    @functools.cached_property
    def _spellings(self) -> dict[Side, dict[str, list[Language]]]:
        tables: dict[Side, dict[str, list[Language]]] = {"source": {}, "target": {}}
        for side, table in tables.items():
            for language in self.of(side):
                for spelling in dict.fromkeys(map(folded, (*language.plain_codes, language.name))):
                    table.setdefault(spelling, []).append(language)
            table |= {folded(language.code): [language] for language in self.of(side)}
        return tables

    def regional_spellings(self, side: Side) -> Mapping[str, Sequence[Language]]:
        """As `spellings`, for codes with a script or a region. None fits a script that the model lacks."""
        return self._regional_spellings[side]

    @functools.cached_property
    def _regional_spellings(self) -> dict[Side, dict[str, list[Language]]]:
        return {side: _regional_spellings(self.of(side)) for side in ("source", "target")}

    def find(self, spelling: str, side: Side) -> Language:
        """Takes the model's own code, or a BCP 47 code or an English name that only one language fits."""
        if not self:
            raise OptionError(NO_LANGUAGES)
        if side == "target" and self.is_required and folded(spelling[:LONGEST_SPELLING]) == UNTAGGED:
            return NO_TARGET
        table, shown = self.spellings(side), spelling[:LONGEST_SPELLING]
        fitting = table.get(spelling) or table.get(folded(shown), ())
        if not fitting:
            regional, key = self.regional_spellings(side), folded(shown)
            fitting = regional.get(key, regional.get(re.sub(*ANY_REGION, key), ()))
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            raise OptionError(f"{side}_language {shown!r} {ambiguity(fitting)}")
        import difflib

        close = difflib.get_close_matches(folded(shown), table, _MOST_LISTED // 2, cutoff=0.6)
        bare = folded(shown).partition("_")[0]  # By its letters, de-Deva is nearer to npi_Deva than to de.
        nearest = table.get(bare) or [language for key in close for language in table[key]]
        raise OptionError(f"unknown {side}_language {shown!r}: {self.advice(nearest, side)}")

    def advice(self, nearest: Sequence[Language], side: Side) -> str:
        if nearest and len(self.of(side)) > _MOST_LISTED:
            return f"the nearest are {_listed(nearest)}"
        return f"the model {'reads' if side == 'source' else 'writes'} {_listed(self.of(side))}"

    def missing(self, side: Side) -> str:
        return f"{side}_language is missing, and the export has no default: {self.advice((), side)}"

    def check(self, source: str, target: str) -> None:
        """Refuses codes that no row could be answered with. Either may be empty."""
        if source and not self.reads_any:
            self.find(source, "source")
        if target and self.find(target, "target") is not NO_TARGET and source and self.pairs:
            self.pair_prefix(source, target)

    def direction(
        self, source: str, target: str, prefix: str = "", text: str | bytes = "", writes: bool = True
    ) -> Direction:
        """An empty code is none. `prefix` is the export's, and `text` the row's input.

        A row that is only encoded (`writes` is false) needs no target token.
        """
        if self.has_tokens:
            return self._with_tokens(source, target, prefix, writes)
        if self.is_tagged:
            return self._with_tag(source, target, prefix, text)
        return Direction((self.pair_prefix(source, target) if source or target else "") or prefix)

    def _with_tokens(self, source: str, target: str, prefix: str, writes: bool) -> Direction:
        read = self._token(source, "source")
        written = self._token(target, "target") if writes else None
        start, first = (written, None) if self.token_starts_decoder else (None, written)
        return Direction(prefix, self._frame(read), self._frame(written), start, first)

    def _token(self, spelling: str, side: Side) -> int | None:
        if not spelling:
            raise OptionError(self.missing(side))
        return self.find(spelling, side).token

    def _frame(self, token: int | None) -> Frame:
        if token is None:
            return NO_FRAME
        return Frame((), (token,)) if self.token_comes_last else Frame((token,), ())

    def _with_tag(self, source: str, target: str, prefix: str, text: str | bytes) -> Direction:
        default, prefix = without_tag(prefix)
        head = text[:TAG_BYTES]
        own = "" if prefix else without_tag(head if isinstance(head, str) else head.decode("latin-1"))[0]
        if not own:
            target = target or default
            return Direction(
                prefix if folded(target) == UNTAGGED else self.pair_prefix(source, target) + prefix
            )
        tag = self.pair_prefix(source, own)
        if without_tag(tag)[0] != own:
            raise OptionError(f"the text starts with >>{own}<<, {MISSPELLED}{tag}")
        if target and folded(target) != UNTAGGED and self.pair_prefix(source, target) != tag:
            raise OptionError(f"the text starts with >>{own}<<, {OTHER_TAG}")
        return Direction("")

    def pair_prefix(self, source: str, target: str) -> str:
        """That of the one pair that fits. Either code may be empty."""
        if not self:
            raise OptionError(NO_LANGUAGES)
        read = self.find(source, "source").code if source and not self.reads_any else ""
        written = self.find(target, "target").code if target else ""
        fitting = [p for p in self.pairs if read in ("", p.source) and written in ("", p.target)]
        if not fitting:
            offered = _listed([f"{pair.source} to {pair.target}" for pair in self.pairs])
            raise OptionError(f"the model does not translate {read} to {written}: it translates {offered}")
        if len({pair.prefix for pair in fitting}) > 1:
            raise OptionError(self.missing("source" if written else "target"))
        return fitting[0].prefix

    def listing(self) -> list[dict[str, Any]]:
        """For `GET /languages`: each language, by its plain code if that is its alone, and its targets."""
        short = {language.code: self.shortest(language) for language in self.known}
        everyone = list(dict.fromkeys(short.values()))

        def targets(code: str) -> list[str]:
            paired = [short[pair.target] for pair in self.pairs if pair.source in (code, ANY)]
            return [other for other in (paired if self.pairs else everyone) if other != short[code]]

        return [
            {"code": short[x.code], "name": x.name, "model_code": x.code, "targets": targets(x.code)}
            for x in self.known
        ]

    def shortest(self, language: Language) -> str:
        """The language's plain code if that is its alone, and else the model's own."""
        tables = [self.spellings(side) for side in ("source", "target")]
        for code in language.plain_codes:
            if {other for table in tables for other in table.get(folded(code), ())} == {language}:
                return code
        return language.code

    def examples(self, count: int = 3) -> list[tuple[str, str]]:
        """Some pairs of codes that work, from English first where the model reads it."""
        if self.pairs:
            return [(pair.source, pair.target) for pair in self.pairs[:count]]
        usual = [x for code in ("en", "de", "fr", "ro") for x in self.spellings("source").get(code, ())]
        codes = [language.code for language in dict.fromkeys([*usual, *self.known])]
        return list(zip(codes, codes[1:] + codes[:1], strict=True))[:count]


def _regional_spellings(languages: Sequence[Language]) -> dict[str, list[Language]]:
    # By plain code and script. A code that names the script beats a bare one, and that one with a region.
    ranked: dict[str, dict[str, dict[int, list[Language]]]] = {}
    scripts: dict[str, Mapping[str, str]] = {}
    for language in languages:
        codes = [folded(code) for code in language.plain_codes if "-" not in code]
        usual = next(filter(None, map(_usual_scripts().get, codes)), {"*": ""})
        variant = folded(language.code).partition("_")[2].partition("_")[0]
        names_script = len(variant) == len("latn")
        script = variant if names_script else usual.get(variant, usual["*"])
        for code in codes:
            scripts[code] = usual
            for name in _KOREAN if script in _KOREAN else [script]:
                ranks = ranked.setdefault(code, {}).setdefault(name, {})
                ranks.setdefault(0 if names_script else 2 if variant else 1, []).append(language)
    table: dict[str, list[Language]] = {}
    for code, by_script in ranked.items():
        best = {script: ranks[min(ranks)] for script, ranks in by_script.items()}
        table |= {f"{code}_{region}": best.get(script, []) for region, script in scripts[code].items()}
        table |= {f"{code}_{x}{end}": best[x] for x in best if x for end in ("", "_*")}
    return table


@functools.cache
def _usual_scripts() -> dict[str, dict[str, str]]:
    """CLDR's script for each language: by region where that matters, and under * for all others."""
    from babel.core import get_global

    found: dict[str, dict[str, str]] = {}
    for given, likely in get_global("likely_subtags").items():
        language, _, region = given.lower().partition("_")
        if language != "und" and len(region) < len("latn"):
            found.setdefault(language, {"*": ""})[region or "*"] = likely.lower().split("_")[1]
    return found


def ambiguity(fitting: Sequence[Language]) -> str:
    return f"fits several languages: choose among {_listed(fitting)}"


def folded(spelling: str) -> str:
    for pattern, replacement in SPELLING_RULES:
        spelling = re.sub(pattern, replacement, spelling)
    return spelling.encode(errors="replace").lower().decode()  # Only ASCII, as in a graph.


def without_tag(text: str) -> tuple[str, str]:
    """The code in the tag that the text starts with, if any, and the rest."""
    found = re.match(TAG, text)
    return (found[1], text[found.end() :].lstrip(" ")) if found else ("", text)


def _listed(entries: Sequence[object]) -> str:
    names = list(dict.fromkeys(map(str, entries)))
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more
