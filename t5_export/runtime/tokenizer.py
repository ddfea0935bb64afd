"""Text to ids and back, exactly as the checkpoint's own library does it."""

import dataclasses
import functools
import json
import os
import re
from collections.abc import Sequence
from typing import Any

from .options import MAX_TEXT_BYTES

PAD_ID, EOS_ID, UNK_ID = 0, 1, 2
FIRST_BYTE_ID = 3
WORD_START = "\u2581"
# SentencePiece drops white space at both ends of a text, and transformers does not always. So a
# transformers vocabulary gets one last piece, which is put at both ends and removed afterwards.
# Both characters are Unicode non-characters.
GUARD, GUARD_STAND_IN = "\ufdd0", "\ufdd1"


@dataclasses.dataclass(frozen=True)
class AddedToken:
    """A string that transformers cuts out of the text before it looks for pieces."""

    content: str
    id: int
    strips_left: bool = False
    strips_right: bool = False
    keeps_space_before: bool = False  # White space before it becomes a piece of its own.


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """A Mesh-TF vocabulary is plain SentencePiece, sentinels included. The other fields are transformers'."""

    convention: str  # "mesh" or "transformers".
    sentencepiece_model: bytes | None = dataclasses.field(repr=False)  # None is ByT5's bytes.
    size: int  # One more than the highest id that text can give.
    added_tokens: tuple[AddedToken, ...] = ()
    prefix_space: str = "always"  # Which stretches between added tokens start a word: or "first", "never".
    keeps_final_space: bool = False

    def save(self, directory: str) -> None:
        fields = dataclasses.asdict(self)
        if (model := fields.pop("sentencepiece_model")) is not None:
            with open(os.path.join(directory, "spiece.model"), "wb") as stream:
                stream.write(model)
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
        fields["added_tokens"] = tuple(AddedToken(**token) for token in fields["added_tokens"])
        return cls(sentencepiece_model=model, **fields)


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._added = {token.content: token for token in vocabulary.added_tokens}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._added_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._pieces: Any = None
        if vocabulary.sentencepiece_model is not None:
            import sentencepiece

            self._pieces = sentencepiece.SentencePieceProcessor(model_proto=vocabulary.sentencepiece_model)
        self._is_plain = vocabulary.convention == "mesh" and self._pieces is not None

    def encode(self, text: str | bytes, max_length: int) -> tuple[list[int], bool]:
        """Returns ids that end with the end token, and whether the text was cut to fit."""
        raw = (text.encode(errors="replace") if isinstance(text, str) else text)[:MAX_TEXT_BYTES]
        ids = self._pieces.encode(raw) if self._is_plain else self._encode_parts(raw.decode(errors="replace"))
        return [*ids[: max_length - 1], EOS_ID], len(ids) >= max_length

    def _encode_parts(self, text: str) -> list[int]:
        parts = self._added_pattern.split(text)
        tokens = [None, *(self._added[content] for content in parts[1::2]), None]
        ids: list[int] = []
        for stretch, before, after in zip(parts[::2], tokens, tokens[1:], strict=False):
            stretch = stretch.lstrip() if before and before.strips_right else stretch
            stretch = stretch.rstrip() if after and after.strips_left else stretch
            if stretch:
                ids += self._encode_stretch(stretch, before, after)
            if after:
                ids.append(after.id)
        # Of transformers' tokenizers, only ByT5's does not double an end token that the text brings.
        return ids[:-1] if self._pieces is None and ids[-1:] == [EOS_ID] else ids

    def _encode_stretch(self, text: str, before: AddedToken | None, after: AddedToken | None) -> list[int]:
        if self._pieces is None:
            return [FIRST_BYTE_ID + byte for byte in text.encode()]
        scheme = self._vocabulary.prefix_space
        starts_word = scheme == "always" or (scheme == "first" and before is None)
        keeps_space = after.keeps_space_before if after else self._vocabulary.keeps_final_space
        guarded = GUARD + " " * starts_word + text.replace(GUARD, GUARD_STAND_IN) + GUARD * keeps_space
        return self._pieces.encode(guarded)[1 : -1 if keeps_space else None]

    def decode(self, ids: Sequence[int]) -> str:
        """Any id is welcome: the embedding table is usually larger than the vocabulary."""
        if self._is_plain:
            size = self._vocabulary.size
            return self._pieces.decode([int(i) if i < size else UNK_ID for i in ids])
        surfaces = [self.surfaces[i] for i in ids if i < len(self.surfaces) and self.surfaces[i]]
        if self._pieces is None:
            return b"".join(surfaces).decode(errors="ignore")
        if surfaces and self._vocabulary.prefix_space != "never":
            surfaces[0] = surfaces[0].replace(WORD_START.encode(), b"")
        return b"".join(surfaces).decode(errors="ignore").replace(WORD_START, " ")

    @functools.cached_property
    def surfaces(self) -> list[bytes]:
        """What each id adds to a text, under transformers' convention and for bytes."""
        size = self._vocabulary.size
        if self._pieces is None:
            table = [b""] * FIRST_BYTE_ID + [bytes([byte]) for byte in range(256)]
        else:
            table = [piece.encode() for piece in self._pieces.id_to_piece(list(range(len(self._pieces) - 1)))]
        table += [b""] * (size - len(table))
        for token in self._vocabulary.added_tokens:
            table[token.id] = token.content.encode()
        table[PAD_ID] = table[EOS_ID] = table[UNK_ID] = b""
        return table
