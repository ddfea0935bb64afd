"""Markdown as site generators read it, and the attributes of HTML."""

import re

import lxml.html
import pytest
from markdown_it import MarkdownIt

from t5_export.runtime.api.languages import Language, Languages, Pair
from t5_export.runtime.api.options import Policy
from tests.runtime.documents.models import Scripted, hostile

# The model writes capitals. Each text between ‹ and › must be translated, and nothing else.
DOCUMENTS = [
    "---\ntitle: a b\n---\n‹Hello.›\n\n---\n## ‹Usage›\n‹The book is red.›\n\n---\n‹Thanks.›\n",
    "+++\ntitle = 'é'\n+++\n‹Go›\n\n+++\n# ‹on›\n+++\n",
    "---\r\n\r\ntitle: a\r\n---\r\n‹Go›",
    "---\n\n‹After a rule.›\n\n---\n",
    "# ‹Hello›\r\r```\rthe code\r```\r:::tip\r‹Go›\r:::\r",
    ":::tip\n‹The file is large.›\n:::\n‹After it.›",
    ":::note[‹Your **title**›]{.wide}\r\n\r\n‹Text›\r\n\r\n:::\r\n",
    ":::: details ‹Click me› {open}\n::: code-group\n```sh [npm]\nnpm i\n```\n:::\n::::",
    "::: {.callout-note}\n- ‹one›\n:::\n‹two›\n\n::: package.module\n    options: none",
    "::: tip\n<div>‹one›</div>\n:::\n::: warning\n‹two›\n:::",
    "/// note | ‹Some title›\n‹Text›\n///",
    "!!! warning\n\n    ‹The file is large.›\n\n        code\n\n‹After›\n\n    code",
    '???+ note inline end "‹Save often›"\n    ‹Text›\n\n    !!! tip ""\n\n        ‹More›',
    '=== "‹First tab›"\n\n    ``` sh\n    ls\n    ```\n\n    1. ‹Step›\n\n=== "‹Other›"\n    ‹Text›',
    '`term`\n\n:   ‹Its meaning›\n\n    ‹and more›\n\n:   !!! note "‹Title›"\n\n        ‹Text›',
    "> [!NOTE]\n> ‹Text›\n\n> [!faq]- ‹Why so?›\n> ‹Because.› ^block-1",
    '```md\n!!! note "a title"\n\n    text $$\n```\n‹Go›\n```\n$$ {{ a\n```\n‹on }}›',
    ":warning: ‹Do not› :material-check:{ .big } ‹go at 10:30:00› :+1::tada:",
    "‹Press› ++ctrl+alt+del++ ‹for ==this text== or ^^that^^› %%a comment%%",
    "[[History|‹the past›]] ‹and› ![[a picture.png|100]] ‹and› [[Page#Part]]\n\n[[toc]]\n\n[TOC]",
    r"‹It is› \(a + b\) ‹or› \[ x_i *y* \] ‹or› $a*b$ ‹and› $c*d$ ‹or› $x$‹, not $5 or $6›",
    "$$\na = b\n- c\n$$\n\n\\begin{align}\nx &= y \\\\\n\\end{align}\n\n‹Go›",
    '‹See [the guide]›({{ site.url }}/a_b) ‹or [this]›({% link a b.md %}) ‹or [that]›({{< ref "a" >}}).',
    '{{< note title="a *b*" >}}\n‹Text›\n{{< /note >}}\n{{% tab a %}}\n‹More›\n{{% /tab %}}',
    "{% highlight ruby %}\ndef a\n\n  puts b\nend\n{% endhighlight %}\n‹Go› {% if a %}‹on›{% endif %}",
    "‹Use› `{{` ‹and› `}}` ‹or› `$` ‹and› `$`.",
    "## ‹Title› {#an-id}\n\n‹Text›\n{: .note }\n\n[‹Go›](a){ .md-button } ‹now›\n\n*[HTML]: ‹A language›",
    "import Tabs from '@theme/Tabs';\n\n<<< @/a/file.js\n\n--8<-- \"a file\"\n\n‹Go›",
    '<figure markdown="span">\n  ![a](b.png){ width="300" }\n  <figcaption>‹Text›</figcaption>\n</figure>',
    '<div class="result" markdown>\n‹See [this]›[a]\n</div>\n  [a]: /b',
    "‹See [this class]›[package.Class] ‹and› [@smith] ‹here›[^elsewhere].",
    "‹Use [brackets], a * b, ~5, a | b, the # sign, a _ line, a\\ b and R&D›",
    "‹From 5%% of all to 9%% of some›",
    "{{< code-toggle a />}}\n‹Go›\n{{< code-toggle >}}\nkey = true\n\nother = 1\n{{< /code-toggle >}}",
    "‹-5 degrees›\n\n‹[See this]›[a]‹: it costs \\$5›\n\n[a]: /b",
    '‹See› <img src="a" alt="‹a cat›"> ‹here›\n\n> <p title="‹a dog›">\n> <img alt="‹a cow›">',
]


def source_of(document):
    return re.sub("[‹›]", "", document)


@pytest.mark.parametrize("document", DOCUMENTS)
def test_syntax_is_kept_and_its_text_translated(document):
    expected = re.sub("‹(.*?)›", lambda found: found[1].upper(), document)
    assert Scripted(str.upper)(source_of(document), "markdown") == expected
    assert Scripted()(source_of(document), "markdown") == source_of(document)


@pytest.mark.parametrize("document", DOCUMENTS)
def test_syntax_survives_whatever_the_model_writes(document):
    for salt in range(5):
        result = Scripted(lambda text, salt=salt: hostile(text + " a" * salt))(
            source_of(document), "markdown"
        )
        for syntax in re.findall(r"[^\s()\[\]]{3,}", re.sub("‹.*?›", " ", document)):
            assert syntax in result


def test_a_sentence_is_whole_across_syntax_and_ends_at_a_block():
    model = Scripted()
    model(
        "{{< note >}}\nRun the\n{{< term a >}}\nwith $x$ now\n{{< /note >}}\n:::tip Hint\nGo\n:::", "markdown"
    )
    assert model.prompts == ["Run the X1 with X2 now", "Hint", "Go"]


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ("[[History]] is fun.", "[[History|HISTORY]] IS FUN."),
        ("a | b\n-|-\n[[Old maps]] | [[Art\\|art]]", "A | B\n-|-\n[[Old maps\\|OLD MAPS]] | [[Art\\|ART]]"),
        ("See [[#Old maps]].\n\n# Old maps", "SEE [[#OLD MAPS]].\n\n# OLD MAPS"),
        ("Go [on]{ .button } now\n\n[on]: /a", "GO [ON][on]{ .button } NOW\n\n[on]: /a"),
    ],
)
def test_a_link_that_is_named_by_its_words_keeps_its_target(document, expected):
    assert Scripted(str.upper)(document, "markdown") == expected


@pytest.mark.parametrize(
    "written",
    ["{{ a }}", "{% a %}", "{{< a >}}", ":::tip", "!!! note", "??? note", '=== "a"', "/// note",
     ": a", "[TOC]",
     "[[a]]", "[!NOTE]", "$$a$$", "$a$", ":smile:", "%%a%%", "==a==", "a {#b}", "<<< /a", "import 'a'"],
)  # fmt: skip
def test_the_model_writes_no_syntax_of_a_site(written):
    result = Scripted(lambda text: written)("> See [a] b", "markdown")
    assert result != f"> {written}" and not re.search(r"\{|\[\[", result)
    assert lxml.html.fromstring(MarkdownIt().render(result)).text_content().strip() in (written, "See [a] b")


@pytest.mark.parametrize("format", ["markdown", "html"])
def test_the_model_opens_no_template_tag(format):
    model = Scripted(lambda text: "% a {{ b")
    assert not re.search(r"\{[{%]", model("<p>{Go</p><img alt='{Go }'>\n\n{Go", format))


def test_a_wiki_link_is_not_wrapped():
    model = Scripted(lambda text: "A [b c d e f g] h i" if "[" in text else "A b c d e f g h i")
    assert model("See all the\n[[page|maps]] now", "markdown") == "A [[page|b c d e f g]] h\ni"


def reached(document):
    """The heading that each link reaches, by GitHub's ids and those that are spelled out."""
    tree, ids, seen = lxml.html.fromstring(MarkdownIt().render(document)), {}, []
    for number, heading in enumerate(tree.xpath("//h1|//h2")):
        slug = re.sub(r"[^\w -]", "", heading.text_content().lower()).replace(" ", "-")
        spelled = [*heading.xpath(".//@id"), *re.findall(r"\{#(.*)\}", heading.text_content())]
        for name in (f"{slug}-{seen.count(slug)}" if slug in seen else slug, *spelled):
            ids.setdefault(name, number)
        seen.append(slug)
    return [ids.get(address.partition("#")[2]) for address in tree.xpath("//@href")]


@pytest.mark.parametrize("write", [lambda text: text.replace("s", "z"), lambda text: "Titel"])
def test_links_reach_the_same_headings(write):
    document = (
        "[a](#known-problems) [b](#usage-1) [c][d] [e](#own) <a href='#use-pip--co'>f</a> [g](#none)\n\n"
        "# Known problems\n## Usage\n:::tip Usage\n:::\n\nUsage\n---\n## End {#own}\n> ## *Use* `pip` & Co.\n"
        "## Not linked\n\n[d]: guide.md#usage"
    )
    result = Scripted(write)(document, "markdown")
    assert reached(result) == reached(document) == [0, 2, 1, 3, 4, None]
    assert result.count("<a id=") == 4


def test_a_heading_may_come_to_start_with_syntax():
    model = Scripted(lambda text: " ".join(reversed(text.split())))
    assert model("Go $x$\n===\n[a](#go-x)", "markdown") == '<a id="go-x"></a>$x$ Go\n===\n[a](#go-x)'


def test_a_heading_keeps_another_generators_id_and_an_unchanged_one_needs_none():
    document = "[a](#cafe-menus) [b](#menus_1) [c](#api)\n\n# Café & menus\n# Menus\n# Menus\n# API"
    result = Scripted(lambda text: text.replace("enus", "enüs"))(document, "markdown")
    assert result.endswith(
        '# <a id="cafe-menus"></a>Café & menüs\n# Menüs\n# <a id="menus_1"></a>Menüs\n# API'
    )


@pytest.mark.parametrize(
    "document",
    [
        '<p>‹See› <img src=a ALT=\'‹a cat›\' data-alt="a cat"> ‹and› <a title="‹R&amp;D for› {x}">‹é›</a>',
        '<meta content="‹Our shop›" name="description"><meta name="author" content="Our shop">',
        '<textarea placeholder="‹Your name›"><img alt="Your name"></textarea><link title="dark">',
        '<p translate=no><img alt="cat"><p><img alt="‹cat›"><img alt="cat" class=notranslate><img alt="">',
        '<!-- <img alt="cat"> --><img src="alt=cat" alt="Logo of {{ t "a" }}"><img alt="cat',
    ],
)
def test_attributes_that_readers_see_are_translated(document):
    expected = re.sub("‹(.*?)›", lambda found: found[1].upper(), document).replace("&AMP;", "&amp;")
    assert Scripted(str.upper)(source_of(document), "html") == expected


@pytest.mark.parametrize("format", ["markdown", "html"])
@pytest.mark.parametrize("value", ['"cat"', "'cat'", "cat"])
def test_a_value_cannot_leave_its_quotes(format, value):
    written = "a\" onload='b' |`><i> &amp;"
    result = Scripted(lambda text: written)(f"|1|\n|-|\n|<img alt={value} src=x>|", format)
    page = MarkdownIt().enable("table").render(result) if format == "markdown" else result
    assert [dict(x.attrib) for x in lxml.html.fromstring(page).iter("img", "i")] == [
        {"alt": written, "src": "x"}
    ]


@pytest.mark.parametrize("told", [{"target_language": "German"}, {"prefix": "to German:"}])
@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("<html><p>a", '<html lang="de"><p>A'),
        ("<HTML lang=en xml:lang='en'>a", "<HTML lang=\"de\" xml:lang='de'>A"),
        ('<p lang="en-GB">a <i lang="la">b</i>', '<p lang="de">A <i lang="la">B</i>'),
        ('<html lang="en" translate="no">a', '<html lang="en" translate="no">a'),
    ],
)
def test_the_language_is_set(told, page, expected):
    known = (Language("en", "English", ("en",)), Language("deu_Latn", "German", ("de",)))
    languages = Languages(known, (Pair("en", "deu_Latn", "to German: "),))
    model = Scripted(
        lambda text: text.removeprefix("to German: ").upper(), policy=Policy(languages=languages)
    )
    assert model(page, "html", **told) == expected
