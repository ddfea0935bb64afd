"""Text to ids and back, exactly as the checkpoint's own library does it.

A *target* is a text that the decoder writes: transformers' `text_target`. A `frame` goes around the
tokenizer's own special tokens, and holds a row's language.
"""

import functools
from collections.abc import Sequence

from ..api import limits
from ..api.errors import OptionError
from ..api.languages import NO_FRAME, Frame
from ..api.limits import MAX_LENGTH, MAX_TEXT_BYTES
from ..text.vocabulary import SpecialTokens
from .joining import Joiner, TextStream
from .splitting import Splitter
from .vocabulary import Vocabulary

__all__ = ["TextStream", "Tokenizer", "Vocabulary", "bytes_read"]


def bytes_read(max_length: int) -> int:
    """A text with more bytes is too long without a look. Only one that is mostly white space might fit."""
    return min(MAX_TEXT_BYTES, max(2**14, 64 * max_length))


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.ends_targets = vocabulary.ends_targets
        self._source = Splitter(vocabulary)
        self._joiner, self._source_joiner = (
            Joiner(side, self._source.pieces, vocabulary.cleans_up_spaces)
            for side in (vocabulary.written, vocabulary)
        )

    @functools.cached_property
    def _target(self) -> Splitter:
        return Splitter(self._vocabulary.target) if self._vocabulary.target else self._source

    def encode_whole(
        self,
        text: str | bytes,
        max_length: int = MAX_LENGTH,
        is_target: bool = False,
        frame: Frame = NO_FRAME,
    ) -> list[int]:
        """The ids, at least one, with the special tokens. Raises `OptionError` rather than cut them."""
        splitter, raw = self._target if is_target else self._source, _as_bytes(text)
        if len(raw) > (most := bytes_read(max_length)):
            refusal = limits.TARGET_TOO_LARGE if is_target else limits.INPUT_TOO_LARGE
            raise OptionError(refusal.format(length=len(raw), limit=max_length, bytes=most))
        ids = _framed(splitter.ids(raw), splitter.vocabulary, frame)
        if len(ids) > max_length:
            refusal = limits.TARGET_TOO_LONG if is_target else limits.INPUT_TOO_LONG
            raise OptionError(refusal.format(length=len(ids), limit=max_length))
        return ids

    def encode(
        self, text: str | bytes, max_length: int, is_target: bool = False, frame: Frame = NO_FRAME
    ) -> tuple[list[int], bool]:
        """As `encode_whole`, but it cuts the text to fit, and says whether it had to."""
        splitter, raw = self._target if is_target else self._source, _as_bytes(text)
        vocabulary, limit = splitter.vocabulary, bytes_read(max_length)
        room = max(max_length - sum(map(len, (*vocabulary.frame, *frame))), 0)
        if vocabulary.cuts_start:
            ids = splitter.ids(raw[-limit:])
            kept = ids[max(len(ids) - room, 0) :]
        else:
            ids = splitter.ids(raw[:limit], enough=room + 1)
            kept = ids[:room]
        return _framed(kept, vocabulary, frame)[-max_length:], len(ids) > room or len(raw) > limit

    def pieces(self, text: str | bytes, is_target: bool = False) -> list[int]:
        """The ids of a text of any length, with no special token around them."""
        return (self._target if is_target else self._source).ids(_as_bytes(text))

    def output_start(self, target_prefix: str, special: SpecialTokens) -> list[int]:
        """The ids that an output must begin with, given the row's own special tokens."""
        first = [] if special.forced_first is None else [special.forced_first]
        if not target_prefix:
            return first
        return (first or list(self._vocabulary.output_opening)) + self.pieces(target_prefix, is_target=True)

    def has_unknown(self, ids: Sequence[int], is_target: bool = False) -> bool:
        """Whether the text that gave these ids had characters that the vocabulary lacks."""
        special = (self._target if is_target else self._source).vocabulary.special
        return special.unknown != special.end and special.unknown in ids

    def count_unknown(self, ids: Sequence[int]) -> int:
        """Of an input's ids."""
        return ids.count(self._vocabulary.special.unknown) if self.has_unknown(ids) else 0

    def unknown_characters(self, text: str, is_target: bool = False) -> str:
        """Those of the text that the vocabulary cannot spell, each once, in order."""
        if not self.has_unknown(self.pieces(text, is_target), is_target):
            return ""
        return "".join(
            c for c in dict.fromkeys(text) if self.has_unknown(self.pieces(c, is_target), is_target)
        )

    def decode(self, ids: Sequence[int]) -> str:
        """Of the decoder's ids. Any is welcome: the embedding table is usually larger than the vocabulary."""
        return self._joiner.whole(ids)

    def decode_source(self, ids: Sequence[int]) -> str:
        """Of the encoder's ids: the input as the model sees it."""
        return self._source_joiner.whole(ids)

    def decode_so_far(self, ids: Sequence[int]) -> str:
        """As much of `decode(ids)` as no further id can change."""
        return self._joiner.so_far(ids)

    def stream(self) -> TextStream:
        return TextStream(self._joiner)


def _as_bytes(text: str | bytes) -> bytes:
    return text.encode(errors="replace") if isinstance(text, str) else text


def _framed(ids: list[int], vocabulary: Vocabulary, frame: Frame) -> list[int]:
    own, end = vocabulary.frame, vocabulary.special.end
    if not vocabulary.doubles_end and ids[-1:] == [end]:
        ids = ids[:-1]
    # A network needs something to read, even where the tokenizer adds nothing to an empty text.
    return [*frame.before, *own.before, *ids, *own.after, *frame.after] or [end]
