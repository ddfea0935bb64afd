import re

import pytest
import sentencex
from markdown_it import MarkdownIt

import t5_export
from t5_export.runtime.api.calls import Kind, Output, Result
from t5_export.runtime.api.languages import Language, Languages, Pair
from t5_export.runtime.api.options import Policy
from t5_export.runtime.documents.formats import html
from tests.artifacts.test_stored_exports import unpacked
from tests.runtime.documents.models import Scripted


def backwards(text):
    return " ".join(reversed(text.rstrip(".").split())) + "."


@pytest.mark.parametrize(
    ("format", "document", "prompts"),
    [
        (
            "text",
            'Dr. Lee is in. "Why? Tell me!" Ms. Roe said so.',
            ["Dr. Lee is in.", '"Why?', 'Tell me!"', "Ms. Roe said so."],
        ),
        ("text", "No. I said no. Okay, it is No. 5.", ["No.", "I said no.", "Okay, it is No. 5."]),
        ("text", "See SUMMARY.md or a_b.tar.gz, e.g. now.", ["See X1 or X2, e.g. now."]),
        ("markdown", r"So \\( a dx = b \\) holds." "\n\n" r"\\[ \mu = x \\]", ["So X1 holds."]),
        ("srt", "0:01 --> 0:02\n♪ Sing along ♪\n\n0:02 --> 0:03\nand go", ["Sing along", "and go"]),
        ("text", '"Why?" she asked. Yes. Yes. Yes.', ['"Why?" she asked.', "Yes."]),
        (
            "text",
            "Open file\nSave all files\nQuit\napples\npears",
            ["Open file", "Save all files", "Quit", "apples", "pears"],
        ),
        (
            "text",
            "This line was wrapped\n  by hand.\n  - a) Item\tcell",
            ["This line was wrapped by hand.", "Item", "cell"],
        ),
        (
            "text",
            "The quick brown fox jumps over the lazy dog and into the\nForest of Dean.",
            ["The quick brown fox jumps over the lazy dog and into the Forest of Dean."],
        ),
        (
            "text",
            "Hello, {name}! Press <b>OK</b> at http://a.b/c.",
            ["Hello, X1!", "Press OK at X1.", "Press [OK] at X1."],
        ),
        (
            "text",
            "Use <file> with <pre> for 50% off, or $5 and $6",
            ["Use X1 with", "for 50% off, or $5 and $6"],
        ),
        (
            "text",
            "The X1 drive [new] has %dx <i>room</i>",
            ["The X1 drive [new] has Z1 x room", "The X1 drive [new] has Z1 x (room)"],
        ),
        ("text", "😀 Ørsted pays 5 m² in 東京 😀\nПривет\n12:30", ["X1 pays 5 X2 in X3"]),
        ("text", "\x1b[1;32mAll done\x1b[0m\\n", ["All done"]),
        ("text", "Ärger or ärger", ["X1 or ärger"]),
        ("text", r"Copy C:\new\table to ~/my/dir with --dry-run", ["Copy X1 to X2 with X3"]),
        (
            "markdown",
            "---\na: b\n---\n# A *big* cat\n\n    code\n\n- [x] **Done it.**",
            ["A big cat", "A [big] cat", "Done it."],
        ),
        (
            "html",
            "<a>Home</a> | <a>About</a><p><b>H</b>i caf&eacute;<![x]> <y",
            ["Home", "About", "Hi café", "[Hi] café"],
        ),
        ("html", "<p translate=no>a<p>One <span class='b notranslate'>c</span> two<script>d", ["One X1 two"]),
    ],
)
def test_what_the_model_is_asked(format, document, prompts):
    model = Scripted()
    assert model(document, format) == document
    assert (model.prompts, len(model.calls)) == (prompts, 1)


def test_sentences_end_by_the_rules_of_the_source_language():
    model = Scripted()
    model("Am 3. Mai kam er an. Gut so.", source_language="de")
    assert model.prompts == ["Am 3. Mai kam er an.", "Gut so."]
    assert (
        Scripted({"你好。": "Hello.", "我很好。": "Fine."}.get)("你好。我很好。", source_language="zh")
        == "Hello. Fine."
    )


@pytest.mark.parametrize(
    ("text", "language", "sentences"),
    [
        ("Welcome to {app}. Click here now.", "en", 2),
        ("Write to ann@example.com. {name} reads it. Run `make`. Users wait.", "en", 4),
        ("Get version %d.%d. Ask Dr. {name} for it.", "en", 2),
        ("Am {day}. Mai kam {name}. Gut so.", "de", 2),
    ],
)
def test_a_sentence_may_end_in_a_span(text, language, sentences):
    model = Scripted()
    assert model(text, source_language=language) == text
    assert len(model.prompts) == sentences


def test_spans_move_with_their_words_but_positional_ones_keep_their_order():
    model = Scripted(backwards)
    assert model("{a} likes <b>you</b> and {b}.") == "{b} and <b>you</b> likes {a}."
    assert model("Take %s then put %d down.") == "Take %s put then %d down."


@pytest.mark.parametrize(
    ("plain", "tagged", "expected"),
    [
        ("Das Haus ist wunderbar.", "Das Haus ist [weniger] .", "Das Haus ist **wunderbar**."),
        ("Ein wunderbares Haus!", "Das Haus ist [wunderbar].", "Ein **wunderbares** Haus!"),
        ("Es ist sehr schön hier.", "Es ist [toll] hier.", "Es ist **sehr schön** hier."),
        ("Welch herrliches Haus.", "Ohne Klammern.", "Welch **herrliches** Haus."),
        ("Es ist, wie es ist.", "Es ist [, wie] es ist.", "Es ist, **wie** es ist."),
        ("Nichts davon passt hier zusammen.", "Das Haus ist ja [toll].", "Das Haus ist ja **toll**."),
    ],
)
def test_tags_do_not_change_the_words(plain, tagged, expected):
    answers = {"The house is wonderful.": plain, "wonderful": "herrlich"}
    model = Scripted(lambda text: answers.get(text, tagged))
    assert model("The house is **wonderful**.", "markdown") == expected


def test_a_model_that_drops_stand_ins_translates_around_them():
    model = Scripted(lambda text: " ".join(x for x in text.upper().rstrip(".").split() if x.isalpha()) + ".")
    assert model("Say hello to {name}, and <b>wave</b> now.") == "SAY HELLO TO {name}, AND <b>WAVE</b> NOW."


def test_a_sentence_that_is_too_long_is_cut_at_its_clauses_and_nothing_is_lost():
    clause = "one two three four five six seven"
    model = Scripted(str.upper, longest=10)
    assert model(f"{clause}, {clause}; {clause}.") == f"{clause}, {clause}; {clause}.".upper()
    assert set(model.calls[-1][0]) <= {clause, f"{clause}."}


def test_an_output_that_ends_early_as_if_it_were_done_is_not_believed():
    sentence = " ".join(["a b"] * 70)
    assert Scripted(lambda text: text.upper()[:227])(sentence) == sentence.upper()
    model = Scripted(lambda text: text.upper() if len(text) < 60 else "A B")
    assert model.checked(sentence) == (sentence.upper(), [])


def test_wrapped_lines_stay_wrapped():
    source = "> one two three four\n> five six seven eight.\n"
    assert Scripted(backwards)(source, "markdown") == "> eight seven six five\n> four three two one.\n"


def test_translated_text_stays_text():
    model = Scripted(lambda text: "1. <script> & *b* [c](d)")
    assert model("<p>Hi</p>", "html") == "<p>1. &lt;script&gt; &amp; *b* [c](d)</p>"
    assert model("Hi", "markdown") == r"1\. &lt;script> & \*b\* \[c\](d)"


def test_a_page_in_a_legacy_encoding_gets_character_references():
    page = '<meta http-equiv=Content-Type content="text/html; charset=ISO-8859-1"><p>{}'
    assert Scripted(lambda text: "Grüße")(page.format("Hi"), "html") == page.format("Gr&#252;&#223;e")


def test_a_link_that_is_its_own_label_keeps_its_address():
    labels = "\n\n[the guide]: /a\n[more]: /b"
    result = Scripted(str.upper)(f"Read [the guide] or [more][].{labels}", "markdown")
    assert result == f"READ [THE GUIDE][the guide] OR [MORE][more].{labels}"


@pytest.mark.parametrize(
    ("format", "document", "expected"),
    [
        ("text", "Cloud storage beats a cloud, not clouds.", "Objektspeicher BEATS A wolke, NOT CLOUDS."),
        (
            "text",
            "Cloud: tell us of the US, in C++ and `cloud`.",
            "Wolke: TELL US OF THE USA, IN C++ 23 AND `cloud`.",
        ),
        ("text", "Ask Ørsted about cloud  storage", "ASK Orsted ABOUT Objektspeicher"),
        ("text", "A cafe\u0301 or café, no cloud\u0301", "A Bar OR Bar, NO cloud\u0301"),
        ("html", "<p id=cloud>R&amp;D</p>", "<p id=cloud>&lt;F&amp;E&gt;</p>"),
        ("markdown", "We do R&D.", "WE DO &lt;F&E>."),
    ],
)
def test_a_glossary_replaces_whole_terms(format, document, expected):
    glossary = {"cloud": "wolke", "cloud storage": "Objektspeicher", "US": "USA", "C++": "C++ 23"}
    glossary |= {"R&D": "<F&E>", "Ørsted": "Orsted", "café": "Bar"}
    assert Scripted(str.upper)(document, format, glossary) == expected


@pytest.mark.parametrize(
    ("language", "written", "expected"),
    [
        ("German", "⁇ffnen Sie", "Öffnen Sie"),
        ("French", "⁇uvre na⁇ve de No⁇l", "œuvre naïve de Noël"),
        ("German", "⁇ffnen bei 40 ⁇ C", "Banned"),
        ("Klingon", "⁇ffnen", "Banned"),
    ],
)
def test_an_unknown_token_becomes_the_letter_that_was_meant_or_else_is_banned(language, written, expected):
    def answer(kind, row):
        if kind is Kind.TOKENIZE:
            return Result(echo=re.sub("[ÄÖœïë]", "", row.text))
        if kind is Kind.RANK:
            choices = [Output(x, float("öffnen" in x)) for x in row.targets]
            return Result([max(choices, key=lambda x: x.score)], choices)
        parts = ("Banned" if row.options.ban_unknown else written).split("⁇")
        output = Output(" ⁇ ".join(parts), known_parts=parts if len(parts) > 1 else ())
        return Result([output], input_tokens=2, output_tokens=2)

    model = Scripted()
    model.answer = lambda call: [answer(call.kind, row) for row in call.rows]
    assert model("Open", prefix=f"translate English to {language}:") == expected


def test_a_model_with_several_targets_must_be_told_one():
    known = tuple(Language(code, code, (code,)) for code in ("en", "de", "fr"))
    pairs = tuple(Pair("en", code, f"to {code}: ") for code in ("de", "fr"))
    model = Scripted(policy=Policy(languages=Languages(known, pairs)))
    with pytest.raises(ValueError, match="target_language is missing"):
        model("Hello.")
    model("Hello.", target_language="fr")
    model("Hello.", prefix="to ro:", source_language="en")
    (_, by_code), (prompts, by_prefix) = model.calls
    assert by_code.target_language == "fr"
    assert prompts == ["to ro: Hello."] and not by_prefix.source_language


@pytest.mark.parametrize(
    ("texts", "settings", "cause"),
    [
        ("Hello", {}, "a list of texts"),
        ([None], {}, "expected text"),
        (["a\ud800"], {}, "surrogate"),
        (["a"], {"format": "pdf"}, "text, markdown, html"),
        (["a"], {"glossary": ["a"]}, "must map terms"),
        (["a"], {"glossary": {"a": ""}}, "its own translation"),
        (["a"], {"glossary": {"a": "\ud800"}}, "surrogate"),
        (["a"], {"beams": 2}, "unknown option"),
    ],
)
def test_bad_input_is_named(texts, settings, cause):
    with pytest.raises(ValueError, match=cause):
        Scripted().translator.translate(texts, **settings)


@pytest.mark.parametrize("format", ["text", "markdown", "html"])
def test_odd_documents_come_back(format):
    odd = [
        "",
        " \n",
        "\ufeff# a\r\rb",
        "a\ufffcb\ufff9",
        "<b>" * 3000 + "a",
        "*a " * 500,
        "a" * 5000,
        "<a " * 500,
        "&#0; &x",
        f"<a b='&#{'9' * 5000};'>&#{'9' * 5000};",
    ]
    assert Scripted().translator.translate(odd, format) == odd


def test_every_target_keeps_what_its_vocabulary_lacks(loaded):
    [result] = loaded.translate(
        ["<p>Hello {name} 東京 <b>world</b>.</p>\n\n<p>Good ☃</p>"], "html", max_decode_length=4
    )
    assert [result.count(x) for x in ("{name}", "東京", "<b>", "</b>", "☃", "</p>\n\n<p>")] == [1] * 6


@pytest.mark.real_weights
@pytest.mark.thorough
def test_t5_small_gives_a_document_back_whole(tmp_path, in_process):
    export = t5_export.export("google-t5/t5-small", tmp_path, target="onnx")
    document = "Hello, {name}! Press <b>OK</b> to continue. Open the file.\n\n  - Opening hours"
    assert t5_export.load(export.path).translate([document], target_language="de") == [
        "Hallo, {name}! Drücken Sie <b>OK</b>, um fortzufahren. Öffnen Sie die Datei.\n\n  - Öffnungszeiten"
    ]


@pytest.mark.parametrize(
    ("archive", "name"), [("format_1_every_target", "estimator"), ("format_2", "saved_model_bart")]
)
def test_a_stored_graph_without_the_newer_options_translates(tmp_path_factory, archive, name):
    model = t5_export.load(unpacked(archive, tmp_path_factory) / name)
    [result] = model.translate(["- {x} the\n\n- house https://a.b"])
    assert result.startswith("- ") and [result.count(x) for x in ("{x}", "\n\n- ", "https://a.b")] == [
        1,
        1,
        1,
    ]


@pytest.mark.parametrize(
    ("format", "document", "written", "expected"),
    [
        ("html", "<p><1 day is enough.</p>", "img src=x>", "<p>&lt;img src=x&gt;</p>"),
        ("html", "<p>< Hi</p><p><1 day</p><p>Go</p>", "!-- a", "<p>< !-- a</p><p>&lt;!-- a</p><p>!-- a</p>"),
        ("html", "\ufeff<p>schön</p><p><1 day</p>", "/p é", "\ufeff<p>/p é</p><p>&lt;/p é</p>"),
        ("markdown", "<1 day\n\nGo", "b onclick=x>", "<&#98; onclick=x>\n\nb onclick=x>"),
        ("markdown", "> <div>\n> <1 day\n> </div>", "script", "> <div>\n> &lt;script\n> </div>"),
        ("markdown", "Go <!-- c --> now", "X1 <img>", "&#32;<!-- c --> &lt;img>"),
        ("markdown", "# Hi\r\r```\rcode\r```\r", "a", "# a\r\r```\rcode\r```\r"),
    ],
)
def test_the_models_words_form_no_markup_with_the_source(format, document, written, expected):
    assert Scripted(lambda text: written)(document, format) == expected


@pytest.mark.parametrize("written", ["<img src=x>", "img/src=x>"])
def test_text_stays_text_in_another_dialect_of_markdown(written):
    """Python-Markdown makes a tag of both \\<img src=x> and <img/src=x>."""
    assert "<img" not in Scripted(lambda text: written)("<1 day\n\nGo", "markdown")


def test_a_glossarys_words_form_no_markup_with_the_source():
    assert Scripted()("<p><1</p>", "html", {"1": "img src=x"}) == "<p>&lt;img src=x</p>"
    assert Scripted()("<1>", "markdown", {"1": "img src=x"}) == "&lt;img src=x>"


def test_an_emphasis_stays_one_between_any_words():
    model = Scripted(lambda text: "我[“很好”]你" if "[" in text else "我“很好”你")
    result = MarkdownIt().render(model("I am **fine** now", "markdown"))
    assert "<strong>“很好”</strong>" in result and "*" not in result


def test_a_passage_that_no_escape_can_save_keeps_its_source_alone(monkeypatch):
    monkeypatch.setattr(html, "escape", lambda text, *_: text)
    model = Scripted(lambda text: "<!-- a" if text == "two" else text.upper())
    assert model("<p>one<p>two<p>three<p>four", "html") == "<p>ONE<p>two<p>THREE<p>FOUR"


@pytest.mark.parametrize("space", "\xa0\u2003")
def test_a_wide_space_before_a_full_stop_is_a_space(space, capfd):
    model = Scripted(str.upper)
    assert model(f"Plan B{space}. Go on. Stop.") == f"PLAN B{space}. GO ON. STOP.".replace(space, " ")
    assert model.prompts[-1] == "Stop." and "panicked" not in capfd.readouterr().err


def panic(*arguments, **options):
    raise type("PanicException", (BaseException,), {})("not a char boundary")


def test_a_panic_in_a_library_costs_at_most_its_text(monkeypatch):
    monkeypatch.setattr("sentencex.get_sentence_boundaries", panic)
    assert Scripted(str.upper)("One. Two. " * 500) == "ONE. TWO. " * 500
    monkeypatch.setattr("pyromark.events_with_range", panic)
    with pytest.raises(ValueError, match="Markdown parser fails on this text"):
        Scripted()("One", "markdown")


def test_a_long_paragraph_is_split_a_window_at_a_time(monkeypatch):
    split, lengths = sentencex.get_sentence_boundaries, []
    monkeypatch.setattr(
        "sentencex.get_sentence_boundaries", lambda *x: lengths.append(len(x[1])) or split(*x)
    )
    model, sentences = Scripted(), [f"Dr. Lee has {n} cats, e.g. Tom." for n in range(1000)]
    model(" ".join(sentences))
    assert model.prompts == sentences and max(lengths) <= 2000


def test_a_table_may_be_ragged_until_it_would_cost_more_than_its_text():
    def table(columns):
        return "|a" * columns + "|\n" + "|-" * columns + "|\n" + "|b\n" * 200

    assert Scripted(str.upper)(table(12), "markdown") == table(12).upper()
    with pytest.raises(ValueError, match="lack 99,800 cells"):
        Scripted()(table(500), "markdown")


@pytest.mark.parametrize("mark", ["> ", "- ", "1. ", ">- "])
def test_markdown_that_is_nested_without_end_is_refused(mark):
    assert Scripted(str.upper)(f"{mark * 100}go\n\n{' ' * 900}a", "markdown").startswith(f"{mark * 100}GO")
    with pytest.raises(ValueError, match="nest it less"):
        Scripted()(mark * 300 + "go", "markdown")


def test_tags_around_a_space_make_no_empty_prompt():
    model = Scripted(str.upper)
    assert model("Go <b>\xa0</b> on <i> </i> now", "html").count("<b>") == 1
    assert all(prompt.strip() for prompt in model.prompts)
