"""What is tried again, what is never written, and what is doubted."""

import re

import pytest

import t5_export
from t5_export.runtime.api.options import Policy
from t5_export.runtime.documents import numerals
from t5_export.runtime.documents.formats import html
from tests.runtime.documents.models import Scripted


def knowing(answers):
    """Any other text gets capitals."""
    return lambda text: answers.get(text, text.upper())


@pytest.mark.parametrize(
    ("source", "right", "wrong"),
    [
        (
            "820,000",
            ["820 000", "820.000", "820000", "820\u202f000", "٨٢٠٠٠٠"],
            ["82 000", "820", "8 820 000"],
        ),
        ("18.1GB", ["18,1 Go"], ["8,1 Go", "181 Go", "1,18 Go", "18 Go"]),
        ("1,234.50", ["1.234,50", "1 234,50"], ["1.234,05", "123450"]),
        ("at 7pm", ["um 19 Uhr", "à 19h00", "7 pm"], ["um 17 Uhr", "um 19:30", "am Abend"]),
        ("at 10.30 a.m.", ["10:30 Uhr", "10 h 30"], ["22:30", "10 Uhr"]),
        ("at 9:05", ["09.05 Uhr", "9 h 05"], ["9:50"]),
        ("3 of 35, then 3", ["35: 3 und 3"], ["3 von 35", "3 von 35, 3 und 3"]),
        ("2-1 in 2018", ["2018 mit 2:1"], ["2019 mit 2:1"]),
        ("twenty of 82", ["20 von 82"], ["20 von 82 000", "zwanzig von 1,82", "20 bis 30 von 82"]),
        ("the 19th century", ["le XIXe siècle", "das 19. Jahrhundert"], ["le XXIXe", "le XIe"]),
        ("the 1980s", ["les années 80", "die 1980er"], ["les années 90"]),
        ("15%", ["15 p. 100"], ["15 sur 100"]),
        ("many", ["viele"], ["24 Stunden"]),
        ("version 1.2.3", ["1.2.3"], ["1.3.2", "1.2"]),
        ("down to -5 or −7", ["-5 oder -7", "–5 oder −7"], ["5 oder -7", "-5 oder 7"]),
    ],
)
def test_a_number_may_change_its_form_but_not_its_digits(source, right, wrong):
    assert [x for x in (*right, *wrong) if numerals.are_kept(source, x, "en")] == right


def test_a_wrong_number_is_mended_by_beams_or_else_by_a_stand_in():
    def careless(text):
        return text.upper().replace("820,000", "82 000")

    source = "Over 820,000 people in {x} have 47 cats."
    assert Scripted(careless, beams=str.upper).checked(source) == (source.upper().replace("X", "x"), [])
    assert Scripted(careless).checked(source) == ("OVER 820\xa0000 PEOPLE IN {x} HAVE 47 CATS.", [])


@pytest.mark.parametrize("source", ["We sold 1250 cars", "We <b>sold</b> 1250 cars to {name}"])
def test_a_number_that_cannot_be_mended_is_never_written(source):
    text, reasons = Scripted(lambda text: re.sub("[0-9]{2,}", "99", text.upper())).checked(source)
    assert (text.lower(), reasons) == (source.lower(), ["NUMBER"]) and text.startswith("WE ")


@pytest.mark.parametrize(
    ("written", "expected", "reasons"),
    [
        ("Es regnet, also bleiben wir.", "Es regnet, also bleiben wir.", []),
        (
            "Es regnet. Das Personal war sehr freundlich und hilfsbereit.",
            "IT RAINS, SO WE STAY.",
            ["INVENTED"],
        ),
        ("Es regnet und und und und wir.", "IT RAINS, SO WE STAY.", ["LOOP"]),
        ("It rains, so we stay.", "It rains, so we stay.", ["UNCHANGED"]),
        ("J", "J", ["SHORT"]),
    ],
)
def test_each_fault_has_its_reason_unless_beams_mend_it(written, expected, reasons):
    source = "It rains, so we stay."
    assert Scripted(knowing({source: written})).checked(source) == (expected, reasons)
    assert Scripted(knowing({source: written}), beams=str.upper).checked(source)[1] == []


def test_a_model_that_always_fails_is_not_asked_word_by_word():
    model = Scripted(lambda text: "na " * 99, longest=50)
    source = " ".join(f"Word{letter}" for letter in "abcdefghijklmnopqrstuvwxyz")
    assert model.checked(source) == (source, ["LOOP"]) and len(set(model.prompts)) == 1 + 2 + 4


def test_a_word_keeps_its_source_rather_than_grow_into_a_sentence():
    invented = "Das Personal war sehr freundlich."
    assert Scripted(lambda text: invented).checked("staff") == ("staff", ["INVENTED"])
    assert Scripted(lambda text: "- - -").checked("staff") == ("staff", ["NOTHING"])
    assert Scripted(knowing({"staff": invented, "Staff": "Personal"})).checked("staff") == ("Personal", [])


@pytest.mark.parametrize(
    ("source", "answers", "expected"),
    [
        ("SHUT {it} NOW", {"SHUT X1 NOW": "VERKAUFT X1", "Shut X1 now": "Schließ X1"}, "SCHLIESS {it}"),
        ("DONE", {"DONE": "ANNEXE", "Done": "Fait"}, "FAIT"),
        ("NASA", {"Nasa": "Nase"}, "NASA"),
        ("Ask NATO to STOP", {"Ask NATO to STOP": "1", "Ask nato to stop": "Nato, halt"}, "NATO, halt"),
    ],
)
def test_capitals_are_translated_in_ordinary_case(source, answers, expected):
    assert Scripted(knowing(answers)).checked(source) == (expected, [])


def test_no_other_case_is_tried_that_the_model_cannot_read():
    model = Scripted(knowing({"élan": "1", "lan": "réseau"}))
    assert model.checked("élan") == ("élan", ["NUMBER"])


@pytest.mark.parametrize("usual", [0.8, 0.3])
@pytest.mark.parametrize(
    ("greedy", "searched", "expected"),
    [
        (0.9, 1.0, ("Erste Wahl", [])),
        (0.55, 0.9, ("Zweite Wahl", [])),
        (0.55, 0.5, ("Erste Wahl", ["UNSURE"])),
        (0.2, 0.9, ("Zweite Wahl", [])),
        (0.2, 0.6, ("GOOD CHOICE", ["INVENTED"])),
    ],
)
def test_confidence_is_judged_by_what_is_usual_for_the_model(usual, greedy, searched, expected):
    shares = {"Erste Wahl": greedy, "Zweite Wahl": searched}
    model = Scripted(
        knowing({"Good choice": "Erste Wahl"}),
        beams=lambda text: "Zweite Wahl",
        confidence=lambda text: usual * shares.get(text, 1),
    )
    assert model.checked("Good choice") == expected
    assert model.checked("Good choice", temperature=1) == ("Erste Wahl", [])


def test_a_document_does_not_depend_on_the_others_of_its_call():
    model = Scripted(str.upper, beams=str.swapcase, confidence=lambda text: 0.45 if "UNSURE" in text else 0.8)
    documents = ["Quite unsure.", *(f"Unsure of {n}. Very unsure." for n in range(50)), "Sure."]
    together = model.translator.translate(documents, details=True)
    assert together == [model.translator.translate([x], details=True)[0] for x in documents]
    assert together[0]["doubts"] and not together[-1]["doubts"]


def test_an_export_that_allows_no_beams_is_not_asked_for_them():
    model = Scripted(policy=Policy(beam_size_limit=1))
    assert model.checked("Go home") == ("Go home", ["UNCHANGED"]) and len(model.calls) == 1


def test_a_doubt_has_its_whole_sentence_as_the_documents_spell_it():
    page = "<p>It has 5 m² 😀. See <b>Ørsted</b> &amp; Jo now. Fine.</p><p>Привет, мир.</p>"
    [found] = Scripted(str.upper).translator.translate([page], "html", details=True)
    assert [(x["source"], x["translation"]) for x in found["doubts"]] == [
        ("See <b>Ørsted</b> &amp; Jo now.", "SEE <b>Ørsted</b> &amp; JO NOW."),
        ("Привет, мир.", "Привет, мир."),
    ]
    assert Scripted().translator.translate([""], details=True) == [{"text": "", "doubts": []}]


def test_a_passage_that_is_reverted_is_doubted(monkeypatch):
    monkeypatch.setattr(html, "escape", lambda text, *_: text)
    model = Scripted(knowing({"two": "<!-- a"}))
    assert model.checked("<p>one<p>two", "html") == ("<p>ONE<p>two", ["MARKUP"])


def test_words_that_are_translated_apart_are_doubted():
    model = Scripted(lambda text: re.sub("[XYZ]1", "", text.upper()))
    assert model.checked("Greet {name} now") == ("GREET {name} NOW", ["SPANS"])


@pytest.mark.parametrize(
    ("format", "document", "prompt"),
    [
        ("html", "&shy;The hos&shy;pi\xadtal is <b>&shy;shut</b>&shy;.", "The hospital is shut."),
        ("html", "<em>We sell</em> <em>garden chairs</em>", "We sell garden chairs"),
        ("markdown", "**Ask** *Ann.*", "Ask Ann."),
        ("html", "<a>Home</a> <a>About us</a>", "Home"),
        ("html", "<a>cats</a> <a>dogs</a>", "cats"),
        ("html", "Drink H<sub>2</sub>O, C<SUB>6</SUB>H<sub>12</sub> or <sup>14</sup>C", "Drink X1, X2 or X3"),
        ("markdown", "It has 5 km<sup>2</sup> of land", "It has 5 X1 of land"),
        ("html", "The house<sup><a href=#n>1</a></sup> is old", "The house X1 is old"),
        ("html", "It is <sup>very small</sup> print", "It is very small print"),
        ("text", "We love the #weekend, @ann and C#.", "We love the X1, X2 and C#."),
        ("text", '\\"%1$s\\" is gone', "X1 is gone"),
    ],
)
def test_a_sentence_reaches_the_model_whole(format, document, prompt):
    model = Scripted()
    assert model(document, format) == document and model.prompts[0] == prompt


def test_neighbouring_tags_share_a_translation_that_shows_no_place_for_them():
    model = Scripted(lambda text: "Nous vendons des chaises." if " sell g" in text else "Rien du tout ici")
    expected = "<i>Nous vendons</i> <b>des chaises.</b>"
    assert model.checked("<i>We sell</i> <b>garden chairs.</b>", "html") == (expected, ["SPANS"])


def test_a_sentence_with_a_tag_around_each_word_is_not_translated_word_by_word():
    model = Scripted(knowing({"We sell red chairs": "Nous vendons des sièges rouges"}))
    text, reasons = model.checked("<i>We</i> <i>sell</i> <i>red</i> <i>chairs</i>", "html")
    assert (re.sub("</?i>", "", text), reasons) == ("Nous vendons des sièges rouges", ["SPANS"])


@pytest.mark.real_weights
@pytest.mark.thorough
def test_t5_smalls_own_errors_are_mended(tmp_path, in_process):
    model = t5_export.load(t5_export.export("google-t5/t5-small", tmp_path, target="onnx").path)
    german = ["staff", "KEEP THE DOOR CLOSED", "It has 18.1GB", "They shut the hos\xadpi\xadtal."]
    found = model.translate(german, target_language="de")
    assert found[:2] == ["Personal", "HALTEN SIE DIE TÜR GESCHLOSSEN"]
    assert re.search("18[.,]1", found[2]) and "Krankenhaus" in found[3]
    french = model.translate(["More than 820,000 people are without water.", "TODO"], target_language="fr")
    assert re.sub(r"\D", "", french[0]) == "820000" and french[1] == "TODO"
