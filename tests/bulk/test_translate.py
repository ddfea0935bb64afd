"""The `translate` command gives what `model.translate` does, whose own tests say what is right."""

import csv
import json
from pathlib import Path

import pytest

from t5_export.bulk import glossary
from t5_export.errors import InputError
from tests.bulk.conftest import TEXTS
from tests.fixtures.exports import TARGETS

DOCUMENT = f"# {TEXTS[0]}\r\n\r\n- {TEXTS[1]} {TEXTS[4]} `code`\r\n"


@pytest.fixture
def translate(t5, exports):
    return lambda *flags, stdin=b"", target="onnx": t5("translate", exports[target].path, *flags, stdin=stdin)


@pytest.mark.parametrize("target", TARGETS)
def test_a_document_is_read_as_its_suffix_says(translate, runtimes, target):
    Path("in.md").write_bytes(DOCUMENT.encode())
    Path("terms.csv").write_text("source,target\nhouse,Haus\n")
    done = translate("--input_file=in.md", "--glossary=terms.csv", "--prefix=the:", target=target)
    (expected,) = runtimes[target].translate([DOCUMENT], "markdown", {"house": "Haus"}, "the:")
    assert (done.status, done.out.decode()) == (0, expected) and "Haus" in expected


@pytest.mark.parametrize("name", ["guide.RST", "guide.mdx", "de.yaml.gz", "guide.unheard"])
def test_a_suffix_without_a_reader_is_not_taken_for_plain_text(translate, name):
    Path(name).write_text("12\n")
    done = translate(f"--input_file={name}")
    assert (done.status, done.out) == (2, b"") and "--format=text" in done.err
    assert translate(f"--input_file={name}", "--format=text").out == b"12\n"


@pytest.mark.parametrize("name", ["doubts.csv", "doubts.jsonl.gz", "doubts.parquet", "doubts.xlsx"])
def test_doubts_are_named_on_stderr_and_listed_in_a_table(translate, name):
    import pandas

    readers = {".csv": pandas.read_csv, ".parquet": pandas.read_parquet, ".xlsx": pandas.read_excel}
    read = readers.get(Path(name).suffix, lambda path: pandas.read_json(path, lines=True))
    done = translate("--lines", f"--review_file={name}", stdin="12\n東京\n".encode())
    assert done.status == 0 and "read 1 of the sentences" in done.err and "line 2: '東京'" in done.err
    reason = "the model cannot read some of its letters"
    expected = {"where": "line 2", "source": "東京", "translation": "東京", "reason": reason}
    assert read(name).to_dict("records") == [expected]
    assert translate(f"--review_file={name}", stdin=b"12").err == "" and read(name).empty


@pytest.mark.parametrize("name", ["in.csv", "out.csv", "terms.csv", "doubts.txt", "absent/doubts.csv"])
def test_a_review_file_destroys_nothing(translate, name):
    for path in ("in.csv", "out.csv", "terms.csv"):
        Path(path).write_text("a,b\n")
    flags = ("--input_file=in.csv", "--column=a", "--output_file=out.csv", "--glossary=terms.csv")
    done = translate(*flags, f"--review_file={name}")
    assert done.status == 2 and "--review_file" in done.err
    assert {path.read_text() for path in Path().glob("*.csv")} == {"a,b\n"}


def test_a_column_is_translated_and_scored(translate, t5, exports, runtimes):
    cells = [f"{TEXTS[0]} {TEXTS[1]}", TEXTS[3], ""]
    expected = runtimes["onnx"].translate(cells)
    rows = [{"text": text, "due": due} for text, due in zip(cells, expected, strict=True)]
    stdin = "\n".join(map(json.dumps, [{"text": "\ud800"}, *rows])).encode()
    done = translate("--column=text", "--output_file=out.csv", stdin=stdin)
    assert done.status == 1 and "line 1 has no answer" in done.err
    with open("out.csv", newline="") as stream:
        assert [row["output"] for row in csv.DictReader(stream)] == ["", *expected]
    flags = ("--column=text", "--reference_column=due", "--metric=accuracy")
    stdin = stdin.partition(b"\n")[2]
    assert " 100.00 " in t5("evaluate", exports["onnx"].path, *flags, "--translate", stdin=stdin).lines[1]
    assert "looks like a table" in translate(stdin=stdin).err


def test_one_document_resumes_by_its_sentences(translate, calls):
    Path("in.txt").write_text("".join(f"the day {number}\n\n" for number in range(600)))
    flags = ("--input_file=in.txt", "--max_decode_length=2")
    expected, whole = translate(*flags).out, sum(map(len, calls))
    calls.stop_at = 2 * len(calls)
    assert translate(*flags, "--output_file=out.txt").status == 130
    calls.clear()
    assert "Resuming" in translate(*flags, "--output_file=out.txt", "--resume").err
    assert Path("out.txt").read_bytes() == expected and sum(map(len, calls)) <= whole - 256


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("terms.csv", 'house,Haus\n\n"a, b",c\n'),
        ("terms.csv", "\ufeffOur terms\r\nSource;Target\r\nhouse; Haus;\r\na, b;c\r\n"),
        ("terms.txt", "en\tde\nhouse\tHaus\na, b\tc"),
        ("terms.csv", 'note,target,source\nnoun,Haus,house\n,c,"a, b"\n'),
        ("terms.tsv", "FR\tDE\tEN\nmaison\tHaus\thouse\n\tc\ta, b\n"),
        ("terms.csv", 'Deutsch,English\nHaus,house\nc,"a, b"\n'),
        ("terms.csv", 'de-DE,EN-US\nHaus,house\nc,"a, b"\n'),
        ("terms.csv", 'de-AT,de,en\nHeim,Haus,house\nd,c,"a, b"\n'),
        ("terms.csv", 'French,Dutch\nhouse,Haus\n"a, b",c\n'),
        ("terms.json", '{"house": "Haus", "a, b": "c"}'),
    ],
)
def test_a_glossary_is_read_as_people_save_it(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert glossary.read(str(tmp_path / name), languages=("en", "de")) == {"house": "Haus", "a, b": "c"}


@pytest.mark.parametrize(
    ("content", "message"), [("a,b\na,c\n", "both 'b' and 'c'"), ("a,b\nc\n", "line 2 has 'c'")]
)
def test_an_unclear_glossary_is_refused(tmp_path, content, message):
    (tmp_path / "terms.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        glossary.read(str(tmp_path / "terms.csv"))
