"""Excel's workbooks. openpyxl and XlsxWriter make them, and openpyxl reads what `predict` wrote."""

import csv
import datetime
import json
import re
import zipfile
from pathlib import Path

import pytest

from tests.bulk.conftest import TEXTS

openpyxl = pytest.importorskip("openpyxl")

FLAGS = ("--input_file=in.xlsx", "--column=text")
SHEET = "xl/worksheets/sheet2.xml"


def parts(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def save(book, **replacements):
    """openpyxl cannot write what a spreadsheet does: a formula together with its value."""
    book.save("in.xlsx")
    content = parts("in.xlsx")
    with zipfile.ZipFile("in.xlsx", "w") as archive:
        for name, part in content.items():
            for formula, value in replacements.items():
                part = re.sub(
                    rb"><f>%s</f><v ?(/>|></v>)" % formula.encode(),
                    b' t="str"><f>%s</f><v>%s</v>' % (formula.encode(), value.encode()),
                    part,
                )
            archive.writestr(name, part)


@pytest.fixture
def book(t5):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Reviews")
    for row in (
        ["Reviews, March"],
        ["id", "Text", "day"],
        [7, TEXTS[0], datetime.date(2024, 2, 1)],
        [],
        [8, "=B1"],
    ):
        sheet.append(row)
    sheet.append([9, " ", None, "a note without a header"])
    sheet["E3"].fill = sheet["H3"].fill = openpyxl.styles.PatternFill("solid", fgColor="FFFF00")
    sheet.add_chart(openpyxl.chart.BarChart(), "J1")
    return book


def test_a_workbook_gets_a_column_and_keeps_all_else(predict, book, answers):
    save(book, B1=TEXTS[1])
    assert predict(*FLAGS, "--output_file=out.xlsx").status == 0
    before, after = parts("in.xlsx"), parts("out.xlsx")
    assert {name for name in before if before[name] != after[name]} == {SHEET}
    sheet = openpyxl.load_workbook("out.xlsx", data_only=True)["Reviews"]
    assert [cell.value for cell in sheet["E"]] == [None, "output", answers[0], None, answers[1], None]
    assert (sheet["B5"].value, sheet["C3"].value) == (TEXTS[1], datetime.datetime(2024, 2, 1))
    assert sheet["H3"].fill.fgColor.rgb == "00FFFF00"
    assert openpyxl.load_workbook("out.xlsx")["Reviews"]["B5"].value == "=B1"
    assert list(csv.reader(predict(*FLAGS).lines))[:2] == [
        ["id", "Text", "day", "column_4", "output"],
        ["7", TEXTS[0], "2024-02-01", "", answers[0]],
    ]


def test_a_formula_without_a_value_and_an_error_are_no_inputs(predict, book):
    book["Reviews"]["B3"] = "#N/A"
    save(book)
    done = predict(*FLAGS)
    assert done.status == 1 and "row 3 has no answer: a cell holds the error #N/A" in done.err
    assert "row 5 has no answer: a formula has no saved value" in done.err


def test_two_sheets_with_the_column_need_a_name(predict, book, answers):
    for row in (["text"], [TEXTS[2]]):
        (book["More"] if "More" in book else book.create_sheet("More")).append(row)
    save(book)
    assert "Name one with --sheet" in predict(*FLAGS).err and "--column=NAME" in predict(FLAGS[0]).err
    assert list(csv.reader(predict(*FLAGS, "--sheet=more").lines))[1] == [TEXTS[2], answers[2]]


def test_what_comes_into_a_workbook_stays_what_it_was(on_file):
    row = {
        "text": "a",
        "=link": '=HYPERLINK("x")',
        "code": "007",
        "big": 2**60 + 1,
        "n": 1.5,
        "bell": "\a#N/A",
    }
    flags = ("--column=text", "--choice=a", "--choice=the", "--output_file=out.xlsx")
    assert on_file(json.dumps(row), *flags, name="in.jsonl").status == 0
    names, cells = openpyxl.load_workbook("out.xlsx").active.rows
    assert "f" not in {cell.data_type for cell in names + cells} and isinstance(cells[-1].value, float)
    assert [cell.value for cell in cells[:6]] == [
        "a",
        row["=link"],
        "007",
        str(2**60 + 1),
        1.5,
        "_x0007_#N/A",
    ]
    too_long = on_file(json.dumps({"text": "a", "b": "b" * 40_000}), *flags, name="in.jsonl")
    assert too_long.status == 2 and "40,000 characters" in too_long.err and not list(Path().glob(".out*"))


def test_a_time_among_dates_survives_in_parquet(predict, book):
    book["Reviews"]["C5"] = datetime.datetime(2024, 2, 2, 13, 30)
    save(book, B1=TEXTS[1])
    assert predict(*FLAGS, "--output_file=out.parquet").status == 0
    days = pytest.importorskip("pyarrow.parquet").read_table("out.parquet")["day"].to_pylist()
    assert list(map(str, days[:2])) == ["2024-02-01", "2024-02-02 13:30:00"]


def written_by_xlsxwriter(rows, **options):
    """Like Excel, and unlike openpyxl, it keeps texts in a table of shared strings, and escapes them."""
    with pytest.importorskip("xlsxwriter").Workbook("in.xlsx", options) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)


def edit_sheet(old, new):
    content = parts("in.xlsx")
    assert old in content["xl/worksheets/sheet1.xml"]
    with zipfile.ZipFile("in.xlsx", "w") as archive:
        for name, part in content.items():
            archive.writestr(name, part.replace(old, new) if "worksheets/" in name else part)


def column_of(predict, name, *flags):
    return [json.loads(line)[name] for line in predict(*flags, "--json").lines]


LIKE_ESCAPES = ["img_x1080_v2.png", "_x000D_", "ax005F_b", "_x005F_x0041_", "bell\a", "a\r\nb", " 😀 "]


@pytest.mark.parametrize("is_inline", [False, True])
def test_a_text_that_looks_like_an_escape_stays_as_it_is(predict, is_inline):
    # XlsxWriter itself escapes only the first of two that share an underscore.
    texts = [text for text in LIKE_ESCAPES if text != "_x005F_x0041_"]
    written_by_xlsxwriter([["text", "n_x0041_"], *(["a", text] for text in texts)], constant_memory=is_inline)
    assert column_of(predict, "n_x0041_", *FLAGS) == texts


def test_such_texts_survive_being_written_and_read(on_file, predict):
    texts = [*LIKE_ESCAPES, "_x0041\a"]
    rows = "\n".join(json.dumps({"text": "a", "name": text}) for text in texts)
    flags = ("--column=text", "--output_column=first", "--output_file=in.xlsx")
    assert on_file(rows, *flags, name="in.jsonl").status == 0
    assert column_of(predict, "name", *FLAGS) == texts


def test_an_emoji_may_be_escaped_as_two_halves(predict):
    written_by_xlsxwriter([["text"], ["HALVES"]], constant_memory=True)
    edit_sheet(b"HALVES", b"_xD83D__xDE00_")
    assert column_of(predict, "text", *FLAGS, "--choice=a") == ["😀"]
    assert predict(*FLAGS, "--choice=a").lines[1] == "😀,a"


def test_the_zero_that_xlsxwriter_saves_for_a_formula_is_no_input(predict):
    written_by_xlsxwriter([["text"], ["=A1"], [0]])
    done = predict(*FLAGS)
    assert done.status == 1 and "row 2 has no answer: a formula has no saved value" in done.err
    assert "row 3" not in done.err


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'<row r="3"', b'<row r="2000000000"', "it has a row 2,000,000,000"),
        (b'<row r="3"', b'<row r="0"', "it has a row 0"),
        (b'<row r="3"', b'<row r="2"', "row 2 is out of order"),
        (b'<c r="B3"', b'<c r="A3"', "has a cell twice"),
        (b'<c r="B3"', b'<c r="ZZZ3"', "16,384 columns"),
        (b'<c r="B3"', b'<c r="ZZZZZZZ3"', "cannot read in.xlsx"),
        (b'<c r="B3"', b'<c r="XFD3"', "no column left"),
    ],
)
def test_a_place_that_no_sheet_has_is_refused(predict, old, new, cause):
    written_by_xlsxwriter([["text", "id"], ["a", 1], ["b", 2]])
    edit_sheet(old, new)
    done = predict(*FLAGS, "--output_file=out.xlsx")
    assert done.status == 2 and cause in done.err and not Path("out.xlsx").exists()


def test_the_last_row_and_cells_out_of_order_are_read(predict):
    written_by_xlsxwriter([["id", "text"], ["first", "second"]])
    for old, new in ((b'"A2"', b'"B1048576"'), (b'"B2"', b'"A1048576"'), (b'r="2"', b'r="1048576"')):
        edit_sheet(old, new)
    assert column_of(predict, "text", *FLAGS) == ["first"]


def test_a_workbook_becomes_csv_in_a_text_file(predict, answers):
    written_by_xlsxwriter([["text"], [TEXTS[0]]])
    assert predict(*FLAGS, "--output_file=out.txt").status == 0
    assert list(csv.reader(Path("out.txt").read_text().splitlines()))[1] == [TEXTS[0], answers[0]]


@pytest.mark.parametrize("flag", ["--quoting=none", "--encoding=cp1252"])
def test_a_flag_for_text_is_refused_with_a_workbook(predict, flag):
    written_by_xlsxwriter([["text"], ["a"]])
    done = predict(*FLAGS, flag)
    assert done.status == 2 and f"Leave out {flag.partition('=')[0]}" in done.err
