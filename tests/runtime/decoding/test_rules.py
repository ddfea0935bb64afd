"""Under a rule, every finished output of a random model keeps it, as Python's `re` and `jsonschema` judge."""

import concurrent.futures
import functools
import json
import multiprocessing
import os
import re
import threading
import time

import jsonschema
import numpy as np
import psutil
import pytest

import t5_export
from t5_export.runtime.api.options import Options
from t5_export.runtime.decoding.rules import RuleBook, grammars, worker
from t5_export.runtime.text.vocabulary import Vocabulary
from tests.builders import families
from tests.builders.huggingface import PROMPTS
from tests.columns import to_rows, without_padding
from tests.fixtures.workers import no_workers
from tests.runtime.server.harness import until

SEARCHES = [{}, {"beam_size": 3, "n_best": 2}, {"temperature": 2, "seed": 5, "n_best": 3}]
REGEXES = [
    "yes|no|the (dog|house)",
    r"\w{2,6}( [a-z]{1,4}){1,2}\.",
    r"^ ?[^\W\d]{3} \S$",
    "(?i)the?",
    "a{0,2}",
]
LATE = "x{40}" + r"\w?" * 8000  # It compiles at once, and its mask after the last x takes over a second.
SHORT = {"type": "string", "maxLength": 4}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": SHORT,
        "größe": {"type": "integer", "minimum": -5, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["ä", "犬", None]}, "minItems": 1, "maxItems": 2},
    },
    "required": ["name", "größe", "tags"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def models(runtimes, tmp_path_factory):
    """T5's pieces mark the start of a word and lack many characters. BART's are bytes."""

    @functools.cache
    def model(family):
        if family == "t5":
            return runtimes["onnx"]
        with no_workers():
            source = families.tiny_bart(tmp_path_factory.mktemp("bart"))
            result = t5_export.export(
                source, tmp_path_factory.mktemp("out"), target="onnx", max_decode_length=8
            )
        return t5_export.load(result.path, threads=1)

    return model


def outputs_under(model, rules, longest=40):
    """For each rule its finished outputs. All rules and searches share one request, and a row without any."""
    options = [
        rule | search | {"max_decode_length": longest}
        for rule in rules
        for search in SEARCHES
        for _ in range(2)
    ]
    inputs = {"inputs": [PROMPTS[n % 4] for n in range(len(options) + 1)], "options": [*options, {}]}
    *rows, free = map(without_padding, to_rows(model.run("generate", inputs)))
    assert free["outputs"] == model.predict(inputs["inputs"][-1:])
    each = 2 * len(SEARCHES)
    return [
        [text for row in rows[start : start + each] if row["finished"] for text in row["outputs"]]
        for start in range(0, len(rows), each)
    ]


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_every_output_matches_its_regex(models, family):
    found = outputs_under(models(family), [{"regex": regex} for regex in REGEXES])
    for regex, texts in zip(REGEXES, found, strict=True):
        assert len(texts) >= 10 and len(set(texts)) > 1
        assert [text for text in texts if not re.fullmatch(regex, text)] == []


def test_every_output_is_valid_under_its_schema(models):
    schemas = [SCHEMA, {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}, SHORT]
    found = outputs_under(models("bart"), [{"json_schema": schema} for schema in schemas], longest=120)
    for schema, texts in zip(schemas, found, strict=True):
        assert len(texts) >= 10
        for text in texts:
            jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_banned_words_never_appear_however_they_are_split(models, family):
    model = models(family)
    for search in SEARCHES:
        free = [text for row in model.generate(PROMPTS, **search) for text in row["outputs"]]
        # Cut at places that have nothing to do with tokens.
        words = [
            text[start : start + size]
            for text in free
            for start, size in ((1, 2), (3, 5))
            if text[start + 1 :]
        ]
        words = [word for word in words if "\ufffd" not in word]
        held = [
            text for row in model.generate(PROMPTS, banned_words=words, **search) for text in row["outputs"]
        ]
        assert words and any(held) and [text for text in held if any(word in text for word in words)] == []
    assert model.predict(PROMPTS, banned_words=["nowhere to be seen"]) == model.predict(PROMPTS)


def test_rules_hold_together_with_a_prefix_and_in_a_stream(models):
    model, rules = models("t5"), {"regex": "the (dog|house|fox) [a-z]{3}", "banned_words": ["dog", "use"]}
    [text] = model.predict(PROMPTS[:1], target_prefix="the", **rules)
    assert (
        text.startswith("the fox ")
        and "".join(model.stream(PROMPTS[0], target_prefix="the", **rules)) == text
    )
    with pytest.raises(ValueError, match="target_prefix breaks"):
        model.predict(PROMPTS[:1], target_prefix="the dog", **rules)


def test_a_branch_that_cannot_be_written_is_never_taken(models):
    assert set(models("t5").predict(["a"] * 9, regex=r"[a-z]{2}\{|no", temperature=5)) == {"no"}


def test_an_output_that_is_cut_short_of_its_rule_is_not_passed_off_as_whole(models):
    short = {"regex": "(the dog ){9}", "max_decode_length": 4}
    assert not models("t5").generate(["a"], **short)[0]["finished"]
    with pytest.raises(ValueError, match="short of its rule after 4 tokens"):
        models("t5").predict(["a"], **short)


def nested(depth):
    return functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(depth), {})


def chained(length):
    """It overflows llguidance's stack."""
    links = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(length)}
    return {"$defs": links | {f"d{length}": {}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ({"json_schema": SCHEMA}, "needs '{'"),
        ({"regex": r"[a-z]*\}"}, "needs '}'"),
        ({"regex": r"a\nb"}, r"needs '\\n'"),
        ({"regex": r"a\p{Han}"}, "needs '.'"),
        ({"regex": r"[^\s\S]"}, "no text can keep"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": "(" * 300 + ")" * 300}, "nested"),
        ({"regex": "((a{1000}){1000}){1000}"}, "regex (cannot be used|takes more)"),
        ({"json_schema": nested(300)}, "recursion limit"),
        (
            {"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}},
            "uniqueItems",
        ),
        ({"json_schema": "{"}, "not a schema"),
        ({"regex": "a\\"}, "half an escape"),
        ({"regex": "[" * 16000}, "unclosed character class"),
        ({"regex": "a?" * 30000}, "regex takes more than 2 s or 256 MB to compile"),
        ({"json_schema": chained(1200)}, "json_schema takes more .* or is nested too deeply"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_rule_that_cannot_be_kept_is_refused_before_any_work(models, rule, cause):
    with pytest.raises(ValueError, match=cause):
        models("t5").predict(["a"], **rule)


@pytest.fixture
def book():
    """Of Mesh-TF's bytes, whose ids are 3 more than their values."""
    return RuleBook(Vocabulary("mesh", None, 259), 259)


def next_characters(rules):
    ids = np.flatnonzero(np.unpackbits(rules.mask().view(np.uint8), bitorder="little"))
    return "".join(chr(token - 3) if token > 2 else "$" for token in ids.tolist())


def after(rules, text):
    rules = rules.copy()
    assert all(rules.take(byte + 3) for byte in text.encode())
    return rules


def worker_of(book):
    return book._grammars[os.getpid()]._processes._worker


def rule_processes(book, count):
    """Waits until there are that many."""
    for _ in range(2000):
        if len(found := psutil.Process(worker_of(book).pid).children()) == count:
            return found
        time.sleep(0.01)
    raise AssertionError(f"{len(found)} processes, not {count}")


def test_the_syntax_is_rusts(book):
    assert next_characters(after(book.rules(Options(regex="x{1, 2}")), "x")) == "$x"
    assert next_characters(book.rules(Options(regex="[a-e&&[^bd]]"))) == "ace"


def test_a_compilation_ends_when_it_is_stopped(book):
    stop = threading.Event()
    with pytest.raises(ValueError, match="unclosed"):
        book.rules(Options(regex="("))
    rule_processes(book, 0)
    greeted = book._grammars[os.getpid()]._processes._all
    greeted.clear()  # Of the refused rule, whose process has ended.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiling = pool.submit(book.rules, Options(regex="a?" * 30000), stop)
        until(lambda: greeted)  # Just after its fork, it is not compiling yet.
        rule_processes(book, 1)[0].suspend()  # So its own limits cannot be what ends it.
        stop.set()
        assert isinstance(compiling.exception(30), concurrent.futures.CancelledError)
    rule_processes(book, 0)
    with pytest.raises(concurrent.futures.CancelledError):
        book.rules(Options(banned_words=("a",)), stop)


def test_a_compilation_is_held_to_its_time(book, monkeypatch):
    rule = Options(regex="(?i)a" + r"[\x00-\x{10ffff}]" * 40)  # Folding so many letters is slow.
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="to compile"):
        patch.setattr(worker, "COMPILE_SECONDS", 0.001)
        book.rules(rule)
    assert next_characters(book.rules(rule)) == "Aa"


def test_a_rule_that_turns_costly_late_costs_only_its_own_outputs(book):
    other, costly = book.rules(Options(regex="ab")), book.rules(Options(regex=LATE))
    with pytest.raises(ValueError, match=r"takes more than .* to follow"):
        next_characters(after(costly, "x" * 40))
    assert next_characters(after(other, "a")) == "b"


def test_a_crash_costs_only_the_outputs_that_were_under_way(book):
    rules = book.rules(Options(regex="abc"))
    rule_processes(book, 1)[0].kill()
    with pytest.raises(ValueError, match="to follow"):
        next_characters(after(rules, "a"))
    worker_of(book).kill()
    worker_of(book).wait()
    assert next_characters(after(book.rules(Options(regex="abc")), "a")) == "b"


def test_a_fork_has_processes_of_its_own(book):
    def use_and_end_it():
        rules = book.rules(Options(regex="abc"))
        assert next_characters(after(rules, "a")) == "b"
        rules._matcher._grammar.process.evict()

    rules = book.rules(Options(regex="abc"))
    fork = multiprocessing.get_context("fork").Process(target=use_and_end_it)
    fork.start()
    fork.join()
    assert fork.exitcode == 0 and next_characters(after(rules, "ab")) == "c"


def test_more_rules_than_processes_take_turns(book, monkeypatch):
    monkeypatch.setattr(grammars, "_MOST_PROCESSES", 3)
    rules = [book.rules(Options(regex=f"ab{n}")) for n in range(8)]
    assert [next_characters(after(own, "ab")) for own in rules] == list("01234567")
    rule_processes(book, 3)


def test_a_process_ends_with_the_last_use_of_its_rule(book, monkeypatch):
    monkeypatch.setattr(grammars, "_REMEMBERED", 1)
    rules = [book.rules(Options(regex=f"a{n}")) for n in range(4)]
    rule_processes(book, 4)
    rules.clear()
    rule_processes(book, 1)


def test_more_outputs_than_matchers_each_keep_their_place(book):
    start = book.rules(Options(regex="|".join(f"{n:02}-{n:02}" for n in range(100))))
    outputs = [after(start, f"{n:02}") for n in range(100)]
    assert [next_characters(after(own, f"-{n // 10}")) for n, own in enumerate(outputs)] == [
        str(n % 10) for n in range(100)
    ]
    # Here a matcher that went on from another output's place would meet no error.
    start = book.rules(Options(regex="[0-9]{4}x"))
    assert {next_characters(after(start, f"{n:02}")) for n in range(100)} == {"0123456789"}


def test_a_steps_masks_are_asked_for_together_and_each_row_gets_its_own(book):
    start = book.rules(Options(regex="|".join(f"{chr(n)}{n % 10}" for n in range(97, 110))))
    outputs = [after(start, chr(n)) for n in range(97, 110)]
    assert next_characters(outputs[0]) == "7"
    rule_processes(book, 1)[0].kill()
    assert [next_characters(own) for own in outputs] == [str(n % 10) for n in range(97, 110)]


def test_a_long_banned_word_that_overlaps_itself_is_kept_out(book):
    rules = after(book.rules(Options(banned_words=("a" * 5000 + "b",))), "a" * 4999)
    assert "b" in next_characters(rules) and "b" not in next_characters(after(rules, "aaa"))
