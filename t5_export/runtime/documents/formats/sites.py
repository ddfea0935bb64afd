"""What site generators add to Markdown: Docusaurus, Hugo, Jekyll, MkDocs, Obsidian, VitePress and GitHub.

The parser knows only CommonMark, so it gets a view of the source, byte for byte as long, in which each of
these is its nearest kin in CommonMark. An admonition, say, is a list item whose first line is a heading:

    source   !!! tip "Save often"
    view     -   #    Save often
"""

import re
from collections.abc import Hashable, Iterator

from ...api.cancellation import cancellable
from .builder import Label

_FRONT_MATTER = re.compile(
    rb"(---|\+\+\+)[ \t]*+\r?\n(?=[ \t]*+\S|\s*+[\w-]++ *+[:=])(?:.*+\n)*?(?:\1|\.\.\.)[ \t]*+(?=\r?\n|\Z)"
)
_LINE = re.compile(rb"^([ \t>]*+(?:(?:[-+*:]|[0-9]{1,9}[.)])[ \t]++)*+)([^\r\n]*+)", re.MULTILINE)
_ATTRIBUTES = rb"""\{(?:[:\#.]|\ ++[.\#]|\ *+[\w-]++=|/\*)[^{}\n]*+\}"""
# Whole lines. The first two have a body that is indented.
_OPENING = re.compile(
    rb"""(?P<admonition>(?:!!!|\?\?\?\+?)\ ?\w[\w\ -]*+(?:"(?P<title>.*)")?)
    | (?P<tab>===[!+]{0,2}\ ++"(?P<tab_title>.*)")
    | :{3,}+\ *+[\w-]++(?:\[(?P<bracketed>.*)\]|\ ++(?P<spaced>[^{].*?))(?:\ ?\{[^{}]*+\})?
    | :{3,}.*
    | /{3,}+(?:\ *+[\w-]++(?:\ *+\|\ *+(?P<piped>.*))?)?
    | \[![\w|-]++\][-+]?(?:\ ++(?P<callout>.*))?
    | \*\[[^\]]++\]:\ *+(?P<abbreviation>.*)
    | \{:[^{}]*+\} | \[TOC\] | (?:<<<|-+8<-+)(?:\ .*)?
    | import\ (?:.*\ from\ )?["'][^"']++["'];?""",
    re.VERBOSE,
)
_WRAPPER = re.compile(rb"<(/?)(?:div|figure|section|details|aside)\b[^<>]*+>")
_HOLDS_MARKDOWN = re.compile(rb"(?!.*translate).* markdown\b")
# None of these passes a blank line or a code fence, or its own opening, which would take quadratic time.
_GOES_ON = rb"(?!\n[ \t>]*+\r?\n|```|~~~)"
_SPAN = re.compile(
    rb"""(?P<listing>
        \{(?:%%-?|\{[<%%])\ *+(?P<name>highlight|code(?:-?block|-toggle)?|comment|mermaid|katex|math)\b
        (?:(?!```|~~~|\{(?:%%-?|\{[<%%])\ *+(?:end|/)?(?P=name)\b).)*+
        \{(?:%%-?|\{[<%%])\ *+(?:end|/)(?P=name)[^{}]*+\}\}?
      | \\begin\{(?P<environment>[a-z]++\*?)\}
        (?:(?:%(on)s(?!\\begin\{|\\end\{(?P=environment)\}).)*+(?:\\begin\{)?){1,20}+\\end\{(?P=environment)\}
    )
    | (?P<tag>\{%%(?:%(on)s(?!\{%%|%%\}).)*+%%\} | \{\{[<%%](?:%(on)s(?!\{\{|\}\}).)*+\}\})
    | (?P<word>
        \{\{(?:%(on)s(?!\{\{|\}\}).)*+\}\}
      | \$\$(?:%(on)s(?!\$\$).)++\$\$ | \$`[^`\n]++`\$
      | (?<![\w+])\+\+[\w-]++(?:\+(?:[\w-]++|"[^"\n]{1,40}+"))*+\+\+
    )
    | (?P<formula>
        \\{1,2}\((?:%(on)s(?!\\{1,2}[()]).)++\\{1,2}\) | \\{1,2}\[(?:%(on)s(?!\\{1,2}[\[\]]).)++\\{1,2}\]
      | (?<![\w$])\$(?!\s)[^$`\n]++(?<![\s\\])\$(?!\w)
    )
    | (?P<wiki>!?\[\[(?P<page>[^\[\]|\n]++)(?:\|(?P<alias>[^\[\]\n]++))?\]\](?![(\[]))
    | (?P<sign>
        (?<![\w:])(?::(?:[a-z][\w+-]*+|[-+]1|100):)++(?![\w:])
      | (?<![\w%%])%%%%(?:%(on)s(?!%%%%).)++%%%%
    )
    | (?P<last>(?:(?<=\s)\^[a-zA-Z0-9-]++|%(attributes)s)(?=[ \t\#]*+(?:\r?\n|\Z)))
    | (?P<attached>(?<=[\])*_`:])%(attributes)s)
    | \\. | (?<!`)(?P<ticks>`++)(?:[^`\n]++|(?!(?P=ticks)(?!`))`++){0,20}+(?P=ticks)(?!`)"""
    % {b"on": _GOES_ON, b"attributes": _ATTRIBUTES},
    re.VERBOSE | re.DOTALL,
)
_SPAN_LABELS = {"listing": Label.BREAK, "word": Label.WORD, "sign": Label.SIGN, "attached": Label.MORE}
_HIGHLIGHT = re.compile(rb"(?<![\w=^`])(==|\^\^)(?=[\w*])(?:%s[^=^`])++(?<!\s)(\1)(?![\w=^])" % _GOES_ON)
# A link or a note whose definition is in another file, as with mkdocstrings or Pandoc.
_UNDEFINED = re.compile(rb"(\[)[^\[\]]++(\]\[[^\[\]\n&\\]*+\])|\[(?:\^|-?@)[^\[\]\n&\\]++\]")
_DEFINITION = re.compile(rb"\[([^\[\]\n]++)\]:")
# GitBook writes each bracket of prose with a backslash, and prices have dollars.
_OF_MATHEMATICS = re.compile(rb"[=^]|\\[a-zA-Z]{2}|\w ?[+<] ?\w|_[{0-9]|\b\w_\w")
_OF_PROSE = re.compile(rb"[a-zA-Z\x80-\xff]{3}(?![\w(])")
_OF_MARKUP = re.compile(rb"""\]\(|</|["']>| \| """)
_NAMES_NO_TITLE = re.compile(rb"[#^/.:_*`$]|^toc$", re.IGNORECASE)
# A template's tag is a block if it has a line to itself, and no sentence goes on in the next.
_AFTER_A_BLOCK = re.compile(rb"[ \t]*+(?:\r?\n(?![ \t>]*+[a-z])|\Z)")
_BEFORE_A_BLOCK = re.compile(rb"(?:\A|\n)[ \t>]*\Z")
_TEMPLATE = re.compile(rb"\{[{%#]")
# Keeps a byte that starts a character, and makes the others ones that decoding drops.
_ONE_A_CHARACTER = bytes(0xFF if 0x80 <= byte < 0xC0 else ord(Label.MORE) for byte in range(256))
_BLANK = bytes(byte if byte in b"\r\n" else ord(" ") for byte in range(256))


class Site:
    def __init__(self, source: bytes) -> None:
        self.view = bytearray(source)
        self.syntax: list[tuple[int, Hashable]] = []  # Each piece's byte, and what no translation may change.
        self.pages: dict[int, str] = {}  # The name in each [[wiki link]] that has no other text, by its byte.
        self.wiki_links: list[re.Match[bytes]] = []
        self._source, self._labelled = source, bytearray(source)
        self._wrappers: list[bool] = []  # For each open <div> and its like, whether it holds Markdown.
        if found := _FRONT_MATTER.match(source):
            self.view[: found.end()] = found[0].translate(_BLANK)
        self._defined = {label.lower() for label in _DEFINITION.findall(source)}
        for found in self._all(_LINE):
            self._line(found)
        for found in self._all(_SPAN):
            self._span(found)
        for found in self._all(_HIGHLIGHT):
            self._hide(*found.span(1), Label.OPEN)
            self._hide(*found.span(2), Label.CLOSE)
        for found in self._all(
            _UNDEFINED
        ):  # The parser decides: labels count only in what it takes for text.
            if found[1]:
                self._label(*found.span(1), Label.OPEN)
            self._label(*found.span(2 if found[1] else 0), Label.CLOSE if found[1] else Label.SIGN)
        self.syntax += [(found.start(), found[0]) for found in self._all(_TEMPLATE)]

    def labelled(self, start: int, end: int) -> str:
        """That part of the source, with a label in place of each character of syntax."""
        return self._labelled[start:end].decode(errors="ignore")

    def _all(self, pattern: re.Pattern[bytes]) -> Iterator[re.Match[bytes]]:
        return iter(cancellable(pattern.finditer(bytes(self.view))))

    def _line(self, line: re.Match[bytes]) -> None:
        if b":" in line[1]:  # A term's definition.
            self.view[line.start() : line.end(1)] = line[1].replace(b":", b"-")
        start, end = line.start(2), line.start(2) + len(line[2].rstrip())
        for tag in cancellable(_WRAPPER.finditer(line.string, start, end)):
            if not tag[1]:
                self._wrappers.append(tag.span() == (start, end) and bool(_HOLDS_MARKDOWN.match(tag[0])))
            holds_markdown = self._wrappers and (self._wrappers.pop() if tag[1] else self._wrappers[-1])
            if holds_markdown and tag.span() == (start, end):
                self._hide(start, end, Label.BREAK, b"#".ljust(end - start))
        if not (found := _OPENING.fullmatch(line.string, start, end)):
            return
        titles = (found.span(x) for x in found.re.groupindex if found[x] and x not in ("admonition", "tab"))
        first, last = next(titles, (end, end))
        kin = b"-   #" if found["admonition"] else b"-\t#" if found["tab"] else b"#"
        self._hide(start, first, Label.BREAK, kin[: first - start].ljust(first - start))
        self._hide(last, end, Label.BREAK, b" " * (end - last))

    def _span(self, found: re.Match[bytes]) -> None:
        kind, (start, end) = found.lastgroup, found.span()
        if kind in _SPAN_LABELS:
            self._hide(start, end, _SPAN_LABELS[kind])
        elif kind == "last":
            is_attached = found.string[start - 1 : start] in b"])*_`:"
            self._hide(start, end, Label.MORE if is_attached else Label.SIGN)
        elif kind == "wiki":
            self._wiki_link(found)
        elif kind == "formula" and _is_formula(found[0]):
            self._hide(start, end, Label.WORD)
        elif kind == "tag":
            is_block = _BEFORE_A_BLOCK.search(found.string, max(start - 80, 0), start)
            is_block = is_block and _AFTER_A_BLOCK.match(found.string, end)
            self._hide(start, end, Label.BREAK if is_block else Label.TAG)

    def _wiki_link(self, found: re.Match[bytes]) -> None:
        start, end = found.span()
        page = found["page"].removesuffix(b"\\")  # In a table, the bar after it has a backslash.
        self.wiki_links.append(found)
        if found[0].startswith(b"!"):
            self._hide(start, end, Label.SIGN)
        elif not found["alias"] and (_NAMES_NO_TITLE.search(page) or page.lower() in self._defined):
            self._hide(start, end, Label.WORD)
        else:
            if not found["alias"]:
                self.pages[start] = page.decode()
            self._hide(start, found.start("alias" if found["alias"] else "page"), Label.OPEN)
            self.syntax[-1] = start, page
            self._hide(end - 2, end, Label.CLOSE)

    def _hide(self, start: int, end: int, label: Label, kin: bytes | None = None) -> None:
        """To the parser, % is punctuation that means nothing, and may be in an address."""
        if start < end:
            self.view[start:end] = b"%" * (end - start) if kin is None else kin
            self.syntax.append((start, self._source[start:end]))
            self._label(start, end, label)

    def _label(self, start: int, end: int, label: Label) -> None:
        self._labelled[start:end] = label.encode() + self._source[start + 1 : end].translate(_ONE_A_CHARACTER)


def _is_formula(text: bytes) -> bool:
    may_be_prose = _OF_PROSE.search(text) or re.match(rb"\\\[\S", text)  # As the citation \[1\] is.
    return bool(_OF_MATHEMATICS.search(text) or not may_be_prose) and not _OF_MARKUP.search(text)
