"""SubRip and WebVTT. A sentence is translated whole, and shared among the lines that it came from.

Only the words of cues change: a library that writes the file again drops or respells settings and notes.
"""

import bisect
import collections
import dataclasses
import functools
import html
import itertools
import re
from collections.abc import Iterator, Sequence

from ...api.cancellation import cancellable
from ...api.errors import OptionError
from .. import sentences
from ..passage import SIGN, Document, Escape, Mark
from .builder import Builder, with_bytes
from .messages import TAG_OPENING, DocumentTexts, spliced

_LINE = re.compile(r"([^\r\n]*+)(?:\r\n|\r|\n|\Z)")
_TIME = r"-?((?:[0-9]{1,4}:){1,3}[0-9]{1,3}(?:[.,][0-9]{1,9})?)"
_TIMING = re.compile(rf"\s*+{_TIME}\s*+-[ -]? ?>\s*+{_TIME}")
_CUE_NUMBER = re.compile(r"[\s\ufeff]*+[0-9]++\s*+")
_TAG = r"</?[a-zA-Z][^<>]{0,200}+>"
_CODE = r"\{(?:\\|[a-zA-Z]:)[^{}]{0,200}+\}"  # {\an8} puts a cue at the top.
_MOMENT = r"<[0-9][0-9:.]{1,20}+>"  # When the words after it are spoken.
_INLINE = re.compile(rf"({_TAG}|{_CODE}|{_MOMENT}|&#?\w{{1,10}};)")
_SPEAKER = r"<v[ .][^<>]{0,200}+>|[-–—](?![-0-9])|>>|&gt;&gt;|[♪♫]"
# What stays at a line's start and end. Tags do, unless there are more of them between its words.
_EDGES = [
    (re.compile(rf"(?:\s|{_SPEAKER}|{_CODE}{tag})*+"), re.compile(rf"(?:\s|[♪♫]|>v/<{backwards})*+"))
    for tag, backwards in ((f"|{_TAG}", r"|>[a-zA-Z]{1,10}/<"), ("", ""))
]
_STARTS_A_TURN = re.compile(rf"(?:\s|{_CODE}|(?!<v){_TAG})*+(?:{_SPEAKER}|[\[(]|[A-Z][A-Z .]{{1,30}}:)")
_PAIR = r"<(?P<name>[a-zA-Z]++)[^<>]{0,200}+>.{0,500}?</(?P=name)>"
_UNBREAKABLE = re.compile(f"{_PAIR}|{_TAG}|{_CODE}")
# Not possessive, since Python 3.11 then fails on the group inside. Chinese may be cut between characters.
_WORD = re.compile(
    rf"(?:{_UNBREAKABLE.pattern}|[\u3040-\u9fff](?![\u3040-\u9fff])|[^ \u3040-\u9fff])+ *+|. *+"
)
# Before a capital in the next cue, these end a sentence or a title. The splitter takes "Ok." for Oklahoma.
_LAST_WORD = re.compile(r"\b(?!(?:Mrs?|Ms|Dr|St|Prof)\.?$)(?:[A-Z][a-z]+|[0-9]+|\w{2,}\.)$")
_LONGEST_PAUSE = 2.0  # Seconds between two cues of one sentence.
_MOST_WITHOUT_A_STOP = 200  # Characters. Captions without punctuation would drift from their times.
# SubRip has no escapes.
_LOOK_ALIKES = str.maketrans("<>{}\\", "‹›()/")


@dataclasses.dataclass(eq=False)
class _Cue:
    start: float
    end: float
    is_alone: bool = False  # It has a tag that must not move to another cue.


@dataclasses.dataclass(eq=False)
class _Line:
    cue: _Cue
    whole: re.Match[str]
    start: int  # Of its words, in the file.
    text: str
    follows: int  # Where the line before it ends.


def open_subtitles(syntax: str, source: str, languages: tuple[str, str]) -> DocumentTexts:
    lines = list(_lines(source, syntax))
    # Each sentence's text, and the part of it that each line holds.
    found = [x for run in cancellable(_runs(lines)) for x in _sentences(run, languages[0] or "en")]

    def write(translations: Sequence[str]) -> str:
        texts: dict[_Line, str] = collections.defaultdict(str)
        for (old, parts), new in cancellable(zip(found, translations, strict=True)):
            for line, text in parts if new == old else _shared_among_cues(new, parts):
                texts[line] = f"{texts[line]} {text}".strip(" ")
        changed = (line for line in lines if texts[line].split() != line.text.split())
        return spliced(source, [_change(line, texts[line]) for line in changed])

    return DocumentTexts([(text, syntax) for text, _ in found], write)


def _lines(source: str, syntax: str) -> Iterator[_Line]:
    rows = list(cancellable(_LINE.finditer(source)))
    timings = [_TIMING.match(row[1]) for row in rows]
    if not any(timings) and source.strip() and not source.lstrip().startswith("WEBVTT"):
        raise OptionError(
            "these subtitles have no line such as 00:00:01,000 --> 00:00:02,000: name another format"
        )
    cue, has_text = None, False
    for index, (row, timing) in enumerate(cancellable(zip(rows, timings, strict=True))):
        is_after_a_gap = not rows[index - 1][1].strip()
        if timing:
            cue, has_text = _Cue(_seconds(timing[1]), _seconds(timing[2])), False
        elif "-->" in row[1] and re.match(r"\s*+[0-9]++:", row[1]):
            raise OptionError(f"the times in line {index + 1} of the subtitles cannot be read: mend them")
        elif not row[1].strip():
            # Notes and names follow a blank line in WebVTT. SubRip's players go on with the text.
            cue = None if syntax == "vtt" and (has_text or not row[1]) else cue
        elif cue and not (
            _CUE_NUMBER.fullmatch(row[1]) and (is_after_a_gap or any(timings[index + 1 : index + 2]))
        ):
            has_text = True
            start, text = _words_of(row[1])
            cue.is_alone |= bool(re.search(f"{_TAG}|{_MOMENT}|{_CODE}", re.sub(_PAIR, "", text)))
            cue.is_alone |= bool(re.search(_MOMENT, text))
            if text:
                yield _Line(cue, row, row.start() + start, text, rows[index - 1].end(1))


def _seconds(time: str) -> float:
    return functools.reduce(lambda total, x: total * 60 + float(x), time.replace(",", ".").split(":"), 0.0)


def _words_of(line: str) -> tuple[int, str]:
    for first, last in _EDGES:
        start = len(first.findall(line)[0])
        text = line[start : len(line) - len(last.findall(line[::-1])[0])]
        if not re.search(_TAG, text):
            break
    return start, text


def _runs(lines: Sequence[_Line]) -> Iterator[list[_Line]]:
    """Lines among which a sentence may go on."""
    run: list[_Line] = []
    unstopped = 0
    for line in lines:
        is_too_long = unstopped > _MOST_WITHOUT_A_STOP and run[-1].cue is not line.cue
        if run and (is_too_long or not _goes_on(run[-1], line)):
            yield run
            run, unstopped = [], 0
        run.append(line)
        unstopped = 0 if re.search("[.!?。！？]", line.text) else unstopped + len(line.text)
    if run:
        yield run


def _goes_on(line: _Line, following: _Line) -> bool:
    if _STARTS_A_TURN.match(following.whole[1]) or line.text.endswith(("]", ")")):
        return False
    if re.search("[♪♫]", line.whole.string[line.start : line.whole.end()]):  # The song ends here.
        return False
    if line.cue is following.cue:
        return True
    is_ended = bool(_LAST_WORD.search(line.text[-40:])) and following.text[0].isupper()
    is_near = -0.5 <= following.cue.start - line.cue.end <= _LONGEST_PAUSE
    return is_near and not (is_ended or line.cue.is_alone or following.cue.is_alone)


def _sentences(run: list[_Line], language: str) -> Iterator[tuple[str, list[tuple[_Line, str]]]]:
    text = " ".join(line.text for line in run)
    starts = list(itertools.accumulate((len(line.text) + 1 for line in run), initial=0))
    ranges = sentences.ranges(_UNBREAKABLE.sub(lambda x: "X" * len(x[0]), text), language)
    cuts = [start for start, _ in ranges if start and text[start - 1] == " "]  # A space joins them again.
    for start, end in itertools.pairwise([0, *cuts, len(text)]):
        own = range(bisect.bisect(starts, start) - 1, bisect.bisect_left(starts, end))
        parts = [(run[i], text[max(start, starts[i]) : min(end, starts[i + 1])].strip(" ")) for i in own]
        yield text[start:end].strip(" "), [(line, part) for line, part in parts if part]


def _shared_among_cues(text: str, parts: list[tuple[_Line, str]]) -> Iterator[tuple[_Line, str]]:
    cues = [list(own) for _, own in itertools.groupby(parts, lambda part: part[0].cue)]
    shown = ""
    for own, share in zip(
        cues, _shared(text, [sum(len(x) + 1 for _, x in own) for own in cues]), strict=True
    ):
        shown = share or shown  # With more cues than words, the last word stays on the screen.
        yield from zip((line for line, _ in own), _shared(shown, [len(x) + 1 for _, x in own]), strict=True)


def _shared(text: str, weights: list[int]) -> list[str]:
    """Cuts between words, by preference after punctuation. Only the last shares may be empty."""
    ends = [0, *(word.end() for word in _WORD.finditer(text))]
    cuts, total = [0], sum(weights)
    for count, weight in enumerate(itertools.accumulate(weights[:-1]), 1):
        first = min(cuts[-1] + 1, len(ends) - 1)
        last, wanted = max(len(ends) - 1 - (len(weights) - count), first), weight / total * len(text)
        near = min(max(bisect.bisect(ends, wanted), first), last)
        costs = {
            i: abs(ends[i] - wanted) - 8 * text.endswith((", ", "; ", ": ", "，", "、"), 0, ends[i])
            for i in range(max(near - 3, first), min(near + 3, last) + 1)
        }
        cuts.append(min(costs, key=costs.__getitem__))
    return [text[ends[a] : ends[b]].strip(" ") for a, b in itertools.pairwise([*cuts, len(ends) - 1])]


def _change(line: _Line, text: str) -> tuple[int, int, str]:
    end = line.start + len(line.text)
    if text:
        return line.start, end, re.sub("(?<=-)( ?)>", r"\1›", text)  # An arrow would start a cue.
    # A blank line would end the cue, so what is left of this one joins the line before.
    source, whole = line.whole.string, line.whole
    return (
        line.follows,
        whole.end(1),
        (source[whole.start() : line.start] + source[end : whole.end(1)]).strip(),
    )


def _read(escape: Escape, source: str) -> Document:
    builder = Builder(escape, ended=("c", "v", "lang", "rt"))
    for index, part in enumerate(_INLINE.split(source)):
        if not index % 2:
            builder.text(part)
        elif part[0] == "&" and escape is _escape_vtt:
            builder.text(html.unescape(part), part)
        elif named := re.match("<(/?)([a-zA-Z]+)", part):
            (builder.close if named[1] else builder.open)(named[2].lower(), part)
        else:
            builder.mark(Mark(SIGN, is_positional=True), part)
    return builder.finish()


def markup(source: str) -> Iterator[tuple[int, str]]:
    """After a lone <, the model's words could open a tag."""
    return ((byte, found[0]) for byte, found in with_bytes(cancellable(re.finditer(TAG_OPENING, source))))


def _escape_vtt(text: str, before: str, after: str, is_strict: bool) -> str:
    return html.escape(text, quote=False)


read_vtt = functools.partial(_read, _escape_vtt)
read_srt = functools.partial(_read, lambda text, *_: text.translate(_LOOK_ALIKES))
