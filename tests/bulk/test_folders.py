"""`translate` on folders, and on the files that hold many texts."""

import contextlib
import gzip
import os
from pathlib import Path

import pytest

from t5_export.artifacts import loading
from t5_export.bulk import answering, folders
from t5_export.bulk.pacing import Pace
from tests.runtime.documents.models import Scripted

CUE = "1\r\n00:00:01,000 --> 00:00:02,000\r\n{}\r\n"


@pytest.fixture
def model(monkeypatch):
    model = Scripted(str.upper)
    model.loads = 0

    @contextlib.contextmanager
    def opened(*_):
        model.loads += 1
        yield model, Pace(256, lambda: 1)

    monkeypatch.setattr(answering, "opened", opened)
    monkeypatch.setattr(loading, "find_version", lambda path: path)
    monkeypatch.setattr("t5_export.artifacts.references.fingerprint", lambda path: path)
    monkeypatch.setattr("t5_export.runtime.documents.checks.Checker._fault", lambda *_, **__: None)
    return model


@pytest.fixture
def translate(t5, model):
    return lambda source, output, *flags: t5(
        "translate", "export", f"--input_file={source}", f"--output_file={output}", *flags
    )


def make(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def found(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".translated")
    return {str(path.relative_to(folder)): path.read_bytes().decode(errors="replace") for path in paths}


def test_each_file_is_read_as_its_suffix_says_and_the_rest_are_named(translate, model):
    make({"in/a.md": "# one `x`", "in/b/c.md": "two 東京", "in/b/d.srt": "\ufeff" + CUE.format("three")})
    make({"in/e.json": '{"a": "four"}', "in/empty.txt": "", "in/f.rst": "five", "in/.git/g.txt": "six"})
    done = translate("in", "out/de", "--review_file=doubts.csv")
    assert done.status == 0 and found("out/de") == {
        "a.md": "# ONE `x`",
        "b/c.md": "TWO 東京",
        "b/d.srt": "\ufeff" + CUE.format("THREE"),
        "e.json": '{"a": "FOUR"}',
        "empty.txt": "",
    }
    assert "left out f.rst" in done.err and "left out .git" in done.err
    assert "b/c.md,two 東京" in Path("doubts.csv").read_text()
    assert model.loads == 1 and any({"one X1", "two X1"} <= set(prompts) for prompts, _ in model.calls)
    assert translate("in", "all", "--format=text").status == 0 and found("all")["f.rst"] == "FIVE"


def test_a_bad_file_costs_only_itself(translate):
    make({"in/a.json": "{", "in/b.json": '{"a": "b"}', "in/c.txt": b"caf\xe9", "in/d/e.txt": "e"})
    make({"in/f.txt.gz": gzip.compress(b"f"), "out/a.json": "{", "out/d": "a file"})
    done = translate("in", "out")
    assert done.status == 1 and all(f"{x} was not" in done.err for x in ("a.json", "c.txt", "d/e.txt"))
    assert gzip.decompress(Path("out/f.txt.gz").read_bytes()) == b"F"
    os.remove("out/f.txt.gz")
    assert found("out") == {"a.json": "{", "b.json": '{"a": "B"}', "d": "a file"}


def test_an_output_inside_the_input_is_not_read_again(translate):
    make({"in/a.txt": "a"})
    assert [translate("in", "in/de").status for _ in range(2)] == [0, 0]
    assert found("in") == {"a.txt": "a", "de/a.txt": "A"}
    assert "left out de" in translate("in", "in/fr").err and found("in/fr") == {"a.txt": "A"}


@pytest.mark.parametrize("output", ["out", "in/de"])
def test_a_persons_translation_is_kept_and_an_earlier_output_is_renewed(translate, output):
    make({f"in/{name}.txt": "old" for name in ("own", "copied", "corrected", "untouched")})
    make({f"{output}/own.txt": "mine", f"{output}/copied.txt": "old"})
    assert translate("in", output).status == 0
    make({f"in/{name}": "new" for name in found(output)} | {f"{output}/corrected.txt": "better"})
    done = translate("in", output)
    expected = {"own.txt": "mine", "copied.txt": "NEW", "corrected.txt": "better", "untouched.txt": "NEW"}
    assert done.status == 0 and found(output) == expected
    assert all(f"kept {output}/{name}.txt" in done.err for name in ("own", "corrected"))


def test_a_file_that_is_saved_during_the_run_is_kept(translate, model):
    make({"in/a.txt": "later"})
    model._write = lambda text: (text == "later" and make({"out/a.txt": "mine"})) or text.upper()
    assert translate("in", "out").status == 0 and found("out") == {"a.txt": "mine"}


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_a_catalogs_finished_translations_are_not_replaced(translate, encoding):
    template = 'msgid "a"\nmsgstr "{}"\n\nmsgid "b"\nmsgstr ""\n'
    make({"a.pot": template.format(""), "merged.po": template.format("ä")})
    assert [translate("a.pot", "de.po").status for _ in range(2)] == [0, 0]
    make({"de.po": (own := template.format("ä").encode(encoding))})
    done = translate("a.pot", "de.po")
    assert done.status == 2 and "msgmerge" in done.err and Path("de.po").read_bytes() == own
    assert translate("merged.po", "de.po").status == 0


def test_tools_files_are_left_out_and_a_page_keeps_its_encoding(translate):
    page = '<meta charset="latin1"><p>a</p><pre>é</pre>'
    make({"in/package.json": '{"type": "module"}', "in/node_modules/a/b.md": "b"})
    make({"in/a.html": page.encode("latin-1")})
    assert "left out package.json" in translate("in", "out", "--encoding=latin-1").err
    assert list(found("out")) == ["a.html"] and Path("out/a.html").read_text("latin-1") == page.replace(
        ">a", ">A"
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ("in", "in"),
        ("in", "link"),
        ("in", "."),
        ("in", "in/a.json"),
        ("in", "out", "--review_file=in/a.json"),
    ],
)
def test_no_input_is_overwritten(translate, arguments):
    make({"in/a.json": '{"a": "b"}', "in/in/a.json": '{"c": "d"}'})
    os.symlink("in", "link")
    before = found("in")
    assert translate(*arguments).status and found("in") == before


def test_links_do_not_lead_outside(translate):
    make({"in/a.txt": "a", "in/b.txt": "b", "in/c/d.txt": "d", "other/secret.txt": "secret", "out/x": ""})
    links = {
        "in/file.txt": "other/secret.txt",
        "in/folder": "other",
        "in/loop": "in",
        "in/same.txt": "in/a.txt",
    }
    for link, target in (links | {"out/b.txt": "in/b.txt", "out/c": "other"}).items():
        os.symlink(os.path.abspath(target), link)
    os.mkfifo("in/pipe.txt")
    done = translate("in", "out")
    assert done.status == 1 and all(
        f"left out {x}" in done.err for x in ("file.txt", "folder", "loop", "pipe")
    )
    assert found("out") == {"a.txt": "A", "same.txt": "A", "b.txt": "b", "x": ""}
    assert found("other") == {"secret.txt": "secret"}


def test_files_are_written_before_the_last_ones_are_read(translate, monkeypatch):
    make({f"in/{number:02}.txt": "some words" for number in range(30)})
    monkeypatch.setattr(folders, "_BATCH_CHARACTERS", 20)
    read, held = folders._Folder._read, []
    monkeypatch.setattr(
        folders._Folder, "_read", lambda x, *y: held.append(len(held) - x.written) or read(x, *y)
    )
    assert translate("in", "out").status == 0 and len(held) == 30 and max(held) < 4


def test_a_single_file_of_messages_keeps_its_format(translate):
    catalog = (
        'msgid ""\nmsgstr "Content-Type: text/plain; charset=ISO-8859-1\\n"\n\n# é\nmsgid "a"\nmsgstr ""\n'
    )
    make({"en.json": '{"a": "b"}', "a.pot": catalog.encode("latin-1")})
    assert translate("en.json", "de.json").status == 0 and Path("de.json").read_text() == '{"a": "B"}'
    assert translate("a.pot", "de.po", "--encoding=latin-1").status == 0
    assert all(x in Path("de.po").read_text() for x in ("charset=UTF-8", "# é", 'msgstr "A"'))
    assert [translate("en.json", name).status for name in ("de.po", "de.csv")] == [2, 2]


def test_an_interrupted_folder_resumes(t5, exports, calls):
    make({"in/a.txt": "".join(f"the day {number}\n\n" for number in range(300))})
    command = ("translate", exports["onnx"].path, "--input_file=in", "--max_decode_length=2")
    assert t5(*command, "--output_file=whole").status == 0
    calls.stop_at = 2 * len(calls)
    assert t5(*command, "--output_file=out").status == 130
    assert "Resuming" in t5(*command, "--output_file=out", "--resume").err and found("out") == found("whole")
