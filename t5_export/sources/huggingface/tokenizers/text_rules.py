"""Turns the steps of a transformers tokenizer into a `Vocabulary`: rules and SentencePiece models."""

import base64
import dataclasses
import functools
import io
import re
import sys
import tempfile
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from t5_export.runtime.tokenizer import BREAK, TOKEN, UNK_ID, Rule, Stage, Vocabulary, rewrite

WORD_START = "\u2581"
_Piece = sentencepiece_model_pb2.ModelProto.SentencePiece
_TEXT_START = "\ufdd2"
# A text's own markers become another non-character, which is as unknown to a vocabulary as they are.
_DISARM_MARKERS = (f"[{BREAK}{TOKEN}{_TEXT_START}]", "\ufdd3")
# Unicode's White_Space, spelled out because RE2's \s is ASCII. Python adds the four separators.
_SPACES = "\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_SPACE, _PYTHON_SPACE = f"[{_SPACES}]", f"[{_SPACES}\x1c-\x1f]"
# Where two ways to split a word tie, as in "00000", transformers takes the first. SentencePiece adds in
# float32, so its rounding would decide, unless the scores are coarse enough for their sums to be exact.
_SCORE_STEP = 2.0**-16


class Unsupported(Exception):
    """A tokenizer does something that the exported one could not follow."""


@dataclasses.dataclass(frozen=True)
class AddedToken:
    """A string that transformers cuts out of a text before it looks for pieces."""

    content: str
    id: int
    normalized: bool = False  # It is looked for after normalization, not before.
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


def from_tokenizer_json(description: dict[str, Any], tokens: Sequence[AddedToken]) -> Vocabulary:
    character_map, tidying = _normalization(description.get("normalizer"))
    normalizer = _normalizer_model(character_map) if character_map else None
    words, marks_start = _word_rules(description.get("pre_tokenizer"))

    processor = sentencepiece.SentencePieceProcessor(model_proto=normalizer) if normalizer else None
    raw = {token.content: token for token in tokens if not token.normalized}
    late: dict[str, AddedToken] = {}
    for token in (token for token in tokens if token.normalized):
        spelling = processor.decode(processor.encode(token.content)) if processor else token.content
        if not (spelling := rewrite(spelling, tidying)):
            raise Unsupported(f"its added token {token.content!r} is normalized to nothing")
        late.setdefault(spelling, token)

    first = [_DISARM_MARKERS, *[("^", _TEXT_START)] * marks_start, *_token_rules(raw, _SPACE)]
    is_line_break_a_token = any(re.search("[\r\n]", content) for content in raw)
    if processor and processor.decode(processor.encode("\r")) == " " and not is_line_break_a_token:
        first.insert(0, ("\r\n", "\r"))  # transformers normalizes by grapheme, and these two are one.
    if late:
        others = [Stage((*tidying, *_token_rules(late, _SPACE)), bool(normalizer)), Stage(tuple(words))]
    else:
        others = [Stage((*tidying, *words), bool(normalizer))]

    model = _empty_model()
    for index, (piece, score) in enumerate(description["model"]["vocab"]):
        kind = _Piece.UNKNOWN if index == UNK_ID else _Piece.NORMAL
        model.pieces.add(piece=piece, score=round(score / _SCORE_STEP) * _SCORE_STEP, type=kind)
    return _vocabulary(
        model,
        late | raw,
        tokens,
        normalizer=normalizer,
        stages=(Stage(tuple(first)), *others),
        output_rules=_output_rules(description.get("decoder")),
    )


def from_bytes(tokens: Sequence[AddedToken]) -> Vocabulary:
    """ByT5's ids are those of a SentencePiece model that has nothing but its fallback to bytes."""
    spellings = {token.content: token for token in tokens}
    rules = (_DISARM_MARKERS, *_token_rules(spellings, _PYTHON_SPACE))
    return _vocabulary(_byte_model(), spellings, tokens, stages=(Stage(rules),), doubles_end=False)


def _vocabulary(
    model: Any, spellings: dict[str, AddedToken], tokens: Sequence[AddedToken], **fields: Any
) -> Vocabulary:
    size = max(len(model.pieces), *(token.id + 1 for token in tokens))
    spelling_of = {token: spelling for spelling, token in spellings.items()}
    for token in tokens:
        # A token that another's spelling hides is never found in a text, but can still be generated.
        model.pieces.add(piece=TOKEN + spelling_of.get(token, f"{TOKEN}{token.id}"), score=0)
    added = tuple((token.content, token.id) for token in tokens)
    vocabulary = Vocabulary("transformers", model.SerializeToString(), size, added_tokens=added, **fields)
    try:
        sentencepiece.SentencePieceProcessor(model_proto=vocabulary.sentencepiece_model)
    except (RuntimeError, OSError) as error:
        raise Unsupported(f"SentencePiece rejects its pieces ({error})") from error
    return vocabulary


@functools.cache
def _idle_character_map() -> bytes:
    """Maps one non-character to another. With no map at all, TF Text prints a log line at every load."""
    model = io.BytesIO()
    with tempfile.NamedTemporaryFile("w") as rules:
        print("FDD4\tFDD3", file=rules, flush=True)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a"]),
            model_writer=model,
            model_type="char",
            normalization_rule_tsv=rules.name,
            hard_vocab_limit=False,
            minloglevel=2,
        )
    return sentencepiece_model_pb2.ModelProto.FromString(
        model.getvalue()
    ).normalizer_spec.precompiled_charsmap


def _empty_model() -> Any:
    model = sentencepiece_model_pb2.ModelProto()
    spec = model.normalizer_spec
    spec.add_dummy_prefix = spec.remove_extra_whitespaces = spec.escape_whitespaces = False
    spec.precompiled_charsmap = _idle_character_map()
    return model


def _byte_model() -> Any:
    model = _empty_model()
    model.trainer_spec.byte_fallback = True
    for piece, kind in (("<pad>", _Piece.CONTROL), ("</s>", _Piece.CONTROL), ("<unk>", _Piece.UNKNOWN)):
        model.pieces.add(piece=piece, type=kind)
    for byte in range(256):
        model.pieces.add(piece=f"<0x{byte:02X}>", type=_Piece.BYTE)
    return model


def _normalizer_model(character_map: bytes) -> bytes:
    model = _byte_model()
    model.pieces.add(piece=BREAK)  # A model needs one ordinary piece.
    model.normalizer_spec.precompiled_charsmap = character_map or _idle_character_map()
    return model.SerializeToString()


def _steps(step: dict[str, Any] | None, members: str) -> list[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        return [inner for member in step[members] for inner in _steps(member, members)]
    return [step] if step else []


def _literal(text: str) -> str:
    """A pattern for `text` that Python and RE2 both accept, which `re.escape` does not promise."""
    return re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", text)


def _normalization(normalizer: dict[str, Any] | None) -> tuple[bytes, list[Rule]]:
    character_map, rules = b"", []
    for index, step in enumerate(_steps(normalizer, "normalizers")):
        if step["type"] == "Precompiled" and index == 0:
            character_map = base64.b64decode(step["precompiled_charsmap"] or "")
        elif step["type"] == "Strip":
            rules += [(f"^{_SPACE}+", "")] * step["strip_left"] + [(rf"{_SPACE}+\z", "")] * step[
                "strip_right"
            ]
        elif step["type"] == "Replace" and step["pattern"] == {"Regex": " {2,}"}:
            rules.append((" {2,}", step["content"].replace("\\", "\\\\")))
        elif step["type"] == "Replace" and step["pattern"].get("String"):
            rules.append((_literal(step["pattern"]["String"]), step["content"].replace("\\", "\\\\")))
        else:
            raise Unsupported(f"it normalizes text with a {step['type']} step")
    return character_map, rules


def _prefix_scheme(metaspace: dict[str, Any]) -> str:
    if metaspace["replacement"] != WORD_START:
        raise Unsupported(f"it marks words with {metaspace['replacement']!r}")
    return metaspace.get("prepend_scheme", "always") if metaspace.get("add_prefix_space", True) else "never"


def _word_rules(pre_tokenizer: dict[str, Any] | None) -> tuple[list[Rule], bool]:
    """The rules that make a segment of each word, and whether they must know where the text starts."""
    steps = _steps(pre_tokenizer, "pretokenizers")
    kinds = [step["type"] for step in steps]
    if kinds not in (["Metaspace"], ["WhitespaceSplit", "Metaspace"]):
        raise Unsupported(f"it splits words with {' and '.join(kinds) or 'nothing'}, not with Metaspace")
    scheme = _prefix_scheme(steps[-1])
    rules = [(f"{_SPACE}+", BREAK) if len(steps) == 2 else (" ", WORD_START)]
    if scheme == "always":
        rules.append((f"(^|{BREAK})([^{WORD_START}{BREAK}])", rf"\1{WORD_START}\2"))
    elif scheme == "first":
        rules += [(f"{_TEXT_START}([^{WORD_START}{BREAK}])", rf"{WORD_START}\1"), (_TEXT_START, "")]
    if steps[-1].get("split", True):
        rules.append((WORD_START, BREAK + WORD_START))
    return rules, scheme == "first"


def _output_rules(decoder: dict[str, Any] | None) -> tuple[Rule, ...]:
    if not decoder or decoder["type"] != "Metaspace":
        raise Unsupported(f"it joins pieces with {decoder['type'] if decoder else 'spaces'}, not Metaspace")
    spaces = (WORD_START, " ")
    return (spaces,) if _prefix_scheme(decoder) == "never" else ((f"^{WORD_START}", ""), spaces)


def _token_rules(tokens: dict[str, AddedToken], space: str) -> list[Rule]:
    """Rules that make a segment of each token, which `tokens` holds by its spelling in the text."""

    def having(flag: str) -> str:
        return _any_of(spelling for spelling, token in tokens.items() if getattr(token, flag))

    if not tokens:
        return []
    opening = BREAK + TOKEN
    rules = [(f"({_any_of(tokens)})", rf"{opening}\1{BREAK}")]
    if alone := having("single_word"):
        # RE2 cannot look around, so those that touch a word are put back. Matches cannot overlap,
        # so neighbours take a second pass.
        word = _word_character()
        rules += [(f"({word}{BREAK}?){opening}({alone}){BREAK}", r"\1\2")] * 2
        rules += [(f"{opening}({alone}){BREAK}((?:{opening})?{word})", r"\1\2")] * 2
    if left := having("lstrip"):
        rules.append((f"{space}+({opening}(?:{left}){BREAK})", r"\1"))
    if right := having("rstrip"):
        rules.append((f"({opening}(?:{right}){BREAK}){space}+", r"\1"))
    return rules


def _any_of(spellings: Iterable[str]) -> str:
    return "|".join(map(_literal, sorted(spellings, key=len, reverse=True)))


@functools.cache
def _word_character() -> str:
    """Unicode's \\w, which RE2 lacks."""
    kinds = ("L", "M", "Nd", "Nl", "Pc")
    flags = "".join("01"[unicodedata.category(chr(c)).startswith(kinds)] for c in range(sys.maxunicode))
    ranges = "".join(f"{chr(run.start())}-{chr(run.end() - 1)}" for run in re.finditer("1+", flags))
    return f"[{ranges}\u200c\u200d]"
