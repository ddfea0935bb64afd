"""Subtitles, gettext's catalogs and JSON messages, as other programs read them."""

import gettext
import html
import json
import re
import shutil
import subprocess

import pysubs2
import pytest
import webvtt

from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.languages import Language, Languages, Pair
from t5_export.runtime.api.options import Policy
from tests.runtime.documents.models import Scripted, hostile

SRT = """1
00:00:01,000 --> 00:00:02,000 X1:10 X2:20
{\\an8}<i>We walked along</i>
<i>the river until</i>

2
00:00:02,100 --> 00:00:04,000
the night came. It was cold.

3
00:00:04,000 --> 00:00:05,000
- Are you <b>sure</b> of it?
- Yes, since

4
00:00:15,000 --> 00:00:16,000
[door slams]
1999
"""
VTT = """WEBVTT a title

STYLE
::cue { color: red }

NOTE leave this
note alone

first cue
00:01.000 --> 00:02.000 align:start line:10%
<v Ann>Salt &amp; pepper are

00:02.000 --> 00:03.000
on the <c.loud>small</c> table.

NOTE and this

00:04.000 --> 00:05.000
One <00:04.500>more time.
"""
POT = r"""# A title.
msgid ""
msgstr ""
"Project-Id-Version: demo 1\n"
"Language: \n"
"Content-Type: text/plain; charset=CHARSET\n"
"Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\n"

#. For translators.
#: a.c:1
#, c-format
msgid "Copied %s to % d of %<PRIu64> places, 5%% done, at <a href=\"%s\">the site</a>.\n"
msgstr ""

#, fuzzy
#~ msgid "Old"
#~ msgstr "Alt"

#| msgid "Opened"
msgctxt "menu"
msgid ""
"\tOpen the "
"door \033[1m now"
msgstr ""

#, c-format
msgid "One file"
msgid_plural "%d files"
msgstr[0] ""
msgstr[1] ""

#, python-format
msgid "One day"
msgid_plural "%d days"
msgstr[0] ""
msgstr[1] ""

#, python-format
msgid "%(count)d cat of %(name)s"
msgid_plural "%(count)d cats of %(name)s"
msgstr[0] ""
msgstr[1] ""

#, python-brace-format
msgid "Hello {name}, you have {count} new letters"
msgstr ""

#, sh-format
msgid "Cannot read $file in ${folder} today"
msgstr ""

#, qt-format
msgid "Page %1 of %2"
msgstr ""
"""
JSON = """{
\t"hello": "Hello, {{name}}! Say \\"yes\\".",
\t"menu": {"open file": ["Open $t(app) now", 1.10, null, true], "icon": "logo.png", "none": "\\u0031"},
\t"cars": "no cars | one car | {n} cars",
\t"items": "{n, plural, =0 {no items} one {# item of {name}} other {# items}}"
}"""
SAVED = {
    "as it is": lambda text: text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "BOM": lambda text: "\ufeff" + text,
    "no final newline": str.rstrip,
}


def noisy(seed):
    signs = ["%", "%s", "%d", "{", "}", "{x}", '"', "\\", "-->", "<i>", "$x", "%1", "|", "\4", "\n\n"]
    return lambda text: f"{hostile(text + ' ' * seed)} {signs[seed % len(signs)]} z"


def into(code, write=str.upper):
    known = (Language("en", "English"), Language(code, code))
    model = Scripted(write, policy=Policy(languages=Languages(known, (Pair("en", code, ""),))))
    return lambda text: model(text, "po")


@pytest.fixture
def compiled(tmp_path):
    if not shutil.which("msgfmt"):
        pytest.skip("needs gettext's msgfmt")

    def compile(text):
        (tmp_path / "a.po").write_bytes(text.encode())
        command = ["msgfmt", "--check", "--use-fuzzy", "a.po"]  # Or it would check no new translation.
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr + text
        with open(tmp_path / "messages.mo", "rb") as stream:
            return gettext.GNUTranslations(stream)

    return compile


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize(("format", "text"), [("srt", SRT), ("vtt", VTT), ("json", JSON)], ids=range(3))
def test_a_file_keeps_its_form_however_it_was_saved(format, text, saved):
    assert Scripted()(saved(text), format) == saved(text)
    assert Scripted(str.upper)(saved(text), format) == saved(Scripted(str.upper)(text, format)) != saved(text)


@pytest.mark.parametrize("numbered", [True, False])
def test_a_sentence_is_translated_whole_and_shared_among_its_cues(numbered):
    model, text = Scripted(str.upper), SRT if numbered else re.sub(r"(?m)^\d\n", "", SRT)
    assert model(text, "srt") == re.sub(r"<.*?>|\{.*?\}", lambda x: x[0].lower(), text.upper())
    whole = {"We walked along the river until the night came.", "It was cold.", "Yes, since"}
    assert whole < set(model.prompts)


def test_cues_are_joined_only_where_a_sentence_goes_on():
    model, texts = Scripted(), ["Part 1", "I am Ok.", "Ask Mr.", "Smith in", "Paris.", "The End", "Thanks"]
    model("".join(f"00:00:0{i},000 --> 00:00:0{i},900\n{x}\n\n" for i, x in enumerate(texts)), "srt")
    assert model.prompts == ["Part 1", "I am Ok.", "Ask Mr. Smith in Paris.", "The End", "Thanks"]


@pytest.mark.parametrize("line", ["Well.\n...then go.", "Go <b>on</b>,<i>now\nor never"])
def test_odd_lines_keep_their_spaces_and_tags(line):
    cue = f"00:00:01,000 --> 00:00:02,000\n{line}\n"
    assert Scripted()(cue, "srt") == cue
    assert sorted(re.findall("<.*?>", Scripted(str.upper)(cue, "srt"))) == sorted(re.findall("<.*?>", cue))


def test_no_cue_is_left_empty_by_a_short_translation():
    cues = pysubs2.SSAFile.from_string(Scripted(lambda _: "Gut.")(SRT, "srt"), "srt")
    assert [cue.plaintext for cue in cues[:2]] == ["Gut.", "Gut. Gut."]


def test_only_the_cues_of_webvtt_change():
    expected = VTT.replace("Salt &amp; pepper are", "SALT &amp; PEPPER ARE").replace("more time", "MORE TIME")
    expected = expected.replace("on the <c.loud>small</c> table", "ON THE <c.loud>SMALL</c> TABLE")
    assert Scripted(str.upper)(VTT, "vtt") == expected.replace("One", "ONE")


@pytest.mark.parametrize("seed", range(15))
def test_what_a_model_writes_stays_text(seed, compiled):
    model = Scripted(noisy(seed))

    def srt(text):
        cues = pysubs2.SSAFile.from_string(text, "srt", keep_html_tags=True)
        return [(x.start, x.end, sorted(re.findall(r"<.*?>|\{.*?\}|-->", x.text))) for x in cues]

    def vtt(text):
        cues = webvtt.from_string(text)
        tags = sorted(tag for x in cues for tag in re.findall("<.*?>", x.raw_text))
        return [(x.identifier, x.start, x.end, bool(html.unescape(x.text))) for x in cues], tags

    assert srt(model(SRT, "srt")) == srt(SRT) and vtt(model(VTT, "vtt")) == vtt(VTT)
    messages = json.loads(model(JSON, "json"))
    assert messages["menu"]["open file"][1:] == [1.1, None, True] and messages["cars"].count("|") == 2
    assert re.sub(r"[^{}]", "", messages["items"]) == "{{}{{}}{}}"
    compiled(into("ru", noisy(seed))(POT))


def test_only_the_texts_of_json_messages_change():
    assert Scripted(str.upper)(JSON, "json") == (
        JSON.replace("Hello", "HELLO")
        .replace('Say \\"yes', 'SAY \\"YES')
        .replace("Open $t(app) now", "OPEN $t(app) NOW")
        .replace("no cars | one car | {n} cars", "NO CARS | ONE CAR | {n} CARS")
        .replace("{no items}", "{NO ITEMS}")
        .replace("# items", "# ITEMS")
        .replace("# item of", "# ITEM OF")
    )


def test_an_apostrophe_does_not_quote_a_placeholder():
    assert Scripted(lambda _: "Ouvrir l'X1")('{"a": "Open the {x}"}', "json") == '{"a": "Ouvrir l’{x}"}'


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_a_template_becomes_a_catalog_of_fuzzy_translations(compiled, saved):
    text = into("de")(saved(POT))
    catalog = compiled(text)
    assert catalog.info()["language"] == "de" and catalog.charset() == "UTF-8"
    assert catalog.pgettext("menu", "\tOpen the door \033[1m now") == "\tOPEN THE DOOR \033[1m NOW"
    assert catalog.gettext("Cannot read $file in ${folder} today") == "CANNOT READ $file IN ${folder} TODAY"
    assert [catalog.ngettext("One file", "", n) for n in (1, 2)] == ["ONE FILE", "%d FILES"]
    assert "COPIED %s TO % d OF %<PRIu64> PLACES, 5%% DONE" in re.sub('"\r?\n"', "", text)
    comments = [line for line in POT.splitlines() if line.startswith("#") and "format" not in line]
    assert set(comments) < set(text.splitlines()) and text.count("#, fuzzy") == 9
    assert into("de", str.lower)(text) == text


@pytest.mark.parametrize(("code", "one"), [("ru", "%d FILES"), ("ja", "%d FILES"), ("pl", "ONE FILE")])
def test_plurals_are_those_of_the_target_language(compiled, code, one):
    catalog = compiled(into(code)(POT))
    assert [catalog.ngettext("One file", "", n) for n in (1, 5, 21)] == [one, "%d FILES", "%d FILES"]
    cats = catalog.ngettext("%(count)d cat of %(name)s", "", 21)
    assert cats == f"%(count)d {'CAT' if code == 'ru' else 'CATS'} OF %(name)s"


def test_existing_translations_stay_and_a_missing_header_is_added(compiled):
    done = '# Mine.\nmsgid "Yes"\nmsgstr   "J" "a"\n\n'
    text = into("de")(f'{done}msgid "a cat"\nmsgid_plural "cats"\nmsgstr[0] "Kätzchen"\nmsgstr[1] ""')
    assert done in text and [compiled(text).ngettext("a cat", "", n) for n in (1, 2)] == ["Kätzchen", "CATS"]
    with pytest.raises(OptionError, match="Language is de, and not fr"):
        into("fr")(text)


@pytest.mark.parametrize(
    ("format", "text"),
    [("srt", "0:00:01,0 --> 0:00:02,0\n東京"), ("po", 'msgid "東京"\nmsgstr ""'), ("json", '{"a": "東京"}')],
)
def test_doubts_are_reported(format, text):
    assert Scripted().checked(text, format)[1] == ["UNREADABLE"]


@pytest.mark.parametrize(
    ("format", "text", "message"),
    [
        ("srt", "Only words.", "no line such as"),
        ("vtt", VTT.replace("00:03.000", "soon"), "line 13"),
        ("po", 'msgid "a"\nmsgstr ""\n\nmsgid "b\nmsgstr ""', "line 4"),
        ("po", POT, "give a target language"),
        ("json", '{"a": "b",}', "line 1"),
        ("json", '{"a":' * 100_000, "not JSON"),
        ("json", '[{"a": "b"}]', "--column"),
        ("json", '{"a": "\\ud800"}', "surrogate"),
    ],
    ids=range(8),
)
def test_a_broken_file_is_refused(format, text, message):
    with pytest.raises(OptionError, match=message):
        Scripted()(text, format)


@pytest.mark.parametrize(
    ("format", "text"),
    [("srt", "0:01 --> 0:02\n{}"), ("vtt", "WEBVTT\n\n0:01 --> 0:02\n{}"), ("json", '{{"a": "{}"}}')],
)
def test_a_lone_less_than_sign_opens_no_tag_with_the_models_words(format, text):
    model = Scripted(lambda _: "img src=x onerror=alert(1)>")
    assert not re.search("<[a-z]", model(text.format("<1 day is enough."), format))
