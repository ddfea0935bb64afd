"""The `decoder` of tokenizer.json: what each id adds to a text, and the rules for the whole."""

import dataclasses

from t5_export.runtime.text.vocabulary import (
    BREAK,
    CLEAN_UP_RULES,
    RUN_END,
    TOKEN,
    BadBytes,
    Rule,
    byte_surface,
    rewrite,
)
from t5_export.sources.huggingface.tokenizers import patterns, words
from t5_export.sources.huggingface.tokenizers.models import BYTE_OF_CHARACTER
from t5_export.sources.huggingface.tokenizers.patterns import TEXT_START, WORD_START, Json, Unsupported
from t5_export.sources.huggingface.tokenizers.piece_models import BYTE_PIECES

_RUN_END = RUN_END.decode(errors="surrogateescape")
_FROM_GPT_2 = {ord(character): byte_surface(byte) for character, byte in BYTE_OF_CHARACTER.items()}


@dataclasses.dataclass
class Detokenizer:
    surfaces: list[str]
    rules: list[Rule] = dataclasses.field(default_factory=list)
    bad_bytes: BadBytes = BadBytes.DROP
    is_fused: bool = False  # The steps so far have joined the tokens into one.


def read(description: Json | None, texts: list[str]) -> Detokenizer:
    """`texts` has each id's piece, or nothing for an id that gives no text."""
    if description is None:
        return Detokenizer([text and f" {text}" for text in texts], [("^ ", "")])
    decoder = Detokenizer(texts)
    for step in patterns.steps(description, "decoders"):
        if step["type"] == "Fuse":
            decoder.is_fused = True
        elif step["type"] == "Replace" and step["pattern"].get("String"):
            _replace(decoder, step["pattern"]["String"], step["content"])
        elif step["type"] == "Strip" and decoder.is_fused and not step["stop"]:
            decoder.rules.append((f"^(?:{patterns.literal(step['content'])}){{0,{step['start']:d}}}", ""))
        elif step["type"] == "Metaspace" and not decoder.is_fused:
            _metaspace(decoder, step)
        elif step["type"] == "ByteLevel" and not (decoder.is_fused or decoder.rules):
            decoder.surfaces = [_from_gpt_2(text) for text in decoder.surfaces]
            decoder.bad_bytes, decoder.is_fused = BadBytes.MARK_SEQUENCE, True
        elif step["type"] == "WordPiece" and not (decoder.is_fused or decoder.rules):
            _word_pieces(decoder, step["prefix"], step["cleanup"])
        elif step["type"] == "ByteFallback" and not decoder.is_fused:
            decoder.surfaces = [text and _in_runs(text) for text in decoder.surfaces]
            decoder.bad_bytes = BadBytes.MARK_RUN
        else:
            raise Unsupported(f"it joins pieces with a {step['type']} step")
    return decoder


def _replace(decoder: Detokenizer, old: str, new: str) -> None:
    if decoder.is_fused or decoder.rules:
        if len(old) > 1:  # A stream would have sent its first half already.
            raise Unsupported(f"it replaces {old!r} after joining the pieces")
        decoder.rules.append((patterns.literal(old), patterns.replacement(new)))
    else:
        decoder.surfaces = [text.replace(old, new) for text in decoder.surfaces]


def _metaspace(decoder: Detokenizer, step: Json) -> None:
    if words.prefix_scheme(step) != "never":
        # The first token loses all of its spaces, so one that has several carries both of its forms.
        several = [
            index for index, text in enumerate(decoder.surfaces) if WORD_START in text.lstrip(_RUN_END)[1:]
        ]
        for index in several:
            text = decoder.surfaces[index]
            decoder.surfaces[index] = f"{BREAK}{text.replace(WORD_START, '')}{TOKEN}{text}{TEXT_START}"
        if several:
            decoder.rules += [
                (f"^(?:{WORD_START}|{BREAK}([^{TOKEN}]*){TOKEN}[^{TEXT_START}]*)", r"\1"),
                (f"{BREAK}[^{TOKEN}]*{TOKEN}|{TEXT_START}", ""),
            ]
        else:
            decoder.rules.append((f"^{WORD_START}", ""))
    decoder.rules.append((WORD_START, " "))


def _word_pieces(decoder: Detokenizer, prefix: str, cleans_up: bool) -> None:
    """The first piece of a text keeps its prefix, which TOKEN stands for. Each piece is cleaned up alone."""
    rules = (*CLEAN_UP_RULES, (" do not", " don't")) if cleans_up else ()
    decoder.surfaces = [
        text and rewrite(TOKEN + text.removeprefix(prefix) if text.startswith(prefix) else f" {text}", rules)
        for text in decoder.surfaces
    ]
    decoder.rules += [("^ ", ""), (f"^{TOKEN}", patterns.replacement(prefix)), (TOKEN, "")]


def _from_gpt_2(text: str) -> str:
    """An added token with a character that is not GPT-2's stands for itself."""
    return text.translate(_FROM_GPT_2) if BYTE_OF_CHARACTER.keys() >= set(text) else text


def _in_runs(text: str) -> str:
    if text in BYTE_PIECES:
        return byte_surface(min(BYTE_PIECES[text], RUN_END[0] - 1))  # The byte below RUN_END is as bad.
    return f"{_RUN_END}{text}{_RUN_END}"
