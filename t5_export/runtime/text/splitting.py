"""From a text to the ids of its pieces, with no special token around them."""

import re
from collections.abc import Iterator
from typing import Any

from .vocabulary import BREAK, FIRST_BYTE_ID, NO_ID, NUL_STAND_IN, TOKEN, UNKNOWN, Stage, Vocabulary, rewrite

# Most words come again.
_REMEMBERED_WORDS, _LONGEST_REMEMBERED = 2**14, 24
# SentencePiece makes one token of a run of unknown characters, in time that grows with the run's square.
LONGEST_UNKNOWN_RUN = 1024


def processor(model: bytes | None) -> Any:
    import sentencepiece

    return None if model is None else sentencepiece.SentencePieceProcessor(model_proto=model)


class Splitter:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.pieces = processor(vocabulary.sentencepiece_model)
        self._normalizers = {stage.normalizer: processor(stage.normalizer) for stage in vocabulary.stages}
        self._token_ids = dict(vocabulary.token_ids)
        self._unknown_piece_ids = dict(vocabulary.unknown_piece_ids)
        self._words: dict[str, list[int]] = {}

    def ids(self, raw: bytes, enough: int | None = None) -> list[int]:
        """It may stop once it has `enough`."""
        if self.pieces is None:
            return [FIRST_BYTE_ID + byte for byte in raw[:enough]]
        if self.vocabulary.is_plain_sentencepiece:
            if len(raw) > LONGEST_UNKNOWN_RUN:
                text = raw.decode(errors="replace")
                raw = raw if (shortened := self._with_short_runs(text)) == text else shortened.encode()
            return self.pieces.encode(raw)
        ids: list[int] = []
        for segment in self._segments(raw.decode(errors="replace")):
            if (known := self._words.get(segment)) is not None:
                ids += known
            elif segment[0] == TOKEN:
                ids.append(self._token_ids.get(segment[1:], self.vocabulary.special.unknown))
            else:
                ids += self._remember(segment)
            if enough and len(ids) >= enough:
                break
        return ids

    def _segments(self, text: str) -> Iterator[str]:
        first, *others = self.vocabulary.stages
        segments = self._split(text, first)
        for stage in others:
            parts = ([s] if s.startswith(TOKEN) else self._split(s, stage) for s in segments)
            segments = [segment for part in parts for segment in part]
        return filter(None, segments)

    def _split(self, text: str, stage: Stage) -> list[str]:
        if stage.normalizer:
            text = self._normalizers[stage.normalizer].normalize(text)
        return rewrite(text, stage.rules).split(BREAK)

    def _remember(self, word: str) -> list[int]:
        ids = self._ids_of_word(word)
        if len(word) <= _LONGEST_REMEMBERED:
            if len(self._words) >= _REMEMBERED_WORDS:
                self._words.clear()
            self._words[word] = ids
        return ids

    def _ids_of_word(self, word: str) -> list[int]:
        vocabulary = self.vocabulary
        if vocabulary.reads_bytes:
            word = word.encode().decode("latin-1").replace("\0", NUL_STAND_IN)
        if len(word) > LONGEST_UNKNOWN_RUN:
            word = self._with_short_runs(word)
        pieces = self.pieces.encode(word)
        if not vocabulary.piece_ids:
            return pieces
        ids = [vocabulary.piece_ids[piece] for piece in pieces]
        if vocabulary.spells_whole_words and vocabulary.special.unknown in ids:
            return [vocabulary.special.unknown]
        if self._unknown_piece_ids and vocabulary.special.unknown in ids:
            texts = self.pieces.encode(word, out_type=str)
            ids = [self._unknown_piece_ids.get(text, i) for text, i in zip(texts, ids, strict=True)]
        return [i for i in ids if i != NO_ID] if NO_ID in ids else ids

    def _with_short_runs(self, text: str) -> str:
        alone = self.pieces.encode(UNKNOWN)
        absorbed = {ord(c): "u" for c in set(text) if self.pieces.encode(UNKNOWN + c + UNKNOWN) == alone}
        kinds = text.translate({ord("u"): "k"} | absorbed)
        kept, start = [], 0
        for run in re.finditer("u+", kinds):
            if run.end() - run.start() > LONGEST_UNKNOWN_RUN:
                kept.append(text[start : run.start() + LONGEST_UNKNOWN_RUN])
                start = run.end()
        return "".join(kept) + text[start:]
