"""Gettext's catalogs, .po and .pot.

Only empty translations and the header change: Babel's own writer wraps every entry anew, and adds flags.
"""

import contextlib
import gettext
import re
from collections.abc import Iterator, Sequence

from ...api.cancellation import cancellable
from ...api.errors import OptionError
from .messages import PLAIN, PRINTF, DocumentTexts, spliced

_STRING = r'"(?:[^"\\\r\n]|\\[abfnrtv"\\0-7]|\\x[0-9a-fA-F]{2})*+"'
_STRINGS = rf"(?:\s*+{_STRING})++"
_COMMENTS = r"(?:\s*+\#[^\r\n]*+)*+\s*+"
_TRANSLATION = rf"msgstr(?:\s*+\[\s*+[0-9]++\s*+\])?{_STRINGS}"
_ENTRY = re.compile(
    rf"""(?P<comments>{_COMMENTS}) (?P<context>msgctxt{_STRINGS}\s*+)? msgid(?P<singular>{_STRINGS})\s*+
    (?:msgid_plural(?P<plural>{_STRINGS})\s*+)? (?P<translations>(?:\s*+{_TRANSLATION})++)""",
    re.VERBOSE,
)
_PLURAL_FORMS = re.compile(r"nplurals\s*=\s*([1-9])\s*;\s*plural\s*=([^;]+)")
# The kinds of format strings in which a % may be text.
_NOT_PRINTF = re.compile(
    r"no-|.*brace|(java|csharp|c\+\+|rust|qt|qt-plural|kde|kde-kuit|sh|lisp|scheme)-format"
)

Entry = re.Match[str]


def open_catalog(source: str, languages: tuple[str, str]) -> DocumentTexts:
    entries = list(_entries(source))
    header = next((x for x in entries if not x["context"] and not _text(x["singular"])), None)
    entries = [x for x in entries if x is not header]
    if not entries:
        return DocumentTexts([], lambda _: source)
    newline = (re.findall("\r\n|\r|\n", source[:10_000]) or ["\n"])[0]
    old_fields = _translations(header)[0] if header else ""
    fields = _fields(old_fields, entries, *languages)
    wanted = _plural_forms(_field(fields, "Plural-Forms")) if any(x["plural"] for x in entries) else []
    # Of each entry that lacks a translation: every form's own, or else the text to translate for it.
    due = {x: forms for x in cancellable(entries) if (forms := _forms(x, wanted))}

    def write(translations: Sequence[str]) -> str:
        new, changes = iter(translations), []
        if not header:
            changes.append((0, 0, f'msgid ""\n{_spelled([fields], False)}\n\n'))
        elif fields != old_fields:
            changes.append((*header.span("translations"), _spelled([fields], False, width=0)))
        for entry, forms in cancellable(due.items()):
            texts = [own or next(new) for own, _ in forms]
            changes += [*_fuzzy(entry), (*entry.span("translations"), _spelled(texts, bool(entry["plural"])))]
        changes.sort(key=lambda change: change[0])
        return spliced(source, [(start, end, text.replace("\n", newline)) for start, end, text in changes])

    return DocumentTexts(
        [(text, _syntax(x)) for x, forms in due.items() for own, text in forms if not own], write
    )


def finished(source: str) -> set[tuple[str, ...]]:
    """Each translation that is not fuzzy, after its context and its source. A broken entry is passed over."""
    entries = (x for part in re.split(r"\n\s*\n", source) for x in _leading_entries(part))
    return {
        (_text(x["context"] or ""), _text(x["singular"]), *_translations(x))
        for x in entries
        if _text(x["singular"]) and any(_translations(x)) and "fuzzy" not in _flags(x)
    }


def _leading_entries(source: str) -> Iterator[Entry]:
    with contextlib.suppress(OptionError):
        yield from _entries(source)


def _entries(source: str) -> Iterator[Entry]:
    done = 0
    while entry := _ENTRY.match(source, done):
        yield entry
        done = entry.end()
    if rest := re.sub(_COMMENTS, "", source[done:], count=1):
        line = len(source[: len(source) - len(rest) + 1].splitlines())
        raise OptionError(f"the catalog is broken at or after line {line}: `msgfmt --check` says how")


def _text(strings: str) -> str:
    escaped = "".join(x[1:-1] for x in re.findall(_STRING, strings))
    return escaped.encode().decode("unicode_escape").encode("latin-1", "replace").decode(errors="replace")


def _translations(entry: Entry) -> list[str]:
    return [_text(x) for x in re.findall(_TRANSLATION, entry["translations"])]


def _spelled(texts: Sequence[str], is_plural: bool, width: int = 76) -> str:
    from babel.messages.pofile import normalize

    keywords = [f"msgstr[{i}]" for i in range(len(texts))] if is_plural else ["msgstr"]
    return "\n".join(f"{x} {normalize(text, width=width)}" for x, text in zip(keywords, texts, strict=True))


def _own_comments(entry: Entry, kind: str) -> list[re.Match[str]]:
    """Those before an obsolete entry, which starts with #~, are that one's."""
    lines = list(re.compile(r"#[^\r\n]*").finditer(entry.string, *entry.span("comments")))
    first = max((i + 1 for i, line in enumerate(lines) if line[0].startswith("#~")), default=0)
    return [line for line in lines[first:] if line[0].startswith(kind)]


def _flags(entry: Entry) -> list[str]:
    return [flag.strip() for line in _own_comments(entry, "#,") for flag in line[0][2:].split(",")]


def _syntax(entry: Entry) -> str:
    is_printf = any(x.endswith("-format") and not _NOT_PRINTF.match(x) for x in _flags(entry))
    return "printf" if is_printf else "message"


def _fuzzy(entry: Entry) -> list[tuple[int, int, str]]:
    if "fuzzy" in _flags(entry):
        return []
    if lines := _own_comments(entry, "#,"):
        return [(lines[-1].start(), lines[-1].start() + 2, "#, fuzzy,")]
    place = min([entry.end("comments"), *(line.start() for line in _own_comments(entry, "#|"))])
    return [(place, place, "#, fuzzy\n")]


def _forms(entry: Entry, wanted: list[set[int]]) -> list[tuple[str, str]]:
    """Each form's translation, or "", with its source. None at all if the entry is translated."""
    own, singular = _translations(entry), _text(entry["singular"])
    if all(own):
        return []
    if not entry["plural"]:
        return [("", singular)] if singular else []
    plural, syntax = _text(entry["plural"]), PRINTF if _syntax(entry) == "printf" else PLAIN
    one, many = (syntax.placeholders(x, r"\{[^{}]*+\}") for x in (singular, plural))
    names, all_names = (sorted(x[0] for x in found) for found in (one, many))
    # "One file" may lack the number only in a form that is for 1 alone: Russian's first is for 21 too.
    may_lack = set(names) <= set(all_names) and not any(x["positional"] for x in (many if one else ()))
    may_lack &= "python-format" not in _flags(entry) or not any(x["positional"] for x in many)
    sources = [
        singular
        if 1 in counts and 2 not in counts and (names == all_names or (may_lack and counts == {1}))
        else plural
        for counts in wanted
    ]
    if any(own[len(sources) :]):
        return []
    forms = list(zip([*own, *[""] * len(sources)], sources, strict=False))
    return [] if all(text for text, _ in forms) else forms


def _plural_forms(field: str) -> list[set[int]]:
    """For each form, the counts below 200 that take it."""
    if not (found := _PLURAL_FORMS.search(field)):
        raise OptionError("the catalog has plurals: give a target language, or set Language in its header")
    try:
        forms = list(map(gettext.c2py(found[2].strip()), range(200)))
    except (ValueError, ArithmeticError, SyntaxError) as error:
        raise OptionError(f"the catalog's Plural-Forms cannot be read ({error!s:.60}): mend it") from None
    return [{n for n, form in enumerate(forms) if form == index} for index in range(int(found[1]))]


def _field(fields: str, name: str) -> str:
    return ["", *re.findall(f"(?im)^{name}:(.*)", fields)][-1].strip()


def _with_field(fields: str, name: str, value: str) -> str:
    if _field(fields, name).lower() == value.lower():
        return fields
    changed, count = re.subn(f"(?im)^{name}:.*", lambda _: f"{name}: {value}", fields)
    return changed if count else f"{fields.rstrip()}\n{name}: {value}\n".lstrip()


def _fields(fields: str, entries: Sequence[Entry], source: str, target: str) -> str:
    """The header, with the translation's encoding, language and plural forms."""
    from babel.messages.plurals import get_plural

    declared, wanted = _locale(_field(fields, "Language")), _locale(target)
    is_other = bool(declared and wanted) and declared.partition("_")[0] != wanted.partition("_")[0]
    if is_other and (declared.partition("_")[0] != source or any(any(_translations(x)) for x in entries)):
        raise OptionError(
            f"the catalog's Language is {declared}, and not {wanted}: translate its .pot file instead"
        )
    if wanted and (is_other or not declared):
        fields = _with_field(fields, "Language", wanted)
    language = wanted if is_other else declared or wanted
    has_forms = _PLURAL_FORMS.search(_field(fields, "Plural-Forms"))
    # A template's own forms are those of its source language.
    is_template = not declared and not any(any(_translations(x)) for x in entries)
    if language and (is_other or is_template or not has_forms):
        fields = _with_field(fields, "Plural-Forms", get_plural(language).plural_forms)
    return _with_field(fields, "Content-Type", "text/plain; charset=UTF-8")


def _locale(code: str) -> str:
    """As gettext spells it, or "" for what is no language's code."""
    from babel import Locale, UnknownLocaleError

    try:
        code = code.replace("-", "_").partition("@")[0]
        locale = Locale.parse(code)
    except (ValueError, UnknownLocaleError):
        return ""
    return str(locale) if "_" in code else locale.language
