"""Seeded documents of each format. Other parsers than the product's judge what comes back."""

import collections
import itertools
import random

import lxml.html
import pytest
from markdown_it import MarkdownIt

from tests.runtime.documents.models import Scripted, hostile

SEEDS = range(100)
WORDS = "the cat sees a small house and we like it very much today".split()  # noqa: SIM905
SPANS = (
    "{{name{0}}}",
    "{{{{ x{0} }}}}",
    "%{0}$d",
    "%({0}a)s",
    "https://example.com/{0}/a?b=c",
    "Ørsted{0}",
    "Ж{0}я",
)
COMMONMARK = MarkdownIt("commonmark").enable(["table", "strikethrough"])


class Author:
    def __init__(self, seed, format):
        self._random, self._format = random.Random(seed), format
        self._numbers = itertools.count(100)
        self.spans = []

    def span(self, pattern):
        number = next(self._numbers)
        self.spans.append(pattern.format(number, chr(0x1F300 + number)))
        return self.spans[-1]

    def pairs(self):
        if self._format == "markdown":
            return [("*", "*"), ("**", "**"), ("~~", "~~"), ("[", "](/to)"), ("[", "][ref]"), ("<u>", "</u>")]
        return [("<b>", "</b>"), ('<a href="/a?b=1">', "</a>"), ("<em>", "</em>")]

    def words(self, wrap, pairs):
        choose, parts = self._random.choice, [self._random.choice(WORDS)]
        specials = {
            "text": ["`code {}`", "{1}"],
            "markdown": ["`code {}`", "![a cat](/{}.png)", "<https://a.b/{}>"],
            "html": ["<code>x &lt; {}</code>", '<img src="{}">', "<!-- note {} -->"],
        }
        for _ in range(self._random.randrange(7)):
            kind = self._random.randrange(12)
            if kind < 2:
                parts.append(self.span(choose([*SPANS, *specials[self._format]])))
            elif kind < 4 and pairs:
                pair = choose(pairs)
                inner = [other for other in pairs if other[0][0] != pair[0][0]]
                parts.append(pair[0] + self.words(wrap, inner) + pair[1])
            elif kind == 4:
                parts.append(
                    choose(["&amp;", "caf&eacute;", "\\*" if self._format == "markdown" else "*", "%s"])
                )
            elif kind == 6 and self._format != "text":  # It is text, until something is joined to it.
                parts.append(choose(["<1", "<é", "< a", "&", "<\uff49mg", "a\\ b", "!", "<{x}", "1 <"]))
            elif kind == 5:
                parts.append(f"{choose(WORDS)}{choose(['. The', ', and', wrap + 'we'])}")
            parts.append(choose(WORDS))
        return " ".join(parts)

    def prose(self, wrap=" "):
        sentences = (self.words(wrap, self.pairs()) for _ in range(self._random.randint(1, 3)))
        return self._random.choice([" ", "  "]).join(
            f"Now {text}{self._random.choice('.?!')}" for text in sentences
        )

    def block(self):
        prose, span = self.prose, self.span
        blocks = {
            "text": [
                lambda: prose("\n"),
                lambda: f"    - {prose()}\n    - {prose()}",
                lambda: f"1) {prose()}\t{prose()}\n> {prose()}  ",
            ],
            "markdown": [
                lambda: prose("\n"),
                lambda: f"## {prose()}",
                lambda: "> " + prose("\n> "),
                lambda: "1. " + prose("\n   ") + f"\n   - {prose()}",
                lambda: f"| {prose()} | a |\n|---|--:|\n| b | {prose()} |",
                lambda: span("```\nthe cat {}\n```"),
                lambda: f"<div>\nThe <b>cat</b> sees {span('{{it{}}}')}.\n</div>",
            ],
            "html": [
                lambda: "<p class=a>" + prose("\n  ") + "</p>",
                lambda: f"<ul><li>{prose()}<li>{prose()}<br>{prose()}</ul>",
                lambda: span("<pre>the cat\n {}</pre>"),
                lambda: span("<script>if (a<b) say('the cat {}')</script>"),
                lambda: span('<div translate="no">The <div>cat</div> {}</div>'),
            ],
        }
        return self._random.choice(blocks[self._format])()

    def document(self):
        blocks = [self.block() for _ in range(self._random.randint(1, 4))]
        text = "\n\n".join([*blocks, "[ref]: /to\n" * (self._format == "markdown")])
        if self._random.random() < 0.2:
            self.spans = [span.replace("\n", "\r\n") for span in self.spans]
            return text.replace("\n", "\r\n")
        return text


def structure(document, format):
    """Each element with its attributes and its ancestors, in any order."""
    tree = lxml.html.fromstring(f"<body>{COMMONMARK.render(document) if format == 'markdown' else document}")
    return collections.Counter(
        (str(x.tag), *x.attrib.items(), *(parent.tag for parent in x.iterancestors())) for x in tree.iter()
    )


@pytest.mark.parametrize("format", ["text", "markdown", "html"])
def test_with_a_model_that_copies_a_document_comes_back_unchanged(format):
    for seed in SEEDS:
        model, document = Scripted(), Author(seed, format).document()
        assert model(document, format) == document, seed
        assert model.prompts or "Now" not in document


@pytest.mark.parametrize("format", ["text", "markdown", "html"])
@pytest.mark.parametrize(
    "write", [str.upper, hostile, lambda text: "NOTHING"], ids=["orderly", "hostile", "deaf"]
)
def test_spans_and_structure_survive_whatever_the_model_writes(format, write):
    for seed in SEEDS:
        author = Author(seed, format)
        document = author.document()
        result = Scripted(write)(document, format)
        assert [span for span in author.spans if result.count(span) != 1] == [], (seed, document, result)
        assert result.count("%s") == document.count("%s")
        assert "Now" not in result, (seed, document, result)
        if format != "text":
            assert structure(result, format) == structure(document, format), (seed, document, result)
        elif write is str.upper:
            assert [x[:1].isspace() for x in result.split("\n")] == [
                x[:1].isspace() for x in document.split("\n")
            ]
            assert structure(result, "html") == structure(document, "html")
