"""A program's messages: plain text with placeholders, and the JSON files that hold them."""

import dataclasses
import json
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from ...api.cancellation import cancellable
from ...api.errors import OptionError
from ..passage import WORD, Document, Mark, Passage
from . import plain
from .builder import with_bytes


class DocumentTexts(NamedTuple):
    """The texts of a file that is not itself one text."""

    texts: list[tuple[str, str]]  # Each with the name of its syntax.
    write: Callable[[Sequence[str]], str]  # The file, given their translations.


TAG_OPENING = r"<(?:/?[a-zA-Z]++|[!?/])"
_NUMBER = r"(?:[0-9]{1,4}|\*(?:[0-9]{1,3}\$)?)"
_CONVERSION = rf"{_NUMBER}?(?:\.{_NUMBER}?)?(?:(?:hh|ll|[hlLqjzt])?[a-zA-Z@]|<PRI\w{{1,20}}>)"
_NAME = r"(?:[0-9]{1,3}\$|\([^()\n]{0,80}\)|<(?!PRI)\w{1,80}>)"
# Addresses come first, since they may hold what looks like a placeholder. The rest are those of Qt, shells,
# browser extensions, i18next, Vue, Laravel and Lisp. Braces are protected in every format.
_OTHERS = rf"""(?P<address>\b[a-z]{{2,20}}://[^\s<>"`]*[^\s<>"`.,;:!?')\]]) | {WORD}
    | %% | %L?[0-9]{{1,2}}(?![0-9]) | \$t\([^()\n]{{1,200}}\) | \$\w++\$ | \$[1-9](?![0-9.,])
    | \$[a-zA-Z_]\w*+ | @(?:\.[a-z]++)?:[\w.-]*\w | (?<![^\s("']):[a-z]\w++ | ~[:@]?[ADSads%](?![a-z])"""
_PLACEHOLDER = (
    rf"(?<![0-9])(?:%{_NAME}[-+\#0]{{0,5}}{_CONVERSION}|(?P<positional>%[-+\#0]{{0,5}}{_CONVERSION}))"
)
# Where a message is known to go through printf, every % starts a directive.
_DIRECTIVE = (
    rf"%{_NAME}[-+\ \#0']{{0,5}}{_CONVERSION} | (?P<positional>%[-+\ \#0']{{0,5}}{_CONVERSION}) | %[^\w\s]"
)
_CHOICE = r"\{\s*+\w++\s*+,\s*+(?:plural|select(?:ordinal)?)\s*+,(?:\s*+offset: ?\d++)?\s*+[=\w-]++\s*+\{"
# What lies between the alternatives of ICU's {n, plural, one {...} other {...}}, or of Vue's "a | b".
_BETWEEN_CHOICES = re.compile(rf"(?P<cut>{_CHOICE}|\}}\s*+[=\w-]++\s*+\{{|\}}\s*+\}})|\{{[^{{}}]*+\}}")
_BETWEEN_FORMS = re.compile(r"(?P<cut> \| )|\{[^{}]*+\}")
_CONTROL = re.compile(r"[\0-\x08\x0e-\x1f]")

_JSON_STRING = re.compile(r'("(?:[^"\\]|\\.)*+")(\s*+:)?')
_IDENTIFIER = re.compile(r"[\w/.-]{0,200}[._#]\w[\w/.-]{0,200}")  # logo.png, #ff0000, en_US


class Syntax:
    def __init__(self, is_printf: bool) -> None:
        self._is_printf = is_printf
        self._pattern = f"{_DIRECTIVE if is_printf else _PLACEHOLDER} | {_OTHERS}"

    def placeholders(self, source: str, others: str = "(?!)") -> list[re.Match[str]]:
        count = r"\#" if re.search(_CHOICE, source) else "(?!)"
        return list(cancellable(re.finditer(f"{self._pattern} | {count} | {others}", source, re.VERBOSE)))

    def read(self, source: str) -> Document:
        """The reader of plain text sees one character for each placeholder, and each alternative apart."""
        found = self.placeholders(source)
        masked = spliced(source, [(*x.span(), WORD) for x in found])
        document: Document = []
        done = 0
        for between in (_BETWEEN_CHOICES if re.search(_CHOICE, source) else _BETWEEN_FORMS).finditer(masked):
            if between["cut"]:
                document += [*plain.read(masked[done : between.start()]), between[0]]
                done = between.end()
        document += plain.read(masked[done:])
        due = iter(found)
        return [
            re.sub(WORD, lambda _: next(due)[0], x) if isinstance(x, str) else self._unmasked(x, due)
            for x in cancellable(document)
        ]

    def _unmasked(self, passage: Passage, due: Iterator[re.Match[str]]) -> Passage:
        sources, marks = list(passage.sources), dict(passage.marks)
        for position, mark in sorted(marks.items()):
            first, *rest = sources[position].split(WORD)
            own = [next(due) for _ in rest]
            if sources[position] == WORD:
                mark = Mark(WORD, stands_apart=bool(own[0]["address"]))
            marks[position] = dataclasses.replace(mark, is_positional=any(x["positional"] for x in own))
            sources[position] = first + "".join(x[0] + after for x, after in zip(own, rest, strict=True))
        text = "".join(marks[i].kind if i in marks else x for i, x in enumerate(passage.text))
        return Passage(text, sources, marks, self._escape)

    def _escape(self, text: str, before: str, after: str, is_strict: bool) -> str:
        text = _CONTROL.sub("", text)
        if before.endswith("}") or after.startswith("{"):  # For ICU and Java, l'{name} quotes the brace.
            text = re.sub(r"(?<=\w)'(?=\w|$)" if after.startswith("{") else r"(?<=\w)'(?=\w)", "’", text)
        return text.replace("%", "%%") if self._is_printf else text

    def markup(self, source: str) -> Iterator[tuple[int, Hashable]]:
        """Nothing escapes these for every library, so a translation that adds one is not written."""
        turn = 0
        for byte, found in with_bytes(self.placeholders(source, f"{TAG_OPENING} | [{{}}<|]")):
            is_positional = bool(found["positional"])
            turn += is_positional
            if found[0] != "%%":
                yield byte, (found[0], turn * is_positional)


PLAIN, PRINTF = Syntax(is_printf=False), Syntax(is_printf=True)


def spliced(source: str, changes: Sequence[tuple[int, int, str]]) -> str:
    """With each range replaced. They are in order."""
    parts, done = [], 0
    for start, end, text in changes:
        parts += [source[done:start], text]
        done = end
    return "".join(parts) + source[done:]


def open_json(source: str, languages: tuple[str, str]) -> DocumentTexts:
    """Only strings are replaced, so the layout, the numbers' spelling and keys that occur twice all stay."""
    try:
        whole = json.loads(source, parse_int=str) if source.strip() else {}
    except (ValueError, RecursionError) as error:
        raise OptionError(f"this is not JSON ({error}): mend it, or name another format") from None
    if not isinstance(whole, dict):
        raise OptionError("JSON messages are one object: for a table, name its column with --column")
    values = ((x.span(), json.loads(x[1])) for x in cancellable(_JSON_STRING.finditer(source)) if not x[2])
    texts = [(span, text) for span, text in values if not _IDENTIFIER.fullmatch(text)]

    def write(translations: Sequence[str]) -> str:
        changed = ((span, new) for (span, old), new in zip(texts, translations, strict=True) if new != old)
        return spliced(source, [(*span, json.dumps(new, ensure_ascii=False)) for span, new in changed])

    return DocumentTexts([(text, "message") for _, text in texts], write)
