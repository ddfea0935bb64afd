"""Text to ids and back, exactly as the checkpoint's own library does it.

Mesh-TF hands a text to SentencePiece. transformers first cuts out added tokens, normalizes what is
left and splits it into words, in ways that differ from one checkpoint to the next. Those steps are
held as data, in regular expressions that Python and TensorFlow (RE2) read alike.
"""

import base64
import dataclasses
import functools
import json
import os
import re
from collections.abc import Sequence
from typing import Any

from .options import MAX_TEXT_BYTES
from .special_tokens import SpecialTokens

PAD_ID, EOS_ID, UNK_ID = 0, 1, 2
FIRST_BYTE_ID = 3
# Unicode non-characters. Rules put BREAK between segments, and TOKEN before one that is an added token.
BREAK, TOKEN = "\ufdd0", "\ufdd1"

Rule = tuple[str, str]  # A pattern, and what replaces each match.


@dataclasses.dataclass(frozen=True)
class Stage:
    """Rewrites every segment that is not an added token yet, then splits it at each BREAK."""

    rules: tuple[Rule, ...]
    normalizes: bool = False  # The vocabulary's normalizer runs before the rules.


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """A Mesh-TF vocabulary is plain SentencePiece, sentinels included. The other fields are transformers'."""

    convention: str  # "mesh" or "transformers".
    sentencepiece_model: bytes | None = dataclasses.field(repr=False)  # None is Mesh-TF's bytes.
    size: int  # One more than the highest id that text can give.
    # A SentencePiece model of bytes, so that encoding and decoding with it does nothing but normalize.
    normalizer: bytes | None = dataclasses.field(default=None, repr=False)
    stages: tuple[Stage, ...] = ()
    # The model's last pieces stand for these, each a text and its id, in this order.
    added_tokens: tuple[tuple[str, int], ...] = ()
    output_rules: tuple[Rule, ...] = ()
    doubles_end: bool = True  # A text that ends in </s> gets another.
    special: SpecialTokens = SpecialTokens()

    @property
    def is_plain_sentencepiece(self) -> bool:
        return self.convention == "mesh" and self.sentencepiece_model is not None

    def save(self, directory: str) -> None:
        fields = dataclasses.asdict(self)
        if (model := fields.pop("sentencepiece_model")) is not None:
            with open(os.path.join(directory, "spiece.model"), "wb") as stream:
                stream.write(model)
        fields["normalizer"] = base64.b64encode(self.normalizer or b"").decode()
        with open(os.path.join(directory, "vocabulary.json"), "w", encoding="utf-8") as text:
            json.dump({**fields, "bytes": model is None}, text)

    @classmethod
    def load(cls, directory: str) -> "Vocabulary":
        with open(os.path.join(directory, "vocabulary.json"), encoding="utf-8") as text:
            fields = json.load(text)
        model = None
        if not fields.pop("bytes"):
            with open(os.path.join(directory, "spiece.model"), "rb") as stream:
                model = stream.read()
        fields["normalizer"] = base64.b64decode(fields["normalizer"]) or None
        fields["stages"] = tuple(Stage(_pairs(s["rules"]), s["normalizes"]) for s in fields["stages"])
        fields |= {name: _pairs(fields[name]) for name in ("added_tokens", "output_rules")}
        fields["special"] = SpecialTokens.from_json(fields.get("special", {}))
        return cls(sentencepiece_model=model, **fields)


def _pairs(lists: list[list[Any]]) -> tuple[Any, ...]:
    return tuple(map(tuple, lists))


def _processor(model: bytes | None) -> Any:
    import sentencepiece

    return None if model is None else sentencepiece.SentencePieceProcessor(model_proto=model)


def rewrite(text: str, rules: Sequence[Rule]) -> str:
    for pattern, replacement in rules:
        # Python's $ matches before a final newline as well, so the rules say \z as RE2 does.
        text = re.sub(pattern[:-2] + r"\Z" if pattern.endswith(r"+\z") else pattern, replacement, text)
    return text


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._pieces = _processor(vocabulary.sentencepiece_model)
        self._normalizer = _processor(vocabulary.normalizer)

    def encode(self, text: str | bytes, max_length: int, is_target: bool = False) -> tuple[list[int], bool]:
        """Returns ids that end with the end token, and whether the text was cut to fit."""
        raw = text.encode(errors="replace") if isinstance(text, str) else text
        kept = raw[: bytes_read(max_length)]
        if self._pieces is None:
            ids = [FIRST_BYTE_ID + byte for byte in kept]
        elif self._vocabulary.is_plain_sentencepiece:
            ids = self._pieces.encode(kept)
        else:
            words = self._words(kept.decode(errors="replace"))
            ids = [self.piece_ids[piece] for word in words for piece in self._pieces.encode(word)]
        if not self._vocabulary.doubles_end and ids[-1:] == [EOS_ID]:
            ids.pop()
        return [*ids[: max_length - 1], EOS_ID], len(ids) >= max_length or len(kept) < len(raw)

    def _words(self, text: str) -> list[str]:
        first, *others = self._vocabulary.stages
        segments = self._split(text, first)
        for stage in others:
            parts = ([s] if s.startswith(TOKEN) else self._split(s, stage) for s in segments)
            segments = [segment for part in parts for segment in part]
        return segments

    def _split(self, text: str, stage: Stage) -> list[str]:
        if stage.normalizes:
            text = self._normalizer.decode(self._normalizer.encode(text))
        return rewrite(text, stage.rules).split(BREAK)

    def decode(self, ids: Sequence[int]) -> str:
        """Any id is welcome: the embedding table is usually larger than the vocabulary."""
        known = [int(i) if 0 <= i < self._vocabulary.size else UNK_ID for i in ids]
        if self._vocabulary.is_plain_sentencepiece:
            return self._pieces.decode(known)
        text = b"".join(self.surfaces[i] for i in known).decode(errors="ignore")
        return rewrite(text, self._vocabulary.output_rules)

    @functools.cached_property
    def piece_ids(self) -> list[int]:
        """The id of each piece of the SentencePiece model."""
        added = self._vocabulary.added_tokens
        return [*range(len(self._pieces) - len(added)), *(token_id for _, token_id in added)]

    @functools.cached_property
    def surfaces(self) -> list[bytes]:
        """What each id adds to a text, where the vocabulary is not plain SentencePiece."""
        added = self._vocabulary.added_tokens
        if self._pieces is None or self._pieces.is_byte(FIRST_BYTE_ID):
            table = [b""] * FIRST_BYTE_ID + [bytes([byte]) for byte in range(256)]
        else:
            pieces = self._pieces.id_to_piece(list(range(len(self._pieces) - len(added))))
            table = [piece.encode() for piece in pieces]
        table += [b""] * (self._vocabulary.size - len(table))
        for content, token_id in added:
            table[token_id] = content.encode()
        table[PAD_ID] = table[EOS_ID] = table[UNK_ID] = b""
        return table


def bytes_read(max_length: int) -> int:
    """How much of a text is tokenized. Only long runs of white space or unknown characters can tell.

    SentencePiece's time grows with the square of such a run, which one request must not exploit.
    """
    return min(MAX_TEXT_BYTES, max(2**14, 64 * max_length))
