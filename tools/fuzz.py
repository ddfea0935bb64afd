"""Throws mutated input at what reads a stranger's text. Anything but a result or a clear refusal is a bug.

So is a crash, or a case that takes too much time or memory, child processes included.

python tools/fuzz.py --parsers rules documents --seconds=600 --seed=1
"""

import argparse
import contextlib
import functools
import io
import itertools
import json
import multiprocessing
import random
import re
import string
import sys
import time
import types
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import lxml.html
import numpy as np
import psutil
import sentencepiece
from markdown_it import MarkdownIt

from t5_export.bulk import tables
from t5_export.bulk.input_file import InputFile
from t5_export.errors import InputError
from t5_export.models import decoding
from t5_export.runtime import documents
from t5_export.runtime.api.calls import Call, Kind, Output, Result
from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.model import Model
from t5_export.runtime.api.options import Policy
from t5_export.runtime.api.signatures import Signature, TensorSpec, standard_signatures
from t5_export.runtime.decoding.rules import RuleBook
from t5_export.runtime.model import LoadedModel
from t5_export.runtime.server import generation, wire
from t5_export.runtime.server.context import Job
from t5_export.runtime.server.loading import Version
from t5_export.runtime.server.protocols import huggingface, openai, tf_serving
from t5_export.runtime.server.settings import Settings
from t5_export.runtime.text.vocabulary import Vocabulary
from t5_export.sources.formats import gin_syntax
from t5_export.sources.mesh import bindings as mesh_bindings
from t5_export.sources.mesh import operative_config
from t5_export.sources.notes import Notes
from t5_export.system import text_lines
from t5_export.system.tally import Tally

# Of one case: the processor's seconds, and the memory that the processes hold alone.
_MOST_SECONDS, _MOST_BYTES = 5, 600 * 2**20
_HUNG_SECONDS = 60  # By the clock: a deadlock takes neither.
_LONGEST_GROWN = 60_000
_CONFIG = b"""import t5.data.sentencepiece_vocabulary
include 'other.gin'
d_ff = 3072
length = 512
decoder/DenseReluDense.hidden_size = %d_ff
encoder/make_layer_stack.layers = \\
    [@mesh_tensorflow.transformer.transformer_layers.SelfAttention, ({'hidden_size': 4}, @DenseReluDense)]
run.sequence_length = {'inputs': %length, 'targets': 128}
run.vocabulary = @t5.data.sentencepiece_vocabulary.SentencePieceVocabulary()
Bitransformer.decode.beam_size = 4
Bitransformer.decode.alpha = 0.6
LayerStack:
  norm_epsilon = 1e-06
"""
_SPLICES = [
    *(bytes([byte]) for byte in b"\x00\xff\r\n\t \\'\"@%=,.:/#[](){}-"),
    *(
        b"\xef\xbb\xbf",
        b"\xff\xfe",
        b"\xed\xa0\x80",
        b"\\ud800",
        b"None",
        b"null",
        b"True",
        b"NaN",
        b"1e999",
        b"[]",
        b"{}",
    ),
    *(b"9" * 5000, b"[" * 2000, b"{[1]: 2}", b"%length", b"'''"),
]
_JSON_VALUES: list[Any] = [
    *(None, True, False, 0, 1, -1, 0.5, 2.0, 129, 2**64, 10**400, 1e-300, float("nan"), float("inf")),
    *(
        "",
        "a",
        "1",
        "a,b=1",
        "\ud800",
        [],
        [[]],
        [1],
        [None],
        ["a"] * 5,
        {},
        {"type": None},
        {"role": "user"},
    ),
]
_MARKUP = [
    *"<>&*_`~|\\![]()#-+:=/?\"'{}$%.\n\r\t \xa0\u2003\u0301\uff49\ufffc東。😀",
    *(
        "**",
        "```",
        "\n\n",
        "\n> ",
        "\n- ",
        "\n    ",
        "\n---\n",
        "](x)",
        "]: x",
        "[^a]",
        "&amp;",
        "&#10;",
        "<1",
    ),
    *("<b>", "</b>", "</", "<!--", "-->", "<div>", "<p ", "<pre>", "<title>", "<br>", "<a href=x>", " B. "),
]
_LIVE = "kbd onclick=x"  # Only the model writes it, so it must never be a tag.
_SIGNATURES = {
    **standard_signatures(has_decoder=True, embedding_size=8, choices=0),
    "tokens": Signature(
        {"tokens": TensorSpec("string", (None, None)), "sequence_len": TensorSpec("int32", (None,))}, {}
    ),
}


def _read_config(content: bytes) -> None:
    with contextlib.suppress(InputError):
        statements = gin_syntax.parse(content.decode(errors="replace"), "fuzzed.gin")
        bindings = gin_syntax.expand_macros(operative_config.only_bindings(statements))
        decoding.resolve(mesh_bindings.decoding_from(bindings, Notes()))
        str(operative_config.ModelConfig(bindings))


def _read_input_file(content: bytes) -> None:
    with contextlib.suppress(InputError):
        lines = list(text_lines.Text([content]).lines())
        text = content.decode("utf-8-sig")
        expected = text.split("\n" if "\n" in text else "\r")
        expected = expected if expected[-1] else expected[:-1]
        assert lines == [line.rstrip("\r").removeprefix("\ufeff") for line in expected]


def _read_table(content: bytes) -> None:
    with contextlib.suppress(InputError):
        table = tables.read(InputFile(io.BytesIO(content)), ["text"], tables.TableSettings())
        table.check()
        records = list(table.records(Tally()))
        for kind in (table.kind, ".jsonl", ".csv"):
            writer = tables.writer(table, tables.base.Output(io.BytesIO(), kind, ["output"], Tally()))
            writer.write(records, [["a"]] * len(records))


class _Unasked(LoadedModel):
    """Parsing never calls the model."""

    signatures, policy, kinds, gives_tokens = _SIGNATURES, Policy(), frozenset(Kind), True

    def submit(self, call: Call) -> Any:
        raise AssertionError(call)

    def close(self) -> None:
        pass


def _read_request(parse: Callable[[wire.Fields, Any], Job], content: bytes) -> None:
    """What a parser lets through must be sound for the model."""
    model, request = _Unasked(), types.SimpleNamespace(match_info={}, headers={})
    context = types.SimpleNamespace(
        request=request, model=model, version=Version(model), settings=Settings(), id="fuzzed"
    )
    context.name, context.choose = "t5", lambda _: None
    with contextlib.suppress(wire.BadRequest, OptionError):
        job = parse(wire.load(content), context)
        for row in job.call.rows if isinstance(job.call, Call) else ():
            assert isinstance(row.text, bytes) or row.text.encode(errors="ignore").decode() == row.text
            assert len(job.call.rows) % job.copies == 0  # type: ignore[union-attr]
            assert row.options.n_best == 1 or parse is tf_serving.parse


def _cut_at_stop_sequences(content: bytes) -> None:
    """The text comes in the pieces between its commas, and the stop sequences follow it after bars."""
    written, *stops = content.decode(errors="replace").split("|")
    pieces, stops = written.split(","), [stop[: generation.MAX_STOP_LENGTH] for stop in stops[:4] if stop]
    text = "".join(pieces)
    end = next((end for end in range(len(text) + 1) if text.endswith(tuple(stops), 0, end)), None)
    kept = text[:end]
    dropped = min((kept.removesuffix(stop) for stop in stops), key=len, default=kept)
    for keeps_stop, expected in ((True, kept), (False, dropped)):
        cutter = generation.StopFilter(stops, keeps_stop)
        shown = "".join(cutter.feed(piece) for piece in pieces if not cutter.has_stopped)
        assert cutter.has_stopped == (end is not None)
        assert shown == expected if cutter.has_stopped else text.startswith(shown)
        assert generation.until_stop(text, stops, keeps_stop) == (expected, cutter.has_stopped)


def _read_options(content: bytes) -> None:
    with contextlib.suppress(OptionError):
        assert 1 <= Policy().options(content.decode(errors="replace")).beam_size <= Policy.beam_size_limit


@functools.cache
def _rule_books() -> list[RuleBook]:
    """One vocabulary of bytes, and one of pieces that lacks most characters."""
    chooser, model = random.Random(0), io.BytesIO()
    letters = string.ascii_letters + string.digits + '[]",.:-ä      '
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=("".join(chooser.choices(letters, k=80)) for _ in range(200)),
        model_writer=model,
        model_type="bpe",
        vocab_size=1000,
        num_threads=1,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        minloglevel=2,
    )
    vocabularies = Vocabulary("mesh", None, 259), Vocabulary("mesh", model.getvalue(), 1000)
    return [RuleBook(vocabulary, vocabulary.size) for vocabulary in vocabularies]


def _follow_rule(content: bytes) -> None:
    """A schema or a regex, and after each tab a banned word. Any allowed token may be the next."""
    chooser = random.Random(zlib.crc32(content))
    rule, *banned = content.decode(errors="replace").split("\t")
    option = "json_schema" if rule.startswith("{") else "regex"
    with contextlib.suppress(OptionError):
        options = Policy().options({option: rule, "banned_words": banned})
        if not (rule or options.banned_words):
            return
        start = chooser.choice(_rule_books()).rules(options)
        rules = start.copy()
        ids: list[int] = []
        while len(ids) < 60 and ids[-1:] != [1]:
            allowed = np.flatnonzero(np.unpackbits(rules.mask().view(np.uint8), bitorder="little"))
            ids.append(int(chooser.choice(allowed)))
            assert rules.take(ids[-1])
        written = b"".join(rules.spelling.tokens[token] for token in ids)
        assert not any(word.encode() in written for word in options.banned_words)
        if ids[-1] == 1 and option == "json_schema":
            json.loads(written, strict=False)


class _HostileModel(Model):
    signatures, policy, kinds, gives_tokens = standard_signatures(True, 1, 0), Policy(), frozenset(Kind), True

    def submit(self, call: Call) -> Future[list[Result]]:
        future: Future[list[Result]] = Future()
        future.set_result([_hostile_result(str(row.text)) for row in call.rows])
        return future

    def close(self) -> None:
        pass


def _hostile_result(prompt: str) -> Result:
    chooser = random.Random(prompt)
    words = re.findall(r"\w+|\S", prompt.upper())
    for _ in range(chooser.randrange(4) if words else 0):
        moved = words.pop(chooser.randrange(len(words)))
        added = chooser.choice([f"{_LIVE}>", f"<{_LIVE}>", *chooser.sample(_MARKUP, 2)])
        for word in (moved, added):
            words.insert(chooser.choice((0, chooser.randrange(len(words) + 1))), word)
    text = "".join(word + chooser.choice(("", " ")) for word in words)
    return Result([Output(text)], echo=re.sub("[{}<\\\\`~\u0300-\U0010ffff]", "", prompt))


def _translate(content: bytes) -> None:
    """Other parsers than the translator's judge the result."""
    chooser, text = random.Random(zlib.crc32(content)), content.decode(errors="replace")
    for _ in range(chooser.choice((0, 1, 3, 8))):
        place = chooser.randrange(len(text) + 1)
        text = text[:place] + chooser.choice(_MARKUP) + text[place:]
    translator = documents.Translator(_HostileModel())
    kind = chooser.choice(["text", "markdown", "html"])
    try:
        [result] = translator.translate([text], kind, {"cat": f"{_LIVE}>"})
    except OptionError as error:
        assert re.search("cells: complete them|nest it less", str(error))
        return
    if kind != "text" and len(result) < 3000:  # Not all of these parsers are linear.
        page = (
            MarkdownIt().enable(["table", "strikethrough"]).render(result) if kind == "markdown" else result
        )
        page = lxml.html.fromstring(f"<div>{page}".replace("\0", "\ufffd"))
        assert not page.xpath("//*[@onclick]"), (kind, text, result)


PARSERS: dict[str, tuple[Callable[[bytes], None], list[bytes]]] = {
    "config": (_read_config, [_CONFIG]),
    "table": (
        _read_table,
        [b'Title\r\nid;text\r\n1;"a\nb"\r\n', b'id\ttext\n1\t"a" b\n', b'{"text": "a", "n": 1.0}\n'],
    ),
    "input_file": (
        _read_input_file,
        ["Größe\r\n\r\n日本語\nlast".encode(code) for code in ("utf-8", "utf-8-sig", "utf-16")],
    ),
    "request": (
        functools.partial(_read_request, tf_serving.parse),
        [
            b'{"instances": ["a", {"b64": "/w=="}], "parameters": {"beam_size": 2}}',
            b'{"signature_name": "tokens", "inputs": {"tokens": [["a", "b"]], "sequence_len": [2]}}',
        ],
    ),
    "tgi_request": (
        functools.partial(_read_request, huggingface.parse),
        [
            b'{"inputs": "a", "stream": true, "parameters": {"max_new_tokens": 9, "stop": ["."]}}',
            b'{"inputs": "a", "parameters": {"do_sample": true, "top_p": 0.5, "seed": 7, "best_of": 2}}',
            b'{"inputs": "a", "parameters": {"num_beams": 2, "early_stopping": "never", "watermark": false}}',
        ],
    ),
    "completion_request": (
        functools.partial(_read_request, openai.parse_completion),
        [
            b'{"prompt": ["a", "b"], "max_tokens": 9, "temperature": 0.5, "n": 2, "best_of": 3}',
            b'{"prompt": "a", "stream": true, "stream_options": {"include_usage": true}, "stop": "."}',
        ],
    ),
    "chat_request": (
        functools.partial(_read_request, openai.parse_chat),
        [
            b'{"messages": [{"role": "system", "content": "a"}], "max_completion_tokens": 9, "tools": []}',
            b'{"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}], "top_k": 2}',
        ],
    ),
    "embedding_request": (
        functools.partial(_read_request, openai.parse_embedding),
        [b'{"model": "t5", "input": ["a", "b"], "encoding_format": "base64", "dimensions": 8}'],
    ),
    "stop_sequences": (
        _cut_at_stop_sequences,
        [b"a,ab,,a,bab,c d,e|abc|bc d|ababe", b"x,xx,xy,z|xxz|xyz|yz"],
    ),
    "options": (
        _read_options,
        [b"beam_size=4, n_best=2,early_stopping=never", b"temperature=.7,top_p=9e-1,seed=3"],
    ),
    "rules": (
        _follow_rule,
        [
            rb"(yes|no|x{3}a?b*)+[0-9]{1,3}\.",
            rb"(?i)x{20}(\w|[^a-c\d]?){2,9}(.*a.{5})",
            b"[a-z ]{1,30}(a|ab)*\tab\tba\taab",
            b"\taa\ta b\tabab",
            b'{"type": "array", "items": {"anyOf": [{"type": "integer", "multipleOf": 7}, {"enum": ["a"]}]}}',
            b'{"type": "string", "pattern": "^a?(b|c)+$", "minLength": 2, "maxLength": 9}',
            b'{"allOf": [{"type": "number", "minimum": 0.5}, {"oneOf": [{"maximum": 9}, {"type": "null"}]}]}',
            b'{"$defs": {"a": {"items": {"$ref": "#/$defs/a"}, "minItems": 0}}, "$ref": "#/$defs/a"}',
            b'{"properties": {"a": {"format": "date"}}, "patternProperties": {"^b": {}}, "required": ["a"]}',
        ],
    ),
    "documents": (
        _translate,
        [
            b"# A *big* cat\n\nSee [a **b**](/a 't'), `code` and ![b](c).\nGo on <b>now</b>.\n\n> - [x] It",
            b"| a | b |\n|---|:-:|\n| cat | __in__ |\n\nRead [this] now.[^a]\n\n[this]: /a\n[^a]: A note.",
            b"---\na: b\n---\nTitle\n===\n\n<div>\ncat <1 day\n</div>\n\n1. A <!--c--> b\n\n```\na\n```",
            b"<!DOCTYPE html><title>cat</title><p id=a>1 < 2 &amp; <a href='/a'>we <i>go</i></a>. <br>Now",
            b"<ul><li>A <code>a</code> b<li translate=no>Cat</ul><script>a<b</script><textarea>Go</textarea>",
            b'Hi, {name}! Dr. Lee said: "Take %s to http://a.b/c_(d)."\n  - a) It is\n    wrapped\tby $x^2$.',
        ],
    ),
}
_GROWN = ("rules", "documents")  # Their cost depends on an input's shape, and not only on its size.


def _with_another_value(value: Any, chooser: random.Random) -> Any:
    """Sound JSON of the wrong shape gets past the syntax check, where most changes of bytes end."""
    if not isinstance(value, dict | list) or not value or chooser.random() < 0.1:
        return chooser.choice(_JSON_VALUES)
    place: Any = chooser.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[place] = _with_another_value(value[place], chooser)
    return value


def _mutated(content: bytes, chooser: random.Random) -> bytes:
    if content.startswith(b'{"') and chooser.random() < 0.5:
        return json.dumps(_with_another_value(json.loads(content), chooser)).encode()
    for _ in range(chooser.choice((1, 1, 2, 4))):
        start, other = (chooser.randrange(len(content) + 1) for _ in range(2))
        splice = chooser.choice(
            [b"", chooser.choice(_SPLICES), chooser.choice(_SPLICES), content[other : other + 20]]
        )
        content = content[:start] + splice + content[start + chooser.choice((0, 1, 3, 12)) :]
    return content


def _grown(content: bytes, chooser: random.Random) -> bytes:
    """Repeats one or two parts, as in (((a))), or nests a JSON object in itself."""
    times = chooser.choice((3, 30, 300, 3000, 30_000))
    if content.startswith(b'{"') and chooser.random() < 0.5:
        head, tail = chooser.choice(
            [
                (b'{"items": ', b"}"),
                (b'{"anyOf": [%s, ' % content, b"]}"),
                (b'{"allOf": [%s, ' % content, b"]}"),
            ]
        )
        times = min(times, chooser.randrange(1, 60))
        return head * times + content + tail * times
    for end in sorted(chooser.choices(range(1, len(content) + 2), k=chooser.choice((1, 1, 2))), reverse=True):
        part = content[max(end - chooser.choice((1, 1, 2, 3, 5, 8, 20, 60)), 0) : end]
        content = content[:end] + part * min(times, _LONGEST_GROWN // 2 // max(len(part), 1)) + content[end:]
    return content


def _inputs(name: str, seed: int) -> Iterator[bytes]:
    chooser = random.Random(seed)
    while True:
        content = chooser.choice(PARSERS[name][1])
        if name in _GROWN and chooser.random() < 0.3:
            yield _grown(_mutated(content, chooser) if chooser.random() < 0.5 else content, chooser)
        else:
            yield _mutated(content, chooser)


def fuzz(name: str, cases: int, seed: int, begun: Any = None) -> None:
    """`begun` counts the cases for another process."""
    for content in itertools.islice(_inputs(name, seed), cases):
        if begun is not None:
            begun.value += 1
        try:
            PARSERS[name][0](content)
        except BaseException as error:  # A panic in Rust is no Exception.
            error.add_note(f"{name} input: {content!r:.2000}")
            raise


def watch(name: str, cases: int, seed: int, seconds: float) -> str | None:
    """Fuzzes in a child process, and returns what went wrong."""
    context = multiprocessing.get_context("fork")
    begun = context.RawValue("q", 0)
    child = context.Process(target=fuzz, args=(name, cases, seed, begun))
    child.start()
    deadline, root = time.monotonic() + seconds, psutil.Process(child.pid)
    used: dict[psutil.Process, float] = {}
    case, spent, slowest, largest, fault = 0, 0.0, 0.0, 0, None
    case_began = time.monotonic()
    while not fault and case_began < deadline:  # The last case is waited for.
        child.join(0.2)
        if child.exitcode is not None:
            fault = f"ended with status {child.exitcode}" if child.exitcode else None
            break
        size = 0
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (root, *root.children(recursive=True)):
                total = sum(process.cpu_times()[:2])
                spent, used[process] = spent + total - used.get(process, 0), total
                size += process.memory_full_info().uss
        if case != begun.value:
            case, spent, case_began = begun.value, 0.0, time.monotonic()
        slowest, largest = max(slowest, spent), max(largest, size)
        if spent > _MOST_SECONDS or size > _MOST_BYTES:
            fault = f"took {spent:.1f} s and {size >> 20} MB"
        elif case and time.monotonic() - case_began > _HUNG_SECONDS:
            fault = "hung"
    child.kill()
    child.join()
    print(f"{name}: {begun.value} cases, at most {slowest:.1f} s and {largest >> 20} MB", file=sys.stderr)
    if not fault:
        return None
    content = next(itertools.islice(_inputs(name, seed), begun.value - 1, None))
    return f"{name}: case {begun.value} of seed {seed} {fault}: {content!r}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parsers", nargs="+", choices=PARSERS, default=list(PARSERS))
    parser.add_argument("--cases", type=int, default=sys.maxsize, help="The most for each parser.")
    parser.add_argument("--seconds", type=float, default=20, help="The most for each parser.")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    faults = [watch(chosen, given.cases, given.seed, given.seconds) for chosen in given.parsers]
    sys.exit("\n".join(filter(None, faults)) or 0)
